"""The frames' times as ticks of a clock that the container can hold."""

import math
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from videoarray._model.index import Floats, Ints
from videoarray._model.options import rising_times

FINE_CLOCKS = (Fraction(1, 90_000), Fraction(1, 1_000_000))
CLOCKS = {"matroska": Fraction(1, 1000), "webm": Fraction(1, 1000), "gif": Fraction(1, 100)}
LEAST_TICKS = {"gif": 2}  # players show a shorter frame of a GIF for a tenth of a second
EXACT_SECONDS, ROUNDED_SECONDS = 1e-6, 1.001e-3  # the second is what a clock of milliseconds does to a rate
MOST_AVI_GAP, MOST_TICKS = 60_000, 2**31 // 4  # FFmpeg's limits for one step
MOST_AVI_RATE = 1000


class Timestamps:
    """When each frame is shown: at an even `rate`, or at `times`."""

    def __init__(
        self, container: str, fps: Any, times: Any, own_times: Floats | None, own_rate: float | None
    ) -> None:
        self._container = container
        self._ticks: Ints | None = None
        if fps is not None and times is not None:
            raise ValueError("fps and times exclude each other")
        if fps is not None:
            if isinstance(fps, bool) or not isinstance(fps, Real) or not 1e-4 < float(fps) < math.inf:
                raise ValueError(f"fps must be a number above 0.0001, not {fps!r}")
            self.rate = _as_rate(float(fps))
            self.tick = CLOCKS.get(container, 1 / self.rate)
            self._check(np.array([0, math.floor(1 / (self.rate * self.tick))]))
        elif times is not None:
            self._follow(rising_times(times, False, "times")[0], own_rate)
        elif own_times is None:
            raise ValueError(
                "these frames have no times of their own: pass fps=, or times= with seconds for each"
            )
        elif not (np.diff(own_times) > 0).all():
            raise ValueError("this selection repeats frames or goes back in time: pass fps= or times=")
        else:
            self._follow(own_times, own_rate)

    @property
    def count(self) -> int | None:
        return None if self._ticks is None else len(self._ticks)

    @property
    def has_gaps(self) -> bool:
        return self._ticks is not None and len(np.unique(np.diff(self._ticks))) > 1

    def ticks(self, frame: int) -> int:
        """A frame's time. Before the first and after the last, the usual step goes on."""
        step = 1 / (self.rate * self.tick)
        if self._ticks is None:
            return round(frame * step)
        nearest = min(max(frame, 0), len(self._ticks) - 1)
        return int(self._ticks[nearest]) + (frame - nearest) * max(
            LEAST_TICKS.get(self._container, 1), round(step)
        )

    def _follow(self, times: Floats, own_rate: float | None) -> None:
        if not len(times):
            raise ValueError("there are no frames to write, or no times for them")
        precision, times = 2 * np.spacing(np.abs(times).max()), times - times[0]
        self.rate, error = (
            _grid(times, precision, own_rate) if len(times) > 1 else (_as_rate(own_rate or 1), 0.0)
        )
        if self._container == "avi" and error > min(ROUNDED_SECONDS, 0.1 / self.rate):
            raise ValueError(
                ".avi holds only an even rate with gaps, and these times have none. Write .mp4, or pass fps=."
            )
        is_even = self._container == "avi" or error <= EXACT_SECONDS + precision
        fine = FINE_CLOCKS[bool(np.diff(times).min(initial=1) < 100 * FINE_CLOCKS[0])]
        self.tick = CLOCKS.get(self._container, 1 / self.rate if is_even else fine)
        self._ticks = np.round(times / float(self.tick)).astype(np.int64)
        self._check(self._ticks)

    def _check(self, ticks: Ints) -> None:
        if self._container == "avi" and self.rate > MOST_AVI_RATE:
            raise ValueError(f".avi holds at most {MOST_AVI_RATE} fps. Write .mp4, or pass a lower fps=.")
        steps, least = np.diff(ticks), LEAST_TICKS.get(self._container, 1)
        if (steps < least).any():
            raise ValueError(
                f"{self._container} cannot hold times that are less than {float(least * self.tick):g} s "
                f"apart, as those of frames {steps.argmin()} and {steps.argmin() + 1} are. Write .mp4, or "
                "pass a lower fps=."
            )
        most = {"avi": MOST_AVI_GAP, "gif": 2**16 - 1}.get(
            self._container, MOST_TICKS if self._container not in CLOCKS else math.inf
        )
        if (steps > most).any():
            raise ValueError(
                f"{self._container} cannot hold the gap after frame {steps.argmax()}. Write .mkv, or pass "
                f"fps=."
            )


def _as_rate(rate: float) -> Fraction:
    """The simplest fraction that is this rate, such as 30000/1001."""
    near = (Fraction(rate).limit_denominator(most) for most in (1, 1001, 10_000))
    return next(
        (found for found in near if abs(found - rate) <= 1e-7 * rate),
        Fraction(rate).limit_denominator(max(1, int(2**24 / max(rate, 256)))),
    )


def _grid(times: Floats, precision: float, own_rate: float | None) -> tuple[Fraction, float]:
    """The even rate, with gaps, that fits the times best, and the furthest that one is off."""
    steps, fits = np.diff(times), []
    for usual in (np.median(steps), steps.min(), 1 / own_rate if own_rate else steps.min()):
        slots = np.append(0, np.cumsum(np.maximum(1, np.round(steps / usual))))
        for rate in (Fraction(max(1, round(slots[-1] / times[-1]))), _as_rate(slots[-1] / times[-1])):
            fits.append((rate, float(np.abs(times - slots / float(rate)).max())))
    for most in (EXACT_SECONDS + precision, ROUNDED_SECONDS):
        if close := [fit for fit in fits if fit[1] <= most]:
            return close[0]
    return _as_rate(1 / float(np.median(steps))), math.inf
