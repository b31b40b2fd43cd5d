"""A video as an xarray object."""

from typing import TYPE_CHECKING, Any

import numpy as np

from videoarray._audio.sound import Sound
from videoarray._expressions.labels import has_times, labels
from videoarray._expressions.nodes.base import Expression
from videoarray._model.dates import dates_of, zone_attributes
from videoarray._model.index import Floats, Ints
from videoarray._reading.opened_video import Video
from videoarray._runtime.memory import check_fits
from videoarray._stores.frame_cache import DIMENSIONS

if TYPE_CHECKING:
    import xarray


MOST_CHANNELS = 4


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
    dimensions = _dimensions_of_row(expression.row_shape)
    dimensions.insert(expression.axis, "time")
    attributes = {} if video is None else {"source": video.name}
    return xarray.DataArray(xarray.Variable(dimensions, data), coordinates, name="frames", attrs=attributes)


def _coordinates(video: Video | None, frames: Ints, times: Floats) -> dict[str, Any]:
    coordinates: dict[str, Any] = {"time": ("time", times, {"units": "s"}), "frame": ("time", frames)}
    if video is not None and video.options.first_date:
        first_nanoseconds, zone = video.options.first_date
        coordinates["datetime"] = "time", dates_of(times, first_nanoseconds), zone_attributes(zone)
    return coordinates


def _dimensions_of_row(shape: tuple[int, ...]) -> list[str]:
    """The names of a picture's axes if a row is shaped like one, and else ``dim_1``, ``dim_2`` and so on."""
    is_long = tuple(size > MOST_CHANNELS for size in shape)
    if is_long in ((True, True), (True, True, False)):
        return list(DIMENSIONS[1 : 1 + len(shape)])
    if is_long == (False, True, True):
        return ["channel", "y", "x"]
    return [f"dim_{axis}" for axis in range(1, 1 + len(shape))]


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
    attributes = {"source": sound.video.name, "rate": sound.rate}
    array = xarray.DataArray(samples, None, ("time", "channel"), "audio", attributes)
    array.coords.update(xarray.Coordinates.from_xindex(index))
    array["time"].attrs["units"] = "s"
    return array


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
