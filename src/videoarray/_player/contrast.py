"""Choose the values that the player shows as black and white."""

import math
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._pixels.levels import Levels, levels_of

MOST_WIDENING = 4  # a frame that widens the levels by more, such as a flash, would black out the others


class Contrast:
    """The levels that the user gave, or else levels that follow the frames shown so far."""

    def __init__(self, given: Levels | None) -> None:
        self._given = given
        self.reset()

    @property
    def is_fixed(self) -> bool:
        return self._given is not None

    def reset(self) -> None:
        """Forget the frames shown so far."""
        self._kept: Levels | None = None

    def levels_for(self, frame: NDArray[Any]) -> Levels | None:
        """Black and white for the next frame on screen, or None if it is shown as it is."""
        if self._given or frame.dtype == bool:
            return self._given
        return self._for_8_bits(frame) if frame.dtype == np.uint8 else self._widened_by(frame)

    def _for_8_bits(self, frame: NDArray[np.uint8]) -> Levels | None:
        """The first frame that is not blank tells whether these are masks, so that a fade doesn't flash."""
        if self._kept == (0, 255):
            return None
        if (most := frame.max()) and not self._kept:
            self._kept = (0, 1) if most == 1 else (0, 255)
        return self._kept if most <= 1 else None

    def _widened_by(self, frame: NDArray[Any]) -> Levels:
        if not np.any(frame, where=np.isfinite(frame)):  # a blank frame says nothing of the others
            return self._kept or (0, 1)
        own = levels_of([frame])
        kept = self._kept or own
        low, high = min(own[0], kept[0]), max(own[1], kept[1])
        if high - low <= MOST_WIDENING * (kept[1] - kept[0]):
            self._kept = low, high
        return low, high


def checked_levels(levels: Any) -> Levels:
    ends = list(levels) if np.iterable(levels) and not isinstance(levels, str | bytes | set | dict) else []
    ends = [
        np.asarray(end)[()] if getattr(end, "shape", None) == () else end for end in ends
    ]  # such as x.max()
    if len(ends) != 2 or not all(isinstance(end, Real) for end in ends):
        raise TypeError(f"levels must be two numbers, (black, white), not {levels!r}")
    low, high = map(float, ends)
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"levels must be finite, with black below white, not ({low:g}, {high:g})")
    return low, high
