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
from videoarray._jobs.shared import Result, Shared
from videoarray._jobs.task import run_in_order, run_task


class Client(Protocol):
    """The side of a job that takes in the results."""

    @property
    def waits_to_overwrite(self) -> bool:
        """True until `func` has worked once, if a store is to be overwritten."""

    def for_tasks(self, shared: Shared, *, is_here: bool) -> Shared:
        """With the store, if tasks can write to it from where they run, and the schema so far."""

    def take_in(self, result: Result) -> None:
        """Empty a result of its pieces and outcomes."""


def dispatch(
    client: Client, runner: Runner, shared: Shared, tasks: Sequence[Task], *, needs_trial: bool
) -> bool:
    """Run the tasks, and those that they give. With `needs_trial`, `func` may turn out to keep a state.

    True if calls of `func` may have run side by side.
    """
    numbers, waiting = itertools.count(), deque(tasks)

    def numbered(tasks: Iterable[Task]) -> list[Task]:
        return [replace(task, number=next(numbers)) for task in tasks]

    def receive(result: Result) -> list[Task]:
        client.take_in(result)
        runner.report(result.number, result.done)
        return numbered(result.later)

    while waiting and (needs_trial or client.waits_to_overwrite):
        trial, *rest = numbered(plan.trial_and_rest(waiting.popleft()))
        result = runner.call(run_task, client.for_tasks(shared, is_here=runner.client_id is None), trial)
        if result.done:
            needs_trial = False
        if result.keeps_state:
            shared = replace(shared, concurrency=1)
        waiting.extendleft(reversed([*receive(result), *rest]))
    if shared.concurrency == 1 and runner.is_here:
        run = partial(run_in_order, number=next(numbers), receive=receive, ahead=runner.reads_ahead)
        runner.call(run, client.for_tasks(shared, is_here=True), waiting)
    elif waiting:
        runner.run(
            run_task,
            partial(client.for_tasks, shared, is_here=runner.is_here),
            numbered(waiting),
            receive,
            may_grow=bool(shared.opening),
            least_threads=shared.concurrency,
        )
    return shared.concurrency != 1
