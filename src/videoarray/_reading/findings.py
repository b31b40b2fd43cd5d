"""What a check of a video found, in numbers and in words."""

from collections.abc import Iterator

import numpy as np

from videoarray._decoding.stream import Stream
from videoarray._model.facts import Report
from videoarray._model.index import EDITED_OUT, FOLLOWS_HOLE, Index, Ints
from videoarray._model.status import GOOD, MISSING
from videoarray._model.wording import frame_ranges, printable
from videoarray._reading import policy
from videoarray._reading.opened_video import Video


def report_of(video: Video, statuses: Ints) -> Report:
    """Make the report of `check` from each frame's status and from what the indexes show.

    Faults make the video count as damaged. Notes only tell of what is odd.
    """
    damaged = np.flatnonzero(statuses != GOOD)
    missing = np.flatnonzero(statuses == MISSING)
    faults = []
    if len(damaged):
        faults.append(f"Damage in {frame_ranges(damaged)}: those pixels can't be trusted.")
    if len(missing):
        faults.append(f"No picture at all for {frame_ranges(missing)}.")
    faults += video.losses

    notes = list(video.repairs)
    if len(video.gaps):
        notes.append(_gaps_note(video))

    uses_file_times = video.options.timestamps is None
    for stream, start in zip(video.streams, video.starts, strict=True):
        prefix = f"{printable(stream.source.place.basename)}: " if len(video.streams) > 1 else ""
        faults += [prefix + fault for fault in _faults(stream.index, start)]
        notes += [prefix + note for note in _notes(stream, start, uses_file_times)]
    return Report(not faults, damaged, missing, video.gaps.copy(), (*faults, *notes))


def file_faults(video: Video) -> list[list[str]]:
    """For each file, sentences on the losses that its index shows. An image of a series has none."""
    if video.is_series:
        return [[]] * len(video)
    return [list(_faults(index, 0)) for index in video.indexes]


def warn_of_losses(video: Video) -> None:
    """Warn of what was left out or mended in opening the video, and of each file that is cut short."""
    for note in (*video.losses, *video.repairs):
        policy.warn(f"{video.name}: {note}")
    for place, index in zip(video.places, video.indexes, strict=False):
        if index.header.cut_short:
            policy.warn(f"{place}: {_cut_short_note(index)}")


def _cut_short_note(index: Index) -> str:
    claimed = index.header.frames_from_header
    of_claimed = f" of {claimed}" if claimed > len(index) else ""
    return f"the file is cut short, shorter than its header claims: {len(index)}{of_claimed} frames play."


def _gaps_note(video: Video) -> str:
    """Say where the times have gaps, and about how many frames at the usual rate would fill them."""
    steps = np.diff(video.times)
    gaps_in_usual_steps = np.round(steps[video.gaps - 1] / np.median(steps))
    dropped = int((gaps_in_usual_steps - 1).clip(max=2**40).sum())
    return f"Gaps in time before {frame_ranges(video.gaps)}: about {dropped} dropped, or the rate varies."


def _faults(index: Index, start: int) -> Iterator[str]:
    """Yield a sentence for each loss that no frame's status shows. The file begins at frame `start`."""
    if index.header.cut_short:
        note = _cut_short_note(index)
        yield note[0].upper() + note[1:]
    packets_after_holes = np.flatnonzero(index.packet_flags & FOLLOWS_HOLE)
    if len(packets_after_holes):
        next_frames = index.last_packets.searchsorted(packets_after_holes)
        nearby_frames = np.minimum(next_frames, len(index) - 1) + start
        yield f"A hole in the file lost frames near {frame_ranges(nearby_frames)}; it doesn't say how many."


def _notes(stream: Stream, start: int, uses_file_times: bool) -> Iterator[str]:
    """Yield a sentence for each thing that is odd about a file, but harms no frame."""
    index = stream.index
    header = index.header
    if header.frames_from_header not in (0, len(index)) and not header.cut_short:
        reason = " (an edit list hides some)" if (index.packet_flags & EDITED_OUT).any() else ""
        yield f"The header counts {header.frames_from_header} frames, but {len(index)} play{reason}."
    if header.times_repaired and uses_file_times:
        if header.is_of_images:
            yield "The images have no times, so a rate was made up. Pass timestamps= for the real ones."
        else:
            yield "Timestamps are missing, repeat or restart, and were repaired."
    unsafe_by_scan = np.flatnonzero(index.key_safe == 0).tolist()
    unsafe_keys = sorted({*unsafe_by_scan, *stream.distrusted})
    if unsafe_keys:
        unsafe_frames = frame_ranges(index.keyframes[unsafe_keys] + start)
        yield f"Unsafe keyframes at {unsafe_frames}: reads start earlier, so jumps are slower."
