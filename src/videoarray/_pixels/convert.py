"""From a decoded picture to the array that the options ask for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from videoarray._model.errors import VideoError
from videoarray._model.index import Header
from videoarray._model.options import Pixels
from videoarray._pixels import swscale, workarounds, ycbcr
from videoarray._pixels.planes import first_plane
from videoarray._runtime.forking import leak_in_children
from videoarray._runtime.idle_pool import IdlePool

# For each value of the option ``format``: FFmpeg's name for it, the shape of a pixel, and the dtype.
TARGETS = {
    "rgb24": ("rgb24", (3,), "uint8"),
    "bgr24": ("bgr24", (3,), "uint8"),
    "rgba": ("rgba", (4,), "uint8"),
    "rgb48": ("rgb48le", (3,), "uint16"),
    "rgba64": ("rgba64le", (4,), "uint16"),  # only for ``videoarray clip --lossless``
    "gray": ("gray", (), "uint8"),
    "gray16": ("gray16le", (), "uint16"),
}
_PLANAR_8_BIT = frozenset(("yuv420p", "yuv422p", "yuv444p", "yuvj420p", "yuvj422p", "yuvj444p"))
MOST_THREADS = 8
MOST_IDLE_SCALERS = 16
PIXELS_A_THREAD = 2**17  # with fewer, waking the thread costs more than it saves
WIDEST_BLOCK = 32  # pixels that swscale writes at once
# Colour matrices, by their numbers in H.273.
_SUPPORTED_MATRICES = (0, 1, 2, 4, 5, 6, 7, 9)
_MATRIX_NAMES = {8: "YCgCo", 10: "BT.2020 constant luminance", 14: "ICtCp", 15: "IPT-C2"}
_PALETTE_HAS_COLOURS = "format='luma' needs a Y plane, but the file has a palette of colours. Use 'gray'."
_Shortcut = Callable[[NDArray[Any], NDArray[Any] | None], NDArray[Any]]  # takes a Y plane and `out`


class _Scalers:
    """One converter's swscale contexts, which are costly to set up and so are used again."""

    def __init__(self, converter: "Converter") -> None:
        self.converter = converter
        self.main = VideoReformatter()
        self.workaround = VideoReformatter()  # for the extra step that some formats need


IDLE_SCALERS: IdlePool[_Scalers] = IdlePool()


def _take_scalers(converter: "Converter") -> _Scalers:
    """Take the most recently used scalers of an equal converter out of the pool, or make new ones."""

    def latest_of_converter(idle: list[_Scalers]) -> _Scalers | None:
        for scalers in reversed(idle):
            if scalers.converter == converter:
                return scalers
        return None

    return IDLE_SCALERS.take(latest_of_converter) or _Scalers(converter)


def threads_to_convert(picture: av.VideoFrame, threads: int) -> int:
    """How many of `threads` to use in converting a picture without scaling it.

    For 10 bits, a conversion on one thread would take longer than the decoding.
    """
    # Threads change the pixels of Bayer formats. And where a row does not end with a whole block, PyAV
    # 18.1.0 lets one thread write into another's rows (test_conversion.py::test_threads_change_no_pixel).
    if picture.width % WIDEST_BLOCK or not picture.format.name.startswith(("yuv", "gbr")):
        return 1
    return max(1, min(threads, MOST_THREADS, picture.height * picture.width // PIXELS_A_THREAD))


def fitted(height: int, width: int, pixels: Pixels) -> tuple[tuple[int, int], tuple[int, int]]:
    """Work out two sizes for a picture of this `height` and `width`, each as a height and a width.

    The first is that of the frames. The second is that to which the picture is scaled before it is cut or
    padded to the first. A side that the options leave open follows from the other, by the aspect ratio.
    """
    frame_height = pixels.height or max(1, round(height * (pixels.width or width) / width))
    frame_width = pixels.width or max(1, round(width * (pixels.height or height) / height))
    frame_size = frame_height, frame_width
    if pixels.fit == "stretch":
        return frame_size, frame_size
    side_scales = frame_height / height, frame_width / width
    scale = max(side_scales) if pixels.fit == "crop" else min(side_scales)
    scaled_size = max(1, round(height * scale)), max(1, round(width * scale))
    return frame_size, scaled_size


@dataclass(frozen=True)
class Converter:
    """A function from one stream's pictures to frames of a given format, size and orientation.

    A picture is converted and scaled, then turned or mirrored, and then cut or padded to the frame's shape.
    """

    target: str  # an FFmpeg pixel format
    plane_only: bool  # the frame is just the Y plane, as for ``format="luma"``
    height: int  # of the scaled picture, before it is turned and fitted
    width: int
    transpose: bool
    steps: tuple[int, int]  # for the rows and the columns after any transpose: -1 reverses them
    shape: tuple[int, ...]  # of a frame
    dtype: str
    coding: ycbcr.Coding | None = None  # of frames that keep the pictures' Y, Cb and Cr

    @classmethod
    def plan(cls, header: Header, pixels: Pixels, name: str) -> "Converter":
        """Make the converter for a stream and the user's options. `name` is the file's, for errors."""
        stored = av.VideoFormat(header.pixel_format)
        format = pixels.format or _default_format(stored)
        coding = None
        pixel_shape: tuple[int, ...]
        if format.startswith(ycbcr.PREFIX):
            coding = ycbcr.Coding.from_format(format)
            target, pixel_shape, dtype = "yuv444p", (3,), coding.dtype
        elif format == "luma":
            target, dtype = _luma_target(header, name)
            pixel_shape = ()
        else:
            target, pixel_shape, dtype = TARGETS[format]

        transpose, steps = transpose_and_steps(header.display_matrix if pixels.rotate else [])
        # The options give the size after turning.
        if transpose:
            frame_size, (width, height) = fitted(header.width, header.height, pixels)
        else:
            frame_size, (height, width) = fitted(header.height, header.width, pixels)
        return cls(
            target=target,
            plane_only=format == "luma",
            height=height,
            width=width,
            transpose=transpose,
            steps=steps,
            shape=(*frame_size, *pixel_shape),
            dtype=dtype,
            coding=coding,
        )

    @property
    def format(self) -> str:
        """The format that the frames have when none is asked for."""
        return "luma" if self.plane_only else "rgb24"

    @property
    def _turned_size(self) -> tuple[int, int]:
        """The height and the width of the scaled picture once it is turned."""
        return (self.width, self.height) if self.transpose else (self.height, self.width)

    def shown_part(self, header: Header) -> tuple[slice, slice]:
        """The rows and the columns of a frame that remain after the crop that the container asks for."""
        top, bottom, left, right = header.crop
        stored_axes = [(top, bottom, header.height), (left, right, header.width)]
        if self.transpose:
            stored_axes.reverse()
        slices = []
        for axis, (trim_before, trim_after, stored_length) in enumerate(stored_axes):
            if self.steps[axis] < 0:
                trim_before, trim_after = trim_after, trim_before
            scaled_length = self._turned_size[axis]
            margin = int((self.shape[axis] - scaled_length) / 2)  # negative where the picture is cut
            start = margin + round(trim_before * scaled_length / stored_length)
            stop = margin + scaled_length - round(trim_after * scaled_length / stored_length)
            slices.append(slice(max(0, start), min(self.shape[axis], stop)))
        rows, columns = slices
        return rows, columns

    def __call__(
        self, picture: av.VideoFrame, out: NDArray[Any] | None = None, threads: int = 1
    ) -> NDArray[Any]:
        """Convert a picture to a frame.

        Returns `out` if the frame could be made there, else perhaps a read-only view of the decoder's memory.
        """
        is_cut_or_padded = self._turned_size != self.shape[:2]
        if not self.transpose and self.steps == (1, 1) and not is_cut_or_padded:
            return self._convert_and_scale(picture, out, threads)
        array = self._convert_and_scale(picture, None, threads)
        if self.transpose:
            array = array.swapaxes(0, 1)
        row_step, column_step = self.steps
        array = array[::row_step, ::column_step]
        return self._centred(array) if is_cut_or_padded else array

    def _centred(self, array: NDArray[Any]) -> NDArray[Any]:
        """Cut an array, or pad it with zeros, to the frame's size. An odd row or column goes at the end."""
        array_height, array_width = array.shape[:2]
        frame_height, frame_width = self.shape[:2]
        top = abs(array_height - frame_height) // 2
        left = abs(array_width - frame_width) // 2
        if array_height >= frame_height and array_width >= frame_width:
            return array[top : top + frame_height, left : left + frame_width]
        frame = np.zeros(self.shape, self.dtype)
        frame[top : top + array_height, left : left + array_width] = array
        return frame

    def _convert_and_scale(
        self, picture: av.VideoFrame, out: NDArray[Any] | None, threads: int
    ) -> NDArray[Any]:
        """Convert and scale a picture, without turning or fitting it, by the cheapest way that is right."""
        is_unscaled = (picture.height, picture.width) == (self.height, self.width)
        if is_unscaled:
            array = self._by_shortcut(picture, out)
            if array is not None:
                return array
        if picture.interlaced_frame and workarounds.needs_parting(
            picture, self.target, self.height, self.width
        ):
            return self._by_fields(picture)
        if self.coding:
            return ycbcr.to_array(picture, self.coding, self.height, self.width, out)
        if self.plane_only and picture.format.name == "pal8" and workarounds.palette_levels(picture) is None:
            raise ValueError(_PALETTE_HAS_COLOURS)
        return self._by_pyav(picture, threads if is_unscaled else 1)

    def _by_shortcut(self, picture: av.VideoFrame, out: NDArray[Any] | None) -> NDArray[Any] | None:
        """Convert a picture that needs no scaling in a way that beats PyAV, or return None."""
        if self.target in swscale.TARGET_CHANNELS:
            array = np.empty((self.height, self.width, self.shape[2]), np.uint8) if out is None else out
            if swscale.convert_into(picture, self.target, array):
                return array
        stored = picture.format.name
        if self.plane_only:
            if stored == self.target:
                return _read_only(first_plane(picture, self.dtype))
        elif self.target == "gray" and stored in _PLANAR_8_BIT:
            luma_to_gray = _gray_shortcut(stored, int(picture.color_range))
            if luma_to_gray:
                return luma_to_gray(first_plane(picture, "uint8"), out)
        return None

    def _by_pyav(self, picture: av.VideoFrame, threads: int) -> NDArray[Any]:
        """Convert and scale a picture with PyAV's reformatter, on up to `threads` threads."""
        scalers = _take_scalers(self)
        try:
            prepared = workarounds.prepared(picture, self.target, self.height, self.width, scalers.workaround)
            # Gray is the file's own luma. Told the true matrix, swscale would weigh colours anew, or refuse.
            is_luma = self.plane_only or self.target.startswith("gray")
            matrix = "ITU601" if is_luma and not prepared.format.is_rgb else None
            threads = threads_to_convert(prepared, threads) if threads > 1 else 1
            if threads > 1:
                leak_in_children(scalers)
            converted = scalers.main.reformat(
                prepared, self.width, self.height, self.target, matrix, matrix, threads=threads
            )
        except MemoryError:  # PyAV's is an FFmpegError too
            raise
        except av.FFmpegError as error:
            raise VideoError(self._failure_message(picture, error)) from None
        IDLE_SCALERS.put(scalers, lambda idle: idle[:-MOST_IDLE_SCALERS])
        array = first_plane(converted, self.dtype, self.shape[2:])
        return _read_only(array) if converted is picture else array

    def _by_fields(self, picture: av.VideoFrame) -> NDArray[Any]:
        """Convert the even and the odd rows of an interlaced picture apart, and interleave them again."""
        frame = np.empty((self.height, self.width, *self.shape[2:]), self.dtype)
        for parity in range(min(2, self.height)):
            rows = frame[parity::2]
            field_converter = replace(self, height=len(rows))
            rows[:] = field_converter._convert_and_scale(workarounds.field(picture, parity), None, 1)
        return frame

    def _failure_message(self, picture: av.VideoFrame, error: av.FFmpegError) -> str:
        """Explain why FFmpeg refused a conversion, with a remedy if the colour matrix is to blame."""
        problem = f"FFmpeg cannot convert {picture.format.name} to {self.target}"
        if picture.format.is_rgb or picture.colorspace in _SUPPORTED_MATRICES:
            return f"{problem} ({error.strerror})"
        matrix = _MATRIX_NAMES.get(picture.colorspace, f"number {picture.colorspace}")
        return (
            f"{problem}: it does not support the file's colour matrix ({matrix}). "
            'Pass format="luma" for the stored Y plane, or format="gray".'
        )


def _default_format(stored: av.VideoFormat) -> str:
    """The format of frames when none is asked for: "luma" for gray of up to 16 bits, else "rgb24"."""
    is_integer_gray = stored.name.startswith("gray") and not stored.name.startswith("grayf")
    return "luma" if is_integer_gray and stored.components[0].bits <= 16 else "rgb24"


def _luma_target(header: Header, name: str) -> tuple[str, str]:
    """For ``format="luma"``, choose a pixel format whose first plane is the stream's Y, and the dtype.

    Raises ValueError if the stream has no Y.
    """
    stored = av.VideoFormat(header.pixel_format)
    depth = stored.components[0].bits
    if stored.is_rgb or not 8 <= depth <= 16 or stored.name.startswith(("xyz", *workarounds.FLOAT_GRAY)):
        raise ValueError(
            f"{name}: format='luma' needs a Y plane, but the file is coded as {stored.name}. Use 'gray'."
        )
    if stored.has_palette:
        palettes = b"".join(bytes.fromhex(data) for _, kind, data in header.side_data if kind == "palette")
        if workarounds.coloured_entries(palettes).any():
            raise ValueError(f"{name}: {_PALETTE_HAS_COLOURS}")
    if stored.name.startswith(("pal", "ya")):
        target = "gray" if depth == 8 else "gray16le"
    elif stored.name.startswith(("yuv", "gray", "nv")):
        target = stored.name
    else:  # Y is packed with other values, or shifted
        target = "yuv444p" if depth == 8 else f"yuv444p{depth}le"
    dtype = "uint8" if depth == 8 else "uint16"
    return target, dtype


@lru_cache(maxsize=64)
def _gray_shortcut(stored: str, color_range: int) -> _Shortcut | None:
    """Find a function from the Y plane to gray that is several times faster than swscale, or return None.

    It must give what swscale does for this pixel format and range, at all 256 levels.
    """
    ramp = av.VideoFrame(256, 2, stored)
    ramp.color_range = color_range
    for plane in ramp.planes:
        plane.update(bytes(plane.buffer_size))
    levels = first_plane(ramp, "uint8")
    levels[:] = np.arange(256)
    try:
        expected = VideoReformatter().reformat(ramp, format="gray", threads=1).to_ndarray()
    except av.FFmpegError:
        return None
    for shortcut in (_as_it_is, _to_full_range):
        if (shortcut(levels, None) == expected).all():
            return shortcut
    return None


def _read_only(pixels: NDArray[Any]) -> NDArray[Any]:
    """Protect the decoder's own memory, to which later pictures may refer."""
    pixels.flags.writeable = False
    return pixels


def _as_it_is(luma: NDArray[Any], out: NDArray[Any] | None) -> NDArray[Any]:
    """The shortcut for luma of full range, which is gray already. It returns a view, and ignores `out`."""
    return _read_only(luma)


def _to_full_range(luma: NDArray[Any], out: NDArray[Any] | None) -> NDArray[Any]:
    """Stretch luma of 16 to 235 into gray of 0 to 255, as ``round((y - 16) * 255 / 219)``.

    It never leaves uint8, since NumPy's casts cost more than its sums. 255 / 219 is 1 + 12 / 73, and 12 / 73
    is a sixth of 1 - 1 / 73. The two offsets do the rounding.
    """
    gray: NDArray[Any] = luma.clip(np.uint8(16), np.uint8(235), out=out)
    gray -= 14
    extra = gray // 73
    np.subtract(gray, extra, out=extra)
    extra //= 6
    gray += extra
    gray -= 2
    return gray


def rotation_degrees(matrix: Sequence[int]) -> int:
    """A display matrix's rotation, counterclockwise as FFmpeg reports it.

    The matrix ``a, b, c, d`` maps (x, y) to (ax + cy, bx + dy).
    """
    if not matrix:
        return 0
    a, b, c, d = matrix
    x_scale = math.hypot(a, c) or 1
    y_scale = math.hypot(b, d) or 1
    return -round(math.degrees(math.atan2(b / y_scale, a / x_scale)))


def transpose_and_steps(matrix: Sequence[int]) -> tuple[bool, tuple[int, int]]:
    """Express a display matrix as whether to transpose, and then the steps for rows and columns, 1 or -1.

    That covers quarter turns and mirrors. Any other rotation is ignored.
    """
    degrees_from_quarter_turn = abs((rotation_degrees(matrix) + 45) % 90 - 45)
    if not matrix or degrees_from_quarter_turn > 1:
        return False, (1, 1)
    a, b, c, d = matrix  # it maps (x, y) to (ax + cy, bx + dy)
    transpose = abs(b) > abs(a)
    y_factor, x_factor = (b, c) if transpose else (d, a)
    row_step = -1 if y_factor < 0 else 1
    column_step = -1 if x_factor < 0 else 1
    return transpose, (row_step, column_step)
