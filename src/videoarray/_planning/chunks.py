"""From keyframes to the boundaries of chunks and tasks."""

from bisect import bisect_right
from numbers import Integral

import dask.config
import numpy as np
from dask.utils import parse_bytes

from videoarray._model.index import Ints

Chunks = int | str


def check_chunks(chunks: object) -> None:
    valid = chunks in ("auto", "gop") if isinstance(chunks, str) else False
    if isinstance(chunks, Integral) and not isinstance(chunks, bool):
        valid = int(chunks) > 0
    elif isinstance(chunks, str) and not valid:
        try:
            valid = parse_bytes(chunks) > 0 and any(c.isdigit() for c in chunks)
        except ValueError:
            valid = False
    if not valid:
        raise ValueError(
            f"chunks must be 'auto', 'gop', a number of frames or a size like '64MiB', not {chunks!r}"
        )


def chunk_boundaries(keyframes: Ints, length: int, frame_bytes: int, chunks: Chunks) -> Ints:
    """Each chunk's first frame, then the length. Only a GOP of over twice the target is split."""
    check_chunks(chunks)
    if chunks == "gop":
        return np.append(keyframes, length)
    if isinstance(chunks, str):
        size = dask.config.get("array.chunk-size", "128MiB") if chunks == "auto" else chunks
        target = max(1.0, parse_bytes(size) / frame_bytes)
    else:
        target = float(chunks)
    groups = group_gops(keyframes, length, int(target))
    sizes = np.diff(groups)
    parts = np.where(sizes > 2 * target, -(-sizes // int(target)), 1)
    return split_evenly(groups, parts)


def split_evenly(edges: Ints, parts: Ints) -> Ints:
    """Cut the stretch between each two edges into that many equal parts."""
    place = np.arange(parts.sum()) - np.repeat(np.cumsum(parts) - parts, parts)
    starts = np.repeat(edges[:-1], parts) + place * np.repeat(np.diff(edges), parts) // np.repeat(
        parts, parts
    )
    return np.append(starts, edges[-1])


def group_gops(starts: Ints, length: int, target: int) -> Ints:
    """Boundaries, the length included, of runs of whole GOPs with at most `target` frames where possible."""
    edges = [*starts.tolist(), length]
    chosen = [0]
    while chosen[-1] < len(edges) - 1:
        chosen.append(max(chosen[-1] + 1, bisect_right(edges, edges[chosen[-1]] + target, chosen[-1]) - 1))
    return np.array([edges[i] for i in chosen], np.int64)
