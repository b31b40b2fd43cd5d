"""Frames to look at: small, in 8 bits, and visible however little of their range the camera used."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from videoarray._model.errors import VideoError
from videoarray._model.identity import token_of
from videoarray._model.options import Pixels
from videoarray._model.status import MISSING
from videoarray._pixels.levels import Levels, levels_of, to_8_bits
from videoarray._reading import policy
from videoarray._reading.batches import RunReader
from videoarray._reading.opened_video import Video
from videoarray._runtime.look_ahead import map_in_order

DIM = 1 / 4  # footage that stays below this share of its range is shown by its levels
THREADS = 6


def camera_format(video: Video) -> str | None:
    """The format that keeps a camera's deep values. Deep YCbCr is mastered, and may be dark on purpose."""
    header = video.indexes[0].header
    is_deep_rgb = not header.is_of_images and video.bits == 16 and av.VideoFormat(header.pixel_format).is_rgb
    return "rgb48" if is_deep_rgb else None


def shown_levels(video: Video, frames: Sequence[NDArray[Any]]) -> tuple[Levels, bool]:
    """Black and white for frames in the `camera_format`, and True if they come from the frames' values.

    Cameras put 10 to 14 bits in 16, and signed and floating-point values have no fixed range.
    """
    dtype = frames[0].dtype
    if dtype in (np.uint8, bool):
        return (0, 255 if dtype == np.uint8 else 1), False
    low, high = levels_of(frames)
    if dtype == np.uint16 and not (any(map(np.any, frames)) and high < DIM * 2**video.bits):
        return (0, 2**video.bits - 1), False
    return (low, high), True


def previews(
    video: Video, frames: Sequence[int], height: int | None, width: int | None, *, warn: bool = False
) -> dict[int, NDArray[np.uint8]]:
    """Gray or RGB pictures of those of the frames that have one. Damage is told only with `warn`."""
    pixels = Pixels(camera_format(video), height, width, video.options.pixels.rotate)
    reader = replace(video.reader, pixels=pixels, cache=None, token=token_of(video.reader.token, pixels))

    def read(frame: int) -> Any:
        with contextlib.suppress(VideoError, OSError):
            batch = RunReader(reader, range(frame, frame + 1), 1).read(1)
            policy.apply(reader, batch.damage if warn else {}, batch.frames)
            return None if batch.damage.get(frame, [0])[0] == MISSING else batch.pixels[0]

    read_all = zip(frames, map_in_order(read, frames, THREADS), strict=True)
    if not (found := {frame: values for frame, values in read_all if values is not None}):
        return {}
    levels, _ = shown_levels(video, list(found.values()))
    return {frame: to_8_bits(values, *levels) for frame, values in found.items()}
