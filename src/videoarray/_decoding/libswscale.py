"""The public C functions of the libswscale that PyAV has loaded."""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import av
from av.video import reformatter

BILINEAR, ACCURATE_ROUNDING = 2, 2**18
STORED_FORMATS = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p")  # those that are worth a direct call
FEWEST_PIXELS = 2**16  # PyAV is done with a smaller picture sooner than ctypes makes a call

Pointers, Strides = ctypes.c_void_p * 4, ctypes.c_int * 4


class Kind(NamedTuple):
    """All that the conversion of a progressive picture depends on."""

    stored: str
    width: int
    height: int
    colorspace: int
    color_range: int
    chroma_location: int | None  # PyAV 18 does not tell

    @classmethod
    def of(cls, picture: av.VideoFrame) -> "Kind":
        tags = int(picture.colorspace), int(picture.color_range), getattr(picture, "chroma_location", None)
        return cls(picture.format.name, picture.width, picture.height, *tags)

    @property
    def plain_format(self) -> str:
        """swscale warns of the old names for full range."""
        return self.stored.replace("yuvj", "yuv")

    @property
    def is_full_range(self) -> bool:
        return self.color_range == reformatter.ColorRange.JPEG or self.plain_format != self.stored


def planes_of(picture: av.VideoFrame) -> tuple[Any, Any]:
    """The pointers and strides of a picture with three planes."""
    y, u, v = picture.planes
    return Pointers(y.buffer_ptr, u.buffer_ptr, v.buffer_ptr), Strides(y.line_size, u.line_size, v.line_size)


@cache
def load() -> ctypes.CDLL | None:
    """A library's handle also finds the functions of those that it links to, except on Windows."""
    pointer, integer = ctypes.c_void_p, ctypes.c_int
    signatures: dict[str, tuple[Any, list[Any]]] = {
        "av_get_pix_fmt": (integer, [ctypes.c_char_p]),
        "av_opt_set_int": (integer, [pointer, ctypes.c_char_p, ctypes.c_int64, integer]),
        "sws_alloc_context": (pointer, []),
        "sws_init_context": (integer, [pointer] * 3),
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
