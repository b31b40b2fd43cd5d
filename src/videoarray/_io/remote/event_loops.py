"""Keep a forked child from disturbing its parent's connections.

Parent and child share the epoll instance of fsspec's event loop. When the child collects an inherited
connection, it takes the socket off that instance, and the parent waits for a reply that it is never told of
(test_load.py::test_forked_children).
"""

import os
import select
from typing import Any

from videoarray._runtime.forking import after_fork

_loops: set[Any] = set()


def note_loop_of(filesystem: Any) -> None:
    if getattr(filesystem, "async_impl", False) and not filesystem.asynchronous:
        _loops.add(filesystem.loop)


def _detach() -> None:
    while _loops:
        selector = getattr(_loops.pop(), "_selector", None)  # asyncio has no public way to it
        if hasattr(select, "epoll") and selector is not None:
            with select.epoll() as own:
                os.dup2(own.fileno(), selector.fileno(), inheritable=False)


after_fork(_detach)
