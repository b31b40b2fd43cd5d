"""Read a run of frames with one decoder, a batch at a time. Every way of reading ends here.

A frame comes from the frame cache or else from a decoder of the pool, and is converted where it is wanted.
`arrays`, `iteration` and `single_frames` decide which runs to read, on which threads and into what memory.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._decoding import alpha, images, pool
from videoarray._decoding.stream import NeedsEarlierPackets, Stream
from videoarray._io.source import Source
from videoarray._model.errors import VideoError
from videoarray._model.status import GOOD, MISSING
from videoarray._planning.selecting import Crop, Numbers, shifted
from videoarray._reading import packet_checksums
from videoarray._reading.frame_reader import Reader
from videoarray._reading.policy import Damage
from videoarray._runtime.buffers import BUFFERS
from videoarray._runtime.threads import busy, check_wanted
from videoarray._scanning.scan import scan
from videoarray._stores.frame_cache import FrameCache

# A frame's number in the video, and its decoded picture, its cached array, or None if it is missing.
_Frame = tuple[int, Any]


class Batch(NamedTuple):
    """Some frames and their pixels. The caller applies the error policy to `damage`."""

    frames: Numbers
    pixels: Any
    damage: Damage


class RunReader:
    """Reads rising, distinct `frames` in turn, much as a file is read.

    It holds a decoder of `threads` threads from its first batch until its last. With `stepping`, that decoder
    keeps the pictures that it passes, for a viewer that may step back.
    """

    def __init__(self, reader: Reader, frames: Numbers, threads: int, *, stepping: bool = False) -> None:
        self.left, self._reader, self._threads = frames, reader, threads
        self._damage: Damage = {}
        self._coming = _frames(reader, frames, threads, stepping, self._damage)

    def read_into(self, out: NDArray[Any] | list[NDArray[Any]], crop: Crop = ()) -> Batch:
        """Decode the next ``len(out)`` frames, each straight into its item of `out`."""
        with busy():
            for row, frame in enumerate(self._next(len(out))):
                target = out[row]
                whole = _converted(self._reader, frame, self._threads, None if crop else target)
                if whole is not target:
                    target[...] = whole[crop]
                check_wanted()
        return self._batch(len(out), out)

    def read(self, count: int) -> Batch:
        """The next `count` frames as a list of arrays that the user may keep and write to."""
        return self.read_into(
            [BUFFERS.empty(self._reader.frame_shape, self._reader.dtype) for _ in range(count)]
        )

    def skip(self, count: int) -> Batch:
        """Decode the next `count` frames only to find their damage, or to fill the frame cache."""
        with busy():
            for _ in self._next(count):
                check_wanted()
        return self._batch(count, None)

    def _next(self, count: int) -> Iterator[_Frame]:
        # The last batch runs the generator to its end, which hands the decoder back to the pool.
        return islice(self._coming, count) if count < len(self.left) else self._coming

    def _batch(self, count: int, pixels: Any) -> Batch:
        batch = Batch(self.left[:count], pixels, self._damage.copy())
        self.left = self.left[count:]
        self._damage.clear()
        return batch


def key_picture(reader: Reader, frame: int) -> Any:
    """The decoded picture of the keyframe before a frame, or else of the first after it that has one.

    Images have none.
    """
    keys = reader.safe_keyframes[:0] if reader.streams[0].index.header.is_of_images else reader.safe_keyframes
    for key in keys[max(0, keys.searchsorted(frame, "right") - 1) :].tolist():
        ((_, picture),) = _frames(replace(reader, cache=None), range(key, key + 1), 1, False, {})
        if picture is not None:
            return picture
    return None


def _frames(
    reader: Reader, frames: Numbers, threads: int, stepping: bool, damage: Damage
) -> Iterator[_Frame]:
    """The frames of each segment in turn. A damaged one is put in `damage` as it is yielded."""
    for segment, own in reader.by_segment(frames):
        stream, start = reader.streams[segment], reader.starts[segment]
        stream.source.check_unchanged()
        if reader.cache:
            yield from _cached(reader, reader.cache, stream, start, own, threads, stepping, damage)
        else:
            yield from _decoded(reader, stream, start, own, threads, stepping, damage)


def _cached(
    reader: Reader,
    cache: FrameCache,
    stream: Stream,
    start: int,
    frames: Numbers,
    threads: int,
    stepping: bool,
    damage: Damage,
) -> Iterator[_Frame]:
    """From the frame cache. After a miss the rest of that GOP is decoded, and its good frames are stored."""
    by_gop, writable = cache.version > 1 and packet_checksums.are_needed(stream), True
    decoding: Iterator[_Frame] | None = None  # it goes on from GOP to GOP, so that its requests are long
    at = 0
    while at < len(frames):
        stop = bisect_right(frames, start + stream.stop_frame(frames[at] - start) - 1, at)
        is_own = not by_gop or packet_checksums.may_cache(cache, stream, start, frames[at:])
        while at < stop and is_own and (cached := cache.get(frames[at : stop if by_gop else None])):
            yield from zip(map(int, frames[at : at + len(cached)]), cached, strict=True)
            at, decoding = at + len(cached), None
        if at < stop:
            decoding = decoding or _decoded(reader, stream, start, frames[at:], threads, stepping, damage)
            for number, pixels in islice(decoding, stop - at) if stop < len(frames) else decoding:
                if is_own and writable and number not in damage:
                    pixels = _converted(reader, (number, pixels), threads)
                    writable = cache.put(number, pixels)
                yield number, pixels
            at = stop


def _decoded(
    reader: Reader, stream: Stream, start: int, frames: Numbers, threads: int, stepping: bool, damage: Damage
) -> Iterator[_Frame]:
    """From images or a decoder of the pool. `start` is the video's number for the stream's first frame."""
    own, done = shifted(frames, -start), 0
    wanted: Sequence[int] = own if isinstance(own, range) else own.tolist()
    if stream.index.header.is_of_images:
        for at, image in enumerate(images.pictures(stream, wanted, threads, reader.pixels.rotate)):
            if image is None:
                damage[wanted[at] + start] = MISSING, range(wanted[at] + start, wanted[at] + start + 1)
            yield wanted[at] + start, image
        return
    try:
        with pool.borrowed(stream, wanted[0]) as stepper:
            for picture in stepper.pictures(wanted, threads, stepping=stepping):
                done += 1
                if picture.status != GOOD:
                    stretch = range(picture.damage.start + start, picture.damage.stop + start)
                    damage[picture.frame + start] = picture.status, stretch
                yield picture.frame + start, picture.pixels
    except NeedsEarlierPackets:
        whole = _whole(stream.source, reader.stream_number, reader.pixels.format)
        start -= stream.first_frame
        yield from _decoded(reader, whole, start, frames[done:], threads, stepping, damage)


@lru_cache(maxsize=2)
def _whole(source: Source, stream_number: int | None, format: str | None) -> Stream:
    """The last resort of a worker whose part of the index has only keyframes that prove unsafe."""
    return Stream(source, alpha.index_for(scan(source, stream_number), format))


def _converted(reader: Reader, frame: _Frame, threads: int, out: NDArray[Any] | None = None) -> NDArray[Any]:
    """The frame's pixels: `out` if they could be made there, else perhaps a read-only view."""
    number, pixels = frame
    if pixels is None:
        return np.broadcast_to(np.zeros((), reader.dtype), reader.frame_shape)
    if isinstance(pixels, np.ndarray):
        return pixels
    try:
        return reader.converters[reader.segment_of(number)](pixels, out, threads)
    except VideoError as error:
        name = f"{reader.locate(number)[0]}: "
        raise VideoError(name + str(error).removeprefix(name)) from None
