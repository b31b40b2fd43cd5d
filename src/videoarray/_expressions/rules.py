"""Which of NumPy's functions work slice by slice, and along which axes.

A rule has the signature of its function, and needs only the shapes of the arrays. It gives a `NumpyCall`, or
None for a use that it does not cover. It names each keyword that it takes, or hands it on in the `NumpyCall`,
so none is ignored. One map of axes answers two questions: whether a function works frame by frame, and
whether it can run on a tile of a frame.
"""

import inspect
import itertools
import math
import operator
import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from videoarray._expressions.sparse_products import SparseWeights, is_sparse, sparse_product

# For each axis of an operand, the axis of the result along which a function works slice by slice. None for an
# axis of which the function needs all, as a sum does.
AxisMap = tuple[int | None, ...]


class NumpyCall(NamedTuple):
    """``function(*arguments, **keywords)``. `axes` has the map of each array, by its position."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    axes: dict[int, AxisMap]
    keywords: dict[str, Any]


Rule = Callable[..., NumpyCall | None]


class Subscripts(NamedTuple):
    """A product as `np.einsum` spells it: a letter for each axis of each factor, and of the result."""

    inputs: tuple[str, ...]
    output: str

    @property
    def formula(self) -> str:
        return f"{','.join(self.inputs)}->{self.output}"

    def sizes(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """The length of each letter in factors of these shapes. ValueError if they do not broadcast."""
        sizes: dict[str, int] = {}
        for letters, shape in zip(self.inputs, shapes, strict=True):
            for letter, size in zip(letters, shape, strict=True):
                if sizes.get(letter, 1) == 1:
                    sizes[letter] = size
                elif size not in (1, sizes[letter]):
                    raise ValueError(f"the axes {letter!r} have the lengths {sizes[letter]} and {size}")
        return sizes


# Fingerprints record the names of the next three functions, so they must keep them.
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
    """Reshape a tile or some rows of an array whose whole is to get `shape`.

    The axes that `axes` maps into the result keep the sizes that they have in this part.
    """
    kept_sizes = {result_axis: size for size, result_axis in zip(array.shape, axes, strict=True)}
    return array.reshape([kept_sizes.get(axis, size) for axis, size in enumerate(shape)])


VIEWS = (operator.getitem, np.transpose, reshaped)  # they cost nothing, where the array allows


def needs_its_mask(call: NumpyCall, position: int) -> bool:
    """True for an argument with masked values, or one that makes NumPy mask what the call cannot compute.

    Any other mask counts as none, since netCDF and others give every array one.
    """
    array = call.arguments[position]
    if not np.ma.isMaskedArray(array):
        return False
    if np.ma.is_masked(array):
        return True
    if call.function in (np.true_divide, np.floor_divide, np.remainder, np.fmod):
        is_safe_divisor = position != 0 and (np.isfinite(array) & (array != 0)).all()
        return not is_safe_divisor
    return call.function in (np.power, operator.pow)


def _arrays(*operands: Any) -> tuple[Any, ...]:
    """The operands, with each list, tuple or range turned into an array."""
    return tuple(np.asarray(item) if isinstance(item, list | tuple | range) else item for item in operands)


def _is_array(item: Any) -> bool:
    """True for an array of any library. NumPy's scalars are none, and stay among the arguments."""
    return hasattr(item, "shape") and not isinstance(item, np.generic | np.dtype | type)


def _are_settings(keywords: dict[str, Any]) -> bool:
    """True if no keyword is an array or a list, which would have to be cut as the operands are."""
    return not any(_is_array(value) or isinstance(value, list) for value in keywords.values())


def elementwise(function: Any, *operands: Any, out: Any = None, **keywords: Any) -> NumpyCall | None:
    """The rule for a function of each element of operands that broadcast, such as a ufunc.

    As any rule, it gives None for a call that must be left to dask.
    """
    if out is not None or "where" in keywords or not _are_settings(keywords):
        return None
    operands = _arrays(*operands)
    ndims = {position: item.ndim for position, item in enumerate(operands) if _is_array(item)}
    result_ndim = max(ndims.values())
    axes: dict[int, AxisMap] = {
        position: tuple(range(result_ndim - ndim, result_ndim)) for position, ndim in ndims.items()
    }
    return NumpyCall(function, operands, axes, keywords)


def _unary(function: Any) -> Rule:
    """The rule for a function of each element of one array, whose other arguments are settings."""

    def rule(array: Any, *args: Any, **kwargs: Any) -> NumpyCall | None:
        return elementwise(function, array, **by_name(function, args, kwargs))

    return rule


def _like(value: Any) -> Rule:
    """The rule for `np.full_like` with this value, and so for `zeros_like` and `ones_like`."""

    def rule(a: Any, dtype: Any = None) -> NumpyCall | None:
        return elementwise(np.full_like, a, fill_value=value, dtype=dtype)

    return rule


def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **bounds: Any) -> NumpyCall | None:
    low = bounds.pop("min", a_min)
    high = bounds.pop("max", a_max)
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
    """The arguments that follow a function's array, all as keywords. ``out=None`` is left out."""
    bound = inspect.signature(function).bind(None, *args, **kwargs).arguments
    _, *others = bound.items()
    return {name: value for name, value in others if name != "out" or value is not None}


def _along(function: Any, *, reduces: bool) -> Rule:
    """The rule for a function that works along the axes that its argument `axis` names."""

    def rule(array: Any, *args: Any, **kwargs: Any) -> NumpyCall | None:
        keywords = by_name(function, args, kwargs)
        if not _are_settings(keywords) or "where" in keywords or keywords.get("returned"):
            return None
        axis = keywords.get("axis")
        if axis is None and not reduces:  # it would flatten the array
            return None
        worked_axes = normalize_axis_tuple(range(array.ndim) if axis is None else axis, array.ndim)
        if reduces and not keywords.get("keepdims"):
            axis_map = _dropping(worked_axes, array.ndim)
        else:
            axis_map = _keeping(worked_axes, array.ndim)
        return NumpyCall(function, (array,), {0: axis_map}, keywords)

    return rule


def quantile(array: Any, function: Any, **keywords: Any) -> Any:
    """`np.quantile` or one of its kin. Its `nan` forms would give an empty array another shape and dtype."""
    if not array.size:
        raise ValueError("an empty array has no quantiles")
    return function(array, **keywords)


def _quantile(function: Any) -> Rule:
    """The rule for `np.quantile` and its kin, whose result has the axes of `q` first."""

    def rule(array: Any, *args: Any, **kwargs: Any) -> NumpyCall | None:
        keywords = by_name(function, args, kwargs)
        q = keywords["q"]
        call = _along(function, reduces=True)(array, **keywords | {"q": 0})
        if call is None or (_is_array(q) and not isinstance(q, np.ndarray)):
            return None
        axis_map = tuple(None if axis is None else np.ndim(q) + axis for axis in call.axes[0])
        keywords |= {"q": np.array(q) if np.ndim(q) else q, "overwrite_input": False}
        return NumpyCall(quantile, (array, function), {0: axis_map}, keywords)

    return rule


def _keeping(worked_axes: Sequence[int], ndim: int) -> AxisMap:
    """The map for a function that needs all of some axes, and leaves every axis where it is."""
    return tuple(None if axis in worked_axes else axis for axis in range(ndim))


def _dropping(dropped_axes: Sequence[int], ndim: int, first_result_axis: int = 0) -> AxisMap:
    """The map for a function whose result lacks some axes, so that the others move up."""
    result_axes = itertools.count(first_result_axis)
    return tuple(None if axis in dropped_axes else next(result_axes) for axis in range(ndim))


def _transpose(a: Any, axes: Any = None) -> NumpyCall | None:
    order = normalize_axis_tuple(range(a.ndim)[::-1] if axes is None else axes, a.ndim)
    axis_map = tuple(order.index(axis) for axis in range(a.ndim))
    return NumpyCall(np.transpose, (a, order), {0: axis_map}, {})


def _rearranging(function: Any) -> Rule:
    """The rule for a function that only reorders axes, which makes it a transpose.

    It finds the order by trying the function on an empty array in which the size of each axis is its number.
    """

    def rule(a: Any, *args: Any, **kwargs: Any) -> NumpyCall | None:
        return _transpose(a, function(np.empty(range(a.ndim)), *args, **kwargs).shape)

    return rule


def _reshape(a: Any, shape: Any, order: str = "C") -> NumpyCall | None:
    """An axis maps to the first axis of the result that has the same size, and as many elements before it."""
    if order != "C":
        return None
    shape = np.broadcast_to(False, a.shape).reshape(shape).shape  # with any -1 worked out
    result_axes: dict[tuple[int, int], int] = {}
    for axis, size in enumerate(shape):
        result_axes.setdefault((math.prod(shape[:axis]), size), axis)
    axis_map = tuple(
        result_axes.pop((math.prod(a.shape[:axis]), size), None) for axis, size in enumerate(a.shape)
    )
    return NumpyCall(reshaped, (a, shape, axis_map), {0: axis_map}, {})


def _expand_dims(a: Any, axis: Any) -> NumpyCall | None:
    shape = np.expand_dims(np.broadcast_to(False, a.shape), axis).shape
    new_axes = normalize_axis_tuple(axis, len(shape))
    axis_map = tuple(result_axis for result_axis in range(len(shape)) if result_axis not in new_axes)
    return NumpyCall(reshaped, (a, shape, axis_map), {0: axis_map}, {})


def _squeeze(a: Any, axis: Any = None) -> NumpyCall | None:
    shape = np.broadcast_to(False, a.shape).squeeze(axis).shape
    if axis is None:
        axis = [number for number, size in enumerate(a.shape) if size == 1]
    axis_map = _dropping(normalize_axis_tuple(axis, a.ndim), a.ndim)
    return NumpyCall(reshaped, (a, shape, axis_map), {0: axis_map}, {})


def basic_index(a: Any, key: tuple[Any, ...]) -> NumpyCall:
    """The call ``a[key]``, for a key of ints, slices and None that has an item for every axis.

    Only the axes that are taken whole map into the result.
    """
    axis_map: list[int | None] = []
    result_axis = 0
    for item in key:
        if item is not None:
            axis_map.append(result_axis if item == slice(None) else None)
        if not isinstance(item, int):
            result_axis += 1
    return NumpyCall(operator.getitem, (a, key), {0: tuple(axis_map)}, {})


def _take(a: Any, indices: Any, axis: int) -> NumpyCall | None:
    (indices,) = _arrays(indices)
    axis = normalize_axis_index(axis, a.ndim)
    if not isinstance(indices, np.ndarray):
        return None
    np.empty(a.shape[axis], bool).take(indices)  # raises now for an index that is out of range
    later_axes = range(axis + indices.ndim, a.ndim - 1 + indices.ndim)  # they follow those of the indices
    axis_map = (*range(axis), None, *later_axes)
    return NumpyCall(np.take, (a, indices), {0: axis_map, 1: (None,) * indices.ndim}, {"axis": axis})


def _joining(function: Any, *, adds_axis: bool) -> Rule:
    """The rule for `np.stack`, which adds an axis, or for `np.concatenate`."""

    def rule(arrays: Any, axis: int = 0, out: Any = None, **keywords: Any) -> NumpyCall | None:
        if out is not None or not isinstance(arrays, list | tuple):
            return None
        arrays = _arrays(*arrays)
        ndim = arrays[0].ndim
        if adds_axis:
            axis = normalize_axis_index(axis, ndim + 1)
            axis_map: AxisMap = (*range(axis), *range(axis + 1, ndim + 1))
        else:
            axis = normalize_axis_index(axis, ndim)
            axis_map = _keeping([axis], ndim)
        axes = dict.fromkeys(range(1, len(arrays) + 1), axis_map)
        return NumpyCall(joined, (function, *arrays), axes, keywords | {"axis": axis})

    return rule


def _matmul(a: Any, b: Any, **keywords: Any) -> NumpyCall | None:
    """The result has the leading axes of both, then the rows of `a`, then the columns of `b`."""
    a, b = _arrays(a, b)
    if is_sparse(a) or is_sparse(b):
        return None if keywords else _sparse_matmul(a, b)
    if keywords.keys() - {"dtype", "casting"}:
        return None
    leading_ndim = max(a.ndim, b.ndim, 2) - 2
    a_leading = range(leading_ndim - max(0, a.ndim - 2), leading_ndim)
    b_leading = range(leading_ndim - max(0, b.ndim - 2), leading_ndim)
    rows_axis = [leading_ndim] if a.ndim > 1 else []  # a vector has no such axis
    columns_axis = [leading_ndim + len(rows_axis)] if b.ndim > 1 else []
    axes = {0: (*a_leading, *rows_axis, None), 1: (*b_leading, None, *columns_axis)}
    return NumpyCall(np.matmul, (a, b), axes, keywords)


def _sparse_matmul(a: Any, b: Any) -> NumpyCall | None:
    """The rule for ``a @ b``, one of which is a sparse matrix or vector."""
    if is_sparse(b):
        array, axis, matrix, matrix_axis = a, a.ndim - 1, b, 0
    else:
        array, axis, matrix, matrix_axis = b, max(0, b.ndim - 2), a, a.ndim - 1
    if matrix.ndim > 2 or array.shape[axis] != matrix.shape[matrix_axis]:
        return None
    keeps_axis = matrix.ndim == 2
    weights = SparseWeights.of(matrix, matrix_axis)
    axes: dict[int, AxisMap] = dict.fromkeys(range(1, len(weights) + 1), (None,))
    axis_map = _keeping([axis], array.ndim) if keeps_axis else _dropping([axis], array.ndim)
    keywords = {"axis": axis, "keeps_axis": keeps_axis}
    return NumpyCall(sparse_product, (array, *weights), {0: axis_map} | axes, keywords)


def _tensordot(a: Any, b: Any, axes: Any = 2) -> NumpyCall | None:
    """The result has the axes of `a` that are not summed, and then those of `b`."""
    a, b = _arrays(a, b)
    a_axes, b_axes = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    a_summed = normalize_axis_tuple(a_axes, a.ndim)
    b_summed = normalize_axis_tuple(b_axes, b.ndim)
    a_map = _dropping(a_summed, a.ndim)
    b_map = _dropping(b_summed, b.ndim, first_result_axis=a.ndim - len(a_summed))
    return NumpyCall(np.tensordot, (a, b), {0: a_map, 1: b_map}, {"axes": (a_summed, b_summed)})


def _dot(a: Any, b: Any) -> NumpyCall | None:
    a, b = _arrays(a, b)
    if not all(_is_array(operand) and operand.ndim for operand in (a, b)):
        return None
    return _tensordot(a, b, (-1, max(0, b.ndim - 2)))


def _inner(a: Any, b: Any) -> NumpyCall | None:
    return _tensordot(a, b, (-1, -1))


def _einsum(formula: Any, *operands: Any, **keywords: Any) -> NumpyCall | None:
    """An axis maps into the result if its letter is in the output, and no operand has that letter twice."""
    if keywords.keys() - {"dtype", "casting", "optimize"}:
        return None
    if not isinstance(formula, str):
        formula, operands = _from_sublists((formula, *operands))
    operands = _arrays(*operands)
    ndims = [operand.ndim if _is_array(operand) else 0 for operand in operands]
    inputs, output = _explicit_subscripts(formula, ndims)
    result_axes = {}
    for result_axis, letter in enumerate(output):
        if all(letters.count(letter) < 2 for letters in inputs):
            result_axes[letter] = result_axis
    axes: dict[int, AxisMap] = {}
    for number, letters in enumerate(inputs):
        if _is_array(operands[number]):
            axes[1 + number] = tuple(result_axes.get(letter) for letter in letters)
    return NumpyCall(np.einsum, (formula, *operands), axes, keywords)


def _from_sublists(arguments: Sequence[Any]) -> tuple[str, tuple[Any, ...]]:
    """The formula and the operands of an `np.einsum` in which a list of numbers follows each operand."""
    letter_of: dict[Any, str] = dict(enumerate(string.ascii_uppercase + string.ascii_lowercase))
    letter_of[Ellipsis] = "..."

    def letters(numbers: Any) -> str:
        return "".join(letter_of.get(number, "?") for number in numbers)  # NumPy refuses a "?"

    formula = ",".join(map(letters, arguments[1::2]))
    if len(arguments) % 2:  # the last list is that of the output
        formula += f"->{letters(arguments[-1])}"
    return formula, tuple(arguments[:-1:2])


def _explicit_subscripts(formula: str, ndims: Sequence[int]) -> Subscripts:
    """Spell out a formula of `np.einsum`: the letters of each operand, and those of the output.

    Unused letters take the place of each ``...``. They are aligned from the end, as axes that broadcast are.
    """
    all_inputs, arrow, output = formula.replace(" ", "").partition("->")
    if not arrow:  # the output then has the letters that come once, in alphabetical order
        lone_letters = [letter for letter in all_inputs if letter.isalpha() and all_inputs.count(letter) == 1]
        output = "..." + "".join(sorted(lone_letters))
    unused = "".join(letter for letter in string.ascii_letters if letter not in formula)
    inputs = []
    for letters, ndim in zip(all_inputs.split(","), ndims, strict=True):
        unnamed_count = ndim - len(letters.replace("...", ""))
        inputs.append(letters.replace("...", unused[len(unused) - unnamed_count :]))
    broadcast_letters = "".join(letter for letter in unused if letter in "".join(inputs))
    return Subscripts(tuple(inputs), output.replace("...", broadcast_letters))


def subscripts_of(call: NumpyCall) -> Subscripts | None:
    """The subscripts of a product whose factors are the arrays of a call.

    None for any other call, and for one that takes a diagonal.
    """
    axis_maps = list(call.axes.values())
    if call.function is np.einsum and len(axis_maps) == len(call.arguments) - 1:
        subscripts = _explicit_subscripts(call.arguments[0], [len(axis_map) for axis_map in axis_maps])
        has_diagonal = any(len(set(letters)) < len(letters) for letters in subscripts.inputs)
        return None if has_diagonal else subscripts
    if call.function is np.tensordot:
        summed_axes = call.keywords["axes"]
    elif call.function is np.matmul:
        summed_axes = [[axis_map.index(None)] for axis_map in axis_maps]
    else:
        return None
    inputs = []
    for axis_map, summed in zip(axis_maps, summed_axes, strict=True):
        letters = [
            string.ascii_uppercase[summed.index(axis)] if kept is None else string.ascii_lowercase[kept]
            for axis, kept in enumerate(axis_map)
        ]
        inputs.append("".join(letters))
    output = sorted(set(filter(str.islower, "".join(inputs))))
    return Subscripts(tuple(inputs), "".join(output))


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
    **{
        function: _quantile(function)
        for function in (np.percentile, np.nanpercentile, np.quantile, np.nanquantile)
    },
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
    np.inner: _inner,
    np.einsum: _einsum,
    operator.pow: partial(elementwise, operator.pow),  # ``x ** 2`` is not quite ``np.power(x, 2)``
}


def rule_for(function: Any) -> Rule | None:
    """The rule of a NumPy function, or None if it is left to dask."""
    if isinstance(function, np.ufunc) and not function.signature and function.nout == 1:
        return partial(elementwise, function)
    return RULES.get(function)
