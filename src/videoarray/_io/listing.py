"""The files in a folder or matching a glob, on any filesystem.

The `glob` of Python and that of fsspec both leave out a folder whose listing fails. Here it is an error.
"""

import fnmatch
import glob
import html
import os
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

from videoarray._io.place import Place
from videoarray._io.remote import ranges
from videoarray._runtime.look_ahead import map_in_order

LISTING_THREADS = 16
MOST_LEVELS, MOST_FOLDERS_A_LEVEL = 6, 32


class Entry(NamedTuple):
    """Something that a listing has found."""

    name: str  # below the folder that was searched, with ``/`` and without a URL's escapes
    place: Place
    kind: Literal["file", "folder", "dangling link"]


def is_web(place: Place) -> bool:
    return not place.local and bool(re.match(r"(\w+::)*https?://", place.url))


def split_glob(place: Place) -> tuple[Place, list[str]] | None:
    """The folder in which a glob begins and the glob's parts, or None for a name that is no glob."""
    if place.local:
        if os.path.lexists(place.url) or not glob.has_magic(place.url):
            return None
        root = os.path.dirname(place.url)
        while not os.path.isdir(root):  # brackets in the name of an existing folder are no pattern
            root = os.path.dirname(root)
        return Place(root, True), os.path.relpath(place.url, root).split(os.sep)
    path = place.connect()[1]
    parts = (path.partition("?")[0] if is_web(place) else path).rstrip("/").split("/")
    magic = [at for at, part in enumerate(parts) if ("*" in part if is_web(place) else glob.has_magic(part))]
    if not magic or (not is_web(place) and _ask(place, "isfile")):
        return None
    parts = [unquote(part) if is_web(place) else part for part in parts[magic[0] :]]
    return place.edited(lambda old: re.sub(rf"([^/]*(/|$)){{{len(parts)}}}$", "", old, count=1)), parts


def is_folder(place: Place, has_video_extension: bool) -> bool:
    if place.local:
        return os.path.isdir(place.url)
    if not is_web(place):
        return place.name.endswith("/") or (not has_video_extension and _ask(place, "isdir"))
    if not place.name.endswith("/"):
        return False
    # A URL that ends in a slash may also lead to a file, as an archive's download links do.
    options = {k: v for k, v in place.options.items() if "::" not in place.url or k in ("http", "https")}
    start = ranges.begin(Place.parse(place.url.split("::")[-1], options), 64).data
    return start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")


def matches(root: Place, parts: list[str]) -> list[Entry]:
    """What a glob matches, but for folders. As in a shell, a wildcard does not match a leading dot."""
    found: dict[str, Entry] = {}
    level = [(Entry("", root, "folder"), [*parts, "*"] if parts[-1] == "**" else parts)]
    while level:
        folders = [folder for folder, _ in level]
        listings = map_in_order(_children, folders, 1 if root.local else LISTING_THREADS)
        steps = [step for (_, rest), own in zip(level, listings, strict=True) for step in _match(own, rest)]
        found |= {entry.name: entry for entry, rest in steps if not rest and entry.kind != "folder"}
        level = [(entry, rest) for entry, rest in steps if rest and entry.kind == "folder"]
        for entry, rest in steps:
            if rest and entry.kind == "dangling link" and "." not in entry.place.basename:
                raise ValueError(f"{entry.place} is a link to nothing. Mend or remove it.")
    return list(found.values())


def files_in(folder: Place) -> list[Entry]:
    """What is in a folder, but for folders and hidden files."""
    named = {entry.name: entry for entry in _children(Entry("", folder, "folder"))}  # a page may link twice
    return [entry for name, entry in named.items() if entry.kind != "folder" and not name.startswith(".")]


def levels(root: Place, parts: list[str]) -> Iterator[list[Entry]]:
    """A sample of the files at each depth below the folders that a glob's `parts` match."""
    folders = [Entry("", root, "folder")]
    for at, part in enumerate([*parts, *"*" * MOST_LEVELS]):
        listed = [entry for folder in folders[:MOST_FOLDERS_A_LEVEL] for entry in _children(folder)]
        entries = [entry for entry, _ in _match(listed, [part.replace("**", "*")])]
        if at >= len(parts):
            yield [entry for entry in entries if entry.kind == "file"]
        folders = [entry for entry in entries if entry.kind == "folder"]


def versions(folder: Place) -> Iterator[tuple[Place, int, str]]:
    """The files in a remote folder, each with its size and version, from one listing."""
    for info in _ask(folder, "ls", detail=True):
        if info["type"] == "file":
            yield folder / info["name"].rpartition("/")[2], int(info["size"]), ranges.version_in(info)


def _match(entries: list[Entry], parts: list[str]) -> Iterator[tuple[Entry, list[str]]]:
    """The entries of one folder that a glob's first part matches, each with the parts that are left."""
    part, *rest = parts
    named = {entry.name.rpartition("/")[2]: entry for entry in entries}
    if part in named and part.strip("*"):  # a name that exists is no pattern
        yield named[part], rest
        return
    if part == "**":
        yield from _match(entries, rest)
    for name, entry in named.items():
        is_match = part == "*" or (fnmatch.fnmatch if entry.place.local else fnmatch.fnmatchcase)(name, part)
        if is_match and (part.startswith(".") or not name.startswith(".")):
            if part != "**":
                yield entry, rest
            elif entry.kind == "folder":
                yield entry, parts


def _children(folder: Entry) -> list[Entry]:
    place, prefix = folder.place, folder.name and f"{folder.name}/"
    try:
        listed = _list_local(place) if place.local else _list_remote(place)
        return [entry._replace(name=prefix + entry.name) for entry in listed] if prefix else list(listed)
    except FileNotFoundError:
        if folder.name:  # its parent's listing has it
            raise
        return []


def _list_local(folder: Place) -> Iterator[Entry]:
    with os.scandir(folder.url) as listing:
        for entry in listing:
            if entry.is_symlink() and not os.path.exists(entry.path):
                yield Entry(entry.name, Place(entry.path, True), "dangling link")
            elif entry.is_file():
                yield Entry(entry.name, Place(entry.path, True), "file")
            elif entry.is_dir():
                yield Entry(entry.name, Place(entry.path, True), "folder")


def _list_remote(folder: Place) -> Iterator[Entry]:
    path = folder.connect()[1]
    for info in sorted(_ask(folder, "ls", detail=True), key=lambda info: info["name"]):
        kind: Literal["file", "folder"] = "folder" if info["type"] == "directory" else "file"
        if is_web(folder):  # fsspec puts a page's links behind its URL as they are written
            base = path.partition("?")[0].rstrip("/") + "/"
            link = html.unescape(info["name"].removeprefix(path.rstrip("/") + "/"))
            name = urldefrag(urljoin(base, link)).url.partition("://")[2]
            name = name.removeprefix(base.partition("://")[2])
            if re.fullmatch(r"[^/?]+/?", name) and name != base.split("/")[2] + "/":
                yield Entry(unquote(name.rstrip("/")), folder / name, kind)
        elif info["name"].strip("/") != path.strip("/"):  # S3 may list a mark for the folder itself
            name = info["name"].rstrip("/").rpartition("/")[2]
            yield Entry(name, folder / name, kind)


def _ask(place: Place, method: str, **how: Any) -> Any:
    def afresh(filesystem: Any, path: str) -> Any:
        filesystem.invalidate_cache()
        return getattr(filesystem, method)(path, **how)

    return place.call(afresh)
