"""The napari reader. It needs nothing from napari itself."""

import os
from collections.abc import Callable
from typing import Any

import av

from videoarray._array import VideoArray
from videoarray._io.finding import RARE_EXTENSIONS, VIDEO_EXTENSIONS, find_files

EXTENSIONS = VIDEO_EXTENSIONS + RARE_EXTENSIONS
Layer = tuple[Any, dict[str, Any], str]


def get_reader(path: str | list[str]) -> Callable[[str | list[str]], list[Layer]] | None:
    for item in [path] if isinstance(path, str | os.PathLike) else path:
        try:
            if not all(place.name.lower().endswith(EXTENSIONS) for place in find_files(item, {})):
                return None
        except FileNotFoundError:  # a folder of something else
            return None
    return read_layers


def read_layers(path: str | list[str]) -> list[Layer]:
    """One image layer. Its contrast limits come from the bit depth, so that napari scans no pixels."""
    array = VideoArray(path, recover=True)  # napari shows its warnings as notices
    name = array._video.short_name
    bits = av.VideoFormat(array.info.pixel_format).components[0].bits if array.dtype.itemsize > 1 else 8
    settings = {
        "name": os.path.splitext(name)[0] if name.lower().endswith(EXTENSIONS) else name,
        "rgb": array.ndim == 4,
        "contrast_limits": (0, 2**bits - 1),
        "multiscale": False,
        "cache": False,  # stepping has a cache of its own, at half the size a frame
        "metadata": {"times": array.times, "fps": array.fps},
    }
    return [(array.to_dask(), settings, "image")]
