"""What metadata says of pages: the place of each in its recording, and its time.

Axes have tifffile's letters. T is time, Z depth, C channel and R position, and Q has no name.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from videoarray._model.index import Floats, Ints

Sizes = Sequence[tuple[str, int]]  # axes and their lengths, the slowest first
UNDESCRIBED, DISCARDED = -1, -2  # in place of a page's T: the metadata leaves it out, or calls it no picture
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
    """Parallel arrays with a row for each page, and facts that hold for all of them."""

    axes: Mapping[str, Ints]  # each page's number along each axis that the metadata states, and along T
    times: Floats  # seconds on the recording's clock, or NaN
    step: float = math.nan  # seconds from one T to the next
    is_step_guessed: bool = False  # it need not be that of the recording
    are_times_made_up: bool = False  # by the program that wrote them
    date: float = math.nan  # of the clock's zero, in seconds since 1970
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # such as those of the channels
    doubtful_axis: str = ""  # programs also give its letter to the frames of a plain movie
    why_unnamed: str = ""  # a sentence, if the metadata that would say what the axis Q is cannot be had
    follows_on: bool = False  # its T counts on from an earlier file, which it does not name
    may_end_in_a_volume: bool = False  # and no later file would show that it goes on with that
    is_cut_short: bool = False  # the metadata describes later pages too

    def __len__(self) -> int:
        return len(self.times)

    @classmethod
    def of(cls, axes: Mapping[str, Ints], times: Floats | None = None, **facts: Any) -> "Labels":
        """Without T among the `axes`, all pages are of one moment."""
        count = len(next(iter(axes.values())))
        times = np.full(count, np.nan) if times is None else times
        return cls({"T": np.zeros(count, np.int64), **axes}, times, **facts)

    @classmethod
    def in_time(cls, count: int, times: Floats | None = None, **facts: Any) -> "Labels":
        """For pages that simply follow each other."""
        return cls.of({"T": np.arange(count)}, times, **facts)

    def take(self, rows: Ints | slice) -> "Labels":
        axes = {axis: numbers[rows] for axis, numbers in self.axes.items()}
        return replace(self, axes=axes, times=self.times[rows])

    def with_times_of(self, other: "Labels") -> "Labels":
        """With the times that another source gives the same pages, if these labels have none."""
        if np.isfinite(self.times).any():
            return self
        if other.step > 0 and (self.is_step_guessed or not self.step > 0):
            return replace(self, times=other.times, step=other.step, is_step_guessed=other.is_step_guessed)
        return replace(self, times=other.times)

    def values(self, axis: str) -> list[int]:
        """The numbers that its pictures have along an axis."""
        if axis not in self.axes:
            return []
        values: list[int] = np.unique(self.axes[axis][self.axes["T"] >= 0]).tolist()
        return values


def unravelled(pages: Ints, sizes: Sizes) -> dict[str, Ints]:
    """The numbers along each axis of pages that fill a grid. The slowest long axis has no end."""
    slowest = next((axis for axis, size in sizes if size > 1), "T")
    axes, rest = {}, pages
    for axis, size in reversed(sizes):
        if axis != slowest:
            rest, axes[axis] = np.divmod(rest, size)
        else:
            rest, axes[axis] = np.zeros_like(pages), rest
    return {"T": rest} | {axis: axes[axis] for axis, _ in sizes}


def named_sizes(axes: Iterable[str], shape: Iterable[int]) -> list[tuple[str, int]] | None:
    """The sizes, with an unnamed axis as time if no other is. None if two long axes have one letter."""
    sizes = [("Q" if axis == "I" else axis, int(size)) for axis, size in zip(axes, shape, strict=True)]
    sizes = [(axis, size) for axis, size in sizes if size > 1 or axis in "ZCR"]
    letters = [axis for axis, _ in sizes]
    if len(set(letters)) < len(letters):
        return None
    return sizes if "T" in letters else [("T" if axis == "Q" else axis, size) for axis, size in sizes]


def numbered(values: Sequence[Any]) -> tuple[Ints, list[str]]:
    """Numbers from 0 for the values of an axis, and their names. Names count in the order that they come."""
    if all(type(value) is int for value in values):
        numbers = np.array(values, np.int64)
        return numbers - numbers.min(), []
    places = {name: number for number, name in enumerate(dict.fromkeys(map(str, values)))}
    return np.array([places[str(value)] for value in values], np.int64), list(places)


def number(value: Any) -> float:
    """A value of some metadata as a number, or NaN."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan
