"""``for frame in video``: GOPs side by side, in bounded memory, with nothing left running."""

import itertools
import os
import subprocess
import sys
import threading

import clips
import dask
import hooks
import numpy as np
import pytest

import videoarray as va
from videoarray._reading.iteration import read_runs

FRAME_BYTES = 48 * 64 * 3


@pytest.fixture(autouse=True)
def two_threads():
    with dask.config.set({"videoarray.threads": 2}):
        yield


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
@pytest.mark.parametrize("room", [0, 200 * FRAME_BYTES, "1GiB"])
def test_each_frame_comes_once_in_order_and_is_the_users_own(long_gops, counts, threads, room):
    with dask.config.set({"videoarray.threads": threads, "videoarray.look-ahead": room}):
        frames = list(va.VideoArray(long_gops))
    np.testing.assert_array_equal(frames, clips.play(long_gops))
    assert all(frame.flags.writeable and frame.flags.c_contiguous for frame in frames)
    assert len(counts.packets) == 600


@pytest.mark.parametrize(
    ("cores", "room", "expected"), [(2, 200 * FRAME_BYTES, 1), (2, 199 * FRAME_BYTES, 2), (64, 0, 2)]
)
def test_a_gop_has_a_core_of_its_own_if_it_fits_and_else_the_decoder_has_threads(
    long_gops, counts, monkeypatch, cores, room, expected
):
    hooks.set_cores(monkeypatch, cores)
    with dask.config.set({"videoarray.look-ahead": room}):
        assert clips.numbers_of(va.VideoArray(long_gops)) == list(range(600))
    assert set(counts.packets) == {expected}


@pytest.mark.parametrize(("codec", "expected"), [("libx264", 8), ("ffv1", 2)])
def test_a_lone_decoder_gets_spare_threads_only_if_they_each_take_a_picture(
    tmp_path, counts, monkeypatch, codec, expected
):
    video = va.VideoArray(clips.write(tmp_path / "a.mkv", 6, codec, size=(240, 320)))
    hooks.set_cores(monkeypatch, 2)
    counts.packets.clear()
    with dask.config.set({"videoarray.threads": None}):
        assert clips.numbers_of([video[0], video[1]]) == [0, 1]
    assert set(counts.packets) == {expected}


def test_a_decoder_without_threads_gets_a_second_run_that_fits_only_in_part(tmp_path, counts):
    path = clips.write(tmp_path / "a.avi", 600, "mpeg4", gop=300, options={"sc_threshold": "1000000"})
    with dask.config.set({"videoarray.look-ahead": 100 * FRAME_BYTES}):
        assert clips.numbers_of(va.VideoArray(path)) == list(range(600))
    assert len(counts.seeks) == 2


def test_short_gops_are_grouped_into_several_runs_for_each_core(tmp_path, counts):
    video = va.VideoArray(clips.write(tmp_path / "a.mp4", 1280, gop=16))
    assert clips.numbers_of(video) == list(range(1280))
    assert len(counts.seeks) == 16 and len(counts.packets) == 1280


def test_a_paused_iterator_stops_when_its_room_is_full(long_gops, tmp_path, counts):
    video = va.VideoArray(clips.remux(long_gops, tmp_path / "long.mp4", repeats=5))
    with dask.config.set({"videoarray.look-ahead": 200 * FRAME_BYTES}):
        frames = iter(video)
        assert clips.numbers_of(itertools.islice(frames, 500)) == list(range(500))
    hooks.wait_for_reading_ahead()
    assert 500 < len(counts.packets) <= 500 + 200 + 4 * 32
    assert clips.numbers_of(frames) == [number % 600 for number in range(500, 3000)]


def test_errors_raise_gives_every_frame_before_the_damage(long_gops, tmp_path):
    path = clips.remux(long_gops, tmp_path / "hole.mp4")
    clips.overwrite(path, *clips.packet_spans(path)[245])
    first_damaged, seen = va.VideoArray(path).check().damaged[0], []
    with pytest.raises(va.DecodeError):
        seen.extend(map(clips.number_of, va.VideoArray(path, errors="raise")))
    assert first_damaged > 232 and seen == list(range(first_damaged))


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe on Linux only")
@pytest.mark.parametrize("room", ["0", "1GiB"])
def test_parent_and_child_both_finish_an_iterator(long_gops, room):
    code = f"""
import os, clips, dask, videoarray
dask.config.set({{"videoarray.threads": 2, "videoarray.look-ahead": {room!r}}})
frames = iter(videoarray.VideoArray({str(long_gops)!r}))
[next(frames) for _ in range(50)]
pid = os.fork()
assert clips.numbers_of(frames) == list(range(50, 600))
assert not pid or os.waitpid(pid, 0)[1] == 0
"""
    tests = os.path.dirname(clips.__file__)
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True, timeout=90, cwd=tests)


def test_a_kept_frame_shares_no_memory_with_the_others(long_gops):
    kept = {}
    for number, frame in enumerate(va.VideoArray(long_gops)):
        if number % 50 == 0:
            kept[number] = frame[::-1][::-1]
            assert memoryview(frame if frame.base is None else frame.base).nbytes < 2 * FRAME_BYTES
        else:
            frame[:] = 0
    assert clips.numbers_of(kept.values()) == list(kept)


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("threads", [0, 1, 3])
def test_runs_in_any_order_come_as_whole_batches(clip, truth, ahead, threads):
    runs = [range(60, 120), np.array([3, 4, 50]), range(0), range(0, 40, 3)]
    found = list(read_runs(va.VideoArray(clip)._video.reader, runs, 5, threads=threads, ahead=ahead))
    assert [frame for batch in found for frame in batch.frames] == [frame for run in runs for frame in run]
    for frames, pixels, damage in found:
        assert np.array_equal(pixels, truth[list(frames)]) and not damage
        assert pixels.flags.c_contiguous and pixels.flags.writeable and len(pixels) <= 5
    assert ahead or [len(batch.frames) for batch in found] == [5] * 12 + [3, 5, 5, 4]


def test_gops_are_decoded_side_by_side_although_a_batch_is_larger_than_the_room(clip, monkeypatch):
    video, together, met = va.VideoArray(clip), threading.Barrier(2, timeout=30), []
    hooks.watch(monkeypatch, "seek", lambda *_: met or met.append(together.wait()))
    with dask.config.set({"videoarray.look-ahead": 20 * FRAME_BYTES}):
        assert clips.numbers_of(next(video.batches(64))[1]) == list(range(64))
    assert len(met) == 2
