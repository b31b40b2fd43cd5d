"""Which rows of which videos the pieces have, and the result's variables, gathered from those pieces."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._jobs.outputs import merged
from videoarray._jobs.plan import Done, saved_prefix
from videoarray._model.dates import date_attributes, dates_of
from videoarray._model.index import Floats, Ints
from videoarray._model.pieces import (
    BYTES,
    HOW_READ,
    TEXT,
    Arrays,
    Column,
    Entry,
    Kind,
    Piece,
    Schema,
    bytes_in,
    numpy_dtype,
)
from videoarray._model.wording import frame_ranges, valid_unicode

STATUS = {"flag_values": [0, 1, 2], "flag_meanings": "good concealed missing"}
# Of an entry.
FIELDS = ("key", "name", "id", "content", "rows", "cut_short", "stamp", "generation", "read", "first_format")
ONLY_VIDEO = {"key": "", "id": "", "generation": 0}  # the entry of `map_frames`, less its rows
LEAST_ITEM_BYTES = 2**13  # are assumed of `bytes`, whose first ones may be far shorter than the rest


class Catalogue:
    """What is known of each video: from a store's `table`, and from pieces, which must be of one schema."""

    def __init__(self, table: Sequence[Entry] = (), schema: Schema | None = None) -> None:
        self.table, self.schema = table, schema or None
        self.pieces: list[Piece] = []
        self.latest = {entry["key"]: entry for entry in table if "id" in entry}  # each file's last version
        self._unreadable: dict[str, Entry] = {}
        self._stored = {entry["id"]: entry for entry in table if entry["first"] is not None}
        self._notes: dict[str, list[tuple[int, Entry]]] = defaultdict(list)  # by id, each with its piece

    def check(self, piece: Piece) -> None:
        """Raise unless the piece has the schema of the others."""
        try:
            self.schema = merged(self.schema, piece.schema, piece.load("_number"))
        except ValueError as error:
            if self.pieces:
                error.add_note(f"The others include {frame_ranges(self.pieces[0].load('_number'))}.")
            raise

    def add(self, piece: Piece) -> None:
        for note in piece.notes:
            self._notes[note["id"]].append((len(self.pieces), note))
            self._saw(note)
        self.pieces.append(piece)

    def add_listed(self, listed: Entry) -> None:
        """Note what an earlier call found: a video's error, or a later name or stamp of one that is known."""
        if listed.get("error"):
            self._unreadable[listed["key"]] = {name: listed[name] for name in ("key", "name", "error")}
        if notes := self._notes.get(listed.get("id", "")):
            self._saw(notes[0][1] | listed)

    def _saw(self, entry: Entry) -> None:
        if entry["generation"] > self.latest.get(entry["key"], {"generation": -1})["generation"]:
            self.latest[entry["key"]] = {name: entry[name] for name in FIELDS if name in entry}

    def notes(self, entry: Entry) -> list[Entry]:
        return [note for _, note in self._notes.get(entry["id"], ())]

    def done(self, entry: Entry) -> Done:
        if entry["id"] in self._stored:
            return [(0, entry["rows"])]
        return [(note["start"], note["stop"]) for note in self.notes(entry)]

    def checksums(self, entry: Entry) -> list[Any]:
        sources = [self._stored[entry["id"]]] if entry["id"] in self._stored else self.notes(entry)
        found = {repr(own): own for source in sources for own in source["checksums"]}
        return list(found.values())

    def is_finished(self, entry: Entry) -> bool:
        return "id" in entry and saved_prefix(self.done(entry)) == entry["rows"]

    def pieces_of(self, entries: Iterable[Entry]) -> list[Piece]:
        numbers = {number for entry in entries for number, _ in self._notes.get(entry["id"], ())}
        return [self.pieces[number] for number in sorted(numbers)]

    def videos(self, listed: Sequence[Entry]) -> list[Entry]:
        """The table with the `listed` videos, and any other that is finished. None changes its place.

        A video has a `first` row only if it is in the arrays. A finished version of a file is replaced only
        by another that is finished.
        """
        table = list(self.table)
        by_key = {entry["key"]: at for at, entry in enumerate(table)}
        by_id = {entry["id"]: at for at, entry in enumerate(table) if "id" in entry}
        known = {entry.get("id") for entry in listed} | by_id.keys()
        keys = {entry["key"] for entry in listed if "id" in entry}
        others = [e for key, e in self.latest.items() if key not in keys and e["id"] not in known]
        unlisted = self._unreadable.keys() - {entry["key"] for entry in listed}
        for new in (
            *listed,
            *map(self._unreadable.__getitem__, sorted(unlisted)),
            *filter(self.is_finished, others),
        ):
            at = by_key.get(new["key"], by_id.get(new.get("id", ""), len(table)))  # a moved video has its id
            old = table[at] if at < len(table) else {}
            if old.get("first") is not None and _is_same_version(old, new):
                is_seen_anew = any(old[name] != new[name] for name in ("key", "name", "stamp"))
                new = old | {
                    name: new[name] for name in ("key", "name", "stamp", "generation") if is_seen_anew
                }
            elif self.is_finished(old) and not self.is_finished(new):
                continue
            else:
                new = new | {"first": None}
            table[at : at + 1], by_key[new["key"]] = [new], at
            by_key.pop(old.get("key") if old.get("key") != new["key"] else None, None)
            by_id |= {new["id"]: at} if "id" in new else {}
        return table

    def places(self, entries: Sequence[Entry]) -> tuple[Ints, Ints, Ints]:
        """For each saved row of the `entries`: which of them it is of, its piece, and its row in that."""
        edges = np.cumsum([0, *(entry.get("rows", 0) for entry in entries)])
        pieces, places = np.full((2, edges[-1]), -1)
        for edge, entry in zip(edges.tolist(), entries, strict=False):
            for piece, note in self._notes.get(entry.get("id", "none"), ()):
                own = slice(edge + note["start"], edge + note["stop"])
                pieces[own], places[own] = piece, note["at"] + np.arange(note["stop"] - note["start"])
        saved = pieces >= 0
        return np.repeat(np.arange(len(entries)), np.diff(edges))[saved], pieces[saved], places[saved]


def _is_same_version(old: Entry, new: Entry) -> bool:
    """Two calls that began a video apart give it two ids."""
    return "id" in new and (
        old["id"] == new["id"] or all(old[name] == new[name] for name in ("content", "stamp"))
    )


def of_frames(
    catalogue: Catalogue,
    entry: Entry,
    order: Ints | slice,
    known: dict[str, Column] | None,
    first_date: Any = None,
) -> dict[str, Column]:
    """The result of `map_frames`: the video's rows in that `order`. Its coordinates may be `known`."""
    _, pieces, places = catalogue.places([entry])
    rows = _Gatherer(catalogue.pieces, pieces[order], places[order], "time")
    known = known or frame_coordinates(
        rows.values("_number", "int64"), rows.values("_time", "float64"), first_date
    )
    frames = known["frame"].rows(0, known["frame"].shape[0])
    return known | rows.outputs(catalogue.schema or {}, " ".join(list(known)[1:]), {"frame": frames})


def of_videos(catalogue: Catalogue, table: Sequence[Entry], chosen: Sequence[int]) -> dict[str, Column]:
    """The result of `map_videos`: all videos of the `table`, and the rows of the `chosen` ones."""
    which, pieces, places = catalogue.places([table[at] for at in chosen])
    rows, videos = _Gatherer(catalogue.pieces, pieces, places, "row"), np.array(chosen, np.int64)[which]
    frames, errors = rows.values("_number", "int64"), [entry.get("error", "") for entry in table]
    return {
        "source": in_memory("video", np.array([entry["name"] for entry in table], object)),
        "error": in_memory("video", np.array(errors, object), coordinates=" ".join(["source", *HOW_READ])),
        **{
            name: in_memory(
                "video", np.array([e.get("read", {}).get(name, absent) for e in table], type(absent))
            )
            for name, absent in HOW_READ.items()
        },
        "row_video": in_memory("row", videos),
        "frame": in_memory("row", frames),
        "time": in_memory("row", rows.values("_time", "float64"), units="s"),
        **rows.outputs(catalogue.schema or {}, "row_video frame time", {"video": videos, "frame": frames}),
    }


class _Gatherer:
    """Gathers the rows of one `dimension` of a result. Each is the row `places` of the piece `owners`."""

    def __init__(self, pieces: Sequence[Piece], owners: Ints, places: Ints, dimension: str) -> None:
        self._pieces, self._owners, self._places, self._dimension = pieces, owners, places, dimension
        self._load = lru_cache(maxsize=4)(Piece.load)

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
                    f"{group}_{key}": in_memory(f"{group}_row", np.repeat(values, counts))
                    for key, values in repeated.items()
                }
                found[name] = self._column(
                    name, kind, f"{group}_row", owners, places, {"coordinates": " ".join(own)}
                )
                found |= own
            else:
                found[name] = self._column(name, kind, *dense, {"coordinates": coordinates})
            for dimension, (_, labels) in zip(found[name].dimensions[1:], kind.axes, strict=False):
                found |= {dimension: in_memory(dimension, np.array(labels))} if labels else {}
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
        column = Column(
            dimensions, (len(owners), *kind.shape), kind.dtype, rows, attributes, bool(is_scattered)
        )
        if kind.dtype == BYTES and len(owners):
            sample = self._load(self._pieces[owners[0]], name)
            column = column._replace(
                item_bytes=max(LEAST_ITEM_BYTES, bytes_in(sample) // max(1, sample.size))
            )
        return column


def frame_coordinates(frames: Ints, times: Floats, first_date: Sequence[Any] | None) -> dict[str, Column]:
    """The coordinates of a result of `map_frames`. Dates are in the form that xarray stores them in."""
    found = {"time": in_memory("time", times, units="s"), "frame": in_memory("time", frames)}
    if first_date:
        found["datetime"] = in_memory(
            "time", dates_of(times, first_date[0]).view(np.int64), **date_attributes(first_date[1])
        )
    return found


def in_memory(dimension: str, values: NDArray[Any], **attributes: Any) -> Column:
    """A variable that is in memory."""
    dtype = TEXT if values.dtype.kind in "OU" else values.dtype.name
    if dtype == TEXT:
        values = np.array([valid_unicode(text) for text in values], object)
    return Column((dimension,), values.shape, dtype, lambda start, stop: values[start:stop], attributes)


def _by_owner(owners: Ints) -> Iterator[tuple[int, Ints]]:
    """Each owner and its rows, in the order in which they first come."""
    order = np.argsort(owners, kind="stable")
    groups = filter(len, np.split(order, np.flatnonzero(np.diff(owners[order])) + 1))
    return ((int(owners[at[0]]), at) for at in sorted(groups, key=lambda at: at[0]))
