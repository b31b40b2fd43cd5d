"""From a call of a NumPy function to its node. NumPy itself says what the shape and the dtype are."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from dask.tokenize import tokenize
from dask.utils import funcname

from videoarray._expressions.nodes import (
    Array,
    Constant,
    Expression,
    Operation,
    Take,
    Window,
    joint_labels,
    take,
    untaken,
)
from videoarray._expressions.reductions import Fold, reduction_for
from videoarray._expressions.rewrites import unwidened
from videoarray._expressions.rules import RULES, VIEWS, NumpyCall
from videoarray._model.identity import token_of
from videoarray._planning.selecting import as_array


def operation(call: NumpyCall, axis: int, operands: Mapping[int, Expression]) -> Operation:
    """The call with time on the result's `axis`, and these nodes for its arrays."""
    length = next(len(node) for node in operands.values() if not isinstance(node, Constant))
    try:
        result = trial(call, operands, 0)
    except (ValueError, IndexError):  # some functions cannot take an empty array
        result = trial(call, operands, min(2, length))
    if 0 in operands and reduction_for(call.function, operands[0], call.axes[0], call.keywords):
        operands = {0: unwidened(operands[0])}
    arguments = tuple(None if at in operands else item for at, item in enumerate(call.arguments))
    name = getattr(call.function, "__name__", "")
    own = name if getattr(np, name, None) is call.function else call.function  # by name is quicker
    return Operation(
        shape=(*result.shape[:axis], length, *result.shape[axis + 1 :]),
        dtype=result.dtype,
        token=token_of(
            tokenize(own, arguments, call.keywords),
            result.dtype,
            [(at, x.token) for at, x in operands.items()],
        ),
        operands=tuple(operands.values()),
        axis=axis,
        masked=isinstance(result, np.ma.MaskedArray),
        function=call.function,
        arguments=arguments,
        keywords=call.keywords,
        places=tuple(operands),
        axes=tuple(call.axes[at] for at in operands),
        **joint_labels(operands.values()),
    )


def trial(call: NumpyCall, operands: Mapping[int, Expression], rows: int) -> Any:
    """The function's result for so many rows of zeros."""
    arguments = list(call.arguments)
    for at, node in operands.items():
        shape = node.shape
        if not isinstance(node, Constant):
            shape = (*shape[: node.axis], rows, *shape[node.axis + 1 :])
        zeros = np.broadcast_to(np.zeros((), node.dtype), shape)
        arguments[at] = np.ma.masked_array(zeros, np.zeros(shape, bool)) if node.masked else zeros
    with np.errstate(all="ignore"):
        return call.function(*arguments, **call.keywords)


def operand(values: Any, like: Any, token: str, axis: int | None) -> Array | Constant:
    """The node for an array that is no video. `like` has its shape and dtype, and any time on `axis`."""
    masked = isinstance(getattr(like, "_meta", like), np.ma.MaskedArray)
    fields = {"shape": like.shape, "dtype": like.dtype, "masked": masked, "values": values}
    if axis is None:
        return Constant(token=token_of("constant", token), **fields)
    return Array(token=token_of("array", token, axis), axis=axis, **fields)


def fold(call: NumpyCall, operand: Expression) -> Fold | None:
    """The call as a reduction over time that goes frame by frame, if it is one."""
    if 0 not in call.axes or not reduction_for(call.function, operand, call.axes[0], call.keywords):
        return None
    keywords = {name: value for name, value in call.keywords.items() if name != "ddof"}
    dtype = call.function(np.zeros([1] * len(operand.shape), operand.dtype), **keywords).dtype
    sizes = zip(operand.shape, call.axes[0], strict=True)
    shape = tuple(
        1 if axis is None else size for size, axis in sizes if axis is not None or keywords.get("keepdims")
    )
    name = call.function.__name__
    token, operand = token_of(operand.token, name, tokenize(call.keywords)), unwidened(operand)
    reduction = reduction_for(call.function, operand, call.axes[0], call.keywords)
    return Fold(operand, reduction, shape, dtype, name, token) if reduction else None


def concatenated(parts: list[Expression], keywords: Mapping[str, Any]) -> Expression | None:
    """Selections of one expression, joined along time, are one selection. None for any others."""
    nodes, rows = zip(*(untaken(part, range(len(part))) for part in parts), strict=True)
    has_own_times = any(isinstance(part, Take) and part.times is not None for part in parts)
    if has_own_times or keywords != {"axis": nodes[0].axis} or len({node.token for node in nodes}) > 1:
        return None
    return take(nodes[0], np.concatenate([as_array(own) for own in rows]))


def name_of(target: Expression | Fold) -> str:
    """A word for the last thing that is done, for dask's dashboard."""
    while isinstance(target, Take) or (isinstance(target, Operation) and target.function in VIEWS):
        target = target.operands[0]
    if isinstance(target, Window):
        return f"apply_{funcname(target.func).strip('<>')}"
    if isinstance(target, Operation):
        return str(target.function.__name__)
    return target.name if isinstance(target, Fold) else "read"


def moved(expression: Expression, axis: int) -> Expression:
    """The same with time on another axis."""
    if expression.axis == axis:
        return expression
    call = RULES[np.moveaxis](np.broadcast_to(False, expression.shape), expression.axis, axis)
    assert call is not None
    return operation(call, axis, {0: expression})
