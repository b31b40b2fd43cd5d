"""Results as a Dataset. Unlike zarr, it never takes an absent chunk for zeros."""

import abc
import contextlib
import math
from typing import Any

import numpy as np
import xarray
from numpy.typing import NDArray
from xarray.backends import BackendArray, BackendEntrypoint
from xarray.core import indexing  # not public, but the way that xarray's guide to backends prescribes

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._model.errors import VideoError
from videoarray._model.pieces import Arrays, Column, numpy_dtype
from videoarray._stores import zarr_files
from videoarray._stores.results import RECORD, ResultStore, record_at
from videoarray._stores.zarr_files import Node

MOST_LOADED_BYTES = 2**28
BLOCK_BYTES = 2**23

Variables = dict[str, tuple[Any, Any, Node]]  # the dimensions, data and attributes of each


def of_columns(columns: dict[str, Column], attributes: Node, *, may_be_lazy: bool) -> xarray.Dataset:
    is_lazy = may_be_lazy and sum(c.shape[0] * c.row_bytes for c in columns.values()) > MOST_LOADED_BYTES
    variables = {
        name: (
            c.dimensions,
            _Gathered(c)
            if is_lazy and "coordinates" in c.attributes and c.dimensions != ("video",)
            else c.rows(0, c.shape[0]),
            c.attributes,
        )
        for name, c in columns.items()
    }
    return _dataset(variables, attributes)


def open_stored(store: ResultStore, root: Node | None, held: Arrays, *, tidy: bool) -> xarray.Dataset:
    """A finished result, lazy and without dask, since workers may not see the store.

    `held` has variables that need not be read. With `tidy`, the pieces are deleted once every chunk is seen.
    """
    if root is None:
        found, root = record_at(store.place)
        if root is None or found.get("claim") != store.claim:
            raise VideoError(f"{store.place} was deleted or overwritten after it was opened.")
    members = (root.get("consolidated_metadata") or {}).get("metadata", {})
    is_listed = store.place.protocol not in ("http", "https")
    paths = set(files.tree(store.place)) if is_listed else set()
    own = zarr_files.own_attributes(root).get("variables")
    if own is None or set(members) - {RECORD} != set(own):
        return _edited(store)
    variables: Variables = {}
    for name in own:
        array = _Stored(store, name, members[name])
        if is_listed and not paths.issuperset(array.chunk_paths()):
            raise array.loss()
        variables[name] = (
            members[name]["dimension_names"],
            held.get(name, array),
            members[name]["attributes"],
        )
    if tidy:
        with contextlib.suppress(OSError):  # a worker of an interrupted call may be writing a piece
            store.remove_pieces(paths)
    return _dataset(variables, root["attributes"])


def _edited(store: ResultStore) -> xarray.Dataset:
    """A result that the user has added to, in whatever encoding."""
    place = store.place
    where: dict[str, Any] = {
        "store": place.store or place.url,
        "storage_options": dict(place.options) or None,
    }
    dataset: xarray.Dataset = xarray.open_zarr(
        **where, chunks=None, consolidated=place.protocol in ("http", "https")
    )
    dataset.attrs = {key: value for key, value in dataset.attrs.items() if key != "videoarray"} | {
        "complete": 1
    }
    dataset.encoding.pop("source", None)
    return dataset


def _dataset(variables: Variables, attributes: Node) -> xarray.Dataset:
    made, coordinates = {}, set()
    for name, (dimensions, data, given) in variables.items():
        own, encoding = dict(given), {}
        coordinates.update(own.pop("coordinates", "").split())
        if isinstance(data, _Stored):
            encoding = {
                "chunks": data.chunk,
                "preferred_chunks": dict(zip(dimensions, data.chunk, strict=True)),
            }
        data = indexing.LazilyIndexedArray(data) if isinstance(data, BackendArray) else data
        if own.pop("calendar", None) and own.pop("units"):
            data = np.asarray(data).astype("datetime64[ns]")
        made[name] = (dimensions, data, own, encoding)
    # Without the library's record, so that a copy that the user writes is not taken for its own.
    dataset = xarray.Dataset(
        made, attrs={key: value for key, value in attributes.items() if key != "videoarray"}
    )
    dataset = dataset.set_coords(sorted(coordinates))
    is_lazy = any(isinstance(data, BackendArray) for _, data, _ in variables.values())
    return xarray.open_dataset(lambda: dataset, engine=_Backend) if is_lazy else dataset


def stored_variable(place: tuple[Any, ...], claim: str, name: str, node: dict[str, Any]) -> BackendArray:
    return _Stored(ResultStore(Place(*place), claim), name, node)


def loaded_variable(values: NDArray[Any]) -> Any:
    return indexing.NumpyIndexingAdapter(values)  # type: ignore[no-untyped-call]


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

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> NDArray[Any]:
        rows = np.arange(*key[0].indices(self.shape[0])) if isinstance(key[0], slice) else key[0]
        numbers, within = np.divmod(np.atleast_1d(rows), self.chunk[0])
        out = np.empty((len(numbers), *_cropped(np.empty((0, *self.shape[1:])), key).shape[1:]), self.dtype)
        for number in np.unique(numbers).tolist():
            out[numbers == number] = _cropped(self.block(number), key)[within[numbers == number]]
        return out if np.ndim(rows) else out[0, ...]


class _Stored(_Blocks):
    """One variable of a finished store."""

    def __init__(self, store: ResultStore, name: str, node: dict[str, Any]) -> None:
        self.shape, self.dtype = tuple(node["shape"]), numpy_dtype(node["data_type"])
        self.chunk = tuple(node["chunk_grid"]["configuration"]["chunk_shape"])
        self._store = store
        self._name = name
        self._node = node
        self._separator = zarr_files.separator_of(node)

    def __reduce__(self) -> tuple[Any, ...]:
        return stored_variable, (self._store.place.plain(), self._store.claim, self._name, self._node)

    def __deepcopy__(self, memo: Any) -> "_Stored":
        return self

    def chunk_paths(self) -> list[str]:
        count = math.ceil(self.shape[0] / self.chunk[0]) if all(self.shape) else 0
        return [
            f"{self._name}/{zarr_files.chunk_name(at, len(self.shape), self._separator)}"
            for at in range(count)
        ]

    def block(self, number: int) -> NDArray[Any]:
        place, shape = self._store.place / self._name, (self.chunk[0], *self.shape[1:])
        try:
            rows = zarr_files.read_chunk(place, number, shape, self._node["data_type"], self._separator)
        except zarr_files.GarbledError:
            raise self.loss() from None
        self._store.is_complete()  # raises if the chunk may be another job's
        return rows

    def loss(self) -> VideoError:
        self._store.is_complete()
        return VideoError(
            f"{self._store.place}: part of {self._name!r} is absent or garbled. Unless another call has just "
            f"overwritten it, restore it from a copy, or run map_frames again with overwrite=True."
        )


class _Gathered(_Blocks):
    """One variable, read from the pieces. It pickles with its values."""

    def __init__(self, column: Column) -> None:
        self.shape, self.dtype, self._column = column.shape, numpy_dtype(column.dtype), column
        self.chunk = (max(1, BLOCK_BYTES // column.row_bytes), *column.shape[1:])

    def __reduce__(self) -> tuple[Any, ...]:
        return loaded_variable, (self._column.rows(0, self.shape[0]),)

    def __deepcopy__(self, memo: Any) -> "_Gathered":
        return self

    def block(self, number: int) -> NDArray[Any]:
        return self._column.rows(number * self.chunk[0], min(self.shape[0], (number + 1) * self.chunk[0]))


def _cropped(rows: NDArray[Any], key: tuple[Any, ...]) -> NDArray[Any]:
    """Apply the key to every axis but the first, one axis at a time."""
    for axis in range(len(key) - 1, 0, -1):
        rows = rows[(*[slice(None)] * axis, key[axis])]
    return rows
