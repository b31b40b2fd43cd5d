"""Whether the names of some files say that they are one recording, and in which order.

These are pure functions of names. A name is a path with ``/`` between its parts.

Note [One recording]
Names belong to one *series* if they differ only in their numbers, apart from case and extension. A number
that tells cameras, animals, planes or versions apart counts as text. The numbers at the same place in all
names are a column, and neighbouring columns may together be a date, a time or a decimal. The series is one
recording if its columns put it in one order, and no counter leaves out a number.
"""

import os
import posixpath
import re
import string
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import groupby, pairwise
from typing import Any, Literal, NamedTuple, TypeVar

from natsort import natsorted, ns

T = TypeVar("T")
Kind = Literal["date", "year last", "short date", "time", "over midnight", "decimal", "counter"]

COUNTED_RUN = 100  # no date or time goes up by one so many times in a row
_GOPRO = re.compile(r"\b(?:(g[hxls])(\d\d)|gopr|gp(\d\d))(\d{4})$")  # the chapter, then the recording
_CAMERA = "(?<![a-z])(?:cam|camera|ch|chan|channel|view|angle)"
_SUBJECT = "(?<![a-z])(?:mouse|rat|animal|subject|arena|cage|well|rig)"
_PLANE = "(?<![a-z])(?:pos|position|fov|xy|plane|(?<!\\d)z)"  # of a microscope
_LABELS = (  # numbers that count as text
    rf"{_CAMERA}(?:\d\d?|[-_ #]\d\d?(?!-\d\d-\d\d\b))",
    rf"{_SUBJECT}(?:\d{{1,5}}|[-_ #]\d{{1,3}}(?=/))",
    rf"{_PLANE}[-_ #]?\d{{1,4}}",
    r"(?:cam(?:era)?|(?<![a-z])c)\d\d?(?=[^/]*\d)",  # usbcam1_000, but not Miniscope's msCam1
    r"[-_ ](?:v|crf)\d+",
    r"\d+(?:x\d+|p|k|fps|hz|bit)(?![a-z])",
)
_NUMBER = re.compile(rf"(?:{'|'.join(_LABELS)})(?!\d)|(\d+)")
_EARLY_PART = re.compile(r"(.+?)([-_ .]*\(?|[-_ .]+(?:part|pt|seg|segment|chunk)[-_ ]?)(?<!\d)(0*[012])(\)?)")
_PERIOD = re.compile(r"(day|night|week|hour|tape)[-_ ]?$")
_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", "(?:0?[1-9]|1[0-2])", r"(?:0?[1-9]|[12]\d|3[01])"
_MM, _DD, _HH, _SIXTY = "(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])", r"(?:[01]\d|2[0-3])", r"[0-5]\d"
_BY = "[-_./ ]"
_TWELVE_HOURS = re.compile(
    rf"\d{{4}}{_BY}\d\d{_BY}\d\d|(?<!\d)({_MONTH})((?:[-_.:]?\d\d){{0,2}})[-_\s]?([ap])\.?m(?![a-z])"
)
# What some neighbouring columns are if they match in every name: their count, their kind and the pattern.
_FORMS: tuple[tuple[int, Kind, str], ...] = (
    (3, "date", rf"{_YEAR}\D{_MONTH}\D{_DAY}"),
    (3, "year last", f"{_DAY}{_BY}{_DAY}{_BY}{_YEAR}"),
    (3, "date", r"\d\d?_m\d\d?_s\d\d?"),  # Miniscope's H9_M5_S3, which sorts as a date does
    (3, "time", rf"(?:{_HH}|\d)[-_.:h]{_SIXTY}[-_.:m]{_SIXTY}"),
    (3, "short date", rf"\d\d{_BY}{_DD}{_BY}\d\d"),
    (2, "date", f"{_YEAR}{_BY}{_MM}{_DD}"),
    (2, "time", f"{_HH}[-_:h]{_SIXTY}"),
    (2, "decimal", r"(?:\d{1,5}|\d{10})\.\d+"),
    (1, "date", rf"{_YEAR}{_MM}{_DD}(?:{_HH}\d*)?|[12]\d{{9}}(?:\d{{3}})*"),  # or the time since 1970
    (1, "year last", rf"{_DD}{_DD}{_YEAR}(?:{_HH}\d*)?"),
    (1, "time", _HH + _SIXTY + _SIXTY),
    (1, "short date", rf"[1-9]\d{_MM}{_DD}|{_DD}{_MM}\d\d|{_MM}{_DD}\d\d"),
)
_DOUBTS = {"year last": "their dates do not begin with the year", "over midnight": "their times have no date"}


class NotOneRecording(ValueError):
    """Says why, and names the odd files. `kept` are names that do belong together, in their order."""

    def __init__(self, reason: str, odd: Sequence[str], kept: Sequence[str]) -> None:
        super().__init__(reason, odd, kept)
        self.reason, self.odd, self.kept = reason, odd, kept


class MissingPart(NotOneRecording):
    """A counter leaves out a number after the last of `kept`."""


class _Name(NamedTuple):
    """A file's name, split at the numbers that may give its order."""

    name: str
    texts: tuple[str, ...]  # before, between and after the numbers
    numbers: tuple[str, ...]


class _Column(NamedTuple):
    """The numbers at one place in all names of a series."""

    kind: Kind
    values: dict[str, Any]  # by name
    may_have_parts: bool  # it is in a folder's name, or counts something like days


def natural_order(items: Iterable[T], key: Callable[[T], str] = str) -> list[T]:
    """Sorted so that 2 comes before 10."""
    return natsorted(sorted(items, key=key), key, alg=ns.IGNORECASE)


def in_order(names: Sequence[str], *, allow_gaps: bool = False) -> list[str]:
    """The names in the order of the recording. Raises `NotOneRecording`: see Note [One recording]."""
    if counted := _by_counter(names, allow_gaps):
        return counted
    main, *others = sorted(_series(names), key=lambda one: (-len(one), len(one[0].numbers), len(one[0].name)))
    if not others:
        return _ordered(main, allow_gaps)
    try:
        kept: Sequence[str] = _ordered(main, allow_gaps)
    except NotOneRecording as refusal:
        kept = refusal.kept
    odd = [one.name for series in others for one in series]
    raise NotOneRecording("these are named in another way, as other cameras and copies are", odd, kept)


def mended_order(names: Sequence[str]) -> list[str]:
    """A list as it is, unless it was sorted as text: then each series in it is put in its own order."""
    keys: list[Callable[[str], Any]] = [str, str.casefold, lambda name: name.split("/")]  # as paths sort
    if len(set(names)) < len(names) or all(list(names) != sorted(names, key=key) for key in keys):
        return list(names)
    moved: dict[str, str] = {}
    for series in _series(names):
        own = {one.name for one in series}
        try:
            ordered = _ordered(series, allow_gaps=True)
        except NotOneRecording as refusal:
            ordered = natural_order(own) if len(refusal.kept) < len(own) else []
        moved.update(zip((name for name in names if name in own), ordered, strict=False))
    return [moved.get(name, name) for name in names]


def missing_after(names: Sequence[str]) -> str | None:
    """The name after which a counter leaves out a number."""
    try:
        in_order(names)
    except NotOneRecording as refusal:
        return refusal.kept[-1] if isinstance(refusal, MissingPart) else None
    return None


def _by_counter(names: Sequence[str], allow_gaps: bool) -> list[str] | None:
    """The order of many names that differ only in a counter, found without taking each name apart."""
    if len(names) <= COUNTED_RUN:
        return None
    start = len(os.path.commonprefix(list(names)).rstrip(string.digits))  # noqa: RUF071
    end = len(os.path.commonprefix([name[::-1] for name in names]).rstrip(string.digits))  # noqa: RUF071
    counters = [name[start : len(name) - end] for name in names]
    if not all(map(str.isdecimal, counters)):
        return None
    by_number = dict(zip(map(int, counters), names, strict=True))
    numbers = sorted(by_number)
    counts = any(
        last - first == COUNTED_RUN for first, last in zip(numbers, numbers[COUNTED_RUN:], strict=False)
    )
    has_gaps = numbers[-1] - numbers[0] >= len(numbers)
    if len(numbers) < len(names) or not counts or (has_gaps and not allow_gaps):
        return None
    ordered = [by_number[number] for number in numbers]
    return ordered if len(_series([ordered[0], ordered[-1]])) == 1 else None  # or else it counts as text


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _series(names: Sequence[str]) -> list[list[_Name]]:
    shared = os.path.commonprefix(list(names))  # noqa: RUF071
    folder = re.sub(rf"\b{_YEAR}/(\d\d/)?$", "", shared[: shared.rfind("/") + 1])  # but a date stays whole
    stems = {name: posixpath.splitext(name[len(folder) :].casefold())[0] for name in names}
    stems = {name: _TWELVE_HOURS.sub(_marked, stem.removesuffix(".ome")) for name, stem in stems.items()}
    parsed = {name: _parse(name, stem) for name, stem in stems.items()}
    if len(counts := Counter(one.texts for one in parsed.values())) > 1:
        first_parts = _first_parts(stems)
        for name, stem in stems.items():
            if counts[parsed[name].texts] == 1 and (first := first_parts.get(stem + _extension(name))):
                parsed[name] = _parse(name, first)
            elif (decimal := _parse(name, re.sub(r"\d+(?=\D*$)", r"\g<0>.0", stem))).texts in counts:
                parsed[name] = decimal  # 1 between 0.5 and 1.5
    found = []
    for series in _grouped(parsed.values(), lambda one: one.texts):
        has_twins = len({one.numbers for one in series}) < len(series)  # 0.avi and its conversion 0.mp4
        found += _grouped(series, lambda one: _extension(one.name)) if has_twins else [series]
    return found


def _extension(name: str) -> str:
    return posixpath.splitext(name)[1].casefold()


def _marked(match: re.Match[str]) -> str:
    """A time with AM or PM as one of 24 hours, with a mark that no name has."""
    return f"{int(match[1]) % 12 + 12 * (match[3] == 'p'):02}{match[2]}\0" if match[1] else match[0]


def _parse(name: str, stem: str) -> _Name:
    if chapter := _GOPRO.search(stem):
        before = _parse(name, f"{stem[: chapter.start()]}{chapter[2] or chapter[3] or 0}")
        return before._replace(texts=(*before.texts[:-1], f"{chapter[1] or 'gp'}{chapter[4]}"))
    spans = [match.span() for match in _NUMBER.finditer(stem) if match[1]]
    cuts = [0, *(at for span in spans for at in span), len(stem)]
    pieces = [stem[start:stop] for start, stop in pairwise(cuts)]
    return _Name(name, tuple(pieces[::2]), tuple(pieces[1::2]))


def _first_parts(stems: dict[str, str]) -> dict[str, str]:
    """Names that an unnumbered first part may have, with a stem for each: ``rec (1)`` before ``rec (2)``."""
    early = defaultdict(list)
    for name, stem in stems.items():
        if part := _EARLY_PART.fullmatch(stem):
            early[part[1] + _extension(name)].append(part)
    found = {}
    for name, parts in early.items():
        base, before, number, after = min(parts, key=lambda part: int(part[3])).groups()
        is_download = len(parts) == 1 and (number, after) == ("1", ")")  # so a browser names a second one
        if int(number) and not is_download:  # beside rec_0, rec is rather all parts joined
            found[name] = f"{base}{before}{int(number) - 1}{after}"
    return found


def _columns(series: list[_Name]) -> Iterator[_Column]:
    """The columns whose values vary."""
    texts, at, is_dated = series[0].texts, 0, False
    while at < len(texts) - 1:
        count, kind = _form_at(series, at, is_dated)
        kind, values = _read(kind, {one.numbers[at : at + count] for one in series}, is_dated)
        is_dated |= kind in ("date", "year last", "short date")
        if len(set(values.values())) > 1:
            has_parts = "/" in "".join(texts[at + count :]) or bool(_PERIOD.search(texts[at]))
            yield _Column(kind, {one.name: values[one.numbers[at : at + count]] for one in series}, has_parts)
        at += count


def _form_at(series: list[_Name], at: int, is_dated: bool) -> tuple[int, Kind]:
    """How many columns from this one belong together, and what they look like."""
    texts = series[0].texts
    for count, kind, form in _FORMS:
        between = (*texts[at + 1 : at + count], "")
        written = ("".join(map(str.__add__, one.numbers[at:], between)) for one in series)
        if at + count < len(texts) and all(re.fullmatch(form, text) for text in written):
            return count, kind
    is_time = is_dated and all(re.fullmatch(_HH + _SIXTY, one.numbers[at]) for one in series)
    return 1, "time" if is_time else "counter"


def _read(
    kind: Kind, fields: set[tuple[str, ...]], is_dated: bool
) -> tuple[Kind, dict[tuple[str, ...], Any]]:
    """What the numbers of a column turn out to be, and for each a value that sorts."""
    if kind == "decimal":
        wholes, parts = zip(*fields, strict=True)
        is_counted = len(set(map(len, parts))) == 1 or not any(re.match(r"0\d", part) for part in parts)
        if len(set(wholes)) == 1 and is_counted and min(_steps(sorted(map(int, parts))), default=0) == 1:
            return "counter", {field: int(field[1]) for field in fields}  # 1.9, 1.10
        return kind, {field: Fraction(".".join(field)) for field in fields}
    whole = {field: int(field[0]) for field in fields}
    is_one_number = len(next(iter(fields))) == 1
    low, high = min(whole.values()), max(whole.values())
    counts = high < 100 or (low // 100 == high // 100 and 1 in _steps(sorted(whole.values())))
    if kind == "counter" or (is_one_number and kind == "time" and counts):  # 000123 is no time of day
        return "counter", whole
    if kind == "date":
        return kind, {field: tuple(map(int, field)) for field in fields}
    digits = {field: "".join(number.zfill(2) for number in field) for field in fields}
    pairs = {field: tuple(map(int, re.findall("..", text))) for field, text in digits.items()}
    is_day_first = all(1 <= pair[1] <= 12 for pair in pairs.values())
    as_dates = {
        field: (p[2 : 3 + (kind == "year last")], p[1::-1] if is_day_first else p[:2], p)
        for field, p in pairs.items()
    }
    could_be_dates = all(re.fullmatch(rf"{_MM}{_DD}\d\d|{_DD}{_MM}\d\d", text) for text in digits.values())
    # With a year of two digits, the first pair is the year if it is the same throughout.
    is_doubtful = could_be_dates and not is_dated and len({pair[0] for pair in pairs.values()}) > 1
    if kind == "year last" or (
        is_doubtful and sorted(fields, key=as_dates.__getitem__) != sorted(fields, key=pairs.__getitem__)
    ):
        return "year last", as_dates
    if kind == "short date":
        return kind, pairs
    times = {field: sum(n * 60**i for i, n in enumerate(p[::-1])) for field, p in pairs.items()}
    day = 24 * 60 ** (len(next(iter(pairs.values()))) - 1)
    for morning, evening in pairwise(sorted(times.values())) if not is_dated else []:
        if evening - morning > day / 2:
            return "over midnight", {field: (time - evening) % day for field, time in times.items()}
    return kind, times


def _steps(values: Iterable[Any]) -> list[Any]:
    return [after - before for before, after in pairwise(values)]


def _ordered(series: list[_Name], allow_gaps: bool) -> list[str]:
    columns = list(_columns(series))
    doubts = [_DOUBTS[column.kind] for column in columns if column.kind in _DOUBTS]
    if doubts:  # a counter that runs through all names settles the order
        columns.sort(key=lambda own: own.kind != "counter" or len(set(own.values.values())) < len(series))
    keys = {one.name: tuple(column.values[one.name] for column in columns) for one in series}
    names = sorted(keys, key=keys.__getitem__)
    if len(alike := _grouped(names, keys.__getitem__)) < len(names):
        twins, kept = [twin for same in alike for twin in same[1:]], [same[0] for same in alike]
        raise NotOneRecording("these have the same number as another, as copies do", twins, kept)
    marks = [at for at, text in enumerate(series[0].texts) if "\0" in text]
    steps = [_steps(map(column.values.get, names)) for column in columns if column.kind == "counter"]
    if marks and len({one.numbers[: marks[-1]] for one in series}) > 1:
        doubts = ["their times have AM or PM"]
    elif counting := [own for own in steps if min(own) == 1]:  # as a dashcam's counter does beside the date
        _refuse_gap(names, [step > 1 and not allow_gaps for step in min(counting, key=max)])
        return names
    if doubts:
        raise NotOneRecording(f"{doubts[0]}, so check the order of these", names, names)
    _check_columns(names, columns, allow_gaps)
    return names


def _check_columns(names: list[str], columns: list[_Column], allow_gaps: bool) -> None:
    """Go from the outer columns to the inner. A run is the names that agree in all columns so far."""
    runs = [names]
    for column in columns:
        parts = [[list(part) for _, part in groupby(run, column.values.get)] for run in runs]
        values = [[column.values[part[0]] for part in own] for own in parts]
        runs = [part for own in parts for part in own]
        if max(map(len, values)) == 1:
            continue
        if column.kind == "counter" and not column.may_have_parts and len(runs) < len(names):
            longest = max(runs, key=len)
            odd = [name for run in runs if run is not longest for name in run]
            kept = _longest_start(longest, columns, allow_gaps)
            raise NotOneRecording("two numbers count, as those of cameras and of their parts do", odd, kept)
        if allow_gaps or column.kind not in ("counter", "time"):
            continue
        gaps, lowest = [], min(own[0] for own in values)
        for before, own in pairwise([values[0], *values]):
            starts_late = column.kind == "counter" and own[0] not in (lowest, before[-1] + 1)
            gaps += [starts_late, *_gaps(own, column.kind)]
        after = {run[-1] for run, is_gap in zip(runs, gaps[1:], strict=False) if is_gap}
        _refuse_gap(names, [name in after for name in names])


def _longest_start(names: list[str], columns: list[_Column], allow_gaps: bool) -> Sequence[str]:
    try:
        _check_columns(names, columns, allow_gaps)
    except NotOneRecording as refusal:
        return refusal.kept
    return names


def _gaps(values: list[int], kind: Kind) -> list[bool]:
    """For each step from one value to the next, whether something is missing there."""
    if not (steps := _steps(values)):
        return []
    unit = min(steps)
    if kind == "time":  # a pause is no gap, unless the numbers count
        return [step > 1 and 2 * steps.count(1) > len(steps) for step in steps]
    if unit == 1 or steps.count(unit) > 1:
        are_multiples = all(step % unit == 0 for step in steps)
        return [step > unit and are_multiples for step in steps]
    are_frame_numbers = unit >= 10 and values[0] in (0, 1, steps[0])  # of each file's first or last frame
    return [not are_frame_numbers or (step > unit and step % unit == 0) for step in steps]


def _refuse_gap(names: list[str], gaps: list[bool]) -> None:
    if any(gaps):
        at = gaps.index(True) + 1
        raise MissingPart("a number is missing between these", names[at - 1 : at + 1], names[:at])
