"""Hand out a job's tasks: in order to the calling thread, or side by side to threads or a cluster."""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from videoarray._jobs import plan
from videoarray._jobs.plan import Task
from videoarray._jobs.schedule import Runner
from videoarray._jobs.shared import SharedSettings, TaskResult
from videoarray._jobs.task import run_in_order, run_task


class ResultCollector(Protocol):
    """What `dispatch` needs of a `Job`, which owns the store and collects the results of the tasks."""

    @property
    def waits_to_overwrite(self) -> bool:
        """True if a store is to be overwritten, which is put off until `func` has worked once."""

    def for_tasks(self, shared: SharedSettings, *, is_here: bool) -> SharedSettings:
        """`shared` with the schema so far, and with the store if tasks can write to it where they run."""

    def take_in(self, result: TaskResult) -> None:
        """Move the pieces and outcomes out of a task's result."""


def dispatch(
    job: ResultCollector, runner: Runner, shared: SharedSettings, tasks: Sequence[Task], *, needs_trial: bool
) -> bool:
    """Run the tasks, and all that follow from them. Return True if `func` may have run side by side.

    With `needs_trial`, one batch first runs alone, to see if `func` keeps a state. If it does, all other
    batches run one at a time. A store is likewise overwritten only after one batch has succeeded.
    """
    task_numbers = itertools.count()
    waiting = deque(tasks)

    def numbered(tasks: Iterable[Task]) -> list[Task]:
        return [replace(task, number=next(task_numbers)) for task in tasks]

    def receive(result: TaskResult) -> list[Task]:
        """Take in a result, and return the tasks that follow from it."""
        job.take_in(result)
        runner.report(result.number, result.done)
        return numbered(result.later)

    while waiting and (needs_trial or job.waits_to_overwrite):
        trial, *rest = numbered(plan.trial_and_rest(waiting.popleft()))
        # Without a cluster, a single task runs in this process whatever the scheduler is.
        result = runner.call(run_task, job.for_tasks(shared, is_here=runner.client_id is None), trial)
        if result.done:  # otherwise the task had no rows, and `func` has not been tried yet
            needs_trial = False
        if result.keeps_state:
            shared = replace(shared, concurrency=1)
        following = receive(result)
        waiting.extendleft(reversed([*following, *rest]))

    if shared.concurrency == 1 and runner.is_here:
        run_all = partial(run_in_order, number=next(task_numbers), receive=receive, ahead=runner.reads_ahead)
        runner.call(run_all, job.for_tasks(shared, is_here=True), waiting)
    elif waiting:
        runner.run(
            run_task,
            partial(job.for_tasks, shared, is_here=runner.is_here),
            numbered(waiting),
            receive,
            may_grow=bool(shared.opening),
            least_threads=shared.concurrency,
        )
    return shared.concurrency != 1
