"""The user's cache folder: saved indexes, frame caches, the limit on their size, and a key."""

import contextlib
import os
import re
import secrets
import threading
from collections.abc import Iterator
from typing import NamedTuple

import platformdirs

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._runtime.forking import after_fork
from videoarray._runtime.limits import limit
from videoarray._runtime.log import LOG
from videoarray._stores import zarr_files

KINDS = ("frames", "indexes")
FREE_SPACE = "room"  # the limit, and how much of it no process has taken yet
KEY_BYTES = 32
SHARE_BYTES = 2**26  # the most that a process takes at a time
_FRAME = re.compile(r"\.zarr[/\\]frames[/\\](c[.\d]+|\.\w+\.partial)$")


class Entry(NamedTuple):
    """One store in the cache folder."""

    kind: str
    path: str
    source: str
    size_bytes: int


def folder() -> Place:
    """The folder, closed to other users, since it holds frames and names of videos that they may not read."""
    path = platformdirs.user_cache_dir("videoarray", appauthor=False)
    with contextlib.suppress(OSError):  # reading needs no folder, and writers call `check_private`
        _make_private(path)
    return Place(path, True)


def check_private() -> None:
    """Raise OSError if the folder is open to others and cannot be closed, as when it is another user's."""
    _make_private(folder().url)


def secret() -> bytes:
    """This user's key for signing, made on first use. Raises OSError if it cannot be kept from others."""
    check_private()
    if (key := files.get(place := folder() / "key")) is None:
        files.create(place, secrets.token_bytes(KEY_BYTES))
        os.chmod(place.url, 0o600)
        key = files.get(place)
    if not key or len(key) != KEY_BYTES or (os.name == "posix" and os.lstat(place.url).st_uid != os.getuid()):
        raise PermissionError(f"{place} is not a key of this user's. Delete it.")
    return key


def remembered(name: str, answer: bool, *, is_new: bool) -> bool:
    """Note an `answer` that `is_new`. Otherwise give the one that was noted, as long as the note lasts."""
    with contextlib.suppress(OSError):
        if not is_new:
            return {b"0": False, b"1": True}.get(files.get(folder() / "proofs" / name) or b"", answer)
        if QUOTA.admit(1):
            files.put(folder() / "proofs" / name, b"%d" % answer)
    return answer


def _make_private(path: str) -> None:
    if not os.path.isdir(path):
        os.makedirs(path, 0o700, exist_ok=True)
    if os.name == "posix" and os.stat(path).st_mode & 0o077:  # on Windows it lies in the private profile
        os.chmod(path, 0o700)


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
    for name in ("proofs", FREE_SPACE):
        files.remove(folder() / name)
    QUOTA.reset()


def _stores(kind: str) -> list[str]:
    """The names of the library's stores of one kind. Whatever else lies there is the user's."""
    return sorted(name for name in files.children(folder() / kind) if name.endswith(".zarr"))


class Quota:
    """The limit ``videoarray.disk-cache`` on the whole folder, kept by deleting the least recently used."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._room, self._measured = 0, ("", 0)

    def admit(self, size: int) -> bool:
        """Make room for a frame or an index, unless it is larger than the whole limit."""
        budget, root = limit("disk-cache"), folder()
        if size > budget:
            return False
        check_private()
        with self._lock:
            if self._room < size or self._measured != (root.url, budget):
                self._room, self._measured = max(size, min(budget // 10, SHARE_BYTES)), (root.url, budget)
                _take(root, budget, self._room)
            self._room -= size
        return True


def _take(root: Place, budget: int, share: int) -> None:
    """Take a share of the room. Measuring a full folder is slow, so it waits until the room runs out."""
    noted = re.fullmatch(rb"%d (\d+)" % budget, files.get(root / FREE_SPACE) or b"")
    if (free := int(noted[1]) if noted else 0) < share:
        free = min(budget - _trim(root, budget - max(share, budget // 10)), max(share, budget // 10))
    files.put(root / FREE_SPACE, b"%d %d" % (budget, max(0, free - share)))


def _trim(root: Place, allowed: int) -> int:
    """Delete the least recently used frames, indexes and proofs. Gives the size of what is left."""
    items = [(status.st_mtime_ns, status.st_size, path) for path, status in _walk(root / "frames")]
    used = sum(size for _, size, _ in items)
    items = [item for item in items if _FRAME.search(item[2])]
    others = [(status.st_mtime_ns, status.st_size, path) for path, status in _walk(root / "proofs")]
    for name in _stores("indexes"):
        store = root / "indexes" / name
        if found := [status for _, status in _walk(store)]:
            others.append((max(s.st_mtime_ns for s in found), sum(s.st_size for s in found), store.url))
    used += sum(size for _, size, _ in others)
    for _, size, path in sorted(items + others):
        if used > allowed:
            LOG.debug("%s: deleted to stay under videoarray.disk-cache", path)
            with contextlib.suppress(OSError):
                files.remove(Place(path, True))
            used -= size
    return used


def _walk(root: Place) -> Iterator[tuple[str, os.stat_result]]:
    for parent, _, names in os.walk(root.url):
        for name in names:
            with contextlib.suppress(OSError):
                yield (path := os.path.join(parent, name)), os.stat(path)


QUOTA = Quota()
after_fork(QUOTA.reset)
