"""Dates from NumPy, pandas and Python, as nanoseconds since 1970."""

import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Floats

FirstDate = tuple[int, str]  # nanoseconds since 1970, and the time zone or nothing
_DATE_TYPES = (datetime.date, np.datetime64)


def are_dates(values: NDArray[Any]) -> bool:
    """True for an array of `datetime64`, or one of objects among which is a date."""
    if values.dtype.kind == "O":
        return any(isinstance(item, _DATE_TYPES) for item in values.flat)
    return values.dtype.kind == "M"


def parsed(values: NDArray[Any]) -> tuple[NDArray[np.datetime64], str]:
    """The dates as `datetime64`, in UTC if they have a zone, and the name of the first one's zone."""
    if values.dtype.kind == "M":
        return values, ""
    import pandas

    present = [item for item in values.flat if not pandas.isna(item)]
    if not all(isinstance(item, _DATE_TYPES) for item in present):
        raise TypeError("times must be all dates or all seconds, not a mixture")
    zones = [getattr(item, "tzinfo", None) for item in present]
    if len({zone is None for zone in zones}) > 1:
        raise TypeError("either all dates must have a time zone, or none")
    in_utc = pandas.to_datetime(values.ravel(), utc=True).tz_localize(None)
    has_zone = bool(zones) and zones[0] is not None
    return in_utc.to_numpy().reshape(values.shape), str(zones[0]) if has_zone else ""


def since(dates: NDArray[np.datetime64], first: int) -> Floats:
    """Dates as seconds after `first`, which is in nanoseconds since 1970."""
    return np.asarray((dates - np.datetime64(first, "ns")) / np.timedelta64(1, "s"), np.float64)


def dates_of(times: Floats, first: int) -> NDArray[np.datetime64]:
    """The dates that lie so many seconds after `first`, which is in nanoseconds since 1970."""
    nanoseconds = np.round(times * 1e9).astype(np.int64)
    return (first + nanoseconds).view("datetime64[ns]")


def zone_attributes(zone: str) -> dict[str, str]:
    """The attributes that record a time zone. NumPy's dates have none, so those that had one are in UTC."""
    return {"time_zone": "UTC", "recorded_in": zone} if zone else {}


def date_attributes(zone: str) -> dict[str, str]:
    """The attributes of dates that are stored as integers, in the form that xarray decodes."""
    return {
        "units": "nanoseconds since 1970-01-01",
        "calendar": "proleptic_gregorian",
        **zone_attributes(zone),
    }
