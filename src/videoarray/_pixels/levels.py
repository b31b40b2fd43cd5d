"""Which values to show as black and white, for frames that are not 8-bit."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Levels = tuple[float, float]
PERCENTILES = (0.1, 99.9)  # of a frame, so that dead and hot pixels don't count
MOST_SAMPLES = 2**18  # of a frame


def levels_of(frames: Iterable[NDArray[Any]]) -> Levels:
    """The darkest and the brightest level in some frames. The second is always the greater."""
    ends = []
    for frame in frames:
        if (values := frame[np.isfinite(frame)] if frame.dtype.kind == "f" else frame.ravel()).size:
            sample = values[:: values.size // MOST_SAMPLES | 1].astype(np.float64)
            ends.append([*np.percentile(sample, PERCENTILES, method="nearest"), values.min(), values.max()])
    lows, highs, least, most = np.array(ends or [[0] * 4], np.float64).T.tolist()
    if min(lows) < max(highs):
        return min(lows), max(highs)
    low, high = min(least), max(most)  # a few spots are all there is to see
    return (low, high) if low < high else (min(low, 0), max(high, 0) or float(low == 0))


def to_8_bits(frames: Any, low: float, high: float) -> Any:
    """An array, lazy or not, as uint8 with `low` as black and `high` as white."""
    scaled = (frames.astype(np.result_type(frames.dtype, np.float32)) - low) * (255 / (high - low))
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)
