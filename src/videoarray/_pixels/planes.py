"""The planes of a picture as NumPy arrays that share its memory."""

from typing import Any

import av
import numpy as np
from av.video.plane import VideoPlane
from numpy.typing import NDArray

_BYTES = np.dtype("uint8")


def first_plane(picture: av.VideoFrame, dtype: str, channels: tuple[int, ...] = ()) -> NDArray[Any]:
    """The samples of the first plane, in the picture's byte order."""
    kind = _BYTES
    if dtype != "uint8":
        kind = np.dtype(dtype).newbyteorder(">" if picture.format.is_big_endian else "<")
    return _view(VideoPlane(picture, 0), (picture.height, picture.width, *channels), kind)


def plane_of(picture: av.VideoFrame, number: int, dtype: str) -> NDArray[Any]:
    """The samples of any plane of a planar, little-endian picture."""
    plane = VideoPlane(picture, number)
    return _view(plane, (plane.height, plane.width), np.dtype(dtype).newbyteorder("<"))


def byte_rows(plane: VideoPlane) -> NDArray[Any]:
    """Each row with its padding."""
    return _view(plane, (plane.height, abs(plane.line_size)), _BYTES)


def _view(plane: VideoPlane, shape: tuple[int, ...], kind: np.dtype[Any]) -> NDArray[Any]:
    line, size = plane.line_size, kind.itemsize
    strides = (line, size * shape[2], size) if len(shape) == 3 else (line, size)
    top_row = 0 if line > 0 else -line * (shape[0] - 1)  # in a bottom-up bitmap it comes last
    return np.ndarray(shape, kind, plane, top_row, strides)
