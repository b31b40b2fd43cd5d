"""One version of one file: what it holds, and its bytes.

A source holds no handle. A local read opens the file, checks that it is still the same and closes it, which
costs microseconds and leaves nothing to leak, to lock or to share across a fork.
"""

import contextlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from io import BufferedReader
from typing import Any, cast

from videoarray._io import urls
from videoarray._io.checksums import span_of
from videoarray._io.place import Place
from videoarray._io.remote import ranges
from videoarray._io.remote.byte_cache import BYTE_CACHE
from videoarray._io.retries import PERMANENT, attempts
from videoarray._model.errors import VideoError
from videoarray._model.identity import LATER_VERSION, Checksums, Content, Span, digest_of, token_of
from videoarray._model.lazy import cached_property
from videoarray._runtime.look_ahead import map_in_order

END_BYTES = 2**18
SAMPLE_BYTES = 4096
SAMPLES = 16
SMALL_BYTES = 2**23  # such a file is fetched and checksummed whole. Content hashes depend on it
REQUESTS, BATCH_RANGES = 16, 256
READ_AHEAD_BYTES = 2**24


@dataclass(frozen=True)
class Source:
    """One version of one file. A file whose time or ETag differs is read if it passes the `checksums`."""

    place: Place
    content: Content
    checksums: Checksums = field(default=Checksums(), compare=False)
    was_sent: bool = False  # from another process, so the path may lead to a copy here
    tap: Callable[[int, bytes], None] | None = field(default=None, compare=False)  # is shown what is read
    held: bytes | None = field(default=None, compare=False, repr=False)  # all of a small file, during a scan

    @classmethod
    def open(
        cls, place: Place, meanwhile: Callable[[], object] = tuple, first: int = SAMPLE_BYTES
    ) -> "Source":
        """Of a remote file, the `first` bytes are asked for at once, and `meanwhile` runs beside its end."""
        if isinstance(data := place.holder, bytes):
            ends = digest_of(*(data[start:stop] for start, stop in _ends(len(data), SAMPLE_BYTES)))
            return cls(place, Content(len(data), "", place.options_token, ends=ends))
        if not place.local:
            return cls._open_remote(place, meanwhile, first)
        status = os.stat(place.url)
        if not stat.S_ISREG(status.st_mode):
            raise VideoError(f"{place}: not a regular file. Save a pipe or a device to a file first.")
        content = Content(status.st_size, str(status.st_mtime_ns), inode=status.st_ino)
        blocks = cls(place, content)._read_local(_ends(content.size, SAMPLE_BYTES) + _samples(content.size))
        return cls(place, content._replace(ends=digest_of(*blocks[:2]), samples=digest_of(*blocks[2:])))

    @classmethod
    def _open_remote(cls, place: Place, meanwhile: Callable[[], object], first: int) -> "Source":
        """At most two requests: for the start, and for the end or all the rest."""
        size, data, end = (head := ranges.begin(place, first)).size, head.data, head.data
        rest = head
        if size > max(SMALL_BYTES, len(data)):
            jobs: list[Callable[[], object]] = [
                partial(ranges.fetch, place, size - SAMPLE_BYTES, size),
                meanwhile,
            ]
            rest, _ = cast(list[Any], map_in_order(lambda job: job(), jobs, 2))
            end = rest.data
        elif size > len(data):
            data = end = data + (rest := ranges.fetch(place, len(data), size)).data
            if rest.version not in (head.version, None):  # so that both parts are surely of one file
                data = end = (head := (rest := ranges.fetch(place, 0, size))).data
        if rest.size != size:
            raise VideoError(f"{place}: the file changed while it was opened. Open it again.")
        samples = digest_of(data[:SAMPLE_BYTES], end[len(end) - size + _ends(size, SAMPLE_BYTES)[1][0] :])
        content = Content(size, head.version or "", samples, ends=samples)
        if selectors := [pair for link in place.url.split("::") for pair in urls.selectors(link)]:
            content = content._replace(query=digest_of(content.id, selectors))
        source = cls(place, content)
        BYTE_CACHE.keep(source.token, size - len(end), end)
        BYTE_CACHE.keep(source.token, 0, data)
        return source

    @cached_property
    def size(self) -> int:
        return self.content.size

    @cached_property
    def token(self) -> str:
        return token_of(self.place.url, self.place.options_token, self.content.origin)

    def read(self, start: int, stop: int, reach: int = 0) -> bytes:
        """The bytes from `start` to `stop` or the end of the file. A remote request goes on to `reach`."""
        stop = min(stop, self.size)
        if not 0 <= start < stop:
            return b""
        if isinstance(whole := self.held or self.place.holder, bytes):
            data = whole[start:stop]
        elif self.place.local:
            data = self._read_local([(start, stop)])[0]
        else:
            data = BYTE_CACHE.read(self.token, start, stop, min(max(stop, reach), self.size), self._fetch)
        if self.tap:
            self.tap(start, data)
        return data

    def read_into(self, start: int, out: memoryview, reach: int = 0) -> None:
        """Fill `out` with bytes that lie inside the file. From a local one they come without a copy."""
        if self.place.local and not self.held:
            self._read_local([(start, start + len(out))], out)
        else:
            out[:] = self.read(start, start + len(out), reach)

    def read_each(self, ranges: Iterable[tuple[int, int]]) -> Iterator[bytes]:
        """Many small ranges inside the file: with one open for each batch, or with concurrent requests."""
        wanted, untapped = list(ranges), replace(self, tap=None)
        if self.held or not self.place.local:
            yield from map_in_order(lambda span: untapped.read(*span), wanted, 1 if self.held else REQUESTS)
            return
        for first in range(0, len(wanted), BATCH_RANGES):
            yield from self._read_local(wanted[first : first + BATCH_RANGES])

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[Callable[[int, int, int], bytes]]:
        """Gives a function like `read` for many small reads, which opens a local file only once."""
        if self.held or not self.place.local:
            yield self.read
            return
        with open(self.place.url, "rb", buffering=0) as file:

            def read(start: int, stop: int, reach: int) -> bytes:
                size = max(0, min(stop, self.size) - start)
                try:
                    file.seek(start)
                    data = file.read(size)
                except OSError:
                    data = b""
                return data if len(data) == size else self.read(start, stop)  # which tries again

            yield read
        self.check_unchanged()

    def check_unchanged(self) -> None:
        """Raise if a local file has changed. A remote one is checked by every request."""
        if self.place.local:
            self._check_local(os.stat(self.place.url))

    @cached_property
    def _other_versions(self) -> set[str | None]:
        """Times or ETags under which the file has shown the same content."""
        return set()

    def _changed(self) -> VideoError:
        return VideoError(f"{self.place}: the file changed after it was opened. Open it again.")

    def _check_local(self, status: os.stat_result) -> bool:
        """True if the file is known as it is now, and False if that had to be shown first."""
        version = str(status.st_mtime_ns)
        if status.st_size == self.size and (
            version == self.content.version or version in self._other_versions
        ):
            return True
        may_be_copy = self.was_sent and self.checksums.spans and self.content.inode not in (0, status.st_ino)
        if status.st_size != self.size or not (self.checksums.is_whole or may_be_copy):
            raise self._changed()
        now = Source.open(self.place)
        if now.content.samples != self.content.samples or not now.passes(self.checksums.spans):
            raise self._changed()
        self._other_versions.add(now.content.version)
        return False

    def passes(self, spans: Iterable[Span]) -> bool:
        """True if the file's bytes have these checksums."""
        return all(span == self.span(*span[:2]) for span in spans)

    def span(self, start: int, stop: int, reach: int = 0) -> Span:
        """Some bytes' range and checksum. Remote requests go on towards `reach`."""
        return span_of(lambda a, b: self.read(a, b, min(reach, a + READ_AHEAD_BYTES)), start, stop)

    def _read_local(self, ranges: list[tuple[int, int]], out: memoryview | None = None) -> list[Any]:
        """Read with retries, since network mounts fail in passing too. An error keeps its errno."""
        for _ in attempts():
            try:
                return self._read_local_once(ranges, out)
            except PERMANENT:
                raise
            except OSError as error:
                failure = error
        raise failure

    def _read_local_once(self, ranges: list[tuple[int, int]], out: memoryview | None) -> list[Any]:
        with cast(BufferedReader, open(self.place.url, "rb", buffering=SAMPLE_BYTES)) as file:
            blocks = []
            for start, stop in ranges:
                file.seek(start)
                blocks.append(file.read(stop - start) if out is None else out[: file.readinto(out)])
            status = os.fstat(file.fileno())
        if not self._check_local(status):
            return self._read_local_once(ranges, out)
        if sum(map(len, blocks)) != sum(stop - start for start, stop in ranges):
            raise OSError(f"{self.place}: a read gave fewer bytes than the file has")
        return blocks

    def _fetch(self, start: int, stop: int) -> bytes:
        if start >= stop:
            return b""
        # Once a reply came with another version or with none, whole spans are fetched, to be checked.
        is_whole, is_wary = self.checksums.is_whole, bool(self._other_versions)
        spans = self.checksums.within(start, stop) if is_whole and is_wary else ()
        first, last = (min(start, spans[0][0]), max(stop, spans[-1][1])) if spans else (start, stop)
        data, size, version = ranges.fetch(self.place, first, last)
        if size != self.size:
            raise self._changed()
        if version != self.content.version and (
            self.content.version or not str(version).startswith(LATER_VERSION)
        ):
            if not is_whole and version is not None and version not in self._other_versions:
                self._check_replica()
            self._other_versions.add(version)
            if is_whole and not is_wary:
                return self._fetch(start, stop)
            if any(span != span_of(lambda a, b: data[a - first : b - first], *span[:2]) for span in spans):
                raise self._changed()
        if (first, last) != (start, stop):
            BYTE_CACHE.keep(self.token, first, data)
        return data[start - first : stop - first]

    def _check_replica(self) -> None:
        """Web servers give one file several ETags and dates. Elsewhere, another version is another file."""
        if self.place.protocol not in ("http", "https"):
            raise self._changed()
        ends = (
            ranges.fetch(self.place, *end).data if end[0] < end[1] else b""
            for end in _ends(self.size, SAMPLE_BYTES)
        )
        if digest_of(*ends) != self.content.samples:
            raise self._changed()


def _ends(size: int, most: int) -> list[tuple[int, int]]:
    return [(0, end := min(size, most)), (max(end, size - end), size)]


def _samples(size: int) -> list[tuple[int, int]]:
    """The parts of a local file that are hashed. Size and time alone can be the same for two files."""
    starts = [size * i // (SAMPLES + 1) for i in range(1, SAMPLES + 1) if size > 2 * END_BYTES]
    return _ends(size, END_BYTES) + [(start, start + SAMPLE_BYTES) for start in starts]
