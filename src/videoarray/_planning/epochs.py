"""The plan of one epoch of `batches`: its items, their shards, the order of reading, and the batches.

An item is a row of the array, or a clip of rows, and is named by its first row. A frame drawn at random costs
half a GOP of decoding. So a shuffle takes whole GOPs in random order, decodes each once, and mixes their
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

MOST_COST_AT_RANDOM = 1.5  # times the cost of reading in order; it is what GOPs of two frames cost


@dataclass(frozen=True)
class EpochOptions:
    """The arguments of `batches`, checked."""

    size: int  # items in a batch
    frames: Any
    clip: tuple[int, int] | None  # its length and its step
    shuffle: bool
    seed: Any
    shard: tuple[int, int]  # which one, and of how many
    start: int = 0  # batches to skip

    @classmethod
    def checked(
        cls, size: Any, frames: Any, clip: Any, shuffle: bool, seed: Any, shard: Any, start: Any = 0
    ) -> "EpochOptions":
        """Make the options from the user's arguments, or raise if one is invalid."""
        size = whole_number("size", size, 1)
        start = whole_number("start", start, 0)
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
        Where `items` are cut into runs that each take one pass of a decoder: 0, the cuts, and the length.
        None if they follow no such order.
    edges
        Where the items, as they are handed over, are cut into batches.
    order
        The positions in `items`, in the order of handing over. None if that is the order of reading.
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
        """The same epoch without its first `batches`. What only they need is not read."""
        edges = self.edges[min(batches, len(self.edges) - 1) :]
        skipped_count = edges[0]
        if self.order is None:
            kept_positions = np.arange(skipped_count, edges[-1])
            order = None
        else:
            kept_positions = np.sort(self.order[skipped_count:])
            order = kept_positions.searchsorted(self.order[skipped_count:])
        run_edges = None if self.run_edges is None else np.unique(kept_positions.searchsorted(self.run_edges))
        slots = None if self.slots is None else self.slots[kept_positions]
        return Epoch(self.items[kept_positions], run_edges, edges - skipped_count, order, slots)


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
    """Plan one shard's epoch over an array whose rows show these `frames`.

    The shuffle buffer holds `room` items. `reach` is how many frames before and after its own go into a row.
    """
    items = clip_starts(options.frames, options.clip, file_edges(frames, segment_starts))
    shard_number, shard_count = options.shard
    shard_start = shard_number * len(items) // shard_count
    shard_stop = (shard_number + 1) * len(items) // shard_count
    largest_shard = -(-len(items) // shard_count)
    batch_edges = _batch_edges(shard_stop - shard_start, largest_shard, options.size)

    if not options.shuffle or shard_start == shard_stop:
        items = items[shard_start:shard_stop]
        is_one_run = (np.diff(items) >= 0).all()
        return Epoch(items, np.array([0, len(items)]) if is_one_run else None, batch_edges)

    random = np.random.default_rng(options.seed)
    group_starts = _group_starts(keyframes, options, reach)
    if shard_count > 1:  # all shards must divide the items alike, also without a seed
        common_random = np.random.default_rng(0) if options.seed is None else random
        all_items, _ = _by_random_gops(items, frames, group_starts, common_random)
        items = all_items[shard_start:shard_stop]
    items, run_edges = _by_random_gops(items, frames, group_starts, random)
    order, slots = _simulate_shuffle_buffer(len(items), room, random)
    return Epoch(items, run_edges, batch_edges, order, slots)


def _group_starts(keyframes: Ints, options: EpochOptions, reach: tuple[int, int]) -> Ints:
    """The frames that divide the items into groups that are each read in one pass.

    An item belongs to the GOP of the earliest frame that it needs. GOPs that are short beside an item are
    joined, by keeping only the first keyframe in each window of twice an item's length.
    """
    frames_before, frames_after = reach
    item_span = int(options.offsets[-1]) + frames_before + frames_after
    windows = keyframes // max(1, 2 * item_span)
    _, first_in_each_window = np.unique(windows, return_index=True)
    return keyframes[first_in_each_window] + frames_before


def is_cheap_at_random(epoch: Epoch, frames: Numbers, keyframes: Ints, reach: tuple[int, int]) -> bool:
    """True if decoding each item from its keyframe takes hardly more frames than decoding all in order.

    `reach` is how many frames an item needs before its first, and how many after.
    """
    frames_before, frames_after = reach
    first_frames = np.sort(as_array(picked(frames, epoch.items)))
    keys = np.maximum(keyframes.searchsorted(first_frames - frames_before, "right") - 1, 0)
    starts = keyframes[keys]
    stops = first_frames + frames_after + 1
    cost_at_random = (stops - starts).sum()
    # In order, an item goes on from the one before, if that stopped after its keyframe.
    previous_stops = np.append(0, stops[:-1])
    cost_in_order = (stops - np.maximum(starts, previous_stops)).sum()
    return bool(cost_at_random <= MOST_COST_AT_RANDOM * cost_in_order)


def fully_shuffled(epoch: Epoch, seed: Any) -> Epoch:
    """Put the same items in a uniformly random order, with no buffer, for frames that are cheap at random."""
    items = np.random.default_rng(seed).permutation(np.sort(epoch.items))
    return replace(epoch, items=items, run_edges=epoch.edges, order=None, slots=None)


def _batch_edges(item_count: int, largest_shard: int, batch_size: int) -> Ints:
    """Find where to cut a shard's items into batches: 0, the cuts, and `item_count`.

    All shards should have equally many batches. So if this would have one fewer than a shard of
    `largest_shard` items, its last batch is halved.
    """
    edges = np.append(np.arange(0, item_count, batch_size), item_count)
    most_batches = -(-largest_shard // batch_size)
    can_be_halved = min(item_count, batch_size) > 1
    if len(edges) - 1 < most_batches and can_be_halved:
        edges = np.insert(edges, -1, item_count - batch_size // 2)
    return edges


def _by_random_gops(
    items: Ints, frames: Numbers, keyframes: Ints, random: np.random.Generator
) -> tuple[Ints, Ints]:
    """Order the items GOP by GOP, with the GOPs in random order and the frames rising within each.

    Returns the items, and the edges between the GOPs among them.
    """
    first_frames = as_array(picked(frames, items))
    by_frame = np.argsort(first_frames, kind="stable")
    sorted_edges = split(first_frames[by_frame], keyframes)
    gop_order = random.permutation(len(sorted_edges) - 1)
    gop_sizes = np.diff(sorted_edges)[gop_order]
    shuffled_edges = np.append(0, gop_sizes.cumsum())
    # All the items of a GOP move by the same distance.
    shifts = sorted_edges[gop_order] - shuffled_edges[:-1]
    sorted_positions = np.arange(len(items)) + np.repeat(shifts, gop_sizes)
    return items[by_frame[sorted_positions]], shuffled_edges


def _simulate_shuffle_buffer(item_count: int, room: int, random: np.random.Generator) -> tuple[Ints, Ints]:
    """Work out the order in which items leave a shuffle buffer of `room` slots, and the slot of each item.

    Once the buffer is full, each new item takes the slot of a random one, which leaves. The last ones leave
    in random order.
    """
    room = max(1, min(room, item_count))
    filling = np.arange(room)
    replacing = random.integers(room, size=item_count - room)
    emptying = random.permutation(room)
    # Step i uses `slots[i]`: it puts item i there, if there is such an item, and evicts the one before.
    slots = np.concatenate([filling, replacing, emptying])
    steps_by_slot = np.argsort(slots, kind="stable")
    evicted_items = np.empty_like(slots)  # for each step, the previous step that used the same slot
    evicted_items[steps_by_slot[1:]] = steps_by_slot[:-1]
    return evicted_items[room:], slots[:item_count]
