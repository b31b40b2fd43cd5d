"""Saving a napari image layer as a video."""

import warnings
from typing import Any

import numpy as np

from videoarray._frame_source import frame_source
from videoarray._pixels.levels import to_8_bits
from videoarray._writing.imwrite import imwrite

FPS = 30


def write_image(path: str, data: Any, settings: dict[str, Any]) -> list[str]:
    """Save a layer as a video, and give the list of files that were written.

    uint8 and bool are saved as they are, and other dtypes are scaled by the layer's contrast limits.
    """
    frames = data[0] if settings.get("multiscale") else data
    metadata = settings.get("metadata") or {}
    expected_ndim = 4 if settings.get("rgb") else 3
    if frames.ndim != expected_ndim:
        raise ValueError(
            f"a video is saved from a layer with three axes: time, y and x. This one has the shape "
            f"{frames.shape}."
        )
    times = metadata.get("times", frame_source(frames).times)
    is_timed = times is not None and len(times) == len(frames) and bool((np.diff(times) > 0).all())
    if not is_timed and "fps" not in metadata:
        warnings.warn(
            f'The layer has no times, so it is saved at {FPS} fps. Set layer.metadata["fps"] for another.',
            stacklevel=1,
        )
    if frames.dtype not in (np.uint8, bool):
        import dask.array

        frames = to_8_bits(dask.array.asanyarray(frames), *settings["contrast_limits"])
    timing = {"times": times} if is_timed else {"fps": metadata.get("fps", FPS)}
    imwrite(path, frames, overwrite=True, **timing)  # napari's dialog has asked
    return [path]
