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

STEPS_OF_PLAYING = 3
AHEAD_BATCHES = 4
GROWTH_FRAMES = 64  # batches grow by a frame after so many, so that a short play wastes little
BATCH_BYTES, MOST_BATCH_FRAMES = 2**20, 8  # small frames change threads in batches, since each change costs
MOST_VIDEOS = 4  # the cameras of one rig are played together


def one_frame(reader: Reader, number: int, crop: Crop = ()) -> NDArray[Any]:
    """A frame as an array of the user's own, under the error policy."""
    ahead = READ_AHEADS.take(lambda idle: next((one for one in idle if one.token == reader.token), None))
    ahead = ahead or _ReadAhead(reader.token)
    batch = ahead.batch_with(reader, number)
    row = number - int(batch.frames[0])
    pixels, batch.pixels[row] = batch.pixels[row], None
    READ_AHEADS.put(ahead, lambda idle: idle[:-MOST_VIDEOS])
    if number in batch.damage:
        policy.apply(reader, {number: batch.damage[number]}, range(number, number + 1))
    return np.array(pixels[crop]) if crop else pixels


def release(reader: Reader) -> None:
    """Stop reading ahead, and wait until the decoder is back in the pool."""
    while ahead := READ_AHEADS.take(
        lambda idle: next((one for one in idle if one.token == reader.token), None)
    ):
        ahead.stop()


class _ReadAhead:
    """Follows one viewer's way through one video, and holds the frames that were read ahead for it."""

    def __init__(self, token: str) -> None:
        self.token, self._last, self._steps = token, -1, 0
        self._batch = Batch(range(0), [], {})
        self._ahead: LookAhead[Batch] | None = None
        self._coming: Iterator[Batch] = iter(())

    def batch_with(self, reader: Reader, number: int) -> Batch:
        step, size = number - self._last, max(1, min(MOST_BATCH_FRAMES, BATCH_BYTES // reader.frame_bytes))
        self._last, self._steps = number, self._steps + 1 if step == 1 else 0
        # A viewer that falls behind drops frames, so a short hop is still playing.
        if self._ahead and 0 < step <= AHEAD_BATCHES * size:
            reader.streams[reader.segment_of(number)].source.check_unchanged()
            # If this frame is at fault, or it is this caller that has given up, the read below raises again.
            with contextlib.suppress(Exception, Unwanted):
                while number not in self._batch.frames:
                    self._batch = next(self._coming)
                return self._batch
        self.stop()
        threads = divide_threads(1)[1]
        threads = reader.threads_for_long_pass(threads) if step == 1 else threads
        batch = RunReader(reader, range(number, number + 1), threads, stepping=True).read(1)
        if self._steps >= STEPS_OF_PLAYING and threads > 1:
            self._ahead = LookAhead(
                [_following(reader, number + 1, size, threads)], 1, AHEAD_BATCHES, eager=True
            )
            self._coming = iter(self._ahead.start())
        return batch

    def stop(self) -> None:
        if self._ahead:
            self._ahead.pause()
        self._ahead, self._coming, self._batch = None, iter(()), Batch(range(0), [], {})


def _following(reader: Reader, first: int, size: int, threads: int) -> Iterator[Batch]:
    """Each batch hands its decoder back, so that a step backwards finds the pictures that it passed."""
    start = first
    while start < reader.frames.stop:
        count = min(size, 1 + (start - first) // GROWTH_FRAMES, reader.frames.stop - start)
        yield RunReader(reader, range(start, start + count), threads, stepping=True).read(count)
        start += count


READ_AHEADS: IdlePool[_ReadAhead] = IdlePool()
