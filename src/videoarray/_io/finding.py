"""Turn what the user passed as a source into a list of files."""

import errno
import glob
import io
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any

from videoarray._io import orders
from videoarray._io.place import Place
from videoarray._io.remote import ranges
from videoarray._model.identity import digest_of
from videoarray._model.options import PathLike
from videoarray._runtime.log import warn_at_caller

OneSource = PathLike | bytes | bytearray | memoryview | IO[bytes]
Sources = OneSource | Iterable[OneSource]
VIDEO_EXTENSIONS = tuple(
    ".264 .265 .3gp .asf .avi .dv .flv .h264 .h265 .hevc .ivf .m2ts .m2v .m4v .mj2 .mjpeg .mjpg "  # noqa: SIM905
    ".mkv .mov .mp4 .mpeg .mpg .mts .mxf .nut .ogv .rm .ts .vob .webm .wmv .y4m".split()
)


# A folder is searched for these only if it has none of the kinds before, so a preview never joins a
# recording.
RARE_EXTENSIONS = tuple(
    ".266 .3g2 .amv .av1 .avc .bik .cine .dav .dif .divx .drc .f4v .flc .fli .gxf .h261 .h263 "  # noqa: SIM905
    ".h266 .insv .lrv .m1v .m2t .mk3d .mlv .mod .mpe .mpv .nsv .obu .ogg .ogm .qt .rmvb .roq .ser "
    ".smk .swf .tod .trp .vc1 .vvc .wtv .xvid".split()
)
ANIMATION_EXTENSIONS = (".apng", ".gif")


def find_segments(source: Sources, storage_options: Mapping[str, Any]) -> list[Place]:
    """The files of one video, with a warning if their order is doubtful."""
    found = _find(source, storage_options)
    for doubt in filter(None, [orders.alphabetical(found), *map(orders.interleaved, found)]):
        warn_at_caller(doubt, UserWarning)
    return [place for places in found for place in places]


def find_files(source: Sources, storage_options: Mapping[str, Any]) -> list[Place]:
    """The files of one video, whatever their order."""
    return [place for places in _find(source, storage_options) for place in places]


def find_videos(source: Sources, storage_options: Mapping[str, Any]) -> list[Place]:
    """Videos of every kind that stand alone. A broken link or a missing item of a list is one too."""
    return [place for places in _find(source, storage_options, apart=True) for place in places]


def _find(source: Sources, storage_options: Mapping[str, Any], apart: bool = False) -> list[list[Place]]:
    """What each item of the source stands for."""
    one = isinstance(source, str | os.PathLike) or _is_content(source) or not isinstance(source, Iterable)
    items: list[Any] = [source] if one else list(source)  # type: ignore[arg-type]
    if not items:
        raise FileNotFoundError("the list of videos is empty")
    for item in items:
        if not (isinstance(item, str | os.PathLike) or _is_content(item)):
            raise TypeError(
                f"source must be a path, a URL, bytes, an open file or a list of them, not "
                f"{type(item).__name__}"
            )
        if isinstance(item, str | os.PathLike) and not os.fspath(item):
            raise FileNotFoundError("the path of the video is empty")
    return [
        [_in_memory(item)]
        if _is_content(item)
        else _expand(Place.parse(item, storage_options), apart, len(items) > 1)
        for item in items
    ]


def _is_content(source: object) -> bool:
    return isinstance(source, bytes | bytearray | memoryview) or (
        hasattr(source, "read") and not isinstance(source, os.PathLike)
    )


def _in_memory(source: Any) -> Place:
    """All of an open file, from its start if it can seek."""
    name = getattr(source, "name", None) or getattr(source, "path", None)
    if isinstance(source, io.TextIOBase):
        raise TypeError("the file is open as text. Open it with mode 'rb'.")
    if hasattr(source, "read"):
        position = source.tell() if getattr(source, "seekable", bool)() else None
        if position is not None:
            source.seek(0)
        file, source = source, source.read()
        if position is not None:
            file.seek(position)
    digest = digest_of(data := bytes(source))
    basename = re.split(r"[/\\]", name.partition("?")[0])[-1] if isinstance(name, str) else ""
    origin = {"path": os.path.abspath(name)} if isinstance(name, str) and os.path.isfile(name) else {}
    return Place(f"bytes://{digest[:12]}/{basename}".rstrip("/"), False, origin, digest, data)


def _expand(place: Place, apart: bool, is_one_of_many: bool) -> list[Place]:
    found = _expand_local(place, apart) if place.local else _expand_remote(place, apart)
    if not found and apart and is_one_of_many:
        return [place]
    if not found:
        problem = "No video file in this folder or matching this pattern"
        raise FileNotFoundError(errno.ENOENT, problem, place.name)
    return sorted(found, key=orders.natural_key)


def _expand_local(place: Place, apart: bool) -> list[Place]:
    def is_file(path: str) -> bool:
        return os.path.isfile(path) or (apart and not os.path.exists(path))

    if os.path.isdir(place.url):
        paths = [(place / name).url for name in os.listdir(place.url)]
        return [Place(path, True) for path in _videos_among(paths, apart, is_file)]
    if os.path.lexists(place.url) or not glob.has_magic(place.url):
        return [place]
    root = os.path.dirname(place.url)
    while not os.path.isdir(root):  # brackets in the name of an existing folder are no pattern
        root = os.path.dirname(root)
    matches = glob.glob(os.path.relpath(place.url, root), root_dir=root, recursive=True)
    paths = [path for match in matches if is_file(path := os.path.join(root, match))]
    return [Place(path, True) for path in _prefer_videos(paths, apart)]


def _expand_remote(place: Place, apart: bool) -> list[Place]:
    path = place.connect()[1]
    web = re.search(r"https?://", place.url.split("::")[-1]) and path.startswith("http")
    pattern = "*" in path.split("?")[0] if web else glob.has_magic(path)

    def ask(method: str, **how: Any) -> Any:
        def afresh(filesystem: Any, path: str) -> Any:
            filesystem.invalidate_cache()
            return getattr(filesystem, method)(path, **how)

        return place.call(afresh)

    if pattern and not ask("isfile"):
        paths = _prefer_videos(
            [name for name, info in ask("glob", detail=True).items() if info["type"] == "file"], apart
        )
    elif (
        _is_web_folder(place)
        if web
        else place.name.endswith("/") or (not _videos_among([path], apart) and ask("isdir"))
    ):
        paths = _videos_among([info["name"] for info in ask("ls", detail=True)], apart)
    else:
        return [place]
    return [_sibling(place, found) for found in paths]


def _is_web_folder(place: Place) -> bool:
    """A URL that ends in a slash may also lead to a file, as an archive's download links do."""
    if not place.name.endswith("/"):
        return False
    return (
        ranges.begin(Place.parse(place.url.split("::")[-1], _by_protocol(place)), 64)
        .data.lstrip(b"\xef\xbb\xbf \t\r\n")
        .startswith(b"<")
    )


def _by_protocol(place: Place) -> Mapping[str, Any]:
    return {
        key: value
        for key, value in place.options.items()
        if "::" not in place.url or key in ("http", "https")
    }


def _sibling(place: Place, path: str) -> Place:
    protocol = place.url.split("://")[0].rsplit("::")[-1]
    if protocol in ("ftp", "sftp", "ssh", "smb", "hdfs", "webhdfs"):  # their paths leave out the host
        return place.edited(lambda old: old.split("/")[0] + path)
    if protocol in ("abfs", "abfss", "az") and "@" in place.name:  # its paths leave out the account
        return place.edited(lambda old: f"{old.split('/')[0]}/{path.partition('/')[2]}")
    return place.edited(lambda _: path.split("://")[-1])


def _prefer_videos(paths: list[str], apart: bool) -> list[str]:
    """The videos among the paths, if there are any: a pattern like ``rig/*`` also matches a CSV of times."""
    return _videos_among(paths, apart) or paths


def _videos_among(paths: list[str], apart: bool, is_file: Callable[[str], bool] = bool) -> list[str]:
    """Those of the commonest kinds that are there, or of all kinds if the videos stand `apart`."""
    shown = [path for path in paths if not os.path.basename(path).startswith(".")]
    kinds = [VIDEO_EXTENSIONS, RARE_EXTENSIONS, ANIMATION_EXTENSIONS]
    for extensions in [sum(kinds, ())] if apart else kinds:
        if found := [path for path in shown if path.lower().endswith(extensions) and is_file(path)]:
            return found
    return []
