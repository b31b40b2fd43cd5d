"""Take what users pass as `video`: a source, a `VideoArray`, a lazy array made from one, or any frames."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from videoarray._array import VideoArray
from videoarray._expressions.calls import with_time_on
from videoarray._expressions.labels import has_times, times_of
from videoarray._expressions.nodes.arrays import StoredRead
from videoarray._expressions.nodes.base import Expression, Read
from videoarray._expressions.nodes.selection import take
from videoarray._model.imported import is_instance
from videoarray._model.index import Floats, Ints
from videoarray._planning.selecting import as_array
from videoarray._reading.array_places import is_stored_array, stored_in
from videoarray._reading.opened_video import Video

LEAST_FRAME_SIDE = 32  # a smaller array with three axes is taken for gray frames


class FrameSource(NamedTuple):
    """Frames with time as their first axis, and what is known of where they came from."""

    frames: Any  # a `VideoArray`, an array or an iterable
    expression: Expression | None = None  # if they are made from a video frame by frame
    numbers: Ints | None = None  # in that video
    times: Floats | None = None

    @property
    def video(self) -> Video | None:
        """The video that the frames are made from, if that is known and is no array."""
        return None if self.expression is None else self.expression.video_of_origin


def frame_source(video: Any) -> FrameSource:
    """Turn whatever a user passed as frames into a `FrameSource`. A path or the like is opened as a video."""
    if _is_source(video):
        video = VideoArray(video)
    if isinstance(video, VideoArray):
        return FrameSource(video, Read.of(video._video, None, video), np.arange(len(video)), video.times)
    times = None
    if is_instance(video, "xarray", "DataArray"):
        labelled = _with_time_first(video)
        times = _seconds_of(labelled)
        video = _unloaded_data_of(labelled)
    if is_instance(video, "dask.array", "Array"):
        return _from_dask_array(video, times)
    return FrameSource(video, times=times)


def _from_dask_array(array: Any, times: Floats | None) -> FrameSource:
    """Describe a dask array, with its expression if it is made from a video.

    Any `times` replace the video's.
    """
    from videoarray._views import frame_array

    expression = frame_array.video_expression_of(array)
    if not expression:
        return FrameSource(array, times=times)
    frames = np.moveaxis(array, expression.axis, 0) if expression.axis else array
    expression = with_time_on(expression, 0)
    has_absent_rows = expression.absent is not None and expression.absent.any()
    if expression.masked or has_absent_rows:  # such a row has no frame number
        return FrameSource(frames, expression, None, times)
    rows = range(len(expression))
    if times is not None and not np.array_equal(times, times_of(expression, rows)):
        expression = take(expression, rows, times)
    times = times_of(expression, rows) if has_times(expression) else None
    return FrameSource(frames, expression, as_array(expression.frames), times)


def expression_of(video: Any) -> Expression:
    """The expression, with time first, of a source, a `VideoArray` or any array of numbers."""
    if not isinstance(video, VideoArray) and not is_array_of_numbers(video):
        video = VideoArray(video)
    source = frame_source(video)
    expression = source.expression or _rows_of_array(video, source)
    if expression.masked:
        raise TypeError(
            "this array has masked values, which a function would take for real ones. Fill them with "
            "np.ma.filled(array, 0), or leave masked frames out by indexing with numbers.compressed()."
        )
    return expression


def _rows_of_array(video: Any, source: FrameSource) -> Expression:
    """The expression that takes an array for a video. `source` describes the `video` that the user passed."""
    is_labelled = is_instance(video, "xarray", "DataArray")
    if is_labelled and "time" in video.coords and not video["time"].dims:
        raise ValueError('this DataArray is one frame. Pass array.expand_dims("time") for a video of it.')
    if source.times is not None and not np.isfinite(source.times).all():
        raise ValueError('some times of this DataArray are missing. Fill them, or use drop_vars("time").')
    if _may_be_decoded_frame(source.frames):
        check_not_one_frame(source)
    if is_instance(source.frames, "pandas", "Series"):  # it would be indexed by its labels
        return StoredRead.of(source.frames.to_numpy(), source.times)
    if not is_instance(source.frames, "dask.array", "Array"):
        return StoredRead.of(source.frames, source.times)
    from videoarray._views.dask_operands import rows_of  # dask.array takes long to import

    return rows_of(source.frames, source.times)


def _may_be_decoded_frame(array: Any) -> bool:
    """True if it has the dtype of a video's pixels, and is not stored as an array."""
    return array.dtype in (np.uint8, np.uint16) and not any(map(is_stored_array, stored_in(array)))


def is_array_of_numbers(value: Any) -> bool:
    """True also for a dataset of h5py's whose rows differ in length, as encoded images do."""
    dtype = getattr(value, "dtype", None)
    dtype = (getattr(dtype, "metadata", None) or {}).get("vlen", dtype)
    return getattr(dtype, "kind", "O") in "biufc"


def _is_source(video: Any) -> bool:
    """True for a path, a URL, bytes or an open file, and for a list that begins with one."""
    is_list = isinstance(video, Sequence) and not isinstance(video, str | bytes | bytearray | memoryview)
    first = video[0] if is_list and video else video
    if isinstance(first, str | bytes | bytearray | memoryview | os.PathLike):
        return True
    return hasattr(first, "read") and not hasattr(first, "shape")


def _with_time_first(labelled: Any) -> Any:
    """The DataArray with its dimension ``time``, if it has one, as the first."""
    if "time" in labelled.dims and labelled.dims[0] != "time":
        return labelled.transpose("time", ...)
    return labelled


def _seconds_of(labelled: Any) -> Floats | None:
    """A DataArray's times in seconds, or None if it has none. Dates and time spans count from the first."""
    if "time" not in labelled.dims or "time" not in labelled.coords:
        return None
    values = labelled["time"].values
    seconds: Floats | None = None
    if values.dtype.kind in "mM":
        seconds = (values - values[:1]) / np.timedelta64(1, "s")
    elif values.dtype.kind in "iuf":
        seconds = values.astype(float)
    return seconds


def _unloaded_data_of(labelled: Any) -> Any:
    """A DataArray's data without loading it: a dask array if it has or can give one, or else its variable."""
    if labelled.chunks:
        return labelled.data
    variable = labelled.variable
    dask_array = variable.as_dask() if hasattr(variable, "as_dask") else None  # from the engine "videoarray"
    return variable if dask_array is None else dask_array


def check_not_one_frame(source: FrameSource) -> None:
    """Raise if the array looks like one colour frame.

    It would pass for gray frames that are 3 or 4 pixels wide.
    """
    shape = tuple(getattr(source.frames, "shape", ()))
    if source.times is None and shape[2:] in ((3,), (4,)) and min(shape[:2]) >= LEAST_FRAME_SIDE:
        raise ValueError(
            f"an array of shape {shape} looks like one colour frame. Pass frame[None] for a video of that "
            "frame, or frames[..., None] if these are narrow gray frames."
        )
