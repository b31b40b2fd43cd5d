"""Choose the values that the player shows as black and white."""

import math
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._pixels.levels import DIM, Levels, levels_of

MOST_WIDENING = 4  # a frame that widens the levels by more, such as a flash, would black out the others
FULL_RANGE = (0, 255)  # of uint8
LEAST_BRIGHT = DIM * 256  # a frame of uint8 that stays below this is dim


class Contrast:
    """The values shown as black and white: the user's, or else ones that suit the frames so far.

    One frame cannot always tell what kind the frames are: a dim one may begin a fade, and a blank one may be
    a signed difference. `read_samples` then gives a few others. It is called at most once.
    """

    def __init__(
        self, fixed_levels: Levels | None, read_samples: Callable[[], Iterator[NDArray[Any]]]
    ) -> None:
        self._fixed_levels = fixed_levels
        self._read_samples = read_samples
        self._may_read_samples = True
        self._levels_so_far: Levels | None = None
        self._is_signed = False  # the frames have values on both sides of zero

    @property
    def is_fixed(self) -> bool:
        return self._fixed_levels is not None

    def reset(self) -> None:
        """Take the levels from the next frame alone. Zero keeps its gray."""
        self._levels_so_far = None
        self._may_read_samples = False

    def levels_for(self, frame: NDArray[Any]) -> Levels | None:
        """Black and white for the next frame on screen, or None if it is shown as it is."""
        if self._fixed_levels:
            return self._fixed_levels
        if frame.dtype == bool:
            return None
        if frame.dtype == np.uint8:
            return self._levels_for_8_bits(frame)
        return self._levels_for_other_values(frame)

    def _levels_for_8_bits(self, frame: NDArray[np.uint8]) -> Levels | None:
        """Brighten dim frames, such as masks of labels, unless they are the dark moments of brighter ones.

        Such a moment gets the full range in place of None, so that the player offers to reset its levels.
        """
        brightest = int(frame.max())
        if brightest == 0:
            is_brightened = self._levels_so_far is not None and self._levels_so_far[1] < LEAST_BRIGHT
            return self._levels_so_far if is_brightened else None

        is_dim = brightest < LEAST_BRIGHT
        if is_dim and self._is_a_fade(frame):
            self._levels_so_far = FULL_RANGE
        _, white = self._widened((0, brightest), may_be_flash=not is_dim)
        if white < LEAST_BRIGHT:
            return 0, white
        return FULL_RANGE if is_dim else None

    def _is_a_fade(self, dim_frame: NDArray[np.uint8]) -> bool:
        """True if a dim frame is no mask, and no bright one has been kept, but there are some elsewhere."""
        is_mask = dim_frame.ndim == 2 and _is_mostly_zero(dim_frame)
        has_kept_bright_frame = self._levels_so_far is not None and self._levels_so_far[1] >= LEAST_BRIGHT
        if is_mask or has_kept_bright_frame:
            return False
        return any(sample.max() >= LEAST_BRIGHT for sample in self._samples())

    def _levels_for_other_values(self, frame: NDArray[Any]) -> Levels:
        """Give levels that take in this frame and those so far. For signed values, zero is halfway."""
        is_blank = not np.any(frame, where=np.isfinite(frame))
        if is_blank:  # it says nothing of the others
            low, high = self._levels_so_far or (0, 1)
        else:
            low, high = self._widened(levels_of([frame]))

        if not self._is_signed and low <= 0 <= high:
            self._is_signed = low < 0 or self._finds_negative_values(frame)
        if not self._is_signed:
            return low, high
        extent = max(-low, high)
        return -extent, extent

    def _finds_negative_values(self, frame: NDArray[Any]) -> bool:
        """True if the frame has any, or if it may be a difference and other frames have."""
        if frame.dtype.kind == "u":
            return False
        if np.any(frame < 0):
            return True
        return _is_mostly_zero(frame) and any(np.any(sample < 0) for sample in self._samples())

    def _widened(self, frame_levels: Levels, *, may_be_flash: bool = True) -> Levels:
        """Give levels that take in a frame's and those so far, and keep them unless it is a flash."""
        frame_low, frame_high = frame_levels
        old_low, old_high = self._levels_so_far or frame_levels
        low = min(frame_low, old_low)
        high = max(frame_high, old_high)
        is_flash = may_be_flash and high - low > MOST_WIDENING * (old_high - old_low)
        if not is_flash:
            self._levels_so_far = low, high
        return low, high

    def _samples(self) -> Iterator[NDArray[Any]]:
        """A few other frames the first time, and then none, since they have told what they can."""
        if self._may_read_samples:
            self._may_read_samples = False
            yield from self._read_samples()


def _is_mostly_zero(frame: NDArray[Any]) -> bool:
    return bool(np.count_nonzero(frame) <= frame.size // 2)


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
