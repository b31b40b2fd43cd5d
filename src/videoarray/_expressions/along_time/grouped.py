"""The node for an array with two axes of time, such as windows, bins or trials: see Note [Groups]."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from videoarray._expressions.along_time.ranges import (
    OperandRow,
    RangeNode,
    range_fields,
    rows_in_turn,
    token_of_ranges,
)
from videoarray._expressions.nodes.base import Evaluator, Expression, FingerprintContext
from videoarray._expressions.requests import RowRequest, RowsWithStatus
from videoarray._expressions.rings import empty_rows
from videoarray._model.identity import token_of
from videoarray._planning.selecting import Numbers, shifted


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Grouped(RangeNode):
    """Each row holds `lag_count` consecutive rows of the operand, along `lag_axis`.

    The operand has the same axes as this node, with the length 1 along `lag_axis`.
    """

    stored_name = "Grouped"

    lag_axis: int
    is_sliding: bool  # the groups overlap

    @property
    def ungrouped(self) -> Expression:
        return self.operands[0]

    @property
    def lag_count(self) -> int:
        return self.shape[self.lag_axis]

    def with_operand(self, operand: Expression, lag_axis: int) -> "Grouped":
        """The same groups, of another expression that has as many rows."""
        return grouped(operand, self.starts, self.lag_count, lag_axis, self.is_sliding, self.label_rows)

    def fingerprint(self, rows: Numbers, context: FingerprintContext) -> list[Any]:
        return [*super().fingerprint(rows, context), self.lag_axis]

    def make_rows(self, request: RowRequest, evaluator: Evaluator) -> Iterator[RowsWithStatus]:
        ranges = self.ranges(request.rows)
        entering = ranges.entering(ranges.slides)
        operand_rows = rows_in_turn(evaluator, self.ungrouped, entering, request.due)
        return self._batches(self.batch_lengths(request), iter(entering.lengths), operand_rows)

    def _batches(
        self, batch_lengths: list[int], entering_counts: Iterator[int], operand_rows: Iterator[OperandRow]
    ) -> Iterator[RowsWithStatus]:
        group: deque[OperandRow] = deque(maxlen=self.lag_count)  # rows that enter push the others out
        lag_axis_in_row = self.lag_axis - (self.lag_axis > self.axis)
        for length in batch_lengths:
            # In memory the lags come before the pixels, so that each frame is copied in one piece.
            values = empty_rows(self.ungrouped, length * self.lag_count)
            values = values.reshape(length, self.lag_count, *self.ungrouped.row_shape)
            status = np.zeros(length, np.uint8)
            for position in range(length):
                group.extend(islice(operand_rows, next(entering_counts)))
                for lag, row in enumerate(group):
                    values[position, lag, ...] = row.values
                status[position] = max(row.status for row in group)
            yield values.swapaxes(1, 2 + lag_axis_in_row)[:, 0], status


def grouped(
    operand: Expression,
    starts: Numbers,
    lag_count: int,
    lag_axis: int,
    is_sliding: bool,
    label_rows: Numbers | None = None,
) -> Grouped:
    """The node with a group of `lag_count` rows at each of the `starts`.

    The operand's `lag_axis` is 1 long.
    """
    fields = range_fields(operand, starts, shifted(starts, lag_count), label_rows)
    shape = list(operand.shape_with(len(starts)))
    shape[lag_axis] = lag_count
    return Grouped(
        shape=tuple(shape),
        dtype=operand.dtype,
        token=token_of("grouped", token_of_ranges(fields), lag_axis),
        axis=operand.axis,
        masked=operand.masked,
        lag_axis=lag_axis,
        is_sliding=is_sliding,
        **fields,
    )
