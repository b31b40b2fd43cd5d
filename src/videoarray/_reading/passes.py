"""Passes over a whole video on all cores: checking it, and filling its frame cache."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from videoarray._planning.selection import Frames, cuts, runs
from videoarray._reading.segment import Frame
from videoarray._reading.threads import map_in_order
from videoarray._reading.video import Video, cut_short_note
from videoarray._values.index import EDITED_OUT, FOLLOWS_HOLE, Ints
from videoarray._values.limits import thread_budget
from videoarray._values.progress import progress_bar
from videoarray._values.status import GOOD, MISSING
from videoarray._values.text import frame_ranges, printable

MOST_JOB_FRAMES = 512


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


def check(video: Video) -> Report:
    reader = video.reader

    def decode(frames: Frames, threads: int) -> Iterable[Frame]:
        for start, stop in pairwise(cuts(frames, reader.starts).tolist()):
            yield from reader.segment_of(frames[start]).decode(frames[start:stop], threads, convert=False)

    status = _run(video, "Checking", range(video.shape[0]), decode)
    damaged, missing = np.flatnonzero(status != GOOD), np.flatnonzero(status == MISSING)
    faults = [f"Damage in {frame_ranges(damaged)}: those pixels can't be trusted."] if len(damaged) else []
    faults += [f"No picture at all for {frame_ranges(missing)}."] if len(missing) else []
    notes, gaps = [], video.gaps
    for segment in reader.segments:
        stream, start = segment.stream, segment.frames.start
        index, prefix = (
            stream.index,
            f"{printable(segment.source.place.basename)}: " * (len(reader.segments) > 1),
        )
        header = index.header
        if header.cut_short:
            note = cut_short_note(index)
            faults.append(prefix + note[0].upper() + note[1:])
        if len(holes := np.flatnonzero(index.packet_flags & FOLLOWS_HOLE)):
            after = np.minimum(index.last_packets.searchsorted(holes), len(index) - 1) + start
            faults.append(
                f"{prefix}A hole in the file lost frames near {frame_ranges(after)}; it doesn't say how many."
            )
        edited_out = np.count_nonzero(index.packet_flags & EDITED_OUT)
        if header.frames_from_header not in (0, len(index)) and not header.cut_short:
            why = " (an edit list hides some)" if edited_out else ""
            notes.append(
                f"{prefix}The header counts {header.frames_from_header} frames, but {len(index)} play{why}."
            )
        if header.times_repaired and video.options.timestamps is None:
            notes.append(f"{prefix}Timestamps are missing, repeat or restart, and were repaired.")
        if unsafe := sorted({*np.flatnonzero(index.key_safe == 0).tolist(), *stream.distrusted}):
            named = frame_ranges(index.keyframes[unsafe] + start)
            notes.append(f"{prefix}Unsafe keyframes at {named}: reads start earlier, so jumps are slower.")
    if len(gaps):
        steps = np.diff(video.times)
        dropped = int((np.round(steps[gaps - 1] / np.median(steps)) - 1).clip(max=2**40).sum())
        notes.insert(
            0, f"Gaps in time before {frame_ranges(gaps)}: about {dropped} dropped, or the rate varies."
        )
    return Report(not faults, damaged, missing, gaps.copy(), (*faults, *notes))


def fill_cache(video: Video) -> tuple[int, Ints]:
    """Cache the frames that are absent. Gives how many good ones still are, and the damaged ones."""
    cache, length = video.reader.cache, video.shape[0]
    assert cache is not None
    absent = np.setdiff1d(np.arange(length), list(cache.cached_frames()))
    damaged = np.flatnonzero(_run(video, "Caching", absent, video.reader.frames))
    return length - len(cache.cached_frames()) - len(damaged), damaged


def _run(video: Video, label: str, frames: Frames, read: Callable[[Frames, int], Iterable[Frame]]) -> Ints:
    length, threads, lock = video.shape[0], thread_budget(), threading.Lock()
    edges = runs(
        frames, video.reader.safe_keyframes, min(MOST_JOB_FRAMES, len(frames) // (4 * threads))
    ).tolist()
    workers, status = max(1, min(threads, len(edges) - 1)), np.zeros(length, np.int64)
    with progress_bar(
        f"{label} {printable(video.short_name)}", length, initial=length - len(frames), leave=False
    ) as bar:

        def work(job: tuple[int, int], cancelled: threading.Event) -> None:
            for frame in read(frames[job[0] : job[1]], threads // workers):
                if cancelled.is_set():
                    return
                status[frame.number] = frame.status
                with lock:
                    bar.update()

        list(map_in_order(work, pairwise(edges), workers, 64 * workers))
    return status
