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

    matrix: int  # its number in H.273
    is_full_range: bool
    depth: int  # bits of a sample
    only: str = ""  # if given, every picture must be of this `kind_of`

    @classmethod
    def of(cls, picture: av.VideoFrame) -> "Coding":
        """The coding that a picture's format and tags declare."""
        is_full = picture.color_range == ColorRange.JPEG or picture.format.name.startswith("yuvj")
        return cls(int(picture.colorspace), is_full, picture.format.components[0].bits)

    @classmethod
    def from_format(cls, format: str) -> "Coding":
        """Parse what `format` gives."""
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
        """The Y, Cb and Cr of black: for 8 bits, 16 (or in full range 0), 128 and 128."""
        middle = 1 << (self.depth - 1)
        luma = 0 if self.is_full_range else middle // 8
        return luma, middle, middle

    def from_rgb(self) -> NDArray[np.float64]:
        """The matrix from RGB of 0 to 1 to the samples, less `black`."""
        if self.matrix not in WEIGHTS:
            raise VideoError(f"its colour matrix (number {self.matrix}) cannot be converted")
        red_weight, blue_weight = WEIGHTS[self.matrix]
        y_row = np.array([red_weight, 1 - red_weight - blue_weight, blue_weight])
        cb_row = ([0, 0, 1] - y_row) / (2 - 2 * blue_weight)
        cr_row = ([1, 0, 0] - y_row) / (2 - 2 * red_weight)
        if self.is_full_range:
            scales = np.array([2**self.depth - 1] * 3)
        else:
            scales = np.array([219, 224, 224]) << (self.depth - 8)
        matrix: NDArray[np.float64] = np.diag(scales) @ np.array([y_row, cb_row, cr_row])
        return matrix


def is_ycbcr(stored: av.VideoFormat) -> bool:
    """True if a pixel format holds Y, Cb and Cr of 8 to 16 bits, in any layout."""
    has_three = len(stored.components) >= 3 and 8 <= stored.components[0].bits <= 16
    return has_three and not (stored.is_rgb or stored.is_bayer or stored.name.startswith("xyz"))


def is_planar(stored: av.VideoFormat) -> bool:
    """True if a pixel format has a plane for each of Y, Cb and Cr, and is little-endian."""
    return bool(_PLANAR.fullmatch(stored.name))


def kind_of(picture: av.VideoFrame) -> str:
    """Describe in one string all that decides how a picture's planes become RGB."""
    siting = getattr(picture, "chroma_location", 0)  # PyAV 18 does not tell
    facts = picture.format.name, picture.height, picture.width, picture.interlaced_frame, int(siting)
    return ",".join(map(str, (*facts, *Coding.of(picture))))


def to_array(
    picture: av.VideoFrame, coding: Coding, height: int, width: int, out: NDArray[Any] | None
) -> NDArray[Any]:
    """Convert a picture to a frame of this coding and size: `out` if it could be made there.

    If the picture already has the coding and the size, its samples are copied exactly.
    """
    if coding.only and kind_of(picture) != coding.only:
        raise PictureChanged
    picture = _planar(picture, height, width)
    picture_coding = Coding.of(picture)
    if out is not None and out.dtype == picture_coding.dtype:
        frame = out
    else:
        frame = np.empty((height, width, 3), picture_coding.dtype)
    _copy_planes(picture, picture_coding, frame)
    has_same_scale = (
        picture_coding.is_full_range == coding.is_full_range and picture_coding.depth == coding.depth
    )
    if has_same_scale and WEIGHTS.get(picture_coding.matrix) == WEIGHTS[coding.matrix]:
        return frame
    return _recoded(frame, picture_coding, coding)


def _copy_planes(picture: av.VideoFrame, coding: Coding, frame: NDArray[Any]) -> None:
    """Copy a picture's planes, less black, into the channels of `frame`. Chroma is repeated to full size."""
    black = coding.black
    np.subtract(plane_of(picture, 0, coding.dtype), black[0], out=frame[..., 0])
    row_step, column_step = _subsampling(picture.format)
    for channel in (1, 2):
        samples = plane_of(picture, channel, coding.dtype)
        for row, column in np.ndindex(row_step, column_step):
            pixels = frame[row::row_step, column::column_step, channel]
            np.subtract(samples[: pixels.shape[0], : pixels.shape[1]], black[channel], out=pixels)


def _recoded(frame: NDArray[Any], old: Coding, new: Coding) -> NDArray[Any]:
    """Convert a frame to another colour matrix, range or depth."""
    matrix = (new.from_rgb() @ np.linalg.inv(old.from_rgb())).astype(np.float32)
    old_black = np.array(old.black, old.dtype)
    new_black = np.array(new.black, new.dtype)
    # Adding black as integers undoes the wrap-around, so that values below it become negative.
    values = (frame + old_black).astype(np.float32) - old_black
    values = np.rint(values.reshape(-1, 3) @ matrix.T + new_black).clip(0, 2**new.depth - 1)
    recoded: NDArray[Any] = values.astype(new.dtype).reshape(frame.shape) - new_black
    return recoded


def to_picture(frame: NDArray[Any], coding: Coding, pixel_format: str) -> av.VideoFrame:
    """Convert a frame of this coding to a picture in a planar format of the same depth.

    Each chroma sample is the rounded mean of the block of pixels that it covers.
    """
    height, width = frame.shape[:2]
    picture = av.VideoFrame(width, height, pixel_format)
    np.add(frame[..., 0], coding.black[0], out=plane_of(picture, 0, coding.dtype))

    row_step, column_step = _subsampling(picture.format)
    block_pixels = row_step * column_step
    if height % row_step or width % column_step:
        frame = np.pad(frame, [(0, -height % row_step), (0, -width % column_step), (0, 0)], "edge")
    sum_type = np.uint16 if coding.depth <= 12 else np.uint32
    for channel in (1, 2):
        plane = plane_of(picture, channel, coding.dtype)
        sums = np.full(plane.shape, block_pixels // 2, sum_type)  # so that the division rounds
        if block_pixels > 1:
            sums[::2] -= 1  # halves round down in one row and up in the next, so that there is no bias
        for row, column in np.ndindex(row_step, column_step):
            sums += frame[row::row_step, column::column_step, channel] + coding.black[channel]
        plane[:] = sums // block_pixels
    return picture


def _subsampling(stored: av.VideoFormat) -> tuple[int, int]:
    """How many rows and how many columns of pixels one chroma sample covers."""
    return 4 // stored.chroma_height(4), 4 // stored.chroma_width(4)


def _planar(picture: av.VideoFrame, height: int, width: int) -> av.VideoFrame:
    """Return the picture as planes of Y, Cb and Cr at this size, converting it to 4:4:4 only if need be.

    YCbCr keeps its matrix and its range. Anything else becomes 8-bit BT.601 of full range.
    """
    if is_planar(picture.format) and (picture.height, picture.width) == (height, width):
        return picture
    if is_ycbcr(picture.format):
        coding = Coding.of(picture)
    else:
        picture = picture.reformat(format="rgb24", threads=1)
        coding = Coding(BT601, is_full_range=True, depth=8)
    depth = coding.depth if coding.depth in (8, 9, 10, 12, 14) else 16
    planar_format = f"yuv444p{depth}le" if depth > 8 else "yuv444p"
    color_range = ColorRange.JPEG if coding.is_full_range else ColorRange.MPEG
    # With the same matrix and range on both sides, swscale leaves the colours as they are coded.
    planar = picture.reformat(
        width, height, planar_format, "ITU601", "ITU601", _SCALING, color_range, color_range, threads=1
    )
    planar.colorspace = coding.matrix
    planar.color_range = color_range
    return planar
