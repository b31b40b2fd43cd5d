"""The napari reader."""

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from videoarray._array import VideoArray
from videoarray._io.finding import IMAGE_EXTENSIONS, RARE_EXTENSIONS, VIDEO_EXTENSIONS, find_files, is_image
from videoarray._reading.previews import shown_levels
from videoarray._scanning.images import is_a_stack

EXTENSIONS = VIDEO_EXTENSIONS + RARE_EXTENSIONS
Layer = tuple[Any, dict[str, Any], str]

_labelled: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # viewers


def get_reader(path: str | list[str]) -> Callable[[str | list[str]], list[Layer]] | None:
    """Videos, TIFF stacks and series of images are taken. A single image is left to other readers."""
    try:
        files = find_files(path, {})
    except FileNotFoundError:  # a folder of something else
        return None
    is_of_images = all(map(is_image, files)) and (len(files) > 1 or is_a_stack(files[0]))
    return read_layers if is_of_images or all(f.name.lower().endswith(EXTENSIONS) for f in files) else None


def read_layers(path: str | list[str]) -> list[Layer]:
    """One image layer, with contrast limits, so that napari scans no pixels."""
    array = VideoArray(path, recover=True)  # napari shows its warnings as notices
    name = array._video.short_name
    settings = {
        "name": os.path.splitext(name)[0] if name.lower().endswith(EXTENSIONS + IMAGE_EXTENSIONS) else name,
        "rgb": array.ndim == 4,
        "contrast_limits": _contrast_limits(array),
        "axis_labels": ("frame", "y", "x"),
        "multiscale": False,
        "cache": False,  # stepping has a cache of its own, at half the size a frame
        "metadata": {"times": array.times, "fps": array.fps},
    }
    if "napari" in sys.modules and (viewer := sys.modules["napari"].current_viewer()):
        _show_times(viewer)
    return [(array.to_dask(), settings, "image")]


def _contrast_limits(array: VideoArray) -> tuple[float, float]:
    """Those of a video come from its bit depth. Images seldom fill their dtype, so three are looked at."""
    video = array._video
    if video.indexes[0].header.is_of_images:
        return shown_levels(video, list(array[np.unique([0, len(array) // 2, len(array) - 1])]))[0]
    return 0, 2 ** (video.bits if array.dtype.itemsize > 1 else 8) - 1


def _show_times(viewer: Any) -> None:
    """Keep the time of the topmost video's frame in a corner of the canvas, unless other text is there."""
    if id(viewer) in _labelled:
        return
    _labelled[id(viewer)], own, said = viewer, weakref.ref(viewer), ""

    def update(_: object = None) -> None:
        nonlocal said
        viewer: Any = own()
        overlay = viewer.canvas.overlays.text if hasattr(viewer, "canvas") else viewer.text_overlay
        videos = [layer for layer in viewer.layers if "fps" in layer.metadata and "times" in layer.metadata]
        if overlay.text in ("", said):
            said = ""
            if videos and videos[-1].ndim <= viewer.dims.ndim:
                frame = round(videos[-1].world_to_data(viewer.dims.point)[0])
                times = videos[-1].metadata["times"]
                said = f"frame {frame}, {times[frame]:.3f} s" if 0 <= frame < len(times) else ""
            overlay.text, overlay.visible = said, bool(said)

    for event in (viewer.dims.events.point, viewer.layers.events.inserted, viewer.layers.events.removed):
        event.connect(update, position="last")
