"""Refuse a read that cannot fit, before it starts."""

import contextlib
import math
from pathlib import Path

import numpy as np
import psutil
from dask.utils import format_bytes
from numpy.typing import DTypeLike

from videoarray._runtime.limits import limit

SURELY_FITS = 2**27
CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_fits(shape: tuple[int, ...], dtype: DTypeLike, copies: int = 1) -> None:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    allowed = limit("max-read", SURELY_FITS if size <= SURELY_FITS else _available() // copies)
    if size > allowed:
        raise MemoryError(
            f"An array of shape {shape} takes {format_bytes(size)}, and there is room for "
            f"{format_bytes(allowed)}. Select fewer frames, pass a smaller height= or width=, or work chunk "
            "by chunk with dask or map_frames. The limit is videoarray.max-read in dask.config."
        )


def _available() -> int:
    sizes = [psutil.virtual_memory().available]
    for path in CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return int(min(sizes))
