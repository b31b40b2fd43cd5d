"""`np.pad` with a constant, with which xarray begins every rolling window."""

from typing import Any, NamedTuple

import numpy as np

from videoarray._expressions import calls
from videoarray._expressions.along_time.building import elementwise
from videoarray._expressions.along_time.uniform import column_node, filled_rows
from videoarray._expressions.columns import values_at
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.operands import RowOperand
from videoarray._expressions.nodes.operation import Operation
from videoarray._expressions.nodes.selection import take
from videoarray._expressions.rules import NumpyCall


class Padding(NamedTuple):
    """So many rows of one `value`, `before` and `after` those of the `unpadded` expression."""

    unpadded: Expression
    before: int
    after: int
    value: Any


def padded(
    expression: Expression, pad_width: Any, mode: Any = "constant", constant_values: Any = 0
) -> Expression | None:
    """The expression for `np.pad` with one value. None for any other."""
    widths = np.broadcast_to(pad_width, (len(expression.shape), 2)).copy()
    if mode != "constant" or np.ndim(constant_values) or widths.dtype.kind != "i" or (widths < 0).any():
        return None
    if expression.masked or 0 in expression.shape:
        return None
    before, after = widths[expression.axis].tolist()
    widths[expression.axis] = 0
    if widths.any():
        axis_map = tuple(None if pair.any() else axis for axis, pair in enumerate(widths))
        arguments = (expression, tuple(map(tuple, widths.tolist())))
        call = NumpyCall(np.pad, arguments, {0: axis_map}, {"constant_values": constant_values})
        expression = calls.operation(call, expression.axis, {0: expression})
    return with_constant_rows(expression, before, after, constant_values)


def with_constant_rows(expression: Expression, before: int, after: int, value: Any) -> Expression:
    """The expression with rows of one value at its ends. Those have the labels of its first and last row."""
    if not before and not after:
        return expression
    repeated = take(expression, np.pad(np.arange(len(expression)), (before, after), "edge"))
    is_padding = np.pad(np.zeros(len(expression), bool), (before, after), constant_values=True)
    (cast_value,) = np.pad(np.zeros(0, expression.dtype), (1, 0), constant_values=value)
    return elementwise(filled_rows, repeated, column_node(is_padding, repeated), cast_value)


def padding_of(expression: Expression) -> Padding | None:
    """If the expression is the result of `with_constant_rows`, what that was given."""
    if not isinstance(expression, Operation) or expression.function is not filled_rows:
        return None
    repeated, mask = expression.operands
    if not isinstance(mask, RowOperand):
        return None
    unpadded_rows = np.flatnonzero(~mask.values)
    if not len(unpadded_rows) or np.ptp(unpadded_rows) >= len(unpadded_rows):
        return None
    first, last = int(unpadded_rows[0]), int(unpadded_rows[-1])
    repeats_ends = values_at(repeated.frames, np.array([0, len(repeated) - 1]))
    if (repeats_ends != values_at(repeated.frames, np.array([first, last]))).any():
        return None  # these are frames of their own, which `np.where` has filled
    unpadded = take(repeated, range(first, last + 1))
    return Padding(unpadded, first, len(repeated) - 1 - last, expression.arguments[2])
