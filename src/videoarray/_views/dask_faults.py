"""What is left to dask, where dask's own result would not be NumPy's."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from videoarray._expressions.rules import RULES, by_name
from videoarray._expressions.sparse_products import is_sparse, sparse_product
from videoarray._views.query_planning import to_classic

PRODUCTS = (np.einsum, np.tensordot, np.dot, np.vdot, np.matmul)


def by_another_way(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The lazy result of a NumPy function that dask would get wrong. None if dask's own result is right."""
    if function is np.result_type:  # query planning lacks it, and xarray calls it
        return function(*(item.dtype if isinstance(item, da.Array) else item for item in args))
    if not args or not isinstance(args[0], da.Array):
        return None
    array, *other_args = args
    if function is np.linalg.norm and array.dtype.kind in "biu":  # dask would square integers, which overflow
        return function(array.astype(float), *other_args, **kwargs)
    if function is np.moveaxis:  # query planning lacks it, and xarray's `quantile` calls it on the result
        return array.transpose(function(np.empty(range(array.ndim)), *other_args, **kwargs).shape)
    if function is np.percentile and array.ndim == 1:  # dask would only estimate
        keywords = by_name(function, other_args, dict(kwargs))
        quantiles = np.true_divide(keywords.pop("q"), 100)
        keywords["axis"] = 0
        return np.quantile(array, quantiles, **keywords)
    return None


def corrected(function: Any, result: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Dask's `result` of a function, cast to NumPy's dtype if it is a product of integers.

    In such a product, dask lets each chunk wrap around, but then sums the chunks in a wider dtype.
    """
    if function not in PRODUCTS or not isinstance(result, da.Array):
        return result
    dtypes = [_dtype_of(operand) for operand in _factors(function, args)]
    dtype = np.dtype(kwargs.get("dtype") or np.result_type(*dtypes))
    if dtype.kind not in "biu" or result.dtype.kind not in "biu":
        return result
    return result.map_blocks(_cast, dtype, dtype=dtype)  # its blocks may not have the dtype that it states


def _factors(function: Any, args: Sequence[Any]) -> Sequence[Any]:
    """The arrays among the arguments of a product."""
    if function is not np.einsum:
        return args[:2]
    if isinstance(args[0], str):
        return args[1:]
    # Each array is followed by a list of its subscripts, and a last list may give those of the output.
    pair_count = len(args) // 2
    return args[: 2 * pair_count : 2]


def _dtype_of(operand: Any) -> Any:
    return operand.dtype if hasattr(operand, "dtype") else np.asarray(operand).dtype


def _cast(block: Any, dtype: np.dtype[Any]) -> Any:
    return np.asanyarray(block).astype(dtype, copy=False)


def with_sparse_matrix(a: Any, b: Any) -> Any:
    """``a @ b`` block by block, if one of them is a sparse matrix, which dask cannot take. Else None."""
    if not is_sparse(a) and not is_sparse(b):
        return None
    call = RULES[np.matmul](a, b)
    if call is None:
        raise ValueError(
            f"matmul cannot multiply the shapes {a.shape} and {b.shape}. The summed axes must have the same "
            "length, and the sparse one at most two axes. To flatten frames, use x.reshape(len(x), -1)."
        )
    array, *weights = call.arguments
    keywords = call.keywords
    axis = keywords["axis"]
    array = to_classic(array).rechunk({axis: -1})

    def multiply(block: Any) -> Any:
        return sparse_product(block, *weights, **keywords)

    one_line = [size if number == axis else 1 for number, size in enumerate(array.shape)]
    sample = multiply(np.zeros(one_line, array.dtype))
    meta = np.empty((0,) * sample.ndim, sample.dtype)
    if not keywords["keeps_axis"]:
        return array.map_blocks(multiply, drop_axis=axis, meta=meta)
    chunks = (*array.chunks[:axis], (sample.shape[axis],), *array.chunks[axis + 1 :])
    return array.map_blocks(multiply, chunks=chunks, meta=meta)


def with_dtype(ufunc: np.ufunc, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The lazy result of a ufunc that is to compute in its ``dtype=``. None for any other call.

    Dask would compute in the dtype of the inputs, and only cast the result.
    """
    dtype = kwargs.get("dtype")
    if dtype is None or ufunc.nout > 1:
        return None
    if ufunc.signature:  # such as matmul, which is not elementwise
        others = {name: value for name, value in kwargs.items() if name not in ("dtype", "casting")}
        casting = kwargs.get("casting", "same_kind")
        arrays = [item if hasattr(item, "astype") else np.asarray(item) for item in inputs]
        return ufunc(*(array.astype(dtype, casting=casting) for array in arrays), **others)
    for_dask = {name: value for name, value in kwargs.items() if name in ("out", "where")}
    for_ufunc = {name: value for name, value in kwargs.items() if name not in for_dask}
    return da.core.elemwise(partial(ufunc, **for_ufunc), *inputs, dtype=dtype, **for_dask)


def overlap_with_new_axes(
    array: Any,
    func: Callable[..., Any],
    depths: Mapping[int, Any],
    boundaries: Mapping[int, Any],
    keywords: Mapping[str, Any],
) -> Any:
    """`map_overlap` with ``new_axis=``, done by its three steps. Dask's own would trim the wrong axes."""
    keywords = dict(keywords)
    keywords.pop("align_arrays", None)
    may_rechunk = keywords.pop("allow_rechunk", True)

    drop_axis = keywords.get("drop_axis")
    dropped_axes = normalize_axis_tuple(() if drop_axis is None else drop_axis, array.ndim)
    kept_axes = [axis for axis in range(array.ndim) if axis not in dropped_axes]
    result_ndim = len(kept_axes) + np.size(keywords["new_axis"])
    new_axes = sorted(normalize_axis_tuple(keywords["new_axis"], result_ndim))
    keywords["new_axis"] = new_axes

    result_depths: dict[int, Any] = dict.fromkeys(range(result_ndim), 0)
    result_boundaries: dict[int, Any] = dict.fromkeys(range(result_ndim), "none")
    old_axes_in_result = [axis for axis in range(result_ndim) if axis not in new_axes]
    for result_axis, axis in zip(old_axes_in_result, kept_axes, strict=True):
        result_depths[result_axis] = depths[axis]
        result_boundaries[result_axis] = boundaries.get(axis, "none")

    padded = da.overlap.overlap(array, depths, boundaries, allow_rechunk=may_rechunk)
    mapped = da.map_blocks(func, padded, **keywords)
    return da.overlap.trim_internal(mapped, result_depths, result_boundaries)
