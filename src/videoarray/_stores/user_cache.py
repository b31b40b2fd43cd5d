"""The user's cache folder: saved indexes, frame caches, and the limit on their size."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from typing import NamedTuple

import platformdirs

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._runtime.forking import after_fork
from videoarray._runtime.limits import limit
from videoarray._stores import zarr_files

KINDS = ("frames", "indexes")
_FRAME = re.compile(r"\.zarr[/\\]frames[/\\](c[.\d]+|\.\w+\.partial)$")


class Entry(NamedTuple):
    """One store in the cache folder."""

    kind: str
    path: str
    source: str
    size_bytes: int


def folder() -> Place:
    return Place(platformdirs.user_cache_dir("videoarray", appauthor=False), True)


def entries() -> list[Entry]:
    found = []
    for kind in KINDS:
        for name in _stores(kind):
            store = folder() / kind / name
            source = str(zarr_files.read_record(store).get("source", ""))
            found.append(Entry(kind, store.url, source, sum(status.st_size for _, status in _walk(store))))
    return found


def clear() -> None:
    for kind in KINDS:
        for name in _stores(kind):
            files.remove(folder() / kind / name)
    QUOTA.reset()


def _stores(kind: str) -> list[str]:
    """The names of the library's stores of one kind. Whatever else lies there is the user's."""
    return sorted(name for name in files.children(folder() / kind) if name.endswith(".zarr"))


class Quota:
    """The limit ``videoarray.disk-cache`` on cached frames, kept by deleting the least recently used."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._room, self._measured = 0, ("", 0)

    def admit(self, size: int) -> bool:
        """Make room for a frame, unless it is larger than the whole limit."""
        budget, root = limit("disk-cache"), folder() / "frames"
        if size > budget:
            return False
        with self._lock:
            if self._room < size or self._measured != (root.url, budget):
                # Other processes write too, so the folder is measured again after each tenth of the limit.
                self._room, self._measured = max(size, budget // 10), (root.url, budget)
                _trim(root, budget - self._room)
            self._room -= size
        return True


def _trim(root: Place, allowed: int) -> None:
    found = sorted(_walk(root), key=lambda file: file[1].st_mtime_ns)
    excess = sum(status.st_size for _, status in found) - allowed
    for path, status in found:
        if excess > 0 and _FRAME.search(path):
            with contextlib.suppress(OSError):
                os.remove(path)
            excess -= status.st_size


def _walk(root: Place) -> Iterator[tuple[str, os.stat_result]]:
    for parent, _, names in os.walk(root.url):
        for name in names:
            with contextlib.suppress(OSError):
                yield (path := os.path.join(parent, name)), os.stat(path)


QUOTA = Quota()
after_fork(QUOTA.reset)
