"""What a remote store answers to a request for a range, and waiting for it."""

import asyncio
from collections.abc import Coroutine
from typing import Any, NamedTuple, TypeVar

from videoarray._runtime.threads import check_wanted

T = TypeVar("T")


class Reply(NamedTuple):
    data: bytes
    size: int  # of the whole file
    version: str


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
