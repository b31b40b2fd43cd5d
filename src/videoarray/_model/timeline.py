"""Look up frames by their times."""

import datetime
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from videoarray._model.index import Floats, Ints

ARITHMETIC_SECONDS = 1e-9  # i / fps must not round down to frame i - 1
UNIT_ROUNDING = {"ms": 1e-3 - ARITHMETIC_SECONDS, "us": 1e-6, "ns": 1e-9}  # whole seconds are meant exactly
GAP_STEPS = 1.5  # a step this many times the usual one has lost a frame
COARSEST_TICK_SECONDS = 1 / 599  # QuickTime's; a coarser clock counts frames, and rounds nothing


def clock_rounding(times: Floats) -> float:
    """How much later than its true time a frame may be stamped: a tick, where the steps show rounding."""
    steps = np.unique(np.diff(times))
    differences = np.diff(steps)
    tick = differences[differences > 100 * ARITHMETIC_SECONDS].min(initial=np.inf)
    return float(tick) * 0.999 if tick < COARSEST_TICK_SECONDS and tick < steps[0] / 2 else 0.0


def frames_at(times: Floats, duration: float, rounding: float, moments: ArrayLike) -> Ints:
    """The frame on screen at each moment. One within rounding of the next frame's time is that frame's."""
    seconds, precision = in_seconds(moments)
    frames: Ints = np.asarray(times.searchsorted(seconds + ARITHMETIC_SECONDS, "right") - 1)
    following = times[np.minimum(frames + 1, len(times) - 1)]
    early_by = following - seconds
    is_nearer = (frames < 0) | (early_by < seconds - times[frames])
    frames += (frames + 1 < len(times)) & (early_by <= rounding + precision) & is_nearer
    start, end = times[0], times[0] + duration
    if (outside := (frames < 0) | ~(seconds + ARITHMETIC_SECONDS < end)).any():
        moment = seconds[outside][0]
        raise ValueError(f"{moment} s is outside the video, which runs from {start} s to {end} s")
    return frames


def in_seconds(moments: ArrayLike) -> tuple[Floats, Any]:
    """Numbers or time spans as float64 seconds, and how far their own type may have rounded each."""
    given = np.asarray(moments)
    objects = list(given.flat) if given.dtype.kind == "O" else []
    if any(are_spans := [isinstance(item, datetime.timedelta | np.timedelta64) for item in objects]):
        if not all(are_spans):
            raise TypeError("times must be all seconds or all time spans, not a mixture")
        spans = [getattr(item, "asm8", None) or np.timedelta64(item) for item in objects]  # pandas has ns
        given = np.array(spans).reshape(given.shape)
    if given.dtype.kind == "M" or any(isinstance(item, datetime.date) for item in objects):
        raise TypeError(
            "times must be seconds or time spans, not dates. Subtract the date of the first frame."
        )
    if given.dtype.kind == "m":
        unit = np.datetime_data(given.dtype)[0]
        if unit in ("generic", "Y", "M"):
            raise TypeError(f"a time span needs a unit of fixed length, such as 'ms', not {given.dtype}")
        return np.asarray(given / np.timedelta64(1, "s"), np.float64), UNIT_ROUNDING.get(unit, 0)
    rounding = np.spacing(np.abs(np.nan_to_num(given, posinf=0, neginf=0))) if given.dtype.kind == "f" else 0
    return given.astype(np.float64), np.asarray(rounding, np.float64)


def gaps(times: Floats) -> Ints:
    """The frames that follow a gap in time."""
    if not len(steps := np.diff(times)):
        return np.zeros(0, np.int64)
    # The upper quartile, not the median: a coarse clock makes steps of two sizes out of an even rate.
    usual = max(np.median(steps), min(np.percentile(steps, 75), np.median(steps) * 1.2))
    return np.flatnonzero(steps > GAP_STEPS * usual * 1.001) + 1
