"""The one evaluator: given rows of an expression, it yields their values in order.

It first plans, going from the result down to the videos, and notes which rows of each node are needed and
when. A chain of operations becomes one `Program`. A video, a function of the user's, and whatever is used at
several shifts become a `Ring` each. Then the rows are pulled through.
"""

import heapq
from collections.abc import Generator, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.columns import compact, token_of_rows, values_at
from videoarray._expressions.evaluation_plan import EvaluationPlan, Precomputed
from videoarray._expressions.labels import times_of
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.operands import resolved
from videoarray._expressions.parts import earliest_frames
from videoarray._expressions.program import Program
from videoarray._expressions.reductions import Partial
from videoarray._expressions.requests import ReadSettings, RunHint, Status
from videoarray._expressions.rings import Consumer, empty_rows
from videoarray._expressions.targets import Target
from videoarray._model.index import Floats, Ints
from videoarray._planning.selecting import Numbers, as_array


class RowBatch(NamedTuple):
    """Some rows of an expression. `pixels` has time first, and the caller may change it."""

    rows: Ints
    pixels: NDArray[Any]
    status: Status
    frames: Ints
    times: Floats


def stream(
    expression: Expression,
    groups: Sequence[Numbers],
    *,
    threads: int = 0,
    ahead: bool = True,
    cut: bool = True,
    warn: bool = True,
    precomputed: Precomputed | None = None,
    run_hint: RunHint | None = None,
) -> Generator[RowBatch, None, None]:
    """Yield a batch for each group of rows. The rows may come in any order and with repeats.

    Parameters
    ----------
    threads
        With 1, all is done on the caller's thread. 0 stands for all cores.
    ahead
        If False, nothing is decoded before it is asked for, so that memory follows one batch.
    cut
        If False, rising frames take one decoder, and so one seek.
    warn
        Whether damage gives a warning. It always shows in the status, and raises if that is its video's
        policy.
    precomputed
        The values of nodes that other tasks have computed. Without it, lazy constants are computed first.
    run_hint
        Its starts count the rows of all the groups, and each is the start of a group.
    """
    edges = np.cumsum([0, *map(len, groups)])
    if edges[-1] == 0:
        return
    if precomputed is None:
        expression = resolved(expression, 0)
    rows = np.concatenate([as_array(group) for group in groups])
    due = np.repeat(edges[:-1], np.diff(edges))  # the rows of a group are all due at its start
    consumer = Consumer(rows, due, edges)
    settings = ReadSettings(
        threads, warns=warn, is_one_row=len(rows) == 1, reads_ahead=ahead, splits_runs=cut, run_hint=run_hint
    )
    plan = EvaluationPlan([expression], settings, precomputed or {})
    plan.add_consumer(expression, consumer)
    plan.connect()

    frames = as_array(values_at(expression.frames, rows))
    times = times_of(expression, rows)
    for start, stop in pairwise(edges.tolist()):
        # The pixels get no name here, which would keep them in memory while the caller works.
        yield RowBatch(
            rows[start:stop],
            *consumer.take(start, stop, writable=True),
            frames[start:stop],
            times[start:stop],
        )


def each_frame(
    expression: Expression, rows: Numbers, threads: int = 0, *, cut: bool = True
) -> Iterator[NDArray[Any]]:
    """Yield the pixels of each row in turn. They must not be changed. The options are those of `stream`."""
    if not len(rows):
        return
    expression = resolved(expression, 0)
    consumer = Consumer(as_array(rows), due=np.arange(len(rows)))
    plan = EvaluationPlan([expression], ReadSettings(threads, splits_runs=cut), {})
    plan.add_consumer(expression, consumer)
    plan.connect()
    for position in range(len(rows)):
        yield consumer.take_one(position)


def evaluate(
    wanted: Sequence[tuple[Target, Numbers]], threads: int, precomputed: Precomputed, *, cut: bool = True
) -> tuple[list[NDArray[Any] | Partial], int]:
    """Compute some rows of several targets from one reading.

    Gives the results and the worst status of a frame. The result of a target is its rows, with time first, or
    for a fold its partial result over them. The rows of each must follow the order of their frames, unless it
    is the only one.
    """
    first_target, first_rows = wanted[0]
    if len(wanted) == 1 and not first_target.fold:
        (batch,) = stream(
            first_target.expression, [first_rows], threads=threads, precomputed=precomputed, cut=cut
        )
        return [batch.pixels], int(batch.status.max())

    roots = [target.expression for target, _ in wanted]
    plan = EvaluationPlan(roots, ReadSettings(threads, splits_runs=cut), precomputed)
    programs: dict[Any, Program] = {}  # targets whose rows go in step through the same frames share one
    results: list[NDArray[Any] | Partial] = []
    for target, rows in wanted:
        due = compact(earliest_frames(target.expression, rows))
        program = programs.setdefault(token_of_rows(due), plan.new_program(as_array(due)))
        expression = target.expression
        if target.fold:
            reduction = target.fold.reduction
            nodes = expression.operands if reduction.takes_operands else (expression,)
            values = [plan.value_in(program, node, rows) for node in nodes]
            results.append(program.add_fold(expression, values, reduction, as_array(rows)))
        else:
            out = empty_rows(expression, len(rows))
            program.add_output(plan.value_in(program, expression, rows), out)
            results.append(out)
    plan.connect()
    return results, _run_together(list(programs.values()))


def _run_together(programs: list[Program]) -> int:
    """Run the steps of all programs in the order in which they are due, and give the worst status."""
    worst_status = 0
    all_steps = heapq.merge(*(program.steps() for program in programs), key=lambda step: step.due)
    for step in all_steps:
        status = step.program.run(step.start, step.stop)
        worst_status = max(worst_status, int(status.max()))
    return worst_status
