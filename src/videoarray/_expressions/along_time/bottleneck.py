"""Recognise the moving windows of bottleneck, which xarray's `rolling` can be set to use.

Those keep a running sum of floats, so a value would depend on where its batch began. Here they are done as
xarray does without bottleneck.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from videoarray._expressions.along_time.building import applied
from videoarray._expressions.along_time.grouping import sliding_windows
from videoarray._expressions.along_time.padding import padding_of, with_constant_rows
from videoarray._expressions.nodes.base import Expression

NUMPY_FUNCTIONS = {
    "move_sum": np.nansum,
    "move_mean": np.nanmean,
    "move_std": np.nanstd,
    "move_var": np.nanvar,
    "move_min": np.nanmin,
    "move_max": np.nanmax,
    "move_median": np.nanmedian,
}


def numpy_function_for(func: Callable[..., Any]) -> Any:
    """If `func` is a moving window of bottleneck's, or xarray's wrapper of one: NumPy's reduction for it."""
    if inspect.isfunction(func) and func.__module__.startswith("xarray."):
        func = inspect.getclosurevars(func).nonlocals.get("moving_func", func)
    module = getattr(func, "__module__", None) or ""
    if module.partition(".")[0] != "bottleneck":
        return None
    return NUMPY_FUNCTIONS.get(func.__name__)


def is_along_time(expression: Expression, depths: list[tuple[int, int]], keywords: Mapping[str, Any]) -> bool:
    """True if a `map_overlap` gives a moving window just the frames that it needs, and the usual keywords."""
    if keywords.keys() != {"axis", "window", "min_count"} or keywords["axis"] != expression.axis:
        return False
    needed_depths = [(0, 0)] * len(depths)
    needed_depths[expression.axis] = (keywords["window"] - 1, 0)
    return depths == needed_depths


def trailing_windows(expression: Expression, size: int, dtype: Any) -> Expression | None:
    """For each row, the window that ends with it, as floats of `dtype`. Before the first row there is NaN.

    To centre its windows, xarray pads the end by half a window, and drops the first results afterwards.
    """
    before, after, label_lag = size - 1, 0, size - 1
    padding = padding_of(expression)
    if padding and not padding.before and padding.after == size // 2 + 1 and np.isnan(padding.value):
        expression = padding.unpadded
        after = padding.after
        label_lag -= (size - 1) // 2
    padded = with_constant_rows(applied(np.astype, expression, dtype), before, after, np.nan)
    return sliding_windows(padded, size, padded.axis, label_lag)
