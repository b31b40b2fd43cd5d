"""What is left to dask, where dask's own result would not be NumPy's."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from videoarray._expressions.rules import by_name

PRODUCTS = (np.einsum, np.tensordot, np.dot, np.vdot, np.matmul)


def in_its_place(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result by another way, or None if dask's own is right."""
    array = args[0] if args and isinstance(args[0], da.Array) else None
    if array is None:
        return None
    if function is np.linalg.norm and array.dtype.kind in "biu":  # dask would square integers
        return function(array.astype(float), *args[1:], **kwargs)
    if function is np.percentile and array.ndim == 1:  # dask would only estimate
        keywords = by_name(function, args[1:], dict(kwargs))
        shares = np.true_divide(keywords.pop("q"), 100)
        keywords["axis"] = 0
        return np.quantile(array, shares, **keywords)
    return None


def corrected(function: Any, result: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Dask's `result` of a function. In a product of integers, it wraps each chunk but widens their sum."""
    if function not in PRODUCTS or not isinstance(result, da.Array):
        return result
    operands = args[:2]
    if function is np.einsum:  # its subscripts are a text, or a list after each operand
        operands = args[1:] if isinstance(args[0], str) else args[: len(args) // 2 * 2 : 2]
    dtypes = [
        operand.dtype if hasattr(operand, "dtype") else np.asarray(operand).dtype for operand in operands
    ]
    dtype = np.dtype(kwargs.get("dtype") or np.result_type(*dtypes))
    if dtype.kind not in "biu" or result.dtype.kind not in "biu":
        return result
    return result.map_blocks(_cast, dtype, dtype=dtype)  # its blocks may not have the dtype that it states


def _cast(block: Any, dtype: np.dtype[Any]) -> Any:
    return np.asanyarray(block).astype(dtype, copy=False)


def with_dtype(ufunc: np.ufunc, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A ufunc that computes in its ``dtype=``, where dask only casts the result. None for other calls."""
    if kwargs.get("dtype") is None or ufunc.nout > 1:
        return None
    if ufunc.signature:
        others = {name: value for name, value in kwargs.items() if name not in ("dtype", "casting")}
        casting = kwargs.get("casting", "same_kind")
        arrays = (item if hasattr(item, "astype") else np.asarray(item) for item in inputs)
        return ufunc(*(array.astype(kwargs["dtype"], casting=casting) for array in arrays), **others)
    dasks_own = {name: value for name, value in kwargs.items() if name in ("out", "where")}
    settings = {name: value for name, value in kwargs.items() if name not in dasks_own}
    return da.core.elemwise(partial(ufunc, **settings), *inputs, dtype=kwargs["dtype"], **dasks_own)


def overlap_with_new_axes(
    array: Any,
    func: Callable[..., Any],
    depths: Mapping[int, Any],
    boundaries: Mapping[int, Any],
    keywords: Mapping[str, Any],
) -> Any:
    """As `map_overlap` with ``new_axis=``, after which dask trims the wrong axes."""
    keywords = dict(keywords)
    keywords.pop("align_arrays", None)
    may_rechunk = keywords.pop("allow_rechunk", True)
    drop_axis = keywords.get("drop_axis")
    dropped = normalize_axis_tuple(() if drop_axis is None else drop_axis, array.ndim)
    kept = [axis for axis in range(array.ndim) if axis not in dropped]
    ndim = len(kept) + np.size(keywords["new_axis"])
    keywords["new_axis"] = new = sorted(normalize_axis_tuple(keywords["new_axis"], ndim))
    origins = dict(zip((axis for axis in range(ndim) if axis not in new), kept, strict=True))

    mapped = da.map_blocks(
        func, da.overlap.overlap(array, depths, boundaries, allow_rechunk=may_rechunk), **keywords
    )
    return da.overlap.trim_internal(
        mapped,
        {axis: depths[origins[axis]] if axis in origins else 0 for axis in range(ndim)},
        {axis: boundaries.get(origins[axis], "none") if axis in origins else "none" for axis in range(ndim)},
    )
