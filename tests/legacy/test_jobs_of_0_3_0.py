"""Stores that version 0.3.0 left unfinished resume, and are still guarded."""

import sys
import zipfile
from pathlib import Path

import jobs_of_0_3_0 as jobs
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from store_files import contents

import videoarray as va

LEVELS = np.arange(10, 22)
EXPECTED = {
    "plain": 2 * LEVELS + 2 * np.arange(12) + 2,
    "objects": 3 * LEVELS,
    "carry": LEVELS.cumsum(),
    "counter": np.arange(12) // 2,
    "cameras": LEVELS[1:10],
    "videos": np.concatenate([2 * first + 4 * np.arange(12) + 2 for first in (50, 10)]),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The stores, and the key with which their carries are signed."""
    version = "{}.{}".format(*sys.version_info)
    with zipfile.ZipFile(Path(__file__).parents[1] / "fixtures" / "jobs-of-0.3.0.zip") as archive:
        archive.extractall(tmp_path)
    monkeypatch.setattr("videoarray._stores.user_cache.secret", (tmp_path / version / "key").read_bytes)
    monkeypatch.setattr(jobs.Track, "count", 0)
    return tmp_path / version


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", sorted(set(jobs.NAMES) - {"counter"}))
def test_it_resumes(folder, name):
    assert 0 < len(va.open_results(folder / f"{name}.zarr")["frame"]) < len(EXPECTED[name])
    for _ in range(2):
        result = jobs.run(name, folder)
        assert_array_equal(result["result"], EXPECTED[name])
        assert "forced" not in result.attrs


def test_a_carry_that_was_saved_without_its_counter_is_replayed(folder):
    with pytest.warns(RuntimeWarning, match="an earlier release saved it.*replayed"):
        assert_array_equal(jobs.run("counter", folder)["result"], EXPECTED["counter"])


def test_rows_of_two_cameras_keep_the_labels_that_they_began_with(folder, tmp_path):
    assert_array_equal(jobs.run("cameras", folder)["frame"], range(3, 12))
    assert_array_equal(jobs.run("cameras", tmp_path)["frame"], range(1, 10))


def test_a_change_that_touches_no_saved_row_is_still_refused(folder, monkeypatch):
    before = contents(folder)
    monkeypatch.setattr(jobs, "OFFSETS", np.r_[0:11, 99])
    with pytest.raises(ValueError, match=r"saved: OFFSETS\. Version 0.3.0 began it"):
        jobs.run("plain", folder)
    assert contents(folder) == before
