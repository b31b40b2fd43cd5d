"""Results of formats 1 and 2, put into today's form as they are read. Nothing else knows of those formats.

Such a store is changed only by a resume, which adds pieces and joins them as in any other.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from videoarray._model.pieces import Entry, Piece
from videoarray._stores.zarr_files import Node

PIECES = "_pieces"  # the folder in which `map_videos` kept its pieces for good
LATER_TERMS = {
    "function": "map_frames",
    "overlap": [0, 0],
    "clip": None,
    "count": None,
    "use of carry": False,
}


def record(found: Node) -> Node:
    """The root's record. `started_in` remembers the format."""
    format, job = found["format_version"], LATER_TERMS | found["job"]
    job.pop("batch_size", None)
    identity = {"version" if format == 1 else "content_hash": job.pop("video")} if "video" in job else {}
    counts = {"joins": int(found["complete"]), "rewrites": 0}
    return found | counts | {"job": job, "identity": identity, "code": None, "started_in": format}


def piece(found: Piece, notes: list[Any]) -> Piece:
    """A piece of `map_frames` noted only checksums, and one of format 1 had no numbers or times."""
    if "_number" not in found.lengths:
        frames = found.load("frame")
        found = replace(found, arrays={"_number": frames, "_time": np.full(len(frames), np.nan)})
    if notes and isinstance(notes[0], dict):
        return replace(found, notes=[_note(note) for note in notes])
    where = {"start": found.start, "stop": found.stop, "at": 0, "checksums": notes}
    return replace(found, notes=[{"key": "", "id": "", "generation": 0, "rows": 0} | where])


def _note(note: Node) -> Entry:
    name = re.sub(r"\?[0-9a-f]{16}$", "", note["key"])
    return {"name": name, "checksums": note.pop("evidence")} | note


def videos(copy_of_record: Node) -> list[Entry]:
    """The table of a finished store of `map_frames`, from the copy of its record."""
    return [{"key": "", "id": "", "generation": 0, "first": 0, "checksums": copy_of_record.get("notes", [])}]


def listing(manifest: Node) -> Node:
    """The last call of `map_videos`, as a list of its videos."""
    # A finished call has seen each file after its own pieces were saved, and a running one before.
    seen = manifest.get("generation", 0) + (0.5 if manifest.get("is_finished") else -0.5)
    listed = [
        {"name": name, "key": key, "id": id, "stamp": stamp, "error": error, "generation": seen}
        for name, key, id, stamp, error in manifest.get("videos", ())
    ]
    return {"videos": listed, "is_finished": bool(manifest.get("is_finished"))}
