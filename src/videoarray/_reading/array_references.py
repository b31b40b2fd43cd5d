"""Refer to a stored array, so that another process reads the same values or raises.

A reference has an absolute path, which is known to lead to what this process reads. It opens nothing until it
is indexed, since a cluster's scheduler unpickles it too, and may not see the file.
"""

import importlib
import io
import os
import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._io.zarr_stores import unwrapped
from videoarray._model.errors import VideoError
from videoarray._model.imported import is_instance
from videoarray._model.lazy import cached_property
from videoarray._reading.array_places import (
    memory_map_under,
    name_of_array,
    path_of_dataset,
    path_of_memory_map,
    places_in,
    stored_in,
)

MOST_REFERENCE_BYTES = 2**16  # an array whose pickle is larger is taken to hold its values


def reference_to(array: Any) -> Any:
    """What another process can index as it would this array, and what pickles small. None if nothing can."""
    if isinstance(array, np.ndarray):
        return _MappedFile.of(array)
    if is_instance(array, "h5py", "Dataset"):
        return _Hdf5Dataset.of(array)
    is_zarr_in_files = bool(_zarr_arrays_in(array) and places_in(array))  # only its attributes can be large
    file = io.BytesIO() if is_zarr_in_files else _SmallFile()
    try:
        _ZarrPickler(file, protocol=5).dump(array)  # this protocol writes large buffers without a copy
    except Exception:  # it is too large, or does not pickle
        return None
    if not _zarr_arrays_in(array):
        return array
    return _PickledZarr(file.getvalue(), tuple(array.shape), array.dtype)


def depends_on_working_folder(array: Any) -> bool:
    """True if it reads a Zarr folder by a relative path. From another folder it would give fill values."""
    stores = [unwrapped(stored.store) for stored in _zarr_arrays_in(array)]
    return any(_is_folder(store) and not store.root.is_absolute() for store in stores)


def _zarr_arrays_in(array: Any) -> list[Any]:
    return [stored for stored in stored_in(array) if is_instance(stored, "zarr", "Array")]


def _is_folder(store: Any) -> bool:
    return is_instance(store, "zarr.storage", "LocalStore")


def _not_found(name: str | None) -> VideoError:
    return VideoError(
        f"{name or 'a Zarr array'} is not the array that was opened: it is absent here, or has been "
        "replaced. Open it again by an absolute path. On a cluster, keep it where all workers see it."
    )


class _Stamp(NamedTuple):
    """What tells a file or a Zarr folder from another at the same path."""

    path: str
    dated_path: str  # itself, or the metadata in the folder
    inode: int
    size_and_time: tuple[int, int]

    @classmethod
    def of(cls, path: str, dated_path: str) -> "_Stamp":
        dated = os.stat(dated_path)
        return cls(path, dated_path, os.stat(path).st_ino, (dated.st_size, dated.st_mtime_ns))

    def check(self) -> None:
        """Raise unless the same one is there.

        Either sign is enough: a file may be written to, and some mounts number their inodes on each machine.
        """
        try:
            found = self.of(self.path, self.dated_path)
        except (FileNotFoundError, NotADirectoryError):
            raise _not_found(self.path) from None
        if found.inode != self.inode and found.size_and_time != self.size_and_time:
            raise _not_found(self.path)


class _SmallFile(io.BytesIO):
    """A file that raises once it would hold too much for a reference."""

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MOST_REFERENCE_BYTES:
            raise OverflowError
        return super().write(data)


class _ZarrPickler(pickle.Pickler):
    """Pickles the Zarr arrays in a value with absolute paths, and so that loading checks they are there."""

    def reducer_override(self, value: Any) -> Any:
        if is_instance(value, "zarr", "Array"):
            return _found_zarr_array, (value.async_array, _stamp_of_zarr_array(value), name_of_array(value))
        if _is_folder(value):
            return object.__new__, (type(value),), vars(value) | {"root": value.root.absolute()}
        if is_instance(value, "zarr.storage", "ZipStore"):
            if not value.read_only:
                raise pickle.PicklingError("an archive cannot be opened again before it is closed")
            return object.__new__, (type(value),), value.__getstate__() | {"path": value.path.absolute()}
        return NotImplemented


def _stamp_of_zarr_array(array: Any) -> _Stamp | None:
    store = unwrapped(array.store)
    if not _is_folder(store):
        return None
    folder = store.root.absolute() / array.path
    metadata = folder / ("zarr.json" if array.metadata.zarr_format == 3 else ".zarray")
    return _Stamp.of(str(folder), str(metadata)) if metadata.exists() else None


def _found_zarr_array(async_array: Any, stamp: _Stamp | None, name: str | None) -> Any:
    """The Zarr array, if its store has it. Zarr itself takes an absent array for one of fill values."""
    zarr = importlib.import_module("zarr")
    array = zarr.Array(async_array)
    if stamp:
        stamp.check()
    try:
        found = zarr.open_array(array.store_path, zarr_format=array.metadata.zarr_format)
    except FileNotFoundError:
        found = None  # zarr's error does not pickle, so it must not become the context of ours
    if found is None:
        raise _not_found(name)
    has_same_rows = (found.shape[1:], found.dtype) == (array.shape[1:], array.dtype)
    if not has_same_rows or found.shape[:1] < array.shape[:1]:
        raise _not_found(name)
    return array


@dataclass(frozen=True)
class _PickledZarr:
    """A Zarr array, or a lazy wrapper of one, which is loaded at the first read."""

    pickled: bytes
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @cached_property
    def _array(self) -> Any:
        return pickle.loads(self.pickled)

    def __getitem__(self, key: Any) -> Any:
        return self._array[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return _PickledZarr, (self.pickled, self.shape, self.dtype)


@dataclass(frozen=True)
class _MappedFile:
    """A `numpy.memmap`, or any view of one, as its file and where its values lie in that."""

    file: _Stamp
    first_byte: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, array: NDArray[Any]) -> "_MappedFile | None":
        whole = memory_map_under(array)
        if whole is None or whole.mode == "c":  # changes to a copy on write never reach the file
            return None
        path = path_of_memory_map(whole)
        if path is None:
            return None
        if whole.flags.writeable:
            whole.flush()
        first_byte = whole.offset + array.ctypes.data - whole.ctypes.data
        return cls(_Stamp.of(path, path), first_byte, array.shape, array.strides, array.dtype)

    def __getitem__(self, key: Any) -> Any:
        self.file.check()
        all_bytes = np.memmap(self.file.path, mode="r")
        array = np.ndarray(self.shape, self.dtype, all_bytes, self.first_byte, self.strides)
        return np.array(array[key])


@dataclass(frozen=True)
class _Hdf5Dataset:
    """A dataset of h5py's, which does not pickle, as its file and its name. Each read opens the file."""

    file: _Stamp
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    writer_pid: int | None  # of the process that has the file open for writing, and so holds its lock

    @classmethod
    def of(cls, dataset: Any) -> "_Hdf5Dataset | None":
        path = path_of_dataset(dataset)
        # HDF5 looks for further files in the working folder too, and takes absent ones for fill values.
        if path is None or dataset.name is None or dataset.is_virtual or dataset.external:
            return None
        file = dataset.file
        writer_pid = None
        if file.mode != "r" or file.swmr_mode:
            if os.name == "nt" or file.swmr_mode:  # then a plain reader is kept out even if it takes no lock
                return None
            file.flush()
            writer_pid = os.getpid()
        return cls(_Stamp.of(path, path), dataset.name, dataset.shape, dataset.dtype, writer_pid)

    def __getitem__(self, key: Any) -> Any:
        self.file.check()
        h5py = importlib.import_module("h5py")  # it is no dependency of ours
        # Within one process, HDF5 refuses to open a file both with and without a lock.
        is_locked_by_other = self.writer_pid not in (None, os.getpid())
        with h5py.File(self.file.path, "r", locking=False if is_locked_by_other else None) as file:
            return file[self.name][key]
