"""Turn what the user passed as a source into a list of files."""

import contextlib
import errno
import glob
import io
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any
from urllib.parse import unquote

from videoarray._io import listing, series
from videoarray._io.listing import Entry
from videoarray._io.place import Place
from videoarray._model.identity import digest_of
from videoarray._model.options import PathLike
from videoarray._model.wording import printable, some_of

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
TIFF_EXTENSIONS = (".btf", ".tf8", ".tif", ".tiff")
IMAGE_EXTENSIONS = (".bmp", ".jpe", ".jpeg", ".jpg", ".png", *TIFF_EXTENSIONS)
_KINDS = {
    **dict.fromkeys(VIDEO_EXTENSIONS, "video"),
    **dict.fromkeys(RARE_EXTENSIONS, "rare"),
    **dict.fromkeys(ANIMATION_EXTENSIONS, "animation"),
    **dict.fromkeys(IMAGE_EXTENSIONS, "image"),
}
MOST_NAMED = 8  # files in a message


def segments_of(items: list[Place], by_metadata: Callable[[list[Place]], list[Place] | None]) -> list[Place]:
    """The files of one recording, in order. Raises ValueError where their names leave that in doubt.

    `by_metadata` puts the files of a folder or a glob in order if it can, and their names do so otherwise.
    """
    _refuse_text_order(items)
    return [place for item in items for place in _segments(item, by_metadata)]


def find_files(source: Sources, storage_options: Mapping[str, Any]) -> list[Place]:
    """The files that a source names, whether or not they are one recording."""
    return [entry.place for item in given_places(source, storage_options) for entry in _expand(item)[1]]


def find_videos(place: Place, *, may_be_absent: bool) -> list[Place]:
    """Videos of every kind that stand alone. A broken link is one too, and so is what `may_be_absent`."""
    return [entry.place for entry in _expand(place, True, may_be_absent)[1]]


def given_places(source: Sources, storage_options: Mapping[str, Any]) -> list[Place]:
    """The items of a source, which may still be folders and globs."""
    one = isinstance(source, str | os.PathLike) or is_content(source) or not isinstance(source, Iterable)
    items: list[Any] = [source] if one else list(source)  # type: ignore[arg-type]
    if not items:
        raise FileNotFoundError("the list of videos is empty")
    for item in items:
        if not (isinstance(item, str | os.PathLike) or is_content(item)):
            raise TypeError(
                f"source must be a path, a URL, bytes, an open file or a list of them, not "
                f"{type(item).__name__}"
            )
        if isinstance(item, str | os.PathLike) and not os.fspath(item):
            raise FileNotFoundError("the path of the video is empty")
    return [_in_memory(item) if is_content(item) else Place.parse(item, storage_options) for item in items]


def is_image(place: Place) -> bool:
    return (place.url if place.local else place.basename).lower().endswith(IMAGE_EXTENSIONS)


def is_tiff_name(place: Place) -> bool:
    return place.basename.lower().endswith(TIFF_EXTENSIONS)


def is_content(source: object) -> bool:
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


def _expand(place: Place, apart: bool = False, may_be_absent: bool = False) -> tuple[Place, list[Entry]]:
    """The folder that was searched, and the files that one item of a source stands for, in natural order."""
    root, found = _search(place, apart, may_be_absent)
    return root, series.natural_order(found, lambda entry: entry.name)


def _search(place: Place, apart: bool = False, may_be_absent: bool = False) -> tuple[Place, list[Entry]]:
    """As `_expand`, in any order."""
    itself = place, [Entry("", place, "file")]
    if place.holder is not None:
        return itself
    if pattern := listing.split_glob(place):
        root, found = pattern[0], listing.matches(*pattern)
        found = _videos_among(found, apart) or found  # ``rig/*`` also matches a CSV of times
    elif listing.is_folder(place, bool(_videos_among(itself[1], apart))):
        root, found = place, _videos_among(listing.files_in(place), apart)
    else:
        return itself
    if not found and not may_be_absent:
        problem = "No video file in this folder or matching this pattern"
        if deeper := _glob_below(root, pattern[1] if pattern else []):
            problem += (
                f", but the folders in it have some. The glob {deeper!r} gives each of those files. To take "
                "each folder as one recording, pass map_videos a mapping of names to folders"
            )
        raise FileNotFoundError(errno.ENOENT, problem, place.name)
    return (root, found) if found else itself


def _glob_below(root: Place, parts: list[str]) -> str | None:
    """A glob for the nearest videos in the folders below those that `parts` match."""
    with contextlib.suppress(OSError, ValueError):
        for depth, entries in enumerate(listing.levels(root, parts), 1):
            if found := _videos_among(entries, True):
                endings = {os.path.splitext(entry.name)[1] for entry in found}
                last = f"*{endings.pop()}" if len(endings) == 1 else "*"
                return (root / "/".join([*parts, *"*" * (depth - 1), last])).name
    return None


def _videos_among(entries: list[Entry], apart: bool) -> list[Entry]:
    """Those of the commonest kinds that are there, or all videos if they stand `apart`."""
    kinds: dict[str | None, list[Entry]] = defaultdict(list)
    for entry in entries:
        _, dot, extension = (entry.name or entry.place.basename).rpartition(".")
        kinds[_KINDS.get(dot + extension.lower())].append(entry)
    videos, rare, animations, images = (kinds[kind] for kind in ("video", "rare", "animation", "image"))
    if apart and (videos or rare):
        return videos + rare + animations
    return videos or rare or max(animations, images, key=len)


def _segments(item: Place, by_metadata: Callable[[list[Place]], list[Place] | None]) -> list[Place]:
    root, entries = _search(item)
    places = {entry.name: entry.place for entry in entries}
    names = sorted(sorted(places), key=len)  # near to natural order, and far quicker
    if links := [entry.name for entry in entries if entry.kind == "dangling link"]:
        problem = (
            f"{item}: these are links to nothing: {some_of(series.natural_order(links))}. Mend or remove them"
        )
        if others := [places[name] for name in series.natural_order(names) if name not in links]:
            problem += f". To join the others all the same, pass {_as_list(others)}"
        raise ValueError(printable(problem))
    if len(places) > 1 and (ordered := by_metadata([places[name] for name in names])):
        return ordered
    allow_gaps = is_image(entries[0].place)
    with contextlib.suppress(series.NotOneRecording):
        return [places[name] for name in series.in_order(names, allow_gaps=allow_gaps)]
    try:  # again, so that the refusal names them in natural order
        return [places[name] for name in series.in_order(series.natural_order(names), allow_gaps=allow_gaps)]
    except series.NotOneRecording as refusal:
        kept = {name: places[name] for name in refusal.kept}
        part = "them" if len(kept) == len(places) else f"{len(kept)} of the {len(places)} files"
        raise ValueError(
            printable(
                f"{item} is not one recording by its names: {refusal.reason}: {some_of(refusal.odd)}. A list "
                f"is joined as given, and map_videos takes separate videos. To open {part}, pass "
                + (_as_glob(root, kept) or _as_list(list(kept.values())))
            )
        ) from None


def _refuse_text_order(items: list[Place]) -> None:
    # An open file is known by its path.
    places = [Place(item.options["path"], True) if item.holder and item.options else item for item in items]
    if len(places) < 2 or any(place.holder is not None for place in places):
        return
    names = [place.name.replace(os.sep, "/") if place.local else unquote(place.name) for place in places]
    if (mended := series.mended_order(names)) != names:
        by_name = dict(zip(names, places, strict=True))
        early, late = next((by_name[a], by_name[b]) for a, b in zip(names, mended, strict=True) if a != b)
        raise ValueError(
            printable(
                f"The list is sorted as text, with {early} before {late}. For the order of the numbers, pass "
                + _as_list([by_name[name] for name in mended])
            )
        )


def _as_glob(root: Place, kept: dict[str, Place]) -> str | None:
    """A glob, in Python's syntax, that has been tried and gives just these files."""
    if len(kept) == 1:
        return repr(next(iter(kept.values())).name)
    for pattern in _globs(list(kept)):
        found = _expand(root / pattern, may_be_absent=True)[1]
        if {entry.place.name for entry in found} == {place.name for place in kept.values()}:
            with contextlib.suppress(series.NotOneRecording):
                series.in_order([entry.name for entry in found], allow_gaps=is_image(found[0].place))
                return repr((root / pattern).name)
    return None


def _globs(names: list[str]) -> Iterator[str]:
    """Globs that match all the names, the plainest first."""
    pieces = [re.split(r"(\d+)", name) for name in names]
    if len(set(map(len, pieces))) == 1:
        for wildcard in ("*", "[0-9]*", "*[0-9]"):
            columns = zip(*pieces, strict=True)
            yield "".join(glob.escape(own[0]) if len(set(own)) == 1 else wildcard for own in columns)
    if len(set(map(len, names))) == 1:
        letters = ["".join(sorted(set(own))) for own in zip(*names, strict=True)]
        yield "".join(glob.escape(own) if len(own) == 1 else "?" for own in letters)
        yield "".join(glob.escape(own) if len(own) == 1 else f"[{own}]" for own in letters)


def _as_list(places: list[Place]) -> str:
    """Python's expression for a list of the places, kept short where they count by one."""
    names = [place.name for place in places]
    start = os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071
    if len(names) > MOST_NAMED and (parts := re.fullmatch(r"(\d+)(.*)", names[0][len(start) :])):
        numbers = range(int(parts[1]), int(parts[1]) + len(names))
        if names == [start + str(n).zfill(len(parts[1])) + parts[2] for n in numbers]:
            return f"[{start!r} + str(n).zfill({len(parts[1])}) + {parts[2]!r} for n in {numbers}]"
    return repr(names)
