"""Large arrays whose memory is used again, since faulting in fresh pages can cost as much as decoding."""

import math
import threading
import time
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._runtime.forking import after_fork

STEP_BYTES = 2**24  # larger sizes are rounded up to this, so that chunks of about one size share buffers
SMALLEST_BYTES, LARGEST_BYTES = 2**18, 2**29  # smaller arrays are made sooner than lent
IDLE_SECONDS = 1.0


class Buffers:
    """A pool of large arrays. One comes back when its last view is gone, and is freed once reading pauses."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._idle: deque[NDArray[np.uint8]] = deque()
        self._keeping, self._until = threading.Lock(), 0.0

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if not SMALLEST_BYTES <= size <= LARGEST_BYTES:
            return np.empty(shape, dtype)
        try:
            buffer = self._idle.pop()
        except IndexError:
            buffer = None
        rounded = size if size < STEP_BYTES else (size // STEP_BYTES + 2) * STEP_BYTES
        if buffer is None or not size <= buffer.size <= max(2 * size, rounded):
            del buffer  # before its successor is made, so that memory peaks no higher than without reuse
            buffer = np.empty(rounded, np.uint8)
        self._until = time.monotonic() + IDLE_SECONDS
        if self._keeping.acquire(blocking=False):
            threading.Thread(target=self._expire, name="videoarray-buffers", daemon=True).start()
        # Through a memoryview, every later view refers to `lease` and not to the buffer behind it.
        lease = np.frombuffer(buffer.data, dtype, math.prod(shape))
        weakref.finalize(lease, self._give_back, buffer).atexit = False
        return lease.reshape(shape)

    def _give_back(self, buffer: NDArray[np.uint8]) -> None:
        if time.monotonic() < self._until:
            self._idle.append(buffer)

    def _expire(self) -> None:
        idle, keeping = self._idle, self._keeping
        while (left := self._until - time.monotonic()) > -0.1:
            time.sleep(left + 0.2)
        keeping.release()
        idle.clear()


BUFFERS = Buffers()
after_fork(BUFFERS.reset)
