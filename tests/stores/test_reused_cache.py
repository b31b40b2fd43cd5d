"""A frame cache that is deleted and goes to another video, at any step of a pass."""

import itertools
import uuid

import clips
import dask
import fsspec
import pytest
from interleaving import paused_at

import videoarray as va
from videoarray._io import files
from videoarray._io.place import Place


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
    video, real = va.VideoArray(ours, frame_cache=(store := tmp_path / "frames.zarr")), files._move

    def move(staged, place):
        monkeypatch.setattr(files, "_move", real)
        for name in files.children(staged_in := Place(str(store), True)):
            files.remove(staged_in / name)
        va.VideoArray(theirs, frame_cache=store)
        real(staged, place)

    monkeypatch.setattr(files, "_move", move)
    with pytest.raises(va.VideoError, match="another video"):
        video[0]
    assert clips.number_of(va.VideoArray(theirs, frame_cache=store)[0]) == 500


def test_a_remote_cache_is_checked_once_for_many_frames(clip, truth, monkeypatch):
    video, asked, real = va.VideoArray(clip, frame_cache=f"memory://{uuid.uuid4().hex}"), [], files.get
    video[:32]
    monkeypatch.setattr(files, "get", lambda place: asked.append(place.basename) or real(place))
    with dask.config.set({"videoarray.threads": 1}):
        assert (video[:32] == truth[:32]).all() and (video[7] == truth[7]).all()
    assert (len(asked), asked.count("zarr.json")) == (33 + 3, 3)
