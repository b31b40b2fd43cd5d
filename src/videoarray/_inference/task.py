"""One task of `map_frames`: stream a run of GOPs through the function, saving results on the way."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._inference import outputs
from videoarray._inference.calls import Code, Run, run_for
from videoarray._inference.outputs import Arrays, Piece, Schema
from videoarray._model.index import Ints
from videoarray._model.wording import frame_ranges
from videoarray._planning.selecting import Frames, as_array
from videoarray._reading.frame_reader import Part, Reader
from videoarray._reading.frames import Frame
from videoarray._runtime.buffers import BUFFERS
from videoarray._runtime.limits import current_worker, thread_budget
from videoarray._stores.results import ResultStore

SAVE_BYTES = 2**24
SAVE_SECONDS = 5.0
REPORT_SECONDS = 0.25
LONG_TASK_FRAMES = 4096


@dataclass(frozen=True)
class Job:
    """What all tasks of one call share."""

    run_id: str
    batch_size: int
    overlap: tuple[int, int]
    length: int
    store: ResultStore | None
    schema: Schema | None  # of what the store holds already
    task_count: int
    client_id: str | None = None


def run_task(job: Job, code: Code, part: Part, start: int, frames: Frames) -> list[Piece]:
    """`start` is the place of ``frames[0]`` among all the frames to be done."""
    run = run_for(job.run_id, job.client_id)
    with run.working():
        saver = _Saver(job.store, job.schema, start)
        if current_worker() and len(frames) > LONG_TASK_FRAMES:  # else not worth listing the store
            saver.take_up(len(frames))
        first = saver.start - start
        if first == len(frames) or not (model := run.model(code)):
            return saver.pieces
        report = _reporter(job, run, start)
        threads = max(1, thread_budget() // job.task_count)
        try:
            for numbers, batch, status in _batches(
                job, part.reader, as_array(frames[first:]), threads, run.stopped
            ):
                try:
                    output = model(batch)
                except Exception as error:
                    error.add_note(f"func raised this for {frame_ranges(numbers)}")
                    raise
                saver.add(numbers, status, *outputs.checked(output, numbers, job.overlap))
                del batch, output
                report(first := first + len(numbers))
        finally:
            saver.flush()
        return saver.pieces


def _reporter(job: Job, run: Run, start: int) -> Callable[[int], None]:
    worker, last = current_worker(), time.monotonic()

    def report(done: int) -> None:
        nonlocal last
        if local := run.report:
            local(start, done)
        elif worker and time.monotonic() - last > REPORT_SECONDS:
            worker.log_event(job.run_id, (start, done))
            last = time.monotonic()

    return report


def _batches(
    job: Job, reader: Reader, frames: Ints, threads: int, stopped: threading.Event
) -> Iterator[tuple[Ints, NDArray[Any], NDArray[np.uint8]]]:
    """With an overlap a batch holds consecutive frames, so that each has its true neighbours."""
    (before, after), shared = job.overlap, sum(job.overlap)
    breaks = (np.flatnonzero(np.diff(frames) > 1) + 1).tolist() if shared else []
    stretches = list(pairwise([0, *breaks, len(frames)]))
    needed = frames
    if shared:
        around = [np.arange(frames[a] - before, frames[b - 1] + after + 1) for a, b in stretches]
        needed = np.unique(np.concatenate(around).clip(0, job.length - 1))
    whole = needed[-1] - needed[0] + 1 == len(needed)
    stream = reader.pending(range(needed[0], needed[-1] + 1) if whole else needed, threads)
    recent: dict[int, Frame] = {}
    spans = ((at, min(b, at + job.batch_size)) for a, b in stretches for at in range(a, b, job.batch_size))
    for start, stop in spans:
        numbers = padded = frames[start:stop]
        if shared:
            padded = np.arange(numbers[0] - before, numbers[-1] + after + 1).clip(0, job.length - 1)
        batch = BUFFERS.empty((len(padded), *reader.frame_shape), reader.dtype)
        status = np.empty(len(padded), np.uint8)
        for row, number in enumerate(padded.tolist()):
            if stopped.is_set():
                return
            if shared:  # func may write to its batch, so the frames that two batches share are kept apart
                frame = recent[number] = recent.get(number) or next(stream).frame()
                batch[row], status[row] = frame.pixels, frame.status
                if len(recent) > shared:
                    del recent[next(iter(recent))]
            else:
                pending = next(stream)
                pending.write(batch[row])
                status[row] = pending.status
        yield numbers, batch, status[before : before + len(numbers)]
        del batch
    next(stream, None)  # hands the decoder back


class _Saver:
    def __init__(self, store: ResultStore | None, schema: Schema | None, start: int) -> None:
        self.store, self.start = store, start
        self.pieces: list[Piece] = []
        self._schema = schema
        self._batches: list[Arrays] = []
        self._bytes, self._saved_at = 0, time.monotonic()

    def take_up(self, count: int) -> None:
        """Keep what a worker that died had saved of this task."""
        if self.store and self.store.takes_pieces():
            stop = self.start + count
            for first, last, name in self.store.piece_names():
                if first == self.start and last <= stop and (piece := self.store.piece(name)):
                    with contextlib.suppress(ValueError):  # it is left from a func that was at fault
                        self._schema = outputs.merged(self._schema, piece.schema, np.arange(first, last))
                        self.pieces.append(piece)
                        self.start = last

    def add(self, frames: Ints, status: NDArray[np.uint8], schema: Schema, arrays: Arrays) -> None:
        self._schema = outputs.merged(self._schema, schema, frames)
        self._batches.append({"frame": frames, "status": status, **arrays})
        self._bytes += sum(array.nbytes for array in arrays.values())
        if self._bytes > SAVE_BYTES or time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._batches and self._schema is not None:
            piece, self._batches = outputs.joined(self.start, self._schema, self._batches), []
            self.pieces.append(self._saved(piece))
            self.start, self._bytes, self._saved_at = piece.stop, 0, time.monotonic()

    def _saved(self, piece: Piece) -> Piece:
        """A piece that cannot be saved from here keeps its arrays, and the client saves it."""
        with contextlib.suppress(OSError):
            if self.store and self.store.takes_pieces():
                return self.store.save(piece)
        return piece
