"""Run the tasks of `map_frames` on the active `Client`, or on dask's local scheduler."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cloudpickle
import dask.base
import dask.threaded
from dask.callbacks import Callback
from dask.task_spec import Task

from videoarray._inference.outputs import Piece
from videoarray._inference.task import Job, run_for, run_task, stop_run
from videoarray._planning.selection import Frames
from videoarray._reading.reader import Part

Work = tuple[Part, int, Frames]


def run_tasks(
    job: Job,
    tasks: Sequence[Work],
    report: Callable[[int, int], None],
    receive: Callable[[list[Piece]], None],
) -> None:
    """`report` hears of progress, from any thread; `receive` gets each task's pieces, in this one."""
    get = dask.base.get_scheduler() or dask.threaded.get
    client = getattr(get, "__self__", None)
    if "distributed" in sys.modules and isinstance(client, sys.modules["distributed"].Client):
        _on_cluster(client, job, tasks, report, receive)
    else:
        _locally(get, job, tasks, report, receive)


def _locally(
    get: Any,
    job: Job,
    tasks: Sequence[Work],
    report: Callable[[int, int], None],
    receive: Callable[[list[Piece]], None],
) -> None:
    run = run_for(job.run_id)
    run.report = report
    # Dask starts with the greatest key, so they count down for the video to be done from its start.
    keys = [(job.run_id, f"{len(tasks) - at:09}") for at in range(len(tasks))]
    graph = {key: Task(key, run_task, job, *task) for key, task in zip(keys, tasks, strict=True)}

    def finished(key: Any, result: list[Piece], *_: object) -> None:
        if key in graph:
            receive(result)
            result.clear()

    try:
        get(graph, keys, callbacks=[*Callback.active, Callback(posttask=finished)._callback])
    finally:
        run.stop()
        with run.changed:  # the other threads finish their batch and save what they have
            while run.busy:
                run.changed.wait(0.25)


def _on_cluster(
    client: Any,
    job: Job,
    tasks: Sequence[Work],
    report: Callable[[int, int], None],
    receive: Callable[[list[Piece]], None],
) -> None:
    from distributed import as_completed

    job = replace(job, code=cloudpickle.dumps(job.code))  # so that the scheduler need not import the model
    client.subscribe_topic(job.run_id, lambda event: report(*event[1]))
    keys = [(job.run_id, at) for at in range(len(tasks))]
    futures = client.map(run_task, [job] * len(tasks), *zip(*tasks, strict=True), key=keys)
    try:
        for future in as_completed(futures):
            receive(future.result())
            future.release()
    finally:
        with contextlib.suppress(Exception):  # the cluster may be what failed
            client.cancel(futures)
            client.unsubscribe_topic(job.run_id)
            client.run(stop_run, job.run_id, on_error="ignore", callback_timeout=10)
