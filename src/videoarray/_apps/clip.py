"""``videoarray clip``: exactly some frames of a video, as a new file."""

import argparse
import math
import warnings
from dataclasses import replace
from typing import Any

import av
import numpy as np

from videoarray._array import VideoArray
from videoarray._decoding import alpha
from videoarray._expressions.nodes import Read
from videoarray._io.place import Place
from videoarray._model.errors import DecodeWarning
from videoarray._model.timeline import ARITHMETIC_SECONDS
from videoarray._model.wording import frame_ranges
from videoarray._reading.opened_video import Video
from videoarray._writing.imwrite import imwrite

SAMPLED_FRAMES = 32  # from which the levels of deep footage are taken
LEVEL_PERCENTILES = (0.1, 99.9)  # of a frame, so that dead and hot pixels don't count
DIM = 1 / 4  # footage that stays below this share of its range is scaled by its levels


def clip(arguments: argparse.Namespace) -> bool:
    """Write the clip, and give True if its frames were undamaged."""
    options = {name: getattr(arguments, name) for name in ("height", "width", "fit", "recover")}
    video = VideoArray(arguments.video, **options)
    chosen = (
        _by_seconds(video, arguments.seconds)
        if arguments.seconds
        else _by_frames(video, arguments.frames or ":")
    )
    if not chosen:
        raise ValueError(
            f"that holds no frame: the video has {len(video)}, in {video.info.duration_seconds:g} s"
        )

    def opened(format: str | None) -> VideoArray:
        return VideoArray(arguments.video, format=format, **options) if format else video

    shown, kinds, said = warnings.showwarning, [], ""

    def note(message: Warning | str, category: type[Warning], *where: object) -> None:
        kinds.append(category)
        shown(message, category, "", 0)

    warnings.showwarning = note  # type: ignore[assignment]
    stored = av.VideoFormat(video.info.pixel_format)
    bits, is_gray = stored.components[0].bits, video.ndim == 3
    if arguments.lossless:
        frames = _with_every_bit(video)
    else:
        frames = opened("gray" if is_gray and bits > 8 else None).to_dask()
        # Cameras put 10 to 14 bits in 16. Deep YCbCr is mastered for its range, and may be dark on purpose.
        if 8 < bits <= 16 and (is_gray or (stored.is_rgb and bits == 16)):
            low, high = _levels(deep := opened(None if is_gray else "rgb48"), chosen)
            if 0 < high < DIM * 2**bits:
                frames = to_8_bits(deep.to_dask(), low, high)
                said = f" Levels {low} to {high} are scaled to black and white; --lossless keeps them."
    settings = {name: getattr(arguments, name) for name in ("fps", "lossless", "overwrite")}
    try:
        imwrite(arguments.output, frames[chosen.start : chosen.stop], **settings)
    except FileExistsError as error:
        raise FileExistsError(str(error).replace("overwrite=True", "--overwrite")) from None
    place = Place.parse(arguments.output, {})
    print(f"{place}: {frame_ranges(chosen)}, {len(chosen)} in all.{said} Audio is not copied.")
    return DecodeWarning not in kinds


def to_8_bits(frames: Any, low: float, high: float) -> Any:
    """A dask array as uint8, with `low` as black and `high` as white."""
    scaled = (frames.astype(np.float32) - low) * (255 / (high - low))
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)


def _with_every_bit(video: VideoArray) -> Any:
    """The frames as a dask array that has the depth and the alpha of every segment."""
    from videoarray._views.frame_array import array_of  # dask.array takes long to import

    headers = [index.header for index in video._video.indexes]
    formats = [av.VideoFormat(header.pixel_format) for header in headers]
    parts = [part for format in formats for part in format.components]
    if (bits := max(part.bits for part in parts)) > 16 or any("f16" in format.name for format in formats):
        raise ValueError("--lossless keeps integers of up to 16 bits, but this video has more, or floats.")
    has_alpha = any(part.is_alpha for part in parts) or any(format.has_palette for format in formats)
    if has_alpha or any(map(alpha.is_hidden_in, headers)):
        format: str | None = "rgba64" if bits > 8 else "rgba"
    else:
        format = "rgb48" if bits > 8 and video.ndim == 4 else None
    options = video._video.options
    options = replace(options, pixels=replace(options.pixels, format=format))
    return array_of(Read.of(Video(video._video.places, options))) if format else video.to_dask()


def _levels(video: VideoArray, chosen: range) -> tuple[int, int]:
    """The darkest and the brightest level in frames from all over the clip."""
    numbers = np.unique(np.linspace(chosen[0], chosen[-1], SAMPLED_FRAMES).astype(int)).tolist()
    ends = np.array([np.percentile(video[number], [*LEVEL_PERCENTILES, 100]) for number in numbers])
    low, high, brightest = math.floor(ends[:, 0].min()), math.ceil(ends[:, 1].max()), int(ends[:, 2].max())
    high = high if high > low else brightest  # a few bright spots are all there is to see
    return low if low < high else 0, high


def _ends(text: str, kind: type) -> list[Any]:
    try:
        ends = [kind(end) if end else None for end in text.split(":")]
    except ValueError:
        ends = []
    if len(ends) != 2 or any(end != end for end in ends):
        raise ValueError(
            f"a range must be A:B, A: or :B, with {'whole ' * (kind is int)}numbers, not {text!r}"
        )
    return ends


def _by_frames(video: VideoArray, text: str) -> range:
    if any(end and abs(end) > len(video) for end in _ends(text, int)):
        raise ValueError(f"--frames {text} reaches outside the video, which has {len(video)} frames")
    return range(len(video))[slice(*_ends(text, int))]


def _by_seconds(video: VideoArray, text: str) -> range:
    """The frames from A on and before B, but for the clock's rounding. Negative times count from the end."""
    times = video.times + video._video.clock.rounding / 2 + ARITHMETIC_SECONDS
    start, stop = (
        end + video.info.duration_seconds if end and end < 0 else end for end in _ends(text, float)
    )
    return range(times.searchsorted(start or 0), times.searchsorted(np.inf if stop is None else stop))
