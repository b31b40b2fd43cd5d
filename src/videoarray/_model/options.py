"""The options of `VideoArray`, checked before any I/O."""

import datetime
import importlib
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, TypeGuard, Union

import numpy as np
from numpy.typing import ArrayLike

from videoarray._model import dates
from videoarray._model.dates import FirstDate
from videoarray._model.index import Floats
from videoarray._model.timeline import in_seconds

if TYPE_CHECKING:
    from zarr.abc.store import Store

PathLike = str | os.PathLike[str]
StoreLike = Union[PathLike, "Store"]
Fit = Literal["stretch", "crop", "pad"]
Plane = Mapping[str, int | Literal["time"]]
AS_TIME = "time"
FORMATS = (None, "rgb24", "bgr24", "rgba", "rgb48", "gray", "gray16", "luma")


@dataclass(frozen=True)
class Pixels:
    """Everything that decides what a frame's array holds."""

    format: str | None = None
    height: int | None = None
    width: int | None = None
    rotate: bool = True
    fit: str = "stretch"

    @property
    def terms(self) -> dict[str, Any]:
        """The fields as stores record them. Those of 0.1.0 lack `fit`."""
        return {name: value for name, value in vars(self).items() if (name, value) != ("fit", "stretch")}


@dataclass(frozen=True, eq=False)
class Options:
    """The checked options of one video."""

    pixels: Pixels
    stream: int | None
    errors: str
    index: "str | Store | bool | None"
    frame_cache: "str | Store | bool | None"
    timestamps: Floats | None
    storage_options: Mapping[str, Any] = field(repr=False)
    first_date: FirstDate | None = None  # if `timestamps` were dates
    recover: bool = False
    plane: Plane | None = None


def check_options(
    *,
    format: str | None,
    height: int | None,
    width: int | None,
    fit: str,
    rotate: bool,
    stream: int | None,
    plane: Plane | None,
    errors: str,
    index: StoreLike | bool | None,
    frame_cache: StoreLike | bool | None,
    timestamps: ArrayLike | None,
    recover: bool,
    storage_options: Mapping[str, Any] | None,
) -> Options:
    check_choice("format", format, FORMATS)
    check_choice("errors", errors, ("warn", "raise"))
    check_choice("rotate", rotate, (True, False))
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict or None, not {type(storage_options).__name__}")
    height = None if height is None else whole_number("height", height, 1)
    width = None if width is None else whole_number("width", width, 1)
    check_choice("fit", fit, ("stretch", "crop", "pad"))
    if fit != "stretch" and None in (height, width):
        raise ValueError(f"fit={fit!r} needs both height and width")
    check_choice("recover", recover, (True, False))
    times, first_date = (None, None) if timestamps is None else rising_times(timestamps, recover)
    return Options(
        pixels=Pixels(format, height, width, bool(rotate), fit),
        stream=None if stream is None else whole_number("stream", stream, 0),
        errors=errors,
        index=_place("index", index, flag=False),
        frame_cache=_place("frame_cache", None if frame_cache is False else frame_cache, flag=True),
        timestamps=times,
        first_date=first_date,
        recover=bool(recover),
        storage_options=dict(storage_options or {}),
        plane=_plane(plane),
    )


def is_store(value: object) -> "TypeGuard[Store]":
    """True for a zarr Store. zarr takes long to import, and reading a video does not need it."""
    return "zarr" in sys.modules and isinstance(value, importlib.import_module("zarr.abc.store").Store)


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of {least} or more, not {value!r}")
    return int(value)


def check_choice(name: str, value: object, allowed: tuple[object, ...]) -> None:
    if not isinstance(value, str | bool | np.bool_ | None) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def _plane(plane: object) -> Plane | None:
    example = 'such as {"C": 0, "Z": 3}'
    if not isinstance(plane, Mapping | None):
        raise TypeError(f"plane must be a dict, {example}, or None, not {type(plane).__name__}")
    checked: dict[str, Any] = {}
    for axis, value in (plane or {}).items():
        if not (isinstance(axis, str) and re.fullmatch("[A-SU-WZ]", axis)):
            raise ValueError(
                f"plane must name axes other than T, Y and X by capitals, {example}, not by {axis!r}"
            )
        is_time = isinstance(value, str) and value == AS_TIME
        checked[axis] = value if is_time else whole_number(f"plane[{axis!r}]", value, 0)
    return dict(sorted(checked.items())) or None


def _place(name: str, value: object, flag: bool) -> "str | Store | bool | None":
    if value is None or value is flag:
        return None if value is None else flag
    if is_store(value):
        return value
    if isinstance(value, str | os.PathLike) and os.fspath(value):
        return str(os.fspath(value))
    raise ValueError(f"{name} must be a path, a URL, a zarr Store, {flag} or None, not {value!r}")


def rising_times(
    timestamps: ArrayLike, recover: bool, name: str = "timestamps"
) -> tuple[Floats, FirstDate | None]:
    """With `recover`, times may repeat, and those at the end may be unknown."""
    given, first_date = np.asarray(timestamps), None
    if given.ndim == 1 and len(given) and dates.are_dates(given):
        given, zone = dates.parsed(given)
        first_date = int(given[0].astype("datetime64[ns]").astype(np.int64)), zone
        given = dates.since(given, first_date[0])
    elif given.dtype.kind == "O" and any(isinstance(item, datetime.timedelta) for item in given.flat):
        given = in_seconds(given, None)[0]
    if given.dtype.kind == "m":
        given = given / np.timedelta64(1, "s")
    if given.ndim != 1 or given.dtype.kind not in "iufO":
        found = f"an array of {given.dtype} with shape {given.shape}"
        raise ValueError(f"{name} must be one number of seconds or one date a frame, not {found}")
    times = given.astype(np.float64)
    if np.ma.isMaskedArray(timestamps):
        times[np.ma.getmaskarray(timestamps)] = np.nan
    known = times[: np.flatnonzero(np.isfinite(times)).max(initial=0) + 1]
    if (unknown := np.flatnonzero(~np.isfinite(known if recover else times))).size:
        remedy = (
            ". Pass recover=True to leave out those at the end."
            if unknown[0] >= len(known) and name == "timestamps"
            else ""
        )
        raise ValueError(f"{name} must be finite, but {name}[{unknown[0]}] is {times[unknown[0]]}{remedy}")
    if (falls := np.flatnonzero(np.diff(known) < 0 if recover else np.diff(known) <= 0)).size:
        at = falls[0] + 1
        remedy = (
            ". Pass recover=True to spread equal ones."
            if times[at] == times[at - 1] and name == "timestamps"
            else ""
        )
        raise ValueError(f"{name} must rise, but {name}[{at}] is {times[at]} after {times[at - 1]}{remedy}")
    times.flags.writeable = False
    return times, first_date
