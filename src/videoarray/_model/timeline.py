"""Look up frames by their times."""

import datetime
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from videoarray._model import dates
from videoarray._model.index import Floats, Ints

ARITHMETIC_SECONDS = 1e-9  # i / fps must not round down to frame i - 1
UNIT_ROUNDING = {"ms": 1e-3 - ARITHMETIC_SECONDS, "us": 1e-6, "ns": 1e-9}  # whole seconds are meant exactly
COARSEST_SECONDS = 2
GAP_STEPS = 1.5  # a step this many times the usual one has lost a frame
COARSEST_TICK_SECONDS = 1 / 599  # QuickTime's; a coarser clock counts frames, and rounds nothing


def clock_rounding(times: Floats) -> float:
    """How much later than its true time a frame may be stamped: a tick, where the steps show rounding."""
    steps = np.unique(np.diff(times))
    differences = np.diff(steps)
    tick = differences[differences > 100 * ARITHMETIC_SECONDS].min(initial=np.inf)
    return float(tick) * 0.999 if tick < COARSEST_TICK_SECONDS and tick < steps[0] / 2 else 0.0


class Timeline(NamedTuple):
    """A video's times, and what a lookup needs to know of them."""

    times: Floats
    duration: float
    rounding: float  # see `clock_rounding`
    first_date: dates.FirstDate | None


def frames_at(
    timeline: Timeline, moments: ArrayLike, nearest: bool = False, tolerance: Any = None
) -> tuple[Ints, NDArray[np.bool_]]:
    """The frame for each moment, and whether it has one. One within rounding of a frame's time is that
    frame's.
    """
    times, (seconds, precision) = timeline.times, in_seconds(moments, timeline.first_date)
    if np.any(precision > COARSEST_SECONDS):
        raise ValueError(
            "these times are too large for their dtype to tell frames apart. Keep them as float64."
        )
    precision = precision + np.spacing(
        np.abs(times[[0, -1]]).max()
    )  # seconds since 1970 have few digits to spare
    frames: Ints = np.asarray(times.searchsorted(seconds + ARITHMETIC_SECONDS, "right") - 1)
    early_by = times[np.minimum(frames + 1, len(times) - 1)] - seconds
    is_nearer = (frames + 1 < len(times)) & ((frames < 0) | (early_by < seconds - times[frames]))
    is_rounded = is_nearer & (early_by <= timeline.rounding + precision)
    found = ((frames >= 0) | is_rounded) & (seconds + ARITHMETIC_SECONDS < times[0] + timeline.duration)
    frames += is_nearer if nearest else is_rounded
    if tolerance is not None:
        most = in_seconds(tolerance, None)[0]
        if most.ndim or not most >= 0:
            raise ValueError(f"tolerance must be 0 or more seconds, a time span or None, not {tolerance!r}")
        is_near = np.abs(times[frames] - seconds) <= most + precision + timeline.rounding + ARITHMETIC_SECONDS
        found = is_near if nearest else found & is_near
    return frames, np.asarray(found & ~np.ma.getmaskarray(moments) if np.ma.isMaskedArray(moments) else found)


def stretch(timeline: Timeline, start: Any, stop: Any) -> tuple[float, float]:
    """Two moments in seconds. They default to the ends of the video."""
    usual = float(timeline.times[0]), float(timeline.times[0] + timeline.duration)
    first, last = (
        own if given is None else float(in_seconds(given, timeline.first_date)[0])
        for given, own in zip((start, stop), usual, strict=True)
    )
    if not -np.inf < first <= last < np.inf:
        raise ValueError(f"start and stop must be finite and in order, not {first} s and {last} s")
    return first, last


def refusal(timeline: Timeline, moments: ArrayLike, found: NDArray[np.bool_], tolerance: Any) -> ValueError:
    """Names the first moment that has no frame."""
    moment, start = in_seconds(moments, timeline.first_date)[0][~found][0], timeline.times[0]
    problem = f"is outside the video, which runs from {start} s to {start + timeline.duration} s"
    if tolerance is not None and start <= moment < start + timeline.duration:
        problem = f"has no frame within the tolerance of {tolerance}"
    return ValueError(f'{moment} s {problem}. Pass missing="mask" to mask such times.')


def in_seconds(moments: ArrayLike, first_date: dates.FirstDate | None) -> tuple[Floats, Any]:
    """Numbers, time spans or dates as float64 seconds, and how far their own type may have rounded each."""
    given = np.asarray(moments)
    objects = list(given.flat) if given.dtype.kind == "O" else []
    if any(are_spans := [isinstance(item, datetime.timedelta | np.timedelta64) for item in objects]):
        if not all(is_span or item != item for is_span, item in zip(are_spans, objects, strict=True)):
            raise TypeError("times must be all seconds or all time spans, not a mixture")
        spans = [  # pandas has nanoseconds, and its NaT is a date
            np.timedelta64("NaT", "ns")
            if item != item
            else getattr(item, "asm8", None) or np.timedelta64(item)
            for item in objects
        ]
        given = np.array(spans).reshape(given.shape)
    if dates.are_dates(given):
        if not first_date:
            raise TypeError(
                "times must be seconds or time spans, not dates, unless the video's timestamps= are dates. "
                "Subtract the date of the first frame."
            )
        found, zone = dates.parsed(given)
        if bool(zone) != bool(first_date[1]) and not np.isnat(found).all():
            remedy = "Give them one, as pandas's tz_localize does" if first_date[1] else "Leave theirs out"
            raise TypeError(
                f"these dates and the video's must both have a time zone, or both lack one. {remedy}."
            )
        return dates.since(found, first_date[0]), UNIT_ROUNDING.get(
            "us" if objects else np.datetime_data(found.dtype)[0], 0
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
