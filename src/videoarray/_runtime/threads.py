"""Share out the cores among reads, and end a thread's work when nobody waits for it any more."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import Context, ContextVar
from typing import Any, Protocol

import numpy as np

from videoarray._runtime.forking import after_fork
from videoarray._runtime.limits import cores, limit

_busy: list[None] = []
after_fork(_busy.clear)
_giving_up: ContextVar[tuple["Signal", ...]] = ContextVar("giving_up", default=())


class Signal(Protocol):
    """Tells whether somebody has given up waiting, as a `threading.Event` does."""

    def is_set(self) -> bool: ...


class Unwanted(BaseException):
    """Ends a thread's job once nobody waits for it. It is no Exception, so that it is never retried."""


def divide_threads(runs: int, threads: int = 0) -> tuple[int, int]:
    """How many of `runs` to decode side by side, and how many threads each may use.

    A core for each run scales best, so decoders get only the cores that are left over. The cores are
    `threads`, or by default ``videoarray.threads`` shared with the reads that are under way.
    """
    rivals, threads = (1, threads) if threads else (len(_busy) + 1, limit("threads", cores()))
    return max(1, min(runs, threads // rivals)), max(1, threads // max(runs, rivals))


@contextlib.contextmanager
def busy() -> Iterator[None]:
    """Marks a read as under way, for `divide_threads`."""
    _busy.append(None)
    try:
        yield
    finally:
        del _busy[-1:]


def check_wanted() -> None:
    """Raise `Unwanted` if this thread's caller has given up. Only the main thread hears of Ctrl-C."""
    if any(signal.is_set() for signal in _giving_up.get()):
        raise Unwanted


def push_signal(signal: Signal) -> None:
    """Until `pop_signal`, `check_wanted` raises once this is set, also in the threads that are started."""
    _giving_up.set((*_giving_up.get(), signal))


def pop_signal() -> Any:
    *others, last = _giving_up.get()
    _giving_up.set(tuple(others))
    return last


def until(given_up: threading.Event) -> Context:
    """A context for another thread, where `check_wanted` raises once it does here or the event is set.

    It has this thread's `np.errstate`.
    """
    context = Context()
    context.run(_giving_up.set, (*_giving_up.get(), given_up))
    context.run(np.seterr, **np.geterr())
    context.run(np.seterrcall, np.geterrcall())
    return context
