"""A video as an xarray object."""

from typing import TYPE_CHECKING, Any

import numpy as np

from videoarray._audio.sound import Sound
from videoarray._expressions.along_time.grouped import Grouped
from videoarray._expressions.labels import has_times, labels
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.operation import Operation
from videoarray._expressions.traversal import walk
from videoarray._model.dates import dates_of, zone_attributes
from videoarray._model.index import Floats, Ints
from videoarray._reading.opened_video import Video
from videoarray._runtime.memory import check_fits
from videoarray._stores.frame_cache import DIMENSIONS

if TYPE_CHECKING:
    import xarray


MOST_CHANNELS = 4
# By which of its axes are longer than that.
PICTURE_DIMENSIONS: dict[tuple[bool, ...], tuple[str, ...]] = {
    (True, True): ("y", "x"),
    (True, True, False): ("y", "x", "channel"),
    (False, True, True): ("channel", "y", "x"),
}


def label(video: Video, data: Any) -> "xarray.DataArray":
    """Wrap an array of all of a video's frames with dimension names, times, frame numbers and attributes."""
    import xarray

    coordinates = _coordinates(video, np.arange(len(video)), video.times)
    variable = xarray.Variable(DIMENSIONS[: len(video.shape)], data)
    return xarray.DataArray(variable, coordinates, name="frames", attrs=attributes_of(video))


def label_rows(expression: Expression, data: Any) -> "xarray.DataArray":
    """Wrap the array of an expression likewise. Of the attributes, only the source is sure to hold still."""
    import xarray

    video = expression.video_of_origin
    if video is not None and expression.is_plain_video:
        return label(video, data)
    row_labels = labels(expression, range(len(expression)))
    coordinates = _coordinates(video, row_labels["frames"], row_labels["times"])
    if not has_times(expression):
        del coordinates["time"]
    attributes = {} if video is None else {"source": video.name}
    return xarray.DataArray(
        xarray.Variable(_dimensions(expression), data), coordinates, name="frames", attrs=attributes
    )


def _coordinates(video: Video | None, frames: Ints, times: Floats) -> dict[str, Any]:
    coordinates: dict[str, Any] = {"time": ("time", times, {"units": "s"}), "frame": ("time", frames)}
    if video is not None and video.options.first_date:
        first_nanoseconds, zone = video.options.first_date
        coordinates["datetime"] = "time", dates_of(times, first_nanoseconds), zone_attributes(zone)
    return coordinates


def _dimensions(expression: Expression) -> list[str]:
    """A name for each axis. Those that are not known to be a picture's are ``dim_1``, ``dim_2`` and so on."""
    names = {expression.axis: "time"}
    if isinstance(expression, Grouped):
        names[expression.lag_axis] = "lag"
    other_axes = [axis for axis in range(len(expression.shape)) if axis not in names]
    is_long = tuple(expression.shape[axis] > MOST_CHANNELS for axis in other_axes)
    if is_long in PICTURE_DIMENSIONS and not any(map(_swaps_long_axes, walk(expression))):
        names.update(zip(other_axes, PICTURE_DIMENSIONS[is_long], strict=True))
    return [names.get(axis, f"dim_{axis}") for axis in range(len(expression.shape))]


def _swaps_long_axes(node: Expression) -> bool:
    """True for an operation that puts axes such as height and width in another order."""
    if not isinstance(node, Operation):
        return False
    operand, axis_map = node.operands[0], node.axes[0]
    long_axes = [
        axis for axis, size in enumerate(operand.shape) if size > MOST_CHANNELS and axis != operand.axis
    ]
    result_axes = [
        result_axis
        for axis, result_axis in enumerate(axis_map)
        if axis in long_axes and result_axis is not None
    ]
    return result_axes != sorted(result_axes)


def label_sound(sound: Sound, start: int, stop: int) -> "xarray.DataArray":
    """Read the samples from `start` up to `stop`, as an array of time by channel with their times."""
    import pandas
    import xarray

    columns = sound.channels + 2  # a sample's time takes as much room as two channels
    check_fits((stop - start, columns), np.float32, remedy="Take a shorter stretch, or a lower rate=.")
    samples = sound.read(start, stop).T
    times = np.arange(start, stop, dtype=np.float64)
    times /= sound.rate
    index = xarray.indexes.PandasIndex(pandas.Index(times, copy=False), "time")  # or xarray would copy them
    coordinates = index.create_variables()
    coordinates["time"].attrs["units"] = "s"
    variable = xarray.Variable(("time", "channel"), samples, {"source": sound.video.name, "rate": sound.rate})
    # xarray's public ways copy the times, or take a fifth of a short read to align them with nothing
    # (test_short_reads.py::test_the_array_is_what_xarray_would_build).
    return xarray.DataArray(variable, coordinates, name="audio", indexes={"time": index}, fastpath=True)


def attributes_of(video: Video) -> dict[str, Any]:
    """The facts of a video, as plain text and numbers so that they can be written anywhere."""
    info = video.info
    return {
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
    }
