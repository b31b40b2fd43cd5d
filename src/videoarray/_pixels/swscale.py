"""FFmpeg's colour conversion, straight into an array that the caller has.

PyAV converts only into a new frame, and copying that into a batch costs about a tenth of a pass. So this
calls the libswscale that PyAV has loaded, by its public C functions. It does so only for a kind of picture
that it has shown to come out just as from PyAV, and without a byte written outside the array.
"""

import ctypes
import threading
import weakref
from functools import cache, lru_cache
from typing import Any, NamedTuple

import av
import numpy as np
from av.video import reformatter
from numpy.typing import NDArray

# Between these, swscale has loops so fast that the copy matters. They work on blocks of 16 x 2 pixels.
STORED_FORMATS = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p")
TARGET_CHANNELS = {"rgb24": 3, "bgr24": 3, "rgba": 4}
BLOCK_WIDTH, BLOCK_HEIGHT = 16, 2
FEWEST_PIXELS = 2**16  # PyAV is done with a smaller picture sooner than ctypes makes a call
ALIGNMENT = 16  # bytes: the trial had this much, and swscale may count on it
TRIAL_HEIGHT = 16
BILINEAR, UNADJUSTED = 2, (0, 2**16, 2**16)  # the latter: brightness, contrast and saturation
_Pointers, _Strides = ctypes.c_void_p * 4, ctypes.c_int * 4
_latest = threading.local()  # each thread's last conversion, and the context for it


class _Conversion(NamedTuple):
    """All that the conversion of a progressive picture depends on."""

    stored: str
    target: str
    width: int
    height: int
    colorspace: int
    color_range: int
    chroma_location: int | None  # PyAV 18 does not tell


def convert_into(picture: av.VideoFrame, target: str, out: NDArray[Any]) -> bool:
    """Write the picture, at its own size, into `out`. False, with nothing written, where PyAV must do it."""
    height, width, stored = picture.height, picture.width, picture.format.name
    # PyAV converts the two fields of an interlaced picture apart.
    if stored not in STORED_FORMATS or height * width < FEWEST_PIXELS or picture.interlaced_frame:
        return False
    tags = int(picture.colorspace), int(picture.color_range), getattr(picture, "chroma_location", None)
    conversion = _Conversion(stored, target, width, height, *tags)
    if getattr(_latest, "conversion", None) != conversion:
        _latest.context = _Context(conversion) if _is_proven(conversion) else None
        _latest.conversion = conversion
    return bool(_latest.context and _latest.context.write(picture, out))


class _Context:
    """libswscale's state for one conversion: an ``SwsContext``."""

    def __init__(self, conversion: _Conversion) -> None:
        library, (stored, target, width, height, colorspace, color_range, _) = _library(), conversion
        plain = stored.replace("yuvj", "yuv")  # swscale warns of the old names for full range
        old, new = (library.av_get_pix_fmt(name.encode()) for name in (plain, target))
        self._address = library.sws_getContext(width, height, old, width, height, new, BILINEAR, *[None] * 3)
        self._shape = height, width, TARGET_CHANNELS[target]
        if self._address:
            weakref.finalize(self, library.sws_freeContext, self._address).atexit = False
            matrix = library.sws_getCoefficients(colorspace)
            is_full_range = color_range == reformatter.ColorRange.JPEG or plain != stored
            library.sws_setColorspaceDetails(self._address, matrix, is_full_range, matrix, True, *UNADJUSTED)

    def write(self, picture: av.VideoFrame, out: NDArray[Any]) -> bool:
        fits = out.shape == self._shape and out.dtype == np.uint8 and out.flags.carray
        if not (self._address and fits) or (start := out.ctypes.data) % ALIGNMENT:
            return False
        y, u, v = picture.planes
        planes = _Pointers(y.buffer_ptr, u.buffer_ptr, v.buffer_ptr)
        strides = _Strides(y.line_size, u.line_size, v.line_size)
        to = _Pointers(start), _Strides(out.strides[0])
        return bool(_library().sws_scale(self._address, planes, strides, 0, len(out), *to) == len(out))


@lru_cache(maxsize=64)
def _is_proven(conversion: _Conversion) -> bool:
    """Convert a strip of noise both ways, with a margin around it that must stay untouched."""
    stored, target, width, height, colorspace, color_range, chroma_location = conversion
    if target not in TARGET_CHANNELS or width % BLOCK_WIDTH or height % BLOCK_HEIGHT or not _library():
        return False
    random = np.random.default_rng(0)
    noise: Any = av.VideoFrame(width, TRIAL_HEIGHT, stored)
    noise.colorspace, noise.color_range = colorspace, color_range
    if chroma_location is not None:
        noise.chroma_location = chroma_location
    for plane in noise.planes:
        plane.update(random.bytes(plane.buffer_size))
    found = random.integers(0, 256, (3 * TRIAL_HEIGHT, width, TARGET_CHANNELS[target]), np.uint8)
    expected, middle = found.copy(), slice(TRIAL_HEIGHT, -TRIAL_HEIGHT)
    try:
        expected[middle] = noise.reformat(format=target, threads=1).to_ndarray()
    except av.FFmpegError:
        return False
    context = _Context(conversion._replace(height=TRIAL_HEIGHT))
    return context.write(noise, found[middle]) and np.array_equal(found, expected)


@cache
def _library() -> Any:
    """libswscale's functions, found through the PyAV module that links to it. On Windows that gives None."""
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
