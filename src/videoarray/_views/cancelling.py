"""End the tasks of a computation that was given up, as after Ctrl-C. Dask lets running tasks go on.

A task may decode for minutes, and would keep its thread from the next computation. So it calls `check_wanted`
for each frame, and this module tells that function when the task's scheduler has stopped waiting.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from dask.callbacks import Callback

from videoarray._runtime.limits import current_worker
from videoarray._runtime.threads import Unwanted, pop_signal, push_signal


def _start(graph: Any) -> None:
    """A local scheduler calls this as it begins a computation, which gets a signal of its own."""
    push_signal(threading.Event())  # dask's threads run each task in a copy of this thread's context


def _finish(graph: Any, state: Any, has_failed: bool) -> None:
    """A local scheduler calls this as it ends.

    After an error or Ctrl-C, its running tasks are told to stop.
    """
    signal = pop_signal()
    if has_failed:
        signal.set()


_CALLBACK = Callback(start=_start, finish=_finish)


def watch_local_schedulers() -> None:
    """From now on, dask's local schedulers tell their tasks when they give up.

    A callback for all computations is the only hook that every `compute` has.
    """
    _CALLBACK.register()


class _Cancellation:
    """A signal that is set while a cluster has no use for a task that one of its workers is running."""

    def __init__(self, task_state: Any) -> None:
        self._task_state = task_state
        self.was_set = False

    def is_set(self) -> bool:
        is_cancelled: bool = self._task_state.state == "cancelled"
        self.was_set |= is_cancelled
        return is_cancelled


@contextlib.contextmanager
def until_cancelled() -> Iterator[None]:
    """Wrap the work of a task, so that it ends early if a cluster cancels the task."""
    task_state = _state_of_running_task()
    if task_state is None:
        yield
        return
    cancellation = _Cancellation(task_state)
    push_signal(cancellation)
    try:
        yield
    except Unwanted:
        if not cancellation.was_set:
            raise
        from distributed import Reschedule

        raise Reschedule from None  # in case it has been asked for again meanwhile
    finally:
        pop_signal()


def _state_of_running_task() -> Any:
    """The worker's record of the task that this thread runs. None outside a cluster's task."""
    worker = current_worker()
    if not worker:
        return None
    key = worker.active_threads.get(threading.get_ident())
    return worker.state.tasks.get(key)
