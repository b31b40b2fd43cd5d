"""Zarr groups and arrays, one whole file at a time.

zarr makes and parses the metadata and the chunks, in a store in memory, and `files` moves the bytes. That
keeps each file to one request, lets a write go through a fence, and tells an absent chunk from one of zeros.

`encode_direct` and `read_direct` do without zarr for the index and for cached frames, where its cost would be
most of a warm read. benchmarks/costs.py measures that. zarr reads all that they write.
"""

import contextlib
import json
import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import google_crc32c
import numpy as np
from numcodecs import Blosc
from numpy.typing import NDArray

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._model.pieces import BYTES, TEXT, numpy_dtype

if TYPE_CHECKING:
    import zarr

Array = NDArray[Any]
Node = dict[str, Any]  # the metadata of a group or an array, or a part of it
Put = Callable[[Place, bytes], object]

METADATA = "zarr.json"


class GarbledError(ValueError):
    """A stored file is absent or does not hold what was written."""


def _zarr() -> Any:
    """It takes long to import, and opening a video by its saved index does not need it."""
    import zarr.buffer
    import zarr.codecs
    import zarr.storage

    return zarr


def read_node(place: Place) -> Node | None:
    """The metadata of a group or an array as plain JSON, or None if there is none."""
    if (text := files.get(place / METADATA)) is None:
        return None
    try:
        node = json.loads(text)
    except (ValueError, RecursionError):
        node = None
    if not isinstance(node, dict) or not isinstance(node.setdefault("attributes", {}), dict):
        raise GarbledError(f"{place}: its metadata is not valid")
    return node


def read_group(place: Place) -> "zarr.Group | None":
    """A group without its chunks, or None if its metadata is absent or garbled."""
    with contextlib.suppress(ValueError, TypeError, KeyError, AssertionError):
        if (node := read_node(place)) is not None:
            group: zarr.Group = _zarr().Group(
                _zarr().AsyncGroup.from_dict(_zarr().storage.StorePath(_zarr().storage.MemoryStore()), node)
            )
            return group
    return None


def own_attributes(node: Node | None) -> Node:
    """What this library wrote in a group's metadata."""
    found = (node or {}).get("attributes", {}).get("videoarray")
    with contextlib.suppress(ValueError, RecursionError):
        found = json.loads(found) if isinstance(found, str) else found
    return found if isinstance(found, dict) else {}


def record_of(group: "zarr.Group | None") -> Node:
    return {} if group is None else own_attributes({"attributes": group.attrs.asdict()})


def read_record(place: Place) -> Node:
    """What this library wrote in the metadata of the group at a place; nothing if that is garbled."""
    return record_of(read_group(place))


def write_node(place: Place, node: Node, put: Put | None = None) -> object:
    return (put or files.put)(place / METADATA, json.dumps(node).encode())


def group_node(attributes: Node, members: Node | None = None) -> Node:
    """A group's metadata. That of its `members` is repeated in it, as `xarray.open_zarr` expects."""
    held: dict[str, Any] = {}
    _zarr().create_group(held, attributes=attributes, zarr_format=3)
    node: Node = json.loads(held[METADATA].to_bytes())
    if members is not None:  # `zarr.consolidate_metadata` would warn that the specification lacks this
        node["consolidated_metadata"] = {"kind": "inline", "must_understand": False, "metadata": members}
    return node


def array_node(
    shape: Sequence[int],
    dtype: str,
    dimensions: Sequence[str],
    separator: str,
    chunk_rows: int = 0,
    *,
    compress: bool = True,
) -> Node:
    """An array that is chunked along its first axis only, with a checksum on every chunk."""
    node: Node = json.loads(_metadata(tuple(shape), dtype, chunk_rows, separator, compress))
    return node | {"dimension_names": list(dimensions)}


@lru_cache(maxsize=256)
def _metadata(shape: tuple[int, ...], dtype: str, chunk_rows: int, separator: str, compress: bool) -> bytes:
    held: dict[str, Any] = {}
    blosc = [_zarr().codecs.BloscCodec(cname="lz4", clevel=5, shuffle="shuffle")] * compress
    _zarr().create_array(
        held,
        shape=shape,
        dtype=str if dtype in (TEXT, BYTES) else dtype,
        chunks=tuple(max(1, size) for size in (chunk_rows or shape[0], *shape[1:])),
        compressors=[*blosc, _zarr().codecs.Crc32cCodec()],
        chunk_key_encoding={"name": "default", "separator": "/" if separator == "/" else "."},
        zarr_format=3,
    )
    node = json.loads(held[METADATA].to_bytes())
    if dtype == BYTES:  # zarr would warn that only an extension of its specification has this type
        node["data_type"], node["codecs"][0]["name"] = BYTES, "vlen-bytes"
    return json.dumps(node).encode()


def separator_for(place: Place) -> str:
    """Flat keys spare a folder for each chunk, but some Stores know only slashes."""
    return "/" if place.store else "."


def separator_of(node: Node) -> str:
    return "/" if node["chunk_key_encoding"]["configuration"]["separator"] == "/" else "."


def chunk_name(number: int, ndim: int, separator: str) -> str:
    return separator.join(["c", str(number), *"0" * (ndim - 1)])


def _one_chunk(held: dict[str, Any], shape: Sequence[int], dtype: str) -> Any:
    """An array in memory with the library's own codecs, so that a store cannot name one that runs code."""
    node = json.loads(_metadata(tuple(shape), dtype, 0, ".", True))
    return (
        _zarr()
        .Array.from_dict(_zarr().storage.StorePath(_zarr().storage.MemoryStore(held)), node)
        .with_config({"write_empty_chunks": True})
    )


def encode(rows: Array, dtype: str) -> bytes:
    """The bytes of one chunk."""
    held: dict[str, Any] = {}
    _one_chunk(held, rows.shape, dtype)[...] = rows.astype(np.dtypes.StringDType()) if dtype == TEXT else rows
    return bytes(held[chunk_name(0, rows.ndim, ".")].to_bytes())


def decode(data: bytes | None, shape: Sequence[int], dtype: str, where: object) -> Array:
    """The rows of one chunk, or GarbledError."""
    if not data:
        raise GarbledError(f"{where}: no such chunk")
    held = {chunk_name(0, len(shape), "."): _zarr().buffer.default_buffer_prototype().buffer.from_bytes(data)}
    try:
        return np.asarray(_one_chunk(held, shape, dtype)[...], numpy_dtype(dtype))
    except (ValueError, RuntimeError, TypeError):
        raise GarbledError(f"{where}: the chunk fails its checksum") from None


def read_chunk(array: Place, number: int, shape: Sequence[int], dtype: str, separator: str) -> Array:
    if 0 in shape:
        return np.empty(shape, numpy_dtype(dtype))
    return decode(files.get(place := array / chunk_name(number, len(shape), separator)), shape, dtype, place)


def write_array(place: Place, node: Node, chunks: Iterable[Array], put: Put | None = None) -> None:
    """Write an array, its metadata last. A Store gets that first, since some take no chunk without it."""
    if place.store:
        write_node(place, node, put)
    for number, rows in enumerate(chunks):
        if rows.size:
            (put or files.put)(
                place / chunk_name(number, rows.ndim, separator_of(node)), encode(rows, node["data_type"])
            )
    if not place.store:
        write_node(place, node, put)


def encode_direct(rows: Array) -> tuple[memoryview, bytes]:
    """The two parts of an uncompressed chunk."""
    data = np.ascontiguousarray(rows, rows.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
    return data.data, _checksum(data)


def read_direct(place: Place, shape: Sequence[int], dtype: str, *, compressed: bool) -> Array:
    """A chunk of numbers as a writable array, or GarbledError."""
    kind = np.dtype(dtype).newbyteorder("<")
    if not (size := math.prod(shape) * kind.itemsize):
        return np.empty(shape, dtype)
    try:
        fetched = None if place.local else bytearray(files.get(place) or b"")
        stored = np.fromfile(place.url, np.uint8) if fetched is None else np.frombuffer(fetched, np.uint8)
    except (FileNotFoundError, NotADirectoryError):
        raise GarbledError(f"{place}: no such chunk") from None
    data = stored[:-4]
    claimed = int.from_bytes(data[4:8].tobytes(), "little") if compressed else data.size
    if claimed != size or _checksum(data) != stored[-4:].tobytes():
        raise GarbledError(f"{place}: the chunk is absent or fails its checksum")
    if compressed:
        try:
            data = Blosc().decode(data, np.empty(size, np.uint8))
        except RuntimeError:
            raise GarbledError(f"{place}: the chunk cannot be decompressed") from None
    return data.view(kind).reshape(shape).astype(dtype, copy=False)


def _checksum(data: Array) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(4, "little")
