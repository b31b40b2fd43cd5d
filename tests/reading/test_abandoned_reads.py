"""A read that was left half-way takes no core from the next one, though its threads are still at work."""

import threading

import clips
import dask
import hooks
import pytest

import videoarray as va

HEIGHT = 24  # of the frames of the earlier read, by which its threads are told from the later one's


class Stall:
    """Holds the earlier read's threads in the middle of a batch, from a given packet on."""

    def __init__(self):
        self.first_packet = 100
        self.failing_packet = None
        self.began = threading.Event()
        self.ended = threading.Event()

    def __call__(self, converter, picture, *_):
        if converter.height != HEIGHT:
            return
        if picture.pts == self.failing_packet:
            self.wait()
            raise KeyboardInterrupt
        if picture.pts >= self.first_packet:
            self.began.set()
            self.ended.wait(60)

    def wait(self):
        assert self.began.wait(60)


@pytest.fixture
def stall(monkeypatch):
    stall = Stall()
    hooks.watch(monkeypatch, "conversion", stall)
    with dask.config.set({"videoarray.threads": 2}):
        yield stall
    stall.ended.set()
    hooks.wait_for_reading_ahead()


def leave_by_break(video, stall):
    for _ in video:
        stall.wait()
        break


def leave_by_exception(video, stall):
    with pytest.raises(ZeroDivisionError) as caught:
        for _ in video:
            stall.wait()
            raise ZeroDivisionError
    return caught


def keep_iterator(video, stall):
    frames = iter(video)
    next(frames)
    stall.wait()
    return frames


def keep_iterator_of_another_thread(video, stall):
    kept = []
    thread = threading.Thread(target=lambda: kept.append(keep_iterator(video, stall)))
    thread.start()
    thread.join()
    return kept


def keep_batches(video, stall):
    batches = iter(video.batches(8))
    next(batches)
    stall.wait()
    return batches


def leave_batches(video, stall):
    keep_batches(video, stall)


def interrupt_slice(video, stall):
    stall.failing_packet = 1
    with pytest.raises(KeyboardInterrupt):
        video[:]


def interrupt_computation(video, stall):
    stall.failing_packet = 1
    with pytest.raises(KeyboardInterrupt):
        video.to_dask("gop")[:400].compute(num_workers=2)


def stop_playing(video, stall):
    stall.first_packet = 5  # later than those of the first three frames
    video[0], video[1], video[2]
    stall.wait()


@pytest.mark.parametrize(
    "leave",
    [
        leave_by_break,
        leave_by_exception,
        keep_iterator,
        keep_iterator_of_another_thread,
        leave_batches,
        keep_batches,
        interrupt_slice,
        interrupt_computation,
        stop_playing,
    ],
)
def test_the_next_loop_has_all_cores(long_gops, stall, counts, leave):
    kept = leave(va.VideoArray(long_gops, height=HEIGHT), stall)
    hooks.forget_decoders()
    counts.packets.clear()
    with dask.config.set({"videoarray.look-ahead": 0}):  # so that the cores show as one decoder's threads
        assert clips.numbers_of(va.VideoArray(long_gops)) == list(range(600))
    assert counts.packets.count(2) == 600
    del kept


@pytest.mark.parametrize("read", [list, lambda video: video[:], lambda video: list(video.batches(8))])
def test_a_read_that_another_thread_waits_for_keeps_its_cores(long_gops, stall, counts, read):
    stall.first_packet = 0
    thread = threading.Thread(target=read, args=[va.VideoArray(long_gops, height=HEIGHT)])
    thread.start()
    stall.wait()
    with dask.config.set({"videoarray.look-ahead": 0}):
        assert clips.numbers_of(va.VideoArray(long_gops)) == list(range(600))
    assert set(counts.packets) == {1}
    stall.ended.set()
    thread.join()
