"""Make the blocks of a large array with windows or bins from one stream, which each task hands to the next.

Note [Handovers]
    A block of a rolling mean has far fewer rows than a long window, and a block of bins needs more frames
    than fit in memory. So such blocks neither share chunks of frames, nor each read their own. Consecutive
    blocks form a *run*, whose tasks are a chain: see Note [Chains]. The first opens a stream of all the
    run's rows, and each takes its block and hands the stream over, with its decoders and its window.

    No result depends on that. A task that gets no stream, as after a move to another worker, opens one for
    the rest of its run.
"""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.parts import Subexpression, least_task_rows, task_edges
from videoarray._expressions.stream import RowBatch, stream
from videoarray._expressions.traversal import walk
from videoarray._planning.selecting import as_array
from videoarray._views import tasks
from videoarray._views.cancelling import until_cancelled
from videoarray._views.steps import ArrayRequest, Step, step_for
from videoarray._views.tasks import Evaluated, TaskSpec

MOST_OPERAND_BYTES = 2**26  # of the rows of a dask operand. Each task of a run gets those for all of it.


def streamed_steps(array: ArrayRequest) -> list[Step]:
    """A step for each block, with those of each run in a chain."""
    steps = [step_for(block) for block in array.blocks]
    for start, stop in pairwise(_run_edges(array)):
        run = steps[start:stop]
        block_rows = [block.rows for block in array.blocks[start:stop]]
        for position, step in enumerate(run):
            step.streams_gops = True
            step.rest_of_run = block_rows[position:]
        for earlier, later in pairwise(run):
            earlier.has_next = True
            later.previous = earlier
    return steps


def _run_edges(array: ArrayRequest) -> list[int]:
    """Where to cut the blocks into runs: 0, the cuts, and their number."""
    expression = array.target.expression
    block_count = len(array.blocks)
    if _lazy_row_bytes(expression) > MOST_OPERAND_BYTES:
        return list(range(block_count + 1))
    block_edges = np.cumsum([0, *(len(block.rows) for block in array.blocks)])
    # Whole GOPs may fill only half of a task, so it is asked to be twice as long as it must be.
    rows = as_array(array.rows)
    row_edges = task_edges(expression, rows, 2 * least_task_rows(expression, rows))
    edges: list[int] = np.unique(block_edges.searchsorted(row_edges)).tolist()
    return edges


def _lazy_row_bytes(expression: Expression) -> int:
    return sum(len(node) * node.row_bytes for node in walk(expression) if node.is_lazy and node.has_rows)


class Handover:
    """An open stream, which has a batch to come for each of the `later_rows`. It pickles as empty."""

    def __init__(self, batches: Iterator[RowBatch] | None = None, later_rows: Sequence[range] = ()) -> None:
        self._batches = batches
        self._later_rows = list(later_rows)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Handover, ()

    def take(self, block_rows: Sequence[range]) -> Iterator[RowBatch] | None:
        """The stream, if it has just these blocks to come. Only one task gets it, even if dask runs two."""
        with self._lock:
            batches = self._batches
            self._batches = None
        return batches if self._later_rows == list(block_rows) else None


@dataclass(frozen=True)
class StreamedBlock(Evaluated):
    """A task's block, and the stream that it came from."""

    handover: Handover


def handover_of(previous: Evaluated) -> Handover:
    """A task's stream without its block, which can then be freed.

    On a cluster, a task of that name may have come from another computation, in which it handed nothing over.
    """
    return previous.handover if isinstance(previous, StreamedBlock) else Handover()


def run(
    subexpression: Subexpression, spec: TaskSpec, block_rows: list[range], handover: Handover, *inputs: Any
) -> StreamedBlock:
    """Make the first of the blocks that have these rows. The other arguments are those of `tasks.run`."""
    batches = handover.take(block_rows)
    if batches is None:
        threads, has_spare_cores = tasks.threads_for(spec)
        precomputed = tasks.precomputed_from(spec, inputs)
        batches = stream(
            subexpression.expression,
            block_rows,
            threads=threads,
            cut=has_spare_cores,
            precomputed=precomputed,
        )
    _, *later_rows = block_rows
    with until_cancelled():
        batch = next(batches)
        if not later_rows:
            next(batches, None)  # so that it gives its decoders back
            tasks.release_spent_decoders(subexpression, spec)
    return StreamedBlock([batch.pixels], int(batch.status.max()), Handover(batches, later_rows))
