"""The pieces of a job in its store. Each is a group with a name of its own, whose rows never change."""

import base64
import contextlib
import json
import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._model.pieces import CARRY, OWN_ARRAYS, Piece, schema_from_plain
from videoarray._runtime.look_ahead import map_in_order
from videoarray._stores import earlier_results, zarr_files

INLINE_BYTES = 2**14  # an array of no more lies in the group's metadata, which saves two objects
REMOTE_THREADS = 8


@dataclass(frozen=True)
class SavedPieces:
    """The pieces in a folder whose names begin with `prefix`."""

    folder: Place
    prefix: str

    def save(self, piece: Piece) -> Piece:
        """Write a piece, its metadata last, and give it without its outputs."""
        name = f"{self.prefix}{uuid.uuid4().hex[:8]}-{piece.start}-{piece.stop}"
        place, members, inline = self.folder / name, {}, {}
        own = {key: values for key, values in piece.arrays.items() if key in OWN_ARRAYS}
        for key, values in piece.arrays.items():
            dtype = piece.kind_of(key).dtype
            if key in own or not values.size:
                continue
            if values.nbytes <= INLINE_BYTES:
                inline[key] = base64.b64encode(zarr_files.encode(values, dtype)).decode()
            else:
                dimensions = [f"{key}_dim_{axis}" for axis in range(values.ndim)]
                members[key] = zarr_files.array_node(
                    values.shape, dtype, dimensions, zarr_files.separator_for(place)
                )
                zarr_files.write_array(place / key, members[key], [values])
        if piece.carry:
            node = zarr_files.array_node(
                [len(piece.carry)], "uint8", [CARRY], zarr_files.separator_for(place)
            )
            zarr_files.write_array(place / CARRY, node, [np.frombuffer(piece.carry, np.uint8)])
        record = {"schema": piece.schema, "lengths": piece.lengths, "videos": piece.notes, "inline": inline}
        record |= {"rows": {key: values.tolist() for key, values in own.items()}}
        text = json.dumps(record)
        zarr_files.write_node(
            place, zarr_files.group_node({"videoarray": text, "checksum": _checksum(text)}, members)
        )
        return replace(piece, arrays=own, name=name, inline=inline, reader=self._load, carry=b"")

    def carry(self, piece: Piece) -> bytes:
        """The signed state that was saved with a piece, or nothing if it is gone."""
        with contextlib.suppress(zarr_files.GarbledError):
            return self._load(replace(piece, lengths={CARRY: piece.notes[-1]["carry"]}), CARRY).tobytes()
        return b""

    def drop_carry(self, name: str) -> None:
        """Delete a piece's state, once a later piece has one."""
        with contextlib.suppress(OSError, ValueError, NotImplementedError):  # it only takes room
            files.remove(self.folder / name / CARRY)

    def delete(self, name: str) -> None:
        files.remove(self.folder / name)

    def names(self) -> list[tuple[int, int, str]]:
        """The start, stop and name of each piece."""
        pattern = rf"{re.escape(self.prefix)}\w*-(\d+)-(\d+)"
        matches = (re.fullmatch(pattern, name) for name in files.children(self.folder))
        return sorted((int(found[1]), int(found[2]), found[0]) for found in matches if found)

    def all(self, known: Iterable[Piece] = (), *, verify: bool = True) -> list[Piece]:
        """The pieces that are there now. Those that are `known` are not read again."""
        threads, own = 1 if self.folder.local else REMOTE_THREADS, {piece.name: piece for piece in known}
        names = [name for *_, name in self.names()]
        found = map_in_order(lambda name: own.get(name) or self.piece(name, verify=verify), names, threads)
        return [piece for piece in found if piece]

    def piece(self, name: str, *, verify: bool = True) -> Piece | None:
        """A saved piece, if it is there. With `verify`, every array of it must pass its checksum."""
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
            attributes: Any = zarr_files.read_group(self.folder / name).attrs  # type: ignore[union-attr]
            record = json.loads(attributes["videoarray"])
            checksum = _checksum(attributes["videoarray"])
            if attributes.get("checksum", checksum) != checksum:
                return None
            own = {key: np.array(values, OWN_ARRAYS[key]) for key, values in record.get("rows", {}).items()}
            start, stop = map(int, name.split("-")[1:])
            schema, inline = schema_from_plain(record["schema"]), record.get("inline", {})
            piece = Piece(start, stop, schema, record["lengths"], own, name, [], inline, self._load)
            for array in piece.lengths.keys() - piece.inline.keys() if verify else ():
                piece.load(array)
            if "videos" not in record:
                return earlier_results.piece(piece, record.get("notes", []))
            return replace(piece, notes=record["videos"])
        return None

    def _load(self, piece: Piece, name: str) -> NDArray[Any]:
        kind, place = piece.kind_of(name), self.folder / piece.name / name
        shape = (piece.lengths[name], *kind.shape)
        if name in piece.inline:
            return zarr_files.decode(base64.b64decode(piece.inline[name]), shape, kind.dtype, place)
        with contextlib.suppress(zarr_files.GarbledError):
            return zarr_files.read_chunk(place, 0, shape, kind.dtype, zarr_files.separator_for(place))
        # The store may have been written by its path and now be read as a zarr Store, or the other way round.
        node = zarr_files.read_node(place)
        try:
            return zarr_files.read_chunk(
                place, 0, shape, kind.dtype, zarr_files.separator_of(node) if node else "/"
            )
        except zarr_files.GarbledError as error:
            raise zarr_files.GarbledError(
                f"{error}. Delete {self.folder / piece.name}, and resume."
            ) from None


def _checksum(text: str) -> int:
    return int(google_crc32c.value(text.encode()))
