"""Ranges of rows, and the base class of the nodes that make each of their rows from one range."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.columns import compact, token_of_rows, values_at
from videoarray._expressions.labels import joint_labels
from videoarray._expressions.nodes.base import (
    MOST_BATCH_ROWS,
    Evaluator,
    Expression,
    Fields,
    FingerprintContext,
    Producer,
)
from videoarray._expressions.nodes.selection import take
from videoarray._expressions.requests import DueTimes, RowRequest, RowsWithStatus
from videoarray._model.index import Ints
from videoarray._planning.selecting import Numbers, as_array

BATCH_BYTES = 2**22


class RowRanges(NamedTuple):
    """Several ranges of rows. Each goes from its start up to its stop."""

    starts: Ints
    stops: Ints

    @property
    def lengths(self) -> Ints:
        return self.stops - self.starts

    @property
    def rows(self) -> Ints:
        """The rows of one range after another."""
        lengths = self.lengths
        rows_before = lengths.cumsum() - lengths
        rows: Ints = np.arange(lengths.sum()) + np.repeat(self.starts - rows_before, lengths)
        return rows

    @property
    def union(self) -> Numbers:
        """The rows that are in any range, rising and distinct."""
        if not len(self.starts):
            return range(0)
        order = np.argsort(self.starts, kind="stable")
        starts = self.starts[order]
        stops_so_far = np.maximum.accumulate(self.stops[order])
        follows_gap = starts[1:] > stops_so_far[:-1]
        if not follows_gap.any():
            return range(int(starts[0]), int(stops_so_far[-1]))
        joined = RowRanges(starts[np.append(True, follows_gap)], stops_so_far[np.append(follows_gap, True)])
        return joined.rows

    @property
    def slides(self) -> NDArray[np.bool_]:
        """For each range, True if it overlaps the one before it, and neither of its ends lies earlier."""
        moves_on = (np.diff(self.starts) >= 0) & (np.diff(self.stops) >= 0)
        overlaps = self.starts[1:] < self.stops[:-1]
        return np.append(False, moves_on & overlaps)

    def entering(self, slides: NDArray[np.bool_]) -> "RowRanges":
        """The rows of each range. Of one that `slides`, only those that the range before it lacks."""
        return RowRanges(np.where(slides, np.roll(self.stops, 1), self.starts), self.stops)

    def leaving(self, slides: NDArray[np.bool_]) -> "RowRanges":
        """For each range that `slides`, the rows that only the range before it has. For others, no rows."""
        return RowRanges(np.where(slides, np.roll(self.starts, 1), self.starts), self.starts)


class OperandRow(NamedTuple):
    """One row of an operand."""

    number: int
    values: NDArray[Any]
    status: int


def rows_in_turn(
    evaluator: Evaluator, operand: Expression, ranges: RowRanges, due: DueTimes
) -> Iterator[OperandRow]:
    """Ask the evaluator for the rows of the ranges, and give them one by one.

    `due` has a time for each range. The rows of a range are spread over the time until the next is due, since
    they are not needed at once.
    """
    rows = ranges.rows
    if not len(rows):
        return iter(())
    lengths = ranges.lengths
    range_numbers = np.repeat(np.arange(len(lengths)), lengths)
    fractions = (rows - ranges.starts[range_numbers]) / lengths[range_numbers]
    durations = np.diff(due, append=due[-1] + 1)
    due_of_rows = due[range_numbers] + fractions * durations[range_numbers]
    return map(_operand_row, rows, evaluator.rows_of(operand, rows, due_of_rows))


def _operand_row(number: int, batch_of_one: RowsWithStatus) -> OperandRow:
    values, status = batch_of_one
    return OperandRow(number, values[0, ...], int(status[0]))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RangeNode(Producer):
    """A node that makes each of its rows from a range of its operand's rows: see Note [Groups]."""

    is_streamed = True

    # These are columns of the operand's rows. A range is cut off where it reaches past an end of those.
    starts: Any
    stops: Any
    label_rows: Any  # each row has the number and the time of this one

    def ranges(self, rows: Numbers) -> RowRanges:
        """The operand's rows that go into each of these."""
        starts = as_array(values_at(self.starts, rows))
        stops = as_array(values_at(self.stops, rows))
        return RowRanges(np.maximum(starts, 0), np.minimum(stops, len(self.operands[0])))

    def operand_rows(self, rows: Numbers) -> Numbers:
        return self.ranges(rows).union

    def fingerprint(self, rows: Numbers, context: FingerprintContext) -> list[Any]:
        columns = (self.starts, self.stops, self.label_rows)
        return [context.hasher.of(as_array(column).astype("<i8")) for column in columns]

    def relabelled(self, operands: tuple[Expression, ...], preferred: Sequence[Expression]) -> Expression:
        labels = _labels(operands[0], self.starts, self.stops, self.label_rows)
        return replace(self, operands=operands, **labels)

    def fields_for_task(self, rows: Numbers, is_precomputed: bool) -> Fields:
        fields = super().fields_for_task(rows, is_precomputed)
        for name in ("starts", "stops", "label_rows"):
            fields[name] = self._column_for_task(getattr(self, name), rows)
        return fields

    @property
    def batch_rows(self) -> int:
        """Fewer than usual, since rows are made one by one in any case, and had better stay in the cache."""
        return max(1, min(MOST_BATCH_ROWS, BATCH_BYTES // self.row_bytes))

    def batch_lengths(self, request: RowRequest) -> list[int]:
        """How many of the rows that are asked for go into each batch."""
        edges = request.edges_or_every(self.batch_rows)
        return [stop - start for start, stop in pairwise(edges.tolist())]


def range_fields(operand: Expression, starts: Numbers, stops: Numbers, label_rows: Numbers | None) -> Fields:
    """The fields of a `RangeNode` that say where its rows come from.

    With no `label_rows`, each row is labelled by the later of the frames at the ends of its range.
    """
    if label_rows is None:
        first_rows, last_rows = _end_rows(operand, starts, stops)
        runs_backwards = values_at(operand.frames, first_rows) > values_at(operand.frames, last_rows)
        label_rows = np.where(runs_backwards, first_rows, last_rows)
    label_rows = compact(label_rows)
    columns = {"starts": compact(starts), "stops": compact(stops), "label_rows": label_rows}
    return {"operands": (operand,), **columns, **_labels(operand, starts, stops, label_rows)}


def token_of_ranges(fields: Fields) -> tuple[Any, ...]:
    """A small, hashable value that stands for the result of `range_fields`."""
    (operand,) = fields["operands"]
    return operand.token, *(token_of_rows(fields[name]) for name in ("starts", "stops", "label_rows"))


def _end_rows(operand: Expression, starts: Numbers, stops: Numbers) -> tuple[Ints, Ints]:
    """The first and the last row of each range."""
    return np.maximum(as_array(starts), 0), np.minimum(as_array(stops), len(operand)) - 1


def _labels(operand: Expression, starts: Numbers, stops: Numbers, label_rows: Numbers) -> Fields:
    """The labels of the operand's `label_rows`, with a reach that covers the usual range."""
    labels = joint_labels([take(operand, label_rows)])
    frames = compact(labels["frames"])
    frames_at_ends = np.array([values_at(operand.frames, rows) for rows in _end_rows(operand, starts, stops)])
    offsets = frames_at_ends - as_array(frames)
    reach_before, reach_after = operand.reach
    before = reach_before + max(0, -int(np.median(offsets.min(axis=0))))
    after = reach_after + max(0, int(np.median(offsets.max(axis=0))))
    return labels | {"frames": frames, "reach": (before, after)}
