"""Refuse frames that are too large, and files with too many, before they take any memory."""

from videoarray._model.errors import VideoError
from videoarray._runtime.limits import limit


def check_frame_size(name: object, height: int, width: int, error_type: type[Exception] = VideoError) -> None:
    """Raise if a frame has more pixels than ``videoarray.max-pixels``. The message begins with `name`.

    The default `error_type` is for a size that a file states. Pass `ValueError` for one that options ask for.
    """
    most_pixels = limit("max-pixels")
    if height * width > most_pixels:
        raise error_type(
            f"{name}: frames of {height} x {width} are over the limit of {most_pixels} pixels. "
            "To allow them, raise videoarray.max-pixels in dask.config."
        )


def check_frame_count(name: object, frame_count: int) -> None:
    """Raise if a file claims more frames than ``videoarray.max-frames``. The message begins with `name`."""
    most_frames = limit("max-frames")
    if frame_count > most_frames:
        raise VideoError(
            f"{name}: it claims {frame_count} frames, over the limit of {most_frames}. "
            "If that is real, raise videoarray.max-frames in dask.config."
        )
