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
    "decoder-memory": "512MiB",
    "idle-seconds": 30,
    "picture-cache": "256MiB",
    "look-ahead": "256MiB",
    "shuffle-buffer": "512MiB",
    "byte-cache": "128MiB",
    "disk-cache": "20GiB",
    "max-read": None,
    "max-pixels": 2**28,
    "max-frames": 100_000_000,
    "retries": 5,
    "retry-after-seconds": 300,
    "timeout-seconds": 60,
}
all_cores = cache(cpu_count)
_parse_bytes = lru_cache(maxsize=32)(parse_bytes)


def limit(key: str, automatic: int = 0) -> int:
    """The current value of a limit; `automatic` stands in where it is None."""
    value = dask.config.get(f"videoarray.{key}", DEFAULTS[key])
    if value is None:
        return sys.maxsize if key in ("max-pixels", "max-frames") else automatic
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


def cores() -> int:
    """The cores for this process's work: one in a worker, since a pool or a cluster has divided them up."""
    is_pooled = multiprocessing.parent_process() is not None and multiprocessing.current_process().daemon
    return 1 if is_pooled or current_worker() else all_cores()
