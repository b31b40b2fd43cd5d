"""A picture's own Y, Cb and Cr as a frame, so that `imwrite` need not go through RGB.

Such a frame has three channels at full size, like an RGB one, so that it is turned, fitted and cropped by the
same code. Chroma is repeated to that size, and `to_picture` averages it back to the very same values. Black
is subtracted from each sample, with wrap-around, so that zeros (padding, missing frames) are black.
"""

import re
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Interpolation
from numpy.typing import NDArray

from videoarray._model.errors import VideoError
from videoarray._pixels.planes import plane_of

PREFIX = "ycbcr:"
BT709, UNSPECIFIED, BT601 = 1, 2, 5  # colour matrices, by their numbers in H.273
# The weights of red and blue in each matrix. Reading takes an untagged picture to be BT.601.
WEIGHTS = {1: (0.2126, 0.0722), 4: (0.3, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}
WEIGHTS |= dict.fromkeys((0, UNSPECIFIED, BT601, 6), (0.299, 0.114))
_PLANAR = re.compile(r"yuv[aj]?4\d\dp(\d+le)?")
_SCALING = Interpolation.BILINEAR | Interpolation.ACCURATE_RND


class PictureChanged(Exception):
    """A picture is not of the one kind whose planes were to be copied exactly."""


class Coding(NamedTuple):
    """How colours are coded as Y, Cb and Cr."""

    matrix: int
    is_full_range: bool
    depth: int
    only: str = ""  # if given, every picture must be of this `kind_of`

    @classmethod
    def of(cls, picture: av.VideoFrame) -> "Coding":
        is_full = picture.color_range == ColorRange.JPEG or picture.format.name.startswith("yuvj")
        return cls(int(picture.colorspace), is_full, picture.format.components[0].bits)

    @classmethod
    def from_format(cls, format: str) -> "Coding":
        _, matrix, is_full, depth, only = format.split(":")
        return cls(int(matrix), bool(int(is_full)), int(depth), only)

    @property
    def format(self) -> str:
        """The value of `Pixels.format` that gives frames of this coding."""
        return f"{PREFIX}{self.matrix}:{self.is_full_range:d}:{self.depth}:{self.only}"

    @property
    def dtype(self) -> str:
        return "uint8" if self.depth == 8 else "uint16"

    @property
    def black(self) -> tuple[int, int, int]:
        middle = 1 << self.depth - 1
        return 0 if self.is_full_range else middle // 8, middle, middle

    def from_rgb(self) -> NDArray[np.float64]:
        """The matrix from RGB of 0 to 1 to the samples, less `black`."""
        if self.matrix not in WEIGHTS:
            raise VideoError(f"its colour matrix (number {self.matrix}) cannot be converted")
        red, blue = WEIGHTS[self.matrix]
        luma = np.array([red, 1 - red - blue, blue])
        rows = [luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)]
        spans = [2**self.depth - 1] * 3 if self.is_full_range else np.array([219, 224, 224]) << self.depth - 8
        matrix: NDArray[np.float64] = np.diag(spans) @ np.array(rows)
        return matrix


def is_ycbcr(stored: av.VideoFormat) -> bool:
    has_three = len(stored.components) >= 3 and 8 <= stored.components[0].bits <= 16
    return has_three and not (stored.is_rgb or stored.is_bayer or stored.name.startswith("xyz"))


def is_planar(stored: av.VideoFormat) -> bool:
    return bool(_PLANAR.fullmatch(stored.name))


def kind_of(picture: av.VideoFrame) -> str:
    """All that decides how a picture's planes become RGB."""
    siting = getattr(picture, "chroma_location", 0)  # PyAV 18 does not tell
    facts = picture.format.name, picture.height, picture.width, picture.interlaced_frame, int(siting)
    return ",".join(map(str, (*facts, *Coding.of(picture))))


def to_array(
    picture: av.VideoFrame, coding: Coding, height: int, width: int, out: NDArray[Any] | None
) -> NDArray[Any]:
    """The picture as a frame of this coding and size: `out` if it could be made there."""
    if coding.only and kind_of(picture) != coding.only:
        raise PictureChanged
    picture = _planar(picture, height, width)
    own, (down, across) = Coding.of(picture), _subsampling(picture.format)
    frame = out if out is not None and out.dtype == own.dtype else np.empty((height, width, 3), own.dtype)
    for channel, black in enumerate(own.black):
        samples = plane_of(picture, channel, own.dtype)
        for row, column in np.ndindex((down, across) if channel else (1, 1)):
            part = frame[row::down, column::across, channel] if channel else frame[..., 0]
            np.subtract(samples[: part.shape[0], : part.shape[1]], black, out=part)
    if own[1:3] == coding[1:3] and WEIGHTS.get(own.matrix) == WEIGHTS[coding.matrix]:
        return frame
    matrix = (coding.from_rgb() @ np.linalg.inv(own.from_rgb())).astype(np.float32)
    before, after = np.array(own.black, own.dtype), np.array(coding.black, coding.dtype)
    values = (frame + before).astype(np.float32) - before
    values = np.rint(values.reshape(-1, 3) @ matrix.T + after).clip(0, 2**coding.depth - 1)
    recoded: NDArray[Any] = values.astype(coding.dtype).reshape(frame.shape) - after
    return recoded


def to_picture(frame: NDArray[Any], coding: Coding, pixel_format: str) -> av.VideoFrame:
    """A frame of this coding as a picture in a planar format of the same depth."""
    picture = av.VideoFrame(frame.shape[1], frame.shape[0], pixel_format)
    down, across = _subsampling(picture.format)
    np.add(frame[..., 0], coding.black[0], out=plane_of(picture, 0, coding.dtype))
    if frame.shape[0] % down or frame.shape[1] % across:
        frame = np.pad(frame, [(0, -frame.shape[0] % down), (0, -frame.shape[1] % across), (0, 0)], "edge")
    for channel in (1, 2):
        plane = plane_of(picture, channel, coding.dtype)
        total = np.full(plane.shape, down * across // 2, np.uint16 if coding.depth <= 12 else np.uint32)
        total[::2] -= down * across > 1  # halves go up in one row and down in the next, so that none adds up
        for row, column in np.ndindex(down, across):
            total += frame[row::down, column::across, channel] + coding.black[channel]
        plane[:] = total // (down * across)
    return picture


def _subsampling(stored: av.VideoFormat) -> tuple[int, int]:
    return 4 // stored.chroma_height(4), 4 // stored.chroma_width(4)


def _planar(picture: av.VideoFrame, height: int, width: int) -> av.VideoFrame:
    """The picture in planes of this size, with its colours coded as before if they were YCbCr."""
    if is_planar(picture.format) and (picture.height, picture.width) == (height, width):
        return picture
    if is_ycbcr(picture.format):
        own = Coding.of(picture)
    else:
        picture, own = picture.reformat(format="rgb24", threads=1), Coding(BT601, True, 8)
    depth = own.depth if own.depth in (8, 9, 10, 12, 14) else 16
    span = ColorRange.JPEG if own.is_full_range else ColorRange.MPEG
    format = "yuv444p" + f"{depth}le" * (depth > 8)
    planar = picture.reformat(width, height, format, "ITU601", "ITU601", _SCALING, span, span, threads=1)
    planar.colorspace, planar.color_range = own.matrix, span
    return planar
