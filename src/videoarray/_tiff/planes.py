"""Choose the pages of one plane, and refuse a recording that has several where none was chosen."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from videoarray._model.errors import VideoError
from videoarray._model.index import Ints
from videoarray._model.options import AS_TIME, Plane
from videoarray._model.wording import printable
from videoarray._tiff.labels import Labels

AXIS_NAMES = {"T": "time", "Z": "depth", "C": "channel", "R": "position", "S": "sample", "Q": "unnamed"}
MOST_NAMED = 8


class SeveralPlanes(VideoError):
    """A recording has other axes besides time. `values` are the numbers along each, and `names` theirs."""

    values: dict[str, list[int]]
    names: dict[str, Sequence[str]]


class NoSuchPlane(VideoError):
    """No page is of the plane that was asked for."""


class Part(NamedTuple):
    """The labels of one file, or of a series of single images."""

    labels: Labels
    recording: int  # parts with the same number count their pages, and their seconds, from one start


class Choice(NamedTuple):
    """The pages of a plane."""

    labels: list[Labels]  # of each part, in which T is all that is time
    rows: list[Ints]  # of each part, in the order of time
    plane: dict[str, int]  # along the axes that have others


def choose(name: str, parts: Sequence[Part], plane: Plane | None) -> Choice:
    plane = dict(plane or {})
    _check_axes_exist(name, parts, plane)
    as_time = {axis for axis, value in plane.items() if value == AS_TIME}
    numbers = {axis: value for axis, value in plane.items() if isinstance(value, int)}
    are_volumes = len(parts) > 1 and len({len(part.labels) for part in parts}) == 1
    doubtful = set() if are_volumes else {part.labels.doubtful_axis for part in parts} - numbers.keys()
    labels = [
        _with_time_along(part.labels, as_time | (doubtful if len(part.labels.values("T")) == 1 else set()))
        for part in parts
    ]

    values = _values(labels)
    _check_alike(name, labels, values)
    if any(len(own) > 1 and axis not in numbers for axis, own in values.items()):
        raise _several_planes(name, parts, labels, values, plane)
    rows = [_rows(own, numbers) for own in labels]
    if not any(map(len, rows)):
        raise NoSuchPlane(_no_such_plane(name, values, numbers))
    _check_none_is_skipped(name, parts, rows)
    return Choice(labels, rows, {axis: numbers[axis] for axis in sorted(numbers) if len(values[axis]) > 1})


def _check_axes_exist(name: str, parts: Sequence[Part], plane: Plane) -> None:
    stated = dict.fromkeys(axis for part in parts for axis in part.labels.axes)
    if unknown := [axis for axis in plane if axis not in stated]:
        has = " and ".join(map(_described, stated))
        raise VideoError(
            f"{name}: plane names the axis {unknown[0]}, but besides Y and X its metadata has only {has}. "
            f"Leave {unknown[0]} out. If its pages alternate all the same, slice them, as with [::2]."
        )


def _with_time_along(labels: Labels, axes: set[str]) -> Labels:
    """Pages that differ along these axes become moments of their own, in the order of the file."""
    merged = [axis for axis in labels.axes if axis in axes]
    if not merged:
        return labels
    is_picture = labels.axes["T"] >= 0
    keys = np.stack([labels.axes[axis][is_picture] for axis in ("T", *merged)], axis=1)
    _, firsts, moments = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    times = labels.axes["T"].copy()
    times[is_picture] = np.argsort(np.argsort(firsts))[moments.ravel()]
    others = {axis: numbers for axis, numbers in labels.axes.items() if axis not in merged}
    is_step_guessed = labels.is_step_guessed or 1 < len(labels.values("T")) < len(firsts)
    return replace(labels, axes=others | {"T": times}, is_step_guessed=is_step_guessed)


def _values(labels: Sequence[Labels]) -> dict[str, list[int]]:
    axes = dict.fromkeys(axis for own in labels for axis in own.axes if axis != "T")
    return {axis: sorted({value for own in labels for value in own.values(axis)}) for axis in axes}


def _check_alike(name: str, labels: Sequence[Labels], all_values: dict[str, list[int]]) -> None:
    """Raise if a number along an axis may not mean the same in all files."""
    for axis, values in all_values.items():
        if len(values) == 1:
            continue
        names = {tuple(own.names[axis]) for own in labels if own.names.get(axis)}
        longest = max(names, key=len, default=())
        if any(axis not in own.axes for own in labels) or any(longest[: len(own)] != own for own in names):
            raise VideoError(
                f"{name}: its files do not all have the same axis {_described(axis)}. Open them apart, or "
                f"if that is really time, pass plane={json.dumps({axis: AS_TIME})}."
            )


def _check_none_is_skipped(name: str, parts: Sequence[Part], rows: Sequence[Ints]) -> None:
    """Only the last recording may lack the plane, since it may have ended within its first volume."""
    with_pages = {part.recording for part, own in zip(parts, rows, strict=True) if len(own)}
    if {part.recording for part in parts} - with_pages - {parts[-1].recording}:
        raise VideoError(f"{name}: some of its files have that plane, and others do not. Open them apart.")


def _rows(labels: Labels, numbers: dict[str, int]) -> Ints:
    is_chosen = labels.axes["T"] >= 0
    for axis, number in numbers.items():
        is_chosen &= labels.axes.get(axis, 0) == number
    rows = np.flatnonzero(is_chosen)
    return rows[np.argsort(labels.axes["T"][rows], kind="stable")]


def _several_planes(
    name: str, parts: Sequence[Part], labels: Sequence[Labels], values: dict[str, list[int]], given: Plane
) -> SeveralPlanes:
    long = {axis: own for axis, own in values.items() if len(own) > 1}
    names = {axis: own.names[axis] for own in labels for axis in long if own.names.get(axis)}
    moments = {
        (part.recording, time) for part, own in zip(parts, labels, strict=True) for time in own.values("T")
    }
    sizes = {"T": len(moments)} | {axis: len(own) for axis, own in long.items()}
    axes = " and ".join(_described(axis, size) for axis, size in sizes.items())
    example = {axis: own[0] for axis, own in long.items()} | dict(given)
    message = f"{name}: besides Y and X it has the axes {axes}, but a video has only time."
    if labels[0].why_unnamed:
        message += f" {labels[0].why_unnamed}"
    else:
        message += f" Choose one plane, as with plane={json.dumps(example)}."
    for axis, own in names.items():
        listed = ", ".join(
            f"{number} is {own[number]}" for number in long[axis][:MOST_NAMED] if number < len(own)
        )
        message += f" Along {axis}, {listed}."
    open_axes = [axis for axis in long if axis not in given]
    if all(len(own.values("T")) <= 1 for own in labels) and len({part.recording for part in parts}) == len(
        parts
    ):
        axis = max(open_axes, key=sizes.__getitem__)
        message += f" If {axis} is really time, pass plane={json.dumps(example | {axis: AS_TIME})}."
    refusal = SeveralPlanes(printable(message))
    refusal.values, refusal.names = long, names
    return refusal


def _no_such_plane(name: str, values: dict[str, list[int]], numbers: dict[str, int]) -> str:
    if not any(values.values()):
        return f"{name}: its metadata describes none of its pages as a picture."
    ranges = [
        f"{axis} is {own[0]}" + (f" to {own[-1]}" if len(own) > 1 else "")
        for axis, own in values.items()
        if axis in numbers
    ]
    return f"{name}: it has no page in plane={json.dumps(numbers)}. Counted from 0, {' and '.join(ranges)}."


def _described(axis: str, size: int | None = None) -> str:
    from tifffile import TIFF

    word = AXIS_NAMES.get(axis) or TIFF.AXES_NAMES.get(axis, "unnamed")
    return f"{axis} ({word})" if size is None else f"{axis} ({word}, {size})"
