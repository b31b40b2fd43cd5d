"""Which rows of a video are taken: a number of them spread evenly, or the first rows of clips.

A clip is `length` rows, `step` apart. It stays within one file, since the next may show another scene.
`edges` always says where the files begin among the rows: 0, the first row of each later file, and the length.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from videoarray._model.index import Ints
from videoarray._model.options import whole_number
from videoarray._planning.selecting import Numbers, as_array, chosen_frames

Clip = tuple[int, int]  # its length and its step


def check_clip(clip: object) -> Clip | None:
    """Return the argument ``clip`` as a pair of ints, or None. Raise if it is invalid."""
    if clip is None:
        return None
    if not isinstance(clip, Sequence) or len(clip) != 2:
        raise ValueError(f"clip must be a pair (length, step) or None, not {clip!r}")
    return whole_number("a clip's length", clip[0], 1), whole_number("a clip's step", clip[1], 1)


def check_fps(fps: Any) -> float:
    """Return the argument ``fps`` as a float. Raise if it is invalid."""
    is_number = isinstance(fps, Real) and not isinstance(fps, bool)
    if not (is_number and 0 < float(fps) < math.inf):
        raise ValueError(f"fps must be a number above 0, or None, not {fps!r}")
    return float(fps)


def clip_offsets(clip: Clip | None) -> Ints:
    """The rows of a clip, counted from its first."""
    length, step = clip or (1, 1)
    return np.arange(length) * step


def file_edges(frames: Numbers, starts: Sequence[int] | Ints) -> Ints:
    """Where rows that show these `frames` pass from one file to another: 0, the cuts, and the length."""
    if len(starts) == 1:
        return np.array([0, len(frames)])
    file_of_each_row = np.searchsorted(starts, as_array(frames), "right")
    cuts = np.flatnonzero(np.diff(file_of_each_row)) + 1
    return np.array([0, *cuts, len(frames)])


def edges_that_fit_a_clip(clip: Clip | None, edges: Ints) -> Ints:
    """Return file edges between which at least one clip fits: `edges` themselves, if it does there.

    If no file is long enough, all count as one. A video that is still too short is made as long as one clip,
    by repeating its last frame.
    """
    clip_rows = int(clip_offsets(clip)[-1]) + 1
    if np.diff(edges).max() >= clip_rows:
        return edges
    return np.array([0, max(clip_rows, edges[-1])])


def fits(starts: Ints, clip: Clip | None, edges: Ints) -> Any:
    """For each first row in `starts`, True if its clip ends in the same file."""
    last_rows = starts + clip_offsets(clip)[-1]
    file_stops = edges[edges.searchsorted(starts, "right")]
    return last_rows < file_stops


class ClipStarts(NamedTuple):
    """The rows at which a clip can start: of each file between the `edges`, the first `counts` rows."""

    edges: Ints
    counts: Ints

    @classmethod
    def of(cls, clip: Clip | None, edges: Ints) -> "ClipStarts":
        return cls(edges, (np.diff(edges) - clip_offsets(clip)[-1]).clip(0))

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    def nth(self, numbers: Any) -> Any:
        """For each n in `numbers`, the n-th of these rows."""
        starts_before_file = np.append(0, self.counts.cumsum())
        files = starts_before_file.searchsorted(numbers, "right") - 1
        return self.edges[files] + numbers - starts_before_file[files]

    def spread(self, count: int) -> Ints:
        """So many of them, evenly from the earliest to the latest. A single one is the middle one."""
        last_number = self.total - 1
        numbers = np.linspace(0, last_number, count).round() if count > 1 else np.array([last_number // 2])
        starts: Ints = self.nth(numbers.astype(np.int64))
        return starts


def clip_starts(frames: Any, clip: Clip | None, edges: Ints, length: int | None = None) -> Ints:
    """Return the first rows of the clips that the argument `frames` picks, or of clips that lie end to end.

    A clip that the user named must fit in its file, or this raises ValueError. Others that don't fit are left
    out. `length` is the number of rows, if the `edges` reach beyond them.
    """
    if frames is None:
        stride = int(np.prod(clip or 1))
        starts = np.concatenate([np.arange(start, stop, stride) for start, stop in pairwise(edges)])
    else:
        selection = chosen_frames(frames, range(length or edges[-1]))
        starts = as_array(selection.frames)  # type: ignore[arg-type]
    does_fit = fits(starts, clip, edges)

    # If none fits, that is an error even where none was named.
    required_count = _named_count(frames, len(starts)) if does_fit.any() else len(starts)
    is_refused = ~does_fit[:required_count]
    if is_refused.any():
        first = starts[is_refused.argmax()]
        file_stop = min(edges[edges.searchsorted(first, "right")], length or edges[-1])
        raise ValueError(
            f"the clip at frame {first} needs frames up to {first + clip_offsets(clip)[-1]}, but its file "
            f"ends at {file_stop - 1}. Choose earlier frames or a shorter clip. With a slice that has no "
            "stop, such as frames=slice(0, None, 8), the clips that don't fit are left out."
        )
    fitting_starts: Ints = starts[does_fit]
    return fitting_starts


def _named_count(frames: Any, picked_count: int) -> int:
    """How many of the rows that the argument `frames` picks, from the first on, the user asked for by name.

    A slice with no stop names only its start, if it has one.
    """
    if frames is None:
        return 0
    if isinstance(frames, slice) and frames.stop is None:
        return 0 if frames.start is None else 1
    return picked_count


def spread(count: int, clip: Clip | None, edges: Ints) -> Ints:
    """Pick `count` rows that are spread evenly over the video.

    Without a clip they are the middles of equal parts. With one they are the first rows of clips.
    """
    if clip is not None:
        return ClipStarts.of(clip, edges).spread(count)
    middles: Ints = (2 * np.arange(count) + 1) * edges[-1] // (2 * count)
    return middles
