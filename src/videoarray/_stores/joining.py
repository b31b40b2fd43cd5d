"""Join pieces into plain Zarr arrays, or onto the end of those that are there.

Tasks follow keyframes, so their results don't fall on a regular grid of chunks. Each join takes the store
from one whole state to the next, and its last write is the root's. The first call to begin a join records
what goes into it and all others follow that, so all write the same bytes.
"""

import contextlib
import itertools
import json
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._model.errors import VideoError
from videoarray._model.pieces import BYTES, TEXT, Column, Entry, Piece, Schema, zero_of
from videoarray._stores import stored_dataset, zarr_files
from videoarray._stores.results import (
    FORMAT_VERSION,
    JOIN,
    PIECE_FOLDERS,
    RECORD,
    STAGED,
    UNFINISHED,
    Overtaken,
    ResultStore,
    write_record,
)
from videoarray._stores.zarr_files import Array, Node

CHUNK_BYTES, CHUNK_ROWS = 2**23, 2**18
GROWING_SHARE = 8  # a growing array has smaller chunks, since each join writes the last one again


class Join(NamedTuple):
    """What goes into the next state of a store."""

    pieces: list[Piece]
    videos: list[Entry]  # the whole table
    kept: dict[str, int]  # for each dimension that grows, how many of the stored rows stay


Gather = Callable[[ResultStore, Join], tuple[Schema, dict[str, Column]]]  # gives the rows that a join adds


def finish(
    store: ResultStore, propose: Callable[[ResultStore], Join | None], gather: Gather, attributes: Node
) -> tuple[ResultStore, dict[str, Column]]:
    """Make joins, or let other calls make them, until there is nothing to `propose`.

    It gives the store as it is then, and the rows that the last join added if this call made that one.
    """
    added: dict[str, Column] = {}
    store = store.reloaded() if store.can_grow else store  # the user may have added to it meanwhile
    while True:
        try:
            if (join := propose(store)) is None:
                return store, added
            join = _agreed(store, join, gather)
            schema, added = gather(store, join)
            store = _commit(store, join, schema, added, attributes)
        except (Overtaken, FileNotFoundError, zarr_files.GarbledError, VideoError) as error:
            if (now := store.reloaded()).joins != store.joins:
                store, added = now, {}
            elif isinstance(error, VideoError):
                raise
            else:
                message = f"{store.place}: saved work went missing ({error}). Call again with resume=True."
                raise VideoError(message) from None


def _agreed(store: ResultStore, join: Join, gather: Gather) -> Join:
    """The first recorded join whose pieces are all still whole."""
    variables = gather(store, join)[1]
    present = set(files.children(store.place))
    written = set(store.variables() if present - {zarr_files.METADATA, UNFINISHED} else ())
    if foreign := present.intersection(variables) - written:
        store.check_unchanged()
        function = store.record["job"]["function"]
        raise FileExistsError(
            f"{store.place} holds {sorted(foreign)}, which {function} did not write. Move it, and resume."
        )
    _added_arrays(store, join, variables)
    for name in files.children(store.pieces.folder) if store.joins else ():
        if STAGED in name and _is_past(store, name):  # so that no slow call puts an earlier chunk back
            files.remove(store.pieces.folder / name)
    own = {piece.name: piece for piece in join.pieces}
    proposal: Node = {
        "pieces": list(own),
        "videos": join.videos,
        "kept": join.kept,
        "variables": list(variables),
    }
    for attempt in itertools.count():
        place = store.among_pieces(f"{JOIN}{store.joins}-{attempt}")
        found = proposal if write_record(place, proposal, files.create) else zarr_files.read_record(place)
        if not own.keys() >= set(names := found.get("pieces", ())):
            own |= {piece.name: piece for piece in store.saved_pieces(list(own.values()))}
        store.check_unchanged()  # the first one may have been cleared away with the pieces
        if found and own.keys() >= set(names):
            break
    for name in present.intersection(written).difference(found["variables"]):
        store.check_unchanged()
        files.remove(store.place / name)
    return Join([own[name] for name in names], found["videos"], found["kept"])


def _added_arrays(store: ResultStore, join: Join, variables: dict[str, Column]) -> dict[str, Node]:
    """The metadata of the arrays that the user has added, grown with NaN to fit the new rows."""
    found, sizes = {}, _sizes(join, variables)
    for name, node in stored_dataset.added_arrays(store).items() if store.joins else ():
        if name not in variables:
            dimensions, before = node["dimension_names"], store.record["sizes"]
            shape = [sizes.get(own, size) for own, size in zip(dimensions, node["shape"], strict=True)]
            are_moved = any(join.kept[own] < before.get(own, 0) for own in dimensions if own in join.kept)
            if are_moved or (shape != node["shape"] and node["fill_value"] != "NaN"):
                raise ValueError(
                    f"{store.place}: the variable {name!r}, which map_videos did not write, would not fit "
                    "the new or changed videos. Move it out of the store, and resume: their rows are saved."
                )
            found[name] = node | {"shape": shape}
    return found


def _sizes(join: Join, variables: dict[str, Column]) -> dict[str, int]:
    return {c.dimensions[0]: join.kept.get(c.dimensions[0], 0) + c.shape[0] for c in variables.values()}


def _commit(
    store: ResultStore, join: Join, schema: Schema, variables: dict[str, Column], attributes: Node
) -> ResultStore:
    fenced = store.fenced(store.check_unchanged)

    def put(place: Place, data: bytes) -> None:
        """A new file needs no fence: whoever needs that name next replaces it."""
        if not files.create(place, data):
            fenced(place, data)

    old = stored_dataset.own_arrays(store) if store.joins else {}
    members, blank = {}, {}
    for name, column in variables.items():
        kept = join.kept.get(column.dimensions[0], 0)
        members[name], blank[name] = _write(store, name, column, old.get(name), kept, put)
    for name, node in _added_arrays(store, join, variables).items():
        zarr_files.write_node(store.place / name, node, put)
        members[name] = node
    is_cut = any(size < store.record.get("sizes", {}).get(name, 0) for name, size in join.kept.items())
    record = store.record | {
        "format_version": FORMAT_VERSION,
        "variables": list(variables),
        "schema": schema,
        "blank": {name: numbers for name, numbers in blank.items() if numbers},
        "sizes": _sizes(join, variables),
        "complete": all(entry.get("error") or entry["first"] is not None for entry in join.videos),
        "joins": store.joins + 1,
        "rewrites": store.record["rewrites"] + is_cut,
    }
    table = {"videos": join.videos}
    if store.can_grow:  # it is long, and the root is read often
        write_record(store.in_record("videos", store.joins + 1), table, put)
    members[RECORD] = zarr_files.group_node(
        {"videoarray": json.dumps(record | ({} if store.can_grow else table))}
    )
    root = replace(store, record=record).new_root(members, store.root.get("attributes", {}) | attributes)
    if old and not zarr_files.own_attributes(
        store.root
    ):  # or else the copy of the record would be the last write
        zarr_files.write_node(store.place, store.new_root(old, store.root["attributes"]), fenced)
    zarr_files.write_node(store.place / RECORD, members[RECORD], put)
    zarr_files.write_node(store.place, root, fenced)
    return ResultStore(store.place, json.loads(json.dumps(record)), root)


def _write(
    store: ResultStore, name: str, column: Column, old: Node | None, kept: int, put: zarr_files.Put
) -> tuple[Node, list[int]]:
    """Write `column` after the first `kept` rows of an array. Gives its metadata, and its chunks of zeros."""
    place, length = store.place / name, kept + column.shape[0]
    if old and kept:
        node: Node = old | {"shape": [length, *column.shape[1:]]}
    else:
        most = min(CHUNK_BYTES // column.row_bytes, CHUNK_ROWS)
        rows = max(1, most // GROWING_SHARE if store.can_grow else min(length, most))
        separator = zarr_files.separator_for(store.place)
        node = zarr_files.array_node(column.shape, column.dtype, column.dimensions, separator, rows)
        node["attributes"] = column.attributes
    size, separator = node["chunk_grid"]["configuration"]["chunk_shape"][0], zarr_files.separator_of(node)
    if store.place.store:  # some take no chunk without it
        zarr_files.write_node(place, node, put)
    first, before = divmod(kept, size)
    known = store.record.get("blank", {}).get(name, [])
    blank = [number for number in known if number < (first if column.shape[0] else kept / size)]
    for number, stretch in enumerate(_stretches(column, size - before, size), first):
        chunk = np.full((size, *column.shape[1:]), zero_of(column.dtype), stretch.dtype)
        start = before if number == first else 0
        if start and number not in known:
            chunk[:start] = zarr_files.read_chunk(place, number, chunk.shape, column.dtype, separator)[:start]
        chunk[start : start + len(stretch)] = stretch
        if not (any(chunk.flat) if chunk.dtype.hasobject else chunk.any()):
            blank.append(number)
        if number > first:
            store.check_unchanged()
        put(
            place / zarr_files.chunk_name(number, chunk.ndim, separator),
            zarr_files.encode(chunk, column.dtype),
        )
    if not store.place.store:
        zarr_files.write_node(place, node, put)
    return node, blank


def _stretches(column: Column, first: int, size: int) -> Iterator[Array]:
    """The rows of a column: the `first` few, and then `size` at a time. Each piece is read once."""
    length = 0 if 0 in column.shape else column.shape[0]
    with contextlib.ExitStack() as stack:
        whole: Any = None
        if column.is_scattered and length > first and column.dtype != BYTES:  # those may not fit
            spill = None if column.dtype == TEXT else stack.enter_context(tempfile.TemporaryFile())
            whole = column.rows(0, length, spill and np.memmap(spill, column.dtype, "w+", shape=column.shape))
        for start, stop in itertools.pairwise(sorted({0, *range(first, length, size), length})):
            yield column.rows(start, stop) if whole is None else np.array(whole[start:stop])


def _is_past(store: ResultStore, name: str) -> bool:
    """True for what an earlier join has recorded or staged."""
    found = re.search(rf"({re.escape(JOIN)}|{re.escape(STAGED)})(\d*)", name)
    return found is not None and int(found[2] or 0) < store.joins


def tidy(store: ResultStore, spent: Collection[str]) -> None:
    """Clear away what joins have left, and the pieces and listings that are `spent`."""
    paths = sorted(store.paths or ())

    def is_garbage(name: str) -> bool:
        is_foreign = not name.startswith((store.claim[:8], ".")) and name != zarr_files.METADATA
        return not store.can_grow or is_foreign or name in spent or _is_past(store, name)

    for folder in PIECE_FOLDERS:
        left = [path.removeprefix(f"{folder}/") for path in paths if path.startswith(f"{folder}/")]
        garbage = [path for path in left if is_garbage(path.partition("/")[0])]
        if set(left) - set(garbage) <= {zarr_files.METADATA}:
            garbage = left
        if garbage:
            # What is staged goes first, so that no call takes the store over as its list of variables goes.
            files.remove_files(place := store.place / folder, [path for path in garbage if STAGED in path])
            store.reloaded()
            files.remove_files(place, [path for path in garbage if STAGED not in path])
            staged = (store.among_pieces(f"{STAGED}{number}") for number in range(store.joins)[-2:])
            files.remove_if_empty(*staged, place)
    for path in paths:
        found = re.fullmatch(rf"{RECORD}/videos-{store.claim[:8]}-(\d+)/{zarr_files.METADATA}", path)
        if found and int(found[1]) < store.joins:
            files.remove(store.in_record("videos", int(found[1])))
