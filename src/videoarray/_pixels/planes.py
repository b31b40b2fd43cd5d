"""The planes of a picture as NumPy arrays that share its memory."""

from typing import Any

import av
import numpy as np
from av.video.plane import VideoPlane
from numpy.typing import NDArray

_BYTES = np.dtype("uint8")


def first_plane(picture: av.VideoFrame, dtype: str, channels: tuple[int, ...] = ()) -> NDArray[Any]:
    """The samples of the first plane, in the picture's byte order."""
    sample_type = _BYTES
    if dtype != "uint8":
        sample_type = np.dtype(dtype).newbyteorder(">" if picture.format.is_big_endian else "<")
    return _view(VideoPlane(picture, 0), (picture.height, picture.width, *channels), sample_type)


def plane_of(picture: av.VideoFrame, number: int, dtype: str) -> NDArray[Any]:
    """The samples of any plane of a planar, little-endian picture."""
    plane = VideoPlane(picture, number)
    return _view(plane, (plane.height, plane.width), np.dtype(dtype).newbyteorder("<"))


def byte_rows(plane: VideoPlane) -> NDArray[Any]:
    """A plane as rows of bytes, each with its padding."""
    return _view(plane, (plane.height, abs(plane.line_size)), _BYTES)


def _view(plane: VideoPlane, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """View a plane's memory as rows, columns and perhaps channels, stepping over the padding of each row."""
    row_stride = plane.line_size
    sample_bytes = dtype.itemsize
    has_channels = len(shape) == 3
    strides = (
        (row_stride, sample_bytes * shape[2], sample_bytes) if has_channels else (row_stride, sample_bytes)
    )
    # In a bottom-up bitmap the stride is negative, and the top row comes last.
    top_row_offset = 0 if row_stride > 0 else -row_stride * (shape[0] - 1)
    return np.ndarray(shape, dtype, plane, top_row_offset, strides)
