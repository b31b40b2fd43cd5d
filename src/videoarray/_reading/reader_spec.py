"""Send a reader to a worker with only the part of its index that the task needs."""

from dataclasses import astuple
from functools import lru_cache
from typing import Any

from videoarray._decoding.stream import Stream
from videoarray._io.image_files import ImageFiles
from videoarray._io.place import Place
from videoarray._io.source import Source
from videoarray._io.zarr_stores import travels
from videoarray._model.identity import Checksums, Content
from videoarray._model.index import Header, pack, unpack
from videoarray._model.lazy import cached_property
from videoarray._model.options import Pixels
from videoarray._reading.frame_reader import Reader
from videoarray._stores.frame_cache import FrameCache

Plain = dict[str, Any]

SLACK_BYTES = 2**18  # a demuxer reads a little past the last packet


class ReaderSpec:
    """Stands for a reader in a task. It pickles as plain data for the frames from `first` to `last`.

    That data is unpacked only where frames are read, so a scheduler merely passes it on.
    """

    def __init__(self, reader: Reader | Plain, first: int = 0, last: int = 0) -> None:
        self._reader, self._first, self._last = reader, first, last

    @cached_property
    def reader(self) -> Reader:
        return self._reader if isinstance(self._reader, Reader) else _from_plain(self._reader)

    def __reduce__(self) -> tuple[Any, ...]:
        reader, span = self._reader, (self._first, self._last)
        return ReaderSpec, (_plain(reader, *span) if isinstance(reader, Reader) else reader, *span)

    def __dask_tokenize__(self) -> tuple[str, int, int]:
        token = self._reader.token if isinstance(self._reader, Reader) else self._reader["token"]
        return token, self._first, self._last


def _plain(reader: Reader, first: int, last: int) -> Plain:
    segments = range(reader.segment_of(first), reader.segment_of(last) + 1)
    return {
        "streams": [_needed(reader.streams[at], reader.starts[at], first, last) for at in segments],
        "stream": reader.stream_number,
        "pixels": astuple(reader.pixels),
        "errors": reader.errors,
        "cache": reader.cache.plain() if reader.cache and travels(reader.cache.place.store) else None,
        "token": reader.token,
        "name": reader.name,
        "length": reader.length,
    }


def _needed(stream: Stream, start: int, first: int, last: int) -> Plain:
    """The GOPs of these frames, and one before them in case of a surprise."""
    key = stream.key_for(max(0, stream.keyframe_for(max(0, first - start)) - 1))
    return _packed(stream, start, key, stream.stop_frame(min(last - start, len(stream.index) - 1)))


@lru_cache(maxsize=16)  # the parts of a split GOP share one
def _packed(stream: Stream, start: int, key: int, stop: int) -> Plain:
    index, skipped = stream.index, int(stream.index.keyframes[key])
    spans, is_whole = stream.source.checksums
    if skipped or stop < len(index):
        index = index.part(key, int(index.keyframes.searchsorted(stop)))
        if is_whole and (positions := index.packet_positions).min() >= 0:
            end = int((positions + index.packet_sizes).max())
            first = stream.source.checksums.within(0, sum(index.header.primer))
            spans = tuple(
                sorted({*first, *stream.source.checksums.within(int(positions.min()), end + SLACK_BYTES)})
            )
    source, first_frame = stream.source, stream.first_frame + skipped
    return {
        "place": source.place.plain(),
        "content": tuple(source.content),
        "checksums": (spans, is_whole),
        "files": isinstance(source, ImageFiles) and source.plain(first_frame, first_frame + len(index)),
        "header": vars(index.header),
        "index": pack(index),
        "first_frame": first_frame,
        "start": start + skipped,
    }


def _source(stream: Plain) -> Source:
    fields = Place(*stream["place"]), Content(*stream["content"]), Checksums(*stream["checksums"]), True
    if not stream["files"]:
        return Source(*fields)
    files, stamps, first = stream["files"]
    return ImageFiles(*fields, files=[Place(*file) for file in files], stamps=stamps, first=first)


def _from_plain(plain: Plain) -> Reader:
    streams = [
        Stream(_source(stream), unpack(Header(**stream["header"]), stream["index"]), stream["first_frame"])
        for stream in plain["streams"]
    ]
    starts, pixels = [stream["start"] for stream in plain["streams"]], Pixels(*plain["pixels"])
    cache = plain["cache"] and FrameCache.from_plain(*plain["cache"])
    return Reader(
        streams,
        starts,
        plain["stream"],
        pixels,
        plain["errors"],
        cache,
        plain["token"],
        plain["name"],
        plain["length"],
    )
