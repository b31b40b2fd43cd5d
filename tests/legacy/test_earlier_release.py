"""What version 0.1.0 stored stays in use, unless that version misread the video."""

import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
from store_files import contents

import videoarray as va


@pytest.fixture
def folder(tmp_path):
    """Tiny clips, each with the index and the full frame cache that 0.1.0 made of it, and two results."""
    with zipfile.ZipFile(Path(__file__).parents[1] / "fixtures" / "misread-by-0.1.0.zip") as archive:
        archive.extractall(tmp_path)
    for path in tmp_path.iterdir():
        os.utime(path, (10**9, 10**9))
    return tmp_path


def mean(batch):
    return batch.mean(axis=(1, 2, 3))


@pytest.mark.parametrize("name", ["plain.mp4", "hevc.mp4", "aperture.mp4"])
def test_stores_of_a_video_that_was_read_rightly_stay_in_use(folder, name, counts):
    before = contents(folder)
    video = va.VideoArray(folder / name, height=4, frame_cache=folder / f"{name}.frames.zarr")
    assert len(video[:]) == len(video)
    assert not counts.scans and not counts.packets and contents(folder) == before
    assert video.info == va.VideoArray(folder / name, height=4, index=False).info


@pytest.mark.parametrize("name", ["png.mov", "zmbv.avi", "edits.mp4"])
def test_stores_of_a_video_that_was_misread_are_made_again(folder, name, counts):
    truth, store = va.VideoArray(folder / name, height=4, index=False)[:], folder / f"{name}.frames.zarr"
    with pytest.warns(RuntimeWarning, match="filled again"):
        video = va.VideoArray(folder / name, height=4, frame_cache=store)
    counts.packets.clear()
    assert np.array_equal([video[i] for i in reversed(range(len(truth)))], truth[::-1]) and counts.packets
    counts.packets.clear()
    assert np.array_equal(va.VideoArray(folder / name, height=4, frame_cache=store)[:], truth)
    assert not counts.packets


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_resuming_a_result_warns_only_if_its_video_was_misread(folder):
    def resume(name, **how):
        video = va.VideoArray(folder / name, height=4)
        return va.map_frames(mean, video, folder / f"{name}.results.zarr", progress=False, **how)

    assert len(resume("plain.mp4", resume=True)["result"]) == 12
    with pytest.warns(RuntimeWarning, match="may have misread") as caught:
        with pytest.raises(ValueError, match="no longer gives the saved rows"):
            resume("png.mov", resume=True)
        resume("png.mov", resume="force")
    assert {warning.filename for warning in caught if "misread" in str(warning.message)} == {__file__}
    resume("png.mov", overwrite=True)
    assert np.array_equal(
        resume("png.mov", resume=True)["result"], mean(va.VideoArray(folder / "png.mov", height=4)[:])
    )
