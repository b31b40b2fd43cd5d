"""Which values to show as black and white, for frames that are dim or not 8-bit."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Levels = tuple[float, float]  # black and white
PERCENTILES = (0.1, 99.9)  # of a frame, so that dead and hot pixels don't count
MOST_SAMPLES = 2**18  # of a frame
DIM = 1 / 4  # frames that stay below this fraction of their range are brightened


def levels_of(frames: Iterable[NDArray[Any]]) -> Levels:
    """Measure the values to show as black and as white in some frames. White is always the greater."""
    # Each has an item for each frame that has any finite value.
    lows, highs, minima, maxima = [], [], [], []
    for frame in frames:
        values = frame[np.isfinite(frame)] if frame.dtype.kind == "f" else frame.ravel()
        if not values.size:
            continue
        step = (values.size // MOST_SAMPLES) | 1  # odd, so that it does not keep to a few columns
        low, high = np.percentile(values[::step].astype(np.float64), PERCENTILES, method="nearest")
        lows.append(float(low))
        highs.append(float(high))
        minima.append(float(values.min()))
        maxima.append(float(values.max()))
    if not lows:
        return 0.0, 1.0
    if min(lows) < max(highs):
        return min(lows), max(highs)
    if min(minima) < max(maxima):  # a few spots are all there is to see
        return min(minima), max(maxima)

    only_value = minima[0]
    if only_value == 0:
        return only_value, 1.0
    return (0, only_value) if only_value > 0 else (only_value, 0.0)


def to_8_bits(frames: Any, low: float, high: float) -> Any:
    """Scale an array, lazy or not, to uint8, with `low` as black and `high` as white."""
    float_type = np.result_type(frames.dtype, np.float32)
    # Dividing first puts the value that is halfway at exactly one half, so it has one gray for any levels.
    scaled = (frames.astype(float_type) - low) / (high - low) * 255
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)
