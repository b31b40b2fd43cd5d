"""What one process holds for one call of a job: the model, the tasks at work, and the signal to stop."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from videoarray._jobs.model import Code, Model
from videoarray._jobs.progress import Report
from videoarray._runtime.forking import after_fork

POLL_SECONDS = 0.02
REMEMBERED_CALLS = 64  # a task may start just after its call was stopped, and must find that out


@dataclass
class CallState:
    """One process's state for one call. `state_of` finds it."""

    client_id: str | None = None
    stopped: threading.Event = field(default_factory=threading.Event)
    report: Report | None = None
    busy: list[None] = field(default_factory=list)  # an entry for each task at work
    _setting_up: threading.Lock = field(default_factory=threading.Lock)
    _model: Model | None = None

    def model(self, code: Code) -> Model | None:
        """`func` with its state, made on first use. None once the call is stopped."""
        with self._setting_up:
            if self._model is None and not self.stopped.is_set():
                self._model = Model(code)
            if self.stopped.is_set():
                self._model = None
            return self._model

    def stop(self) -> None:
        """Tell the tasks to finish their batch and save what they have, and drop the model."""
        self.stopped.set()
        self._model = self.report = None

    def wait_until_idle(self) -> None:
        while self.busy:
            time.sleep(POLL_SECONDS)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self.busy.append(None)
        try:
            yield
        finally:
            self.busy.pop()


_states: dict[str, CallState] = {}
after_fork(_states.clear)


def state_of(call_id: str, client_id: str | None = None) -> CallState:
    state = _states.setdefault(call_id, CallState(client_id))
    ended = [key for key, other in _states.copy().items() if other.stopped.is_set() and key != call_id]
    for key in ended[:-REMEMBERED_CALLS]:
        _states.pop(key, None)
    return state


def clients_of_calls() -> dict[str, str]:
    """For each call that a client began here and has not stopped, that client."""
    calls = _states.copy().items()
    return {key: call.client_id for key, call in calls if call.client_id and not call.stopped.is_set()}


async def stop_on_worker(call_id: str) -> None:
    """Returns once the call's tasks have saved their work, without holding up the worker's event loop."""
    state = state_of(call_id)
    state.stop()
    while state.busy:
        await asyncio.sleep(POLL_SECONDS)
