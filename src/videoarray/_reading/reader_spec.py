"""Send a reader to a worker with only the part of its index that the task needs."""

from dataclasses import astuple
from functools import lru_cache
from typing import Any

from videoarray._decoding.stream import Stream
from videoarray._io.image_files import ImageFiles
from videoarray._io.place import Place
from videoarray._io.source import Source
from videoarray._io.zarr_stores import can_be_sent
from videoarray._model.identity import Checksums, Content
from videoarray._model.index import Header, Index, pack, unpack
from videoarray._model.lazy import cached_property
from videoarray._model.options import Pixels
from videoarray._reading.frame_reader import Reader
from videoarray._stores.frame_cache import FrameCache

Plain = dict[str, Any]  # pickles hold these, so their keys never change

SLACK_BYTES = 2**18  # a demuxer reads a little past the last packet


class ReaderSpec:
    """Stands for a reader in a task. It pickles as plain data for the frames from `first` to `last`.

    That data is unpacked only where frames are read, so a scheduler merely passes it on.
    """

    def __init__(self, reader: Reader | Plain, first: int = 0, last: int = 0) -> None:
        self._reader = reader
        self._first = first
        self._last = last

    @cached_property
    def reader(self) -> Reader:
        """The reader, which is rebuilt on first use if this spec was unpickled."""
        return self._reader if isinstance(self._reader, Reader) else _reader_from_plain(self._reader)

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self._reader, Reader):
            plain = _plain_reader(self._reader, self._first, self._last)
        else:
            plain = self._reader
        return ReaderSpec, (plain, self._first, self._last)

    def __dask_tokenize__(self) -> tuple[str, int, int]:
        token = self._reader.token if isinstance(self._reader, Reader) else self._reader["token"]
        return token, self._first, self._last


def _plain_reader(reader: Reader, first: int, last: int) -> Plain:
    """Describe a reader as plain data, with only what the frames from `first` through `last` need."""
    segments = range(reader.segment_of(first), reader.segment_of(last) + 1)
    streams = [
        _plain_stream_for(reader.streams[segment], reader.starts[segment], first, last)
        for segment in segments
    ]
    cache = None
    if reader.cache and can_be_sent(reader.cache.place.store):  # else another process could not reach it
        cache = reader.cache.plain()
    return {
        "streams": streams,
        "stream": reader.stream_number,
        "pixels": astuple(reader.pixels),
        "errors": reader.errors,
        "cache": cache,
        "token": reader.token,
        "name": reader.name,
        "length": reader.length,
    }


def _plain_stream_for(stream: Stream, start: int, first: int, last: int) -> Plain:
    """Describe as plain data the GOPs of a stream that hold the video's frames from `first` through `last`.

    One GOP before them is included, in case their keyframe proves unsafe. `start` is the video's number for
    the stream's first frame.
    """
    first_in_stream = max(0, first - start)
    last_in_stream = min(last - start, len(stream.index) - 1)
    frame_in_earlier_gop = max(0, stream.keyframe_for(first_in_stream) - 1)
    first_key = stream.key_for(frame_in_earlier_gop)
    return _plain_stream(stream, start, first_key, stream.stop_frame(last_in_stream))


@lru_cache(maxsize=16)  # the parts of a split GOP share one
def _plain_stream(stream: Stream, start: int, first_key: int, stop_frame: int) -> Plain:
    """Describe a stream as plain data, with its index cut to the GOPs from `first_key` up to `stop_frame`."""
    source = stream.source
    index = stream.index
    spans, is_whole = source.checksums
    skipped_frames = int(index.keyframes[first_key])
    if skipped_frames or stop_frame < len(index):
        stop_key = int(index.keyframes.searchsorted(stop_frame))
        index = index.part(first_key, stop_key)
        if is_whole and index.packet_positions.min() >= 0:
            spans = _spans_read_for(index, source.checksums)

    first_frame = stream.first_frame + skipped_frames
    files: Any = False
    if isinstance(source, ImageFiles):
        files = source.plain(first_frame, first_frame + len(index))
    return {
        "place": source.place.plain(),
        "content": tuple(source.content),
        "checksums": (spans, is_whole),
        "files": files,
        "header": vars(index.header),
        "index": pack(index),
        "first_frame": first_frame,
        "start": start + skipped_frames,
    }


def _spans_read_for(index: Index, checksums: Checksums) -> tuple[Any, ...]:
    """The checksums that cover what decoding a part of an index reads: the file's start, and its packets."""
    file_start_spans = checksums.within(0, sum(index.header.primer))
    start_byte = int(index.packet_positions.min())
    stop_byte = int((index.packet_positions + index.packet_sizes).max())
    packet_spans = checksums.within(start_byte, stop_byte + SLACK_BYTES)
    return tuple(sorted({*file_start_spans, *packet_spans}))


def _source_from_plain(plain_stream: Plain) -> Source:
    place = Place(*plain_stream["place"])
    content = Content(*plain_stream["content"])
    checksums = Checksums(*plain_stream["checksums"])
    if not plain_stream["files"]:
        return Source(place, content, checksums, was_sent=True)
    plain_files, stamps, first = plain_stream["files"]
    files = [Place(*file) for file in plain_files]
    return ImageFiles(place, content, checksums, was_sent=True, files=files, stamps=stamps, first=first)


def _stream_from_plain(plain_stream: Plain) -> Stream:
    source = _source_from_plain(plain_stream)
    index = unpack(Header(**plain_stream["header"]), plain_stream["index"])
    return Stream(source, index, plain_stream["first_frame"])


def _reader_from_plain(plain: Plain) -> Reader:
    return Reader(
        streams=[_stream_from_plain(plain_stream) for plain_stream in plain["streams"]],
        starts=[plain_stream["start"] for plain_stream in plain["streams"]],
        stream_number=plain["stream"],
        pixels=Pixels(*plain["pixels"]),
        errors=plain["errors"],
        cache=FrameCache.from_plain(*plain["cache"]) if plain["cache"] else None,
        token=plain["token"],
        name=plain["name"],
        length=plain["length"],
    )
