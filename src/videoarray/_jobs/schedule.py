"""Run the tasks of a job on the active `Client`, or on dask's local scheduler."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
import dask.base
import dask.local
import dask.threaded
from dask.callbacks import Callback
from dask.task_spec import Task

from videoarray._io.zarr_stores import shares_writes
from videoarray._jobs.calls import POLL_SECONDS, Code, clients_of_calls, presence_of, stop_on_worker
from videoarray._jobs.tally import Report
from videoarray._jobs.task import Job
from videoarray._runtime import ctrl_c
from videoarray._runtime.cluster import scheduler
from videoarray._runtime.limits import cores

INLINE_CODE_BYTES = 2**16
STOP_SECONDS = 10
ROUND_TASKS_A_CORE = 32


class Call(NamedTuple):
    """One call of `map_frames` or `map_videos`, as its client holds it."""

    job: Job
    code: Code
    run: Callable[[Job, Code, Any], list[Any]]
    tasks: Sequence[Any]  # the last argument of `run`, for each
    report: Report  # hears of progress, from any thread
    receive: Callable[[list[Any]], list[Any]]  # gets each result in the calling thread, and gives more tasks
    may_grow: bool = False


def run_tasks(call: Call) -> None:
    client, get = scheduler()
    if client:
        return _on_cluster(client, _for_workers(call))
    if get not in (None, dask.threaded.get) or dask.config.get("pool", None):
        is_here = get in (None, dask.threaded.get, dask.local.get_sync)
        return _locally(get or dask.threaded.get, call if is_here else _for_workers(call))
    # Dask's own threads outlive a call, and a forked child would wait for ever for its parent's.
    threads = ThreadPoolExecutor(dask.config.get("num_workers", None) or cores(), "videoarray-job")
    try:
        _locally(partial(dask.threaded.get, pool=threads), call)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _for_workers(call: Call) -> Call:
    """Where another process cannot write to the store, the client saves all results."""
    store = call.job.store
    return (
        call if not store or shares_writes(store.place) else call._replace(job=replace(call.job, store=None))
    )


def _locally(get: Any, call: Call) -> None:
    job, code, run, tasks, report, receive, may_grow = call
    presence, waiting, numbers = presence_of(job.call_id), deque(tasks), itertools.count()
    # A local graph cannot grow, so a job whose tasks give more tasks goes in rounds.
    most = ROUND_TASKS_A_CORE * (dask.config.get("num_workers", None) or cores()) if may_grow else len(tasks)

    def finished(key: Any, result: list[Any], *_: object) -> None:
        if key in graph:
            following[key] = receive(result)
            result.clear()
        check_ctrl_c()

    def batch_done(start: int, count: int) -> None:
        report(start, count)
        check_ctrl_c()

    try:
        with ctrl_c.remembered(hold_first=False) as check_ctrl_c:  # `func` may be running in this thread
            presence.report = batch_done
            while waiting:
                # Dask starts with the greatest key, so they count down for a video to be done from its start.
                keys = [
                    (job.call_id, f"{10**12 - 1 - next(numbers)}") for _ in range(min(most, len(waiting)))
                ]
                graph = {key: Task(key, run, job, code, waiting.popleft()) for key in keys}
                following: dict[Any, list[Any]] = {}
                get(graph, keys, callbacks=[*Callback.active, Callback(posttask=finished)._callback])
                waiting.extendleft(reversed([task for key in keys for task in following.get(key, ())]))
    finally:
        presence.stop()
        presence.wait_until_idle()


def _on_cluster(client: Any, call: Call) -> None:
    from distributed import as_completed

    job, code, run, tasks, report, receive, _ = call
    _stop_abandoned_calls(client)
    job = replace(job, client_id=client.id)
    code = cloudpickle.dumps(code)  # so that the scheduler need not import the model
    if len(code) > INLINE_CODE_BYTES:
        # It then travels once to each worker. Unlike scattered data, it outlives the worker that holds it.
        code = client.submit(bytes, code, key=f"func-{job.call_id}")
    futures: dict[Any, Any] = {}
    numbers, completed = itertools.count(), as_completed(loop=client.loop)

    def submit(tasks: Sequence[Any], priority: int) -> None:
        keys = [(job.call_id, next(numbers)) for _ in tasks]
        shared = ([job] * len(tasks), [code] * len(tasks))
        submitted = client.map(run, *shared, tasks, key=keys, **({"priority": priority} if priority else {}))
        futures.update(zip(keys, submitted, strict=True))
        completed.update(submitted)

    try:
        with ctrl_c.remembered(hold_first=True) as check_ctrl_c:
            client.subscribe_topic(job.call_id, lambda event: report(*event[1]))
            submit(tasks, 0)
            while not completed.is_empty():
                check_ctrl_c()
                if completed.has_ready():
                    if following := receive((future := next(completed)).result()):
                        submit(following, 1)  # what has begun is finished first
                    futures.pop(future.key).release()
                else:
                    time.sleep(POLL_SECONDS)
    finally:
        with contextlib.suppress(Exception):  # the cluster may be what failed
            client.cancel(list(futures.values()))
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
