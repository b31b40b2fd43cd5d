"""The user's cache folder: saved indexes, frame caches, the limit on their size, and a key.

Its folder ``proofs`` holds small notes, such as the checksums that copies of a video have passed.
"""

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
FREE_SPACE = "room"  # a file with the limit, and how many of its bytes no process has reserved yet
KEY_BYTES = 32
MOST_RESERVED_BYTES = 2**26  # by one process at a time
_FRAME_FILE = re.compile(r"\.zarr[/\\]frames[/\\](c[.\d]+|\.\w+\.partial)$")


class CachedStore(NamedTuple):
    """One frame cache or saved index in the cache folder."""

    kind: str  # one of `KINDS`
    path: str
    source: str  # the name of its video
    size_bytes: int


class _Evictable(NamedTuple):
    """A file, or an index's folder, that may be deleted for room. The least recently used sorts first."""

    last_use_ns: int
    size_bytes: int
    path: str


def folder() -> Place:
    """The cache folder. It is closed to other users, who may have no right to its frames and file names."""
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
    place = folder() / "key"
    key = files.get(place)
    if key is None:
        files.create(place, secrets.token_bytes(KEY_BYTES))
        os.chmod(place.url, 0o600)
        key = files.get(place)  # another process may have made it first
    if not key or len(key) != KEY_BYTES or _is_another_users(place.url):
        raise PermissionError(f"{place} is not a key of this user's. Delete it.")
    return key


def _is_another_users(path: str) -> bool:
    return os.name == "posix" and os.lstat(path).st_uid != os.getuid()


def remembered(name: str, answer: bool, *, is_new: bool) -> bool:
    """Keep the answer to a yes-or-no question the same for work that is resumed.

    With `is_new`, the `answer` is noted under `name` and returned. Otherwise the noted answer is returned, or
    `answer` if there is no such note.
    """
    with contextlib.suppress(OSError):
        place = folder() / "proofs" / name
        if is_new:
            if QUOTA.admit(1):
                files.put(place, b"1" if answer else b"0")
        else:
            noted = files.get(place)
            if noted in (b"0", b"1"):
                return noted == b"1"
    return answer


def _make_private(path: str) -> None:
    """Create a folder if it is absent, and close it to other users."""
    if not os.path.isdir(path):
        os.makedirs(path, 0o700, exist_ok=True)
    if os.name == "posix" and os.stat(path).st_mode & 0o077:  # on Windows it lies in the private profile
        os.chmod(path, 0o700)


def entries() -> list[CachedStore]:
    """All the frame caches and saved indexes in the cache folder."""
    stores = []
    for kind in KINDS:
        for name in _store_names(kind):
            store = folder() / kind / name
            source = str(zarr_files.read_record(store).get("source", ""))  # both kinds of record have it
            size_bytes = sum(status.st_size for _, status in _walk(store))
            stores.append(CachedStore(kind, store.url, source, size_bytes))
    return stores


def clear() -> None:
    """Delete all that this library has put in the cache folder, but for the key."""
    for kind in KINDS:
        for name in _store_names(kind):
            files.remove(folder() / kind / name)
    for name in ("proofs", FREE_SPACE):
        files.remove(folder() / name)
    QUOTA.reset()


def _store_names(kind: str) -> list[str]:
    """The names of the library's stores of one kind. Whatever else lies there is the user's."""
    return sorted(name for name in files.children(folder() / kind) if name.endswith(".zarr"))


class Quota:
    """Keeps the whole folder under the limit ``videoarray.disk-cache``, by deleting the least recently used.

    Each process reserves some room at a time, and counts its writes against that.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._reserved_bytes = 0  # that this process has not used yet
        self._reserved_under = ("", 0)  # the folder and the limit at that time

    def admit(self, size_bytes: int) -> bool:
        """Make room for a frame or an index. False if it is larger than the whole limit."""
        limit_bytes = limit("disk-cache")
        root = folder()
        if size_bytes > limit_bytes:
            return False
        check_private()
        with self._lock:
            if self._reserved_bytes < size_bytes or self._reserved_under != (root.url, limit_bytes):
                self._reserved_bytes = max(size_bytes, min(limit_bytes // 10, MOST_RESERVED_BYTES))
                self._reserved_under = (root.url, limit_bytes)
                _reserve(root, limit_bytes, self._reserved_bytes)
            self._reserved_bytes -= size_bytes
        return True


def _reserve(root: Place, limit_bytes: int, wanted_bytes: int) -> None:
    """Subtract `wanted_bytes` from the free room that the file `FREE_SPACE` notes for all processes.

    Measuring a full folder is slow, so that is done only when the noted room runs out. Files are then deleted
    until a tenth of the limit is free.
    """
    note = re.fullmatch(rb"%d (\d+)" % limit_bytes, files.get(root / FREE_SPACE) or b"")
    free_bytes = int(note[1]) if note else 0  # a note under another limit does not count
    if free_bytes < wanted_bytes:
        bytes_to_free = max(wanted_bytes, limit_bytes // 10)
        used_bytes = _trim(root, limit_bytes - bytes_to_free)
        free_bytes = min(limit_bytes - used_bytes, bytes_to_free)
    files.put(root / FREE_SPACE, b"%d %d" % (limit_bytes, max(0, free_bytes - wanted_bytes)))


def _trim(root: Place, allowed_bytes: int) -> int:
    """Delete the least recently used frames, indexes and proofs, down to `allowed_bytes`.

    It returns the bytes that are still used. The metadata of frame caches counts, but is never deleted.
    """
    frame_cache_files = _files_in(root / "frames")
    proofs_and_indexes = _files_in(root / "proofs") + _indexes_in(root)
    used_bytes = sum(item.size_bytes for item in frame_cache_files + proofs_and_indexes)
    frames = [file for file in frame_cache_files if _FRAME_FILE.search(file.path)]
    for item in sorted(frames + proofs_and_indexes):
        if used_bytes <= allowed_bytes:
            break
        LOG.debug("%s: deleted to stay under videoarray.disk-cache", item.path)
        with contextlib.suppress(OSError):
            files.remove(Place(item.path, True))
        used_bytes -= item.size_bytes
    return used_bytes


def _files_in(directory: Place) -> list[_Evictable]:
    return [_Evictable(status.st_mtime_ns, status.st_size, path) for path, status in _walk(directory)]


def _indexes_in(root: Place) -> list[_Evictable]:
    """Each saved index as one item, since a part of one is of no use."""
    indexes = []
    for name in _store_names("indexes"):
        store = root / "indexes" / name
        index_files = _files_in(store)
        if index_files:
            last_use_ns = max(file.last_use_ns for file in index_files)
            size_bytes = sum(file.size_bytes for file in index_files)
            indexes.append(_Evictable(last_use_ns, size_bytes, store.url))
    return indexes


def _walk(root: Place) -> Iterator[tuple[str, os.stat_result]]:
    """The path and status of each file under a folder. One that is deleted meanwhile is left out."""
    for parent, _, names in os.walk(root.url):
        for name in names:
            path = os.path.join(parent, name)
            with contextlib.suppress(OSError):
                yield path, os.stat(path)


QUOTA = Quota()
after_fork(QUOTA.reset)
