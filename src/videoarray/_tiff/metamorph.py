"""The times of MetaMorph's pages, and the axes that tifffile's series misses: wavelengths, and MetaSeries."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Ints
from videoarray._tiff.labels import Labels, as_float, to_numbers

LEAST_STEP_MICRONS = 0.09
_PROPERTY = re.compile(r'prop id="([^"]*)" type="\w+" value="([^"]*)"')
_DATE = re.compile(r"(\d{4})(\d\d)(\d\d) (\d\d:\d\d:\d\d)(?:\.(\d{1,3}))?")


def stk_labels(labels: Labels, stk_metadata: dict[str, Any]) -> Labels:
    """Add to the labels from tifffile's series what the tags of an STK say: wavelengths and dates.

    Pages of several wavelengths are channels.
    """
    wavelengths = np.asarray(stk_metadata.get("Wavelengths", ()))[: len(labels)]
    if len(wavelengths) == len(labels) and len(np.unique(np.nan_to_num(wavelengths))) > 1:
        channels, names = to_numbers([f"{wavelength:g}" for wavelength in wavelengths])
        other_axis = "Z" if "Z" in labels.axes else "T"
        labels = Labels.of({other_axis: _count_earlier_equals(channels), "C": channels}, names={"C": names})
    dates = stk_metadata.get("DatetimeCreated")
    if dates is None:
        return labels
    return _with_dates(labels, dates[: len(labels)])


def metaseries_labels(descriptions: Iterable[str]) -> Labels:
    """Label MetaSeries pages by the stage, illumination, focus and date in their descriptions."""
    pages = [dict(_PROPERTY.findall(description)) for description in descriptions]
    axes: dict[str, Ints] = {}
    names: dict[str, list[str]] = {}
    for axis, key in (("R", "stage-label"), ("C", "_IllumSetting_")):
        first_value = next((page[key] for page in pages if key in page), "")  # a damaged page has none
        axes[axis], names[axis] = to_numbers([page.get(key, first_value) for page in pages])

    # The pages of each pair of a position and a channel go through the depths, and then through time.
    pairs = axes["R"] * len(names["C"]) + axes["C"]
    focus_heights = np.array([as_float(page.get("z-position")) for page in pages])
    slice_count = _slice_count(focus_heights[pairs == pairs[0]])
    axes["T"], axes["Z"] = np.divmod(_count_earlier_equals(pairs), slice_count)

    dates = np.array([_iso_date(page.get("acquisition-time-local", "")) for page in pages], "datetime64[ms]")
    stated_names = {axis: axis_names for axis, axis_names in names.items() if any(axis_names)}
    return _with_dates(Labels.of(axes, names=stated_names), dates)


def _slice_count(focus_heights: NDArray[np.float64]) -> int:
    """How many depths the focus steps through evenly, once or again and again.

    The result is 1 if it stays or only drifts.
    """
    steps = np.diff(focus_heights)
    if not len(steps) or not abs(steps[0]) >= LEAST_STEP_MICRONS:  # this form is also true for NaN
        return 1
    is_like_first = np.abs(steps - steps[0]) < abs(steps[0]) / 4
    slice_count = len(focus_heights) if is_like_first.all() else int(is_like_first.argmin()) + 1
    is_within_a_volume = np.arange(1, len(focus_heights)) % slice_count > 0
    flies_back = steps[~is_within_a_volume] * steps[0] < 0
    if is_like_first[is_within_a_volume].all() and flies_back.all():
        return slice_count
    return 1


def _count_earlier_equals(values: Ints) -> Ints:
    """For each value, how many before it are equal to it: [5, 7, 5, 7, 5] gives [0, 0, 1, 1, 2]."""
    order = np.argsort(values, kind="stable")
    in_order = values[order]
    counts = np.empty_like(values)
    counts[order] = np.arange(len(values)) - in_order.searchsorted(in_order)
    return counts


def _iso_date(text: str) -> str:
    """A date of MetaSeries in ISO form, or "NaT". It writes milliseconds without their leading zeros."""
    match = _DATE.fullmatch(text)
    if match is None:
        return "NaT"
    year, month, day, time, milliseconds = match.groups()
    return f"{year}-{month}-{day}T{time}.{int(milliseconds or 0):03}"


def _with_dates(labels: Labels, dates: NDArray[np.datetime64]) -> Labels:
    """The labels with times from each page's date. The clock's zero is the first date that is known."""
    second = np.timedelta64(1, "s")
    first_date = dates[np.isnat(dates).argmin()]
    seconds_since_1970 = float((first_date - np.datetime64(0, "s")) / second)
    return replace(labels, times=(dates - first_date) / second, date=seconds_since_1970)
