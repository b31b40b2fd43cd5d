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
    push_signal(threading.Event())  # dask's threads run each task in a copy of this thread's context


def _finish(graph: Any, state: Any, has_failed: bool) -> None:
    signal = pop_signal()
    if has_failed:
        signal.set()


_CALLBACK = Callback(start=_start, finish=_finish)


def watch_local_schedulers() -> None:
    """From now on, they tell their tasks when they give up. It is the only hook that every `compute` has."""
    _CALLBACK.register()


class _Cancellation:
    """A signal that is set while a cluster has no use for a task that one of its workers is running."""

    def __init__(self, task_state: Any) -> None:
        self._task_state, self.was_set = task_state, False

    def is_set(self) -> bool:
        is_cancelled: bool = self._task_state.state == "cancelled"
        self.was_set |= is_cancelled
        return is_cancelled


@contextlib.contextmanager
def until_cancelled() -> Iterator[None]:
    """A block of a task, which ends early if that is cancelled on a cluster."""
    worker = current_worker()
    state = worker and worker.state.tasks.get(worker.active_threads.get(threading.get_ident()))
    if not state:
        yield
        return
    push_signal(cancellation := _Cancellation(state))
    try:
        yield
    except Unwanted:
        if not cancellation.was_set:
            raise
        from distributed import Reschedule

        raise Reschedule from None  # in case it has been asked for again meanwhile
    finally:
        pop_signal()
