"""Take what users pass as `video`: a source, a `VideoArray`, or a lazy array that was made from one."""

import sys
from typing import Any

import numpy as np

from videoarray._array import VideoArray


def opened(video: Any) -> tuple[VideoArray, Any]:
    """The video, and its dask array with time first; None for a source or a `VideoArray`."""
    if isinstance(video, VideoArray):
        return video, None
    if "xarray" in sys.modules and isinstance(video, sys.modules["xarray"].DataArray):
        is_unchunked = hasattr(video.variable, "as_dask") and not video.chunks
        video = video.variable.as_dask() if is_unchunked else video.data
        video = np.empty(0) if video is None else video
    if getattr(getattr(video, "dtype", None), "kind", "O") not in "biufc":  # an array may also hold paths
        return VideoArray(video), None
    from videoarray._views.frame_array import recipe_of  # dask.array takes long to import

    recipe = recipe_of(video)
    if recipe is None or recipe.axis is None or recipe.origin[0] is None:
        raise TypeError(
            "video must be a source, a VideoArray, the array from imread or to_xarray, or a selection or "
            "frame-by-frame result of one. This array does not know its frames: it is a single frame, or "
            "came from an operation across frames, rechunk, map_blocks or a pickle of version 0.1.0. For a "
            "function of your own, use apply."
        )
    if isinstance(video._meta, np.ma.MaskedArray):
        raise TypeError(
            "this array has masked frames, which have no number. Index with numbers.compressed()."
        )
    return recipe.origin[0], np.moveaxis(video, recipe.axis, 0) if recipe.axis else video
