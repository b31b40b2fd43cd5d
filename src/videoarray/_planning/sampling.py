"""Which rows of a video are taken: a number of them spread evenly, or the first rows of clips.

A clip is `length` rows, `step` apart. It stays within one file, since the next may show another scene.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from videoarray._model.index import Ints
from videoarray._model.options import whole_number
from videoarray._planning.selecting import Numbers, as_array, chosen_frames

Clip = tuple[int, int]  # its length and its step


def check_clip(clip: object) -> Clip | None:
    if clip is None:
        return None
    if not isinstance(clip, Sequence) or len(clip) != 2:
        raise ValueError(f"clip must be a pair (length, step) or None, not {clip!r}")
    return whole_number("a clip's length", clip[0], 1), whole_number("a clip's step", clip[1], 1)


def clip_offsets(clip: Clip | None) -> Ints:
    """The rows of a clip, counted from its first."""
    length, step = clip or (1, 1)
    return np.arange(length) * step


def file_edges(frames: Numbers, starts: Sequence[int] | Ints) -> Ints:
    """Where rows that show these `frames` pass from one file to another: 0, the cuts, and the length."""
    if len(starts) == 1:
        return np.array([0, len(frames)])
    cuts = np.flatnonzero(np.diff(np.searchsorted(starts, as_array(frames), "right"))) + 1
    return np.array([0, *cuts, len(frames)])


def room_for(clip: Clip | None, edges: Ints) -> Ints:
    """File `edges` between which some clip fits.

    If no file is long enough, all count as one. A video that is still too short is made as long as one clip,
    by repeating its last frame.
    """
    span = int(clip_offsets(clip)[-1]) + 1
    return edges if np.diff(edges).max() >= span else np.array([0, max(span, edges[-1])])


def fits(starts: Ints, clip: Clip | None, edges: Ints) -> Any:
    """For each first row, True if its clip ends in the same file."""
    return starts + clip_offsets(clip)[-1] < edges[edges.searchsorted(starts, "right")]


def start_count(clip: Clip | None, edges: Ints) -> int:
    """At how many rows a clip fits."""
    return int((np.diff(edges) - clip_offsets(clip)[-1]).clip(0).sum())


def nth_start(numbers: Any, clip: Clip | None, edges: Ints) -> Any:
    """Some of the rows at which a clip fits, by their numbers among those."""
    before = np.append(0, (np.diff(edges) - clip_offsets(clip)[-1]).clip(0).cumsum())
    file = before.searchsorted(numbers, "right") - 1
    return edges[file] + numbers - before[file]


def clip_starts(given: Any, clip: Clip | None, edges: Ints, length: int | None = None) -> Ints:
    """The first rows of the clips that the argument ``frames`` names, or else of those that lie end to end.

    None that was named is left out. `length` is the number of rows, if the `edges` reach beyond them.
    """
    if given is None:
        stride = int(np.prod(clip or 1))
        starts = np.concatenate([np.arange(a, b, stride) for a, b in pairwise(edges)])
    else:
        starts = as_array(chosen_frames(given, range(length or edges[-1])).frames)  # type: ignore[arg-type]
    named = ~(fitting := fits(starts, clip, edges))
    if fitting.any() and (given is None or (isinstance(given, slice) and given.stop is None)):
        named = named[: 0 if given is None or given.start is None else 1]  # such a slice names only its start
    if named.any():
        first = starts[named.argmax()]
        end = min(edges[edges.searchsorted(first, "right")], length or edges[-1])
        raise ValueError(
            f"the clip at frame {first} needs frames up to {first + clip_offsets(clip)[-1]}, but its file "
            f"ends at {end - 1}. Choose earlier frames or a shorter clip. With a slice that has no stop, "
            "such as frames=slice(0, None, 8), the clips that don't fit are left out."
        )
    found: Ints = starts[fitting]
    return found


def spread(count: int, clip: Clip | None, edges: Ints) -> Ints:
    """The middle rows of `count` equal parts, or the first rows of as many clips, from end to end."""
    if clip is None:
        middles: Ints = (2 * np.arange(count) + 1) * edges[-1] // (2 * count)
        return middles
    last = start_count(clip, edges) - 1
    numbers = np.linspace(0, last, count).round() if count > 1 else np.array([last // 2])
    starts: Ints = nth_start(numbers.astype(np.int64), clip, edges)
    return starts
