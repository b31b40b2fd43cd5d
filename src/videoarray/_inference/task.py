"""One task of `map_frames`: stream a run of GOPs through the function, saving results on the way."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from videoarray._inference import batching, outputs
from videoarray._inference.batching import Batching, Labels
from videoarray._inference.calls import Code, Presence, presence_of
from videoarray._inference.feeds import Feed
from videoarray._model.index import Ints
from videoarray._model.pieces import Arrays, Piece, Schema
from videoarray._model.status import GOOD
from videoarray._planning.selecting import Frames, as_array
from videoarray._reading.policy import Damage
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
    batching: Batching
    keywords: tuple[str, ...]  # that `func` asks for
    store: ResultStore | None
    schema: Schema | None  # of what the store holds already
    task_count: int
    client_id: str | None = None


@dataclass(frozen=True, eq=False)
class Input:
    """Where a task gets its batches, and the labels of the rows that it needs."""

    feed: Feed
    labels: Labels


def run_task(job: Job, code: Code, source: Input, start: int, rows: Frames) -> list[Piece]:
    """`start` is the place of ``rows[0]`` among all the rows to be done."""
    presence, how, feed, known = (
        presence_of(job.call_id, job.client_id),
        job.batching,
        source.feed,
        source.labels,
    )
    with presence.working():
        saver, needed = _Saver(job.store, job.schema, start), how.needed(as_array(rows))
        if current_worker() and len(rows) > LONG_TASK_FRAMES:  # else not worth listing the store
            saver.take_up(len(rows))
        done = saver.start - start
        if done == len(rows) or not (model := presence.model(code)):
            return saver.pieces
        report, left = _reporter(job, presence, start), as_array(rows[done:])
        damage: Damage = {}
        batches = feed.batches(how, left, share(job.task_count)[1], damage)
        try:
            for own, padded in how.spans(left):
                if presence.stopped.is_set():
                    break
                labels = {name: values[needed.searchsorted(padded)] for name, values in known.items()}
                numbers = known["frames"][needed.searchsorted(own)]
                output = batching.call(model, next(batches), labels, job.keywords, numbers)
                status = np.array([damage.get(number, [GOOD])[0] for number in numbers.tolist()], np.uint8)
                saver.add(own, numbers, status, *outputs.checked(output, numbers, own, how.overlap))
                del output
                report(done := done + len(own))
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

    def add(
        self, rows: Ints, frames: Ints, status: NDArray[np.uint8], schema: Schema, arrays: Arrays
    ) -> None:
        self._schema = outputs.merged(self._schema, schema, frames)
        self._batches.append({"frame": rows, "status": status, **arrays})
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
