"""``videoarray clip``: write exactly some frames of a video as a new file."""

import argparse
import warnings
from dataclasses import replace
from typing import Any

import av
import numpy as np

from videoarray._array import VideoArray
from videoarray._audio.track import NoSound
from videoarray._decoding import alpha
from videoarray._expressions.nodes.base import Read
from videoarray._frame_source import frame_source
from videoarray._io.finding import TIFF_EXTENSIONS
from videoarray._io.place import Place
from videoarray._model.errors import DecodeWarning
from videoarray._model.index import Header, Ints
from videoarray._model.timeline import ARITHMETIC_SECONDS
from videoarray._model.wording import counted, frame_ranges, printable
from videoarray._pixels.images import layout_of
from videoarray._pixels.levels import to_8_bits
from videoarray._reading.opened_video import Video
from videoarray._reading.previews import camera_format, shown_levels
from videoarray._writing.audio import SoundRange
from videoarray._writing.imwrite import Destination, write
from videoarray._writing.settings import TIFF, WriteRequest, checked_request
from videoarray._writing.stream_copy import NoExactCopy, copy_frames
from videoarray._writing.timestamps import TooFast

MOST_FPS = 10_000
SAMPLED_FRAMES = 32  # from which the levels of deep footage are taken


def clip(arguments: argparse.Namespace) -> bool:
    """Write the clip, and give True if its frames were undamaged."""
    changes = [f"--{name}" for name in ("height", "width", "fps", "lossless") if getattr(arguments, name)]
    if arguments.copy and changes:
        raise ValueError(f"--copy changes no frame, so it cannot go with {changes[0]}")
    options = {name: getattr(arguments, name) for name in ("height", "width", "fit", "recover", "plane")}
    video = VideoArray(arguments.video, **options)
    frames = _chosen_frames(video, arguments)
    warning_categories = _record_warnings()
    place = Place.parse(arguments.output, {})
    can_hold_sound = not place.basename.lower().endswith((".gif", *TIFF_EXTENSIONS))
    has_sound = arguments.audio and bool(video.info.audio) and can_hold_sound
    # The library's errors advise arguments of Python, for which the command has options.
    try:
        if arguments.copy:
            copy_frames(place, video._video, frames, audio=has_sound, overwrite=arguments.overwrite)
            summary = f"{len(frames)} in all."
        else:
            summary = _encode(place, video, frames, has_sound, arguments)
    except FileExistsError as error:
        raise FileExistsError(str(error).replace("overwrite=True", "--overwrite")) from None
    except TooFast as error:
        raise ValueError(f"{error.problem}. Write .mp4, or pass --fps {error.fps}.") from None
    except NoExactCopy as error:
        raise ValueError(
            f"{video._video.name} cannot be cut exactly with --copy: {error}. Use --lossless, which keeps "
            "every bit of the frames by encoding them again."
        ) from None
    except NoSound as error:
        raise ValueError(f"{error} Pass --no-audio for the frames alone.") from None
    if not has_sound:
        summary += " It has no sound."
    print(f"{place}: {frame_ranges(frames)}, {summary}")
    return DecodeWarning not in warning_categories


def _record_warnings() -> list[type[Warning]]:
    """Give a list to which the category of each later warning is added as it is shown.

    The command's `main` undoes this when it ends.
    """
    categories = []
    show_warning = warnings.showwarning

    def record_and_show(message: Warning | str, category: type[Warning], *where: object) -> None:
        categories.append(category)
        show_warning(message, category, "", 0)

    warnings.showwarning = record_and_show  # type: ignore[assignment]
    return categories


def _encode(
    place: Place, video: VideoArray, frames: range, has_sound: bool, arguments: argparse.Namespace
) -> str:
    """Write the frames by encoding them again, and give a summary to print."""
    name = printable(place.basename)
    request = checked_request(name, codec=None, crf=None, lossless=arguments.lossless, gop=None)
    array, remark = _writable_array(video, frames, request)
    rows: slice | Ints = slice(frames.start, frames.stop)
    audio: bool | SoundRange = has_sound
    if arguments.fps is not None:
        rows, sound_range = _at_even_rate(video, frames, arguments.fps)
        audio = sound_range if has_sound else False
    source = frame_source(array[rows])
    destination = Destination(place, overwrite=arguments.overwrite, progress=True)
    write(destination, source, request, fps=arguments.fps, times=None, audio=audio)
    return f"{len(source.frames)} in all.{remark}"


def _at_even_rate(video: VideoArray, frames: range, fps: float) -> tuple[Ints, SoundRange]:
    """Drop or repeat some of the frames, so that at `fps` they last as long as they did.

    Gives the number of the frame that is on screen at each step, and the range of sound that goes with them.
    """
    if not 0 < fps <= MOST_FPS:
        raise ValueError(f"--fps must be above 0 and at most {MOST_FPS}, not {fps}")
    sound_range = SoundRange.of(video._video, frames)
    count = max(1, round(sound_range.duration_seconds * fps))
    times = sound_range.start_seconds + np.arange(count) / fps
    numbers = np.minimum(video.frame_at(times), frames[-1])
    return numbers, sound_range._replace(duration_seconds=min(sound_range.duration_seconds, count / fps))


def _writable_array(video: VideoArray, frames: range, request: WriteRequest) -> tuple[Any, str]:
    """The whole video as a dask array whose dtype suits the request, and any remark to print about that."""
    if request.container == TIFF and video.dtype.name not in ("uint8", "uint16"):
        return video.to_dask(), ""
    if request.lossless:
        return _with_every_bit(video), ""
    return _in_8_bits(video, frames)


def _in_8_bits(video: VideoArray, frames: range) -> tuple[Any, str]:
    """The video as a dask array of 8 bits, and a sentence if its levels were scaled to suit `frames`."""
    deep = _in_format(video, camera_format(video._video))
    if deep.dtype.name in ("bool", "uint8"):
        return deep, ""
    sampled = np.unique(np.linspace(frames[0], frames[-1], SAMPLED_FRAMES).astype(int)).tolist()
    (low, high), is_scaled = shown_levels(video._video, [deep[frame].compute() for frame in sampled])
    if not is_scaled:
        return _in_format(video, "gray" if video.ndim == 3 else "rgb24"), ""
    remedy = "; --lossless keeps them" if deep.dtype == np.uint16 else ""
    return to_8_bits(deep, low, high), f" Levels {low:g} to {high:g} are scaled to black and white{remedy}."


def _in_format(video: VideoArray, format: str | None) -> Any:
    """The video as a dask array, opened again with this `format` unless that is None."""
    if not format:
        return video.to_dask()
    from videoarray._views.frame_array import array_of  # dask.array takes long to import

    options = video._video.options
    options = replace(options, pixels=replace(options.pixels, format=format))
    return array_of(Read.of(Video(video._places, options)))


def _with_every_bit(video: VideoArray) -> Any:
    """The video as a dask array that keeps the depth and the alpha of every segment."""
    is_deep = has_alpha = False
    for index in video._video.indexes:
        bits, segment_has_alpha = _depth_and_alpha(index.header)
        if not bits or bits > 16:
            raise ValueError(
                "--lossless keeps unsigned integers of up to 16 bits, but this video has others."
            )
        is_deep |= bits > 8
        has_alpha |= segment_has_alpha
    if has_alpha:
        return _in_format(video, "rgba64" if is_deep else "rgba")
    is_colour = video.ndim == 4
    return _in_format(video, "rgb48" if is_deep and is_colour else None)


def _depth_and_alpha(header: Header) -> tuple[int | None, bool]:
    """The bits of a stream's values, or None unless they are unsigned integers, and whether it has alpha."""
    if header.is_of_images:
        shape, dtype = layout_of(header)
        bits = 8 * dtype.itemsize if dtype.kind in "bu" else None
        return bits, shape[2:] == (4,)
    stored = av.VideoFormat(header.pixel_format)
    has_alpha = any(component.is_alpha for component in stored.components) or stored.has_palette
    bits = None if "f16" in stored.name else max(component.bits for component in stored.components)
    return bits, has_alpha or alpha.is_hidden_in(header)


def _chosen_frames(video: VideoArray, arguments: argparse.Namespace) -> range:
    """The frames that ``--seconds`` or ``--frames`` names, or else all.

    Raises ValueError if there are none.
    """
    if arguments.seconds:
        frames = _frames_by_seconds(video, arguments.seconds)
    else:
        frames = _frames_by_number(video, arguments.frames or ":")
    if not frames:
        raise ValueError(
            f"that holds no frame: the video has {len(video)}, in {video.info.duration_seconds:g} s"
        )
    return frames


def _parse_range(text: str, number_type: type) -> tuple[Any, Any]:
    """Parse ``A:B`` as two ints or floats. An end that is left out is None."""
    try:
        ends = [number_type(end) if end else None for end in text.split(":")]
    except ValueError:
        ends = []
    has_nan = any(end != end for end in ends)
    if len(ends) != 2 or has_nan:
        numbers = "whole numbers" if number_type is int else "numbers"
        raise ValueError(f"a range must be A:B, A: or :B, with {numbers}, not {text!r}")
    start, stop = ends
    return start, stop


def _frames_by_number(video: VideoArray, text: str) -> range:
    start, stop = _parse_range(text, int)
    if any(end is not None and abs(end) > len(video) for end in (start, stop)):
        length = counted(len(video), "frame")
        raise ValueError(f"--frames {text} reaches outside the video, which has {length}")
    return range(len(video))[start:stop]


def _frames_by_seconds(video: VideoArray, text: str) -> range:
    """The frames from A on and before B, but for the clock's rounding. Negative times count from the end."""
    start, stop = _parse_range(text, float)
    if start is None:
        start = 0
    elif start < 0:
        start += video.info.duration_seconds
    if stop is None:
        stop = np.inf
    elif stop < 0:
        stop += video.info.duration_seconds
    latest_times = video.times + video._video.clock.rounding / 2 + ARITHMETIC_SECONDS
    return range(latest_times.searchsorted(start), latest_times.searchsorted(stop))
