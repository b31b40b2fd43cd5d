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
from videoarray._inference.calls import Code, Presence, presence_of
from videoarray._model.index import Ints
from videoarray._model.pieces import Arrays, Piece, Schema
from videoarray._model.status import GOOD
from videoarray._model.wording import frame_ranges
from videoarray._planning.selecting import Frames, as_array
from videoarray._reading import policy
from videoarray._reading.batches import batches
from videoarray._reading.excerpt import Excerpt
from videoarray._reading.frame_reader import Reader
from videoarray._runtime.buffers import BUFFERS
from videoarray._runtime.limits import current_worker
from videoarray._runtime.threads import share
from videoarray._stores.results import ResultStore

SAVE_BYTES = 2**24
SAVE_SECONDS = 5.0
REPORT_SECONDS = 0.25
LONG_TASK_FRAMES = 4096


@dataclass(frozen=True)
class Job:
    """What all tasks of one call share."""

    call_id: str
    batch_size: int
    overlap: tuple[int, int]
    length: int
    store: ResultStore | None
    schema: Schema | None  # of what the store holds already
    task_count: int
    client_id: str | None = None


def run_task(job: Job, code: Code, part: Excerpt, start: int, frames: Frames) -> list[Piece]:
    """`start` is the place of ``frames[0]`` among all the frames to be done."""
    presence = presence_of(job.call_id, job.client_id)
    with presence.working():
        saver = _Saver(job.store, job.schema, start)
        if current_worker() and len(frames) > LONG_TASK_FRAMES:  # else not worth listing the store
            saver.take_up(len(frames))
        first = saver.start - start
        if first == len(frames) or not (model := presence.model(code)):
            return saver.pieces
        report = _reporter(job, presence, start)
        threads = share(job.task_count)[1]
        try:
            for numbers, batch, status in _batches(
                job, part.reader, as_array(frames[first:]), threads, presence.stopped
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


def _reporter(job: Job, presence: Presence, start: int) -> Callable[[int], None]:
    worker, last = current_worker(), time.monotonic()

    def report(done: int) -> None:
        nonlocal last
        if local := presence.report:
            local(start, done)
        elif worker and time.monotonic() - last > REPORT_SECONDS:
            worker.log_event(job.call_id, (start, done))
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
    wanted = range(needed[0], needed[-1] + 1) if needed[-1] - needed[0] + 1 == len(needed) else needed

    def new_batch(numbers: Frames) -> NDArray[Any]:
        return BUFFERS.empty((len(numbers), *reader.frame_shape), reader.dtype)

    read = batches(reader, wanted, *((1, threads) if shared else (job.batch_size, threads, new_batch)))
    recent: dict[int, NDArray[Any]] = {}  # func may write to its batch, so shared frames are kept apart
    damage: policy.Damage = {}
    spans = ((at, min(b, at + job.batch_size)) for a, b in stretches for at in range(a, b, job.batch_size))
    for start, stop in spans:
        numbers = frames[start:stop]
        if shared:
            pixels = new_batch(
                padded := np.arange(numbers[0] - before, numbers[-1] + after + 1).clip(0, job.length - 1)
            )
            for row, number in enumerate(padded.tolist()):
                if number not in recent:
                    _, (recent[number],), found = next(read)
                    damage |= found
                pixels[row] = recent[number]
                if len(recent) > shared:
                    del recent[next(iter(recent))]
        else:
            _, pixels, damage = next(read)
        policy.check(reader, damage, wanted)
        if stopped.is_set():
            return
        yield numbers, pixels, np.array([damage.get(n, [GOOD])[0] for n in numbers.tolist()], np.uint8)
        del pixels


class _Saver:
    """Gathers a task's outputs, and saves them as a piece every few seconds."""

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
