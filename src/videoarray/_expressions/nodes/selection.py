"""The node for a selection along time, such as ``x[100:200]`` or ``x[[7, 3, 3]]``."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from videoarray._expressions.columns import compact, token_of_rows, values_at
from videoarray._expressions.nodes.base import Expression, Fields, FingerprintContext
from videoarray._model.identity import token_of
from videoarray._planning.selecting import Numbers, as_array


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Take(Expression):
    """Some `rows` of its operand, in any order. That operand is never a `Take` itself."""

    stored_name = "Take"

    rows: Any  # a column: for each of its rows, the operand's

    def operand_rows(self, rows: Numbers) -> Numbers:
        operand_rows: Numbers = values_at(self.rows, rows)
        return operand_rows

    def fingerprint(self, rows: Numbers, context: FingerprintContext) -> list[Any]:
        return [context.hasher.of(as_array(self.rows).astype("<i8")), context.hasher.of(self.times)]

    def relabelled(self, operands: tuple[Expression, ...], preferred: Sequence[Expression]) -> Expression:
        return take(operands[0], self.rows)

    def fields_for_task(self, rows: Numbers, is_precomputed: bool) -> Fields:
        fields = super().fields_for_task(rows, is_precomputed)
        fields["rows"] = self._column_for_task(self.rows, rows)
        return fields

    def without_selection(self, rows: Numbers) -> tuple[Expression, Numbers]:
        return self.operands[0], self.operand_rows(rows)

    def without_widening(self) -> Expression:
        narrow_operand = self.operands[0].without_widening()
        if narrow_operand is self.operands[0]:
            return self
        return take(narrow_operand, self.rows, self.times)

    @property
    def dashboard_name(self) -> None:
        return None


def take(expression: Expression, rows: Numbers, times: Any = None) -> Expression:
    """Select some rows of an expression, which must be in range, in any order. They may get other `times`.

    A selection of a selection becomes one selection.
    """
    rows = compact(rows)
    if times is None and isinstance(rows, range) and rows == range(len(expression)):
        return expression
    if times is None and expression.replaced_times is not None:
        times = values_at(expression.replaced_times, rows)
    operand, rows = expression.without_selection(rows)
    rows = compact(rows)
    return Take(
        shape=operand.shape_with(len(rows)),
        dtype=operand.dtype,
        token=token_of(operand.token, token_of_rows(rows), times is not None and times.tobytes()),
        operands=(operand,),
        axis=operand.axis,
        masked=operand.masked,
        labelled_by=operand.origin,
        frames=values_at(operand.frames, rows),
        times=times,
        absent=None if operand.absent is None else values_at(operand.absent, rows),
        reach=operand.reach,
        rows=rows,
    )
