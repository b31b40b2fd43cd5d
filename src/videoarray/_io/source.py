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
from videoarray._io.remote.http import Reply
from videoarray._io.retries import PERMANENT, attempts
from videoarray._model.errors import VideoError
from videoarray._model.identity import LATER_VERSION, Checksums, Content, Span, digest_of, token_of
from videoarray._model.lazy import cached_property
from videoarray._runtime.look_ahead import map_in_order

# A local file is known by a hash of `END_BYTES` from each end, and of `SAMPLES` small ranges between them.
END_BYTES = 2**18
SAMPLE_BYTES = 4096
SAMPLES = 16
SMALL_BYTES = 2**23  # such a file is fetched and checksummed whole. Content hashes depend on it
REQUESTS = 16  # to a remote store at once
BATCH_RANGES = 256  # that are read with one open of a local file
READ_AHEAD_BYTES = 2**24


@dataclass(frozen=True)
class Source:
    """One version of one file, from which bytes are read.

    A read raises VideoError if the file has changed. One whose time or ETag alone differs is still read if
    it passes the `checksums`.
    """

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
        """The source for the file as it is now, which is known by its size, its version and a few samples.

        Of a remote file, the first request asks for `first` bytes. If the file is large, `meanwhile` is
        called while its end is fetched.
        """
        if isinstance(place.holder, bytes):
            data = place.holder
            ends = digest_of(*(data[start:stop] for start, stop in _ends(len(data), SAMPLE_BYTES)))
            return cls(place, Content(len(data), version="", samples=place.options_token, ends=ends))
        if place.local:
            return cls._open_local(place)
        return cls._open_remote(place, meanwhile, first)

    @classmethod
    def _open_local(cls, place: Place) -> "Source":
        status = os.stat(place.url)
        if not stat.S_ISREG(status.st_mode):
            raise VideoError(f"{place}: not a regular file. Save a pipe or a device to a file first.")
        content = Content(status.st_size, str(status.st_mtime_ns), inode=status.st_ino)
        hashed_ranges = _ends(content.size, SAMPLE_BYTES) + _samples(content.size)
        head, tail, *samples = cls(place, content)._read_local(hashed_ranges)
        return cls(place, content._replace(ends=digest_of(head, tail), samples=digest_of(*samples)))

    @classmethod
    def _open_remote(cls, place: Place, meanwhile: Callable[[], object], first_bytes: int) -> "Source":
        """Open a remote file by a hash of its two ends. What was fetched stays in the byte cache."""
        head, tail = _fetch_both_ends(place, meanwhile, first_bytes)
        tail_start = head.size - len(tail)
        _, (last_sample_start, _) = _ends(head.size, SAMPLE_BYTES)
        ends = digest_of(head.data[:SAMPLE_BYTES], tail[last_sample_start - tail_start :])
        content = Content(head.size, head.version or "", samples=ends, ends=ends)
        selectors = [pair for link in place.url.split("::") for pair in urls.selectors(link)]
        if selectors:
            content = content._replace(query=digest_of(content.id, selectors))
        source = cls(place, content)
        BYTE_CACHE.keep(source.token, tail_start, tail)
        BYTE_CACHE.keep(source.token, 0, head.data)
        return source

    @cached_property
    def size(self) -> int:
        return self.content.size

    @cached_property
    def token(self) -> str:
        """The key of this version of the file, reached in this way, in caches in memory."""
        return token_of(self.place.url, self.place.options_token, self.content.origin)

    def read(self, start: int, stop: int, reach: int = 0) -> bytes:
        """The bytes from `start` to `stop` or the end of the file. A remote request goes on to `reach`."""
        stop = min(stop, self.size)
        if not 0 <= start < stop:
            return b""
        in_memory = self.held or self.place.holder
        if isinstance(in_memory, bytes):
            data = in_memory[start:stop]
        elif self.place.local:
            (data,) = self._read_local([(start, stop)])
        else:
            reach = min(max(stop, reach), self.size)
            data = BYTE_CACHE.read(self.token, start, stop, reach, self._fetch)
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
        """Yield many small ranges inside the file: with one open for each batch, or concurrent requests."""
        wanted = list(ranges)
        if self.held:
            yield from (self.held[start:stop] if start >= 0 else b"" for start, stop in wanted)
            return
        if not self.place.local:
            untapped = replace(self, tap=None)
            yield from map_in_order(lambda byte_range: untapped.read(*byte_range), wanted, REQUESTS)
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
        """Raise if the local file with this status is no longer this source's.

        Returns True if its modification time was already accepted. Returns False if the time is new and
        the content had to be verified first, so that bytes read before that must be read again.
        """
        if status.st_size != self.size:
            raise self._changed()
        version = str(status.st_mtime_ns)
        if version == self.content.version or version in self._other_versions:
            return True
        # Checksums of a part do for a copy, which has another inode, but would miss an edit in place.
        may_be_copy = self.was_sent and self.checksums.spans and self.content.inode not in (0, status.st_ino)
        if not (self.checksums.is_whole or may_be_copy):
            raise self._changed()
        current = Source.open(self.place)
        if current.content.samples != self.content.samples or not current.passes(self.checksums.spans):
            raise self._changed()
        self._other_versions.add(current.content.version)
        return False

    def passes(self, spans: Iterable[Span]) -> bool:
        """True if the file's bytes have these checksums."""
        return all(span == self.span(*span[:2]) for span in spans)

    def span(self, start: int, stop: int, reach: int = 0) -> Span:
        """Read a range of bytes, and return it with its checksum. Remote requests go on towards `reach`."""

        def read_block(block_start: int, block_stop: int) -> bytes:
            return self.read(block_start, block_stop, min(reach, block_start + READ_AHEAD_BYTES))

        return span_of(read_block, start, stop)

    def _read_local(self, ranges: list[tuple[int, int]], out: memoryview | None = None) -> list[Any]:
        """The bytes of each range of a local file. With `out`, the one range is read into that.

        It retries, since network mounts have transient failures too. An error keeps its errno.
        """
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
        was_already_accepted = self._check_local(status)
        if not was_already_accepted:
            return self._read_local_once(ranges, out)
        if sum(map(len, blocks)) != sum(stop - start for start, stop in ranges):
            raise OSError(f"{self.place}: a read gave fewer bytes than the file has")
        return blocks

    def _fetch(self, start: int, stop: int) -> bytes:
        """Request a range of a remote file, and make sure that it is still the same file.

        If the whole file has checksums, then after a reply with another version or with none, requests are
        widened to whole spans so that they can be verified.
        """
        if start >= stop:
            return b""
        fetches_spans = self.checksums.is_whole and bool(self._other_versions)
        spans = self.checksums.within(start, stop) if fetches_spans else ()
        wide_start = min([start, *(span_start for span_start, _, _ in spans)])
        wide_stop = max([stop, *(span_stop for _, span_stop, _ in spans)])
        data, size, version = ranges.fetch(self.place, wide_start, wide_stop)
        if size != self.size:
            raise self._changed()

        if not self._is_opened_version(version):
            is_new_version = version is not None and version not in self._other_versions
            if is_new_version and not self.checksums.is_whole:
                self._check_replica()
            self._other_versions.add(version)
            if self.checksums.is_whole and not fetches_spans:
                return self._fetch(start, stop)  # this time in whole spans
            if not _has_checksums(data, wide_start, spans):
                raise self._changed()

        if (wide_start, wide_stop) != (start, stop):
            BYTE_CACHE.keep(self.token, wide_start, data)
        return data[start - wide_start : stop - wide_start]

    def _is_opened_version(self, version: str | None) -> bool:
        """True if a reply has the version that the file had when it was opened."""
        if version == self.content.version:
            return True
        # A file that 0.1.0 opened has no version if its filesystem's is of a kind that was added later.
        return not self.content.version and str(version).startswith(LATER_VERSION)

    def _check_replica(self) -> None:
        """Raise unless a file with another version is on a web server, and has the same bytes at its ends.

        Web servers give one file several ETags and dates. Elsewhere, another version is another file.
        """
        if self.place.protocol not in ("http", "https"):
            raise self._changed()
        ends = [
            ranges.fetch(self.place, start, stop).data if start < stop else b""
            for start, stop in _ends(self.size, SAMPLE_BYTES)
        ]
        if digest_of(*ends) != self.content.samples:
            raise self._changed()


def _fetch_both_ends(place: Place, meanwhile: Callable[[], object], first_bytes: int) -> tuple[Reply, bytes]:
    """The reply for the start of a remote file, and the bytes at its end. Of a small file, both have all.

    That takes two requests at most, unless the file's version changes between them.
    """
    head = ranges.begin(place, first_bytes)
    size = head.size
    if size <= len(head.data):
        return head, head.data
    if size > SMALL_BYTES:
        jobs: list[Callable[[], Any]] = [partial(ranges.fetch, place, size - SAMPLE_BYTES, size), meanwhile]
        last_reply, _ = map_in_order(lambda job: job(), jobs, 2)
        tail = last_reply.data
    else:
        last_reply = ranges.fetch(place, len(head.data), size)
        if last_reply.version in (head.version, None):
            head = head._replace(data=head.data + last_reply.data)
        else:  # the two parts may be of different files
            head = last_reply = ranges.fetch(place, 0, size)
        tail = head.data
    if last_reply.size != size:
        raise VideoError(f"{place}: the file changed while it was opened. Open it again.")
    return head, tail


def _has_checksums(data: bytes, data_start: int, spans: Iterable[Span]) -> bool:
    """True if `data`, which begins at `data_start` in the file, has the checksums of these spans."""

    def read(start: int, stop: int) -> bytes:
        return data[start - data_start : stop - data_start]

    return all(span_of(read, start, stop) == (start, stop, crc) for start, stop, crc in spans)


def _ends(size: int, most_bytes: int) -> list[tuple[int, int]]:
    """The ranges of the first and the last `most_bytes` of a file. In a short file they do not overlap."""
    head_stop = min(size, most_bytes)
    tail_start = max(head_stop, size - most_bytes)
    return [(0, head_stop), (tail_start, size)]


def _samples(size: int) -> list[tuple[int, int]]:
    """The ranges of a local file that are hashed. Size and time alone can be the same for two files."""
    samples = _ends(size, END_BYTES)
    if size > 2 * END_BYTES:
        starts = [size * number // (SAMPLES + 1) for number in range(1, SAMPLES + 1)]
        samples += [(start, start + SAMPLE_BYTES) for start in starts]
    return samples
