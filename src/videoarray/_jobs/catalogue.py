"""Which rows of which videos the pieces of `map_videos` hold, and the Dataset that they make."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from videoarray._io import urls
from videoarray._io.place import Place
from videoarray._jobs.columns import Load, Rows, held
from videoarray._jobs.video_task import Clip, Entry
from videoarray._model.identity import digest_of
from videoarray._model.pieces import Column, Piece, Schema
from videoarray._stores import zarr_files
from videoarray._stores.results import RECORD, ResultStore
from videoarray._stores.zarr_files import Node

TAKEN = ("source", "error", "finished", "video", "row", "row_video")


def key_of(place: Place) -> str:
    """A video's name, and what its URL's query adds to that."""
    selectors = (
        [] if place.local else [pair for link in place.url.split("::") for pair in urls.selectors(link)]
    )
    return place.name + (f"?{digest_of(selectors)[:16]}" if selectors else "")


class Catalogue:
    """The videos that a store knows. Its `manifest` lists those of the last call."""

    def __init__(self, pieces: Sequence[Piece], manifest: Node) -> None:
        self._stretches: dict[str, list[tuple[int, Entry]]] = defaultdict(
            list
        )  # by id: a piece, and its note
        self._count = 0
        self.add(pieces)
        notes = [note for stretches in self._stretches.values() for _, note in stretches]
        self.generation = max([manifest.get("generation", 0), *(note["generation"] for note in notes)])
        # A finished call has seen each file last, and a running one before its own pieces.
        seen = manifest.get("generation", 0) + (0.5 if manifest.get("is_finished") else -0.5)
        listed = [
            self._stretches[id][0][1] | {"key": key, "stamp": stamp, "generation": seen}
            for _, key, id, stamp, _ in manifest.get("videos", ())
            if id in self._stretches
        ]
        self._by_key = {
            note["key"]: note for note in sorted(notes + listed, key=lambda note: note["generation"])
        }

    def add(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            for note in piece.notes:
                self._stretches[note["id"]].append((self._count, note))
            self._count += 1

    def entry_for(self, key: str) -> Entry | None:
        note = self._by_key.get(key)
        return note and {
            name: value for name, value in note.items() if name not in ("start", "stop", "at", "evidence")
        }

    def clips(self, places: dict[str, Place]) -> list[Clip]:
        """Each video with what is known of it. A new name may be a moved video's, if it ends alike."""
        moved = {ending: key for key in self._by_key.keys() - places.keys() for ending in _endings(key)}
        clips = []
        for key, place in places.items():
            entry = self.entry_for(key)
            if not entry and (
                former := next((moved[ending] for ending in _endings(key) if ending in moved), None)
            ):
                entry = (self.entry_for(former) or {}) | {
                    "stamp": [-1, "", ""]
                }  # so that it must prove itself
            notes = [note for _, note in self._stretches[entry["id"]]] if entry else []
            proofs = tuple(proof for note in notes for proof in note["evidence"])
            clips.append(
                Clip(key, place, entry, tuple((note["start"], note["stop"]) for note in notes), proofs)
            )
        return clips

    def is_finished(self, entry: Entry) -> bool:
        end = 0
        for start, stop in sorted((note["start"], note["stop"]) for _, note in self._stretches[entry["id"]]):
            end = max(end, stop) if start <= end else end
        return bool(end == entry["rows"])

    def variables(
        self, pieces: Sequence[Piece], schema: Schema, load: Load, videos: list[tuple[str, Entry | None, str]]
    ) -> dict[str, Column]:
        """The result for these `videos`, each a name, an entry unless it has no rows, and an error."""
        edges = np.cumsum([0, *(entry["rows"] if entry else 0 for _, entry, _ in videos)])
        owners, places = np.full((2, edges[-1]), -1)
        for edge, (_, entry, _) in zip(edges.tolist(), videos, strict=False):
            for piece, note in self._stretches[entry["id"]] if entry else ():
                owners[edge + note["start"] : edge + note["stop"]] = piece
                places[edge + note["start"] : edge + note["stop"]] = note["at"] + np.arange(
                    note["stop"] - note["start"]
                )
        saved = owners >= 0
        rows = Rows(pieces, owners[saved], places[saved], load, "row")
        numbers = np.repeat(np.arange(len(videos)), np.diff(edges))[saved]
        frames = rows.values("_number", "int64")
        return {
            "source": held("video", np.array([name for name, _, _ in videos], object)),
            "error": held("video", np.array([error for _, _, error in videos], object), coordinates="source"),
            "row_video": held("row", numbers),
            "frame": held("row", frames),
            "time": held("row", rows.values("_time", "float64"), units="s"),
            **rows.outputs(schema, "row_video frame time", {"video": numbers, "frame": frames}),
        }


def _endings(key: str) -> list[str]:
    """The longest first."""
    parts = key.replace("\\", "/").split("/")
    return ["/".join(parts[at:]) for at in range(len(parts))]


def read_manifest(store: ResultStore | None) -> Node:
    found = zarr_files.read_record(store.place / RECORD) if store and not store.is_new else {}
    return found if store and found.get("claim") == store.claim else {}


def write_manifest(store: ResultStore, generation: int, complete: bool, videos: list[list[Any]]) -> None:
    """Each of `videos` is a name, a key, an entry's id and stamp, and an error."""
    record = store.record | {"generation": generation, "videos": videos, "is_finished": complete}
    zarr_files.write_node(
        store.place / RECORD,
        zarr_files.group_node({"videoarray": json.dumps(record)}),
        store.fenced(store.is_complete),
    )
