"""Labels: where each page belongs along the axes of its recording, and when it was taken.

Axes have tifffile's letters. T is time, Z depth, C channel and R the position of the stage, and Q has no
name. A time point is one number along T.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from videoarray._model.index import Floats, Ints

Sizes = Sequence[tuple[str, int]]  # axes and their lengths, the slowest first

# These stand in place of a page's number along T.
UNDESCRIBED = -1  # the metadata leaves the page out
DISCARDED = -2  # the metadata says that the page is not a picture

SECONDS = {  # in each unit, by its names in ImageJ and OME
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "usec", "\u00b5s", "\u03bcs", "\\u00b5s", "microsecond", "microseconds"), 1e-6),
    **dict.fromkeys(("min", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
    "ns": 1e-9,
}


@dataclass(frozen=True, eq=False)
class Labels:
    """The coordinates and times of some pages, as arrays with a row for each, and facts that hold for all."""

    axes: Mapping[str, Ints]  # each page's number along each axis that the metadata states, and along T
    times: Floats  # seconds on the recording's clock, or NaN
    step_seconds: float = math.nan  # from one time point to the next
    is_step_guessed: bool = False  # the recording may have had another step
    are_times_made_up: bool = False  # the program that wrote the times says that it made them up
    date: float = math.nan  # of the clock's zero, in seconds since 1970
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by axis, such as the channels' names
    doubtful_axis: str = ""  # an axis that may be time, since programs also use its letter for a plain movie
    why_unnamed: str = ""  # a sentence, if the metadata that would say what the axis Q is cannot be had
    follows_on: bool = False  # T counts on from an earlier file, which the metadata does not name
    may_end_in_a_volume: bool = False  # the last volume is incomplete, and no later file would say so
    is_cut_short: bool = False  # the metadata describes later pages too

    def __len__(self) -> int:
        return len(self.times)

    @classmethod
    def of(cls, axes: Mapping[str, Ints], times: Floats | None = None, **facts: Any) -> "Labels":
        """Labels from each page's numbers. Without T among the `axes`, all pages are of one time point."""
        page_count = len(next(iter(axes.values())))
        if times is None:
            times = np.full(page_count, np.nan)
        return cls({"T": np.zeros(page_count, np.int64), **axes}, times, **facts)

    @classmethod
    def time_series(cls, page_count: int, times: Floats | None = None, **facts: Any) -> "Labels":
        """Labels for pages that simply follow each other in time."""
        return cls.of({"T": np.arange(page_count)}, times, **facts)

    def take(self, rows: Ints | slice) -> "Labels":
        """The labels of these pages only."""
        axes = {axis: numbers[rows] for axis, numbers in self.axes.items()}
        return replace(self, axes=axes, times=self.times[rows])

    def with_times_of(self, other: "Labels") -> "Labels":
        """If these labels have no times, take those that other metadata gives the same pages.

        Its step is taken too, unless these labels have one that is not a guess.
        """
        if np.isfinite(self.times).any():
            return self
        has_sure_step = self.step_seconds > 0 and not self.is_step_guessed
        if other.step_seconds > 0 and not has_sure_step:
            return replace(
                self,
                times=other.times,
                step_seconds=other.step_seconds,
                is_step_guessed=other.is_step_guessed,
            )
        return replace(self, times=other.times)

    def numbers_along(self, axis: str) -> list[int]:
        """The distinct numbers along an axis, in order. Undescribed and discarded pages do not count."""
        if axis not in self.axes:
            return []
        is_picture = self.axes["T"] >= 0
        numbers: list[int] = np.unique(self.axes[axis][is_picture]).tolist()
        return numbers


def unravel(pages: Ints, sizes: Sizes) -> dict[str, Ints]:
    """Each page's number along each axis, for pages that fill a grid: `np.unravel_index` by axis letter.

    The slowest axis that is longer than 1 has no end, so pages beyond the grid count on along it. If no axis
    is longer than 1, they count along T.
    """
    endless_axis = next((axis for axis, size in sizes if size > 1), "T")
    axes = {}
    remainder = pages
    for axis, size in reversed(sizes):
        if axis == endless_axis:
            axes[axis] = remainder
            remainder = np.zeros_like(pages)
        else:
            remainder, axes[axis] = np.divmod(remainder, size)
    return {"T": remainder} | {axis: axes[axis] for axis, _ in sizes}


def named_sizes(axes: Iterable[str], shape: Iterable[int]) -> list[tuple[str, int]] | None:
    """Pair tifffile's axes with their lengths. None if two of them then have the same letter.

    Axes of length 1 are dropped, but for Z, C and R. An unnamed axis becomes time if no other is.
    """
    sizes = []
    for axis, size in zip(axes, map(int, shape), strict=True):
        letter = "Q" if axis == "I" else axis  # I is tifffile's letter for a plain sequence of pages
        if size > 1 or letter in "ZCR":
            sizes.append((letter, size))
    letters = [axis for axis, _ in sizes]
    if len(set(letters)) < len(letters):
        return None
    if "T" in letters:
        return sizes
    return [("T" if axis == "Q" else axis, size) for axis, size in sizes]


def to_numbers(values: Sequence[Any]) -> tuple[Ints, list[str]]:
    """Turn each page's value along an axis into a number from 0, and give the name of each number.

    Integers are shifted to begin at 0, and have no names. Other values are names, which are numbered in the
    order in which they first come.
    """
    if all(type(value) is int for value in values):
        numbers = np.array(values, np.int64)
        return numbers - numbers.min(), []
    names = list(dict.fromkeys(map(str, values)))
    number_of_name = {name: number for number, name in enumerate(names)}
    return np.array([number_of_name[str(value)] for value in values], np.int64), names


def as_float(value: Any) -> float:
    """A value of some metadata as a float, or NaN if it is absent or not a number."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan
