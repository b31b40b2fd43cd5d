"""The ``videoarray`` command."""

import argparse
import json
import sys
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dask.utils import format_bytes

from videoarray._apps.demo import demo
from videoarray._array import VideoArray
from videoarray._reading import indexes, passes
from videoarray._sample import sample_video
from videoarray._storage import saved_index, user_cache
from videoarray._storage.place import Place
from videoarray._storage.segments import find_segments
from videoarray._values.errors import DecodeWarning, VideoError
from videoarray._values.limits import limit
from videoarray._values.options import FORMATS
from videoarray._values.text import frame_ranges, printable
from videoarray._views.card import facts

SOUND, DAMAGED, UNREADABLE, INTERRUPTED = 0, 1, 2, 130
FAILURES = (VideoError, OSError, ValueError, ImportError, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            f"warning: {printable(message)}", file=sys.stderr
        )
        try:
            return int(arguments.run(arguments))
        except FAILURES as error:
            return _failed(error)
        except KeyboardInterrupt:
            return INTERRUPTED


def _failed(error: Exception) -> int:
    print(f"error: {printable(error)}", file=sys.stderr)
    return UNREADABLE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "videoarray",
        description="Any video file as a lazy, frame-exact array.",
        epilog="Exit status: 0 sound, 1 damaged, 2 unreadable or misused.",
    )
    parser.add_argument("--version", action="version", version=version("videoarray"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, summary: str, **videos: Any) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(run=run)
        sub.add_argument(
            "video", metavar="VIDEO", help="a file, a URL, a glob or a folder of segments", **videos
        )
        return sub

    sub = command("demo", _demo, "compute motion per frame and save a contact sheet", nargs="?")
    sub.add_argument("-o", "--output", type=Path, default=Path("videoarray-demo.png"), metavar="PNG")
    command("info", _info, "describe a video").add_argument("--json", action="store_true")
    command("check", _check, "decode everything and report damage", nargs="+").add_argument(
        "--json", action="store_true"
    )
    sub = command("index", _index, "save the index beside each video", nargs="+")
    sub.add_argument(
        "-o", "--output", metavar="PLACE", help="save it here instead; a folder for several videos"
    )
    sub = command("cache", _cache, "fill a frame cache, or list or clear the user's cache folder", nargs="?")
    sub.add_argument(
        "store", metavar="STORE", nargs="?", help="a path or URL; by default the user's cache folder"
    )
    sub.add_argument("--format", choices=FORMATS[1:])
    sub.add_argument("--height", type=int)
    sub.add_argument("--width", type=int)
    sub.add_argument("--stream", type=int)
    sub.add_argument("--no-rotate", dest="rotate", action="store_false")
    sub.add_argument("--list", action="store_true", help="list what the user's cache folder holds")
    sub.add_argument("--clear", action="store_true", help="delete the frames and indexes in it")
    return parser


def _demo(arguments: argparse.Namespace) -> int:
    demo(arguments.video or sample_video(), arguments.output)
    return SOUND


def _info(arguments: argparse.Namespace) -> int:
    array = VideoArray(arguments.video)
    video, info = array._video, array.info
    if arguments.json:
        described = {
            "source": video.name,
            "frames": len(array),
            "shape": array.shape,
            "dtype": array.dtype.name,
        }
        described |= {
            "fps": array.fps,
            **asdict(info),
            "sample_aspect_ratio": float(info.sample_aspect_ratio),
        }
        print(json.dumps({**described, "keyframes": array.keyframes.tolist()}))
    else:
        print(video.name)
        for name, value in (
            *facts(video).items(),
            *((f"tag {key}", value) for key, value in info.tags.items()),
        ):
            print(f"  {printable(name):<10} {printable(value)}")
    return DAMAGED if any(index.header.cut_short for index in video.indexes) else SOUND


def _check(arguments: argparse.Namespace) -> int:
    warnings.simplefilter("ignore", DecodeWarning)  # the report says it all
    results, status = [], SOUND
    for source in arguments.video:
        result: dict[str, Any] = {"source": source if Path(source).exists() else Place.parse(source, {}).name}
        try:
            array = VideoArray(source)
            report = array.check()
        except FAILURES as error:
            status = _failed(error)
            results.append(result | {"status": "unreadable", "ok": False, "error": str(error)})
            continue
        status = max(status, SOUND if report.ok else DAMAGED)
        result |= {"status": "sound" if report.ok else "damaged", "ok": report.ok, "frames": len(array)}
        result |= {name: getattr(report, name).tolist() for name in ("damaged", "missing", "gaps")}
        results.append(result | {"findings": report.findings})
        if not arguments.json:
            print(f"{printable(result['source'])}: {len(array)} frames, {report}", flush=True)
    if arguments.json:
        print(json.dumps(results))
    return status


def _index(arguments: argparse.Namespace) -> int:
    places, status = find_segments(arguments.video, {}), SOUND
    for place in places:
        try:
            video = VideoArray(place.url)._video
            source, index = video.reader.segments[0].source, video.indexes[0]
            home = saved_index.sidecar(source)
            if arguments.output:
                home = indexes.place_in(
                    Place.parse(arguments.output, {}), source, None, several=len(places) > 1
                )
            indexes.save(home, source, None, index)
            print(f"{home}: {len(index)} frames, {len(index.keyframes)} keyframes")
            status = max(status, DAMAGED if index.header.cut_short else SOUND)
        except FAILURES as error:
            status = _failed(error)
    return status


def _cache(arguments: argparse.Namespace) -> int:
    if bool(arguments.video) + arguments.list + arguments.clear != 1:
        raise ValueError("give one of VIDEO [STORE], --list and --clear")
    if not arguments.video:
        entries = user_cache.entries()
        if arguments.clear:
            user_cache.clear()
        for entry in entries if arguments.list else ():
            print(
                f"{entry.kind:<8} {format_bytes(entry.size_bytes):>11}  {printable(entry.source or entry.path)}"
            )
        size = format_bytes(sum(entry.size_bytes for entry in entries))
        print(
            f"{'Deleted ' * arguments.clear}{size} in {user_cache.folder()} (limit {format_bytes(limit('disk-cache'))})"
        )
        return SOUND
    options = {name: getattr(arguments, name) for name in ("format", "height", "width", "stream", "rotate")}
    video = VideoArray(arguments.video, frame_cache=arguments.store or True, **options)._video
    size = video.shape[0] * video.reader.frame_bytes
    if not arguments.store and size > limit("disk-cache"):
        raise ValueError(
            f"{video.name} takes {format_bytes(size)}, over the limit videoarray.disk-cache. Give a STORE."
        )
    absent, damaged = passes.fill_cache(video)
    assert video.reader.cache is not None
    print(
        f"{video.reader.cache.place}: {video.shape[0] - absent - len(damaged)} of {video.shape[0]} frames cached"
    )
    if len(damaged):
        print(f"Damage in {frame_ranges(damaged)}: left out.")
    return UNREADABLE if absent > 0 else DAMAGED if len(damaged) else SOUND
