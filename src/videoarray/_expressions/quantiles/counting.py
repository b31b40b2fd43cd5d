"""Find the value at a rank in each column without holding the values, by counting them in ever finer bins.

Values are handled as *keys*: unsigned integers in the same order. A *bracket* is the range of keys in which
the wanted one is known to lie. A pass cuts it into bins and counts the keys in each, and the bin that holds
the rank becomes the next bracket. Once few keys are left in the brackets, a last pass collects them.
"""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from videoarray._expressions.reductions import Values

TILE_COLUMNS = 2**15
FEWEST_BITS = 4  # that a pass finds. Up to here, comparing with each bin's edge is quicker than indexing.
MOST_BITS = 16
SORTING_BYTES = 48  # of the temporaries for each key that `np.lexsort` sorts, on two threads


def key_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"u{dtype.itemsize}")


def keys_of(values: Values) -> Values:
    """Unsigned integers that sort as the values do. NaN gets the largest."""
    bits = values.view(key_dtype(values.dtype))
    if values.dtype.kind in "bu":
        return bits
    sign_position = 8 * values.itemsize - 1
    keys: Values
    if values.dtype.kind == "i":
        keys = bits ^ (1 << sign_position)
        return keys
    keys = (bits.view(f"i{values.itemsize}") >> sign_position).view(bits.dtype)  # all ones if negative
    keys |= 1 << sign_position
    keys ^= bits
    keys[np.isnan(values)] = np.iinfo(keys.dtype).max
    return keys


def values_of(keys: Values, dtype: np.dtype[Any]) -> Values:
    """The inverse of `keys_of`."""
    sign = 1 << (8 * dtype.itemsize - 1)
    if dtype.kind == "i":
        keys = keys ^ sign
    elif dtype.kind == "f":
        keys = np.where(keys & sign, keys ^ sign, ~keys)
    return keys.view(dtype)


def tiles_of(column_count: int, width: int = 0) -> list[slice]:
    """Cut the columns into tiles, by default of `TILE_COLUMNS`."""
    width = width or TILE_COLUMNS
    return [slice(start, min(column_count, start + width)) for start in range(0, column_count, width)]


@dataclass
class Bracket:
    """For each column, the keys from `low` to `high`, how many of those there are, and which is wanted."""

    low: Values
    high: Values
    size: Values
    rank: Values  # among the keys in the bracket
    next_key: Values  # once it `is_closed`, the key at the next rank
    is_closed: bool = False  # `low` is the wanted key

    @classmethod
    def of_all_keys(cls, dtype: np.dtype[Any], line_count: int, column_count: int) -> "Bracket":
        low = np.zeros(column_count, key_dtype(dtype))
        size = np.full(column_count, line_count, np.min_scalar_type(line_count))
        return cls(low, ~low, size, np.zeros_like(size), np.zeros_like(low))

    @property
    def open_bits(self) -> int:
        """How many bits are still to be found, in the column where they are most."""
        return int((self.high - self.low).max()).bit_length()


class Survey:
    """What one pass finds out about the keys in a bracket. Several threads may `add` at once.

    All differences wrap around, so that a key outside the bracket is further from either end than any inside.
    """

    def __init__(self, bracket: Bracket) -> None:
        self._low = bracket.low.copy()
        self._high = bracket.high.copy()
        self._gap_above = ~np.zeros_like(bracket.low)  # from the key after `high` to the first that occurs
        self._lock = threading.Lock()

    def add(self, keys: Values, tile: slice) -> None:
        """Take in some lines of one tile of columns."""
        raise NotImplementedError

    def narrow(self, bracket: Bracket, tile: slice) -> bool:
        """After the pass, narrow a tile of a bracket that has the surveyed ends. True if that closes it."""
        raise NotImplementedError

    def _lower_to_least(self, least: Values, differences: Values) -> None:
        least_of_these = differences.min(axis=0)
        with self._lock:
            np.minimum(least, least_of_these, out=least)

    def _note_keys_above(self, keys: Values, tile: slice) -> None:
        self._lower_to_least(self._gap_above[tile], keys - (self._high[tile] + 1))

    def _first_key_above(self, tile: slice) -> Values:
        key: Values = self._high[tile] + 1 + self._gap_above[tile]
        return key


class BinCounts(Survey):
    """How many keys lie in each of ``2 ** bits`` bins of a bracket, and the least and the greatest of them.

    Those two spare passes, since real values use a small part of their dtype's range and are often equal.
    """

    def __init__(self, bracket: Bracket, bits: int) -> None:
        super().__init__(bracket)
        self._bin_count = 2**bits
        self._span = self._high - self._low
        self._shift = np.empty_like(self._span)  # a bin is ``2 ** shift`` keys wide
        self._counts = {}  # by the tile's start. The last bin is for the keys outside.
        for tile in tiles_of(len(self._span)):
            _, span_bits = np.frexp(self._span[tile].astype(float))
            self._shift[tile] = np.clip(span_bits, bits, 8 * self._span.itemsize) - bits
            shape = (self._bin_count + 1, tile.stop - tile.start)
            self._counts[tile.start] = np.zeros(shape, bracket.size.dtype)
        self._gap_from_low = self._span.copy()
        self._gap_from_high = self._span.copy()

    def add(self, keys: Values, tile: slice) -> None:
        offsets = keys - self._low[tile]
        self._lower_to_least(self._gap_from_low[tile], offsets)
        self._lower_to_least(self._gap_from_high[tile], self._high[tile] - keys)
        self._note_keys_above(keys, tile)
        if self._bin_count <= 2**FEWEST_BITS and len(keys) <= np.iinfo(np.uint8).max:
            self._count_by_comparing(offsets, tile)
        else:
            self._count_by_indexing(offsets, tile)

    def _count_by_comparing(self, offsets: Values, tile: slice) -> None:
        span = self._span[tile]
        last_offset = (1 << self._shift[tile]) - 1  # of a bin
        width = last_offset + 1
        is_within = np.empty(offsets.shape, bool)
        up_to_bin = np.zeros((self._bin_count + 1, len(span)), np.uint8)
        for number in range(self._bin_count):
            np.less_equal(offsets, np.minimum(last_offset, span), out=is_within)
            np.add.reduce(is_within.view(np.uint8), axis=0, out=up_to_bin[number + 1])
            last_offset += width
        in_bin = np.diff(up_to_bin, axis=0)
        with self._lock:
            self._counts[tile.start][:-1] += in_bin

    def _count_by_indexing(self, offsets: Values, tile: slice) -> None:
        counts = self._counts[tile.start]
        column_count = counts.shape[1]
        indices = (offsets >> self._shift[tile]).astype(np.intp)
        np.putmask(indices, offsets > self._span[tile], self._bin_count)
        if column_count > 1:
            indices *= column_count
            indices += np.arange(column_count)
        if indices.size < counts.size:
            with self._lock:
                np.add.at(counts.ravel(), indices.ravel(), counts.dtype.type(1))
            return
        in_bin = np.bincount(indices.ravel(), minlength=counts.size).reshape(counts.shape)
        with self._lock:
            np.add(counts, in_bin, out=counts, casting="unsafe")

    def narrow(self, bracket: Bracket, tile: slice) -> bool:
        counts = self._counts[tile.start][:-1]
        up_to_bin = _running_totals(counts)
        columns = np.arange(counts.shape[1])
        rank = bracket.rank[tile]
        shift = self._shift[tile]
        least = self._low[tile] + self._gap_from_low[tile]
        greatest = self._high[tile] - self._gap_from_high[tile]

        def first_key_of(bins: Values) -> Values:
            key: Values = self._low[tile] + (bins.astype(shift.dtype) << shift)
            return key

        # Only where a bin is one key, or all keys are equal, is this the key at the next rank.
        next_bins = (up_to_bin[:-1] <= rank + 1).sum(axis=0, dtype=np.uint16)
        next_in_bracket = np.maximum(first_key_of(next_bins), least)
        has_next = rank + 1 < bracket.size[tile]
        bracket.next_key[tile] = np.where(has_next, next_in_bracket, self._first_key_above(tile))

        bins = (up_to_bin[:-1] <= rank).sum(axis=0, dtype=np.uint16)
        first_key = first_key_of(bins)
        bracket.low[tile] = np.maximum(first_key, least)
        bracket.high[tile] = first_key + np.minimum((1 << shift) - 1, greatest - first_key)
        bracket.size[tile] = counts[bins, columns]
        rank -= up_to_bin[bins, columns] - bracket.size[tile]
        return bool(((shift == 0) | (least == greatest)).all())


def _running_totals(counts: Values) -> Values:
    """``counts.cumsum(axis=0)`` in the same dtype. NumPy's own is slow if the lines are few and long."""
    if len(counts) > counts.shape[1]:
        return counts.cumsum(axis=0, dtype=counts.dtype)
    totals = counts.copy()
    for number in range(1, len(totals)):
        totals[number] += totals[number - 1]
    return totals


class Candidates(Survey):
    """The keys in a bracket themselves. A column whose bracket is a single key needs none."""

    COLUMN_DTYPE = np.dtype(np.uint16)  # of a column's number in its tile

    def __init__(self, bracket: Bracket) -> None:
        super().__init__(bracket)
        self._keys = {}  # by the tile's start
        self._columns = {}
        self._filled = {}
        for tile in tiles_of(len(self._low)):
            count = int(self._sizes(bracket, tile).sum())
            self._keys[tile.start] = np.empty(count, self._low.dtype)
            self._columns[tile.start] = np.empty(count, self.COLUMN_DTYPE)
            self._filled[tile.start] = 0

    @classmethod
    def bytes_for(cls, bracket: Bracket) -> int:
        """The memory that the candidates of a bracket would take, and that of sorting a tile of them."""
        counts = [int(cls._sizes(bracket, tile).sum()) for tile in tiles_of(len(bracket.low))]
        key_bytes = bracket.low.itemsize
        return sum(counts) * (key_bytes + cls.COLUMN_DTYPE.itemsize) + max(counts) * SORTING_BYTES

    @staticmethod
    def _sizes(bracket: Bracket, tile: slice) -> Values:
        """How many keys are collected of each column."""
        return np.where(bracket.low[tile] < bracket.high[tile], bracket.size[tile], 0).astype(np.int64)

    def add(self, keys: Values, tile: slice) -> None:
        low, high = self._low[tile], self._high[tile]
        self._note_keys_above(keys, tile)
        is_candidate = keys - low <= high - low
        is_candidate &= low < high
        lines, columns = np.divmod(np.flatnonzero(is_candidate), len(low))
        with self._lock:
            start = self._filled[tile.start]
            self._filled[tile.start] += len(columns)
        self._keys[tile.start][start : start + len(columns)] = keys[lines, columns]
        self._columns[tile.start][start : start + len(columns)] = columns

    def narrow(self, bracket: Bracket, tile: slice) -> bool:
        keys = self._keys[tile.start]
        keys = keys[np.lexsort((keys, self._columns[tile.start]))]
        sizes = self._sizes(bracket, tile)
        rank = bracket.rank[tile].astype(np.int64)
        positions = np.cumsum(sizes) - sizes + rank
        has_next = rank + 1 < bracket.size[tile]
        low, next_key = bracket.low[tile], bracket.next_key[tile]

        next_key[:] = np.where(has_next, low, self._first_key_above(tile))
        is_collected = sizes > 0
        low[is_collected] = keys[positions[is_collected]]
        next_key[is_collected & has_next] = keys[positions[is_collected & has_next] + 1]
        return True
