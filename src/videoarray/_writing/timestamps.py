"""The frames' times as ticks of a clock that the container can hold."""

import math
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from videoarray._model.index import Floats, Ints
from videoarray._model.options import rising_times
from videoarray._model.timeline import Timeline

FINE_CLOCKS = (Fraction(1, 90_000), Fraction(1, 1_000_000))
CLOCKS = {"matroska": Fraction(1, 1000), "webm": Fraction(1, 1000), "gif": Fraction(1, 100)}
LEAST_TICKS = {"gif": 2}  # players show a shorter frame of a GIF for a tenth of a second
EXACT_SECONDS, ROUNDED_SECONDS = 1e-6, 1.001e-3  # the second is what a clock of milliseconds does to a rate
MOST_AVI_GAP, MOST_TICKS = 60_000, 2**31 // 4  # FFmpeg's limits for one step
MOST_AVI_RATE = 1000
GAP_SUBDIVISION = 16  # with a tick a frame, regular gaps would read as a lower rate that was rounded


class TooFast(ValueError):
    """A container cannot hold a rate. Every `step`-th frame would fit, at `fps` or less."""

    def __init__(self, problem: str, rate: float, most: int) -> None:
        super().__init__(problem, rate, most)
        self.problem, self.step = problem, max(2, math.ceil(rate / most))
        self.fps = min(most, max(1, round(rate / self.step)))

    def __str__(self) -> str:
        return (
            f"{self.problem}. Write .mp4, or take fewer frames, as with frames[::{self.step}]. To play all "
            "of them slowly, pass a lower fps=."
        )


class OwnTimes(NamedTuple):
    """The times that frames bring with them."""

    times: Floats
    rate: float | None = None  # of their video
    last_seconds: float | None = None  # how long the last of them lasts


def own_times(times: Floats, numbers: Ints | None, timeline: Timeline | None) -> OwnTimes:
    """For frames with these numbers in a video. Unless they skip, the last lasts as long as it did there."""
    if timeline is None:
        return OwnTimes(times)
    edges = np.append(timeline.times, timeline.times[0] + timeline.duration)
    rate = len(timeline.times) / timeline.duration
    if numbers is None or not len(numbers):
        return OwnTimes(times, rate)
    steps, last = np.diff(times), float(edges[numbers[-1] + 1] - edges[numbers[-1]])
    if not np.allclose(steps, np.diff(edges[numbers]), 0, EXACT_SECONDS):  # the user has set other times
        return OwnTimes(times, rate)
    skips = len(numbers) > 1 and bool((np.diff(numbers) != 1).mean() > 0.5)
    return OwnTimes(times, rate, max(last, float(np.median(steps))) if skips else last)


def check_timing(fps: Any, times: Any, own: OwnTimes | None) -> None:
    """Raise for a bad `fps`, or if the frames' `own` times are to be used and do not rise."""
    if fps is not None and times is not None:
        raise ValueError("fps and times exclude each other")
    if fps is not None:
        if isinstance(fps, bool) or not isinstance(fps, Real) or not 1e-4 < float(fps) < math.inf:
            raise ValueError(f"fps must be a number above 0.0001, not {fps!r}")
    elif times is None and own and not (np.diff(own.times) > 0).all():
        raise ValueError("this selection repeats frames or goes back in time: pass fps= or times=")


class Timestamps:
    """When each frame is shown, in ticks: at an even `rate`, at `times`, or at the frames' `own`."""

    def __init__(self, container: str, fps: Any, times: Any, own: OwnTimes | None = None) -> None:
        self._container = container
        self._ticks: Ints | None = None  # of each frame, and of the end
        check_timing(fps, times, own)
        if fps is not None:
            self.rate = _as_rate(float(fps))
            self.tick = CLOCKS.get(container, 1 / self.rate)
            self._check(np.array([0, math.floor(1 / (self.rate * self.tick))]))
        elif times is not None:
            times = rising_times(times, False, "times")[0]
            is_own = own and np.array_equal(times, own.times)
            self._follow(own if own and is_own else OwnTimes(times, own.rate if own else None))
        elif own is None:
            raise ValueError(
                "these frames have no times of their own: pass fps=, or times= with seconds for each"
            )
        else:
            self._follow(own)

    @property
    def count(self) -> int | None:
        return None if self._ticks is None else len(self._ticks) - 1

    @property
    def has_gaps(self) -> bool:
        return self._ticks is not None and len(np.unique(np.diff(self._ticks))) > 1

    @property
    def ends_evenly(self) -> bool:
        """True if each of the last three frames lasts for the usual step, but for rounding."""
        steps = np.diff([] if self._ticks is None else self._ticks[-4:]) * float(self.tick)
        return bool((np.abs(steps - float(1 / self.rate)) <= min(ROUNDED_SECONDS, 0.1 / self.rate)).all())

    def ticks(self, frame: int) -> int:
        """A frame's time, or for the one after the last the end. Before the first, the usual step goes on."""
        step = 1 / (self.rate * self.tick)
        if self._ticks is None:
            return round(frame * step)
        return int(self._ticks[frame]) if frame >= 0 else frame * max(1, round(step))

    def seconds(self, count: int) -> Floats:
        """The times of so many frames, and their end."""
        ticks = (
            np.round(np.arange(count + 1) / float(self.rate * self.tick))
            if self._ticks is None
            else self._ticks
        )
        return ticks * float(self.tick)

    def _follow(self, own: OwnTimes) -> None:
        times, own_rate, last = own
        if not len(times):
            raise ValueError("there are no frames to write, or no times for them")
        precision, times = 2 * np.spacing(np.abs(times).max()), times - times[0]
        lone_rate = 1 / last if last else own_rate or 1
        self.rate, error = _grid(times, precision, own_rate) if len(times) > 1 else (_as_rate(lone_rate), 0.0)
        rounding = min(ROUNDED_SECONDS, 0.1 / self.rate)
        if self._container == "avi" and error > rounding:
            raise ValueError(
                ".avi holds only an even rate with gaps, and these times have none. Write .mp4, or pass fps=."
            )
        steps = last * self.rate if last else 1.0  # that the last frame lasts
        is_whole = round(steps) > 0 and abs(steps - round(steps)) / self.rate <= rounding
        is_even = self._container == "avi" or (is_whole and error <= EXACT_SECONDS + precision)
        fine = FINE_CLOCKS[bool(np.diff(times).min(initial=1) < 100 * FINE_CLOCKS[0])]
        self.tick = CLOCKS.get(self._container, 1 / self.rate if is_even else fine)
        if is_even and self._container in ("mp4", "mov") and times[-1] * self.rate > len(times) - 0.5:
            self.tick /= GAP_SUBDIVISION
        ticks = np.round(times / float(self.tick)).astype(np.int64)
        held = round((round(steps) if is_whole else steps) / (self.rate * self.tick))
        self._ticks = np.append(ticks, ticks[-1] + max(held, LEAST_TICKS.get(self._container, 1)))
        self._check(self._ticks)

    def _check(self, ticks: Ints) -> None:
        if self._container == "avi" and self.rate > MOST_AVI_RATE:
            raise TooFast(f".avi holds at most {MOST_AVI_RATE} fps", float(self.rate), MOST_AVI_RATE)
        steps, least = np.diff(ticks), LEAST_TICKS.get(self._container, 1)
        if (steps < least).any():
            raise TooFast(
                f"{self._container} cannot hold times that are less than {float(least * self.tick):g} s "
                f"apart, as those of frames {steps.argmin()} and {steps.argmin() + 1} are",
                float(self.rate),
                round(1 / (least * self.tick)),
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
