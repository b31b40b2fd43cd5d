"""Stop a call before any one of its operations on a store, and let something else happen there."""

import contextlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from videoarray._io import files
from videoarray._stores import zarr_files

OPERATIONS = [(files, name) for name in ("get", "put", "create", "_move", "children", "tree", "remove")]
OPERATIONS.append((zarr_files, "read_direct"))


class Killed(BaseException):
    """No operation of the call succeeds after this, so it cannot tidy up."""


@contextlib.contextmanager
def _before_each(hook):
    def hooked(real):
        def operation(*args, **kwargs):
            hook()
            return real(*args, **kwargs)

        return operation

    with pytest.MonkeyPatch.context() as patch:
        for module, name in OPERATIONS:
            patch.setattr(module, name, hooked(getattr(module, name)))
        yield


@contextlib.contextmanager
def paused_at(step, other):
    """Run `other` to its end before operation number `step`. Gives a list that then holds its result."""
    steps, outcome = itertools.count(), []
    with _before_each(lambda: next(steps) == step and outcome.append(other())):
        yield outcome


def killed_at(step, call):
    """Whether `call` got as far as operation number `step`, where it dies."""
    steps = itertools.count()

    def die():
        if next(steps) >= step:
            raise Killed

    with contextlib.suppress(Killed), _before_each(die):
        call()
        return False
    return True


def taking_turns(seed, *calls):
    """Run the calls one at a time, changing over at operations drawn from `seed`. Gives their futures."""
    draw, own = random.Random(seed), threading.local()
    turns = [threading.Semaphore(0) for _ in calls]
    running, chance = list(turns), draw.choice([0.05, 0.2, 0.9])

    def change_over():
        if draw.random() < chance:
            draw.choice(running).release()
            own.turn.acquire()

    def run(call, turn):
        own.turn = turn
        turn.acquire()
        try:
            return call()
        finally:
            running.remove(turn)
            if running:
                draw.choice(running).release()

    turns[0].release()
    with _before_each(change_over), ThreadPoolExecutor(len(calls)) as pool:
        return [pool.submit(run, call, turn) for call, turn in zip(calls, turns, strict=True)]
