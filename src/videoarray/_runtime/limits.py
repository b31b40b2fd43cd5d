"""Limits on memory, threads and disk: the `dask.config` keys under ``videoarray.``."""

import math
import multiprocessing
import sys
from functools import cache, lru_cache
from typing import Any

import dask.config
from dask.system import cpu_count
from dask.utils import parse_bytes

DEFAULTS: dict[str, int | str | None] = {
    "threads": None,
    "decoders": None,
    "picture-cache": "256MiB",
    "look-ahead": "256MiB",
    "byte-cache": "128MiB",
    "disk-cache": "20GiB",
    "max-read": None,
    "max-pixels": 2**28,
    "max-frames": 100_000_000,
    "retries": 5,
    "timeout-seconds": 60,
}
_cores = cache(cpu_count)
_parse_bytes = lru_cache(maxsize=32)(parse_bytes)


def limit(key: str, automatic: int = 0) -> int:
    """The current value of a limit; `automatic` stands in where it is None."""
    value = dask.config.get(f"videoarray.{key}", DEFAULTS[key])
    if value is None:
        return automatic
    try:
        number = _parse_bytes(value) if isinstance(value, str) else value
        return max(0, math.ceil(min(number, sys.maxsize)))
    except (TypeError, ValueError):
        raise ValueError(f"videoarray.{key} must be a number or a size like '1GiB', not {value!r}") from None


def current_worker() -> Any:
    """The dask.distributed worker that runs this task, or None."""
    if "distributed" not in sys.modules:
        return None
    from distributed import get_worker

    try:
        return get_worker()
    except ValueError:
        return None


def thread_budget() -> int:
    """How many threads one read may keep busy.

    Workers of dask, of a `multiprocessing.Pool` or of a DataLoader have had the cores shared out already.
    """
    shared_out = multiprocessing.parent_process() is not None and multiprocessing.current_process().daemon
    return max(1, limit("threads", 1 if shared_out or current_worker() else _cores()))


def pipeline_threads(cores: int) -> int:
    """Threads for one decoder that has `cores` to itself.

    They spend much time waiting for each other's pictures, so it takes more of them to fill the cores. That
    is safe only where there are no further cores for them to spill over to.
    """
    return 4 * cores if cores >= _cores() > 1 else cores


def idle_decoders() -> int:
    """How many warm decoders a process keeps: every thread may be in the middle of a split GOP."""
    return limit("decoders", max(8, 2 * _cores()))
