"""A frame cache that is deleted and goes to another video, at any step of a pass."""

import itertools
import os
import shutil
import uuid
from pathlib import Path

import clips
import dask
import fsspec
import pytest
from interleaving import paused_at
from servers import serve

import videoarray as va


@pytest.fixture(params=["local", "object store"])
def root(request, tmp_path):
    with dask.config.set({"videoarray.threads": 1}):
        yield str(tmp_path) if request.param == "local" else f"memory://{uuid.uuid4().hex}"


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("refilled", [False, True])
def test_neither_video_gets_the_others_frames(tmp_path, root, warm, refilled):
    ours, theirs = (clips.write(tmp_path / f"{first}.mp4", 4, first=first) for first in (0, 500))
    for step in itertools.count():
        video = va.VideoArray(ours, frame_cache=(store := f"{root}/{step}.zarr"))
        video[: 4 * warm]

        def hand_over(store=store):
            fsspec.core.url_to_fs(store)[0].rm(store, recursive=True)
            other = va.VideoArray(theirs, frame_cache=store)
            other[: 4 * refilled]
            return other

        with paused_at(step, hand_over) as outcome:
            try:
                assert clips.numbers_of(video[:]) == [0, 1, 2, 3], step
            except va.VideoError as error:
                assert "another video" in str(error), step
        if not outcome:
            break
        assert clips.numbers_of(outcome[0][:]) == [500, 501, 502, 503], step
    assert step > 4


def test_a_staged_frame_that_outlives_the_deletion_is_not_moved_in(tmp_path, monkeypatch):
    ours, theirs = (clips.write(tmp_path / f"{first}.mp4", 4, first=first) for first in (0, 500))
    video, real = va.VideoArray(ours, frame_cache=(store := tmp_path / "frames.zarr")), os.replace

    def move(staged, final):
        if Path(final).parent.name == "frames":
            monkeypatch.setattr(os, "replace", real)
            for path in set(store.iterdir()) - {Path(staged)}:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            va.VideoArray(theirs, frame_cache=store)
        real(staged, final)

    monkeypatch.setattr(os, "replace", move)
    with pytest.raises(va.VideoError, match="another video"):
        video[0]
    assert clips.number_of(va.VideoArray(theirs, frame_cache=store)[0]) == 500


def test_a_remote_cache_is_checked_once_for_many_frames(clip, truth, tmp_path):
    va.VideoArray(clip, frame_cache=tmp_path / "frames.zarr")[:32]
    with serve(tmp_path) as server, dask.config.set({"videoarray.threads": 1}):
        video = va.VideoArray(clip, frame_cache=server.url("frames.zarr"))
        server.reset()
        assert (video[:32] == truth[:32]).all() and (video[7] == truth[7]).all()
    asked = [path.rpartition("/")[2] for path, _ in server.log]
    assert (len(asked), asked.count("zarr.json")) == (33 + 3, 3)
