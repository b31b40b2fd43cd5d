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
        """Remove and return the item that `choose` picks from the idle ones, or None if it picks none."""
        with self._lock:
            item = choose(list(self._deadlines))
            if item is not None:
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
        """Drop the items that `unwanted` picks from the idle ones."""
        with self._lock:
            dropped = unwanted(list(self._deadlines))  # freed after the lock, since that may wait for threads
            for item in dropped:
                del self._deadlines[item]

    def _sweep(self) -> None:
        """On a thread of its own, drop items as they expire, until the pool is empty or is cleared."""
        deadlines = self._deadlines  # `clear` replaces the dict
        while deadlines is self._deadlines:
            time.sleep(SWEEP_SECONDS)
            self.drop(self._expired)
            with self._lock:
                if not deadlines and deadlines is self._deadlines:
                    self._sweeping = False
                    return

    def _expired(self, items: list[Item]) -> list[Item]:
        return [item for item in items if self._deadlines[item] <= time.monotonic()]
