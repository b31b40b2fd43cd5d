"""Streams that are made side by side and handed over in order."""

import itertools
import queue
import threading

import hooks
import probes
import pytest

from videoarray._runtime import helper_threads
from videoarray._runtime.look_ahead import LookAhead


def test_streams_run_side_by_side():
    second_began = threading.Event()

    def first():
        yield second_began.wait(30)

    def second():
        second_began.set()
        yield "second"

    assert list(LookAhead([first(), iter(()), second()], threads=2, most_items=8)) == [True, "second"]


def test_a_slow_caller_is_not_given_all_the_room(monkeypatch):
    monkeypatch.setattr(helper_threads, "LINGER_SECONDS", 0)
    made = []
    streams = ((made.append(None) or n for n in range(k, k + 500)) for k in range(0, 5000, 500))
    for number in LookAhead(streams, threads=2, most_items=1000):
        hooks.wait_for_reading_ahead()
        assert len(made) - number < 50
        if number == 1200:
            break


def test_a_failure_comes_in_its_turn_and_ends_the_work():
    def failing():
        yield 100
        raise OSError("lost")

    items = iter(LookAhead([iter(range(100)), failing(), itertools.count(101)], threads=3, most_items=500))
    assert list(itertools.islice(items, 101)) == list(range(101))
    with pytest.raises(OSError, match="lost"):
        next(items)
    hooks.wait_for_reading_ahead()


def test_short_reads_in_a_row_share_a_thread(monkeypatch):
    monkeypatch.setattr(helper_threads, "LINGER_SECONDS", 60)
    helpers, threads = helper_threads.HelperThreads(), queue.SimpleQueue()
    helpers.start(lambda: threads.put(threading.current_thread()))
    first = threads.get(timeout=60)
    probes.wait_for(lambda: helpers._idle_count)
    monkeypatch.setattr(helper_threads, "LINGER_SECONDS", 0)
    helpers.start(lambda: threads.put(threading.current_thread()))
    assert threads.get(timeout=60) is first
    first.join(60)
    assert not first.is_alive()


def test_a_caller_that_helps_is_one_of_the_threads():
    together = threading.Barrier(2, timeout=60)

    def stream():
        together.wait()
        yield threading.current_thread()

    threads = list(LookAhead([stream(), stream()], threads=2, most_items=8, eager=True, caller_helps=True))
    assert threads[0] is threading.current_thread() and threads[1] is not threads[0]


@pytest.mark.parametrize(("error", "expected"), [(OSError, [0, 1]), (KeyboardInterrupt, [0])])
def test_a_helping_callers_failure_waits_for_its_turn_but_ctrl_c_does_not(error, expected):
    has_failed, seen = threading.Event(), []

    def slow():
        assert has_failed.wait(60)
        yield 1

    def failing():
        has_failed.set()
        raise error
        yield

    streams = [iter([0]), slow(), failing()]
    with pytest.raises(error):
        for item in LookAhead(streams, threads=2, most_items=8, eager=True, caller_helps=True):
            seen.append(item)
    assert seen == expected
