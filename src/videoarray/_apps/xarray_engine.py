"""``xarray.open_dataset(path, engine="videoarray")``."""

import os
from inspect import signature
from typing import Any

import numpy as np
import xarray
from xarray.backends import BackendEntrypoint

from videoarray._array import VideoArray
from videoarray._io.finding import RARE_EXTENSIONS, VIDEO_EXTENSIONS
from videoarray._io.place import Place
from videoarray._views.labelled import label
from videoarray._views.lazy_frames import lazy_variable

CF_DECODERS = (
    "mask_and_scale",
    "decode_times",
    "decode_timedelta",
    "use_cftime",
    "concat_characters",
    "decode_coords",
)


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
        """Open a video as a dataset with the one lazy variable ``frames``.

        The `options` are those of `VideoArray`. xarray's decoders are ignored, having nothing to decode.
        """
        video_options = {name: value for name, value in options.items() if name not in CF_DECODERS}
        array = VideoArray(filename_or_obj, **video_options)
        variable = lazy_variable(array, array._video.reader)
        frames = label(array._video, variable)
        chunk_lengths = np.diff(array._video.chunk_boundaries("auto"))
        variable.attrs = frames.attrs
        variable.encoding["preferred_chunks"] = {**frames.sizes, "time": tuple(chunk_lengths.tolist())}
        # `variable` keeps its class.
        dataset = xarray.Dataset({"frames": variable}, frames.coords, frames.attrs)
        dataset = dataset.drop_vars(drop_variables or (), errors="ignore")
        dataset.encoding["source"] = array._video.name  # or xarray would keep the URL, secrets and all
        dataset.set_close(array.close)
        return dataset

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        if not isinstance(filename_or_obj, str | os.PathLike):
            return False
        name = Place.parse(os.fsdecode(filename_or_obj), {}).basename
        return name.lower().endswith(VIDEO_EXTENSIONS + RARE_EXTENSIONS)
