"""Dates from NumPy, pandas and Python, as nanoseconds since 1970."""

import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Floats

FirstDate = tuple[int, str]  # nanoseconds since 1970, and the time zone or nothing


def are_dates(given: NDArray[Any]) -> bool:
    kinds = datetime.date | np.datetime64
    return given.dtype.kind == "M" or (
        given.dtype.kind == "O" and any(isinstance(item, kinds) for item in given.flat)
    )


def parsed(given: NDArray[Any]) -> tuple[NDArray[np.datetime64], str]:
    """The dates, in UTC if they have a zone, and the name of the first one's zone."""
    if given.dtype.kind == "M":
        return given, ""
    import pandas

    known = [item for item in given.flat if not pandas.isna(item)]
    if not all(isinstance(item, datetime.date | np.datetime64) for item in known):
        raise TypeError("times must be all dates or all seconds, not a mixture")
    zones = [getattr(item, "tzinfo", None) for item in known]
    if len({zone is None for zone in zones}) > 1:
        raise TypeError("either all dates must have a time zone, or none")
    dates = pandas.to_datetime(given.ravel(), utc=True).tz_localize(None).to_numpy().reshape(given.shape)
    return dates, str(zones[0]) if zones and zones[0] is not None else ""


def since(dates: NDArray[np.datetime64], first: int) -> Floats:
    return np.asarray((dates - np.datetime64(first, "ns")) / np.timedelta64(1, "s"), np.float64)


def dates_of(times: Floats, first: int) -> NDArray[np.datetime64]:
    return (first + np.round(times * 1e9).astype(np.int64)).view("datetime64[ns]")


def zone_attributes(zone: str) -> dict[str, str]:
    """NumPy's dates have no zone, so those that had one are in UTC."""
    return {"time_zone": "UTC", "recorded_in": zone} if zone else {}


def date_attributes(zone: str) -> dict[str, str]:
    """For dates that are stored as integers, in the form that xarray decodes."""
    return {
        "units": "nanoseconds since 1970-01-01",
        "calendar": "proleptic_gregorian",
        **zone_attributes(zone),
    }
