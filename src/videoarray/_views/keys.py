"""Indexing keys for the dask array, and the functions of NumPy that are only indexing."""

import math
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.base import is_dask_collection
from dask.tokenize import tokenize
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from videoarray._expressions import operations, rules
from videoarray._expressions.nodes import Expression, take
from videoarray._planning.selecting import normalise, slice_of

ALL = slice(None)


def is_for_dask(item: Any) -> bool:
    """True for a part of a key that only dask's own indexing handles, such as a lazy array."""
    if isinstance(item, slice):  # dask takes floats here, and its own functions rely on that
        return not all(end is None or hasattr(end, "__index__") for end in (item.start, item.stop, item.step))
    return is_dask_collection(item) or isinstance(item, str)


def indexed(expression: Expression, is_single: bool, key: list[Any]) -> tuple[Expression, bool]:
    """The expression after a normalised key with at most one list, and whether it is then a single frame.

    A list keeps its place among the axes, as in dask and unlike in NumPy.
    """
    items = [item for item in key if item is not Ellipsis]
    places = [at for at, item in enumerate(items) if item is not None]
    if is_single:
        items.insert([*places, len(items)][expression.axis], 0)
        places = [at for at, item in enumerate(items) if item is not None]
    time, items[places[expression.axis]] = items[places[expression.axis]], ALL
    rows = range(len(expression))[time] if isinstance(time, slice) else np.ravel(time)
    for at, size in zip(places, expression.shape, strict=True):
        if isinstance(items[at], slice):
            chosen = range(size)[items[at]]
            items[at] = ALL if chosen == range(size) else slice_of(chosen)
    basic, lists = in_two_steps(items)
    axis = sum(not isinstance(item, int) for item in items[: places[expression.axis]])
    expression = take(expression, rows)
    if any(item is not ALL for item in basic):
        expression = operations.operation(rules.basic_index(expression, basic), axis, {0: expression})
    for at, item in enumerate(lists):
        if item is not ALL:
            call = rules.RULES[np.take](np.broadcast_to(False, expression.shape), item, at)
            assert call is not None
            indices = operations.operand(item, item, tokenize(item), None)
            expression = operations.operation(call, axis, {0: expression, 1: indices})
    return expression, isinstance(time, int)


def in_two_steps(items: list[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """A key without its list, and then the list, which NumPy would move to the front beside an int."""
    basic = tuple(ALL if isinstance(item, np.ndarray) else item for item in items)
    lists = tuple(
        item if isinstance(item, np.ndarray) else ALL for item in items if not isinstance(item, int)
    )
    return basic, lists


def list_axis_to_move(items: Sequence[Any], ndim: int) -> int:
    """Where dask puts the axis of a key's one list, if NumPy puts it first for a distant int. Else 0."""
    is_advanced = [
        item is not None and item is not Ellipsis and not isinstance(item, slice) for item in items
    ]
    advanced, lists = np.flatnonzero(is_advanced), [at for at, item in enumerate(items) if np.ndim(item)]
    if len(lists) != 1 or advanced[-1] - advanced[0] < len(advanced):
        return 0
    left_out = ndim - sum(item is not None and item is not Ellipsis for item in items)
    before = zip(items[: lists[0]], is_advanced, strict=False)
    return sum(left_out if item is Ellipsis else not is_int for item, is_int in before)


def by_table(array: Any, key: Any) -> Any:
    """Index with an array of several dimensions, such as trials by lags or a mask of pixels. dask cannot."""
    full = normalise(key, array.shape)
    items = [item for item in full if item is not Ellipsis]
    first, *more = [at for at, item in enumerate(items) if np.ndim(item)]
    table, axis = items[first], sum(item is not None for item in items[:first])
    if more:  # a mask, which has become a list for each of its axes
        stop, shape = axis + len(more) + 1, array.shape
        table = np.ravel_multi_index(items[first : more[-1] + 1], shape[axis:stop])
        array = array.reshape(*shape[:axis], math.prod(shape[axis:stop]), *shape[stop:])
    flat_key = (*items[:first], table.ravel(), *items[first + len(more) + 1 :])
    flat = array[flat_key]
    axis = (
        0
        if list_axis_to_move(flat_key, array.ndim)
        else sum(not isinstance(item, int) for item in items[:first])
    )
    advanced = [at for at, item in enumerate(full) if isinstance(item, int | np.ndarray)]
    if advanced[-1] - advanced[0] >= len(advanced):  # NumPy then puts the table's axes first
        flat, axis = np.moveaxis(flat, axis, 0), 0
    shape = *flat.shape[:axis], *table.shape, *flat.shape[axis + 1 :]
    if not flat.size:
        return da.empty(shape, dtype=flat.dtype)
    return flat if shape == flat.shape else flat.reshape(shape)


def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    before = (ALL,) * normalize_axis_index(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        edge, parts = a[(*before, slice(1))], (part for part in (prepend, a, append) if part is not None)
        a = np.concatenate(
            [part if np.ndim(part) else np.full_like(edge, part, np.asarray(part).dtype) for part in parts],
            axis,
        )
    for _ in range(n):
        later, earlier = a[(*before, slice(1, None))], a[(*before, slice(-1))]
        a = later != earlier if a.dtype == bool else later - earlier
    return a if n >= 0 else None


def _flip(m: Any, axis: Any = None) -> Any:
    axes = normalize_axis_tuple(range(m.ndim) if axis is None else axis, m.ndim)
    return m[tuple(slice(None, None, -1) if at in axes else ALL for at in range(m.ndim))]


SHIFTS: dict[Any, Any] = {np.diff: _diff, np.flip: _flip}
