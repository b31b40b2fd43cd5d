"""Streams that are made side by side and handed over in order."""

import itertools
import threading

import hooks
import pytest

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
    monkeypatch.setattr("videoarray._runtime.look_ahead.LINGER_SECONDS", 0)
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
