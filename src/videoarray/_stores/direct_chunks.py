"""The chunks of the index and of cached frames, without zarr, whose cost would double a warm read.

docs/formats.md has the figures. zarr reads all that is written here.
"""

import math
from collections.abc import Sequence

import google_crc32c
import numpy as np
from numcodecs import Blosc

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._stores.zarr_files import Array, GarbledError


def encoded(rows: Array) -> tuple[memoryview, bytes]:
    """The two parts of an uncompressed chunk."""
    data = np.ascontiguousarray(rows, rows.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
    return data.data, _checksum(data)


def read_chunk(place: Place, shape: Sequence[int], dtype: str, *, compressed: bool) -> Array:
    """A writable array, or GarbledError."""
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
