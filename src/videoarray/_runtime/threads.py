"""Divide the cores among reads, and end a thread's work when nobody waits for it any more."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import Context, ContextVar
from typing import Any, Protocol

import numpy as np

from videoarray._runtime.forking import after_fork
from videoarray._runtime.limits import cores, limit

_reads_under_way: list[None] = []  # a count, kept as a list because changing one is atomic
after_fork(_reads_under_way.clear)
_stop_signals: ContextVar[tuple["Signal", ...]] = ContextVar("stop_signals", default=())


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
    concurrent_reads = 1
    if not threads:
        concurrent_reads += len(_reads_under_way)
        threads = limit("threads", cores())
    runs_side_by_side = max(1, min(runs, threads // concurrent_reads))
    threads_a_run = max(1, threads // max(runs, concurrent_reads))
    return runs_side_by_side, threads_a_run


@contextlib.contextmanager
def busy() -> Iterator[None]:
    """Marks a read as under way, for `divide_threads`."""
    _reads_under_way.append(None)
    try:
        yield
    finally:
        del _reads_under_way[-1:]


def check_wanted() -> None:
    """Raise `Unwanted` if this thread's caller has given up. Only the main thread hears of Ctrl-C."""
    if any(signal.is_set() for signal in _stop_signals.get()):
        raise Unwanted


def push_signal(signal: Signal) -> None:
    """Make `check_wanted` raise once `signal` is set, until `pop_signal`.

    That also holds for the threads that get a `stoppable_context` from this one.
    """
    _stop_signals.set((*_stop_signals.get(), signal))


def pop_signal() -> Any:
    """Remove and return the signal that was pushed last."""
    *others, last = _stop_signals.get()
    _stop_signals.set(tuple(others))
    return last


def stoppable_context(given_up: threading.Event) -> Context:
    """A context in which to run a helper thread, so that it can be told to stop.

    There `check_wanted` raises once `given_up` is set, or once it would raise in this thread. The context
    also has this thread's `np.errstate`.
    """
    context = Context()
    context.run(_stop_signals.set, (*_stop_signals.get(), given_up))
    context.run(np.seterr, **np.geterr())
    context.run(np.seterrcall, np.geterrcall())
    return context
