"""Write frames as a TIFF stack. Its description has their shape, as tifffile reads it, and their times."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from videoarray._frame_source import FrameSource
from videoarray._model.index import Floats
from videoarray._model.options import rising_times
from videoarray._writing.frames import channels_of, checked_frame, peek, swap_red_and_blue
from videoarray._writing.timestamps import SourceTimes, check_timing

MOST_CLASSIC_BYTES = 2**32 - 2**20  # a larger file must be a BigTIFF
PAGE_OVERHEAD_BYTES = 512  # enough for its directory and its time


@dataclass(frozen=True)
class WrittenTiming:
    """What a written TIFF says about time: each frame's time in seconds, an even step, or nothing."""

    times: Floats | None = None
    step_seconds: float | None = None
    is_repaired: bool = False  # the times come from a video whose times were repaired or made up

    @property
    def time_count(self) -> int | None:
        """The number of times, or None if any number of frames will do."""
        return None if self.times is None else len(self.times)


def timing_of(source: FrameSource, fps: Any, times: Any, source_times: SourceTimes | None) -> WrittenTiming:
    """Take the timing from `fps` or `times` if the user gave one, or else from the frames' times, if any."""
    check_timing(fps, times, source_times)
    if fps is not None:
        return WrittenTiming(step_seconds=float(1 / fps))
    if times is not None:
        seconds, _ = rising_times(times, False, "times")
        return WrittenTiming(seconds)
    if source_times is None:
        return WrittenTiming()
    video = source.video
    is_repaired = bool(video and video.times_repaired and np.isin(source_times.times, video.times).all())
    # A lone frame has no next one to show how long it lasts.
    step_seconds = source_times.last_frame_seconds if len(source_times.times) == 1 else None
    return WrittenTiming(source_times.times, step_seconds, is_repaired)


def write_pages(
    path: str, frames: Iterable[Any], frame_count: int | None, timing: WrittenTiming, *, is_bgr: bool
) -> int:
    """Write a page for each frame, and give their number. `frame_count` is the number to expect, if known.

    The pages' pixels follow each other, so that other programs can map them into memory.
    """
    from tifffile import TiffWriter, tiffcomment  # slow to import

    frames, shape, dtype = peek(frames)
    channels = channels_of(shape)
    dtype = _stored_dtype(dtype)
    stored_shape = shape if channels > 1 else shape[:2]
    page_bytes = math.prod(shape) * dtype.itemsize + PAGE_OVERHEAD_BYTES
    is_big = frame_count is None or frame_count * page_bytes > MOST_CLASSIC_BYTES
    page_options: dict[str, Any] = {
        "photometric": "rgb" if channels > 1 else "minisblack",
        "metadata": None,
        "contiguous": dtype.kind != "b",  # tifffile would give pages of single bits no directories
    }
    page_count = 0
    with TiffWriter(path, bigtiff=is_big, ome=False) as writer:
        for frame in frames:
            pixels = checked_frame(frame, page_count, shape, dtype.name).reshape(stored_shape)
            if is_bgr:
                pixels = swap_red_and_blue(pixels)
            placeholder = "The description follows the pixels." if page_count == 0 else None
            writer.write(pixels.astype(dtype, copy=False), description=placeholder, **page_options)
            page_count += 1
    tiffcomment(path, _description((page_count, *stored_shape), timing))
    return page_count


def _stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in the machine's byte order. Raises TypeError if a TIFF cannot hold it."""
    most_bytes = 16 if dtype.kind == "c" else 8
    if dtype.kind not in "biufc" or dtype.itemsize > most_bytes:
        raise TypeError(f"a TIFF has no dtype {dtype}. Convert the frames, as with frames.astype('float32').")
    return dtype.newbyteorder("=")


def _description(shape: tuple[int, ...], timing: WrittenTiming) -> str:
    """The stack's description, as JSON. The times have OME's names, which tifffile takes for an OME-TIFF."""
    description: dict[str, Any] = {"shape": shape, "axes": "TYXS"[: len(shape)]}
    if timing.step_seconds:
        description["TimeIncrement"] = timing.step_seconds
    if timing.times is not None:
        description["Plane"] = {"DeltaT": (timing.times - timing.times[0]).tolist()}
    if timing.is_repaired:
        description["times_repaired"] = True
    return json.dumps(description)
