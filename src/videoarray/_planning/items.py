"""The items of `VideoArray.batches`: frames or clips, their shards, and the units in which they are read."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from videoarray._model.index import Ints
from videoarray._model.options import whole_number
from videoarray._planning.runs import split
from videoarray._planning.selecting import as_array, chosen_frames


def offsets_of(clip: object) -> Ints:
    """The frames of an item, counted from its first."""
    if clip is None:
        return np.zeros(1, np.int64)
    if not isinstance(clip, Sequence) or len(clip) != 2:
        raise ValueError(f"clip must be a pair (length, step) or None, not {clip!r}")
    return np.arange(whole_number("a clip's length", clip[0], 1)) * whole_number("a clip's step", clip[1], 1)


def starts_of(frames: Any, clip: Any, segment_edges: Ints) -> Ints:
    """The first frame of each item. A clip that would run past the end of its segment is left out."""
    if frames is None:
        stride = 1 if clip is None else int(clip[0] * clip[1])
        starts = np.concatenate([np.arange(a, b, stride) for a, b in pairwise(segment_edges)])
    else:
        starts = as_array(chosen_frames(frames, range(segment_edges[-1])).frames)  # type: ignore[arg-type]
    fitting: Ints = starts[
        starts + offsets_of(clip)[-1] < segment_edges[segment_edges.searchsorted(starts, "right")]
    ]
    return fitting


def share_of(starts: Ints, shard: object) -> Ints:
    """One of several equal stretches, so that each decodes its own GOPs. Fewer items than shards are left."""
    if not isinstance(shard, Sequence) or len(shard) != 2:
        raise ValueError(f"shard must be a pair (i, n), not {shard!r}")
    number = whole_number("a shard's number", shard[0], 0)
    count = whole_number("the number of shards", shard[1], 1)
    if number >= count:
        raise ValueError(f"shard must be (i, n) with i below n, not {shard!r}")
    size = len(starts) // count
    return starts[number * size : (number + 1) * size]


def by_gop(starts: Ints, keyframes: Ints, span: int) -> list[Ints]:
    """The items of each GOP. GOPs that are short beside a clip go together, to be decoded less often."""
    keyframes = keyframes[np.unique(keyframes // max(1, 2 * span), return_index=True)[1]]
    starts = np.sort(starts)
    return np.split(starts, split(starts, keyframes)[1:-1])
