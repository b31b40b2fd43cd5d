"""Compute quantiles over time: choose the way that fits in memory and on disk, and make its passes.

Note [Quantiles]
    A quantile cannot be merged from those of parts, so one task evaluates all the rows, on its own threads.

    - Values that fit in memory are kept there, and sorted a slab of columns at a time. That is one pass.
    - Others are counted in bins, pass after pass, in memory that does not depend on their number.
    - If that would take many passes, or call a function of the user's again, they go to a temporary file and
      are sorted from there. If the file may not hold them all, they are counted after all, and it spares the
      function as many frames as it can hold.

    A column that is too long to sort, as with ``axis=None``, is counted from wherever it is kept.
"""

import contextlib
import math
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from dask.utils import format_bytes

from videoarray._expressions.evaluation_plan import Precomputed
from videoarray._expressions.quantiles import counting
from videoarray._expressions.quantiles.counting import Bracket, Candidates, Survey, tiles_of
from videoarray._expressions.quantiles.definition import Position, Quantiles
from videoarray._expressions.quantiles.kept_values import (
    KeptInMemory,
    KeptOnDisk,
    KeptValues,
    room_on_disk,
    temporary_folder,
)
from videoarray._expressions.quantiles.passes import Passes, side_by_side
from videoarray._expressions.reductions import Values
from videoarray._expressions.targets import Target
from videoarray._runtime.limits import cores, limit
from videoarray._runtime.threads import check_wanted

MOST_PASSES_WITHOUT_DISK = 3
MOST_SORTING_THREADS = 4  # more would make the slabs so narrow that the file is read in tiny pieces
SORTING_COPIES = 8  # the room for a column that is sorted, since it is copied and may be widened
TILE_VALUES = 2**19  # of up to 16 bits, that are counted at once. Wider ones take as many bytes.
SORTED_VALUES = 2**18  # that are sorted at once, unless one column has more


def quantiles_of(target: Target, precomputed: Precomputed) -> tuple[Values, int]:
    """The result of a fold of `Quantiles`, and the worst status of a frame."""
    fold = target.fold
    assert fold and isinstance(fold.reduction, Quantiles)
    threads = max(1, limit("threads", cores()))
    passes = Passes(target.expression, fold.reduction.axes, fold.name, threads, precomputed)
    result = _QuantileSelection(fold.reduction, passes, fold.dtype).run()
    return result.reshape(fold.shape), passes.status


class _QuantileSelection:
    """One computation of quantiles: see Note [Quantiles]."""

    def __init__(self, quantiles: Quantiles, passes: Passes, dtype: np.dtype[Any]) -> None:
        self._quantiles = quantiles
        self._passes = passes
        self._result = np.empty((len(quantiles.fractions), passes.column_count), dtype)
        self._memory_bytes = limit("look-ahead") * 3 // 4  # the rest is for the batches that are under way
        self._sorting_threads = min(passes.threads, MOST_SORTING_THREADS)
        self._count_dtype = np.min_scalar_type(passes.line_count)
        self._nan_counts = np.zeros(passes.column_count, self._count_dtype)
        self._lock = threading.Lock()

    def run(self) -> Values:
        """The quantiles, with a line for each fraction."""
        passes = self._passes
        column_bytes = passes.line_count * passes.dtype.itemsize
        columns_a_thread = self._memory_bytes // (self._sorting_threads * column_bytes)
        can_sort = columns_a_thread >= SORTING_COPIES
        slabs = tiles_of(passes.column_count, columns_a_thread // 2 if can_sort else passes.column_count)
        with self._kept_values(slabs) as passes.kept:
            if passes.kept and passes.kept.line_count == passes.line_count and can_sort:
                self._by_sorting(passes.kept, slabs)
            else:
                self._by_counting()
        return self._result

    @contextlib.contextmanager
    def _kept_values(self, slabs: list[slice]) -> Iterator[KeptValues | None]:
        """Where to keep the values of the first pass, if anywhere."""
        passes = self._passes
        line_bytes = passes.column_count * passes.dtype.itemsize
        if passes.line_count * line_bytes <= self._memory_bytes:
            self._memory_bytes //= SORTING_COPIES  # for counts, if the columns are too long to sort
            yield KeptInMemory((passes.line_count, passes.column_count), passes.dtype)
            return
        line_count = self._lines_for_disk(line_bytes)
        if not line_count:
            yield None
            return
        # The system removes such a file even if the process is killed.
        with tempfile.TemporaryFile(dir=temporary_folder()) as file:
            yield KeptOnDisk(file, line_count, slabs, passes.dtype)

    def _lines_for_disk(self, line_bytes: int) -> int:
        """How many lines are worth keeping in a file, and fit."""
        passes = self._passes
        most_passes = 1 if passes.calls_function else MOST_PASSES_WITHOUT_DISK
        if self._passes_for_counting() <= most_passes:
            return 0
        room_bytes = room_on_disk()
        all_bytes = passes.line_count * line_bytes
        if all_bytes <= room_bytes:
            return passes.line_count
        if not passes.calls_function:
            return 0
        message = (
            f"{passes.name} will call a function several times on some frames. Its results take "
            f"{format_bytes(all_bytes)}, and there is room for {format_bytes(room_bytes)} "
            f"in {temporary_folder()}. See videoarray.disk-cache and temporary-directory in dask.config."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return room_bytes // line_bytes

    def _by_sorting(self, kept: KeptValues, slabs: list[slice]) -> None:
        passes = self._passes
        passes.run(lambda values: None)
        tile_columns = max(1, SORTED_VALUES // passes.line_count)
        # NumPy's quick sorts are for 32 bits and more, on most processors.
        sorting_dtype = (
            np.promote_types(passes.dtype, np.float32) if passes.dtype.itemsize < 4 else passes.dtype
        )

        def sort_slab(slab: slice) -> None:
            values = kept.read_columns(slab)
            for tile in tiles_of(values.shape[1], tile_columns):
                check_wanted()
                by_column = values[:, tile].T.astype(sorting_dtype, order="C")
                by_column.sort()
                self._finish_sorted(by_column, slice(slab.start + tile.start, slab.start + tile.stop))
            passes.advance(bar, values.shape[1])

        with passes.bar("sorting", passes.column_count, "pixels") as bar:
            side_by_side(sort_slab, slabs, self._sorting_threads)

    def _finish_sorted(self, by_column: Values, tile: slice) -> None:
        """Fill in a tile of the result from its sorted values, which have a line for each column."""
        if np.isnan(by_column[:, -1]).any():
            self._nan_counts[tile] = np.isnan(by_column).sum(axis=1)
        columns = np.arange(len(by_column))
        for number in range(len(self._result)):
            position = self._position(number, tile)
            at_rank = by_column[columns, position.rank]
            at_next = by_column[columns, position.rank + position.has_next]
            self._finish(number, tile, at_rank, at_next)

    def _by_counting(self) -> None:
        dtype = self._passes.dtype
        brackets = self._first_brackets()
        while not all(bracket.is_closed for bracket in brackets):
            self._narrow_some([bracket for bracket in brackets if not bracket.is_closed])
        for number, bracket in enumerate(brackets):
            for tile in tiles_of(self._passes.column_count):
                at_rank = counting.values_of(bracket.low[tile], dtype)
                at_next = counting.values_of(bracket.next_key[tile], dtype)
                self._finish(number, tile, at_rank, at_next)

    def _first_brackets(self) -> list[Bracket]:
        """A bracket for each fraction, from one pass that they share.

        That pass also counts NaN, on which the ranks depend.
        """
        passes = self._passes
        all_keys = partial(Bracket.of_all_keys, passes.dtype, passes.line_count, passes.column_count)
        brackets = [all_keys() for _ in self._result]
        survey = counting.bin_counts(
            brackets[0], self._bits_a_pass(brackets[0].open_bits, self._memory_bytes)
        )
        passes.run(partial(self._add_batch, [survey], counts_nan=passes.dtype.kind == "f"))
        for number, bracket in enumerate(brackets):
            for tile in tiles_of(passes.column_count):
                bracket.rank[tile] = self._position(number, tile).rank
            self._narrow(bracket, survey)
        return brackets

    def _narrow_some(self, brackets: list[Bracket]) -> None:
        """Make one pass, for as many of the brackets as fit in memory."""
        brackets = brackets[: self._brackets_a_pass]
        surveys = [self._survey_for(bracket, self._memory_bytes // len(brackets)) for bracket in brackets]
        self._passes.run(partial(self._add_batch, surveys, counts_nan=False))
        for bracket, survey in zip(brackets, surveys, strict=True):
            self._narrow(bracket, survey)

    def _survey_for(self, bracket: Bracket, room_bytes: int) -> Survey:
        open_bits = bracket.open_bits
        bits = self._bits_a_pass(open_bits, room_bytes)
        if bits < open_bits and Candidates.bytes_for(bracket) <= room_bytes:
            return Candidates(bracket)
        return counting.bin_counts(bracket, bits)

    def _add_batch(self, surveys: Sequence[Survey], values: Values, *, counts_nan: bool) -> None:
        for tile in tiles_of(values.shape[1]):
            tile_lines = max(1, TILE_VALUES // max(1, values.itemsize // 2) // (tile.stop - tile.start))
            for start in range(0, len(values), tile_lines):
                some_values = values[start : start + tile_lines, tile]
                if counts_nan:
                    nan_counts = np.isnan(some_values).sum(axis=0, dtype=self._count_dtype)
                    with self._lock:
                        self._nan_counts[tile] += nan_counts
                keys = counting.keys_of(some_values)
                for survey in surveys:
                    survey.add(keys, tile)

    def _narrow(self, bracket: Bracket, survey: Survey) -> None:
        tiles = tiles_of(self._passes.column_count)
        are_closed = side_by_side(partial(survey.narrow, bracket), tiles, self._sorting_threads)
        bracket.is_closed = all(are_closed)

    @property
    def _bin_bytes(self) -> int:
        """The size of one bin's counts for all columns."""
        return self._passes.column_count * self._count_dtype.itemsize

    @property
    def _brackets_a_pass(self) -> int:
        return max(1, self._memory_bytes // (self._bin_bytes << counting.FEWEST_BITS))

    def _bits_a_pass(self, open_bits: int, room_bytes: int) -> int:
        """The fewest bits with which the `open_bits` take as few passes as there is room for."""
        bits_that_fit = (room_bytes // self._bin_bytes).bit_length() - 1
        most_bits = min(max(bits_that_fit, counting.FEWEST_BITS), counting.MOST_BITS)
        pass_count = max(1, math.ceil(open_bits / most_bits))
        return math.ceil(open_bits / pass_count)

    def _passes_for_counting(self) -> int:
        """The most passes that counting can take."""
        all_bits = Bracket.of_all_keys(self._passes.dtype, 1, 1).open_bits
        open_bits = all_bits - self._bits_a_pass(all_bits, self._memory_bytes)
        if not open_bits:
            return 1
        together = min(len(self._result), self._brackets_a_pass)
        passes_a_bracket = math.ceil(open_bits / self._bits_a_pass(open_bits, self._memory_bytes // together))
        return 1 + passes_a_bracket * math.ceil(len(self._result) / together)

    def _position(self, number: int, tile: slice) -> Position:
        """Where the fraction with this number lies in a tile of columns. NaN must have been counted."""
        nan_counts = self._nan_counts[tile].astype(np.int64)
        if not self._quantiles.skips_nan or not nan_counts.any():
            nan_counts = np.zeros(1, np.int64)  # one position serves all columns
        return self._quantiles.position(
            self._quantiles.fractions[number], self._passes.line_count - nan_counts
        )

    def _finish(self, number: int, tile: slice, at_rank: Values, at_next: Values) -> None:
        """Fill in a tile of the result, from the values at the rank of a fraction and at the next."""
        out = self._result[number, tile]
        with np.errstate(invalid="ignore", over="ignore"):
            out[:] = self._quantiles.value(self._position(number, tile), at_rank, at_next, out.dtype)
        if self._passes.dtype.kind == "f":
            most_nan = self._passes.line_count - 1 if self._quantiles.skips_nan else 0
            out[self._nan_counts[tile] > most_nan] = np.nan
