"""The plan of one epoch of `batches`: its items, their shards, the order of reading, and the batches.

An item is a row of the array, or a clip of rows, and is named by its first row. A frame drawn at random costs
half a GOP of decoding. So a shuffle visits whole GOPs in random order, decodes each once, and mixes their
items in a buffer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from videoarray._model.index import Ints
from videoarray._model.options import whole_number
from videoarray._planning.runs import split
from videoarray._planning.sampling import check_clip, clip_offsets, clip_starts, file_edges
from videoarray._planning.selecting import Numbers, as_array, picked

MOST_COST_AT_RANDOM = 1.5  # which is that of every frame of GOPs of 2


@dataclass(frozen=True)
class EpochOptions:
    """The arguments of `batches`, checked."""

    size: int
    frames: Any
    clip: tuple[int, int] | None
    shuffle: bool
    seed: Any
    shard: tuple[int, int]
    start: int = 0

    @classmethod
    def checked(
        cls, size: Any, frames: Any, clip: Any, shuffle: bool, seed: Any, shard: Any, start: Any = 0
    ) -> "EpochOptions":
        size, start = whole_number("size", size, 1), whole_number("start", start, 0)
        if start and shuffle and seed is None:
            raise ValueError("start needs a seed when shuffling, or else the order would be another")
        return cls(size, frames, check_clip(clip), shuffle, seed, _check_shard(shard), start)

    @property
    def offsets(self) -> Ints:
        """The rows of an item, counted from its first."""
        return clip_offsets(self.clip)


@dataclass(frozen=True, eq=False)
class Epoch:
    """What one shard reads, and in what order it hands that over.

    Attributes
    ----------
    items
        The first row of each item, in the order of reading.
    run_edges
        Where `items` are cut into stretches that each take one pass of a decoder: 0, the cuts, and the
        length. None if they follow no such order.
    edges
        Where the items, as they are handed over, are cut into batches.
    order
        The places in `items`, in the order of handing over. None if that is the order of reading.
    slots
        With `order`, where each item waits in the shuffle buffer. A slot is free by the time it is needed.
    """

    items: Ints
    run_edges: Ints | None
    edges: Ints
    order: Ints | None = None
    slots: Ints | None = None

    def batches(self) -> list[Ints]:
        """The first rows of the items of each batch."""
        items = self.items if self.order is None else self.items[self.order]
        return [items[start:stop] for start, stop in pairwise(self.edges.tolist())]

    def after(self, batches: int) -> "Epoch":
        """The same without its first batches. What only they need is not read."""
        edges = self.edges[min(batches, len(self.edges) - 1) :]
        kept = np.arange(edges[0], edges[-1]) if self.order is None else np.sort(self.order[edges[0] :])
        return Epoch(
            self.items[kept],
            None if self.run_edges is None else np.unique(kept.searchsorted(self.run_edges)),
            edges - edges[0],
            None if self.order is None else kept.searchsorted(self.order[edges[0] :]),
            None if self.slots is None else self.slots[kept],
        )


def _check_shard(shard: object) -> tuple[int, int]:
    if not isinstance(shard, Sequence) or len(shard) != 2:
        raise ValueError(f"shard must be a pair (i, n), not {shard!r}")
    number = whole_number("a shard's number", shard[0], 0)
    count = whole_number("the number of shards", shard[1], 1)
    if number >= count:
        raise ValueError(f"shard must be (i, n) with i below n, not {shard!r}")
    return number, count


def plan(
    options: EpochOptions,
    frames: Numbers,
    segment_starts: Ints,
    keyframes: Ints,
    room: int,
    reach: tuple[int, int] = (0, 0),
) -> Epoch:
    """The epoch of an array whose rows show these `frames`, with a shuffle buffer of `room` items.

    `reach` is how many frames before and after its own go into a row.
    """
    items = clip_starts(options.frames, options.clip, file_edges(frames, segment_starts))
    number, count = options.shard
    share = slice(number * len(items) // count, (number + 1) * len(items) // count)
    edges = _batch_edges(share.stop - share.start, -(-len(items) // count), options.size)
    if not options.shuffle or share.start == share.stop:
        own = items[share]
        return Epoch(own, np.array([0, len(own)]) if (np.diff(own) >= 0).all() else None, edges)
    random = np.random.default_rng(options.seed)
    # An item belongs to the GOP of its earliest frame. GOPs that are short beside it are visited together.
    span = int(options.offsets[-1]) + sum(reach)
    keyframes = keyframes[np.unique(keyframes // max(1, 2 * span), return_index=True)[1]] + reach[0]
    if count > 1:  # all shards must deal alike, also without a seed
        dealer = np.random.default_rng(0) if options.seed is None else random
        items = _by_random_gops(items, frames, keyframes, dealer)[0][share]
    items, run_edges = _by_random_gops(items, frames, keyframes, random)
    return Epoch(items, run_edges, edges, *_mixed(len(items), room, random))


def is_cheap_at_random(epoch: Epoch, frames: Numbers, keyframes: Ints, reach: tuple[int, int]) -> bool:
    """True if decoding each item apart takes hardly more frames than visiting each GOP once.

    An item needs the frames from `reach[0]` before its first to `reach[1]` after it.
    """
    firsts = np.sort(as_array(picked(frames, epoch.items)))
    starts = keyframes[np.maximum(keyframes.searchsorted(firsts - reach[0], "right") - 1, 0)]
    stops = firsts + reach[1] + 1
    together = stops - np.maximum(starts, np.append(0, stops[:-1]))
    return bool((stops - starts).sum() <= MOST_COST_AT_RANDOM * together.sum())


def fully_shuffled(epoch: Epoch, seed: Any) -> Epoch:
    """The same items in any order, for frames that cost no more at random."""
    items = np.random.default_rng(seed).permutation(np.sort(epoch.items))
    return replace(epoch, items=items, run_edges=epoch.edges, order=None, slots=None)


def _batch_edges(count: int, most: int, size: int) -> Ints:
    """Cut `count` items into as many batches as the largest shard has, which holds `most`."""
    edges = np.append(np.arange(0, count, size), count)
    if len(edges) - 1 < -(-most // size) and min(count, size) > 1:
        edges = np.insert(edges, -1, count - size // 2)
    return edges


def _by_random_gops(
    items: Ints, frames: Numbers, keyframes: Ints, random: np.random.Generator
) -> tuple[Ints, Ints]:
    """The items GOP by GOP, with the GOPs in random order, and where each GOP's items begin and end."""
    firsts = as_array(picked(frames, items))
    rising = np.argsort(firsts, kind="stable")
    edges = split(firsts[rising], keyframes)
    chosen = random.permutation(len(edges) - 1)
    sizes = np.diff(edges)[chosen]
    run_edges = np.append(0, sizes.cumsum())
    return items[rising[np.repeat(edges[chosen] - run_edges[:-1], sizes) + np.arange(len(items))]], run_edges


def _mixed(count: int, room: int, random: np.random.Generator) -> tuple[Ints, Ints]:
    """The order in which items leave a shuffle buffer, and the slot of each.

    Once the buffer is full, each new item takes the slot of a random one, which leaves. The last ones leave
    in random order.
    """
    room = max(1, min(room, count))
    slots = np.concatenate(
        [np.arange(room), random.integers(room, size=count - room), random.permutation(room)]
    )
    by_slot = np.argsort(slots, kind="stable")
    previous = np.empty_like(slots)  # for each use of a slot, the use before it
    previous[by_slot[1:]] = by_slot[:-1]
    return previous[room:], slots[:count]
