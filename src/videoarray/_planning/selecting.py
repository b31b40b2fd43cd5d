"""NumPy's indexing, taken apart into the frames to read and what to do with each."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from videoarray._model.index import Ints

Numbers = range | Ints  # of frames, or of the rows of an array
Axis = range | int
Crop = tuple[slice | int, ...]  # a key for one frame; empty for all of it


def normalise(key: Any, shape: tuple[int, ...]) -> list[Any]:
    """An int, a slice or an array of ints for each axis, with any None or Ellipsis left in place."""
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    used = sum(item.ndim if _is_mask(item) else item is not None and item is not Ellipsis for item in items)
    if used > len(shape):
        raise IndexError(f"too many indices: the array has {len(shape)} dimensions, but {used} were indexed")
    if sum(item is Ellipsis for item in items) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    full: list[Any] = []
    axis = 0
    for item in items if used == len(shape) or any(i is Ellipsis for i in items) else [*items, ...]:
        if item is None or (item is Ellipsis and used == len(shape)):
            full.append(item)  # an empty ellipsis still parts the advanced indices
            continue
        if item is Ellipsis:
            found: list[Any] = [slice(None)] * (len(shape) - used)
        elif _is_mask(item):
            if not item.ndim or item.shape != shape[axis : axis + item.ndim]:
                raise IndexError(f"a mask of shape {item.shape} does not match axis {axis} of shape {shape}")
            found = list(item.nonzero())
        else:
            found = [item if isinstance(item, slice) else _in_range(item, shape[axis], axis)]
        full += found
        axis += len(found)
    return full


def _item(item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice) or type(item) is int:
        return item
    array = np.asarray(item)
    if array.dtype.kind not in "biu" and (array.size or isinstance(item, np.ndarray)):
        raise IndexError(
            f"an index must be an integer, a slice, a list of integers or a mask, not {item!r:.80}"
        )
    if array.dtype.kind == "b":
        return array
    return array.astype(np.int64) if array.ndim else operator.index(array)


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind == "b"


def _in_range(item: Any, size: int, axis: int) -> Any:
    extremes = (item,) if isinstance(item, int) else (item.min(), item.max()) if item.size else ()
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
        return cls(range(shape[0]), tuple(map(range, shape[1:])))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis) for axis in (self.frames, *self.crop) if not isinstance(axis, int))

    def narrowed(self, key: Any) -> tuple["Selection", tuple[Any, ...] | None]:
        """A narrower selection, and what is left of `key` to apply to its array, if anything."""
        full = normalise(key, self.shape)
        items = [item for item in full if item is not None and item is not Ellipsis]
        arrays = [at for at, item in enumerate(items) if isinstance(item, np.ndarray)]
        picks_frames = arrays == [0] and items[0].ndim == 1 and not isinstance(self.frames, int)
        simple = not any(item is None for item in full) and (not arrays or picks_frames)
        axes, rest = [self.frames, *self.crop], []
        live = iter([at for at, axis in enumerate(axes) if not isinstance(axis, int)])
        for item in full:
            if item is None or item is Ellipsis:
                rest.append(item)
                continue
            axis: Any = axes[at := next(live)]
            if isinstance(item, slice):
                axes[at], item = axis[item], slice(None)
            elif isinstance(item, int):
                axes[at], item = int(axis[item]) if simple else axis[item : item + 1], 0
            elif at == 0:
                chosen, item = (item, None) if simple else _distinct(item)
                axes[0] = picked(axis, chosen)
            rest.append(item)
        return Selection(axes[0], tuple(axes[1:])), None if simple else tuple(rest)  # type: ignore[arg-type]

    def in_file_order(self) -> tuple[Numbers, slice | Ints | int | None]:
        """The distinct frames in rising order, and the index that puts them as selected, if one is needed."""
        frames = self.frames
        if isinstance(frames, int):
            return range(frames, frames + 1), 0
        if isinstance(frames, range):
            return (frames, None) if frames.step > 0 else (frames[::-1], slice(None, None, -1))
        return (frames, None) if (np.diff(frames) > 0).all() else _distinct(frames)

    def crop_key(self, frame_shape: tuple[int, ...]) -> Crop:
        if self.crop == tuple(map(range, frame_shape)):
            return ()
        return tuple(axis if isinstance(axis, int) else slice_of(axis) for axis in self.crop)


def _distinct(numbers: Ints) -> tuple[Ints, Ints]:
    distinct, places = np.unique(numbers, return_inverse=True)
    return distinct, places.reshape(numbers.shape)


def slice_of(axis: range) -> slice:
    return slice(axis.start, axis.stop if axis.stop >= 0 else None, axis.step) if axis else slice(0, 0)


def shifted(frames: Numbers, by: int) -> Numbers:
    return (
        range(frames.start + by, frames.stop + by, frames.step) if isinstance(frames, range) else frames + by
    )


def as_array(frames: Numbers) -> Ints:
    return np.arange(frames.start, frames.stop, frames.step) if isinstance(frames, range) else frames


def picked(frames: Numbers, rows: Numbers) -> Numbers:
    """``frames[rows]``, where either may be a range."""
    if isinstance(rows, range):
        return frames[slice_of(rows)]
    return frames.start + frames.step * rows if isinstance(frames, range) else frames[rows]


def chosen_frames(frames: Any, among: Numbers) -> Selection:
    """What a ``frames=`` argument picks. Masked numbers, which stand for no frame, are left out."""
    key = frames
    if np.ma.is_masked(frames):
        key = frames.filled(False) if frames.dtype == bool else frames.compressed()
    selection, rest = Selection(among, ()).narrowed(
        key if isinstance(key, slice) else np.asarray(key).tolist()
    )
    if rest is not None or isinstance(selection.frames, int):
        raise ValueError(f"frames must be a slice or a flat list of frame numbers, not {frames!r:.80}")
    return selection
