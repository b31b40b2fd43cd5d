"""Turn a call of a NumPy function on lazy arrays into a target, if the evaluator can do it."""

from collections.abc import Mapping
from typing import Any

import dask.array as da
import numpy as np
from dask.base import is_dask_collection
from dask.tokenize import tokenize

from videoarray._expressions import calls, rules
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.operands import operand_node
from videoarray._expressions.products import can_multiply_in_parts
from videoarray._expressions.rules import NumpyCall, Subscripts
from videoarray._expressions.sparse_products import sparse_product
from videoarray._expressions.targets import Target
from videoarray._views.dask_operands import DaskOperand

MOST_CONSTANT_BYTES = 2**29  # every task holds all of a constant, so a larger lazy one is left to dask

Expressions = Mapping[int, Expression]  # of those arguments of a call that have one, by their positions


def is_plain_data(argument: Any) -> bool:
    """False for an array of another library, such as xarray, which must have its own say in a call."""
    if isinstance(argument, list | tuple):  # NumPy converts it to one array, unless it holds lazy ones
        has_dask_array = any(isinstance(item, da.Array) for item in argument)
        return not has_dask_array or all(map(is_plain_data, argument))
    if isinstance(argument, da.Array):
        return isinstance(argument._meta, np.ndarray | np.generic)
    if isinstance(argument, np.ndarray):
        return type(argument) in (np.ndarray, np.memmap, np.ma.MaskedArray)
    if isinstance(argument, type):  # a dtype such as np.float32, which has the attributes of an array
        return True
    return not hasattr(argument, "__array_ufunc__") and not is_dask_collection(argument)


def leading_position(call: NumpyCall, expressions: Expressions) -> int:
    """The position of the argument whose rows become those of the result.

    That is one whose axis of time the function keeps. Of those it is the longest, since one frame is
    broadcast.
    """

    def rank(position: int) -> tuple[bool, int]:
        expression = expressions[position]
        keeps_time = call.axes[position][expression.axis] is not None
        return keeps_time, len(expression)

    return max(expressions, key=rank)


def target_of_call(call: NumpyCall, expressions: Expressions, leading: int) -> Target | None:
    """What a call's result stands for. None if it must be left to dask."""
    time_axis = call.axes[leading][expressions[leading].axis]
    if time_axis is not None:
        operands = _operands(call, expressions, time_axis, len(expressions[leading]))
        return None if operands is None else Target(calls.operation(call, time_axis, operands))
    if call.function is rules.joined and len(expressions) == len(call.axes):
        selection = calls.concatenated(list(expressions.values()), call.keywords)
        return Target(selection) if selection else None
    if call.function is sparse_product:
        return calls.sparse_over_time(call, expressions[leading])
    subscripts = rules.subscripts_of(call)
    if subscripts:
        return _product_over_time(call, subscripts, expressions, leading)
    return calls.folded(call, expressions[leading])


def _product_over_time(
    call: NumpyCall, subscripts: Subscripts, expressions: Expressions, leading: int
) -> Target | None:
    """The fold for a product that sums along the time of its `leading` factor. None if it is left to dask."""
    positions = list(call.axes)
    factors = [call.arguments[position] for position in positions]
    time = subscripts.inputs[positions.index(leading)][expressions[leading].axis]
    sizes = subscripts.sizes([factor.shape for factor in factors])
    if 0 in sizes.values() or sizes[time] != len(expressions[leading]):
        return None
    dtype = _dtype_of_product(call)
    if not can_multiply_in_parts([dtype, *(factor.dtype for factor in factors)]):
        return None

    formula = Subscripts(subscripts.inputs, time + subscripts.output).formula
    optimize = call.keywords.get("optimize", False)
    terms_call = rules.RULES[np.einsum](formula, *factors, dtype=dtype, casting="unsafe", optimize=optimize)
    assert terms_call is not None
    narrow_expressions = {  # a product widens its factors by itself
        1 + positions.index(position): expression.without_widening()
        for position, expression in expressions.items()
    }
    operands = _operands(terms_call, narrow_expressions, 0, sizes[time])
    if operands is None or any(operand.masked for operand in operands.values()):
        return None
    terms = calls.operation(terms_call, 0, operands)
    return calls.summed_over_time(terms, call.function.__name__)


def _dtype_of_product(call: NumpyCall) -> np.dtype[Any]:
    """The dtype of NumPy's result. It raises where NumPy would, as for an axis that may not broadcast."""
    arguments = list(call.arguments)
    for position in call.axes:
        factor = arguments[position]
        arguments[position] = np.zeros([min(size, 2) for size in factor.shape], factor.dtype)
    dtype: np.dtype[Any] = call.function(*arguments, **call.keywords).dtype
    return dtype


def _operands(
    call: NumpyCall, expressions: Expressions, time_axis: int, length: int
) -> dict[int, Expression] | None:
    """The node for each array of a call that works row by row, and gives `length` rows along `time_axis`."""
    operands: dict[int, Expression] = {}
    for position, axis_map in call.axes.items():
        array = call.arguments[position]
        array_time_axis = axis_map.index(time_axis) if time_axis in axis_map else None
        if array_time_axis is not None and array.shape[array_time_axis] != length:
            if array.shape[array_time_axis] != 1:
                return None
            array_time_axis = None  # its one row is broadcast, so it is a constant

        if position in expressions and expressions[position].axis == array_time_axis:
            operands[position] = expressions[position]
        elif not isinstance(array, da.Array):
            operands[position] = _numpy_operand(call, position, array_time_axis)
        elif array_time_axis is None and array.size * array.dtype.itemsize > MOST_CONSTANT_BYTES:
            return None
        else:
            values = DaskOperand.of(array, array_time_axis)
            operands[position] = operand_node(values, array, array.name, array_time_axis)
    return operands


def _numpy_operand(call: NumpyCall, position: int, time_axis: int | None) -> Expression:
    """The node for an argument that is in memory. It holds a copy, so that later changes do not reach it."""
    array = call.arguments[position]
    if not rules.needs_its_mask(call, position):
        array = np.asarray(array)
    values = array.copy() if time_axis is None else np.moveaxis(array, time_axis, 0).copy()
    return operand_node(values, array, tokenize(values), time_axis)
