"""``videoarray clip``: exactly some frames of a video, as a new file."""

import argparse
import warnings
from dataclasses import replace
from typing import Any

import av
import numpy as np

from videoarray._array import VideoArray
from videoarray._audio.track import NoSound
from videoarray._decoding import alpha
from videoarray._expressions.nodes import Read
from videoarray._frame_source import frame_source
from videoarray._io.finding import TIFF_EXTENSIONS
from videoarray._io.place import Place
from videoarray._model.errors import DecodeWarning
from videoarray._model.index import Header
from videoarray._model.timeline import ARITHMETIC_SECONDS
from videoarray._model.wording import frame_ranges, printable
from videoarray._pixels.images import layout_of
from videoarray._pixels.levels import to_8_bits
from videoarray._reading.opened_video import Video
from videoarray._reading.previews import camera_format, shown_levels
from videoarray._writing.audio import Stretch
from videoarray._writing.imwrite import write
from videoarray._writing.settings import TIFF, checked_request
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
    chosen = (
        _by_seconds(video, arguments.seconds)
        if arguments.seconds
        else _by_frames(video, arguments.frames or ":")
    )
    if not chosen:
        raise ValueError(
            f"that holds no frame: the video has {len(video)}, in {video.info.duration_seconds:g} s"
        )
    shown, kinds = warnings.showwarning, []

    def note(message: Warning | str, category: type[Warning], *where: object) -> None:
        kinds.append(category)
        shown(message, category, "", 0)

    warnings.showwarning = note  # type: ignore[assignment]
    place = Place.parse(arguments.output, {})
    is_silent = place.basename.lower().endswith((".gif", *TIFF_EXTENSIONS))
    has_sound = arguments.audio and bool(video.info.audio) and not is_silent
    try:
        if arguments.copy:
            copy_frames(place, video._video, chosen, audio=has_sound, overwrite=arguments.overwrite)
            said = f"{len(chosen)} in all."
        else:
            said = _encode(place, video, chosen, has_sound, arguments)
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
    print(f"{place}: {frame_ranges(chosen)}, {said}{'' if has_sound else ' It has no sound.'}")
    return DecodeWarning not in kinds


def _encode(
    place: Place, video: VideoArray, chosen: range, has_sound: bool, arguments: argparse.Namespace
) -> str:
    """Gives what there is to say of it."""
    request = checked_request(printable(place.basename), None, None, arguments.lossless, None)
    if request.container == TIFF and video.dtype.name not in ("uint8", "uint16"):
        frames, said = video.to_dask(), ""
    else:
        frames, said = (_with_every_bit(video), "") if request.lossless else _in_8_bits(video, chosen)
    rows: Any = slice(chosen.start, chosen.stop)
    audio: bool | Stretch = has_sound
    if (fps := arguments.fps) is not None:  # the frames on screen at an even rate, so the length stays
        if not 0 < fps <= MOST_FPS:
            raise ValueError(f"--fps must be above 0 and at most {MOST_FPS}, not {fps}")
        stretch = Stretch.of(video._video, chosen)
        count = max(1, round(stretch.seconds * fps))
        rows = np.minimum(video.frame_at(stretch.start + np.arange(count) / fps), chosen[-1])
        audio = has_sound and stretch._replace(seconds=min(stretch.seconds, count / fps))
    given = frame_source(frames[rows])
    write(place, given, request, fps, None, audio, overwrite=arguments.overwrite, progress=True)
    return f"{len(given.frames)} in all.{said}"


def _in_8_bits(video: VideoArray, chosen: range) -> tuple[Any, str]:
    """The frames as a dask array, and a sentence if their levels were scaled."""
    deep = _in_format(video, camera_format(video._video))
    if deep.dtype.name in ("bool", "uint8"):
        return deep, ""
    sampled = np.unique(np.linspace(chosen[0], chosen[-1], SAMPLED_FRAMES).astype(int)).tolist()
    (low, high), is_scaled = shown_levels(video._video, [deep[frame].compute() for frame in sampled])
    if not is_scaled:
        return _in_format(video, "gray" if video.ndim == 3 else "rgb24"), ""
    remedy = "; --lossless keeps them" * (deep.dtype == np.uint16)
    return to_8_bits(deep, low, high), f" Levels {low:g} to {high:g} are scaled to black and white{remedy}."


def _in_format(video: VideoArray, format: str | None) -> Any:
    from videoarray._views.frame_array import array_of  # dask.array takes long to import

    options = video._video.options
    options = replace(options, pixels=replace(options.pixels, format=format))
    return array_of(Read.of(Video(video._places, options))) if format else video.to_dask()


def _with_every_bit(video: VideoArray) -> Any:
    """The frames as a dask array that has the depth and the alpha of every segment."""
    headers = [index.header for index in video._video.indexes]
    layouts = [_depth_and_alpha(header) for header in headers]
    if not (bits := max(depth or 99 for depth, _ in layouts)) <= 16:
        raise ValueError("--lossless keeps unsigned integers of up to 16 bits, but this video has others.")
    if any(has_alpha for _, has_alpha in layouts):
        format: str | None = "rgba64" if bits > 8 else "rgba"
    else:
        format = "rgb48" if bits > 8 and video.ndim == 4 else None
    return _in_format(video, format)


def _depth_and_alpha(header: Header) -> tuple[int | None, bool]:
    """The bits of a stream's values if they are unsigned integers, and whether it has alpha."""
    if header.is_of_images:
        shape, dtype = layout_of(header)
        return 8 * dtype.itemsize if dtype.kind in "bu" else None, shape[2:] == (4,)
    stored = av.VideoFormat(header.pixel_format)
    has_alpha = any(part.is_alpha for part in stored.components) or stored.has_palette
    bits = None if "f16" in stored.name else max(part.bits for part in stored.components)
    return bits, has_alpha or alpha.is_hidden_in(header)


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
