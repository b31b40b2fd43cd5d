"""What version 0.3.0 stored of TIFFs and images stays in use, unless that version misread them."""

import os
import zipfile
from pathlib import Path

import pytest
import tiffs_of_0_3_0 as tiffs
import zarr
from numpy.testing import assert_array_equal
from store_files import contents

import videoarray as va

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def folder(tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[1] / "fixtures" / "tiffs-of-0.3.0.zip") as archive:
        archive.extractall(tmp_path)
    for path in tmp_path.rglob("*"):
        os.utime(path, (10**9, 10**9))
    return tmp_path


@pytest.mark.parametrize("name", tiffs.READ_RIGHTLY)
def test_stores_of_files_that_were_read_rightly_stay_in_use(folder, name):
    before = contents(cache := folder / f"{name}.frames.zarr")
    assert_array_equal(tiffs.opened(folder, name)[:], tiffs.VALUES)
    assert contents(cache) == before
    store = folder / f"{name}.results.zarr"
    resumed = va.map_frames(tiffs.sums, folder / name, store, resume="force", progress=False)  # in any Python
    assert_array_equal(resumed["result"], tiffs.sums(tiffs.VALUES))
    assert_array_equal(zarr.open(folder / "virtual.zarr")["frames"], tiffs.VALUES)


@pytest.mark.parametrize("name", tiffs.MISREAD)
def test_stores_of_files_that_were_misread_are_made_again(folder, name):
    plane = {"C": 1} if name == "channels.tif" else None
    truth = va.VideoArray(folder / name, index=False, plane=plane, **tiffs.OPTIONS.get(name, {}))[:]
    with pytest.warns(RuntimeWarning, match="filled again"):
        assert_array_equal(tiffs.opened(folder, name, plane=plane)[:], truth, strict=True)
    assert_array_equal(zarr.open(folder / f"{name}.frames.zarr")["frames"], truth)
    assert_array_equal(tiffs.opened(folder, name, plane=plane)[:], truth)


def test_an_index_does_not_keep_channels_as_time(folder):
    with pytest.raises(va.VideoError, match=r"C \(channel, 2\)"):
        tiffs.opened(folder, "channels.tif")
