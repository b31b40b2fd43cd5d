"""What a check of a video found, in numbers and in words."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from videoarray._model.index import EDITED_OUT, FOLLOWS_HOLE, Ints
from videoarray._model.status import GOOD, MISSING
from videoarray._model.wording import frame_ranges, printable
from videoarray._reading.opened_video import Video, cut_short_note
from videoarray._reading.segment import Segment


@dataclass(frozen=True, eq=False)
class Report:
    """What `VideoArray.check` found.

    Attributes
    ----------
    ok : bool
        No frame is damaged or lost, and no file is cut short. Gaps in time alone leave it True.
    damaged : ndarray of int
        All frames whose pixels can't be trusted.
    missing : ndarray of int
        Those of them with no picture at all.
    gaps : ndarray of int
        The frames that follow a gap in time.
    findings : tuple of str
        All this, and what else is odd about the file, in plain words.
    """

    ok: bool
    damaged: Ints
    missing: Ints
    gaps: Ints
    findings: tuple[str, ...]

    def __str__(self) -> str:
        return "\n  ".join(["sound" if self.ok else "damaged", *self.findings])

    __repr__ = __str__


def report_of(video: Video, status: Ints) -> Report:
    """`status` is each frame's, from a pass over them all."""
    damaged, missing = np.flatnonzero(status != GOOD), np.flatnonzero(status == MISSING)
    faults = [f"Damage in {frame_ranges(damaged)}: those pixels can't be trusted."] if len(damaged) else []
    faults += [f"No picture at all for {frame_ranges(missing)}."] if len(missing) else []
    notes = [_gaps_note(video)] if len(video.gaps) else []
    segments = video.reader.segments
    for segment in segments:
        prefix = f"{printable(segment.source.place.basename)}: " if len(segments) > 1 else ""
        faults += [prefix + fault for fault in _faults(segment)]
        notes += [prefix + note for note in _notes(segment, own_times=video.options.timestamps is None)]
    return Report(not faults, damaged, missing, video.gaps.copy(), (*faults, *notes))


def _gaps_note(video: Video) -> str:
    steps = np.diff(video.times)
    dropped = int((np.round(steps[video.gaps - 1] / np.median(steps)) - 1).clip(max=2**40).sum())
    return f"Gaps in time before {frame_ranges(video.gaps)}: about {dropped} dropped, or the rate varies."


def _faults(segment: Segment) -> Iterator[str]:
    """Losses that no frame's status shows."""
    index = segment.stream.index
    if index.header.cut_short:
        note = cut_short_note(index)
        yield note[0].upper() + note[1:]
    if len(holes := np.flatnonzero(index.packet_flags & FOLLOWS_HOLE)):
        after = np.minimum(index.last_packets.searchsorted(holes), len(index) - 1) + segment.frames.start
        yield f"A hole in the file lost frames near {frame_ranges(after)}; it doesn't say how many."


def _notes(segment: Segment, own_times: bool) -> Iterator[str]:
    """What is odd about a file, but harms no frame."""
    index, header = segment.stream.index, segment.header
    if header.frames_from_header not in (0, len(index)) and not header.cut_short:
        why = " (an edit list hides some)" if (index.packet_flags & EDITED_OUT).any() else ""
        yield f"The header counts {header.frames_from_header} frames, but {len(index)} play{why}."
    if header.times_repaired and own_times:
        yield "Timestamps are missing, repeat or restart, and were repaired."
    if unsafe := sorted({*np.flatnonzero(index.key_safe == 0).tolist(), *segment.stream.distrusted}):
        named = frame_ranges(index.keyframes[unsafe] + segment.frames.start)
        yield f"Unsafe keyframes at {named}: reads start earlier, so jumps are slower."
