"""What the dask array does with windows, bins and trials: see Note [Groups]."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from dask.array.core import concatenate, from_array

from videoarray._expressions.along_time import reducing
from videoarray._expressions.along_time.building import applied
from videoarray._expressions.along_time.grouped import Grouped, grouped
from videoarray._expressions.along_time.reducing import ReductionCall
from videoarray._expressions.along_time.simplifying import without_masked_rows
from videoarray._expressions.columns import token_of_rows, values_at
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.selection import take
from videoarray._expressions.quantiles import calls as quantile_calls
from videoarray._expressions.rewrites import ArrayOf
from videoarray._expressions.rules import NumpyCall
from videoarray._expressions.targets import Target
from videoarray._planning.selecting import Numbers, as_array, shifted
from videoarray._views import keys
from videoarray._views.dask_arrays import classic_array
from videoarray._views.keys import ALL

MOST_FOLDS = 2048  # one for each lag. With more lags, a single fold takes the groups whole.

# Of masked arrays, these give what they would of the values that are not masked.
_SKIP_MASKED = (np.sum, np.mean, np.var, np.std, np.min, np.max, np.amin, np.amax, np.any, np.all)


def has_long_groups(expression: Expression) -> bool:
    """True for bins or trials that each have more frames than a chunk of their video.

    Whatever would need such a group whole is left to dask, which works on parts of it.
    """
    if not isinstance(expression, Grouped) or expression.is_sliding:
        return False
    return expression.lag_count > expression.origin.longest_chunk


def cut_along_lags(target: Target) -> Any:
    """The classic dask array of long groups, with chunks that are parts of them. None for other targets."""
    groups = target.expression
    if target.time_axis is None or not isinstance(groups, Grouped) or not has_long_groups(groups):
        return None
    frames = classic_array(Target(take(groups.ungrouped, groups.ranges(range(len(groups))).rows)))
    other_axes = [axis for axis in range(frames.ndim) if axis not in (groups.axis, groups.lag_axis)]
    order = [groups.axis, groups.lag_axis, *other_axes]
    grouped_first = frames.transpose(order).reshape([groups.shape[axis] for axis in order])
    return grouped_first.transpose(np.argsort(order).tolist())


def reduced(call: ReductionCall) -> Any:
    """A reduction of a `Grouped` node, as a target or a classic dask array. None if it needs whole groups."""
    groups = call.expression
    assert isinstance(groups, Grouped)
    reduces_groups = groups.axis in call.axes
    reduces_lags = groups.lag_axis in call.axes
    if reduces_lags and not reduces_groups:
        rolling = reducing.over_lags(call)
        return None if rolling is None else Target(rolling)
    if not reduces_groups or groups.is_sliding:
        return None
    if reduces_lags:
        all_rows = groups.ranges(range(len(groups))).rows
        return call._replace(expression=take(groups.ungrouped, all_rows)).fold()
    if call.function in quantile_calls.FUNCTIONS or groups.lag_count > MOST_FOLDS:
        return None
    return _fold_for_each_lag(call, groups)


def _fold_for_each_lag(call: ReductionCall, groups: Grouped) -> Any:
    """A reduction over the groups, as a classic dask array. None if no fold can do it."""
    frames = groups.ungrouped
    is_masked = np.zeros(len(frames), bool)
    if groups.masked:
        unmasked = without_masked_rows(frames) if call.function in _SKIP_MASKED else None
        if unmasked is None:
            return None
        frames, is_masked = unmasked
    least_rows = 1 + call.keywords.get("ddof", 0) if groups.masked else 1

    parts = []
    for lag in range(groups.lag_count):
        rows = as_array(groups.starts) + lag
        unmasked_rows = rows[~is_masked[rows]]
        has_result = len(unmasked_rows) >= least_rows
        target = call._replace(expression=take(frames, unmasked_rows if has_result else rows)).fold()
        if target is None:
            return None
        part = classic_array(target)
        parts.append(_as_masked(part, call, has_result) if groups.masked else part)

    lag_axis = groups.lag_axis
    if not call.keywords.get("keepdims"):
        lag_axis -= sum(axis < groups.lag_axis for axis in call.axes)
    return concatenate(parts, lag_axis)


def _masked_dtype(call: ReductionCall) -> np.dtype[Any]:
    """The dtype of a reduction of masked values, which NumPy chooses otherwise than for plain ones."""
    sample = np.ma.masked_array(np.zeros((2, 1), call.expression.dtype), [[False], [True]])
    keywords = {name: value for name, value in call.keywords.items() if name == "dtype"}
    dtype: np.dtype[Any] = call.function(sample, axis=0, **keywords).dtype
    return dtype


def _as_masked(part: Any, call: ReductionCall, has_result: bool) -> Any:
    """The result for one lag as a masked array.

    Unless it `has_result`, it is all masked and reads nothing.
    """
    if not has_result:
        part = from_array(np.broadcast_to(False, part.shape), chunks=-1)
    dtype = _masked_dtype(call)
    meta = np.ma.masked_array(np.empty((0,) * part.ndim, dtype))
    divides = call.function in (np.mean, np.var, np.std)
    return part.map_blocks(_masked_block, dtype, not has_result, divides, meta=meta)


def _masked_block(block: Any, dtype: np.dtype[Any], is_masked: bool, divides: bool) -> Any:
    """The block with its mask. A division of masked arrays also masks each result that is not finite."""
    mask = np.full(block.shape, is_masked)
    if divides:
        mask |= ~np.isfinite(block)
    return np.ma.masked_array(block.astype(dtype, copy=False), mask, fill_value=0)


def frame_by_frame(
    call: NumpyCall,
    expressions: Mapping[int, Expression],
    array_of: ArrayOf,
    expression_of_call: Callable[[NumpyCall], Expression | None],
) -> Grouped | None:
    """A call on groups, as groups of the same call on their frames.

    None unless it treats all frames alike.
    """
    by_position = {position: node for position, node in expressions.items() if isinstance(node, Grouped)}
    if not by_position:
        return None
    layouts = {
        (
            call.axes[position][node.axis],
            call.axes[position][node.lag_axis],
            (len(node.ungrouped), node.lag_count, token_of_rows(node.starts), token_of_rows(node.label_rows)),
        )
        for position, node in by_position.items()
    }
    (time_axis, lag_axis, _), *other_layouts = layouts
    if other_layouts or time_axis is None or lag_axis is None:
        return None

    arguments = list(call.arguments)
    for position, axis_map in call.axes.items():
        if position in by_position:
            arguments[position] = array_of(by_position[position].ungrouped)
            continue
        sizes = zip(arguments[position].shape, axis_map, strict=True)
        if any(size != 1 and axis in (time_axis, lag_axis) for size, axis in sizes):
            return None
    frames = expression_of_call(call._replace(arguments=tuple(arguments)))
    first, *_ = by_position.values()
    if frames is None or frames.axis != time_axis or len(frames) != len(first.ungrouped):
        return None
    return first.with_operand(frames, lag_axis)


def indexed(groups: Grouped, key: list[Any]) -> Target:
    """As `keys.indexed`, but it selects frames, so that no other frame of a group is read."""
    items = [item for item in key if item is not Ellipsis]
    positions = keys.axis_positions(items)
    group_position, lag_position = positions[groups.axis], positions[groups.lag_axis]
    group_item, lag_item = items[group_position], items[lag_position]
    rows = keys.chosen(group_item, len(groups))
    lags = keys.chosen(lag_item, groups.lag_count)
    if not len(rows) or not len(lags):
        return keys.indexed(Target(groups), key)
    starts = values_at(groups.starts, rows)

    if isinstance(lag_item, int):
        items[group_position] = 0 if isinstance(group_item, int) else ALL
        items[lag_position] = 0
        return keys.indexed(Target(take(groups.ungrouped, shifted(starts, lag_item))), items)
    items[lag_position] = ALL
    if isinstance(group_item, int):  # the lags become the array's axis of time
        items[group_position] = 0
        frames = take(groups.ungrouped, shifted(lags, int(starts[0])))
        return keys.indexed(Target(applied(np.swapaxes, frames, groups.axis, groups.lag_axis)), items)

    items[group_position] = ALL
    frames = keys.indexed(Target(groups.ungrouped), items).expression
    return Target(_regrouped(groups, frames, rows, lags, keys.result_axis(items, lag_position)))


def _regrouped(groups: Grouped, frames: Expression, rows: Numbers, lags: Numbers, lag_axis: int) -> Grouped:
    """Some `rows` and `lags` of the groups, made of other `frames`."""
    starts = values_at(groups.starts, rows)
    if isinstance(lags, range) and lags.step == 1:
        label_rows = values_at(groups.label_rows, rows) if len(lags) == groups.lag_count else None
        return grouped(
            frames, shifted(starts, lags.start), len(lags), lag_axis, groups.is_sliding, label_rows
        )
    table = np.add.outer(as_array(starts), as_array(lags))
    new_starts = range(0, table.size, len(lags))
    return grouped(take(frames, table.ravel()), new_starts, len(lags), lag_axis, is_sliding=False)
