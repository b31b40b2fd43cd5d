"""Run jobs on threads, and end them when their caller gives up."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, ContextVar
from typing import TypeVar

from videoarray._runtime.forking import after_fork
from videoarray._runtime.limits import thread_budget

Job = TypeVar("Job")
Result = TypeVar("Result")
_busy: list[None] = []
after_fork(_busy.clear)
_giving_up: ContextVar[tuple[threading.Event, ...]] = ContextVar("giving_up", default=())


class Unwanted(BaseException):
    """Ends a thread's job once nobody waits for it. It is no Exception, so that it is never retried."""


@contextlib.contextmanager
def fair_share() -> Iterator[int]:
    """The threads for one read, given the reads that other threads have under way."""
    _busy.append(None)
    try:
        yield max(1, thread_budget() // len(_busy))
    finally:
        del _busy[-1:]


def check_wanted() -> None:
    """Called between frames, and while waiting for a server. Only the main thread hears of Ctrl-C."""
    if any(event.is_set() for event in _giving_up.get()):
        raise Unwanted


def until(given_up: threading.Event) -> Context:
    """A context for another thread, where `check_wanted` raises once it does here or the event is set."""
    context = Context()
    context.run(_giving_up.set, (*_giving_up.get(), given_up))
    return context


def map_in_order(
    work: Callable[[Job], Result], jobs: Iterable[Job], threads: int, ahead: int
) -> Iterator[Result]:
    """Results in the order of `jobs`, with at most `ahead` begun."""
    if threads == 1:
        yield from map(work, jobs)
        return
    pool, given_up = ThreadPoolExecutor(threads, "videoarray"), threading.Event()
    begun: deque[Future[Result]] = deque()
    finished = False
    try:
        for job in jobs:
            begun.append(pool.submit(until(given_up).run, work, job))
            if len(begun) >= ahead:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
        finished = True
    finally:
        given_up.set()
        pool.shutdown(wait=finished, cancel_futures=True)
