"""Refuse a computation that cannot fit in memory, before it starts."""

from typing import Any

import numpy as np

from videoarray._runtime.memory import check_fits


def check_before_compute(array: Any) -> None:
    """Raise MemoryError if the result of a dask array cannot fit."""
    if not np.isnan(array.size):
        check_fits(array.shape, array.dtype, copies=2)  # the chunks, and then their concatenation
