"""Read results back, as a Dataset or as pieces. Unlike zarr, it never takes an absent chunk for zeros."""

import abc
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray
from numpy.typing import NDArray
from xarray.backends import BackendArray, BackendEntrypoint
from xarray.core import indexing  # not public, but the way that xarray's guide to backends prescribes

from videoarray._io.place import Place
from videoarray._model.entries import JsonObject, TableEntry, VideoRows
from videoarray._model.errors import VideoError
from videoarray._model.index import Ints
from videoarray._model.pieces import (
    BYTES,
    JOB_ROWS,
    VIDEO_NUMBER,
    Arrays,
    Column,
    Piece,
    numpy_dtype,
    ragged_groups,
    zero_of,
)
from videoarray._stores import zarr_files
from videoarray._stores.results import PIECE_FOLDERS, RECORD, ResultStore
from videoarray._stores.zarr_files import ArrayMetadata, GarbledError

MOST_LOADED_BYTES = 2**28  # a larger result stays lazy
BLOCK_BYTES = 2**23
HOLDS_BYTES = "holds_bytes"  # in a variable's encoding


class _RawVariable(NamedTuple):
    """A variable as it is stored, before its attributes are decoded."""

    dimensions: Sequence[str]
    data: Any  # a NumPy array or a lazy one
    attributes: JsonObject


def of_columns(
    columns: dict[str, Column], attributes: JsonObject, *, may_be_lazy: bool, place: Place | None = None
) -> xarray.Dataset:
    """A Dataset of columns that are read from pieces. With `may_be_lazy`, a large one's outputs are lazy.

    `place` is the folder that has the pieces, if any.
    """
    total_bytes = sum(column.shape[0] * column.row_bytes for column in columns.values())
    is_lazy = may_be_lazy and total_bytes > MOST_LOADED_BYTES
    variables = {}
    for name, column in columns.items():
        is_output = "coordinates" in column.attributes and column.dimensions != ("video",)
        data = _Gathered(column, place) if is_lazy and is_output else column.all_rows()
        variables[name] = _RawVariable(column.dimensions, data, column.attributes)
    return _dataset(variables, attributes)


def of_store(
    store: ResultStore, in_memory: Arrays | None = None, attributes: JsonObject | None = None
) -> xarray.Dataset:
    """A Dataset of a store's arrays, with further `attributes`. The values of some may be `in_memory`.

    The others are read lazily and without dask, since workers may not see the store.
    """
    arrays = library_arrays(store)
    has_user_arrays = bool(user_arrays(store))
    may_be_absent: Mapping[str, list[int]] = {}
    if has_user_arrays or store.may_have_been_rewritten:
        may_be_absent = _chunks_of_zeros(store, arrays)

    variables = {}
    for name, metadata in arrays.items():
        array = _Stored(store, name, metadata, may_be_absent.get(name, ()))
        if store.paths is not None and array.lost_chunks(store.paths):
            raise _loss_error(store, name)
        data = (in_memory or {}).get(name, array)
        variables[name] = _RawVariable(metadata.dimension_names, data, metadata.attributes)
    # xarray replaces the root's attributes when the user adds a variable, but the record has the job's.
    saved_attributes = (store.record.job.attributes or {}) | store.root.attributes
    dataset = _dataset(variables, saved_attributes | {"complete": 1} | (attributes or {}))
    return _with_user_arrays(dataset, store, list(arrays)) if has_user_arrays else dataset


def _with_user_arrays(
    dataset: xarray.Dataset, store: ResultStore, library_names: list[str]
) -> xarray.Dataset:
    """Add the variables that the user has written. xarray opens them, since they may have any encoding."""
    place = store.place
    location: Any = {"store": place.store or place.url, "storage_options": dict(place.options) or None}
    added = xarray.open_zarr(
        **location, chunks=None, consolidated=not store.can_be_listed, drop_variables=library_names
    )
    dataset = dataset.assign({name: added[name].variable for name in added.data_vars})
    return dataset.assign_coords({name: added[name].variable for name in added.coords})


def _chunks_of_zeros(store: ResultStore, arrays: dict[str, ArrayMetadata]) -> Mapping[str, list[int]]:
    """By variable, the chunks of zeros. If one of those is absent, it is not lost.

    xarray leaves them out when the user writes the variable again.
    """
    if store.record.blank_chunks is not None:
        return store.record.blank_chunks
    if store.paths is None:  # its files cannot be listed
        return {}
    # An earlier format does not record them. But `status` is mostly zeros, so if it lacks chunks, xarray has
    # written the store, and all absent chunks are taken for zeros.
    absent = {
        name: _Stored(store, name, array, ()).lost_chunks(store.paths) for name, array in arrays.items()
    }
    return absent if absent["status"] else {}


def loaded_if_small(dataset: xarray.Dataset) -> xarray.Dataset:
    """Load a small Dataset. One with stored `bytes` stays lazy, since their size is known only once read."""
    has_bytes = any(variable.encoding.get(HOLDS_BYTES) for variable in dataset.variables.values())
    if dataset.nbytes <= MOST_LOADED_BYTES and not has_bytes:
        return dataset.load()
    return dataset


def library_arrays(store: ResultStore) -> dict[str, ArrayMetadata]:
    """The metadata of the arrays that the library wrote, with the lengths that the record vouches for."""
    arrays = {}
    for name in store.record.variables:
        array = store.root.member_array(name) or ArrayMetadata.read(store.place / name)
        if array is None:
            raise _loss_error(store, name)
        length = store.record.size_of(array.dimension_names[0], default=array.shape[0])
        attributes = {key: value for key, value in array.attributes.items() if key != "_FillValue"}
        arrays[name] = array.with_shape([length, *array.shape[1:]]).with_attributes(attributes)
    return arrays


def user_arrays(store: ResultStore) -> dict[str, ArrayMetadata]:
    """The metadata of the arrays that the user has added, as far as xarray could open them."""
    library_names = {*store.record.variables, *PIECE_FOLDERS, RECORD, zarr_files.METADATA}
    arrays = {}
    for name in sorted(_names_in_root(store) - library_names):
        try:
            array = ArrayMetadata.read(store.place / name)
        except GarbledError:
            continue
        if array and array.is_array and len(array.dimension_names) == len(array.shape):
            arrays[name] = array.with_dimension_names(array.dimension_names)  # a scalar may lack the field
    return arrays


def _names_in_root(store: ResultStore) -> set[str]:
    """The names in the store's top folder. The root's metadata has them, unless xarray wrote it last."""
    paths: Iterable[str] = store.root.members
    is_up_to_date = bool(paths) and not store.root_lacks_record
    if not is_up_to_date and store.paths is not None:
        paths = store.paths
    return {path.partition("/")[0] for path in paths}


def stored_pieces(store: ResultStore, table: Sequence[TableEntry], start: int = 0) -> Iterator[Piece]:
    """The rows in the arrays of `map_videos` from `start` on, as pieces that are read on demand."""
    if not any(entry.is_in_arrays for entry in table):
        return
    cutter = _PieceCutter(store, table)
    piece_rows = cutter.rows_per_piece()
    for first in range(start, cutter.row_count, piece_rows):
        yield cutter.piece(first, min(cutter.row_count, first + piece_rows))


class _PieceCutter:
    """Presents ranges of the rows in the arrays of `map_videos` as pieces."""

    def __init__(self, store: ResultStore, table: Sequence[TableEntry]) -> None:
        self._arrays = {
            name: _Stored(store, name, metadata, store.record.blank_chunks_of(name))
            for name, metadata in library_arrays(store).items()
        }
        self.row_count = self._arrays["frame"].shape[0]
        self._schema = store.record.schema or {}
        self._groups = ragged_groups(self._schema)
        # The videos that are in the arrays, in the order of their rows.
        self._joined = sorted(
            (entry for entry in table if entry.is_in_arrays), key=lambda entry: entry.first_row or 0
        )
        self._first_rows = np.array([entry.first_row for entry in self._joined])
        self._rows_of_items = self._find_rows_of_items(table)

    def _find_rows_of_items(self, table: Sequence[TableEntry]) -> dict[str, Ints]:
        """For each group of ragged outputs, the row that each item belongs to."""
        first_rows = np.array([entry.first_row or 0 for entry in table])

        def keys(video_variable: str, frame_variable: str) -> Ints:
            """One number for each pair of a video and a frame, which rises with the video's first row."""
            videos = self._arrays[video_variable].rows(0, None)
            frames = self._arrays[frame_variable].rows(0, None)
            numbers: Ints = first_rows[videos] * 2**32 + frames
            return numbers

        row_keys = keys("row_video", "frame")
        return {
            group: _matching_rows(row_keys, keys(f"{group}_video", f"{group}_frame"))
            for group in dict.fromkeys(self._groups.values())
        }

    def rows_per_piece(self) -> int:
        """As many rows as fill `BLOCK_BYTES`, but at most one chunk of `bytes`, whose size is unknown."""
        arrays = self._arrays.values()
        total_bytes = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
        rows_in_block = max(1, BLOCK_BYTES * self.row_count // total_bytes)
        return min([rows_in_block, *(array.chunk[0] for array in arrays if array.holds_bytes)])

    def piece(self, start: int, stop: int) -> Piece:
        """The rows `start` to `stop` as a piece. A row's key in it is its number in the arrays."""
        item_ranges = {
            group: slice(*rows.searchsorted([start, stop]).tolist())
            for group, rows in self._rows_of_items.items()
        }
        # For each array of the piece: the stored array that it comes from, and which of that one's rows.
        sources = {}
        for name in ("status", *self._schema):
            rows = item_ranges[self._groups[name]] if name in self._groups else slice(start, stop)
            sources[name] = (self._arrays[name], rows)
        sources["_number"] = (self._arrays["frame"], slice(start, stop))
        sources["_time"] = (self._arrays["time"], slice(start, stop))

        def read(piece: Piece, name: str) -> NDArray[Any]:
            array, rows = sources[name]
            return array.rows(rows.start, rows.stop)

        keys = {f"{group}_frame": self._rows_of_items[group][items] for group, items in item_ranges.items()}
        keys["frame"] = np.arange(start, stop)
        lengths = {name: rows.stop - rows.start for name, (_, rows) in sources.items()}
        lengths |= {name: len(values) for name, values in keys.items()}
        return Piece(
            start, stop, self._schema, lengths, keys, contents=self._contents(start, stop), reader=read
        )

    def _contents(self, start: int, stop: int) -> list[VideoRows]:
        """Which rows of which videos lie in the rows `start` to `stop` of the arrays."""
        first_video = self._first_rows.searchsorted(start, "right") - 1
        contents = []
        for entry in self._joined[first_video : self._first_rows.searchsorted(stop)]:
            first_row = entry.first_row or 0
            rows = VideoRows(
                entry.video,
                start=max(0, start - first_row),
                stop=min(entry.video.row_count, stop - first_row),
                offset=max(0, first_row - start),
                checksums=entry.checksums or [],
            )
            contents.append(rows)
        return contents


def _matching_rows(row_keys: Ints, item_keys: Ints) -> Ints:
    """For each item of a ragged output, the first row with its key, from the row of the item before it on."""
    if (np.diff(row_keys) >= 0).all():
        return row_keys.searchsorted(item_keys)
    rows = np.empty(len(item_keys), np.int64)
    keys = row_keys.tolist()
    row = 0
    for item, key in enumerate(item_keys.tolist()):
        row = keys.index(key, row)
        rows[item] = row
    return rows


def _dataset(variables: dict[str, _RawVariable], attributes: JsonObject) -> xarray.Dataset:
    """Decode stored variables into a Dataset, as xarray would from Zarr."""
    decoded = {name: _decoded(variable) for name, variable in variables.items()}
    coordinates = {
        name for variable in variables.values() for name in variable.attributes.get("coordinates", "").split()
    }
    # Without the library's record, so that a copy that the user writes is not taken for a job's store.
    shown = {key: value for key, value in attributes.items() if key not in ("videoarray", "coordinates")}
    dataset = xarray.Dataset(decoded, attrs=shown).set_coords(sorted(coordinates & variables.keys()))
    dataset.variables["frame"].encoding[JOB_ROWS] = dataset["frame"].size
    is_of_videos = "row_video" in variables and "video" in dataset.dims
    if is_of_videos and VIDEO_NUMBER not in variables:  # version 0.3.0 did not store it
        dataset = dataset.assign_coords({VIDEO_NUMBER: ("video", np.arange(dataset.sizes["video"]))})
    if any(isinstance(variable.data, BackendArray) for variable in variables.values()):
        return xarray.open_dataset(lambda: dataset, engine=_Backend)
    return dataset


def _decoded(variable: _RawVariable) -> tuple[Sequence[str], Any, JsonObject, JsonObject]:
    """The dimensions, data, attributes and encoding from which xarray makes a variable."""
    data = variable.data
    attributes = {key: value for key, value in variable.attributes.items() if key != "coordinates"}
    encoding: JsonObject = {}
    if isinstance(data, _Stored):
        encoding["chunks"] = data.chunk
        encoding["preferred_chunks"] = dict(zip(variable.dimensions, data.chunk, strict=True))
        if data.place.local:  # by this, a job that reads the variable knows not to overwrite it
            encoding["source"] = data.place.url
        if data.holds_bytes:
            encoding[HOLDS_BYTES] = True
    if isinstance(data, BackendArray):
        data = indexing.LazilyIndexedArray(data)
    if attributes.pop("calendar", None):  # dates are stored as nanoseconds
        del attributes["units"]
        data = np.asarray(data).astype("datetime64[ns]")
    return variable.dimensions, data, attributes, encoding


class _Backend(BackendEntrypoint):
    """An xarray backend for a Dataset that is ready. Going through it keeps what was read in memory."""

    def open_dataset(self, filename_or_obj: Any, *, drop_variables: Any = None) -> xarray.Dataset:
        dataset: xarray.Dataset = filename_or_obj()
        return dataset


class _Blocks(BackendArray):
    """A lazy array that is read in blocks of whole rows."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk: tuple[int, ...]  # the shape of a block

    @abc.abstractmethod
    def block(self, number: int) -> NDArray[Any]:
        """Read one block."""

    def __deepcopy__(self, memo: Any) -> "_Blocks":
        return self

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def rows(self, start: int, stop: int | None) -> NDArray[Any]:
        return self._read((slice(start, stop),))

    def _read(self, key: tuple[Any, ...]) -> NDArray[Any]:
        """The values for a key of integers, slices and arrays. It reads each block once."""
        rows = key[0]
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(self.shape[0]))
        block_numbers, rows_in_block = np.divmod(np.atleast_1d(rows), self.chunk[0])
        row_shape = _cropped(np.empty((0, *self.shape[1:])), key).shape[1:]
        out = np.empty((len(block_numbers), *row_shape), self.dtype)

        order = np.argsort(block_numbers, kind="stable")
        boundaries = np.flatnonzero(np.diff(block_numbers[order])) + 1
        for positions in np.split(order, boundaries):  # in `out`, of the rows of one block
            if len(positions):
                block = self.block(int(block_numbers[positions[0]]))
                out[positions] = _cropped(block, key)[rows_in_block[positions]]
        return out if np.ndim(rows) else out[0, ...]


class _Stored(_Blocks):
    """One of a store's arrays. Pickles of lazy results name this class and its attributes."""

    def __init__(
        self, store: ResultStore, name: str, metadata: ArrayMetadata, may_be_absent: Iterable[int]
    ) -> None:
        self.shape = metadata.shape
        self.dtype = numpy_dtype(metadata.data_type)
        self.chunk = metadata.chunk_shape
        self.holds_bytes = metadata.data_type == BYTES
        self._store = store.without_root()
        self._name = name
        self._type = metadata.data_type
        self._separator = metadata.separator
        self._blank = set(may_be_absent)  # the chunks of zeros, which xarray may have deleted

    @property
    def place(self) -> Place:
        return self._store.place / self._name

    @property
    def _places(self) -> list[Place]:
        """By these, a job that reads the variable knows not to overwrite it."""
        return [self.place]

    def lost_chunks(self, paths: set[str]) -> list[int]:
        """The chunks that are not among these files of the store, although they were more than zeros."""
        chunk_count = math.ceil(self.shape[0] / self.chunk[0]) if all(self.shape) else 0
        lost = []
        for number in range(chunk_count):
            chunk_name = zarr_files.chunk_name(number, len(self.shape), self._separator)
            if f"{self._name}/{chunk_name}" not in paths and number not in self._blank:
                lost.append(number)
        return lost

    def block(self, number: int) -> NDArray[Any]:
        place = self._store.place / self._name
        shape = (self.chunk[0], *self.shape[1:])
        try:
            return zarr_files.read_chunk(place, number, shape, self._type, self._separator)
        except GarbledError:
            if number in self._blank:
                return np.full(shape, zero_of(self._type), self.dtype)
            raise _loss_error(self._store, self._name) from None

    def _read(self, key: tuple[Any, ...]) -> NDArray[Any]:
        rows = super()._read(key)
        _check_rows_are_in_place(self._store)
        return rows


def _check_rows_are_in_place(store: ResultStore) -> None:
    """Raise if a join has taken rows out of the arrays since the store was opened."""
    if store.reloaded().record.rewrites != store.record.rewrites:
        raise VideoError(f"{store.place}: a video was done again after the store was opened. Open it again.")


def _loss_error(store: ResultStore, name: str) -> VideoError:
    """The error for a variable that cannot be read. If a later run is the cause, it raises that at once."""
    _check_rows_are_in_place(store)
    return VideoError(
        f"{store.place}: part of {name!r} is absent or garbled. Unless another call has just overwritten it, "
        f"restore it from a copy, or run {store.function} again with overwrite=True."
    )


class _Gathered(_Blocks):
    """One variable that is read from the pieces. It pickles with its values."""

    def __init__(self, column: Column, place: Place | None) -> None:
        self._places = [place] if place else []  # which a job that reads it must not overwrite
        self.shape = column.shape
        self.dtype = numpy_dtype(column.dtype)
        self.chunk = (max(1, BLOCK_BYTES // column.row_bytes), *column.shape[1:])
        self._column = column

    def __reduce__(self) -> tuple[Any, ...]:
        return indexing.NumpyIndexingAdapter, (self._column.all_rows(),)

    def block(self, number: int) -> NDArray[Any]:
        start = number * self.chunk[0]
        return self._column.rows(start, min(self.shape[0], start + self.chunk[0]))


def _cropped(rows: NDArray[Any], key: tuple[Any, ...]) -> NDArray[Any]:
    """Apply the key to every axis but the first, one axis at a time and from the last on."""
    for axis in range(len(key) - 1, 0, -1):
        earlier_axes = [slice(None)] * axis
        rows = rows[(*earlier_axes, key[axis])]
    return rows
