"""From keyframes to the boundaries of chunks."""

from numbers import Integral

import dask.config
import numpy as np
from dask.utils import parse_bytes

from videoarray._model.index import Ints
from videoarray._planning.runs import split

Chunks = int | str


def check_chunks(chunks: object) -> None:
    valid = chunks in ("auto", "gop") if isinstance(chunks, str) else False
    if isinstance(chunks, Integral) and not isinstance(chunks, bool):
        valid = int(chunks) > 0
    elif isinstance(chunks, str) and not valid:
        try:
            valid = (
                parse_bytes(chunks) > 0 and any(c.isdigit() for c in chunks) and chunks.strip()[-1].isalpha()
            )
        except (ValueError, OverflowError):
            valid = False
    if not valid:
        raise ValueError(
            "chunks must be 'auto', 'gop', a number of frames as an int, or a size with its unit like "
            f"'64MiB', not {chunks!r}"
        )


def chunk_boundaries(keyframes: Ints, length: int, frame_bytes: int, chunks: Chunks) -> Ints:
    """Each chunk's first frame, then the length. Only a GOP of over twice the target is split."""
    check_chunks(chunks)
    if chunks == "gop":
        return np.append(keyframes, length)
    if isinstance(chunks, str):
        size = dask.config.get("array.chunk-size", "128MiB") if chunks == "auto" else chunks
        target = max(1.0, min(parse_bytes(size) / frame_bytes, length))
    else:
        target = float(min(chunks, length))
    return split(range(length), keyframes, int(target), 2 * target)
