"""Remember the pictures that a viewer has just passed, so that a step back decodes nothing."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence

from videoarray._decoding.cursor import Cursor
from videoarray._decoding.ledger import NEVER, Picture
from videoarray._decoding.stream import Stream
from videoarray._runtime.forking import leak_in_children

STEP_FRAMES = 32  # a request this near the last one is taken for a step, and others are likely to follow
# Going forwards keeps less, since touching fresh memory would cost a fifth of the pass.
FORWARD_BYTES = 2**25
LEAST_FORWARD_PICTURES = 8
SHORT_GOP_FRAMES = 4  # a position in such a GOP saves less than it costs to make another decoder


class Stepper:
    """A cursor with a cache of pictures. The pool lends it to one thread at a time."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.cursor = Cursor(stream)
        self.last_frame = -NEVER  # that it gave
        self.has_jumped = False  # its last request did not follow on from the one before
        self.jumped_from: deque[int] = deque(maxlen=3)  # the frames that it gave before its latest jumps
        self.room_bytes = 0  # how much of the picture cache it may use
        self.is_reserved = False  # a long read stopped part-way through a GOP, and its next part should come
        self._cache: dict[int, Picture] = {}  # by frame, in rising order
        self._reads_on = False  # past the end of a GOP without draining the decoder
        self._most_cached = 0  # pictures at any one time
        leak_in_children(self)  # freeing a picture takes a lock that a thread of the decoder may have held

    @property
    def cached_bytes(self) -> int:
        """The memory of its cache. FFmpeg keeps a freed picture's buffer, so the most ever cached counts."""
        return self._most_cached * self.stream.picture_bytes

    @property
    def is_between_gops(self) -> bool:
        """True if it is idle or at the end of a GOP, so that reusing it elsewhere wastes no decoding."""
        next_frame = self.cursor.next_frame
        if next_frame is None:
            return True
        return self.stream.stop_frame(self.last_frame) == self.last_frame + 1 == next_frame

    @property
    def has_short_gops(self) -> bool:
        """True if its position saves little decoding, since its stream's keyframes are so frequent."""
        keyframes = self.stream.index.safe_keyframes
        return len(self.stream.index) <= SHORT_GOP_FRAMES * len(keyframes)

    def distance(self, frame: int) -> int | None:
        """How many frames it must decode to give `frame`; None if it would have to seek."""
        return 0 if frame in self._cache else self.cursor.distance(frame)

    def pictures(self, frames: Sequence[int], threads: int, *, stepping: bool) -> Iterator[Picture]:
        """Yield the pictures of rising, distinct `frames`, from the cache or else by decoding.

        With `stepping`, the pictures are cached for later calls. A step back then also decodes and caches the
        frames before the one asked for, since further steps back are likely.
        """
        step = frames[0] - self.last_frame
        self.has_jumped = abs(step) > STEP_FRAMES
        if self.has_jumped:
            self.jumped_from.append(self.last_frame)
        self.is_reserved = False
        capacity = self._cache_capacity(step, len(frames)) if stepping and not self.has_jumped else 0

        while len(frames) and frames[0] in self._cache:
            self.last_frame = frames[0]
            frames = frames[1:]
            yield self._cache[self.last_frame]
        if len(frames) and (not capacity or self.cursor.distance(frames[0]) is None):
            self._cache.clear()

        frames_to_decode = frames
        if len(frames) == 1 and capacity and step < 0:
            first_to_cache = max(frames[0] - capacity + 1, self.stream.keyframe_for(frames[0]))
            frames_to_decode = range(first_to_cache, frames[0] + 1)
        for picture in self._decode(frames_to_decode, threads, reads_on=stepping and step == 1):
            if stepping:
                self._add_to_cache(picture, capacity)
            if picture.frame >= frames[0]:
                self.last_frame = picture.frame
                yield picture
        self.is_reserved = not stepping and not self.is_between_gops and not self.has_short_gops

    def _decode(self, frames: Sequence[int], threads: int, *, reads_on: bool) -> Iterator[Picture]:
        """Decode `frames`. If the decoder has too few threads, another takes over at the first keyframe.

        A decoder gets its threads when it seeks, and one that reads on to the end of a video never does.
        """
        if not len(frames):
            return
        goes_on = self.cursor.distance(frames[0]) is not None
        # A decoder that has been fed a part of the next GOP would seem to find damage if it were drained.
        self._reads_on = reads_on or (self._reads_on and goes_on)
        if goes_on and self.cursor.lacks_threads(threads):
            next_keyframe = self.stream.stop_frame(frames[0] - 1)
            count_before = bisect_left(frames, next_keyframe)
            if count_before < len(frames):
                yield from self.cursor.pictures(frames[:count_before], threads, reads_on=self._reads_on)
                frames = frames[count_before:]
                self.cursor = Cursor(self.stream)
        yield from self.cursor.pictures(frames, threads, reads_on=self._reads_on)

    def _cache_capacity(self, step: int, frame_count: int) -> int:
        """How many pictures to cache for a viewer that has moved by `step`, and wants so many frames."""
        picture_bytes = self.stream.picture_bytes
        capacity = self.room_bytes // picture_bytes
        if step <= 0:
            return capacity
        # What was cached for stepping back dwindles as the viewer goes on.
        still_kept = len(self._cache) - frame_count
        forward_capacity = max(still_kept, FORWARD_BYTES // picture_bytes, LEAST_FORWARD_PICTURES)
        return min(capacity, forward_capacity)

    def _add_to_cache(self, picture: Picture, capacity: int) -> None:
        """Cache a picture, and drop the oldest ones beyond `capacity`. The new one stays in any case."""
        self._cache[picture.frame] = picture
        while len(self._cache) > max(1, capacity):
            oldest_frame = next(iter(self._cache))
            del self._cache[oldest_frame]
        self._most_cached = max(self._most_cached, min(capacity, len(self._cache)))
