"""Find where an array's values are stored, also through the lazy wrappers of xarray and dask."""

import functools
import gc
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from videoarray._io.place import Place
from videoarray._io.zarr_stores import unwrapped
from videoarray._model.imported import is_instance

FILE_DRIVERS = ("sec2", "windows")  # with which HDF5 reads one plain file through a descriptor
WRAPPING_PACKAGES = ("dask", "h5py", "xarray")


def stored_in(holder: Any) -> Iterator[Any]:
    """The arrays of Zarr and HDF5, memory maps, videos and results that a value is, or wraps.

    Wrappers keep them under private names, so all that a wrapper refers to is searched.
    """
    seen = {id(holder): holder}
    stack = [holder]
    while stack:
        value = stack.pop()
        if is_stored_array(value) or _knows_its_places(value):
            yield value
        elif _is_wrapper(value):
            parts = {id(part): part for part in gc.get_referents(value) if id(part) not in seen}
            seen |= parts
            stack += parts.values()


def is_stored_array(value: Any) -> bool:
    """True for an array of Zarr or HDF5, and for a memory map or a view of one."""
    if isinstance(value, np.ndarray):
        return memory_map_under(value) is not None
    return is_instance(value, "zarr", "Array") or is_instance(value, "h5py", "Dataset")


def _knows_its_places(value: Any) -> bool:
    """True for a `VideoArray`, a `StoredArray` and a lazy variable of a job's results."""
    return str(type(value).__module__).startswith("videoarray") and hasattr(value, "_places")


def _is_wrapper(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | functools.partial):
        return True
    package, _, _ = str(type(value).__module__).partition(".")
    return package in WRAPPING_PACKAGES or is_instance(value, "xarray.backends", "BackendArray")


def memory_map_under(array: np.ndarray[Any, Any]) -> "np.memmap[Any, Any] | None":
    """The whole `numpy.memmap` that an array is, or is a view of."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) else None


def places_in(holder: Any) -> list[Place]:
    """The files and folders that an array or a dask graph reads, as far as they are known."""
    places: list[Place] = []
    for stored in stored_in(holder):
        places += stored._places if _knows_its_places(stored) else filter(None, [_place_of(stored)])
    if not places and is_instance(holder, "xarray", "Variable"):
        places += filter(None, [_existing_place(holder.encoding.get("source"))])
    return places


def _place_of(stored: Any) -> Place | None:
    if isinstance(stored, np.ndarray):
        return _existing_place(getattr(memory_map_under(stored), "filename", None))
    if is_instance(stored, "h5py", "Dataset"):
        return _existing_place(path_of_dataset(stored))
    store = unwrapped(stored.store)
    if is_instance(store, "zarr.storage", "LocalStore"):
        return Place.parse(store.root / stored.path, {})
    if is_instance(store, "zarr.storage", "ZipStore"):
        return _existing_place(store.path)
    if is_instance(store, "zarr.storage", "FsspecStore"):
        return Place.parse(store.fs.unstrip_protocol(f"{store.path}/{stored.path}".rstrip("/")), {})
    return None


def _existing_place(path: Any) -> Place | None:
    return Place.parse(path, {}) if isinstance(path, str | os.PathLike) and os.path.exists(path) else None


def path_of_dataset(dataset: Any) -> str | None:
    """The absolute path of the file of a dataset of h5py's. None unless its name still leads to that file."""
    file = dataset.file
    if file.driver not in FILE_DRIVERS:
        return None
    try:
        is_same = os.path.samestat(os.fstat(file.id.get_vfd_handle()), os.stat(file.filename))
    except OSError:
        return None
    return os.path.abspath(file.filename) if is_same else None


def path_of_memory_map(whole: "np.memmap[Any, Any]") -> str | None:
    """The absolute path of the file of a memory map. None unless its name is known to lead to that file."""
    if whole.filename is None:
        return None
    path = os.path.realpath(whole.filename)
    if os.name == "nt":  # there a file cannot be replaced while it is mapped
        return path
    try:
        mappings = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    except OSError:  # only Linux tells
        return None
    for mapping in mappings:
        addresses, *_, mapped_path = mapping.split(maxsplit=5)
        start, stop = (int(address, 16) for address in addresses.split("-"))
        if start <= whole.ctypes.data < stop:
            return path if mapped_path == path else None
    return None


def name_of_array(array: Any) -> str | None:
    """Where an array lies, for messages and results. None if that is not known."""
    places = places_in(array)
    if not places:
        return None
    return f"{places[0].name}:{array.name}" if is_instance(array, "h5py", "Dataset") else places[0].name
