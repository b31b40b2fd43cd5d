"""Read rows of an array that is no video, such as one of NumPy, Zarr or HDF5, and send it to a worker."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._io.place import Place
from videoarray._model.errors import VideoError
from videoarray._model.index import Ints
from videoarray._model.wording import error_text
from videoarray._planning.runs import split
from videoarray._planning.selecting import Numbers, as_array, slice_of
from videoarray._reading.array_places import name_of_array, places_in
from videoarray._reading.array_references import depends_on_working_folder, reference_to
from videoarray._runtime.memory import check_fits
from videoarray._runtime.threads import check_wanted

MOST_READ_BYTES = 2**28  # a chunk that has more along time is read in parts, and so several times
CODEC_ERRORS = (RuntimeError, ValueError, EOFError, zlib.error)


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
    name: str | None = None  # of its file, if that is known
    _places: tuple[Place, ...] = ()

    @classmethod
    def of(cls, array: Any) -> "StoredArray":
        reference = reference_to(array)
        is_read_by_reference = reference is not None and depends_on_working_folder(array)
        return cls(
            reference if is_read_by_reference else array,
            _chunk_rows_of(array),
            reference,
            name=name_of_array(array),
            _places=tuple(places_in(array)),
        )

    @property
    def places(self) -> list[Place]:
        """The files that it is read from, as far as they are known."""
        return list(self._places)

    def __getitem__(self, key: Any) -> NDArray[Any]:
        """Read from it as from the array. A chunk that cannot be decoded is a `VideoError`."""
        try:
            values = self.array[key]
            return values if np.ma.isMaskedArray(values) else np.asarray(values)
        except (*CODEC_ERRORS, OSError) as error:
            if not self._is_damage(error):
                raise
            raise VideoError(f"{self.name} cannot be read: {error_text(error)}") from error

    def _is_damage(self, error: Exception) -> bool:
        """True if a codec has refused what a file holds. HDF5 and gzip raise an OSError with no number."""
        if isinstance(error, OSError):
            return error.errno is None and any(place.local for place in self._places)
        return bool(self._places)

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
        return self[slice_of(rows) if isinstance(rows, range) else rows]

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        """Dask would hash its fields, and fail at an open file. In a graph, its key tells it from others."""
        return self.name, tuple(self.array.shape), str(self.array.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.reference is not None:
            return StoredArray, (
                self.reference,
                self.chunk_rows,
                self.reference,
                None,
                None,
                self.name,
                self._places,
            )
        rows = self.held_rows if self.wanted_rows is None else as_array(self.wanted_rows)
        if rows is None and self._places:
            remedy = "Another process cannot open this array's file. Open it again, or pass it without dask."
            check_fits(self.array.shape, self.array.dtype, remedy=remedy)
        values = self._read(range(self.array.shape[0]) if rows is None else rows)
        return StoredArray, (values, 1, None, None, rows)


def _chunk_rows_of(array: Any) -> int:
    """How many rows lie in a chunk of an array, or of the file behind a variable of xarray's."""
    if array.dtype.hasobject:  # HDF5 keeps rows of variable length outside its chunks
        return 1
    if hasattr(array, "encoding"):
        chunks = (array.encoding.get("preferred_chunks", {}).get(array.dims[0]),)
    else:
        chunks = getattr(array, "chunks", None) or (None,)
    return chunks[0] if isinstance(chunks[0], int) else 1
