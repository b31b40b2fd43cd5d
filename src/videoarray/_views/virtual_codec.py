"""The Zarr codec of a virtual store. zarr hands it each selection, and it reads that from the video."""

import asyncio
import re
from concurrent.futures import Future, ThreadPoolExecutor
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
from videoarray._views.virtual_store import CODEC, FORMAT_VERSION, CodecConfiguration

MOST_OPEN = 16  # readers
_CHUNK_PATH = re.compile(r"^(.*?)/?c[./](\d+)(?:[./]0)+$")  # the array's path, and the chunk's number in time

_reader_futures: dict[str, Future[Reader]] = {}  # oldest first; all arrays of one store use the same
after_fork(_reader_futures.clear)


@cache
def _threads() -> ThreadPoolExecutor:
    """The threads that open and read videos. zarr's own won't do: loading an index waits for those."""
    return ThreadPoolExecutor(all_cores(), "videoarray-zarr")


after_fork(_threads.cache_clear)


def frames_codec(configuration: dict[str, Any]) -> "FramesCodec":
    """Rebuild a `FramesCodec`. Pickles name this function."""
    return FramesCodec(configuration)


@dataclass(frozen=True)
class FramesCodec(ArrayBytesCodec, ArrayBytesCodecPartialDecodeMixin, ArrayBytesCodecPartialEncodeMixin):
    """A read-only codec whose stored chunks hold just the number of their first frame.

    The pixels come from the video that `configuration` names.
    """

    configuration: dict[str, Any] = field(hash=False)
    # For each read that is under way: a future that is done when it ends, and its chunk's first frame.
    _under_way: dict[Any, int] = field(default_factory=dict, compare=False, repr=False)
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
        """Read a selection within one chunk from the video. zarr calls this for each chunk that it needs."""
        array_path, chunk_number = _CHUNK_PATH.findall(byte_getter.path)[0]
        chunk_frames = chunk_spec.shape[0]
        first_frame = int(chunk_number) * chunk_frames
        loop = asyncio.get_running_loop()
        finished = loop.create_future()
        self._under_way[finished] = first_frame
        try:
            stored = await byte_getter.get(chunk_spec.prototype)
            if stored is None or stored.to_bytes() != b"%d" % first_frame:
                raise VideoError(f"the chunk {byte_getter.path} is absent or garbled. Write the store again.")
            reader = await self._reader(Place.parse(byte_getter.store, {}), array_path)
            if reader.frame_shape != tuple(chunk_spec.shape[1:]):
                raise VideoError("the store's shape is not that of its video. Write the store again.")
            await self._wait_for_earlier_chunks(reader, first_frame, chunk_frames)
            frames = await loop.run_in_executor(
                _threads(), _read_chunk, reader, first_frame, chunk_frames, selection
            )
            return chunk_spec.prototype.nd_buffer.from_numpy_array(frames)
        finally:
            del self._under_way[finished]
            finished.set_result(None)

    async def _wait_for_earlier_chunks(self, reader: Reader, first_frame: int, chunk_frames: int) -> None:
        """Wait for any reads of earlier chunks of the same GOP, so as to go on with their decoder."""
        keyframes = reader.safe_keyframes
        keyframe = keyframes[keyframes.searchsorted(first_frame, "right") - 1]
        loop = asyncio.get_running_loop()
        for other_finished, other_first_frame in list(self._under_way.items()):
            is_earlier_in_gop = keyframe - chunk_frames < other_first_frame < first_frame
            if is_earlier_in_gop and other_finished.get_loop() is loop:
                await asyncio.shield(other_finished)

    async def _reader(self, store: Place, array_path: str) -> Reader:
        """Return the reader of the store's video. It is opened once, however many chunks ask at a time."""
        if not array_path:
            raise VideoError(
                "open the whole store and take its array 'frames', since the index lies beside that."
            )
        group_path, _, _ = array_path.rpartition("/")
        group = store / group_path
        allowed = allowed_sources()
        folder = folder_of(group)
        folder_key = (folder.url, folder.options_token) if folder else None
        key = token_of(self.configuration, folder_key, allowed)
        future = _reader_futures.get(key)
        if future is None:
            configuration = CodecConfiguration.from_json(self.configuration)
            future = _threads().submit(_open_reader, configuration, group, folder, allowed)
            _reader_futures[key] = future
            for old_key in list(_reader_futures)[:-MOST_OPEN]:
                _reader_futures.pop(old_key, None)
        try:
            reader = await asyncio.shield(asyncio.wrap_future(future))
        except Exception:
            _reader_futures.pop(key, None)  # so that the next read tries again
            raise
        inputs.note_use(reader)
        return reader

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> NoReturn:
        raise VideoError("this array needs a codec pipeline that decodes in part, as zarr's own does.")

    async def _encode_single(self, *arguments: Any) -> NoReturn:
        raise PermissionError(
            "this array is a video file, and cannot be written to. For a copy with xarray, call "
            "drop_encoding() first."
        )

    _encode_partial_single = _encode_single  # type: ignore[assignment]


def _open_reader(
    configuration: CodecConfiguration, group: Place, folder: Place | None, allowed: tuple[str, ...]
) -> Reader:
    """Open the files that a codec's configuration names, with the indexes that are saved in `group`."""
    stream_number = configuration.stream
    pixels = Pixels(*configuration.pixels)
    streams = []
    for segment, (name, relative_path) in enumerate(configuration.sources):
        place = resolve(name, relative_path, folder, allowed)
        streams.append(_open_stream(place, group / f"{INDEXES}/{segment}", stream_number, pixels.format))
    lengths = [len(stream.index) for stream in streams]
    return Reader(
        streams=streams,
        starts=np.cumsum([0, *lengths])[:-1].tolist(),
        stream_number=stream_number,
        pixels=pixels,
        errors=configuration.errors,
        cache=None,
        token=token_of([stream.token for stream in streams], configuration.pixels, configuration.errors),
        name=streams[0].source.place.basename,
    )


def _open_stream(place: Place, index_place: Place, stream_number: int | None, format: str | None) -> Stream:
    """Open one file with its saved index. Raise unless it is the file that was indexed, or a copy of that."""
    try:
        source = Source.open(place)
    except FileNotFoundError:  # which zarr may take for an absent chunk
        raise _missing_video_error(place) from None
    saved = saved_index.load(index_place, saved_index.metadata_at(index_place), source, stream_number)
    if not saved or not _is_index_of(saved, source):
        raise VideoError(
            f"{place} is not the video that the store was made from, or its index is garbled. Write the "
            f"store again."
        )
    is_up_to_date = saved.scanner_version >= saved_index.SAME_FRAMES_SINCE
    index = saved.index if is_up_to_date else scan(source, stream_number)
    return Stream(replace(source, checksums=saved.checksums), alpha.index_for(index, format))


def _is_index_of(saved: saved_index.SavedIndex, source: Source) -> bool:
    """True if the index was made from this very file, or has checksums of all of it that the file passes."""
    if saved.is_of_this_file:
        return True
    return saved.checksums.is_whole and copies.has_checksums(source, saved.checksums.spans)


def _read_chunk(
    reader: Reader, first_frame: int, chunk_frames: int, selection: tuple[Any, ...]
) -> NDArray[Any]:
    """Read ``chunk[selection]``, as NumPy would give it, for the chunk that begins at `first_frame`."""
    whole_video = Selection.whole((len(reader.frames), *reader.frame_shape))
    chunk = replace(whole_video, frames=reader.frames[first_frame : first_frame + chunk_frames])
    time_key, *pixel_key = selection
    if getattr(time_key, "dtype", None) == np.bool_:  # the last chunk may have fewer frames than its mask
        time_key = np.flatnonzero(time_key)
    to_read, remaining_key = chunk.narrowed((time_key, *pixel_key))
    try:
        array = arrays.select(reader, to_read)
    except FileNotFoundError as error:
        raise _missing_video_error(error.filename or reader.name) from None
    return np.asarray(array if remaining_key is None else array[remaining_key])


def _missing_video_error(video: object) -> VideoError:
    return VideoError(f"the store's video {video} is missing. Put it back, or write the store again.")
