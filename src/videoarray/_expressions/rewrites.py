"""Identities of arithmetic that let work on small integers stay in their own dtype, which is far quicker.

An identity holds only for the keywords that it was worked out for. `rewritten` is the one way to them, and
tries none that does not name every keyword of a call.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.operands import Constant
from videoarray._expressions.nodes.operation import Operation
from videoarray._expressions.rules import NumpyCall

ArrayOf = Callable[[Expression], Any]  # makes the lazy array of a node


def rewritten(call: NumpyCall, node: Expression, array_of: ArrayOf) -> Any:
    """The lazy array for a call on `node`, by a quicker way. None if no identity applies."""
    if not isinstance(node, Operation) or node.keywords or node.masked:
        return None
    keywords = set(call.keywords)
    if call.keywords.get("dtype") is None:
        keywords.discard("dtype")
    for rewrite in _REWRITES:
        if call.function in rewrite.functions and keywords <= rewrite.keywords:
            return rewrite.apply(call, node, array_of)
    return None


def _absolute_difference(call: NumpyCall, difference: Operation, array_of: ArrayOf) -> Any:
    """``abs(a - b)`` of unsigned integers that were widened, as the larger less the smaller. Else None."""
    if difference.function is not np.subtract or difference.dtype.kind not in "if":
        return None
    pair = [operand.without_widening() for operand in difference.operands if operand.frames is not None]
    if len(pair) < 2:
        return None
    for operand in pair:
        if operand.dtype.kind != "u" or operand.dtype.itemsize >= difference.dtype.itemsize:
            return None
    first, second = map(array_of, pair)
    return (np.maximum(first, second) - np.minimum(first, second)).astype(difference.dtype)


def _sum_of_scaled_integers(call: NumpyCall, scaling: Operation, array_of: ArrayOf) -> Any:
    """A sum or a mean of small integers that are scaled by constants, as in ``(x / 255).mean(0)``. Else None.

    The integers are summed first, exactly, and the sums are scaled. That is quicker, and rounds less often.
    """
    scaled_and_factors = _scaled_and_factors(scaling)
    if scaled_and_factors is None:
        return None
    scaled, factors = scaled_and_factors
    integers = scaled.without_widening()
    if integers.frames is None or integers.dtype.kind not in "biu" or integers.dtype.itemsize > 2:
        return None
    if not ((factors > 0) & (factors < np.inf)).all():  # or else products could cancel
        return None
    summed_axes = [axis for axis, result_axis in enumerate(call.axes[0]) if result_axis is None]
    if not set(summed_axes) <= _axes_with_one_factor(scaling, scaled):
        return None

    axis_map = scaling.axes[scaling.operands.index(scaled)]
    sums = np.sum(array_of(integers), tuple(map(axis_map.index, summed_axes)), float, keepdims=True)
    count = 1
    if call.function in (np.mean, np.nanmean):
        count = math.prod(scaling.shape[axis] for axis in summed_axes)
    result = (scaling.function(sums, factors) / count).astype(scaling.dtype)
    return result if call.keywords.get("keepdims") else result.squeeze(tuple(summed_axes))


def _scaled_and_factors(node: Operation) -> tuple[Expression, NDArray[Any]] | None:
    """If the node multiplies or divides an expression by known numbers, to give floats: those two."""
    is_scaling = node.function in (np.multiply, np.true_divide, np.matmul)
    if not is_scaling or node.dtype not in (np.float32, np.float64) or 0 in node.shape:
        return None
    scaled, factors = node.arguments_with(
        operand.values if isinstance(operand, Constant) else operand for operand in node.operands
    )
    if node.function is np.multiply and isinstance(factors, Expression):
        scaled, factors = factors, scaled
    if isinstance(scaled, Expression) and isinstance(factors, np.ndarray | np.number | int | float):
        return scaled, np.asarray(factors, node.dtype).astype(float)
    return None


def _axes_with_one_factor(scaling: Operation, scaled: Expression) -> set[int | None]:
    """The axes of the result that come from `scaled`, and along which the factors do not vary."""
    axis_maps = dict(zip(scaling.operands, scaling.axes, strict=True))
    axes = set(axis_maps.pop(scaled))
    for factors, axis_map in axis_maps.items():
        axes -= {axis for size, axis in zip(factors.shape, axis_map, strict=True) if size > 1}
    return axes


class _Rewrite(NamedTuple):
    """An identity, with the `functions` that it is for and the `keywords` that it takes into account."""

    functions: tuple[Any, ...]
    keywords: set[str]
    apply: Callable[[NumpyCall, Operation, ArrayOf], Any]


_REWRITES = [
    _Rewrite((np.absolute,), set(), _absolute_difference),
    _Rewrite((np.sum, np.mean, np.nansum, np.nanmean), {"axis", "keepdims"}, _sum_of_scaled_integers),
]
