"""The values of a quantile's first pass, kept in memory or in a temporary file so that they are made once.

They form a table with a *column* for each element of the result, and a *line* for each value that goes into
one. With time as the only reduced axis, a line is a frame and a column is a pixel.
"""

import shutil
import tempfile
import threading
from abc import ABC, abstractmethod
from typing import IO, Any

import dask.config
import numpy as np

from videoarray._expressions.reductions import Values
from videoarray._runtime.limits import limit


class KeptValues(ABC):
    """The first `line_count` lines of the table. Several threads may use it at once."""

    line_count: int

    @abstractmethod
    def write(self, lines: range, values: Values) -> None:
        """Keep a batch of lines."""

    @abstractmethod
    def read_lines(self, lines: range) -> Values:
        """A batch as it was written. It must not be changed."""

    @abstractmethod
    def read_columns(self, columns: slice) -> Values:
        """All the lines of one of the slabs. They must not be changed."""


class KeptInMemory(KeptValues):
    """The table as one array."""

    def __init__(self, shape: tuple[int, int], dtype: np.dtype[Any]) -> None:
        self.line_count = shape[0]
        self._table = np.empty(shape, dtype)

    def write(self, lines: range, values: Values) -> None:
        self._table[lines.start : lines.stop] = values

    def read_lines(self, lines: range) -> Values:
        return self._table[lines.start : lines.stop]

    def read_columns(self, columns: slice) -> Values:
        return self._table[:, columns]


class KeptOnDisk(KeptValues):
    """The table in a file, batch after batch. A batch lies slab after slab, so a slab is one read of each."""

    def __init__(self, file: IO[bytes], line_count: int, slabs: list[slice], dtype: np.dtype[Any]) -> None:
        self.line_count = line_count
        self._file: Any = file
        self._slabs = slabs
        self._column_count = slabs[-1].stop
        self._dtype = dtype
        self._batches: list[range] = []
        self._lock = threading.Lock()

    def write(self, lines: range, values: Values) -> None:
        with self._lock:
            self._batches.append(lines)
            self._seek(lines, self._slabs[0])
            for slab in self._slabs:
                self._file.write(np.ascontiguousarray(values[:, slab]).data)

    def read_lines(self, lines: range) -> Values:
        values = np.empty((len(lines), self._column_count), self._dtype)
        for slab in self._slabs:
            piece = np.empty_like(values[:, slab])
            self._read_into(piece, lines, slab)
            values[:, slab] = piece
        return values

    def read_columns(self, columns: slice) -> Values:
        values = np.empty((self.line_count, columns.stop - columns.start), self._dtype)
        for lines in self._batches:
            self._read_into(values[lines.start : lines.stop], lines, columns)
        return values

    def _read_into(self, out: Values, lines: range, slab: slice) -> None:
        with self._lock:
            self._seek(lines, slab)
            read_bytes = self._file.readinto(out.data)
        if read_bytes != out.nbytes:
            raise OSError(f"the temporary file of a quantile, in {temporary_folder()}, was cut short")

    def _seek(self, lines: range, slab: slice) -> None:
        values_before = lines.start * self._column_count + len(lines) * slab.start
        self._file.seek(values_before * self._dtype.itemsize)


def temporary_folder() -> str:
    """Dask's ``temporary-directory``, or else the system's."""
    return str(dask.config.get("temporary-directory", None) or tempfile.gettempdir())


def room_on_disk() -> int:
    """The most bytes for a temporary file. It leaves half of the free space to others."""
    return min(limit("disk-cache"), shutil.disk_usage(temporary_folder()).free // 2)
