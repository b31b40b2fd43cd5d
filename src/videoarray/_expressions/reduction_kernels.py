"""``ufunc.reduce``, arranged so that it avoids the cases in which NumPy is slow."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Axes = tuple[int, ...]

SHORT_AXIS = 8  # NumPy's inner loop is slow along an axis this short
FEW_ELEMENTS = 2**12  # below this, no way is slow


@cache
def sum_dtype(dtype: np.dtype[Any], count: int) -> np.dtype[Any]:
    """The smallest dtype in which a sum of `count` such values cannot overflow, or else one of 64 bits."""
    if dtype.kind == "f":
        return np.dtype(float)
    largest_value = 1 if dtype.kind == "b" else max(np.iinfo(dtype).max, -np.iinfo(dtype).min)
    kind = "i" if dtype.kind == "i" else "u"
    for itemsize in (1, 2, 4):
        if count * largest_value <= np.iinfo(f"{kind}{itemsize}").max:
            return np.dtype(f"{kind}{itemsize}")
    return np.dtype(f"{kind}8")


def summed(values: NDArray[Any], axes: Axes) -> NDArray[Any]:
    """The sum along some axes, which keep the length 1, in the dtype that `sum_dtype` gives."""
    dtype = values.dtype
    if dtype.kind == "b":
        values = values.view(np.uint8)
    return reduced(np.add, values, axes, lambda count: sum_dtype(dtype, count))


def reduced(
    ufunc: np.ufunc, values: NDArray[Any], axes: Axes, dtype_for: Callable[[int], Any] = lambda count: None
) -> NDArray[Any]:
    """``ufunc.reduce(values, axes, keepdims=True)``. If no axis is longer than 1, that is `values` itself.

    It goes one axis at a time, until NumPy can do the rest quickly. ``dtype_for(count)`` is the dtype for a
    result of so many elements, or None for that of the values.
    """
    axes = tuple(axis for axis in axes if values.shape[axis] > 1)
    count = 1  # of the original elements that each one now stands for
    while axes:
        rest_count = math.prod(values.shape[axis] for axis in axes)
        are_the_last_axes = rest_count == math.prod(values.shape[axes[0] :])
        # Integers are widened slowly, so their first axis is summed apart, in the smallest dtype.
        widens_integers = count == 1 and values.dtype.kind != "f" and bool(dtype_for(1))
        is_one_long_run = are_the_last_axes and rest_count > SHORT_AXIS and not widens_integers
        if values.size <= FEW_ELEMENTS or is_one_long_run:
            result: NDArray[Any] = ufunc.reduce(values, axes, dtype_for(count * rest_count), keepdims=True)
            return result
        count *= values.shape[axes[0]]
        values = _reduced_along(ufunc, values, axes[0], dtype_for(count))
        axes = axes[1:]
    return values


def _reduced_along(ufunc: np.ufunc, values: NDArray[Any], axis: int, dtype: Any) -> Any:
    """Reduce one axis, which keeps the length 1, by the quickest way for its length and what follows it."""
    size = values.shape[axis]
    inner_size = math.prod(values.shape[axis + 1 :])
    if inner_size > SHORT_AXIS or (inner_size == 1 and size > SHORT_AXIS):  # NumPy has a long inner loop
        return ufunc.reduce(values, axis, dtype, keepdims=True)
    if size > SHORT_AXIS:  # a long axis before a short one, such as the width before the channels
        long_axis_last = np.ascontiguousarray(values[..., None].swapaxes(axis, -1))
        return ufunc.reduce(long_axis_last, -1, dtype)
    result_dtype = np.dtype(dtype or values.dtype)
    if inner_size == 1 and values.flags.c_contiguous and result_dtype.itemsize <= 2:
        return _reduced_by_shifts(ufunc, values.astype(result_dtype, copy=False), axis)
    return _reduced_by_slices(ufunc, values, axis, dtype)


def _reduced_by_shifts(ufunc: np.ufunc, values: NDArray[Any], axis: int) -> Any:
    """Reduce a short last axis: combine every element with its next ones, and keep each `size`-th result.

    That does more arithmetic than strided slices would, but in vector registers.
    """
    size = values.shape[axis]
    flat = values.reshape(-1)
    length = len(flat) - size + 1
    combined = ufunc(flat[:length], flat[1 : length + 1])
    for shift in range(2, size):
        ufunc(combined, flat[shift : length + shift], out=combined)
    shape = (*values.shape[:axis], *[1] * (values.ndim - axis))
    return combined[::size].copy().reshape(shape)


def _reduced_by_slices(ufunc: np.ufunc, values: NDArray[Any], axis: int, dtype: Any) -> Any:
    """Reduce a short axis by combining its slices, as in ``red + green + blue``."""
    earlier_axes = (slice(None),) * axis
    first, second, *others = (values[(*earlier_axes, slice(i, i + 1))] for i in range(values.shape[axis]))
    result = ufunc(first, second, dtype=dtype)
    for other in others:
        ufunc(result, other, out=result)
    return result
