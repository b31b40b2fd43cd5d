"""Apply an MP4's edit list of several entries to the index of its unedited track.

Note [Edits]
    Each entry shows a stretch of the track, in any order and perhaps twice. FFmpeg would give one decoder
    the stretches' packets in a row, which breaks open GOPs and shifts times. Here each entry gets its own
    rows in the index, from a safe keyframe on, and that keyframe is flagged so that decoding starts afresh.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from videoarray._bitstream.mp4 import Edit
from videoarray._model.index import EDITED_OUT, STARTS_EDIT, UNDECODABLE, Floats, Index

Stretch = tuple[Edit, range, Floats, float]  # an entry, its frames, their times in the movie, and its end
ROUNDING_SECONDS = 1e-9


def are_several(edits: list[Edit]) -> bool:
    """True if the list shows several stretches. FFmpeg gets a single one right, even after a pause."""
    return sum(edit.start_seconds is not None for edit in edits) > 1


def shown_stretches(track: Index, edits: list[Edit]) -> Iterator[Stretch]:
    """The stretch of each entry that shows any frame."""
    times = track.times + track.header.start_seconds
    end_of_track = track.header.start_seconds + track.header.duration_seconds
    half_frame, offset = track.header.duration_seconds / len(track) / 2, 0.0
    for edit in edits:
        if (start := edit.start_seconds) is not None:
            if edit.speed > 0:
                edit = edit._replace(seconds=edit.seconds or max(0, end_of_track - start) / edit.speed)
                end = start + edit.seconds * edit.speed
                # A length that was rounded up must not show the next frame for an instant.
                sliver = max(0, min(edit.precision_seconds, half_frame) - 2 * ROUNDING_SECONDS)
                first, stop = times.searchsorted(np.array([start, end - sliver]) - ROUNDING_SECONDS).tolist()
                own = (times[first:stop] - start).clip(0) / edit.speed
                length = min(edit.seconds, (end_of_track - start) / edit.speed)
            else:  # one frame is held
                stop = max(1, int(times.searchsorted(start + ROUNDING_SECONDS)))
                first, own, length = stop - 1, np.zeros(1), edit.seconds
            if first < stop and length > 0:
                yield edit, range(first, stop), offset + own, offset + length
        offset += edit.seconds


def edited(track: Index, stretches: list[Stretch]) -> Index:
    """The index of the movie."""
    columns: dict[str, list[Any]] = {name: [] for name in track.arrays()}
    side_data, packets, count = [], 0, 0
    for edit, frames, *_ in stretches:
        part = _rows(track, edit, frames)
        shifts = {"frame_packets": packets, "key_packets": packets, "keyframes": count}
        for name, values in part.arrays().items():
            columns[name].append(values + shifts.get(name, 0))
        side_data += [[packet + packets, *rest] for packet, *rest in part.header.side_data]
        packets, count = packets + len(part.packet_sizes), count + len(part)
    start = float(stretches[0][2][0])
    columns["times"] = [times - start for _, _, times, _ in stretches]
    duration = float(stretches[-1][3] - start)
    header = replace(track.header, side_data=side_data, start_seconds=start, duration_seconds=duration)
    return Index(header, **{name: np.concatenate(parts) for name, parts in columns.items()})


def _rows(track: Index, edit: Edit, frames: range) -> Index:
    """One entry's part of the index, numbered from 0."""
    key = int(track.safe_keys[track.safe_keyframes.searchsorted(frames.start, "right") - 1])
    keys = np.append(key, np.flatnonzero((track.keyframes > frames.start) & (track.keyframes < frames.stop)))
    first, stop = _packets_listed(track, edit, frames, key)

    shown = track.packet_frames[first:stop]
    flags = track.packet_flags[first:stop].copy()
    is_hidden = (shown >= 0) & ((shown < frames.start) | (shown >= frames.stop))
    latest_keys = (track.key_packets.searchsorted(np.arange(first, stop), "right") - 1).clip(0)
    flags[is_hidden] |= np.where(shown < track.keyframes[latest_keys], UNDECODABLE, EDITED_OUT)[is_hidden]
    flags[track.key_packets[key] - first] |= STARTS_EDIT

    header, start = track.header, int(track.key_packets[key])
    changes = any(kind == "new_extradata" for _, kind, _ in header.side_data)
    in_force = {"new_extradata": header.extradata} if changes else {}
    in_force |= {kind: data for packet, kind, data in header.side_data if packet <= start}
    side_data = [[start - first, *item] for item in in_force.items()]
    side_data += [[packet - first, *rest] for packet, *rest in header.side_data if start < packet < stop]
    return replace(
        track,
        header=replace(header, side_data=side_data),
        packet_positions=track.packet_positions[first:stop],
        packet_sizes=track.packet_sizes[first:stop],
        packet_flags=flags,
        frame_packets=track.frame_packets[frames.start : frames.stop] - first,
        keyframes=(track.keyframes[keys] - frames.start).clip(0),
        key_packets=track.key_packets[keys] - first,
        key_safe=track.key_safe[keys],
        key_preambles=track.key_preambles[keys],
    )


def _packets_listed(track: Index, edit: Edit, frames: range, key: int) -> tuple[int, int]:
    """The packets that an entry needs, and the spare ones that FFmpeg lists around them.

    Stores are matched by the numbers of the packets, so those stay FFmpeg's where it reads a file right.
    """
    first_seconds = track.times[frames.start] + track.header.start_seconds
    starts_early = first_seconds > (edit.start_seconds or 0) + ROUNDING_SECONDS
    before = max(0, key - int(starts_early and track.keyframes[key] == frames.start))
    reorders = bool((np.diff(track.frame_packets) < 0).any())
    after = int(track.keyframes.searchsorted(frames.stop - 1)) + reorders
    stop = track.key_packets[after] + 1 if after < len(track.keyframes) else len(track.packet_sizes)
    return int(track.key_packets[before]), int(max(stop, track.last_packets[frames.stop - 1] + 1))
