"""The result store. docs/formats.md describes it.

Tasks follow keyframes, so their results don't fall on a regular grid of chunks. Each is saved as a small
group of its own, metadata last, and the final arrays are written from these when all are there. Until then
the store's root lists no variable, so that it cannot pass for a result.
"""

import contextlib
import json
import math
import uuid
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from videoarray._inference.columns import Column
from videoarray._inference.outputs import Kind, Piece
from videoarray._storage import files, zarr_files
from videoarray._storage.place import Place
from videoarray._values.errors import VideoError
from videoarray._values.threads import map_in_order

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 1
PIECES = "_unfinished"
CHUNK_BYTES = 2**23
REMOTE_THREADS = 8


@dataclass(frozen=True)
class ResultStore:
    place: Place
    claim: str  # tells this job from an earlier one in the same place, whose workers may still be writing

    @classmethod
    def open(cls, place: Place, job: dict[str, Any], *, resume: bool, overwrite: bool) -> "ResultStore":
        """Claim a new store or take up an old one; anything else is left untouched."""
        found = _record(place)
        if not found and not files.children(place):
            store = cls(place, uuid.uuid4().hex)
            zarr_files.write_node(place, store._root(job, []), replace=False)
            if (found := _record(place)).get("claim") == store.claim:
                return store
        if found.get("kind") != "results":
            raise FileExistsError(f"{place} holds something that map_frames did not write. Give a new place.")
        if found.get("format_version") != FORMAT_VERSION:
            raise VideoError(f"{place} was written by a newer videoarray. Upgrade, or give a new place.")
        if overwrite:
            store = cls(place, uuid.uuid4().hex)
            old = sorted(set(files.children(place)).intersection(found["variables"]))
            zarr_files.write_node(place, store._root(job, old))
            for name in (*old, PIECES):
                files.remove(place / name)
            zarr_files.write_node(place, store._root(job, []))
            return store
        if not resume:
            raise FileExistsError(
                f"{place} holds results already. Pass resume=True to go on, or overwrite=True."
            )
        if differing := [key for key, value in job.items() if found["job"].get(key) != value]:
            raise ValueError(
                f"cannot resume {place}: it was started with another {differing[0]}. "
                "Call with the same one, give a new place, or pass overwrite=True."
            )
        return cls(place, found["claim"])

    def is_complete(self) -> bool:
        found = _record(self.place)
        if found.get("claim") != self.claim:
            raise VideoError(f"{self.place} was deleted or overwritten while map_frames was filling it.")
        return bool(found["complete"])

    def takes_pieces(self) -> bool:
        """False on a worker that does not see the store, and once the job is finished or overwritten."""
        with contextlib.suppress(OSError, ImportError, VideoError):
            return not self.is_complete()
        return False

    def save(self, piece: Piece) -> Piece:
        place, members = self._place_of(piece.start, piece.stop), {}
        for name, values in piece.arrays.items():
            owner = name.removesuffix("_frame") if name not in piece.schema else name
            first = f"{owner}_row" if owner in piece.schema and piece.schema[owner].ragged else "time"
            dimensions = [first, *(f"{name}_dim_{axis}" for axis in range(1, values.ndim))]
            members[name] = zarr_files.write_array(place / name, values, dimensions)
        record = {"schema": piece.schema, "lengths": piece.lengths}
        zarr_files.write_node(place, zarr_files.group_node({"videoarray": json.dumps(record)}, members))
        return Piece(piece.start, piece.stop, piece.schema, piece.lengths)

    def piece_names(self) -> list[tuple[int, int]]:
        names = (name.split("-") for name in files.children(self.place / PIECES))
        return sorted(
            (int(name[1]), int(name[2])) for name in names if name[0] == self.claim[:8] and len(name) == 3
        )

    def pieces(self) -> list[Piece]:
        threads = 1 if self.place.local else REMOTE_THREADS
        found = map_in_order(lambda span: self.piece(*span), self.piece_names(), threads, 4 * threads)
        return [piece for piece in found if piece]

    def piece(self, start: int, stop: int) -> Piece | None:
        """A saved piece, if it is there and every array of it passes its checksum."""
        with contextlib.suppress(zarr_files.GarbledError, KeyError, TypeError):
            record = zarr_files.own_attributes(zarr_files.read_node(self._place_of(start, stop)))
            schema = {
                name: Kind(kind[0], tuple(kind[1]), *kind[2:]) for name, kind in record["schema"].items()
            }
            piece = Piece(start, stop, schema, record["lengths"])
            for name in piece.lengths:
                self.load(piece, name)
            return piece
        return None

    def load(self, piece: Piece, name: str) -> NDArray[Any]:
        kind = piece.schema.get(name, Kind(False, (), "uint8" if name == "status" else "int64"))
        shape = (piece.lengths[name], *kind.shape)
        return zarr_files.read_chunk(self._place_of(piece.start, piece.stop) / name, 0, shape, kind.dtype)

    def finish(self, job: dict[str, Any], variables: dict[str, Column], attributes: dict[str, Any]) -> None:
        ours, present = _record(self.place)["variables"], set(files.children(self.place))
        if foreign := present.intersection(variables).difference(ours):
            raise FileExistsError(
                f"{self.place} holds {sorted(foreign)}, which map_frames did not write. Move it, and resume."
            )
        for name in present.intersection(ours):  # left by a call that was killed while it wrote or deleted
            files.remove(self.place / name)
        zarr_files.write_node(self.place, self._root(job, list(variables)))
        members = {name: self._write(self.place / name, column) for name, column in variables.items()}
        for name, node in members.items():
            zarr_files.write_node(self.place / name, node)
        zarr_files.write_node(self.place, self._root(job, list(variables), members, attributes))

    def remove_pieces(self) -> None:
        with contextlib.suppress(OSError):  # a worker of an interrupted run may be writing one
            files.remove(self.place / PIECES)

    def dataset(self) -> "xarray.Dataset":
        """Lazy, but without dask: workers may not see the store."""
        import xarray

        options = dict(self.place.options) or None
        where = self.place.url
        if self.place.local:
            from zarr.storage import LocalStore

            where = LocalStore(where, read_only=True)  # type: ignore[assignment]
        dataset: xarray.Dataset = xarray.open_zarr(
            where, chunks=None, storage_options=options, decode_timedelta=False
        )
        del dataset.attrs["videoarray"]  # so that a copy that the user writes is not taken for ours
        return dataset

    def _write(self, place: Place, column: Column) -> dict[str, Any]:
        length, row_shape = column.shape[0], column.shape[1:]
        row_bytes = max(1, math.prod(row_shape) * np.dtype(column.dtype).itemsize)
        size = max(1, min(length, CHUNK_BYTES // row_bytes, 2**18))
        for number, start in enumerate(range(0, length, size)):
            rows = column.rows(start, min(length, start + size))
            zarr_files.write_chunk(
                place, number, np.pad(rows, [(0, size - len(rows))] + [(0, 0)] * len(row_shape))
            )
        return zarr_files.array_node(
            column.shape, column.dtype, column.dimensions, rows_per_chunk=size, attributes=column.attributes
        )

    def _root(
        self,
        job: dict[str, Any],
        variables: list[str],
        members: dict[str, Any] | None = None,
        attributes: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        complete = members is not None
        record = {"kind": "results", "format_version": FORMAT_VERSION, "claim": self.claim, "job": job}
        record |= {"variables": variables, "complete": complete}
        own = {"complete": int(complete), "videoarray": json.dumps(record)}
        return zarr_files.group_node({**(attributes or {}), **own}, members or {})

    def _place_of(self, start: int, stop: int) -> Place:
        return self.place / PIECES / f"{self.claim[:8]}-{start}-{stop}"


def _record(place: Place) -> dict[str, Any]:
    with contextlib.suppress(zarr_files.GarbledError):
        return zarr_files.own_attributes(zarr_files.read_node(place))
    return {}
