"""Find simpler expressions with the same values, under what xarray and NumPy put around a window."""

from typing import Any

import numpy as np

from videoarray._expressions.along_time.building import with_operands
from videoarray._expressions.along_time.uniform import column_of
from videoarray._expressions.columns import compact, token_of_rows, values_at
from videoarray._expressions.labels import times_of
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.operands import RowOperand
from videoarray._expressions.nodes.operation import Operation
from videoarray._expressions.nodes.selection import Take, take
from videoarray._expressions.rules import VIEWS, astype, reshaped
from videoarray._expressions.traversal import walk
from videoarray._planning import absent
from videoarray._planning.absent import Mask
from videoarray._planning.selecting import Numbers

# On masked arrays, these give the same values as on plain ones, and mask nothing more.
_KEEP_MASKS = (*VIEWS, astype, np.add, np.subtract, np.multiply, np.absolute, np.negative, np.square)
_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)


def simplified(expression: Expression) -> Expression:
    """The simplest expression whose rows hold the same values in the same order, and have the same labels.

    They may have another shape, and a narrower dtype.
    """
    node = expression
    rows: Numbers = range(len(expression))
    while True:
        node, rows = node.without_selection(rows)
        operand = _operand_with_same_values(node) if isinstance(node, Operation) else None
        if operand is None:
            break
        node = operand
    result = take(node, rows)
    all_rows = range(len(expression))
    times = times_of(expression, all_rows)
    has_same_times = np.array_equal(times, times_of(result, all_rows), equal_nan=True)
    return result if has_same_times else take(node, rows, times)


def _operand_with_same_values(node: Operation) -> Expression | None:
    first = node.operands[0]
    if node.function is astype:
        narrow = first if first.dtype == node.dtype else node.without_widening()
        return None if narrow is node else narrow
    if node.function is reshaped:
        return first
    if node.function is np.transpose:
        _, order = node.arguments
        long_axes = [axis for axis in order if axis != first.axis and first.shape[axis] > 1]
        return first if long_axes == sorted(long_axes) else None
    if node.function is np.where and node.positions[:2] == (0, 1):  # as in xarray's `fillna` of integers
        return _chosen_everywhere(node)
    return None


def _chosen_everywhere(where: Operation) -> Expression | None:
    """For ``np.where(condition, x, y)``: `x`, if the condition can be seen to be true everywhere."""
    condition, chosen, *_ = where.operands
    if chosen.frames is None or (chosen.shape, chosen.dtype) != (where.shape, where.dtype):
        return None
    has_same_frames = token_of_rows(compact(chosen.frames)) == token_of_rows(compact(where.frames))
    if chosen.origin is not where.origin or not has_same_frames or not condition.has_rows:
        return None
    column = column_of(condition)
    return chosen if column is not None and column.all() else None


def with_selection_last(expression: Expression) -> tuple[Expression, Numbers]:
    """For ``f(x[rows])``, where `f` works frame by frame: ``f(x)`` and the rows.

    Any other expression is given back, with all its rows.
    """
    unchanged = expression, range(len(expression))
    nodes = walk(expression, stop_at=lambda node: not isinstance(node, Operation))
    leaves = [node for node in nodes if node.has_rows and not isinstance(node, Operation)]
    selections = [node for node in leaves if isinstance(node, Take) and node.times is None]
    if len(selections) < len(leaves):
        return unchanged
    if len({(len(node.operands[0]), token_of_rows(node.rows)) for node in selections}) > 1:
        return unchanged
    whole: dict[Expression, Expression] = {node: node.operands[0] for node in selections}
    for node in nodes:
        if isinstance(node, Operation):
            whole[node] = with_operands(node, [whole.get(operand, operand) for operand in node.operands])
    return whole[expression], selections[0].rows


def without_masked_rows(expression: Expression) -> tuple[Expression, Mask] | None:
    """If only masked frame numbers make an expression masked: a plain one, and which of its rows are masked.

    None if it may have other masked values.
    """
    plain: dict[Expression, Expression] = {}
    masks: dict[Expression, Mask] = {}
    for node in walk(expression, stop_at=lambda node: not node.masked):
        if not node.masked:
            plain[node] = node
            continue
        operands = [plain[operand] for operand in node.operands]
        operand_masks = [masks[operand] for operand in node.operands if operand.masked]
        if isinstance(node, Take):
            plain[node] = take(operands[0], node.rows, node.times)
            masks[node] = values_at(operand_masks[0], node.rows)
        elif not isinstance(node, Operation):
            return None
        elif node.function is absent.blanked and isinstance(operands[1], RowOperand):
            plain[node] = operands[0]
            masks[node] = np.logical_or.reduce([operands[1].values.ravel(), *operand_masks])
        elif _masks_nothing_more(node):
            plain[node] = with_operands(node, operands)
            masks[node] = np.logical_or.reduce(operand_masks)
        else:
            return None
    return plain[expression], masks[expression]


def _masks_nothing_more(node: Operation) -> bool:
    if node.function is not np.true_divide:
        return node.function in (*_KEEP_MASKS, *_COMPARISONS)
    divisor: Any = node.arguments[1]
    divides_integers = node.operands[0].without_widening().dtype.kind in "biu"
    return divides_integers and divisor is not None and bool(np.isfinite(divisor) and abs(divisor) >= 1)
