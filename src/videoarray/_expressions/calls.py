"""From a call of a NumPy function to its node. NumPy itself says what the shape and the dtype are."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from dask.tokenize import tokenize

from videoarray._expressions.labels import joint_labels
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.operation import Operation
from videoarray._expressions.nodes.selection import take
from videoarray._expressions.products import PRODUCT_ROWS, Product, SparseProduct, can_multiply_in_parts
from videoarray._expressions.reductions import reduction_for
from videoarray._expressions.rules import RULES, NumpyCall, Subscripts
from videoarray._expressions.sparse_products import SparseWeights
from videoarray._expressions.targets import Fold, Target
from videoarray._expressions.traversal import walk
from videoarray._model.identity import token_of
from videoarray._planning.selecting import as_array


def operation(call: NumpyCall, time_axis: int, operands: Mapping[int, Expression]) -> Operation:
    """The node for a call whose result has time on `time_axis`.

    `operands` has the node for each of the call's arrays, by its position among the arguments.
    """
    length = next(len(node) for node in operands.values() if node.has_rows)
    try:
        sample = _result_for_zeros(call, operands, 0)
    except (ValueError, IndexError):  # some functions cannot take an empty array
        sample = _result_for_zeros(call, operands, min(2, length))
    if 0 in operands and reduction_for(call.function, operands[0], call.axes[0], call.keywords):
        operands = {0: operands[0].without_widening()}  # a reduction widens its values by itself
    arguments = tuple(
        None if position in operands else argument for position, argument in enumerate(call.arguments)
    )
    return Operation(
        shape=(*sample.shape[:time_axis], length, *sample.shape[time_axis + 1 :]),
        dtype=sample.dtype,
        token=token_of(
            tokenize(_name_or_function(call.function), arguments, call.keywords),
            sample.dtype,
            [(position, node.token) for position, node in operands.items()],
        ),
        operands=tuple(operands.values()),
        axis=time_axis,
        masked=isinstance(sample, np.ma.MaskedArray),
        function=call.function,
        arguments=arguments,
        keywords=call.keywords,
        positions=tuple(operands),
        axes=tuple(call.axes[position] for position in operands),
        **joint_labels(operands.values()),
    )


def _name_or_function(function: Any) -> Any:
    """The name of one of NumPy's own functions, which is quicker to tokenize. Any other stays itself."""
    name = getattr(function, "__name__", "")
    return name if getattr(np, name, None) is function else function


def _result_for_zeros(call: NumpyCall, operands: Mapping[int, Expression], row_count: int) -> Any:
    """The function's result if each operand has so many rows of zeros."""
    arguments = list(call.arguments)
    for position, node in operands.items():
        shape = node.shape_with(row_count)
        zeros = np.broadcast_to(np.zeros((), node.dtype), shape)
        arguments[position] = np.ma.masked_array(zeros, np.zeros(shape, bool)) if node.masked else zeros
    with np.errstate(all="ignore"):
        return call.function(*arguments, **call.keywords)


def folded(call: NumpyCall, operand: Expression) -> Target | None:
    """The call as a reduction of `operand` over time that goes frame by frame. None if it is no such."""
    if 0 not in call.axes or not reduction_for(call.function, operand, call.axes[0], call.keywords):
        return None
    narrow_operand = operand.without_widening()  # a reduction widens its values by itself
    reduction = reduction_for(call.function, narrow_operand, call.axes[0], call.keywords)
    if reduction is None:
        return None
    keywords = {name: value for name, value in call.keywords.items() if name != "ddof"}  # it would warn
    one_element = np.zeros([1] * len(operand.shape), operand.dtype)
    dtype = call.function(one_element, **keywords).dtype
    shape = []
    for axis, size in enumerate(operand.shape):
        if axis not in reduction.axes:
            shape.append(size)
        elif keywords.get("keepdims"):
            shape.append(1)
    name = call.function.__name__
    token = token_of(operand.token, name, tokenize(call.keywords))
    return Target(narrow_operand, Fold(reduction, tuple(shape), dtype, name, token))


def summed_over_time(terms: Operation, name: str) -> Target:
    """The sum of the rows of an `np.einsum` that has time first, as a fold that has this `name`.

    The fold multiplies the factors itself, so the rows of `terms` are never made.
    """
    inputs, output = terms.arguments[0].split("->")
    subscripts = Subscripts(tuple(inputs.split(",")), output)
    product = Product(
        (0,), terms.dtype, False, subscripts, terms.keywords["optimize"], step_rows=_step_rows(terms)
    )
    return Target(terms, Fold(product, terms.row_shape, terms.dtype, name, token_of(terms.token, "sum")))


def _step_rows(terms: Operation) -> int:
    """How many rows to add to a product at once.

    A total that is larger than a frame is best gone through seldom. Otherwise it is quicker to take the
    frames in the batches in which they are decoded, so that none is copied.
    """
    largest_row = max(math.prod(factor.row_shape) for factor in terms.operands if factor.has_rows)
    if math.prod(terms.row_shape) > largest_row:
        return PRODUCT_ROWS
    return min((node.batch_rows for node in walk(terms) if node.is_costly), default=PRODUCT_ROWS)


def sparse_over_time(call: NumpyCall, operand: Expression) -> Target | None:
    """A `sparse_product` along the time of `operand`, as a fold. None for values that it cannot take."""
    weights = SparseWeights(*call.arguments[1:])
    if operand.masked or 0 in operand.shape or not can_multiply_in_parts([operand.dtype, weights.data.dtype]):
        return None
    sample = call.function(np.zeros(len(operand), operand.dtype), *weights, axis=0, keeps_axis=True)
    work_dtype = np.int64 if sample.dtype.kind in "biu" else np.promote_types(sample.dtype, float)
    matrix = weights.with_a_row_for_each(len(operand), work_dtype)
    product = SparseProduct((operand.axis,), sample.dtype, False, matrix)
    shape = operand.shape_with(len(sample)) if call.keywords["keeps_axis"] else operand.row_shape
    token = token_of(operand.token, "sparse product", tokenize(*weights, call.keywords))
    return Target(operand.without_widening(), Fold(product, shape, sample.dtype, "matmul", token))


def concatenated(parts: list[Expression], keywords: Mapping[str, Any]) -> Expression | None:
    """Selections of one expression, joined along time, as one selection. None for any other parts."""
    selected_nodes, selected_rows = [], []
    for part in parts:
        node, rows = part.without_selection(range(len(part)))
        if node is not part and part.times is not None:  # the selection has times of its own
            return None
        selected_nodes.append(node)
        selected_rows.append(as_array(rows))
    first = selected_nodes[0]
    if keywords != {"axis": first.axis} or any(node.token != first.token for node in selected_nodes):
        return None
    return take(first, np.concatenate(selected_rows))


def with_time_on(expression: Expression, axis: int) -> Expression:
    """The same expression with its axis of time moved to `axis`."""
    if expression.axis == axis:
        return expression
    call = RULES[np.moveaxis](np.broadcast_to(False, expression.shape), expression.axis, axis)
    assert call is not None
    return operation(call, axis, {0: expression})
