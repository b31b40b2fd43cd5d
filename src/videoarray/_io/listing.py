"""The files in a folder or matching a glob, on any filesystem.

The `glob` of Python and that of fsspec both leave out a folder whose listing fails. Here it is an error.
"""

import fnmatch
import glob
import html
import os
import re
from collections.abc import Iterator
from itertools import dropwhile
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

from videoarray._io.place import Place
from videoarray._io.remote import ranges
from videoarray._runtime.look_ahead import map_in_order

LISTING_THREADS = 16
# How far `levels` looks.
MOST_LEVELS = 6
MOST_FOLDERS_A_LEVEL = 32


class ListedPath(NamedTuple):
    """A file, a folder or a broken link that a listing has found."""

    name: str  # below the folder that was searched, with ``/`` and without a URL's escapes
    place: Place
    kind: Literal["file", "folder", "dangling link"]


def is_web(place: Place) -> bool:
    """True for an HTTP URL, also behind a cache. There a folder is a page of links."""
    return not place.local and bool(re.match(r"(\w+::)*https?://", place.url))


def split_glob(place: Place) -> tuple[Place, list[str]] | None:
    """The folder in which a glob begins, and the glob's parts between slashes. None if it is no glob."""
    if place.local:
        return _split_local_glob(place.url)
    parts = _web_glob_parts(place) if is_web(place) else _remote_glob_parts(place)
    if not parts:
        return None
    last_parts = rf"([^/]*(/|$)){{{len(parts)}}}$"
    root = place.edited(lambda path: re.sub(last_parts, "", path, count=1))
    return root, parts


def _split_local_glob(path: str) -> tuple[Place, list[str]] | None:
    if os.path.lexists(path) or not glob.has_magic(path):
        return None
    root = os.path.dirname(path)
    while not os.path.isdir(root):  # brackets in the name of an existing folder are no pattern
        root = os.path.dirname(root)
    return Place(root, True), os.path.relpath(path, root).split(os.sep)


def _web_glob_parts(place: Place) -> list[str]:
    """The parts of an HTTP URL's path from the first with a star on. Only a star makes such a URL a glob."""
    _, url = place.connect()
    without_query = url.partition("?")[0]
    parts = dropwhile(lambda part: "*" not in part, without_query.rstrip("/").split("/"))
    return [unquote(part) for part in parts]


def _remote_glob_parts(place: Place) -> list[str]:
    """The parts of a remote path from the first with a wildcard on, or none if a file has that very name."""
    if place.archive and not glob.has_magic(place.url.partition("::")[0]):
        return []  # without connecting, which would list all the archive's members
    _, path = place.connect()
    parts = list(dropwhile(lambda part: not glob.has_magic(part), path.rstrip("/").split("/")))
    if parts and _ask_afresh(place, "isfile"):
        return []
    return parts


def is_folder(place: Place, has_video_extension: bool) -> bool:
    """True if the place is a folder. A remote name with a video's extension is a file, without a request."""
    if place.local:
        return os.path.isdir(place.url)
    ends_in_slash = place.name.endswith("/")
    if is_web(place):
        # A URL that ends in a slash may also lead to a file, as an archive's download links do.
        return ends_in_slash and _is_html_page(place)
    return ends_in_slash or (not has_video_extension and _ask_afresh(place, "isdir"))


def _is_html_page(place: Place) -> bool:
    """True if the server's reply begins with ``<``. It is asked directly, past any cache in the URL."""
    options = place.options
    if "::" in place.url:
        options = {protocol: value for protocol, value in options.items() if protocol in ("http", "https")}
    direct = Place.parse(place.url.split("::")[-1], options)
    first_bytes = ranges.begin(direct, 64).data
    return first_bytes.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")  # after a byte order mark or spaces


def matches(root: Place, parts: list[str]) -> list[ListedPath]:
    """The files and broken links that a glob matches. As in a shell, a wildcard matches no leading dot.

    The search goes down level by level, and lists the remote folders of one level side by side.
    """
    if parts[-1] == "**":
        parts = [*parts, "*"]
    files_by_name: dict[str, ListedPath] = {}
    level = [(ListedPath("", root, "folder"), parts)]  # folders, each with the parts to match inside it
    while level:
        folders = [folder for folder, _ in level]
        listings = map_in_order(_children, folders, 1 if root.local else LISTING_THREADS)
        matched: list[tuple[ListedPath, list[str]]] = []
        for (_, parts_inside), children in zip(level, listings, strict=True):
            matched += _match(children, parts_inside)

        level = []
        for entry, parts_left in matched:
            if not parts_left:
                if entry.kind != "folder":
                    files_by_name[entry.name] = entry
            elif entry.kind == "folder":
                level.append((entry, parts_left))
            elif entry.kind == "dangling link" and "." not in entry.place.basename:  # likely a lost folder
                raise ValueError(f"{entry.place} is a link to nothing. Mend or remove it.")
    return list(files_by_name.values())


def files_in(folder: Place) -> list[ListedPath]:
    """The files and broken links in a folder, without hidden ones."""
    children = _children(ListedPath("", folder, "folder"))
    by_name = {entry.name: entry for entry in children}  # a web page may link to a file twice
    return [entry for name, entry in by_name.items() if entry.kind != "folder" and not name.startswith(".")]


def levels(root: Place, parts: list[str]) -> Iterator[list[ListedPath]]:
    """Yield a sample of the files at each depth below the folders that a glob's `parts` match."""
    patterns = [part.replace("**", "*") for part in parts] + ["*"] * MOST_LEVELS
    folders = [ListedPath("", root, "folder")]
    for depth, pattern in enumerate(patterns):
        children = [entry for folder in folders[:MOST_FOLDERS_A_LEVEL] for entry in _children(folder)]
        entries = [entry for entry, _ in _match(children, [pattern])]
        if depth >= len(parts):
            yield [entry for entry in entries if entry.kind == "file"]
        folders = [entry for entry in entries if entry.kind == "folder"]


def versions(folder: Place) -> Iterator[tuple[Place, int, str]]:
    """The files in a remote folder, each with its size and version, from one listing."""
    for info in _ask_afresh(folder, "ls", detail=True):
        if info["type"] == "file":
            name = info["name"].rpartition("/")[2]
            yield folder / name, int(info["size"]), ranges.version_in(info)


def _match(entries: list[ListedPath], parts: list[str]) -> Iterator[tuple[ListedPath, list[str]]]:
    """The entries of one folder that a glob's first part matches, each with the parts that are left."""
    pattern, *parts_left = parts
    by_name = {entry.name.rpartition("/")[2]: entry for entry in entries}
    if pattern in by_name and pattern.strip("*"):  # a name that exists is no pattern
        yield by_name[pattern], parts_left
    elif pattern == "**":  # it stands for no folder at all, or for a folder and then ``**`` again
        yield from _match(entries, parts_left)
        for name, entry in by_name.items():
            if entry.kind == "folder" and not name.startswith("."):
                yield entry, parts
    else:
        for name, entry in by_name.items():
            if name.startswith(".") and not pattern.startswith("."):
                continue
            fits = fnmatch.fnmatch if entry.place.local else fnmatch.fnmatchcase  # Windows ignores case
            if pattern == "*" or fits(name, pattern):
                yield entry, parts_left


def _children(folder: ListedPath) -> list[ListedPath]:
    """What a folder holds, named from the root of the search. A root that is absent holds nothing."""
    is_root = not folder.name
    children = _list_local(folder.place) if folder.place.local else _list_remote(folder.place)
    if not is_root:  # its parent's listing has it, so it is an error if it is absent
        return [entry._replace(name=f"{folder.name}/{entry.name}") for entry in children]
    try:
        return list(children)
    except FileNotFoundError:
        return []


def _list_local(folder: Place) -> Iterator[ListedPath]:
    with os.scandir(folder.url) as listing:
        for entry in listing:
            if entry.is_symlink() and not os.path.exists(entry.path):
                yield ListedPath(entry.name, Place(entry.path, True), "dangling link")
            elif entry.is_file():
                yield ListedPath(entry.name, Place(entry.path, True), "file")
            elif entry.is_dir():
                yield ListedPath(entry.name, Place(entry.path, True), "folder")


def _list_remote(folder: Place) -> Iterator[ListedPath]:
    _, path = folder.connect()
    for info in sorted(_ask_afresh(folder, "ls", detail=True), key=lambda info: info["name"]):
        kind: Literal["file", "folder"] = "folder" if info["type"] == "directory" else "file"
        if is_web(folder):
            name = _linked_child(path, info["name"])
            if name is not None:
                yield ListedPath(unquote(name.rstrip("/")), folder / name, kind)
        elif info["name"].strip("/") != path.strip("/"):  # S3 may list a mark for the folder itself
            name = info["name"].rstrip("/").rpartition("/")[2]
            yield ListedPath(name, folder / name, kind)


def _linked_child(page_url: str, listed_url: str) -> str | None:
    """The name, still escaped, of the child of a web folder that a link leads to. None for any other link.

    fsspec lists a link as it is written, behind the page's URL. Here it is resolved as a browser would.
    """
    base = page_url.partition("?")[0].rstrip("/") + "/"
    link = html.unescape(listed_url.removeprefix(page_url.rstrip("/") + "/"))
    target = urldefrag(urljoin(base, link)).url
    _, _, base_without_scheme = base.partition("://")
    _, _, target_without_scheme = target.partition("://")
    name = target_without_scheme.removeprefix(base_without_scheme)
    host = base.split("/")[2]
    is_child = re.fullmatch(r"[^/?]+/?", name) and name != f"{host}/"
    return name if is_child else None


def _ask_afresh(place: Place, method: str, **options: Any) -> Any:
    """Call a method of the place's filesystem on its path, with retries and without cached listings."""

    def ask(filesystem: Any, path: str) -> Any:
        filesystem.invalidate_cache()
        return getattr(filesystem, method)(path, **options)

    return place.call(ask)
