"""What the tasks of a dask graph do. `planner.py` decides which there are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from dask.sizeof import sizeof
from numpy.typing import NDArray

from videoarray._decoding import pool
from videoarray._expressions.nodes.operands import Operand
from videoarray._expressions.parts import Subexpression
from videoarray._expressions.quantiles.definition import Quantiles
from videoarray._expressions.quantiles.selection import quantiles_of
from videoarray._expressions.reductions import Partial, Reduction
from videoarray._expressions.stream import evaluate
from videoarray._expressions.targets import Fold, Target
from videoarray._expressions.traversal import distinct_reads, has_streamed_node
from videoarray._model.index import Ints
from videoarray._planning.selecting import Numbers
from videoarray._runtime.cluster import futures_in
from videoarray._runtime.limits import cores, limit
from videoarray._runtime.threads import divide_threads
from videoarray._views.cancelling import until_cancelled

Tasks = dict[Any, Any]  # by key


class TaskInput(NamedTuple):
    """What one input of a task holds: some `rows` of the node with this `token`, or with None a constant."""

    token: str
    rows: Numbers | None


@dataclass(frozen=True)
class TaskSpec:
    """What a task that evaluates must know, besides its expressions and their rows."""

    folds: tuple[Fold | None, ...]  # for each expression
    inputs: tuple[TaskInput, ...]
    concurrent_reads: int  # how many tasks of the computation can decode at the same time
    streams_gops: bool


@dataclass(frozen=True)
class Evaluated:
    """A task's results, and the worst status of the frames that it read."""

    results: list[Any]
    status: int

    def __sizeof__(self) -> int:
        return int(sizeof(self.results))


class BlockPart(NamedTuple):
    """The rows that one task gives to a block."""

    result_number: int  # among the task's results
    result_rows: Ints
    block_rows: Ints  # where each of those goes


@dataclass(frozen=True)
class BlockLayout:
    """How a block is put together from the results of tasks."""

    time_axis: int | None  # None for a single row, which has no such axis
    parts: tuple[BlockPart, ...] = ()  # one for each task. With none, it is all of one task's only result.


def needs_all_rows(target: Target) -> bool:
    """True for a fold that has no partial results, so that it must be the only output of a single task."""
    return target.fold is not None and isinstance(target.fold.reduction, Quantiles)


def is_read_in_task(operand: Operand, target: Target) -> bool:
    """True for a lazy operand that the target's task computes itself, a block at a time.

    As its inputs, a task that needs all rows would hold all the blocks. Those on a cluster are held anyway.
    """
    if not needs_all_rows(target) or not operand.has_rows:
        return False
    is_large = len(operand) * operand.row_bytes > limit("look-ahead") // 8
    return is_large and not futures_in(operand.values.array.dask)


def run(subexpression: Subexpression, spec: TaskSpec, *inputs: Any) -> Evaluated:
    """Evaluate a task's expressions."""
    precomputed = precomputed_from(spec, inputs)
    wanted = [
        (Target(expression, fold), rows)
        for (expression, rows), fold in zip(subexpression.wanted, spec.folds, strict=True)
    ]
    first_target, _ = wanted[0]
    with until_cancelled():
        if needs_all_rows(first_target):
            values, status = quantiles_of(first_target, precomputed)
            return Evaluated([values[np.newaxis]], status)  # as the only row of its block
        threads, has_spare_cores = threads_for(spec)
        results, status = evaluate(wanted, threads, precomputed, cut=has_spare_cores)
    release_spent_decoders(subexpression, spec)
    return Evaluated(results, status)


def release_spent_decoders(subexpression: Subexpression, spec: TaskSpec) -> None:
    """After one of several tasks with windows, free the idle decoders of its videos.

    Its last window ends within a GOP that the next task reads from its start. The pool would keep each such
    decoder for a reader that might go on from there.
    """
    if spec.concurrent_reads > 1 and has_streamed_node(*subexpression.expressions):
        for read in distinct_reads(*subexpression.expressions):
            pool.release(read.reader.streams)


def precomputed_from(spec: TaskSpec, inputs: Sequence[Any]) -> dict[str, Any]:
    """A task's inputs as the evaluator takes them. Any that the `spec` does not list only made it wait."""
    precomputed: dict[str, Any] = {}
    for (token, rows), values in zip(spec.inputs, inputs, strict=False):
        if rows is None:
            precomputed[token] = np.asanyarray(values)
        else:
            precomputed.setdefault(token, []).append((rows, values))
    return precomputed


def threads_for(spec: TaskSpec) -> tuple[int, bool]:
    """The threads that a task may use, with 0 for all cores, and whether other tasks leave it spare cores."""
    _, threads = divide_threads(spec.concurrent_reads)
    has_spare_cores = threads > 1
    if spec.streams_gops and spec.concurrent_reads == 1:
        threads = 0
    elif spec.streams_gops:  # such a task is long, so it has a second thread for when the others have ended
        threads = max(threads, min(2, limit("threads", cores())))
    return threads, has_spare_cores


def assemble_block(layout: BlockLayout, *evaluated: Evaluated) -> NDArray[Any]:
    """A block from the results of tasks. It shares its memory with no other block."""
    rows: NDArray[Any]
    if layout.parts:
        pieces = []
        for part, task in zip(layout.parts, evaluated, strict=True):
            pieces.append(task.results[part.result_number][part.result_rows])
        block_rows = np.concatenate([part.block_rows for part in layout.parts])
        joined = np.ma.concatenate(pieces) if np.ma.isMaskedArray(pieces[0]) else np.concatenate(pieces)
        del pieces  # so that there are never three copies
        rows = joined[np.argsort(block_rows)]
    else:
        rows = evaluated[0].results[0]
    if layout.time_axis is None:
        return rows[0, ...]
    return np.moveaxis(rows, 0, layout.time_axis)


def run_for_block(
    subexpression: Subexpression, spec: TaskSpec, layout: BlockLayout, *inputs: Any
) -> NDArray[Any]:
    """`run` and `assemble_block` as one task."""
    return assemble_block(layout, run(subexpression, spec, *inputs))


def merge(reduction: Reduction, result_numbers: Sequence[int | None], *inputs: Any) -> Partial:
    """Merge partial results into one.

    An input whose result number is None is a partial result itself. Any other is a task's `Evaluated`, and
    the number says which of its results to take.
    """
    parts = []
    for number, value in zip(result_numbers, inputs, strict=True):
        parts.append(value if number is None else value.results[number])
    return reduction.merged(parts)


def finish_fold(fold: Fold, result_numbers: Sequence[int | None], *inputs: Any) -> Any:
    """The result of a fold, from the partial results of all its rows. The arguments are those of `merge`."""
    return fold.result(merge(fold.reduction, result_numbers, *inputs))


def worst_status(*inputs: Evaluated | np.uint8) -> np.uint8:
    statuses = [value.status if isinstance(value, Evaluated) else value for value in inputs]
    return np.uint8(max(statuses, default=0))


def wait(*dependencies: object) -> None:
    """A task that does nothing. Whatever depends on it waits for its dependencies, but does not hold them."""


@dataclass
class Weight:
    """An empty result that claims to be as large as the read before it: see Note [Chains]."""

    claimed_bytes: int

    def __sizeof__(self) -> int:
        return self.claimed_bytes


def weight(earlier: Evaluated) -> Weight:
    return Weight(sizeof(earlier))
