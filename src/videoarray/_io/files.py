"""Whole files and folders, local or remote. A reader sees all of a file or none of it.

A path is text. fsspec's `rm`, `mv`, `cp`, `cat`, `get` and `put` take it for a glob, so that ``cam[1]`` would
stand for ``cam1``. Only its methods for one file are called, and only here and in `remote`.
"""

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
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
    """All bytes of a file, or None if there is no such file."""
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
    """Stage a file, check that the store is still the writer's, and move it into place: see `Fence`."""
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
    """Move a staged file to its place. Raises FileNotFoundError if it has been deleted meanwhile."""
    if place.local:
        folder = os.path.dirname(place.url)
        if not os.path.isdir(folder) and os.path.exists(staged.url):
            os.makedirs(folder, exist_ok=True)
        _rename(staged.url, place.url)
    else:
        _, target = place.connect()
        staged.call(lambda filesystem, path: _move_remote(filesystem, path, target))


def _move_remote(filesystem: Any, path: str, target: str) -> None:
    """Rename a file where the filesystem can. Otherwise copy it and delete the original."""
    if not _is_object_store(filesystem):
        filesystem.makedirs(_parent(target), exist_ok=True)
        if _can_rename(filesystem):
            filesystem.mv(path, target)
            return
    if _is_s3(filesystem):
        s3.copy(filesystem, path, target)
    else:
        filesystem.cp_file(path, target)
    with contextlib.suppress(OSError):
        filesystem.rm_file(path)


def _can_rename(filesystem: Any) -> bool:
    """True if the filesystem behind any wrappers has its own `mv`. The inherited one expands globs."""
    while isinstance(getattr(filesystem, "fs", None), AbstractFileSystem):
        filesystem = filesystem.fs
    return type(filesystem).mv is not AbstractFileSystem.mv


def upload(local_path: str, place: Place) -> None:
    """Copy a local file to a remote place atomically."""
    staged_name = f".{uuid.uuid4().hex}{PARTIAL}"

    def send(filesystem: Any, target: str) -> None:
        if _is_object_store(filesystem):
            filesystem.put_file(local_path, target)
            return
        folder = _parent(target)
        filesystem.makedirs(folder, exist_ok=True)
        staged = f"{folder}/{staged_name}"
        try:
            filesystem.put_file(local_path, staged)
            _move_remote(filesystem, staged, target)
        except BaseException:
            with contextlib.suppress(Exception):
                filesystem.rm_file(staged)
            raise

    place.call(send)


def _put_local(place: Place, parts: tuple[bytes | memoryview, ...], replace: bool) -> bool:
    """Write under a temporary name, then move into place. False if a file is there and must stay."""
    folder = os.path.dirname(place.url)
    if not os.path.isdir(folder):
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
    """Write a remote file. False if a file is there and must stay."""
    if not _is_object_store(filesystem):
        filesystem.makedirs(_parent(path), exist_ok=True)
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
    """The names in a folder, or none if there is no such folder. For a file, its own name.

    Unfinished writes are listed only with `partial`.
    """
    if place.store:
        names = zarr_stores.children(place.store, place)
    elif place.local and os.path.isfile(place.url):
        return [place.basename]
    else:
        try:
            names = os.listdir(place.url) if place.local else place.call(_remote_children)
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            return [place.basename]
    return [name for name in names if partial or not name.endswith(PARTIAL)]


def _remote_children(filesystem: Any, path: str) -> list[str]:
    filesystem.invalidate_cache(path)
    return [child.rstrip("/").rpartition("/")[2] for child in filesystem.ls(path, detail=False)]


def is_empty(place: Place) -> bool:
    """True if there is no file, and no folder with anything but unfinished writes."""
    if place.protocol in s3.PROTOCOLS and not place.store:
        return place.call(_is_empty_on_s3)
    return not children(place)


def _is_empty_on_s3(filesystem: Any, path: str) -> bool:
    return all(key.endswith(PARTIAL) for key in s3.keys_under(filesystem, path))


def tree(place: Place) -> list[str]:
    """The relative paths of all files in and under a folder, in one listing."""
    if place.store:
        return zarr_stores.tree(place.store, place)
    if not place.local:
        return place.call(_remote_tree)
    paths = []
    for folder, _, names in os.walk(place.url):
        relative_folder = Path(folder).relative_to(place.url)
        paths += [(relative_folder / name).as_posix() for name in names]
    return paths


def _remote_tree(filesystem: Any, root: str) -> list[str]:
    filesystem.invalidate_cache()
    if _is_object_store(filesystem):
        paths = filesystem.find(root)
    else:
        paths = [path for path, is_folder in _walk(filesystem, root, is_folder=True) if not is_folder]
    prefix_length = len(root.rstrip("/")) + 1
    return [path[prefix_length:] for path in paths]


def _walk(filesystem: Any, path: str, is_folder: bool) -> Iterator[tuple[str, bool]]:
    """Yield this path and all under it, each with whether it is a folder. A folder follows its contents.

    fsspec's `find` would skip a folder whose listing fails.
    """
    if is_folder:
        with contextlib.suppress(FileNotFoundError):
            for child in filesystem.ls(path, detail=True):
                child_path = child["name"].rstrip("/")
                if child_path != path.rstrip("/"):
                    yield from _walk(filesystem, child_path, child["type"] == "directory")
    yield path, is_folder


def remove_files(folder: Place, paths: list[str]) -> None:
    """Delete some of the files that `tree` gave, with the folders that they are in."""

    def remove_objects(filesystem: Any, root: str) -> None:
        _remove_objects(filesystem, [f"{root}/{path}" for path in paths])

    if not _has_folders(folder) and not folder.store:
        folder.call(remove_objects)
        return
    top_names = {path.split("/")[0] for path in paths}
    metadata_last = sorted(top_names, key=lambda name: name == "zarr.json")
    for name in metadata_last:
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
    """False in a zarr Store or an object store, where a folder is only the common start of some keys."""
    if place.local:
        return True
    if place.store:
        return False
    filesystem, _ = place.connect()
    return not _is_object_store(filesystem)


def remove(place: Place) -> None:
    """Delete a file or a folder, though others may be deleting it too."""
    if place.store:
        zarr_stores.remove(place.store, place, is_file=place.key.endswith("zarr.json"))
    elif place.local:
        _remove_local(place.url)
    else:
        with contextlib.suppress(FileNotFoundError):
            place.call(_remove_remote)


def _remove_local(path: str) -> None:
    while os.path.lexists(path):  # `rmtree` stops at a file that someone else has just deleted
        with contextlib.suppress(FileNotFoundError):
            if os.path.isdir(path):
                shutil.rmtree(path)
            else:
                os.remove(path)


def _remove_remote(filesystem: Any, root: str) -> None:
    filesystem.invalidate_cache()
    if _is_object_store(filesystem):
        _remove_objects(filesystem, filesystem.find(root))
        return
    root_is_folder = filesystem.info(root)["type"] == "directory"
    for path, is_folder in list(_walk(filesystem, root, root_is_folder)):
        with contextlib.suppress(FileNotFoundError):
            if is_folder:
                filesystem.rmdir(path)
            else:
                filesystem.rm_file(path)


def _remove_objects(filesystem: Any, paths: list[str]) -> None:
    """Delete many files of an object store: in bulk on S3, and side by side elsewhere."""

    def remove_one(path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            filesystem.rm_file(path)

    if _is_s3(filesystem):
        s3.delete(filesystem, paths)
    else:
        list(map_in_order(remove_one, paths, DELETES_AT_ONCE))


def _is_object_store(filesystem: Any) -> bool:
    """True for fsspec's asynchronous filesystems. They have no folders, and show only whole files."""
    return bool(filesystem.async_impl)


def _is_s3(filesystem: Any) -> bool:
    return bool(filesystem.protocol == s3.PROTOCOLS)


def _parent(path: str) -> str:
    return path.rpartition("/")[0]
