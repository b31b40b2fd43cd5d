"""Split frames into runs that each cost one seek. Chunks, tasks and threads all get their work this way."""

from bisect import bisect_right

import numpy as np

from videoarray._model.index import Ints
from videoarray._planning.selecting import Numbers, as_array

RUNS_A_WORKER = 8  # each run costs a seek, but all cores should finish at about the same time


def split(frames: Numbers, keyframes: Ints, target: int = 0, longest: float = np.inf) -> Ints:
    """Where to cut rising `frames` into runs: 0, the cuts, and the length.

    A run holds as many whole GOPs as fit in `target` frames, and at least one. A GOP with more than `longest`
    frames is cut into equal parts of at most `target`, or without a target of at most `longest`.
    """
    edges = _cuts(frames, keyframes)
    if target:
        listed, chosen = edges.tolist(), [0]
        while (last := chosen[-1]) < len(listed) - 1:
            chosen.append(max(last + 1, bisect_right(listed, listed[last] + target, last) - 1))
        edges = edges[chosen]
    sizes = np.diff(edges)
    if not (sizes > longest).any():
        return edges
    parts = np.where(sizes > longest, -(-sizes // int(target or longest)), 1)
    run = np.repeat(np.arange(len(parts)), parts)
    part = np.arange(len(run)) - (np.cumsum(parts) - parts)[run]
    return np.append(edges[run] + part * sizes[run] // parts[run], edges[-1])


def _cuts(frames: Numbers, keyframes: Ints) -> Ints:
    """One run for each GOP that holds any of the frames."""
    if len(frames) < 2:
        return np.arange(len(frames) + 1)
    first, last = keyframes.searchsorted([frames[0], frames[-1]], "right")
    if len(frames) < last - first:
        inner = np.flatnonzero(np.diff(keyframes.searchsorted(as_array(frames), "right"))) + 1
    elif isinstance(frames, range):
        inner = np.unique(-((frames.start - keyframes[first:last]) // frames.step))
    else:
        inner = np.unique(frames.searchsorted(keyframes[first:last]))
    return np.concatenate([[0], inner, [len(frames)]])
