"""The results of a job on their way to a Dataset."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


class Kind(NamedTuple):
    """The type of one output: all but its number of rows."""

    ragged: bool
    shape: tuple[int, ...]
    dtype: str
    tentative: bool = False  # only empty arrays so far, which come in any shape

    def __str__(self) -> str:
        what = "a list of arrays" if self.ragged else "an array"
        return f"{what} with rows of shape {self.shape} and dtype {self.dtype}"


Schema = dict[str, Kind]


@dataclass(frozen=True, eq=False)
class Piece:
    """The results for part of a job: positions `start` to `stop` in its list of frames."""

    start: int
    stop: int
    schema: Schema
    lengths: dict[str, int]
    arrays: Arrays = field(default_factory=dict, repr=False)  # empty once they are in the store
    name: str = ""  # in the store


class Column(NamedTuple):
    """One variable of the result."""

    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    rows: Callable[[int, int], NDArray[Any]]  # a stretch of it, so that the whole need not fit in memory
    attributes: dict[str, Any]
