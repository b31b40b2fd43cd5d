"""The labels of an expression's rows: the number, the time and the file of the frame that each stands for."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from videoarray._expressions.batching import Labels
from videoarray._expressions.columns import compact, values_at
from videoarray._expressions.nodes.base import Expression, Fields, Origin
from videoarray._model.timeline import Timeline
from videoarray._planning.selecting import Numbers, as_array

MOST_REACH = 1024  # frames that lie further apart are no neighbours, and are read apart


def labels(expression: Expression, rows: Numbers) -> Labels:
    """For each of the rows, the number, the time and the file of its frame. With no frame, -1 and NaN."""
    frames = as_array(values_at(expression.frames, rows))
    times = times_of(expression, rows)
    sources = expression.origin.sources_of(frames)
    if expression.absent is not None:
        is_absent = values_at(expression.absent, rows)
        frames = np.where(is_absent, -1, frames)
        times = np.where(is_absent, np.nan, times)
    return {"frames": frames, "times": times, "source": sources}


def times_of(expression: Expression, rows: Numbers) -> Any:
    """The time of each of the rows, in seconds."""
    if expression.times is None:
        return values_at(expression.origin.times, values_at(expression.frames, rows))
    return values_at(expression.times, rows)


def has_times(expression: Expression) -> bool:
    """False if the rows are those of an array that came without times."""
    return not np.isnan(times_of(expression, range(min(1, len(expression))))).any()


def check_has_times(expression: Expression, purpose: str) -> None:
    """Raise if the rows have no times, which something needs for this `purpose`."""
    if not has_times(expression):
        raise ValueError(
            f"{purpose}, but this array has no times. Pass it as a DataArray whose first dimension is time, "
            "with seconds as its coordinate."
        )


def timeline_of(expression: Expression, fps: float) -> Timeline:
    """When each row is on screen, to take rows at `fps`. The only row of an array lasts for one such step."""
    video = expression.video_of_origin
    if video is not None and expression.is_plain_video:
        return video.clock
    times = times_of(expression, range(len(expression)))
    steps = np.diff(times)
    if not (steps > 0).all():
        raise ValueError(f"{expression.origin.name[0]}: fps needs frames whose times rise")
    if video is None:
        last_row_seconds = float(np.median(steps)) if len(steps) else 1 / fps
        return Timeline(times, times[-1] - times[0] + last_row_seconds, rounding=0.0, first_date=None)

    next_frame = int(expression.frames[-1]) + 1
    if expression.replaced_times is not None:
        end = times[-1] + 1 / video.fps
    elif next_frame < len(video):  # a moment that only rounding puts before that frame is already its own
        end = video.times[next_frame] - video.clock.rounding
    else:
        end = video.times[0] + video.duration
    return video.clock._replace(times=times, duration=end - times[0])


def joint_labels(operands: Iterable[Expression]) -> Fields:
    """The fields that label a node whose row `i` is made from row `i` of each of these operands.

    If they come from several videos, the first operand's video gives the labels. If several frames of that
    video go into a row, the latest does. `Expression` says what each field is.
    """
    labelled = [operand for operand in operands if operand.frames is not None]
    origin = labelled[0].origin
    of_origin = [operand for operand in labelled if operand.origin.name == origin.name]
    frames = of_origin[0].frames
    for operand in of_origin[1:]:
        frames = _later_of(frames, operand.frames)
    return {
        "labelled_by": origin,
        "frames": frames,
        "times": _joint_times(of_origin, frames, origin),
        "absent": _absent_in_all(of_origin),
        "reach": _joint_reach(of_origin, frames),
    }


def _later_of(first: Numbers, second: Numbers) -> Numbers:
    """For each row, the higher of two frame numbers."""
    if isinstance(first, range) and isinstance(second, range) and first.step == second.step:
        return max(first, second, key=lambda frames: frames.start)
    if first is second:
        return first
    return compact(np.maximum(as_array(first), as_array(second)))


def _joint_times(operands: Sequence[Expression], frames: Numbers, origin: Origin) -> Any:
    """The time of each row, or None if no operand has other times than its video.

    A row takes the time of the first such operand that has the row's frame, or else that of the video.
    """
    retimed = [operand for operand in operands if operand.replaced_times is not None]
    if not retimed:
        return None
    times = values_at(origin.times, frames)
    for operand in reversed(retimed):
        has_the_frame = as_array(operand.frames) == as_array(frames)
        times = np.where(has_the_frame, operand.replaced_times, times)
    return times


def _absent_in_all(operands: Sequence[Expression]) -> Any:
    """For each row, True if it has a frame in none of the operands. None if one has a frame for every row."""
    if any(operand.absent is None for operand in operands):
        return None
    return np.logical_and.reduce([operand.absent for operand in operands])


def _joint_reach(operands: Sequence[Expression], frames: Numbers) -> tuple[int, int]:
    """How many frames before and after the one that labels a row go into that row.

    An operand that lags far behind the labels, as in ``x[5000:] - x[:-5000]``, does not count.
    """
    before = after = 0
    for operand in operands:
        lag = 0
        if len(frames):
            lag = int(max(frames[0] - operand.frames[0], frames[-1] - operand.frames[-1]))
        if lag <= MOST_REACH:
            operand_before, operand_after = operand.reach
            before = max(before, operand_before + lag)
            after = max(after, operand_after - lag)
    return before, after
