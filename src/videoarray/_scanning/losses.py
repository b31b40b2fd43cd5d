"""Signs of lost data that show without decoding: an early end, holes, and a garbled first keyframe."""

import numpy as np

from videoarray._bitstream import framing, mp4
from videoarray._bitstream.codecs import PictureType
from videoarray._bitstream.syntax import Ordering
from videoarray._io.source import Source
from videoarray._model.index import FOLLOWS_HOLE, INCOMPLETE, Ints
from videoarray._scanning.order import Order
from videoarray._scanning.playback import Playback
from videoarray._scanning.table import LONGEST_STRETCH, Keys, Table, TableBuilder

STARTS_WITH_A_KEYFRAME = ("mov", "matroska", "avi", "flv")
MOST_GAPS = 256  # each costs a read, and a variable rate has one at every other frame
TRAILER_BYTES = 2**18  # what may follow the last packet: audio, and an index


def is_cut_short(source: Source, container: str, table: Table, listed: Ints | None) -> bool:
    """True if the file ends before its last packet does. `listed` are the entries of an MP4's header."""
    if table.flags[-1] & INCOMPLETE or framing.is_cut_short(container, source.read, source.size):
        return True
    return listed is not None and bool((listed[:, 0] + listed[:, 1] > source.size).any())


def ends_in_a_hole(source: Source, container: str, table: Table) -> bool:
    """True if the demuxer stopped at a hole. The last packet is flagged if the hole begins in it."""
    if not table.by_position:
        return False
    end = int(table.positions[-1] + table.sizes[-1])
    at = framing.break_after(container, source.read, end, min(source.size, end + TRAILER_BYTES))
    if at == 0:
        table.flags[-1] |= INCOMPLETE
    return at is not None


def fragment_holes(source: Source, table: Table) -> tuple[list[list[int]], bool]:
    """As `mp4.fragment_holes`. That costs a request a box, so a remote file waits for a sign of loss."""
    steps = np.diff(np.sort(table.pts))
    ends_early = source.size - table.positions[-1] > 2 * table.sizes.max() + TRAILER_BYTES
    if source.place.local or not len(steps) or ends_early or steps.max() > 8 * np.median(steps):
        return mp4.fragment_holes(source.read, source.size)
    return [], False


def mark_holes(table: Table, patches: list[list[int]], ordering: Ordering | None) -> None:
    """Flag the packets after patched fragments, and those whose headers show that a reference is missing."""
    count = len(table.sizes)
    after = np.searchsorted(table.positions, [start for start, _ in patches])
    table.flags[after[after < count]] |= FOLLOWS_HOLE
    if ordering and len(ordering.jumps) <= 2 + count // 50:  # more would be an encoder's habit
        table.flags[ordering.jumps] |= FOLLOWS_HOLE


def mark_lost_transport(source: Source, table: Table) -> None:
    """Flag whole frames lost from a TS, which FFmpeg misses. Its counters tell them from dropped ones."""
    steps = np.diff(table.dts)
    if not len(known := steps[~np.isnan(steps)]):
        return
    after_gaps = np.flatnonzero(steps > 1.5 * np.median(known)) + 1
    suspects = np.setdiff1d(after_gaps, table.keys.packets)  # joined streams skip too, before a keyframe
    for packet in suspects[:MOST_GAPS].tolist():
        start, stop = table.positions[packet - 1 : packet + 1].tolist()
        stretch = source.read(start, min(stop + 8, start + LONGEST_STRETCH)) if 0 <= start < stop else b""
        if framing.transport_loses_data(stretch):
            table.flags[packet] |= FOLLOWS_HOLE


def note_garbled_start(builder: TableBuilder, head: Playback) -> None:
    """Keep a garbled first packet as a keyframe, so that it is not taken for a start mid-GOP."""
    syntax, packet, keys = builder.syntax, builder.first_packet, builder.keys
    # Garbage passes for a header of a few bits, so that proves nothing.
    is_readable = syntax.starts_cleanly(packet) is not None and not isinstance(syntax, PictureType)
    if not builder.container.startswith(STARTS_WITH_A_KEYFRAME) or is_readable:
        return
    if 0 not in head.failed and 0 not in head.shown and syntax.is_malformed(packet):
        head.failed.append(0)
    if 0 in head.failed and keys.packets[:1] == [0]:
        keys.clean[0] = None
    elif 0 in head.failed:
        builder.keys = Keys([0, *keys.packets], [None, *keys.clean], [b"", *keys.preambles])


def mark_lost_start(table: Table, head: Playback, played: Order) -> None:
    """Flag the loss of the first keyframe: some decoders show what depends on it and do not mark that."""
    keys = table.keys.packets
    if 0 in head.failed and keys[:1] == [0] and keys[1:2] != [1] and 0 not in played.packets:
        table.flags[1:2] |= FOLLOWS_HOLE
