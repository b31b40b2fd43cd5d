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
        """The bytes from `start` to `stop`, in at most one request, which may go on up to `reach`."""
        head, tail = [], []
        while start < stop and (found := self._around(token, start)):
            head.append(found[1][start - found[0] : stop - found[0]])
            start += len(head[-1])
        if start < stop:
            while reach > start and (found := self._around(token, reach - 1)):
                reach = found[0]
                if reach < stop:
                    tail.append(found[1][: stop - reach])
                    stop = reach
            data = fetch(start, max(reach, start))
            self.keep(token, start, data)
            head.append(data[: stop - start])
        return b"".join(head + tail[::-1])

    def _around(self, token: str, position: int) -> tuple[int, bytes] | None:
        with self._lock:
            for key, data in reversed(self._ranges.items()):
                if key[1] <= position < key[1] + len(data) and key[0] == token:
                    self._ranges.move_to_end(key)
                    return key[1], data
        return None

    def keep(self, token: str, start: int, data: bytes) -> None:
        budget = limit("byte-cache")
        with self._lock:
            self._ranges[token, start] = data
            held = sum(map(len, self._ranges.values()))
            while len(self._ranges) > 1 and (held > budget or len(self._ranges) > MOST_RANGES):
                held -= len(self._ranges.popitem(last=False)[1])


BYTE_CACHE = ByteCache()
after_fork(BYTE_CACHE.clear)
