"""Checksums of a file's bytes, taken as they pass through memory."""

from collections.abc import Callable

import google_crc32c

from videoarray._model.identity import Checksums, Span

Read = Callable[[int, int], bytes]

SPAN_BYTES, MOST_SPANS = 2**20, 1024  # content hashes come from these, so they must never change
BLOCK_BYTES = 2**23
GAP_BYTES = 2**20  # a reader that skips no more than this is still going through the file


def span_of(read: Read, start: int, stop: int) -> Span:
    crc = 0
    for at in range(start, stop, BLOCK_BYTES):
        crc = google_crc32c.extend(crc, read(at, min(stop, at + BLOCK_BYTES)))
    return start, stop, int(crc)


class WholeFile:
    """The checksums of a whole file, in equal spans. What a scan shows it need not be read again."""

    def __init__(self, read: Read, size: int) -> None:
        self._read, self._size, self._position = read, size, 0
        self._step = max(SPAN_BYTES, -(-size // MOST_SPANS))
        self._sums = [0] * -(-size // self._step)

    def see(self, start: int, data: bytes) -> None:
        if 0 < start - self._position <= GAP_BYTES:
            self.see(self._position, self._read(self._position, start))
        while start <= self._position < start + len(data):
            number = self._position // self._step
            part = data[self._position - start : (number + 1) * self._step - start]
            self._sums[number] = google_crc32c.extend(self._sums[number], part)
            self._position += len(part)

    def finish(self) -> Checksums:
        while self._position < self._size:
            self.see(self._position, self._read(self._position, self._position + BLOCK_BYTES))
        starts = range(0, self._size, self._step)
        spans = (
            (start, min(self._size, start + self._step), crc)
            for start, crc in zip(starts, self._sums, strict=True)
        )
        return Checksums.from_plain(spans, True)
