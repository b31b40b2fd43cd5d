"""Put a table of packets and their order of display together as an index."""

from collections.abc import Callable

import numpy as np

from videoarray._model.index import EDITED_OUT, FOLLOWS_HOLE, UNDECODABLE, Header, Index, Ints
from videoarray._scanning.order import Order
from videoarray._scanning.table import Table
from videoarray._scanning.timing import FrameTimes, StreamClock, frame_times


def assemble(table: Table, order: Order, clock: StreamClock, make_header: Callable[..., Header]) -> Index:
    flags = table.flags.copy()
    is_shown = flags[order.packets] & EDITED_OUT == 0
    frame_packets = order.packets[is_shown]
    rank = np.full(len(flags), -1)
    rank[order.packets[::-1]] = np.arange(len(order.packets))[::-1]

    keys = np.array(table.keys.packets, np.int64)
    latest_key_rank = np.full(len(flags), -1)
    latest_key_rank[keys] = rank[keys]
    hidden_leading = (flags & EDITED_OUT > 0) & (rank < np.maximum.accumulate(latest_key_rank))
    flags[hidden_leading] = UNDECODABLE
    flags[order.undecodable] = UNDECODABLE

    rows = np.flatnonzero(rank[keys] >= 0)
    keyframes = (np.cumsum(is_shown) - is_shown)[rank[keys[rows]]]
    rows = rows[keyframes < len(frame_packets)]
    keyframes = keyframes[keyframes < len(frame_packets)]
    earliest_packet = np.minimum.accumulate(frame_packets[::-1])[::-1]
    safe = np.array([clean is not False for clean in table.keys.clean], bool)[rows]
    safe &= earliest_packet[keyframes] >= keys[rows]

    # Frame 0 starts from the last safe keyframe that does not come after it, or else from the first packet.
    openers = rows[(keyframes == 0) & safe]
    first_packet = int(keys[openers[-1]]) if len(openers) else 0
    later = (keyframes > np.maximum.accumulate(np.append(0, keyframes))[:-1]) & (keys[rows] > first_packet)
    preambles = [table.keys.preambles[openers[-1]] if len(openers) else b""]
    preambles += [table.keys.preambles[row] for row in rows[later].tolist()]
    numbers = {preamble: i for i, preamble in enumerate(dict.fromkeys(preambles))}

    found = _times(table, frame_packets, clock)
    primer = keys[0] if len(keys) else 0
    checksums = ticks = table.checksums[:0]
    if not table.by_position:  # a demuxer must seek to a packet, and recognise it
        latest = np.fmax.accumulate(np.where(np.isnan(table.dts), table.pts, table.dts))
        checksums, ticks = table.checksums, np.nan_to_num(latest).clip(-(2**62), 2**62).astype(np.int64)
    return Index(
        header=make_header(
            preambles=[preamble.hex() for preamble in numbers],
            side_data=table.side_data,
            primer=[int(table.positions[primer]), int(table.sizes[primer])],
            by_position=table.by_position,
            keys_inspected=table.keys.inspected,
            method=order.method,
            start_seconds=found.start_seconds,
            duration_seconds=found.duration_seconds,
            times_repaired=found.repaired or clock.made_up,
        ),
        packet_positions=table.positions,
        packet_sizes=table.sizes,
        packet_flags=flags,
        packet_checksums=checksums,
        packet_ticks=ticks,
        frame_packets=frame_packets,
        times=found.times,
        keyframes=np.append(0, keyframes[later]),
        key_packets=np.append(first_packet, keys[rows[later]]),
        key_safe=np.append(1, safe[later]).astype(np.int64),
        key_preambles=np.array([numbers[preamble] for preamble in preambles], np.int64),
    )


def _times(table: Table, frame_packets: Ints, clock: StreamClock) -> FrameTimes:
    if clock.kind == "none":
        return frame_times([np.full(len(frame_packets), np.nan)], clock.tick, clock.rate)
    in_file_order = np.sort(frame_packets, kind="stable")  # the quickest, since they are nearly in order
    if clock.kind == "pts":
        candidates = [table.pts[frame_packets], table.pts[in_file_order], table.dts[in_file_order]]
        return frame_times(candidates, clock.tick, clock.rate)
    # Slots are counted, not stamped, so those lost in a hole can only be estimated from its size.
    slots, holes = table.dts.copy(), np.flatnonzero(table.flags & FOLLOWS_HOLE)
    # An encoder that holds frames back for its B-frames leaves empty slots after the first. None was dropped.
    delay = slots[1] - slots[0] - np.median(np.diff(slots)) if clock.reorders and len(slots) > 2 else 0
    if is_delayed := delay > 0 and 1 not in holes:
        slots[0] += delay
    if len(holes) and len(slots) > 2:
        strides = np.diff(table.positions, prepend=table.positions[0])
        lost = np.zeros(len(slots))
        usual = max(1.0, np.delete(strides, holes).mean())
        lost[holes] = np.maximum(1, np.round(strides[holes] / usual) - 1)
        slots += np.cumsum(lost) * np.median(np.diff(slots))
    found = frame_times([slots[in_file_order]], clock.tick, clock.rate)
    return found._replace(repaired=found.repaired or bool(len(holes) or is_delayed))
