"""A file on an HTTP server, asked for through fsspec's session.

fsspec's own `cat_file` hides the status and the validators of a reply, so it takes a whole file for a range
and a new file for the old one.
"""

import re
import tempfile
import threading
from typing import IO, Any, NamedTuple

from videoarray._io.place import Place
from videoarray._io.remote.connections import wait
from videoarray._io.retries import raise_for_status
from videoarray._model.errors import VideoError
from videoarray._runtime.limits import limit

_CONTENT_RANGE = re.compile(r"bytes (?:(?P<first>\d+)-(?P<last>\d+)|\*)/(?P<size>\d+|\*)", re.IGNORECASE)
_AS_STORED = {"Accept-Encoding": "identity"}
_PRIVATE_HEADERS = ("authorization", "cookie", "proxy-authorization")  # as aiohttp drops them in a redirect


class Reply(NamedTuple):
    """A store's answer to a request for a range: the bytes, and the size and version of the whole file."""

    data: bytes
    size: int
    version: str | None  # None if it was not asked for this time


class HttpFile:
    """A file on an HTTP server. If the server ignores Range, it is downloaded once to a temporary file."""

    def __init__(self, place: Place, filesystem: Any, url: str) -> None:
        self._place = place
        self._filesystem = filesystem
        self._url = url
        self._lock = threading.Lock()
        self._serves_ranges = False  # False also until the server has first been asked
        self._copy: IO[bytes] | None = None  # the temporary file
        self._copy_size = 0
        self._copy_version = ""
        self._redirect_target: Any = None  # where the URL last led, if elsewhere
        self._size_by_version: dict[str, int] = {}  # for a server that does not tell the size

    def stat(self) -> Reply:
        """The size and version of the file as it is now."""
        return self.begin(1)  # signed URLs allow GET only, so HEAD won't do

    def begin(self, stop: int) -> Reply:
        """The first bytes of the file as it is now. What was known of its redirect and size is forgotten."""
        with self._lock:
            self._redirect_target = None
            self._size_by_version = {}
            reply = self._range_or_download(0, stop)
        if reply is None:
            return self.read(0, stop)
        return reply

    def read(self, start: int, stop: int) -> Reply:
        """A range of bytes, from the server if it serves ranges, and else from the temporary file."""
        if self._serves_ranges:
            reply = wait(self._filesystem, self._request_range(start, stop, may_download=False))
            if reply is not None:
                return reply
        with self._lock:  # until the server is known, other threads wait: each would start a download
            if self._copy is None:
                reply = self._range_or_download(start, stop)
                if reply is not None:
                    return reply
            assert self._copy is not None
            self._copy.seek(start)
            return Reply(self._copy.read(stop - start), self._copy_size, self._copy_version)

    def whole(self) -> bytes:
        """All of the file, in one request."""

        async def get() -> bytes:
            async with await self._get({}) as response:
                if response.status != 200:
                    raise_for_status(response.status, response.headers)
                return bytes(await response.read())

        return wait(self._filesystem, get())

    def __del__(self) -> None:
        self._replace_copy(None)

    def _range_or_download(self, start: int, stop: int) -> Reply | None:
        """Ask for a range. If the server sends the whole file instead, save that, and return None."""
        reply = wait(self._filesystem, self._request_range(start, stop, may_download=True))
        self._serves_ranges = reply is not None
        if self._serves_ranges:
            self._replace_copy(None)
        return reply

    async def _get(self, extra_headers: dict[str, str]) -> Any:
        """Send a GET. A redirect's target is asked directly until it refuses, as a signed one will."""
        settings = dict(self._filesystem.kwargs)
        url = self._filesystem.encode_url(self._url)
        session = await self._filesystem.set_session()
        headers = {**settings.pop("headers", {}), **extra_headers}
        if self._redirect_target:
            response = await self._get_from_redirect_target(session, url, headers, settings)
            if response is not None:
                return response
        response = await session.get(url, headers=headers, **settings)
        # The session would send its own credentials to any host that is asked directly.
        session_has_credentials = bool(self._filesystem.client_kwargs.keys() & {"auth", "headers"})
        may_ask_directly = response.url.origin() == url.origin() or not session_has_credentials
        self._redirect_target = response.url if response.history and may_ask_directly else None
        return response

    async def _get_from_redirect_target(
        self, session: Any, url: Any, headers: dict[str, str], settings: dict[str, Any]
    ) -> Any:
        """The response from where `url` last led, or None if that refuses. Other hosts get no secrets."""
        target = self._redirect_target
        settings = {key: value for key, value in settings.items() if key != "params"}
        if target.origin() != url.origin():
            headers = {key: value for key, value in headers.items() if key.lower() not in _PRIVATE_HEADERS}
            settings = {key: value for key, value in settings.items() if key not in ("auth", "cookies")}
        try:
            response = await session.get(target, headers=headers, **settings)
        except Exception:
            self._redirect_target = None
            raise
        is_a_page = response.status == 200 and "Range" in headers and self._serves_ranges  # such as a login
        must_wait = response.status == 429 or "Retry-After" in response.headers
        is_past_the_end = response.status == 416
        if must_wait or is_past_the_end or (response.status < 400 and not is_a_page):
            return response
        response.release()
        return None

    async def _request_range(self, start: int, stop: int, may_download: bool) -> Reply | None:
        """The reply for a range, or None if the server offers the whole file instead.

        With `may_download`, that whole file is saved.
        """
        parts: list[bytes] = []
        versions = set()
        while True:  # a server may answer with less than the range that was asked for
            async with await self._get({"Range": f"bytes={start}-{stop - 1}", **_AS_STORED}) as response:
                version = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
                if response.status == 200:
                    if may_download:
                        await self._download(response, version)
                    return None
                content_range = _content_range(response)
                if response.status == 416:  # the range begins past the end
                    if content_range and content_range["size"] != "*":
                        return Reply(b"", int(content_range["size"]), version)
                    return Reply(b"", 0, version)
                if response.status != 206:
                    raise_for_status(response.status, response.headers)
                body = await response.read()

            first_and_last = (str(start), str(start + len(body) - 1))
            if not body or not content_range or content_range.group("first", "last") != first_and_last:
                raise OSError("the reply does not hold the range that was asked for")
            versions.add(version)
            if len(versions) > 1:
                raise OSError("the file changed between two parts of a range")
            parts.append(body[: stop - start])
            start += len(body)
            size = await self._file_size(content_range["size"], version, at_least=start)
            if start >= min(stop, size):
                return Reply(b"".join(parts), size, version)

    async def _file_size(self, stated_size: str, version: str, at_least: int) -> int:
        """The size that a Content-Range states. Where that is ``*``, it is found out once a version."""
        if stated_size != "*":
            return int(stated_size)
        if version not in self._size_by_version:
            self._size_by_version = {version: await self._find_size(at_least)}
        return self._size_by_version[version]

    async def _find_size(self, at_least: int) -> int:
        """Ask for all the rest, and read only where it ends, until the server says that there is no more."""
        size = at_least
        while True:
            async with await self._get({"Range": f"bytes={size}-", **_AS_STORED}) as response:
                if response.status == 416:
                    return size
                if response.status != 206:
                    raise_for_status(response.status, response.headers)
                content_range = _content_range(response)
                if not content_range or not content_range["last"] or int(content_range["last"]) < size:
                    return size
                size = int(content_range["last"]) + 1

    async def _download(self, response: Any, version: str) -> None:
        """Save the body of a response as the temporary file, unless that already has this version."""
        is_unchanged = version == self._copy_version and response.content_length == self._copy_size
        if self._copy and version and is_unchanged:
            return
        most_bytes = limit("disk-cache")
        file = tempfile.TemporaryFile()  # noqa: SIM115 (`_replace_copy` closes it)
        try:
            async for block in response.content.iter_chunked(2**20):
                file.write(block)
                if max(file.tell(), response.content_length or 0) > most_bytes:
                    raise VideoError(
                        f"{self._place}: the server ignores Range requests and the file is larger than "
                        "videoarray.disk-cache. Download the file, or raise that limit."
                    )
            file.flush()
        except BaseException:
            file.close()
            raise
        self._replace_copy(file)
        self._copy_size = file.tell()
        self._copy_version = version

    def _replace_copy(self, copy: IO[bytes] | None) -> None:
        """Close the temporary file, which deletes it, and keep this one instead."""
        if self._copy:
            self._copy.close()
        self._copy = copy


def _content_range(response: Any) -> re.Match[str] | None:
    return _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
