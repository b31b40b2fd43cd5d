"""One task of a job: stream its rows through the function in batches, and save the results on the way."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions import batching
from videoarray._expressions.batching import Batching, Labels
from videoarray._expressions.nodes import labels
from videoarray._expressions.parts import needed_rows
from videoarray._expressions.stream import stream
from videoarray._jobs import outputs, plan
from videoarray._jobs.plan import BAD_FILE, Opening, Stretch, Task
from videoarray._jobs.schedule import CallState, Code, Model, state_of
from videoarray._model.pieces import Arrays, Entry, Piece, Schema
from videoarray._model.wording import frame_ranges, printable
from videoarray._planning.selecting import as_array
from videoarray._reading import packet_checksums
from videoarray._runtime.buffers import BUFFERS
from videoarray._runtime.limits import current_worker
from videoarray._runtime.threads import share
from videoarray._stores.results import ResultStore

SAVE_BYTES = 2**24
SAVE_SECONDS = 5.0
REPORT_SECONDS = 0.25
LONG_TASK_ROWS = 4096


@dataclass(frozen=True)
class Shared:
    """What all tasks of one call share."""

    call_id: str
    batching: Batching
    keywords: tuple[str, ...]  # that `func` asks for
    pad: bool
    taken: tuple[str, ...]  # names in the result, besides the usual ones
    opening: Opening | None  # with it, a file that cannot be read gets an error, and the job goes on
    keeps_checksums: bool
    task_count: int = 1
    schema: Schema | None = None  # of what the store holds already
    store: ResultStore | None = None  # without it, the client saves the pieces
    client_id: str | None = None


@dataclass
class Result:
    """What a task gives back."""

    number: int
    done: int = 0
    pieces: list[Piece] = field(default_factory=list)
    outcomes: list[Entry] = field(default_factory=list)  # of the videos that it opened, or failed to read
    later: list[Task] = field(default_factory=list)


class _Share(NamedTuple):
    """What one stretch puts into a batch: so many `rows` from `offset` on, with their neighbours."""

    stretch: Stretch
    offset: int
    rows: int
    pixels: NDArray[Any]
    status: NDArray[np.uint8]  # of its own rows
    labels: Labels


def run_task(shared: Shared, code: Code, task: Task) -> Result:
    state, result = state_of(shared.call_id, shared.client_id), Result(task.number)
    with state.working():
        saver = _Saver(shared, state, result, task.stretches[0].start if task.stretches else 0)
        stretches: Iterable[Stretch] = [saver.resumed(stretch) for stretch in task.stretches]
        if shared.opening and task.videos:
            more = plan.opened(task.videos, shared.opening, shared.batching, result.outcomes, result.later)
            stretches = chain(stretches, more)
        try:
            for shares in _batches(shared, stretches, result.outcomes) if not state.stopped.is_set() else ():
                if not (model := state.model(code)):
                    break
                saver.add(model, shares)
                shares.clear()  # so that the batch's memory can serve the next
        finally:
            saver.flush()
    return result


def _batches(shared: Shared, stretches: Iterable[Stretch], outcomes: list[Entry]) -> Iterator[list[_Share]]:
    """Each batch, as its shares. Without an overlap, videos whose frames are alike fill batches together."""
    shares: list[_Share] = []
    for stretch in stretches:
        expression, rows = stretch.part.expression, as_array(stretch.rows)
        how = shared.batching.fitted(len(expression), expression.row_bytes)
        if shares and (shares[0].pixels.shape[1:], shares[0].pixels.dtype) != (
            expression.row_shape,
            expression.dtype,
        ):
            yield shares
            shares = []
        room, offset = -sum(own.rows for own in shares) % how.size, 0
        spans = [*how.spans(rows[:room]), *how.spans(rows[room:])]
        coming = stream(
            expression,
            [padded for _, padded in spans],
            threads=share(shared.task_count)[1],
            ahead=False,
            warn=False,
        )
        try:
            for own, padded in spans:
                batch = next(coming)
                known = labels(expression, padded)
                shares.append(_Share(stretch, offset, len(own), batch.pixels, how.worst(batch.status), known))
                offset += len(own)
                del batch
                if any(how.overlap) or sum(own.rows for own in shares) == how.size:
                    yield shares
                    shares = []
            next(coming, None)  # so that it gives its decoder back
        except BAD_FILE as error:
            if not shared.opening:
                raise
            outcomes.append(plan.unreadable(stretch.entry, error))
    if shares:
        yield shares


class _Saver:
    """Calls the function, and saves its outputs as a piece every few seconds."""

    def __init__(self, shared: Shared, state: CallState, result: Result, start: int) -> None:
        self._shared, self._state, self._result, self._schema = shared, state, result, shared.schema
        self._start = self._stop = start  # of the rows that are not yet saved
        self._batches: list[Arrays] = []
        self._origins: list[tuple[Stretch, int, int]] = []  # of those rows: from where to where in a stretch
        self._bytes = 0
        self._saved_at = self._reported_at = time.monotonic()

    def resumed(self, stretch: Stretch) -> Stretch:
        """What is left of a long stretch, after keeping what a worker that died had saved of it."""
        store, result = self._shared.store, self._result
        if not (current_worker() and len(stretch.rows) > LONG_TASK_ROWS and store and store.takes_pieces()):
            return stretch  # it is not worth listing the store
        for first, last, name in store.pieces.names():
            is_next = first == self._start and last <= stretch.start + len(stretch.rows)
            piece = store.pieces.piece(name) if is_next else None
            if piece and [(n["id"], n["start"]) for n in piece.notes] == [(stretch.entry["id"], first)]:
                with contextlib.suppress(ValueError):  # it is left from a func that was at fault
                    self._schema = outputs.merged(self._schema, piece.schema, np.arange(first, last))
                    result.pieces.append(piece)
                    self._start = self._stop = last
        result.done = self._start - stretch.start
        return stretch._replace(rows=stretch.rows[result.done :], start=self._start)

    def add(self, model: Model, shares: list[_Share]) -> None:
        shared, (before, _), count = self._shared, self._shared.batching.overlap, sum(s.rows for s in shares)
        batch, known = shares[0].pixels, shares[0].labels
        if len(shares) > 1:
            batch = BUFFERS.empty((count, *batch.shape[1:]), batch.dtype)
            np.concatenate([own.pixels for own in shares], out=batch)
            known = {name: np.concatenate([own.labels[name] for own in shares]) for name in known}
        numbers, times = (known[name][before : before + count].copy() for name in ("frames", "times"))
        keys = np.arange(self._stop, self._stop + count)

        def where() -> str:
            if not shared.opening:
                return frame_ranges(numbers)
            parts = zip(shares, np.split(numbers, np.cumsum([own.rows for own in shares])), strict=False)
            return "; ".join(f"{printable(s.stretch.entry['name'])}, {frame_ranges(own)}" for s, own in parts)

        expression = shares[0].stretch.part.expression
        padding = (shared.batching.fitted(len(expression), expression.row_bytes).size - count) * shared.pad
        output = batching.call(model, *batching.filled(batch, known, padding), shared.keywords, where)
        try:
            schema, arrays = outputs.checked(
                output, numbers, keys, shared.batching.overlap, padding, shared.taken
            )
            self._schema = outputs.merged(self._schema, schema, numbers)
        except (TypeError, ValueError) as error:
            error.add_note(f"The batch was {where()}.")
            raise
        status = np.concatenate([own.status for own in shares])
        labelled: Arrays = {"frame": keys, "status": status, "_number": numbers, "_time": times}
        self._batches.append(labelled | arrays)
        for own in shares:
            goes_on = self._origins and self._origins[-1][0] is own.stretch
            self._origins.append(
                (own.stretch, self._origins.pop()[1] if goes_on else own.offset, own.offset + own.rows)
            )
        self._stop += count
        self._bytes += sum(array.nbytes for array in arrays.values())
        if self._bytes > SAVE_BYTES or time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.flush()
        self._result.done += count
        self._report()

    def flush(self) -> None:
        if not self._batches or self._schema is None:
            return
        piece = replace(outputs.joined(self._start, self._schema, self._batches), notes=list(self._notes()))
        self._batches, self._origins, self._bytes = [], [], 0
        store = self._shared.store
        with contextlib.suppress(OSError):  # a piece that cannot be saved from here is saved by the client
            if store and (self._state.report or store.takes_pieces()):
                piece = store.save(piece)
        self._result.pieces.append(piece)
        self._start, self._saved_at = self._stop, time.monotonic()

    def _notes(self) -> Iterator[Entry]:
        """Which rows of which videos the next piece has."""
        at = 0
        for stretch, start, stop in self._origins:
            try:
                where = {"start": stretch.start + start, "stop": stretch.start + stop, "at": at}
                yield stretch.entry | where | {"checksums": self._checksums(stretch, start, stop)}
            except BAD_FILE as error:
                if not self._shared.opening:
                    raise
                self._result.outcomes.append(plan.unreadable(stretch.entry, error))
            at += stop - start

    def _checksums(self, stretch: Stretch, start: int, stop: int) -> list[Any]:
        expression, origin = stretch.part.expression, stretch.part.expression.origin
        if not (
            self._shared.keeps_checksums and any(map(packet_checksums.are_needed, origin.reader.streams))
        ):
            return []
        how = self._shared.batching.fitted(len(expression), expression.row_bytes)
        frames = needed_rows([(expression, how.needed(as_array(stretch.rows[start:stop])))])[origin.token][1]
        return packet_checksums.checksums_of(origin.reader, frames)

    def _report(self) -> None:
        progress = self._result.number, self._result.done
        if local := self._state.report:
            local(*progress)
        elif time.monotonic() - self._reported_at > REPORT_SECONDS and (worker := current_worker()):
            worker.log_event(self._shared.call_id, progress)
            self._reported_at = time.monotonic()
