"""The results of a job on their way to a Dataset: the pieces that tasks save, and the result's columns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._model.entries import JsonObject, VideoRows

Arrays = dict[str, NDArray[Any]]

TEXT = "string"  # Zarr's name for the dtype of `str`
BYTES = "variable_length_bytes"  # and for that of `bytes`
TEXT_BYTES = 64  # about what a string takes
# The arrays that every piece has beside the outputs, with their dtypes. "frame" is a rising key, by which the
# items of a ragged output name their row. The others hold the frame's status, number and time.
ROW_ARRAYS = {"frame": "int64", "status": "uint8", "_number": "int64", "_time": "float64"}
CARRY = "_carry"  # the array of a piece that holds a saved state
# In a result of `map_videos`, the number by which rows refer to each video. It stays with its video when the
# user sorts or selects along that dimension.
VIDEO_NUMBER = "video_number"
JOB_ROWS = "job_rows"  # in the encoding of a result's ``frame``: how many rows the job gave
# What a result records of how a video was read, each with its value for a video that was not.
READ_OPTIONS = {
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
    """NumPy's dtype for one of Zarr's names. Texts and `bytes` are held as objects."""
    return np.dtype(object if dtype in (TEXT, BYTES) else dtype)


def zero_of(dtype: str) -> Any:
    """What Zarr shows for a value that was never written."""
    return {TEXT: "", BYTES: b""}.get(dtype, 0)


class OutputType(NamedTuple):
    """The type of one output of the user's function: all but its number of rows."""

    ragged: bool  # each frame has any number of rows, which are called items
    shape: tuple[int, ...]  # of one row
    dtype: str
    tentative: bool = False  # only empty arrays so far, which come in any shape

    group: str = ""  # the name of its ragged dimension, if it shares one
    axes: tuple[tuple[str, tuple[Any, ...]], ...] = ()  # for each axis of a row, its name and its labels

    @classmethod
    def from_json(cls, fields: list[Any]) -> "OutputType":
        """JSON holds the fields as a list, and each tuple within them as a list too."""
        kind = cls(*fields)
        axes = tuple((name, tuple(labels)) for name, labels in kind.axes)
        return kind._replace(shape=tuple(kind.shape), axes=axes)

    def __str__(self) -> str:
        what = "a list of arrays" if self.ragged else "an array"
        labelled = f", labelled {self.axes!r:.200}" if self.axes else ""
        return f"{what} with rows of shape {self.shape} and dtype {self.dtype}{labelled}"


Schema = dict[str, OutputType]  # the type of each output, by its name


def schema_to_json(schema: Schema) -> JsonObject:
    return {name: list(kind) for name, kind in schema.items()}


def schema_from_json(stored: JsonObject) -> Schema:
    return {name: OutputType.from_json(fields) for name, fields in stored.items()}


def ragged_groups(schema: Schema) -> dict[str, str]:
    """For each ragged output, its group: the name that its dimension and its coordinates begin with."""
    return {name: kind.group or name for name, kind in schema.items() if kind.ragged}


@dataclass(frozen=True, eq=False)
class Piece:
    """The outputs for the consecutive rows `start` to `stop` of one task. It is the unit of saved work."""

    start: int
    stop: int
    schema: Schema
    lengths: dict[str, int]  # of each of its arrays
    arrays: Arrays = field(default_factory=dict, repr=False)  # only the `ROW_ARRAYS`, once it is in a store
    name: str = ""  # in the store; empty until it is saved
    contents: list[VideoRows] = field(default_factory=list, repr=False)  # whose rows it has, in order
    inline: dict[str, str] = field(default_factory=dict, repr=False)  # small saved chunks, in Base64
    reader: Callable[["Piece", str], NDArray[Any]] | None = field(default=None, repr=False)
    carry: bytes = field(default=b"", repr=False)  # the signed state after its last row, until it is saved

    @property
    def has_saved_carry(self) -> bool:
        """True if a carry's state was saved with it. That is the state of its last video."""
        return bool(self.contents) and self.contents[-1].carry_bytes > 0

    def load(self, name: str) -> NDArray[Any]:
        """One of its arrays, from memory or else from its store."""
        if self.reader and name not in self.arrays:
            return self.reader(self, name)
        return self.arrays[name]

    def kind_of(self, name: str) -> OutputType:
        """The type of one of its arrays, whether that is an output or one that the library adds."""
        if name in self.schema:
            return self.schema[name]
        if name == CARRY:
            return OutputType(False, (), "uint8")
        # Any other holds the keys of a ragged output.
        return OutputType(False, (), ROW_ARRAYS.get(name, "int64"))


class Column(NamedTuple):
    """One variable of the result, whose values are read on demand."""

    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    # ``rows(start, stop, out=None)`` gives a range of its rows, so that the whole need not fit in memory.
    rows: Callable[..., NDArray[Any]]
    attributes: JsonObject
    is_scattered: bool = False  # each range of rows comes from many pieces
    item_bytes: int = TEXT_BYTES  # of a usual item, if those are strings or `bytes`

    @property
    def row_bytes(self) -> int:
        dtype = numpy_dtype(self.dtype)
        item_bytes = self.item_bytes if dtype.hasobject else dtype.itemsize
        return max(1, math.prod(self.shape[1:]) * item_bytes)

    def all_rows(self) -> NDArray[Any]:
        return self.rows(0, self.shape[0])


def bytes_in(array: NDArray[Any]) -> int:
    """The memory that an output takes, with that of its strings or `bytes`."""
    if array.dtype.hasobject:
        return array.nbytes + sum(map(len, array.flat))
    return array.nbytes
