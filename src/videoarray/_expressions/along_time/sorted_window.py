"""The kernel for a rolling median or quantile, which keeps each pixel's window sorted."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.along_time.kernels import Frames, Kernel, Move
from videoarray._expressions.quantiles.counting import key_dtype, keys_of, tiles_of, values_of
from videoarray._expressions.quantiles.definition import Quantiles
from videoarray._runtime.memory import check_fits
from videoarray._runtime.threads import check_wanted

TILE_BYTES = 2**18
LEAST_TILE_COLUMNS = 512  # NumPy's inner loop is slow along fewer
MOST_INSERTED_BYTES = 256  # of one pixel's window. A longer one is sooner sorted than built up by insertion.


class SortedWindow(Kernel):
    """Holds one window. A *column* has the values that go into one element of the result, in rising order.

    The values are kept as unsigned *keys* that sort as they do, and free places hold the largest key. A key
    then enters or leaves all columns at once, by `np.minimum` and `np.maximum`, with no search and no branch.
    """

    def __init__(
        self, quantiles: Quantiles, frame_shape: tuple[int, ...], longest: int, dtype: np.dtype[Any]
    ) -> None:
        super().__init__(quantiles, frame_shape, longest)
        self._quantiles = quantiles
        self._dtype = dtype
        self._keys_a_frame = math.prod(frame_shape[axis] for axis in quantiles.axes)  # in each column
        self._column_count = math.prod(frame_shape) // self._keys_a_frame
        places = longest * self._keys_a_frame + 1
        width = min(self._column_count, max(LEAST_TILE_COLUMNS, TILE_BYTES // (places * dtype.itemsize)))
        shape = (math.ceil(self._column_count / width), places, width)
        check_fits(shape, dtype, remedy="That is one window of a median. Take a shorter one, or a crop.")
        self._tiles = np.empty(shape, key_dtype(dtype))
        self._largest_key = np.iinfo(self._tiles.dtype).max
        self._count = 0  # of the keys in each column
        self._nan_counts = np.zeros(self._column_count if dtype.kind == "f" else 1, np.int64)

    def move(self, move: Move, entering: Frames, leaving: Frames) -> None:
        if not move.slides:
            self._tiles.fill(self._largest_key)
            self._nan_counts.fill(0)
            self._count = 0
            if move.entering * self._keys_a_frame * self._dtype.itemsize > MOST_INSERTED_BYTES:
                self._fill_and_sort(entering)
                return
        for frame in leaving:
            for keys in self._keys(frame, nan_change=-1):
                self._remove(keys)
        for frame in entering:
            for keys in self._keys(frame, nan_change=1):
                self._insert(keys)

    def _keys(self, frame: NDArray[Any], nan_change: int) -> NDArray[Any]:
        """The keys of a frame, by place, tile and column.

        Each NaN adds `nan_change` to its column's count.
        """
        axes = self._quantiles.axes
        values = np.moveaxis(frame, axes, range(len(axes))).reshape(self._keys_a_frame, self._column_count)
        if self._dtype.kind == "f":
            is_nan = np.isnan(values)
            if is_nan.any():
                self._nan_counts += nan_change * is_nan.sum(axis=0)
        tile_count, _, width = self._tiles.shape
        keys = np.zeros((self._keys_a_frame, tile_count * width), self._tiles.dtype)
        keys[:, : self._column_count] = keys_of(values)
        return keys.reshape(self._keys_a_frame, tile_count, width)

    def _fill_and_sort(self, frames: Frames) -> None:
        for frame in frames:
            keys = self._keys(frame, nan_change=1)
            self._tiles[:, self._count : self._count + len(keys)] = keys.swapaxes(0, 1)
            self._count += len(keys)
        sorting_dtype = np.promote_types(self._tiles.dtype, np.uint32)  # NumPy's quick sorts begin at 32 bits
        for tile in self._tiles:
            check_wanted()
            by_column = tile[: self._count].T.astype(sorting_dtype, order="C")
            by_column.sort()
            tile[: self._count] = by_column.T

    def _insert(self, new_keys: NDArray[Any]) -> None:
        """Each place keeps its key, unless both the new key and the one below it are smaller."""
        count = self._count
        for tile, keys in zip(self._tiles, new_keys, strict=True):
            above_first = tile[1 : count + 1]
            np.minimum(above_first, np.maximum(tile[:count], keys), out=above_first)
            np.minimum(tile[0], keys, out=tile[0])
        self._count += 1

    def _remove(self, old_keys: NDArray[Any]) -> None:
        """From the old key's place on, each place takes the key above it."""
        count = self._count
        for tile, keys in zip(self._tiles, old_keys, strict=True):
            taken = tile[:count]
            moves_down = (taken >= keys).view(np.uint8)
            np.maximum(taken, tile[1 : count + 1] * moves_down, out=taken)
        self._count -= 1

    def write_result(self, out: NDArray[Any]) -> None:
        quantiles = self._quantiles
        has_nan = self._nan_counts.any()
        counts = self._count - self._nan_counts if has_nan else np.array([self._count])
        result = out.reshape(len(quantiles.fractions), self._column_count)
        for line, fraction in zip(result, quantiles.fractions, strict=True):
            for columns in tiles_of(self._column_count):
                position = quantiles.position(fraction, counts[columns] if has_nan else counts)
                at_rank = self._values_at(position.rank, columns)
                at_next = self._values_at(position.rank + position.has_next, columns)
                with np.errstate(invalid="ignore"):
                    line[columns] = quantiles.value(position, at_rank, at_next, out.dtype)
        if has_nan and not quantiles.skips_nan:
            result[:, self._nan_counts > 0] = np.nan

    def _values_at(self, ranks: NDArray[Any], columns: slice) -> NDArray[Any]:
        """For each of these columns, its value of a rank. `ranks` has one for each, or one for all."""
        width = self._tiles.shape[2]
        if len(ranks) == 1:
            first_tile, offset = divmod(columns.start, width)
            tiles = self._tiles[first_tile : math.ceil(columns.stop / width), ranks[0]]
            keys = tiles.ravel()[offset : offset + columns.stop - columns.start]
        else:
            tile_numbers, within_tiles = np.divmod(np.arange(columns.start, columns.stop), width)
            keys = self._tiles[tile_numbers, ranks, within_tiles]
        return values_of(keys, self._dtype)
