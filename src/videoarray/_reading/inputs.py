"""Tell a writer which files the user's own code reads while it makes the frames."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from videoarray._reading.frame_reader import Reader

_watcher: ContextVar[Callable[[Reader], None] | None] = ContextVar("watcher", default=None)


@contextlib.contextmanager
def watched(watcher: Callable[[Reader], None]) -> Iterator[None]:
    """In this context, call `watcher` with each reader that is used."""
    reset_token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(reset_token)


def note_use(reader: Reader) -> None:
    """Tell the watcher, if there is one, that this reader is being used."""
    watcher = _watcher.get()
    if watcher:
        watcher(reader)
