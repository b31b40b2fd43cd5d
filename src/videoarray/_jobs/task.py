"""What every task of a job does: put batches through the function, and save the results on the way."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions import batching
from videoarray._expressions.batching import Batching, Labels
from videoarray._jobs import outputs
from videoarray._jobs.calls import Model, Presence
from videoarray._model.index import Ints
from videoarray._model.pieces import Arrays, Piece, Schema
from videoarray._runtime.limits import current_worker
from videoarray._stores.results import ResultStore

SAVE_BYTES = 2**24
SAVE_SECONDS = 5.0
REPORT_SECONDS = 0.25


@dataclass(frozen=True)
class Job:
    """What all tasks of one call share."""

    call_id: str
    batching: Batching
    keywords: tuple[str, ...]  # that `func` asks for
    pad: bool
    taken: tuple[str, ...]  # names in the result, besides the usual ones
    store: ResultStore | None
    schema: Schema | None  # of what the store holds already
    task_count: int
    client_id: str | None = None


class Worker:
    """One task's outputs, which it saves as a piece every few seconds. `describe` gives a piece's notes."""

    def __init__(
        self, job: Job, presence: Presence, key: int, start: int, describe: Callable[[Piece], list[Any]]
    ) -> None:
        self.job, self.start, self.schema, self.done = job, start, job.schema, 0
        self.pieces: list[Piece] = []
        self._presence, self._key, self._describe = presence, key, describe
        self._batches: list[Arrays] = []
        self._bytes = 0
        self._saved_at = self._reported_at = time.monotonic()

    def run(
        self,
        model: Model,
        batch: NDArray[Any],
        labels: Labels,
        keys: Ints,
        status: list[int],
        where: Callable[[], str],
    ) -> None:
        """`labels` cover the whole batch; the rising `keys` and `status` only its own frames."""
        job, (before, _) = self.job, self.job.batching.overlap
        numbers, times = (labels[name][before : before + len(keys)].copy() for name in ("frames", "times"))
        padding = (job.batching.size - len(keys)) * job.pad
        output = batching.call(model, *batching.filled(batch, labels, padding), job.keywords, where)
        try:
            schema, arrays = outputs.checked(output, numbers, keys, job.batching.overlap, padding, job.taken)
            self.schema = outputs.merged(self.schema, schema, numbers)
        except (TypeError, ValueError) as error:
            error.add_note(f"The batch was {where()}.")
            raise
        own: Arrays = {
            "frame": keys,
            "status": np.array(status, np.uint8),
            "_number": numbers,
            "_time": times,
        }
        self._batches.append(own | arrays)
        self._bytes += sum(array.nbytes for array in arrays.values())
        if self._bytes > SAVE_BYTES or time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.flush()
        self.done += len(keys)
        self._report()

    def flush(self) -> None:
        if self._batches and self.schema is not None:
            piece, self._batches = outputs.joined(self.start, self.schema, self._batches), []
            self.pieces.append(self._saved(replace(piece, notes=self._describe(piece))))
            self.start, self._bytes, self._saved_at = piece.stop, 0, time.monotonic()

    def _saved(self, piece: Piece) -> Piece:
        """A piece that cannot be saved from here keeps its arrays, and the client saves it."""
        with contextlib.suppress(OSError):
            if self.job.store and (self._presence.report or self.job.store.takes_pieces()):
                return self.job.store.save(piece)
        return piece

    def _report(self) -> None:
        if local := self._presence.report:
            local(self._key, self.done)
        elif time.monotonic() - self._reported_at > REPORT_SECONDS and (worker := current_worker()):
            worker.log_event(self.job.call_id, (self._key, self.done))
            self._reported_at = time.monotonic()
