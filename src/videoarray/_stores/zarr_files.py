"""Read and write Zarr groups and arrays, one whole file at a time.

zarr makes and parses the metadata and the chunks, in a store in memory, and `files` moves the bytes. That
keeps each file to one request, lets a write go through a fence, and tells an absent chunk from one of zeros.

`encode_direct` and `read_direct` do without zarr for the index and for cached frames, where its cost would be
most of a warm read. benchmarks/costs.py measures that. zarr reads all that they write.
"""

import contextlib
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

import google_crc32c
import numpy as np
from numcodecs import Blosc
from numpy.typing import NDArray

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._model.entries import JsonObject
from videoarray._model.pieces import BYTES, TEXT, numpy_dtype

if TYPE_CHECKING:
    import zarr

Put = Callable[[Place, bytes], object]  # writes one file, as `files.put` and `files.create` do

METADATA = "zarr.json"
CHECKSUM_BYTES = 4  # the CRC-32C at the end of each chunk


class GarbledError(ValueError):
    """A stored file is absent or does not hold what was written."""


@dataclass(frozen=True)
class Metadata:
    """The file zarr.json of a group or an array.

    Other programs write such files too, so the whole `document` is kept, and what they added is written back
    unchanged. A property raises KeyError or TypeError if the document lacks its field.
    """

    document: JsonObject

    @classmethod
    def read(cls, place: Place) -> Self | None:
        """The metadata of the group or array at `place`: None if it is absent, GarbledError if invalid."""
        text = files.get(place / METADATA)
        if text is None:
            return None
        try:
            document = json.loads(text)
        except (ValueError, RecursionError):
            document = None
        if isinstance(document, dict):
            document.setdefault("attributes", {})
            if isinstance(document["attributes"], dict):
                return cls(document)
        raise GarbledError(f"{place}: its metadata is not valid")

    def write(self, place: Place, put: Put | None = None) -> object:
        """Write this as the metadata of the group or array at `place`, and return what `put` returns."""
        put = put or files.put
        return put(place / METADATA, json.dumps(self.document).encode())

    @property
    def is_array(self) -> bool:
        return self.document.get("node_type") == "array"

    @property
    def attributes(self) -> JsonObject:
        attributes: JsonObject = self.document.get("attributes", {})
        return attributes

    @property
    def record(self) -> JsonObject:
        """The attribute ``videoarray``, where this library keeps its data. Empty if absent or garbled."""
        return _record_in(self.attributes)

    def with_attributes(self, attributes: JsonObject) -> Self:
        return self._with_field("attributes", attributes)

    def _with_field(self, key: str, value: Any) -> Self:
        return replace(self, document=self.document | {key: value})


@dataclass(frozen=True)
class ArrayMetadata(Metadata):
    """The metadata of a Zarr array."""

    @classmethod
    def new(
        cls,
        shape: Sequence[int],
        dtype: str,
        dimensions: Sequence[str],
        separator: str,
        chunk_rows: int = 0,
        *,
        compress: bool = True,
    ) -> Self:
        """Describe an array that is chunked along its first axis only, with a checksum on every chunk.

        With `chunk_rows` of 0, the whole array is one chunk.
        """
        document = json.loads(_array_json(tuple(shape), dtype, chunk_rows, separator, compress))
        return cls(document | {"dimension_names": list(dimensions)})

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.document["shape"])

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return tuple(self.document["chunk_grid"]["configuration"]["chunk_shape"])

    @property
    def data_type(self) -> str:
        data_type: str = self.document["data_type"]
        return data_type

    @property
    def fill_value(self) -> Any:
        return self.document["fill_value"]

    @property
    def dimension_names(self) -> list[str]:
        """The name of each axis. It is empty if the array has no names."""
        return list(self.document.get("dimension_names") or ())

    @property
    def separator(self) -> str:
        """The character between the parts of a chunk's name, as in ``c/3/0`` or ``c.3.0``."""
        separator = self.document["chunk_key_encoding"]["configuration"]["separator"]
        return "/" if separator == "/" else "."

    def with_shape(self, shape: Sequence[int]) -> Self:
        return self._with_field("shape", list(shape))

    def with_dimension_names(self, names: Sequence[str]) -> Self:
        return self._with_field("dimension_names", list(names))

    def with_only_codec(self, name: str, configuration: JsonObject) -> Self:
        return self._with_field("codecs", [{"name": name, "configuration": configuration}])


@dataclass(frozen=True)
class GroupMetadata(Metadata):
    """The metadata of a Zarr group. It may repeat that of its members, which Zarr calls consolidated."""

    @classmethod
    def new(cls, attributes: JsonObject, members: Mapping[str, Metadata] | None = None) -> Self:
        """Describe a group. The metadata of its `members` is repeated, as `xarray.open_zarr` expects."""
        memory_store: dict[str, Any] = {}
        _zarr().create_group(memory_store, attributes=attributes, zarr_format=3)
        document = json.loads(memory_store[METADATA].to_bytes())
        if members is not None:  # `zarr.consolidate_metadata` would warn that the specification lacks this
            document["consolidated_metadata"] = {
                "kind": "inline",
                "must_understand": False,
                "metadata": {path: member.document for path, member in members.items()},
            }
        return cls(document)

    @property
    def members(self) -> dict[str, Metadata]:
        """The consolidated metadata of the arrays and groups within this group, by their paths."""
        return {path: Metadata(document) for path, document in self._member_documents().items()}

    def member_array(self, path: str) -> ArrayMetadata | None:
        """The consolidated metadata of one array within this group, or None if it is not listed."""
        documents = self._member_documents()
        if path not in documents or not documents[path]:
            return None
        return ArrayMetadata(documents[path])

    def _member_documents(self) -> dict[str, JsonObject]:
        consolidated = self.document.get("consolidated_metadata") or {}
        if "metadata" not in consolidated:
            return {}
        documents: dict[str, JsonObject] = consolidated["metadata"]
        return documents


def _zarr() -> Any:
    """Import zarr on first use. That takes long, and opening a video by its saved index does not need it."""
    import zarr.buffer
    import zarr.codecs
    import zarr.storage

    return zarr


def read_group(place: Place) -> "zarr.Group | None":
    """The group at `place` as zarr parses it, without its chunks. None if it is absent or garbled."""
    with contextlib.suppress(ValueError, TypeError, KeyError, AssertionError):
        metadata = GroupMetadata.read(place)
        if metadata is not None:
            empty_store = _zarr().storage.StorePath(_zarr().storage.MemoryStore())
            group: zarr.Group = _zarr().Group(_zarr().AsyncGroup.from_dict(empty_store, metadata.document))
            return group
    return None


def read_record(place: Place) -> JsonObject:
    """The attribute ``videoarray`` of the group at `place`. Empty unless zarr finds a valid group there."""
    group = read_group(place)
    if group is None:
        return {}
    return _record_in(group.attrs.asdict())


def _record_in(attributes: JsonObject) -> JsonObject:
    """Parse the attribute ``videoarray``, which is stored either as an object or as the JSON text of one."""
    record = attributes.get("videoarray")
    if isinstance(record, str):
        with contextlib.suppress(ValueError, RecursionError):
            record = json.loads(record)
    return record if isinstance(record, dict) else {}


@lru_cache(maxsize=256)
def _array_json(shape: tuple[int, ...], dtype: str, chunk_rows: int, separator: str, compress: bool) -> bytes:
    """Let zarr make the metadata of an array. It is cached as text, so that no caller can change it."""
    compressors = [_zarr().codecs.Crc32cCodec()]
    if compress:
        compressors.insert(0, _zarr().codecs.BloscCodec(cname="lz4", clevel=5, shuffle="shuffle"))
    chunk_shape = (chunk_rows or shape[0], *shape[1:])
    memory_store: dict[str, Any] = {}
    _zarr().create_array(
        memory_store,
        shape=shape,
        dtype=str if dtype in (TEXT, BYTES) else dtype,
        chunks=tuple(max(1, size) for size in chunk_shape),
        compressors=compressors,
        chunk_key_encoding={"name": "default", "separator": "/" if separator == "/" else "."},
        zarr_format=3,
    )
    document = json.loads(memory_store[METADATA].to_bytes())
    if dtype == BYTES:  # zarr would warn that only an extension of its specification has this type
        document["data_type"] = BYTES
        document["codecs"][0]["name"] = "vlen-bytes"
    return json.dumps(document).encode()


def separator_for(place: Place) -> str:
    """The separator for the chunk names of a new array at `place`.

    Dots spare a folder for each chunk, but some Zarr Stores know only slashes.
    """
    return "/" if place.store else "."


def chunk_name(number: int, ndim: int, separator: str) -> str:
    """The file name of a chunk of an array that is chunked along its first axis only, such as ``c.3.0.0``."""
    other_axes = ["0"] * (ndim - 1)
    return separator.join(["c", str(number), *other_axes])


def _single_chunk_array(memory_store: dict[str, Any], shape: Sequence[int], dtype: str) -> Any:
    """A zarr array of one chunk in memory, through which chunks are encoded and decoded.

    Its codecs are always this library's, so that a store cannot name one that runs code.
    """
    document = json.loads(_array_json(tuple(shape), dtype, 0, ".", True))
    store_path = _zarr().storage.StorePath(_zarr().storage.MemoryStore(memory_store))
    array = _zarr().Array.from_dict(store_path, document)
    return array.with_config({"write_empty_chunks": True})


def encode(rows: NDArray[Any], dtype: str) -> bytes:
    """Encode `rows` as one compressed chunk with a checksum."""
    if dtype == TEXT:
        rows = rows.astype(np.dtypes.StringDType())
    memory_store: dict[str, Any] = {}
    array = _single_chunk_array(memory_store, rows.shape, dtype)
    array[...] = rows
    return bytes(memory_store[chunk_name(0, rows.ndim, ".")].to_bytes())


def decode(data: bytes | None, shape: Sequence[int], dtype: str, where: object) -> NDArray[Any]:
    """Decode a chunk that `encode` made. If it is absent or damaged, a GarbledError names `where` it lay."""
    if not data:
        raise GarbledError(f"{where}: no such chunk")
    buffer = _zarr().buffer.default_buffer_prototype().buffer.from_bytes(data)
    memory_store = {chunk_name(0, len(shape), "."): buffer}
    try:
        array = _single_chunk_array(memory_store, shape, dtype)
        return np.asarray(array[...], numpy_dtype(dtype))
    except (ValueError, RuntimeError, TypeError):
        raise GarbledError(f"{where}: the chunk fails its checksum") from None


def read_chunk(array: Place, number: int, shape: Sequence[int], dtype: str, separator: str) -> NDArray[Any]:
    """Read and decode one chunk of an array. `shape` is that of the chunk."""
    if 0 in shape:
        return np.empty(shape, numpy_dtype(dtype))
    place = array / chunk_name(number, len(shape), separator)
    return decode(files.get(place), shape, dtype, place)


def write_array(
    place: Place, metadata: ArrayMetadata, chunks: Iterable[NDArray[Any]], put: Put | None = None
) -> None:
    """Write an array, its metadata last. A Zarr Store gets that first, as some take no chunk without it."""
    put = put or files.put
    if place.store:
        metadata.write(place, put)
    for number, rows in enumerate(chunks):
        if rows.size:
            put(place / chunk_name(number, rows.ndim, metadata.separator), encode(rows, metadata.data_type))
    if not place.store:
        metadata.write(place, put)


def encode_direct(rows: NDArray[Any]) -> tuple[memoryview, bytes]:
    """Encode `rows` as an uncompressed chunk, without zarr: its data, and the checksum that follows it."""
    little_endian = np.ascontiguousarray(rows, rows.dtype.newbyteorder("<"))
    data = little_endian.reshape(-1).view(np.uint8)
    return data.data, _checksum(data)


def read_direct(place: Place, shape: Sequence[int], dtype: str, *, compressed: bool) -> NDArray[Any]:
    """Read a chunk of numbers into a writable array, without zarr. GarbledError if absent or damaged."""
    stored_dtype = np.dtype(dtype).newbyteorder("<")
    expected_bytes = math.prod(shape) * stored_dtype.itemsize
    if not expected_bytes:
        return np.empty(shape, dtype)
    stored = _read_writable(place)
    data, checksum = stored[:-CHECKSUM_BYTES], stored[-CHECKSUM_BYTES:]
    decoded_bytes = _size_in_blosc_header(data) if compressed else data.size
    if decoded_bytes != expected_bytes or _checksum(data) != checksum.tobytes():
        raise GarbledError(f"{place}: the chunk is absent or fails its checksum")
    if compressed:
        try:
            data = Blosc().decode(data, np.empty(expected_bytes, np.uint8))
        except RuntimeError:
            raise GarbledError(f"{place}: the chunk cannot be decompressed") from None
    return data.view(stored_dtype).reshape(shape).astype(dtype, copy=False)


def _read_writable(place: Place) -> NDArray[Any]:
    """The bytes of a chunk's file, as an array that may be written to."""
    try:
        if place.local:
            return np.fromfile(place.url, np.uint8)
        return np.frombuffer(bytearray(files.get(place) or b""), np.uint8)
    except (FileNotFoundError, NotADirectoryError):
        raise GarbledError(f"{place}: no such chunk") from None


def _size_in_blosc_header(data: NDArray[Any]) -> int:
    """The number of bytes that Blosc's compressed `data` says that it holds."""
    return int.from_bytes(data[4:8].tobytes(), "little")


def _checksum(data: NDArray[Any]) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(CHECKSUM_BYTES, "little")
