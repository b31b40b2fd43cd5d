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
    """For each file that needs them: one of the rising `frames`, its origin, and spans of their packets.

    It is cheapest just after the frames were read, while their bytes are still in memory.
    """
    found = []
    for segment, numbers in reader.by_segment(frames):
        if are_needed(stream := reader.streams[segment]):
            own = shifted(numbers, -reader.starts[segment])
            packets: list[range] = []
            for start, stop in pairwise(split(own, stream.index.safe_keyframes).tolist()):
                run = _packets(stream, int(own[start]), int(own[stop - 1]))
                if packets and run.start <= packets[-1].stop and not stream.is_interleaved:
                    run = range(packets.pop().start, run.stop)
                packets.append(run)
            spans = [stream.source.span(*_bytes_of(stream, run)) for run in packets]
            found.append([int(numbers[0]), stream.source.content.origin, spans])
    return found


def match(reader: Reader, recorded: Iterable[Any]) -> bool:
    """True if the video has the bytes that the work came from. Only another origin is read."""
    spans: dict[int, list[Any]] = {}
    for frame, origin, own in recorded:
        if reader.streams[segment := reader.segment_of(frame)].source.content.origin != origin:
            spans.setdefault(segment, []).extend(own)
    return all(copies.has_checksums(reader.streams[segment].source, own) for segment, own in spans.items())


def may_cache(cache: FrameCache, stream: Stream, start: int, frames: Numbers) -> bool:
    """True if the GOP of ``frames[0]`` is the one that the cache holds, or is now recorded as that."""
    source, first = stream.source, int(frames[0]) - start
    origin = int(source.content.origin[:15], 16)

    def own() -> list[int]:
        begin, end = _bytes_of(stream, _packets(stream, first, stream.stop_frame(first) - 1))
        is_a_pass = frames[-1] - frames[0] + 1 == len(frames)
        reach = _bytes_of(stream, _packets(stream, *[int(frames[-1]) - start] * 2))[1] if is_a_pass else 0
        return [origin, *source.span(begin, end, reach)]

    if not (record := cache.gop_record(start + _keyframe(stream, first)[0], own)):
        return False
    if record[0] == origin or copies.has_checksums(source, [record[1:]]):
        return True
    message = f"{cache.place} holds frames of another version of {source.place}. Those are decoded again."
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return False


def _keyframe(stream: Stream, frame: int) -> tuple[int, int]:
    """The frame and the packet at which decoding starts."""
    index = stream.index
    at = index.safe_keyframes.searchsorted(frame, "right") - 1
    key = index.safe_keys[at] if at >= 0 else 0
    return int(index.keyframes[key]), int(index.key_packets[key])


def _packets(stream: Stream, first: int, last: int) -> range:
    return range(_keyframe(stream, first)[1], stream.after(int(stream.index.last_packets[last])))


def _bytes_of(stream: Stream, packets: range) -> tuple[int, int]:
    positions = stream.index.packet_positions[packets.start : packets.stop]
    return int(positions.min()), int(
        (positions + stream.index.packet_sizes[packets.start : packets.stop]).max()
    )
