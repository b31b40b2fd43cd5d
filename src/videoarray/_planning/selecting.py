"""NumPy's indexing, taken apart into the frames to read and what to do with each."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from videoarray._model.index import Ints

Numbers = range | Ints  # of frames, or of the rows of an array
Axis = range | int  # what is kept of one axis of a frame
Crop = tuple[slice | int, ...]  # a key for one frame; empty for all of it


def normalise(key: Any, shape: tuple[int, ...]) -> list[Any]:
    """Check a NumPy key against `shape`, and spell it out with one item for each axis.

    Each item is a slice, or an int or an array of ints that are not negative. A mask becomes arrays, and an
    ellipsis becomes slices. Any None is left in place, and so is an ellipsis that stands for no axis, since
    it still separates the advanced indices.
    """
    key_items = key if isinstance(key, tuple) else (key,)
    items = [_checked_item(item) for item in key_items]
    indexed_axes = sum(map(_axes_indexed_by, items))
    if indexed_axes > len(shape):
        raise IndexError(
            f"too many indices: the array has {len(shape)} dimensions, but {indexed_axes} were indexed"
        )
    ellipsis_count = sum(item is Ellipsis for item in items)
    if ellipsis_count > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    remaining_axes = len(shape) - indexed_axes
    if remaining_axes and not ellipsis_count:
        items.append(Ellipsis)

    full_key: list[Any] = []
    axis = 0
    for item in items:
        if item is None or (item is Ellipsis and not remaining_axes):
            full_key.append(item)
            continue
        if item is Ellipsis:
            axis_items: list[Any] = [slice(None)] * remaining_axes
        elif isinstance(item, slice):
            axis_items = [item]
        elif _is_mask(item):
            if not item.ndim or item.shape != shape[axis : axis + item.ndim]:
                raise IndexError(f"a mask of shape {item.shape} does not match axis {axis} of shape {shape}")
            axis_items = list(item.nonzero())
        else:
            axis_items = [_non_negative(item, shape[axis], axis)]
        full_key += axis_items
        axis += len(axis_items)
    return full_key


def _checked_item(item: Any) -> Any:
    """Turn one item of a key into None, an ellipsis, a slice, an int, a mask or an array of int64."""
    if item is None or item is Ellipsis or isinstance(item, slice) or type(item) is int:
        return item
    array = np.asarray(item)
    # NumPy makes an empty list an array of floats.
    is_empty_list = not array.size and not isinstance(item, np.ndarray)
    if array.dtype.kind not in "biu" and not is_empty_list:
        raise IndexError(
            f"an index must be an integer, a slice, a list of integers or a mask, not {item!r:.80}"
        )
    if array.dtype.kind == "b":
        return array
    return array.astype(np.int64) if array.ndim else operator.index(array)


def _axes_indexed_by(item: Any) -> int:
    """How many axes one item of a key uses up. An ellipsis counts for none."""
    if item is None or item is Ellipsis:
        return 0
    return int(item.ndim) if _is_mask(item) else 1


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind == "b"


def _non_negative(item: Any, size: int, axis: int) -> Any:
    """Check that an int, or an array of ints, is within an axis, and count any negative ones from its end."""
    if isinstance(item, int):
        extremes = [item]
    elif item.size:
        extremes = [item.min(), item.max()]
    else:
        extremes = []
    for number in extremes:
        if not -size <= number < size:
            raise IndexError(f"index {number} is out of range for axis {axis}, whose size is {size}")
    return item % max(size, 1)


@dataclass(frozen=True, eq=False)
class Selection:
    """Some frames, in some order, each cropped alike. An int takes its axis away."""

    frames: Numbers | int
    crop: tuple[Axis, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Selection":
        """Select all of an array of this shape."""
        return cls(range(shape[0]), tuple(map(range, shape[1:])))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the selected array."""
        return tuple(len(axis) for axis in (self.frames, *self.crop) if not isinstance(axis, int))

    def narrowed(self, key: Any) -> tuple["Selection", tuple[Any, ...] | None]:
        """Index the selection with a NumPy key, without reading anything.

        Returns the narrower selection to read, and a key to apply to the array that it gives. That key is
        None if a selection can express all of `key`: ints, slices, and one flat list of frames.
        """
        full_key = normalise(key, self.shape)
        is_expressible = self._can_express(full_key)
        axes: list[Any] = [self.frames, *self.crop]
        # An axis that an int has taken away takes no item of the key.
        indexed_positions = iter(
            [position for position, axis in enumerate(axes) if not isinstance(axis, int)]
        )
        remaining_key = []
        for item in full_key:
            remaining_item = item
            if item is not None and item is not Ellipsis:
                position = next(indexed_positions)
                is_frame_axis = position == 0
                if is_expressible:
                    axes[position] = _indexed_axis(axes[position], item)
                elif is_frame_axis or not isinstance(item, np.ndarray):  # a crop cannot hold an array
                    axes[position], remaining_item = _narrowed_axis(axes[position], item)
            remaining_key.append(remaining_item)
        selection = Selection(axes[0], tuple(axes[1:]))
        return selection, None if is_expressible else tuple(remaining_key)

    def _can_express(self, full_key: list[Any]) -> bool:
        """True if a normalised key adds no axis, and has no array other than a flat list of frames."""
        if any(item is None for item in full_key):
            return False
        items = [item for item in full_key if item is not Ellipsis]
        array_positions = [position for position, item in enumerate(items) if isinstance(item, np.ndarray)]
        if not array_positions:
            return True
        return array_positions == [0] and items[0].ndim == 1 and not isinstance(self.frames, int)

    def in_file_order(self) -> tuple[Numbers, slice | Ints | int | None]:
        """Return the distinct frames in rising order, and the index that puts them back as selected.

        That index is None if they are as selected already.
        """
        frames = self.frames
        if isinstance(frames, int):
            return range(frames, frames + 1), 0
        if isinstance(frames, range):
            if frames.step > 0:
                return frames, None
            return frames[::-1], slice(None, None, -1)
        if (np.diff(frames) > 0).all():
            return frames, None
        return _distinct(frames)

    def crop_key(self, frame_shape: tuple[int, ...]) -> Crop:
        """The crop as a key for one frame. It is empty if the whole frame is kept."""
        if self.crop == tuple(map(range, frame_shape)):
            return ()
        return tuple(axis if isinstance(axis, int) else slice_of(axis) for axis in self.crop)


def _indexed_axis(axis: Numbers, item: slice | int | Ints) -> Numbers | int:
    """Return ``axis[item]``: the numbers along an axis that one item of a key keeps."""
    if isinstance(item, slice):
        return axis[item]
    if isinstance(item, int):
        return int(axis[item])
    return picked(axis, item)


def _narrowed_axis(axis: Numbers, item: slice | int | Ints) -> tuple[Numbers, slice | int | Ints]:
    """Return the numbers along an axis that `item` needs, and the item that picks the same from just those.

    The new item is of the same kind as the old, so that NumPy gives the result's axes the same order.
    """
    if isinstance(item, slice):
        return axis[item], slice(None)
    if isinstance(item, int):
        return axis[item : item + 1], 0
    distinct, positions = _distinct(item)
    return picked(axis, distinct), positions


def _distinct(numbers: Ints) -> tuple[Ints, Ints]:
    """Return the distinct numbers in rising order, and for each of `numbers` its position among them."""
    distinct, positions = np.unique(numbers, return_inverse=True)
    return distinct, positions.reshape(numbers.shape)


def slice_of(axis: range) -> slice:
    """The slice that picks the positions in a range."""
    if not axis:
        return slice(0, 0)
    stop = axis.stop if axis.stop >= 0 else None  # a slice would count a negative stop from the end
    return slice(axis.start, stop, axis.step)


def shifted(frames: Numbers, by: int) -> Numbers:
    """Add `by` to each number. A range stays a range."""
    if isinstance(frames, range):
        return range(frames.start + by, frames.stop + by, frames.step)
    return frames + by


def as_array(frames: Numbers) -> Ints:
    return np.arange(frames.start, frames.stop, frames.step) if isinstance(frames, range) else frames


def picked(frames: Numbers, rows: Numbers) -> Numbers:
    """Return ``frames[rows]``, where either may be a range."""
    if isinstance(rows, range):
        return frames[slice_of(rows)]
    if isinstance(frames, range):
        return frames.start + frames.step * rows
    return frames[rows]


def chosen_frames(frames: Any, among: Numbers) -> Selection:
    """Apply a ``frames=`` argument to the numbers `among`, or raise unless it is a slice or a flat list.

    Masked numbers, which stand for no frame, are left out.
    """
    key = frames
    if np.ma.is_masked(frames):
        key = frames.filled(False) if frames.dtype == bool else frames.compressed()
    if not isinstance(key, slice):
        key = np.asarray(key).tolist()
    selection, remaining_key = Selection(among, ()).narrowed(key)
    if remaining_key is not None or isinstance(selection.frames, int):
        raise ValueError(f"frames must be a slice or a flat list of frame numbers, not {frames!r:.80}")
    return selection
