"""Turn what the user passed as a source into a list of files."""

import contextlib
import errno
import glob
import io
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

from videoarray._io import listing, series
from videoarray._io.listing import ListedPath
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

OrderByMetadata = Callable[[list[Place]], list[Place] | None]


class _FoundFiles(NamedTuple):
    """The files that a folder, a glob or a file's name stands for."""

    root: Place  # the folder that was searched, or the file itself
    entries: list[ListedPath]  # in no particular order


def segments_of(items: list[Place], by_metadata: OrderByMetadata) -> list[Place]:
    """The files of one recording, in order. Raises ValueError where their names leave that in doubt.

    `by_metadata` puts the files of a folder or a glob in order if it can, and their names do so otherwise.
    """
    _refuse_text_order(items)
    return [place for item in items for place in _segments(item, by_metadata)]


def find_files(source: Sources, storage_options: Mapping[str, Any]) -> list[Place]:
    """The files that a source names, whether or not they are one recording."""
    places = []
    for item in given_places(source, storage_options):
        places += [entry.place for entry in _sorted_files(item)]
    return places


def find_videos(place: Place, *, may_be_absent: bool) -> list[Place]:
    """The files in a folder or matching a glob, where each is a video by itself and kinds may be mixed.

    A broken link counts as a video. With `may_be_absent`, a place where nothing is found stands for itself.
    """
    return [entry.place for entry in _sorted_files(place, all_kinds=True, may_be_absent=may_be_absent)]


def given_places(source: Sources, storage_options: Mapping[str, Any]) -> list[Place]:
    """A place for each item of a source. These may still be folders and globs."""
    is_of_frames = len(getattr(source, "shape", ())) > 2  # going through it would decode them all
    is_single = is_of_frames or _is_path(source) or is_content(source) or not isinstance(source, Iterable)
    items: list[Any] = [source] if is_single else list(source)  # type: ignore[arg-type]
    if not items:
        raise FileNotFoundError("the list of videos is empty")
    for item in items:
        if not (_is_path(item) or is_content(item)):
            remedy = ". For the dask array of a VideoArray, call its to_dask()." if is_of_frames else ""
            raise TypeError(
                f"source must be a path, a URL, bytes, an open file or a list of them, not "
                f"{type(item).__name__}{remedy}"
            )
        if _is_path(item) and not os.fspath(item):
            raise FileNotFoundError("the path of the video is empty")
    return [_in_memory(item) if is_content(item) else Place.parse(item, storage_options) for item in items]


def is_image(place: Place) -> bool:
    """True if the file's extension is that of a still image or a TIFF."""
    name = place.url if place.local else place.basename
    return name.lower().endswith(IMAGE_EXTENSIONS)


def is_tiff_name(place: Place) -> bool:
    return place.basename.lower().endswith(TIFF_EXTENSIONS)


def is_content(source: object) -> bool:
    """True for bytes or an open file, which hold a video and do not name one."""
    if isinstance(source, bytes | bytearray | memoryview):
        return True
    return hasattr(source, "read") and not isinstance(source, os.PathLike)


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _in_memory(source: Any) -> Place:
    """A place that holds the given bytes, or all those of an open file. It is named by their hash."""
    name = getattr(source, "name", None) or getattr(source, "path", None)
    if isinstance(source, io.TextIOBase):
        raise TypeError("the file is open as text. Open it with mode 'rb'.")
    data = bytes(_read_all(source) if hasattr(source, "read") else source)
    digest = digest_of(data)
    basename = ""
    options = {}
    if isinstance(name, str):
        without_query = name.partition("?")[0]
        basename = re.split(r"[/\\]", without_query)[-1]
        if os.path.isfile(name):
            options["path"] = os.path.abspath(name)
    url = f"bytes://{digest[:12]}/{basename}".rstrip("/")
    return Place(url, local=False, options=options, options_token=digest, holder=data)


def _read_all(file: Any) -> Any:
    """Read an open file to its end. One that can seek is read from its start, and left where it was."""
    can_seek = hasattr(file, "seekable") and file.seekable()
    if not can_seek:
        return file.read()
    position = file.tell()
    file.seek(0)
    data = file.read()
    file.seek(position)
    return data


def _sorted_files(place: Place, *, all_kinds: bool = False, may_be_absent: bool = False) -> list[ListedPath]:
    """The files that `_search` finds, in natural order."""
    entries = _search(place, all_kinds=all_kinds, may_be_absent=may_be_absent).entries
    return series.natural_order(entries, lambda entry: entry.name)


def _search(place: Place, *, all_kinds: bool = False, may_be_absent: bool = False) -> _FoundFiles:
    """Find the videos in a folder or matching a glob. Any other place stands for itself.

    If there are none, this raises FileNotFoundError, unless they `may_be_absent`.
    """
    itself = _FoundFiles(place, [ListedPath("", place, "file")])
    if place.holder is not None:
        return itself
    glob_parts: list[str] = []
    root_and_parts = listing.split_glob(place)
    if root_and_parts:
        root, glob_parts = root_and_parts
        matches = listing.matches(root, glob_parts)
        videos = _videos_among(matches, all_kinds) or matches  # ``rig/*`` also matches a CSV of times
    elif listing.is_folder(place, has_video_extension=bool(_videos_among(itself.entries, all_kinds))):
        root = place
        videos = _videos_among(listing.files_in(place), all_kinds)
    else:
        return itself
    if videos:
        return _FoundFiles(root, videos)
    if may_be_absent:
        return itself
    raise _nothing_found(place, root, glob_parts)


def _nothing_found(place: Place, root: Place, glob_parts: list[str]) -> FileNotFoundError:
    """The error for a folder or a glob without videos. It points to any that lie deeper."""
    problem = "No video file in this folder or matching this pattern"
    deeper_glob = _glob_below(root, glob_parts)
    if deeper_glob:
        problem += (
            f", but the folders in it have some. The glob {deeper_glob!r} gives each of those files. To take "
            "each folder as one recording, pass map_videos a mapping of names to folders"
        )
    return FileNotFoundError(errno.ENOENT, problem, place.name)


def _glob_below(root: Place, glob_parts: list[str]) -> str | None:
    """A glob for the nearest videos in the folders below those that `glob_parts` match."""
    with contextlib.suppress(OSError, ValueError):
        for depth, entries in enumerate(listing.levels(root, glob_parts)):
            videos = _videos_among(entries, all_kinds=True)
            if videos:
                extensions = {os.path.splitext(entry.name)[1] for entry in videos}
                file_pattern = f"*{extensions.pop()}" if len(extensions) == 1 else "*"
                folder_patterns = ["*"] * depth
                return (root / "/".join([*glob_parts, *folder_patterns, file_pattern])).name
    return None


def _videos_among(entries: list[ListedPath], all_kinds: bool) -> list[ListedPath]:
    """Pick the entries to read, by their extensions.

    Usual videos are preferred to rare ones, and those to animations or images, whichever there are more of.
    With `all_kinds`, videos of both kinds and animations are taken together.
    """
    by_kind: dict[str | None, list[ListedPath]] = defaultdict(list)
    for entry in entries:
        _, dot, extension = (entry.name or entry.place.basename).rpartition(".")
        by_kind[_KINDS.get(dot + extension.lower())].append(entry)
    if all_kinds and (by_kind["video"] or by_kind["rare"]):
        return by_kind["video"] + by_kind["rare"] + by_kind["animation"]
    if by_kind["video"]:
        return by_kind["video"]
    if by_kind["rare"]:
        return by_kind["rare"]
    return max(by_kind["animation"], by_kind["image"], key=len)


def _segments(item: Place, by_metadata: OrderByMetadata) -> list[Place]:
    """The files of one item of a source, in the order of the recording."""
    root, entries = _search(item)
    _refuse_dangling_links(item, entries)
    places = {entry.name: entry.place for entry in entries}
    names = sorted(sorted(places), key=len)  # near to natural order, and far quicker
    if len(places) > 1:
        ordered = by_metadata([places[name] for name in names])
        if ordered:
            return ordered
    try:
        return [places[name] for name in series.in_order(names, allow_gaps=is_image(entries[0].place))]
    except series.NotOneRecording as refusal:
        kept = {name: places[name] for name in refusal.kept}
        which = "them" if len(kept) == len(places) else f"{len(kept)} of the {len(places)} files"
        remedy = _as_glob(root, kept) or _as_list(list(kept.values()))
        message = (
            f"{item} is not one recording by its names: {refusal.reason}: {some_of(refusal.odd)}. A list "
            f"is joined as given, and map_videos takes separate videos. To open {which}, pass {remedy}"
        )
        raise ValueError(printable(message)) from None


def _refuse_dangling_links(item: Place, entries: list[ListedPath]) -> None:
    links = [entry.name for entry in entries if entry.kind == "dangling link"]
    if not links:
        return
    link_names = some_of(series.natural_order(links))
    problem = f"{item}: these are links to nothing: {link_names}. Mend or remove them"
    entries = series.natural_order(entries, lambda entry: entry.name)
    others = [entry.place for entry in entries if entry.kind != "dangling link"]
    if others:
        problem += f". To join the others all the same, pass {_as_list(others)}"
    raise ValueError(printable(problem))


def _refuse_text_order(items: list[Place]) -> None:
    """Raise ValueError if the user's list was sorted as text, so that part 10 comes before part 2."""
    # An open file is known by its path.
    places = [Place(item.options["path"], True) if item.holder and item.options else item for item in items]
    if len(places) < 2 or any(place.holder is not None for place in places):
        return
    names = [place.name.replace(os.sep, "/") if place.local else unquote(place.name) for place in places]
    mended = series.mended_order(names)
    if mended == names:
        return
    by_name = dict(zip(names, places, strict=True))
    position = next(number for number, name in enumerate(names) if name != mended[number])
    remedy = _as_list([by_name[name] for name in mended])
    message = (
        f"The list is sorted as text, with {by_name[names[position]]} before {by_name[mended[position]]}. "
        f"For the order of the numbers, pass {remedy}"
    )
    raise ValueError(printable(message))


def _as_glob(root: Place, kept: dict[str, Place]) -> str | None:
    """A glob, as a Python string literal, that has been tried and opens just these files. None if none does.

    `kept` has the files by their names below `root`.
    """
    if len(kept) == 1:
        (only_file,) = kept.values()
        return repr(only_file.name)
    wanted = {place.name for place in kept.values()}
    for pattern in _globs(list(kept)):
        matches = _sorted_files(root / pattern, may_be_absent=True)
        if {entry.place.name for entry in matches} != wanted:
            continue
        try:
            series.in_order([entry.name for entry in matches], allow_gaps=is_image(matches[0].place))
        except series.NotOneRecording:
            continue
        return repr((root / pattern).name)
    return None


def _globs(names: list[str]) -> Iterator[str]:
    """Globs that match all the names, the plainest first."""
    # First with a wildcard for each number or text that varies.
    split_names = [re.split(r"(\d+)", name) for name in names]
    if len(set(map(len, split_names))) == 1:
        columns = list(zip(*split_names, strict=True))
        for wildcard in ("*", "[0-9]*", "*[0-9]"):
            yield "".join(glob.escape(column[0]) if len(set(column)) == 1 else wildcard for column in columns)
    # Then with one for each character that varies.
    if len(set(map(len, names))) == 1:
        choices = ["".join(sorted(set(column))) for column in zip(*names, strict=True)]
        yield "".join(glob.escape(letters) if len(letters) == 1 else "?" for letters in choices)
        yield "".join(glob.escape(letters) if len(letters) == 1 else f"[{letters}]" for letters in choices)


def _as_list(places: list[Place]) -> str:
    """Python's expression for a list of the places. Many that count up by one become a comprehension."""
    names = [place.name for place in places]
    if len(names) <= MOST_NAMED:
        return repr(names)
    prefix = os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071
    rest_of_first = re.fullmatch(r"(\d+)(.*)", names[0][len(prefix) :])
    if rest_of_first:
        digits, suffix = rest_of_first.groups()
        numbers = range(int(digits), int(digits) + len(names))
        if names == [prefix + str(number).zfill(len(digits)) + suffix for number in numbers]:
            return f"[{prefix!r} + str(n).zfill({len(digits)}) + {suffix!r} for n in {numbers}]"
    return repr(names)
