"""Which of NumPy's functions work slice by slice, and along which axes.

A rule has the signature of its function, and needs only the shapes of the arrays. It gives a `NumpyCall`, or
None for a use that it does not cover. It names each keyword that it takes, or hands it on in the `NumpyCall`,
so none is ignored. One map of axes answers two questions: whether a function works frame by frame, and
whether it can run on a tile of a frame.
"""

import inspect
import math
import operator
import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from videoarray._expressions.nodes import AxisMap, Expression, Operation


class NumpyCall(NamedTuple):
    """``function(*arguments, **keywords)``. `axes` has each array's map by position: see `Operation`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    axes: dict[int, AxisMap]
    keywords: dict[str, Any]


Rule = Callable[..., NumpyCall | None]


def astype(array: Any, dtype: Any, casting: str = "unsafe") -> Any:
    return array.astype(dtype, casting=casting)


def joined(function: Any, *arrays: Any, **keywords: Any) -> Any:
    """`np.stack` or `np.concatenate`. It keeps masks, as dask does and NumPy's own functions don't."""
    result = function(arrays, **keywords)
    if not any(map(np.ma.isMaskedArray, arrays)):
        return result
    mask = function([np.ma.getmaskarray(array) for array in arrays], axis=keywords["axis"])
    return np.ma.masked_array(np.ma.getdata(result), mask, fill_value=0)


def reshaped(array: Any, shape: tuple[int, ...], axes: AxisMap) -> Any:
    """The array in `shape`, but for the axes that are kept, which have the array's own sizes."""
    kept = {after: size for size, after in zip(array.shape, axes, strict=True)}
    return array.reshape([kept.get(axis, size) for axis, size in enumerate(shape)])


VIEWS = (operator.getitem, np.transpose, reshaped)  # they cost nothing, where the array allows


def is_cheap(node: Expression) -> bool:
    """True for a view or a cast of a source, which is sooner made twice than kept."""
    while isinstance(node, Operation):
        if node.function not in (*VIEWS, astype):
            return False
        node = node.operands[0]
    return True


def needs_its_mask(call: NumpyCall, place: int) -> bool:
    """True for an argument with masked values, or one that makes NumPy mask what the call cannot compute.

    Any other mask counts as none, since netCDF and others give every array one.
    """
    array = call.arguments[place]
    if np.ma.is_masked(array) or not np.ma.isMaskedArray(array):
        return bool(np.ma.is_masked(array))
    if call.function in (np.true_divide, np.floor_divide, np.remainder, np.fmod):
        return place == 0 or not (np.isfinite(array) & (array != 0)).all()
    return call.function in (np.power, operator.pow)


def _arrays(*operands: Any) -> tuple[Any, ...]:
    return tuple(np.asarray(item) if isinstance(item, list | tuple | range) else item for item in operands)


def _ndim(operand: Any) -> int | None:
    """None for all but arrays. NumPy's scalars are left among the arguments."""
    return (
        operand.ndim
        if hasattr(operand, "shape") and not isinstance(operand, np.generic | np.dtype | type)
        else None
    )


def _are_settings(keywords: dict[str, Any]) -> bool:
    return not any(_ndim(value) is not None or isinstance(value, list) for value in keywords.values())


def elementwise(function: Any, *operands: Any, out: Any = None, **keywords: Any) -> NumpyCall | None:
    if out is not None or "where" in keywords or not _are_settings(keywords):
        return None
    operands = _arrays(*operands)
    ndims = {at: ndim for at, item in enumerate(operands) if (ndim := _ndim(item)) is not None}
    most = max(ndims.values())
    return NumpyCall(
        function, operands, {at: tuple(range(most - own, most)) for at, own in ndims.items()}, keywords
    )


def _unary(function: Any) -> Rule:
    """For a function of each element, whose other arguments are settings."""

    def rule(array: Any, *args: Any, **kwargs: Any) -> NumpyCall | None:
        return elementwise(function, array, **by_name(function, args, kwargs))

    return rule


def _like(value: Any) -> Rule:
    def rule(a: Any, dtype: Any = None) -> NumpyCall | None:
        return elementwise(np.full_like, a, fill_value=value, dtype=dtype)

    return rule


def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **bounds: Any) -> NumpyCall | None:
    low, high = bounds.pop("min", a_min), bounds.pop("max", a_max)
    return elementwise(np.clip, a, low, high, out=out, **bounds)


def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> NumpyCall | None:
    return elementwise(np.isclose, a, b, rtol, atol, equal_nan=equal_nan)


def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> NumpyCall | None:
    return elementwise(np.nan_to_num, x, True, nan, posinf, neginf)


def _astype(array: Any, dtype: Any, casting: str = "unsafe", copy: bool = True) -> NumpyCall | None:
    return elementwise(astype, array, dtype=np.dtype(dtype), casting=casting)


def by_name(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments after the first, all by their names in the function's signature."""
    bound = inspect.signature(function).bind(None, *args, **kwargs).arguments
    return {name: value for name, value in list(bound.items())[1:] if name != "out" or value is not None}


def _along(function: Any, *, reduces: bool) -> Rule:
    """For a function that works along the axes that its argument `axis` names."""

    def rule(array: Any, *args: Any, **kwargs: Any) -> NumpyCall | None:
        keywords = by_name(function, args, kwargs)
        if not _are_settings(keywords) or "where" in keywords or keywords.get("returned"):
            return None
        named = keywords.get("axis")
        if named is None and not reduces:
            return None
        along = normalize_axis_tuple(range(array.ndim) if named is None else named, array.ndim)
        drops = reduces and not keywords.get("keepdims")
        axes = [None if a in along else a - drops * sum(b < a for b in along) for a in range(array.ndim)]
        return NumpyCall(function, (array,), {0: tuple(axes)}, keywords)

    return rule


def _transpose(a: Any, axes: Any = None) -> NumpyCall | None:
    order = normalize_axis_tuple(range(a.ndim)[::-1] if axes is None else axes, a.ndim)
    return NumpyCall(np.transpose, (a, order), {0: tuple(map(order.index, range(a.ndim)))}, {})


def _rearranging(function: Any) -> Rule:
    """Finds the order of the axes by trying the function on an array whose sizes are their numbers."""

    def rule(a: Any, *args: Any, **kwargs: Any) -> NumpyCall | None:
        return _transpose(a, function(np.empty(range(a.ndim)), *args, **kwargs).shape)

    return rule


def _reshape(a: Any, shape: Any, order: str = "C") -> NumpyCall | None:
    """An axis is kept if it has the same size, and as many elements before it."""
    if order != "C":
        return None
    shape = np.broadcast_to(False, a.shape).reshape(shape).shape
    after = {(math.prod(shape[:axis]), size): axis for axis, size in reversed(list(enumerate(shape)))}
    axes = tuple(after.pop((math.prod(a.shape[:axis]), size), None) for axis, size in enumerate(a.shape))
    return NumpyCall(reshaped, (a, shape, axes), {0: axes}, {})


def _expand_dims(a: Any, axis: Any) -> NumpyCall | None:
    shape = np.expand_dims(np.broadcast_to(False, a.shape), axis).shape
    new = normalize_axis_tuple(axis, len(shape))
    axes = tuple(at for at in range(len(shape)) if at not in new)
    return NumpyCall(reshaped, (a, shape, axes), {0: axes}, {})


def _squeeze(a: Any, axis: Any = None) -> NumpyCall | None:
    shape = np.broadcast_to(False, a.shape).squeeze(axis).shape
    ones = [at for at, size in enumerate(a.shape) if size == 1]
    gone = ones if axis is None else normalize_axis_tuple(axis, a.ndim)
    axes = tuple(None if at in gone else at - sum(b < at for b in gone) for at in range(a.ndim))
    return NumpyCall(reshaped, (a, shape, axes), {0: axes}, {})


def basic_index(a: Any, key: tuple[Any, ...]) -> NumpyCall:
    """For a key of ints, slices and None that has an item for every axis."""
    axes: list[int | None] = []
    after = 0
    for item in key:
        if item is not None:
            axes.append(after if item == slice(None) else None)
        after += not isinstance(item, int)
    return NumpyCall(operator.getitem, (a, key), {0: tuple(axes)}, {})


def _take(a: Any, indices: Any, axis: int) -> NumpyCall | None:
    (indices,), axis = _arrays(indices), normalize_axis_index(axis, a.ndim)
    if not isinstance(indices, np.ndarray):
        return None
    np.empty(a.shape[axis], bool).take(indices)  # raises now for an index that is out of range
    axes = tuple(None if at == axis else at + (at > axis) * (indices.ndim - 1) for at in range(a.ndim))
    return NumpyCall(np.take, (a, indices), {0: axes, 1: (None,) * indices.ndim}, {"axis": axis})


def _joining(function: Any, *, adds_axis: bool) -> Rule:
    def rule(arrays: Any, axis: int = 0, out: Any = None, **keywords: Any) -> NumpyCall | None:
        if out is not None or not isinstance(arrays, list | tuple):
            return None
        arrays = _arrays(*arrays)
        axis = normalize_axis_index(axis, arrays[0].ndim + adds_axis)
        own = [at + (at >= axis) if adds_axis else None if at == axis else at for at in range(arrays[0].ndim)]
        axes = dict.fromkeys(range(1, len(arrays) + 1), tuple(own))
        return NumpyCall(joined, (function, *arrays), axes, keywords | {"axis": axis})

    return rule


def _matmul(a: Any, b: Any, **keywords: Any) -> NumpyCall | None:
    a, b = _arrays(a, b)
    if keywords.keys() - {"dtype", "casting"}:
        return None
    stacked = max(a.ndim, b.ndim, 2) - 2
    first, second = (tuple(range(stacked - max(0, x.ndim - 2), stacked)) for x in (a, b))
    rows, columns = (stacked,) * (a.ndim > 1), (stacked + (a.ndim > 1),) * (b.ndim > 1)
    return NumpyCall(np.matmul, (a, b), {0: (*first, *rows, None), 1: (*second, None, *columns)}, keywords)


def _tensordot(a: Any, b: Any, axes: Any = 2) -> NumpyCall | None:
    a, b = _arrays(a, b)
    pair = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    summed = tuple(normalize_axis_tuple(own, x.ndim) for own, x in zip(pair, (a, b), strict=True))
    free = iter(range(a.ndim + b.ndim))
    maps = {
        at: tuple(None if axis in summed[at] else next(free) for axis in range(x.ndim))
        for at, x in enumerate((a, b))
    }
    return NumpyCall(np.tensordot, (a, b), maps, {"axes": summed})


def _dot(a: Any, b: Any) -> NumpyCall | None:
    a, b = _arrays(a, b)
    return _tensordot(a, b, (-1, max(0, b.ndim - 2))) if _ndim(a) and _ndim(b) else None


def _einsum(formula: Any, *operands: Any, **keywords: Any) -> NumpyCall | None:
    if not isinstance(formula, str) or keywords.keys() - {"dtype", "casting", "optimize"}:
        return None
    operands, (inputs, arrow, output) = _arrays(*operands), formula.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    spare = "".join(c for c in string.ascii_letters if c not in formula)
    terms = [
        term.replace("...", spare[len(spare) - ((_ndim(item) or 0) - len(term) + 3) :])
        for term, item in zip(inputs.split(","), operands, strict=True)
    ]
    output = output.replace("...", "".join(c for c in spare if c in "".join(terms)))
    kept = {c: at for at, c in enumerate(output) if all(term.count(c) < 2 for term in terms)}
    axes = {
        at + 1: tuple(map(kept.get, term)) for at, term in enumerate(terms) if _ndim(operands[at]) is not None
    }
    return NumpyCall(np.einsum, (formula, *operands), axes, keywords)


REDUCTIONS = [
    *(np.sum, np.prod, np.mean, np.std, np.var, np.min, np.max, np.argmin, np.argmax, np.median),
    *(np.nansum, np.nanprod, np.nanmean, np.nanstd, np.nanvar, np.nanmin, np.nanmax, np.nanargmin),
    *(np.nanargmax, np.nanmedian, np.any, np.all, np.amin, np.amax, np.ptp, np.count_nonzero, np.average),
    np.linalg.norm,
]
RULES: dict[Any, Rule] = {
    **{function: _along(function, reduces=True) for function in REDUCTIONS},
    **{function: _along(function, reduces=False) for function in (np.cumsum, np.cumprod, np.repeat, np.roll)},
    **{function: _unary(function) for function in (np.round, np.around, np.real, np.imag, np.angle)},
    **{function: _rearranging(function) for function in (np.moveaxis, np.swapaxes)},
    np.where: lambda condition, x, y: elementwise(np.where, condition, x, y),
    np.full_like: lambda a, fill_value, dtype=None: _like(fill_value)(a, dtype),
    np.zeros_like: _like(0),
    np.ones_like: _like(1),
    np.clip: _clip,
    np.isclose: _isclose,
    np.nan_to_num: _nan_to_num,
    np.astype: _astype,
    np.transpose: _transpose,
    np.reshape: _reshape,
    np.expand_dims: _expand_dims,
    np.squeeze: _squeeze,
    np.take: _take,
    np.stack: _joining(np.stack, adds_axis=True),
    np.concatenate: _joining(np.concatenate, adds_axis=False),
    np.matmul: _matmul,
    np.tensordot: _tensordot,
    np.dot: _dot,
    np.einsum: _einsum,
    operator.pow: partial(elementwise, operator.pow),  # ``x ** 2`` is not quite ``np.power(x, 2)``
}


def rule_for(function: Any) -> Rule | None:
    if isinstance(function, np.ufunc) and not function.signature and function.nout == 1:
        return partial(elementwise, function)
    return RULES.get(function)
