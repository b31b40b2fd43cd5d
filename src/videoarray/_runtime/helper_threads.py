"""Run a job on another thread: one that has just finished a job if there is any, or else a new one.

Starting a thread, and setting up its colour conversion, takes as long as decoding a small picture. A thread
waits only a moment for its next job, so nothing is left running once reading pauses.
"""

import threading
from collections import deque
from collections.abc import Callable

from videoarray._runtime.forking import after_fork

LINGER_SECONDS = 0.02
_Job = Callable[[], None]


class HelperThreads:
    """The threads that work for readers. Their number has no limit, so a job never waits for another."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._has_job = threading.Condition(threading.Lock())  # guards the two below
        self._jobs: deque[_Job] = deque()
        self._idle_count = 0

    def start(self, job: _Job) -> None:
        """Begin a job, which must handle its own errors."""
        with self._has_job:
            self._jobs.append(job)
            if len(self._jobs) <= self._idle_count:
                self._has_job.notify()
                return
        threading.Thread(target=self._serve, name="videoarray").start()

    def _serve(self) -> None:
        while True:
            with self._has_job:
                self._idle_count += 1
                self._has_job.wait_for(lambda: self._jobs, LINGER_SECONDS)
                self._idle_count -= 1
                if not self._jobs:
                    return
                job = self._jobs.popleft()
            job()
            del job  # it refers to a read's frames and decoders


HELPER_THREADS = HelperThreads()
after_fork(HELPER_THREADS.reset)
