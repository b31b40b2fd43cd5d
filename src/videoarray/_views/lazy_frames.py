"""A video as xarray's own kind of lazy array, which needs no dask until it is chunked."""

from typing import Any

import numpy as np
import xarray
from numpy.typing import NDArray
from xarray.backends import BackendArray
from xarray.core import indexing  # not public, but the way that xarray's guide to backends prescribes

from videoarray._expressions.nodes.base import Read
from videoarray._model.index import Ints
from videoarray._planning.selecting import Selection
from videoarray._reading import arrays
from videoarray._reading.frame_reader import Reader
from videoarray._reading.reader_spec import ReaderSpec
from videoarray._stores.frame_cache import DIMENSIONS


def lazy_variable(owner: Any, reader: Reader) -> Any:
    """Make a lazy xarray variable of all the frames of `owner`, which is a `VideoArray`."""
    reader_spec = ReaderSpec(reader, 0, len(owner) - 1)
    frames = FrameBackendArray(reader_spec, owner.shape, owner.dtype.name, None, owner)
    return Variable(DIMENSIONS[: owner.ndim], _Indexed(frames))


def lazy_frames(
    reader_spec: ReaderSpec, shape: tuple[int, ...], dtype: str, numbers: Ints | None
) -> "FrameBackendArray":
    """Rebuild a `FrameBackendArray`. Pickles name this function."""
    return FrameBackendArray(reader_spec, shape, dtype, numbers)


class FrameBackendArray(BackendArray):
    """A video's frames, or ``video[numbers]`` for an array of frame numbers of any shape.

    `shape` is that of the whole video. It pickles with its index, and without `owner`, the `VideoArray`.
    """

    def __init__(
        self,
        reader_spec: ReaderSpec,
        shape: tuple[int, ...],
        dtype: str,
        numbers: Ints | None,
        owner: Any = None,
    ) -> None:
        self.reader_spec = reader_spec
        self.video_shape = shape
        self.numbers = numbers
        self.owner = owner
        self.shape = shape if numbers is None else (*numbers.shape, *shape[1:])
        self.dtype = np.dtype(dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return lazy_frames, (self.reader_spec, self.video_shape, self.dtype.name, self.numbers)

    def __deepcopy__(self, memo: Any) -> "FrameBackendArray":
        return self

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> NDArray[Any]:
        """Read what a key selects. It has an int, a slice or a flat array for each axis, applied apart."""
        if self.numbers is None:
            frames, pixel_key = key[0], key[1:]
        else:
            frames = _outer_index(self.numbers, key[: self.numbers.ndim])
            pixel_key = key[self.numbers.ndim :]

        # A read can crop by ints and slices. An axis that has an array is read whole, and indexed afterwards.
        crop = [slice(None) if isinstance(item, np.ndarray) else item for item in pixel_key]
        flat_frames = frames.ravel() if np.ndim(frames) else frames
        selection, _ = Selection.whole(self.video_shape).narrowed((flat_frames, *crop))
        array = arrays.select(self.reader_spec.reader, selection)
        if np.ndim(frames) > 1:
            array = array.reshape(*frames.shape, *array.shape[1:])

        kept_axes_key = [item for item in pixel_key if not _is_int(item)]
        arrays_key = [item if isinstance(item, np.ndarray) else slice(None) for item in kept_axes_key]
        all_frames = [slice(None)] * (array.ndim - len(arrays_key))
        return np.asarray(_outer_index(array, (*all_frames, *arrays_key)))


class _Indexed(indexing.LazilyIndexedArray):
    """xarray's lazily indexed array, with a cheap way to index by frame numbers of several dimensions.

    For numbers such as trials by lags, xarray would make an index with an item for every pixel.
    """

    __slots__ = ()

    def _vindex_get(self, indexer: indexing.VectorizedIndexer) -> Any:
        """Index by arrays, lazily. If only time has one, the result is a backend array of those frames."""
        frames = self.array
        earlier_time_key, *earlier_pixel_key = self.key.tuple
        time_key, *pixel_key = indexer.tuple
        pixel_key = [_as_int_if_constant(item) for item in pixel_key]
        has_pixel_arrays = any(isinstance(item, np.ndarray) for item in pixel_key)
        is_only_time_an_array = isinstance(time_key, np.ndarray) and not has_pixel_arrays
        if not is_only_time_an_array or frames.numbers is not None or _is_int(earlier_time_key):
            return super()._vindex_get(indexer)

        array_shapes = [item.shape for item in indexer.tuple if isinstance(item, np.ndarray)]
        numbers = np.arange(frames.shape[0])[earlier_time_key][time_key]
        numbers = np.broadcast_to(numbers, np.broadcast_shapes(*array_shapes))
        picked = FrameBackendArray(frames.reader_spec, frames.shape, frames.dtype.name, numbers)
        all_frames = [slice(None)] * numbers.ndim
        cropped_as_before = _Indexed(picked, indexing.OuterIndexer((*all_frames, *earlier_pixel_key)))
        return cropped_as_before[indexing.BasicIndexer((*all_frames, *pixel_key))]

    def transpose(self, order: Any) -> Any:
        """Reorder the axes. If their order stays, this array does too, where xarray would replace it."""
        if list(order) == list(range(self.ndim)):
            return self
        return super().transpose(order)  # type: ignore[no-untyped-call]

    def __reduce__(self) -> tuple[Any, ...]:
        return indexing.LazilyIndexedArray, (self.array, self.key)


class Variable(xarray.Variable):  # type: ignore[type-arg]
    """An xarray variable whose `chunk` gives the dask array of `imread`.

    xarray's own chunks would each decode from the keyframe. The class has xarray's name, which reprs show.
    """

    __slots__ = ()

    def chunk(self, *args: Any, **kwargs: Any) -> Any:
        """Let xarray choose the chunks, and then put `imread`'s array with those in place of its own."""
        plain_variable = xarray.Variable(self.dims, self._data, self.attrs, self.encoding)
        chunked: Any = plain_variable.chunk(*args, **kwargs)
        if not hasattr(chunked.data, "dask"):
            return chunked
        array = self.as_dask(chunked.chunks[0])
        if array is None:
            return chunked
        if array.chunks != chunked.chunks:
            array = array.rechunk(chunked.chunks)
        return chunked.copy(deep=False, data=array)

    def as_dask(self, lengths: tuple[int, ...] = ()) -> Any:
        """Return the same selection of `imread`'s array, or None if this no longer refers to a `VideoArray`.

        If all frames are selected, they get chunks of these `lengths`.
        """
        from videoarray._views.frame_array import array_of  # dask.array takes long to import

        lazy: Any = self._data
        while isinstance(lazy, indexing.MemoryCachedArray | indexing.CopyOnWriteArray):
            lazy = lazy.array
        if not isinstance(lazy, _Indexed) or lazy.array.owner is None:
            return None
        owner = lazy.array.owner
        key = lazy.key.tuple
        time_key = key[0]
        all_frames = range(len(owner))
        if lengths and isinstance(time_key, slice) and all_frames[time_key] == all_frames:
            array = array_of(Read.of(owner._video, np.cumsum([0, *lengths]), owner))
        else:
            array = owner.to_dask()
        return _outer_index(array, key)

    def __reduce__(self) -> tuple[Any, ...]:
        return xarray.Variable, (self.dims, self._data, self.attrs, self.encoding)


def _is_int(item: Any) -> bool:
    return isinstance(item, int | np.integer)


def _as_int_if_constant(item: Any) -> Any:
    """Turn an array of equal ints back into the int. xarray makes one of each int beside an array."""
    if np.size(item) and np.ndim(item) and np.ptp(item) == 0:
        return int(item.flat[0])
    return item


def _outer_index(array: Any, key: tuple[Any, ...]) -> Any:
    """Index each axis apart from the others. The last goes first, since an int takes its axis away."""
    for axis, item in reversed(list(enumerate(key))):
        keeps_all = isinstance(item, slice) and item == slice(None)
        if not keeps_all:
            earlier_axes = [slice(None)] * axis
            array = array[(*earlier_axes, item)]
    return array
