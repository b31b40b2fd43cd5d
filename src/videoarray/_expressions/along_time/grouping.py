"""Make the groups of `sliding_window_view` and of `reshape`: see Note [Groups]."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from videoarray._expressions import calls
from videoarray._expressions.along_time.building import applied, stand_in
from videoarray._expressions.along_time.grouped import Grouped, grouped
from videoarray._expressions.along_time.padding import padding_of
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.rules import NumpyCall
from videoarray._planning.selecting import shifted


def sliding_windows(
    expression: Expression, window_shape: Any, axis: Any = None, label_lag: int | None = None
) -> Expression | None:
    """The expression for `sliding_window_view`. None if it is left to dask.

    Each window is labelled by the frame at `label_lag`, or by default as `_default_label_lag` says.
    """
    ndim = len(expression.shape)
    view = sliding_window_view(stand_in(expression), window_shape, axis)  # it checks the arguments
    sizes = list(view.shape[ndim:])
    axes = normalize_axis_tuple(range(ndim) if axis is None else axis, ndim, allow_duplicate=True)
    if expression.masked or 0 in view.shape or axes.count(expression.axis) > 1:
        return None
    if expression.axis not in axes:
        return _windows_within_frames(expression, sizes, axes)

    position = axes.index(expression.axis)
    lag_count = sizes.pop(position)
    other_axes = (*axes[:position], *axes[position + 1 :])
    lag_axis = ndim + position
    frames = applied(np.expand_dims, _windows_within_frames(expression, sizes, other_axes), lag_axis)
    starts = range(view.shape[expression.axis])
    if label_lag is None:
        label_lag = _default_label_lag(expression, lag_count)
    label_rows = None if label_lag is None else shifted(starts, label_lag)
    return grouped(frames, starts, lag_count, lag_axis, is_sliding=True, label_rows=label_rows)


def _default_label_lag(expression: Expression, lag_count: int) -> int | None:
    """The lag of the frame that labels a window, or None for the latest.

    Padding that leaves a window for every frame, as xarray's does, gives each window the label of that frame.
    """
    padding = padding_of(expression)
    if padding and padding.before + padding.after == lag_count - 1:
        return padding.before
    return None


def _windows_within_frames(expression: Expression, sizes: list[int], axes: tuple[int, ...]) -> Expression:
    if not axes:
        return expression
    axis_map = tuple(None if axis in axes else axis for axis in range(len(expression.shape)))
    call = NumpyCall(sliding_window_view, (expression, tuple(sizes), axes), {0: axis_map}, {})
    return calls.operation(call, expression.axis, {0: expression})


def bins_by_reshape(expression: Expression, shape: Any, order: str = "C") -> Grouped | None:
    """The expression for a `reshape` that splits time into two axes. None for any other."""
    shape = stand_in(expression).reshape(shape).shape  # with any -1 worked out
    if order != "C" or 0 in shape:
        return None
    elements_before_time = math.prod(expression.shape[: expression.axis])
    for time_axis, bin_count in enumerate(shape[:-1]):
        lag_count = shape[time_axis + 1]
        is_at_time = math.prod(shape[:time_axis]) == elements_before_time
        if is_at_time and bin_count * lag_count == len(expression) and 1 not in (bin_count, lag_count):
            break
    else:
        return None
    frames_shape = (*shape[:time_axis], len(expression), 1, *shape[time_axis + 2 :])
    frames = applied(np.reshape, expression, frames_shape)
    return grouped(frames, range(0, len(expression), lag_count), lag_count, time_axis + 1, is_sliding=False)
