"""Whole files and folders, local or remote. A reader sees all of a file or none of it.

A path is text. fsspec's `rm`, `mv`, `cp`, `cat`, `get` and `put` take it for a glob, so that ``cam[1]`` would
stand for ``cam1``. Only its methods for one file are called, and only here and in `remote`.
"""

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from fsspec import AbstractFileSystem

from videoarray._io import zarr_stores
from videoarray._io.place import Place
from videoarray._io.remote import ranges, s3
from videoarray._io.remote.connections import lock_for
from videoarray._runtime.look_ahead import map_in_order

PARTIAL = ".partial"
RENAME_PAUSES_SECONDS = (0.001, 0.01, 0.1)
DELETES_AT_ONCE = 16


class Fence(NamedTuple):
    """A guard, with no lock, that keeps a slow writer out of a store that has gone to someone else.

    The file is staged inside the store, `check` confirms that the store is still the writer's, and the file
    is moved to its place. Whoever takes the store over deletes what is staged. So either `check` raises, or
    the move raises FileNotFoundError, or the file is in place before the new owner begins. A zarr Store
    cannot move a file, so there the check comes just before the write.
    """

    folder: Place
    prefix: str  # of the staged file's name
    check: Callable[[], object]


def get(place: Place) -> bytes | None:
    if place.store:
        return zarr_stores.get(place.store, place)
    if place.protocol in ranges.CACHES and "::" in place.url:  # it would serve a store's replaced files
        return get(place.inner)
    try:
        if place.local:
            with open(place.url, "rb", buffering=0) as file:
                return file.readall()
        return ranges.whole(place)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    except OSError:
        if place.local and os.path.isfile(os.path.dirname(place.url)):  # Windows calls that an invalid name
            return None
        raise


def put(place: Place, *parts: bytes | memoryview, fence: Fence | None = None) -> None:
    """Write a file atomically."""
    if place.store:
        if fence:
            fence.check()
        zarr_stores.put(place.store, place, b"".join(parts), replace=True)
    elif fence:
        _put_fenced(place, parts, fence)
    elif place.local:
        _put_local(place, parts, replace=True)
    else:
        place.call(lambda filesystem, path: _put_remote(filesystem, path, b"".join(parts), replace=True))


def create(place: Place, data: bytes) -> bool:
    """Write a file atomically unless one is there. False if one was, or if a retry makes it seem so."""
    if place.store:
        zarr_stores.put(place.store, place, data, replace=False)
        return get(place) == data
    if place.local:
        return _put_local(place, (data,), replace=False)
    return place.call(lambda filesystem, path: _put_remote(filesystem, path, data, replace=False))


def _put_fenced(place: Place, parts: tuple[bytes | memoryview, ...], fence: Fence) -> None:
    staged = fence.folder / f"{fence.prefix}{uuid.uuid4().hex}{PARTIAL}"
    put(staged, *parts)
    try:
        fence.check()
        _move(staged, place)
    except BaseException:
        with contextlib.suppress(OSError):
            remove(staged)
        raise


def _move(staged: Place, place: Place) -> None:
    if place.local:
        if not os.path.isdir(folder := os.path.dirname(place.url)) and os.path.exists(staged.url):
            os.makedirs(folder, exist_ok=True)
        return _rename(staged.url, place.url)
    target = place.connect()[1]
    staged.call(lambda filesystem, path: _move_remote(filesystem, path, target))


def _move_remote(filesystem: Any, path: str, target: str) -> None:
    if not filesystem.async_impl:
        filesystem.makedirs(target.rpartition("/")[0], exist_ok=True)
        inner = filesystem
        while isinstance(getattr(inner, "fs", None), AbstractFileSystem):
            inner = inner.fs
        if type(inner).mv is not AbstractFileSystem.mv:  # it renames, where the inherited one expands globs
            filesystem.mv(path, target)
            return
    s3.copy(filesystem, path, target) if _is_s3(filesystem) else filesystem.cp_file(path, target)
    with contextlib.suppress(OSError):
        filesystem.rm_file(path)


def upload(local_path: str, place: Place) -> None:
    """Copy a local file to a remote place atomically."""

    def send(filesystem: Any, target: str) -> None:
        if filesystem.async_impl:  # an object appears only once it is whole
            filesystem.put_file(local_path, target)
            return
        filesystem.makedirs(folder := target.rpartition("/")[0], exist_ok=True)
        staged = f"{folder}/{name}"
        try:
            filesystem.put_file(local_path, staged)
            _move_remote(filesystem, staged, target)
        except BaseException:
            with contextlib.suppress(Exception):
                filesystem.rm_file(staged)
            raise

    name = f".{uuid.uuid4().hex}{PARTIAL}"
    place.call(send)


def _put_local(place: Place, parts: tuple[bytes | memoryview, ...], replace: bool) -> bool:
    if not os.path.isdir(folder := os.path.dirname(place.url)):
        os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        with open(partial, "wb") as file:
            file.writelines(parts)
        if not replace:
            with contextlib.suppress(OSError):  # it exists, or the filesystem has no hard links
                os.link(partial, place.url)
                return True
            if os.path.exists(place.url):
                return False
        _rename(partial, place.url)
        return True
    finally:
        with contextlib.suppress(OSError):
            os.remove(partial)


def _rename(partial: str, path: str) -> None:
    """Move a file into place, with retries: Windows refuses while a reader has the old one open."""
    for pause in RENAME_PAUSES_SECONDS:
        with contextlib.suppress(PermissionError):
            return os.replace(partial, path)
        time.sleep(pause)
    os.replace(partial, path)


def _put_remote(filesystem: Any, path: str, data: bytes, replace: bool) -> bool:
    if not filesystem.async_impl:  # object stores have no folders
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
    if not replace:
        with contextlib.suppress(OSError, TypeError, NotImplementedError):  # it exists, or the store can't
            filesystem.pipe_file(path, data, mode="create")
            return True
        filesystem.invalidate_cache()
        if filesystem.exists(path):
            return False
    filesystem.pipe_file(path, data)
    return True


def children(place: Place, *, partial: bool = False) -> list[str]:
    """The names in a folder, or none if there is no such folder. Unfinished writes only with `partial`."""
    if place.store:
        return [
            name for name in zarr_stores.children(place.store, place) if partial or not name.endswith(PARTIAL)
        ]
    if place.local and os.path.isfile(place.url):
        return [place.basename]
    try:
        names = os.listdir(place.url) if place.local else place.call(_listing)
    except FileNotFoundError:
        return []
    except NotADirectoryError:
        return [place.basename]
    return [name for name in names if partial or not name.endswith(PARTIAL)]


def is_empty(place: Place) -> bool:
    """True if there is no file, and no folder with anything but unfinished writes."""
    if place.protocol in s3.PROTOCOLS and not place.store:
        return place.call(lambda *where: all(key.endswith(PARTIAL) for key in s3.keys_under(*where)))
    return not children(place)


def _listing(filesystem: Any, path: str) -> list[str]:
    filesystem.invalidate_cache(path)
    return [name.rstrip("/").rpartition("/")[2] for name in filesystem.ls(path, detail=False)]


def tree(place: Place) -> list[str]:
    """The paths of all files in and under a folder, in one listing."""
    if place.store:
        return zarr_stores.tree(place.store, place)
    if place.local:
        walked = ((Path(folder).relative_to(place.url), names) for folder, _, names in os.walk(place.url))
        return [(folder / name).as_posix() for folder, names in walked for name in names]

    def find(filesystem: Any, path: str) -> list[str]:
        filesystem.invalidate_cache()
        if filesystem.async_impl:
            names = filesystem.find(path)
        else:
            names = [
                name for name, is_folder in _walk(filesystem, path, {"type": "directory"}) if not is_folder
            ]
        return [name[len(path.rstrip("/")) + 1 :] for name in names]

    return place.call(find)


def _walk(filesystem: Any, path: str, info: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    """Each path, and whether it is a folder, which follows its contents. `find` skips a failed listing."""
    if is_folder := info["type"] == "directory":
        with contextlib.suppress(FileNotFoundError):
            for child in filesystem.ls(path, detail=True):
                if (name := child["name"].rstrip("/")) != path.rstrip("/"):
                    yield from _walk(filesystem, name, child)
    yield path, is_folder


def remove_files(folder: Place, paths: list[str]) -> None:
    """Delete some of the files that `tree` gave, with the folders that they are in."""
    if not _has_folders(folder) and not folder.store:
        return folder.call(
            lambda filesystem, root: _remove_objects(filesystem, [f"{root}/{p}" for p in paths])
        )
    for name in sorted({path.split("/")[0] for path in paths}, key=lambda name: name == "zarr.json"):
        remove(folder / name)


def remove_if_empty(*folders: Place) -> None:
    for folder in folders:
        if folder.store and not children(folder, partial=True):
            remove(folder)
    for folder in filter(_has_folders, folders):
        filesystem, path = folder.connect()
        with contextlib.suppress(OSError), lock_for(filesystem):
            filesystem.rmdir(path)


def _has_folders(place: Place) -> bool:
    return place.local or not (place.store or place.connect()[0].async_impl)


def remove(place: Place) -> None:
    """Delete a file or a folder, though others may be deleting it too."""
    if place.store:
        return zarr_stores.remove(place.store, place, is_file=place.key.endswith("zarr.json"))
    if not place.local:
        with contextlib.suppress(FileNotFoundError):
            place.call(_remove_remote)
    while place.local and os.path.lexists(place.url):
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(place.url) if os.path.isdir(place.url) else os.remove(place.url)


def _remove_remote(filesystem: Any, path: str) -> None:
    filesystem.invalidate_cache()
    if filesystem.async_impl:
        return _remove_objects(filesystem, filesystem.find(path))
    for name, is_folder in list(_walk(filesystem, path, filesystem.info(path))):
        with contextlib.suppress(FileNotFoundError):
            filesystem.rmdir(name) if is_folder else filesystem.rm_file(name)


def _remove_objects(filesystem: Any, paths: list[str]) -> None:
    def remove_one(path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            filesystem.rm_file(path)

    if _is_s3(filesystem):
        s3.delete(filesystem, paths)
    else:
        list(map_in_order(remove_one, paths, DELETES_AT_ONCE))


def _is_s3(filesystem: Any) -> bool:
    return bool(filesystem.protocol == s3.PROTOCOLS)


def check_spared(inputs: Iterable[Place], output: Place) -> None:
    """Raise if `output` is one of the `inputs`, or a folder that holds one, under any name."""
    if output.local and not os.path.exists(output.url):
        return
    is_in = cache(lambda folder: _is_in(output, folder))  # a series of images has few folders
    for place in inputs:
        if output.local and (file := _outermost(place)).local:
            is_link = os.path.islink(file.url)
            paths = [file.url, os.path.realpath(file.url)] if is_link else [file.url]
            is_lost = _is_same(output, file.url) or any(is_in(os.path.dirname(path)) for path in paths)
        else:
            is_lost = f"{_outermost(place).name}/".startswith(f"{_outermost(output).name.rstrip('/')}/")
        if is_lost:
            raise ValueError(
                f"writing {output} would destroy the video {place}. Give another place, or move the video."
            )


def _outermost(place: Place) -> Place:
    """The file at the end of a chain of caches and archives, or the one that bytes were read from."""
    if isinstance(place.holder, bytes) and "path" in place.options:
        return Place(place.options["path"], True)
    return place if place.local else Place.parse(place.url.split("::")[-1], {})


def _is_in(output: Place, folder: str) -> bool:
    ways = Path(folder), Path(os.path.realpath(folder))
    return any(_is_same(output, path) for way in ways for path in (way, *way.parents))


def _is_same(output: Place, path: str | Path) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samefile(path, output.url)
    return False
