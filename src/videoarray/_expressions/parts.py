"""Cut an expression into the parts that tasks do, each of which pickles as only what its rows need."""

from collections.abc import Collection
from typing import Any

import numpy as np

from videoarray._expressions.columns import values_at
from videoarray._expressions.nodes.base import Expression, Fields
from videoarray._expressions.nodes.window import Window
from videoarray._expressions.traversal import (
    NodeRows,
    has_lazy_operand,
    has_streamed_node,
    needed_rows,
    rebuilt,
    walk,
)
from videoarray._model.index import Ints
from videoarray._planning.runs import split
from videoarray._planning.selecting import Numbers, as_array, shifted

ROWS_A_NEIGHBOUR = 16  # in a task, since the neighbours at its ends are made by two tasks
STREAMED_CHUNK_BYTES = 2**25


def earliest_frames(expression: Expression, rows: Numbers) -> Numbers:
    """For each row, the frame at which reading must begin for it. It can be negative."""
    frames_before, _ = expression.reach
    return shifted(values_at(expression.frames, rows), -frames_before)


def least_task_frames(expression: Expression) -> int:
    """How many frames a task must have, so that reading their neighbours adds little to its work."""
    return ROWS_A_NEIGHBOUR * sum(expression.reach)


def least_task_rows(expression: Expression, rows: Numbers) -> int:
    """The same as a number of these rows, which is smaller if they are bins or every few windows."""
    least_frames = least_task_frames(expression)
    if len(rows) < 2 or not has_streamed_node(expression):
        return least_frames
    first_frame, last_frame = values_at(expression.frames, np.array([rows[0], rows[-1]]))
    frames_a_row = max(1, abs(last_frame - first_frame) // (len(rows) - 1))
    return int(least_frames // frames_a_row)


def task_edges(expression: Expression, rows: Numbers, rows_per_task: int) -> Ints:
    """Where to cut `rows` into tasks of about that size, each of which begins to read at a keyframe."""
    keyframes = expression.origin.keyframes
    frames = as_array(earliest_frames(expression, rows))
    gops = np.maximum(keyframes.searchsorted(frames, "right"), 1)  # a negative frame counts with the first
    gop_starts = np.flatnonzero(np.diff(gops, prepend=-1))
    return split(range(len(rows)), gop_starts, max(rows_per_task, least_task_rows(expression, rows)))


def chunk_edges(expression: Expression, rows: Numbers) -> Ints:
    """Where to cut `rows` into the chunks of a dask array: 0, the cuts, and their number."""
    video = expression.origin
    frames = earliest_frames(expression, rows)
    if isinstance(frames, range) and frames.step < 0:  # the chunks of the rising rows, in reverse
        return len(rows) - chunk_edges(expression, rows[::-1])[::-1]
    if isinstance(frames, range) and frames.step == 1:  # the video's own chunks
        edges = split(frames, video.chunk_boundaries[1:])
    elif isinstance(frames, range) or (np.diff(frames) >= 0).all():  # each GOP in as few chunks as fit
        edges = split(frames, video.safe_boundaries[1:], longest=video.longest_chunk)
    else:
        edges = np.append(np.arange(0, len(rows), video.longest_chunk), len(rows))
    if isinstance(expression, Window) and any(expression.batching.overlap):  # so that its batches are whole
        return split(range(len(rows)), edges, expression.batching.size)
    if has_streamed_node(expression):  # its rows may be floats or whole groups, and so far larger than frames
        most_rows = max(1, STREAMED_CHUNK_BYTES // expression.row_bytes)
        return split(range(len(rows)), edges, longest=most_rows)
    return edges


class Subexpression:
    """An expression on its way to a task that will ask for only some `rows` of it.

    It pickles with only what those rows need of the index, the labels and the operands. `others` are further
    expressions for the same task, with their rows. Nodes whose token is in `precomputed` get their values
    from other tasks.
    """

    def __init__(
        self,
        expression: Expression,
        rows: Numbers,
        *others: NodeRows,
        precomputed: Collection[str] | None = None,
    ) -> None:
        self.wanted = [NodeRows(expression, rows), *others]
        self._precomputed = precomputed or ()
        self._is_trimmed = False
        # Trimming a lazy operand may wait for a cluster, which must not happen during pickling.
        if precomputed is None and has_lazy_operand(*self.expressions):
            self.wanted = self._trimmed()
            self._is_trimmed = True

    @property
    def expressions(self) -> list[Expression]:
        return [node for node, _ in self.wanted]

    @property
    def expression(self) -> Expression:
        return self.expressions[0]

    def __dask_tokenize__(self) -> Any:
        return [(node.token, rows) for node, rows in self.wanted]

    def __getstate__(self) -> Any:
        """All the nodes come first, each after its operands, so that pickle need not recurse."""
        wanted = self.wanted if self._is_trimmed else self._trimmed()
        return walk(*(node for node, _ in wanted)), wanted

    def __setstate__(self, state: Any) -> None:
        _, self.wanted = state
        self._precomputed = ()
        self._is_trimmed = True

    def _trimmed(self) -> list[NodeRows]:
        """The wanted rows, of copies of the expressions that hold only what those rows need."""
        needed = needed_rows(self.wanted)

        def changed_fields(node: Expression) -> Fields:
            return node.fields_for_task(needed[node.token].rows, node.token in self._precomputed)

        copies = rebuilt(self.expressions, changed_fields)
        return [NodeRows(copies[node], rows) for node, rows in self.wanted]


def for_scheduler(expression: Expression, precomputed: Collection[str]) -> list[Expression]:
    """Copies of the nodes to be pickled for a cluster's scheduler, with the expression's own last.

    They keep all their rows, since the scheduler plans tasks that mix the nodes of several arrays.
    """
    copies = rebuilt([expression], lambda node: node.fields_for_scheduler(node.token in precomputed))
    return list(copies.values())
