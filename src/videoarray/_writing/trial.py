"""Find out what a codec and a container hold, by writing two frames and reading them back.

FFmpeg writes much that it cannot read again, such as raw YUV in a MOV, and drops in silence what a format has
no place for.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import av
import numpy as np

from videoarray._writing.encoder import Encoder
from videoarray._writing.muxer import muxing
from videoarray._writing.settings import EncoderSettings, WriteRequest
from videoarray._writing.timestamps import Timestamps

# The colours of the top and the bottom half of the trial's frame. A swap of channels or a flip shows in them.
HALF_COLOURS = np.array([[200, 90, 30], [30, 60, 160]], np.uint8)
MOST_MEAN_ERROR = 30  # in levels of 8 bits
LEAST_SIDE = 16  # of a frame that is large enough to judge by that error
MOST_ASPECT_ERROR = 0.01


class _ReadBack(NamedTuple):
    """What was read from the file of a trial."""

    mean_error: float  # of the pixels, in levels of 8 bits
    primaries: int
    transfer: int
    aspect_ratio: float  # of a pixel


def settings_that_work(
    candidates: list[EncoderSettings], request: WriteRequest, path: str
) -> Iterator[EncoderSettings]:
    """Yield each of the candidates that passes a trial at `path`. Raises ValueError once none is left.

    Ordinary frames in a container's usual codec need no trial.
    """
    appearance = candidates[0].appearance
    needs_trial = not request.is_usual_codec or appearance.aspect_ratio != 1 or appearance.is_hdr
    problems = []
    for settings in candidates:
        problem = _problem_in_trial(settings, path) if needs_trial else None
        if problem:
            problems.append(problem)
        else:
            yield settings
    raise ValueError(f"{settings.codec} in {settings.container} cannot {problems[0]}")


def _problem_in_trial(settings: EncoderSettings, path: str) -> str | None:
    """Try the settings. Gives None if they work, or else the end of a sentence "... cannot ..."."""
    height, width = settings.size
    appearance = settings.appearance
    read_back = _write_and_read_back(settings, path)
    is_gray = settings.pixel_format.startswith("gray") and settings.input_format.startswith("gray")
    can_judge_colours = min(height, width) >= LEAST_SIDE and not is_gray
    if read_back is None or (can_judge_colours and read_back.mean_error > MOST_MEAN_ERROR):
        return (
            f"hold frames of {height} x {width} at {float(settings.rate):g} fps so that they read back. Try "
            "another size, rate, codec or extension."
        )
    keeps_tags = read_back.primaries == appearance.primaries and read_back.transfer == appearance.transfer
    if appearance.is_hdr and not keeps_tags:
        return "hold the tags of HDR. Leave codec out, and write .mp4 or .mkv."
    # A GIF has a field for the shape of pixels, but browsers ignore it.
    shown_ratio = 1.0 if settings.container == "gif" else read_back.aspect_ratio
    if abs(shown_ratio / float(appearance.aspect_ratio) - 1) > MOST_ASPECT_ERROR:
        return (
            f"hold pixels that are {float(appearance.aspect_ratio):.3g} times as wide as high. Write .mp4 or "
            ".mkv, or open the video with both height= and width=, which makes its pixels square."
        )
    return None


def _write_and_read_back(settings: EncoderSettings, path: str) -> _ReadBack | None:
    """Write two RGB frames with these settings, and read the second back. Gives None if either step fails."""
    height, width = settings.size
    half_of_row = np.arange(height) * 2 // height
    first_frame = np.repeat(HALF_COLOURS[half_of_row, None], width, axis=1)
    second_frame = 255 - first_frame  # a container may keep only the first frame's palette
    trial_settings = replace(
        settings,
        appearance=settings.appearance._replace(is_bgr=False),
        shape=first_frame.shape,
        dtype="uint8",
        input_format="rgb24",
    )
    try:
        with muxing(path, trial_settings, Timestamps(settings.container, fps=10, times=None)) as muxer:
            for packet in Encoder(muxer.context, trial_settings).encode([first_frame, second_frame]):
                muxer.write(packet)
        with av.open(path) as file:
            stream = file.streams.video[0]
            stream.codec_context.thread_count = 1
            _, picture = file.decode(stream)
            aspect_ratio = float(stream.sample_aspect_ratio or 1)
            errors = np.abs(picture.to_ndarray(format="rgb24", threads=1) - second_frame.astype(np.int16))
    except MemoryError:
        raise
    except (av.FFmpegError, ValueError, IndexError, AttributeError):  # the last two: no stream, or no decoder
        return None
    return _ReadBack(errors.mean(), picture.color_primaries, picture.color_trc, aspect_ratio)
