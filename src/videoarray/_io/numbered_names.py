"""Split file names into their text and their numbers, and group those that differ only in their numbers.

Such a group is a *series*: see Note [One recording]. A name is a path with ``/`` between its parts.
"""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

T = TypeVar("T")

# Patterns that `name_columns` uses too.
YEAR = r"(?:19|20)\d\d"
SEPARATOR = "[-_./ ]"

AM_PM_MARK = "\0"  # stands in a name's text where AM or PM stood. No file's name can hold it

_CAMERA = "(?<![a-z])(?:cam|camera|ch|chan|channel|view|angle)"
_SUBJECT = "(?<![a-z])(?:mouse|rat|animal|subject|arena|cage|well|rig)"
_PLANE = "(?<![a-z])(?:pos|position|fov|xy|plane|(?<!\\d)z)"  # of a microscope
# These numbers tell recordings apart and give no order, so they count as text.
_LABELS = (
    rf"{_CAMERA}(?:\d\d?|[-_ #]\d\d?(?!-\d\d-\d\d\b))",  # cam1 and cam_1, but not cam_09-30-00
    rf"{_SUBJECT}(?:\d{{1,5}}|[-_ #]\d{{1,3}}(?=/))",  # mouse1, and mouse_1 as a folder
    rf"{_PLANE}[-_ #]?\d{{1,4}}",
    r"(?:cam(?:era)?|(?<![a-z])c)\d\d?(?=[^/]*\d)",  # usbcam1_000, but not Miniscope's msCam1
    r"[-_ ](?:v|crf)\d+",  # a version or a quality
    r"\d+(?:x\d+|p|k|fps|hz|bit)(?![a-z])",  # 640x480, 720p, 30fps
)
# A label is matched so that it is passed over. Only a plain number fills group 1.
_LABEL_OR_NUMBER = re.compile(rf"(?:{'|'.join(_LABELS)})(?!\d)|(\d+)")
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")
# GH021552 is chapter 2 of recording 1552. Older cameras write GOPR1552, and then GP011552.
_GOPRO = re.compile(
    r"\b(?:(?P<prefix>g[hxls])(?P<chapter>\d\d)|gopr|gp(?P<old_chapter>\d\d))(?P<recording>\d{4})$"
)
# A name that ends in 0, 1 or 2, such as "rec_001", "rec (2)" or "rec-part2".
_EARLY_PART = re.compile(
    r"(?P<base>.+?)(?P<before>[-_ .]*\(?|[-_ .]+(?:part|pt|seg|segment|chunk)[-_ ]?)"
    r"(?<!\d)(?P<number>0*[012])(?P<after>\)?)"
)
# A date is matched so that it is passed over, and its last number is not taken for an hour.
_DATE_OR_AM_PM_TIME = re.compile(
    rf"\d{{4}}{SEPARATOR}\d\d{SEPARATOR}\d\d"
    r"|(?<!\d)(?P<hour>0?[1-9]|1[0-2])(?P<rest>(?:[-_.:]?\d\d){0,2})[-_\s]?(?P<half>[ap])\.?m(?![a-z])"
)


class NumberedName(NamedTuple):
    """A file's name, split at the numbers that may give its order.

    Among other such names, ``Day2_007.avi`` has the texts ``("day", "_", "")`` and the numbers
    ``("2", "007")``.
    """

    name: str
    texts: tuple[str, ...]  # before, between and after the numbers
    numbers: tuple[str, ...]


def group_into_series(names: Sequence[str]) -> list[list[NumberedName]]:
    """Group the names that differ only in their numbers. Each group keeps the order of `names`."""
    stems = _stems(names)
    numbered = {name: _split(name, stem) for name, stem in stems.items()}
    _fit_irregular_names(numbered, stems)
    all_series = []
    for series in group_by(numbered.values(), lambda file: file.texts):
        repeats_numbers = len({file.numbers for file in series}) < len(series)
        if repeats_numbers:  # as 0.avi and its conversion 0.mp4 do
            all_series += group_by(series, lambda file: _extension(file.name))
        else:
            all_series.append(series)
    return all_series


def group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Lists of the items with equal keys, in order of first appearance. The items need not be sorted."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _stems(names: Sequence[str]) -> dict[str, str]:
    """For each name, the part that is compared: in lower case, without the common folder or the extension."""
    folder_length = len(_common_folder(names))
    stems = {}
    for name in names:
        stem, _ = posixpath.splitext(name[folder_length:].casefold())
        stems[name] = _DATE_OR_AM_PM_TIME.sub(_in_24_hours, stem.removesuffix(".ome"))
    return stems


def _common_folder(names: Sequence[str]) -> str:
    """The folder that all names start with, less a final ``2024/`` or ``2024/01/``, which begins a date."""
    prefix = os.path.commonprefix(list(names))  # noqa: RUF071
    folder = prefix[: prefix.rfind("/") + 1]
    return re.sub(rf"\b{YEAR}/(\d\d/)?$", "", folder)


def _in_24_hours(match: re.Match[str]) -> str:
    """Rewrite a time such as ``9.05 pm`` as ``21.05`` and `AM_PM_MARK`. A date stays as it is."""
    if not match["hour"]:
        return match[0]
    hour = int(match["hour"]) % 12
    if match["half"] == "p":
        hour += 12
    return f"{hour:02}{match['rest']}{AM_PM_MARK}"


def _extension(name: str) -> str:
    return posixpath.splitext(name)[1].casefold()


def _split(name: str, stem: str) -> NumberedName:
    """Split the stem of a name at each number that is no label."""
    gopro = _GOPRO.search(stem)
    if gopro:
        return _split_gopro(name, stem, gopro)
    cuts = [0]
    for match in _LABEL_OR_NUMBER.finditer(stem):
        if match[1]:
            cuts += match.span()
    cuts.append(len(stem))
    pieces = [stem[start:stop] for start, stop in pairwise(cuts)]
    return NumberedName(name, tuple(pieces[::2]), tuple(pieces[1::2]))


def _split_gopro(name: str, stem: str, gopro: re.Match[str]) -> NumberedName:
    """Split a GoPro's name so that its chapter is a number, and its recording is text."""
    chapter = gopro["chapter"] or gopro["old_chapter"] or "0"
    up_to_chapter = _split(name, stem[: gopro.start()] + chapter)
    recording = (gopro["prefix"] or "gp") + gopro["recording"]
    return up_to_chapter._replace(texts=(*up_to_chapter.texts[:-1], recording))


def _fit_irregular_names(numbered: dict[str, NumberedName], stems: dict[str, str]) -> None:
    """Split again, in place, the names that belong to a series although they have a number too few.

    These are an unnumbered first part, such as ``rec`` before ``rec (2)``, and a whole number among
    decimals, such as ``1`` between ``0.5`` and ``1.5``.
    """
    count_by_texts = Counter(file.texts for file in numbered.values())
    if len(count_by_texts) <= 1:
        return
    first_part_stems = _first_part_stems(stems)
    for name, stem in stems.items():
        is_alone = count_by_texts[numbered[name].texts] == 1
        if is_alone and stem + _extension(name) in first_part_stems:
            numbered[name] = _split(name, first_part_stems[stem + _extension(name)])
            continue
        as_decimal = _split(name, _LAST_NUMBER.sub(r"\g<0>.0", stem))
        if as_decimal.texts in count_by_texts:
            numbered[name] = as_decimal


def _first_part_stems(stems: dict[str, str]) -> dict[str, str]:
    """Map each name that an unnumbered first part could have to the stem that it would have with a number.

    If ``rec (2).avi`` is the lowest numbered part, ``rec.avi`` maps to ``rec (1)``.
    """
    early_parts = defaultdict(list)
    for name, stem in stems.items():
        part = _EARLY_PART.fullmatch(stem)
        if part:
            early_parts[part["base"] + _extension(name)].append(part)

    first_part_stems = {}
    for unnumbered_name, parts in early_parts.items():
        lowest_part = min(parts, key=lambda part: int(part["number"]))
        base, before, number, after = lowest_part.groups()
        if int(number) == 0:
            continue  # beside rec_0, rec is more likely all parts joined
        if len(parts) == 1 and (number, after) == ("1", ")"):
            continue  # a browser gives a second download of rec the name rec (1)
        first_part_stems[unnumbered_name] = f"{base}{before}{int(number) - 1}{after}"
    return first_part_stems
