"""Strictly rising seconds from whatever timestamps a file has."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
FALLBACK_RATE = 25.0


class Timing(NamedTuple):
    times: Floats
    start_seconds: float
    duration_seconds: float
    repaired: bool


def frame_times(candidates: list[Floats], tick: Fraction, rate: float) -> Timing:
    """Times from the soundest of several series of ticks. `rate` is the header's, or 0."""
    ticks = min(candidates, key=lambda series: np.count_nonzero(~(np.diff(series) > 0)))
    known = np.flatnonzero(~np.isnan(ticks))
    origin = ticks[known[0]] if len(known) else 0.0
    seconds = (ticks - origin) * tick.numerator / tick.denominator
    grid = np.arange(len(ticks)) / (rate or FALLBACK_RATE)
    repaired = len(known) < len(ticks) or not (np.diff(seconds) > 0).all()
    on_grid = bool(rate) and bool((np.abs(seconds - grid)[known] <= tick * 1.001).all())
    if repaired:
        seconds = grid if on_grid else _repair(seconds, known)
        seconds = seconds if (np.diff(seconds) > 0).all() and np.isfinite(seconds).all() else grid
    if (on_grid and tick < 0.9 / rate) or len(seconds) == 1:
        duration = max(len(seconds) / (rate or FALLBACK_RATE), float(np.nextafter(seconds[-1], np.inf)))
    else:
        duration = seconds[-1] + np.median(np.diff(seconds))
    return Timing(seconds, float(origin * tick), float(duration), repaired)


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
