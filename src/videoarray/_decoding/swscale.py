"""FFmpeg's colour conversion, straight into an array that the caller has.

PyAV converts only into a new frame, and copying that into a batch adds half to the cost of converting it.
So this calls the libswscale that PyAV has loaded, by its public C functions. It does so only for a kind of
picture that it has shown to come out just as from PyAV, and without a byte written outside the array.
"""

import ctypes
import weakref
from functools import cache, lru_cache
from typing import Any, NamedTuple

import av
import numpy as np
from av.video import reformatter
from numpy.typing import NDArray

# For these swscale has loops so fast that the copy matters. They work on blocks of 16 x 2 pixels.
STORED_FORMATS = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p")
TARGET_CHANNELS = {"rgb24": 3, "bgr24": 3, "rgba": 4}
BLOCK_WIDTH, BLOCK_HEIGHT = 16, 2
ALIGNMENT = 16  # bytes: the trial had this much, and swscale may count on it
FEWEST_PIXELS = 2**16  # a smaller frame is copied sooner than ctypes makes a call
TRIAL_HEIGHT = 16
BILINEAR, FIXED_POINT_ONE = 2, 2**16

_Pointers, _Strides = ctypes.c_void_p * 4, ctypes.c_int * 4


class _Kind(NamedTuple):
    """All that the conversion of a picture depends on."""

    stored: str
    target: str
    width: int
    height: int
    colorspace: int
    color_range: int
    chroma_location: int | None  # PyAV 18 does not tell


class Scaler:
    """Used by one thread at a time."""

    def __init__(self) -> None:
        self._kind: _Kind | None = None
        self._context: _Context | None = None

    def convert(self, picture: av.VideoFrame, target: str, out: NDArray[Any] | None) -> NDArray[Any] | None:
        """The picture at its own size, in `out` or else a new array. None where PyAV must do it."""
        height, width = picture.height, picture.width
        # PyAV converts the two fields of an interlaced picture apart.
        if target not in TARGET_CHANNELS or height * width < FEWEST_PIXELS or picture.interlaced_frame:
            return None
        tags = int(picture.colorspace), int(picture.color_range), getattr(picture, "chroma_location", None)
        kind = _Kind(picture.format.name, target, width, height, *tags)
        if kind != self._kind:
            self._kind, self._context = kind, _Context.open(kind) if _is_proven(kind) else None
        if self._context is None:
            return None
        out = np.empty((height, width, TARGET_CHANNELS[target]), np.uint8) if out is None else out
        return out if self._context.write(picture, out) else None


class _Context:
    def __init__(self, library: ctypes.CDLL, address: int, kind: _Kind) -> None:
        self._scale, self._address = library.sws_scale, address
        self._shape = kind.height, kind.width, TARGET_CHANNELS[kind.target]
        weakref.finalize(self, library.sws_freeContext, address).atexit = False

    @classmethod
    def open(cls, kind: _Kind) -> "_Context | None":
        if (library := _library()) is None:
            return None
        plain = kind.stored.replace("yuvj", "yuv")  # swscale warns of the old names for full range
        stored, target = (library.av_get_pix_fmt(name.encode()) for name in (plain, kind.target))
        size = kind.width, kind.height
        if not (address := library.sws_getContext(*size, stored, *size, target, BILINEAR, None, None, None)):
            return None
        context = cls(library, address, kind)
        matrix = library.sws_getCoefficients(kind.colorspace)
        is_full = kind.color_range == reformatter.ColorRange.JPEG or plain != kind.stored
        unadjusted = 0, FIXED_POINT_ONE, FIXED_POINT_ONE  # brightness, contrast and saturation
        library.sws_setColorspaceDetails(address, matrix, is_full, matrix, True, *unadjusted)
        return context

    def write(self, picture: av.VideoFrame, out: NDArray[Any]) -> bool:
        fits = out.shape == self._shape and out.dtype == np.uint8 and out.flags.carray
        if not fits or (start := out.ctypes.data) % ALIGNMENT:
            return False
        y, u, v = picture.planes
        planes = _Pointers(y.buffer_ptr, u.buffer_ptr, v.buffer_ptr)
        strides = _Strides(y.line_size, u.line_size, v.line_size)
        rows: int = self._scale(
            self._address, planes, strides, 0, len(out), _Pointers(start), _Strides(out.strides[0])
        )
        return rows == len(out)


@lru_cache(maxsize=64)
def _is_proven(kind: _Kind) -> bool:
    """Convert a strip of noise both ways, with a margin around it that must stay untouched."""
    if kind.stored not in STORED_FORMATS or kind.width % BLOCK_WIDTH or kind.height % BLOCK_HEIGHT:
        return False
    if (context := _Context.open(kind._replace(height=TRIAL_HEIGHT))) is None:
        return False
    random = np.random.default_rng(0)
    noise: Any = av.VideoFrame(kind.width, TRIAL_HEIGHT, kind.stored)
    noise.colorspace, noise.color_range = kind.colorspace, kind.color_range
    if kind.chroma_location is not None:
        noise.chroma_location = kind.chroma_location
    for plane in noise.planes:
        plane.update(random.bytes(plane.buffer_size))
    shape = (3 * TRIAL_HEIGHT, kind.width, TARGET_CHANNELS[kind.target])
    found, middle = random.integers(0, 256, shape, np.uint8), slice(TRIAL_HEIGHT, -TRIAL_HEIGHT)
    expected = found.copy()
    try:
        expected[middle] = noise.reformat(format=kind.target, threads=1).to_ndarray()
    except av.FFmpegError:
        return False
    return context.write(noise, found[middle]) and np.array_equal(found, expected)


@cache
def _library() -> ctypes.CDLL | None:
    """A library's handle also finds the functions of those that it links to, except on Windows."""
    pointer, integer = ctypes.c_void_p, ctypes.c_int
    signatures: dict[str, tuple[Any, list[Any]]] = {
        "av_get_pix_fmt": (integer, [ctypes.c_char_p]),
        "sws_getContext": (pointer, [*[integer] * 7, *[pointer] * 3]),
        "sws_getCoefficients": (pointer, [integer]),
        "sws_setColorspaceDetails": (integer, [pointer, pointer, integer, pointer, *[integer] * 4]),
        "sws_scale": (integer, [pointer, pointer, pointer, integer, integer, pointer, pointer]),
        "sws_freeContext": (None, [pointer]),
    }
    try:
        library = ctypes.CDLL(reformatter.__file__)
        for name, signature in signatures.items():
            function = getattr(library, name)
            function.restype, function.argtypes = signature
    except (OSError, AttributeError):
        return None
    return library
