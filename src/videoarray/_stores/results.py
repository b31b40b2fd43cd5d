"""The result store. docs/formats.md describes it.

Tasks follow keyframes, so their results don't fall on a regular grid of chunks. Each is saved as a small
group of its own, metadata last, and the final arrays are written from these when all are there. Until then
the store's root lists no variable, so that it cannot pass for a result.

Several calls may work on one store, and none takes a lock:

- A piece has a name of its own and never changes.
- The first call to join the pieces records its choice of them, and all others follow it. So every call
  writes the same arrays, and none needs to delete another's.
- Only ``overwrite=True`` makes a store incomplete again, and it changes the claim first.
- The final files go through a `files.Fence`, so that a call whose claim has lapsed changes nothing.
"""

import contextlib
import errno
import itertools
import json
import math
import re
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._model.errors import VideoError
from videoarray._model.pieces import Column, Kind, Piece
from videoarray._runtime.look_ahead import map_in_order
from videoarray._stores import zarr_files
from videoarray._stores.zarr_files import Node, read_record

FORMAT_VERSION = 1
READER_VERSION = 2  # raise it when a fix changes the pixels of any file
PIECES = "_unfinished"
JOIN, STAGED = ".join", ".staged"  # among the pieces, after the claim
CHUNK_BYTES = 2**23
REMOTE_THREADS = 8
TAKE_OVER_ATTEMPTS = 8
Gather = Callable[[list[Piece]], dict[str, Column]]


class _Overtaken(Exception):
    """Another call changed the store first."""


@dataclass(frozen=True)
class ResultStore:
    """The place where one job saves its results."""

    place: Place
    claim: str  # tells this job from an earlier one in the same place, whose workers may still be writing

    @classmethod
    def open(
        cls, place: Place, job: Node, inputs: Sequence[Place], *, resume: bool, overwrite: bool
    ) -> "ResultStore":
        """Claim a new store or take up an old one; anything else is left untouched."""
        store = cls(place, uuid.uuid4().hex)
        if not (found := read_record(place)):
            if not files.children(place):
                zarr_files.write_node(place, store._root(job, []), replace=False)
            if (found := read_record(place)).get("claim") == store.claim:
                return store
        if found.get("kind") != "results":
            raise FileExistsError(f"{place} holds something that map_frames did not write. Give a new place.")
        if found.get("format_version") != FORMAT_VERSION:
            raise VideoError(f"{place} was written by a newer videoarray. Upgrade, or give a new place.")
        for name in (PIECES, *_variables(place)):
            files.check_spared(inputs, place / name)
        if overwrite:
            for _ in range(TAKE_OVER_ATTEMPTS):
                if (store := cls(place, uuid.uuid4().hex))._take_over(job):
                    return store
            raise VideoError(
                f"cannot overwrite {place}: another process keeps using it. Stop that one first."
            )
        if not resume:
            raise FileExistsError(
                f"{place} holds results already. Pass resume=True to go on, or overwrite=True."
            )
        if differing := [key for key, value in job.items() if found["job"].get(key, value) != value]:
            raise ValueError(
                f"cannot resume {place}: it was started with another {differing[0]}. "
                "Call with the same one, give a new place, or pass overwrite=True."
            )
        return cls(place, found["claim"])

    def is_complete(self) -> bool:
        self._check_claim(found := read_record(self.place))
        return bool(found["complete"])

    def is_from_first_release(self) -> bool:
        return "reader_version" not in read_record(self.place)

    def takes_pieces(self) -> bool:
        """True if pieces can be saved: this process sees the store, and the job is still going on."""
        with contextlib.suppress(OSError, ImportError, VideoError):
            return not self.is_complete()
        return False

    def save(self, piece: Piece) -> Piece:
        name = f"{self.claim[:8]}{uuid.uuid4().hex[:8]}-{piece.start}-{piece.stop}"
        try:
            self._write_piece(self.place / PIECES / name, piece)
        except FileNotFoundError:
            if not self.is_complete():  # or else another call is clearing the pieces away
                raise
        return Piece(piece.start, piece.stop, piece.schema, piece.lengths, name=name)

    def _write_piece(self, place: Place, piece: Piece) -> None:
        members = {}
        for name, values in piece.arrays.items():
            owner = name.removesuffix("_frame") if name not in piece.schema else name
            first = f"{owner}_row" if owner in piece.schema and piece.schema[owner].ragged else "time"
            dimensions = [first, *(f"{name}_dim_{axis}" for axis in range(1, values.ndim))]
            members[name] = zarr_files.write_array(place / name, values, dimensions)
        record = {"schema": piece.schema, "lengths": piece.lengths}
        zarr_files.write_node(place, zarr_files.group_node({"videoarray": json.dumps(record)}, members))

    def piece_names(self) -> list[tuple[int, int, str]]:
        """The start, stop and name of each piece of this job."""
        pattern = rf"{re.escape(self.claim[:8])}\w*-(\d+)-(\d+)"
        matches = (re.fullmatch(pattern, name) for name in files.children(self.place / PIECES))
        return sorted((int(found[1]), int(found[2]), found[0]) for found in matches if found)

    def pieces(self) -> list[Piece]:
        threads = 1 if self.place.local else REMOTE_THREADS
        found = map_in_order(lambda named: self.piece(named[2]), self.piece_names(), threads)
        return [piece for piece in found if piece]

    def piece(self, name: str) -> Piece | None:
        """A saved piece, if it is there and every array of it passes its checksum."""
        with contextlib.suppress(zarr_files.GarbledError, KeyError, TypeError):
            record = zarr_files.own_attributes(zarr_files.read_node(self.place / PIECES / name))
            schema = {key: Kind(kind[0], tuple(kind[1]), *kind[2:]) for key, kind in record["schema"].items()}
            start, stop = map(int, name.split("-")[1:])
            piece = Piece(start, stop, schema, record["lengths"], name=name)
            for array in piece.lengths:
                self.load(piece, array)
            return piece
        return None

    def load(self, piece: Piece, name: str) -> NDArray[Any]:
        kind = piece.schema.get(name, Kind(False, (), "uint8" if name == "status" else "int64"))
        shape = (piece.lengths[name], *kind.shape)
        return zarr_files.read_chunk(self.place / PIECES / piece.name / name, 0, shape, kind.dtype)

    def finish(self, job: Node, pieces: list[Piece], gather: Gather, attributes: Node) -> None:
        """Write the final arrays, unless another call does so first."""
        try:
            self._check_unfinished()
            variables = self._agree(pieces, gather)
            stale = set(_variables(self.place)).difference(variables)  # left by a call that was killed
            for name in stale.intersection(files.children(self.place)):
                self._check_unfinished()
                files.remove(self.place / name)
            members = {name: self._write(self.place / name, column) for name, column in variables.items()}
            fence = self._fence(self._check_unfinished)
            for name, node in members.items():
                zarr_files.write_node(self.place / name, node, fence=fence)
            root = self._root(job, list(variables), members, **attributes)
            zarr_files.write_node(self.place, root, fence=fence)
        except (_Overtaken, FileNotFoundError, zarr_files.GarbledError) as error:
            if not self.is_complete():
                raise VideoError(
                    f"{self.place}: saved work went missing ({error}). Call again with resume=True."
                ) from None

    def finished_root(self) -> Node:
        """The finished result's metadata. Its pieces are deleted once every chunk is seen to be there."""
        root = zarr_files.read_node(self.place) or {}
        self._check_claim(zarr_files.own_attributes(root))
        for name, node in root["consolidated_metadata"]["metadata"].items():
            shape, size = node["shape"], node["chunk_grid"]["configuration"]["chunk_shape"][0]
            count = math.ceil(shape[0] / size) if all(shape) else 0
            chunks = {zarr_files.chunk_name(number, len(shape)) for number in range(count)}
            if chunks.difference(files.children(self.place / name)):
                raise self._loss_of(name)
        self._remove_pieces()
        return root

    def read_chunk(self, name: str, number: int, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        try:
            rows = zarr_files.read_chunk(self.place / name, number, shape, dtype)
        except zarr_files.GarbledError:
            raise self._loss_of(name) from None
        self.is_complete()  # raises if the chunk may be another job's
        return rows

    def _loss_of(self, name: str) -> VideoError:
        self.is_complete()
        return VideoError(
            f"{self.place}: part of {name!r} is absent or garbled. Restore it from a copy, or run map_frames "
            "again with overwrite=True."
        )

    def _agree(self, pieces: list[Piece], gather: Gather) -> dict[str, Column]:
        """The variables, from the first recorded choice of pieces that are all still whole."""
        variables, own = gather(pieces), {piece.name: piece for piece in pieces}
        present = set(files.children(self.place))
        if foreign := present.intersection(variables).difference(_variables(self.place)):
            self._check_unfinished()
            raise FileExistsError(
                f"{self.place} holds {sorted(foreign)}, which map_frames did not write. Move it, and resume."
            )
        proposal = {"videoarray": {"pieces": list(own), "variables": list(variables)}}
        for attempt in itertools.count():
            place = self.place / PIECES / f"{self.claim[:8]}{JOIN}{attempt}"
            zarr_files.write_node(place, zarr_files.group_node(proposal), replace=False)
            names = read_record(place).get("pieces")
            chosen = [piece for name in names or () if (piece := own.get(name) or self.piece(name))]
            self._check_unfinished()  # the first choice may have been cleared away with the pieces
            if names is not None and len(chosen) == len(names):
                break
        return variables if names == list(own) else gather(chosen)

    def _take_over(self, job: Node) -> bool:
        """Claim the store and delete what earlier calls wrote. False if another call got in between."""
        owner, old = read_record(self.place), _variables(self.place)

        def check_unchanged() -> None:
            if (read_record(self.place), _variables(self.place)) != (owner, old):
                raise _Overtaken

        root = self._root(job, old)
        try:
            fence = ResultStore(self.place, owner.get("claim", ""))._fence(check_unchanged)
            zarr_files.write_node(self.place, root, fence=fence)
            owner = zarr_files.own_attributes(root)
            for name in (PIECES, *sorted(set(files.children(self.place)).intersection(old))):
                check_unchanged()
                files.remove(self.place / name)
            check_unchanged()
        except (_Overtaken, FileNotFoundError):
            return False
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:  # or else the old job was saving a piece just then
                raise
            return False
        return True

    def _remove_pieces(self) -> None:
        with contextlib.suppress(OSError):  # a worker of an interrupted call may be writing one
            names = files.children(self.place / PIECES)
            self.is_complete()  # so none of them is of a later job
            for name in sorted(names, key=lambda name: not name.endswith(STAGED)):
                files.remove(self.place / PIECES / name)
            files.remove_if_empty(self.place / PIECES)

    def _check_claim(self, record: Node) -> None:
        if record.get("claim") != self.claim:
            raise VideoError(f"{self.place} was deleted or overwritten after map_frames opened it.")

    def _check_unfinished(self) -> None:
        if self.is_complete():
            raise _Overtaken

    def _fence(self, check: Callable[[], None]) -> files.Fence:
        return files.Fence(self.place / PIECES / f"{self.claim[:8]}{STAGED}", "", check)

    def _write(self, place: Place, column: Column) -> Node:
        length, row_shape = column.shape[0], column.shape[1:]
        row_bytes = max(1, math.prod(row_shape) * np.dtype(column.dtype).itemsize)
        size = max(1, min(length, CHUNK_BYTES // row_bytes, 2**18))
        for number, start in enumerate(range(0, length, size)):
            rows = column.rows(start, min(length, start + size))
            rows = np.pad(rows, [(0, size - len(rows))] + [(0, 0)] * len(row_shape))
            zarr_files.write_chunk(place, number, rows, fence=self._fence(self._check_unfinished))
        node = zarr_files.array_node(column.shape, column.dtype, column.dimensions, chunk_rows=size)
        return node | {"attributes": column.attributes}

    def _root(self, job: Node, variables: list[str], members: Node | None = None, **attributes: Any) -> Node:
        complete = members is not None
        record = {"kind": "results", "format_version": FORMAT_VERSION, "claim": self.claim, "job": job}
        record |= {"variables": variables, "complete": complete, "reader_version": READER_VERSION}
        own = {"complete": int(complete), "videoarray": json.dumps(record)}
        return zarr_files.group_node(attributes | own, members or {})


def _variables(place: Place) -> list[str]:
    """The names that the library has written in the store, or has set out to."""
    joins = [place / PIECES / name for name in files.children(place / PIECES) if JOIN in name]
    # The root is read last, since it lists the names of a join before that is cleared away.
    return sorted({name for node in (*joins, place) for name in read_record(node).get("variables", ())})
