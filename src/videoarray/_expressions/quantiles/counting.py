"""Find the value at a rank in each column without holding the values, by counting them in ever finer bins.

Values are handled as *keys*: unsigned integers in the same order. A *bracket* is the range of keys in which
the wanted one is known to lie. A pass cuts it into bins and counts the keys in each, and the bin that holds
the rank becomes the next bracket. Once few keys are left in the brackets, a last pass collects them.
"""

import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from videoarray._expressions.reductions import Values

TILE_COLUMNS = 2**14
FEWEST_BITS = 4  # that a pass finds, however little memory it may use
MOST_BITS = 16
FEWEST_COMPARED_COLUMNS = 64  # NumPy's inner loop goes along them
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
        high = low + 1 if dtype.kind == "b" else ~low
        return cls(low, high, size, np.zeros_like(size), np.zeros_like(low))

    @property
    def open_bits(self) -> int:
        """How many bits are still to be found, in the column where they are most."""
        return int((self.high - self.low).max()).bit_length()


class Survey(ABC):
    """What one pass finds out about the keys in a bracket. Several threads may `add` at once.

    All differences wrap around, so that a key outside the bracket is further from either end than any inside.
    """

    def __init__(self, bracket: Bracket) -> None:
        self._low = bracket.low.copy()
        self._high = bracket.high.copy()
        self._gap_above = ~np.zeros_like(bracket.low)  # from the key after `high` to the first that occurs
        self._lock = threading.Lock()

    @abstractmethod
    def add(self, keys: Values, tile: slice) -> None:
        """Take in some lines of one tile of columns."""

    @abstractmethod
    def narrow(self, bracket: Bracket, tile: slice) -> bool:
        """After the pass, narrow a tile of a bracket that has the surveyed ends. True if that closes it."""

    def _lower_to_least(self, least: Values, differences: Values) -> None:
        least_of_these = differences.min(axis=0)
        with self._lock:
            np.minimum(least, least_of_these, out=least)

    def _note_keys_above(self, keys: Values, tile: slice) -> None:
        after_high = self._high[tile] + 1
        if after_high.any():  # or else the bracket ends with the greatest key
            self._lower_to_least(self._gap_above[tile], keys - after_high)

    def _first_key_above(self, tile: slice) -> Values:
        key: Values = self._high[tile] + 1 + self._gap_above[tile]
        return key


class BinCounts(Survey):
    """How many keys lie in each of ``2 ** bits`` bins of a bracket, and the least and the greatest of them.

    Those two spare passes, since real values use a small part of their dtype's range and are often equal.
    Keys of 8 bits take two passes anyway, so for them the ends of the bracket stand in.
    """

    def __init__(self, bracket: Bracket, bits: int) -> None:
        super().__init__(bracket)
        self._edge_count = 2**bits - 1  # the last bin has the rest of the bracket's keys
        self._span = self._high - self._low
        self._shift = np.empty_like(self._span)  # a bin is ``2 ** shift`` keys wide
        self._counts = {}  # by the tile's start, with a line for each bin
        for tile in tiles_of(len(self._span)):
            _, span_bits = np.frexp(self._span[tile].astype(float))
            self._shift[tile] = np.clip(span_bits, bits, 8 * self._span.itemsize) - bits
            self._counts[tile.start] = np.zeros((2**bits, tile.stop - tile.start), bracket.size.dtype)
        self._finds_extremes = self._span.itemsize > 1
        self._gap_from_low = self._span.copy() if self._finds_extremes else np.zeros_like(self._span)
        self._gap_from_high = self._gap_from_low.copy()

    @abstractmethod
    def _count(self, offsets: Values, tile: slice) -> None:
        """Add keys to the counts, given how far they are from the bracket's low end."""

    @abstractmethod
    def _up_to_edges(self, tile: slice) -> Values:
        """For each bin but the last, how many keys of the bracket are in it or in those before."""

    def add(self, keys: Values, tile: slice) -> None:
        low = self._low[tile]
        offsets = keys - low if low.any() else keys
        if self._finds_extremes:
            self._lower_to_least(self._gap_from_low[tile], offsets)
            self._lower_to_least(self._gap_from_high[tile], self._high[tile] - keys)
        self._note_keys_above(keys, tile)
        self._count(offsets, tile)

    def narrow(self, bracket: Bracket, tile: slice) -> bool:
        rank, size, shift = bracket.rank[tile], bracket.size[tile], self._shift[tile]
        least = self._low[tile] + self._gap_from_low[tile]
        greatest = self._high[tile] - self._gap_from_high[tile]
        up_to_edges = self._up_to_edges(tile)

        def bin_at(some_rank: Values) -> Values:
            bins: Values = (up_to_edges <= some_rank).sum(axis=0, dtype=np.uint16)
            return bins

        def first_key_of(bins: Values) -> Values:
            key: Values = self._low[tile] + (bins.astype(shift.dtype) << shift)
            return key

        # Only where a bin is one key, or all keys are equal, is this the key at the next rank.
        next_in_bracket = np.maximum(first_key_of(bin_at(rank + 1)), least)
        bracket.next_key[tile] = np.where(rank + 1 < size, next_in_bracket, self._first_key_above(tile))

        bins = bin_at(rank)
        first_key = first_key_of(bins)
        bracket.low[tile] = np.maximum(first_key, least)
        bracket.high[tile] = first_key + np.minimum((1 << shift) - 1, greatest - first_key)

        before_bin = np.vstack([np.zeros_like(size), up_to_edges, size])
        columns = np.arange(len(size))
        before = before_bin[bins, columns]
        rank -= before
        size[:] = before_bin[1:][bins, columns] - before
        return bool(((shift == 0) | (least == greatest)).all())


class ComparedCounts(BinCounts):
    """Counts the keys up to each edge of a bin by one comparison, which is the quickest way for few bins."""

    def _count(self, offsets: Values, tile: slice) -> None:
        span, shift = self._span[tile], self._shift[tile]
        if (span == span[0]).all():  # comparing with one number is quicker
            span, shift = span[:1], shift[:1]
        edge = (1 << shift) - 1
        bin_width = edge + 1
        is_within = np.empty(offsets.shape, bool)
        up_to_edges = np.empty((self._edge_count, offsets.shape[1]), np.min_scalar_type(len(offsets)))
        for up_to_edge in up_to_edges:
            np.less_equal(offsets, np.minimum(edge, span), out=is_within)
            np.add.reduce(is_within.view(np.uint8), axis=0, out=up_to_edge)
            edge += bin_width
        with self._lock:
            self._counts[tile.start][:-1] += up_to_edges

    def _up_to_edges(self, tile: slice) -> Values:
        return self._counts[tile.start][:-1]


class IndexedCounts(BinCounts):
    """Adds each key to its own bin, which costs the same for any number of bins."""

    def _count(self, offsets: Values, tile: slice) -> None:
        counts = self._counts[tile.start]
        column_count = counts.shape[1]
        indices = (offsets >> self._shift[tile]).astype(np.intp)
        np.putmask(indices, offsets > self._span[tile], self._edge_count)  # the last bin's count is not used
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

    def _up_to_edges(self, tile: slice) -> Values:
        counts = self._counts[tile.start][:-1]
        return counts.cumsum(axis=0, dtype=counts.dtype)


def bin_counts(bracket: Bracket, bits: int) -> BinCounts:
    """The quicker survey that finds so many more bits."""
    is_worth_comparing = bits <= FEWEST_BITS and len(bracket.low) >= FEWEST_COMPARED_COLUMNS
    return ComparedCounts(bracket, bits) if is_worth_comparing else IndexedCounts(bracket, bits)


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
