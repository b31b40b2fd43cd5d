"""Strictly rising seconds from whatever timestamps a file has."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Floats

FALLBACK_RATE = 25.0  # of videos and images that state no times, as FFmpeg has it


class StreamClock(NamedTuple):
    """How a stream's timestamps are to be read."""

    tick: Fraction  # seconds
    rate: float  # frames a second by the header, or 0
    kind: str  # "pts"; "slots" where packets are only numbered, as in AVI; "none" in elementary streams
    made_up: bool = False  # FFmpeg guessed the rate
    reorders: bool = False  # pictures may be shown in another order than they are decoded in


class FrameTimes(NamedTuple):
    """The frames' times, counted from the first, and whether they had to be repaired."""

    times: Floats
    start_seconds: float
    duration_seconds: float
    repaired: bool


def frame_times(candidates: list[Floats], tick: Fraction, header_rate: float) -> FrameTimes:
    """Strictly rising times, from the one of several series of timestamps that fails to rise least often.

    Each series has ticks for each frame, or NaN. `header_rate` is 0 if unknown. Timestamps that are missing
    or do not rise are repaired: with an even rate if one explains them, and otherwise by interpolation.
    """
    ticks = candidates[0]
    if not _is_rising(ticks):
        ticks = min(candidates, key=lambda series: np.count_nonzero(~(np.diff(series) > 0)))
    frame_count = len(ticks)
    stamped = np.flatnonzero(~np.isnan(ticks))  # the frames that have a timestamp
    first_tick = ticks[stamped[0]] if len(stamped) else 0.0
    seconds = (ticks - first_tick) * tick.numerator / tick.denominator
    are_all_equal = len(stamped) > 1 and not seconds[stamped].any()
    if are_all_equal and header_rate * tick > 0.9:
        header_rate = 0  # with no steps to go by, FFmpeg offers the clock's rate as the video's

    needs_repair = len(stamped) < frame_count or not _is_rising(seconds)
    even_rate = _even_rate(seconds, stamped, float(tick), header_rate, may_fit=needs_repair)
    if even_rate and not needs_repair:  # a coarse clock makes an even rate look like one with gaps
        needs_repair = bool(frame_count > 2 and np.ptp(np.diff(seconds)) > 0.4 / even_rate)
    best_rate = even_rate or header_rate or FALLBACK_RATE
    if needs_repair:
        even_seconds = np.arange(frame_count) / best_rate
        seconds = even_seconds if even_rate else _interpolate(seconds, stamped)
        if not (_is_rising(seconds) and np.isfinite(seconds).all()):
            seconds = even_seconds

    if even_rate or frame_count == 1:
        duration = frame_count / best_rate
    else:
        duration = seconds[-1] + np.median(np.diff(seconds))
    duration = max(duration, np.nextafter(seconds[-1], np.inf))
    return FrameTimes(seconds, float(first_tick * tick), float(duration), needs_repair)


def _is_rising(seconds: Floats) -> bool:
    return bool((seconds[1:] > seconds[:-1]).all())


def _even_rate(
    seconds: Floats, stamped: NDArray[np.intp], tick_seconds: float, header_rate: float, may_fit: bool
) -> float:
    """A constant rate that explains the time of every `stamped` frame but for rounding to ticks, or 0.

    The header's rate is tried first. With `may_fit`, so is that of a line through the timestamps, rounded to
    one digit, then to two, and so on.
    """
    stamps = seconds[stamped]
    if not len(stamps):
        return header_rate
    rates = [header_rate] if header_rate else []
    if may_fit and stamps[-1] > stamps[0]:
        seconds_per_frame, _ = np.polyfit(stamped, stamps, 1)
        if seconds_per_frame > 0:
            rates += [float(f"{1 / seconds_per_frame:.{digits}g}") for digits in range(1, 10)]
    are_rising = _is_rising(stamps)
    for rate in rates:
        # Where a tick is about as long as a frame, a tick too many between rising stamps is a dropped frame.
        is_tick_a_frame = tick_seconds * rate > 0.9
        tolerance = tick_seconds * (0.999 if are_rising and is_tick_a_frame else 1.001)
        if np.ptp(stamps - stamped / rate) <= tolerance:
            return rate
    return 0


def _interpolate(seconds: Floats, stamped: NDArray[np.intp]) -> Floats:
    """Times for all frames: spread evenly between usable timestamps, and at the usual step elsewhere.

    A timestamp is usable if it differs from the one before. The result is all zeros if none of those rises.
    """
    anchors = stamped[np.diff(seconds[stamped], prepend=np.nan) != 0]  # the frames with usable timestamps
    seconds_between = np.diff(seconds[anchors])
    frames_between = np.diff(anchors)
    rises = seconds_between > 0
    if not rises.any():
        return np.zeros_like(seconds)
    step_between = seconds_between / frames_between
    usual_step = np.median(step_between[rises])
    # Where frames were dropped as well, the gap stays one gap, just before the next anchor.
    has_gap = step_between > 1.5 * usual_step
    step_between = np.where(rises & ~has_gap, step_between, usual_step)
    steps = np.full(len(seconds) - 1, usual_step)
    steps[anchors[0] : anchors[-1]] = np.repeat(step_between, frames_between)
    steps[anchors[1:][has_gap] - 1] += (seconds_between - usual_step * frames_between)[has_gap]
    return np.concatenate([[0.0], np.cumsum(steps)])
