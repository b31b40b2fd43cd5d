"""Strictly rising seconds from whatever timestamps a file has."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Floats

FALLBACK_RATE = 25.0


class StreamClock(NamedTuple):
    """How a stream's timestamps are to be read."""

    tick: Fraction
    rate: float
    kind: str  # "pts"; "slots" where packets are only numbered, as in AVI; "none" in elementary streams
    made_up: bool = False  # FFmpeg guessed the rate
    reorders: bool = False


class FrameTimes(NamedTuple):
    """The frames' times, counted from the first, and whether they had to be repaired."""

    times: Floats
    start_seconds: float
    duration_seconds: float
    repaired: bool


def frame_times(candidates: list[Floats], tick: Fraction, rate: float) -> FrameTimes:
    """Times from the soundest of several series of ticks. `rate` is the header's, or 0."""
    ticks = min(candidates, key=lambda series: np.count_nonzero(~(np.diff(series) > 0)))
    known = np.flatnonzero(~np.isnan(ticks))
    origin = ticks[known[0]] if len(known) else 0.0
    seconds = (ticks - origin) * tick.numerator / tick.denominator
    if len(known) > 1 and not seconds[known].any() and rate * tick > 0.9:
        rate = 0  # with no steps to go by, FFmpeg offers the clock's rate as the video's
    repaired = len(known) < len(ticks) or not (np.diff(seconds) > 0).all()
    even_rate = _even_rate(seconds, known, float(tick), rate, fit=repaired)
    grid = np.arange(len(ticks)) / (even_rate or rate or FALLBACK_RATE)
    if even_rate and not repaired:  # a coarse clock makes an even rate look like one with gaps
        repaired = bool(len(ticks) > 2 and np.ptp(np.diff(seconds)) > 0.4 / even_rate)
    if repaired:
        seconds = grid if even_rate else _repair(seconds, known)
        seconds = seconds if (np.diff(seconds) > 0).all() and np.isfinite(seconds).all() else grid
    if even_rate or len(seconds) == 1:
        duration = len(seconds) / (even_rate or rate or FALLBACK_RATE)
    else:
        duration = seconds[-1] + np.median(np.diff(seconds))
    duration = max(duration, np.nextafter(seconds[-1], np.inf))
    return FrameTimes(seconds, float(origin * tick), float(duration), repaired)


def _even_rate(seconds: Floats, known: NDArray[np.intp], tick: float, rate: float, fit: bool) -> float:
    """A rate that explains every stamp but for rounding, or 0.

    The header's is tried first, and with `fit` then the stamps' own, from its roundest form on.
    """
    stamps = seconds[known]
    if not len(stamps):
        return rate
    rates = [rate] if rate else []
    if fit and stamps[-1] > stamps[0] and (slope := np.polyfit(known, stamps, 1)[0]) > 0:
        rates += [float(f"{1 / slope:.{digits}g}") for digits in range(1, 10)]
    rising = (np.diff(stamps) > 0).all()
    for candidate in rates:
        # Where a tick is about as long as a frame, a tick too many between rising stamps is a dropped frame.
        rounding = tick * (0.999 if rising and tick * candidate > 0.9 else 1.001)
        if np.ptp(stamps - known / candidate) <= rounding:
            return candidate
    return 0


def _repair(seconds: Floats, known: NDArray[np.intp]) -> Floats:
    """Spread frames evenly between the stamps that can be used, and go on at the usual step elsewhere."""
    anchors = known[np.diff(seconds[known], prepend=np.nan) != 0]
    spans, counts = np.diff(seconds[anchors]), np.diff(anchors)
    if not (spans > 0).any():
        return np.zeros_like(seconds)
    usual = np.median((spans / counts)[spans > 0])
    each = np.where(spans > 0, spans / counts, usual)
    steps = np.full(len(seconds) - 1, usual)
    # Where frames were dropped as well, the gap stays one gap.
    has_gap = each > 1.5 * usual
    steps[anchors[0] : anchors[-1]] = np.repeat(np.where(has_gap, usual, each), counts)
    steps[anchors[1:][has_gap] - 1] += (spans - usual * counts)[has_gap]
    return np.concatenate([[0.0], np.cumsum(steps)])
