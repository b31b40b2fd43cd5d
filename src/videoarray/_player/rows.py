"""The rows of the array that is played: the number of each, and when its turn comes."""

import operator
from typing import Any

import numpy as np

from videoarray._model.index import Floats, Ints
from videoarray._model.wording import frame_ranges

FPS = 30  # of frames without times
CUT_STEPS = 2  # a selection that jumps by more than this many of its usual steps goes on to another bout
LONGEST_SKIP_SECONDS = 1  # the longest wait for frames that a selection leaves out


class Rows:
    """Converts between rows, frame numbers and seconds of playing. Without `numbers`, a row is its own."""

    def __init__(self, length: int, numbers: Ints | None, times: Floats | None) -> None:
        self.length, self._times = length, times
        self.unit = "row" if numbers is None else "frame"
        self.numbers = np.arange(length) if numbers is None else numbers
        self._clock = np.cumsum([0, *_durations(self.numbers, times)])  # when each is shown, and the end

    def label(self, row: int) -> str:
        time = "" if self._times is None else f", {self._times[row]:.3f} s"
        return f"{self.unit} {self.numbers[row]}{time}"

    def span(self, row: int) -> tuple[float, float]:
        """The seconds of playing at which a row appears and gives way to the next."""
        return float(self._clock[row]), float(self._clock[row + 1])

    def at(self, seconds: float) -> int:
        return int(np.clip(self._clock.searchsorted(seconds + 1e-9, "right") - 1, 0, self.length - 1))

    def nearest(self, number: int) -> int:
        """The first row whose number is as close to this one as any."""
        within = min(max(number, int(self.numbers.min())), int(self.numbers.max()))
        return int(np.abs(self.numbers - within).argmin())

    def find(self, number: int) -> int:
        """The first row with this number."""
        if (nearest := int(self.numbers[row := self.nearest(number)])) == number:
            return row
        if self.unit == "row":
            raise ValueError(
                f"frame must be a row from 0 to {self.length - 1}, not {number}. This array does not know "
                "its frame numbers, so the player counts its rows."
            )
        raise ValueError(
            f"frame {number} is not among those shown, which are {frame_ranges(self.numbers, 4)} of the "
            f"video. The nearest is {nearest}."
        )


def checked_number(frame: Any) -> int:
    if isinstance(frame, bool | np.bool_) or np.ndim(frame) or np.ma.is_masked(frame):
        raise TypeError(f"frame must be one integer, not {frame!r}")
    try:
        return operator.index(frame)
    except TypeError:
        raise TypeError(f"frame must be an integer, not {frame!r}") from None


def _durations(numbers: Ints, times: Floats | None) -> Floats:
    """How long each row stays on screen.

    A gap between neighbouring frames is the video's own, and is waited out. Time that a selection leaves out
    is kept only as far as it sets the pace, as in ``x[::10]``.
    """
    if times is None or not (is_step := (steps := np.abs(np.diff(times))) > 0).any():
        return np.full(len(numbers), 1 / FPS)
    strides = np.maximum(np.abs(np.diff(numbers)), 1)
    is_step &= strides <= CUT_STEPS * np.percentile(strides[is_step], 50, method="lower")
    steps = np.minimum(steps, np.maximum(steps / strides, LONGEST_SKIP_SECONDS))
    usual = np.median(steps[is_step])
    return np.append(np.where(is_step, steps, usual), usual)
