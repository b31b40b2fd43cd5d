"""Byte ranges from a remote store, each with the size and version of the file that it came from."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from fsspec import AbstractFileSystem

from videoarray._io.place import Place
from videoarray._io.remote import s3
from videoarray._io.remote.connections import lock_for, refresh
from videoarray._io.remote.http import HttpFile, Reply
from videoarray._model.errors import VideoError
from videoarray._model.identity import LATER_VERSION
from videoarray._runtime.forking import after_fork
from videoarray._runtime.limits import limit

_FILE_CACHES, _BLOCK_CACHES = ("simplecache", "filecache"), ("blockcache", "cached")
CACHES = _FILE_CACHES + _BLOCK_CACHES
_VERSION_KEYS = ("ETag", "etag", "generation", "CRC", "mtime", "LastModified", "last_modified", "created")
_LATER_KEYS = ("modify", "modificationTime", "blob_id")  # of FTP, WebHDFS and Hugging Face
CHECK_SECONDS = 2.0


def stat(place: Place) -> Reply:
    """The size and version of the file as it is now."""
    return place.retry(_file(place).stat)


def version_in(info: dict[str, Any]) -> str:
    """The version among what fsspec says of a file."""
    versions = [str(info[key]) for key in _VERSION_KEYS if info.get(key)]
    versions += [f"{LATER_VERSION}{info[key]}" for key in _LATER_KEYS if info.get(key)]
    return next(iter(versions), "")


def begin(place: Place, stop: int) -> Reply:
    """The start of the file as it is now, whatever was known of it before."""
    return _whole_reply(place, lambda: _file(place).begin(stop), 0, stop)


def fetch(place: Place, start: int, stop: int) -> Reply:
    """One request, or several after failures; never fewer bytes than the file has in that range."""
    return _whole_reply(place, lambda: _file(place).read(start, stop), start, stop)


def _whole_reply(place: Place, ask: Callable[[], Reply], start: int, stop: int) -> Reply:
    def attempt() -> Reply:
        reply = ask()
        if len(reply.data) != max(0, min(stop, reply.size) - start):
            raise OSError(f"got {len(reply.data)} of {stop - start} bytes")
        return reply

    return place.retry(attempt)


def whole(place: Place) -> bytes:
    """All of a file, in one request."""
    return place.retry(_new_file(place).whole)


class _File:
    """A file on any fsspec filesystem. Each read costs a second request, for the version."""

    def __init__(self, place: Place, filesystem: Any, path: str) -> None:
        self._place, self._filesystem, self._path = place, filesystem, path

    def stat(self) -> Reply:
        with self._place.in_use() as (filesystem, path):
            refresh(filesystem, path)
            info = filesystem.info(path)
        if info["type"] == "directory":
            raise IsADirectoryError("it is a folder")
        return Reply(b"", int(info["size"]), version_in(info))

    def begin(self, stop: int) -> Reply:
        return self.read(0, min(stop, now.size)) if (now := self.stat()).size else now

    def read(self, start: int, stop: int) -> Reply:
        with self._place.in_use() as (filesystem, path):
            exactly = {"cache_type": "none"} if self._place.protocol == "ftp" else {}
            data = filesystem.cat_file(path, start=start, end=stop, **exactly)
        return self.stat()._replace(data=bytes(data))

    def whole(self) -> bytes:
        with self._place.in_use() as (filesystem, path):
            if not filesystem.async_impl:  # it may take the size from a listing
                refresh(filesystem, path)
            return bytes(filesystem.cat_file(path))


class _BufferedFile(_File):
    """A file on a filesystem that has only buffered files. Its version is asked for at intervals."""

    _open: Any = None
    _known, _asked_at = Reply(b"", 0, ""), -math.inf

    def stat(self) -> Reply:
        if (now := super().stat()) != self._known:
            self._open = None
        self._known, self._asked_at = now, time.monotonic()
        return now

    def begin(self, stop: int) -> Reply:
        self._open, now = None, self.stat()
        return now._replace(data=self.read(0, stop).data)

    def read(self, start: int, stop: int) -> Reply:
        with self._place.in_use() as (filesystem, path):
            file, self._open = self._open, None  # a failure leaves it in an unknown state
            file = file or filesystem.open(path, "rb", cache_type="none")
            file.seek(start)
            data, self._open = bytes(file.read(stop - start)), file
        is_short = len(data) < min(stop, self._known.size) - start
        if is_short or time.monotonic() - self._asked_at > CHECK_SECONDS:
            return self.stat()._replace(data=data)
        return Reply(data, self._known.size, None)


class _S3File(_File):
    """A file on S3, where a reply tells its version."""

    def begin(self, stop: int) -> Reply:
        return self.read(0, stop)

    def read(self, start: int, stop: int) -> Reply:
        try:
            data, response = s3.get(self._filesystem, self._path, Range=f"bytes={start}-{stop - 1}")
        except (FileNotFoundError, PermissionError):
            raise
        except OSError:
            if (now := self.stat()).size <= start:  # replaced by a shorter file
                return now
            raise
        return Reply(data, int(response["ContentRange"].rpartition("/")[2]), response["ETag"])

    def whole(self) -> bytes:
        return s3.get(self._filesystem, self._path)[0]


class _CopiedFile(_File):
    """A file behind one of fsspec's caches, read from the local copy.

    The caches of whole files download straight to the copy's final name, and then take what a broken
    download left for the file (test_remote.py::test_a_broken_download_is_not_taken_for_the_file).
    """

    _size: int | None = None

    def stat(self) -> Reply:
        self._size = None
        return self.read(0, 0)

    def read(self, start: int, stop: int) -> Reply:
        try:
            return self._read(start, stop)
        except FileNotFoundError:  # fsspec says so of any failure over HTTP, so the host is asked why
            if (origin := self._place.inner).protocol not in ("http", "https"):
                raise
            _file(origin).stat()
            raise OSError("the download failed") from None

    def _open(self) -> Any:
        try:
            return self._filesystem.open(self._path, "rb")
        except BaseException:
            if self._place.protocol in _FILE_CACHES:
                name = self._filesystem.hash_name(self._path)
                with contextlib.suppress(OSError):
                    os.remove(os.path.join(self._filesystem.storage[-1], name))
            raise

    def _read(self, start: int, stop: int) -> Reply:
        with lock_for(self._filesystem):
            with self._open() as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(start)
                data = file.read(stop - start)
            if size != self._size and not self._filesystem.compression:
                if self._filesystem.size(self._path) not in (None, size):
                    if self._place.protocol in _BLOCK_CACHES:  # which cannot forget just one file
                        raise VideoError(
                            f"{self._place}: the file has changed since fsspec cached its blocks. Delete "
                            f"{self._filesystem.storage[-1]} and start again, or use simplecache::."
                        )
                    os.remove(file.name)
                    raise OSError("the local copy is incomplete or out of date")
                self._size = size
        return Reply(data, size, "")


class _Member(_File):
    """A file in an archive. It stays open, since seeking in a freshly opened one reads it from its start."""

    _member: Any = None
    _version = ""  # of the archive, when the member was opened

    def stat(self) -> Reply:
        return self.read(0, 0)

    def read(self, start: int, stop: int) -> Reply:
        version = self._archive_version()
        with lock_for(self._filesystem):
            member, self._member = self._member, None  # a failure leaves it at an unknown position
            if member is None or version != self._version:
                self._filesystem, self._version = self._place.connect()[0], version
                self._filesystem.info(self._path)  # `open` raises KeyError for an absent member
                member = self._filesystem.open(self._path, "rb")
            member.seek(start)
            data, self._member = member.read(stop - start), member
            return Reply(data, self._filesystem.size(self._path), version)

    def _archive_version(self) -> str:
        archive = self._place.archive
        assert archive is not None
        if archive.local:
            status = os.stat(archive.url)
            return f"{status.st_size} {status.st_mtime_ns}"
        reply = _file(archive).read(0, 1)
        return f"{reply.size} {reply.version}"


def _new_file(place: Place) -> HttpFile | _File:
    filesystem, path = place.connect()
    protocol = place.protocol
    if protocol in ("http", "https"):
        return HttpFile(place, filesystem, path)
    if protocol in s3.PROTOCOLS:
        return _S3File(place, filesystem, path)
    if protocol in CACHES:
        return _CopiedFile(place, filesystem, path)
    if place.archive:
        return _Member(place, filesystem, path)
    is_buffered = type(filesystem).cat_file is AbstractFileSystem.cat_file and not filesystem.async_impl
    return (_BufferedFile if is_buffered else _File)(place, filesystem, path)


def _file(place: Place) -> HttpFile | _File:
    return _kept_file(place, limit("timeout-seconds"))


@lru_cache(maxsize=64)
def _kept_file(place: Place, timeout_seconds: int) -> HttpFile | _File:
    """The timeout is part of the key, since a file keeps the connection that it was made with."""
    return _new_file(place)


after_fork(_kept_file.cache_clear)
