"""Index with several arrays at once, as in ``x[:, ys, xs]`` for a kymograph. Dask cannot."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from videoarray._expressions.rules import NumpyCall
from videoarray._model.index import Ints
from videoarray._planning.selecting import normalise
from videoarray._views import keys
from videoarray._views.keys import ALL


def has_several_arrays(key: Any) -> bool:
    """True for a key with several arrays, none of which is lazy or masked."""
    items = key if isinstance(key, tuple) else (key,)
    if any(keys.is_for_dask(item) or np.ma.is_masked(item) for item in items):
        return False
    return sum(np.ndim(item) > 0 for item in items) > 1


class Points:
    """The elements that the arrays of a key choose together, once its ints and slices have been applied."""

    def __init__(self, key: Any, shape: tuple[int, ...]) -> None:
        full_key = normalise(key, shape)
        items = [item for item in full_key if item is not Ellipsis]
        positions = [position for position, item in enumerate(items) if np.ndim(item)]
        self.basic_key, _ = keys.in_two_steps(items)
        self.axes = [keys.result_axis(items, position) for position in positions]  # after that key
        try:
            self.indices: Sequence[Ints] = np.broadcast_arrays(*(items[position] for position in positions))
        except ValueError as error:
            raise IndexError(f"the arrays of an index must broadcast together: {error}") from None
        # Where NumPy puts the axes of the points in its result.
        self.first_axis = 0 if keys.advanced_items_lie_apart(full_key) else self.axes[0]

    def within_frames(self, array: Any) -> Any:
        """The points of an array, which has none of their axes for time. Those are made into one."""
        other_axes = self._other_axes(array)
        first = self.first_axis
        sizes = [array.shape[axis] for axis in self.axes]
        array = _transposed(array, [*other_axes[:first], *self.axes, *other_axes[first:]])
        array = array.reshape(*array.shape[:first], math.prod(sizes), *array.shape[first + len(sizes) :])
        return array[(*[ALL] * first, np.ravel_multi_index(self.indices, sizes))]

    def one_a_frame(self, array: Any, time_axis: int, result_of: Callable[[NumpyCall], Any]) -> Any:
        """The points of an array if one of their axes is that of time, as along an animal's track."""
        indices = {axis: along.ravel() for axis, along in zip(self.axes, self.indices, strict=True)}
        rows = indices.pop(time_axis)
        sizes = [array.shape[axis] for axis in indices]
        frames = _transposed(array, [time_axis, *indices, *self._other_axes(array)])[rows]
        frames = frames.reshape(len(rows), math.prod(sizes), *frames.shape[1 + len(sizes) :])
        pixels = np.ravel_multi_index(list(indices.values()), sizes).reshape(-1, *[1] * (frames.ndim - 1))
        axis_map = (0, None, *range(2, frames.ndim))
        call = NumpyCall(np.take_along_axis, (frames, pixels), {0: axis_map, 1: axis_map}, {"axis": 1})
        return self._in_place(result_of(call)[:, 0].reshape(*self.indices[0].shape, *frames.shape[2:]))

    def by_vindex(self, array: Any) -> Any:
        """The points of a dask array that has no expression."""
        indices = dict(zip(self.axes, self.indices, strict=True))
        return self._in_place(array.vindex[tuple(indices.get(axis, ALL) for axis in range(array.ndim))])

    def _other_axes(self, array: Any) -> list[int]:
        return [axis for axis in range(array.ndim) if axis not in self.axes]

    def _in_place(self, array: Any) -> Any:
        """Move the axes of the points from the front of a result to where they belong."""
        point_ndim = self.indices[0].ndim
        other_axes = range(point_ndim, array.ndim)
        first = self.first_axis
        return _transposed(array, [*other_axes[:first], *range(point_ndim), *other_axes[first:]])


def _transposed(array: Any, order: list[int]) -> Any:
    return array if order == sorted(order) else array.transpose(order)
