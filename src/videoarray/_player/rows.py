"""The rows of the array that is played: the number of each, and when its turn comes."""

import operator
from typing import Any

import numpy as np

from videoarray._model.index import Floats, Ints
from videoarray._model.wording import frame_ranges

FPS = 30  # of frames without times
CUT_STEPS = 2  # a selection that jumps by more than this many of its usual steps goes on to another bout
LONGEST_SKIP_SECONDS = 1  # the longest wait for frames that a selection leaves out
COUNTS_ROWS = (
    "This array does not know its frame numbers, so the player counts its rows. A selection of "
    "va.imread(...) keeps the video's numbers."
)


class PlayedRows:
    """Converts between the rows of the array that is played, their frame numbers and seconds of playing.

    Without `numbers`, each row's number is its index.
    """

    def __init__(self, length: int, numbers: Ints | None, times: Floats | None) -> None:
        self.length = length
        self.unit = "row" if numbers is None else "frame"
        self.numbers = np.arange(length) if numbers is None else numbers
        self._times = times
        # Each row's start, and the end.
        self._edges_seconds = np.cumsum([0, *_durations(self.numbers, times)])

    def label(self, row: int) -> str:
        """The caption of a row, such as "frame 7, 0.233 s"."""
        time = "" if self._times is None else f", {self._times[row]:.3f} s"
        return f"{self.unit} {self.numbers[row]}{time}"

    def span(self, row: int) -> tuple[float, float]:
        """The seconds of playing at which a row appears and gives way to the next."""
        return float(self._edges_seconds[row]), float(self._edges_seconds[row + 1])

    def at(self, seconds: float) -> int:
        """The row that is on screen after so many seconds of playing."""
        row = self._edges_seconds.searchsorted(seconds + 1e-9, "right") - 1
        return int(np.clip(row, 0, self.length - 1))

    def nearest(self, number: int) -> int:
        """The first row whose number is as close to this one as any."""
        # A huge number would overflow NumPy's integers.
        clamped = min(max(number, int(self.numbers.min())), int(self.numbers.max()))
        return int(np.abs(self.numbers - clamped).argmin())

    def find(self, number: int) -> int:
        """The first row with this number. Raises ValueError if there is none."""
        row = self.nearest(number)
        nearest_number = int(self.numbers[row])
        if nearest_number == number:
            return row
        if self.unit == "row":
            raise ValueError(f"frame must be a row from 0 to {self.length - 1}, not {number}. {COUNTS_ROWS}")
        raise ValueError(
            f"frame {number} is not among those shown, which are {frame_ranges(self.numbers, 4)} of the "
            f"video. The nearest is {nearest_number}."
        )


def checked_number(frame: Any) -> int:
    """The argument `frame` as an int. Raises TypeError unless it is one integer."""
    if isinstance(frame, bool | np.bool_) or np.ndim(frame) or np.ma.is_masked(frame):
        raise TypeError(f"frame must be one integer, not {frame!r}")
    try:
        return operator.index(frame)
    except TypeError:
        raise TypeError(f"frame must be an integer, not {frame!r}") from None


def _durations(numbers: Ints, times: Floats | None) -> Floats:
    """How long each row stays on screen, in seconds.

    A gap between neighbouring frames is the video's own, and is waited out. Time that a selection leaves out
    is kept only as far as it sets the pace, as in ``x[::10]``.
    """
    if times is None or not (np.abs(np.diff(times)) > 0).any():
        return np.full(len(numbers), 1 / FPS)
    step_seconds = np.abs(np.diff(times))
    step_frames = np.maximum(np.abs(np.diff(numbers)), 1)
    takes_time = step_seconds > 0
    usual_step_frames = np.percentile(step_frames[takes_time], 50, method="lower")
    is_within_bout = takes_time & (step_frames <= CUT_STEPS * usual_step_frames)
    longest_seconds = np.maximum(step_seconds / step_frames, LONGEST_SKIP_SECONDS)
    step_seconds = np.minimum(step_seconds, longest_seconds)
    # A row before a jump or a repeat lasts for the usual time, and so does the last.
    usual_seconds = np.median(step_seconds[is_within_bout])
    return np.append(np.where(is_within_bout, step_seconds, usual_seconds), usual_seconds)
