"""Reduce a window of frames as it moves, at a cost for each frame that does not grow with the window."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.along_time.ranges import RowRanges
from videoarray._expressions.reductions import IntegerVariance, Partial, Reduction, Sum

Frames = Iterator[NDArray[Any]]


class Move(NamedTuple):
    """The window moves on to the rows from `start` up to `stop`."""

    start: int
    stop: int
    slides: bool  # it keeps some of its rows. Otherwise it starts afresh.
    entering: int  # how many frames the kernel gets at the window's end
    leaving: int  # and how many at its start


class Kernel(ABC):
    """What is kept of one window of at most `longest` frames, each of which has `frame_shape`."""

    def __init__(self, reduction: Reduction, frame_shape: tuple[int, ...], longest: int) -> None:
        self._reduction = reduction
        self._frame_shape = frame_shape
        self._longest = longest

    def rows_to_read(self, windows: RowRanges, slides: NDArray[np.bool_]) -> tuple[RowRanges, RowRanges]:
        """For each window, the rows that `move` must get as entering, and those it must get as leaving."""
        return windows.entering(slides), windows.leaving(slides)

    @abstractmethod
    def move(self, move: Move, entering: Frames, leaving: Frames) -> None:
        """Go on to the next window. It takes all the frames."""

    @abstractmethod
    def write_result(self, out: NDArray[Any]) -> None:
        """Put the reduction of the present window into `out`, which is contiguous."""

    def _empty_total(self) -> Partial:
        """A partial result of no frames, with room for a window."""
        reduction = self._reduction
        count = self._longest * math.prod(self._frame_shape[axis] for axis in reduction.axes)
        return reduction.empty(reduction.total_shape(self._frame_shape), count)


def is_reversible(reduction: Reduction) -> bool:
    """True if the partial results are sums of integers, from which a frame can be taken out without error."""
    if not isinstance(reduction, Sum | IntegerVariance):
        return False
    accumulators = reduction.accumulators(count=1, is_small=False)
    return all(np.dtype(accumulator.dtype).kind in "iu" for accumulator in accumulators)


class RunningTotal(Kernel):
    """One partial result, which gains the frames that enter and loses those that leave.

    The reduction must be reversible if windows slide.
    """

    _total: Partial

    def move(self, move: Move, entering: Frames, leaving: Frames) -> None:
        if not move.slides:
            self._total = self._empty_total()
        for frame in leaving:
            part = self._reduction.of(frame)
            for total_array, part_array in zip(self._total.arrays, part.arrays, strict=True):
                np.subtract(total_array, part_array, out=total_array, casting="unsafe")
            self._total.count -= part.count
        for frame in entering:
            self._reduction.add(self._total, self._reduction.of(frame))

    def write_result(self, out: NDArray[Any]) -> None:
        self._reduction.write_result(self._total, out)


class BlockTotals(Kernel):
    """A kernel that never takes a frame out: for extremes, and for floats, whose running sum would drift.

    The rows are cut into *blocks* at fixed row numbers, and a window is merged from three parts:

        blocks    |. . . .|. . . .|. . . .|. . . .|
        window         [- -|- - - - - - - -|- - -)
                     suffix   whole blocks  prefix

    The prefix grows as frames enter, and becomes a block's total. When the window's start comes into a block,
    the rest of that block is read again, and all its suffixes are made. A block is as long as the square root
    of the window, so that only twice that many partial results are kept.
    """

    def __init__(self, reduction: Reduction, frame_shape: tuple[int, ...], longest: int) -> None:
        super().__init__(reduction, frame_shape, longest)
        self._block_rows = math.isqrt(longest)
        self._suffixes: list[Partial] = []  # the last is the longest, and begins at the window's start
        self._blocks: deque[Partial] = deque()  # those that lie wholly in the window
        self._of_all_blocks: Partial | None = None
        self._prefix: Partial | None = None
        self._first_block_start = 0
        self._next_row = 0  # to enter

    def _suffix_stops(self, starts: Any, stops: Any) -> Any:
        """Where the suffix of a window ends: at the next edge of a block, unless the window ends before."""
        return np.minimum(-(-starts // self._block_rows) * self._block_rows, stops)

    def rows_to_read(self, windows: RowRanges, slides: NDArray[np.bool_]) -> tuple[RowRanges, RowRanges]:
        suffix_stops = self._suffix_stops(*windows)
        entering = RowRanges(np.where(slides, np.roll(windows.stops, 1), suffix_stops), windows.stops)
        has_suffixes = slides & (suffix_stops == np.roll(suffix_stops, 1))
        return entering, RowRanges(np.where(has_suffixes, suffix_stops, windows.starts), suffix_stops)

    def move(self, move: Move, entering: Frames, leaving: Frames) -> None:
        suffix_stop = int(self._suffix_stops(move.start, move.stop))
        if not move.slides:
            self._blocks.clear()
            self._of_all_blocks = self._prefix = None
            self._first_block_start = self._next_row = suffix_stop
        if move.leaving:
            self._make_suffixes(list(leaving))
        del self._suffixes[suffix_stop - move.start :]
        for frame in entering:
            self._add_to_prefix(frame)
        self._drop_blocks_before(suffix_stop)

    def _make_suffixes(self, frames: list[NDArray[Any]]) -> None:
        self._suffixes = []
        for frame in reversed(frames):
            suffix = self._suffixes[-1].copy() if self._suffixes else self._empty_total()
            self._reduction.add(suffix, self._reduction.of(frame))
            self._suffixes.append(suffix)

    def _add_to_prefix(self, frame: NDArray[Any]) -> None:
        if self._prefix is None:
            self._prefix = self._empty_total()
        self._reduction.add(self._prefix, self._reduction.of(frame))
        self._next_row += 1
        if self._next_row % self._block_rows == 0:
            self._blocks.append(self._prefix)
            if self._of_all_blocks is not None:
                self._reduction.add(self._of_all_blocks, self._prefix)
            self._prefix = None

    def _drop_blocks_before(self, row: int) -> None:
        while self._first_block_start < row:
            if self._blocks:
                self._blocks.popleft()
            else:  # the rows end within this block, so its suffix has all that the prefix had
                self._prefix = None
            self._first_block_start += self._block_rows
            self._of_all_blocks = None

    def write_result(self, out: NDArray[Any]) -> None:
        if self._of_all_blocks is None and self._blocks:
            self._of_all_blocks = self._merged(self._blocks)
        parts = [*self._suffixes[-1:], self._of_all_blocks, self._prefix]
        total = self._merged(part for part in parts if part is not None)
        self._reduction.write_result(total, out)

    def _merged(self, parts: Iterable[Partial]) -> Partial:
        """A new partial result for all the parts."""
        first, *others = parts
        total = first.copy()
        for part in others:
            self._reduction.add(total, part)
        return total
