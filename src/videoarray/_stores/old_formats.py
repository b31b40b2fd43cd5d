"""Results of formats 1 and 2, put into today's form as they are read. Nothing else knows of those formats.

Such a store is changed only by a resume, which adds pieces and joins them as in any other.
"""

import re
import sys
from dataclasses import replace

import numpy as np

from videoarray._model.entries import NO_STAMP, FileStamp, JsonObject, TableEntry, VideoEntry, VideoRows
from videoarray._model.pieces import Piece
from videoarray._stores.result_records import StoreRecord, VideoListing

FORMAT_VERSIONS = (1, 2)
PIECES = "_pieces"  # the folder in which `map_videos` kept its pieces for good
# The parameters that those formats may lack, with the values that their jobs had.
LATER_PARAMETERS = {
    "function": "map_frames",
    "overlap": [0, 0],
    "clip": None,
    "count": None,
    "use of carry": False,
}


def store_record(stored: JsonObject) -> StoreRecord:
    """Convert the record in a store's root. Its `started_in` remembers the format."""
    format_version = stored["format_version"]
    parameters = LATER_PARAMETERS | stored["job"]
    parameters.pop("batch_size", None)
    identity = {}
    if "video" in parameters:
        kind_of_hash = "version" if format_version == 1 else "content_hash"
        identity[kind_of_hash] = parameters.pop("video")
    converted = {
        "joins": int(stored["complete"]),
        "rewrites": 0,
        "job": parameters,
        "identity": identity,
        "code": None,
        "started_in": format_version,
    }
    return StoreRecord.from_json(stored | converted)


def upgraded_piece(piece: Piece, header: JsonObject) -> Piece:
    """The piece with what its `header` lacks: whose rows it has and, in format 1, numbers and times."""
    if "_number" not in piece.lengths:
        frames = piece.load("frame")
        piece = replace(piece, arrays={"_number": frames, "_time": np.full(len(frames), np.nan)})
    notes = header.get("notes", [])
    if notes and isinstance(notes[0], dict):  # `map_videos` noted the rows of each video
        return replace(piece, contents=[_video_rows(note) for note in notes])
    # `map_frames` noted only the checksums of packets.
    rows = VideoRows(VideoEntry.only_video(0), piece.start, piece.stop, offset=0, checksums=notes)
    return replace(piece, contents=[rows])


def _video_rows(note: JsonObject) -> VideoRows:
    """Convert a note in a piece of `map_videos`. The video's name is its key, less the hash of a query."""
    name = re.sub(r"\?[0-9a-f]{16}$", "", note["key"])
    return VideoRows.from_json({"name": name, "checksums": note["evidence"]} | note)


def table(copy_of_record: JsonObject) -> list[TableEntry]:
    """The table of a finished store of `map_frames`, from the copy of its record."""
    video = VideoEntry.only_video(sys.maxsize)  # its rows were not counted, and all of them are saved
    return [TableEntry(video, first_row=0, checksums=copy_of_record.get("notes", []))]


def listing(copy_of_record: JsonObject) -> VideoListing:
    """The videos of the last run of `map_videos`, from the copy of the store's record."""
    is_finished = bool(copy_of_record.get("is_finished"))
    # A finished run has seen each file after its own pieces were saved, and an unfinished one before.
    generation = copy_of_record.get("generation", 0) + (0.5 if is_finished else -0.5)
    videos = [
        VideoEntry(
            key=key,
            name=name,
            error=error or "",
            is_opened=bool(id),
            id=id or "",
            stamp=FileStamp(*(stamp or NO_STAMP)),
            generation=generation,
        )
        for name, key, id, stamp, error in copy_of_record.get("videos", ())
    ]
    return VideoListing(videos, is_finished)
