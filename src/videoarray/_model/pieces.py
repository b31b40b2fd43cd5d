"""The results of a job on their way to a Dataset."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

Entry = dict[str, Any]  # what a store records of one version of one video: see _stores/FORMATS.md

TEXT, BYTES = "string", "variable_length_bytes"  # Zarr's names for the dtypes of `str` and `bytes`
TEXT_BYTES = 64  # about what a string takes
# What every piece has for each row: a rising key, and the frame's status, number and time.
OWN_ARRAYS = {"frame": "int64", "status": "uint8", "_number": "int64", "_time": "float64"}
CARRY = "_carry"  # the array of a piece that holds a saved state
# What a result records of how a video was read, each with its value for a video that was not.
HOW_READ = {
    "read_format": "",
    "read_height": 0,
    "read_width": 0,
    "read_fit": "",
    "read_rotate": 0,
    "source_height": 0,
    "source_width": 0,
    "times_repaired": 0,
}


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype(object if dtype in (TEXT, BYTES) else dtype)


def zero_of(dtype: str) -> Any:
    """What Zarr shows for a value that was never written."""
    return {TEXT: "", BYTES: b""}.get(dtype, 0)


class Kind(NamedTuple):
    """The type of one output: all but its number of rows."""

    ragged: bool
    shape: tuple[int, ...]
    dtype: str
    tentative: bool = False  # only empty arrays so far, which come in any shape

    group: str = ""  # the name of its ragged dimension, if it shares one
    axes: tuple[tuple[str, tuple[Any, ...]], ...] = ()  # for each axis of a row, its name and its labels

    @classmethod
    def from_plain(cls, fields: list[Any]) -> "Kind":
        kind = cls(*fields)
        return kind._replace(
            shape=tuple(kind.shape), axes=tuple((name, tuple(labels)) for name, labels in kind.axes)
        )

    def __str__(self) -> str:
        what = "a list of arrays" if self.ragged else "an array"
        labelled = f", labelled {self.axes!r:.200}" if self.axes else ""
        return f"{what} with rows of shape {self.shape} and dtype {self.dtype}{labelled}"


Schema = dict[str, Kind]


def schema_from_plain(plain: dict[str, Any]) -> Schema:
    return {name: Kind.from_plain(kind) for name, kind in plain.items()}


@dataclass(frozen=True, eq=False)
class Piece:
    """Some rows that one task has done. They are its rows `start` to `stop`."""

    start: int
    stop: int
    schema: Schema
    lengths: dict[str, int]
    arrays: Arrays = field(default_factory=dict, repr=False)  # only the `OWN_ARRAYS`, once it is in a store
    name: str = ""  # in the store
    notes: list[Entry] = field(default_factory=list, repr=False)  # one for each stretch of a video in it
    inline: dict[str, str] = field(default_factory=dict, repr=False)  # small saved chunks, in Base64
    reader: Callable[["Piece", str], NDArray[Any]] | None = field(default=None, repr=False)
    carry: bytes = field(default=b"", repr=False)  # the signed state after its last row, until it is saved

    def load(self, name: str) -> NDArray[Any]:
        """One of its arrays, from memory or from its store."""
        return self.reader(self, name) if self.reader and name not in self.arrays else self.arrays[name]

    def kind_of(self, name: str) -> Kind:
        return self.schema.get(name) or Kind(
            False, (), OWN_ARRAYS.get(name, "uint8" if name == CARRY else "int64")
        )


class Column(NamedTuple):
    """One variable of the result."""

    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    # ``rows(start, stop, out=None)`` gives a stretch of it, so that the whole need not fit in memory.
    rows: Callable[..., NDArray[Any]]
    attributes: dict[str, Any]
    is_scattered: bool = False  # each stretch takes rows from many pieces
    item_bytes: int = TEXT_BYTES  # of a usual item, if those are strings or `bytes`

    @property
    def row_bytes(self) -> int:
        dtype = numpy_dtype(self.dtype)
        return max(1, math.prod(self.shape[1:]) * (self.item_bytes if dtype.hasobject else dtype.itemsize))


def bytes_in(array: NDArray[Any]) -> int:
    """The memory that an output takes, with that of its strings or `bytes`."""
    return array.nbytes + (sum(map(len, array.flat)) if array.dtype.hasobject else 0)
