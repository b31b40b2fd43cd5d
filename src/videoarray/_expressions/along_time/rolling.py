"""The node for a reduction of each window or bin of frames: see Note [Groups]."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.along_time.kernels import BlockTotals, Kernel, Move, RunningTotal, is_reversible
from videoarray._expressions.along_time.ranges import OperandRow, RangeNode, rows_in_turn
from videoarray._expressions.along_time.sorted_window import SortedWindow
from videoarray._expressions.nodes.base import Evaluator, FingerprintContext
from videoarray._expressions.quantiles.definition import Quantiles
from videoarray._expressions.reductions import Reduction
from videoarray._expressions.requests import RowRequest, RowsWithStatus
from videoarray._expressions.rings import empty_rows
from videoarray._planning.selecting import Numbers
from videoarray._runtime.threads import check_wanted


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Rolling(RangeNode):
    """Each row is the `reduction` of a range of the operand's rows.

    No value depends on which were read before.
    """

    stored_name = "Rolling"

    reduction: Reduction
    frame_shape: tuple[int, ...]  # in which the reduction takes one row of the operand
    longest_range: int
    is_sliding: bool  # the ranges overlap
    function_name: str  # of NumPy's function
    settings: tuple[tuple[str, Any], ...]  # the function's arguments besides the array

    @property
    def dashboard_name(self) -> str:
        return f"{'rolling' if self.is_sliding else 'binned'}_{self.function_name}"

    def fingerprint(self, rows: Numbers, context: FingerprintContext) -> list[Any]:
        call = [self.function_name, context.hasher.of(self.settings), self.frame_shape]
        return [*super().fingerprint(rows, context), *call]

    def make_rows(self, request: RowRequest, evaluator: Evaluator) -> Iterator[RowsWithStatus]:
        kernel = self._new_kernel()
        ranges = self.ranges(request.rows)
        slides = ranges.slides & self.is_sliding
        entering, leaving = kernel.rows_to_read(ranges, slides)
        entering_rows = rows_in_turn(evaluator, self.operands[0], entering, request.due)
        leaving_rows = rows_in_turn(evaluator, self.operands[0], leaving, request.due)
        moves = map(Move, ranges.starts, ranges.stops, slides, entering.lengths, leaving.lengths)
        return self._batches(kernel, self.batch_lengths(request), moves, entering_rows, leaving_rows)

    def _new_kernel(self) -> Kernel:
        if isinstance(self.reduction, Quantiles):
            return SortedWindow(self.reduction, self.frame_shape, self.longest_range, self.operands[0].dtype)
        if self.is_sliding and not is_reversible(self.reduction):
            return BlockTotals(self.reduction, self.frame_shape, self.longest_range)
        return RunningTotal(self.reduction, self.frame_shape, self.longest_range)

    def _batches(
        self,
        kernel: Kernel,
        batch_lengths: list[int],
        moves: Iterator[Move],
        entering_rows: Iterator[OperandRow],
        leaving_rows: Iterator[OperandRow],
    ) -> Iterator[RowsWithStatus]:
        latest_rows: dict[int, int] = {}  # for each status, the latest row that has it

        def frames(rows: Iterator[OperandRow], count: int) -> Iterator[NDArray[Any]]:
            for row in islice(rows, count):
                check_wanted()
                latest_rows[row.status] = max(row.number, latest_rows.get(row.status, 0))
                yield row.values.reshape(self.frame_shape)

        for length in batch_lengths:
            values = empty_rows(self, length)
            worst_status = np.zeros(length, np.uint8)
            for position, move in enumerate(islice(moves, length)):
                if not move.slides:
                    latest_rows.clear()
                kernel.move(move, frames(entering_rows, move.entering), frames(leaving_rows, move.leaving))
                kernel.write_result(values[position, ...])
                worst_status[position] = max(
                    status for status, row in latest_rows.items() if row >= move.start
                )
            yield values, worst_status
