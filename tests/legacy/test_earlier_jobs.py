"""Stores that `map_frames` and `map_videos` of version 0.2.0 wrote open whole, and resume."""

import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
import xarray as xr
from store_files import contents

import videoarray as va

LEVELS = {"a": 10, "b": 50, "c": 30, "d": 40}  # b began at 20 in the first call on grown.zarr
QUIET = {"resume": True, "progress": False}


def url(name):
    return f"memory://released/{name}.y4m"


@pytest.fixture
def folder(tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[1] / "fixtures" / "jobs-of-0.2.0.zip") as archive:
        archive.extractall(tmp_path)
    for name, first in LEVELS.items():
        frames = b"".join(b"FRAME\n" + bytes([first + at]) * 24 for at in range(4))
        fsspec.filesystem("memory").pipe_file(url(name), b"YUV4MPEG2 W6 H4 F25:1 Cmono\n" + frames)
    return tmp_path


class Model:
    def __init__(self):
        self.done = []

    def __call__(self, batch):
        self.done += (levels := batch[:, 0, 0].tolist())
        return {"level": np.array(levels, "i8"), "spots": [np.full((n % 3, 2), n, "i8") for n in levels]}


def levels(result):
    """Each video's levels, once its spots are shown to fit them."""
    found = {}
    for at, source in enumerate(result["source"].values):
        found[Path(source).stem] = own = result["level"].values[result["row_video"].values == at]
        assert np.array_equal(
            result["spots"].values[result["spots_video"].values == at, 0], own.repeat(own % 3)
        )
    return {name: own.tolist() for name, own in found.items()}


def whole(*names):
    return {name: list(range(LEVELS[name], LEVELS[name] + 4)) if name in LEVELS else [] for name in names}


def test_a_store_of_several_calls_shows_every_video_and_becomes_plain_zarr(folder):
    before, old = contents(store := folder / "grown.zarr"), va.open_results(store)
    assert levels(old) == whole("c", "absent", "b", "a") and old.attrs["complete"] and old["error"][1]
    assert contents(store) == before
    assert levels(va.map_videos(model := Model(), [url("b"), url("d")], store, **QUIET)) == whole("b", "d")
    checked = [level for name in "bca" for level in whole(name)[name]]
    assert model.done == checked + whole("d")["d"] and not (store / "_pieces").exists()
    assert levels(xr.open_zarr(store, chunks=None)) == whole("a", "b", "c", "d", "absent")


def test_a_stopped_store_of_videos_resumes(folder):
    old = va.open_results(store := folder / "stopped.zarr")
    assert levels(old) == whole("a") | {"c": [30, 31], "d": []} and not old.attrs["complete"]
    assert levels(va.map_videos(model := Model(), list(map(url, "acd")), store, **QUIET)) == whole(*"acd")
    assert model.done == [10, 11, 12, 13, 32, 33, 40, 41, 42, 43] and va.open_results(store).attrs["complete"]


@pytest.mark.parametrize(("name", "left"), [("processed.zarr", []), ("processed-stopped.zarr", [3, 4])])
def test_a_processed_array_resumes_and_is_known_from_then_on(folder, name, left):
    x = va.imread(url("a"))
    with pytest.raises(ValueError, match="another selection"):
        va.map_frames(Model(), x[1:] + 1, folder / name, **QUIET)
    for _ in range(2):
        result = va.map_frames(model := Model(), x - x.min(axis=0) + 1, folder / name, **QUIET)
        assert result["level"].values.tolist() == [1, 2, 3, 4]
        assert model.done == ([] if left else [1, 2, 3, 4]) + left  # what it has checked, and what was left
        left = []
    with pytest.raises(ValueError, match="same operations and operands"):
        va.map_frames(Model(), x - x.min(axis=0) + 2, folder / name, **QUIET)


def test_a_store_gets_a_record_of_the_code_that_first_resumes_it(folder):
    with pytest.raises(ValueError, match="another selection"):
        va.map_frames(Model(), va.imread(url("a")) + 1, folder / "plain.zarr", **QUIET)
    assert "forced" not in va.map_frames(Model(), url("a"), folder / "plain.zarr", **QUIET).attrs
    with pytest.raises(ValueError, match="has changed"):
        va.map_frames(np.copy, url("a"), folder / "plain.zarr", **QUIET)


def test_a_store_whose_arrays_xarray_has_written_again_opens_whole(folder):
    result = va.open_results(store := folder / "plain.zarr").load()
    result.assign(double=2 * result["level"]).to_zarr(store, mode="a", consolidated=False)
    assert not (store / "status" / "c.0").exists()
    xr.testing.assert_equal(va.open_results(store).drop_vars("double"), result)
