"""fsspec's event loops: wait for a request on one, and keep a forked child off its parent's.

Parent and child share the epoll instance of fsspec's event loop. When the child collects an inherited
connection, it takes the socket off that instance, and the parent waits for a reply that it is never told of
(test_load.py::test_forked_children).
"""

import asyncio
import os
import select
from collections.abc import Coroutine
from typing import Any, TypeVar

from videoarray._runtime.forking import after_fork, leak_in_children
from videoarray._runtime.threads import check_wanted

T = TypeVar("T")
_loops: set[Any] = set()


def wait(filesystem: Any, request: Coroutine[Any, Any, T]) -> T:
    """Run a request on fsspec's loop. Unlike with `fsspec.asyn.sync`, giving up also cancels it."""
    future = asyncio.run_coroutine_threadsafe(request, filesystem.loop)
    try:
        while True:
            try:
                return future.result(0.25)  # on Windows an endless wait cannot be interrupted
            except TimeoutError:
                if future.done():
                    return future.result()
            check_wanted()
    finally:
        future.cancel()


def note_loop_of(filesystem: Any) -> None:
    if getattr(filesystem, "async_impl", False) and not filesystem.asynchronous:
        _loops.add(filesystem.loop)
        leak_in_children(filesystem)  # to close its session, a child would wait for the parent's loop


def _detach() -> None:
    while _loops:
        selector = getattr(_loops.pop(), "_selector", None)  # asyncio has no public way to it
        if hasattr(select, "epoll") and selector is not None:
            with select.epoll() as own:
                os.dup2(own.fileno(), selector.fileno(), inheritable=False)


after_fork(_detach)
