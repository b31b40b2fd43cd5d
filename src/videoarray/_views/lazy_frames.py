"""A video as xarray's own kind of lazy array, which needs no dask until it is chunked."""

from typing import Any

import numpy as np
import xarray
from numpy.typing import NDArray
from xarray.backends import BackendArray
from xarray.core import indexing  # not public, but the way that xarray's guide to backends prescribes

from videoarray._expressions.nodes import Read
from videoarray._model.index import Ints
from videoarray._planning.selecting import Selection
from videoarray._reading import arrays
from videoarray._reading.frame_reader import Reader
from videoarray._reading.reader_spec import ReaderSpec
from videoarray._stores.frame_cache import DIMENSIONS


def lazy_variable(owner: Any, reader: Reader) -> Any:
    """All the frames of a `VideoArray`."""
    frames = FrameBackendArray(
        ReaderSpec(reader, 0, len(owner) - 1), owner.shape, owner.dtype.name, None, owner
    )
    return Variable(DIMENSIONS[: owner.ndim], _Indexed(frames))


def lazy_frames(
    whole: ReaderSpec, shape: tuple[int, ...], dtype: str, numbers: Ints | None
) -> "FrameBackendArray":
    return FrameBackendArray(whole, shape, dtype, numbers)


class FrameBackendArray(BackendArray):
    """A video's frames, or those in an array of `numbers`. It pickles with its index."""

    def __init__(
        self, whole: ReaderSpec, shape: tuple[int, ...], dtype: str, numbers: Ints | None, owner: Any = None
    ) -> None:
        self.whole, self.video_shape, self.numbers, self.owner = whole, shape, numbers, owner
        self.shape, self.dtype = shape if numbers is None else (*numbers.shape, *shape[1:]), np.dtype(dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return lazy_frames, (self.whole, self.video_shape, self.dtype.name, self.numbers)

    def __deepcopy__(self, memo: Any) -> "FrameBackendArray":
        return self

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> NDArray[Any]:
        count = 1 if self.numbers is None else self.numbers.ndim
        frames = key[0] if self.numbers is None else _outer(self.numbers, key[:count])
        crop = [slice(None) if isinstance(item, np.ndarray) else item for item in key[count:]]
        flat = frames.ravel() if np.ndim(frames) else frames
        array = arrays.select(self.whole.reader, Selection.whole(self.video_shape).narrowed((flat, *crop))[0])
        array = array.reshape(*frames.shape, *array.shape[1:]) if np.ndim(frames) > 1 else array
        lists = [
            item if isinstance(item, np.ndarray) else slice(None) for item in key[count:] if not _is_int(item)
        ]
        return np.asarray(_outer(array, (*[slice(None)] * (array.ndim - len(lists)), *lists)))


class _Indexed(indexing.LazilyIndexedArray):
    """Keeps an array of frames, such as trials by lags, from being spread over every pixel."""

    __slots__ = ()

    def _vindex_get(self, indexer: indexing.VectorizedIndexer) -> Any:
        (time, *rest), (chosen, *crop), frames = indexer.tuple, self.key.tuple, self.array
        # Beside an array, xarray turns each int into an array of that int.
        rest = [int(i.flat[0]) if np.size(i) and np.ndim(i) and not np.ptp(i) else i for i in rest]
        is_one_array = isinstance(time, np.ndarray) and not any(isinstance(item, np.ndarray) for item in rest)
        if not is_one_array or frames.numbers is not None or _is_int(chosen):
            return super()._vindex_get(indexer)
        shape = np.broadcast_shapes(*(item.shape for item in indexer.tuple if isinstance(item, np.ndarray)))
        numbers = np.broadcast_to(np.arange(frames.shape[0])[chosen][time], shape)
        picked = FrameBackendArray(frames.whole, frames.shape, frames.dtype.name, numbers)
        lead = [slice(None)] * len(shape)
        return _Indexed(picked, indexing.OuterIndexer((*lead, *crop)))[indexing.BasicIndexer((*lead, *rest))]

    def transpose(self, order: Any) -> Any:
        return self if list(order) == list(range(self.ndim)) else super().transpose(order)  # type: ignore[no-untyped-call]

    def __reduce__(self) -> tuple[Any, ...]:
        return indexing.LazilyIndexedArray, (self.array, self.key)


class Variable(xarray.Variable):  # type: ignore[type-arg]
    """Chunks to the dask array of `imread`. xarray's own chunks would each decode from the keyframe."""

    __slots__ = ()

    def chunk(self, *args: Any, **kwargs: Any) -> Any:
        plain: Any = xarray.Variable(self.dims, self._data, self.attrs, self.encoding).chunk(*args, **kwargs)
        if not hasattr(plain.data, "dask") or (array := self.as_dask(plain.chunks[0])) is None:
            return plain
        return plain.copy(
            deep=False, data=array if array.chunks == plain.chunks else array.rechunk(plain.chunks)
        )

    def as_dask(self, lengths: tuple[int, ...] = ()) -> Any:
        """The same selection of `imread`'s array, or None. All of a video gets chunks of these `lengths`."""
        from videoarray._views.frame_array import array_of  # dask.array takes long to import

        lazy: Any = self._data
        while isinstance(lazy, indexing.MemoryCachedArray | indexing.CopyOnWriteArray):
            lazy = lazy.array
        if not isinstance(lazy, _Indexed) or (owner := lazy.array.owner) is None:
            return None
        key = lazy.key.tuple
        if lengths and isinstance(key[0], slice) and range(len(owner))[key[0]] == range(len(owner)):
            return _outer(array_of(Read.of(owner._video, np.cumsum([0, *lengths]), owner)), key)
        return _outer(owner.to_dask(), key)

    def __reduce__(self) -> tuple[Any, ...]:
        return xarray.Variable, (self.dims, self._data, self.attrs, self.encoding)


def _is_int(item: Any) -> bool:
    return isinstance(item, int | np.integer)


def _outer(array: Any, key: tuple[Any, ...]) -> Any:
    """Index each axis apart from the others."""
    for axis, item in reversed(list(enumerate(key))):
        if not (isinstance(item, slice) and item == slice(None)):
            array = array[(*[slice(None)] * axis, item)]
    return array
