"""The Zarr codec of a virtual store. zarr hands it each selection, and it reads that from the video."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray
from zarr.abc.codec import (
    ArrayBytesCodec,
    ArrayBytesCodecPartialDecodeMixin,
    ArrayBytesCodecPartialEncodeMixin,
)

from videoarray._decoding import alpha
from videoarray._decoding.stream import Stream
from videoarray._io.place import Place
from videoarray._io.source import Source
from videoarray._model.errors import VideoError
from videoarray._model.identity import token_of
from videoarray._model.options import Pixels
from videoarray._planning.selecting import Selection
from videoarray._reading import arrays, inputs
from videoarray._reading.frame_reader import Reader
from videoarray._runtime.forking import after_fork
from videoarray._runtime.limits import all_cores
from videoarray._scanning.scan import scan
from videoarray._stores import copies, saved_index
from videoarray._stores.frame_cache import INDEXES
from videoarray._views.virtual_sources import allowed_sources, folder_of, resolve
from videoarray._views.virtual_store import CODEC, FORMAT_VERSION

MOST_OPEN = 16

_opening: dict[str, Any] = {}  # futures of readers, shared by all arrays of one store
after_fork(_opening.clear)


@cache
def _threads() -> ThreadPoolExecutor:
    """Not zarr's own, which these threads wait for when they load the index."""
    return ThreadPoolExecutor(all_cores(), "videoarray-zarr")


after_fork(_threads.cache_clear)


def frames_codec(configuration: dict[str, Any]) -> "FramesCodec":
    return FramesCodec(configuration)


@dataclass(frozen=True)
class FramesCodec(ArrayBytesCodec, ArrayBytesCodecPartialDecodeMixin, ArrayBytesCodecPartialEncodeMixin):
    """Each chunk holds just the number of its first frame."""

    configuration: dict[str, Any] = field(hash=False)
    _under_way: dict[Any, int] = field(
        default_factory=dict, compare=False, repr=False
    )  # reads, and their chunks
    is_fixed_size = False

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        if data["configuration"].get("format_version") != FORMAT_VERSION:
            raise VideoError("this store was written by a newer videoarray. Upgrade it.")
        return cls(data["configuration"])

    def to_dict(self) -> dict[str, Any]:
        return {"name": CODEC, "configuration": self.configuration}

    def __reduce__(self) -> tuple[Any, ...]:
        return frames_codec, (self.configuration,)

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError

    async def _decode_partial_single(self, byte_getter: Any, selection: Any, chunk_spec: Any) -> Any:
        loop, done = asyncio.get_running_loop(), asyncio.get_running_loop().create_future()
        array, number = re.findall(r"^(.*?)/?c[./](\d+)(?:[./]0)+$", byte_getter.path)[0]
        self._under_way[done] = first = int(number) * chunk_spec.shape[0]
        try:
            stored = await byte_getter.get(chunk_spec.prototype)
            if stored is None or stored.to_bytes() != b"%d" % first:
                raise VideoError(f"the chunk {byte_getter.path} is absent or garbled. Write the store again.")
            reader = await self._reader(Place.parse(byte_getter.store, {}), array)
            if reader.frame_shape != tuple(chunk_spec.shape[1:]):
                raise VideoError("the store's shape is not that of its video. Write the store again.")
            # A chunk that begins inside a GOP goes on with the decoder of the chunk before.
            keyframe = reader.safe_keyframes[reader.safe_keyframes.searchsorted(first, "right") - 1]
            for other, start in list(self._under_way.items()):
                if keyframe - chunk_spec.shape[0] < start < first and other.get_loop() is loop:
                    await asyncio.shield(other)
            frames = await loop.run_in_executor(
                _threads(), _read, reader, first, chunk_spec.shape[0], selection
            )
            return chunk_spec.prototype.nd_buffer.from_numpy_array(frames)
        finally:
            del self._under_way[done]
            done.set_result(None)

    async def _reader(self, store: Place, array: str) -> Reader:
        if not array:
            raise VideoError(
                "open the whole store and take its array 'frames', since the index lies beside that."
            )
        group, allowed = store / array.rpartition("/")[0], allowed_sources()
        folder = folder_of(group)
        key = token_of(self.configuration, folder and (folder.url, folder.options_token), allowed)
        if (opening := _opening.get(key)) is None:
            opening = _opening[key] = _threads().submit(_open, self.configuration, group, folder, allowed)
            for old in list(_opening)[:-MOST_OPEN]:
                _opening.pop(old, None)
        try:
            reader: Reader = await asyncio.shield(asyncio.wrap_future(opening))
        except Exception:
            _opening.pop(key, None)
            raise
        inputs.note(reader)
        return reader

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> NoReturn:
        raise VideoError("this array needs a codec pipeline that decodes in part, as zarr's own does.")

    async def _encode_single(self, *arguments: Any) -> NoReturn:
        raise PermissionError(
            "this array is a video file, and cannot be written to. For a copy with xarray, call "
            "drop_encoding() first."
        )

    _encode_partial_single = _encode_single  # type: ignore[assignment]


def _open(
    configuration: dict[str, Any], group: Place, folder: Place | None, allowed: tuple[str, ...]
) -> Reader:
    number, pixels, errors = configuration["options"]
    streams = []
    for at, (name, relative) in enumerate(configuration["sources"]):
        place, home = resolve(name, relative, folder, allowed), group / f"{INDEXES}/{at}"
        try:
            source = Source.open(place)
        except FileNotFoundError:  # which zarr may take for an absent chunk
            raise _missing(place) from None
        saved = saved_index.load(home, saved_index.node_at(home), source, number)
        if not (
            saved
            and (
                saved.is_own
                or (saved.checksums.is_whole and copies.has_checksums(source, saved.checksums.spans))
            )
        ):
            raise VideoError(
                f"{place} is not the video that the store was made from, or its index is garbled. Write the "
                f"store again."
            )
        index = (
            saved.index if saved.scanner_version >= saved_index.SAME_FRAMES_SINCE else scan(source, number)
        )
        streams.append(Stream(replace(source, checksums=saved.checksums), alpha.index_for(index, pixels[0])))
    starts = np.cumsum([0, *(len(stream.index) for stream in streams)])[:-1].tolist()
    token = token_of([stream.token for stream in streams], pixels, errors)
    return Reader(
        streams, starts, number, Pixels(*pixels), errors, None, token, streams[0].source.place.basename
    )


def _read(reader: Reader, first: int, length: int, selection: tuple[Any, ...]) -> NDArray[Any]:
    """``chunk[selection]``, as NumPy would give it."""
    time, whole = selection[0], Selection.whole((len(reader.frames), *reader.frame_shape))
    chunk = replace(whole, frames=reader.frames[first : first + length])
    time = np.flatnonzero(time) if getattr(time, "dtype", None) == np.bool_ else time
    chosen, rest = chunk.narrowed((time, *selection[1:]))
    try:
        array = arrays.select(reader, chosen)
    except FileNotFoundError as error:
        raise _missing(error.filename or reader.name) from None
    return np.asarray(array if rest is None else array[rest])


def _missing(video: object) -> VideoError:
    return VideoError(f"the store's video {video} is missing. Put it back, or write the store again.")
