"""FFmpeg's colour conversion, straight into an array that the caller has.

PyAV converts only into a new frame, and copying that into a batch adds half to the cost of converting it.
So this calls the libswscale that PyAV has loaded, by its public C functions. It does so only for a kind of
picture that it has shown to come out just as from PyAV, and without a byte written outside the array.
"""

import ctypes
import weakref
from functools import lru_cache
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from videoarray._decoding import libswscale
from videoarray._decoding.libswscale import (
    BILINEAR,
    FEWEST_PIXELS,
    STORED_FORMATS,
    Kind,
    Pointers,
    Strides,
    planes_of,
)

# Towards these, swscale has loops so fast that the copy matters. They work on blocks of 16 x 2 pixels.
TARGET_CHANNELS = {"rgb24": 3, "bgr24": 3, "rgba": 4}
BLOCK_WIDTH, BLOCK_HEIGHT = 16, 2
ALIGNMENT = 16  # bytes: the trial had this much, and swscale may count on it
TRIAL_HEIGHT = 16
FIXED_POINT_ONE = 2**16


class Scaler:
    """Used by one thread at a time."""

    def __init__(self) -> None:
        self._task: tuple[Kind, str] | None = None
        self._context: _Context | None = None

    def convert(self, picture: av.VideoFrame, target: str, out: NDArray[Any] | None) -> NDArray[Any] | None:
        """The picture at its own size, in `out` or else a new array. None where PyAV must do it."""
        height, width = picture.height, picture.width
        # PyAV converts the two fields of an interlaced picture apart.
        if target not in TARGET_CHANNELS or height * width < FEWEST_PIXELS or picture.interlaced_frame:
            return None
        task = Kind.of(picture), target
        if task != self._task:
            self._task, self._context = task, _Context.open(*task) if _is_proven(*task) else None
        if self._context is None:
            return None
        out = np.empty((height, width, TARGET_CHANNELS[target]), np.uint8) if out is None else out
        return out if self._context.write(picture, out) else None


class _Context:
    def __init__(self, library: ctypes.CDLL, address: int, shape: tuple[int, int, int]) -> None:
        self._scale, self._address, self._shape = library.sws_scale, address, shape
        weakref.finalize(self, library.sws_freeContext, address).atexit = False

    @classmethod
    def open(cls, kind: Kind, target: str) -> "_Context | None":
        if (library := libswscale.load()) is None:
            return None
        stored, wanted = (library.av_get_pix_fmt(name.encode()) for name in (kind.plain_format, target))
        size = kind.width, kind.height
        if not (address := library.sws_getContext(*size, stored, *size, wanted, BILINEAR, None, None, None)):
            return None
        context = cls(library, address, (kind.height, kind.width, TARGET_CHANNELS[target]))
        matrix = library.sws_getCoefficients(kind.colorspace)
        unadjusted = 0, FIXED_POINT_ONE, FIXED_POINT_ONE  # brightness, contrast and saturation
        library.sws_setColorspaceDetails(address, matrix, kind.is_full_range, matrix, True, *unadjusted)
        return context

    def write(self, picture: av.VideoFrame, out: NDArray[Any]) -> bool:
        fits = out.shape == self._shape and out.dtype == np.uint8 and out.flags.carray
        if not fits or (start := out.ctypes.data) % ALIGNMENT:
            return False
        rows: int = self._scale(
            self._address, *planes_of(picture), 0, len(out), Pointers(start), Strides(out.strides[0])
        )
        return rows == len(out)


@lru_cache(maxsize=64)
def _is_proven(kind: Kind, target: str) -> bool:
    """Convert a strip of noise both ways, with a margin around it that must stay untouched."""
    if kind.stored not in STORED_FORMATS or kind.width % BLOCK_WIDTH or kind.height % BLOCK_HEIGHT:
        return False
    if (context := _Context.open(kind._replace(height=TRIAL_HEIGHT), target)) is None:
        return False
    random = np.random.default_rng(0)
    noise: Any = av.VideoFrame(kind.width, TRIAL_HEIGHT, kind.stored)
    noise.colorspace, noise.color_range = kind.colorspace, kind.color_range
    if kind.chroma_location is not None:
        noise.chroma_location = kind.chroma_location
    for plane in noise.planes:
        plane.update(random.bytes(plane.buffer_size))
    shape = (3 * TRIAL_HEIGHT, kind.width, TARGET_CHANNELS[target])
    found, middle = random.integers(0, 256, shape, np.uint8), slice(TRIAL_HEIGHT, -TRIAL_HEIGHT)
    expected = found.copy()
    try:
        expected[middle] = noise.reformat(format=target, threads=1).to_ndarray()
    except av.FFmpegError:
        return False
    return context.write(noise, found[middle]) and np.array_equal(found, expected)
