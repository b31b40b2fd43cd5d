"""Whole files and folders in a `zarr.abc.store.Store` that the user made."""

import contextlib
import glob
import importlib
import pickle
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from videoarray._io.place import Place
from videoarray._model.options import is_store

if TYPE_CHECKING:
    from zarr.abc.store import Store

T = TypeVar("T")


def get(store: "Store", place: Place) -> bytes | None:
    """The bytes at the place's key, or None if there are none."""
    try:
        buffer = _run(place, store.get(place.key, _zarr("buffer").default_buffer_prototype()))
    except OSError:
        # Icechunk 1 refuses a chunk of an array that is absent.
        array, is_chunk, _ = place.key.rpartition("/c/")
        if not is_chunk or _run(place, store.exists(f"{array}/zarr.json")):
            raise
        return None
    return None if buffer is None else buffer.to_bytes()


def put(store: "Store", place: Place, data: bytes, replace: bool) -> None:
    if store.read_only:
        raise PermissionError(f"{place}: the store is read-only")
    write = store.set if replace else store.set_if_not_exists
    buffer = _zarr("buffer").default_buffer_prototype().buffer.from_bytes(data)
    _run(place, write(place.key, buffer))


def children(store: "Store", place: Place) -> list[str]:
    return _run(place, _listed(store.list_dir, place.key))


def tree(store: "Store", place: Place) -> list[str]:
    """All keys under a place, relative to it."""
    if not children(store, place):  # Icechunk refuses to list under a group that is absent
        return []
    prefix = f"{place.key}/" if place.key else ""
    keys = _run(place, _listed(store.list_prefix, prefix))
    return [key.removeprefix(prefix) for key in keys]


def remove(store: "Store", place: Place, is_file: bool) -> None:
    """Delete a key, or all keys under it. A store that cannot delete raises only if something is there."""
    if not store.supports_deletes:
        exists = _run(place, store.exists(place.key)) if is_file else bool(children(store, place))
        if exists:
            check_deletes(place)
        return
    inner = unwrapped(store)
    with contextlib.suppress(FileNotFoundError):
        if isinstance(inner, _zarr("storage").FsspecStore) and not store.read_only:
            path = f"{inner.path}/{place.key}".rstrip("/")
            if glob.has_magic(path):
                _run(place, _remove_literal_path(inner.fs, path))
                return
        _run(place, store.delete(place.key) if is_file else store.delete_dir(place.key))


async def _remove_literal_path(filesystem: Any, path: str) -> None:
    """Delete a path file by file. An FsspecStore would use fsspec's `rm`, which takes it for a glob."""
    has_folders = hasattr(filesystem, "sync_fs")
    info_by_path = await filesystem._find(path, withdirs=has_folders, detail=True)
    for name in sorted(info_by_path, reverse=True):  # a folder's contents come before it
        with contextlib.suppress(FileNotFoundError):
            if info_by_path[name].get("type") == "directory":
                await filesystem._rmdir(name)
            else:
                await filesystem._rm_file(name)


def check_deletes(place: Place) -> None:
    """Raise if the place is in a Store that can only be added to, such as a ZipStore."""
    if place.store and not place.store.supports_deletes:
        raise PermissionError(
            f"{place}: a {type(place.store).__name__} cannot delete or replace what it holds. Write to a "
            "folder, and pack that when it is finished."
        )


def unwrapped(store: "Store | None") -> Any:
    """The store inside any `WrapperStore`s."""
    while isinstance(store, _zarr("storage").WrapperStore):
        store = store._store
    return store


def can_be_sent(holder: object) -> bool:
    """False for a store that another process cannot open: one in memory, or an open Icechunk session."""
    try:
        if not is_store(holder):
            return True
        if isinstance(holder, _zarr("storage").MemoryStore):
            return False
        pickle.dumps(holder)
    except Exception:
        return False
    return True


def shares_writes(place: Place) -> bool:
    """True if what another process writes to the place is known to last. A transaction would drop it."""
    if not place.store:
        return True
    storage = _zarr("storage")
    writes_directly = isinstance(place.store, storage.LocalStore | storage.FsspecStore | storage.ObjectStore)
    return writes_directly and can_be_sent(place.store)


def _zarr(module: str) -> Any:
    """A module of zarr, which is imported on first use because that is slow."""
    return importlib.import_module(f"zarr.{module}")


async def _listed(keys: Callable[[str], AsyncIterator[str]], prefix: str) -> list[str]:
    return [key async for key in keys(prefix)]


def _run(place: Place, request: Coroutine[Any, Any, T]) -> T:
    """Run a request to the place's store and wait for it. The store's own errors become OSErrors."""

    async def open_and_request() -> T:
        with contextlib.closing(request):
            await _zarr("storage").StorePath.open(place.store, "")  # not every Store opens itself
            return await request

    try:
        result: T = _zarr("core.sync").sync(open_and_request())
        return result
    except (OSError, MemoryError):
        raise
    except Exception as error:  # each store has errors of its own
        first_line, _, _ = str(error).partition("\n")
        raise OSError(f"{place}: {type(error).__name__}: {place.scrub(first_line)}") from error
