"""Put a table of packets and their order of display together as an index."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import EDITED_OUT, FOLLOWS_HOLE, UNDECODABLE, Floats, Header, Index, Ints
from videoarray._scanning.order import DisplayOrder
from videoarray._scanning.table import KeyPackets, PacketTable
from videoarray._scanning.timing import FrameTimes, StreamClock, frame_times


class _IndexedKeyframes(NamedTuple):
    """The keyframes that go into an index, as parallel sequences. The first is always frame 0, and safe."""

    frames: Ints
    packets: Ints
    are_safe: Ints
    preambles: list[bytes]


def assemble(
    table: PacketTable, order: DisplayOrder, clock: StreamClock, make_header: Callable[..., Header]
) -> Index:
    """Build the index.

    `make_header` takes the header's fields that depend on the packets, and adds the rest.
    """
    is_shown = table.flags[order.packets] & EDITED_OUT == 0
    frame_packets = order.packets[is_shown]
    # For each packet, the place of its first picture in the order of display, or -1.
    display_ranks = np.full(len(table.flags), -1)
    display_ranks[order.packets[::-1]] = np.arange(len(order.packets))[::-1]
    key_packets = np.array(table.keys.packets, np.int64)

    flags = table.flags.copy()
    flags[_is_hidden_leading_picture(flags, key_packets, display_ranks)] = UNDECODABLE
    flags[order.undecodable] = UNDECODABLE
    keyframes = _choose_keyframes(table.keys, display_ranks[key_packets], is_shown, frame_packets)
    preamble_numbers = {
        preamble: number for number, preamble in enumerate(dict.fromkeys(keyframes.preambles))
    }
    timing = _frame_times_of(table, frame_packets, clock)
    checksums, ticks = _checksums_and_ticks(table)
    first_key_packet = key_packets[0] if len(key_packets) else 0
    return Index(
        header=make_header(
            preambles=[preamble.hex() for preamble in preamble_numbers],
            side_data=table.side_data,
            primer=[int(table.positions[first_key_packet]), int(table.sizes[first_key_packet])],
            by_position=table.by_position,
            keys_inspected=table.keys.inspected,
            method=order.method,
            start_seconds=timing.start_seconds,
            duration_seconds=timing.duration_seconds,
            times_repaired=timing.repaired or clock.made_up,
        ),
        packet_positions=table.positions,
        packet_sizes=table.sizes,
        packet_flags=flags,
        packet_checksums=checksums,
        packet_ticks=ticks,
        frame_packets=frame_packets,
        times=timing.times,
        keyframes=keyframes.frames,
        key_packets=keyframes.packets,
        key_safe=keyframes.are_safe,
        key_preambles=np.array([preamble_numbers[preamble] for preamble in keyframes.preambles], np.int64),
    )


def _is_hidden_leading_picture(flags: Ints, key_packets: Ints, display_ranks: Ints) -> NDArray[np.bool_]:
    """For each packet, whether an edit list hides it and it is displayed before a keyframe that it follows.

    Such a picture of an open GOP may refer to packets that were cut away, and nothing that is shown needs it.
    """
    key_ranks = np.full(len(flags), -1)
    key_ranks[key_packets] = display_ranks[key_packets]
    is_leading = display_ranks < np.maximum.accumulate(key_ranks)
    is_hidden_leading: NDArray[np.bool_] = (flags & EDITED_OUT > 0) & is_leading
    return is_hidden_leading


def _choose_keyframes(
    keys: KeyPackets, key_ranks: Ints, is_shown: NDArray[np.bool_], frame_packets: Ints
) -> _IndexedKeyframes:
    """Turn the packets that the container calls keyframes into rising frame numbers, and say which are safe.

    `key_ranks` has the place of each in the order of display, or -1, and `is_shown` has a value for each such
    place. A keyframe that an edit list hides stands for the next frame that is shown.
    """
    # Keep those that give a picture, and that some frame comes at or after. `rows` are their rows in `keys`.
    rows = np.flatnonzero(key_ranks >= 0)
    frames_before = np.cumsum(is_shown) - is_shown
    frames = frames_before[key_ranks[rows]]
    has_frame = frames < len(frame_packets)
    rows = rows[has_frame]
    frames = frames[has_frame]
    packets = np.array(keys.packets, np.int64)[rows]

    # A keyframe is safe unless its header says otherwise, or a later frame comes from an earlier packet.
    earliest_packet_needed = np.minimum.accumulate(frame_packets[::-1])[::-1]
    is_safe = np.array([starts_cleanly is not False for starts_cleanly in keys.clean], bool)[rows]
    is_safe &= earliest_packet_needed[frames] >= packets

    # Frame 0 starts from the last safe keyframe that does not come after it, or else from the first packet.
    rows_for_frame_0 = rows[(frames == 0) & is_safe]
    first_packet = 0
    first_preamble = b""
    if len(rows_for_frame_0):
        first_packet = keys.packets[rows_for_frame_0[-1]]
        first_preamble = keys.preambles[rows_for_frame_0[-1]]

    highest_earlier_frame = np.maximum.accumulate(np.append(0, frames))[:-1]
    is_later = (frames > highest_earlier_frame) & (packets > first_packet)
    return _IndexedKeyframes(
        frames=np.append(0, frames[is_later]),
        packets=np.append(first_packet, packets[is_later]),
        are_safe=np.append(1, is_safe[is_later]).astype(np.int64),
        preambles=[first_preamble] + [keys.preambles[row] for row in rows[is_later].tolist()],
    )


def _checksums_and_ticks(table: PacketTable) -> tuple[Ints, Ints]:
    """What a demuxer needs to recognise each packet, and to seek to it.

    The result is empty if packets are read by position.
    """
    if table.by_position:
        return table.checksums[:0], table.checksums[:0]
    stamps = np.where(np.isnan(table.dts), table.pts, table.dts)
    highest_so_far = np.fmax.accumulate(stamps)
    return table.checksums, np.nan_to_num(highest_so_far).clip(-(2**62), 2**62).astype(np.int64)


def _frame_times_of(table: PacketTable, frame_packets: Ints, clock: StreamClock) -> FrameTimes:
    """The time of each frame, from whichever kind of timestamps the stream has."""
    if clock.kind == "none":
        return frame_times([np.full(len(frame_packets), np.nan)], clock.tick, clock.rate)
    in_file_order = np.sort(frame_packets, kind="stable")  # the quickest, since they are nearly in order
    if clock.kind == "pts":
        candidates = [table.pts[frame_packets], table.pts[in_file_order], table.dts[in_file_order]]
        return frame_times(candidates, clock.tick, clock.rate)
    slots, were_corrected = _corrected_slots(table, clock)
    timing = frame_times([slots[in_file_order]], clock.tick, clock.rate)
    return timing._replace(repaired=timing.repaired or were_corrected)


def _corrected_slots(table: PacketTable, clock: StreamClock) -> tuple[Floats, bool]:
    """Each packet's time slot in an AVI, and whether they were corrected for an encoder's delay or a hole."""
    slots = table.dts.copy()
    after_holes = np.flatnonzero(table.flags & FOLLOWS_HOLE)
    has_holes = len(after_holes) > 0
    if len(slots) <= 2:
        return slots, has_holes

    # An encoder that holds frames back for its B-frames leaves empty slots after the first. None was dropped.
    delay = slots[1] - slots[0] - np.median(np.diff(slots)) if clock.reorders else 0
    is_delayed = bool(delay > 0) and 1 not in after_holes
    if is_delayed:
        slots[0] += delay

    # Slots are counted, not stamped, so those lost in a hole can only be estimated from its size.
    if has_holes:
        bytes_since_previous = np.diff(table.positions, prepend=table.positions[0])
        usual_bytes = max(1.0, np.delete(bytes_since_previous, after_holes).mean())
        lost_packets = np.zeros(len(slots))
        lost_packets[after_holes] = np.maximum(
            1, np.round(bytes_since_previous[after_holes] / usual_bytes) - 1
        )
        slots += np.cumsum(lost_packets) * np.median(np.diff(slots))
    return slots, has_holes or is_delayed
