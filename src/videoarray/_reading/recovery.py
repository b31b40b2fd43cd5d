"""What ``recover=True`` leaves out or mends in a recording that ended badly. Only its end is ever dropped."""

from collections.abc import Sequence

import numpy as np

from videoarray._decoding.stream import Stream
from videoarray._io import series
from videoarray._model.errors import VideoError
from videoarray._model.index import Floats
from videoarray._model.wording import frame_ranges


def readable_segments(
    outcomes: Sequence[Stream | VideoError], recover: bool
) -> tuple[list[Stream], list[str]]:
    """Return the segments that could be opened, and a sentence for each that is left out.

    `outcomes` has a stream or an error for each segment. Raises unless `recover` is set and all the errors
    come after all the streams.
    """
    streams = [outcome for outcome in outcomes if isinstance(outcome, Stream)]
    errors = [outcome for outcome in outcomes if isinstance(outcome, VideoError)]
    if not errors:
        return streams, []
    if not streams:
        raise errors[0]
    if streams != list(outcomes[: len(streams)]):
        raise VideoError(
            f"{errors[0]} Readable segments follow it, so recover=True cannot leave it out: their frames "
            "would shift. Open the segments before it and after it apart."
        )
    if not recover:
        raise VideoError(f"{errors[0]} It is at the end of the recording: pass recover=True to leave it out.")
    return streams, [f"Left out an unreadable segment at the end: {error}" for error in errors]


def match_timestamps(
    timestamps: Floats, streams: Sequence[Stream], name: str, recover: bool
) -> tuple[Floats, list[str], bool]:
    """Pair the user's timestamps with the frames. With `recover`, drop the surplus of either at the end.

    Returns one time for each frame that is kept, a sentence for each change, and True if repeated times were
    spread apart.
    """
    finite_times = timestamps[np.isfinite(timestamps)]
    frame_count = sum(len(stream.index) for stream in streams)
    notes = []
    if len(timestamps) != frame_count or len(finite_times) != frame_count:
        _check_recoverable(streams, len(finite_times), frame_count, name, recover)
        if len(finite_times) < frame_count:
            untimed_frames = frame_ranges(range(len(finite_times), frame_count))
            notes.append(f"Left out {untimed_frames} at the end, for lack of timestamps.")
        else:
            surplus = len(timestamps) - frame_count
            notes.append(f"Left out the last {surplus} of {len(timestamps)} timestamps, for lack of frames.")

    times = _spread_repeats(finite_times)[:frame_count]
    moved_frames = np.flatnonzero(times != finite_times[:frame_count])
    if len(moved_frames):
        notes.append(
            f"The timestamps of {frame_ranges(moved_frames)} repeated the one before, and were spread."
        )
    return times, notes, len(moved_frames) > 0


def _check_recoverable(
    streams: Sequence[Stream], time_count: int, frame_count: int, name: str, recover: bool
) -> None:
    """Raise ValueError for unequal numbers of timestamps and frames, unless the surplus may be dropped."""
    problem = f"{name}: there are {time_count} timestamps for {frame_count} frames"
    earlier_loss = _sign_of_earlier_loss(streams, time_count - frame_count)
    if earlier_loss:
        raise ValueError(
            f"{problem}, and {earlier_loss}, so recover=True cannot tell which belong together. Pass the "
            "timestamps of just the frames that are there."
        )
    if not recover or not time_count:
        raise ValueError(
            f"{problem}. If the recording ended badly, pass recover=True to leave out the surplus at the end."
        )


def _sign_of_earlier_loss(streams: Sequence[Stream], surplus: int) -> str | None:
    """Describe a sign that frames were lost before the last segment, or return None if there is none.

    `surplus` is how many timestamps have no frame.
    """
    lengths = [len(stream.index) for stream in streams]
    full_length = max(lengths)
    is_full_length_known = lengths.count(full_length) > 1
    for stream, length in zip(streams[:-1], lengths, strict=False):
        if stream.index.header.cut_short:
            return f"{stream.source.place} is cut short"
        if is_full_length_known and 0 < full_length - length <= surplus:
            return f"{stream.source.place} has {length} frames where others have {full_length}"

    could_fill_a_file = len(streams) > 1 and surplus >= min(lengths[:-1])
    if could_fill_a_file:
        name_before_gap = series.missing_after([str(stream.source.place) for stream in streams])
        if name_before_gap:
            return f"a file seems to be missing after {name_before_gap}"
    return None


def _spread_repeats(times: Floats) -> Floats:
    """Spread each group of equal times evenly up to the next time, in steps no longer than the usual one."""
    distinct_times, group_starts, group_sizes = np.unique(times, return_index=True, return_counts=True)
    if len(distinct_times) == len(times):
        return times
    if len(distinct_times) == 1:
        raise ValueError("all timestamps are equal, so there is no rate to spread them by")
    group_steps = np.diff(distinct_times, append=np.inf) / group_sizes
    group_steps = np.minimum(group_steps, np.median(group_steps[:-1]))
    positions_in_group = np.arange(len(times)) - np.repeat(group_starts, group_sizes)
    spread_times: Floats = times + positions_in_group * np.repeat(group_steps, group_sizes)
    return spread_times
