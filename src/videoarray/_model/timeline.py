"""Look up frames by their times."""

import datetime
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from videoarray._model import dates
from videoarray._model.index import Floats, Ints

ARITHMETIC_SECONDS = 1e-9  # i / fps must not round down to frame i - 1
# How far a date or a time span may have been rounded, by its unit. Whole seconds are meant exactly.
UNIT_ROUNDING = {"ms": 1e-3 - ARITHMETIC_SECONDS, "us": 1e-6, "ns": 1e-9}
COARSEST_SECONDS = 2  # times whose dtype rounds them by more are refused
GAP_STEPS = 1.5  # a step this many times the usual one has lost a frame
COARSEST_TICK_SECONDS = 1 / 599  # QuickTime's; a coarser clock counts frames, and rounds nothing
_SPAN_TYPES = (datetime.timedelta, np.timedelta64)


def clock_rounding(times: Floats) -> float:
    """How many seconds later than its true time a frame may be stamped.

    A clock of milliseconds gives 30 frames a second steps of both 33 and 34 ms. The least difference between
    two sizes of step is thus the clock's tick. Where the steps show no such rounding, this is 0.
    """
    step_sizes = np.unique(np.diff(times))
    differences = np.diff(step_sizes)
    tick = differences[differences > 100 * ARITHMETIC_SECONDS].min(initial=np.inf)
    if tick < COARSEST_TICK_SECONDS and tick < step_sizes[0] / 2:
        return float(tick) * 0.999
    return 0.0


class Timeline(NamedTuple):
    """A video's times, and what a lookup needs to know of them."""

    times: Floats
    duration: float
    rounding: float  # see `clock_rounding`
    first_date: dates.FirstDate | None


def frames_at(
    timeline: Timeline, moments: ArrayLike, nearest: bool = False, tolerance: Any = None
) -> tuple[Ints, NDArray[np.bool_]]:
    """Look up the frame that is shown at each moment, or with `nearest` the one whose time is closest.

    Returns the frames, and for each moment whether it has one. It has none if it is masked, outside the
    video, or further than `tolerance` from its frame; but `nearest` with a tolerance also reaches outside.
    A moment that is just before a frame's time only through rounding counts as that frame's.
    """
    times = timeline.times
    seconds, precision = in_seconds(moments, timeline.first_date)
    if np.any(precision > COARSEST_SECONDS):
        raise ValueError(
            "these times are too large for their dtype to tell frames apart. Keep them as float64."
        )
    largest_time = np.abs(times[[0, -1]]).max()
    precision = precision + np.spacing(largest_time)  # seconds since 1970 have few digits to spare

    # First the frame at or before each moment, which is -1 before the video. Then perhaps the next.
    frames: Ints = np.asarray(times.searchsorted(seconds + ARITHMETIC_SECONDS, "right") - 1)
    until_next = times[np.minimum(frames + 1, len(times) - 1)] - seconds
    next_is_nearer = (frames + 1 < len(times)) & ((frames < 0) | (until_next < seconds - times[frames]))
    next_is_meant = next_is_nearer & (until_next <= timeline.rounding + precision)
    is_after_start = (frames >= 0) | next_is_meant
    has_frame = is_after_start & (seconds + ARITHMETIC_SECONDS < times[0] + timeline.duration)
    frames += next_is_nearer if nearest else next_is_meant

    if tolerance is not None:
        allowed = _tolerance_in_seconds(tolerance) + precision + timeline.rounding + ARITHMETIC_SECONDS
        is_near = np.abs(times[frames] - seconds) <= allowed
        has_frame = is_near if nearest else has_frame & is_near
    if np.ma.isMaskedArray(moments):
        has_frame = has_frame & ~np.ma.getmaskarray(moments)
    return frames, np.asarray(has_frame)


def _tolerance_in_seconds(tolerance: Any) -> Floats:
    seconds, _ = in_seconds(tolerance, None)
    if seconds.ndim or not seconds >= 0:
        raise ValueError(f"tolerance must be 0 or more seconds, a time span or None, not {tolerance!r}")
    return seconds


def time_range(timeline: Timeline, start: Any, stop: Any) -> tuple[float, float]:
    """The start and stop of a time range, in seconds. Where one is None, it is that end of the video."""

    def to_seconds(moment: Any, default: float) -> float:
        if moment is None:
            return float(default)
        seconds, _ = in_seconds(moment, timeline.first_date)
        return float(seconds)

    start_seconds = to_seconds(start, default=timeline.times[0])
    stop_seconds = to_seconds(stop, default=timeline.times[0] + timeline.duration)
    if not -np.inf < start_seconds <= stop_seconds < np.inf:
        raise ValueError(
            f"start and stop must be finite and in order, not {start_seconds} s and {stop_seconds} s"
        )
    return start_seconds, stop_seconds


def no_frame_error(
    timeline: Timeline, moments: ArrayLike, has_frame: NDArray[np.bool_], tolerance: Any
) -> ValueError:
    """The error that names the first moment for which `frames_at` found no frame, and says why."""
    seconds, _ = in_seconds(moments, timeline.first_date)
    moment = seconds[~has_frame][0]
    start = timeline.times[0]
    end = start + timeline.duration
    if tolerance is not None and start <= moment < end:
        problem = f"has no frame within the tolerance of {tolerance}"
    else:
        problem = f"is outside the video, which runs from {start} s to {end} s"
    return ValueError(f'{moment} s {problem}. Pass missing="mask" to mask such times.')


def in_seconds(moments: ArrayLike, first_date: dates.FirstDate | None) -> tuple[Floats, Any]:
    """Numbers, time spans or dates as float64 seconds, and how far their own type may have rounded each.

    Dates are counted from `first_date`.
    """
    values = np.asarray(moments)
    if values.dtype.kind == "O" and any(isinstance(item, _SPAN_TYPES) for item in values.flat):
        values = _as_timedelta64(values)
    if dates.are_dates(values):
        return _dates_in_seconds(values, first_date)
    if values.dtype.kind == "m":
        unit, _ = np.datetime_data(values.dtype)
        if unit in ("generic", "Y", "M"):
            raise TypeError(f"a time span needs a unit of fixed length, such as 'ms', not {values.dtype}")
        return np.asarray(values / np.timedelta64(1, "s"), np.float64), UNIT_ROUNDING.get(unit, 0)
    rounding = 0
    if values.dtype.kind == "f":
        rounding = np.spacing(np.abs(np.nan_to_num(values, posinf=0, neginf=0)))
    return values.astype(np.float64), np.asarray(rounding, np.float64)


def _as_timedelta64(objects: NDArray[Any]) -> NDArray[Any]:
    """Convert an array of Python's, NumPy's or pandas's time spans. NaN and any NaT become NumPy's NaT."""
    spans = []
    for item in objects.flat:
        if item != item:  # pandas's NaT, which is a date, is caught here too
            spans.append(np.timedelta64("NaT", "ns"))
        elif isinstance(item, _SPAN_TYPES):
            with_nanoseconds = getattr(item, "asm8", None)  # only pandas has it
            spans.append(with_nanoseconds or np.timedelta64(item))
        else:
            raise TypeError("times must be all seconds or all time spans, not a mixture")
    return np.array(spans).reshape(objects.shape)


def _dates_in_seconds(values: NDArray[Any], first_date: dates.FirstDate | None) -> tuple[Floats, float]:
    """Dates as seconds since the video's first date, and how far their unit may have rounded them."""
    if not first_date:
        raise TypeError(
            "times must be seconds or time spans, not dates, unless the video's timestamps= are dates. "
            "Subtract the date of the first frame."
        )
    first_nanoseconds, video_zone = first_date
    parsed_dates, zone = dates.parsed(values)
    if bool(zone) != bool(video_zone) and not np.isnat(parsed_dates).all():
        remedy = "Give them one, as pandas's tz_localize does" if video_zone else "Leave theirs out"
        raise TypeError(
            f"these dates and the video's must both have a time zone, or both lack one. {remedy}."
        )
    if values.dtype.kind == "O":
        unit = "us"  # that of Python's dates
    else:
        unit, _ = np.datetime_data(parsed_dates.dtype)
    return dates.since(parsed_dates, first_nanoseconds), UNIT_ROUNDING.get(unit, 0)


def gaps(times: Floats) -> Ints:
    """The frames that follow a gap in time, which is a step of over `GAP_STEPS` times the usual one."""
    steps = np.diff(times)
    if not len(steps):
        return np.zeros(0, np.int64)
    # The upper quartile, if near the median: a coarse clock turns an even rate into steps of two sizes.
    median = np.median(steps)
    usual_step = max(median, min(np.percentile(steps, 75), median * 1.2))
    return np.flatnonzero(steps > GAP_STEPS * usual_step * 1.001) + 1
