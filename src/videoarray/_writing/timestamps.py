"""Turn the frames' times into ticks of a clock that the container can hold."""

import math
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from videoarray._frame_source import FrameSource
from videoarray._model.index import Floats, Ints
from videoarray._model.options import rising_times

# A tick in seconds, for the containers that have no choice of it.
FIXED_TICKS = {"matroska": Fraction(1, 1000), "webm": Fraction(1, 1000), "gif": Fraction(1, 100)}
FINE_TICK = Fraction(1, 90_000)  # for uneven times
FINEST_TICK = Fraction(1, 1_000_000)  # for uneven times that are very close together
LEAST_STEP_TICKS = {"gif": 2}  # players show a shorter frame of a GIF for a tenth of a second
MOST_STEP_TICKS = {"avi": 60_000, "gif": 2**16 - 1, "mp4": 2**31 // 4, "mov": 2**31 // 4}  # FFmpeg's limits
EXACT_SECONDS = 1e-6  # a smaller error in a time counts as none
ROUNDED_SECONDS = 1.001e-3  # the error that a clock of milliseconds gives to an even rate
MOST_AVI_RATE = 1000
GAP_SUBDIVISION = 16  # with a tick a frame, regular gaps would read as a lower rate that was rounded


class TooFast(ValueError):
    """A container cannot hold a rate. Every `step`-th frame would fit, at `fps` or less."""

    def __init__(self, problem: str, rate: float, most_rate: int) -> None:
        super().__init__(problem, rate, most_rate)
        self.problem = problem
        self.step = max(2, math.ceil(rate / most_rate))
        self.fps = min(most_rate, max(1, round(rate / self.step)))

    def __str__(self) -> str:
        return (
            f"{self.problem}. Write .mp4, or take fewer frames, as with frames[::{self.step}]. To play all "
            "of them slowly, pass a lower fps=."
        )


class SourceTimes(NamedTuple):
    """The times, in seconds, that frames bring with them."""

    times: Floats
    video_rate: float | None = None  # the average of the video that they come from
    last_frame_seconds: float | None = None  # how long the last of them lasts


def source_times_of(source: FrameSource) -> SourceTimes | None:
    """The times of the frames, or None if they have none.

    The last frame lasts as long as it did in its video. If most of the frames skip others, as in ``x[::10]``,
    it lasts at least their usual step.
    """
    times, numbers = source.times, source.numbers
    if times is None:
        return None
    if not source.video:
        return SourceTimes(times)
    timeline = source.video.clock
    video_rate = len(timeline.times) / timeline.duration
    if numbers is None or not len(numbers):
        return SourceTimes(times, video_rate)
    edges = np.append(timeline.times, timeline.times[0] + timeline.duration)  # frames' starts, and the end
    steps = np.diff(times)
    if not np.allclose(steps, np.diff(edges[numbers]), rtol=0, atol=EXACT_SECONDS):
        return SourceTimes(times, video_rate)  # the user has set other times
    last_frame_seconds = float(edges[numbers[-1] + 1] - edges[numbers[-1]])
    mostly_skips = len(numbers) > 1 and (np.diff(numbers) != 1).mean() > 0.5
    if mostly_skips:
        last_frame_seconds = max(last_frame_seconds, float(np.median(steps)))
    return SourceTimes(times, video_rate, last_frame_seconds)


def check_timing(fps: Any, times: Any, source_times: SourceTimes | None) -> None:
    """Raise for a bad `fps`, or if the `source_times` are to be used and do not rise."""
    if fps is not None and times is not None:
        raise ValueError("fps and times exclude each other")
    if fps is not None:
        if isinstance(fps, bool) or not isinstance(fps, Real) or not 1e-4 < float(fps) < math.inf:
            raise ValueError(f"fps must be a number above 0.0001, not {fps!r}")
    elif times is None and source_times and not (np.diff(source_times.times) > 0).all():
        raise ValueError("this selection repeats frames or goes back in time: pass fps= or times=")


class Timestamps:
    """When each frame of a written file is shown, in ticks.

    They follow the user's `fps` or `times`, or else the `source_times`. Making them raises ValueError if the
    container cannot hold them.
    """

    rate: Fraction  # the usual number of frames a second
    tick: Fraction  # in seconds

    def __init__(self, container: str, fps: Any, times: Any, source_times: SourceTimes | None = None) -> None:
        self._container = container
        self._ticks: Ints | None = None  # of each frame, and of the end; None with `fps`
        check_timing(fps, times, source_times)
        if fps is not None:
            self._set_even_rate(float(fps))
        elif times is not None:
            self._set_times(_from_users_times(times, source_times))
        elif source_times is not None:
            self._set_times(source_times)
        else:
            raise ValueError(
                "these frames have no times of their own: pass fps=, or times= with seconds for each. A "
                "slice of va.imread(...) keeps the video's times, while one of a VideoArray does not."
            )

    @property
    def time_count(self) -> int | None:
        """The number of frames that have a time, or None if any number will do."""
        return None if self._ticks is None else len(self._ticks) - 1

    @property
    def has_gaps(self) -> bool:
        """True if the frames do not all last equally long."""
        return self._ticks is not None and len(np.unique(np.diff(self._ticks))) > 1

    @property
    def ends_evenly(self) -> bool:
        """True if each of the last three frames lasts for the usual step, but for rounding."""
        if self._ticks is None:
            return True
        last_steps_seconds = np.diff(self._ticks[-4:]) * float(self.tick)
        return bool((np.abs(last_steps_seconds - float(1 / self.rate)) <= self._rounding_seconds).all())

    @property
    def _rounding_seconds(self) -> float:
        """How far a time may be off the even rate and still count as on it."""
        return min(ROUNDED_SECONDS, 0.1 / self.rate)

    def ticks(self, frame: int) -> int:
        """A frame's time.

        The frame after the last gives the end, and before the first the usual step goes on.
        """
        usual_step = 1 / (self.rate * self.tick)
        if self._ticks is None:
            return round(frame * usual_step)
        if frame < 0:
            return frame * max(1, round(usual_step))
        return int(self._ticks[frame])

    def seconds(self, frame_count: int) -> Floats:
        """The times of all the frames, of which there are `frame_count`, followed by their end."""
        if self._ticks is not None:
            return self._ticks * float(self.tick)
        ticks = np.round(np.arange(frame_count + 1) / float(self.rate * self.tick))
        return ticks * float(self.tick)

    def _set_even_rate(self, fps: float) -> None:
        self.rate = _as_fraction(fps)
        self.tick = FIXED_TICKS.get(self._container, 1 / self.rate)
        shortest_step = math.floor(1 / (self.rate * self.tick))
        self._check_steps(np.array([shortest_step]))

    def _set_times(self, source_times: SourceTimes) -> None:
        """Choose the rate and the tick that suit these times, and round each time to a tick."""
        times, video_rate, last_frame_seconds = source_times
        if not len(times):
            raise ValueError("there are no frames to write, or no times for them")
        exact_seconds = EXACT_SECONDS + 2 * np.spacing(np.abs(times).max())  # large floats are coarse
        times = times - times[0]
        error_seconds = 0.0  # the furthest that a time is off the even rate
        if len(times) > 1:
            self.rate, error_seconds = _fit_even_rate(times, exact_seconds, video_rate)
        elif last_frame_seconds:
            self.rate = _as_fraction(1 / last_frame_seconds)
        else:
            self.rate = _as_fraction(video_rate or 1)
        if self._container == "avi" and error_seconds > self._rounding_seconds:
            raise ValueError(
                ".avi holds only an even rate with gaps, and these times have none. Write .mp4, or pass fps=."
            )

        # The last frame lasts for this many usual steps.
        last_steps = last_frame_seconds * self.rate if last_frame_seconds else 1.0
        whole_steps = round(last_steps)
        remainder_seconds = abs(last_steps - whole_steps) / self.rate
        lasts_whole_steps = whole_steps > 0 and remainder_seconds <= self._rounding_seconds
        if lasts_whole_steps:
            last_steps = whole_steps

        is_even = bool(lasts_whole_steps and error_seconds <= exact_seconds)
        self.tick = self._tick_for(times, is_even)
        ticks = np.round(times / float(self.tick)).astype(np.int64)
        last_frame_ticks = round(last_steps / (self.rate * self.tick))
        last_frame_ticks = max(last_frame_ticks, LEAST_STEP_TICKS.get(self._container, 1))
        self._ticks = np.append(ticks, ticks[-1] + last_frame_ticks)
        self._check_steps(np.diff(self._ticks))

    def _tick_for(self, times: Floats, is_even: bool) -> Fraction:
        """Choose the tick for times from 0.

        `is_even` says that all of them, and the end, are on the even rate.
        """
        if self._container in FIXED_TICKS:
            return FIXED_TICKS[self._container]
        if self._container == "avi":
            return 1 / self.rate
        if not is_even:
            shortest_step_seconds = np.diff(times).min(initial=1)
            return FINEST_TICK if shortest_step_seconds < 100 * FINE_TICK else FINE_TICK
        has_gaps = times[-1] * self.rate > len(times) - 0.5
        return 1 / self.rate / GAP_SUBDIVISION if has_gaps else 1 / self.rate

    def _check_steps(self, steps: Ints) -> None:
        """Raise unless the container can hold the rate, and these steps in ticks between frames."""
        if self._container == "avi" and self.rate > MOST_AVI_RATE:
            raise TooFast(f".avi holds at most {MOST_AVI_RATE} fps", float(self.rate), MOST_AVI_RATE)
        least_step = LEAST_STEP_TICKS.get(self._container, 1)
        if (steps < least_step).any():
            raise TooFast(
                f"{self._container} cannot hold times that are less than {float(least_step * self.tick):g} s "
                f"apart, as those of frames {steps.argmin()} and {steps.argmin() + 1} are",
                float(self.rate),
                round(1 / (least_step * self.tick)),
            )
        if (steps > MOST_STEP_TICKS.get(self._container, math.inf)).any():
            raise ValueError(
                f"{self._container} cannot hold the gap after frame {steps.argmax()}. Write .mkv, or pass "
                f"fps=."
            )


def _from_users_times(times: Any, source_times: SourceTimes | None) -> SourceTimes:
    """Check the user's `times`, and add what is known from the frames' video and still holds."""
    seconds, _ = rising_times(times, False, "times")
    if source_times is None:
        return SourceTimes(seconds)
    if np.array_equal(seconds, source_times.times):
        return source_times
    return SourceTimes(seconds, source_times.video_rate)


def _as_fraction(rate: float) -> Fraction:
    """The simplest fraction that is this rate, such as 30000/1001."""
    for most_denominator in (1, 1001, 10_000):
        fraction = Fraction(rate).limit_denominator(most_denominator)
        if abs(fraction - rate) <= 1e-7 * rate:
            return fraction
    return Fraction(rate).limit_denominator(max(1, int(2**24 / max(rate, 256))))


def _fit_even_rate(times: Floats, exact_seconds: float, video_rate: float | None) -> tuple[Fraction, float]:
    """Find the even rate, with gaps, that best fits times that start at 0.

    Gives the rate, and the furthest that a time is off it. A fit within `exact_seconds` is preferred to one
    within rounding. If there is neither, the rate is that of the median step, and the error is infinite.
    """
    steps = np.diff(times)
    guessed_steps: list[float] = [np.median(steps), steps.min()]
    if video_rate:
        guessed_steps.append(1 / video_rate)
    fits = []
    for guessed_step in guessed_steps:
        # Each frame's place among the evenly spaced slots, of which a gap leaves some empty.
        slots = np.append(0, np.cumsum(np.maximum(1, np.round(steps / guessed_step))))
        mean_rate = slots[-1] / times[-1]
        whole_rate = Fraction(max(1, round(mean_rate)))
        for rate in (whole_rate, _as_fraction(mean_rate)):
            fits.append((rate, float(np.abs(times - slots / float(rate)).max())))
    for most_error_seconds in (exact_seconds, ROUNDED_SECONDS):
        for rate, error_seconds in fits:
            if error_seconds <= most_error_seconds:
                return rate, error_seconds
    return _as_fraction(1 / float(np.median(steps))), math.inf
