"""Shrinking a picture to RGB in two steps, with the pixels that PyAV gives in one.

On the way to RGB, swscale filters columns in plain C. On the way to 4:2:2 it does the same sums with vector
instructions, and the small result is then quick to convert. PyAV cannot ask for that first step, since it
gives the result the chroma siting of the source, so it is made by libswscale's C functions. They serve only
pictures that a trial has shown to come out just as from PyAV.
"""

import ctypes
import weakref
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter

from videoarray._decoding import libswscale
from videoarray._decoding.libswscale import (
    ACCURATE_ROUNDING,
    BILINEAR,
    FEWEST_PIXELS,
    STORED_FORMATS,
    Kind,
    planes_of,
)

TARGET = "rgb24"  # for other orders of the channels, swscale rounds in another way
PICTURES_BEFORE_TRIAL = 24  # which would have saved about what the trial costs
SHORTEST_SIDE = 32  # of the result: a smaller one could pass the trial by chance
SITINGS = ((0, 128), (128, 128), (0, 0))  # left, centre and top left, in 256ths of a pixel
_FLAGS = BILINEAR | ACCURATE_ROUNDING


class Shrinker:
    """Used by one thread at a time. `headers_change` if the stream's may move its chroma siting."""

    def __init__(self, headers_change: bool) -> None:
        self._headers_change = headers_change
        self._task: tuple[Kind, int, int] | None = None
        self._count = 0
        self._steps: _Steps | None = None

    def convert(self, picture: av.VideoFrame, width: int, height: int) -> av.VideoFrame | None:
        """The picture in RGB at that size. None where PyAV must do it."""
        if picture.interlaced_frame:
            return None
        kind = Kind.of(picture)
        if (kind, width, height) != self._task:
            self._task, self._count, self._steps = (kind, width, height), 0, None
        if self._count == PICTURES_BEFORE_TRIAL and self._may_serve(kind, width, height):
            self._steps = _proven_steps(picture, width, height)
        self._count += 1
        return self._steps.convert(picture) if self._steps else None

    def _may_serve(self, kind: Kind, width: int, height: int) -> bool:
        gains = 2 * height <= kind.height and kind.width * kind.height >= FEWEST_PIXELS
        may_move_unseen = self._headers_change and kind.chroma_location is None
        fits = kind.stored in STORED_FORMATS and width % 2 == 0 and min(width, height) >= SHORTEST_SIDE
        return gains and fits and not may_move_unseen


class _Steps:
    def __init__(self, library: ctypes.CDLL, address: int, kind: Kind, width: int, height: int) -> None:
        weakref.finalize(self, library.sws_freeContext, address).atexit = False
        self._scale, self._address, self._rows = library.sws_scale, address, kind.height
        self._small: Any = av.VideoFrame(width, height, "yuv422p")
        self._small.colorspace = kind.colorspace
        self._small.color_range = ColorRange.JPEG if kind.is_full_range else ColorRange.MPEG
        self._planes, self._reformatter = planes_of(self._small), VideoReformatter()

    @classmethod
    def open(cls, kind: Kind, width: int, height: int, siting: tuple[int, int]) -> "_Steps | None":
        if (library := libswscale.load()) is None or not (address := library.sws_alloc_context()):
            return None
        steps = cls(library, address, kind, width, height)
        options = {
            "srcw": kind.width,
            "srch": kind.height,
            "src_format": library.av_get_pix_fmt(kind.plain_format.encode()),
            "src_h_chr_pos": siting[0],
            "src_v_chr_pos": siting[1] if kind.plain_format == "yuv420p" else 0,
            "dstw": width,
            "dsth": height,
            "dst_format": library.av_get_pix_fmt(b"yuv422p"),
            "sws_flags": _FLAGS,
        }
        if any(library.av_opt_set_int(address, name.encode(), value, 0) for name, value in options.items()):
            return None
        return steps if library.sws_init_context(address, None, None) >= 0 else None

    def convert(self, picture: av.VideoFrame) -> av.VideoFrame | None:
        if (
            self._scale(self._address, *planes_of(picture), 0, self._rows, *self._planes)
            != self._small.height
        ):
            return None
        return self._reformatter.reformat(self._small, format=TARGET, interpolation=_FLAGS, threads=1)


def _proven_steps(picture: av.VideoFrame, width: int, height: int) -> _Steps | None:
    """Those for the siting at which noise with the picture's tags comes out as from PyAV, if there is one."""
    try:
        noise = _noise_like(picture, width, height)
        expected = VideoReformatter().reformat(noise, width, height, TARGET, threads=1).to_ndarray()
        for siting in SITINGS:
            steps = _Steps.open(Kind.of(picture), width, height, siting)
            if steps and (found := steps.convert(noise)) and np.array_equal(found.to_ndarray(), expected):
                return steps
    except av.FFmpegError:
        pass
    return None


def _noise_like(picture: av.VideoFrame, width: int, height: int) -> av.VideoFrame:
    """Blocks of about two pixels of the result, since finer noise would shrink to gray at any siting.

    It is made from the picture, since PyAV 18 can copy a siting but not set one.
    """
    size = width // 2 + 1, height // 2 + 1  # so that the edges fall on all of the filter's taps
    small = VideoReformatter().reformat(picture, *size, interpolation="POINT", threads=1)
    random = np.random.default_rng(0)
    for plane in small.planes:
        plane.update(random.bytes(plane.buffer_size))
    return small.reformat(picture.width, picture.height, interpolation="POINT", threads=1)
