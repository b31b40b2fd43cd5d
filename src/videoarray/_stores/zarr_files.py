"""Zarr version 3 groups and arrays, read and written one whole file at a time.

The zarr package reads everything that is written here. It is not used for writing because the stores need
what it does not offer: telling an absent chunk from one of zeros, creating a group only if there is none, and
a cost per call well under a millisecond (it takes about two, and 0.3 s to import).
"""

import contextlib
import json
import math
from collections.abc import Sequence
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import Blosc
from numpy.typing import DTypeLike, NDArray

from videoarray._io import files
from videoarray._io.files import Fence
from videoarray._io.place import Place

Array = NDArray[Any]
Node = dict[str, Any]  # the metadata of a group or an array, or a part of it
METADATA = "zarr.json"
_BLOSC = {"cname": "lz4", "clevel": 5, "shuffle": "shuffle", "blocksize": 0}


class GarbledError(ValueError):
    """A stored file is absent or does not hold what was written."""


def read_node(place: Place) -> Node | None:
    """The metadata of a group or an array, or None if there is none."""
    if (text := files.get(place / METADATA)) is None:
        return None
    try:
        node = json.loads(text)
    except (ValueError, RecursionError):
        node = None
    if not isinstance(node, dict) or not isinstance(node.setdefault("attributes", {}), dict):
        raise GarbledError(f"{place}: its metadata is not valid")
    return node


def own_attributes(node: Node | None) -> Node:
    """What this library wrote in a group's metadata."""
    found = (node or {}).get("attributes", {}).get("videoarray")
    with contextlib.suppress(ValueError, RecursionError):
        found = json.loads(found) if isinstance(found, str) else found
    return found if isinstance(found, dict) else {}


def read_record(place: Place) -> Node:
    """What this library wrote in the metadata of the group at a place; nothing if that is garbled."""
    with contextlib.suppress(GarbledError):
        return own_attributes(read_node(place))
    return {}


def write_node(place: Place, node: Node, *, replace: bool = True, fence: Fence | None = None) -> None:
    files.put(place / METADATA, json.dumps(node).encode(), replace=replace, fence=fence)


def group_node(attributes: Node, members: Node | None = None) -> Node:
    """A group's metadata. That of its `members` is repeated in it, as `xarray.open_zarr` expects."""
    node = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    if members is not None:
        node["consolidated_metadata"] = {"kind": "inline", "must_understand": False, "metadata": members}
    return node


def array_node(
    shape: Sequence[int], dtype: str, dimensions: Sequence[str], chunk_rows: int = 0, *, compress: bool = True
) -> Node:
    """An array that is chunked along its first axis only, with a checksum on every chunk."""
    kind = np.dtype(dtype)
    blosc = [{"name": "blosc", "configuration": {**_BLOSC, "typesize": kind.itemsize}}] * compress
    chunk = [max(1, size) for size in (chunk_rows or shape[0], *shape[1:])]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(shape),
        "data_type": kind.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": {"b": False, "c": [0, 0]}.get(kind.kind, 0),
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, *blosc, {"name": "crc32c"}],
        "attributes": {},
        "dimension_names": list(dimensions),
    }


def chunk_name(number: int, ndim: int) -> str:
    return f"c.{number}" + ".0" * (ndim - 1)


def write_chunk(
    array: Place, number: int, rows: Array, *, compress: bool = True, fence: Fence | None = None
) -> None:
    if not rows.size:
        return
    data = np.ascontiguousarray(rows, rows.dtype.newbyteorder("<")).reshape(-1)
    data = np.frombuffer(Blosc("lz4", 5, Blosc.SHUFFLE).encode(data) if compress else data, np.uint8)
    files.put(array / chunk_name(number, rows.ndim), data.data, _checksum(data), fence=fence)


def read_chunk(
    array: Place, number: int, shape: Sequence[int], dtype: DTypeLike, *, compress: bool = True
) -> Array:
    """A writable array, or GarbledError."""
    kind = np.dtype(dtype).newbyteorder("<")
    if not (size := math.prod(shape) * kind.itemsize):
        return np.empty(shape, dtype)
    place = array / chunk_name(number, len(shape))
    try:
        fetched = None if place.local else bytearray(files.get(place) or b"")
        stored = np.fromfile(place.url, np.uint8) if fetched is None else np.frombuffer(fetched, np.uint8)
    except (FileNotFoundError, NotADirectoryError):
        raise GarbledError(f"{place}: no such chunk") from None
    data = stored[:-4]
    claimed = int.from_bytes(data[4:8].tobytes(), "little") if compress else data.size
    if claimed != size or _checksum(data) != stored[-4:].tobytes():
        raise GarbledError(f"{place}: the chunk is absent or fails its checksum")
    if compress:
        try:
            data = Blosc().decode(data, np.empty(size, np.uint8))
        except RuntimeError:
            raise GarbledError(f"{place}: the chunk cannot be decompressed") from None
    return data.view(kind).reshape(shape).astype(dtype, copy=False)


def write_array(place: Place, values: Array, dimensions: Sequence[str], fence: Fence | None = None) -> Node:
    """Write an array as one chunk, its metadata last."""
    node = array_node(values.shape, values.dtype.name, dimensions)
    write_chunk(place, 0, values, fence=fence)
    write_node(place, node, fence=fence)
    return node


def _checksum(data: Array) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(4, "little")
