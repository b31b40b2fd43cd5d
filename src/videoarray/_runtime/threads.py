"""Divide the cores among reads, and end a thread's work when nobody waits for it any more.

Note [Reads that count]
    A read chooses its threads once, and may then run for hours. So it leaves cores only to reads for which
    somebody is waiting. What is decoded ahead for a loop that has paused, or that was left by ``break`` or by
    an exception, ends within moments. Counting that would halve the next loop's speed from start to end.
"""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import Context, ContextVar, copy_context
from typing import Any, Protocol

import numpy as np

from videoarray._runtime.forking import after_fork
from videoarray._runtime.limits import cores, limit

# For each read, the context of its thread. There is no lock, since changing or copying a dict is atomic.
_reads_under_way: dict[object, Context] = {}
after_fork(_reads_under_way.clear)
# Whom this thread works for, whom that one works for, and so on. A thread of the user's has none.
_recipients: ContextVar[tuple["Recipient", ...]] = ContextVar("recipients", default=())
_stop_signals: ContextVar[tuple["Signal", ...]] = ContextVar("stop_signals", default=())


class Signal(Protocol):
    """Tells whether somebody has given up waiting, as a `threading.Event` does."""

    def is_set(self) -> bool: ...


class Unwanted(BaseException):
    """Ends a thread's job once nobody waits for it. It is no Exception, so that it is never retried."""


class Recipient:
    """Whoever takes the results of some helper threads, as those threads see it."""

    def __init__(self) -> None:
        self.is_waiting = False  # for a result, just now
        self.given_up = threading.Event()


def divide_threads(runs: int, threads: int = 0) -> tuple[int, int]:
    """How many of `runs` to decode side by side, and how many threads each may use.

    A core for each run scales best, so decoders get only the cores that are left over. The cores are
    `threads`, or by default ``videoarray.threads`` shared with other reads: see Note [Reads that count].
    """
    concurrent_reads = 1
    if not threads:
        concurrent_reads += sum(map(_is_awaited, _reads_under_way.copy().values()))
        threads = limit("threads", cores())
    runs_side_by_side = max(1, min(runs, threads // concurrent_reads))
    threads_a_run = max(1, threads // max(runs, concurrent_reads))
    return runs_side_by_side, threads_a_run


def _is_awaited(read: Context) -> bool:
    """True if somebody is waiting for the read whose thread has this context."""
    if any(signal.is_set() for signal in read.get(_stop_signals, ())):
        return False
    return all(recipient.is_waiting for recipient in read.get(_recipients, ()))


def idle_cores() -> int:
    """The cores for a moment's work: an equal share with every read under way, also those that read ahead."""
    return max(1, limit("threads", cores()) // (1 + len(_reads_under_way)))


@contextlib.contextmanager
def busy() -> Iterator[None]:
    """Marks a read as under way, for `divide_threads` and `idle_cores`."""
    read = object()
    try:
        _reads_under_way[read] = copy_context()
        yield
    finally:
        _reads_under_way.pop(read, None)  # a fork may have cleared it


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


def stoppable_context(recipient: Recipient) -> Context:
    """A context in which to run a helper thread for a `recipient`, so that it can be told to stop.

    There `check_wanted` raises once the recipient has given up, or once it would raise in this thread. The
    context also has this thread's `np.errstate`.
    """
    context = Context()
    context.run(_stop_signals.set, (*_stop_signals.get(), recipient.given_up))
    context.run(_recipients.set, (*_recipients.get(), recipient))
    context.run(np.seterr, **np.geterr())
    context.run(np.seterrcall, np.geterrcall())
    return context
