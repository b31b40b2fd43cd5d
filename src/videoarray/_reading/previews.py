"""Frames to look at: small, in 8 bits, and visible however little of their range the camera used."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from videoarray._model.errors import VideoError
from videoarray._model.identity import token_of
from videoarray._model.options import Pixels
from videoarray._model.status import MISSING
from videoarray._pixels.levels import DIM, Levels, levels_of, to_8_bits
from videoarray._reading import policy
from videoarray._reading.batches import RunReader
from videoarray._reading.opened_video import Video
from videoarray._runtime.look_ahead import map_in_order

THREADS = 6


def camera_format(video: Video) -> str | None:
    """The format in which to read a video for display: "rgb48" for deep RGB, else None for the default.

    That keeps a camera's deep values. Deep YCbCr is mastered, and may be dark on purpose.
    """
    header = video.indexes[0].header
    is_deep_rgb = not header.is_of_images and video.bits == 16 and av.VideoFormat(header.pixel_format).is_rgb
    return "rgb48" if is_deep_rgb else None


def shown_levels(video: Video, frames: Sequence[NDArray[Any]]) -> tuple[Levels, bool]:
    """Choose the values to show as black and white, for frames in the `camera_format`.

    Also returns True if they were measured from the frames, and False if they are the format's full range.
    Cameras put 10 to 14 bits in 16, and signed and floating-point values have no fixed range.
    """
    dtype = frames[0].dtype
    if dtype == np.uint8:
        return (0, 255), False
    if dtype == np.bool_:
        return (0, 1), False
    low, high = levels_of(frames)
    if dtype == np.uint16:
        is_all_black = not any(np.any(frame) for frame in frames)
        is_dim = high < DIM * 2**video.bits
        if is_all_black or not is_dim:
            return (0, 2**video.bits - 1), False
    return (low, high), True


def previews(
    video: Video, frames: Sequence[int], height: int | None, width: int | None, *, warn: bool = False
) -> dict[int, NDArray[np.uint8]]:
    """Read frames as 8-bit gray or RGB of the given size, by frame number.

    Frames that are missing or cannot be read are left out. Damage is reported only with `warn`.
    """
    pixels = Pixels(camera_format(video), height, width, video.options.pixels.rotate)
    reader = replace(video.reader, pixels=pixels, cache=None, token=token_of(video.reader.token, pixels))

    def read_run(run: list[int]) -> dict[int, NDArray[Any]]:
        try:
            batch = RunReader(reader, np.array(run), 1).read(len(run))
            if warn:
                policy.apply(reader, batch.damage, batch.frames)
        except (VideoError, OSError):
            return {}
        missing = {frame for frame, damage in batch.damage.items() if damage.status == MISSING}
        return {frame: array for frame, array in zip(run, batch.pixels, strict=True) if frame not in missing}

    def gop_of(frame: int) -> int:
        return int(reader.safe_keyframes.searchsorted(frame, "right"))

    runs = [list(run) for _, run in groupby(sorted(set(frames)), gop_of)]
    arrays: dict[int, NDArray[Any]] = {}
    for arrays_of_run in map_in_order(read_run, runs, THREADS):
        arrays |= arrays_of_run
    if not arrays:
        return {}
    (black, white), _ = shown_levels(video, list(arrays.values()))
    return {frame: to_8_bits(array, black, white) for frame, array in arrays.items()}
