"""Stores written by each format version must stay readable. Add a fixture for a new one; never change one."""

import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from store_files import contents

import videoarray as va

FRAMES = (np.arange(5 * 4 * 6) * 2).astype(np.uint8).reshape(5, 4, 6)


def write_video(folder):
    """The same bytes and the same modification time everywhere, so the same identity."""
    path = folder / "tiny.y4m"
    path.write_bytes(b"YUV4MPEG2 W6 H4 F25:1 Cmono\n" + b"".join(b"FRAME\n" + f.tobytes() for f in FRAMES))
    os.utime(path, (10**9, 10**9))
    return path


@pytest.fixture(params=["format-1.zip"])
def video(request, tmp_path):
    """The video, with its sidecar and its full frame cache beside it."""
    with zipfile.ZipFile(Path(__file__).parents[1] / "fixtures" / request.param) as archive:
        archive.extractall(tmp_path)
    return write_video(tmp_path)


def test_the_index_opens_without_a_scan(video, counts):
    opened = va.VideoArray(video)
    assert np.array_equal(opened[::-1], FRAMES[::-1])
    assert np.allclose(opened.times, np.arange(5) / 25)
    assert not counts.scans


def test_the_cache_is_served_without_decoding(video, counts):
    store = video.parent / "frames.zarr"
    before = contents(store / "frames")
    assert np.array_equal(va.VideoArray(video, frame_cache=store)[:], FRAMES)
    assert not counts.packets and contents(store / "frames") == before


def test_both_open_without_this_library(video):
    assert zarr.open(f"{video}.index.zarr", mode="r").attrs["keyframes"] == [0, 1, 2, 3, 4]
    dataset = xr.open_zarr(video.parent / "frames.zarr")
    assert np.array_equal(dataset.frames, FRAMES)
    assert np.allclose(dataset.time, np.arange(5) / 25)
