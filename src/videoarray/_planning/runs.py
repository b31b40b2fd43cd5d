"""Split frames into runs that each cost one seek. Chunks, tasks and threads all get their work this way."""

from bisect import bisect_right

import numpy as np

from videoarray._model.index import Ints
from videoarray._planning.selecting import Numbers, as_array

RUNS_A_WORKER = 8  # each run costs a seek, but all cores should finish at about the same time


def split(frames: Numbers, keyframes: Ints, target: int = 0, longest: float = np.inf) -> Ints:
    """Find where to cut rising `frames` into runs. Returns edges into `frames`: 0, the cuts, and the length.

    A run holds as many whole GOPs as fit in `target` frames, and at least one. A GOP with more than `longest`
    frames is cut into equal parts of at most `target`, or without a target of at most `longest`.
    """
    edges = _gop_edges(frames, keyframes)
    if target:
        edges = _join_short_runs(edges, target)
    if (np.diff(edges) > longest).any():
        edges = _cut_long_runs(edges, longest, int(target or longest))
    return edges


def _gop_edges(frames: Numbers, keyframes: Ints) -> Ints:
    """The edges into rising `frames` that make one run for each GOP that holds any of them."""
    if len(frames) < 2:
        return np.arange(len(frames) + 1)
    first_key, stop_key = keyframes.searchsorted([frames[0], frames[-1]], "right")
    inner_keyframes = keyframes[first_key:stop_key]
    # Look up whichever are fewer: the frames among the keyframes, or the keyframes among the frames.
    if len(frames) < len(inner_keyframes):
        gop_of_each_frame = keyframes.searchsorted(as_array(frames), "right")
        cuts = np.flatnonzero(np.diff(gop_of_each_frame)) + 1
    elif isinstance(frames, range):
        cuts = np.unique(-((frames.start - inner_keyframes) // frames.step))  # a division that rounds up
    else:
        cuts = np.unique(frames.searchsorted(inner_keyframes))
    return np.concatenate([[0], cuts, [len(frames)]])


def _join_short_runs(edges: Ints, target: int) -> Ints:
    """Drop edges, so that each new run holds as many of the old as fit in `target`, and at least one."""
    edge_list = edges.tolist()
    position = 0
    kept_positions = [0]
    while position < len(edge_list) - 1:
        furthest_that_fits = bisect_right(edge_list, edge_list[position] + target, position) - 1
        position = max(position + 1, furthest_that_fits)
        kept_positions.append(position)
    return edges[kept_positions]


def _cut_long_runs(edges: Ints, longest: float, part_length: int) -> Ints:
    """Add edges that cut each run of more than `longest` into equal parts of at most `part_length`."""
    lengths = np.diff(edges)
    part_counts = np.where(lengths > longest, -(-lengths // part_length), 1)
    first_part_of_run = np.cumsum(part_counts) - part_counts
    # These have an item for each part.
    run = np.repeat(np.arange(len(part_counts)), part_counts)
    number_in_run = np.arange(len(run)) - first_part_of_run[run]
    part_starts = edges[run] + number_in_run * lengths[run] // part_counts[run]
    return np.append(part_starts, edges[-1])
