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
BILINEAR = 2  # SWS_BILINEAR
UNADJUSTED = (0, 2**16, 2**16)  # brightness, contrast and saturation
_Pointers = ctypes.c_void_p * 4  # one for each plane
_Strides = ctypes.c_int * 4
_latest = threading.local()  # each thread's last conversion, and the context for it


class _Conversion(NamedTuple):
    """All that the conversion of a progressive picture depends on."""

    stored: str  # the picture's pixel format
    target: str  # the array's
    width: int
    height: int
    colorspace: int
    color_range: int
    chroma_location: int | None  # PyAV 18 does not tell


def convert_into(picture: av.VideoFrame, target: str, out: NDArray[Any]) -> bool:
    """Write the picture, at its own size, into `out`. False, with nothing written, where PyAV must do it."""
    height, width = picture.height, picture.width
    stored = picture.format.name
    # PyAV converts the two fields of an interlaced picture apart.
    if stored not in STORED_FORMATS or height * width < FEWEST_PIXELS or picture.interlaced_frame:
        return False
    chroma_location = getattr(picture, "chroma_location", None)
    conversion = _Conversion(
        stored, target, width, height, int(picture.colorspace), int(picture.color_range), chroma_location
    )
    if getattr(_latest, "conversion", None) != conversion:
        _latest.context = _Context(conversion) if _is_proven(conversion) else None
        _latest.conversion = conversion
    if _latest.context is None:
        return False
    return bool(_latest.context.write(picture, out))


class _Context:
    """libswscale's state for one conversion: an ``SwsContext``."""

    def __init__(self, conversion: _Conversion) -> None:
        library = _library()
        width, height = conversion.width, conversion.height
        # Swscale warns of the old names for full range.
        source_name = conversion.stored.replace("yuvj", "yuv")
        source_format = library.av_get_pix_fmt(source_name.encode())
        target_format = library.av_get_pix_fmt(conversion.target.encode())
        self._shape = height, width, TARGET_CHANNELS[conversion.target]
        self._address = library.sws_getContext(
            width, height, source_format, width, height, target_format, BILINEAR, None, None, None
        )
        if not self._address:
            return
        finalizer = weakref.finalize(self, library.sws_freeContext, self._address)
        finalizer.atexit = False
        matrix = library.sws_getCoefficients(conversion.colorspace)
        is_full_range = conversion.color_range == reformatter.ColorRange.JPEG or "yuvj" in conversion.stored
        library.sws_setColorspaceDetails(self._address, matrix, is_full_range, matrix, True, *UNADJUSTED)

    def write(self, picture: av.VideoFrame, out: NDArray[Any]) -> bool:
        """Convert the picture into `out`. Return False if that is not an array that swscale can write to."""
        if not self._address or out.shape != self._shape or out.dtype != np.uint8 or not out.flags.carray:
            return False
        out_address = out.ctypes.data
        if out_address % ALIGNMENT:
            return False
        y, u, v = picture.planes
        planes = _Pointers(y.buffer_ptr, u.buffer_ptr, v.buffer_ptr)
        strides = _Strides(y.line_size, u.line_size, v.line_size)
        out_planes = _Pointers(out_address)
        out_strides = _Strides(out.strides[0])
        rows_written = _library().sws_scale(
            self._address, planes, strides, 0, len(out), out_planes, out_strides
        )
        return bool(rows_written == len(out))


@lru_cache(maxsize=64)
def _is_proven(conversion: _Conversion) -> bool:
    """True if calling swscale directly gives just what PyAV does, for this kind of picture.

    The trial converts a strip of noise both ways, between margins that must stay untouched.
    """
    has_whole_blocks = conversion.width % BLOCK_WIDTH == 0 and conversion.height % BLOCK_HEIGHT == 0
    if conversion.target not in TARGET_CHANNELS or not has_whole_blocks or not _library():
        return False
    random = np.random.default_rng(0)
    noise: Any = av.VideoFrame(conversion.width, TRIAL_HEIGHT, conversion.stored)
    noise.colorspace = conversion.colorspace
    noise.color_range = conversion.color_range
    if conversion.chroma_location is not None:
        noise.chroma_location = conversion.chroma_location
    for plane in noise.planes:
        plane.update(random.bytes(plane.buffer_size))

    shape_with_margins = (3 * TRIAL_HEIGHT, conversion.width, TARGET_CHANNELS[conversion.target])
    strip = slice(TRIAL_HEIGHT, -TRIAL_HEIGHT)
    actual = random.integers(0, 256, shape_with_margins, np.uint8)
    expected = actual.copy()
    try:
        expected[strip] = noise.reformat(format=conversion.target, threads=1).to_ndarray()
    except av.FFmpegError:
        return False
    context = _Context(conversion._replace(height=TRIAL_HEIGHT))
    return context.write(noise, actual[strip]) and np.array_equal(actual, expected)


@cache
def _library() -> Any:
    """Load libswscale's functions through the PyAV module that links to it. On Windows that gives None."""
    pointer, integer = ctypes.c_void_p, ctypes.c_int
    # The type of the result, and those of the arguments.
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
