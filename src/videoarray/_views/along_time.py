"""Choose what stands for a NumPy call that works along time: padding, windows, bins and quantiles."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from videoarray._expressions import rules
from videoarray._expressions.along_time import reducing
from videoarray._expressions.along_time.building import applied
from videoarray._expressions.along_time.grouped import Grouped
from videoarray._expressions.along_time.grouping import bins_by_reshape, sliding_windows
from videoarray._expressions.along_time.padding import padded
from videoarray._expressions.along_time.reducing import ReductionCall
from videoarray._expressions.calls import with_time_on
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.quantiles import calls as quantile_calls
from videoarray._expressions.targets import Target
from videoarray._runtime.limits import limit
from videoarray._views import groups, keys
from videoarray._views.dask_operands import rows_of

_BUILDERS: dict[Any, Callable[..., Expression | None]] = {
    np.pad: padded,
    np.reshape: bins_by_reshape,
    sliding_window_view: sliding_windows,
}


def rows_of_plain_dask(function: Any, array: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For a quantile or windows of a dask array that has no expression: its rows, if they should stream.

    They should if dask would have to hold a large array, or many windows, and for a quantile of all values,
    which dask lacks. None otherwise.
    """
    is_quantile = function in quantile_calls.FUNCTIONS
    if not is_quantile and function is not sliding_window_view:
        return None
    if np.isnan(array.size) or not array.size or not array.ndim or type(array._meta) is not np.ndarray:
        return None
    axis = rules.by_name(function, args, kwargs).get("axis")
    axes = normalize_axis_tuple(range(array.ndim) if axis is None else axis, array.ndim, allow_duplicate=True)
    cut_axes = [number for number, count in enumerate(array.numblocks) if count > 1]
    is_large_along_one_axis = (
        len(cut_axes) == 1 and cut_axes[0] in axes and array.nbytes > limit("look-ahead")
    )
    if not is_large_along_one_axis and not (is_quantile and len(axes) == array.ndim):
        return None
    time_axis = cut_axes[0] if cut_axes else 0
    return with_time_on(rows_of(keys.with_axis_first(array, time_axis)), time_axis)


def rearranged(function: Any, expression: Expression, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The target of ``function(expression, *args, **kwargs)`` if that pads or groups frames. Else None."""
    builder = _BUILDERS.get(function)
    result = builder(expression, *args, **kwargs) if builder else None
    return None if result is None else Target(result)


def reduction_call(
    function: Any, expression: Expression, args: Sequence[Any], kwargs: dict[str, Any]
) -> ReductionCall | None:
    """The call with all its arguments by name, if the function is a reduction."""
    if function not in reducing.FUNCTIONS:
        return None
    return ReductionCall(function, expression, rules.by_name(function, args, kwargs))


def reduced(call: ReductionCall) -> Any:
    """A reduction of groups or a quantile over time, as a target or a classic dask array. Else None."""
    result = groups.reduced(call) if isinstance(call.expression, Grouped) else None
    if (
        result is None
        and call.function in quantile_calls.FUNCTIONS
        and not groups.has_long_groups(call.expression)
    ):
        return call.fold()
    return result


class Bin(NamedTuple):
    """How an array was made by reducing some frames over time. Several such can be joined as bins."""

    call: ReductionCall
    has_new_axis: bool = False  # a first axis of the length 1 has been added since

    def after_indexing(self, key: Any) -> "Bin | None":
        """The same for ``array[key]``, if that only adds a first axis. Else None."""
        first, *others = key if isinstance(key, tuple) and key else (key,)
        takes_all = all(
            item is Ellipsis or (isinstance(item, slice) and item == slice(None)) for item in others
        )
        return Bin(self.call, True) if first is None and takes_all and not self.has_new_axis else None

    def as_only_row(self, shape: tuple[int, ...]) -> Expression | None:
        """The expression of a video with this one bin, if the array's `shape` has an axis for that."""
        has_axis_before_time = self.call.expression.axis == 1 and self.call.expression.shape[0] == 1
        if shape[:1] != (1,) or not (self.has_new_axis or has_axis_before_time):
            return None
        one_bin = reducing.as_bins([self.call])
        return None if one_bin is None else applied(np.reshape, one_bin, shape)


def joined_bins(function: Any, bins: Sequence[Bin | None], axis: Any = 0, **keywords: Any) -> Target | None:
    """The target of `np.stack` or `np.concatenate` of such arrays, if it can be a video of bins."""
    calls = [item.call for item in bins if item and item.has_new_axis == (function is np.concatenate)]
    if axis != 0 or keywords or not calls or len(calls) < len(bins):
        return None
    expression = reducing.as_bins(calls)
    return None if expression is None else Target(expression)
