"""Whether the names of some files say that they are one recording, and in which order.

These are pure functions of names. A name is a path with ``/`` between its parts.

Note [One recording]
Names belong to one *series* if they differ only in their numbers, apart from case and extension. A number
that tells cameras, animals, planes or versions apart counts as text (`numbered_names`). The numbers at the
same place in all names are a *column*: a date, a time, a decimal or a counter (`name_columns`). The series is
one recording if its columns put it in one order, and no counter leaves out a number (this module).
"""

import os
import string
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, NoReturn, TypeVar

from videoarray._io.name_columns import ColumnKind, NameColumn, differences, varying_columns
from videoarray._io.numbered_names import AM_PM_MARK, NumberedName, group_by, group_into_series

T = TypeVar("T")

COUNTED_RUN = 100  # no date or time goes up by one so many times in a row
# The kinds of column whose order is only a guess, each with the reason.
_DOUBTS = {"year last": "their dates do not begin with the year", "over midnight": "their times have no date"}


class NotOneRecording(ValueError):
    """Says why, and names the `odd` files. `kept` are names that do belong together, in their order."""

    def __init__(self, reason: str, odd: Sequence[str], kept: Sequence[str]) -> None:
        super().__init__(reason, odd, kept)
        self.reason = reason
        self.odd = odd
        self.kept = kept


class MissingPart(NotOneRecording):
    """A counter leaves out a number after the last of `kept`."""


def natural_order(items: Iterable[T], key: Callable[[T], str] = str) -> list[T]:
    """The items sorted by name, without regard to case, and so that 2 comes before 10."""
    from natsort import natsorted, ns  # it takes long to import, and one file needs no order

    return natsorted(sorted(items, key=key), key, alg=ns.IGNORECASE)


def in_order(names: Sequence[str], *, allow_gaps: bool = False) -> list[str]:
    """The names in the order of the recording. Raises `NotOneRecording`: see Note [One recording].

    Neither the result nor a refusal depends on the order in which the names are given.
    """
    ordered = _order_by_single_counter(names, allow_gaps)
    if ordered:
        return ordered
    all_series = group_into_series(names)
    if len(all_series) > 1:
        _refuse_several_series(names, allow_gaps)
    return _order_series(all_series[0], allow_gaps)


def mended_order(names: Sequence[str]) -> list[str]:
    """Correct a list that was sorted as text, with 10 before 2. Any other list comes back as it is.

    Each series in the list is put in its own order, in the positions that its names had.
    """
    has_repeats = len(set(names)) < len(names)
    if has_repeats or not _is_sorted_as_text(names):
        return list(names)
    replacements: dict[str, str] = {}
    for series in group_into_series(names):
        listed = [file.name for file in series]
        try:
            ordered = _order_series(series, allow_gaps=True)
        except NotOneRecording as refusal:
            is_only_in_doubt = len(refusal.kept) == len(listed)  # so the user's order may be right
            ordered = listed if is_only_in_doubt else natural_order(listed)
        replacements.update(zip(listed, ordered, strict=True))
    return [replacements[name] for name in names]


def missing_after(names: Sequence[str]) -> str | None:
    """The name after which a counter leaves out a number, or None if that is not what is wrong."""
    try:
        in_order(names)
    except MissingPart as refusal:
        return refusal.kept[-1]
    except NotOneRecording:
        pass
    return None


def _is_sorted_as_text(names: Sequence[str]) -> bool:
    """True if `sorted` could have given this order: of strings, of strings in any case, or of `Path`s."""
    keys: list[Callable[[str], Any]] = [str, str.casefold, lambda name: name.split("/")]
    return any(list(names) == sorted(names, key=key) for key in keys)


def _order_by_single_counter(names: Sequence[str], allow_gaps: bool) -> list[str] | None:
    """The fast path for many names that differ only in one counter, as a folder of images does.

    It takes no name apart with a pattern. It returns None where the general rules have to decide.
    """
    if len(names) <= COUNTED_RUN:
        return None
    prefix_length = _common_text_length(list(names))
    suffix_length = _common_text_length([name[::-1] for name in names])
    counters = [name[prefix_length : len(name) - suffix_length] for name in names]
    if not all(map(str.isdecimal, counters)):
        return None

    name_by_number = dict(zip(map(int, counters), names, strict=True))
    numbers = sorted(name_by_number)
    has_repeats = len(numbers) < len(names)
    has_gaps = numbers[-1] - numbers[0] >= len(numbers)
    if has_repeats or (has_gaps and not allow_gaps) or not _has_counted_run(numbers):
        return None

    ordered = [name_by_number[number] for number in numbers]
    is_label = len(group_into_series([ordered[0], ordered[-1]])) > 1  # as in mouse1 to mouse200
    return None if is_label else ordered


def _common_text_length(names: list[str]) -> int:
    """The length of the prefix that all names have, without any digits at its end."""
    return len(os.path.commonprefix(names).rstrip(string.digits))  # noqa: RUF071


def _has_counted_run(numbers: list[int]) -> bool:
    """True if these sorted, distinct numbers somewhere go up by one `COUNTED_RUN` times in a row."""
    run_ends = zip(numbers, numbers[COUNTED_RUN:], strict=False)
    return any(last - first == COUNTED_RUN for first, last in run_ends)


def _refuse_several_series(names: Sequence[str], allow_gaps: bool) -> NoReturn:
    """Raise `NotOneRecording`, which keeps the largest series and calls the names of all others odd."""

    def largest_and_plainest_first(series: list[NumberedName]) -> tuple[int, int, int]:
        return -len(series), len(series[0].numbers), len(series[0].name)

    # Natural order settles ties and reads best in a message. It is slow, so only a refusal pays for it.
    main, *others = sorted(group_into_series(natural_order(names)), key=largest_and_plainest_first)
    try:
        kept: Sequence[str] = _order_series(main, allow_gaps)
    except NotOneRecording as refusal:
        kept = refusal.kept
    odd = [file.name for series in others for file in series]
    raise NotOneRecording("these are named in another way, as other cameras and copies are", odd, kept)


def _order_series(series: list[NumberedName], allow_gaps: bool) -> list[str]:
    """Sort the names of one series by its columns. Raises `NotOneRecording` unless that order is sure."""
    columns = varying_columns(series)
    doubts = [_DOUBTS[column.kind] for column in columns if column.kind in _DOUBTS]
    if doubts:  # a counter that tells all names apart can settle the order, so it goes first
        columns.sort(key=lambda column: not _is_unique_counter(column))
    names = _sort_by_columns(series, columns)

    if _varies_before_am_or_pm(series):
        raise NotOneRecording("their times have AM or PM, so check the order of these", names, names)
    steps = _steps_of_running_counter(names, columns)
    if steps is not None:  # it proves the order, whatever the other columns say
        if not allow_gaps:
            _refuse_first_gap(names, [step > 1 for step in steps])
        return names
    if doubts:
        raise NotOneRecording(f"{doubts[0]}, so check the order of these", names, names)
    _check_nested_columns(names, columns, allow_gaps)
    return names


def _is_unique_counter(column: NameColumn) -> bool:
    return column.kind == "counter" and len(set(column.values.values())) == len(column.values)


def _sort_by_columns(series: list[NumberedName], columns: list[NameColumn]) -> list[str]:
    """The names, sorted by one column after another. Raises `NotOneRecording` if two agree in all."""
    sort_keys = {file.name: tuple(column.values[file.name] for column in columns) for file in series}
    names = sorted(sort_keys, key=sort_keys.__getitem__)
    ties = group_by(names, sort_keys.__getitem__)
    if len(ties) == len(names):
        return names
    kept, copies = [], []
    for tied_names in ties:
        first, *others = natural_order(tied_names) if len(tied_names) > 1 else tied_names
        kept.append(first)
        copies += others
    raise NotOneRecording("these have the same number as another, as copies do", copies, kept)


def _varies_before_am_or_pm(series: list[NumberedName]) -> bool:
    """True if the names have a time with AM or PM, and differ in that time or in a number before it."""
    marked = [position for position, text in enumerate(series[0].texts) if AM_PM_MARK in text]
    if not marked:
        return False
    return len({file.numbers[: marked[-1]] for file in series}) > 1


def _steps_of_running_counter(names: list[str], columns: list[NameColumn]) -> list[int] | None:
    """The steps of a counter that rises through all the sorted names, as a dashcam's does beside the date.

    Its smallest step must be 1. Of several such counters, this takes the one whose largest step is least.
    """
    candidates = []
    for column in columns:
        if column.kind == "counter":
            steps = differences(map(column.values.get, names))
            if min(steps) == 1:
                candidates.append(steps)
    return min(candidates, key=max, default=None)


def _check_nested_columns(names: list[str], columns: list[NameColumn], allow_gaps: bool) -> None:
    """Check sorted names in which each column counts within those before it, as in ``day2/007.avi``.

    Raises `NotOneRecording` if a number is missing, or if a counter that may have no parts has some.
    """
    groups = [names]  # of the names that agree in all columns so far
    for column in columns:
        subgroups, values_by_group = _split_groups(groups, column)
        varies_within_a_group = len(subgroups) > len(groups)
        groups = subgroups
        if not varies_within_a_group:
            continue
        has_parts = len(groups) < len(names)
        if column.kind == "counter" and has_parts and not column.may_have_parts:
            _refuse_two_counters(groups, columns, allow_gaps)
        if column.kind in ("counter", "time") and not allow_gaps:
            gaps = _gaps_in_column(values_by_group, column.kind)
            names_before_gaps = {group[-1] for group, is_gap in zip(groups, gaps, strict=False) if is_gap}
            _refuse_first_gap(names, [name in names_before_gaps for name in names])


def _split_groups(groups: list[list[str]], column: NameColumn) -> tuple[list[list[str]], list[list[Any]]]:
    """Split each group of sorted names wherever the column's value changes.

    Returns all the subgroups in one list, and for each of the old groups the values of its subgroups.
    """
    subgroups = []
    values_by_group = []
    for group in groups:
        values = []
        for value, subgroup in groupby(group, column.values.get):
            values.append(value)
            subgroups.append(list(subgroup))
        values_by_group.append(values)
    return subgroups, values_by_group


def _refuse_two_counters(groups: list[list[str]], columns: list[NameColumn], allow_gaps: bool) -> NoReturn:
    """Raise `NotOneRecording`, which keeps as much of the largest group as is one recording."""
    largest = max(groups, key=len)
    odd = [name for group in groups if group is not largest for name in group]
    kept: Sequence[str] = largest
    try:
        _check_nested_columns(largest, columns, allow_gaps)
    except NotOneRecording as refusal:
        kept = refusal.kept
    raise NotOneRecording("two numbers count, as those of cameras and of their parts do", odd, kept)


def _gaps_in_column(values_by_group: list[list[int]], kind: ColumnKind) -> list[bool]:
    """For each value but the last, through all groups, whether something is missing before the next.

    In a new group, a counter must either start again or go on from the group before.
    """
    lowest_start = min(values[0] for values in values_by_group)
    gaps = []
    previous_value = values_by_group[0][-1]
    for values in values_by_group:
        starts_late = kind == "counter" and values[0] not in (lowest_start, previous_value + 1)
        gaps.append(starts_late)
        gaps += _gaps_in_times(values) if kind == "time" else _gaps_in_counter(values)
        previous_value = values[-1]
    return gaps[1:]  # no value comes before the first group's start


def _gaps_in_times(times: list[int]) -> list[bool]:
    """For each step between times, whether it is a gap. A pause is none, unless most steps are 1."""
    steps = differences(times)
    counts_by_one = 2 * steps.count(1) > len(steps)
    return [counts_by_one and step > 1 for step in steps]


def _gaps_in_counter(values: list[int]) -> list[bool]:
    """For each step of a counter, whether a file is missing there. A counter need not go up by one."""
    steps = differences(values)
    if not steps:
        return []
    unit = min(steps)
    if unit == 1 or steps.count(unit) > 1:  # 0, 1, 3 or 0, 10, 20, 40
        are_multiples = all(step % unit == 0 for step in steps)
        return [are_multiples and step > unit for step in steps]
    # Uneven steps are in order only as the numbers of each file's first or last frame: 0, 998, 2003.
    are_frame_numbers = unit >= 10 and values[0] in (0, 1, steps[0])
    if are_frame_numbers:
        return [step > unit and step % unit == 0 for step in steps]
    return [True] * len(steps)


def _refuse_first_gap(names: list[str], has_gap_after: list[bool]) -> None:
    """Raise `MissingPart` at the first name that has a gap after it, if there is one."""
    if any(has_gap_after):
        before_gap = has_gap_after.index(True)
        around_gap = names[before_gap : before_gap + 2]
        raise MissingPart("a number is missing between these", around_gap, names[: before_gap + 1])
