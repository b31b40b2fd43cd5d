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
    try:
        found = _run(place, store.get(place.key, _zarr("buffer").default_buffer_prototype()))
    except OSError:
        array, is_chunk, _ = place.key.rpartition(
            "/c/"
        )  # Icechunk 1 refuses a chunk of an array that is absent
        if not is_chunk or _run(place, store.exists(f"{array}/zarr.json")):
            raise
        return None
    return None if found is None else found.to_bytes()


def put(store: "Store", place: Place, data: bytes, replace: bool) -> None:
    if store.read_only:
        raise PermissionError(f"{place}: the store is read-only")
    write = store.set if replace else store.set_if_not_exists
    _run(place, write(place.key, _zarr("buffer").default_buffer_prototype().buffer.from_bytes(data)))


def children(store: "Store", place: Place) -> list[str]:
    return _run(place, _listed(store.list_dir, place.key))


def tree(store: "Store", place: Place) -> list[str]:
    prefix = place.key and f"{place.key}/"
    # Icechunk refuses to list under a group that is absent.
    keys = _run(place, _listed(store.list_prefix, prefix)) if children(store, place) else []
    return [key.removeprefix(prefix) for key in keys]


def remove(store: "Store", place: Place, is_file: bool) -> None:
    if not store.supports_deletes:
        if _run(place, store.exists(place.key)) if is_file else children(store, place):
            check_deletes(place)
        return
    inner = unwrapped(store)
    is_fsspec = isinstance(inner, _zarr("storage").FsspecStore) and not store.read_only
    with contextlib.suppress(FileNotFoundError):
        if is_fsspec and glob.has_magic(path := f"{inner.path}/{place.key}".rstrip("/")):
            _run(place, _remove_as_text(inner.fs, path))
        else:
            _run(place, store.delete(place.key) if is_file else store.delete_dir(place.key))


async def _remove_as_text(filesystem: Any, path: str) -> None:
    """An FsspecStore deletes with fsspec's `rm`, which takes a path for a glob."""
    has_folders = hasattr(filesystem, "sync_fs")
    found = await filesystem._find(path, withdirs=has_folders, detail=True)
    for name in sorted(found, reverse=True):
        with contextlib.suppress(FileNotFoundError):
            await (filesystem._rmdir if found[name].get("type") == "directory" else filesystem._rm_file)(name)


def check_deletes(place: Place) -> None:
    """Raise if the place is in a Store that can only be added to, such as a ZipStore."""
    if place.store and not place.store.supports_deletes:
        raise PermissionError(
            f"{place}: a {type(place.store).__name__} cannot delete or replace what it holds. Write to a "
            "folder, and pack that when it is finished."
        )


def unwrapped(store: "Store | None") -> Any:
    while isinstance(store, _zarr("storage").WrapperStore):
        store = store._store
    return store


def travels(holder: object) -> bool:
    """False for a store that another process cannot open: one in memory, or an open Icechunk session."""
    try:
        return not is_store(holder) or (
            not isinstance(holder, _zarr("storage").MemoryStore) and bool(pickle.dumps(holder))
        )
    except Exception:
        return False


def shares_writes(place: Place) -> bool:
    """False unless what another process writes there is known to last. A transaction would drop it."""
    kinds = (getattr(_zarr("storage"), name) for name in ("LocalStore", "FsspecStore", "ObjectStore"))
    return not place.store or (isinstance(place.store, tuple(kinds)) and travels(place.store))


def _zarr(module: str) -> Any:
    return importlib.import_module(f"zarr.{module}")


async def _listed(keys: Callable[[str], AsyncIterator[str]], prefix: str) -> list[str]:
    return [key async for key in keys(prefix)]


def _run(place: Place, request: Coroutine[Any, Any, T]) -> T:
    async def opened() -> T:
        with contextlib.closing(request):
            await _zarr("storage").StorePath.open(place.store, "")  # not every Store opens itself
            return await request

    try:
        result: T = _zarr("core.sync").sync(opened())
        return result
    except (OSError, MemoryError):
        raise
    except Exception as error:  # each store has errors of its own
        raise OSError(
            f"{place}: {type(error).__name__}: {place.scrub(str(error).partition(chr(10))[0])}"
        ) from error
