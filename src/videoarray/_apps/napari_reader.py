"""The napari reader."""

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import av

from videoarray._array import VideoArray
from videoarray._io.finding import RARE_EXTENSIONS, VIDEO_EXTENSIONS, find_files

EXTENSIONS = VIDEO_EXTENSIONS + RARE_EXTENSIONS
Layer = tuple[Any, dict[str, Any], str]

_labelled: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # viewers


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
        "axis_labels": ("frame", "y", "x"),
        "multiscale": False,
        "cache": False,  # stepping has a cache of its own, at half the size a frame
        "metadata": {"times": array.times, "fps": array.fps},
    }
    if "napari" in sys.modules and (viewer := sys.modules["napari"].current_viewer()):
        _show_times(viewer)
    return [(array.to_dask(), settings, "image")]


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
