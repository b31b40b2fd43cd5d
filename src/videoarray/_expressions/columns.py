"""Row numbers, and columns. A column has one value for each row of a node, such as its frame's number."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._model.identity import token_of
from videoarray._model.index import Ints, pack_numbers, unpack_numbers
from videoarray._planning.selecting import Numbers, as_array, picked


class SparseColumn(NamedTuple):
    """A column that has `values` for only some rising `rows`: those that one task needs."""

    rows: Ints
    values: NDArray[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        """Frame numbers and times are packed, so that they pickle in a fraction of their bytes."""
        is_vector = type(self.values) is np.ndarray and self.values.ndim == 1
        if not is_vector or self.values.dtype not in (np.int64, np.float64):
            return SparseColumn, tuple(self)
        packed_rows = pack_numbers(self.rows)
        packed_values = pack_numbers(self.values.view(np.int64))
        return _unpacked, (packed_rows, packed_values, self.values.dtype.str)


def _unpacked(rows: bytes, values: bytes, dtype: str) -> SparseColumn:
    return SparseColumn(unpack_numbers(rows), unpack_numbers(values, dtype))


def values_at(column: Any, rows: Numbers) -> Any:
    """``column[rows]``, where the column is a range, an array or a `SparseColumn`."""
    if isinstance(column, SparseColumn):
        return column.values[column.rows.searchsorted(as_array(rows))]
    return picked(column, rows)


def compact(rows: Numbers) -> Numbers:
    """The same rows, as a range if they are evenly spaced."""
    if len(rows) == 0:
        return range(0)
    first, last = int(rows[0]), int(rows[-1])
    if len(rows) == 1:
        return range(first, first + 1)
    step = int(rows[1] - rows[0])
    if step and (isinstance(rows, range) or (np.diff(rows) == step).all()):
        return range(first, last + (1 if step > 0 else -1), step)
    return rows


def union(several: Sequence[Numbers]) -> Numbers:
    """The rows that are in any of several sets of rows, rising and distinct."""
    ranges = [rows for rows in several if isinstance(rows, range) and rows and rows.step == 1]
    if len(ranges) == len(several):  # ranges that leave no gap need not be spelled out
        ranges.sort(key=lambda rows: rows.start)
        stops_so_far = np.maximum.accumulate([rows.stop for rows in ranges]).tolist()
        if all(rows.start <= stop for rows, stop in zip(ranges[1:], stops_so_far, strict=False)):
            return range(ranges[0].start, stops_so_far[-1])
    return compact(np.unique(np.concatenate([as_array(rows) for rows in several])))


def rising_runs(rows: Ints, more_cuts: Iterable[int] = ()) -> list[Numbers]:
    """Cut the rows wherever they fail to rise, and also at the positions `more_cuts`."""
    falls = np.flatnonzero(np.diff(rows) <= 0) + 1
    edges = np.unique([0, *falls, *more_cuts, len(rows)]).tolist()
    return [compact(rows[start:stop]) for start, stop in pairwise(edges)]


def token_of_rows(rows: Numbers) -> Any:
    """A small, hashable value that stands for the rows. A range stands for itself."""
    return rows if isinstance(rows, range) else token_of(rows.astype("<i8").tobytes())
