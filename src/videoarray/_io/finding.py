"""Turn what the user passed as a source into a list of files."""

import errno
import glob
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from videoarray._io.place import Place
from videoarray._model.options import PathLike

Sources = PathLike | Iterable[PathLike]
VIDEO_EXTENSIONS = tuple(
    ".264 .265 .3gp .asf .avi .dv .flv .h264 .h265 .hevc .ivf .m2ts .m2v .m4v .mj2 .mjpeg .mjpg "  # noqa: SIM905
    ".mkv .mov .mp4 .mpeg .mpg .mts .mxf .nut .ogv .rm .ts .vob .webm .wmv .y4m".split()
)


def find_segments(source: Sources, storage_options: Mapping[str, Any]) -> list[Place]:
    if isinstance(source, bytes | bytearray | memoryview) or hasattr(source, "read"):
        raise TypeError(
            "A video is opened by its path or URL, since each thread and worker reads it for itself. "
            "For bytes or an open file, write them to a file, or to memory with "
            "fsspec.filesystem('memory').pipe('/clip.mp4', data) and open 'memory://clip.mp4'."
        )
    one = isinstance(source, str | os.PathLike) or not isinstance(source, Iterable)
    items: list[Any] = [source] if one else list(source)  # type: ignore[arg-type]
    if not items:
        raise FileNotFoundError("the list of videos is empty")
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise TypeError(f"source must be a path, a URL or a list of them, not {type(item).__name__}")
        if not os.fspath(item):
            raise FileNotFoundError("the path of the video is empty")
    return [found for item in items for found in _expand(Place.parse(os.fsdecode(item), storage_options))]


def _expand(place: Place) -> list[Place]:
    found = _expand_local(place) if place.local else _expand_remote(place)
    if not found:
        problem = "No video file in this folder or matching this pattern"
        raise FileNotFoundError(errno.ENOENT, problem, place.name)
    return sorted(found, key=_natural_key)


def _expand_local(place: Place) -> list[Place]:
    if os.path.isdir(place.url):
        names = filter(_is_video, os.listdir(place.url))
        return [place / name for name in names if os.path.isfile((place / name).url)]
    if os.path.lexists(place.url) or not glob.has_magic(place.url):
        return [place]
    root = os.path.dirname(place.url)
    while not os.path.isdir(root):  # brackets in the name of an existing folder are no pattern
        root = os.path.dirname(root)
    matches = glob.glob(os.path.relpath(place.url, root), root_dir=root, recursive=True)
    paths = [path for match in matches if os.path.isfile(path := os.path.join(root, match))]
    return [Place(path, True) for path in _prefer_videos(paths)]


def _expand_remote(place: Place) -> list[Place]:
    filesystem, path = place.connect()
    web = re.search(r"https?://", place.url.split("::")[-1]) and path.startswith("http")
    pattern = "*" in path.split("?")[0] if web else glob.has_magic(path)
    may_be_folder = not web and not _is_video(path)
    if pattern and not place.retry(lambda: filesystem.isfile(path)):
        matches = place.retry(lambda: filesystem.glob(path, detail=True))
        paths = _prefer_videos([name for name, info in matches.items() if info["type"] == "file"])
    elif place.name.endswith("/") or (may_be_folder and place.retry(lambda: filesystem.isdir(path))):
        paths = list(filter(_is_video, place.retry(lambda: filesystem.ls(path, detail=False))))
    else:
        return [place]
    return [_sibling(place, found) for found in paths]


def _sibling(place: Place, path: str) -> Place:
    protocol = place.url.split("://")[0].rsplit("::")[-1]
    if protocol in ("ftp", "sftp", "ssh", "smb", "hdfs", "webhdfs"):  # their paths leave out the host
        return place.edited(lambda old: old.split("/")[0] + path)
    return place.edited(lambda _: path.split("://")[-1])


def _prefer_videos(paths: list[str]) -> list[str]:
    """The videos among the paths, if there are any: a pattern like ``rig/*`` also matches a CSV of times."""
    return list(filter(_is_video, paths)) or paths


def _is_video(path: str) -> bool:
    return path.lower().endswith(VIDEO_EXTENSIONS) and not os.path.basename(path).startswith(".")


def _natural_key(place: Place) -> tuple[list[Any], str]:
    pieces = re.split(r"(\d+)", place.name)
    return [int(piece) if i % 2 else piece.casefold() for i, piece in enumerate(pieces)], place.name
