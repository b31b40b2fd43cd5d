"""The times of a plane's frames, within each file and from one file to the next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise

import numpy as np

from videoarray._model.index import Floats, Ints
from videoarray._scanning.images import FPS
from videoarray._scanning.timing import frame_times
from videoarray._tiff.labels import Labels

ROUNDING_SECONDS = 1e-9


@dataclass(frozen=True, eq=False)
class Timing:
    """The frames of a plane in one file."""

    recording: int
    labels: Labels  # of all the file's pages
    moments: Ints  # the frames' numbers along T
    times: Floats
    step: float  # the usual one
    is_stamped: bool  # the `times` are on the recording's clock
    is_made_up: bool
    stated_duration: float | None = None  # until the next file's first frame

    @property
    def span(self) -> float:
        return float(self.times[-1] - self.times[0])

    @property
    def duration(self) -> float:
        return self.stated_duration or self.span + self.step


def timing_of(recording: int, labels: Labels, rows: Ints) -> Timing:
    """By the frames' stamps, or else by the stated step, or else at a rate that is made up."""
    moments, stamps = labels.axes["T"][rows], _stamps(labels, rows)
    has_step = 0 < labels.step < math.inf
    step = labels.step if has_step else 1 / FPS
    known = stamps[np.isfinite(stamps)]
    if len(known) > 1 and np.ptp(known) > 0:  # some programs fill in zeros
        timed = frame_times([stamps * 1e9], Fraction(1, 10**9), 0)
        times = timed.times + timed.start_seconds
        return Timing(
            recording, labels, moments, times, float(np.median(np.diff(times))), True, timed.repaired
        )
    is_made_up = labels.is_step_guessed or not has_step
    if len(rows) == len(known) == 1:
        return Timing(recording, labels, moments, stamps, step, True, is_made_up)
    is_rising = bool((np.diff(moments) > 0).all())
    steps = moments - moments[0] if is_rising else np.arange(len(rows))
    if len(rows) > 1 and (stride := int(np.median(np.diff(steps)))) > 1:  # a channel that skips moments
        return Timing(recording, labels, moments, steps * step, stride * step, False, is_made_up)
    return Timing(recording, labels, moments, steps * step, step, False, is_made_up or not is_rising)


def _stamps(labels: Labels, rows: Ints) -> Floats:
    """Some programs stamp only one plane of each moment."""
    is_stamped = np.isfinite(labels.times) & (labels.axes["T"] >= 0)
    if is_stamped[rows].any() or not is_stamped.any() or len(labels.values("R")) > 1:
        return labels.times[rows]
    stamps = dict(zip(labels.axes["T"][is_stamped].tolist(), labels.times[is_stamped].tolist(), strict=True))
    return np.array([stamps.get(moment, math.nan) for moment in labels.axes["T"][rows].tolist()])


def joined(timings: Sequence[Timing]) -> list[Timing]:
    """The files in a row, each lasting until the next begins. A clock that starts again hides a pause."""
    stated = [_seconds_between(early, late) for early, late in pairwise(timings)]
    result: list[Timing] = []
    for timing, before, after in zip(timings, [None, *stated], [*stated, None], strict=True):
        is_last = len(result) == len(stated)
        if len(timing.times) == 1 and (after or (before and is_last)):
            step = after or result[-1].duration - result[-1].span
            timing = replace(timing, step=step, is_made_up=timing.is_made_up and not _has_clock(timing))
        elif after and abs(after - timing.duration) > ROUNDING_SECONDS:
            timing = replace(timing, stated_duration=after)
        elif not after and not is_last and timing.is_stamped:
            timing = replace(timing, is_made_up=True)
        result.append(timing)
    return result


def _has_clock(timing: Timing) -> bool:
    return (timing.is_stamped and bool(np.nanmax(np.abs(timing.labels.times)))) or math.isfinite(
        timing.labels.date
    )


def _seconds_between(early: Timing, late: Timing) -> float | None:
    """From the first frame of one file to that of the next, if their metadata tells."""
    is_one_recording = early.recording == late.recording
    if early.is_stamped and late.is_stamped and late.times[0] > early.times[-1]:
        runs_on = np.nanmin(late.labels.times) >= np.nanmax(early.labels.times)
        if is_one_recording or runs_on:
            return float(late.times[0] - early.times[0])
    if is_one_recording:
        is_later = late.moments[0] > early.moments[-1] and not early.is_made_up
        step = early.step if early.is_stamped and len(early.times) > 1 else early.labels.step
        return early.span + float(late.moments[0] - early.moments[-1]) * step if is_later else None
    seconds = float(late.labels.date - early.labels.date + (late.times[0] - early.times[0]))
    if math.isnan(seconds) or (early.is_made_up and len(early.times) > 1):
        return None
    is_rounded = early.labels.date.is_integer() and late.labels.date.is_integer()
    if is_rounded and not early.is_made_up and abs(seconds - early.duration) < 1:
        return early.duration
    return seconds if seconds > early.span else None
