"""A finished result as a lazy Dataset. Unlike zarr, it never takes an absent chunk for zeros."""

from typing import Any

import numpy as np
import xarray
from numpy.typing import NDArray
from xarray.backends import BackendArray, BackendEntrypoint
from xarray.core import indexing  # not public, but the way that xarray's guide to backends prescribes

from videoarray._io.place import Place
from videoarray._pickled import stable
from videoarray._stores.results import ResultStore


def open_stored(store: ResultStore) -> xarray.Dataset:
    """The result as a lazy Dataset without dask, since workers may not see the store."""
    return xarray.open_dataset(store, engine=_Backend)


@stable
def stored_variable(place: tuple[Any, ...], claim: str, name: str, node: dict[str, Any]) -> BackendArray:
    return _Array(ResultStore(Place(*place), claim), name, node)


class _Backend(BackendEntrypoint):
    """An xarray backend that opens a `ResultStore`."""

    def open_dataset(self, filename_or_obj: Any, *, drop_variables: Any = None) -> xarray.Dataset:
        root, variables, coordinates = filename_or_obj.finished_root(), {}, set()
        for name, node in root["consolidated_metadata"]["metadata"].items():
            array, attributes = _Array(filename_or_obj, name, node), dict(node["attributes"])
            coordinates.add(attributes.pop("coordinates", "frame"))
            dimensions = node["dimension_names"]
            preferred = dict(zip(dimensions, array.chunk, strict=True))
            encoding = {"chunks": array.chunk, "preferred_chunks": preferred}
            variables[name] = (dimensions, indexing.LazilyIndexedArray(array), attributes, encoding)
        # Without the library's record, so that a copy that the user writes is not taken for its own.
        attributes = {key: value for key, value in root["attributes"].items() if key != "videoarray"}
        return xarray.Dataset(variables, attrs=attributes).set_coords(coordinates)


class _Array(BackendArray):
    """One variable, read chunk by chunk."""

    def __init__(self, store: ResultStore, name: str, node: dict[str, Any]) -> None:
        self.shape, self.dtype = tuple(node["shape"]), np.dtype(node["data_type"])
        self.chunk = tuple(node["chunk_grid"]["configuration"]["chunk_shape"])
        self._store, self._name, self._node = store, name, node

    def __reduce__(self) -> tuple[Any, ...]:
        return stored_variable, (self._store.place.plain(), self._store.claim, self._name, self._node)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> NDArray[Any]:
        rows = np.arange(*key[0].indices(self.shape[0])) if isinstance(key[0], slice) else key[0]
        numbers, within = np.divmod(np.atleast_1d(rows), self.chunk[0])
        shape = (self.chunk[0], *self.shape[1:])
        out = np.empty((len(numbers), *_cropped(np.empty((0, *shape[1:])), key).shape[1:]), self.dtype)
        for number in np.unique(numbers).tolist():
            chunk = self._store.read_chunk(self._name, number, shape, self.dtype.name)
            out[numbers == number] = _cropped(chunk, key)[within[numbers == number]]
        return out if np.ndim(rows) else out[0, ...]


def _cropped(rows: NDArray[Any], key: tuple[Any, ...]) -> NDArray[Any]:
    """Apply the key to every axis but the first, one axis at a time."""
    for axis in range(len(key) - 1, 0, -1):
        rows = rows[(*[slice(None)] * axis, key[axis])]
    return rows
