"""Choose the pages of one plane, and refuse a recording that has several where none was chosen.

A plane is one number along each axis other than time, such as one channel at one depth. Its pages are a
video.
"""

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
MOST_NAMED = 8  # of the numbers along one axis, in a message

NumbersByAxis = dict[str, list[int]]  # the distinct numbers that pages have along each axis, in order


class SeveralPlanes(VideoError):
    """A recording has other axes besides time. `values` are the numbers along each, and `names` theirs."""

    values: NumbersByAxis
    names: dict[str, Sequence[str]]


class NoSuchPlane(VideoError):
    """No page is of the plane that was asked for."""


class SegmentLabels(NamedTuple):
    """The labels of one segment of a video: a file, or a series of single images."""

    labels: Labels
    recording: int  # segments with the same number count their time points and seconds from one start


class PlanePages(NamedTuple):
    """The pages of the plane that was chosen. The lists have an item for each segment."""

    labels: list[Labels]  # of all its pages, with every axis that counts as time merged into T
    rows: list[Ints]  # of the plane's pages, in the order of time
    plane: dict[str, int]  # the chosen number along each axis that has several


def choose_plane(name: str, segments: Sequence[SegmentLabels], plane: Plane | None) -> PlanePages:
    """Find the pages of `plane` in each segment. Raises unless that leaves exactly one plane."""
    plane = dict(plane or {})
    _check_axes_exist(name, segments, plane)
    chosen_numbers = {axis: value for axis, value in plane.items() if isinstance(value, int)}
    labels = _with_time_axes_merged(segments, plane, chosen_numbers)

    numbers_by_axis = _numbers_by_axis(labels)
    _check_axes_agree(name, labels, numbers_by_axis)
    long_axes = {axis: numbers for axis, numbers in numbers_by_axis.items() if len(numbers) > 1}
    if any(axis not in chosen_numbers for axis in long_axes):
        raise _several_planes(name, segments, labels, long_axes, plane)

    rows = [_rows_of_plane(segment_labels, chosen_numbers) for segment_labels in labels]
    if not any(map(len, rows)):
        raise _no_such_plane(name, numbers_by_axis, chosen_numbers)
    _check_none_is_skipped(name, segments, rows)
    chosen = {axis: chosen_numbers[axis] for axis in sorted(chosen_numbers) if len(numbers_by_axis[axis]) > 1}
    return PlanePages(labels, rows, chosen)


def _check_axes_exist(name: str, segments: Sequence[SegmentLabels], plane: Plane) -> None:
    """Raise if `plane` names an axis that no segment has."""
    stated_axes = dict.fromkeys(axis for segment in segments for axis in segment.labels.axes)
    for axis in plane:
        if axis not in stated_axes:
            listed = " and ".join(map(_describe_axis, stated_axes))
            raise VideoError(
                f"{name}: plane names the axis {axis}, but besides Y and X its metadata has only {listed}. "
                f"Leave {axis} out. If its pages alternate all the same, slice them, as with [::2]."
            )


def _with_time_axes_merged(
    segments: Sequence[SegmentLabels], plane: Plane, chosen_numbers: dict[str, int]
) -> list[Labels]:
    """Each segment's labels, with the axes that count as time merged into T.

    Those are the axes that `plane` calls time, and in a segment of one time point also a doubtful axis along
    which no number was chosen. But several files of the same length are taken for a volume each.
    """
    time_axes = {axis for axis, value in plane.items() if value == AS_TIME}
    are_volumes = len(segments) > 1 and len({len(segment.labels) for segment in segments}) == 1
    doubtful_axes = set()
    if not are_volumes:
        doubtful_axes = {segment.labels.doubtful_axis for segment in segments} - chosen_numbers.keys()
    merged = []
    for segment in segments:
        has_one_time_point = len(segment.labels.numbers_along("T")) == 1
        axes = time_axes | doubtful_axes if has_one_time_point else time_axes
        merged.append(_merge_into_time(segment.labels, axes))
    return merged


def _merge_into_time(labels: Labels, axes: set[str]) -> Labels:
    """Drop these axes. Pages that differ along them become separate time points, in the order of the file."""
    merged_axes = [axis for axis in labels.axes if axis in axes]
    if not merged_axes:
        return labels
    is_picture = labels.axes["T"] >= 0
    coordinates = np.stack([labels.axes[axis][is_picture] for axis in ("T", *merged_axes)], axis=1)
    # Pages with the same coordinates are a group. Groups are ranked by where their first pages lie.
    _, first_pages, group_of_page = np.unique(coordinates, axis=0, return_index=True, return_inverse=True)
    rank_of_group = np.argsort(np.argsort(first_pages))
    time_points = labels.axes["T"].copy()
    time_points[is_picture] = rank_of_group[group_of_page.ravel()]

    other_axes = {axis: numbers for axis, numbers in labels.axes.items() if axis not in merged_axes}
    # The stated step was that between the old time points, so it does not hold once they are split.
    is_step_guessed = labels.is_step_guessed or 1 < len(labels.numbers_along("T")) < len(first_pages)
    return replace(labels, axes=other_axes | {"T": time_points}, is_step_guessed=is_step_guessed)


def _numbers_by_axis(labels: Sequence[Labels]) -> NumbersByAxis:
    """For each axis but T, the numbers that the pages of any segment have along it."""
    numbers: dict[str, set[int]] = {}
    for segment_labels in labels:
        for axis in segment_labels.axes:
            if axis != "T":
                numbers.setdefault(axis, set()).update(segment_labels.numbers_along(axis))
    return {axis: sorted(axis_numbers) for axis, axis_numbers in numbers.items()}


def _check_axes_agree(name: str, labels: Sequence[Labels], numbers_by_axis: NumbersByAxis) -> None:
    """Raise if a number along an axis may not mean the same in all files.

    That is so if a file lacks the axis, or has other names along it. It may have only the first few names.
    """
    for axis, numbers in numbers_by_axis.items():
        if len(numbers) == 1:
            continue
        name_lists = {tuple(segment.names[axis]) for segment in labels if segment.names.get(axis)}
        longest = max(name_lists, key=len, default=())
        all_have_axis = all(axis in segment.axes for segment in labels)
        names_agree = all(names == longest[: len(names)] for names in name_lists)
        if not (all_have_axis and names_agree):
            raise VideoError(
                f"{name}: its files do not all have the same axis {_describe_axis(axis)}. Open them apart, "
                f"or if that is really time, pass plane={json.dumps({axis: AS_TIME})}."
            )


def _check_none_is_skipped(name: str, segments: Sequence[SegmentLabels], rows: Sequence[Ints]) -> None:
    """Raise if a recording has no page of the plane.

    The last may lack it, if it ended in its first volume.
    """
    recordings = {segment.recording for segment in segments}
    with_pages = {segment.recording for segment, pages in zip(segments, rows, strict=True) if len(pages)}
    if recordings - with_pages - {segments[-1].recording}:
        raise VideoError(f"{name}: some of its files have that plane, and others do not. Open them apart.")


def _rows_of_plane(labels: Labels, chosen_numbers: dict[str, int]) -> Ints:
    """The rows of the pages that have the chosen numbers, in the order of time.

    An absent axis counts as 0.
    """
    is_chosen = labels.axes["T"] >= 0
    for axis, number in chosen_numbers.items():
        is_chosen &= labels.axes.get(axis, 0) == number
    rows = np.flatnonzero(is_chosen)
    return rows[np.argsort(labels.axes["T"][rows], kind="stable")]


def _several_planes(
    name: str,
    segments: Sequence[SegmentLabels],
    labels: Sequence[Labels],
    long_axes: NumbersByAxis,
    plane: Plane,
) -> SeveralPlanes:
    """The error for a `plane` that leaves several. It lists the axes, and gives an example of a choice."""
    time_points = set()
    names: dict[str, Sequence[str]] = {}
    for segment, segment_labels in zip(segments, labels, strict=True):
        time_points |= {(segment.recording, number) for number in segment_labels.numbers_along("T")}
        names |= {axis: segment_labels.names[axis] for axis in long_axes if segment_labels.names.get(axis)}
    sizes = {"T": len(time_points)} | {axis: len(numbers) for axis, numbers in long_axes.items()}
    listed_axes = " and ".join(_describe_axis(axis, size) for axis, size in sizes.items())
    example = {axis: numbers[0] for axis, numbers in long_axes.items()} | dict(plane)

    sentences = [f"{name}: besides Y and X it has the axes {listed_axes}, but a video has only time."]
    sentences.append(labels[0].why_unnamed or f"Choose one plane, as with plane={json.dumps(example)}.")
    for axis, axis_names in names.items():
        named_numbers = [number for number in long_axes[axis][:MOST_NAMED] if number < len(axis_names)]
        listed_names = ", ".join(f"{number} is {axis_names[number]}" for number in named_numbers)
        sentences.append(f"Along {axis}, {listed_names}.")
    none_has_time = all(len(segment_labels.numbers_along("T")) <= 1 for segment_labels in labels)
    are_separate_recordings = len({segment.recording for segment in segments}) == len(segments)
    if none_has_time and are_separate_recordings:
        longest_axis = max((axis for axis in long_axes if axis not in plane), key=sizes.__getitem__)
        as_time = json.dumps(example | {longest_axis: AS_TIME})
        sentences.append(f"If {longest_axis} is really time, pass plane={as_time}.")

    error = SeveralPlanes(printable(" ".join(sentences)))
    error.values = long_axes
    error.names = names
    return error


def _no_such_plane(name: str, numbers_by_axis: NumbersByAxis, chosen_numbers: dict[str, int]) -> NoSuchPlane:
    """The error for a plane that has no page. It gives the range of each axis along which one was chosen."""
    if not any(numbers_by_axis.values()):
        return NoSuchPlane(f"{name}: its metadata describes none of its pages as a picture.")
    ranges = []
    for axis, numbers in numbers_by_axis.items():
        if axis in chosen_numbers:
            extent = f"{numbers[0]} to {numbers[-1]}" if len(numbers) > 1 else f"{numbers[0]}"
            ranges.append(f"{axis} is {extent}")
    return NoSuchPlane(
        f"{name}: it has no page in plane={json.dumps(chosen_numbers)}. "
        f"Counted from 0, {' and '.join(ranges)}."
    )


def _describe_axis(axis: str, size: int | None = None) -> str:
    """An axis in words, such as "C (channel)", or with its size "C (channel, 2)"."""
    from tifffile import TIFF

    word = AXIS_NAMES.get(axis) or TIFF.AXES_NAMES.get(axis, "unnamed")
    return f"{axis} ({word})" if size is None else f"{axis} ({word}, {size})"
