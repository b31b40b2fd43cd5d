"""Expressions that are *uniform*: within each row, all elements have one value, which is known beforehand.

xarray counts the valid values in every window of every pixel, even of integers, which are all valid. Such a
count is worked out once for each row here, and then broadcast.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from dask.tokenize import tokenize
from numpy.typing import NDArray

from videoarray._expressions import rules
from videoarray._expressions.along_time.building import elementwise
from videoarray._expressions.columns import compact, token_of_rows, values_at
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.operands import Operand, operand_node
from videoarray._expressions.nodes.operation import Operation
from videoarray._expressions.nodes.selection import Take
from videoarray._expressions.rules import VIEWS, NumpyCall, astype
from videoarray._expressions.traversal import walk

Column = NDArray[Any]  # a value for each row, or with no axes one for all rows


# Fingerprints record the names of the next two functions, so they must keep them.
def broadcast_like(array: Any, values: Any) -> Any:
    return np.broadcast_to(values, array.shape)


def filled_rows(array: Any, is_filled: Any, value: Any) -> Any:
    """``np.where(is_filled, value, array)``, which costs nothing for the many rows that are not filled."""
    return np.where(is_filled, value, array) if is_filled.any() else array


def along_time(column: Column, like: Expression) -> NDArray[Any]:
    """The column as an array that broadcasts against an expression."""
    shape = [1] * len(like.shape)
    shape[like.axis] = len(like)
    return np.broadcast_to(column, len(like)).reshape(shape)


def column_node(column: Column, like: Expression) -> Expression:
    """The column as an operand that broadcasts against an expression."""
    array = along_time(column, like)
    values = np.moveaxis(array, like.axis, 0).copy()
    return operand_node(values, array, tokenize(values), like.axis)


def uniform_like(like: Expression, column: Column) -> Expression:
    """The uniform expression with these values, and with the shape and the labels of `like`."""
    return elementwise(broadcast_like, like, column_node(column, like))


def with_columns(call: NumpyCall, expressions: Mapping[int, Expression]) -> NumpyCall | Expression | None:
    """A quicker form of an elementwise call on results of `uniform_like`. None for any other call.

    That is the same call on their columns or, if all its arguments are uniform, its uniform result.
    """
    made_uniform = {position: node for position, node in expressions.items() if _is_made_uniform(node)}
    is_ufunc = isinstance(call.function, np.ufunc) and not call.function.signature
    if not made_uniform or not (is_ufunc or call.function in (astype, np.where)):
        return None
    layouts = {
        (node.shape, node.axis, node.origin, token_of_rows(compact(node.frames)), node.masked)
        for node in expressions.values()
    }
    others = [call.arguments[position] for position in call.axes if position not in expressions]
    if len(layouts) > 1 or any(type(array) is not np.ndarray or array.ndim for array in others):
        return None

    arguments = list(call.arguments)
    for position, node in made_uniform.items():
        like, column = node.operands
        assert isinstance(column, Operand)
        arguments[position] = along_time(column.values.ravel(), like)
    if len(made_uniform) == len(expressions):
        return uniform_like(like, call.function(*arguments, **call.keywords).ravel())
    if call.function is np.where and expressions.keys() - made_uniform.keys() == {1} and 2 not in expressions:
        condition, array, value = arguments
        if np.result_type(array.dtype, value) == array.dtype:
            return rules.elementwise(filled_rows, array, ~condition.astype(bool), array.dtype.type(value))
    return call._replace(arguments=tuple(arguments))


def _is_made_uniform(expression: Expression) -> bool:
    return isinstance(expression, Operation) and expression.function is broadcast_like


def column_of(expression: Expression) -> Column | None:
    """The value of each row, if the expression can be seen to be uniform."""
    columns: dict[Expression, Column | None] = {}
    for node in walk(expression):
        columns[node] = _column(node, columns)
    column = columns[expression]
    return None if column is None else np.broadcast_to(column, len(expression))


def _column(node: Expression, columns: Mapping[Expression, Column | None]) -> Column | None:
    """The column of one node, from the `columns` of the nodes under it."""
    if node.masked:
        return None
    if isinstance(node, Operand):
        is_one_value = np.prod(node.row_shape if node.has_rows else node.shape) == 1
        if node.is_lazy or not is_one_value:
            return None
        return np.reshape(node.values, len(node) if node.has_rows else ())
    operand_columns = [columns[operand] for operand in node.operands]
    if isinstance(node, Take):
        (column,) = operand_columns
        return column if column is None or not column.ndim else values_at(column, node.rows)
    if isinstance(node, Operation):
        return _column_of_operation(node, operand_columns)
    return None


def _column_of_operation(node: Operation, operand_columns: list[Column | None]) -> Column | None:
    function = node.function
    if function is np.full_like:
        return np.full_like(np.zeros((), node.dtype), node.keywords["fill_value"])
    if function is np.isnan and node.operands[0].without_widening().dtype.kind in "biu":
        return np.array(False)
    if function is broadcast_like:
        return operand_columns[1]
    if any(column is None for column in operand_columns):
        return None
    if function in VIEWS:
        return operand_columns[0]
    if not node.is_elementwise and function not in (np.where, filled_rows):
        return None
    with np.errstate(all="ignore"):
        return np.asarray(function(*node.arguments_with(operand_columns), **node.keywords))
