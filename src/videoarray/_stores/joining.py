"""Join pieces into plain Zarr arrays, or onto the end of those that are there.

Tasks follow keyframes, so their results don't fall on a regular grid of chunks. Each join takes the store
from one whole state to the next, in these steps:

1. A run proposes what goes into the join, and checks that this would harm nothing of the user's.
2. It records its proposal, unless another run has recorded one. All follow the first record, so all write
   the same bytes.
3. It writes the arrays, and then the table of videos.
4. It writes the root. Until then, readers see the store as it was.
"""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._model.entries import JsonObject
from videoarray._model.errors import VideoError
from videoarray._model.pieces import BYTES, TEXT, Column, Schema, zero_of
from videoarray._stores import stored_dataset, zarr_files
from videoarray._stores.result_records import FORMAT_VERSION, JoinRecord, StoreRecord
from videoarray._stores.results import (
    JOIN,
    RECORD,
    STAGED,
    UNFINISHED,
    Join,
    Overtaken,
    ResultStore,
    record_group,
    write_record,
)
from videoarray._stores.zarr_files import ArrayMetadata, GarbledError, Metadata, Put

CHUNK_BYTES = 2**23  # the most in one chunk
CHUNK_ROWS = 2**18


class NewRows(NamedTuple):
    """The rows that a join adds to each variable, and the types of the outputs among those."""

    schema: Schema
    columns: dict[str, Column]


class _WrittenArray(NamedTuple):
    """One array as a join has left it."""

    metadata: ArrayMetadata
    blank_chunks: list[int]  # the numbers of those that are all zeros


Propose = Callable[[ResultStore], Join | None]  # gives the next join, or None if none is needed
Gather = Callable[[ResultStore, Join], NewRows]


def join_all(
    store: ResultStore, propose: Propose, gather: Gather, attributes: JsonObject
) -> tuple[ResultStore, dict[str, Column]]:
    """Make joins, or let other runs make them, until there is nothing to `propose`.

    It returns the store as it is then, and the columns that the last join added if this run made that one.
    """
    store = store.before_joining()
    added: dict[str, Column] = {}
    while True:
        try:
            proposal = propose(store)
            if proposal is None:
                return store, added
            join = _agree_on_join(store, proposal, gather(store, proposal).columns)
            new_rows = gather(store, join)
            store = _commit(store, join, new_rows, attributes)
            added = new_rows.columns
        except (Overtaken, FileNotFoundError, GarbledError, VideoError) as error:
            current = store.reloaded()
            if current.joins != store.joins:  # another run has made the join, and cleared its pieces away
                store = current
                added = {}
            elif isinstance(error, VideoError):
                raise
            else:
                message = f"{store.place}: saved work went missing ({error}). Call again with resume=True."
                raise VideoError(message) from None


def _agree_on_join(store: ResultStore, proposal: Join, columns: dict[str, Column]) -> Join:
    """The join that all runs are to make: this proposal, whose variables are `columns`, or an earlier one."""
    present = set(files.children(store.place))
    may_have_arrays = bool(present - {zarr_files.METADATA, UNFINISHED})
    our_arrays = present.intersection(store.written_variables()) if may_have_arrays else set()
    _check_names_are_free(store, present.intersection(columns) - our_arrays)
    _grown_user_arrays(store, proposal, columns)  # it raises, before anything is recorded, if one cannot grow
    _remove_stale_staged_files(store)

    join, record = _record_or_follow(store, proposal, list(columns))
    for name in our_arrays.difference(record.variables):  # left by a join that was never completed
        store.check_unchanged()
        files.remove(store.place / name)
    return join


def _check_names_are_free(store: ResultStore, taken: set[str]) -> None:
    """Raise if any of the join's variables has a name that is `taken` by something of the user's."""
    if taken:
        store.check_unchanged()  # or else they are the arrays of another run's join
        raise FileExistsError(
            f"{store.place} holds {sorted(taken)}, which {store.function} did not write. Move it, and resume."
        )


def _remove_stale_staged_files(store: ResultStore) -> None:
    """Delete what was staged for earlier joins, so that no slow run puts an earlier chunk back."""
    if not store.joins:
        return
    for name in files.children(store.pieces.folder):
        if STAGED in name and store.is_of_earlier_join(name):
            files.remove(store.pieces.folder / name)


def _record_or_follow(store: ResultStore, proposal: Join, variables: list[str]) -> tuple[Join, JoinRecord]:
    """The first recorded join whose pieces are all still whole, with its record.

    The records are numbered, and the proposal is written under the first number that is free.
    """
    pieces = {piece.name: piece for piece in proposal.pieces}
    proposed = JoinRecord(list(pieces), proposal.table, proposal.kept_rows, variables)

    def has_pieces_of(record: JoinRecord) -> bool:
        return pieces.keys() >= set(record.piece_names)

    attempts = itertools.count()
    while True:
        record = _create_or_read(store.among_pieces(f"{JOIN}{store.joins}-{next(attempts)}"), proposed)
        if record and not has_pieces_of(record):
            pieces |= {piece.name: piece for piece in store.saved_pieces(list(pieces.values()))}
        store.check_unchanged()  # the first record may have been cleared away with the pieces
        if record and has_pieces_of(record):
            return Join([pieces[name] for name in record.piece_names], record.table, record.kept_rows), record


def _create_or_read(place: Place, record: JoinRecord) -> JoinRecord | None:
    """Write `record` unless `place` has one. It returns the record that is there, or None if garbled."""
    if write_record(place, record.to_json(), files.create):
        return record
    stored = zarr_files.read_record(place)
    return JoinRecord.from_json(stored) if stored else None


def _sizes_after(join: Join, columns: dict[str, Column]) -> dict[str, int]:
    """The length that each first dimension has after the join."""
    sizes = {}
    for column in columns.values():
        dimension = column.dimensions[0]
        sizes[dimension] = join.kept_rows.get(dimension, 0) + column.shape[0]
    return sizes


def _shortened_dimensions(store: ResultStore, join: Join) -> set[str]:
    """The dimensions from which the join takes stored rows away."""
    return {name for name, kept in join.kept_rows.items() if kept < store.record.size_of(name)}


def _grown_user_arrays(
    store: ResultStore, join: Join, columns: dict[str, Column]
) -> dict[str, ArrayMetadata]:
    """The metadata of the arrays that the user has added, grown to fit the new rows, where they show NaN.

    It raises ValueError for an array that has no NaN to show, or whose rows would no longer match.
    """
    if not store.joins:
        return {}
    sizes = _sizes_after(join, columns)
    shortened = _shortened_dimensions(store, join)
    grown = {}
    for name, array in stored_dataset.user_arrays(store).items():
        if name in columns:
            continue
        axes = zip(array.dimension_names, array.shape, strict=True)
        shape = tuple(sizes.get(dimension, size) for dimension, size in axes)
        cannot_grow = shape != array.shape and array.fill_value != "NaN"
        if cannot_grow or shortened.intersection(array.dimension_names):
            raise ValueError(
                f"{store.place}: the variable {name!r}, which map_videos did not write, would not fit "
                "the new or changed videos. Move it out of the store, and resume: their rows are saved."
            )
        grown[name] = array.with_shape(shape)
    return grown


def _commit(store: ResultStore, join: Join, new_rows: NewRows, attributes: JsonObject) -> ResultStore:
    """Write the arrays, the table and the root of an agreed join. It returns the store as it is then."""
    put_fenced = store.fenced(store.check_unchanged)

    def put(place: Place, data: bytes) -> None:
        """A new file needs no fence: whoever needs that name next replaces it."""
        if not files.create(place, data):
            put_fenced(place, data)

    old_arrays = stored_dataset.library_arrays(store) if store.joins else {}
    written = {}
    for name, column in new_rows.columns.items():
        kept_rows = join.kept_rows.get(column.dimensions[0], 0)
        written[name] = _write_column(store, name, column, old_arrays.get(name), kept_rows, put)
    members: dict[str, Metadata] = {name: array.metadata for name, array in written.items()}
    for name, metadata in _grown_user_arrays(store, join, new_rows.columns).items():
        metadata.write(store.place / name, put)
        members[name] = metadata

    joined = replace(store, record=_record_after(store, join, new_rows, written))
    copy_of_record = joined.record.to_json() | store.save_table(join.table, put)
    members[RECORD] = record_group(copy_of_record)
    root = joined.root_metadata(members, store.root.attributes | attributes)

    if old_arrays and store.root_lacks_record:
        # Readers go by the copy then. Unless the old record is put back, the copy would end the join early.
        store.root_metadata(old_arrays, store.root.attributes).write(store.place, put_fenced)
    members[RECORD].write(store.place / RECORD, put)
    root.write(store.place, put_fenced)
    return replace(joined, root=root)


def _record_after(
    store: ResultStore, join: Join, new_rows: NewRows, written: dict[str, _WrittenArray]
) -> StoreRecord:
    """The store's record once the join has `written` its arrays."""
    takes_rows_away = bool(_shortened_dimensions(store, join))
    return replace(
        store.record,
        format_version=FORMAT_VERSION,
        variables=list(new_rows.columns),
        schema=new_rows.schema,
        blank_chunks={name: array.blank_chunks for name, array in written.items() if array.blank_chunks},
        sizes=_sizes_after(join, new_rows.columns),
        complete=all(entry.video.error or entry.is_in_arrays for entry in join.table),
        joins=store.joins + 1,
        rewrites=store.record.rewrites + int(takes_rows_away),
    )


def _write_column(
    store: ResultStore, name: str, column: Column, old: ArrayMetadata | None, kept_rows: int, put: Put
) -> _WrittenArray:
    """Write `column` after the first `kept_rows` of the `old` array, or else as a new array."""
    if old and kept_rows:
        metadata = old.with_shape([kept_rows + column.shape[0], *column.shape[1:]])
    else:
        metadata = _new_array(store, column)
    place = store.place / name
    # The metadata goes last, except in a zarr Store, since some of those take no chunk without it.
    if store.place.store:
        metadata.write(place, put)
    blank_chunks = _write_chunks(store, name, column, metadata, kept_rows, put)
    if not store.place.store:
        metadata.write(place, put)
    return _WrittenArray(metadata, blank_chunks)


def _new_array(store: ResultStore, column: Column) -> ArrayMetadata:
    """The metadata of an array that holds just this column."""
    most_rows = min(CHUNK_BYTES // column.row_bytes, CHUNK_ROWS)
    chunk_rows = store.rows_per_chunk(column.shape[0], most_rows)
    separator = zarr_files.separator_for(store.place)
    metadata = ArrayMetadata.new(column.shape, column.dtype, column.dimensions, separator, chunk_rows)
    return metadata.with_attributes(column.attributes)


def _write_chunks(
    store: ResultStore, name: str, column: Column, metadata: ArrayMetadata, kept_rows: int, put: Put
) -> list[int]:
    """Write the chunks that get rows of `column`. It returns which of all the array's chunks are zeros."""
    place = store.place / name
    chunk_rows = metadata.chunk_shape[0]
    chunk_shape = (chunk_rows, *column.shape[1:])
    first_chunk, kept_in_first_chunk = divmod(kept_rows, chunk_rows)
    were_blank = store.record.blank_chunks_of(name)
    # A chunk that is partly kept stays as it is only if no rows are added.
    untouched_chunks = first_chunk if column.shape[0] else -(-kept_rows // chunk_rows)
    blank_chunks = [number for number in were_blank if number < untouched_chunks]

    blocks = _blocks_of(column, chunk_rows - kept_in_first_chunk, chunk_rows)
    for number, block in enumerate(blocks, first_chunk):
        chunk = np.full(chunk_shape, zero_of(column.dtype), block.dtype)
        kept = kept_in_first_chunk if number == first_chunk else 0
        if kept and number not in were_blank:
            old_chunk = zarr_files.read_chunk(place, number, chunk_shape, column.dtype, metadata.separator)
            chunk[:kept] = old_chunk[:kept]
        chunk[kept : kept + len(block)] = block
        if _is_blank(chunk):
            blank_chunks.append(number)
        if number > first_chunk:
            store.check_unchanged()
        chunk_name = zarr_files.chunk_name(number, chunk.ndim, metadata.separator)
        put(place / chunk_name, zarr_files.encode(chunk, column.dtype))
    return blank_chunks


def _is_blank(chunk: NDArray[Any]) -> bool:
    """True if the chunk holds nothing but zeros or empty strings."""
    if chunk.dtype.hasobject:
        return not any(chunk.flat)
    return not chunk.any()


def _blocks_of(column: Column, first_block_rows: int, block_rows: int) -> Iterator[NDArray[Any]]:
    """The rows of a column in blocks, of which the first may be shorter. Each piece is read once."""
    length = 0 if 0 in column.shape else column.shape[0]
    edges = sorted({0, *range(first_block_rows, length, block_rows), length})
    # Block by block, a scattered column would read each piece many times. But `bytes` may not fit at once.
    if column.is_scattered and length > first_block_rows and column.dtype != BYTES:
        with _gathered_whole(column) as whole:
            for start, stop in itertools.pairwise(edges):
                yield np.array(whole[start:stop])
    else:
        for start, stop in itertools.pairwise(edges):
            yield column.rows(start, stop)


@contextlib.contextmanager
def _gathered_whole(column: Column) -> Iterator[NDArray[Any]]:
    """All the rows of a column: numbers in a temporary file, and texts in memory."""
    if column.dtype == TEXT:
        yield column.all_rows()
        return
    with tempfile.TemporaryFile() as file:
        yield column.rows(0, column.shape[0], np.memmap(file, column.dtype, "w+", shape=column.shape))
