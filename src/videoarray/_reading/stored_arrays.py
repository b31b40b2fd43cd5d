"""Read rows of an array that is no video, such as one of NumPy, Zarr or HDF5, and send it to a worker."""

import importlib
import math
import mmap
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._io.place import Place
from videoarray._io.zarr_stores import unwrapped
from videoarray._model.imported import is_instance
from videoarray._model.index import Ints
from videoarray._planning.runs import split
from videoarray._planning.selecting import Numbers, as_array, slice_of
from videoarray._runtime.threads import check_wanted

MOST_READ_BYTES = 2**28  # a chunk that has more along time is read in parts, and so several times
MOST_REFERENCE_BYTES = 2**16  # an array whose pickle is larger is taken to hold its values
FILE_DRIVERS = ("sec2", "stdio", "windows")  # with which HDF5 reads one plain file


@dataclass(frozen=True, eq=False)
class StoredArray:
    """An array with time first, which is read a few chunks at a time.

    It pickles as its `reference`. If it has none, it pickles as the values of the `wanted_rows`.
    """

    array: Any
    chunk_rows: int  # how many rows it stores together
    reference: Any = None  # reads the same values in another process, and holds none of them
    wanted_rows: Numbers | None = None  # None stands for all
    held_rows: Ints | None = None  # if it was sent by value, the only rows that `array` has

    @classmethod
    def of(cls, array: Any) -> "StoredArray":
        return cls(array, _chunk_rows_of(array), reference_to(array))

    def batches(self, rows: Numbers, batch_rows: int) -> Iterator[NDArray[Any]]:
        """The values of rising rows, in batches of as many whole chunks as fit in `batch_rows`, or of one."""
        first_chunk_start = rows[0] - rows[0] % self.chunk_rows
        chunk_starts = np.arange(first_chunk_start, rows[-1] + 1, self.chunk_rows)
        edges = split(rows, chunk_starts, batch_rows)
        row_bytes = math.prod(self.array.shape[1:]) * self.array.dtype.itemsize
        edges = split(range(len(rows)), edges, longest=max(1, MOST_READ_BYTES // max(1, row_bytes)))
        for start, stop in pairwise(edges.tolist()):
            check_wanted()
            yield self._read(rows[start:stop])

    def for_task(self, rows: Numbers) -> "StoredArray":
        """The same array, for a task that reads only these rising rows."""
        return replace(self, wanted_rows=rows)

    def _read(self, rows: Numbers) -> NDArray[Any]:
        if self.held_rows is not None:
            rows = self.held_rows.searchsorted(as_array(rows))
        if len(rows) and rows[-1] - rows[0] + 1 == len(rows):
            rows = range(int(rows[0]), int(rows[-1]) + 1)
        values = self.array[slice_of(rows) if isinstance(rows, range) else rows]
        return values if np.ma.isMaskedArray(values) else np.asarray(values)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.reference is not None:
            return StoredArray, (self.reference, self.chunk_rows, self.reference)
        rows = self.held_rows if self.wanted_rows is None else as_array(self.wanted_rows)
        values = self._read(range(self.array.shape[0]) if rows is None else rows)
        return StoredArray, (values, 1, None, None, rows)


def _chunk_rows_of(array: Any) -> int:
    """How many rows lie in a chunk of an array, or of the file behind a variable of xarray's."""
    if hasattr(array, "encoding"):
        chunks = (array.encoding.get("preferred_chunks", {}).get(array.dims[0]),)
    else:
        chunks = getattr(array, "chunks", None) or (None,)
    return chunks[0] if isinstance(chunks[0], int) else 1


def place_of(array: Any) -> Place | None:
    """The file or folder that holds an array's values, if that is known."""
    if is_instance(array, "zarr", "Array"):
        return _place_of_zarr_array(array)
    path = None
    if isinstance(array, np.memmap):
        path = array.filename
    elif is_instance(array, "h5py", "Dataset") and array.file.driver in FILE_DRIVERS:
        path = array.file.filename
    elif is_instance(array, "xarray", "Variable"):
        path = array.encoding.get("source")
    if isinstance(path, str | os.PathLike) and os.path.exists(path):
        return Place.parse(path, {})
    return None


def _place_of_zarr_array(array: Any) -> Place | None:
    store = unwrapped(array.store)
    if is_instance(store, "zarr.storage", "LocalStore"):
        return Place.parse(store.root / array.path, {})
    if is_instance(store, "zarr.storage", "ZipStore"):
        return Place.parse(store.path, {})
    if is_instance(store, "zarr.storage", "FsspecStore"):
        return Place.parse(store.fs.unstrip_protocol(f"{store.path}/{array.path}".rstrip("/")), {})
    return None


def name_of_array(array: Any) -> str | None:
    """Where an array lies, for messages and results. None if that is not known."""
    place = place_of(array)
    if place is None:
        return None
    return f"{place.name}:{array.name}" if is_instance(array, "h5py", "Dataset") else place.name


def reference_to(array: Any) -> Any:
    """What another process can index as it would this array, and what pickles small. None if nothing can."""
    if isinstance(array, np.ndarray):
        return _MappedFile.of(array)
    if is_instance(array, "h5py", "Dataset"):
        return _Hdf5Dataset.of(array)
    try:
        pickle.dump(array, _SmallFile(), protocol=5)  # this protocol writes large buffers without a copy
    except Exception:  # it is too large, or does not pickle
        return None
    return array


class _SmallFile:
    """A file that drops what is written to it, and raises once that is too much for a reference."""

    def __init__(self) -> None:
        self._size_bytes = 0

    def write(self, data: Any) -> None:
        self._size_bytes += memoryview(data).nbytes
        if self._size_bytes > MOST_REFERENCE_BYTES:
            raise OverflowError


@dataclass(frozen=True)
class _MappedFile:
    """A `numpy.memmap`, or any view of one, as its file and where its values lie in that."""

    path: str
    first_byte: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, array: NDArray[Any]) -> "_MappedFile | None":
        whole: Any = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        place = place_of(whole) if isinstance(whole.base, mmap.mmap) else None
        if place is None or whole.mode == "c":  # changes to a copy on write never reach the file
            return None
        if whole.flags.writeable:
            whole.flush()
        first_byte = whole.offset + array.ctypes.data - whole.ctypes.data
        return cls(place.url, first_byte, array.shape, array.strides, array.dtype)

    def __getitem__(self, key: Any) -> Any:
        all_bytes = np.memmap(self.path, mode="r")
        array = np.ndarray(self.shape, self.dtype, all_bytes, self.first_byte, self.strides)
        return np.array(array[key])


@dataclass(frozen=True)
class _Hdf5Dataset:
    """A dataset of h5py's, which does not pickle, as its file and its name. Each read opens the file."""

    path: str
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    writer_pid: int | None  # of the process that has the file open for writing, and so holds its lock

    @classmethod
    def of(cls, dataset: Any) -> "_Hdf5Dataset | None":
        place = place_of(dataset)
        if place is None or dataset.name is None:
            return None
        file = dataset.file
        if file.mode == "r" and not file.swmr_mode:
            return cls(place.url, dataset.name, dataset.shape, dataset.dtype, writer_pid=None)
        if os.name == "nt" or file.swmr_mode:  # then a plain reader is kept out even if it takes no lock
            return None
        file.flush()
        return cls(place.url, dataset.name, dataset.shape, dataset.dtype, writer_pid=os.getpid())

    def __getitem__(self, key: Any) -> Any:
        h5py = importlib.import_module("h5py")  # it is no dependency of ours
        # Within one process, HDF5 refuses to open a file both with and without a lock.
        is_locked_by_other = self.writer_pid not in (None, os.getpid())
        with h5py.File(self.path, "r", locking=False if is_locked_by_other else None) as file:
            return file[self.name][key]
