"""Signs of lost data that show without decoding: an early end, holes, and a garbled first keyframe."""

import numpy as np

from videoarray._bitstream import framing, mp4
from videoarray._bitstream.codecs import PictureType
from videoarray._bitstream.syntax import Ordering
from videoarray._io.source import Source
from videoarray._model.index import FOLLOWS_HOLE, INCOMPLETE
from videoarray._scanning.headers import HeaderEntries
from videoarray._scanning.order import DisplayOrder
from videoarray._scanning.playback import Playback
from videoarray._scanning.table import MOST_FRAMING_BYTES, KeyPackets, PacketTable, TableBuilder

STARTS_WITH_A_KEYFRAME = ("mov", "matroska", "avi", "flv")
MOST_GAPS = 256  # each costs a read, and a variable rate has one at every other frame
TRAILER_BYTES = 2**18  # what may follow the last packet: audio, and an index


def is_cut_short(
    source: Source, container: str, table: PacketTable, mp4_entries: HeaderEntries | None
) -> bool:
    """True if the file ends before its last packet does, or before one that an MP4's header lists."""
    if table.flags[-1] & INCOMPLETE or framing.is_cut_short(container, source.read, source.size):
        return True
    if mp4_entries is None:
        return False
    return bool((mp4_entries.positions + mp4_entries.sizes > source.size).any())


def ends_in_a_hole(source: Source, container: str, table: PacketTable) -> bool:
    """True if the demuxer stopped at a hole. This also flags the last packet, if the hole may begin in it."""
    if not table.by_position:
        return False
    end = int(table.positions[-1] + table.sizes[-1])
    bytes_to_hole = framing.break_after(container, source.read, end, min(source.size, end + TRAILER_BYTES))
    if bytes_to_hole == 0:
        table.flags[-1] |= INCOMPLETE
    return bytes_to_hole is not None


def fragment_holes(source: Source, table: PacketTable) -> tuple[list[list[int]], bool]:
    """The position and size of each hole in a fragmented MP4, and whether the file is cut short.

    The search costs a request for each box. So a remote file is searched only at a sign of loss: a long jump
    in its timestamps, or many bytes after its last packet.
    """
    steps = np.diff(np.sort(table.pts))
    ends_early = source.size - table.positions[-1] > 2 * table.sizes.max() + TRAILER_BYTES
    if source.place.local or not len(steps) or ends_early or steps.max() > 8 * np.median(steps):
        return mp4.fragment_holes(source.read, source.size)
    return [], False


def mark_holes(table: PacketTable, patches: list[list[int]], ordering: Ordering | None) -> None:
    """Flag the packets after patched fragments, and those whose headers show that a reference is missing."""
    packet_count = len(table.sizes)
    after_patches = np.searchsorted(table.positions, [start for start, _ in patches])
    table.flags[after_patches[after_patches < packet_count]] |= FOLLOWS_HOLE
    if ordering and len(ordering.jumps) <= 2 + packet_count // 50:  # more would be an encoder's habit
        table.flags[ordering.jumps] |= FOLLOWS_HOLE


def mark_lost_transport(source: Source, table: PacketTable) -> None:
    """Flag the packets of an MPEG-TS that follow the loss of whole frames, which FFmpeg misses.

    At each gap in the timestamps, the stream's continuity counters tell lost frames from dropped ones.
    """
    steps = np.diff(table.dts)
    valid_steps = steps[~np.isnan(steps)]
    if not len(valid_steps):
        return
    after_gaps = np.flatnonzero(steps > 1.5 * np.median(valid_steps)) + 1
    suspects = np.setdiff1d(after_gaps, table.keys.packets)  # joined streams skip too, before a keyframe
    for packet in suspects[:MOST_GAPS].tolist():
        start, stop = table.positions[packet - 1 : packet + 1].tolist()
        data = source.read(start, min(stop + 8, start + MOST_FRAMING_BYTES)) if 0 <= start < stop else b""
        if framing.transport_loses_data(data):
            table.flags[packet] |= FOLLOWS_HOLE


def note_garbled_start(builder: TableBuilder, first_pictures: Playback) -> None:
    """Keep a garbled first packet as a keyframe, so that the file is not taken to start within a GOP.

    This holds only for containers that always start with a keyframe. The packet is also noted as failed.
    """
    syntax = builder.syntax
    keys = builder.keys
    # Garbage passes for a header of a few bits, so that proves nothing.
    is_readable = syntax.starts_cleanly(builder.first_packet) is not None and not isinstance(
        syntax, PictureType
    )
    if is_readable or not builder.container.startswith(STARTS_WITH_A_KEYFRAME):
        return
    if 0 not in first_pictures.failed:
        if 0 in first_pictures.shown or not syntax.is_malformed(builder.first_packet):
            return
        first_pictures.failed.append(0)
    if keys.packets[:1] == [0]:
        keys.clean[0] = None
    else:
        builder.keys = KeyPackets([0, *keys.packets], [None, *keys.clean], [b"", *keys.preambles])


def mark_lost_start(table: PacketTable, first_pictures: Playback, order: DisplayOrder) -> None:
    """If the first packet is a keyframe that gave no picture, flag the next as following a hole.

    Some decoders show the pictures that depend on a lost keyframe, and do not mark them as damaged.
    """
    key_packets = table.keys.packets
    is_first_key_lost = key_packets[:1] == [0] and 0 in first_pictures.failed and 0 not in order.packets
    is_second_a_key = key_packets[1:2] == [1]
    if is_first_key_lost and not is_second_a_key:
        table.flags[1:2] |= FOLLOWS_HOLE
