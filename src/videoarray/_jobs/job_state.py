"""What one process holds for one running job: the model, the tasks at work, and the signal to stop."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from videoarray._jobs.model import Code, Model
from videoarray._jobs.progress import ReportProgress
from videoarray._runtime.forking import after_fork

POLL_SECONDS = 0.02
REMEMBERED_JOBS = 64  # a task may start just after its job was stopped, and must find that out


@dataclass
class JobState:
    """One process's state for one job, which all its tasks in that process share. `state_of` finds it."""

    client_id: str | None = None  # of the cluster's client that began the job
    stopped: threading.Event = field(default_factory=threading.Event)
    report: ReportProgress | None = None  # set only in the process that began the job, if it has no cluster
    busy: list[None] = field(default_factory=list)  # an item for each task at work; a list needs no lock
    _setup_lock: threading.Lock = field(default_factory=threading.Lock)
    _model: Model | None = None

    def model(self, code: Code) -> Model | None:
        """`func` with what `setup` has made, which runs on first use. None once the job is stopped."""
        with self._setup_lock:
            if self._model is None and not self.stopped.is_set():
                self._model = Model(code)
            if self.stopped.is_set():  # perhaps while `setup` ran
                self._model = None
            return self._model

    def stop(self) -> None:
        """Tell the tasks to finish their batch and save what they have, and drop the model."""
        self.stopped.set()
        self._model = None
        self.report = None

    def wait_until_idle(self) -> None:
        while self.busy:
            time.sleep(POLL_SECONDS)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """A block in which one more task counts as being at work."""
        self.busy.append(None)
        try:
            yield
        finally:
            self.busy.pop()


_states: dict[str, JobState] = {}  # by the id of the job, oldest first
after_fork(_states.clear)


def state_of(job_id: str, client_id: str | None = None) -> JobState:
    """This process's state for a job, made on first use. The oldest of the stopped jobs are forgotten."""
    state = _states.setdefault(job_id, JobState(client_id))
    stopped_ids = [
        other_id
        for other_id, other in _states.copy().items()
        if other.stopped.is_set() and other_id != job_id
    ]
    for stopped_id in stopped_ids[:-REMEMBERED_JOBS]:
        _states.pop(stopped_id, None)
    return state


def clients_of_jobs() -> dict[str, str]:
    """For each job that runs on this worker and was not stopped, the id of the client that began it."""
    return {
        job_id: state.client_id
        for job_id, state in _states.copy().items()
        if state.client_id and not state.stopped.is_set()
    }


async def stop_on_worker(job_id: str) -> None:
    """Stop a job, and wait for its tasks to save their work, without holding up the worker's event loop."""
    state = state_of(job_id)
    state.stop()
    while state.busy:
        await asyncio.sleep(POLL_SECONDS)
