"""Read a run of frames with one decoder, a batch at a time. Every way of reading ends here.

A frame comes from the frame cache or else from a decoder of the pool, and is converted where it is wanted.
`scheduling` and `single_frames` decide which runs to read, on which threads and into what memory.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._decoding import alpha, images, pool
from videoarray._decoding.stepping import Stepper
from videoarray._decoding.stream import NeedsEarlierPackets, Stream
from videoarray._io.source import Source
from videoarray._model.errors import VideoError
from videoarray._model.status import GOOD, MISSING
from videoarray._planning.selecting import Crop, Numbers, shifted
from videoarray._reading import packet_checksums
from videoarray._reading.frame_reader import Reader
from videoarray._reading.policy import Damage, FrameDamage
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

    It holds a decoder of `threads` threads from its first batch until its last, or `stop`. With `stepping`,
    that decoder keeps the pictures that it passes, for a viewer that may step back.
    """

    def __init__(self, reader: Reader, frames: Numbers, threads: int, *, stepping: bool = False) -> None:
        self.unread = frames
        self._reader = reader
        self._threads = threads
        self._damage: Damage = {}  # of the batch that is being read
        self._fetcher = _PictureFetcher(reader, threads, stepping, self._damage)
        self._upcoming = self._fetcher.fetch(frames)

    def read_into(self, out: NDArray[Any] | list[NDArray[Any]], crop: Crop = ()) -> Batch:
        """Decode the next ``len(out)`` frames, each straight into its item of `out`."""
        # A crop is taken from the whole frame, since cropping before conversion changes pixels.
        uncropped = BUFFERS.empty(self._reader.frame_shape, self._reader.dtype) if crop else None
        with busy():
            for row, frame in enumerate(self._next_frames(len(out))):
                target = out[row]
                whole_frame = _converted(self._reader, frame, self._threads, uncropped if crop else target)
                if whole_frame is not target:
                    target[...] = whole_frame[crop]
                check_wanted()
        return self._finish_batch(len(out), out)

    def read(self, count: int) -> Batch:
        """Read the next `count` frames as a list of arrays that the user may keep and write to."""
        arrays = [BUFFERS.empty(self._reader.frame_shape, self._reader.dtype) for _ in range(count)]
        return self.read_into(arrays)

    def skip(self, count: int) -> Batch:
        """Decode the next `count` frames only to find their damage, or to fill the frame cache."""
        with busy():
            for _ in self._next_frames(count):
                check_wanted()
        return self._finish_batch(count, None)

    def stop(self) -> None:
        """Give up the unread frames, and hand the decoder back. No batch may be under way."""
        self._fetcher.hand_decoder_back()
        self._upcoming = iter(())
        self.unread = self.unread[:0]

    def _next_frames(self, count: int) -> Iterator[_Frame]:
        if count < len(self.unread):
            return islice(self._upcoming, count)
        # The last batch runs the generator to its end, which hands the decoder back to the pool.
        return self._upcoming

    def _finish_batch(self, count: int, pixels: Any) -> Batch:
        """Mark the next `count` frames as read, and return them as a batch with the damage met in them."""
        batch = Batch(self.unread[:count], pixels, self._damage.copy())
        self.unread = self.unread[count:]
        self._damage.clear()
        return batch


def key_picture(reader: Reader, frame: int) -> Any:
    """Decode the keyframe at or before a frame, or if that has no picture, the first later one that has.

    Returns the unconverted picture. Returns None if there is none, and for images.
    """
    if reader.streams[0].index.header.is_of_images:
        return None
    keyframes = reader.safe_keyframes
    first_to_try = max(0, keyframes.searchsorted(frame, "right") - 1)
    for keyframe in keyframes[first_to_try:].tolist():
        fetcher = _PictureFetcher(replace(reader, cache=None), threads=1, stepping=False, damage={})
        [(_, picture)] = fetcher.fetch(range(keyframe, keyframe + 1))
        if picture is not None:
            return picture
    return None


@dataclass(eq=False)
class _PictureFetcher:
    """Gets the pictures of frames, from the frame cache or by decoding.

    A damaged frame is entered in `damage` just before it is yielded. Frame numbers are the video's, and
    `start` is always the video's number for the first frame of `stream`.
    """

    reader: Reader
    threads: int
    stepping: bool
    damage: Damage
    stepper: Stepper | None = None  # the decoder that it has borrowed

    def fetch(self, frames: Numbers) -> Iterator[_Frame]:
        """Yield rising, distinct `frames` with their pictures, going through the segments in turn."""
        reader = self.reader
        for segment, segment_frames in reader.by_segment(frames):
            stream = reader.streams[segment]
            start = reader.starts[segment]
            stream.source.check_unchanged()
            if reader.cache:
                yield from self._through_cache(reader.cache, stream, start, segment_frames)
            else:
                yield from self._from_file(stream, start, segment_frames)

    def hand_decoder_back(self) -> None:
        """Return the borrowed decoder, if there is one, to the pool. No more may be taken from it."""
        stepper = self.stepper
        self.stepper = None
        if stepper:
            pool.hand_back(stepper)

    def _through_cache(
        self, cache: FrameCache, stream: Stream, start: int, frames: Numbers
    ) -> Iterator[_Frame]:
        """Yield frames from the cache. After a miss, decode the rest of the GOP and store its good frames."""
        # Where the file's checksums leave packets out, each GOP is checked against the one that was cached.
        checks_each_gop = cache.version > 1 and packet_checksums.are_needed(stream)
        is_writable = True
        decoded: Iterator[_Frame] | None = None  # it goes on from GOP to GOP, so that its requests are long
        position = 0  # in `frames`, as is `gop_stop`
        while position < len(frames):
            last_frame_of_gop = start + stream.stop_frame(frames[position] - start) - 1
            gop_stop = bisect_right(frames, last_frame_of_gop, position)
            may_cache = True
            if checks_each_gop:
                may_cache = packet_checksums.may_cache(cache, stream, start, frames[position:])

            while may_cache and position < gop_stop:
                candidates = frames[position:gop_stop] if checks_each_gop else frames[position:]
                hits = cache.get(candidates)
                if not hits:
                    break
                yield from zip(map(int, candidates[: len(hits)]), hits, strict=True)
                position += len(hits)
                decoded = None
            if position >= gop_stop:
                continue

            if decoded is None:
                decoded = self._from_file(stream, start, frames[position:])
            # The last GOP runs the generator to its end, which hands the decoder back to the pool.
            rest_of_gop = islice(decoded, gop_stop - position) if gop_stop < len(frames) else decoded
            for number, pixels in rest_of_gop:
                if may_cache and is_writable and number not in self.damage:
                    pixels = _converted(self.reader, (number, pixels), self.threads)
                    is_writable = cache.put(number, pixels)
                yield number, pixels
            position = gop_stop

    def _from_file(self, stream: Stream, start: int, frames: Numbers) -> Iterator[_Frame]:
        """Return an iterator that decodes the frames, from images or with a video decoder."""
        if stream.index.header.is_of_images:
            return self._from_images(stream, start, frames)
        return self._from_decoder(stream, start, frames)

    def _from_images(self, stream: Stream, start: int, frames: Numbers) -> Iterator[_Frame]:
        """Yield the frames of a TIFF stack or a series of images. An unreadable one is missing."""
        stream_frames = _numbers_in_stream(frames, start)
        pictures = images.pictures(stream, stream_frames, self.threads, self.reader.pixels.rotate)
        for position, image in enumerate(pictures):
            number = stream_frames[position] + start
            if image is None:
                self.damage[number] = FrameDamage(MISSING, range(number, number + 1))
            yield number, image

    def _from_decoder(self, stream: Stream, start: int, frames: Numbers) -> Iterator[_Frame]:
        """Yield frames from a decoder that is borrowed from the pool.

        If a worker's part of the index reaches back too little, the whole file is indexed for the rest.
        """
        stream_frames = _numbers_in_stream(frames, start)
        yielded_count = 0
        try:
            self.stepper = pool.borrow(stream, stream_frames[0])
            for picture in self.stepper.pictures(stream_frames, self.threads, stepping=self.stepping):
                yielded_count += 1
                number = picture.frame + start
                if picture.status != GOOD:
                    damaged_range = range(picture.damage.start + start, picture.damage.stop + start)
                    self.damage[number] = FrameDamage(picture.status, damaged_range)
                yield number, picture.pixels
            self.hand_decoder_back()
        except NeedsEarlierPackets:
            self.stepper = None
            whole_stream = _scan_whole_file(
                stream.source, self.reader.stream_number, self.reader.pixels.format
            )
            yield from self._from_file(whole_stream, start - stream.first_frame, frames[yielded_count:])
        finally:
            self.stepper = None  # after a failure, its state is unknown


def _numbers_in_stream(frames: Numbers, start: int) -> Sequence[int]:
    """Turn the video's frame numbers into those of a stream that begins at frame `start`, as Python ints."""
    numbers = shifted(frames, -start)
    if isinstance(numbers, range):
        return numbers
    listed: list[int] = numbers.tolist()
    return listed


@lru_cache(maxsize=2)
def _scan_whole_file(source: Source, stream_number: int | None, format: str | None) -> Stream:
    """Index the file anew: the last resort of a worker whose part of the index has no safe keyframe."""
    return Stream(source, alpha.index_for(scan(source, stream_number), format))


def _converted(reader: Reader, frame: _Frame, threads: int, out: NDArray[Any] | None = None) -> NDArray[Any]:
    """Convert a frame's picture to an array: `out` if it could be made there, else perhaps a read-only view.

    A missing frame gives zeros, and an array from the frame cache is returned as it is.
    """
    number, pixels = frame
    if pixels is None:
        return np.broadcast_to(np.zeros((), reader.dtype), reader.frame_shape)
    if isinstance(pixels, np.ndarray):
        return pixels
    try:
        convert = reader.converters[reader.segment_of(number)]
        return convert(pixels, out, threads)
    except VideoError as error:
        place, _ = reader.locate(number)
        prefix = f"{place}: "
        raise VideoError(prefix + str(error).removeprefix(prefix)) from None
