"""The napari reader."""

import itertools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from videoarray._apps.napari_planes import PlaneStack
from videoarray._array import VideoArray
from videoarray._io.finding import (
    IMAGE_EXTENSIONS,
    RARE_EXTENSIONS,
    VIDEO_EXTENSIONS,
    find_files,
    is_image,
    is_tiff_name,
)
from videoarray._io.place import Place
from videoarray._reading.previews import shown_levels
from videoarray._scanning.images import is_a_stack
from videoarray._tiff import sets
from videoarray._tiff.planes import AXIS_NAMES, SeveralPlanes

EXTENSIONS = VIDEO_EXTENSIONS + RARE_EXTENSIONS
COLOURS = ("green", "magenta", "cyan", "yellow", "red", "blue")  # of the channels, in turn
Layer = tuple[Any, dict[str, Any], str]

_labelled: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # viewers


def get_reader(path: str | list[str]) -> Callable[[str | list[str]], list[Layer]] | None:
    """Videos, TIFF stacks and series of images are taken. A single image is left to other readers."""
    try:
        files = find_files(path, {})
    except FileNotFoundError:  # a folder of something else
        return None
    is_of_images = all(map(is_image, files)) and (len(files) > 1 or _has_several_frames(files[0]))
    return read_layers if is_of_images or all(f.name.lower().endswith(EXTENSIONS) for f in files) else None


def _has_several_frames(file: Place) -> bool:
    return is_a_stack(file) or (is_tiff_name(file) and sets.set_at(file) is not None)


def read_layers(path: str | list[str]) -> list[Layer]:
    """An image layer, or one for each channel of a TIFF."""
    try:
        array = VideoArray(path, recover=True)  # napari shows its warnings as notices
        layers = [(array.to_dask(), _settings(array), "image")]
    except SeveralPlanes as planes:
        layers = _channel_layers(path, planes)
    if "napari" in sys.modules and (viewer := sys.modules["napari"].current_viewer()):
        _show_times(viewer)
    return layers


def _channel_layers(path: str | list[str], planes: SeveralPlanes) -> list[Layer]:
    """Each other axis is a slider. Depth comes last, so that napari's 3D view shows volumes."""
    sliders = {axis: planes.values[axis] for axis in sorted(planes.values, key="Z".__eq__) if axis != "C"}
    names = dict(enumerate(planes.names.get("C", ())))
    layers = []
    for channel, colour in zip(planes.values.get("C", [None]), itertools.cycle(COLOURS)):
        stack = PlaneStack(path, {} if channel is None else {"C": channel}, sliders)
        settings = _settings(stack.first)
        settings["axis_labels"] = ("frame", *(AXIS_NAMES.get(axis, axis) for axis in sliders), "y", "x")
        if channel is not None:
            settings["name"] = f"{names.get(channel, f'channel {channel}')} of {settings['name']}"
            settings |= {"blending": "additive"} | ({} if settings["rgb"] else {"colormap": colour})
        layers.append((stack if sliders else stack.first.to_dask(), settings, "image"))
    return layers


def _settings(array: VideoArray) -> dict[str, Any]:
    """They have contrast limits, so that napari scans no pixels."""
    name = array._video.short_name
    return {
        "name": os.path.splitext(name)[0] if name.lower().endswith(EXTENSIONS + IMAGE_EXTENSIONS) else name,
        "rgb": array.ndim == 4,
        "contrast_limits": _contrast_limits(array),
        "axis_labels": ("frame", "y", "x"),
        "multiscale": False,
        "cache": False,  # stepping has a cache of its own, at half the size a frame
        "metadata": {"times": array.times, "fps": array.fps},
    }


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
