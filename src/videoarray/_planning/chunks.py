"""From keyframes to the boundaries of chunks."""

from numbers import Integral

import dask.config
import numpy as np
from dask.utils import parse_bytes

from videoarray._model.index import Ints
from videoarray._planning.runs import split

Chunks = int | str


def check_chunks(chunks: object) -> None:
    """Raise ValueError unless this is a valid value of the option ``chunks``."""
    if isinstance(chunks, str):
        is_valid = chunks in ("auto", "gop") or _is_size_with_unit(chunks)
    else:
        is_valid = isinstance(chunks, Integral) and not isinstance(chunks, bool) and int(chunks) > 0
    if not is_valid:
        raise ValueError(
            "chunks must be 'auto', 'gop', a number of frames as an int, or a size with its unit like "
            f"'64MiB', not {chunks!r}"
        )


def _is_size_with_unit(text: str) -> bool:
    """True for a positive size like "64MiB". Dask would also take a bare number or a bare unit."""
    try:
        size_bytes = parse_bytes(text)
    except (ValueError, OverflowError):
        return False
    has_number = any(character.isdigit() for character in text)
    return bool(size_bytes > 0 and has_number and text.strip()[-1].isalpha())


def chunk_boundaries(keyframes: Ints, length: int, frame_bytes: int, chunks: Chunks) -> Ints:
    """Return each chunk's first frame, and then the length.

    A chunk is as many whole GOPs as fit in the size that `chunks` asks for. Only a GOP of over twice that
    size is split.
    """
    check_chunks(chunks)
    if chunks == "gop":
        return np.append(keyframes, length)
    if isinstance(chunks, str):
        size = dask.config.get("array.chunk-size", "128MiB") if chunks == "auto" else chunks
        target_frames = max(1.0, min(parse_bytes(size) / frame_bytes, length))
    else:
        target_frames = float(min(chunks, length))
    return split(range(length), keyframes, int(target_frames), longest=2 * target_frames)
