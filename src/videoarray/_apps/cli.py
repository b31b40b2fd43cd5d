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
from videoarray._model.wording import error_text, frame_ranges, printable
from videoarray._reading import passes
from videoarray._reading.opened_video import Video
from videoarray._runtime.limits import limit
from videoarray._sample import sample_video
from videoarray._scanning import reuse
from videoarray._scanning.images import are_single_images
from videoarray._stores import saved_index, user_cache
from videoarray._video_sets.sources import checked_options
from videoarray._views.card import facts

SOUND, DAMAGED, UNREADABLE, INTERRUPTED = 0, 1, 2, 130
FAILURES = (VideoError, OSError, ValueError, ImportError, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = _warned
        try:
            runs = {
                "demo": _demo,
                "info": _info,
                "check": _check,
                "clip": _clip,
                "index": _index,
                "cache": _cache,
            }
            return runs[arguments.command](arguments)
        except Exception as error:
            return _failed(error)
        except KeyboardInterrupt:
            return INTERRUPTED


def _warned(message: Warning | str, *where: object, **more: object) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)


def _failed(error: Exception) -> int:
    """Print an error, even a bug in the library, since Python's own exit status would mean "damaged"."""
    if not isinstance(error, FAILURES):
        traceback.print_tb(error.__traceback__)
    kind = "" if isinstance(error, FAILURES) else f"{type(error).__name__}: "
    print(f"error: {kind}{as_arguments(urls.scrubbed(error_text(error)))}", file=sys.stderr)
    return UNREADABLE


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
        print(json.dumps(_described(video)))
    else:
        print(video.name)
        for name, value in facts(video).items():
            print(f"  {name:<10} {printable(value)}")
        for row, (key, value) in enumerate(video.info.tags.items()):
            print(f"  {'' if row else 'tags':<10} {printable(key)}: {printable(value)}")
    return DAMAGED if video.cut_short else SOUND


def _described(video: Video) -> dict[str, Any]:
    return {
        "source": video.places[0].name,
        "segments": [place.name for place in video.places],
        "frames": video.shape[0],
        "shape": video.shape,
        "dtype": video.dtype.name,
        "fps": video.fps,
        **asdict(video.info),
        "sample_aspect_ratio": float(video.info.sample_aspect_ratio),
        "audio": video.audio and video.audio._asdict(),
        "crop": [[axis.start, axis.stop] for axis in video.info.crop],
        "keyframes": video.keyframes.tolist(),
    }


def _check(arguments: argparse.Namespace) -> int:
    warnings.simplefilter("ignore", DecodeWarning)  # the report says it all
    results = []
    for source in arguments.video:
        results.append(result := checking.checked(source, _reading_options(arguments), _failed))
        if not arguments.json:
            print(
                *checking.lines(result),
                sep="\n",
                end="\n" * (result["status"] != "unreadable" or "files" in result),
                flush=True,
            )
    if arguments.json:
        print(json.dumps(results))
    return max(checking.STATUSES.index(result["status"]) for result in results)


def _index(arguments: argparse.Namespace) -> int:
    places, status = [], SOUND
    for source in arguments.video:
        try:
            files = find_files(source, {})
            if are_single_images(files):
                print(f"{urls.scrubbed(printable(source))}: single images need no index")
            else:
                places += files
        except FAILURES as error:
            status = _failed(error)
    for place in places:
        try:
            stream = reuse.with_checksums(
                reuse.open_stream(place, checked_options("index", {}), False, SAMPLE_BYTES)
            )
            home = saved_index.sidecar(place)
            if arguments.output:
                home = reuse.place_in(
                    Place.parse(arguments.output, {}),
                    stream.source,
                    None,
                    max(len(places), len(arguments.video)) > 1,
                )
            reuse.save(home, stream, None)
            index = stream.index
            print(f"{home}: {len(index)} frames, {len(index.keyframes)} keyframes")
            status = max(status, DAMAGED if index.header.cut_short else SOUND)
        except FAILURES as error:
            status = _failed(error)
    return status


def _cache(arguments: argparse.Namespace) -> int:
    if bool(arguments.video) + arguments.list + arguments.clear != 1:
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
    options = {
        name: getattr(arguments, name)
        for name in ("format", "height", "width", "fit", "stream", "rotate", "recover", "plane")
    }
    video = VideoArray(arguments.video, frame_cache=arguments.store or True, **options)._video
    size = video.shape[0] * video.frame_bytes
    if not arguments.store and size > limit("disk-cache"):
        raise ValueError(
            f"{video.name} takes {format_bytes(size)}, over the limit videoarray.disk-cache. Give a STORE."
        )
    assert video.cache is not None
    absent, damaged = passes.fill_cache(video, video.cache)
    cached = video.shape[0] - absent - len(damaged)
    print(f"{video.cache.place}: {cached} of {video.shape[0]} frames cached")
    if len(damaged):
        print(f"Damage in {frame_ranges(damaged)}: left out.")
    return UNREADABLE if absent > 0 else DAMAGED if len(damaged) else SOUND
