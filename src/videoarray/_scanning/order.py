"""Work out the order of display by the cheapest method that agrees with the first decoded pictures."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._bitstream.syntax import Ordering
from videoarray._model.index import EDITED_OUT, Ints
from videoarray._scanning.playback import Playback
from videoarray._scanning.table import PacketTable
from videoarray._scanning.timing import StreamClock

FARTHEST_REORDER = 64


class DisplayOrder(NamedTuple):
    """The packets in the order of display, those that show nothing, and how that was found."""

    packets: Ints  # one for each picture, those that an edit list hides included
    undecodable: Ints
    method: str

    def without(self, packet: int) -> "DisplayOrder":
        """The same order, but with this packet among those that show nothing."""
        other_packets = self.packets[self.packets != packet]
        return DisplayOrder(other_packets, np.append(self.undecodable, packet), self.method)


def predict(
    table: PacketTable, ordering: Ordering | None, first_pictures: Playback, clock: StreamClock
) -> DisplayOrder | None:
    """The order by timestamps or headers, or None if only decoding the whole file can tell.

    `ordering` is what the packets' own headers give, if they were read.
    """
    for packets, method in _candidate_orders(table, ordering, clock):
        hidden = _hidden_at_start(packets, table, first_pictures, were_headers_read=ordering is not None)
        if hidden is not None:
            shown = packets[~np.isin(packets, hidden)] if len(hidden) else packets
            return DisplayOrder(shown, hidden, method)
    return None


def observed(playback: Playback, packet_count: int) -> DisplayOrder:
    """The order that decoding the whole file has shown.

    A packet that failed after the first picture still counts as a frame. It comes just after the pictures of
    all earlier packets.
    """
    shown = np.array(playback.shown, np.int64)
    lost = np.setdiff1d(np.array(playback.failed, np.int64), shown)
    lost = lost[lost > shown.min()]
    shown_ranks = np.arange(len(shown))
    rank_of_packet = np.full(packet_count, -1)
    rank_of_packet[shown] = shown_ranks
    lost_ranks = np.maximum.accumulate(rank_of_packet)[lost] + 0.5
    by_rank = np.argsort(np.concatenate([shown_ranks, lost_ranks]), kind="stable")
    packets = np.concatenate([shown, lost])[by_rank]
    return DisplayOrder(packets, np.setdiff1d(np.arange(packet_count), packets), "decoding")


def _candidate_orders(
    table: PacketTable, ordering: Ordering | None, clock: StreamClock
) -> Iterator[tuple[Ints, str]]:
    """The orders of display that are worth trying, the best first, each with the name of its method."""
    by_headers = None if ordering is None else np.array(ordering.packets, np.int64)
    picture_packets = np.arange(len(table.sizes)) if by_headers is None else np.sort(by_headers)
    if not len(picture_packets):
        return
    if clock.reorders and clock.kind == "pts":
        by_pts = _order_by_pts(table, picture_packets)
        if by_pts is not None:
            yield by_pts, "timestamps"
    # In a stream that does not reorder, a picture or two out of place are garbled headers.
    if by_headers is not None and (clock.reorders or np.count_nonzero(np.diff(by_headers) < 0) > 2):
        yield by_headers, "picture headers"
    elif not clock.reorders:
        yield picture_packets, "packet order"


def _order_by_pts(table: PacketTable, picture_packets: Ints) -> Ints | None:
    """These packets sorted by pts, or None if the pts cannot be believed.

    They must be complete and distinct, and show that the muxer knew of the reordering.
    """
    pts = table.pts[picture_packets]
    if np.isnan(pts).any():
        return None
    # A keyframe is shown after all earlier packets, so one with an earlier pts begins a new clock.
    starts_gop = _are_among(picture_packets, table.keys.readable(), len(table.sizes))
    starts_gop[0] = True
    gop_starts = np.flatnonzero(starts_gop)
    highest_pts_in_gop = np.maximum.reduceat(pts, gop_starts)
    restarts_clock = np.zeros(len(pts), np.int64)
    restarts_clock[gop_starts[1:]] = pts[gop_starts[1:]] <= highest_pts_in_gop[:-1]
    clock_numbers = np.cumsum(restarts_clock)
    order = np.lexsort((pts, clock_numbers))

    shown = order[table.flags[picture_packets[order]] & EDITED_OUT == 0]
    is_repeated = (np.diff(pts[shown]) == 0) & (np.diff(clock_numbers[shown]) == 0)
    farthest_move = np.abs(order - np.arange(len(order))).max()
    ignores_reordering = farthest_move == 0 and len(order) > 2
    if is_repeated.any() or farthest_move > FARTHEST_REORDER or ignores_reordering:
        return None
    return picture_packets[order]


def _hidden_at_start(
    packets: Ints, table: PacketTable, first_pictures: Playback, were_headers_read: bool
) -> Ints | None:
    """Check an order of `packets` against the first decoded pictures. None if they contradict it.

    Otherwise this gives the packets at the start that show nothing, as where a file begins within a GOP.
    """
    shown_ranks = _ranks_in(packets, first_pictures.shown)
    if shown_ranks is None:
        return None
    expected = packets[: shown_ranks[-1] + 1]  # up to the last picture that was decoded
    is_unseen = ~_are_among(expected, first_pictures.shown, len(table.sizes))
    first_key = table.keys.packets[0] if table.keys.packets else len(table.sizes)
    is_before_first_key = np.cumsum(expected == first_key) == 0
    is_hidden = is_unseen & is_before_first_key

    # A recovery point shows nothing for a while. A keyframe with no verdict may be one, unless a packet
    # failed.
    starts_cleanly = table.keys.clean[0] if table.keys.clean else None
    may_be_recovery_point = not first_pictures.failed if starts_cleanly is None else not starts_cleanly
    if may_be_recovery_point:
        is_hidden[: shown_ranks[0]] = True
    # What else is unseen is damaged, unless the codec may have hidden pictures that nobody looked for.
    if (is_unseen & ~is_hidden).any() and not (were_headers_read or first_pictures.failed):
        return None
    hidden: Ints = expected[is_hidden]
    return hidden


def _are_among(packets: Ints, others: list[int], packet_count: int) -> NDArray[np.bool_]:
    """For each packet, whether it is one of `others`. For a short file this is far quicker than `np.isin`."""
    is_among = np.zeros(packet_count, bool)
    is_among[others] = True
    return is_among[packets]


def _ranks_in(packets: Ints, shown: list[int]) -> list[int] | None:
    """Where each of the `shown` packets comes in `packets`.

    The result is None unless each comes once, and in that order.
    """
    near_start = packets[: max(shown) + 256]
    ranks: list[int] = []
    for packet in shown:
        matches = np.flatnonzero(near_start == packet)
        if len(matches) != 1 or (ranks and matches[0] <= ranks[-1]):
            return None
        ranks.append(int(matches[0]))
    return ranks
