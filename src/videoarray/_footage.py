"""Take what users pass as `video`: a source, a `VideoArray`, a lazy array made from one, or any frames."""

import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from videoarray._array import VideoArray
from videoarray._model.index import Floats, Ints
from videoarray._planning.selecting import as_array

LEAST_FRAME_SIDE = 32  # a smaller array with three axes is taken for gray frames


class Footage(NamedTuple):
    """Frames with time as their first axis, and what is known of where they came from."""

    frames: Any  # a `VideoArray`, an array or an iterable
    owner: VideoArray | None = None
    numbers: Ints | None = None  # in the owner
    times: Floats | None = None


def footage_of(video: Any) -> Footage:
    if _is_source(video):
        video = VideoArray(video)
    if isinstance(video, VideoArray):
        return Footage(video, video, np.arange(len(video)), video.times)
    times = None
    if "xarray" in sys.modules and isinstance(video, sys.modules["xarray"].DataArray):
        times, video = _taken_from_xarray(video)
    if "dask.array" not in sys.modules or not isinstance(video, sys.modules["dask.array"].Array):
        return Footage(video, times=times)
    from videoarray._views.recipes import recipe_of

    recipe = recipe_of(video)
    if recipe is None or recipe.axis is None or recipe.origin[0] is None:
        return Footage(video, times=times)
    owner, numbers = recipe.origin[0], as_array(recipe.origin[1])
    frames = np.moveaxis(video, recipe.axis, 0) if recipe.axis else video
    if isinstance(video._meta, np.ma.MaskedArray):  # a masked frame has no number
        return Footage(frames, owner, None, times)
    return Footage(frames, owner, numbers, owner.times[numbers] if times is None else times)


def opened(video: Any) -> tuple[VideoArray, Any]:
    """The video, and its dask array with time first; None for a source or a `VideoArray`."""
    is_array = isinstance(video, VideoArray) or getattr(getattr(video, "dtype", None), "kind", "O") in "biufc"
    frames, owner, numbers, _ = footage_of(video if is_array else VideoArray(video))
    if owner is None:
        raise TypeError(
            "video must be a source, a VideoArray, the array from imread or to_xarray, or a selection or "
            "frame-by-frame result of one. This array does not know its frames: it is a single frame, or "
            "came from an operation across frames, rechunk, map_blocks or a pickle of version 0.1.0. For a "
            "function of your own, use apply."
        )
    if numbers is None:
        raise TypeError(
            "this array has masked frames, which have no number. Index with numbers.compressed()."
        )
    return owner, None if frames is owner else frames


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


def check_not_one_frame(footage: Footage) -> None:
    """One colour frame has the shape of many gray frames that are 3 or 4 pixels wide."""
    shape = tuple(getattr(footage.frames, "shape", ()))
    if footage.times is None and shape[2:] in ((3,), (4,)) and min(shape[:2]) >= LEAST_FRAME_SIDE:
        raise ValueError(
            f"an array of shape {shape} looks like one colour frame. Pass frame[None] for a video of that "
            "frame, or frames[..., None] if these are narrow gray frames."
        )
