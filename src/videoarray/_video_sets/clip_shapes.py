"""Which rows of a video make up a clip of `Clips`: rows that are a step apart, or a time apart."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from videoarray._expressions.labels import check_has_times, timeline_of
from videoarray._expressions.nodes.base import Expression
from videoarray._model import timeline
from videoarray._model.index import Ints
from videoarray._model.options import whole_number
from videoarray._planning import sampling
from videoarray._planning.sampling import ClipStarts


class SteppedClip(NamedTuple):
    """A clip of `length` rows that are `step` apart."""

    length: int
    step: int

    def __str__(self) -> str:
        return f"({self.length}, {self.step})"

    def starts(self, frames: Expression) -> ClipStarts:
        return ClipStarts.of(self, sampling.edges_that_fit_a_clip(self, _file_edges(frames)))

    def rows(self, frames: Expression, start: int) -> Ints:
        """The rows of the clip that begins at `start`. A short video repeats its last."""
        return np.minimum(start + sampling.clip_offsets(self), len(frames) - 1)


class TimedClip(NamedTuple):
    """A clip of the rows that are nearest to `length` moments, `fps` a second. The first is a row's time."""

    length: int
    fps: float

    def __str__(self) -> str:
        return f"of {self.length} frames at {self.fps:g} fps"

    def starts(self, frames: Expression) -> ClipStarts:
        """Where its last moment is still within the same file. If no file is that long, all count as one."""
        name, _ = frames.origin.name
        check_has_times(frames, f"{name}: fps chooses rows by their times")
        clock = timeline_of(frames, self.fps)
        whole_video = np.array([0, len(frames)])
        for edges in (_file_edges(frames), whole_video):
            counts = [self._start_count(clock, range(start, stop)) for start, stop in pairwise(edges)]
            if any(counts):
                return ClipStarts(edges, np.array(counts))
        return ClipStarts(whole_video, np.array([1]))

    def _start_count(self, clock: timeline.Timeline, rows: range) -> int:
        """At how many of these rows it can start and still end by the last of them."""
        times = clock.times[rows.start : rows.stop]
        rounding = clock.rounding + timeline.ARITHMETIC_SECONDS + np.spacing(abs(times[-1]))
        latest_start = times[-1] - (self.length - 1) / self.fps + rounding
        return int(times.searchsorted(latest_start, "right"))

    def rows(self, frames: Expression, start: int) -> Ints:
        """The rows of the clip that begins at `start`. A short video repeats its last."""
        clock = timeline_of(frames, self.fps)
        moments = clock.times[start] + np.arange(self.length) / self.fps
        rows, _ = timeline.frames_at(clock, moments, nearest=True)
        return rows


def checked_clip(clip: object, fps: object) -> SteppedClip | TimedClip:
    """The clip that the arguments ``clip`` and ``fps`` of `Clips` describe."""
    is_pair = isinstance(clip, Sequence)
    if fps is not None:
        if is_pair:
            raise ValueError(f"with fps, clip must be a plain length, such as 16, not {clip!r}")
        return TimedClip(whole_number("clip", clip, 1), sampling.check_fps(fps))
    pair = sampling.check_clip(clip) if is_pair else None
    if pair is None:
        raise ValueError(
            f"clip must be a pair (length, step), or a length together with fps, not {clip!r}. For single "
            "frames, pass (1, 1)."
        )
    return SteppedClip(*pair)


def _file_edges(frames: Expression) -> Ints:
    return sampling.file_edges(frames.frames, frames.origin.segment_starts)
