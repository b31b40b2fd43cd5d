"""Recently fetched ranges of remote files, so that neighbouring reads share their bytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable

from videoarray._runtime.forking import after_fork
from videoarray._runtime.limits import limit

MOST_RANGES = 256


class ByteCache:
    """Ranges of bytes by the token of their file. The least recently used are dropped first."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._ranges: OrderedDict[tuple[str, int], bytes] = OrderedDict()

    def read(
        self, token: str, start: int, stop: int, reach: int, fetch: Callable[[int, int], bytes]
    ) -> bytes:
        """The bytes from `start` to `stop`, in at most one call of `fetch`, which may go on up to `reach`.

        Cached bytes at either end of the range are not fetched again.
        """
        parts = []
        while start < stop:
            cached = self._range_around(token, start)
            if cached is None:
                break
            cached_start, data = cached
            parts.append(data[start - cached_start : stop - cached_start])
            start += len(parts[-1])
        if start >= stop:
            return b"".join(parts)

        cached_tail: list[bytes] = []
        while reach > start:
            cached = self._range_around(token, reach - 1)
            if cached is None:
                break
            cached_start, data = cached
            reach = cached_start
            if cached_start < stop:
                cached_tail.insert(0, data[: stop - cached_start])
                stop = cached_start

        fetched = fetch(start, max(reach, start))
        self.keep(token, start, fetched)
        return b"".join([*parts, fetched[: stop - start], *cached_tail])

    def _range_around(self, token: str, position: int) -> tuple[int, bytes] | None:
        """The start and the bytes of a cached range that holds this position. It then counts as used."""
        with self._lock:
            for (range_token, start), data in reversed(self._ranges.items()):
                if start <= position < start + len(data) and range_token == token:
                    self._ranges.move_to_end((token, start))
                    return start, data
        return None

    def keep(self, token: str, start: int, data: bytes) -> None:
        """Add a range, and drop others until the cache is within its limits."""
        budget_bytes = limit("byte-cache")
        with self._lock:
            self._ranges[token, start] = data
            held_bytes = sum(map(len, self._ranges.values()))
            while len(self._ranges) > 1 and (held_bytes > budget_bytes or len(self._ranges) > MOST_RANGES):
                _, dropped = self._ranges.popitem(last=False)
                held_bytes -= len(dropped)


BYTE_CACHE = ByteCache()
after_fork(BYTE_CACHE.clear)
