"""Work out the order of display by the cheapest method that agrees with the first decoded pictures."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from videoarray._bitstream.syntax import Ordering
from videoarray._model.index import EDITED_OUT, Ints
from videoarray._scanning.playback import Playback
from videoarray._scanning.table import Table
from videoarray._scanning.timing import StreamClock

FARTHEST_REORDER = 64


class Order(NamedTuple):
    """The packets in the order of display, those that show nothing, and how that was found."""

    packets: Ints  # one for each picture, those that an edit list hides included
    undecodable: Ints
    method: str

    def without(self, packet: int) -> "Order":
        return Order(self.packets[self.packets != packet], np.append(self.undecodable, packet), self.method)


def predict(table: Table, ordering: Ordering | None, head: Playback, clock: StreamClock) -> Order | None:
    """The order by timestamps or headers, or None if only decoding the whole file can tell."""
    for packets, method in _candidates(table, ordering, clock):
        if (hidden := _hidden_at_start(packets, table, head, headers_read=ordering is not None)) is not None:
            return Order(packets[~np.isin(packets, hidden)] if len(hidden) else packets, hidden, method)
    return None


def observed(playback: Playback, packet_count: int) -> Order:
    """The order that a full decode showed. A packet that failed keeps a place after those before it."""
    shown = np.array(playback.shown, np.int64)
    lost = np.setdiff1d(np.array(playback.failed, np.int64), shown)
    lost = lost[lost > shown.min()]
    rank = np.full(packet_count, -1)
    rank[shown] = np.arange(len(shown))
    places = np.concatenate([np.arange(len(shown)), np.maximum.accumulate(rank)[lost] + 0.5])
    packets = np.concatenate([shown, lost])[np.argsort(places, kind="stable")]
    return Order(packets, np.setdiff1d(np.arange(packet_count), packets), "decoding")


def _candidates(table: Table, ordering: Ordering | None, clock: StreamClock) -> Iterator[tuple[Ints, str]]:
    by_headers = None if ordering is None else np.array(ordering.packets, np.int64)
    pictures = np.arange(len(table.sizes)) if by_headers is None else np.sort(by_headers)
    if not len(pictures):
        return
    if clock.reorders and clock.kind == "pts" and (by_pts := _by_pts(table, pictures)) is not None:
        yield by_pts, "timestamps"
    # In a stream that does not reorder, a picture or two out of place are garbled headers.
    if by_headers is not None and (clock.reorders or np.count_nonzero(np.diff(by_headers) < 0) > 2):
        yield by_headers, "picture headers"
    elif not clock.reorders:
        yield pictures, "packet order"


def _by_pts(table: Table, pictures: Ints) -> Ints | None:
    """The order by pts, if they are complete, distinct, and show that the muxer knew of the reordering."""
    pts = table.pts[pictures]
    if np.isnan(pts).any():
        return None
    # A keyframe is shown after all earlier packets, so one with an earlier pts begins a new clock.
    keys = np.flatnonzero(np.isin(pictures, table.keys.readable()))
    starts = np.union1d(keys, [0])
    restarts = np.zeros(len(pts), np.int64)
    restarts[starts[1:]] = pts[starts[1:]] <= np.maximum.reduceat(pts, starts)[:-1]
    clocks = np.cumsum(restarts)
    order = np.lexsort((pts, clocks))
    moved = np.abs(order - np.arange(len(order)))
    shown = order[table.flags[pictures[order]] & EDITED_OUT == 0]
    repeats = (np.diff(pts[shown]) == 0) & (np.diff(clocks[shown]) == 0)
    if repeats.any() or moved.max() > FARTHEST_REORDER or (moved.max() == 0 and len(order) > 2):
        return None
    return pictures[order]


def _hidden_at_start(packets: Ints, table: Table, head: Playback, headers_read: bool) -> Ints | None:
    """The packets at the start that show nothing, or None if `head` contradicts this order."""
    places = [np.flatnonzero(packets[: max(head.shown) + 256] == packet) for packet in head.shown]
    if any(len(place) != 1 for place in places) or (np.diff(np.concatenate(places)) <= 0).any():
        return None
    prefix = packets[: places[-1][0] + 1]
    unseen = ~np.isin(prefix, head.shown)
    first_key = table.keys.packets[0] if table.keys.packets else len(table.sizes)
    before_key = np.cumsum(prefix == first_key) == 0
    hidden = unseen & before_key
    if table.keys.clean[:1] == [False] or not (table.keys.clean[:1] == [True] or head.failed):
        hidden |= np.arange(len(prefix)) < places[0][0]  # a recovery point shows nothing for a while
    # What else is unseen is damaged, unless the codec may have hidden pictures that nobody looked for.
    if (unseen & ~hidden).any() and not (headers_read or head.failed):
        return None
    found: Ints = prefix[hidden]
    return found
