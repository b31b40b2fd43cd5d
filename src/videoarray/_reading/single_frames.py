"""One frame at a time, as a viewer or a loop asks. While it plays forwards, a thread reads a little ahead."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from videoarray._decoding.cursor import bytes_of_decoder
from videoarray._decoding.decoder import MOST_THREADS
from videoarray._planning.selecting import Crop
from videoarray._reading import policy
from videoarray._reading.batches import Batch, RunReader
from videoarray._reading.frame_reader import Reader
from videoarray._runtime.idle_pool import IdlePool
from videoarray._runtime.limits import limit
from videoarray._runtime.look_ahead import LookAhead
from videoarray._runtime.threads import Unwanted, divide_threads

STEPS_OF_PLAYING = 3  # so many steps in a row to the next frame start the reading ahead
AHEAD_BATCHES = 4
# After so many frames, batches grow by one and the decoder gets more threads. A short play wastes little.
GROWTH_FRAMES = 64
MOST_RUN_FRAMES = 64  # that a decoder is asked for at once, which bounds the bytes that it fetches ahead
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
        self._onward: _OnwardBatches | None = None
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
        if self._onward and 0 < step <= AHEAD_BATCHES * batch_frames:
            reader.streams[reader.segment_of(number)].source.check_unchanged()
            # If this frame is at fault, or it is this caller that has given up, the read below raises again.
            with contextlib.suppress(Exception, Unwanted):
                while number not in self._batch.frames:
                    self._batch = next(self._upcoming)
                    self._onward.taken_count += 1
                return self._batch

        self.stop()
        _, cores = divide_threads(1)
        threads = _threads_for_long_play(reader, 0, cores) if number == 0 else cores  # most loops begin there
        batch = RunReader(reader, range(number, number + 1), threads, stepping=True).read(1)
        if self._forward_steps >= STEPS_OF_PLAYING and cores > 1:
            self._onward = _OnwardBatches(reader, number + 1, batch_frames, cores)
            self._look_ahead = LookAhead([self._onward], 1, AHEAD_BATCHES, eager=True)
            self._upcoming = iter(self._look_ahead.start())
        return batch

    def stop(self) -> None:
        """Wait for the thread that reads ahead to end, and drop what it has read."""
        if self._look_ahead is None or self._onward is None:
            return
        self._look_ahead.pause()
        self._onward.hand_decoder_back()
        self._onward = None
        self._look_ahead = None
        self._upcoming = iter(())
        self._batch = Batch(range(0), [], {})


class _OnwardBatches:
    """An iterator of the batches from one frame to the end of the video, which grow to `most_frames`.

    While the viewer keeps up, one run serves ever more batches, since to borrow a decoder for each would cost
    a loop a tenth of its speed. Once it is as far ahead as it may be, the decoder waits in the pool.
    """

    def __init__(self, reader: Reader, first_frame: int, most_frames: int, cores: int) -> None:
        self.taken_count = 0  # of batches; the viewer's thread counts them
        self._made_count = 0
        self._reader = reader
        self._first_frame = first_frame
        self._unread = range(first_frame, reader.frames.stop)
        self._most_frames = most_frames
        self._cores = cores
        self._long_play_threads = _threads_for_long_play(reader, first_frame - 1, cores)
        self._run = RunReader(reader, range(0), cores)
        self._unpaused_frames = 0  # that it has read since it was last far enough ahead to pause

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if not self._unread:
            raise StopIteration
        growth = (self._unread.start - self._first_frame) // GROWTH_FRAMES
        batch_frames = min(self._most_frames, 1 + growth)
        if not len(self._run.unread):
            run_frames = max(batch_frames, min(self._unpaused_frames, MOST_RUN_FRAMES))
            threads = self._long_play_threads if growth else self._cores
            self._run = RunReader(self._reader, self._unread[:run_frames], threads, stepping=True)

        count = min(batch_frames, len(self._run.unread))
        batch = self._run.read(count)
        self._unread = self._unread[count:]
        self._unpaused_frames += count
        self._made_count += 1
        if self._made_count - self.taken_count >= AHEAD_BATCHES:
            self.hand_decoder_back()
        return batch

    def hand_decoder_back(self) -> None:
        """Put the decoder in the pool, where a step backwards finds the pictures that it passed."""
        self._run.stop()
        self._unpaused_frames = 0


def _threads_for_long_play(reader: Reader, frame: int, cores: int) -> int:
    """The threads of a long pass, if the pool has room for such a decoder for each video being viewed.

    Otherwise cameras that are played together would evict each other's, and seek for every frame.
    """
    threads = reader.threads_for_long_pass(cores)
    if threads == cores:
        return cores
    video_count = min(MOST_VIDEOS, 1 + len(READ_AHEADS.items()))
    stream = reader.streams[reader.segment_of(frame)]
    total_bytes = video_count * bytes_of_decoder(stream, min(threads, MOST_THREADS))
    return threads if total_bytes <= limit("decoder-memory") else cores


READ_AHEADS: IdlePool[_ReadAhead] = IdlePool()
