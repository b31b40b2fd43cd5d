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

# The viewers that show the time already, by their ids.
_viewers_with_times: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def get_reader(path: str | list[str]) -> Callable[[str | list[str]], list[Layer]] | None:
    """Give napari a reader for a video, a TIFF stack or a series of images.

    A single image is left to others.
    """
    try:
        files = find_files(path, {})
    except FileNotFoundError:  # a folder of something else
        return None
    are_image_frames = all(map(is_image, files)) and (len(files) > 1 or _has_several_frames(files[0]))
    are_videos = all(file.name.lower().endswith(EXTENSIONS) for file in files)
    return read_layers if are_image_frames or are_videos else None


def _has_several_frames(file: Place) -> bool:
    """True if an image file is a stack, or one of a set of TIFFs that make up a recording."""
    return is_a_stack(file) or (is_tiff_name(file) and sets.set_at(file) is not None)


def read_layers(path: str | list[str]) -> list[Layer]:
    """Open a video as an image layer, or a TIFF of several planes as one layer for each channel."""
    try:
        array = VideoArray(path, recover=True)  # napari shows its warnings as notices
        layers = [(array.to_dask(), _layer_settings(array), "image")]
    except SeveralPlanes as planes:
        layers = _channel_layers(path, planes)
    viewer = sys.modules["napari"].current_viewer() if "napari" in sys.modules else None
    if viewer:
        _show_times(viewer)
    return layers


def _channel_layers(path: str | list[str], planes: SeveralPlanes) -> list[Layer]:
    """Make a layer for each channel of a TIFF, with a slider for each of its other axes."""
    # Depth comes last, so that napari's 3D view shows volumes.
    axes = sorted(planes.values, key=lambda axis: axis == "Z")
    sliders = {axis: planes.values[axis] for axis in axes if axis != "C"}
    slider_labels = [AXIS_NAMES.get(axis, axis) for axis in sliders]
    channel_names = dict(enumerate(planes.names.get("C", ())))
    layers = []
    for channel, colour in zip(planes.values.get("C", [None]), itertools.cycle(COLOURS)):
        stack = PlaneStack(path, {} if channel is None else {"C": channel}, sliders)
        settings = _layer_settings(stack.first_plane)
        settings["axis_labels"] = ("frame", *slider_labels, "y", "x")
        if channel is not None:
            channel_name = channel_names.get(channel, f"channel {channel}")
            settings["name"] = f"{channel_name} of {settings['name']}"
            settings["blending"] = "additive"
            if not settings["rgb"]:
                settings["colormap"] = colour
        data = stack if sliders else stack.first_plane.to_dask()
        layers.append((data, settings, "image"))
    return layers


def _layer_settings(array: VideoArray) -> dict[str, Any]:
    """The keyword arguments of a video's layer. They have contrast limits, so that napari scans no pixels."""
    name = array._video.short_name
    if name.lower().endswith(EXTENSIONS + IMAGE_EXTENSIONS):
        name, _ = os.path.splitext(name)
    return {
        "name": name,
        "rgb": array.ndim == 4,
        "contrast_limits": _contrast_limits(array),
        "axis_labels": ("frame", "y", "x"),
        "multiscale": False,
        "cache": False,  # stepping has a cache of its own, at half the size a frame
        "metadata": {"times": array.times, "fps": array.fps},
    }


def _contrast_limits(array: VideoArray) -> tuple[float, float]:
    """The values to show as black and white.

    Deep frames seldom fill their dtype, so the middle keyframe is looked at. Of images, which are quick to
    read, so are the first and the last.
    """
    if array.dtype == np.uint8:
        return 0, 255
    video = array._video
    keyframes = video.reader.safe_keyframes
    numbers = [keyframes[len(keyframes) // 2]]
    if video.indexes[0].header.is_of_images:
        numbers += [0, len(array) - 1]
    levels, _ = shown_levels(video, list(array[np.unique(numbers)]))
    return levels


def _show_times(viewer: Any) -> None:
    """Keep the time of the topmost video's frame in a corner of the canvas, unless other text is there."""
    if id(viewer) in _viewers_with_times:
        return
    _viewers_with_times[id(viewer)] = viewer
    weak_viewer = weakref.ref(viewer)  # so that the callback does not keep it alive
    caption = ""  # the text that was last put there

    def update(_: object = None) -> None:
        nonlocal caption
        viewer: Any = weak_viewer()
        overlay = viewer.canvas.overlays.text if hasattr(viewer, "canvas") else viewer.text_overlay
        if overlay.text in ("", caption):
            caption = _time_caption(viewer)
            overlay.text = caption
            overlay.visible = bool(caption)

    for event in (viewer.dims.events.point, viewer.layers.events.inserted, viewer.layers.events.removed):
        event.connect(update, position="last")


def _time_caption(viewer: Any) -> str:
    """The number and the time of the frame that the topmost video layer shows, or "" if it shows none."""
    videos = [layer for layer in viewer.layers if "fps" in layer.metadata and "times" in layer.metadata]
    if not videos or videos[-1].ndim > viewer.dims.ndim:
        return ""
    topmost = videos[-1]
    frame = round(topmost.world_to_data(viewer.dims.point)[0])
    times = topmost.metadata["times"]
    return f"frame {frame}, {times[frame]:.3f} s" if 0 <= frame < len(times) else ""
