"""The times of a plane's frames, within each file and from one file to the next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import pairwise

import numpy as np

from videoarray._model.index import Floats, Ints
from videoarray._scanning.timing import FALLBACK_RATE, frame_times
from videoarray._tiff.labels import Labels

ROUNDING_SECONDS = 1e-9


@dataclass(frozen=True, eq=False)
class PlaneTiming:
    """The times of the frames that one file has of a plane. All times and lengths are in seconds."""

    recording: int  # files with the same number count their time points and seconds from one start
    labels: Labels  # of all the file's pages
    time_points: Ints  # the frames' numbers along T
    times: Floats
    step: float  # the usual one from a frame to the next
    is_stamped: bool  # the `times` are timestamps on the recording's clock, and not counted in steps
    is_made_up: bool  # they rest on a guess or a repair
    stated_duration: float | None = None  # until the next file's first frame

    @property
    def span(self) -> float:
        """From the first frame to the start of the last."""
        return float(self.times[-1] - self.times[0])

    @property
    def duration(self) -> float:
        return self.stated_duration or self.span + self.step


def timing_of(recording: int, labels: Labels, rows: Ints) -> PlaneTiming:
    """Time the pages in these rows: by their timestamps, by the stated step, or else at a made-up rate."""
    time_points = labels.axes["T"][rows]
    make_timing = partial(PlaneTiming, recording, labels, time_points)
    stamps = _timestamps_of(labels, rows)
    valid_stamps = stamps[np.isfinite(stamps)]
    if len(valid_stamps) > 1 and np.ptp(valid_stamps) > 0:  # some programs fill in zeros
        rising = frame_times([stamps * 1e9], Fraction(1, 10**9), 0)
        times = rising.times + rising.start_seconds
        return make_timing(
            times, float(np.median(np.diff(times))), is_stamped=True, is_made_up=rising.repaired
        )

    has_step = 0 < labels.step_seconds < math.inf
    step = labels.step_seconds if has_step else 1 / FALLBACK_RATE
    is_step_made_up = labels.is_step_guessed or not has_step
    if len(rows) == 1 and len(valid_stamps) == 1:
        return make_timing(stamps, step, is_stamped=True, is_made_up=is_step_made_up)
    if not (np.diff(time_points) > 0).all():  # they repeat, so the frames can only be counted
        return make_timing(np.arange(len(rows)) * step, step, is_stamped=False, is_made_up=True)
    # A channel may have been taken only at every second or third time point.
    stride = int(np.median(np.diff(time_points))) if len(rows) > 1 else 1
    times = (time_points - time_points[0]) * step
    return make_timing(times, stride * step, is_stamped=False, is_made_up=is_step_made_up)


def _timestamps_of(labels: Labels, rows: Ints) -> Floats:
    """The timestamps of the pages in these rows, or NaN.

    Some programs stamp only one plane of each time point. If these pages have no timestamps, they take that
    plane's, unless the file has several stage positions.
    """
    is_stamped = np.isfinite(labels.times) & (labels.axes["T"] >= 0)
    if is_stamped[rows].any() or not is_stamped.any() or len(labels.numbers_along("R")) > 1:
        return labels.times[rows]
    stamped_time_points = labels.axes["T"][is_stamped].tolist()
    stamp_of_time_point = dict(zip(stamped_time_points, labels.times[is_stamped].tolist(), strict=True))
    return np.array([stamp_of_time_point.get(point, math.nan) for point in labels.axes["T"][rows].tolist()])


def join_timings(timings: Sequence[PlaneTiming]) -> list[PlaneTiming]:
    """Make each of these consecutive files last until the next begins, where the metadata says when that is.

    Where it does not, a pause may be hidden between them, so the timestamps of the earlier count as made up.
    """
    intervals = [_seconds_between(early, late) for early, late in pairwise(timings)]
    joined: list[PlaneTiming] = []
    for number, timing in enumerate(timings):
        is_last = number == len(timings) - 1
        seconds_from_previous = intervals[number - 1] if number else None
        seconds_to_next = None if is_last else intervals[number]
        has_one_frame = len(timing.times) == 1
        if has_one_frame and seconds_to_next:
            timing = _with_measured_step(timing, seconds_to_next)
        elif has_one_frame and is_last and seconds_from_previous:  # it lasts as long as the frame before it
            previous = joined[-1]
            timing = _with_measured_step(timing, previous.duration - previous.span)
        elif seconds_to_next and abs(seconds_to_next - timing.duration) > ROUNDING_SECONDS:
            timing = replace(timing, stated_duration=seconds_to_next)
        elif not seconds_to_next and not is_last and timing.is_stamped:
            timing = replace(timing, is_made_up=True)
        joined.append(timing)
    return joined


def _with_measured_step(timing: PlaneTiming, step: float) -> PlaneTiming:
    """Give a file of one frame a step from its neighbours.

    That is not made up if the file has a real clock.
    """
    return replace(timing, step=step, is_made_up=timing.is_made_up and not _has_clock(timing))


def _has_clock(timing: PlaneTiming) -> bool:
    """True if the file has a date, or timestamps that are not all zero."""
    has_timestamps = timing.is_stamped and bool(np.nanmax(np.abs(timing.labels.times)))
    return has_timestamps or math.isfinite(timing.labels.date)


def _seconds_between(early: PlaneTiming, late: PlaneTiming) -> float | None:
    """The seconds from the first frame of one file to that of the next, or None if that is not known.

    Timestamps on one clock tell best. Failing those, time points do within a recording, and dates between
    two.
    """
    is_one_recording = early.recording == late.recording
    if early.is_stamped and late.is_stamped and late.times[0] > early.times[-1]:
        clock_runs_on = np.nanmin(late.labels.times) >= np.nanmax(early.labels.times)
        if is_one_recording or clock_runs_on:
            return float(late.times[0] - early.times[0])
    if is_one_recording:
        return _seconds_by_time_points(early, late)
    return _seconds_by_dates(early, late)


def _seconds_by_time_points(early: PlaneTiming, late: PlaneTiming) -> float | None:
    """As `_seconds_between`, by counting the steps from one file's last time point to the next's first."""
    step_count = late.time_points[0] - early.time_points[-1]
    if step_count <= 0 or early.is_made_up:
        return None
    is_step_measured = early.is_stamped and len(early.times) > 1
    step = early.step if is_step_measured else early.labels.step_seconds
    return early.span + float(step_count) * step


def _seconds_by_dates(early: PlaneTiming, late: PlaneTiming) -> float | None:
    """As `_seconds_between`, by the files' dates.

    The result is None if the later would begin before the earlier's last frame.
    """
    seconds = float(late.labels.date - early.labels.date + (late.times[0] - early.times[0]))
    if math.isnan(seconds) or (early.is_made_up and len(early.times) > 1):
        return None
    # Dates in whole seconds cannot show a pause of less than one, so then there is taken to be none.
    are_dates_rounded = early.labels.date.is_integer() and late.labels.date.is_integer()
    if are_dates_rounded and not early.is_made_up and abs(seconds - early.duration) < 1:
        return early.duration
    return seconds if seconds > early.span else None
