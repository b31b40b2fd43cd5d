"""No output replaces or deletes a video."""

import os
import zipfile

import clips
import dask
import numpy as np
import pytest
from hooks import run_command
from store_files import cache_folder

import videoarray as va


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder. Whatever the test does, its videos must stay as they are."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rig").mkdir()
    paths = [clips.write(tmp_path / name, 3) for name in ("a.mp4", "rig/1.mp4", "rig/2.mp4")]
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("a.mp4")
    before = {path: path.read_bytes() for path in (*paths, tmp_path / "a.zip")}
    yield tmp_path
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize(
    ("video", "output"),
    [
        ("a.mp4", "a.mp4"),
        ("a.mp4", "rig/../a.mp4"),
        ("file://{}/a.mp4", "a.mp4"),
        ("simplecache::file://{}/a.mp4", "a.mp4"),
        ("rig", "rig/2.mp4"),
        ("rig/*.mp4", "rig/2.mp4"),
        ("zip://a.mp4::a.zip", "a.zip"),
        ("zip://a.mp4::file://{}/a.zip", "a.zip"),
    ],
)
def test_the_demo_refuses_to_replace_its_video(folder, capsys, video, output):
    assert run_command(["demo", video.format(folder.as_posix()), "-o", output]) == 2
    assert "would destroy the video" in capsys.readouterr().err


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize("names", [("a.mp4", "link.mp4"), ("link.mp4", "a.mp4")])
def test_the_demo_sees_through_links(folder, capsys, link, names):
    link("a.mp4", "link.mp4")
    assert run_command(["demo", names[0], "-o", names[1]]) == 2
    assert "would destroy the video" in capsys.readouterr().err


def test_the_video_is_refused_as_any_store(folder):
    assert run_command(["index", "a.mp4", "-o", "a.mp4"]) == run_command(["cache", "a.mp4", "a.mp4"]) == 2
    with pytest.warns(RuntimeWarning, match="cannot save the index"):
        va.VideoArray("a.mp4", index="a.mp4")
    for video, store in (("a.mp4", "a.mp4"), ("rig", "rig"), ("zip://a.mp4::a.zip", "a.zip")):
        with pytest.raises(va.VideoError, match="left untouched"):
            va.VideoArray(video, frame_cache=store)
        with pytest.raises(FileExistsError, match="did not write"):
            va.map_frames(np.copy, video, store, overwrite=True)


@pytest.mark.parametrize(("inside", "option"), [("result", "overwrite"), ("_unfinished", "resume")])
def test_a_video_among_the_results_is_not_deleted(tmp_path, clip, inside, option):
    va.map_frames(np.copy, clip, tmp_path / "out", frames=[0], progress=False)
    (tmp_path / "out" / inside).mkdir(exist_ok=True)
    video = clips.write(tmp_path / "out" / inside / "a.mp4", 3)
    with pytest.raises(ValueError, match="would destroy the video"):
        va.map_frames(np.copy, video, tmp_path / "out", **{option: True})
    assert len(va.VideoArray(video)) == 3


def test_a_video_in_the_cache_folder_outlives_the_limit_and_clear():
    (frames := cache_folder() / "frames").mkdir(parents=True)
    video = clips.write(frames / "a.mp4", 12)
    with dask.config.set({"videoarray.disk-cache": 30_000}):
        assert clips.numbers_of(va.VideoArray(video, frame_cache=True)[:]) == list(range(12))
    assert run_command(["cache", "--clear"]) == 0
    assert list(frames.iterdir()) == [video]
