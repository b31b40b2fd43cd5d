"""Rows that are made once and kept until their last use, so that shifted selections share them.

Note [Rings]
    Before anything is read, it is known which rows of a node will be asked for, and when. ``x[1:] - x[:-1]``
    has two *consumers* of the video, which ask for nearly the same frames at nearly the same time. One ring
    buffer serves both: it makes each frame once and drops it after its last use. Consumers that lie too far
    apart for ``videoarray.look-ahead`` get a ring each, and so a decoder each. Rows that are asked for
    backwards or at random are made in rising order, as many at a time as fit. `ring_planning.py` decides
    that.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.requests import DueTimes, RowsWithStatus
from videoarray._model.index import Ints
from videoarray._runtime.buffers import BUFFERS


@dataclass(eq=False)
class Consumer:
    """One user of a node: the `rows` that it will ask for, in that order."""

    rows: Ints
    due: DueTimes  # they never fall
    batch_edges: Ints | None = None  # cut the rows into the batches that it takes at once, if they are known
    ring: "Ring" = field(init=False)
    positions: Ints = field(init=False)  # of its rows among those that the ring makes

    @property
    def largest_batch(self) -> int:
        return 1 if self.batch_edges is None else int(np.diff(self.batch_edges).max())

    def take(self, start: int, stop: int, *, writable: bool = False) -> RowsWithStatus:
        """The values of its rows from `start` to `stop`.

        Unless they are `writable`, others may hold them too.
        """
        return self.ring.take(self.positions[start:stop], writable)

    def take_one(self, position: int) -> NDArray[Any]:
        values, _ = self.take(position, position + 1)
        row: NDArray[Any] = values[0]
        return row


class RingOrder(NamedTuple):
    """The order in which a ring makes its rows."""

    rows: Ints  # a row comes twice if it is dropped and made again
    due: DueTimes  # when each of those is made
    positions: Ints  # for all the rows that its consumers ask for, one after another: which of those it is


@dataclass
class _HeldBatch:
    """A batch that a ring has made, and how many rows are still to be taken from it."""

    values: NDArray[Any]
    takes_left: int


class Ring:
    """The rows of one node that some consumers share: see Note [Rings]. Its `source` makes the `rows`."""

    source: Iterator[RowsWithStatus]

    def __init__(self, node: Expression, consumers: Sequence[Consumer], order: RingOrder) -> None:
        self.node = node
        self.rows = order.rows
        self.due = _spread(order.due)
        self._takes_per_row = np.bincount(order.positions, minlength=len(order.rows))
        self._is_shared = len(order.positions) > len(order.rows)
        self._status = np.zeros(len(order.rows), np.uint8)
        self._batch_starts = [0]  # of each batch that was made, and then of the next
        self._held: dict[int, _HeldBatch] = {}  # by the batch's number

        # Batches that are cut just as a lone consumer takes them need no copying.
        is_in_order = len(consumers) == 1 and not self._is_shared and (np.diff(order.positions) > 0).all()
        self.batch_edges = consumers[0].batch_edges if is_in_order else None

        start = 0
        for consumer in consumers:
            consumer.ring = self
            consumer.positions = order.positions[start : start + len(consumer.rows)]
            start += len(consumer.rows)

    def take(self, positions: Ints, writable: bool) -> RowsWithStatus:
        """The rows at these positions of its order: a view if they lie together in one batch, else a copy."""
        first, last, count = int(positions[0]), int(positions[-1]), len(positions)
        are_consecutive = last - first + 1 == count and (count < 3 or (np.diff(positions) == 1).all())
        if not are_consecutive:
            return self._gathered(positions), self._status[positions]
        batch = self._batch_of(first)
        if last >= self._batch_starts[batch + 1]:
            return self._gathered(positions), self._status[positions]

        offset = first - self._batch_starts[batch]
        values = self._take_from(batch, count)[offset : offset + count]
        if writable and (self._is_shared or not values.flags.writeable):
            copy = empty_rows(self.node, count)
            copy[...] = values
            values = copy
        return values, self._status[first : last + 1]

    def _gathered(self, positions: Ints) -> NDArray[Any]:
        """A copy of rows from several batches, each of which is made only when its turn has come."""
        out = empty_rows(self.node, len(positions))
        out_rows = np.argsort(positions, kind="stable")
        rising = positions[out_rows]
        start = 0
        while start < len(rising):
            batch = self._batch_of(int(rising[start]))
            stop = int(rising.searchsorted(self._batch_starts[batch + 1]))
            batch_rows = rising[start:stop] - self._batch_starts[batch]
            _copy_rows(self._take_from(batch, stop - start), batch_rows, out, out_rows[start:stop])
            start = stop
        return out

    def _batch_of(self, position: int) -> int:
        """The number of the batch that holds a position. Batches are made until it is there."""
        while position >= self._batch_starts[-1]:
            self._make_next_batch()
        return bisect_right(self._batch_starts, position) - 1

    def _make_next_batch(self) -> None:
        values, status = next(self.source)
        start = self._batch_starts[-1]
        stop = start + len(values)
        self._status[start:stop] = status
        takes = int(self._takes_per_row[start:stop].sum())
        self._held[len(self._batch_starts) - 1] = _HeldBatch(values, takes)
        self._batch_starts.append(stop)
        if stop == len(self.rows):
            next(self.source, None)  # so that it ends, and hands back its decoder

    def _take_from(self, batch: int, count: int) -> NDArray[Any]:
        """All the values of a batch, of which the caller takes `count` rows. After the last it is dropped."""
        held = self._held[batch]
        held.takes_left -= count
        if held.takes_left == 0:
            del self._held[batch]
        return held.values


def empty_rows(node: Expression, count: int) -> NDArray[Any]:
    """An array for `count` rows of a node, with time first."""
    shape = (count, *node.row_shape)
    out = np.empty(shape, object) if node.dtype.hasobject else BUFFERS.empty(shape, node.dtype)
    return np.ma.masked_array(out, True, fill_value=0) if node.masked else out


def _copy_rows(source: NDArray[Any], source_rows: Ints, out: NDArray[Any], out_rows: Ints) -> None:
    """``out[out_rows] = source[source_rows]``, but by slices, which need no temporary array."""
    breaks = np.flatnonzero((np.diff(source_rows) != 1) | (np.diff(out_rows) != 1)) + 1
    for start, stop in pairwise([0, *breaks.tolist(), len(source_rows)]):
        source_start, out_start, count = source_rows[start], out_rows[start], stop - start
        out[out_start : out_start + count] = source[source_start : source_start + count]


def _spread(due: DueTimes) -> DueTimes:
    """The times, with each run of equal ones spread evenly up to the next.

    Rows that are needed at once are still made one after another, and so are the rows that go into them.
    """
    run_starts = np.flatnonzero(np.diff(due, prepend=due[0] - 1))
    if len(run_starts) == len(due):
        return due
    known_positions = np.append(run_starts, len(due))
    known_times = np.append(due[run_starts], due[-1] + 1)
    spread: DueTimes = np.interp(range(len(due)), known_positions, known_times)
    return spread
