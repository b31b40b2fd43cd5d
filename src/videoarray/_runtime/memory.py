"""Refuse a read that cannot fit, before it starts."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from dask.utils import format_bytes
from numpy.typing import DTypeLike

from videoarray._runtime.limits import limit

SURELY_FITS = 2**27
FEWER_FRAMES = (
    "Select fewer frames, pass a smaller height= or width=, or work chunk by chunk with dask or map_frames."
)
OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, for versions 2 and 1: the files with the limit and the use, and the prefix in memory.stat.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def check_fits(shape: tuple[int, ...], dtype: DTypeLike, copies: int = 1, remedy: str = FEWER_FRAMES) -> None:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    allowed = limit("max-read", SURELY_FITS if size <= SURELY_FITS else _available() // copies)
    if size > allowed:
        raise MemoryError(
            f"An array of shape {shape} takes {format_bytes(size)}, and there is room for "
            f"{format_bytes(allowed)}. {remedy} The limit is videoarray.max-read in dask.config."
        )


def _available() -> int:
    return max(0, int(min([psutil.virtual_memory().available, *_room_in_cgroups()])))


def _room_in_cgroups() -> Iterator[int]:
    """What is left in this process's cgroup and in each above it. Cached files can be dropped for it."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        for controller in CGROUP_FILES.keys() & controllers.split(","):
            (most, used, prefix), own = CGROUP_FILES[controller], Path(path.lstrip("/"))
            for folder in (CGROUPS / controllers / group for group in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError):  # it is hidden, or its limit is "max"
                    room = int((folder / most).read_text()) - int((folder / used).read_text())
                    with contextlib.suppress(OSError):
                        stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                        room += sum(int(stat.get(f"{prefix}{k}_file", 0)) for k in ("active", "inactive"))
                    yield room
