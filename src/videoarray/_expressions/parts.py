"""Cut an expression into the parts that tasks do, each of which pickles as only what its rows need."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from videoarray._expressions.nodes import (
    Array,
    Constant,
    Expression,
    Read,
    SparseColumn,
    Take,
    Window,
    at,
    compact,
    distinct,
    is_lazy,
    rebuilt,
    times_of,
    walk,
)
from videoarray._model.index import Ints
from videoarray._planning.runs import split
from videoarray._planning.selecting import Numbers, as_array, shifted
from videoarray._reading.reader_spec import ReaderSpec

Wanted = tuple[Expression, Numbers]
ROWS_A_NEIGHBOUR = 16  # in a task, since the neighbours at its ends are made by two tasks


def earliest_frames(expression: Expression, rows: Numbers) -> Numbers:
    """For each row, the frame at which reading must begin for it. It can be negative."""
    return shifted(at(expression.frames, rows), -expression.reach[0])


def least_task_rows(expression: Expression) -> int:
    return ROWS_A_NEIGHBOUR * sum(expression.reach)


def task_edges(expression: Expression, rows: Numbers, target: int) -> Ints:
    """Where to cut `rows` into tasks of about `target` rows, each of which begins to read at a keyframe."""
    keyframes, frames = expression.origin.reader.safe_keyframes, earliest_frames(expression, rows)
    gops = np.maximum(keyframes.searchsorted(as_array(frames), "right"), 1)
    starts = np.flatnonzero(np.diff(gops, prepend=-1))
    return split(range(len(rows)), starts, max(target, least_task_rows(expression)))


def chunk_edges(expression: Expression, rows: Numbers) -> Ints:
    """Where to cut `rows` into blocks. A sparse selection keeps each GOP in as few as fit."""
    video, frames = expression.origin, earliest_frames(expression, rows)
    if isinstance(frames, range) and frames.step < 0:
        return len(rows) - chunk_edges(expression, rows[::-1])[::-1]
    if isinstance(frames, range) and frames.step == 1:
        edges = split(frames, video.chunk_boundaries[1:])
    elif isinstance(frames, range) or (np.diff(frames) >= 0).all():
        edges = split(frames, video.safe_boundaries[1:], longest=video.longest_chunk)
    else:
        edges = np.append(np.arange(0, len(rows), video.longest_chunk), len(rows))
    if isinstance(expression, Window) and any(expression.batching.overlap):  # so that its batches are whole
        return split(range(len(rows)), edges, expression.batching.size)
    return edges


def union(several: Sequence[Numbers]) -> Numbers:
    """All those rows, rising and distinct."""
    ranges = [rows for rows in several if isinstance(rows, range) and rows and rows.step == 1]
    if len(ranges) == len(several):
        ranges.sort(key=lambda rows: rows.start)
        ends = np.maximum.accumulate([rows.stop for rows in ranges]).tolist()
        if all(rows.start <= end for rows, end in zip(ranges[1:], ends, strict=False)):
            return range(ranges[0].start, ends[-1])
    return compact(np.unique(np.concatenate([as_array(rows) for rows in several])))


def needed_rows(
    wanted: Sequence[Wanted], is_last: Callable[[Expression], bool] = lambda node: False
) -> dict[str, Wanted]:
    """By token, each node and its rows that go into those `wanted`. It stops at nodes that are `is_last`."""
    asked: dict[str, list[Numbers]] = defaultdict(list)
    for node, rows in wanted:
        asked[node.token].append(rows)
    found = {}
    for node in reversed(distinct(*(node for node, _ in wanted))):
        if node.token in asked:
            found[node.token] = node, (rows := union(asked[node.token]))
            if is_last(node):
                continue
            if isinstance(node, Take):
                rows = at(node.rows, rows)
            elif isinstance(node, Window):
                rows = node.batching.needed(as_array(rows))
            for operand in node.operands:
                asked[operand.token].append(range(0) if isinstance(operand, Constant) else rows)
    return found


class Subexpression:
    """An expression on its way to a task that will ask for only some `rows` of it.

    It pickles with just those rows' share of the index, the labels and the operands. `others` are further
    expressions for the same task. Nodes whose token is in `given` get their values from the task's inputs.
    """

    def __init__(
        self, expression: Expression, rows: Numbers, *others: Wanted, given: Collection[str] | None = None
    ) -> None:
        self.wanted, self._given, self._is_cut = [(expression, rows), *others], given or (), False
        if given is None and any(map(is_lazy, walk(*self.expressions))):
            self.wanted, self._is_cut = self._cut(), True  # now, since it may wait for a cluster

    @property
    def expressions(self) -> list[Expression]:
        return [node for node, _ in self.wanted]

    @property
    def expression(self) -> Expression:
        return self.expressions[0]

    def __dask_tokenize__(self) -> Any:
        return [(node.token, rows) for node, rows in self.wanted]

    def __getstate__(self) -> Any:
        wanted = self.wanted if self._is_cut else self._cut()
        return walk(*(node for node, _ in wanted)), wanted  # operands first, so that pickle need not recurse

    def __setstate__(self, state: Any) -> None:
        self.wanted, self._given, self._is_cut = state[1], (), True

    def _cut(self) -> list[Wanted]:
        needed = needed_rows(self.wanted)
        new = rebuilt(
            self.expressions, lambda node: _cut(node, needed[node.token][1], node.token in self._given)
        )
        return [(new[node], rows) for node, rows in self.wanted]


def for_scheduler(expression: Expression, given: Collection[str]) -> list[Expression]:
    """The nodes, to be pickled for whoever plans tasks. They keep all their rows, since plans mix nodes."""

    def changes(node: Expression) -> dict[str, Any]:
        if isinstance(node, Read):
            return {
                "owner": None,
                "times": SparseColumn(np.arange(len(node)), times_of(node, range(len(node)))),
            }
        return {"values": None} if node.token in given else {}

    return list(rebuilt([expression], changes).values())


def _cut(node: Expression, rows: Numbers, is_given: bool) -> dict[str, Any]:
    """The fields of a node that change when only these rows are kept."""
    if isinstance(node, Constant):
        return {"values": None} if is_given else {}

    def kept(column: Any) -> Any:
        if column is None or isinstance(column, range) or len(rows) == len(node):
            return column
        return SparseColumn(as_array(rows), at(column, rows))

    changes = {"frames": kept(node.frames), "times": kept(node.times), "absent": kept(node.absent)}
    if isinstance(node, Read):
        first, last = (int(rows[0]), int(rows[-1])) if len(rows) else (0, 0)
        changes |= {"spec": ReaderSpec(node.reader, first, last), "owner": None}
        changes |= {"boundaries": _around(node.boundaries, first, last)}
    elif isinstance(node, Take):
        changes["rows"] = kept(node.rows)
    elif isinstance(node, Array):
        changes["values"] = (
            None if is_given else node.values.part(rows) if is_lazy(node) else kept(node.values)
        )
    return changes


def _around(boundaries: Ints | None, first: int, last: int) -> Ints | None:
    if boundaries is None:
        return None
    start, stop = boundaries.searchsorted([first, last], "right")
    return boundaries[start - 1 : stop + 1]
