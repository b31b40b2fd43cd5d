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


@pytest.fixture(params=["format-1.zip", "format-2.zip"])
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


@pytest.mark.parametrize("video", ["format-2.zip"], indirect=True)
def test_results_and_the_virtual_store_of_format_2(video):
    def model(batch):
        done.extend(batch[:, 0, 0].tolist())
        return {
            "result": batch,
            "spots": [frame[: frame[0, 0] % 5] for frame in batch],
            "label": ["é"] * len(batch),
        }

    options = {"resume": True, "version": "1", "progress": False}
    for name, left in (("finished.zarr", []), ("unfinished.zarr", [2, 3, 4]), ("videos.zarr", [])):
        done, job = [], va.map_videos if name == "videos.zarr" else va.map_frames
        assert len(va.open_results(video.parent / name)["result"]) == 5 - len(left)
        result = job(model, video, video.parent / name, **options)
        assert np.array_equal(result["result"], FRAMES)
        assert done == FRAMES[left or slice(None), 0, 0].tolist()  # a finished job's one batch is checked
        assert len(result["spots"]) == (FRAMES[:, 0, 0] % 5).sum() and set(result["label"].values) == {"é"}
    assert np.array_equal(xr.open_zarr(video.parent / "virtual.zarr")["frames"], FRAMES)


@pytest.mark.parametrize("video", ["format-1.zip"], indirect=True)
def test_a_cache_of_format_1_says_how_to_keep_it_after_a_copy(video):
    os.utime(video, (12 * 10**8,) * 2)
    with pytest.raises(va.VideoError, match=r"left untouched.*modification time.*touch -r"):
        va.VideoArray(video, frame_cache=video.parent / "frames.zarr")
