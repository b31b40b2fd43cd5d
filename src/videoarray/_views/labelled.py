"""A video as an xarray object."""

from typing import TYPE_CHECKING, Any

import numpy as np

from videoarray._reading.opened_video import Video
from videoarray._stores.frame_cache import DIMENSIONS

if TYPE_CHECKING:
    import xarray


def label(video: Video, data: Any) -> "xarray.DataArray":
    """The attributes are plain text and numbers, so that they can be written anywhere."""
    import xarray

    info = video.info
    return xarray.DataArray(
        xarray.Variable(DIMENSIONS[: len(video.shape)], data),
        coords={"time": ("time", video.times, {"units": "s"}), "frame": ("time", np.arange(video.shape[0]))},
        name="frames",
        attrs={
            "source": video.name,
            "container": info.container,
            "codec": info.codec,
            "pixel_format": info.pixel_format,
            "fps": video.fps,
            "duration_seconds": info.duration_seconds,
            "start_seconds": info.start_seconds,
            "rotation": info.rotation,
            "sample_aspect_ratio": float(info.sample_aspect_ratio),
            "times_repaired": int(info.times_repaired),
        },
    )
