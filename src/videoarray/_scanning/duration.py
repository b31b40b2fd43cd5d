"""How long a stream's last frame lasts, where its file says so.

Every other frame lasts until the next. Without a word from the file, the last gets the usual step.
"""

from dataclasses import replace

import numpy as np

from videoarray._bitstream import matroska, mp4
from videoarray._io.source import Source
from videoarray._model.index import EDITED_OUT, STARTS_EDIT, Index

ANIMATIONS = ("gif", "apng", "webp_anim")  # each of their frames has a delay
JITTER = 1.5  # elsewhere, a duration within this factor of the usual step is rounding or a camera's jitter
AVI_CHUNK_BYTES, MOST_EMPTY_CHUNKS = 8, 60_000
OPEN_ENDED_TICKS = 2**31 - 2  # an edit that is longer stands for "to the end"
HEADER_READ_BYTES = 2**14  # a remote request goes on for this many, since the next box is near


def with_last_frame(source: Source, index: Index, demuxed_seconds: float = 0) -> Index:
    """The index with its true duration. `demuxed_seconds` is what the demuxer gave for the last frame."""
    header, last = index.header, float(index.times[-1])
    usual, own = header.duration_seconds - last, 0.0
    if header.container in ANIMATIONS:
        own = demuxed_seconds
    elif header.cut_short or header.times_repaired or (index.packet_flags & STARTS_EDIT).any():
        return index
    elif header.container == "avi":
        own = _avi_seconds(source, index)
    elif header.container.startswith("matroska"):
        own = demuxed_seconds if _may_have_block_duration(source, index) else 0
    elif header.container.startswith("mov"):
        own = _mp4_seconds(source, index) if header.frames_from_header else demuxed_seconds
    slack = 1.001 if header.container in ANIMATIONS else JITTER
    if last + own <= last or usual / slack <= own <= usual * slack:
        return index
    return replace(index, header=replace(header, duration_seconds=last + own))


def needs_demuxer(source: Source, index: Index) -> bool:
    """True if `with_last_frame` needs `demuxed_seconds` for this file."""
    header = index.header
    if header.container.startswith("matroska"):
        return _may_have_block_duration(source, index)
    is_fragmented = header.container.startswith("mov") and not header.frames_from_header
    return is_fragmented or header.container in ANIMATIONS


def _last_packet(index: Index) -> tuple[int, int]:
    packet = index.frame_packets[-1]
    return int(index.packet_positions[packet]), int(index.packet_sizes[packet])


def _may_have_block_duration(source: Source, index: Index) -> bool:
    """For a block without a duration the demuxer gives the track's default, which is only nominal."""
    return not index.header.by_position or not matroska.is_simple_block(source.read, *_last_packet(index))


def _mp4_seconds(source: Source, index: Index) -> float:
    if (index.packet_flags[index.frame_packets[-1] :] & EDITED_OUT).any():
        return 0  # an edit list ends the movie before its last sample
    header = index.header
    track = mp4.Track(lambda a, b: source.read(a, b, a + HEADER_READ_BYTES), source.size, header.stream_id)
    if (seconds := track.last_sample_seconds()) is not None:
        return seconds
    edits = [edit for edit in track.edits() if edit.start_seconds is not None]
    shown = sum(edit.seconds for edit in edits if edit.seconds < OPEN_ENDED_TICKS * edit.precision_seconds)
    # An edit list that ends early is a cut, which leaves the video's rate as it was.
    return max(shown, header.duration_seconds) - float(index.times[-1])


def _avi_seconds(source: Source, index: Index) -> float:
    """An AVI holds a frame by following it with empty chunks, one for each further slot."""
    header, (start, size) = index.header, _last_packet(index)
    if not header.by_position or header.frames_from_header <= len(index) or len(index) < 2:
        return 0
    empty, start = source.read(start - 8, start - 4) + bytes(4), start + size + size % 2
    if source.read(start, start + AVI_CHUNK_BYTES) != empty:
        return 0
    after = source.read(start, start + AVI_CHUNK_BYTES * MOST_EMPTY_CHUNKS)
    chunks = np.frombuffer(after, "V8", len(after) // AVI_CHUNK_BYTES)
    slots = 1 + int(np.append(chunks == np.void(empty), False).argmin())
    slots_before = header.frames_from_header - slots
    return slots * (header.start_seconds + float(index.times[-1])) / slots_before if slots_before > 0 else 0
