"""The ``videoarray`` command."""

import argparse
import json
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn, get_args

from dask.utils import format_bytes

from videoarray._apps import checking
from videoarray._apps.clip import clip
from videoarray._apps.demo import demo
from videoarray._array import VideoArray
from videoarray._io import urls
from videoarray._io.finding import find_files
from videoarray._io.place import Place
from videoarray._model.errors import DecodeWarning, VideoError
from videoarray._model.options import FORMATS, Fit
from videoarray._model.wording import error_text, frame_ranges, printable
from videoarray._reading import passes
from videoarray._reading.opened_video import Video
from videoarray._runtime.limits import limit
from videoarray._sample import sample_video
from videoarray._scanning import reuse
from videoarray._scanning.images import are_single_images
from videoarray._stores import saved_index, user_cache
from videoarray._views.card import facts

SOUND, DAMAGED, UNREADABLE, INTERRUPTED = 0, 1, 2, 130
VIDEO_HELP = "a file, a URL, a glob, or a folder of segments or of images"
FAILURES = (VideoError, OSError, ValueError, ImportError, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = _warned
        try:
            return int(arguments.run(arguments))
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
    print(f"error: {kind}{urls.scrubbed(error_text(error))}", file=sys.stderr)
    return UNREADABLE


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors, which may quote arguments, show no secret or control character."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        given = sys.argv[1:] if args is None else args
        self._urls = [found[0] for text in given if (found := re.search(r"(?s)\w+://.*", text))]
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        super().error(printable(urls.scrubbed(message, self._urls)))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "videoarray",
        description="Any video file as a lazy, frame-exact array.",
        epilog="Exit status: 0 no damage found, 1 damaged, 2 unreadable or misused.",
    )
    parser.add_argument("--version", action="version", version=version("videoarray"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, summary: str, **videos: Any) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(run=run)
        sub.add_argument("video", metavar="VIDEO", help=VIDEO_HELP, **videos)
        if name != "index":
            sub.add_argument(
                "--recover", action="store_true", help="leave out unreadable segments at the end"
            )
        return sub

    sub = command("demo", _demo, "compute motion per frame and save a contact sheet", nargs="?")
    sub.add_argument(
        "-o", "--output", type=Path, default="videoarray-demo.png", metavar="PNG", help="default: %(default)s"
    )
    sub = command("info", _info, "describe a video")
    sub.add_argument("--json", action="store_true", help="print one JSON object")
    sub = command("check", _check, "decode everything and report damage", nargs="+")
    sub.add_argument("--json", action="store_true", help="print a JSON list, one object a video")
    sub = command("clip", _clip, "write exactly some frames, with their sound, as a new video")
    sub.add_argument("output", metavar="OUT", help="a path or URL; its extension picks the container")
    which = sub.add_mutually_exclusive_group()
    which.add_argument("--frames", metavar="A:B", help="from frame A up to, but without, frame B")
    which.add_argument("--seconds", metavar="A:B", help="the frames whose times are from A on and before B")
    _add_size(sub)
    sub.add_argument("--fps", type=float, help="drop or repeat frames for an even rate; the length stays")
    sub.add_argument("--lossless", action="store_true", help="keep every bit of the decoded frames")
    sub.add_argument("--copy", action="store_true", help="cut without encoding again, to .mp4 or .mov")
    sub.add_argument("--no-audio", dest="audio", action="store_false", help="leave out the sound")
    sub.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")
    sub = command("index", _index, "save the index beside each video", nargs="+")
    sub.add_argument(
        "-o", "--output", metavar="PLACE", help="save it here instead; a folder for several videos"
    )
    sub = command("cache", _cache, "fill a frame cache, or list or clear the user's cache folder", nargs="?")
    sub.add_argument(
        "store", metavar="STORE", nargs="?", help="a path or URL; by default the user's cache folder"
    )
    sub.add_argument("--format", choices=FORMATS[1:])
    _add_size(sub)
    sub.add_argument("--stream", type=int)
    sub.add_argument("--no-rotate", dest="rotate", action="store_false")
    sub.add_argument("--list", action="store_true", help="list what the user's cache folder holds")
    sub.add_argument("--clear", action="store_true", help="delete the frames and indexes in it")
    return parser


def _add_size(sub: argparse.ArgumentParser) -> None:
    for name in ("--height", "--width"):
        sub.add_argument(name, type=int, help="of the result; one alone keeps the proportions")
    sub.add_argument("--fit", choices=get_args(Fit), default="stretch", help="with both sides")


def _clip(arguments: argparse.Namespace) -> int:
    return SOUND if clip(arguments) else DAMAGED


def _demo(arguments: argparse.Namespace) -> int:
    source = sample_video() if arguments.video is None else arguments.video
    return SOUND if demo(source, arguments.output, arguments.recover) else DAMAGED


def _info(arguments: argparse.Namespace) -> int:
    video = VideoArray(arguments.video, recover=arguments.recover)._video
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
        results.append(result := checking.checked(source, arguments.recover, _failed))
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
            video = VideoArray(place.url)._video
            stream, home = video.checksummed[0], saved_index.sidecar(place)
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
        for name in ("format", "height", "width", "fit", "stream", "rotate", "recover")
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
