"""Choose the values that the player shows as black and white."""

import math
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._pixels.levels import Levels, levels_of

MOST_WIDENING = 4  # a frame that widens the levels by more, such as a flash, would black out the others


class Contrast:
    """The values shown as black and white: the user's, or else ones that suit the frames so far."""

    def __init__(self, fixed_levels: Levels | None) -> None:
        self._fixed_levels = fixed_levels
        self._levels_so_far: Levels | None = None

    @property
    def is_fixed(self) -> bool:
        return self._fixed_levels is not None

    def reset(self) -> None:
        """Forget the frames shown so far."""
        self._levels_so_far = None

    def levels_for(self, frame: NDArray[Any]) -> Levels | None:
        """Black and white for the next frame on screen, or None if it is shown as it is."""
        if self._fixed_levels:
            return self._fixed_levels
        if frame.dtype == bool:
            return None
        return self._levels_for_8_bits(frame) if frame.dtype == np.uint8 else self._widen_levels(frame)

    def _levels_for_8_bits(self, frame: NDArray[np.uint8]) -> Levels | None:
        """Give (0, 1) for a mask of zeros and ones, and None for an ordinary frame.

        The first frame that is not blank tells whether the frames are masks, so that a fade doesn't flash.
        """
        if self._levels_so_far == (0, 255):
            return None
        brightest = frame.max()
        if brightest > 0 and self._levels_so_far is None:
            self._levels_so_far = (0, 1) if brightest == 1 else (0, 255)
        return self._levels_so_far if brightest <= 1 else None

    def _widen_levels(self, frame: NDArray[Any]) -> Levels:
        """Give levels that take in this frame and those so far, and keep them unless they are much wider."""
        if not np.any(frame, where=np.isfinite(frame)):  # a blank frame says nothing of the others
            return self._levels_so_far or (0, 1)
        frame_low, frame_high = levels_of([frame])
        old_low, old_high = self._levels_so_far or (frame_low, frame_high)
        low = min(frame_low, old_low)
        high = max(frame_high, old_high)
        if high - low <= MOST_WIDENING * (old_high - old_low):
            self._levels_so_far = low, high
        return low, high


def checked_levels(levels: Any) -> Levels:
    """The argument `levels` as two floats. Raises unless it is two finite numbers that rise."""
    is_sequence = np.iterable(levels) and not isinstance(levels, str | bytes | set | dict)
    ends = [_as_scalar(end) for end in levels] if is_sequence else []
    if len(ends) != 2 or not all(isinstance(end, Real) for end in ends):
        raise TypeError(f"levels must be two numbers, (black, white), not {levels!r}")
    low, high = map(float, ends)
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"levels must be finite, with black below white, not ({low:g}, {high:g})")
    return low, high


def _as_scalar(value: Any) -> Any:
    """The number in an array with no axes, such as ``x.max()``. Any other value is given back as it is."""
    return np.asarray(value)[()] if getattr(value, "shape", None) == () else value
