"""The process's idle cursors, bounded in number and in the bytes of their pictures."""

import contextlib
import threading
from collections.abc import Iterator

from videoarray._decoding.cursor import STEP_FRAMES, Cursor
from videoarray._decoding.stream import Stream
from videoarray._runtime.forking import after_fork
from videoarray._runtime.limits import idle_decoders, limit

PLACES_IN_A_VIDEO = 3  # so many readers can take turns at different places before one loses its decoder


class Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()  # the collector may finalise an iterator while it is held
        self._idle: list[Cursor] = []  # least recently used first

    @contextlib.contextmanager
    def cursor(self, stream: Stream, frame: int) -> Iterator[Cursor]:
        """Borrow the cursor that is best placed for `frame`. One that fails or is interrupted is dropped."""
        most, budget = idle_decoders(), limit("picture-cache")
        with self._lock:
            cursor = self._best(stream, frame)
            if cursor:
                self._idle.remove(cursor)
            taken = [size for other in self._idle if (size := other.cached_bytes)]
        cursor = cursor or Cursor(stream)
        # What is free, or else an equal share, so that two videos side by side don't evict each other.
        cursor.room_bytes = max(budget - sum(taken), budget // (len(taken) + 1))
        yield cursor
        dropped = []  # freed outside the lock, since that waits for their threads
        with self._lock:
            self._idle.append(cursor)
            while len(self._idle) > most:
                dropped.append(next((c for c in self._idle[:-1] if not c.awaited), self._idle[0]))
                self._idle.remove(dropped[-1])
            while sum(c.cached_bytes for c in self._idle) > budget:
                dropped.append(next(c for c in self._idle if c.cached_bytes))
                self._idle.remove(dropped[-1])

    def release(self, source_token: str) -> None:
        """Drop the idle cursors of one file."""
        with self._lock:
            before = self._idle
            self._idle = [cursor for cursor in before if cursor.stream.source.token != source_token]

    def _best(self, stream: Stream, frame: int) -> Cursor | None:
        own = [cursor for cursor in self._idle if cursor.stream.token == stream.token]
        ahead = [(distance, cursor) for cursor in own if (distance := cursor.distance(frame)) is not None]
        if ahead:
            return min(ahead, key=lambda pair: (pair[0], abs(pair[1].last_frame - frame)))[1]
        free = [cursor for cursor in own if not cursor.awaited]
        stepped = [cursor for cursor in reversed(free) if abs(cursor.last_frame - frame) <= STEP_FRAMES]
        spent = [cursor for cursor in free if cursor.spent]
        return next(iter(stepped + spent + (free if len(free) >= PLACES_IN_A_VIDEO else [])), None)


POOL = Pool()
after_fork(POOL.reset)
