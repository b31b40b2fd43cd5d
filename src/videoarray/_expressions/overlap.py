"""dask's `map_overlap` as a `Window`: its depth along time declares which neighbours a frame needs."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from dask.tokenize import tokenize
from numpy.typing import NDArray

from videoarray._expressions.batching import Batching
from videoarray._expressions.calls import with_time_on
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.window import Window, window
from videoarray._model.index import Ints

PAD_MODES = {"reflect": "symmetric", "nearest": "edge", "periodic": "wrap"}  # dask's names, and NumPy's
BATCH_BYTES = 2**22


def overlapped(
    expression: Expression,
    func: Callable[..., Any],
    depths: list[tuple[int, int]],
    boundaries: list[Any],
    keywords: Mapping[str, Any],
    dtype: np.dtype[Any],
) -> Expression | None:
    """The expression for ``map_overlap(func, depths, boundaries, **keywords)``, or None if dask must do it.

    Dask must if the ends of the video are to be joined, an axis is shorter than its depth, or there are
    masks.
    """
    time_axis = expression.axis
    if any(max(depth) > size for depth, size in zip(depths, expression.shape, strict=True)):
        return None
    if expression.masked or (boundaries[time_axis] == "periodic" and any(depths[time_axis])):
        return None
    for boundary in boundaries:
        is_number = not isinstance(boundary, str) and expression.dtype.kind in "biu"
        if is_number and np.asarray(boundary).astype(expression.dtype) != boundary:
            raise ValueError(f"{expression.dtype} cannot hold the boundary {boundary}. Use astype first.")
    operand = with_time_on(expression, 0)
    options = (time_axis, depths, boundaries, dict(keywords))
    least_batch_size = max(1, BATCH_BYTES // operand.row_bytes, sum(depths[time_axis]))
    batching = Batching(size=0, overlap=depths[time_axis], length=0)
    node = window(
        operand,
        batching.fitted(len(operand), operand.row_bytes, least_batch_size),
        tokenize(func, options, dtype),
        shape=operand.shape,
        dtype=dtype,
        func=func,
        options=options,
        call=_call,
    )
    return with_time_on(node, time_axis)


def _call(node: Window, batch: NDArray[Any], rows: Ints, padded_rows: Ints) -> NDArray[Any]:
    """Pad the batch as dask pads a block at the edge of an array, call the function, and trim its result."""
    time_axis, depths, boundaries, keywords = node.options

    # At the ends of the video the batch repeats a frame, where the boundary may ask for something else.
    depth_before, depth_after = depths[time_axis]
    repeats_before = depth_before - int(rows[0] - padded_rows[0])
    repeats_after = depth_after - int(padded_rows[-1] - rows[-1])
    block = np.moveaxis(batch[repeats_before : len(batch) - repeats_after], 0, time_axis)

    unpadded_key = []
    for axis, (depth, boundary) in enumerate(zip(depths, boundaries, strict=True)):
        if axis == time_axis:
            missing, size = (repeats_before, repeats_after), len(rows)
        else:
            missing, size = depth, block.shape[axis]
        start = depth[0]
        if boundary == "none":
            start -= missing[0]
        elif any(missing):
            block = _padded(block, axis, missing, boundary)
        unpadded_key.append(slice(start, start + size))

    result = _checked_result(node.func(block, **keywords), block.shape)
    return _in_dtype(np.moveaxis(result[tuple(unpadded_key)], time_axis, 0), node.dtype)


def _padded(block: NDArray[Any], axis: int, width: tuple[int, int], boundary: Any) -> NDArray[Any]:
    """The block, padded along one axis as dask's `boundary` says: by a mode's name, or with a value."""
    widths = [(0, 0)] * block.ndim
    widths[axis] = width
    if isinstance(boundary, str):
        mode: Any = PAD_MODES[boundary]
        return np.pad(block, widths, mode)
    return np.pad(block, widths, constant_values=boundary)


def _checked_result(result: Any, block_shape: tuple[int, ...]) -> NDArray[Any]:
    if np.ma.is_masked(result):
        raise TypeError(
            "the function of map_overlap returned masked values. Pass meta=np.ma.array([], dtype)."
        )
    array = np.asarray(result)
    if array.shape != block_shape:
        raise ValueError(
            f"the function of map_overlap returned the shape {array.shape} for a block of {block_shape}. "
            "Say how it changes the shape with chunks=, drop_axis= or new_axis=."
        )
    return array


def _in_dtype(result: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The result cast to `dtype`. Raises TypeError if that changes a value, but for rounding to float32.

    To dask, ``dtype=`` only describes the result, so a user does not expect it to change values.
    """
    if result.dtype == dtype:
        return result
    with np.errstate(all="ignore"):
        cast = (result if dtype.kind == "c" else result.real).astype(dtype)
        is_unchanged = (cast == result) | (np.isnan(cast) & np.isnan(result))
        if dtype in (np.float32, np.complex64):
            is_unchanged |= np.isclose(cast, result, np.finfo(np.float32).eps, np.finfo(np.float32).tiny)
    if not is_unchanged.all():
        raise TypeError(
            f"the function of map_overlap returned {result.dtype} values that {dtype} cannot hold. Pass "
            f"dtype='{result.dtype}', or convert them in the function."
        )
    return cast
