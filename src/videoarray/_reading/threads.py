"""Run jobs on threads that last no longer than the call."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from videoarray._values.forking import after_fork
from videoarray._values.limits import thread_budget

Job = TypeVar("Job")
Result = TypeVar("Result")
_busy: list[None] = []
after_fork(_busy.clear)


@contextlib.contextmanager
def fair_share() -> Iterator[int]:
    """The threads for one read, given the reads that other threads have under way."""
    _busy.append(None)
    try:
        yield max(1, thread_budget() // len(_busy))
    finally:
        del _busy[-1:]


def map_in_order(
    work: Callable[[Job, threading.Event], Result], jobs: Iterable[Job], threads: int, ahead: int
) -> Iterator[Result]:
    """Results in the order of `jobs`, with at most `ahead` begun. The event tells a job to give up."""
    cancelled = threading.Event()
    if threads == 1:
        yield from (work(job, cancelled) for job in jobs)
        return
    pool = ThreadPoolExecutor(threads, "videoarray")
    begun: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            begun.append(pool.submit(work, job, cancelled))
            if len(begun) >= ahead:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        cancelled.set()
        pool.shutdown(wait=not begun, cancel_futures=True)
