"""Join the pieces of `map_frames` into plain Zarr arrays.

Tasks follow keyframes, so their results don't fall on a regular grid of chunks, and the final arrays are
written once all pieces are there. Until then the root lists no variable, so that it cannot pass for a result.
The first call to join records its choice of pieces and all others follow it, so all write the same arrays.
"""

import contextlib
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._model.errors import VideoError
from videoarray._model.pieces import TEXT, Column, Piece
from videoarray._stores import zarr_files
from videoarray._stores.results import JOIN, RECORD, Overtaken, ResultStore, variables_at
from videoarray._stores.zarr_files import Array, Node

CHUNK_BYTES = 2**23

Gather = Callable[[list[Piece]], dict[str, Column]]


def finish(store: ResultStore, pieces: list[Piece], gather: Gather, attributes: Node) -> Node | None:
    """Write the final arrays and give the root's metadata, unless another call does so first."""
    try:
        pieces, variables = _agree(store, pieces, gather)
        fenced = store.fenced(store.check_unfinished)

        def put(place: Place, data: bytes) -> None:
            """A new file needs no fence: the new owner of the store would replace it."""
            if not files.create(place, data):
                fenced(place, data)

        members = {name: _write(store, name, column, put) for name, column in variables.items()}
        done = replace(store, record=store.record | {"variables": list(variables), "complete": True})
        notes = [note for piece in pieces for note in piece.notes]
        members[RECORD] = zarr_files.group_node({"videoarray": json.dumps(done.record | {"notes": notes})})
        zarr_files.write_node(store.place / RECORD, members[RECORD], put)
        zarr_files.write_node(store.place, root := done.root(members, **attributes), fenced)
    except (Overtaken, FileNotFoundError, zarr_files.GarbledError) as error:
        if not store.is_complete():
            raise VideoError(
                f"{store.place}: saved work went missing ({error}). Call again with resume=True."
            ) from None
        return None
    return root


def _agree(store: ResultStore, pieces: list[Piece], gather: Gather) -> tuple[list[Piece], dict[str, Column]]:
    """The first recorded choice of pieces that are all still whole, and its variables."""
    variables = gather(pieces)
    own = {piece.name: piece for piece in pieces}
    present = set(files.children(store.place))
    # Only a call that was killed, or that runs beside this one, can have written any yet.
    written = (
        set(variables_at(store.place))
        if present - {zarr_files.METADATA, store.pieces.folder.basename}
        else set()
    )
    if foreign := present.intersection(variables) - written:
        store.check_unfinished()
        raise FileExistsError(
            f"{store.place} holds {sorted(foreign)}, which map_frames did not write. Move it, and resume."
        )
    proposal = zarr_files.group_node({"videoarray": {"pieces": list(own), "variables": list(variables)}})
    for attempt in itertools.count():
        place = store.pieces.folder / f"{store.claim[:8]}{JOIN}{attempt}"
        is_first = zarr_files.write_node(place, proposal, files.create)
        names = list(own) if is_first else zarr_files.read_record(place).get("pieces")
        chosen = [piece for name in names or () if (piece := own.get(name) or store.pieces.piece(name))]
        store.check_unfinished()  # the first choice may have been cleared away with the pieces
        if names is not None and len(chosen) == len(names):
            break
    variables = variables if names == list(own) else gather(chosen)
    for name in present.intersection(written).difference(variables):
        store.check_unfinished()
        files.remove(store.place / name)
    return chosen, variables


def _write(store: ResultStore, name: str, column: Column, put: zarr_files.Put) -> Node:
    length, size = column.shape[0], max(1, min(column.shape[0], CHUNK_BYTES // column.row_bytes, 2**18))
    node = zarr_files.array_node(
        column.shape, column.dtype, column.dimensions, zarr_files.separator_for(store.place), size
    )
    node["attributes"] = column.attributes

    def chunks() -> Iterator[Array]:
        with contextlib.ExitStack() as stack:
            whole = None
            if (
                column.is_scattered and length > size and 0 not in column.shape
            ):  # each piece is still read once
                spill = None if column.dtype == TEXT else stack.enter_context(tempfile.TemporaryFile())
                whole = column.rows(
                    0, length, spill and np.memmap(spill, column.dtype, "w+", shape=column.shape)
                )
            for start in range(0, length, size):
                stop = min(length, start + size)
                rows = column.rows(start, stop) if whole is None else np.array(whole[start:stop])
                if start:
                    store.check_unfinished()
                yield np.concatenate(
                    [
                        rows,
                        np.full(
                            (size - len(rows), *rows.shape[1:]), "" if column.dtype == TEXT else 0, rows.dtype
                        ),
                    ]
                )

    zarr_files.write_array(store.place / name, node, chunks(), put)
    return node
