"""One version of one file: what it holds, and its bytes.

A source holds no handle. A local read opens the file, checks that it is still the same and closes it, which
costs microseconds and leaves nothing to leak, to lock or to share across a fork.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from videoarray._io import queries
from videoarray._io.place import Place
from videoarray._io.remote import ranges
from videoarray._io.remote.byte_cache import BYTE_CACHE
from videoarray._io.retries import LASTING, attempts
from videoarray._model.errors import VideoError
from videoarray._model.identity import Content, digest_of, token_of
from videoarray._model.lazy import cached_property
from videoarray._runtime.look_ahead import map_in_order

END_BYTES = 2**18
SAMPLE_BYTES = 4096
SAMPLES = 16
REQUESTS, BATCH_RANGES = 16, 256


@dataclass(frozen=True)
class Source:
    """One version of one file."""

    place: Place
    content: Content

    @classmethod
    def open(cls, place: Place) -> "Source":
        if place.local:
            status = os.stat(place.url)
            if not stat.S_ISREG(status.st_mode):
                raise VideoError(f"{place}: not a regular file. Save a pipe or a device to a file first.")
            content = Content(status.st_size, str(status.st_mtime_ns))
        else:
            content = Content(*ranges.stat(place)[1:])
        content = content._replace(samples=cls(place, content)._samples())
        links = [] if place.local else place.url.split("::")
        selectors = [pair for link in links for pair in queries.selectors(link)]
        return cls(place, content._replace(query=digest_of(content.id, selectors) if selectors else ""))

    @cached_property
    def size(self) -> int:
        return self.content.size

    @cached_property
    def token(self) -> str:
        return token_of(self.place.url, self.place.options_token, self.content.id)

    def read(self, start: int, stop: int, reach: int = 0) -> bytes:
        """The bytes from `start` to `stop` or the end of the file. A remote request goes on to `reach`."""
        stop = min(stop, self.size)
        if not 0 <= start < stop:
            return b""
        if self.place.local:
            return self._read_local([(start, stop)])[0]
        return BYTE_CACHE.read(self.token, start, stop, min(max(stop, reach), self.size), self._fetch)

    def read_each(self, ranges: Iterable[tuple[int, int]]) -> Iterator[bytes]:
        """Many small ranges inside the file: with one open for each batch, or with concurrent requests."""
        wanted = list(ranges)
        if not self.place.local:
            yield from map_in_order(lambda span: self.read(*span), wanted, REQUESTS)
            return
        for first in range(0, len(wanted), BATCH_RANGES):
            yield from self._read_local(wanted[first : first + BATCH_RANGES])

    def check_unchanged(self) -> None:
        """Raise if a local file has changed. A remote one is checked by every request."""
        if self.place.local:
            status = os.stat(self.place.url)
            self._check(status.st_size, str(status.st_mtime_ns))

    def _check(self, size: int, version: str) -> None:
        if (size, version) != self.content[:2]:
            raise VideoError(f"{self.place}: the file changed after it was opened. Open it again.")

    def _read_local(self, ranges: list[tuple[int, int]]) -> list[bytes]:
        """Read with retries, since network mounts fail in passing too. An error keeps its errno."""
        for _ in attempts():
            try:
                return self._read_local_once(ranges)
            except LASTING:
                raise
            except OSError as error:
                failure = error
        raise failure

    def _read_local_once(self, ranges: list[tuple[int, int]]) -> list[bytes]:
        with open(self.place.url, "rb", buffering=SAMPLE_BYTES) as file:
            blocks = []
            for start, stop in ranges:
                file.seek(start)
                blocks.append(file.read(stop - start))
            status = os.fstat(file.fileno())
        self._check(status.st_size, str(status.st_mtime_ns))
        if sum(map(len, blocks)) != sum(stop - start for start, stop in ranges):
            raise OSError(f"{self.place}: a read gave fewer bytes than the file has")
        return blocks

    def _fetch(self, start: int, stop: int) -> bytes:
        if start >= stop:
            return b""
        reply = ranges.fetch(self.place, start, stop)
        self._check(reply.size, reply.version)
        return reply.data

    def _samples(self) -> str:
        """A hash of samples of the content. Size and version alone can be the same for two files."""
        end = min(self.size, END_BYTES if self.place.local else SAMPLE_BYTES)
        ranges = [(0, end), (max(end, self.size - end), self.size)]
        if not self.place.local:
            return digest_of(*(self._fetch(*span) for span in ranges))
        if self.size > 2 * END_BYTES:
            starts = (self.size * i // (SAMPLES + 1) for i in range(1, SAMPLES + 1))
            ranges += [(start, start + SAMPLE_BYTES) for start in starts]
        return digest_of(*self._read_local(ranges))
