"""``xarray.open_dataset(path, engine="videoarray")``."""

import os
from inspect import signature
from typing import Any

import numpy as np
import xarray
from numpy.typing import NDArray
from xarray.backends import BackendArray, BackendEntrypoint
from xarray.core import indexing  # not public, but the way that xarray's guide to backends prescribes

from videoarray._array import VideoArray
from videoarray._io.finding import VIDEO_EXTENSIONS
from videoarray._io.place import Place
from videoarray._pickled import stable
from videoarray._planning.selecting import Selection
from videoarray._reading import arrays
from videoarray._reading.excerpt import Excerpt
from videoarray._views.labelled import label


class VideoBackend(BackendEntrypoint):
    """xarray's engine ``"videoarray"``."""

    description = "Open a video file as a lazy, frame-exact array"

    open_dataset_parameters = (
        "filename_or_obj",
        "drop_variables",
        *list(signature(VideoArray).parameters)[1:],
    )

    def open_dataset(
        self, filename_or_obj: Any, *, drop_variables: Any = None, **options: Any
    ) -> xarray.Dataset:
        """The `options` are those of `VideoArray`."""
        array = VideoArray(filename_or_obj, **options)
        lazy = _Frames(Excerpt(array._video.reader, 0, len(array) - 1), array.shape, array.dtype.name)
        frames = label(array._video, indexing.LazilyIndexedArray(lazy))
        sizes = np.diff(array._video.chunk_boundaries("auto"))
        frames.encoding["preferred_chunks"] = {**frames.sizes, "time": tuple(sizes.tolist())}
        dataset = (
            frames.to_dataset().assign_attrs(frames.attrs).drop_vars(drop_variables or (), errors="ignore")
        )
        dataset.encoding["source"] = array._video.name  # or xarray would keep the URL, secrets and all
        dataset.set_close(array.close)
        return dataset

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        if not isinstance(filename_or_obj, str | os.PathLike):
            return False
        return Place.parse(os.fsdecode(filename_or_obj), {}).basename.lower().endswith(VIDEO_EXTENSIONS)


class _Frames(BackendArray):
    """The frames as xarray's lazy array. It pickles with its index, so that workers never scan."""

    def __init__(self, whole: Excerpt, shape: tuple[int, ...], dtype: str) -> None:
        self.shape, self.dtype, self._whole = shape, np.dtype(dtype), whole

    def __reduce__(self) -> tuple[Any, ...]:
        return lazy_frames, (self._whole, self.shape, self.dtype.name)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> NDArray[Any]:
        lists = [item for item in key[1:] if not isinstance(item, int | np.integer)]
        crop = [slice(None) if isinstance(item, np.ndarray) else item for item in key[1:]]
        selection, _ = Selection.whole(self.shape).narrowed((key[0], *crop))
        array = arrays.select(self._whole.reader, selection)
        for axis, item in enumerate(lists, array.ndim - len(lists)):
            array = array.take(item, axis) if isinstance(item, np.ndarray) else array
        return array


@stable
def lazy_frames(whole: Excerpt, shape: tuple[int, ...], dtype: str) -> _Frames:
    return _Frames(whole, shape, dtype)
