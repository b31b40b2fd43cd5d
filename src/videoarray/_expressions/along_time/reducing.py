"""Turn a reduction of each window or bin into a `Rolling` node: see Note [Groups]."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from dask.tokenize import tokenize
from numpy.lib.array_utils import normalize_axis_tuple

from videoarray._expressions import calls, rules
from videoarray._expressions.along_time import uniform
from videoarray._expressions.along_time.building import applied, stand_in
from videoarray._expressions.along_time.grouped import Grouped
from videoarray._expressions.along_time.kernels import is_reversible
from videoarray._expressions.along_time.padding import padding_of
from videoarray._expressions.along_time.ranges import range_fields, token_of_ranges
from videoarray._expressions.along_time.rolling import Rolling
from videoarray._expressions.along_time.simplifying import simplified, with_selection_last
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.selection import take
from videoarray._expressions.quantiles import calls as quantile_calls
from videoarray._expressions.quantiles.definition import Quantiles
from videoarray._expressions.reductions import Extreme, ExtremeRow, Reduction, Sum, reduction_for
from videoarray._expressions.targets import Fold, Target
from videoarray._model.identity import token_of
from videoarray._planning.selecting import Numbers, as_array, shifted

FUNCTIONS = {*rules.REDUCTIONS, *quantile_calls.FUNCTIONS}


class ReductionCall(NamedTuple):
    """``function(expression, **keywords)``, where the function is one of the `FUNCTIONS`."""

    function: Any
    expression: Expression
    keywords: Mapping[str, Any]

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes that it reduces, rising."""
        ndim = len(self.expression.shape)
        axis = self.keywords.get("axis")
        return tuple(sorted(normalize_axis_tuple(range(ndim) if axis is None else axis, ndim)))

    def fold(self) -> Target | None:
        """The call as a fold. None unless it reduces time, in a way that can go frame by frame."""
        keywords = dict(self.keywords)
        if self.function in quantile_calls.FUNCTIONS:
            return quantile_calls.quantile_fold(self.function, self.expression, (), keywords)
        call = rules.RULES[self.function](stand_in(self.expression), **keywords)
        if call is None or self.expression.axis not in self.axes:
            return None
        return calls.folded(call, self.expression)


class _Windows(NamedTuple):
    """Ranges of the rows of an expression. They may reach past its ends, and are then cut off."""

    frames: Expression
    starts: Numbers
    stops: Numbers
    label_rows: Numbers | None
    is_sliding: bool


def over_lags(call: ReductionCall) -> Expression | None:
    """The expression for a reduction of each group of a `Grouped` node. None if no kernel can do it."""
    groups = call.expression
    assert isinstance(groups, Grouped)
    windows = _Windows(groups.ungrouped, groups.starts, groups.stops, groups.label_rows, groups.is_sliding)
    return _reduced_windows(call, windows, call.axes)


def as_bins(reductions: Sequence[ReductionCall]) -> Expression | None:
    """Reductions over time, such as xarray's `resample` makes, as the rows of one expression.

    None unless they are alike, and each is of later frames of the same expression than the one before.
    """
    first = reductions[0]
    settings = tokenize(first.keywords)
    if any(call.function is not first.function or tokenize(call.keywords) != settings for call in reductions):
        return None
    selections = [with_selection_last(call.expression) for call in reductions]
    whole, _ = selections[0]
    rows = np.concatenate([as_array(rows) for _, rows in selections])
    if any(node.token != whole.token for node, _ in selections) or (np.diff(rows) <= 0).any():
        return None
    edges = np.cumsum([0, *(len(rows) for _, rows in selections)])
    if first.keywords.get("keepdims") or not np.diff(edges).all():
        return None
    windows = _Windows(take(whole, rows), edges[:-1], edges[1:], label_rows=None, is_sliding=False)
    bins = _reduced_windows(first, windows, tuple(axis for axis in first.axes if axis != whole.axis))
    return None if bins is None else calls.with_time_on(bins, 0)


def _reduced_windows(call: ReductionCall, windows: _Windows, axes: tuple[int, ...]) -> Expression | None:
    """The expression that reduces each window along time, and along the other `axes` of its frames."""
    frames = windows.frames
    all_axes = tuple(sorted((frames.axis, *axes)))
    over_time = ReductionCall(call.function, frames, {**call.keywords, "axis": all_axes, "keepdims": True})
    target = over_time.fold()
    if target is None or target.fold is None or isinstance(target.fold.reduction, ExtremeRow):
        return None
    fold = target.fold

    longest = int((as_array(windows.stops) - as_array(windows.starts)).max())
    windows = _without_padding(windows._replace(frames=simplified(frames)), fold.reduction, longest)
    reduction = _reduction_of_simplified(over_time, fold, windows.frames)
    if reduction is None:
        return None

    # Several quantiles come before all other axes.
    shape = list(fold.shape[: len(fold.shape) - len(frames.shape)])
    time_axis = len(shape) + frames.axis
    for axis, size in enumerate(frames.shape_with(len(windows.starts))):
        if axis not in axes:
            shape.append(size)
        elif call.keywords.get("keepdims"):
            shape.append(1)
        elif axis < frames.axis:
            time_axis -= 1

    values_a_window = longest * math.prod(frames.shape[axis] for axis in axes)
    fields = range_fields(windows.frames, windows.starts, windows.stops, windows.label_rows)
    settings = tuple(sorted(over_time.keywords.items()))
    frame_shape = frames.shape_with(1)
    call_token = tokenize(fold.name, settings, frame_shape, frames.dtype, windows.is_sliding)
    rolling = Rolling(
        shape=tuple(shape),
        dtype=_narrowest_dtype(reduction, values_a_window, fold.dtype),
        token=token_of(token_of_ranges(fields), call_token, shape, time_axis),
        axis=time_axis,
        reduction=reduction,
        frame_shape=frame_shape,
        longest_range=longest,
        is_sliding=windows.is_sliding,
        function_name=fold.name,
        settings=settings,
        **fields,
    )
    counts = _uniform_counts(rolling)
    if counts is not None:
        return uniform.uniform_like(rolling, counts.astype(fold.dtype))
    return rolling if rolling.dtype == fold.dtype else applied(np.astype, rolling, fold.dtype)


def _without_padding(windows: _Windows, reduction: Reduction, longest: int) -> _Windows:
    """The same windows without any padding that adds nothing to the reduction, so shorter at the ends.

    Integers that were made floats to be padded with NaN can then be integers again.
    """
    padding = padding_of(windows.frames)
    if padding is None or windows.label_rows is None or not windows.is_sliding:
        return windows
    leaves_window_empty = max(padding.before, padding.after) >= longest
    if leaves_window_empty or not _is_neutral(padding.value, reduction):
        return windows
    frames = simplified(padding.unpadded)
    starts = shifted(windows.starts, -padding.before)
    stops = shifted(windows.stops, -padding.before)
    label_rows = (as_array(windows.label_rows) - padding.before).clip(0, len(frames) - 1)
    return _Windows(frames, starts, stops, label_rows, is_sliding=True)


def _is_neutral(value: Any, reduction: Reduction) -> bool:
    """True if the reduction of any values is the same with this value among them."""
    if value != value:
        return reduction.skips_nan and getattr(reduction, "ddof", 0) <= 1  # else too few integers give inf
    if isinstance(reduction, Sum):
        return not reduction.averages and not value
    if not isinstance(reduction, Extreme):
        return False
    if reduction.is_logical or value.dtype.kind == "b":
        return bool(value) != reduction.is_max
    if value.dtype.kind == "f":
        # Among values that are all NaN, an infinity would become the extreme.
        return not reduction.skips_nan and bool(value == (-np.inf if reduction.is_max else np.inf))
    limits = np.iinfo(value.dtype)
    return bool(value == (limits.min if reduction.is_max else limits.max))


def _reduction_of_simplified(call: ReductionCall, fold: Fold, frames: Expression) -> Reduction | None:
    """The reduction that gives the fold's result from `frames`, which may have a narrower dtype."""
    if isinstance(fold.reduction, Quantiles):  # it takes any narrower dtype
        return fold.reduction
    axis_map = tuple(None if axis in call.axes else axis for axis in range(len(call.expression.shape)))
    return reduction_for(call.function, replace(call.expression, dtype=frames.dtype), axis_map, call.keywords)


def _narrowest_dtype(reduction: Reduction, count: int, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype for the rows of a result in `dtype`. Sums of integers are widened later, a tile at a time."""
    if not isinstance(reduction, Sum) or reduction.averages or not is_reversible(reduction):
        return dtype
    (accumulator,) = reduction.accumulators(count, is_small=False)
    narrow_dtype: np.dtype[Any] = np.dtype(accumulator.dtype)
    return narrow_dtype


def _uniform_counts(rolling: Rolling) -> np.ndarray[Any, Any] | None:
    """If the node counts truth values that are uniform, its count for each row."""
    reduction = rolling.reduction
    (operand,) = rolling.operands
    if not isinstance(reduction, Sum) or reduction.averages or operand.dtype != bool:
        return None
    column = uniform.column_of(operand)
    if column is None:
        return None
    counts_before = np.append(0, column.cumsum())
    starts, stops = rolling.ranges(range(len(rolling)))
    values_a_frame = math.prod(rolling.frame_shape[axis] for axis in reduction.axes)
    counts: np.ndarray[Any, Any] = (counts_before[stops] - counts_before[starts]) * values_a_frame
    return counts
