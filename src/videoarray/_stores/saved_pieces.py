"""The pieces of a job in its store. Each is a Zarr group with a unique name, whose rows never change."""

import base64
import contextlib
import json
import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._model.entries import JsonObject, VideoRows
from videoarray._model.pieces import (
    CARRY,
    ROW_ARRAYS,
    Arrays,
    Piece,
    Schema,
    schema_from_json,
    schema_to_json,
)
from videoarray._runtime.look_ahead import map_in_order
from videoarray._stores import old_formats, zarr_files
from videoarray._stores.zarr_files import ArrayMetadata, GarbledError, GroupMetadata

INLINE_BYTES = 2**14  # an array of no more lies in the group's metadata, which saves two objects
REMOTE_THREADS = 8


class PieceName(NamedTuple):
    """The name of a saved piece, and the range of rows that it states."""

    start: int
    stop: int
    name: str


class PieceHeader(NamedTuple):
    """What the metadata of a piece's group records."""

    schema: Schema
    lengths: dict[str, int]
    contents: list[VideoRows] | None  # None in an earlier format
    inline: dict[str, str]  # the chunk of each small array, in Base64
    row_arrays: Arrays  # the key, status, number and time of each row

    def to_json(self) -> JsonObject:
        return {
            "schema": schema_to_json(self.schema),
            "lengths": self.lengths,
            "videos": [rows.to_json() for rows in self.contents or ()],
            "inline": self.inline,
            "rows": {name: values.tolist() for name, values in self.row_arrays.items()},
        }

    @classmethod
    def from_json(cls, stored: JsonObject) -> "PieceHeader":
        row_lists = stored.get("rows", {})
        return cls(
            schema=schema_from_json(stored["schema"]),
            lengths=stored["lengths"],
            contents=list(map(VideoRows.from_json, stored["videos"])) if "videos" in stored else None,
            inline=stored.get("inline", {}),
            row_arrays={name: np.array(values, ROW_ARRAYS[name]) for name, values in row_lists.items()},
        )


@dataclass(frozen=True)
class SavedPieces:
    """The pieces in a folder whose names begin with `prefix`."""

    folder: Place
    prefix: str

    def save(self, piece: Piece) -> Piece:
        """Write a piece, its metadata last. It returns the piece with a name, and without its outputs."""
        name = f"{self.prefix}{uuid.uuid4().hex[:8]}-{piece.start}-{piece.stop}"
        place = self.folder / name
        members, inline = _write_outputs(place, piece)
        if piece.carry:
            _write_array(place / CARRY, np.frombuffer(piece.carry, np.uint8), "uint8", [CARRY])
        row_arrays = {key: values for key, values in piece.arrays.items() if key in ROW_ARRAYS}
        header = PieceHeader(piece.schema, piece.lengths, piece.contents, inline, row_arrays)
        text = json.dumps(header.to_json())
        GroupMetadata.new({"videoarray": text, "checksum": _checksum(text)}, members).write(place)
        return replace(piece, arrays=row_arrays, name=name, inline=inline, reader=self._load, carry=b"")

    def carry(self, piece: Piece) -> bytes:
        """The signed state that was saved with a piece, or no bytes if it is gone."""
        with_length = replace(piece, lengths={CARRY: piece.contents[-1].carry_bytes})
        try:
            return self._load(with_length, CARRY).tobytes()
        except GarbledError:
            return b""

    def drop_carry(self, name: str) -> None:
        """Delete a piece's state, once a later piece has one."""
        with contextlib.suppress(OSError, ValueError, NotImplementedError):  # it only takes room
            files.remove(self.folder / name / CARRY)

    def delete(self, name: str) -> None:
        files.remove(self.folder / name)

    def names(self) -> list[PieceName]:
        """The names of the pieces that are there now, in the order of their rows."""
        pattern = re.compile(rf"{re.escape(self.prefix)}\w*-(?P<start>\d+)-(?P<stop>\d+)")
        names = []
        for name in files.children(self.folder):
            match = pattern.fullmatch(name)
            if match:
                names.append(PieceName(int(match["start"]), int(match["stop"]), name))
        return sorted(names)

    def all(self, already_read: Iterable[Piece] = (), *, verify: bool = True) -> list[Piece]:
        """The whole pieces that are there now. Those that are `already_read` are not read again."""
        by_name = {piece.name: piece for piece in already_read}

        def read(saved: PieceName) -> Piece | None:
            return by_name.get(saved.name) or self.piece(saved.name, verify=verify)

        threads = 1 if self.folder.local else REMOTE_THREADS
        return [piece for piece in map_in_order(read, self.names(), threads) if piece]

    def piece(self, name: str, *, verify: bool = True) -> Piece | None:
        """A saved piece, or None if it is absent or garbled. With `verify`, its arrays are checked too."""
        try:
            return self._read_piece(name, verify=verify)
        except (ValueError, KeyError, TypeError, AttributeError):
            return None

    def _read_piece(self, name: str, *, verify: bool) -> Piece:
        """The piece named ``<prefix>-<start>-<stop>``, from its header. Its arrays are read when asked for.

        With `verify`, those that are not inline in the header are read once now, to find a garbled one.
        """
        stored = _read_header(self.folder / name)
        header = PieceHeader.from_json(stored)
        start, stop = map(int, name.split("-")[1:])
        piece = Piece(
            start,
            stop,
            header.schema,
            header.lengths,
            arrays=header.row_arrays,
            name=name,
            contents=header.contents or [],
            inline=header.inline,
            reader=self._load,
        )
        if verify:
            for array_name in piece.lengths.keys() - piece.inline.keys():
                piece.load(array_name)  # it raises unless the chunk passes its checksum
        if header.contents is None:  # format 1 or 2, which did not say whose rows a piece has
            return old_formats.upgraded_piece(piece, stored)
        return piece

    def _load(self, piece: Piece, name: str) -> NDArray[Any]:
        """Read one array of a saved piece, or raise GarbledError."""
        kind = piece.kind_of(name)
        place = self.folder / piece.name / name
        shape = (piece.lengths[name], *kind.shape)
        if name in piece.inline:
            return zarr_files.decode(base64.b64decode(piece.inline[name]), shape, kind.dtype, place)
        with contextlib.suppress(GarbledError):
            return zarr_files.read_chunk(place, 0, shape, kind.dtype, zarr_files.separator_for(place))
        # The store may have been written by its path and now be read as a zarr Store, or the other way round.
        metadata = ArrayMetadata.read(place)
        separator = metadata.separator if metadata else "/"
        try:
            return zarr_files.read_chunk(place, 0, shape, kind.dtype, separator)
        except GarbledError as error:
            raise GarbledError(f"{error}. Delete {self.folder / piece.name}, and resume.") from None


def _write_outputs(place: Place, piece: Piece) -> tuple[dict[str, ArrayMetadata], dict[str, str]]:
    """Write the large outputs of a piece. It returns their metadata, and the small ones' chunks in Base64."""
    members = {}
    inline = {}
    for name, values in piece.arrays.items():
        if name in ROW_ARRAYS or not values.size:
            continue
        dtype = piece.kind_of(name).dtype
        if values.nbytes <= INLINE_BYTES:
            inline[name] = base64.b64encode(zarr_files.encode(values, dtype)).decode()
        else:
            dimensions = [f"{name}_dim_{axis}" for axis in range(values.ndim)]
            members[name] = _write_array(place / name, values, dtype, dimensions)
    return members, inline


def _write_array(place: Place, values: NDArray[Any], dtype: str, dimensions: list[str]) -> ArrayMetadata:
    """Write an array as one chunk, and return its metadata."""
    metadata = ArrayMetadata.new(values.shape, dtype, dimensions, zarr_files.separator_for(place))
    zarr_files.write_array(place, metadata, [values])
    return metadata


def _read_header(place: Place) -> JsonObject:
    """The header of the piece at `place`, as JSON. Older formats stored no checksum with it.

    It raises GarbledError if there is no piece, or if the header fails its checksum.
    """
    group = zarr_files.read_group(place)
    if group is None:
        raise GarbledError(f"{place}: no such piece")
    attributes = group.attrs.asdict()
    text = str(attributes["videoarray"])
    if "checksum" in attributes and attributes["checksum"] != _checksum(text):
        raise GarbledError(f"{place}: its header fails its checksum")
    header: JsonObject = json.loads(text)
    return header


def _checksum(text: str) -> int:
    return int(google_crc32c.value(text.encode()))
