"""Whole files and folders, local or remote. A reader sees all of a file or none of it."""

import contextlib
import os
import shutil
import time
import uuid
from typing import Any

from videoarray._storage import remote
from videoarray._storage.place import Place

PARTIAL = ".partial"
RENAME_PAUSES_SECONDS = (0.001, 0.01, 0.1)


def get(place: Place) -> bytes | None:
    try:
        if place.local:
            with open(place.url, "rb", buffering=0) as file:
                return file.readall()
        return remote.whole(place)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def put(place: Place, *pieces: bytes | memoryview, replace: bool = True) -> None:
    """Without `replace`, only if there is no such file yet."""
    if not place.local:
        if replace or get(place) is None:
            place.call(lambda filesystem, path: _upload(filesystem, path, b"".join(pieces), replace))
        return
    if not os.path.isdir(folder := os.path.dirname(place.url)):
        os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        with open(partial, "wb") as file:
            file.writelines(pieces)
        if not replace:
            with contextlib.suppress(OSError):  # it exists, or the filesystem has no hard links
                os.link(partial, place.url)
        if replace or not os.path.exists(place.url):
            _rename(partial, place.url)
    finally:
        with contextlib.suppress(OSError):
            os.remove(partial)


def _rename(partial: str, path: str) -> None:
    """Windows refuses to replace a file for as long as a reader has it open."""
    for pause in RENAME_PAUSES_SECONDS:
        with contextlib.suppress(PermissionError):
            return os.replace(partial, path)
        time.sleep(pause)
    os.replace(partial, path)


def _upload(filesystem: Any, path: str, data: bytes, replace: bool) -> None:
    if not filesystem.async_impl:  # object stores have no folders
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
    if not replace:
        with contextlib.suppress(OSError, TypeError, NotImplementedError):  # it exists, or the store can't
            filesystem.pipe_file(path, data, mode="create")
    if replace or not filesystem.exists(path):
        filesystem.pipe_file(path, data)


def children(place: Place) -> list[str]:
    """The names in a folder, leaving out unfinished writes. Empty if there is no such folder."""
    try:
        names = os.listdir(place.url) if place.local else place.call(_listing)
    except FileNotFoundError:
        return []
    except NotADirectoryError:
        return [place.basename]
    return [name for name in names if not name.endswith(PARTIAL)]


def _listing(filesystem: Any, path: str) -> list[str]:
    filesystem.invalidate_cache(path)
    return [name.rstrip("/").rpartition("/")[2] for name in filesystem.ls(path, detail=False)]


def remove(place: Place) -> None:
    with contextlib.suppress(FileNotFoundError):
        if place.local:
            shutil.rmtree(place.url)
        else:
            place.call(lambda filesystem, path: filesystem.rm(path, recursive=True))
