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


def report_of(video: Video, status: Ints) -> Report:
    """`status` is each frame's, from a pass over them all."""
    damaged, missing = np.flatnonzero(status != GOOD), np.flatnonzero(status == MISSING)
    faults = [f"Damage in {frame_ranges(damaged)}: those pixels can't be trusted."] if len(damaged) else []
    faults += [f"No picture at all for {frame_ranges(missing)}."] if len(missing) else []
    faults += video.losses
    notes = video.mendings + ([_gaps_note(video)] if len(video.gaps) else [])
    for stream, start in zip(video.streams, video.starts, strict=True):
        prefix = f"{printable(stream.source.place.basename)}: " if len(video.streams) > 1 else ""
        faults += [prefix + fault for fault in _faults(stream.index, start)]
        notes += [prefix + note for note in _notes(stream, start, own_times=video.options.timestamps is None)]
    return Report(not faults, damaged, missing, video.gaps.copy(), (*faults, *notes))


def file_faults(video: Video) -> list[list[str]]:
    return [[]] * len(video) if video.is_series else [list(_faults(index, 0)) for index in video.indexes]


def warn_of_losses(video: Video) -> None:
    for note in (*video.losses, *video.mendings):
        policy.warn(f"{video.name}: {note}")
    for place, index in zip(video.places, video.indexes, strict=False):
        if index.header.cut_short:
            policy.warn(f"{place}: {_cut_short_note(index)}")


def _cut_short_note(index: Index) -> str:
    claimed = index.header.frames_from_header
    of_claimed = f" of {claimed}" if claimed > len(index) else ""
    return f"the file is cut short, shorter than its header claims: {len(index)}{of_claimed} frames play."


def _gaps_note(video: Video) -> str:
    steps = np.diff(video.times)
    dropped = int((np.round(steps[video.gaps - 1] / np.median(steps)) - 1).clip(max=2**40).sum())
    return f"Gaps in time before {frame_ranges(video.gaps)}: about {dropped} dropped, or the rate varies."


def _faults(index: Index, start: int) -> Iterator[str]:
    """Losses that no frame's status shows."""
    if index.header.cut_short:
        note = _cut_short_note(index)
        yield note[0].upper() + note[1:]
    if len(holes := np.flatnonzero(index.packet_flags & FOLLOWS_HOLE)):
        after = np.minimum(index.last_packets.searchsorted(holes), len(index) - 1) + start
        yield f"A hole in the file lost frames near {frame_ranges(after)}; it doesn't say how many."


def _notes(stream: Stream, start: int, own_times: bool) -> Iterator[str]:
    """What is odd about a file, but harms no frame."""
    index, header = stream.index, stream.index.header
    if header.frames_from_header not in (0, len(index)) and not header.cut_short:
        why = " (an edit list hides some)" if (index.packet_flags & EDITED_OUT).any() else ""
        yield f"The header counts {header.frames_from_header} frames, but {len(index)} play{why}."
    if header.times_repaired and own_times:
        made_up = "The images have no times, so a rate was made up. Pass timestamps= for the real ones."
        yield (
            made_up
            if header.is_of_images
            else "Timestamps are missing, repeat or restart, and were repaired."
        )
    if unsafe := sorted({*np.flatnonzero(index.key_safe == 0).tolist(), *stream.distrusted}):
        named = frame_ranges(index.keyframes[unsafe] + start)
        yield f"Unsafe keyframes at {named}: reads start earlier, so jumps are slower."
