"""One frame at a time, as a viewer or a loop asks. While it plays forwards, a thread reads a little ahead."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._planning.selecting import Crop
from videoarray._reading import policy
from videoarray._reading.batches import Batch, RunReader
from videoarray._reading.frame_reader import Reader
from videoarray._runtime.idle_pool import IdlePool
from videoarray._runtime.look_ahead import LookAhead
from videoarray._runtime.threads import Unwanted, divide_threads

STEPS_OF_PLAYING = 3  # so many steps in a row to the next frame start the reading ahead
AHEAD_BATCHES = 4
GROWTH_FRAMES = 64  # batches grow by a frame after so many, so that a short play wastes little
# Small frames pass between threads in batches, since each handover costs a wait.
BATCH_BYTES = 2**20
MOST_BATCH_FRAMES = 8
MOST_VIDEOS = 4  # the cameras of one rig are played together


def one_frame(reader: Reader, number: int, crop: Crop = ()) -> NDArray[Any]:
    """Read one frame as an array that the user may keep. Raise or warn if it is damaged."""
    read_ahead = _take_read_ahead(reader) or _ReadAhead(reader.token)
    batch = read_ahead.batch_with(reader, number)
    row = number - int(batch.frames[0])
    pixels = batch.pixels[row]
    batch.pixels[row] = None  # the frame is now the user's alone
    READ_AHEADS.put(read_ahead, lambda idle: idle[:-MOST_VIDEOS])
    if number in batch.damage:
        policy.apply(reader, {number: batch.damage[number]}, range(number, number + 1))
    return np.array(pixels[crop]) if crop else pixels


def release(reader: Reader) -> None:
    """Stop reading ahead in this video, and wait until the decoder is back in the pool."""
    while True:
        read_ahead = _take_read_ahead(reader)
        if read_ahead is None:
            return
        read_ahead.stop()


def _take_read_ahead(reader: Reader) -> "_ReadAhead | None":
    """Take an idle `_ReadAhead` of this video out of the pool, if there is one."""

    def first_of_this_video(idle: list[_ReadAhead]) -> _ReadAhead | None:
        for read_ahead in idle:
            if read_ahead.token == reader.token:
                return read_ahead
        return None

    return READ_AHEADS.take(first_of_this_video)


class _ReadAhead:
    """Follows one viewer's way through one video, and holds the frames that were read ahead for it."""

    def __init__(self, token: str) -> None:
        self.token = token  # of the video's reader
        self._last_frame = -1
        self._forward_steps = 0  # requests in a row that were each for the next frame
        self._batch = Batch(range(0), [], {})  # the latest that was taken from `_upcoming`
        self._look_ahead: LookAhead[Batch] | None = None
        self._upcoming: Iterator[Batch] = iter(())

    def batch_with(self, reader: Reader, number: int) -> Batch:
        """Return a batch that holds frame `number`: one that was read ahead, or else just that frame.

        If the viewer seems to be playing forwards, this also starts to read ahead.
        """
        step = number - self._last_frame
        self._last_frame = number
        self._forward_steps = self._forward_steps + 1 if step == 1 else 0
        batch_frames = max(1, min(MOST_BATCH_FRAMES, BATCH_BYTES // reader.frame_bytes))

        # A viewer that falls behind drops frames, so a short hop is still playing.
        if self._look_ahead and 0 < step <= AHEAD_BATCHES * batch_frames:
            reader.streams[reader.segment_of(number)].source.check_unchanged()
            # If this frame is at fault, or it is this caller that has given up, the read below raises again.
            with contextlib.suppress(Exception, Unwanted):
                while number not in self._batch.frames:
                    self._batch = next(self._upcoming)
                return self._batch

        self.stop()
        _, threads = divide_threads(1)
        if step == 1:
            threads = reader.threads_for_long_pass(threads)
        batch = RunReader(reader, range(number, number + 1), threads, stepping=True).read(1)
        if self._forward_steps >= STEPS_OF_PLAYING and threads > 1:
            batches = _batches_from(reader, number + 1, batch_frames, threads)
            self._look_ahead = LookAhead([batches], 1, AHEAD_BATCHES, eager=True)
            self._upcoming = iter(self._look_ahead.start())
        return batch

    def stop(self) -> None:
        """Wait for the thread that reads ahead to end, and drop what it has read."""
        if self._look_ahead:
            self._look_ahead.pause()
        self._look_ahead = None
        self._upcoming = iter(())
        self._batch = Batch(range(0), [], {})


def _batches_from(reader: Reader, first_frame: int, most_frames: int, threads: int) -> Iterator[Batch]:
    """Read from `first_frame` to the end of the video, in batches that grow from one frame to `most_frames`.

    Each batch hands its decoder back, so that a step backwards finds the pictures that it passed.
    """
    start = first_frame
    while start < reader.frames.stop:
        grown_count = 1 + (start - first_frame) // GROWTH_FRAMES
        count = min(most_frames, grown_count, reader.frames.stop - start)
        yield RunReader(reader, range(start, start + count), threads, stepping=True).read(count)
        start += count


READ_AHEADS: IdlePool[_ReadAhead] = IdlePool()
