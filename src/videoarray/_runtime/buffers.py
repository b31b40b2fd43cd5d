"""Large arrays whose memory is used again, since faulting in fresh pages can cost as much as decoding."""

import contextlib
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
SMALLEST_BYTES = 2**18  # it is quicker to allocate a smaller array than to lend one
LARGEST_BYTES = 2**29
MOST_SPARE_BYTES = 2**27  # of idle buffers that stay while a small one of another size is made
IDLE_SECONDS = 1.0


class Buffers:
    """A pool of large arrays. One comes back when its last view is gone, and is freed once reading pauses."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._idle: deque[NDArray[np.uint8]] = deque()
        self._timer_running = threading.Lock()  # held while a thread waits to free the idle buffers
        self._keep_until = 0.0

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Like `np.empty`, but a large array may use the memory of one that is no longer referred to."""
        item_count = math.prod(shape)
        size_bytes = item_count * dtype.itemsize
        if not SMALLEST_BYTES <= size_bytes <= LARGEST_BYTES:
            return np.empty(shape, dtype)
        buffer = self._reuse_or_allocate(size_bytes)
        self._keep_until = time.monotonic() + IDLE_SECONDS
        if self._timer_running.acquire(blocking=False):
            threading.Thread(target=self._free_after_pause, name="videoarray-buffers", daemon=True).start()
        # Through a memoryview, every later view refers to `lease` and not to the buffer behind it.
        lease = np.frombuffer(buffer.data, dtype, item_count)
        weakref.finalize(lease, self._give_back, buffer).atexit = False
        return lease.reshape(shape)

    def _reuse_or_allocate(self, size_bytes: int) -> NDArray[np.uint8]:
        """The latest idle buffer that is neither too small nor far too large, or else a new one."""
        rounded_bytes = size_bytes
        if size_bytes >= STEP_BYTES:
            rounded_bytes = (size_bytes // STEP_BYTES + 2) * STEP_BYTES
        largest_bytes = max(size_bytes * 3 // 2, rounded_bytes)
        idle_bytes = 0
        with contextlib.suppress(IndexError):  # other threads may take idle buffers meanwhile
            for _ in range(len(self._idle)):
                buffer = self._idle.pop()
                if size_bytes <= buffer.size <= largest_bytes:
                    return buffer
                idle_bytes += buffer.size
                self._idle.appendleft(buffer)
                del buffer
            # An idle one is freed first, so that reuse does not raise the peak of memory. But small ones that
            # are freed and made again on other threads would leave ever more holes in glibc's heaps.
            if size_bytes >= STEP_BYTES or idle_bytes > MOST_SPARE_BYTES:
                self._idle.pop()
        return np.empty(rounded_bytes, np.uint8)

    def _give_back(self, buffer: NDArray[np.uint8]) -> None:
        if time.monotonic() < self._keep_until:
            self._idle.append(buffer)

    def _free_after_pause(self) -> None:
        """Wait until no array has been asked for in `IDLE_SECONDS`, and then free the idle buffers."""
        idle = self._idle  # `reset` may replace these two meanwhile
        timer_running = self._timer_running
        while True:
            seconds_left = self._keep_until - time.monotonic()
            if seconds_left <= -0.1:  # a little late, so that no `_give_back` is still under way
                break
            time.sleep(seconds_left + 0.2)
        timer_running.release()
        idle.clear()


BUFFERS = Buffers()
after_fork(BUFFERS.reset)
