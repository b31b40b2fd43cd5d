"""Rows that are made once and kept until their last use, so that shifted selections share them.

Note [Rings]
    Before anything is read, it is known which rows of a node will be asked for, and when. ``x[1:] - x[:-1]``
    has two *uses* of the video, which ask for nearly the same frames at nearly the same time. One ring serves
    both: it makes each frame once and drops it after its last use. Uses that lie too far apart for
    ``videoarray.look-ahead`` get a ring each, and so a decoder each. Rows that are asked for backwards or at
    random are made in rising order, as many at a time as fit.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.nodes import Expression, at
from videoarray._model.index import Ints
from videoarray._planning.selecting import as_array
from videoarray._runtime.buffers import BUFFERS
from videoarray._runtime.limits import limit

Status = NDArray[np.uint8]
Times = NDArray[Any]  # when rows are needed, on a scale that all uses share
Made = tuple[NDArray[Any], Status]  # some rows, with time first, and the status of each


class Visits(NamedTuple):
    """A caller's word that it asks for rows in stretches that each take one pass of a decoder.

    `starts` says when each stretch begins. Within one, the caller goes back by at most `span` rows.
    """

    starts: Ints
    span: int


@dataclass(eq=False)
class Use:
    """One consumer's demand: the `rows` that it will ask for, in that order.

    `when` never falls. `edges` cut the rows into the batches that it takes at once, if they are known.
    """

    rows: Ints
    when: Times
    edges: Ints | None = None
    ring: "Ring" = field(init=False)
    places: Ints = field(init=False)  # of its rows in the ring's order

    @property
    def longest(self) -> int:
        return 1 if self.edges is None else int(np.diff(self.edges).max())

    def take(self, start: int, stop: int, *, own: bool = False) -> Made:
        """A stretch of its rows. Unless it is to be the caller's `own`, it must not be changed."""
        return self.ring.take(self.places[start:stop], own)


class Ring:
    """The rows of one node that some uses share: see Note [Rings]. `source` makes them, in the `order`."""

    source: Iterator[Made]

    def __init__(self, node: Expression, uses: Sequence[Use], order: Ints, when: Times, places: Ints) -> None:
        self.node, self.order, self.when = node, order, _spread(when)
        self._uses_left = np.bincount(places, minlength=len(order))
        self._is_shared = len(places) > len(order)
        is_in_order = len(uses) == 1 and not self._is_shared and (np.diff(places) > 0).all()
        self.edges = uses[0].edges if is_in_order else None  # batches that would need no copying
        for use, own in zip(uses, np.split(places, np.cumsum([len(use.rows) for use in uses])), strict=False):
            use.ring, use.places = self, own
        self._starts = [0]  # of each batch that was made, and then of the next
        self._held: dict[int, list[Any]] = {}  # by batch: its rows, and how often they are still to be taken
        self._status = np.zeros(len(order), np.uint8)

    def take(self, places: Ints, own: bool) -> Made:
        first, last = int(places[0]), int(places[-1])
        if last - first + 1 == len(places) and (len(places) < 3 or (np.diff(places) == 1).all()):
            batch = self._batch_of(first)
            if last < self._starts[batch + 1]:
                start = self._starts[batch]
                rows = self._used(batch, len(places))[first - start : last + 1 - start]
                if not own or (rows.flags.writeable and not self._is_shared):
                    return rows, self._status[first : last + 1]
                out = empty_rows(self.node, len(places))
                out[...] = rows
                return out, self._status[first : last + 1]
        return self._gathered(places), self._status[places]

    def _gathered(self, places: Ints) -> NDArray[Any]:
        """A copy of rows from several batches, each of which is made only when its turn has come."""
        out, targets = empty_rows(self.node, len(places)), np.argsort(places, kind="stable")
        rising, done = places[targets], 0
        while done < len(places):
            batch = self._batch_of(int(rising[done]))
            stop = int(rising.searchsorted(self._starts[batch + 1]))
            rows, offsets = self._used(batch, stop - done), rising[done:stop] - self._starts[batch]
            breaks = np.flatnonzero((np.diff(offsets) != 1) | (np.diff(targets[done:stop]) != 1)) + 1
            for a, b in pairwise([0, *breaks.tolist(), stop - done]):
                out[targets[done + a] : targets[done + a] + b - a] = rows[offsets[a] : offsets[a] + b - a]
            done = stop
        return out

    def _batch_of(self, place: int) -> int:
        while place >= (start := self._starts[-1]):
            rows, status = next(self.source)
            stop = start + len(rows)
            self._status[start:stop] = status
            self._held[len(self._starts) - 1] = [rows, int(self._uses_left[start:stop].sum())]
            self._starts.append(stop)
            if stop == len(self.order):
                next(self.source, None)  # so that it hands back its decoder
        return bisect_right(self._starts, place) - 1

    def _used(self, batch: int, count: int) -> NDArray[Any]:
        held = self._held[batch]
        held[1] -= count
        rows: NDArray[Any] = held[0] if held[1] else self._held.pop(batch)[0]
        return rows


def empty_rows(node: Expression, count: int) -> NDArray[Any]:
    """An array for `count` rows of a node, with time first."""
    shape = (count, *node.row_shape)
    out = np.empty(shape, object) if node.dtype.hasobject else BUFFERS.empty(shape, node.dtype)
    return np.ma.masked_array(out, True, fill_value=0) if node.masked else out


def rings_for(node: Expression, uses: Sequence[Use], visits: Visits | None = None) -> list[Ring]:
    """As few rings as serve all the uses within memory."""
    if len(uses) == 1 and (np.diff(rows := uses[0].rows) > 0).all():
        return [Ring(node, uses, rows, uses[0].when, np.arange(len(rows)))]
    room = limit("look-ahead") // node.row_bytes
    if visits:
        rows, when, _ = _merged(uses)
        order, made, places, held = _ordered(visits.starts.searchsorted(when, "right"), rows, when)
        if held <= room + visits.span + sum(use.longest for use in uses):
            return [Ring(node, uses, order, made, places)]
    if found := _single_pass(node, uses, room):
        return [Ring(node, uses, *found)]
    groups: list[list[Use]] = []
    scattered: list[Use] = []
    for use in uses:
        if group := next((group for group in groups if _single_pass(node, [*group, use], room)), None):
            group.append(use)
        elif len(uses) > 1 and _single_pass(node, [use], room):
            groups.append([use])
        else:
            scattered.append(use)
    rings = [Ring(node, group, *found) for group in groups if (found := _single_pass(node, group, room))]
    if scattered:
        rows, when, turns = _merged(scattered)
        turns = np.sort(when).searchsorted(when)  # what is taken at once stays together
        rounds = turns // (max(room, *(use.longest for use in scattered)) * len(scattered))
        rings.append(Ring(node, scattered, *_ordered(rounds, rows, when)[:3]))
    return rings


def _single_pass(node: Expression, uses: Sequence[Use], room: int) -> tuple[Ints, Times, Ints] | None:
    """An order in which each visit to a GOP decodes it once, if the rows that must wait then fit."""
    rows, when, turns = _merged(uses)
    room += sum(use.longest for use in uses)
    *found, held = _ordered(np.zeros_like(rows), rows, when)
    if held > room and node.frames is not None:
        gops = node.origin.reader.safe_keyframes.searchsorted(as_array(at(node.frames, rows)), "right")
        by_gop = np.lexsort((turns, gops))
        is_new = np.diff(gops[by_gop], prepend=-1) != 0
        is_new |= np.diff(turns[by_gop], prepend=0) > room * len(uses)
        visits = np.empty_like(turns)
        visits[by_gop] = turns[by_gop][is_new][is_new.cumsum() - 1]
        *found, held = _ordered(visits, rows, when)
    return (found[0], found[1], found[2]) if held <= room else None


def _spread(when: Times) -> Times:
    """Rows that are needed at once are still made one after another."""
    firsts = np.flatnonzero(np.diff(when, prepend=when[0] - 1))
    if len(firsts) == len(when):
        return when
    spread: Times = np.interp(
        range(len(when)), np.append(firsts, len(when)), np.append(when[firsts], when[-1] + 1)
    )
    return spread


def _merged(uses: Sequence[Use]) -> tuple[Ints, Times, Ints]:
    """The rows of all the uses, when each is asked for, and its turn among them all."""
    when = np.concatenate([use.when for use in uses])
    turns = np.empty(len(when), np.int64)
    turns[np.argsort(when, kind="stable")] = np.arange(len(when))
    return np.concatenate([use.rows for use in uses]), when, turns


def _ordered(rounds: Ints, rows: Ints, when: Times) -> tuple[Ints, Times, Ints, int]:
    """Make the distinct rows of each round in rising order.

    Gives that order, when each row is made, the place of each of `rows` in it, and the most that are held.
    """
    span = int(rows.max()) + 1
    keys, places = np.unique(rounds * span + rows, return_inverse=True)
    first, last = np.full(len(keys), when.max()), np.full(len(keys), when.min())
    np.minimum.at(first, places, when)
    np.maximum.at(last, places, when)
    made = np.minimum.accumulate(first[::-1])[::-1]
    held = np.arange(1, len(keys) + 1) - np.sort(last).searchsorted(made)
    return keys % span, made, places, int(held.max())
