"""The dask array's `map_overlap`: by the evaluator where that gives dask's result, and else by dask."""

from collections.abc import Callable, Mapping
from typing import Any

import dask.array as da
import numpy as np
from dask.array.overlap import coerce_boundary, coerce_depth
from dask.base import is_dask_collection
from dask.utils import has_keyword
from numpy.lib.array_utils import normalize_axis_index

from videoarray._expressions.along_time import bottleneck
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.overlap import overlapped
from videoarray._expressions.rewrites import ArrayOf
from videoarray._views import dask_faults, query_planning

# The keywords of dask's `map_overlap` that are not for the user's function.
_SETTINGS = ("dtype", "meta", "name", "token", "align_arrays", "allow_rechunk", "enforce_ndim")


def map_overlap(
    array: Any,
    expression: Expression | None,
    array_of: ArrayOf,
    func: Callable[..., Any],
    depth: Any,
    boundary: Any,
    trim: bool,
    kwargs: dict[str, Any],
) -> Any:
    """``array.map_overlap(func, depth, boundary, trim, **kwargs)``, for an array with this `expression`."""
    depth = _with_positive_axes(depth, array.ndim)
    boundary = _with_positive_axes(boundary, array.ndim)
    depths = coerce_depth(array.ndim, depth)
    boundaries = coerce_boundary(array.ndim, boundary)
    keywords = {name: value for name, value in kwargs.items() if name not in _SETTINGS}
    depth_pairs = [_as_pair(depths[axis]) for axis in range(array.ndim)]
    if expression is not None and trim and boundary is None and "dtype" in kwargs:
        moved = _moving_window(func, expression, depth_pairs, keywords, array_of)
        if moved is not None:
            return moved.astype(kwargs["dtype"])

    plain = query_planning.with_class(array, da.Array)
    if trim and kwargs.get("new_axis") is not None:
        return dask_faults.overlap_with_new_axes(plain, func, depths, boundaries, kwargs)

    by_dask = plain.map_overlap(func, depth, boundary, trim, **kwargs)  # it also finds the dtype
    if expression is None or not trim or type(by_dask._meta) is not np.ndarray:
        return by_dask
    if _depends_on_blocks(func, keywords):
        return by_dask
    boundary_list = [boundaries.get(axis, "none") for axis in range(array.ndim)]
    result = overlapped(expression, func, depth_pairs, boundary_list, keywords, by_dask.dtype)
    return by_dask if result is None else array_of(result)


def _moving_window(
    func: Callable[..., Any],
    expression: Expression,
    depths: list[tuple[int, int]],
    keywords: Mapping[str, Any],
    array_of: ArrayOf,
) -> Any:
    """The lazy result of a `map_overlap` with a moving window of bottleneck's. None for any other."""
    function = bottleneck.numpy_function_for(func)
    if function is None or not bottleneck.is_along_time(expression, depths, keywords):
        return None
    size = keywords["window"]
    dtype = expression.dtype if expression.dtype == np.float32 else np.float64
    windows = bottleneck.trailing_windows(expression, size, dtype)
    if windows is None:
        return None
    values = array_of(windows)
    has_enough = np.sum(~np.isnan(values), axis=-1) >= (keywords["min_count"] or size)
    return np.where(has_enough, function(values, axis=-1), np.nan)


def _with_positive_axes(setting: Any, ndim: int) -> Any:
    """A depth or a boundary of `map_overlap`, for one array.

    Dask would ignore what it says of negative axes.
    """
    if isinstance(setting, list):
        setting = setting[0]
    if not isinstance(setting, dict):
        return setting
    return {normalize_axis_index(axis, ndim): value for axis, value in setting.items()}


def _as_pair(depth: Any) -> Any:
    return depth if isinstance(depth, tuple) else (depth, depth)


def _depends_on_blocks(func: Any, keywords: dict[str, Any]) -> bool:
    """True if a `map_overlap` changes the shape of blocks, asks where they lie, or has lazy keywords."""
    changes_shape = bool(keywords.keys() & {"chunks", "drop_axis", "new_axis"})
    asks_for_block = has_keyword(func, "block_id") or has_keyword(func, "block_info")
    return changes_shape or asks_for_block or any(map(is_dask_collection, keywords.values()))
