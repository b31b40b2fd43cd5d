"""One task of `map_frames`: stream a run of GOPs through the function."""

import contextlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from videoarray._expressions.batching import Labels
from videoarray._expressions.parts import Part
from videoarray._expressions.stream import stream
from videoarray._jobs import outputs
from videoarray._jobs.calls import Code, presence_of
from videoarray._jobs.task import Job, Worker
from videoarray._model.pieces import Piece
from videoarray._model.wording import frame_ranges
from videoarray._planning.selecting import Frames, as_array
from videoarray._reading.packet_checksums import checksums_of
from videoarray._runtime.limits import current_worker
from videoarray._runtime.threads import share

LONG_TASK_FRAMES = 4096


@dataclass(frozen=True, eq=False)
class Run:
    """Some `rows`, from position `start` among all that are to be done, and where their frames come from."""

    start: int
    rows: Frames
    part: Part
    labels: Labels  # of the rows and their neighbours
    keeps_evidence: bool


def run_frames(job: Job, code: Code, run: Run) -> list[Piece]:
    presence, how = presence_of(job.call_id, job.client_id), job.batching
    needed = how.needed(as_array(run.rows))

    def describe(piece: Piece) -> list[Any]:
        frames = np.unique(run.labels["frames"][needed.searchsorted(how.needed(piece.arrays["frame"]))])
        return checksums_of(run.part.expression.origin.reader, frames) if run.keeps_evidence else []

    with presence.working():
        worker = Worker(job, presence, run.start, run.start, describe)
        if current_worker() and len(run.rows) > LONG_TASK_FRAMES:  # else not worth listing the store
            _take_up(worker, run.start + len(run.rows))
        if worker.done == len(run.rows) or not (model := presence.model(code)):
            return worker.pieces
        left = as_array(run.rows[worker.done :])
        batches = stream(
            run.part.expression,
            [padded for _, padded in how.spans(left)],
            threads=share(job.task_count)[1],
            warn=False,
        )
        try:
            for own, padded in how.spans(left):
                if presence.stopped.is_set():
                    break
                labels = {name: values[needed.searchsorted(padded)] for name, values in run.labels.items()}
                numbers = run.labels["frames"][needed.searchsorted(own)]
                batch = next(batches)
                status = how.worst(batch.status).tolist()
                worker.run(model, batch.pixels, labels, own, status, partial(frame_ranges, numbers))
                del batch  # so that its memory can serve the next
        finally:
            worker.flush()
        return worker.pieces


def _take_up(worker: Worker, stop: int) -> None:
    """Keep what a worker that died had saved of this task."""
    if (store := worker.job.store) and store.takes_pieces():
        for first, last, name in store.pieces.names():
            if first == worker.start and last <= stop and (piece := store.pieces.piece(name)):
                with contextlib.suppress(ValueError):  # it is left from a func that was at fault
                    worker.schema = outputs.merged(worker.schema, piece.schema, np.arange(first, last))
                    worker.pieces.append(piece)
                    worker.start, worker.done = last, worker.done + last - first
