"""The ``videoarray`` command."""

import argparse
import json
import sys
import traceback
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from dask.utils import format_bytes

from videoarray._apps import checking
from videoarray._apps.arguments import as_arguments, parser
from videoarray._apps.clip import clip
from videoarray._apps.demo import demo
from videoarray._array import VideoArray
from videoarray._io import urls
from videoarray._io.finding import find_files
from videoarray._io.place import Place
from videoarray._io.source import SAMPLE_BYTES
from videoarray._model.errors import DecodeWarning, VideoError
from videoarray._model.wording import counted, error_text, frame_ranges, printable
from videoarray._reading import passes
from videoarray._reading.opened_video import Video
from videoarray._runtime.limits import limit
from videoarray._sample import sample_video
from videoarray._scanning import reuse
from videoarray._scanning.images import are_single_images
from videoarray._stores import saved_index, user_cache
from videoarray._video_sets.sources import checked_options
from videoarray._views.card import facts

SOUND, DAMAGED, UNREADABLE, INTERRUPTED = 0, 1, 2, 130  # the exit statuses, which each subcommand returns
EXPECTED_ERRORS = (VideoError, OSError, ValueError, ImportError, MemoryError)  # any other is a bug


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or else those of the process, and give its exit status."""
    arguments = parser().parse_args(argv)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    commands = {
        "demo": _demo,
        "info": _info,
        "check": _check,
        "clip": _clip,
        "index": _index,
        "cache": _cache,
    }
    with warnings.catch_warnings():
        warnings.showwarning = _print_warning
        try:
            return commands[arguments.command](arguments)
        except Exception as error:  # even a bug, since Python's own exit status would mean "damaged"
            _print_error(error)
            return UNREADABLE
        except KeyboardInterrupt:
            return INTERRUPTED


def _print_warning(message: Warning | str, *where: object, **more: object) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)


def _print_error(error: Exception) -> None:
    """Print an error without its secrets. An unexpected one also gets its traceback and its type."""
    prefix = ""
    if not isinstance(error, EXPECTED_ERRORS):
        traceback.print_tb(error.__traceback__)
        prefix = f"{type(error).__name__}: "
    message = as_arguments(urls.scrubbed(error_text(error)))
    print(f"error: {prefix}{message}", file=sys.stderr)


def _reading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"recover": arguments.recover, "plane": arguments.plane}


def _clip(arguments: argparse.Namespace) -> int:
    return SOUND if clip(arguments) else DAMAGED


def _demo(arguments: argparse.Namespace) -> int:
    source = sample_video() if arguments.video is None else arguments.video
    return SOUND if demo(source, arguments.output, _reading_options(arguments)) else DAMAGED


def _info(arguments: argparse.Namespace) -> int:
    video = VideoArray(arguments.video, **_reading_options(arguments))._video
    if arguments.json:
        print(json.dumps(_json_facts(video)))
    else:
        print(video.name)
        for name, value in facts(video).items():
            print(f"  {name:<10} {printable(value)}")
        for row, (key, value) in enumerate(video.info.tags.items()):
            heading = "tags" if row == 0 else ""
            print(f"  {heading:<10} {printable(key)}: {printable(value)}")
    return DAMAGED if video.cut_short else SOUND


def _json_facts(video: Video) -> dict[str, Any]:
    """The object that ``info --json`` prints."""
    return {
        "source": video.places[0].name,
        "segments": [place.name for place in video.places],
        "frames": video.shape[0],
        "shape": video.shape,
        "dtype": video.dtype.name,
        "fps": video.fps,
        **asdict(video.info),
        "sample_aspect_ratio": float(video.info.sample_aspect_ratio),
        "audio": video.audio._asdict() if video.audio else None,
        "crop": [[axis.start, axis.stop] for axis in video.info.crop],
        "keyframes": video.keyframes.tolist(),
    }


def _check(arguments: argparse.Namespace) -> int:
    """Check each video, print the verdicts, and give the worst status."""
    warnings.simplefilter("ignore", DecodeWarning)  # the report says it all
    verdicts = []
    for source in arguments.video:
        verdict = checking.check_source(source, _reading_options(arguments), _print_error)
        verdicts.append(verdict)
        if not arguments.json:
            for line in checking.lines(verdict):
                print(line)
            sys.stdout.flush()
    if arguments.json:
        print(json.dumps(verdicts))
    return max(checking.STATUSES.index(verdict["status"]) for verdict in verdicts)


def _index(arguments: argparse.Namespace) -> int:
    """Save the index of each file of each video. One that fails does not stop the others."""
    status = SOUND
    places = []
    for source in arguments.video:
        try:
            files = find_files(source, {})
            if are_single_images(files):
                print(f"{urls.scrubbed(printable(source))}: single images need no index")
            else:
                places += files
        except EXPECTED_ERRORS as error:
            _print_error(error)
            status = UNREADABLE
    is_one_of_several = len(places) > 1 or len(arguments.video) > 1
    for place in places:
        try:
            status = max(status, _save_index(place, arguments.output, is_one_of_several))
        except EXPECTED_ERRORS as error:
            _print_error(error)
            status = UNREADABLE
    return status


def _save_index(file: Place, output: str | None, is_one_of_several: bool) -> int:
    """Save a file's index beside it, or at `output`, which is a folder if it serves several.

    Gives the status.
    """
    stream = reuse.open_stream(file, checked_options("index", {}), False, SAMPLE_BYTES)
    stream = reuse.with_checksums(stream)
    index_place = saved_index.sidecar(file)
    if output:
        index_place = reuse.place_in(Place.parse(output, {}), stream.source, None, is_one_of_several)
    reuse.save(index_place, stream, None)
    index = stream.index
    print(f"{index_place}: {counted(len(index), 'frame')}, {counted(len(index.keyframes), 'keyframe')}")
    return DAMAGED if index.header.cut_short else SOUND


def _cache(arguments: argparse.Namespace) -> int:
    """Fill a video's frame cache, or list or clear the user's cache folder."""
    if [bool(arguments.video), arguments.list, arguments.clear].count(True) != 1:
        raise ValueError("give one of VIDEO [STORE], --list and --clear")
    if arguments.video:
        return _fill_cache(arguments)
    entries = user_cache.entries()
    total = format_bytes(sum(entry.size_bytes for entry in entries))
    summary = f"{total} in {user_cache.folder()} (limit {format_bytes(limit('disk-cache'))})"
    if arguments.clear:
        user_cache.clear()
        print(f"Deleted {summary}")
    else:
        for entry in entries:
            name = printable(entry.source or entry.path)
            print(f"{entry.kind:<8} {format_bytes(entry.size_bytes):>11}  {name}")
        print(summary)
    return SOUND


def _fill_cache(arguments: argparse.Namespace) -> int:
    """Decode the frames that a video's cache lacks, and store them."""
    options = {
        name: getattr(arguments, name)
        for name in ("format", "height", "width", "fit", "stream", "rotate", "recover", "plane")
    }
    video = VideoArray(arguments.video, frame_cache=arguments.store or True, **options)._video
    frame_count = video.shape[0]
    size_bytes = frame_count * video.frame_bytes
    if not arguments.store and size_bytes > limit("disk-cache"):
        raise ValueError(
            f"{video.name} takes {format_bytes(size_bytes)}, over the limit videoarray.disk-cache. Give a "
            "STORE."
        )
    assert video.cache is not None
    unsaved_count, damaged_frames = passes.fill_cache(video, video.cache)
    cached_count = frame_count - unsaved_count - len(damaged_frames)
    print(f"{video.cache.place}: {cached_count} of {counted(frame_count, 'frame')} cached")
    if len(damaged_frames):
        print(f"Damage in {frame_ranges(damaged_frames)}: left out.")
    if unsaved_count > 0:
        return UNREADABLE
    return DAMAGED if len(damaged_frames) else SOUND
