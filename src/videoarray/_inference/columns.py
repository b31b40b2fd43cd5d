"""The result's variables, gathered from pieces that may overlap and come in any order."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Floats, Ints
from videoarray._model.pieces import Column, Kind, Piece, Schema

Load = Callable[[Piece, str], NDArray[Any]]  # gives one of a piece's arrays
STATUS = {"flag_values": [0, 1, 2], "flag_meanings": "good concealed missing", "coordinates": "frame"}


def columns(
    pieces: Sequence[Piece],
    schema: Schema,
    frames: Ints,
    order: Ints,
    numbers: Ints,
    times: Floats,
    load: Load,
) -> dict[str, Column]:
    """The variables by name.

    `frames` are the rows that were done, rising, and `numbers` the video's for them. `order` picks those that
    were asked for.
    """
    load = lru_cache(maxsize=4)(load)
    owners = np.full(len(frames), -1)
    for number, piece in enumerate(pieces):
        owners[piece.start : piece.stop] = number
    assert (owners >= 0).all()
    asked = numbers[order]
    places_in_piece = np.arange(len(frames)) - np.array([piece.start for piece in pieces], int)[owners]

    def column(name: str, kind: Kind, dimension: str, attributes: dict[str, Any]) -> tuple[Column, Ints]:
        """One variable, and how many rows of it each frame that was asked for has."""
        firsts, counts = places_in_piece.copy(), np.ones(len(frames), int)
        for number, piece in enumerate(pieces if kind.ragged else ()):
            places = piece.start + np.flatnonzero(owners[piece.start : piece.stop] == number)
            row_frames = load(piece, f"{name}_frame")
            firsts[places] = row_frames.searchsorted(frames[places])
            counts[places] = row_frames.searchsorted(frames[places], "right") - firsts[places]
        counts = counts[order]
        offsets = np.append(0, np.cumsum(counts))

        def rows(start: int, stop: int) -> NDArray[Any]:
            wanted = np.arange(start, stop)
            at = offsets.searchsorted(wanted, "right") - 1
            sources, source_rows = owners[order[at]], firsts[order[at]] + wanted - offsets[at]
            out = np.empty((len(wanted), *kind.shape), kind.dtype)
            by_source = np.argsort(sources, kind="stable")
            groups = np.split(by_source, np.flatnonzero(np.diff(sources[by_source])) + 1)
            for same in filter(len, groups):
                out[same] = load(pieces[sources[same[0]]], name)[source_rows[same]]
            return out

        dimensions = (dimension, *(f"{name}_dim_{axis + 1}" for axis in range(len(kind.shape))))
        return Column(dimensions, (int(offsets[-1]), *kind.shape), kind.dtype, rows, attributes), counts

    found = {
        "time": _held("time", times[asked], {"units": "s"}),
        "frame": _held("time", asked, {}),
        "status": column("status", Kind(False, (), "uint8"), "time", dict(STATUS))[0],
    }
    for name, kind in schema.items():
        dimension, coordinate = (f"{name}_row", f"{name}_frame") if kind.ragged else ("time", "frame")
        found[name], counts = column(name, kind, dimension, {"coordinates": coordinate})
        if kind.ragged:
            found[coordinate] = _held(dimension, np.repeat(asked, counts), {})
    return found


def _held(dimension: str, values: NDArray[Any], attributes: dict[str, Any]) -> Column:
    return Column((dimension,), values.shape, values.dtype.name, lambda a, b: values[a:b], attributes)
