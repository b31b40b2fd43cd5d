"""Large arrays whose memory is used again, since faulting in fresh pages can cost as much as decoding."""

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._runtime.forking import after_fork

STEP_BYTES = 2**24  # sizes are rounded up to this, so that chunks of nearly one size share buffers
LARGEST_BYTES = 2**29
SMALLEST_SLOT_BYTES = 2**18  # smaller arrays are made sooner than lent
IDLE_SECONDS = 1.0


class Buffers:
    """A buffer comes back when the last view of it is gone, and is freed once reading pauses."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._idle: deque[NDArray[np.uint8]] = deque()
        self._keeping, self._until = threading.Lock(), 0.0

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if not STEP_BYTES <= size <= LARGEST_BYTES:
            return np.empty(shape, dtype)
        try:
            buffer = self._idle.pop()
        except IndexError:
            buffer = None
        if buffer is None or not size <= buffer.size <= 2 * size:
            del buffer  # before its successor is made, so that memory peaks no higher than without reuse
            buffer = np.empty((size // STEP_BYTES + 2) * STEP_BYTES, np.uint8)
        self._until = time.monotonic() + IDLE_SECONDS
        if self._keeping.acquire(blocking=False):
            threading.Thread(target=self._expire, name="videoarray-buffers", daemon=True).start()
        return _lend(buffer, shape, dtype, self._give_back)

    def _give_back(self, buffer: NDArray[np.uint8]) -> None:
        if time.monotonic() < self._until:
            self._idle.append(buffer)

    def _expire(self) -> None:
        idle, keeping = self._idle, self._keeping
        while (left := self._until - time.monotonic()) > -0.1:
            time.sleep(left + 0.2)
        keeping.release()
        idle.clear()


class Slots:
    """Arrays of one shape. One comes back when the last view of it is gone, if this object is still there."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], most_idle: int) -> None:
        self._shape, self._dtype, self._bytes = shape, dtype, math.prod(shape) * dtype.itemsize
        self._idle: deque[NDArray[np.uint8]] = deque(maxlen=most_idle)

    def empty(self) -> NDArray[Any]:
        if self._bytes < SMALLEST_SLOT_BYTES:
            return np.empty(self._shape, self._dtype)
        try:
            buffer = self._idle.pop()
        except IndexError:
            buffer = np.empty(self._bytes, np.uint8)
        return _lend(buffer, self._shape, self._dtype, partial(_give_back_to, weakref.ref(self._idle)))


def _give_back_to(place: "weakref.ref[deque[NDArray[np.uint8]]]", buffer: NDArray[np.uint8]) -> None:
    if (idle := place()) is not None:
        idle.append(buffer)


def _lend(
    buffer: NDArray[np.uint8],
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    give_back: Callable[[NDArray[np.uint8]], None],
) -> NDArray[Any]:
    # Through a memoryview, every later view refers to `lease` and not to the buffer behind it.
    lease = np.frombuffer(buffer.data, dtype, math.prod(shape))
    weakref.finalize(lease, give_back, buffer).atexit = False
    return lease.reshape(shape)


@cache
def keep_frames_on_the_heap() -> None:
    """glibc maps each block afresh, and returns it when freed, until it has seen one as large freed.

    FFmpeg's converted frames are such blocks. Freeing one of the largest size that counts, untouched and so
    at no cost, spares a page fault for every 4 KiB of every frame. Other allocators are unaffected.
    """
    np.empty(2**25 - 2**16, np.uint8)


BUFFERS = Buffers()
after_fork(BUFFERS.reset)
