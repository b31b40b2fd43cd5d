"""Checksums of the packets that stored work came from, where the index has none: see Note [Copies]."""

import warnings
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from videoarray._decoding.stream import Stream
from videoarray._planning.runs import split
from videoarray._planning.selecting import Numbers, shifted
from videoarray._reading.frame_reader import Reader
from videoarray._stores import copies
from videoarray._stores.frame_cache import FrameCache


def are_needed(stream: Stream) -> bool:
    """True if the checksums in the file's index leave its packets out."""
    return stream.index.header.by_position and not stream.source.checksums.is_whole


def checksums_of(reader: Reader, frames: Numbers) -> list[Any]:
    """Compute checksums of the packets that rising `frames` are decoded from, to be stored with results.

    Each file that needs them gets a list: its first frame among `frames`, its origin, and the spans (ranges
    of bytes with their checksums). It is cheapest just after the frames were read, while their bytes are
    still in memory.
    """
    records = []
    for segment, segment_frames in reader.by_segment(frames):
        stream = reader.streams[segment]
        if not are_needed(stream):
            continue
        packet_ranges = _packet_ranges(stream, shifted(segment_frames, -reader.starts[segment]))
        spans = [stream.source.span(*_byte_range(stream, packets)) for packets in packet_ranges]
        records.append([int(segment_frames[0]), stream.source.content.origin, spans])
    return records


def _packet_ranges(stream: Stream, frames: Numbers) -> list[range]:
    """The packets that rising `frames` of a stream need: a range for each GOP, joined where they touch.

    They are not joined where pages of other planes lie between them.
    """
    packet_ranges: list[range] = []
    for start, stop in pairwise(split(frames, stream.index.safe_keyframes).tolist()):
        packets = _packets_for(stream, int(frames[start]), int(frames[stop - 1]))
        if packet_ranges and packets.start <= packet_ranges[-1].stop and not stream.is_interleaved:
            packet_ranges[-1] = range(packet_ranges[-1].start, packets.stop)
        else:
            packet_ranges.append(packets)
    return packet_ranges


def match(reader: Reader, recorded: Iterable[Any]) -> bool:
    """True if the video has the bytes that `checksums_of` recorded.

    A file with the recorded origin is the very same one, so only copies are read.
    """
    spans_by_segment: dict[int, list[Any]] = {}
    for frame, origin, spans in recorded:
        segment = reader.segment_of(frame)
        if reader.streams[segment].source.content.origin != origin:
            spans_by_segment.setdefault(segment, []).extend(spans)
    return all(
        copies.has_checksums(reader.streams[segment].source, spans)
        for segment, spans in spans_by_segment.items()
    )


def may_cache(cache: FrameCache, stream: Stream, start: int, frames: Numbers) -> bool:
    """True if the frame cache may be read and written for the GOP of ``frames[0]``.

    The cache records the checksum of each GOP when it first meets it. If this file has other bytes there, it
    is another version, and this warns. `start` is the video's number for the stream's first frame.
    """
    source = stream.source
    first_frame = int(frames[0]) - start
    origin = int(source.content.origin[:15], 16)  # as much of it as fits in an int64

    def make_record() -> list[int]:
        gop_packets = _packets_for(stream, first_frame, stream.stop_frame(first_frame) - 1)
        start_byte, stop_byte = _byte_range(stream, gop_packets)
        read_ahead_byte = 0
        are_consecutive = frames[-1] - frames[0] + 1 == len(frames)
        if are_consecutive:  # the later GOPs will be read too, so one request may fetch them all
            last_frame = int(frames[-1]) - start
            _, read_ahead_byte = _byte_range(stream, _packets_for(stream, last_frame, last_frame))
        return [origin, *source.span(start_byte, stop_byte, read_ahead_byte)]

    keyframe, _ = _starting_point(stream, first_frame)
    record = cache.gop_record(start + keyframe, make_record)
    if not record:
        return False
    recorded_origin, recorded_span = record[0], record[1:]
    if recorded_origin == origin or copies.has_checksums(source, [recorded_span]):
        return True
    message = f"{cache.place} holds frames of another version of {source.place}. Those are decoded again."
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return False


def _starting_point(stream: Stream, frame: int) -> tuple[int, int]:
    """The last safe keyframe at or before `frame`, or else the first keyframe: its frame and its packet."""
    index = stream.index
    position = index.safe_keyframes.searchsorted(frame, "right") - 1
    key = index.safe_keys[position] if position >= 0 else 0
    return int(index.keyframes[key]), int(index.key_packets[key])


def _packets_for(stream: Stream, first_frame: int, last_frame: int) -> range:
    """The packets that must be decoded to give the frames from `first_frame` through `last_frame`."""
    _, first_packet = _starting_point(stream, first_frame)
    last_packet = int(stream.index.last_packets[last_frame])
    return range(first_packet, stream.after(last_packet))


def _byte_range(stream: Stream, packets: range) -> tuple[int, int]:
    """The start and the stop of the bytes of the file in which these packets lie."""
    positions = stream.index.packet_positions[packets.start : packets.stop]
    sizes = stream.index.packet_sizes[packets.start : packets.stop]
    return int(positions.min()), int((positions + sizes).max())
