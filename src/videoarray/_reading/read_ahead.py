"""While a viewer plays forwards, decode the next few frames as it draws this one."""

import contextlib
import threading

from videoarray._reading.reader import Reader
from videoarray._reading.segment import Frame
from videoarray._values.forking import after_fork

AHEAD_FRAMES = 4
STEPS_OF_PLAYING = 3


class ReadAhead:
    """Follows one video at a time; a second thread that asks meanwhile simply reads for itself."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._expected, self._steps = ("", -1), 0
        self._ready: dict[int, Frame] = {}
        self._thread: threading.Thread | None = None

    def one(self, reader: Reader, number: int, threads: int) -> Frame:
        if not self._lock.acquire(blocking=False):
            return reader.one(number, threads)
        try:
            playing = self._expected == (reader.token, number)
            if self._thread and not (playing and number in self._ready):
                self._thread.join()
            if not playing:
                self._ready, self._steps = {}, 0
            reader.segment_of(number).source.check_unchanged()
            frame = self._ready.pop(number, None) or reader.one(number, threads)
            self._expected, self._steps = (reader.token, number + 1), self._steps + 1
            if self._steps > STEPS_OF_PLAYING and not (self._thread and self._thread.is_alive()):
                stop = min(number + 1 + AHEAD_FRAMES, reader.segments[-1].frames.stop)
                wanted = range(number + 1 + len(self._ready), stop)
                self._thread = threading.Thread(
                    target=self._fill, args=(reader, wanted, threads), name="videoarray"
                )
                self._thread.start()
            return frame
        finally:
            self._lock.release()

    def _fill(self, reader: Reader, frames: range, threads: int) -> None:
        with contextlib.suppress(Exception):  # it is raised again when the frame is asked for
            for number in frames:
                self._ready[number] = reader.one(number, threads)


READ_AHEAD = ReadAhead()
after_fork(READ_AHEAD.reset)
