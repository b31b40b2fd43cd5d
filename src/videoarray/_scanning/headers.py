"""Packet tables from what a container lists in its header, without demuxing the file."""

from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from videoarray._bitstream import mp4
from videoarray._bitstream.hevc import TAIL_BYTES, Hevc
from videoarray._bitstream.mpeg import NOT_CODED_BYTES, Mpeg4
from videoarray._bitstream.syntax import Syntax
from videoarray._io.source import Source
from videoarray._model.index import EDITED_OUT, INCOMPLETE, Ints
from videoarray._runtime.limits import limit
from videoarray._scanning.table import Keys, Row, Table

KEY, DISCARD = 1, 2  # FFmpeg's flags on an index entry
PEEK_BYTES = 4096  # x265 can put 2.5 kB of its settings before each keyframe's slices
AVI_CHUNK_HEADER = 8
BATCH_ENTRIES = 1024


def entries_of(stream: Any) -> Ints:
    """Position, size, dts and flags of each packet that the demuxer knows of."""
    listed = stream.index_entries
    columns = np.empty((4, len(listed)), np.int64)
    for start in range(0, len(listed), BATCH_ENTRIES):
        batch = listed[start : start + BATCH_ENTRIES]
        positions, sizes, dts, flags = columns[:, start : start + BATCH_ENTRIES]
        positions[:] = array("q", [entry.pos for entry in batch])
        sizes[:] = array("q", [entry.size for entry in batch])
        dts[:] = array("q", [entry.timestamp for entry in batch])
        flags[:] = array("q", [entry.flags for entry in batch])
    is_packet = columns[1] > 0
    found: Ints = (columns if is_packet.all() else columns[:, is_packet]).T
    return found


def mp4_table(source: Source, track: mp4.Track, stream: Any, head: Table, syntax: Syntax) -> Table | None:
    """The table, if the file is whole and its header agrees with the packets in `head`. `syntax` is fresh."""
    positions, sizes, dts, flags = np.ascontiguousarray(entries_of(stream).T)
    count = len(head.sizes)
    if not head.by_position or len(sizes) < count:
        return None
    if positions.min() < 0 or (positions + sizes).max() > source.size:
        return None
    if isinstance(syntax, Mpeg4) and sizes.min() <= NOT_CODED_BYTES:
        return None
    if (offsets := track.composition_offsets(positions, limit("max-frames"))) is None:
        return None
    pts = dts + offsets + (head.pts[0] - dts[0] - offsets[0])
    key_packets = np.flatnonzero(flags & KEY)
    table_flags = np.where(flags & DISCARD, EDITED_OUT, 0)
    pairs = ((positions, head.positions), (sizes, head.sizes), (pts, head.pts), (table_flags, head.flags))
    if not all(np.array_equal(ours[:count], theirs) for ours, theirs in pairs):
        return None
    if not head.keys.packets or key_packets[key_packets < count].tolist() != head.keys.packets:
        return None
    if offsets.any() and may_lose_pictures(source, positions, sizes, key_packets, syntax):
        return None
    keys = _inspect_keys(source, positions, sizes, key_packets, syntax)
    return Table(positions, sizes, pts, dts.astype(float), table_flags, sizes[:0], keys, head.side_data)


def may_lose_pictures(source: Source, positions: Ints, sizes: Ints, keys: Ints, syntax: Syntax) -> bool:
    """True if an HEVC stream ends a sequence before a keyframe, or has one that discards waiting pictures."""
    if not isinstance(syntax, Hevc):
        return False
    keys, ends = keys[keys > 0], positions + sizes
    tails = ((end - TAIL_BYTES, end) for end in ends[keys - 1].tolist())
    if sizes.min() <= NOT_CODED_BYTES or any(map(syntax.ends_sequence, source.read_each(tails))):
        return True
    starts = _starts(source, positions, sizes, keys, syntax)
    return any(syntax.discards_pictures(start, False) for start in starts)


def _starts(source: Source, positions: Ints, sizes: Ints, packets: Ints, syntax: Syntax) -> Iterator[bytes]:
    """Enough of each packet to reach its picture's header."""
    spans = list(zip(positions[packets].tolist(), (positions + sizes)[packets].tolist(), strict=True))
    peeks = source.read_each((start, min(stop, start + PEEK_BYTES)) for start, stop in spans)
    for span, peek in zip(spans, peeks, strict=True):
        yield source.read(*span) if syntax.starts_cleanly(peek) is None else peek


def _inspect_keys(source: Source, positions: Ints, sizes: Ints, packets: Ints, syntax: Syntax) -> Keys:
    """Read the start of each keyframe. Of a remote file only two are read, unless they look suspect."""
    keys = Keys()

    def inspect(numbers: Ints) -> None:
        starts = _starts(source, positions, sizes, numbers, syntax)
        for number, packet in zip(numbers.tolist(), starts, strict=True):
            syntax.note_headers(packet)
            keys.add(number, packet, syntax)

    if syntax.has_preambles:
        inspect(packets[:2])
        if source.place.local or syntax.has_parameters_in_band or False in keys.clean:
            inspect(packets[2:])
    rest = packets[len(keys.packets) :].tolist()
    keys.inspected = not (rest and syntax.has_preambles)
    keys.packets += rest
    keys.clean += [None] * len(rest)
    keys.preambles += [syntax.preamble()] * len(rest)
    return keys


def avi_rows(source: Source, entries: Ints, demuxed: Table) -> Iterator[Row] | None:
    """The rows by an AVI's own index, if the demuxer lost packets to a hole. That keeps their places."""
    starts = entries[:, 0] + AVI_CHUNK_HEADER
    entries, starts = (values[starts + entries[:, 1] <= source.size] for values in (entries, starts))
    found = np.isin(starts, demuxed.positions)
    if not demuxed.by_position or not found.any() or found.all() or (np.diff(starts) <= 0).any():
        return None
    _, sizes, slots, flags = entries.T
    torn = ~found
    lost = zip(starts[torn].tolist(), sizes[torn].tolist(), strict=True)
    torn[torn] = [source.read(at - 4, at) != size.to_bytes(4, "little") for at, size in lost]
    # A hole that took a chunk's header reaches into that chunk, and into one that ends just before it.
    torn[:-1] |= torn[1:] & (np.diff(starts) - sizes[:-1] <= AVI_CHUNK_HEADER + 1)
    listed = np.column_stack([starts, sizes, slots, flags & KEY, torn * INCOMPLETE])
    are_keys = np.isin(np.arange(len(demuxed.sizes)), demuxed.keys.packets)
    columns = demuxed.positions, demuxed.sizes, np.nan_to_num(demuxed.dts).astype(np.int64), are_keys
    unlisted = np.column_stack([*columns, demuxed.flags])[demuxed.positions > starts[-1]]
    return (
        Row(source.read(at, at + size), at, dts=slot, is_key=bool(is_key), flags=flags)
        for at, size, slot, is_key, flags in np.concatenate([listed, unlisted]).tolist()
    )
