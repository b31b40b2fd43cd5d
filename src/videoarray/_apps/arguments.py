"""The arguments of the ``videoarray`` command, and its help, from which the manual's page is made."""

import argparse
import re
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn, get_args

from videoarray._io import urls
from videoarray._model.options import FORMATS, Fit
from videoarray._model.wording import printable

VIDEO_HELP = "a file, a URL, a quoted glob, or a folder of segments or of images"
ABOUT = """Any video file as a lazy, frame-exact array. The exit status is 0 if no damage was found, 1 for
damage, 2 for an unreadable video or a misuse, and 130 after Ctrl-C. With several videos it is the worst.
Results go to stdout, and all else to stderr."""
# For each command, its summary and the rest of its description.
COMMANDS = {
    "demo": ("compute motion per frame and save a contact sheet", "Without a VIDEO it uses the sample."),
    "info": (
        "describe a video",
        """It decodes next to nothing, so the only damage that it sees is a file that is cut short. The JSON
        object has ``source``, ``segments``, ``frames``, ``shape``, ``dtype``, ``fps``, ``keyframes`` and the
        fields of ``VideoArray.info``, with ``crop`` as ``[[top, bottom], [left, right]]``.""",
    ),
    "check": (
        "decode everything and report damage",
        """Each VIDEO is checked on its own. A folder's frames are numbered through the whole recording, and
        files that are no one recording are checked apart. Each JSON object has ``source``, ``status`` (sound,
        damaged or unreadable) and ``ok``. It then has ``frames``, ``damaged``, ``missing``, ``gaps`` and
        ``findings``; or ``error`` if the video is unreadable; or ``apart``, with the reason why its files
        were checked apart. ``files`` lists such an object for each file, or for each damaged image.""",
    ),
    "clip": (
        "write exactly some frames, with their sound, as a new video",
        """Either end of a range may be left out, and a negative one counts from the end, as in
        ``--seconds=-2:``. HDR keeps 10 bits and its tags. Other deep footage gets 8 bits. Dim footage
        is brightened, as judged from 32 frames. ``--lossless`` keeps alpha and up to 16 bits, and a
        ``.tif`` keeps any dtype. A file from ``--copy`` has all tracks of sound. It still holds the frames
        back to the keyframe, hidden, and some readers show them.""",
    ),
    "index": (
        "save the index beside each video",
        "Whoever opens the video later then needs no scan. Pass a PLACE of your own to VideoArray as index.",
    ),
    "cache": (
        "fill a frame cache, or list or clear the user's cache folder",
        """A cache serves only reads with the same options. A second run does only the frames that are absent.
        Damaged frames are left out.""",
    ),
}


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors, which may quote arguments, show no secret or control character."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Note the URLs among the arguments, so that `error` can hide their secrets, and parse as usual."""
        texts = sys.argv[1:] if args is None else args
        matches = [re.search(r"(?s)\w+://.*", text) for text in texts]
        self._urls = [match.group() for match in matches if match]
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        super().error(printable(urls.scrubbed(message, self._urls)))


def parser() -> argparse.ArgumentParser:
    """Build the parser of the command and all its subcommands."""
    main = _Parser("videoarray", description=_on_one_line(ABOUT))
    main.add_argument("--version", action="version", version=version("videoarray"))
    commands = main.add_subparsers(dest="command", required=True, metavar="COMMAND")

    demo = _add_command(commands, "demo", video_count="?")
    demo.add_argument(
        "-o",
        "--output",
        type=Path,
        default="videoarray-demo.png",
        metavar="PNG",
        help="by default videoarray-demo.png",
    )
    info = _add_command(commands, "info")
    info.add_argument("--json", action="store_true", help="print one JSON object")
    check = _add_command(commands, "check", video_count="+")
    check.add_argument("--json", action="store_true", help="print a JSON list, one object a video")
    _add_clip_arguments(_add_command(commands, "clip"))
    index = _add_command(commands, "index", video_count="+")
    index.add_argument(
        "-o", "--output", metavar="PLACE", help="save it here instead; a folder for several videos"
    )
    _add_cache_arguments(_add_command(commands, "cache", video_count="?"))
    return main


def _on_one_line(text: str) -> str:
    return " ".join(text.split())


def _add_command(commands: Any, name: str, video_count: str | None = None) -> argparse.ArgumentParser:
    """Add a subcommand with the arguments that most have in common. `video_count` is argparse's ``nargs``."""
    summary, details = COMMANDS[name]
    description = f"{summary[0].upper()}{summary[1:]}. {_on_one_line(details)}"
    command: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=description)
    command.add_argument("video", metavar="VIDEO", help=VIDEO_HELP, nargs=video_count)
    if name != "index":
        command.add_argument(
            "--recover", action="store_true", help="leave out unreadable segments at the end"
        )
        command.add_argument(
            "--plane", type=_parse_plane, metavar="C=0,Z=3", help="of a TIFF that has other axes besides time"
        )
    return command


def _add_clip_arguments(clip: argparse.ArgumentParser) -> None:
    clip.add_argument("output", metavar="OUT", help="a path or URL; its extension picks the container")
    ranges = clip.add_mutually_exclusive_group()
    ranges.add_argument("--frames", metavar="A:B", help="from frame A up to, but without, frame B")
    ranges.add_argument("--seconds", metavar="A:B", help="the frames whose times are from A on and before B")
    _add_size_arguments(clip)
    clip.add_argument("--fps", type=float, help="drop or repeat frames for an even rate; the length stays")
    clip.add_argument("--lossless", action="store_true", help="keep every bit of the decoded frames")
    clip.add_argument("--copy", action="store_true", help="cut without encoding again, to .mp4 or .mov")
    clip.add_argument("--no-audio", dest="audio", action="store_false", help="leave out the sound")
    clip.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")


def _add_cache_arguments(cache: argparse.ArgumentParser) -> None:
    cache.add_argument(
        "store", metavar="STORE", nargs="?", help="a path or URL; by default the user's cache folder"
    )
    cache.add_argument("--format", choices=FORMATS[1:], help="as for VideoArray")
    _add_size_arguments(cache)
    cache.add_argument("--stream", type=int, help="which video stream, from 0")
    cache.add_argument("--no-rotate", dest="rotate", action="store_false", help="keep frames as stored")
    cache.add_argument("--list", action="store_true", help="list what the user's cache folder holds")
    cache.add_argument("--clear", action="store_true", help="delete the frames and indexes in it")


def _add_size_arguments(command: argparse.ArgumentParser) -> None:
    for name in ("--height", "--width"):
        command.add_argument(name, type=int, help="of the result; one alone keeps the proportions")
    command.add_argument("--fit", choices=get_args(Fit), default="stretch", help="with both sides")


def _parse_plane(text: str) -> dict[str, int | str]:
    """Parse ``C=0,Z=time`` as ``{"C": 0, "Z": "time"}``."""
    plane: dict[str, int | str] = {}
    for pair in text.split(","):
        match = re.fullmatch(r"\s*(\w+)\s*=\s*(\d+|time)\s*", pair)
        if not match:
            raise argparse.ArgumentTypeError(f"give a number for each axis, as in C=0,Z=3, not {text!r}")
        axis, value = match.groups()
        plane[axis] = int(value) if value.isdecimal() else value
    return plane


def as_arguments(message: str) -> str:
    """Reword a message of the library for the command: each ``plane={"C": 0}`` becomes ``--plane C=0``."""

    def as_option(match: re.Match[str]) -> str:
        items = re.sub(r'[" ]', "", match.group(1))
        return "--plane " + items.replace(":", "=")

    return re.sub(r"plane=\{(.*?)\}", as_option, message)
