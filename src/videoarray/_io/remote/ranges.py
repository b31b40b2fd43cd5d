"""Byte ranges from a remote store, each with the size and version of the file that it came from."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import fsspec
from fsspec import AbstractFileSystem

from videoarray._io.place import Place
from videoarray._io.remote import archives, s3
from videoarray._io.remote.connections import lock_for, lock_of_class, refresh
from videoarray._io.remote.http import HttpFile, Reply
from videoarray._model.errors import VideoError
from videoarray._model.identity import LATER_VERSION
from videoarray._runtime.forking import after_fork
from videoarray._runtime.limits import limit

_FILE_CACHES = ("simplecache", "filecache")
_BLOCK_CACHES = ("blockcache", "cached")
CACHES = _FILE_CACHES + _BLOCK_CACHES
_VERSION_KEYS = ("ETag", "etag", "generation", "CRC", "mtime", "LastModified", "last_modified", "created")
_LATER_KEYS = ("modify", "modificationTime", "blob_id")  # of FTP, WebHDFS and Hugging Face
CHECK_SECONDS = 2.0  # how often a `_BufferedFile` asks for its version


def stat(place: Place) -> Reply:
    """The size and version of the file as it is now."""
    return place.retry(_file(place).stat)


def version_in(info: dict[str, Any]) -> str:
    """The ETag, date or other version in fsspec's `info` of a file, or an empty string."""
    for key in _VERSION_KEYS:
        if info.get(key):
            return str(info[key])
    for key in _LATER_KEYS:
        if info.get(key):
            return f"{LATER_VERSION}{info[key]}"
    return ""


def begin(place: Place, stop: int) -> Reply:
    """The start of the file as it is now, whatever was known of it before."""
    return _whole_reply(place, lambda: _file(place).begin(stop), 0, stop)


def fetch(place: Place, start: int, stop: int) -> Reply:
    """A range of the file, in one request unless that fails. It has all the bytes that the file has there."""
    return _whole_reply(place, lambda: _file(place).read(start, stop), start, stop)


def _whole_reply(place: Place, ask: Callable[[], Reply], start: int, stop: int) -> Reply:
    """Call `ask` with retries, where a reply with the wrong number of bytes counts as a failure."""

    def attempt() -> Reply:
        reply = ask()
        if len(reply.data) != max(0, min(stop, reply.size) - start):
            raise OSError(f"got {len(reply.data)} of {stop - start} bytes")
        return reply

    return place.retry(attempt)


def whole(place: Place) -> bytes:
    """All of a file, in one request."""
    return place.retry(_new_file(place).whole)


class _FsspecFile:
    """A file on any fsspec filesystem. Each read costs a second request, for the version.

    Its methods are those of `HttpFile`. The subclasses serve filesystems that allow or need something else.
    """

    def __init__(self, place: Place, filesystem: Any, path: str) -> None:
        self._place = place
        self._filesystem = filesystem
        self._path = path

    def stat(self) -> Reply:
        with self._place.in_use() as (filesystem, path):
            refresh(filesystem, path)
            info = filesystem.info(path)
        if info["type"] == "directory":
            raise IsADirectoryError("it is a folder")
        return Reply(b"", int(info["size"]), version_in(info))

    def begin(self, stop: int) -> Reply:
        current = self.stat()
        if current.size == 0:
            return current
        return self.read(0, min(stop, current.size))

    def read(self, start: int, stop: int) -> Reply:
        with self._place.in_use() as (filesystem, path):
            no_read_ahead = {"cache_type": "none"} if self._place.protocol == "ftp" else {}
            data = filesystem.cat_file(path, start=start, end=stop, **no_read_ahead)
        return self.stat()._replace(data=bytes(data))

    def whole(self) -> bytes:
        with self._place.in_use() as (filesystem, path):
            if not filesystem.async_impl:  # it may take the size from a listing
                refresh(filesystem, path)
            return bytes(filesystem.cat_file(path))


class _BufferedFile(_FsspecFile):
    """A file on a filesystem that has only buffered files. Its version is asked for at intervals."""

    _open_file: Any = None
    _last_stat = Reply(b"", 0, "")
    _last_stat_time = -math.inf

    def stat(self) -> Reply:
        current = super().stat()
        if current != self._last_stat:
            self._open_file = None
        self._last_stat = current
        self._last_stat_time = time.monotonic()
        return current

    def begin(self, stop: int) -> Reply:
        current = self.stat()
        self._open_file = None
        return current._replace(data=self.read(0, stop).data)

    def read(self, start: int, stop: int) -> Reply:
        with self._place.in_use() as (filesystem, path):
            file = self._open_file or filesystem.open(path, "rb", cache_type="none")
            self._open_file = None  # a failure leaves it in an unknown state
            file.seek(start)
            data = bytes(file.read(stop - start))
            self._open_file = file
        is_short = len(data) < min(stop, self._last_stat.size) - start
        if is_short or time.monotonic() - self._last_stat_time > CHECK_SECONDS:
            return self.stat()._replace(data=data)
        return Reply(data, self._last_stat.size, None)


class _S3File(_FsspecFile):
    """A file on S3, where a reply tells its version."""

    def begin(self, stop: int) -> Reply:
        return self.read(0, stop)

    def read(self, start: int, stop: int) -> Reply:
        try:
            data, response = s3.get(self._filesystem, self._path, Range=f"bytes={start}-{stop - 1}")
        except (FileNotFoundError, PermissionError):
            raise
        except OSError:
            current = self.stat()
            if current.size <= start:  # replaced by a shorter file
                return current
            raise
        _, _, size = response["ContentRange"].rpartition("/")
        return Reply(data, int(size), response["ETag"])

    def whole(self) -> bytes:
        data, _ = s3.get(self._filesystem, self._path)
        return data


class _CopiedFile(_FsspecFile):
    """A file behind one of fsspec's caches, read from the local copy.

    The caches of whole files download straight to the copy's final name, and then take what a broken
    download left for the file (test_remote.py::test_a_broken_download_is_not_taken_for_the_file).
    """

    _checked_size: int | None = None  # of the copy, once the remote file was found to have the same

    def stat(self) -> Reply:
        self._checked_size = None
        return self.read(0, 0)

    def read(self, start: int, stop: int) -> Reply:
        try:
            return self._read(start, stop)
        except FileNotFoundError:  # fsspec says so of any failure over HTTP, so the host is asked why
            remote = self._place.inner
            if remote.protocol not in ("http", "https"):
                raise
            _file(remote).stat()
            raise OSError("the download failed") from None

    def _open_copy(self) -> Any:
        """Open the local copy, which fsspec first downloads if need be. A broken download is deleted."""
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
            with self._open_copy() as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(start)
                data = file.read(stop - start)
            if size != self._checked_size and not self._filesystem.compression:
                self._check_copy(file, size)
                self._checked_size = size
        return Reply(data, size, "")

    def _check_copy(self, copy: Any, copy_size: int) -> None:
        """Raise if the remote file has another size. The copy is deleted, so that a retry downloads it."""
        if self._filesystem.size(self._path) in (None, copy_size):
            return
        if self._place.protocol in _BLOCK_CACHES:  # which cannot forget just one file
            raise VideoError(
                f"{self._place}: the file has changed since fsspec cached its blocks. Delete "
                f"{self._filesystem.storage[-1]} and start again, or use simplecache::."
            )
        os.remove(copy.name)
        raise OSError("the local copy is incomplete or out of date")


class _ArchiveMember:
    """A file in an archive. It stays open, since seeking in a freshly opened one reads it from its start.

    Its methods are those of `HttpFile`.
    """

    def __init__(self, place: Place) -> None:
        self._place = place
        first_link, _, _ = place.url.partition("::")
        self._path = archives.without_leading_dot(first_link)
        self._archive: Any = None
        self._member: Any = None
        self._size = 0
        self._version = ""  # of the archive, when the member was opened

    def stat(self) -> Reply:
        return self.read(0, 0)

    def begin(self, stop: int) -> Reply:
        return self.read(0, stop)

    def whole(self) -> bytes:
        return self.read(0, self.stat().size).data

    def read(self, start: int, stop: int) -> Reply:
        version = self._archive_version()
        with lock_of_class(fsspec.get_filesystem_class(self._place.protocol)):
            try:
                with self._place.blaming_archive():
                    return self._read(start, stop, version)
            except FileNotFoundError:
                raise
            except BaseException:  # it may leave the member or the archive in an unknown state
                self._member = None
                _opened_archive.cache_clear()
                raise

    def _read(self, start: int, stop: int, version: str) -> Reply:
        if self._member is None or version != self._version:
            root = self._place.edited(lambda _: "")
            archive = _opened_archive(root, version, limit("timeout-seconds"))
            info = archive.info(self._path)  # `open` raises KeyError for an absent member
            if info["type"] == "directory":
                raise IsADirectoryError("it is a folder")
            self._member = archive.open(self._path, "rb")
            self._archive = archive  # which closes its file when it is dropped
            self._size = info["size"]
            self._version = version
        self._member.seek(start)
        return Reply(self._member.read(stop - start), self._size, version)

    def _archive_version(self) -> str:
        archive = self._place.archive
        assert archive is not None
        if archive.local:
            status = os.stat(archive.url)
            return f"{status.st_size} {status.st_mtime_ns}"
        reply = _file(archive).read(0, 1)
        return f"{reply.size} {reply.version}"


@lru_cache(maxsize=32)
def _opened_archive(root: Place, version: str, timeout_seconds: int) -> Any:
    """The filesystem of one version of an archive. Its members share it, since opening it lists them all."""
    with root.in_use() as (filesystem, _):
        return filesystem


_RemoteFile = HttpFile | _FsspecFile | _ArchiveMember


def _new_file(place: Place) -> _RemoteFile:
    """Make the kind of remote file that suits the place's filesystem."""
    if place.archive:
        return _ArchiveMember(place)
    filesystem, path = place.connect()
    protocol = place.protocol
    if protocol in ("http", "https"):
        return HttpFile(place, filesystem, path)
    if protocol in s3.PROTOCOLS:
        return _S3File(place, filesystem, path)
    if protocol in CACHES:
        return _CopiedFile(place, filesystem, path)
    is_buffered = type(filesystem).cat_file is AbstractFileSystem.cat_file and not filesystem.async_impl
    if is_buffered:
        return _BufferedFile(place, filesystem, path)
    return _FsspecFile(place, filesystem, path)


def _file(place: Place) -> _RemoteFile:
    """The remote file for a place. It is kept between reads, with what it has learned of the server."""
    timeout_seconds = limit("timeout-seconds")
    # Threads that miss the cache at once each get a file of their own, and each might download all of it. The
    # cache keeps only the first, so a second look-up gives them all the same one.
    _kept_file(place, timeout_seconds)
    return _kept_file(place, timeout_seconds)


@lru_cache(maxsize=64)
def _kept_file(place: Place, timeout_seconds: int) -> _RemoteFile:
    """The timeout is part of the key, since a file keeps the connection that it was made with."""
    return _new_file(place)


after_fork(_kept_file.cache_clear)
after_fork(_opened_archive.cache_clear)
