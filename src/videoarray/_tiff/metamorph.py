"""The times of MetaMorph's pages, and the axes that tifffile's series misses: wavelengths, and MetaSeries."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Ints
from videoarray._tiff.labels import Labels, number, numbered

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
        axes[axis], names[axis] = numbered([page.get(key, "") for page in pages])
    planes = axes["R"] * len(names["C"]) + axes["C"]
    heights = np.array([number(page.get("z-position")) for page in pages])
    if _is_a_sweep(heights[planes == planes[0]]):
        axes["Z"] = numbered(list(map(str, heights)))[0]
        planes = planes * len(pages) + axes["Z"]
    dates = np.array([_date(page.get("acquisition-time-local", "")) for page in pages], "datetime64[ms]")
    return _dated(Labels.of({"T": _repeats(planes), **axes}, names=names), dates)


def _is_a_sweep(heights: NDArray[np.float64]) -> bool:
    """True if the focus moves on in even steps from page to page. One that merely drifts is no axis."""
    steps = np.diff(heights[: len(np.unique(heights))])
    return len(steps) > 1 and bool(steps[0]) and np.allclose(steps, np.median(steps), rtol=0.25, atol=0)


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
    date = float((dates[0] - np.datetime64(0, "s")) / second)
    return replace(labels, times=(dates - dates[0]) / second, date=date)
