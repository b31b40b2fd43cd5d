"""Indexing keys, put in a form that dask gets right."""

from typing import Any

import numpy as np
from dask.base import is_dask_collection

from videoarray._planning.selecting import slice_of
from videoarray._views.recipes import ALL


def is_for_dask(item: Any) -> bool:
    """True for a part of a key that only dask's own indexing handles, such as a lazy array."""
    if isinstance(item, slice):  # dask takes floats here, and its own functions rely on that
        return not all(end is None or hasattr(end, "__index__") for end in (item.start, item.stop, item.step))
    return (
        is_dask_collection(item)
        or isinstance(item, str)
        or (np.ndim(item) > 1 and np.asarray(item).dtype == bool)
    )


def in_two_steps(items: list[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """A key without its list, and then the list, which NumPy would move to the front beside an int."""
    basic = tuple(ALL if isinstance(item, np.ndarray) else item for item in items)
    lists = tuple(
        item if isinstance(item, np.ndarray) else ALL for item in items if not isinstance(item, int)
    )
    return basic, lists


def tidy(item: slice, size: int) -> slice:
    """The same slice with its ends inside the axis, since dask gets some others wrong."""
    chosen = range(size)[item]
    return ALL if chosen == range(size) else slice_of(chosen)
