"""A span: the part of a video between two times, as a row of a table gives it."""

import math
from typing import NamedTuple

import numpy as np

from videoarray._model.index import Floats, Ints
from videoarray._model.timeline import ARITHMETIC_SECONDS

SPAN_COLUMNS = ("start", "stop")  # in a table of sources, and in a result
TABLE_POSITION = {"long_name": "position in the table"}  # the attributes of a result's coordinate ``video``
MOST_ROUNDING_SECONDS = 1e-3  # that are allowed for. Any more could be a whole frame.


class Span(NamedTuple):
    """The times at or after `start` and before `stop`, in seconds. NaN stands for that end of the video."""

    start: float
    stop: float
    precision: float = 0.0  # how far the table's dtype may have rounded them, as a fraction of their size

    @property
    def text(self) -> str:
        """The form in which a store has it, such as ``"1.5,4.0"``, or ``"1.5,"`` with no stop."""
        return ",".join("" if math.isnan(seconds) else repr(seconds) for seconds in (self.start, self.stop))

    @classmethod
    def from_text(cls, text: str) -> "Span":
        """The span with that `text`. An empty one is the whole video."""
        start, _, stop = text.partition(",")
        return cls(float(start or "nan"), float(stop or "nan"))

    def __str__(self) -> str:
        start = "its start" if math.isnan(self.start) else f"{self.start} s"
        stop = "its end" if math.isnan(self.stop) else f"{self.stop} s"
        return f"from {start} to {stop}"

    def positions_in(self, times: Floats) -> Ints:
        """Which of the `times` lie in it. A time that misses an end only by rounding counts as that end."""
        is_inside = np.isfinite(times)
        if math.isfinite(self.start):
            is_inside &= times >= self._lowered(self.start)
        if math.isfinite(self.stop):
            is_inside &= times < self._lowered(self.stop)
        return np.flatnonzero(is_inside)

    def _lowered(self, seconds: float) -> float:
        return seconds - min(abs(seconds) * self.precision, MOST_ROUNDING_SECONDS) - ARITHMETIC_SECONDS


def key_suffix(span_text: str) -> str:
    """What follows a video's key in the key of one of its spans. It has the form of a media fragment.

    It is rounded to nanoseconds, so that a span stays the same when a spreadsheet drops its last digits.
    """
    if not span_text:
        return ""
    start, stop, _ = Span.from_text(span_text)
    return f"#t={Span(round(start, 9), round(stop, 9)).text}"
