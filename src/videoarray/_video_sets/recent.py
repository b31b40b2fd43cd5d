"""Keep the videos of a set that were read last open, so that their next items need not open them again."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

from videoarray._expressions.nodes.base import Expression
from videoarray._runtime.forking import after_fork

OPEN_FRAMES = 2**20  # the videos that are kept open have at most so many frames together
OVERHEAD_FRAMES = 256  # besides its index, an open video takes as much memory as so many frames in an index

_lock = threading.Lock()


def _replace_lock() -> None:
    global _lock
    _lock = threading.Lock()


after_fork(_replace_lock)


class RecentVideos:
    """The frames of the latest videos, each under a key. An open video holds its index, but no file."""

    def __init__(self) -> None:
        self._videos: OrderedDict[Hashable, Expression] = OrderedDict()  # least recently used first
        self._frame_count = 0

    def get(self, key: Hashable) -> Expression | None:
        with _lock:
            if key in self._videos:
                self._videos.move_to_end(key)
            return self._videos.get(key)

    def keep(self, key: Hashable, frames: Expression) -> None:
        """Add a video, and drop the least recently used to stay within `OPEN_FRAMES`."""
        with _lock:
            if key in self._videos:
                return
            self._frame_count += len(frames) + OVERHEAD_FRAMES
            while self._videos and self._frame_count > OPEN_FRAMES:
                _, oldest = self._videos.popitem(last=False)
                self._frame_count -= len(oldest) + OVERHEAD_FRAMES
            self._videos[key] = frames
