"""Indexing keys for the dask array, and the functions of NumPy that are only indexing.

Note [Order of axes]
    In ``x[3, :, [1, 2]]``, NumPy puts the list's axis first, because an int and a list lie apart. Dask leaves
    it where it was. All indexing here gives dask's order, and `FrameArray.__getitem__` then moves the axis.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.base import is_dask_collection
from dask.tokenize import tokenize
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from videoarray._expressions import calls, rules
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.operands import operand_node
from videoarray._expressions.nodes.selection import take
from videoarray._expressions.targets import Target
from videoarray._planning.selecting import Numbers, normalise, slice_of

ALL = slice(None)


def is_for_dask(item: Any) -> bool:
    """True for an item of a key that only dask's own indexing handles, such as a lazy array."""
    if isinstance(item, slice):  # dask takes floats here, and its own functions rely on that
        return not all(end is None or hasattr(end, "__index__") for end in (item.start, item.stop, item.step))
    return is_dask_collection(item) or isinstance(item, str)


def indexed(target: Target, key: list[Any]) -> Target:
    """The target after indexing with a key that has at most one list: see Note [Order of axes].

    The key must be normalised, so that it has an item for every axis. An Ellipsis in it stands for none.
    """
    expression = target.expression
    items = [item for item in key if item is not Ellipsis]
    if target.is_single:  # the expression still has an axis of time, so the key gets an item for that
        position = [*axis_positions(items), len(items)][expression.axis]
        items.insert(position, 0)

    time_position = axis_positions(items)[expression.axis]
    time_item = items[time_position]
    rows = chosen(time_item, len(expression))
    items[time_position] = ALL
    for position, size in zip(axis_positions(items), expression.shape, strict=True):
        if isinstance(items[position], slice):
            items[position] = _canonical(items[position], size)

    time_axis = result_axis(items, time_position)
    expression = _within_frames(take(expression, rows), items, time_axis)
    return Target(expression, is_single=isinstance(time_item, int))


def chosen(item: Any, size: int) -> Numbers:
    """The positions along an axis of this size that an int, a slice or a list of a normalised key takes."""
    return range(size)[item] if isinstance(item, slice) else np.ravel(item)


def axis_positions(items: Sequence[Any]) -> list[int]:
    """For each axis of the array, the position of its item in a key. A None in the key is for no axis."""
    return [position for position, item in enumerate(items) if item is not None]


def result_axis(items: Sequence[Any], position: int) -> int:
    """The axis of the result that the item at a position of a key gives, in dask's order."""
    return sum(not isinstance(item, int) for item in items[:position])


def _canonical(item: slice, size: int) -> slice:
    """One spelling for all the slices that take the same elements.

    That for the whole axis is `ALL` itself.
    """
    positions = range(size)[item]
    return ALL if positions == range(size) else slice_of(positions)


def _within_frames(expression: Expression, items: list[Any], time_axis: int) -> Expression:
    """Apply a key that takes all of time. The result has time on `time_axis`."""
    basic_key, list_key = in_two_steps(items)
    if any(item is not ALL for item in basic_key):
        expression = calls.operation(rules.basic_index(expression, basic_key), time_axis, {0: expression})
    for axis, indices in enumerate(list_key):
        if indices is not ALL:
            call = rules.RULES[np.take](np.broadcast_to(False, expression.shape), indices, axis)
            assert call is not None
            indices_node = operand_node(indices, indices, tokenize(indices), None)
            expression = calls.operation(call, time_axis, {0: expression, 1: indices_node})
    return expression


def in_two_steps(items: list[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Split a key into one without its list, and one that then applies the list. No axis moves that way."""
    basic_key = tuple(ALL if isinstance(item, np.ndarray) else item for item in items)
    remaining_items = [item for item in items if not isinstance(item, int)]
    list_key = tuple(item if isinstance(item, np.ndarray) else ALL for item in remaining_items)
    return basic_key, list_key


def _is_advanced(item: Any) -> bool:
    """True for an int or an array in a key, which NumPy treats alike as soon as there is one array."""
    return item is not None and item is not Ellipsis and not isinstance(item, slice)


def advanced_items_lie_apart(items: Sequence[Any]) -> bool:
    """True if anything stands between the ints and arrays of a key.

    NumPy then puts the arrays' axes first.
    """
    positions = [position for position, item in enumerate(items) if _is_advanced(item)]
    return positions[-1] - positions[0] >= len(positions)


def list_axis_to_move(items: Sequence[Any], ndim: int) -> int:
    """For a key with one list, the axis of dask's result that NumPy would have first.

    It is 0 for other keys.
    """
    array_positions = [position for position, item in enumerate(items) if np.ndim(item)]
    if len(array_positions) != 1 or np.ndim(items[array_positions[0]]) != 1:
        return 0
    if not advanced_items_lie_apart(items):
        return 0
    unnamed_axes = ndim - sum(item is not None and item is not Ellipsis for item in items)
    axis = 0
    for item in items[: array_positions[0]]:
        if item is Ellipsis:
            axis += unnamed_axes
        elif not _is_advanced(item):
            axis += 1
    return axis


def with_axis_first(array: Any, axis: int) -> Any:
    """``np.moveaxis(array, axis, 0)``, which dask lacks under query planning."""
    other_axes = [other for other in range(array.ndim) if other != axis]
    return array.transpose([axis, *other_axes])


def by_nd_array(array: Any, key: Any, index_by_list: Callable[[Any, Any], Any]) -> Any:
    """Index with an array of several dimensions, such as trials by lags or a mask of pixels, as NumPy does.

    Dask cannot. So the indices are flattened for ``index_by_list(array, key)``, and its result is reshaped.
    """
    full_key = normalise(key, array.shape)
    items = [item for item in full_key if item is not Ellipsis]
    array_positions = [position for position, item in enumerate(items) if np.ndim(item)]
    start, stop = array_positions[0], array_positions[-1] + 1
    indices = items[start]
    if len(array_positions) > 1:  # a mask, which has become a list for each of its axes: make those one axis
        first_axis = len(axis_positions(items[:start]))
        stop_axis = first_axis + len(array_positions)
        masked_shape = array.shape[first_axis:stop_axis]
        indices = np.ravel_multi_index(items[start:stop], masked_shape)
        array = array.reshape(*array.shape[:first_axis], math.prod(masked_shape), *array.shape[stop_axis:])

    flat = index_by_list(array, (*items[:start], indices.ravel(), *items[stop:]))
    axis = result_axis(items, start)
    if advanced_items_lie_apart(full_key):
        flat = with_axis_first(flat, axis)
        axis = 0
    shape = (*flat.shape[:axis], *indices.shape, *flat.shape[axis + 1 :])
    if not flat.size:
        return da.empty(shape, dtype=flat.dtype)
    return flat if shape == flat.shape else flat.reshape(shape)


def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    """`np.diff` as the difference of two shifted selections. None for an `n` that NumPy refuses."""
    if n < 0:
        return None
    earlier_axes = (ALL,) * normalize_axis_index(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        parts = []
        for part in (prepend, a, append):
            if part is None:
                continue
            if not np.ndim(part):  # a number stands for one slice along the axis
                part = np.full_like(a[(*earlier_axes, slice(1))], part, np.asarray(part).dtype)
            parts.append(part)
        a = np.concatenate(parts, axis)
    for _ in range(n):
        later = a[(*earlier_axes, slice(1, None))]
        earlier = a[(*earlier_axes, slice(-1))]
        a = later != earlier if a.dtype == bool else later - earlier
    return a


def _flip(m: Any, axis: Any = None) -> Any:
    """`np.flip` as a selection."""
    flipped_axes = normalize_axis_tuple(range(m.ndim) if axis is None else axis, m.ndim)
    return m[tuple(slice(None, None, -1) if number in flipped_axes else ALL for number in range(m.ndim))]


def _pad(array: Any, pad_width: Any, mode: Any = "constant", **keywords: Any) -> Any:
    """`np.pad` as a selection, for the modes that only repeat elements. None for the others."""
    if mode not in ("edge", "reflect", "symmetric", "wrap") or keywords:
        return None
    for axis, widths in enumerate(np.broadcast_to(pad_width, (array.ndim, 2))):
        if widths.any():
            array = array[(*[ALL] * axis, np.pad(np.arange(array.shape[axis]), widths, mode))]
    return array


# NumPy's functions, and what stands in for each.
INDEXING_FUNCTIONS: dict[Any, Any] = {np.diff: _diff, np.flip: _flip, np.pad: _pad}
