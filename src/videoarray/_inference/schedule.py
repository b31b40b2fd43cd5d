"""Run the tasks of `map_frames` on the active `Client`, or on dask's local scheduler."""

import contextlib
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
import dask.base
import dask.threaded
from dask.callbacks import Callback
from dask.task_spec import Task

from videoarray._inference.calls import POLL_SECONDS, Code, clients_of_calls, presence_of, stop_on_worker
from videoarray._inference.tally import Report
from videoarray._inference.task import Input, Job, run_task
from videoarray._model.pieces import Piece
from videoarray._planning.selecting import Frames
from videoarray._runtime import ctrl_c
from videoarray._runtime.forking import after_fork
from videoarray._runtime.limits import cores, current_worker

Work = tuple[Input, int, Frames]
INLINE_CODE_BYTES = 2**16
STOP_SECONDS = 10


class Call(NamedTuple):
    """One call of `map_frames`, as its client holds it."""

    job: Job
    code: Code
    tasks: Sequence[Work]
    report: Report  # hears of progress, from any thread
    receive: Callable[[list[Piece]], None]  # gets each task's pieces, in the calling thread


def run_tasks(call: Call) -> None:
    # Inside a task, waiting for more tasks could take the cluster's last thread.
    get = None if current_worker() else dask.base.get_scheduler()
    client = getattr(get, "__self__", None)
    if "distributed" in sys.modules and isinstance(client, sys.modules["distributed"].Client):
        if client not in _inherited_clients:
            return _on_cluster(client, call)
    elif get not in (None, dask.threaded.get) or dask.config.get("pool", None):
        return _locally(get or dask.threaded.get, call)
    # Dask's own threads outlive a call, and a forked child would wait for ever for its parent's.
    threads = ThreadPoolExecutor(dask.config.get("num_workers", None) or cores(), "videoarray-job")
    try:
        _locally(partial(dask.threaded.get, pool=threads), call)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _note_inherited_client() -> None:
    """Mark the parent's client as unusable in a forked child, which lacks its thread."""
    with contextlib.suppress(KeyError, ValueError):
        _inherited_clients.append(sys.modules["distributed"].default_client())


_inherited_clients: list[Any] = []
after_fork(_note_inherited_client)


def _locally(get: Any, call: Call) -> None:
    job, code, tasks, report, receive = call
    presence = presence_of(job.call_id)
    # Dask starts with the greatest key, so they count down for the video to be done from its start.
    keys = [(job.call_id, f"{len(tasks) - at:09}") for at in range(len(tasks))]
    graph = {key: Task(key, run_task, job, code, *task) for key, task in zip(keys, tasks, strict=True)}

    def finished(key: Any, result: list[Piece], *_: object) -> None:
        if key in graph:
            receive(result)
            result.clear()
        check_ctrl_c()

    def batch_done(start: int, count: int) -> None:
        report(start, count)
        check_ctrl_c()

    try:
        with ctrl_c.remembered(hold_first=False) as check_ctrl_c:  # `func` may be running in this thread
            presence.report = batch_done
            get(graph, keys, callbacks=[*Callback.active, Callback(posttask=finished)._callback])
    finally:
        presence.stop()
        presence.wait_until_idle()


def _on_cluster(client: Any, call: Call) -> None:
    from distributed import as_completed

    job, code, tasks, report, receive = call
    _stop_abandoned_calls(client)
    job = replace(job, client_id=client.id)
    code = cloudpickle.dumps(code)  # so that the scheduler need not import the model
    if len(code) > INLINE_CODE_BYTES:
        # It then travels once to each worker. Unlike scattered data, it outlives the worker that holds it.
        code = client.submit(bytes, code, key=f"func-{job.call_id}")
    keys, futures = [(job.call_id, at) for at in range(len(tasks))], []
    try:
        with ctrl_c.remembered(hold_first=True) as check_ctrl_c:
            client.subscribe_topic(job.call_id, lambda event: report(*event[1]))
            shared = [job] * len(tasks), [code] * len(tasks)
            futures = client.map(run_task, *shared, *zip(*tasks, strict=True), key=keys)
            completed = as_completed(futures)
            while not completed.is_empty():
                check_ctrl_c()
                if completed.has_ready():
                    receive((future := next(completed)).result())
                    future.release()
                else:
                    time.sleep(POLL_SECONDS)
    finally:
        with contextlib.suppress(Exception):  # the cluster may be what failed
            client.cancel(futures)
            client.unsubscribe_topic(job.call_id)
        _stop(client, job.call_id)


def _stop_abandoned_calls(client: Any) -> None:
    """Stop the calls of killed clients, whose models may fill the workers' GPUs."""
    with contextlib.suppress(OSError):
        found = client.run(clients_of_calls, on_error="ignore", callback_timeout=STOP_SECONDS)
        if owners := {call_id: owner for calls in found.values() for call_id, owner in calls.items()}:
            connected = client.run_on_scheduler(_connected_clients)
            for call_id, owner in owners.items():
                if owner not in connected:
                    _stop(client, call_id)


def _connected_clients(dask_scheduler: Any) -> list[str]:
    return list(dask_scheduler.clients)


def _stop(client: Any, call_id: str) -> None:
    with contextlib.suppress(Exception):
        client.run(stop_on_worker, call_id, on_error="ignore", callback_timeout=STOP_SECONDS)
