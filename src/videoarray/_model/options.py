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
from numpy.typing import ArrayLike, NDArray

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
    def recorded_fields(self) -> dict[str, Any]:
        """The fields as stores record them. The default `fit` is left out, as in the stores of 0.1.0."""
        recorded = dict(vars(self))
        if recorded.get("fit") == "stretch":
            del recorded["fit"]
        return recorded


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
    """Check the keyword arguments of `VideoArray`, and return them as one value."""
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
    times = first_date = None
    if timestamps is not None:
        times, first_date = rising_times(timestamps, recover)
    if frame_cache is False:
        frame_cache = None
    return Options(
        pixels=Pixels(format, height, width, bool(rotate), fit),
        stream=None if stream is None else whole_number("stream", stream, 0),
        errors=errors,
        index=_checked_store("index", index, allowed_flag=False),
        frame_cache=_checked_store("frame_cache", frame_cache, allowed_flag=True),
        timestamps=times,
        first_date=first_date,
        recover=bool(recover),
        storage_options=dict(storage_options or {}),
        plane=_checked_plane(plane),
    )


def is_store(value: object) -> "TypeGuard[Store]":
    """True for a zarr Store. zarr takes long to import, and reading a video does not need it."""
    return "zarr" in sys.modules and isinstance(value, importlib.import_module("zarr.abc.store").Store)


def whole_number(name: str, value: object, least: int) -> int:
    """The option `name` as an int. Raises ValueError unless it is an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of {least} or more, not {value!r}")
    return int(value)


def check_choice(name: str, value: object, allowed: tuple[object, ...]) -> None:
    """Raise ValueError unless the option `name` has one of the `allowed` values."""
    if not isinstance(value, str | bool | np.bool_ | None) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def _checked_plane(plane: object) -> Plane | None:
    """The ``plane=`` option, sorted by axis, or None if it is empty."""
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


def _checked_store(name: str, value: object, allowed_flag: bool) -> "str | Store | bool | None":
    """An option that says where to store something. It may also be None, or one of True and False."""
    if value is None:
        return None
    if value is allowed_flag:
        return allowed_flag
    if is_store(value):
        return value
    if isinstance(value, str | os.PathLike) and os.fspath(value):
        return str(os.fspath(value))
    raise ValueError(f"{name} must be a path, a URL, a zarr Store, {allowed_flag} or None, not {value!r}")


def rising_times(
    timestamps: ArrayLike, recover: bool, name: str = "timestamps"
) -> tuple[Floats, FirstDate | None]:
    """Check the user's time for each frame. Returns them in seconds, and the first date if they were dates.

    They must be finite and rise. With `recover`, times may repeat, and those at the end may be unknown.
    """
    numbers, first_date = _as_seconds(np.asarray(timestamps))
    if numbers.ndim != 1 or numbers.dtype.kind not in "iufO":
        description = f"an array of {numbers.dtype} with shape {numbers.shape}"
        raise ValueError(f"{name} must be one number of seconds or one date a frame, not {description}")
    times = numbers.astype(np.float64)
    if np.ma.isMaskedArray(timestamps):
        times[np.ma.getmaskarray(timestamps)] = np.nan
    last_finite = int(np.flatnonzero(np.isfinite(times)).max(initial=0))
    checked = times[: last_finite + 1] if recover else times
    _check_finite(checked, name, last_finite)
    _check_rising(checked, name, may_repeat=recover)
    times.flags.writeable = False
    return times, first_date


def _as_seconds(values: NDArray[Any]) -> tuple[NDArray[Any], FirstDate | None]:
    """Turn time spans into seconds, and dates into seconds since the first. Other values stay as they are."""
    if values.ndim == 1 and len(values) and dates.are_dates(values):
        parsed_dates, zone = dates.parsed(values)
        first_nanoseconds = int(parsed_dates[0].astype("datetime64[ns]").astype(np.int64))
        return dates.since(parsed_dates, first_nanoseconds), (first_nanoseconds, zone)
    if values.dtype.kind == "O" and any(isinstance(item, datetime.timedelta) for item in values.flat):
        seconds, _ = in_seconds(values, None)
        return seconds, None
    if values.dtype.kind == "m":
        return values / np.timedelta64(1, "s"), None
    return values, None


def _check_finite(times: Floats, name: str, last_finite: int) -> None:
    not_finite = np.flatnonzero(~np.isfinite(times))
    if not not_finite.size:
        return
    frame = not_finite[0]
    message = f"{name} must be finite, but {name}[{frame}] is {times[frame]}"
    if frame > last_finite and name == "timestamps":  # only that option comes with `recover`
        message += ". Pass recover=True to leave out those at the end."
    raise ValueError(message)


def _check_rising(times: Floats, name: str, may_repeat: bool) -> None:
    steps = np.diff(times)
    bad_steps = np.flatnonzero(steps < 0 if may_repeat else steps <= 0)
    if not bad_steps.size:
        return
    frame = bad_steps[0] + 1
    message = f"{name} must rise, but {name}[{frame}] is {times[frame]} after {times[frame - 1]}"
    if times[frame] == times[frame - 1] and name == "timestamps":
        message += ". Pass recover=True to spread equal ones."
    raise ValueError(message)
