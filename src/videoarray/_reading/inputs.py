"""Tell a writer which files the user's own code reads while it makes the frames."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from videoarray._reading.frame_reader import Reader

_watcher: ContextVar[Callable[[Reader], None] | None] = ContextVar("watcher", default=None)


@contextlib.contextmanager
def watched(watcher: Callable[[Reader], None]) -> Iterator[None]:
    """In this context, show `watcher` each reader that is used."""
    before = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(before)


def note(reader: Reader) -> None:
    if watcher := _watcher.get():
        watcher(reader)
