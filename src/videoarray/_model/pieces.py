"""The results of a job on their way to a Dataset."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

TEXT = "string"  # Zarr's name for the dtype of strings
# What every piece has for each row: a rising key, and the frame's status, number and time.
OWN_ARRAYS = {"frame": "int64", "status": "uint8", "_number": "int64", "_time": "float64"}


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype(object if dtype == TEXT else dtype)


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


@dataclass(frozen=True, eq=False)
class Piece:
    """The results for part of a job: positions `start` to `stop` in its list of frames."""

    start: int
    stop: int
    schema: Schema
    lengths: dict[str, int]
    arrays: Arrays = field(default_factory=dict, repr=False)  # only the `OWN_ARRAYS`, once it is in a store
    name: str = ""  # in the store
    notes: list[Any] = field(default_factory=list, repr=False)  # what its rows came from, as JSON
    inline: dict[str, str] = field(default_factory=dict, repr=False)  # small saved chunks, in Base64

    def kind_of(self, name: str) -> Kind:
        return self.schema.get(name) or Kind(False, (), OWN_ARRAYS.get(name, "int64"))


class Column(NamedTuple):
    """One variable of the result."""

    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    # ``rows(start, stop, out=None)`` gives a stretch of it, so that the whole need not fit in memory.
    rows: Callable[..., NDArray[Any]]
    attributes: dict[str, Any]
    is_scattered: bool = False  # each stretch takes rows from many pieces

    @property
    def row_bytes(self) -> int:
        return max(
            1, math.prod(self.shape[1:]) * (64 if self.dtype == TEXT else np.dtype(self.dtype).itemsize)
        )
