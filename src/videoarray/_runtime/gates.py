"""Limit how many threads of one process call a function at once."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from videoarray._runtime.blas import blas_for_user
from videoarray._runtime.forking import after_fork


class Gate(NamedTuple):
    """Lets `width` threads through at a time, counting those in every gate that has one of its `keys`.

    It is a plain value, so it holds in each process to which it is sent. With no keys it is always open.
    """

    keys: tuple[str, ...] = ()
    width: int = 1

    @property
    def is_exclusive(self) -> bool:
        """True if only one thread at a time can pass."""
        return bool(self.keys) and self.width == 1

    @contextlib.contextmanager
    def passed(self) -> Iterator[None]:
        """Wait until the gate has room, and count as one of its threads for the length of the block."""
        with contextlib.ExitStack() as stack:
            for key in sorted(self.keys):  # in one order, so that two threads never wait for each other
                stack.enter_context(_semaphores.get(key, self.width))
            stack.enter_context(blas_for_user())
            yield


class _Semaphores:
    """The semaphores that some thread holds or waits for."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._in_use: weakref.WeakValueDictionary[tuple[str, int], threading.Semaphore]
        self._in_use = weakref.WeakValueDictionary()

    def get(self, key: str, width: int) -> threading.Semaphore:
        with self._lock:
            return self._in_use.setdefault((key, width), threading.Semaphore(width))


_semaphores = _Semaphores()
after_fork(_semaphores.reset)
