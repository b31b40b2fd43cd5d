"""One file of a video, or as much of its index as one task needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._decoding import alpha
from videoarray._decoding.pool import POOL
from videoarray._decoding.stream import NeedsEarlierPackets, Stream
from videoarray._io.source import Source
from videoarray._model.errors import VideoError
from videoarray._model.index import Header, Index, pack, unpack
from videoarray._pixels.convert import Contexts, Converter
from videoarray._planning.selecting import Frames, shifted
from videoarray._reading.frames import Pending
from videoarray._runtime.forking import cached_property
from videoarray._scanning.scan import scan


@dataclass(frozen=True)
class Segment:
    """Pickles with its index packed, which is unpacked only where frames are read."""

    token: str
    source: Source
    stream_number: int | None
    converter: Converter
    header: Header = field(compare=False, repr=False)
    index: Index | bytes = field(compare=False, repr=False)
    file_start: int  # the video's number for the file's first frame
    frames: range  # the video's numbers for the frames in `index`

    def __reduce__(self) -> tuple[Any, ...]:
        index = self.index if isinstance(self.index, bytes) else self._packed
        fields = (self.token, self.source, self.stream_number, self.converter, self.header)
        return Segment, (*fields, index, self.file_start, self.frames)

    @cached_property
    def _packed(self) -> bytes:
        return pack(self.stream.index)

    @cached_property
    def stream(self) -> Stream:
        if isinstance(self.index, bytes):
            return _unpacked(self)
        return Stream(self.source, self.index, self.token, self.frames.start - self.file_start)

    def part(self, first: int, last: int) -> "Segment":
        """What the frames from `first` to `last` need, and a GOP before that in case of a surprise."""
        stream, start = self.stream, self.frames.start
        key = stream.key_for(max(0, first - start))
        first_key = stream.key_for(max(0, int(stream.index.keyframes[key]) - 1))
        stop_frame = stream.stop_frame(min(last - start, len(self.frames) - 1))
        if first_key == 0 and stop_frame == len(self.frames):
            return self
        return _part(self, first_key, stop_frame)

    def decode(self, frames: Frames, threads: int, *, stepping: bool = False) -> Iterator[Pending]:
        """Rising, distinct frames of this segment."""
        start, done = self.frames.start, 0
        own = shifted(frames, -start)
        wanted: Sequence[int] = own if isinstance(own, range) else own.tolist()
        self.source.check_unchanged()
        try:
            with POOL.cursor(self.stream, wanted[0]) as cursor:
                cursor.contexts.threads = threads
                for frame, picture, status, damage in cursor.pictures(wanted, threads, stepping=stepping):
                    done += 1
                    convert = partial(self._convert, picture, cursor.contexts)
                    stretch = range(damage.start + start, damage.stop + start)
                    yield Pending(frame + start, convert, status, stretch)
        except NeedsEarlierPackets:
            yield from _whole(self.source, self.stream_number, self.converter, self.file_start).decode(
                frames[done:], threads, stepping=stepping
            )

    def _convert(self, picture: Any, contexts: Contexts, out: NDArray[Any] | None) -> NDArray[Any]:
        if picture is None:
            return np.broadcast_to(np.zeros((), self.converter.dtype), self.converter.shape)
        try:
            return self.converter(picture, contexts, out)
        except VideoError as error:
            raise VideoError(f"{self.source.place}: {error}") from None


def whole_segment(
    source: Source, stream: int | None, converter: Converter, index: Index, start: int
) -> Segment:
    index = alpha.with_alpha(index) if converter.target == "rgba" else index
    token = f"{source.token}-{index.digest}"
    return Segment(
        token, source, stream, converter, index.header, index, start, range(start, start + len(index))
    )


@lru_cache(maxsize=16)
def _unpacked(segment: Segment) -> Stream:
    assert isinstance(segment.index, bytes)
    index = unpack(segment.header, segment.index)
    return Stream(segment.source, index, segment.token, segment.frames.start - segment.file_start)


@lru_cache(maxsize=16)  # the parts of a split GOP share one
def _part(segment: Segment, first_key: int, stop_frame: int) -> Segment:
    index = segment.stream.index
    part = index.part(first_key, int(index.keyframes.searchsorted(stop_frame)))
    frames = segment.frames[int(index.keyframes[first_key]) : stop_frame]
    return replace(
        segment,
        token=f"{segment.token}-{first_key}-{stop_frame}",
        header=part.header,
        index=part,
        frames=frames,
    )


@lru_cache(maxsize=2)
def _whole(source: Source, stream: int | None, converter: Converter, start: int) -> Segment:
    """The last resort, where a file calls several packets in a row keyframes that prove not to be."""
    return whole_segment(source, stream, converter, scan(source, stream), start)
