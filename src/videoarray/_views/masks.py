"""Mask the absent frames of a dask array, lazily and block by block."""

from typing import Any

import dask.array as da
import numpy as np

from videoarray._planning import absent


def masked_blocks(frames: Any, mask: Any) -> Any:
    axes = tuple(range(frames.ndim))
    meta = np.ma.masked_array(np.empty((0,) * frames.ndim, frames.dtype))
    return da.blockwise(masked_block, axes, frames, axes, mask, axes, meta=meta)


def masked_block(frames: Any, mask: Any) -> Any:
    return absent.blanked(frames, mask)
