"""Checksums of a file's bytes, taken as they pass through memory."""

from collections.abc import Callable

import google_crc32c

from videoarray._model.identity import Checksums, Span

Read = Callable[[int, int], bytes]

# Content hashes come from these two, so they must never change.
SPAN_BYTES = 2**20
MOST_SPANS = 1024
BLOCK_BYTES = 2**23
GAP_BYTES = 2**20  # a reader that skips no more than this is still going through the file


def span_of(read: Read, start: int, stop: int) -> Span:
    """Read a range of bytes block by block, and return the range with its CRC-32C."""
    crc = 0
    for block_start in range(start, stop, BLOCK_BYTES):
        block_stop = min(stop, block_start + BLOCK_BYTES)
        crc = google_crc32c.extend(crc, read(block_start, block_stop))
    return start, stop, int(crc)


class WholeFile:
    """Builds the checksums of a whole file, in equal spans, from the bytes that a scan reads anyway."""

    def __init__(self, read: Read, size: int) -> None:
        self._read = read
        self._size = size
        self._position = 0  # all bytes before it are in the checksums
        self._span_bytes = max(SPAN_BYTES, -(-size // MOST_SPANS))
        span_count = -(-size // self._span_bytes)
        self._crcs = [0] * span_count

    def see(self, start: int, data: bytes) -> None:
        """Add bytes that were read at `start`, if they continue those so far. A short gap is read first."""
        if 0 < start - self._position <= GAP_BYTES:
            self.see(self._position, self._read(self._position, start))
        while start <= self._position < start + len(data):
            span_number = self._position // self._span_bytes
            span_stop = (span_number + 1) * self._span_bytes
            part = data[self._position - start : span_stop - start]
            self._crcs[span_number] = google_crc32c.extend(self._crcs[span_number], part)
            self._position += len(part)

    def finish(self) -> Checksums:
        """Read whatever has not been seen, and return the checksums."""
        while self._position < self._size:
            self.see(self._position, self._read(self._position, self._position + BLOCK_BYTES))
        starts = range(0, self._size, self._span_bytes)
        spans = (
            (start, min(self._size, start + self._span_bytes), crc)
            for start, crc in zip(starts, self._crcs, strict=True)
        )
        return Checksums.from_plain(spans, is_whole=True)
