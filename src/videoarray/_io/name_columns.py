"""What the numbers in a series of file names mean: dates, times of day, decimals or counters.

Written one under the other, the names of a series have their numbers in columns. Neighbouring numbers that
make up one date, time or decimal are one column. See Note [One recording].
"""

import re
from collections.abc import Iterable
from fractions import Fraction
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from videoarray._io.numbered_names import SEPARATOR, YEAR, NumberedName

ColumnKind = Literal[
    "date",  # it begins with a year of four digits, or otherwise sorts as it is written
    "year last",  # a date such as 31-01-2024
    "short date",  # a date that begins with a year of two digits
    "time",  # of day
    "over midnight",  # times of day that have no date, and seem to pass midnight
    "decimal",
    "counter",
]
Cell = tuple[str, ...]  # the numbers of one name in one column, such as ("2024", "01", "31")
SortValues = dict[Cell, Any]  # for each cell of a column, a value that sorts

_DATE_KINDS = ("date", "year last", "short date")
_PERIOD = re.compile(r"(day|night|week|hour|tape)[-_ ]?$")
_MONTH = "(?:0?[1-9]|1[0-2])"
_DAY = r"(?:0?[1-9]|[12]\d|3[01])"
# These have exactly two digits.
_MM = "(?:0[1-9]|1[0-2])"
_DD = r"(?:0[1-9]|[12]\d|3[01])"
_HH = r"(?:[01]\d|2[0-3])"
_SIXTY = r"[0-5]\d"  # minutes or seconds


class _Notation(NamedTuple):
    """A way to write a date, a time or a decimal as neighbouring numbers."""

    number_count: int
    kind: ColumnKind
    pattern: str


# A column has the first of these that matches in every name.
_NOTATIONS = (
    _Notation(3, "date", rf"{YEAR}\D{_MONTH}\D{_DAY}"),
    _Notation(3, "year last", f"{_DAY}{SEPARATOR}{_DAY}{SEPARATOR}{YEAR}"),
    _Notation(3, "date", r"\d\d?_m\d\d?_s\d\d?"),  # Miniscope's H9_M5_S3, which sorts as a date does
    _Notation(3, "time", rf"(?:{_HH}|\d)[-_.:h]{_SIXTY}[-_.:m]{_SIXTY}"),
    _Notation(3, "short date", rf"\d\d{SEPARATOR}{_DD}{SEPARATOR}\d\d"),
    _Notation(2, "date", f"{YEAR}{SEPARATOR}{_MM}{_DD}"),
    _Notation(2, "time", f"{_HH}[-_:h]{_SIXTY}"),
    _Notation(2, "decimal", r"(?:\d{1,5}|\d{10})\.\d+"),
    _Notation(1, "date", rf"{YEAR}{_MM}{_DD}(?:{_HH}\d*)?|[12]\d{{9}}(?:\d{{3}})*"),  # or the time since 1970
    _Notation(1, "year last", rf"{_DD}{_DD}{YEAR}(?:{_HH}\d*)?"),
    _Notation(1, "time", _HH + _SIXTY + _SIXTY),
    _Notation(1, "short date", rf"[1-9]\d{_MM}{_DD}|{_DD}{_MM}\d\d|{_MM}{_DD}\d\d"),
)


class NameColumn(NamedTuple):
    """The date, time, decimal or counter at one place in all names of a series."""

    kind: ColumnKind
    values: dict[str, Any]  # for each name, a value that sorts
    may_have_parts: bool  # a later column may count within it: it names a folder, or counts days or the like


def varying_columns(series: list[NumberedName]) -> list[NameColumn]:
    """The columns of a series from left to right, without those that are the same in all names."""
    texts = series[0].texts
    columns = []
    follows_date = False
    start = 0
    while start < len(series[0].numbers):
        number_count, apparent_kind = _notation_at(series, start, follows_date)
        stop = start + number_count
        cells = {file.numbers[start:stop] for file in series}
        kind, sort_values = _interpret(apparent_kind, cells, follows_date)
        if len(set(sort_values.values())) > 1:
            is_in_folder_name = "/" in "".join(texts[stop:])
            counts_periods = bool(_PERIOD.search(texts[start]))
            values = {file.name: sort_values[file.numbers[start:stop]] for file in series}
            columns.append(NameColumn(kind, values, may_have_parts=is_in_folder_name or counts_periods))
        if kind in _DATE_KINDS:
            follows_date = True
        start = stop
    return columns


def differences(values: Iterable[Any]) -> list[Any]:
    """The step from each value to the next."""
    return [after - before for before, after in pairwise(values)]


def _notation_at(series: list[NumberedName], start: int, follows_date: bool) -> tuple[int, ColumnKind]:
    """How many numbers make up the column that begins with number `start`, and what they look like."""
    texts = series[0].texts
    numbers_left = len(series[0].numbers) - start
    for number_count, kind, pattern in _NOTATIONS:
        if number_count > numbers_left:
            continue
        # Each name's numbers are joined again with the texts between them.
        text_after_each = (*texts[start + 1 : start + number_count], "")
        spellings = ("".join(map(str.__add__, file.numbers[start:], text_after_each)) for file in series)
        if all(re.fullmatch(pattern, spelling) for spelling in spellings):
            return number_count, kind
    # Four digits are hours and minutes only after a date.
    if follows_date and all(re.fullmatch(_HH + _SIXTY, file.numbers[start]) for file in series):
        return 1, "time"
    return 1, "counter"


def _interpret(kind: ColumnKind, cells: set[Cell], follows_date: bool) -> tuple[ColumnKind, SortValues]:
    """Decide from all its cells what a column that looks like `kind` really is, and how it sorts."""
    if kind == "decimal":
        if _counts_after_the_dot(cells):
            return "counter", {cell: int(cell[1]) for cell in cells}
        return "decimal", {cell: Fraction(".".join(cell)) for cell in cells}
    if kind == "counter" or (kind == "time" and _is_padded_counter(cells)):
        return "counter", {cell: int(cell[0]) for cell in cells}
    if kind == "date":
        return "date", {cell: tuple(map(int, cell)) for cell in cells}
    return _interpret_digit_pairs(kind, cells, follows_date)


def _counts_after_the_dot(cells: set[Cell]) -> bool:
    """True if what look like decimals are a constant and a counter, as in 1.8, 1.9, 1.10."""
    before_dot, after_dot = zip(*cells, strict=True)
    if len(set(before_dot)) > 1:
        return False
    lengths_differ = len(set(map(len, after_dot))) > 1
    if lengths_differ and any(re.match(r"0\d", digits) for digits in after_dot):
        return False  # 1.05 beside 1.1 is a true decimal
    steps = differences(sorted(map(int, after_dot)))
    return min(steps, default=0) == 1


def _is_padded_counter(cells: set[Cell]) -> bool:
    """True if what look like times of day, such as 000123 and 000124, are more likely a counter."""
    if len(next(iter(cells))) > 1:
        return False  # a counter has no separators
    numbers = [int(digits) for (digits,) in cells]
    lowest, highest = min(numbers), max(numbers)
    if highest < 100:
        return True
    return lowest // 100 == highest // 100 and 1 in differences(sorted(numbers))


def _interpret_digit_pairs(
    kind: ColumnKind, cells: set[Cell], follows_date: bool
) -> tuple[ColumnKind, SortValues]:
    """Interpret a column that is read two digits at a time, where 01-02-03 may be a time or several dates."""
    digits = {cell: "".join(number.zfill(2) for number in cell) for cell in cells}
    pairs = {cell: tuple(map(int, re.findall("..", text))) for cell, text in digits.items()}
    if kind == "year last":
        return "year last", _as_dates_with_year_last(pairs, year_digits=4)
    if not follows_date and _may_end_with_short_year(digits.values(), pairs.values()):
        dates = _as_dates_with_year_last(pairs, year_digits=2)
        changes_order = sorted(cells, key=dates.__getitem__) != sorted(cells, key=pairs.__getitem__)
        if changes_order:
            return "year last", dates
    if kind == "short date":
        return "short date", pairs
    return _as_times_of_day(pairs, follows_date)


def _may_end_with_short_year(all_digits: Iterable[str], all_pairs: Iterable[tuple[int, ...]]) -> bool:
    """True if all cells could be MMDDYY or DDMMYY. A first pair that never changes is taken for the year."""
    could_be_dates = all(re.fullmatch(rf"{_MM}{_DD}\d\d|{_DD}{_MM}\d\d", digits) for digits in all_digits)
    return could_be_dates and len({pairs[0] for pairs in all_pairs}) > 1


def _as_dates_with_year_last(pairs_by_cell: dict[Cell, tuple[int, ...]], year_digits: int) -> SortValues:
    """Values that sort by year, month and day, and then by any time that follows.

    The day is taken to come first if the second pair could be a month in every cell.
    """
    is_day_first = all(1 <= pairs[1] <= 12 for pairs in pairs_by_cell.values())
    dates = {}
    for cell, pairs in pairs_by_cell.items():
        year = pairs[2 : 2 + year_digits // 2]
        month_and_day = (pairs[1], pairs[0]) if is_day_first else pairs[:2]
        dates[cell] = (year, month_and_day, pairs)
    return dates


def _as_times_of_day(
    pairs_by_cell: dict[Cell, tuple[int, ...]], follows_date: bool
) -> tuple[ColumnKind, SortValues]:
    """Times since midnight, in the unit of the last pair: minutes or seconds.

    Without a date, a pause of over half a day means that the recording began after it and passed midnight.
    The times are then counted from that beginning.
    """
    times = {cell: _in_base_60(pairs) for cell, pairs in pairs_by_cell.items()}
    if follows_date:
        return "time", times
    pair_count = len(next(iter(pairs_by_cell.values())))
    day_length = 24 * 60 ** (pair_count - 1)
    for morning, evening in pairwise(sorted(times.values())):
        if evening - morning > day_length / 2:
            return "over midnight", {cell: (time - evening) % day_length for cell, time in times.items()}
    return "time", times


def _in_base_60(pairs: tuple[int, ...]) -> int:
    total = 0
    for pair in pairs:
        total = 60 * total + pair
    return total
