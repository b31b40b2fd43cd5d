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

_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-(\d+)|\*)/(\d+|\*)", re.IGNORECASE)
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
        self._place, self._filesystem, self._url = place, filesystem, url
        self._lock = threading.Lock()
        self._has_ranges = False
        self._copy: IO[bytes] | None = None
        self._copied = Reply(b"", 0, "")
        self._target: Any = None  # where the URL last led, if elsewhere
        self._sizes: dict[str, int] = {}  # by version, for a server that does not tell

    def stat(self) -> Reply:
        return self.begin(1)  # signed URLs allow GET only, so HEAD won't do

    def begin(self, stop: int) -> Reply:
        with self._lock:
            self._target, self._sizes = None, {}
            reply = self._ask(0, stop)
        return reply or self.read(0, stop)

    def read(self, start: int, stop: int) -> Reply:
        if self._has_ranges and (reply := wait(self._filesystem, self._range(start, stop, download=False))):
            return reply
        with self._lock:  # until the server is known, other threads wait: each would start a download
            if self._copy is None and (reply := self._ask(start, stop)):
                return reply
            assert self._copy is not None
            self._copy.seek(start)
            return self._copied._replace(data=self._copy.read(stop - start))

    def whole(self) -> bytes:
        async def get() -> bytes:
            async with await self._get({}) as response:
                if response.status != 200:
                    raise_for_status(response.status, response.headers)
                return bytes(await response.read())

        return wait(self._filesystem, get())

    def __del__(self) -> None:
        self._keep(None)

    def _ask(self, start: int, stop: int) -> Reply | None:
        reply = wait(self._filesystem, self._range(start, stop, download=True))
        self._has_ranges = reply is not None
        if self._has_ranges:
            self._keep(None)
        return reply

    async def _get(self, own_headers: dict[str, str]) -> Any:
        """A response. A redirect's target is asked directly until it refuses, as a signed one will."""
        settings, url = dict(self._filesystem.kwargs), self._filesystem.encode_url(self._url)
        session = await self._filesystem.set_session()
        headers = {**settings.pop("headers", {}), **own_headers}
        if target := self._target:
            is_own = target.origin() == url.origin()
            sent = {
                key: value for key, value in headers.items() if is_own or key.lower() not in _PRIVATE_HEADERS
            }
            kept = {
                key: value
                for key, value in settings.items()
                if key != "params" and (is_own or key not in ("auth", "cookies"))
            }
            try:
                response = await session.get(target, headers=sent, **kept)
            except Exception:
                self._target = None
                raise
            is_a_page = response.status == 200 and "Range" in headers and self._has_ranges  # such as a login
            must_wait = response.status == 429 or "Retry-After" in response.headers
            if must_wait or response.status == 416 or (response.status < 400 and not is_a_page):
                return response
            response.release()
        response = await session.get(url, headers=headers, **settings)
        # The session would send its own credentials to any host that is asked directly.
        may_keep = response.url.origin() == url.origin() or not self._filesystem.client_kwargs.keys() & {
            "auth",
            "headers",
        }
        self._target = response.url if response.history and may_keep else None
        return response

    async def _range(self, start: int, stop: int, download: bool) -> Reply | None:
        """The reply for a range, or None if the server offers the whole file instead."""
        parts: list[bytes] = []
        versions = set()
        while True:  # a server may answer with less than the range that was asked for
            async with await self._get({"Range": f"bytes={start}-{stop - 1}", **_AS_STORED}) as response:
                version = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
                if response.status == 200:
                    if download:
                        await self._download(response, version)
                    return None
                found = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
                if response.status == 416:
                    return Reply(b"", int(found[3]) if found and found[3] != "*" else 0, version)
                if response.status != 206:
                    raise_for_status(response.status, response.headers)
                body = await response.read()
            if not (found and body and found.group(1, 2) == (str(start), str(start + len(body) - 1))):
                raise OSError("the reply does not hold the range that was asked for")
            versions.add(version)
            if len(versions) > 1:
                raise OSError("the file changed between two parts of a range")
            parts.append(body[: stop - start])
            start += len(body)
            if found[3] == "*" and version not in self._sizes:
                self._sizes = {version: await self._find_size(start)}
            size = self._sizes[version] if found[3] == "*" else int(found[3])
            if start >= min(stop, size):
                return Reply(b"".join(parts), size, version)

    async def _find_size(self, known: int) -> int:
        """Ask for all the rest, and read only where it ends, until the server says that there is no more."""
        while True:
            async with await self._get({"Range": f"bytes={known}-", **_AS_STORED}) as response:
                found = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
                if response.status not in (206, 416):
                    raise_for_status(response.status, response.headers)
                if response.status == 416 or not (found and found[2]) or int(found[2]) < known:
                    return known
                known = int(found[2]) + 1

    async def _download(self, response: Any, version: str) -> None:
        if self._copy and version and (response.content_length, version) == self._copied[1:]:
            return
        file, most = tempfile.TemporaryFile(), limit("disk-cache")  # noqa: SIM115 (`_keep` closes it)
        try:
            async for block in response.content.iter_chunked(2**20):
                file.write(block)
                if max(file.tell(), response.content_length or 0) > most:
                    raise VideoError(
                        f"{self._place}: the server ignores Range requests and the file is larger than "
                        "videoarray.disk-cache. Download the file, or raise that limit."
                    )
            file.flush()
        except BaseException:
            file.close()
            raise
        self._keep(file)
        self._copied = Reply(b"", file.tell(), version)

    def _keep(self, copy: IO[bytes] | None) -> None:
        if self._copy:
            self._copy.close()
        self._copy = copy
