"""Read results back, as a Dataset or as pieces. Unlike zarr, it never takes an absent chunk for zeros."""

import abc
import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import xarray
from numpy.typing import NDArray
from xarray.backends import BackendArray, BackendEntrypoint
from xarray.core import indexing  # not public, but the way that xarray's guide to backends prescribes

from videoarray._model.errors import VideoError
from videoarray._model.index import Ints
from videoarray._model.pieces import (
    BYTES,
    Arrays,
    Column,
    Entry,
    Piece,
    numpy_dtype,
    schema_from_plain,
    zero_of,
)
from videoarray._stores import zarr_files
from videoarray._stores.results import PIECE_FOLDERS, RECORD, ResultStore
from videoarray._stores.zarr_files import Node

MOST_LOADED_BYTES = 2**28
BLOCK_BYTES = 2**23
HOLDS_BYTES = "holds_bytes"  # in a variable's encoding

Variables = dict[str, tuple[Any, Any, Node]]  # the dimensions, data and attributes of each


def of_columns(columns: dict[str, Column], attributes: Node, *, may_be_lazy: bool) -> xarray.Dataset:
    is_lazy = may_be_lazy and sum(c.shape[0] * c.row_bytes for c in columns.values()) > MOST_LOADED_BYTES

    def data(column: Column) -> Any:
        is_output = "coordinates" in column.attributes and column.dimensions != ("video",)
        return _Gathered(column) if is_lazy and is_output else column.rows(0, column.shape[0])

    return _dataset({name: (c.dimensions, data(c), c.attributes) for name, c in columns.items()}, attributes)


def of_store(store: ResultStore, in_memory: Arrays, attributes: Node) -> xarray.Dataset:
    """A store's arrays, lazily and without dask, since workers may not see it. Some may be `in_memory`."""
    variables: Variables = {}
    arrays, added = own_arrays(store), added_arrays(store)
    blank = _may_be_absent(store, arrays) if added or _lacks_record(store) or store.can_grow else {}
    paths, store = store.paths, replace(store, record=store.record | {"blank": blank})
    for name, node in arrays.items():
        array = _Stored(store, name, node)
        if paths is not None and array.absent(paths):
            raise array.loss()
        variables[name] = node["dimension_names"], in_memory.get(name, array), node["attributes"]
    dataset = _dataset(variables, store.root["attributes"] | {"complete": 1} | attributes)
    if added:  # in whatever encoding
        place = store.place
        where: Any = {"store": place.store or place.url, "storage_options": dict(place.options) or None}
        own = xarray.open_zarr(**where, chunks=None, consolidated=paths is None, drop_variables=list(arrays))
        dataset = dataset.assign({name: own[name].variable for name in own.data_vars})
        dataset = dataset.assign_coords({name: own[name].variable for name in own.coords})
    return dataset


def _may_be_absent(store: ResultStore, arrays: dict[str, Node]) -> Node:
    """The chunks of zeros, which xarray leaves out when the user writes a variable again."""
    if "blank" in store.record or store.paths is None:
        return dict(store.record.get("blank", {}))
    # An earlier format does not list them. The absence of `status`, mostly zeros, shows such a write.
    absent = {name: _Stored(store, name, node).absent(store.paths) for name, node in arrays.items()}
    return absent if absent["status"] else {}


def _lacks_record(store: ResultStore) -> bool:
    return not zarr_files.own_attributes(store.root)


def loaded_if_small(dataset: xarray.Dataset) -> xarray.Dataset:
    """Stored `bytes` stay lazy, since their size is not known until they are read."""
    has_bytes = any(variable.encoding.get(HOLDS_BYTES) for variable in dataset.variables.values())
    return dataset.load() if dataset.nbytes <= MOST_LOADED_BYTES and not has_bytes else dataset


def own_arrays(store: ResultStore) -> dict[str, Node]:
    """The metadata of the arrays that the library wrote, with the lengths that the record vouches for."""
    found, sizes = {}, store.record.get("sizes", {})
    for name in store.record["variables"]:
        if not (node := store.members.get(name) or zarr_files.read_node(store.place / name)):
            raise _loss(store, name)
        shape = [sizes.get(node["dimension_names"][0], node["shape"][0]), *node["shape"][1:]]
        attributes = {key: value for key, value in node["attributes"].items() if key != "_FillValue"}
        found[name] = node | {"shape": shape, "attributes": attributes}
    return found


def added_arrays(store: ResultStore) -> dict[str, Node]:
    """The metadata of the variables that the user has added."""
    found: dict[str, Node] = {}
    is_current = (store.members and not _lacks_record(store)) or store.paths is None
    names = {path.partition("/")[0] for path in (store.members if is_current else store.paths or ())}
    others = names - {*store.record["variables"], *PIECE_FOLDERS, RECORD, zarr_files.METADATA}
    for name in sorted(others):
        with contextlib.suppress(zarr_files.GarbledError):
            node = zarr_files.read_node(store.place / name) or {}
            if node.get("node_type") == "array" and len(node.get("dimension_names") or ()) == len(
                node["shape"]
            ):
                found[name] = {"dimension_names": []} | node
    return found


def stored_pieces(store: ResultStore, videos: list[Entry], start: int = 0) -> Iterator[Piece]:
    """The stored rows of `map_videos` from `start` on, as pieces that are read when they are needed."""
    if not (stored := sorted((e for e in videos if e["first"] is not None), key=lambda e: e["first"])):
        return
    arrays = {name: _Stored(store, name, node) for name, node in own_arrays(store).items()}
    schema, length = schema_from_plain(store.record["schema"]), arrays["frame"].shape[0]
    firsts = np.array([entry["first"] or 0 for entry in videos])

    def order(video: str, frame: str) -> Ints:
        """A number for each row's video and frame."""
        numbers: Ints = firsts[arrays[video].rows(0, None)] * 2**32 + arrays[frame].rows(0, None)
        return numbers

    groups = {name: kind.group or name for name, kind in schema.items() if kind.ragged}
    rows = order("row_video", "frame")
    keys = {group: _owners(rows, order(f"{group}_video", f"{group}_frame")) for group in groups.values()}
    all_bytes = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays.values())
    size, edges = max(1, BLOCK_BYTES * length // all_bytes), [entry["first"] for entry in stored]
    size = min([size, *(array.chunk[0] for array in arrays.values() if array.holds_bytes)])
    for first in range(start, length, size):
        stop = min(length, first + size)
        ragged = {group: own.searchsorted([first, stop]).tolist() for group, own in keys.items()}
        spans: Node = {
            name: (name, *ragged.get(groups.get(name, ""), (first, stop))) for name in ("status", *schema)
        }
        spans |= {"_number": ("frame", first, stop), "_time": ("time", first, stop)}
        own = {f"{group}_frame": keys[group][slice(*span)] for group, span in ragged.items()}
        own["frame"] = np.arange(first, stop)
        notes = [
            entry
            | {"start": max(0, first - entry["first"]), "stop": min(entry["rows"], stop - entry["first"])}
            | {"at": max(0, entry["first"] - first), "first": None}
            for entry in stored[np.searchsorted(edges, first, "right") - 1 : np.searchsorted(edges, stop)]
        ]

        def read(piece: Piece, name: str, spans: Any = spans) -> NDArray[Any]:
            return arrays[spans[name][0]].rows(*spans[name][1:])

        lengths = {name: b - a for name, (_, a, b) in spans.items()} | {
            name: len(a) for name, a in own.items()
        }
        yield Piece(first, stop, schema, lengths, own, notes=notes, reader=read)


def _owners(rows: Ints, items: Ints) -> Ints:
    """For each item of a ragged output, the next of the `rows` that has its number."""
    if (np.diff(rows) >= 0).all():
        return rows.searchsorted(items)
    owners, numbers, at = np.empty(len(items), np.int64), rows.tolist(), 0
    for place, number in enumerate(items.tolist()):
        owners[place] = at = numbers.index(number, at)
    return owners


def _dataset(variables: Variables, attributes: Node) -> xarray.Dataset:
    made, coordinates = {}, set()
    for name, (dimensions, data, given) in variables.items():
        own, encoding = dict(given), Node()
        coordinates.update(own.pop("coordinates", "").split())
        if isinstance(data, _Stored):
            preferred = dict(zip(dimensions, data.chunk, strict=True))
            encoding = {"chunks": data.chunk, "preferred_chunks": preferred}
            encoding |= {HOLDS_BYTES: True} if data.holds_bytes else {}
        data = indexing.LazilyIndexedArray(data) if isinstance(data, BackendArray) else data
        if own.pop("calendar", None) and own.pop("units"):
            data = np.asarray(data).astype("datetime64[ns]")
        made[name] = (dimensions, data, own, encoding)
    # Without the library's record, so that a copy that the user writes is not taken for its own.
    shown = {key: value for key, value in attributes.items() if key not in ("videoarray", "coordinates")}
    dataset = xarray.Dataset(made, attrs=shown).set_coords(sorted(coordinates & made.keys()))
    is_lazy = any(isinstance(data, BackendArray) for _, data, _ in variables.values())
    return xarray.open_dataset(lambda: dataset, engine=_Backend) if is_lazy else dataset


class _Backend(BackendEntrypoint):
    """An xarray backend for a Dataset that is ready. Going through it keeps what was read in memory."""

    def open_dataset(self, filename_or_obj: Any, *, drop_variables: Any = None) -> xarray.Dataset:
        dataset: xarray.Dataset = filename_or_obj()
        return dataset


class _Blocks(BackendArray):
    """A lazy array that is read in blocks of whole rows."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk: tuple[int, ...]

    @abc.abstractmethod
    def block(self, number: int) -> NDArray[Any]: ...

    def __deepcopy__(self, memo: Any) -> "_Blocks":
        return self

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def rows(self, start: int, stop: int | None) -> NDArray[Any]:
        return self._read((slice(start, stop),))

    def _read(self, key: tuple[Any, ...]) -> NDArray[Any]:
        rows = np.arange(*key[0].indices(self.shape[0])) if isinstance(key[0], slice) else key[0]
        numbers, within = np.divmod(np.atleast_1d(rows), self.chunk[0])
        out = np.empty((len(numbers), *_cropped(np.empty((0, *self.shape[1:])), key).shape[1:]), self.dtype)
        order = np.argsort(numbers, kind="stable")
        for places in filter(len, np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)):
            out[places] = _cropped(self.block(int(numbers[places[0]])), key)[within[places]]
        return out if np.ndim(rows) else out[0, ...]


class _Stored(_Blocks):
    """One of a store's arrays."""

    def __init__(self, store: ResultStore, name: str, node: Node) -> None:
        self.shape, self.dtype = tuple(node["shape"]), numpy_dtype(node["data_type"])
        self.chunk = tuple(node["chunk_grid"]["configuration"]["chunk_shape"])
        self._store, self._name, self._type = replace(store, root={}), name, node["data_type"]
        self.holds_bytes = node["data_type"] == BYTES
        self._separator = zarr_files.separator_of(node)
        self._blank = set(store.record.get("blank", {}).get(name, ()))

    def absent(self, paths: set[str]) -> list[int]:
        """The chunks that are not among these files, although they were more than zeros."""
        count = math.ceil(self.shape[0] / self.chunk[0]) if all(self.shape) else 0
        names = {at: zarr_files.chunk_name(at, len(self.shape), self._separator) for at in range(count)}
        return [
            at for at, name in names.items() if f"{self._name}/{name}" not in paths and at not in self._blank
        ]

    def block(self, number: int) -> NDArray[Any]:
        place, shape = self._store.place / self._name, (self.chunk[0], *self.shape[1:])
        try:
            return zarr_files.read_chunk(place, number, shape, self._type, self._separator)
        except zarr_files.GarbledError:
            if number in self._blank:  # zarr deletes such a chunk when the user writes the variable again
                return np.full(shape, zero_of(self._type), self.dtype)
            raise self.loss() from None

    def _read(self, key: tuple[Any, ...]) -> NDArray[Any]:
        rows = super()._read(key)
        _check_rows_are_in_place(self._store)
        return rows

    def loss(self) -> VideoError:
        return _loss(self._store, self._name)


def _check_rows_are_in_place(store: ResultStore) -> None:
    if store.reloaded().record["rewrites"] != store.record["rewrites"]:
        raise VideoError(f"{store.place}: a video was done again after the store was opened. Open it again.")


def _loss(store: ResultStore, name: str) -> VideoError:
    _check_rows_are_in_place(store)
    return VideoError(
        f"{store.place}: part of {name!r} is absent or garbled. Unless another call has just overwritten it, "
        f"restore it from a copy, or run {store.record['job']['function']} again with overwrite=True."
    )


class _Gathered(_Blocks):
    """One variable, read from the pieces. It pickles with its values."""

    def __init__(self, column: Column) -> None:
        self.shape, self.dtype, self._column = column.shape, numpy_dtype(column.dtype), column
        self.chunk = (max(1, BLOCK_BYTES // column.row_bytes), *column.shape[1:])

    def __reduce__(self) -> tuple[Any, ...]:
        return indexing.NumpyIndexingAdapter, (self._column.rows(0, self.shape[0]),)

    def block(self, number: int) -> NDArray[Any]:
        return self._column.rows(number * self.chunk[0], min(self.shape[0], (number + 1) * self.chunk[0]))


def _cropped(rows: NDArray[Any], key: tuple[Any, ...]) -> NDArray[Any]:
    """Apply the key to every axis but the first, one axis at a time."""
    for axis in range(len(key) - 1, 0, -1):
        rows = rows[(*[slice(None)] * axis, key[axis])]
    return rows
