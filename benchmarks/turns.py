"""Rival processes take short turns at the whole machine, and each is charged only for its own.

A shared machine's speed drifts by 15% or more within seconds. Rivals that run one after another meet
different speeds; rivals that alternate ten times a second meet the same.
"""

import contextlib
import os
import signal
from collections import deque
from collections.abc import Sequence
from time import perf_counter

from processes import Launcher, ReaderError
from stopwatch import Job, Span, Timing

TURN_SECONDS = 0.1  # Long beside the millisecond that it takes to fill the processor's caches again.


class Runner:
    """A job in a process that is stopped but for its turns."""

    def __init__(self, launcher: Launcher, job: Job):
        self._pid, self._pipe = launcher.start(job)
        self._turns: list[Span] = []
        self.outcome: Timing | ReaderError | None = None

    @property
    def seconds_per_frame(self) -> float:
        shared = (min(b, d) - max(a, c) for a, b in self.outcome.spans for c, d in self._turns)
        return sum(seconds for seconds in shared if seconds > 0) / self.outcome.frames

    def take_turn(self, seconds: float | None) -> None:
        start = perf_counter()
        os.kill(self._pid, signal.SIGCONT)
        if self._pipe.poll(seconds):
            try:
                self.outcome = self._pipe.recv()
            except EOFError:
                self.outcome = ReaderError("its process crashed")
            self._pipe.poll(None)  # It closes as the process ends, which must not fall in a rival's turn.
        else:
            os.kill(self._pid, signal.SIGSTOP)
        self._turns.append((start, perf_counter()))

    def close(self) -> None:
        if self.outcome is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        self._pipe.close()


def race(entries: Sequence[tuple[Launcher, Job]], turn_seconds: float | None = TURN_SECONDS) -> list[Runner]:
    """Run all to their end. Without `turn_seconds`, one after another."""
    with contextlib.ExitStack() as stack:
        runners = [stack.enter_context(contextlib.closing(Runner(*entry))) for entry in entries]
        waiting = deque(runners)
        while waiting:
            runner = waiting.popleft()
            runner.take_turn(turn_seconds if waiting else None)
            if runner.outcome is None:
                waiting.append(runner)
    return runners
