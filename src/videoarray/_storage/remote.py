"""Byte ranges from a remote store, each checked against the version of the file that was opened.

fsspec's own `cat_file` hides the status and the validators of a reply, so it takes a whole file for a range
and a new file for the old one. HTTP and S3 are therefore asked directly, through fsspec's connections.
"""

import asyncio
import re
import tempfile
import threading
from collections.abc import Coroutine
from functools import lru_cache
from typing import IO, Any, NamedTuple, TypeVar

from videoarray._storage.place import Place
from videoarray._values.errors import VideoError
from videoarray._values.forking import after_fork
from videoarray._values.limits import limit

T = TypeVar("T")
_VERSION_KEYS = ("ETag", "etag", "generation", "CRC", "mtime", "LastModified", "last_modified", "created")


class Reply(NamedTuple):
    data: bytes
    size: int  # of the whole file
    version: str


class _Download:
    """The whole file, from a server that ignores Range."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.file: IO[bytes] | None = None
        self.size, self.version = 0, ""

    def read(self, start: int, stop: int) -> Reply:
        assert self.file is not None
        with self.lock:
            self.file.seek(start)
            return Reply(self.file.read(stop - start), self.size, self.version)

    def __del__(self) -> None:
        if self.file:
            self.file.close()


@lru_cache(maxsize=64)
def _download(place: Place) -> _Download:
    return _Download()


after_fork(_download.cache_clear)


def stat(place: Place) -> Reply:
    """The size and version of the file as it is now."""
    filesystem, path = place.connect()
    if "http" in filesystem.protocol:  # signed URLs allow GET only, so HEAD won't do
        return place.retry(lambda: _wait(filesystem, _http_range(place, 0, 1)))
    return place.retry(lambda: _described(filesystem, path, b""))


def fetch(place: Place, start: int, stop: int) -> Reply:
    """One request, or several after failures; never fewer bytes than the file has in that range."""
    filesystem, path = place.connect()

    def attempt() -> Reply:
        if "http" in filesystem.protocol:
            whole = _download(place)
            reply = (
                whole.read(start, stop) if whole.file else _wait(filesystem, _http_range(place, start, stop))
            )
        elif "s3" in filesystem.protocol and hasattr(type(filesystem), "split_path"):
            reply = _s3_range(filesystem, path, start, stop)
        else:
            with filesystem.open(path, "rb", **_no_read_ahead(filesystem)) as file:
                file.seek(start)
                reply = _described(filesystem, path, file.read(stop - start))
        if len(reply.data) != max(0, min(stop, reply.size) - start):
            raise OSError(f"got {len(reply.data)} of {stop - start} bytes")
        return reply

    return place.retry(attempt)


def _no_read_ahead(filesystem: Any) -> dict[str, str]:
    return {"cache_type": "none"} if filesystem.async_impl else {}


def _described(filesystem: Any, path: str, data: bytes) -> Reply:
    if hasattr(filesystem, "cache_size"):  # one of fsspec's caches: the local copy is the file
        with filesystem.open(path, "rb") as file:
            return Reply(data, file.seek(0, 2), "")
    filesystem.invalidate_cache(path)
    info = filesystem.info(path)
    if info["type"] == "directory":
        raise IsADirectoryError("it is a folder")
    return Reply(data, int(info["size"]), next((str(info[k]) for k in _VERSION_KEYS if info.get(k)), ""))


def _wait(filesystem: Any, request: Coroutine[Any, Any, T]) -> T:
    future = asyncio.run_coroutine_threadsafe(request, filesystem.loop)
    try:
        while True:
            try:
                return future.result(0.25)  # on Windows an endless wait cannot be interrupted
            except TimeoutError:
                if future.done():
                    return future.result()
    finally:
        future.cancel()


async def _http_range(place: Place, start: int, stop: int) -> Reply:
    import aiohttp

    filesystem, url = place.connect()
    settings = dict(filesystem.kwargs)
    headers = {**settings.pop("headers", {}), "Accept-Encoding": "identity"}
    if "timeout" not in filesystem.client_kwargs:
        seconds = limit("timeout-seconds")
        settings.setdefault("timeout", aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds))
    session = await filesystem.set_session()
    data = b""
    while True:  # a server may answer with less than the range that was asked for
        headers["Range"] = f"bytes={start + len(data)}-{stop - 1}"
        async with session.get(filesystem.encode_url(url), headers=headers, **settings) as reply:
            version = reply.headers.get("ETag") or reply.headers.get("Last-Modified", "")
            if reply.status == 200:
                return (await _save_whole(place, reply, version)).read(start, stop)
            found = re.fullmatch(r"bytes (?:(\d+)-(\d+)|\*)/(\d+)", reply.headers.get("Content-Range", ""))
            if reply.status == 416:
                return Reply(b"", int(found[3]) if found else 0, version)
            _raise_for_status(reply.status)
            body = await reply.read()
            if (
                not found
                or int(found[1]) != start + len(data)
                or len(body) != int(found[2]) + 1 - int(found[1])
            ):
                raise OSError("the reply does not hold the range that was asked for")
            data += body
            if start + len(data) >= min(stop, int(found[3])):
                return Reply(data[: stop - start], int(found[3]), version)


def _raise_for_status(status: int) -> None:
    if status in (404, 410):
        raise FileNotFoundError
    if status in (401, 403):
        raise PermissionError(f"the server refused access (HTTP {status})")
    if status != 206:
        raise (OSError if status >= 500 or status in (408, 429) else ValueError)(f"HTTP {status}")


async def _save_whole(place: Place, reply: Any, version: str) -> _Download:
    whole = _download(place)
    if whole.file and version and (version, reply.content_length) == (whole.version, whole.size):
        return whole
    file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as `whole`)
    try:
        async for block in reply.content.iter_chunked(2**20):
            file.write(block)
            if file.tell() > limit("disk-cache"):
                raise VideoError(
                    f"{place}: the server ignores Range requests and the file is larger than "
                    "videoarray.disk-cache. Download the file, or raise that limit."
                )
    except BaseException:
        file.close()
        raise
    with whole.lock:
        if whole.file:
            whole.file.close()
        whole.file, whole.size, whole.version = file, file.tell(), version
    return whole


def _s3_range(filesystem: Any, path: str, start: int, stop: int) -> Reply:
    bucket, key, version_id = filesystem.split_path(path)
    extra = {**filesystem.req_kw, **({"VersionId": version_id} if version_id else {})}
    try:
        reply = filesystem.call_s3(
            "get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", **extra
        )
    except OSError:
        if (now := _described(filesystem, path, b"")).size <= start:  # replaced by a shorter file
            return now
        raise
    data = _wait(filesystem, reply["Body"].read())
    return Reply(data, int(reply["ContentRange"].rpartition("/")[2]), reply["ETag"])
