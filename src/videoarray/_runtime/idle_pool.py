"""Keep idle things for reuse, but not for long."""

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from videoarray._runtime.forking import after_fork
from videoarray._runtime.limits import limit

Item = TypeVar("Item")
SWEEP_SECONDS = 1.0


class IdlePool(Generic[Item]):
    """Things that are costly to make and that one thread uses at a time, such as decoders.

    A thread takes one out and puts it back. What lies unused for ``videoarray.idle-seconds`` is dropped, and
    a forked child starts with none. Lists of items run from the least to the most recently used.
    """

    def __init__(self) -> None:
        self.clear()
        after_fork(self.clear)

    def clear(self) -> None:
        self._lock = threading.RLock()  # the collector may finalise an iterator while it is held
        self._deadlines: dict[Item, float] = {}
        self._sweeping = False

    def items(self) -> list[Item]:
        with self._lock:
            return list(self._deadlines)

    def take(self, choose: Callable[[list[Item]], Item | None]) -> Item | None:
        with self._lock:
            if (item := choose(list(self._deadlines))) is not None:
                del self._deadlines[item]
            return item

    def put(self, item: Item, surplus: Callable[[list[Item]], list[Item]]) -> None:
        """Add an item, and drop those that `surplus` then names."""
        with self._lock:
            self._deadlines[item] = time.monotonic() + limit("idle-seconds")
            if not self._sweeping:
                threading.Thread(target=self._sweep, name="videoarray-pool", daemon=True).start()
                self._sweeping = True
        self.drop(surplus)

    def drop(self, unwanted: Callable[[list[Item]], list[Item]]) -> None:
        with self._lock:
            dropped = unwanted(list(self._deadlines))  # freed after the lock, since that may wait for threads
            for item in dropped:
                del self._deadlines[item]

    def _sweep(self) -> None:
        own = self._deadlines
        while own is self._deadlines:
            time.sleep(SWEEP_SECONDS)
            self.drop(lambda items: [item for item in items if self._deadlines[item] <= time.monotonic()])
            with self._lock:
                if not own and own is self._deadlines:
                    self._sweeping = False
                    return
