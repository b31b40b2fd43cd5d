"""The result's variables, gathered from pieces that may overlap and come in any order."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._model.dates import date_attributes, dates_of
from videoarray._model.index import Floats, Ints
from videoarray._model.pieces import TEXT, Arrays, Column, Kind, Piece, Schema, numpy_dtype

Load = Callable[[Piece, str], NDArray[Any]]  # gives one of a piece's arrays

STATUS = {"flag_values": [0, 1, 2], "flag_meanings": "good concealed missing"}


def in_memory(piece: Piece, name: str) -> NDArray[Any]:
    return piece.arrays[name]


def latest(pieces: Sequence[Piece], count: int) -> tuple[Ints, Ints]:
    """For each of a job's positions, the last piece that has it or -1, and its row there."""
    owners = np.full(count, -1)
    for number, piece in enumerate(pieces):
        owners[piece.start : piece.stop] = number
    return owners, np.arange(count) - np.array([*(piece.start for piece in pieces), 0])[owners]


class Rows:
    """The rows of a result on one `dimension`. Each is the row `places` of the piece `owners`."""

    def __init__(
        self, pieces: Sequence[Piece], owners: Ints, places: Ints, load: Load, dimension: str
    ) -> None:
        assert (owners >= 0).all()
        self._pieces, self._owners, self._places, self._dimension = pieces, owners, places, dimension
        self._load = lru_cache(maxsize=4)(load)

    def values(self, name: str, dtype: str) -> NDArray[Any]:
        return self._column(name, Kind(False, (), dtype), "", self._owners, self._places, {}).rows(
            0, len(self._owners)
        )

    def outputs(self, schema: Schema, coordinates: str, repeated: Arrays) -> dict[str, Column]:
        """The status and each output. A ragged one gets a coordinate for each of `repeated`."""
        dense = self._dimension, self._owners, self._places
        found = {
            "status": self._column(
                "status", Kind(False, (), "uint8"), *dense, STATUS | {"coordinates": coordinates}
            )
        }
        ragged = lru_cache(maxsize=None)(self._ragged)
        for name, kind in schema.items():
            if kind.ragged:
                owners, places, counts = ragged(group := kind.group or name)
                own = {
                    f"{group}_{key}": held(f"{group}_row", np.repeat(values, counts))
                    for key, values in repeated.items()
                }
                found[name] = self._column(
                    name, kind, f"{group}_row", owners, places, {"coordinates": " ".join(own)}
                )
                found |= own
            else:
                found[name] = self._column(name, kind, *dense, {"coordinates": coordinates})
            for dimension, (_, labels) in zip(found[name].dimensions[1:], kind.axes, strict=False):
                found |= {dimension: held(dimension, np.array(labels))} if labels else {}
        return found

    def _ragged(self, group: str) -> tuple[Ints, Ints, Ints]:
        """The owner and place of each row of a ragged output, and how many of them each frame has."""
        firsts, counts = np.zeros((2, len(self._owners)), np.int64)
        for owner, at in _by_owner(self._owners):
            piece = self._pieces[owner]
            keys = self._load(piece, "frame")[self._places[at]]
            row_keys = self._load(piece, f"{group}_frame")
            firsts[at] = row_keys.searchsorted(keys)
            counts[at] = row_keys.searchsorted(keys, "right") - firsts[at]
        places = np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        return np.repeat(self._owners, counts), places, counts

    def _column(
        self, name: str, kind: Kind, first: str, owners: Ints, places: Ints, attributes: dict[str, Any]
    ) -> Column:
        def rows(start: int, stop: int, out: NDArray[Any] | None = None) -> NDArray[Any]:
            out = np.empty((stop - start, *kind.shape), numpy_dtype(kind.dtype)) if out is None else out
            for owner, at in _by_owner(owners[start:stop]):
                out[at] = self._load(self._pieces[owner], name)[places[start:stop][at]]
            return out

        named = [own for own, _ in kind.axes] or [""] * len(kind.shape)
        dimensions = (first, *(own or f"{name}_dim_{axis}" for axis, own in enumerate(named, 1)))
        is_scattered = np.count_nonzero(np.diff(owners)) >= len(self._pieces)
        return Column(
            dimensions, (len(owners), *kind.shape), kind.dtype, rows, attributes, bool(is_scattered)
        )


def frame_coordinates(frames: Ints, times: Floats, first_date: Sequence[Any] | None) -> dict[str, Column]:
    """The coordinates of a result of `map_frames`. Dates are in the form that xarray stores them in."""
    found = {"time": held("time", times, units="s"), "frame": held("time", frames)}
    if first_date:
        found["datetime"] = held(
            "time", dates_of(times, first_date[0]).view(np.int64), **date_attributes(first_date[1])
        )
    return found


def frame_variables(rows: Rows, schema: Schema, coordinates: dict[str, Column]) -> dict[str, Column]:
    frames = coordinates["frame"].rows(0, coordinates["frame"].shape[0])
    return coordinates | rows.outputs(schema, " ".join(list(coordinates)[1:]), {"frame": frames})


def held(dimension: str, values: NDArray[Any], **attributes: Any) -> Column:
    """A variable that is in memory."""
    dtype = TEXT if values.dtype.kind in "OU" else values.dtype.name
    values = values.astype(numpy_dtype(dtype), copy=False)
    return Column((dimension,), values.shape, dtype, lambda start, stop: values[start:stop], attributes)


def _by_owner(owners: Ints) -> Iterator[tuple[int, Ints]]:
    """Each owner and its rows, in the order in which they first come."""
    order = np.argsort(owners, kind="stable")
    groups = filter(len, np.split(order, np.flatnonzero(np.diff(owners[order])) + 1))
    return ((int(owners[at[0]]), at) for at in sorted(groups, key=lambda at: at[0]))
