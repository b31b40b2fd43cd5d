"""Frames to a TIFF stack. Its description has their shape, as tifffile reads it, and their times."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from videoarray._frame_source import FrameSource
from videoarray._model.index import Floats
from videoarray._model.options import rising_times
from videoarray._writing.frames import channels_of, checked_frame, described
from videoarray._writing.timestamps import OwnTimes, check_timing

MOST_CLASSIC_BYTES = 2**32 - 2**20
BYTES_A_PAGE = 512  # enough for its directory and its time


@dataclass(frozen=True)
class Timing:
    """The frames' `times` or an even `step`, in seconds, if they have either."""

    times: Floats | None = None
    step: float | None = None
    is_made_up: bool = False

    @property
    def count(self) -> int | None:
        return None if self.times is None else len(self.times)


def timing_of(given: FrameSource, fps: Any, times: Any, own: OwnTimes | None) -> Timing:
    check_timing(fps, times, own)
    if fps is not None:
        return Timing(step=float(1 / fps))
    if times is not None:
        return Timing(rising_times(times, False, "times")[0])
    if own is None:
        return Timing()
    video = given.video
    is_made_up = bool(video and video.times_repaired and np.isin(own.times, video.times).all())
    return Timing(own.times, own.last_seconds if len(own.times) == 1 else None, is_made_up)


def write_pages(path: str, frames: Iterable[Any], length: int | None, timing: Timing, *, is_bgr: bool) -> int:
    """Gives the number of frames. Their pixels follow each other, so that other programs can map them."""
    from tifffile import TiffWriter, tiffcomment  # slow to import

    frames, shape, dtype = described(frames)
    channels, dtype = channels_of(shape), _stored_dtype(dtype)
    stored_shape = shape if channels > 1 else shape[:2]
    page_bytes = math.prod(shape) * dtype.itemsize + BYTES_A_PAGE
    is_big = length is None or length * page_bytes > MOST_CLASSIC_BYTES
    settings: dict[str, Any] = {"photometric": "rgb" if channels > 1 else "minisblack", "metadata": None}
    settings["contiguous"] = dtype.kind != "b"  # tifffile would give pages of single bits no directories
    count = 0
    with TiffWriter(path, bigtiff=is_big, ome=False) as writer:
        for frame in frames:
            pixels = checked_frame(frame, count, shape, dtype.name).reshape(stored_shape)
            if is_bgr:
                pixels = pixels[..., [2, 1, 0, 3][:channels]]
            description = None if count else "The description follows the pixels."
            writer.write(pixels.astype(dtype, copy=False), description=description, **settings)
            count += 1
    tiffcomment(path, _description((count, *stored_shape), timing))
    return count


def _stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise TypeError(f"a TIFF has no dtype {dtype}. Convert the frames, as with frames.astype('float32').")
    return dtype.newbyteorder("=")


def _description(shape: tuple[int, ...], timing: Timing) -> str:
    """The times have the names that OME gives them, and that tifffile takes for an OME-TIFF."""
    said: dict[str, Any] = {"shape": shape, "axes": "TYXS"[: len(shape)]}
    if timing.step:
        said["TimeIncrement"] = timing.step
    if timing.times is not None:
        said["Plane"] = {"DeltaT": (timing.times - timing.times[0]).tolist()}
    if timing.is_made_up:
        said["times_repaired"] = True
    return json.dumps(said)
