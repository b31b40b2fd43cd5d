"""From a decoded picture to the array that the options ask for."""

import math
import re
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

# FFmpeg's name, the channels, and the type.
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
MOST_THREADS, MOST_IDLE_SCALERS = 8, 16
PIXELS_A_THREAD = 2**17  # with fewer, waking the thread costs more than it saves
WIDEST_BLOCK = 32  # pixels that swscale writes at once
# Colour matrices, by their numbers in H.273.
_SUPPORTED_MATRICES = (0, 1, 2, 4, 5, 6, 7, 9)
_MATRIX_NAMES = {8: "YCgCo", 10: "BT.2020 constant luminance", 14: "ICtCp", 15: "IPT-C2"}
_PALETTE_HAS_COLOURS = "format='luma' needs a Y plane, but the file has a palette of colours. Use 'gray'."
Array = NDArray[Any]
_Shortcut = Callable[[Array, Array | None], Array]  # takes a Y plane and `out`


class _Scalers:
    """One converter's swscale contexts, which are costly to set up and so are used again."""

    def __init__(self, converter: "Converter") -> None:
        self.converter = converter
        self.main = VideoReformatter()
        self.detour = VideoReformatter()


IDLE_SCALERS: IdlePool[_Scalers] = IdlePool()


def threads_to_convert(picture: av.VideoFrame, threads: int) -> int:
    """How many of `threads` can convert a picture at its own size. For 10 bits that outlasts decoding."""
    # Threads change the pixels of Bayer formats. And where a row does not end with a whole block, PyAV
    # 18.1.0 lets one thread write into another's rows (test_conversion.py::test_threads_change_no_pixel).
    if picture.width % WIDEST_BLOCK or not picture.format.name.startswith(("yuv", "gbr")):
        return 1
    return max(1, min(threads, MOST_THREADS, picture.height * picture.width // PIXELS_A_THREAD))


def fitted(height: int, width: int, pixels: Pixels) -> tuple[tuple[int, int], tuple[int, int]]:
    """The size of the frames, and that to which a picture is scaled before it is cut or padded."""
    size = (
        pixels.height or max(1, round(height * (pixels.width or width) / width)),
        pixels.width or max(1, round(width * (pixels.height or height) / height)),
    )
    if pixels.fit == "stretch":
        return size, size
    scale = (max if pixels.fit == "crop" else min)(size[0] / height, size[1] / width)
    return size, (max(1, round(height * scale)), max(1, round(width * scale)))


@dataclass(frozen=True)
class Converter:
    """A function from one stream's pictures to frames of a given format, size and orientation."""

    target: str  # an FFmpeg pixel format
    plane_only: bool
    height: int  # of the scaled picture, before it is turned and fitted
    width: int
    transpose: bool
    steps: tuple[int, int]
    shape: tuple[int, ...]
    dtype: str
    coding: ycbcr.Coding | None = None  # of frames that keep the pictures' Y, Cb and Cr

    @classmethod
    def plan(cls, header: Header, pixels: Pixels, name: str) -> "Converter":
        stored = av.VideoFormat(header.pixel_format)
        is_gray = bool(re.match("gray(?!f)", stored.name)) and stored.components[0].bits <= 16  # not float
        format = pixels.format or ("luma" if is_gray else "rgb24")
        coding = ycbcr.Coding.from_format(format) if format.startswith(ycbcr.PREFIX) else None
        own = coding and ("yuv444p", (3,), coding.dtype)
        target, channels, dtype = own or (_luma_target(header, name) if format == "luma" else TARGETS[format])
        transpose, steps = transpose_and_steps(header.display_matrix if pixels.rotate else [])
        height, width = (header.width, header.height) if transpose else (header.height, header.width)
        size, scaled = fitted(height, width, pixels)
        unturned = (scaled[1], scaled[0]) if transpose else scaled
        return cls(target, format == "luma", *unturned, transpose, steps, (*size, *channels), dtype, coding)

    @property
    def format(self) -> str:
        """The format that the frames have when none is asked for."""
        return "luma" if self.plane_only else "rgb24"

    @property
    def _scaled(self) -> tuple[int, int]:
        return (self.width, self.height) if self.transpose else (self.height, self.width)

    def shown_part(self, header: Header) -> tuple[slice, slice]:
        """The container's crop, turned and scaled as the frames are."""
        axes = [(header.crop[:2], header.height), (header.crop[2:], header.width)]
        axes = axes[::-1] if self.transpose else axes
        parts = []
        for (trims, stored), step, scaled, size in zip(
            axes, self.steps, self._scaled, self.shape, strict=False
        ):
            before, after = (round(trim * scaled / stored) for trim in trims[::step])
            margin = int((size - scaled) / 2)
            parts.append(slice(max(0, margin + before), min(size, margin + scaled - after)))
        return parts[0], parts[1]

    def __call__(self, picture: av.VideoFrame, out: Array | None = None, threads: int = 1) -> Array:
        """The frame: `out` if it could be made there, else perhaps a read-only view of the decoder's own."""
        is_fitted = self._scaled != self.shape[:2]
        if not self.transpose and self.steps == (1, 1) and not is_fitted:
            return self._unturned(picture, out, threads)
        array = self._unturned(picture, None, threads)
        array = (array.swapaxes(0, 1) if self.transpose else array)[:: self.steps[0], :: self.steps[1]]
        return self._centred(array) if is_fitted else array

    def _centred(self, array: Array) -> Array:
        """Cut or padded to the frame's size. An odd row or column goes at the end."""
        margins = [abs(own - size) // 2 for own, size in zip(array.shape[:2], self.shape, strict=False)]
        if array.shape[0] >= self.shape[0] and array.shape[1] >= self.shape[1]:
            return array[margins[0] :, margins[1] :][: self.shape[0], : self.shape[1]]
        frame = np.zeros(self.shape, self.dtype)
        frame[margins[0] :, margins[1] :][: array.shape[0], : array.shape[1]] = array
        return frame

    def _unturned(self, picture: av.VideoFrame, out: Array | None, threads: int) -> Array:
        same_size = (picture.height, picture.width) == (self.height, self.width)
        if same_size and self.target in swscale.TARGET_CHANNELS:
            array = np.empty((self.height, self.width, self.shape[2]), np.uint8) if out is None else out
            if swscale.convert_into(picture, self.target, array):
                return array
        stored = picture.format.name
        if same_size and self.plane_only and stored == self.target:
            return _read_only(first_plane(picture, self.dtype))
        is_gray = self.target == "gray" and stored in _PLANAR_8_BIT and not self.plane_only
        if same_size and is_gray and (shortcut := _gray_shortcut(stored, int(picture.color_range))):
            return shortcut(first_plane(picture, "uint8"), out)
        if picture.interlaced_frame and workarounds.needs_parting(
            picture, self.target, self.height, self.width
        ):
            return self._by_fields(picture)
        if self.coding:
            return ycbcr.to_array(picture, self.coding, self.height, self.width, out)
        if self.plane_only and stored == "pal8" and workarounds.palette_levels(picture) is None:
            raise ValueError(_PALETTE_HAS_COLOURS)
        scalers = IDLE_SCALERS.take(lambda idle: next((s for s in idle[::-1] if s.converter == self), None))
        scalers = scalers or _Scalers(self)
        try:
            ready = workarounds.prepared(picture, self.target, self.height, self.width, scalers.detour)
            # Gray is the file's own luma. Told the true matrix, swscale would weigh colours anew, or refuse.
            is_luma = self.plane_only or self.target.startswith("gray")
            matrix = "ITU601" if is_luma and not ready.format.is_rgb else None
            if (threads := threads_to_convert(ready, threads) if same_size else 1) > 1:
                leak_in_children(scalers)
            converted = scalers.main.reformat(
                ready, self.width, self.height, self.target, matrix, matrix, threads=threads
            )
        except MemoryError:  # PyAV's is an FFmpegError too
            raise
        except av.FFmpegError as error:
            raise VideoError(self._refusal(picture, error)) from None
        IDLE_SCALERS.put(scalers, lambda idle: idle[:-MOST_IDLE_SCALERS])
        array = first_plane(converted, self.dtype, self.shape[2:])
        return _read_only(array) if converted is picture else array

    def _by_fields(self, picture: av.VideoFrame) -> Array:
        frame = np.empty((self.height, self.width, *self.shape[2:]), self.dtype)
        for parity in range(min(2, self.height)):
            rows = frame[parity::2]
            rows[:] = replace(self, height=len(rows))._unturned(workarounds.field(picture, parity), None, 1)
        return frame

    def _refusal(self, picture: av.VideoFrame, error: av.FFmpegError) -> str:
        problem = f"FFmpeg cannot convert {picture.format.name} to {self.target}"
        if picture.format.is_rgb or picture.colorspace in _SUPPORTED_MATRICES:
            return f"{problem} ({error.strerror})"
        matrix = _MATRIX_NAMES.get(picture.colorspace, f"number {picture.colorspace}")
        return (
            f"{problem}: it does not support the file's colour matrix ({matrix}). "
            'Pass format="luma" for the stored Y plane, or format="gray".'
        )


def _luma_target(header: Header, name: str) -> tuple[str, tuple[int, ...], str]:
    stored = av.VideoFormat(header.pixel_format)
    target, depth = stored.name, stored.components[0].bits
    if stored.is_rgb or not 8 <= depth <= 16 or target.startswith(("xyz", *workarounds.FLOAT_GRAY)):
        raise ValueError(
            f"{name}: format='luma' needs a Y plane, but the file is coded as {stored.name}. Use 'gray'."
        )
    if stored.has_palette:
        palettes = b"".join(bytes.fromhex(data) for _, kind, data in header.side_data if kind == "palette")
        if workarounds.coloured_entries(palettes).any():
            raise ValueError(f"{name}: {_PALETTE_HAS_COLOURS}")
    if target.startswith(("pal", "ya")):
        target = "gray" if depth == 8 else "gray16le"
    elif not target.startswith(("yuv", "gray", "nv")):  # Y is packed with other values, or shifted
        target = "yuv444p" + (f"{depth}le" if depth > 8 else "")
    return target, (), "uint8" if depth == 8 else "uint16"


@lru_cache(maxsize=64)
def _gray_shortcut(stored: str, color_range: int) -> _Shortcut | None:
    """A function of the Y plane that gives what swscale does at all 256 levels, several times faster."""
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
    shortcuts: list[_Shortcut] = [lambda luma, _: _read_only(luma), _to_full_range]
    return next((shortcut for shortcut in shortcuts if (shortcut(levels, None) == expected).all()), None)


def _read_only(pixels: Array) -> Array:
    """Protect the decoder's own memory, to which later pictures may refer."""
    pixels.flags.writeable = False
    return pixels


def _to_full_range(luma: Array, out: Array | None) -> Array:
    """round((y - 16) * 255 / 219) without leaving uint8, since NumPy's casts cost more than its sums.

    255 / 219 is 1 + 12 / 73, and 12 / 73 is a sixth of 1 - 1 / 73. The two offsets do the rounding.
    """
    gray: Array = luma.clip(np.uint8(16), np.uint8(235), out=out)
    gray -= 14
    extra = gray // 73
    np.subtract(gray, extra, out=extra)
    extra //= 6
    gray += extra
    gray -= 2
    return gray


def rotation_degrees(matrix: Sequence[int]) -> int:
    """A display matrix's rotation, counterclockwise as FFmpeg reports it."""
    if not matrix:
        return 0
    a, b, c, d = matrix
    return -round(math.degrees(math.atan2(b / (math.hypot(b, d) or 1), a / (math.hypot(a, c) or 1))))


def transpose_and_steps(matrix: Sequence[int]) -> tuple[bool, tuple[int, int]]:
    """Quarter turns and mirrors as a transpose and steps. The matrix maps (x, y) to (ax + cy, bx + dy)."""
    if not matrix or abs((rotation_degrees(matrix) + 45) % 90 - 45) > 1:
        return False, (1, 1)
    a, b, c, d = matrix
    transpose = abs(b) > abs(a)
    down, across = (b, c) if transpose else (d, a)
    return transpose, (-1 if down < 0 else 1, -1 if across < 0 else 1)
