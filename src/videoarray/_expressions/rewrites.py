"""Identities of arithmetic that let work on small integers stay in their own dtype, which is far quicker.

An identity holds only for the keywords that it was worked out for. `rewritten` is the one way to them, and
tries none that does not name every keyword of a call.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from videoarray._expressions.nodes import Constant, Expression, Operation, Take, take
from videoarray._expressions.reductions import is_plain
from videoarray._expressions.rules import NumpyCall, astype


def unwidened(node: Expression) -> Expression:
    """The node before any casts that change no value, such as uint8 to float32."""
    if isinstance(node, Take) and (inner := unwidened(node.operands[0])) is not node.operands[0]:
        return take(inner, node.rows, node.times)
    while isinstance(node, Operation) and node.function is astype:
        before = node.operands[0].dtype
        is_wider = before.itemsize < node.dtype.itemsize < 8 + (before.itemsize < 4)
        if not (is_plain(before) and is_wider and np.can_cast(before, node.dtype)):
            break
        node = node.operands[0]
    return node


def rewritten(call: NumpyCall, node: Expression, array_of: Callable[[Expression], Any]) -> Any:
    """The result of a call on `node` by a quicker way, or None. `array_of` makes a node's array."""
    if not isinstance(node, Operation) or node.keywords or node.masked:
        return None
    given = {name for name, value in call.keywords.items() if name != "dtype" or value is not None}
    for functions, keywords, identity in _IDENTITIES:
        if call.function in functions and given <= keywords:
            return identity(call, node, array_of)
    return None


def _absolute_difference(call: NumpyCall, node: Operation, array_of: Callable[[Expression], Any]) -> Any:
    """``abs(a - b)`` of unsigned integers that were widened is the larger less the smaller."""
    if node.function is not np.subtract or node.dtype.kind not in "if":
        return None
    pair = [unwidened(own) for own in node.operands if own.frames is not None]
    if len(pair) < 2 or any(
        own.dtype.kind != "u" or own.dtype.itemsize >= node.dtype.itemsize for own in pair
    ):
        return None
    first, second = map(array_of, pair)
    return (np.maximum(first, second) - np.minimum(first, second)).astype(node.dtype)


def _scaled_integers(call: NumpyCall, node: Operation, array_of: Callable[[Expression], Any]) -> Any:
    """A sum or a mean of integers that are scaled by constants.

    They can be summed first, exactly, and the sums scaled. That is quicker, and rounds less often.
    """
    is_scaled = node.function in (np.multiply, np.true_divide, np.matmul)
    if not is_scaled or node.dtype not in (np.float32, np.float64) or 0 in node.shape:
        return None
    values = node.bound(
        getattr(own, "values", own) if isinstance(own, Constant) else own for own in node.operands
    )
    if node.function is np.multiply and isinstance(values[1], Expression):
        values.reverse()
    if not isinstance(values[0], Expression) or not isinstance(
        values[1], np.ndarray | np.number | int | float
    ):
        return None
    integers, factor = unwidened(values[0]), np.asarray(values[1], node.dtype).astype(float)
    summed = [axis for axis, after in enumerate(call.axes[0]) if after is None]
    maps = dict(zip(node.operands, node.axes, strict=True))
    own = maps.pop(values[0])
    # The factors must be the same for all terms of a sum, and positive, so that nothing cancels.
    varying = {
        axis for other, axes in maps.items() for size, axis in zip(other.shape, axes, strict=True) if size > 1
    }
    if integers.frames is None or integers.dtype.kind not in "biu" or integers.dtype.itemsize > 2:
        return None
    if not {*summed} <= {*own} - varying or not ((factor > 0) & (factor < np.inf)).all():
        return None
    is_mean = call.function in (np.mean, np.nanmean)
    count = math.prod(node.shape[axis] for axis in summed) if is_mean else 1
    sums = np.sum(array_of(integers), tuple(map(own.index, summed)), float, keepdims=True)
    result = (node.function(sums, factor) / count).astype(node.dtype)
    return result if call.keywords.get("keepdims") else result.squeeze(tuple(summed))


# The functions that each is for, and the keywords that it takes into account.
_IDENTITIES: list[tuple[tuple[Any, ...], set[str], Callable[..., Any]]] = [
    ((np.absolute,), set(), _absolute_difference),
    ((np.sum, np.mean, np.nansum, np.nanmean), {"axis", "keepdims"}, _scaled_integers),
]
