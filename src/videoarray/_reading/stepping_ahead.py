"""While a viewer plays forwards, decode the next few frames as it draws this one."""

import contextlib
import threading

from videoarray._reading.frame_reader import Reader
from videoarray._reading.frames import Frame
from videoarray._runtime.forking import after_fork

AHEAD_FRAMES = 4
STEPS_OF_PLAYING = 3
MOST_VIDEOS = 4  # the cameras of one rig are played together, as layers


class Players:
    """Follows the few videos that were read last."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._players: dict[str, _Player] = {}  # least recently used first

    def one(self, reader: Reader, number: int, threads: int) -> Frame:
        with self._lock:
            player = self._players[reader.token] = self._players.pop(reader.token, _Player())
            if len(self._players) > MOST_VIDEOS:
                del self._players[next(iter(self._players))]
        if not player.lock.acquire(blocking=False):  # a second thread simply reads for itself
            return reader.one(number, threads)
        try:
            return player.one(reader, number, threads)
        finally:
            player.lock.release()


class _Player:
    """One viewer's way through one video."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._last, self._steps = -1, 0
        self._ready: dict[int, Frame] = {}
        self._thread: threading.Thread | None = None
        self._finished: threading.Thread | None = None  # it counts as alive for a while after its work

    def one(self, reader: Reader, number: int, threads: int) -> Frame:
        step = number - self._last
        if self._thread and (step != 1 or number not in self._ready):
            self._thread.join()
        if step != 1:
            self._ready = {n: frame for n, frame in self._ready.items() if step >= 0 and n >= number}
        reader.segment_of(number).source.check_unchanged()
        frame = self._ready.pop(number, None)
        # A viewer that falls behind drops frames, so a hop to one that is ready is still playing.
        self._last, self._steps = number, self._steps + 1 if frame or step == 1 else 0
        frame = frame or reader.one(number, threads)
        is_filling = self._thread and self._thread is not self._finished and self._thread.is_alive()
        if self._steps >= STEPS_OF_PLAYING and not is_filling:
            stop = min(number + 1 + AHEAD_FRAMES, reader.segments[-1].frames.stop)
            if wanted := [n for n in range(number + 1, stop) if n not in self._ready]:
                thread = threading.Thread(
                    target=self._fill, args=(reader, wanted, threads), name="videoarray"
                )
                thread.start()
                self._thread = thread
        return frame

    def _fill(self, reader: Reader, frames: list[int], threads: int) -> None:
        with contextlib.suppress(Exception):  # it is raised again when the frame is asked for
            for number in frames:
                self._ready[number] = reader.one(number, threads)
        self._finished = threading.current_thread()


PLAYERS = Players()
after_fork(PLAYERS.reset)
