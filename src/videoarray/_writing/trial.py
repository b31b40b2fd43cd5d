"""Find out what a codec and a container hold, by writing two frames and reading them back.

FFmpeg writes much that it cannot read again, such as raw YUV in a MOV, and drops in silence what a format has
no place for.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import av
import numpy as np

from videoarray._writing.encoder import Encoder
from videoarray._writing.muxer import muxing
from videoarray._writing.settings import Request, Settings
from videoarray._writing.timestamps import Timestamps

HALVES = np.array([[200, 90, 30], [30, 60, 160]], np.uint8)  # a swap or a flip shows in these colours
MOST_LEVELS, LEAST_SIDE = 30, 16  # of the mean error, in a frame that is large enough to tell
MOST_ASPECT_ERROR = 0.01


def those_that_hold(candidates: list[Settings], request: Request, path: str) -> Iterator[Settings]:
    """Each of the settings whose file, tried at `path`, looks like its frames. After the last, it raises."""
    looks, problems = candidates[0].appearance, []
    is_known = request.is_usual and looks.aspect_ratio == 1 and not looks.is_hdr
    for settings in candidates:
        if problem := not is_known and _problem(settings, path):
            problems.append(problem)
        else:
            yield settings
    raise ValueError(f"{settings.codec} in {settings.container} cannot {problems[0]}")


def _problem(settings: Settings, path: str) -> str | None:
    (height, width), looks = settings.size, settings.appearance
    frame = np.repeat(HALVES[np.arange(height) * 2 // height, None], width, axis=1)
    given: dict[str, Any] = {"shape": frame.shape, "dtype": "uint8", "given_format": "rgb24"}
    trial = replace(settings, appearance=looks._replace(is_bgr=False), **given)
    frames = [frame, 255 - frame]  # a container may keep only the first frame's palette
    try:
        with muxing(path, trial, Timestamps(settings.container, 10, None)) as muxer:
            for packet in Encoder(muxer.context, trial).encode(frames):
                muxer.write(packet)
        with av.open(path) as file:
            stream = file.streams.video[0]
            stream.codec_context.thread_count = 1
            (_, picture), ratio = file.decode(stream), float(stream.sample_aspect_ratio or 1)
            error = np.abs(picture.to_ndarray(format="rgb24", threads=1) - frames[1].astype(np.int16)).mean()
    except MemoryError:
        raise
    except (av.FFmpegError, ValueError, IndexError, AttributeError):  # the last two: no stream, or no decoder
        error = np.inf
    is_gray = settings.pixel_format.startswith("gray") and settings.given_format.startswith("gray")
    if error > (MOST_LEVELS if min(height, width) >= LEAST_SIDE and not is_gray else 255):
        return (
            f"hold frames of {height} x {width} at {float(settings.rate):g} fps so that they read back. Try "
            "another size, rate, codec or extension."
        )
    if looks.is_hdr and (picture.color_primaries, picture.color_trc) != (looks.primaries, looks.transfer):
        return "hold the tags of HDR. Leave codec out, and write .mp4 or .mkv."
    ratio = 1.0 if settings.container == "gif" else ratio  # it has a field for that, which browsers ignore
    if abs(ratio / float(looks.aspect_ratio) - 1) > MOST_ASPECT_ERROR:
        return (
            f"hold pixels that are {float(looks.aspect_ratio):.3g} times as wide as high. Write .mp4 or "
            ".mkv, or open the video with both height= and width=, which makes its pixels square."
        )
    return None
