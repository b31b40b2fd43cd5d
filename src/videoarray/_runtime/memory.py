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

SURELY_FITS_BYTES = 2**27
FEWER_FRAMES = (
    "Select fewer frames, pass a smaller height= or width=, or work chunk by chunk with dask or map_frames."
)
PROCESS_CGROUPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
# By controller, for versions 2 and 1: the files with the limit and the use, and the prefix in memory.stat.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def check_fits(shape: tuple[int, ...], dtype: DTypeLike, copies: int = 1, remedy: str = FEWER_FRAMES) -> None:
    """Raise MemoryError if an array is over ``videoarray.max-read``.

    By default that is the memory that is available, divided among so many `copies` of the array.
    """
    size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    check_room(size_bytes, f"An array of shape {shape} takes", copies, remedy)


def surely_fits(size_bytes: int) -> bool:
    """True for a size that needs no check. It is quick, since it does not ask what is available."""
    return size_bytes <= limit("max-read", SURELY_FITS_BYTES)


def check_room(size_bytes: int, subject: str, copies: int, remedy: str) -> None:
    """As `check_fits`, for so many bytes. The message has them after the `subject`."""
    if surely_fits(size_bytes):
        return
    allowed_bytes = limit("max-read", _available_bytes() // copies)
    if size_bytes > allowed_bytes:
        raise MemoryError(
            f"{subject} {format_bytes(size_bytes)}, and there is room for "
            f"{format_bytes(allowed_bytes)}. {remedy} The limit is videoarray.max-read in dask.config."
        )


def _available_bytes() -> int:
    """The least that is free on the machine or in any cgroup that limits this process."""
    free_bytes = [psutil.virtual_memory().available]
    for controller, folder in _memory_cgroups():
        with contextlib.suppress(OSError, ValueError):  # it is hidden, or its limit is "max"
            free_bytes.append(_free_bytes_in_cgroup(controller, folder))
    return max(0, int(min(free_bytes)))


def _memory_cgroups() -> Iterator[tuple[str, Path]]:
    """The controller and the folder of this process's memory cgroup, and of each one above it."""
    if not PROCESS_CGROUPS.exists():
        return
    for line in PROCESS_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        innermost = Path(path.lstrip("/"))
        for controller in CGROUP_FILES.keys() & controllers.split(","):
            for group in (innermost, *innermost.parents):
                yield controller, CGROUPS / controllers / group


def _free_bytes_in_cgroup(controller: str, folder: Path) -> int:
    """What is left under a cgroup's limit. Cached files count as free, since they can be dropped."""
    limit_file, usage_file, prefix = CGROUP_FILES[controller]
    free_bytes = int((folder / limit_file).read_text()) - int((folder / usage_file).read_text())
    with contextlib.suppress(OSError):
        lines = (folder / "memory.stat").read_text().splitlines()
        statistics = dict(line.split() for line in lines)
        for key in ("active_file", "inactive_file"):
            free_bytes += int(statistics.get(prefix + key, 0))
    return free_bytes
