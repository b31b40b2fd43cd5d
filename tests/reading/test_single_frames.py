"""One frame at a time: stepping either way, and reading ahead while a viewer or a loop plays."""

import threading

import clips
import dask.config
import hooks
import numpy as np
import probes
import pytest
from hooks import AHEAD_BATCHES

import videoarray as va


@pytest.fixture(autouse=True)
def two_threads_and_batches_of_one(monkeypatch):
    hooks.set_batches_ahead_of_a_viewer(monkeypatch, 1)
    with dask.config.set({"videoarray.threads": 2}):
        yield


@pytest.fixture(params=[va.imread, va.VideoArray])
def open_video(request):
    return request.param


@pytest.fixture
def read_ahead(monkeypatch):
    """The frames that were decoded before they were asked for."""
    frames = []

    def note(reader, numbers, threads):
        if threading.current_thread().name == "videoarray":
            frames.extend(numbers)

    hooks.watch(monkeypatch, "single frames", note)
    return frames


def show(data, frame):
    """The number in a frame, read as napari reads it, once any reading ahead is over."""
    with dask.config.set({"optimization.fuse.active": False}):
        number = clips.number_of(np.asarray(data[frame, :, :]))
    hooks.wait_for_reading_ahead()
    return number


def test_a_step_decodes_about_one_frame_either_way(long_gops, counts):
    data = va.imread(long_gops)
    for frames in (range(150, 250), range(599, 399, -1)):
        show(data, frames[0])
        counts.packets.clear()
        assert [show(data, frame) for frame in frames[1:]] == list(frames[1:])
        assert len(counts.packets) <= 1.1 * len(frames)


def test_only_playing_forwards_reads_ahead(clip, read_ahead, open_video):
    data = open_video(clip)
    for frame in (50, 80, 79, 78, 77, 76, 20, 21):
        show(data, frame)
    assert not read_ahead
    for frame in range(22, 30):
        show(data, frame)
    assert read_ahead == list(range(24, 30 + AHEAD_BATCHES))


def test_reading_ahead_goes_on_after_ctrl_c_as_it_starts(clip, read_ahead, monkeypatch):
    data, start = va.imread(clip), threading.Thread.start

    def interrupted(thread):
        start(thread)
        if thread.name == "videoarray":
            raise KeyboardInterrupt

    show(data, 0), show(data, 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", interrupted)
        show(data, 2)
    assert [show(data, frame) for frame in range(3, 10)] == list(range(3, 10))
    assert set(range(7, 10 + AHEAD_BATCHES)) <= set(read_ahead)


def test_playing_survives_dropped_frames_turns_and_the_end(clip, read_ahead, open_video):
    data = open_video(clip)
    frames = [*range(90, 96), 98, 101, 101, 100, *range(101, 120), 0, 1]
    assert [show(data, frame) for frame in frames] == frames
    assert {101, 105, 119} <= set(read_ahead)
    assert max(read_ahead) == 119


def test_two_cameras_both_read_ahead(clip, tmp_path, read_ahead):
    left, right = va.imread(clip), va.imread(clips.write(tmp_path / "right.mp4", 30, first=1000))
    for frame in range(10):
        assert (show(left, frame), show(right, frame)) == (frame, 1000 + frame)
    assert read_ahead.count(9 + AHEAD_BATCHES) == 2


def test_damage_ahead_is_reported_only_when_it_is_reached(tmp_path):
    path = clips.write(tmp_path / "garbled.mp4")
    clips.overwrite(path, *clips.packet_spans(path)[24])
    strict, lenient = va.imread(path, errors="raise"), va.imread(path)
    for data in (strict, lenient):
        assert [show(data, frame) for frame in range(24)] == list(range(24))
    with pytest.raises(va.DecodeError):
        show(strict, 24)
    with pytest.warns(va.DecodeWarning, match="24"):
        show(lenient, 24)


def test_a_frame_read_ahead_is_not_served_from_a_changed_file(tmp_path):
    data = va.imread(clips.write(tmp_path / "live.mp4", 30))
    for frame in range(6):
        show(data, frame)
    clips.write(tmp_path / "live.mp4", 40, first=500)
    with pytest.raises(va.VideoError, match="changed"):
        show(data, 6)


def test_small_frames_are_read_ahead_in_batches_and_each_is_the_users_own(clip, truth, monkeypatch, counts):
    hooks.set_batches_ahead_of_a_viewer(monkeypatch, 8)
    video = va.VideoArray(clip)
    for number in (*range(20), 19, 21, 20, *range(21, 120)):
        probes.wait_for(lambda: not any(thread.name == "videoarray" for thread in threading.enumerate()))
        frame = video[number]
        assert np.array_equal(frame, truth[number])
        frame[:] = 0
    assert len(counts.packets) == 120


def test_one_thread_reads_nothing_ahead(clip, read_ahead):
    with dask.config.set({"videoarray.threads": 1}):
        video = va.VideoArray(clip)
        assert [show(video, frame) for frame in range(10)] == list(range(10)) and not read_ahead
