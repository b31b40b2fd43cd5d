"""Gather the variables of a job's result from its pieces, as columns that read them on demand."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._model.dates import date_attributes, dates_of
from videoarray._model.entries import JsonObject, TableEntry, VideoEntry
from videoarray._model.index import Floats, Ints
from videoarray._model.pieces import (
    BYTES,
    READ_OPTIONS,
    TEXT,
    VIDEO_NUMBER,
    Arrays,
    Column,
    OutputType,
    Piece,
    Schema,
    bytes_in,
    numpy_dtype,
    ragged_groups,
)
from videoarray._model.spans import SPAN_COLUMNS, Span
from videoarray._model.wording import valid_unicode
from videoarray._stores.catalogue import Catalogue

STATUS = {"flag_values": [0, 1, 2], "flag_meanings": "good concealed missing"}
LEAST_ITEM_BYTES = 2**13  # are assumed of `bytes`, whose first ones may be far shorter than the rest


def of_frames(
    catalogue: Catalogue,
    video: VideoEntry,
    order: Ints | slice = slice(None),
    coordinates: dict[str, Column] | None = None,
    first_date: Sequence[Any] | None = None,
) -> dict[str, Column]:
    """The variables of a result of `map_frames`: the video's saved rows, in that `order`.

    Unless the `coordinates` are given, they are made from the pieces and the `first_date`.
    """
    locations = catalogue.locations([video])
    gatherer = _Gatherer(catalogue.pieces, _Axis("time", locations.pieces[order], locations.offsets[order]))
    if coordinates is None:
        frames = gatherer.values("_number", "int64")
        coordinates = frame_coordinates(frames, gatherer.values("_time", "float64"), first_date)
    beside_time = " ".join(name for name in coordinates if name != "time")
    row_labels = {"frame": coordinates["frame"].all_rows()}
    return coordinates | gatherer.outputs(catalogue.schema or {}, beside_time, row_labels)


def of_videos(catalogue: Catalogue, table: Sequence[TableEntry], chosen: Sequence[int]) -> dict[str, Column]:
    """The variables of a result of `map_videos`.

    They describe all the videos of the `table`, and have the rows of those at the `chosen` positions.
    """
    videos = [entry.video for entry in table]
    locations = catalogue.locations([videos[position] for position in chosen])
    gatherer = _Gatherer(catalogue.pieces, _Axis("row", locations.pieces, locations.offsets))
    row_videos = np.array(chosen, np.int64)[locations.videos]
    frames = gatherer.values("_number", "int64")
    columns = _video_columns(videos, catalogue.schema or {})
    columns["row_video"] = in_memory("row", row_videos)
    columns["frame"] = in_memory("row", frames)
    columns["time"] = in_memory("row", gatherer.values("_time", "float64"), units="s")
    row_labels = {"video": row_videos, "frame": frames}
    return columns | gatherer.outputs(catalogue.schema or {}, "row_video frame time", row_labels)


def _video_columns(videos: Sequence[VideoEntry], schema: Schema) -> dict[str, Column]:
    """The variables with a value for each video: its name, any span, its number, error and options."""
    columns = {"source": in_memory("video", np.array([video.name for video in videos], object))}
    are_names_free = schema.keys().isdisjoint(SPAN_COLUMNS)  # a run without spans may have such outputs
    if are_names_free and any(video.span for video in videos):
        spans = [Span.from_text(video.span) for video in videos]
        columns["start"] = in_memory("video", np.array([span.start for span in spans]), units="s")
        columns["stop"] = in_memory("video", np.array([span.stop for span in spans]), units="s")
    if VIDEO_NUMBER not in schema:
        columns[VIDEO_NUMBER] = in_memory("video", np.arange(len(videos)))
    errors = np.array([video.error for video in videos], object)
    columns["error"] = in_memory("video", errors, coordinates=" ".join([*columns, *READ_OPTIONS]))
    for name, default in READ_OPTIONS.items():
        values = [(video.read_options or {}).get(name, default) for video in videos]
        columns[name] = in_memory("video", np.array(values, type(default)))
    return columns


class _Axis(NamedTuple):
    """A first dimension of the result, and where each of its rows lies in the pieces."""

    name: str
    pieces: Ints  # for each row, the number of its piece
    offsets: Ints  # and its row in that piece


class _Gatherer:
    """Makes the columns along one `axis` of a result, which has a row for each frame."""

    def __init__(self, pieces: Sequence[Piece], axis: _Axis) -> None:
        self._pieces = pieces
        self._axis = axis
        self._load = lru_cache(maxsize=4)(Piece.load)

    def values(self, name: str, dtype: str) -> NDArray[Any]:
        """All the values of one of the arrays that every piece has, such as the frames' numbers."""
        return self._column(name, OutputType(False, (), dtype), self._axis, {}).all_rows()

    def outputs(self, schema: Schema, coordinates: str, row_labels: Arrays) -> dict[str, Column]:
        """The status and each output, which name their `coordinates` in an attribute.

        A ragged output lies on another dimension. Its coordinates give each item the `row_labels` of its row.
        """
        attributes = {"coordinates": coordinates}
        columns = {
            "status": self._column("status", OutputType(False, (), "uint8"), self._axis, STATUS | attributes)
        }
        groups = ragged_groups(schema)
        axes_of_groups = {group: self._axis_of_items(group) for group in dict.fromkeys(groups.values())}
        for name, kind in schema.items():
            if kind.ragged:
                axis, item_counts = axes_of_groups[groups[name]]
                item_labels = {
                    f"{groups[name]}_{label}": in_memory(axis.name, np.repeat(values, item_counts))
                    for label, values in row_labels.items()
                }
                columns[name] = self._column(name, kind, axis, {"coordinates": " ".join(item_labels)})
                columns |= item_labels
            else:
                columns[name] = self._column(name, kind, self._axis, dict(attributes))
            columns |= _labels_of_axes(columns[name], kind)
        return columns

    def _axis_of_items(self, group: str) -> tuple[_Axis, Ints]:
        """The dimension of a group of ragged outputs, and how many items each frame has on it."""
        first_items, item_counts = np.zeros((2, len(self._axis.pieces)), np.int64)
        for number, rows in _rows_by_piece(self._axis.pieces):
            piece = self._pieces[number]
            row_keys = self._load(piece, "frame")[self._axis.offsets[rows]]
            item_keys = self._load(piece, f"{group}_frame")  # the key of each item's row, rising
            first_items[rows] = item_keys.searchsorted(row_keys)
            item_counts[rows] = item_keys.searchsorted(row_keys, "right") - first_items[rows]
        # All the items of a frame lie equally far from their positions in the result.
        first_positions = np.cumsum(item_counts) - item_counts
        offsets = np.repeat(first_items - first_positions, item_counts) + np.arange(item_counts.sum())
        return _Axis(f"{group}_row", np.repeat(self._axis.pieces, item_counts), offsets), item_counts

    def _column(self, name: str, kind: OutputType, axis: _Axis, attributes: JsonObject) -> Column:
        """The column that reads the array `name` of the pieces, row by row along `axis`."""

        def read_rows(start: int, stop: int, out: NDArray[Any] | None = None) -> NDArray[Any]:
            if out is None:
                out = np.empty((stop - start, *kind.shape), numpy_dtype(kind.dtype))
            offsets = axis.offsets[start:stop]
            for number, rows in _rows_by_piece(axis.pieces[start:stop]):
                out[rows] = self._load(self._pieces[number], name)[offsets[rows]]
            return out

        changes_of_piece = np.count_nonzero(np.diff(axis.pieces))
        column = Column(
            dimensions=(axis.name, *_dimensions_of_a_row(name, kind)),
            shape=(len(axis.pieces), *kind.shape),
            dtype=kind.dtype,
            rows=read_rows,
            attributes=attributes,
            is_scattered=bool(changes_of_piece >= len(self._pieces)),
        )
        if kind.dtype == BYTES and len(axis.pieces):
            sample = self._load(self._pieces[axis.pieces[0]], name)
            mean_bytes = bytes_in(sample) // max(1, sample.size)
            column = column._replace(item_bytes=max(LEAST_ITEM_BYTES, mean_bytes))
        return column


def _dimensions_of_a_row(name: str, kind: OutputType) -> list[str]:
    """The names of an output's dimensions after the first: the user's, or else ``<name>_dim_<axis>``."""
    users_names = [axis_name for axis_name, _ in kind.axes] or [""] * len(kind.shape)
    return [axis_name or f"{name}_dim_{axis}" for axis, axis_name in enumerate(users_names, 1)]


def _labels_of_axes(column: Column, kind: OutputType) -> dict[str, Column]:
    """A coordinate for each dimension of an output that came with labels, such as a DataFrame's columns."""
    return {
        dimension: in_memory(dimension, np.array(labels))
        for dimension, (_, labels) in zip(column.dimensions[1:], kind.axes, strict=False)
        if labels
    }


def frame_coordinates(frames: Ints, times: Floats, first_date: Sequence[Any] | None) -> dict[str, Column]:
    """The coordinates of a result of `map_frames`. Dates are in the form that xarray stores them in."""
    coordinates = {"time": in_memory("time", times, units="s"), "frame": in_memory("time", frames)}
    if first_date:
        date, time_zone = first_date
        dates = dates_of(times, date).view(np.int64)
        coordinates["datetime"] = in_memory("time", dates, **date_attributes(time_zone))
    return coordinates


def in_memory(dimension: str, values: NDArray[Any], **attributes: Any) -> Column:
    """A column of one dimension whose values are at hand."""
    dtype = TEXT if values.dtype.kind in "OU" else values.dtype.name
    if dtype == TEXT:
        values = np.array([valid_unicode(text) for text in values], object)
    return Column((dimension,), values.shape, dtype, lambda start, stop: values[start:stop], attributes)


def _rows_by_piece(piece_numbers: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct number with the positions that have it, in the order in which the numbers first come."""
    order = np.argsort(piece_numbers, kind="stable")
    boundaries = np.flatnonzero(np.diff(piece_numbers[order])) + 1
    groups = [rows for rows in np.split(order, boundaries) if len(rows)]
    for rows in sorted(groups, key=lambda rows: rows[0]):
        yield int(piece_numbers[rows[0]]), rows
