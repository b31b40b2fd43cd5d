"""``xarray.open_dataset(path, engine="videoarray")``."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray
from numpy.typing import ArrayLike, NDArray
from xarray.backends import BackendArray, BackendEntrypoint
from xarray.core import indexing  # not public, but the way that xarray's guide to backends prescribes

from videoarray._array import VideoArray
from videoarray._io.finding import VIDEO_EXTENSIONS
from videoarray._io.place import Place
from videoarray._model.options import PathLike
from videoarray._planning.selecting import Selection
from videoarray._views.labelled import label


class VideoBackend(BackendEntrypoint):
    description = "Open a video file as a lazy, frame-exact array"

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        format: str | None = None,
        height: int | None = None,
        width: int | None = None,
        rotate: bool = True,
        stream: int | None = None,
        errors: str = "warn",
        index: PathLike | bool | None = None,
        frame_cache: PathLike | bool | None = None,
        timestamps: ArrayLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> xarray.Dataset:
        array = VideoArray(
            filename_or_obj,
            format=format,
            height=height,
            width=width,
            rotate=rotate,
            stream=stream,
            errors=errors,
            index=index,
            frame_cache=frame_cache,
            timestamps=timestamps,
            storage_options=storage_options,
        )
        frames = label(array._video, indexing.LazilyIndexedArray(_Frames(array)))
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
    """Holds the reader, which pickles with its index, so that workers never scan."""

    def __init__(self, array: VideoArray) -> None:
        self.shape, self.dtype, self._reader = array.shape, array.dtype, array._video.reader

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> NDArray[Any]:
        lists = [item for item in key[1:] if not isinstance(item, int | np.integer)]
        crop = [slice(None) if isinstance(item, np.ndarray) else item for item in key[1:]]
        selection, _ = Selection.whole(self.shape).narrowed((key[0], *crop))
        array = self._reader.select(selection)
        for axis, item in enumerate(lists, array.ndim - len(lists)):
            array = array.take(item, axis) if isinstance(item, np.ndarray) else array
        return array
