"""How long a stream's last frame lasts, where its file says so.

Every other frame lasts until the next. If the file does not say, the last gets the usual step.
"""

from dataclasses import replace

import numpy as np

from videoarray._bitstream import matroska, mp4
from videoarray._io.source import Source
from videoarray._model.index import EDITED_OUT, STARTS_EDIT, Index

ANIMATIONS = ("gif", "apng", "webp_anim")  # each of their frames has a delay
JITTER = 1.5  # elsewhere, a duration within this factor of the usual step is rounding or a camera's jitter
AVI_CHUNK_HEADER_BYTES = 8  # four for its name, and four for its size
MOST_EMPTY_CHUNKS = 60_000
OPEN_ENDED_TICKS = 2**31 - 2  # an edit that is longer stands for "to the end"


def with_last_frame(source: Source, index: Index, track: mp4.Track, demuxed_seconds: float = 0) -> Index:
    """Put the last frame's stated length into the index's duration, if it is far from the usual step.

    `track` is the stream's, if the file is an MP4. `demuxed_seconds` is the length that the demuxer gave for
    the last frame.
    """
    header = index.header
    last_start = float(index.times[-1])
    usual_seconds = header.duration_seconds - last_start
    stated_seconds = _stated_seconds(source, index, track, demuxed_seconds)
    if last_start + stated_seconds <= last_start:  # it is not stated, or is lost in rounding
        return index
    tolerance = 1.001 if header.container in ANIMATIONS else JITTER
    if usual_seconds / tolerance <= stated_seconds <= usual_seconds * tolerance:
        return index
    return replace(index, header=replace(header, duration_seconds=last_start + stated_seconds))


def needs_demuxer(source: Source, index: Index) -> bool:
    """True if `with_last_frame` needs `demuxed_seconds` for this file."""
    header = index.header
    if header.container.startswith("matroska"):
        return _may_have_block_duration(source, index)
    is_fragmented = header.container.startswith("mov") and not header.frames_from_header
    return is_fragmented or header.container in ANIMATIONS


def _stated_seconds(source: Source, index: Index, track: mp4.Track, demuxed_seconds: float) -> float:
    """How long the file says that its last frame lasts. 0 if it does not say, or cannot be believed."""
    header = index.header
    if header.container in ANIMATIONS:
        return demuxed_seconds
    if header.cut_short or header.times_repaired or (index.packet_flags & STARTS_EDIT).any():
        return 0
    if header.container == "avi":
        return _avi_seconds(source, index)
    if header.container.startswith("matroska"):
        return demuxed_seconds if _may_have_block_duration(source, index) else 0
    if header.container.startswith("mov"):
        return _mp4_seconds(track, index) if header.frames_from_header else demuxed_seconds
    return 0


def _last_packet(index: Index) -> tuple[int, int]:
    """The position and the size of the last frame's packet."""
    packet = index.frame_packets[-1]
    return int(index.packet_positions[packet]), int(index.packet_sizes[packet])


def _may_have_block_duration(source: Source, index: Index) -> bool:
    """False if a Matroska file's last frame is a SimpleBlock, which cannot state a duration.

    For such a block the demuxer gives the track's default, which is only nominal.
    """
    return not index.header.by_position or not matroska.is_simple_block(source.read, *_last_packet(index))


def _mp4_seconds(track: mp4.Track, index: Index) -> float:
    """The length of an MP4's last frame, from its table of samples or else from its edit list.

    The result is 0 if unknown.
    """
    if (index.packet_flags[index.frame_packets[-1] :] & EDITED_OUT).any():
        return 0  # an edit list ends the movie before its last sample
    sample_seconds = track.last_sample_seconds()
    if sample_seconds is not None:
        return sample_seconds
    edits = [edit for edit in track.edits() if edit.start_seconds is not None]
    shown_seconds = sum(
        edit.seconds for edit in edits if edit.seconds < OPEN_ENDED_TICKS * edit.precision_seconds
    )
    # An edit list that ends early is a cut, which leaves the video's rate as it was.
    return max(shown_seconds, index.header.duration_seconds) - float(index.times[-1])


def _avi_seconds(source: Source, index: Index) -> float:
    """The length of an AVI's last frame if it is held for several time slots, and otherwise 0.

    An AVI holds a frame by following it with empty chunks, one for each further slot.
    """
    header = index.header
    if not header.by_position or header.frames_from_header <= len(index) or len(index) < 2:
        return 0
    position, size = _last_packet(index)
    chunk_name = source.read(position - AVI_CHUNK_HEADER_BYTES, position - 4)
    empty_chunk = chunk_name + bytes(4)
    next_chunk = position + size + size % 2  # chunks are padded to an even size
    if source.read(next_chunk, next_chunk + AVI_CHUNK_HEADER_BYTES) != empty_chunk:
        return 0
    following = source.read(next_chunk, next_chunk + AVI_CHUNK_HEADER_BYTES * MOST_EMPTY_CHUNKS)
    is_empty = np.frombuffer(following, "V8", len(following) // AVI_CHUNK_HEADER_BYTES) == np.void(
        empty_chunk
    )
    empty_count = int(np.append(is_empty, False).argmin())  # up to the first that is not
    slots_held = 1 + empty_count
    slots_before = header.frames_from_header - slots_held
    if slots_before <= 0:
        return 0
    seconds_before = header.start_seconds + float(index.times[-1])
    return slots_held * seconds_before / slots_before
