"""Signs of lost data that show without decoding: an early end, holes, and a garbled first keyframe."""

import numpy as np

from videoarray._bitstream import framing, mp4
from videoarray._bitstream.syntax import Ordering
from videoarray._scanning.table import Keys, Table
from videoarray._storage.source import Source
from videoarray._values.index import FOLLOWS_HOLE, INCOMPLETE, Ints

STARTS_WITH_A_KEYFRAME = ("mov", "matroska", "avi", "flv")
TRAILER_BYTES = 2**18  # what may follow the last fragment: audio, and an index


def is_cut_short(source: Source, container: str, table: Table, listed: Ints | None) -> bool:
    """`listed` are the entries of an MP4's header."""
    if table.flags[-1] & INCOMPLETE or framing.is_cut_short(container, source.read, source.size):
        return True
    return listed is not None and bool((listed[:, 0] + listed[:, 1] > source.size).any())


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


def restore_first_key(table: Table, container: str) -> None:
    """A garbled first keyframe loses its flag, and must not pass for a start mid-GOP."""
    keys = table.keys
    if keys.packets[:1] != [0] and container.startswith(STARTS_WITH_A_KEYFRAME):
        table.keys = Keys([0, *keys.packets], [None, *keys.clean], [b"", *keys.preambles])
