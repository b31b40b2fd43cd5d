"""What one process holds for each call of `map_frames`: the model, and the signal to stop."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
from numpy.typing import NDArray

from videoarray._runtime.forking import after_fork

Code = tuple[Callable[..., Any], Callable[[], Any] | None] | bytes  # func and setup, perhaps pickled
Model = Callable[[NDArray[Any]], Any]
REMEMBERED_CALLS = 64  # a task may start just after its call was stopped, and must find that out


@dataclass
class Presence:
    """What one process holds for one call: the model, the tasks at work, and the signal to stop."""

    client_id: str | None = None
    stopped: threading.Event = field(default_factory=threading.Event)
    report: Callable[[int, int], None] | None = None
    busy: int = 0
    _changed: threading.Condition = field(default_factory=threading.Condition)
    _setting_up: threading.Lock = field(default_factory=threading.Lock)
    _model: Model | None = None

    def model(self, code: Code) -> Model | None:
        """`func` with its state, made on first use. None once the call is stopped."""
        with self._setting_up:
            if self._model is None and not self.stopped.is_set():
                func, setup = cloudpickle.loads(code) if isinstance(code, bytes) else code
                state = [setup()] if setup else []
                self._model = lambda batch: func(batch, *state)
            if self.stopped.is_set():
                self._model = None
            return self._model

    def stop(self) -> None:
        """Tasks finish their batch and save what they have."""
        self.stopped.set()
        self._model = self.report = None

    def wait_until_idle(self) -> None:
        with self._changed:
            while self.busy:
                self._changed.wait(0.25)  # on Windows, Ctrl-C cannot end a wait without a limit

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with self._changed:
            self.busy += 1
        try:
            yield
        finally:
            with self._changed:
                self.busy -= 1
                self._changed.notify_all()


_presences: dict[str, Presence] = {}
after_fork(_presences.clear)


def presence_of(call_id: str, client_id: str | None = None) -> Presence:
    presence = _presences.setdefault(call_id, Presence(client_id))
    ended = [
        key for key, other in _presences.copy().items() if other.stopped.is_set() and other is not presence
    ]
    for key in ended[:-REMEMBERED_CALLS]:
        _presences.pop(key, None)
    return presence


def clients_of_calls() -> dict[str, str]:
    """For each call that a client began here and has not stopped, that client."""
    return {
        key: presence.client_id
        for key, presence in _presences.copy().items()
        if presence.client_id and not presence.stopped.is_set()
    }


async def stop_on_worker(call_id: str) -> None:
    """Returns once the call's tasks have saved their work, without holding up the worker's event loop."""
    presence = presence_of(call_id)
    presence.stop()
    while presence.busy:
        await asyncio.sleep(0.02)
