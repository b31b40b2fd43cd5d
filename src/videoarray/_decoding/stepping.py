"""Remember the pictures that a viewer has just passed, so that a step back decodes nothing."""

from collections import deque
from collections.abc import Iterator, Sequence

from videoarray._decoding.cursor import Cursor
from videoarray._decoding.ledger import NEVER, Picture
from videoarray._decoding.stream import Stream
from videoarray._runtime.forking import leak_in_children

STEP_FRAMES = 32  # a request this near the last one is taken for a step, and others are likely to follow
# Going forwards keeps less, since touching fresh memory would cost a fifth of the pass.
FORWARD_BYTES, LEAST_FORWARD = 2**25, 8


class Stepper:
    """A cursor with a cache of pictures. The pool lends it to one thread at a time."""

    def __init__(self, stream: Stream) -> None:
        self.stream, self.cursor = stream, Cursor(stream)
        self.last_frame = -NEVER
        self.has_jumped = False  # its last request did not follow on from the one before
        self.left_at: deque[int] = deque(maxlen=3)  # where it was before its latest jumps
        self.room_bytes = 0  # its share of the picture cache
        self.awaited = False  # a long read stopped part-way through a GOP, and its next part should come
        self._kept: dict[int, Picture] = {}  # in rising order
        self._most_kept = 0
        leak_in_children(self)  # freeing a picture takes a lock that a thread of the decoder may have held

    @property
    def cached_bytes(self) -> int:
        """The memory of its cache. FFmpeg keeps a freed picture's buffer, so the most ever kept counts."""
        return self._most_kept * self.stream.picture_bytes

    @property
    def is_between_gops(self) -> bool:
        """True if it has read a GOP to its end, so that reusing it elsewhere wastes no decoding."""
        next_frame = self.cursor.next_frame
        return (
            next_frame is None or self.stream.stop_frame(self.last_frame) == self.last_frame + 1 == next_frame
        )

    def distance(self, frame: int) -> int | None:
        """How many frames it must decode to give `frame`; None if it would have to seek."""
        return 0 if frame in self._kept else self.cursor.distance(frame)

    def pictures(self, frames: Sequence[int], threads: int, *, stepping: bool) -> Iterator[Picture]:
        """The pictures of rising, distinct `frames`. With `stepping`, neighbours are kept for later calls."""
        step, kept = frames[0] - self.last_frame, self._kept
        self.has_jumped = abs(step) > STEP_FRAMES
        if self.has_jumped:
            self.left_at.append(self.last_frame)
        capacity = (
            self.room_bytes // self.stream.picture_bytes if stepping and abs(step) <= STEP_FRAMES else 0
        )
        if step > 0:
            capacity = min(
                capacity, max(self._most_kept, FORWARD_BYTES // self.stream.picture_bytes, LEAST_FORWARD)
            )
        while len(frames) and frames[0] in kept:
            self.last_frame, frames = frames[0], frames[1:]
            yield kept[self.last_frame]
        wanted = frames
        if len(frames) and (not capacity or self.cursor.distance(frames[0]) is None):
            kept.clear()
        if len(frames) == 1 and capacity and step < 0:  # the next steps back come with this one
            wanted = range(max(frames[0] - capacity + 1, self.stream.keyframe_for(frames[0])), frames[0] + 1)
        for picture in self.cursor.pictures(wanted, threads, reads_on=stepping and step == 1):
            if stepping:
                kept[picture.frame] = picture
                while len(kept) > max(1, capacity):
                    del kept[next(iter(kept))]
                self._most_kept = max(self._most_kept, min(capacity, len(kept)))
            if picture.frame >= frames[0]:
                self.last_frame = picture.frame
                yield picture
        self.awaited = not stepping and not self.is_between_gops
