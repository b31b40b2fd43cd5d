"""Frames by number across segments, through the frame cache and under the error policy."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Ints
from videoarray._model.status import GOOD
from videoarray._planning.selecting import Frames, Selection, cuts, runs
from videoarray._reading import policy
from videoarray._reading.frames import Frame, Pending
from videoarray._reading.segment import Segment
from videoarray._runtime.buffers import BUFFERS, keep_frames_on_the_heap
from videoarray._runtime.forking import cached_property
from videoarray._runtime.limits import limit
from videoarray._runtime.memory import check_fits
from videoarray._runtime.threads import check_wanted, fair_share, map_in_order
from videoarray._stores.frame_cache import FrameCache

Crop = tuple[slice | int, ...]
SMALL_PIXELS = 320 * 240  # below this, handing a packet to a thread costs more than it saves


@dataclass(frozen=True, eq=False)
class Reader:
    """Everything that a task needs. Where a method takes `frames`, they are rising and distinct."""

    segments: tuple[Segment, ...]
    errors: str
    cache: FrameCache | None
    token: str

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return self.segments[0].converter.shape

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.segments[0].converter.dtype)

    @cached_property
    def frame_bytes(self) -> int:
        return int(np.prod(self.frame_shape)) * self.dtype.itemsize

    @cached_property
    def starts(self) -> Ints:
        return np.array([segment.frames.start for segment in self.segments])

    @cached_property
    def safe_keyframes(self) -> Ints:
        return np.concatenate([s.stream.index.safe_keyframes + s.frames.start for s in self.segments])

    def segment_of(self, frame: int) -> Segment:
        return self.segments[bisect_right(self.starts, frame) - 1]

    def by_segment(self, frames: Frames) -> list[tuple[Segment, Frames]]:
        if len(self.segments) == 1 and len(frames):
            return [(self.segments[0], frames)]
        edges = cuts(frames, self.starts).tolist()
        return [(self.segment_of(frames[start]), frames[start:stop]) for start, stop in pairwise(edges)]

    def part(self, first: int, last: int) -> "Reader":
        segments = self.segments[bisect_right(self.starts, first) - 1 : bisect_right(self.starts, last)]
        return replace(self, segments=tuple(segment.part(first, last) for segment in segments))

    def frames(self, frames: Frames, threads: int = 1, *, stepping: bool = False) -> Iterator[Frame]:
        """Each frame with its status. Raises for damage if that is the policy, but never warns."""
        return map(Pending.frame, self.pending(frames, threads, stepping=stepping))

    def pending(self, frames: Frames, threads: int = 1, *, stepping: bool = False) -> Iterator[Pending]:
        """As `frames`, for a caller that has a place for the pixels or no need of them."""
        keep_frames_on_the_heap()
        for segment, own in self.by_segment(frames):
            found = (
                _through(self.cache, segment, own, threads, stepping)
                if self.cache
                else segment.decode(own, threads, stepping=stepping)
            )
            for frame in found:
                if frame.status != GOOD and self.errors == "raise":
                    raise policy.damage_error(segment.source.place, frame.damage, frames)
                yield frame

    def one(self, number: int, threads: int) -> Frame:
        """A frame on its own, as a viewer asks for it."""
        header = self.segment_of(number).header
        if header.height * header.width < SMALL_PIXELS and not limit("threads"):
            threads = 1
        (frame,) = self.frames(range(number, number + 1), threads, stepping=True)
        return frame

    def hand_over(self, frame: Frame, crop: Crop = ()) -> NDArray[Any]:
        """An array of the user's own, after any warning."""
        if frame.status != GOOD:
            self.warn([frame.damage])
        return self.own_pixels(frame, crop)

    def own_pixels(self, frame: Frame, crop: Crop = ()) -> NDArray[Any]:
        pixels = frame.pixels[(*crop, ...)]
        is_own = pixels.flags.writeable and pixels.flags.c_contiguous and pixels.size == frame.pixels.size
        return pixels if is_own and pixels.dtype == self.dtype else np.array(pixels, self.dtype, order="C")

    def read(self, frames: Frames, crop: Crop, threads: int, order: Ints | None = None) -> NDArray[Any]:
        """`frames`, or ``frames[order]``. GOPs run side by side: that scales better than decoder threads."""
        count = len(frames if order is None else order)
        out = BUFFERS.empty((count, *np.broadcast_to(0, self.frame_shape)[crop].shape), self.dtype)
        if not out.size:
            return out
        rows = None if order is None else np.split(np.argsort(order), np.cumsum(np.bincount(order))[:-1])
        uncropped = out.shape[1:] == self.frame_shape and all(
            isinstance(axis, slice) and axis.step in (None, 1) for axis in crop
        )
        edges = [0, len(frames)]
        if threads > 1:
            edges = runs(frames, self.safe_keyframes, len(frames) // (8 * threads)).tolist()
        workers = min(threads, len(edges) - 1)

        def fill(job: tuple[int, int]) -> set[range]:
            damage = set()
            for at, frame in enumerate(self.pending(frames[job[0] : job[1]], threads // workers), job[0]):
                first, *repeats = (at,) if rows is None else rows[at]
                if uncropped:
                    frame.write(out[first])
                else:
                    out[first] = frame.frame().pixels[crop]
                for row in repeats:
                    out[row] = out[first]
                if frame.status != GOOD:
                    damage.add(frame.damage)
                check_wanted()
            return damage

        self.warn(set().union(*map_in_order(fill, pairwise(edges), workers, len(edges))))
        return out

    def select(self, selection: Selection) -> NDArray[Any]:
        """The selected frames, in any order and with repeats, as one array."""
        frames, reorder = selection.in_file_order()
        with fair_share() as threads:
            if len(frames) == 1 and not isinstance(reorder, np.ndarray):
                array = self.hand_over(self.one(int(frames[0]), threads), selection.crop_key())[None]
            else:
                check_fits(selection.shape, self.dtype)
                if isinstance(reorder, np.ndarray):
                    return self.read(frames, selection.crop_key(), threads, reorder)
                array = self.read(frames, selection.crop_key(), threads)
        return array if reorder is None else array[reorder]

    def warn(self, stretches: Iterable[range]) -> None:
        by_segment = defaultdict(list)
        for stretch in stretches:
            by_segment[self.segment_of(stretch.start)].append(stretch)
        for segment, own in by_segment.items():
            policy.warn_of_damage(segment.source.place, own)


class Part:
    """Stands in a task for a reader, and pickles as just the part of it that the task needs."""

    __slots__ = ("_first", "_last", "reader")

    def __init__(self, reader: Reader, first: int, last: int) -> None:
        self.reader, self._first, self._last = reader, first, last

    def __reduce__(self) -> tuple[Any, ...]:
        return _Sent, (self.reader.part(self._first, self._last), self._first, self._last)

    def __dask_tokenize__(self) -> tuple[str, int, int]:
        return self.reader.token, self._first, self._last


class _Sent(Part):
    """Pickled dask arrays name this class by its module, so it must stay here."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Sent, (self.reader, self._first, self._last)


def _through(
    cache: FrameCache, segment: Segment, frames: Frames, threads: int, stepping: bool
) -> Iterator[Pending]:
    """Serve frames from the cache. From a miss to the end of its GOP, decode them and store the good ones."""
    segment.source.check_unchanged()
    at, writable = 0, True
    while at < len(frames):
        if cached := cache.get(frames[at:]):
            for pixels in cached:
                yield Pending.of(Frame(int(frames[at]), pixels, GOOD))
                at += 1
            continue
        number, start = int(frames[at]), segment.frames.start
        stop = bisect_right(frames, start + segment.stream.stop_frame(number - start) - 1, at)
        for frame in map(Pending.frame, segment.decode(frames[at:stop], threads, stepping=stepping)):
            if frame.status == GOOD and writable:
                writable = cache.put(frame.number, frame.pixels)
            yield Pending.of(frame)
        at = stop
