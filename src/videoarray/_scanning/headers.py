"""Packet tables from what a container lists in its header, without demuxing the file."""

from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from videoarray._bitstream import mp4
from videoarray._bitstream.hevc import TAIL_BYTES, Hevc
from videoarray._bitstream.mpeg import NOT_CODED_BYTES, Mpeg4
from videoarray._bitstream.syntax import Syntax
from videoarray._io.source import Source
from videoarray._model.index import EDITED_OUT, INCOMPLETE, Ints
from videoarray._runtime.limits import limit
from videoarray._scanning.table import DemuxedPacket, KeyPackets, PacketTable

# FFmpeg's flags on an index entry.
KEY = 1
DISCARD = 2

PEEK_BYTES = 4096  # x265 can put 2.5 kB of its settings before each keyframe's slices
AVI_CHUNK_HEADER_BYTES = 8  # four for its name, and four for its size
BATCH_ENTRIES = 1024


class HeaderEntries(NamedTuple):
    """The packets that the demuxer knows of without reading them, as parallel arrays."""

    positions: Ints
    sizes: Ints
    dts: Ints
    flags: Ints  # KEY and DISCARD


def entries_of(stream: Any) -> HeaderEntries:
    """Copy FFmpeg's index entries for PyAV's `stream`, but for those that have no bytes."""
    entries = stream.index_entries
    columns = np.empty((4, len(entries)), np.int64)
    for start in range(0, len(entries), BATCH_ENTRIES):
        batch = entries[start : start + BATCH_ENTRIES]
        part = HeaderEntries(*columns[:, start : start + BATCH_ENTRIES])
        part.positions[:] = array("q", [entry.pos for entry in batch])
        part.sizes[:] = array("q", [entry.size for entry in batch])
        part.dts[:] = array("q", [entry.timestamp for entry in batch])
        part.flags[:] = array("q", [entry.flags for entry in batch])
    all_entries = HeaderEntries(*columns)
    has_bytes = all_entries.sizes > 0
    if has_bytes.all():
        return all_entries
    return HeaderEntries(*(column[has_bytes] for column in all_entries))


def mp4_table(
    source: Source, track: mp4.Track, stream: Any, demuxed: PacketTable, syntax: Syntax
) -> PacketTable | None:
    """The table of an MP4's packets from its header alone, or None if they must be read after all.

    They must if the file is not whole, if a packet may give no picture, or if the header disagrees with the
    first few packets, which are those in `demuxed`. `syntax` must not have seen any packet yet.
    """
    positions, sizes, dts, entry_flags = entries_of(stream)
    demuxed_count = len(demuxed.sizes)
    if not demuxed.by_position or len(sizes) < demuxed_count:
        return None
    if positions.min() < 0 or (positions + sizes).max() > source.size:
        return None
    if isinstance(syntax, Mpeg4) and sizes.min() <= NOT_CODED_BYTES:
        return None
    pts_offsets = track.composition_offsets(positions, limit("max-frames"))
    if pts_offsets is None:
        return None
    demuxer_shift = demuxed.pts[0] - dts[0] - pts_offsets[0]
    pts = dts + pts_offsets + demuxer_shift
    key_packets = np.flatnonzero(entry_flags & KEY)
    flags = np.where(entry_flags & DISCARD, EDITED_OUT, 0)

    listed_and_demuxed = [
        (positions, demuxed.positions),
        (sizes, demuxed.sizes),
        (pts, demuxed.pts),
        (flags, demuxed.flags),
    ]
    if not all(np.array_equal(listed[:demuxed_count], actual) for listed, actual in listed_and_demuxed):
        return None
    if not demuxed.keys.packets or key_packets[key_packets < demuxed_count].tolist() != demuxed.keys.packets:
        return None
    if pts_offsets.any() and may_lose_pictures(source, positions, sizes, key_packets, syntax):
        return None
    return PacketTable(
        positions,
        sizes,
        pts,
        dts.astype(float),
        flags,
        checksums=sizes[:0],
        keys=_inspect_keys(source, positions, sizes, key_packets, syntax),
        side_data=demuxed.side_data,
    )


def may_lose_pictures(
    source: Source, positions: Ints, sizes: Ints, key_packets: Ints, syntax: Syntax
) -> bool:
    """True if an HEVC decoder may give fewer pictures than there are packets.

    It may if a sequence ends before a keyframe, or if a keyframe discards the pictures that wait to be shown.
    """
    if not isinstance(syntax, Hevc):
        return False
    if sizes.min() <= NOT_CODED_BYTES:  # such a packet has no room for a picture
        return True
    later_keys = key_packets[key_packets > 0]
    ends_before_keys = (positions + sizes)[later_keys - 1].tolist()
    tails = source.read_each((end - TAIL_BYTES, end) for end in ends_before_keys)
    if any(map(syntax.ends_sequence, tails)):
        return True
    beginnings = _read_beginnings(source, positions, sizes, later_keys, syntax)
    return any(syntax.discards_pictures(beginning, False) for beginning in beginnings)


def _read_beginnings(
    source: Source, positions: Ints, sizes: Ints, packets: Ints, syntax: Syntax
) -> Iterator[bytes]:
    """Read enough of each packet to reach its picture's header: a few kilobytes, or else all of it."""
    ranges = list(zip(positions[packets].tolist(), (positions + sizes)[packets].tolist(), strict=True))
    peeks = source.read_each((start, min(stop, start + PEEK_BYTES)) for start, stop in ranges)
    for (start, stop), peek in zip(ranges, peeks, strict=True):
        has_header = syntax.starts_cleanly(peek) is not None
        yield peek if has_header else source.read(start, stop)


def _inspect_keys(
    source: Source, positions: Ints, sizes: Ints, key_packets: Ints, syntax: Syntax
) -> KeyPackets:
    """Read the start of each keyframe, for its parameter sets and to learn whether it is safe.

    Of a remote file only two are read, unless they carry parameter sets or one is unsafe. None is read for a
    codec that has no parameter sets.
    """
    keys = KeyPackets()

    def inspect(packets: Ints) -> None:
        beginnings = _read_beginnings(source, positions, sizes, packets, syntax)
        for number, beginning in zip(packets.tolist(), beginnings, strict=True):
            syntax.note_headers(beginning)
            keys.add(number, beginning, syntax)

    if syntax.has_preambles:
        inspect(key_packets[:2])
        if source.place.local or syntax.has_parameters_in_band or False in keys.clean:
            inspect(key_packets[2:])
    unread = key_packets[len(keys.packets) :].tolist()
    keys.inspected = not (unread and syntax.has_preambles)
    keys.packets += unread
    keys.clean += [None] * len(unread)
    keys.preambles += [syntax.preamble()] * len(unread)
    return keys


def avi_packets(
    source: Source, entries: HeaderEntries, demuxed: PacketTable
) -> Iterator[DemuxedPacket] | None:
    """Read an AVI's packets by the file's own index, if the demuxer lost some to a hole.

    The result is None if it lost none. The lost packets then keep their numbers, and are flagged as
    incomplete if the hole reaches into them.
    """
    is_in_file = entries.positions + AVI_CHUNK_HEADER_BYTES + entries.sizes <= source.size
    chunk_positions, sizes, slots, entry_flags = (column[is_in_file] for column in entries)
    starts = chunk_positions + AVI_CHUNK_HEADER_BYTES
    was_demuxed = np.isin(starts, demuxed.positions)
    lost_some = was_demuxed.any() and not was_demuxed.all()
    if not demuxed.by_position or not lost_some or (np.diff(starts) <= 0).any():
        return None

    # A chunk that the demuxer lost is still whole if its header has the size that the index gives.
    is_torn = np.zeros(len(starts), bool)
    lost_chunks = zip(starts[~was_demuxed].tolist(), sizes[~was_demuxed].tolist(), strict=True)
    is_torn[~was_demuxed] = [
        source.read(start - 4, start) != size.to_bytes(4, "little") for start, size in lost_chunks
    ]
    # A hole that took a chunk's header reaches into that chunk, and into one that ends just before it.
    touches_next = np.diff(starts) - sizes[:-1] <= AVI_CHUNK_HEADER_BYTES + 1
    is_torn[:-1] |= is_torn[1:] & touches_next
    listed_rows = np.column_stack([starts, sizes, slots, entry_flags & KEY, is_torn * INCOMPLETE])

    # The demuxer may have found more packets after the last that the index lists.
    demuxed_slots = np.nan_to_num(demuxed.dts).astype(np.int64)
    demuxed_is_key = np.isin(np.arange(len(demuxed.sizes)), demuxed.keys.packets)
    demuxed_rows = np.column_stack(
        [demuxed.positions, demuxed.sizes, demuxed_slots, demuxed_is_key, demuxed.flags]
    )
    rows = np.concatenate([listed_rows, demuxed_rows[demuxed.positions > starts[-1]]])
    return (
        DemuxedPacket(source.read(start, start + size), start, dts=slot, is_key=bool(is_key), flags=flags)
        for start, size, slot, is_key, flags in rows.tolist()
    )
