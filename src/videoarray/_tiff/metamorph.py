"""The times of MetaMorph's pages, and the axes that tifffile's series misses: wavelengths, and MetaSeries."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Ints
from videoarray._tiff.labels import Labels, number, numbered

LEAST_STEP_MICRONS = 0.09
_PROPERTY = re.compile(r'prop id="([^"]*)" type="\w+" value="([^"]*)"')
_DATE = re.compile(r"(\d{4})(\d\d)(\d\d) (\d\d:\d\d:\d\d)(?:\.(\d{1,3}))?")


def of_stk(labels: Labels, said: dict[str, Any]) -> Labels:
    """The `labels` of the series, with what the tags of an STK say of each plane."""
    wavelengths = np.asarray(said.get("Wavelengths", ()))[: len(labels)]
    if len(wavelengths) == len(labels) and len(np.unique(np.nan_to_num(wavelengths))) > 1:
        channels, names = numbered([f"{wavelength:g}" for wavelength in wavelengths])
        along = "Z" if "Z" in labels.axes else "T"
        labels = Labels.of({along: _repeats(channels), "C": channels}, names={"C": names})
    dates = said.get("DatetimeCreated")
    return labels if dates is None else _dated(labels, dates[: len(labels)])


def of_metaseries(texts: Iterable[str]) -> Labels:
    pages = [dict(_PROPERTY.findall(text)) for text in texts]
    axes, names = {}, {}
    for axis, key in (("R", "stage-label"), ("C", "_IllumSetting_")):
        usual = next((page[key] for page in pages if key in page), "")  # a damaged page has none
        axes[axis], names[axis] = numbered([page.get(key, usual) for page in pages])
    planes = axes["R"] * len(names["C"]) + axes["C"]
    heights = np.array([number(page.get("z-position")) for page in pages])
    axes["T"], axes["Z"] = np.divmod(_repeats(planes), _slices(heights[planes == planes[0]]))
    dates = np.array([_date(page.get("acquisition-time-local", "")) for page in pages], "datetime64[ms]")
    return _dated(Labels.of(axes, names={axis: own for axis, own in names.items() if any(own)}), dates)


def _slices(heights: NDArray[np.float64]) -> int:
    """The depths that the focus steps through evenly, once or again and again. One that drifts has one."""
    steps = np.diff(heights)
    if not len(steps) or not abs(steps[0]) >= LEAST_STEP_MICRONS:
        return 1
    is_a_step = np.abs(steps - steps[0]) < abs(steps[0]) / 4
    slices = len(heights) if is_a_step.all() else int(is_a_step.argmin()) + 1
    is_within_a_volume = np.arange(1, len(heights)) % slices > 0
    flies_back = steps[~is_within_a_volume] * steps[0] < 0
    return slices if is_a_step[is_within_a_volume].all() and flies_back.all() else 1


def _repeats(planes: Ints) -> Ints:
    """For each page, how many before it are of the same plane."""
    order = np.argsort(planes, kind="stable")
    repeats = np.empty_like(planes)
    repeats[order] = np.arange(len(planes)) - planes[order].searchsorted(planes[order])
    return repeats


def _date(text: str) -> str:
    """MetaSeries writes milliseconds without their leading zeros."""
    found = _DATE.fullmatch(text)
    return f"{found[1]}-{found[2]}-{found[3]}T{found[4]}.{int(found[5] or 0):03}" if found else "NaT"


def _dated(labels: Labels, dates: NDArray[np.datetime64]) -> Labels:
    second = np.timedelta64(1, "s")
    first = dates[np.isnat(dates).argmin()]
    return replace(
        labels, times=(dates - first) / second, date=float((first - np.datetime64(0, "s")) / second)
    )
