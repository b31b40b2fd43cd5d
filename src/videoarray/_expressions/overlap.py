"""dask's `map_overlap` as a `Window`: its depth along time declares which neighbours a frame needs."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from dask.tokenize import tokenize
from numpy.typing import NDArray

from videoarray._expressions.batching import Batching
from videoarray._expressions.nodes import Expression, Window, window
from videoarray._expressions.operations import moved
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
    """None if the ends of the video would have to be joined, or an axis is shorter than its depth."""
    axis = expression.axis
    if any(max(depth) > size for depth, size in zip(depths, expression.shape, strict=True)):
        return None
    if expression.masked or (boundaries[axis] == "periodic" and any(depths[axis])):
        return None
    for boundary in boundaries:
        is_number = not isinstance(boundary, str) and expression.dtype.kind in "biu"
        if is_number and np.asarray(boundary).astype(expression.dtype) != boundary:
            raise ValueError(f"{expression.dtype} cannot hold the boundary {boundary}. Use astype first.")
    operand, options = moved(expression, 0), (axis, depths, boundaries, dict(keywords))
    least = max(1, BATCH_BYTES // operand.row_bytes, sum(depths[axis]))
    batching = Batching(0, depths[axis], 0).fitted(len(operand), operand.row_bytes, least)
    fields = {"shape": operand.shape, "dtype": dtype, "func": func, "options": options, "call": _call}
    return moved(window(operand, batching, tokenize(func, options, dtype), **fields), axis)


def _call(node: Window, batch: NDArray[Any], rows: Ints, padded: Ints) -> NDArray[Any]:
    """Pad the batch as dask pads a block at the edge of an array, call the function, and trim its result."""
    time, depths, boundaries, keywords = node.options
    # At the ends of the video the batch repeats a frame, where the boundary may ask for something else.
    absent = depths[time][0] - int(rows[0] - padded[0]), depths[time][1] - int(padded[-1] - rows[-1])
    block, kept = np.moveaxis(batch[absent[0] : len(batch) - absent[1]], 0, time), []
    for axis, (depth, boundary) in enumerate(zip(depths, boundaries, strict=True)):
        missing, size = (absent, len(rows)) if axis == time else (depth, block.shape[axis])
        start = depth[0] - missing[0] * (boundary == "none")
        kept.append(slice(start, start + size))
        if boundary != "none" and any(missing):
            widths = [missing if other == axis else (0, 0) for other in range(block.ndim)]
            how: Any = (
                {"mode": PAD_MODES[boundary]} if isinstance(boundary, str) else {"constant_values": boundary}
            )
            block = np.pad(block, widths, **how)
    result = node.func(block, **keywords)
    if np.ma.is_masked(result):
        raise TypeError(
            "the function of map_overlap returned masked values. Pass meta=np.ma.array([], dtype)."
        )
    result = np.asarray(result)
    if result.shape != block.shape:
        raise ValueError(
            f"the function of map_overlap returned the shape {result.shape} for a block of {block.shape}. "
            "Say how it changes the shape with chunks=, drop_axis= or new_axis=."
        )
    return _in_dtype(np.moveaxis(result[tuple(kept)], time, 0), node.dtype)


def _in_dtype(result: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """To dask, ``dtype=`` only describes the result. So no value may change, but to round to float32."""
    if result.dtype == dtype:
        return result
    with np.errstate(all="ignore"):
        cast = (result if dtype.kind == "c" else result.real).astype(dtype)
        is_kept = (cast == result) | (np.isnan(cast) & np.isnan(result))
        if dtype in (np.float32, np.complex64):
            is_kept |= np.isclose(cast, result, np.finfo(np.float32).eps, np.finfo(np.float32).tiny)
    if not is_kept.all():
        raise TypeError(
            f"the function of map_overlap returned {result.dtype} values that {dtype} cannot hold. Pass "
            f"dtype='{result.dtype}', or convert them in the function."
        )
    return cast
