"""Take what users pass as `video`: a source, a `VideoArray`, a lazy array made from one, or any frames."""

import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from videoarray._array import VideoArray
from videoarray._expressions.nodes import Expression, Read, take, times_of
from videoarray._expressions.operations import moved
from videoarray._model.index import Floats, Ints
from videoarray._planning.selecting import as_array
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
        return None if self.expression is None else self.expression.origin.video


def frame_source(video: Any) -> FrameSource:
    if _is_source(video):
        video = VideoArray(video)
    if isinstance(video, VideoArray):
        return FrameSource(video, Read.of(video._video, None, video), np.arange(len(video)), video.times)
    times = None
    if "xarray" in sys.modules and isinstance(video, sys.modules["xarray"].DataArray):
        times, video = _taken_from_xarray(video)
    if "dask.array" not in sys.modules or not isinstance(video, sys.modules["dask.array"].Array):
        return FrameSource(video, times=times)
    from videoarray._views import frame_array

    if not (expression := frame_array.expression_of(video)):
        return FrameSource(video, times=times)
    frames = np.moveaxis(video, expression.axis, 0) if expression.axis else video
    expression, rows = moved(expression, 0), range(len(expression))
    if expression.masked or (expression.absent is not None and expression.absent.any()):  # it has no number
        return FrameSource(frames, expression, None, times)
    if times is not None and not np.array_equal(times, times_of(expression, rows)):
        expression = take(expression, rows, times)
    return FrameSource(frames, expression, as_array(expression.frames), times_of(expression, rows))


def expression_of(video: Any) -> Expression:
    """The expression, with time first, of a source, a `VideoArray` or an array that knows its frames."""
    is_array = isinstance(video, VideoArray) or getattr(getattr(video, "dtype", None), "kind", "O") in "biufc"
    expression = frame_source(video if is_array else VideoArray(video)).expression
    if expression is None:
        raise TypeError(
            "video must be a source, a VideoArray, the array from imread or to_xarray, or a selection or "
            "frame-by-frame result of one. This array does not know its frames: it is a single frame, or "
            "came from an operation across frames, rechunk or map_blocks. For a function of your own, use "
            "apply."
        )
    if expression.masked:
        raise TypeError(
            "this array has masked values, which a function would take for real ones. Fill them with "
            "np.ma.filled(array, 0), or leave masked frames out by indexing with numbers.compressed()."
        )
    return expression


def _is_source(video: Any) -> bool:
    first = (
        video[0]
        if isinstance(video, Sequence)
        and not isinstance(video, str | bytes | bytearray | memoryview)
        and video
        else video
    )
    return isinstance(first, str | bytes | bytearray | memoryview | os.PathLike) or (
        hasattr(first, "read") and not hasattr(first, "shape")
    )


def _taken_from_xarray(labelled: Any) -> tuple[Floats | None, Any]:
    """Its times in seconds, and its data without loading it."""
    times = None
    if "time" in labelled.dims:
        labelled = labelled if labelled.dims[0] == "time" else labelled.transpose("time", ...)
        if "time" in labelled.coords and (values := labelled["time"].values).dtype.kind in "iufmM":
            times = (
                (values - values[:1]) / np.timedelta64(1, "s")
                if values.dtype.kind in "mM"
                else values.astype(float)
            )
    lazy = (
        labelled.variable.as_dask() if hasattr(labelled.variable, "as_dask") and not labelled.chunks else None
    )
    return times, labelled.data if labelled.chunks else labelled.variable if lazy is None else lazy


def check_not_one_frame(source: FrameSource) -> None:
    """One colour frame has the shape of many gray frames that are 3 or 4 pixels wide."""
    shape = tuple(getattr(source.frames, "shape", ()))
    if source.times is None and shape[2:] in ((3,), (4,)) and min(shape[:2]) >= LEAST_FRAME_SIDE:
        raise ValueError(
            f"an array of shape {shape} looks like one colour frame. Pass frame[None] for a video of that "
            "frame, or frames[..., None] if these are narrow gray frames."
        )
