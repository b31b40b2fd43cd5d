"""Apply an MP4's edit list of several entries to the index of its unedited track.

Note [Edits]
    Each entry shows a range of the track, in any order and perhaps twice. FFmpeg would give one decoder
    the ranges' packets in a row, which breaks open GOPs and shifts times. Here each entry gets its own
    rows in the index, from a safe keyframe on, and that keyframe is flagged so that decoding starts afresh.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from videoarray._bitstream.mp4 import Edit
from videoarray._model.index import EDITED_OUT, STARTS_EDIT, UNDECODABLE, Floats, Header, Index, Ints

ROUNDING_SECONDS = 1e-9


class ShownRange(NamedTuple):
    """The frames of the track that one entry of the edit list shows, and when the movie shows them."""

    edit: Edit
    frames: range
    movie_times: Floats  # seconds from the start of the movie, for each frame
    movie_end_seconds: float  # when the last of them ends


def are_several(edits: list[Edit]) -> bool:
    """True if the list shows several ranges of the track.

    FFmpeg gets a single one right, even after a pause.
    """
    return sum(edit.start_seconds is not None for edit in edits) > 1


def shown_ranges(track: Index, edits: list[Edit]) -> Iterator[ShownRange]:
    """The range that each entry shows.

    Pauses, and entries that show no frame, only move the later ones on.
    """
    track_times = track.times + track.header.start_seconds
    track_end = track.header.start_seconds + track.header.duration_seconds
    half_frame_seconds = track.header.duration_seconds / len(track) / 2
    movie_start = 0.0  # of the current entry
    for edit in edits:
        track_start = edit.start_seconds
        if track_start is None:  # a pause
            movie_start += edit.seconds
            continue
        if edit.speed > 0:
            if not edit.seconds:  # that stands for "to the end"
                edit = edit._replace(seconds=max(0, track_end - track_start) / edit.speed)
            frames = _frames_played(track_times, edit, track_start, half_frame_seconds)
            times_in_edit = (track_times[frames.start : frames.stop] - track_start).clip(0) / edit.speed
            shown_seconds = min(edit.seconds, (track_end - track_start) / edit.speed)
        else:  # one frame is held
            held_frame = max(0, int(track_times.searchsorted(track_start + ROUNDING_SECONDS)) - 1)
            frames = range(held_frame, held_frame + 1)
            times_in_edit = np.zeros(1)
            shown_seconds = edit.seconds
        if frames and shown_seconds > 0:
            yield ShownRange(edit, frames, movie_start + times_in_edit, movie_start + shown_seconds)
        movie_start += edit.seconds


def _frames_played(track_times: Floats, edit: Edit, track_start: float, half_frame_seconds: float) -> range:
    """The frames that begin within the part of the track that an entry plays."""
    track_stop = track_start + edit.seconds * edit.speed
    # A length that was rounded up must not show the next frame for an instant.
    margin = max(0, min(edit.precision_seconds, half_frame_seconds) - 2 * ROUNDING_SECONDS)
    bounds = np.array([track_start, track_stop - margin]) - ROUNDING_SECONDS
    first, stop = track_times.searchsorted(bounds).tolist()
    return range(first, stop)


def movie_index(track: Index, ranges: list[ShownRange]) -> Index:
    """The index of the edited movie: the index of each range, one after another."""
    columns: dict[str, list[Any]] = {name: [] for name in track.arrays()}
    side_data = []
    packet_count = 0
    frame_count = 0
    for shown in ranges:
        part = _index_of_range(track, shown.edit, shown.frames)
        shifts = {"frame_packets": packet_count, "key_packets": packet_count, "keyframes": frame_count}
        for name, values in part.arrays().items():
            columns[name].append(values + shifts.get(name, 0))
        side_data += [[packet_count + packet, kind, data] for packet, kind, data in part.header.side_data]
        packet_count += len(part.packet_sizes)
        frame_count += len(part)
    start_seconds = float(ranges[0].movie_times[0])
    columns["times"] = [shown.movie_times - start_seconds for shown in ranges]
    header = replace(
        track.header,
        side_data=side_data,
        start_seconds=start_seconds,
        duration_seconds=float(ranges[-1].movie_end_seconds - start_seconds),
    )
    return Index(header, **{name: np.concatenate(parts) for name, parts in columns.items()})


def _index_of_range(track: Index, edit: Edit, frames: range) -> Index:
    """The part of the track's index that one entry needs, with packets and frames numbered from 0.

    Its times are still the whole track's.
    """
    start_key = int(track.safe_keys[track.safe_keyframes.searchsorted(frames.start, "right") - 1])
    later_keys = np.flatnonzero((track.keyframes > frames.start) & (track.keyframes < frames.stop))
    keys = np.append(start_key, later_keys)
    packets = _packets_listed(track, edit, frames, start_key)
    start_packet = int(track.key_packets[start_key])

    flags = _flags_hiding_others(track, packets, frames)
    flags[start_packet - packets.start] |= STARTS_EDIT
    return replace(
        track,
        header=replace(track.header, side_data=_side_data_from(track.header, start_packet, packets)),
        packet_positions=track.packet_positions[packets.start : packets.stop],
        packet_sizes=track.packet_sizes[packets.start : packets.stop],
        packet_flags=flags,
        frame_packets=track.frame_packets[frames.start : frames.stop] - packets.start,
        keyframes=(track.keyframes[keys] - frames.start).clip(0),
        key_packets=track.key_packets[keys] - packets.start,
        key_safe=track.key_safe[keys],
        key_preambles=track.key_preambles[keys],
    )


def _flags_hiding_others(track: Index, packets: range, frames: range) -> Ints:
    """The flags of these packets, with those that show other frames than `frames` marked as hidden.

    A hidden leading picture is `UNDECODABLE`, since the GOP before it may not be among the packets.
    """
    packet_frames = track.packet_frames[packets.start : packets.stop]
    is_hidden = (packet_frames >= 0) & ((packet_frames < frames.start) | (packet_frames >= frames.stop))
    latest_keys = (track.key_packets.searchsorted(np.arange(packets.start, packets.stop), "right") - 1).clip(
        0
    )
    is_leading = packet_frames < track.keyframes[latest_keys]
    flags = track.packet_flags[packets.start : packets.stop].copy()
    flags[is_hidden] |= np.where(is_leading, UNDECODABLE, EDITED_OUT)[is_hidden]
    return flags


def _side_data_from(header: Header, start_packet: int, packets: range) -> list[list[Any]]:
    """The side data for decoding `packets` from `start_packet` on, with the packets numbered from 0.

    The start packet gets all that is in force there, since the entry before may have left other values.
    """
    in_force = {}
    if any(kind == "new_extradata" for _, kind, _ in header.side_data):
        in_force["new_extradata"] = header.extradata
    in_force |= {kind: data for packet, kind, data in header.side_data if packet <= start_packet}
    side_data = [[start_packet - packets.start, kind, data] for kind, data in in_force.items()]
    for packet, kind, data in header.side_data:
        if start_packet < packet < packets.stop:
            side_data.append([packet - packets.start, kind, data])
    return side_data


def _packets_listed(track: Index, edit: Edit, frames: range, start_key: int) -> range:
    """The packets that an entry needs, and the spare ones that FFmpeg lists around them.

    Stores are matched by the numbers of the packets, so those stay FFmpeg's where it reads a file right.
    """
    # FFmpeg goes back a GOP if the entry starts a little before the keyframe that is its first frame.
    first_frame_seconds = track.times[frames.start] + track.header.start_seconds
    starts_early = first_frame_seconds > (edit.start_seconds or 0) + ROUNDING_SECONDS
    first_key = start_key
    if starts_early and track.keyframes[start_key] == frames.start:
        first_key = max(0, start_key - 1)

    # It goes on through the next keyframe, or with B-frames through the one after that.
    last_key = int(track.keyframes.searchsorted(frames.stop - 1))
    has_b_frames = (np.diff(track.frame_packets) < 0).any()
    if has_b_frames:
        last_key += 1
    listed_stop = (
        track.key_packets[last_key] + 1 if last_key < len(track.keyframes) else len(track.packet_sizes)
    )
    needed_stop = track.last_packets[frames.stop - 1] + 1
    return range(int(track.key_packets[first_key]), int(max(listed_stop, needed_stop)))
