"""One version of one file: its identity and its bytes.

A source holds no handle. A local read opens the file, checks that it is still the same and closes it, which
costs microseconds and leaves nothing to leak, to lock or to share across a fork.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from videoarray._io import queries
from videoarray._io.place import Place
from videoarray._io.remote import ranges
from videoarray._io.remote.byte_cache import BYTE_CACHE
from videoarray._io.retries import LASTING, attempts
from videoarray._model.errors import VideoError
from videoarray._model.identity import digest_of
from videoarray._runtime.forking import cached_property
from videoarray._runtime.threads import map_in_order

END_BYTES = 2**18
SAMPLE_BYTES = 4096
SAMPLES = 16
REQUESTS, BATCH_RANGES = 16, 256


@dataclass(frozen=True)
class Source:
    place: Place
    size: int
    version: str  # the modification time, or the store's validator
    fingerprint: str = ""

    @classmethod
    def open(cls, place: Place) -> "Source":
        if place.local:
            status = os.stat(place.url)
            if not stat.S_ISREG(status.st_mode):
                raise VideoError(f"{place}: not a regular file. Save a pipe or a device to a file first.")
            source = cls(place, status.st_size, str(status.st_mtime_ns))
        else:
            source = cls(place, *ranges.stat(place)[1:])
        return replace(source, fingerprint=source._fingerprint())

    @cached_property
    def identity(self) -> str:
        """Changes when the file does, wherever it lies."""
        return digest_of(self.size, self.version, self.fingerprint)

    @cached_property
    def query(self) -> str:
        """A hash of what picks the file in its URL's query, or empty. A new signature leaves it the same."""
        links = [] if self.place.local else self.place.url.split("::")
        selectors = [pair for link in links for pair in queries.selectors(link)]
        return digest_of(self.identity, selectors) if selectors else ""

    @cached_property
    def token(self) -> str:
        """Tells this version of this file, read with these credentials, from every other. Never stored."""
        return digest_of(self.place.url, self.place.options_token, self.identity)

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
            yield from map_in_order(lambda span: self.read(*span), wanted, REQUESTS, BATCH_RANGES)
            return
        for first in range(0, len(wanted), BATCH_RANGES):
            yield from self._read_local(wanted[first : first + BATCH_RANGES])

    def check_unchanged(self) -> None:
        """For local files only: a remote one is checked by every request."""
        if self.place.local:
            self._check_status(os.stat(self.place.url))

    def changed(self) -> VideoError:
        return VideoError(f"{self.place}: the file changed after it was opened. Open it again.")

    def _check_status(self, status: os.stat_result) -> None:
        if (status.st_size, str(status.st_mtime_ns)) != (self.size, self.version):
            raise self.changed()

    def _read_local(self, ranges: list[tuple[int, int]]) -> list[bytes]:
        """Network mounts fail in passing too. A local error holds no secret, and keeps its errno."""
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
            self._check_status(os.fstat(file.fileno()))
        if sum(map(len, blocks)) != sum(stop - start for start, stop in ranges):
            raise OSError(f"{self.place}: a read gave fewer bytes than the file has")
        return blocks

    def _fetch(self, start: int, stop: int) -> bytes:
        if start >= stop:
            return b""
        reply = ranges.fetch(self.place, start, stop)
        if (reply.size, reply.version) != (self.size, self.version):
            raise self.changed()
        return reply.data

    def _fingerprint(self) -> str:
        """A hash of samples of the content. Size and version alone can be the same for two files."""
        end = min(self.size, END_BYTES if self.place.local else SAMPLE_BYTES)
        ranges = [(0, end), (max(end, self.size - end), self.size)]
        if not self.place.local:
            return digest_of(*(self._fetch(*span) for span in ranges))
        if self.size > 2 * END_BYTES:
            starts = (self.size * i // (SAMPLES + 1) for i in range(1, SAMPLES + 1))
            ranges += [(start, start + SAMPLE_BYTES) for start in starts]
        return digest_of(*self._read_local(ranges))
