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

    def note(run, count):
        if threading.current_thread().name == "videoarray":
            frames.extend(run.unread[:count])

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


@pytest.fixture(scope="module")
def large_enough_for_threads(tmp_path_factory):
    """200 frames in GOPs of 40, numbered from 0 in each."""
    folder = tmp_path_factory.mktemp("large")
    gop = clips.write(folder / "gop.mp4", 40, gop=40, size=(240, 320))
    return clips.remux(gop, folder / "a.mp4", repeats=5)


@pytest.fixture
def two_cores(monkeypatch):
    """The library chooses its threads itself, and batches grow at their usual pace."""
    hooks.set_cores(monkeypatch, 2)
    hooks.set_batches_ahead_of_a_viewer(monkeypatch, 4, growth_frames=64)
    with dask.config.set({"videoarray.threads": None}):
        yield


@pytest.mark.parametrize(
    ("earlier_keys", "first"),
    [([150, 70, 69, 68], 0), ([[3, 100]], 4), ([12, 11, 10], 11), ([], 25)],
)
def test_a_loop_gets_the_threads_of_a_long_pass_whatever_was_read_before(
    large_enough_for_threads, two_cores, counts, earlier_keys, first
):
    video = va.VideoArray(large_enough_for_threads)
    for key in earlier_keys:
        video[key]
    counts.packets.clear()
    assert [clips.number_of(video[i]) for i in range(first, 200)] == [i % 40 for i in range(first, 200)]
    assert counts.packets[-80:] == [8] * 80
    assert len(counts.packets) < 200 + 40  # no GOP is decoded twice
    assert counts.packets.count(1) <= 40


def test_a_loop_keeps_its_decoder_where_it_passes_an_idle_one(long_gops, counts):
    video = va.VideoArray(long_gops)
    with dask.config.set({"videoarray.threads": 1}):
        video[100:150]
    counts.packets.clear()
    assert [clips.number_of(video[i]) for i in range(140)] == list(range(140))
    assert [show(video, i) for i in range(140, 170)] == list(range(140, 170))
    assert set(counts.packets) == {2}


def test_a_long_slice_does_not_keep_the_one_thread_of_the_decoder_that_it_finds(long_gops, counts):
    video = va.VideoArray(long_gops)
    with dask.config.set({"videoarray.threads": 1}):
        video[:10]
    counts.packets.clear()
    with dask.config.set({"videoarray.look-ahead": 0}):
        batches = [batch for _, batch in video.batches(frames=np.s_[10:])]
    assert clips.numbers_of(np.concatenate(batches)) == list(range(10, 600))
    assert counts.packets.count(2) == 400 and len(counts.packets) <= 590


def test_short_plays_at_random_places_keep_one_decoder(large_enough_for_threads, two_cores, counts):
    video = va.VideoArray(large_enough_for_threads)
    for first in (38, 158, 78):
        assert [show(video, i) for i in range(first, first + 6)] == [38, 39, 0, 1, 2, 3]
    assert set(counts.packets) == {2}


def test_cameras_get_fewer_threads_rather_than_evict_each_other(
    large_enough_for_threads, tmp_path, two_cores, counts
):
    paths = [large_enough_for_threads, clips.remux(large_enough_for_threads, tmp_path / "twin.mkv")]
    videos = [va.VideoArray(path) for path in paths]
    with dask.config.set({"videoarray.decoder-memory": "24MiB"}):  # one of eight threads, or three of two
        for frame in range(120):
            assert [clips.number_of(video[frame]) for video in videos] == [frame % 40] * 2
    assert len(counts.packets) <= 2 * 160


@pytest.mark.parametrize("key", [199, np.s_[197:200]])
def test_a_hop_after_playing_to_near_a_keyframe_is_not_taken_for_damage(long_gops, counts, key):
    for last in range(194, 198):
        video = va.VideoArray(long_gops)
        counts.seeks.clear()
        assert [show(video, i) for i in range(last - 2, last)] == [last - 2, last - 1]
        assert clips.numbers_of(video[key].reshape(-1, 48, 64, 3))[-1] == 199
        assert len(counts.seeks) == 1
        video.close()


def test_a_paused_loop_leaves_its_decoder_in_the_pool(long_gops, counts):
    video = va.VideoArray(long_gops)
    assert [clips.number_of(video[i]) for i in range(150)] == list(range(150))
    hooks.wait_for_reading_ahead()
    assert hooks.idle_decoders() == 1
    assert [show(video, i) for i in (148, 147, 149, 150)] == [148, 147, 149, 150]
    assert len(counts.seeks) == 1


def test_a_loop_that_keeps_up_seldom_borrows_a_decoder(long_gops, monkeypatch):
    video, borrowed, asked = va.VideoArray(long_gops), [], threading.Semaphore(0)
    hooks.watch(monkeypatch, "borrow", lambda *_: borrowed.append(None))
    hooks.watch(monkeypatch, "single frames", lambda *_: asked.acquire(timeout=60))  # it never gets ahead
    for frame in range(600):
        asked.release()
        assert clips.number_of(video[frame]) == frame
    assert len(borrowed) <= 20
