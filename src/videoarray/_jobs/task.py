"""One task of a job: stream its rows through the function in batches, and save the results on the way."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions import batching
from videoarray._expressions.batching import Batching, Labels
from videoarray._expressions.nodes import is_lazy, labels, walk
from videoarray._expressions.parts import needed_rows
from videoarray._expressions.stream import Batch, stream
from videoarray._jobs import outputs
from videoarray._jobs.carry import Carry, Signer, State, say_replay
from videoarray._jobs.opening import BAD_FILE, Opening, opened, unreadable
from videoarray._jobs.plan import Stretch, Task
from videoarray._jobs.schedule import CallState, Code, Model, state_of
from videoarray._model.pieces import Arrays, Entry, Piece, Schema
from videoarray._model.wording import error_text, frame_ranges, printable
from videoarray._planning.selecting import as_array
from videoarray._reading import packet_checksums
from videoarray._runtime.buffers import BUFFERS
from videoarray._runtime.limits import current_worker
from videoarray._runtime.look_ahead import LookAhead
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
    signer: Signer | None = None  # with it, a carry is saved
    is_named: bool = False  # a video's `source` is its name in a mapping


@dataclass
class Result:
    """What a task gives back."""

    number: int
    done: int = 0
    pieces: list[Piece] = field(default_factory=list)
    outcomes: list[Entry] = field(default_factory=list)  # of the videos that it opened, or failed to read
    later: list[Task] = field(default_factory=list)


class _Share(NamedTuple):
    """What one stretch puts into a batch: its rows from `offset` on, with their neighbours.

    Rows that only bring a carry up to date have a negative `offset`.
    """

    stretch: Stretch
    offset: int
    pixels: NDArray[Any]
    labels: Labels  # for `func`
    own: Arrays  # the status, number and time of each of its own rows
    carry: Carry | None

    @property
    def rows(self) -> int:
        return len(self.own["status"])


def run_task(shared: Shared, code: Code, task: Task) -> Result:
    state, result = state_of(shared.call_id, shared.client_id), Result(task.number)
    with state.working():
        saver = _Saver(shared, state, result, task.stretches[0].start if task.stretches else 0)
        stretches: Iterable[Stretch] = task.stretches
        if is_one := len(task.stretches) == 1:
            stretches = [saver.resumed(task.stretches[0])]
        elif shared.opening and task.videos:
            stretches = opened(task.videos, shared.opening, shared.batching, result.outcomes, result.later)
        try:
            batches = _batches(shared, stretches, result.outcomes, lambda: state.model(code))
            for shares in batches if not state.stopped.is_set() else ():
                if not (model := state.model(code)):
                    break
                saver.add(model, shares)
                if is_one and saver.unsaved_state:  # the client saves its piece, and starts the next task
                    rest = shares[0].stretch.after(shares[0].offset + shares[0].rows, shared.batching)
                    result.later.append(Task([rest._replace(state=saver.unsaved_state)]))
                    break
                shares.clear()  # so that the batch's memory can serve the next
        finally:
            saver.flush()
    return result


def _batches(
    shared: Shared, stretches: Iterable[Stretch], outcomes: list[Entry], model: Callable[[], Model | None]
) -> Iterator[list[_Share]]:
    """Each batch, as its shares. Videos whose frames are alike fill batches together where they can."""
    shares: list[_Share] = []
    for stretch in (stretch for stretch in stretches if len(stretch.rows)):
        expression, rows, carry = stretch.part.expression, as_array(stretch.rows), None
        how = shared.batching.fitted(len(expression), expression.row_bytes)
        shape = (how.clip[0], *expression.row_shape) if how.clip else expression.row_shape
        if shares and (shares[0].pixels.shape[1:], shares[0].pixels.dtype) != (shape, expression.dtype):
            yield shares
            shares = []
        if how.carries:
            if not (code := model()):
                return
            carry = _carry_for(stretch, code, shared.signer)
        room = -sum(own.rows for own in shares) % how.size
        offset = (carry.stop or 0) - stretch.start if carry else 0
        before = as_array(stretch.before[len(stretch.before) + offset :])
        spans = [*how.spans(before), *how.spans(rows[:room]), *how.spans(rows[room:])]
        coming = _stream(shared, stretch, [padded for _, padded in spans])
        try:
            for own, padded in spans:
                batch, known = next(coming), labels(expression, padded)
                kept = {"status": how.worst(batch.status), "_number": how.own(known["frames"]).copy()}
                kept["_time"] = how.own(known["times"]).copy()
                source = (
                    np.full(len(padded), stretch.entry["name"], object)
                    if shared.is_named
                    else known["source"]
                )
                known = {name: how.shaped(values) for name, values in known.items()}
                known["source"] = how.own(source) if how.clip else source
                shares.append(_Share(stretch, offset, how.shaped(batch.pixels), known, kept, carry))
                offset += len(own)
                del batch
                if any(how.overlap) or carry or sum(own.rows for own in shares) == how.size:
                    yield shares
                    shares = []
            next(coming, None)  # so that it gives its decoder back
        except BAD_FILE as error:
            if not shared.opening:
                raise
            outcomes.append(unreadable(stretch.entry, error))
    if shares:
        yield shares


def _stream(shared: Shared, stretch: Stretch, groups: list[Any]) -> Iterator[Batch]:
    """Where the function has a core to itself and cannot be run on others, those decode ahead."""
    expression, (_, threads) = stretch.part.expression, share(shared.task_count)
    if not shared.batching.is_serial or (threads == 1 and shared.task_count > 1):
        return stream(expression, groups, threads=threads, ahead=False, warn=False)
    coming = stream(expression, groups, threads=threads * (shared.task_count > 1), warn=False)
    # On a cluster, a lazy operand can be computed only from the task's own thread.
    return coming if any(map(is_lazy, walk(expression))) else iter(LookAhead([coming], 1, 0))


def _carry_for(stretch: Stretch, model: Model, signer: Signer | None) -> Carry:
    definitions = model.definitions if signer else {}
    if stretch.state and signer:
        try:
            return Carry.loaded(stretch.state, signer, model.make_carry, definitions)
        except Exception as error:
            say_replay(stretch.entry, f"cannot be loaded ({error_text(error)})")
    return Carry(model.make_carry(), stretch.start - len(stretch.before), definitions)


class _Saver:
    """Calls the function, and saves its outputs as a piece every few seconds."""

    def __init__(self, shared: Shared, state: CallState, result: Result, start: int) -> None:
        self._shared, self._state, self._result, self._schema = shared, state, result, shared.schema
        self._start = self._stop = start  # of the rows that are not yet saved
        self._batches: list[Arrays] = []
        self._origins: list[tuple[Stretch, int, int]] = []  # of those rows: from where to where in a stretch
        self._carry: Carry | None = None  # that the last of them came from
        self._bytes = 0
        self._saved_at = self._reported_at = time.monotonic()
        self.unsaved_state: State | None = None  # of the last piece, if that could not be saved from here

    def resumed(self, stretch: Stretch) -> Stretch:
        """What is left of a long stretch, after keeping what a worker that died had saved of it."""
        store, signer, result = self._shared.store, self._shared.signer, self._result
        is_long = len(stretch.rows) > LONG_TASK_ROWS or self._shared.batching.is_serial
        if not (current_worker() and is_long and store and store.takes_pieces()):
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
        state = signer and signer.latest(store, result.pieces, stretch.entry, self._start)
        return stretch.after(result.done, self._shared.batching)._replace(state=state or stretch.state)

    def add(self, model: Model, shares: list[_Share]) -> None:
        shared, first, count = self._shared, shares[0], sum(own.rows for own in shares)
        batch, known, own = first.pixels, first.labels, first.own
        if len(shares) > 1:
            batch = BUFFERS.empty((count, *batch.shape[1:]), batch.dtype)
            np.concatenate([each.pixels for each in shares], out=batch)
            known = {name: np.concatenate([each.labels[name] for each in shares]) for name in known}
            own = {name: np.concatenate([each.own[name] for each in shares]) for name in own}
        numbers, keys = own["_number"], np.arange(self._stop, self._stop + count)

        def where() -> str:
            if not shared.opening:
                return frame_ranges(numbers)
            named = ((printable(s.stretch.entry["name"]), frame_ranges(s.own["_number"])) for s in shares)
            return "; ".join(map(", ".join, named))

        expression, carry = first.stretch.part.expression, first.carry
        padding = (shared.batching.fitted(len(expression), expression.row_bytes).size - count) * shared.pad
        if carry:
            carry.stop, padding = None, padding * (first.offset >= 0)
        func = partial(model, carry=carry.value) if carry else model
        output = batching.call(func, *batching.filled(batch, known, padding), shared.keywords, where)
        if first.offset < 0:
            return
        try:
            schema, arrays = outputs.checked(
                output, numbers, keys, shared.batching.overlap, padding, shared.taken
            )
            self._schema = outputs.merged(self._schema, schema, numbers)
        except (TypeError, ValueError) as error:
            error.add_note(f"The batch was {where()}.")
            raise
        self._batches.append({"frame": keys} | own | arrays)
        for each in shares:
            goes_on = self._origins and self._origins[-1][0] is each.stretch
            start = self._origins.pop()[1] if goes_on else each.offset
            self._origins.append((each.stretch, start, each.offset + each.rows))
        self._stop, self._carry = self._stop + count, carry
        if carry:
            carry.stop = first.stretch.start + first.offset + count
        self._bytes += sum(array.nbytes for array in arrays.values())
        if self._bytes > SAVE_BYTES or time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.flush()
        self._result.done += count
        self._report()

    def flush(self) -> None:
        if not self._batches or self._schema is None:
            return
        piece = replace(outputs.joined(self._start, self._schema, self._batches), notes=list(self._notes()))
        store, signer, carry, state = self._shared.store, self._shared.signer, self._carry, None
        last = piece.notes[-1] if piece.notes else {}
        is_open = last.get("id") == self._origins[-1][0].entry["id"] and last["stop"] < last["rows"]
        if carry and signer and is_open and (state := carry.state(signer)):
            piece = replace(piece, carry=signer.signed(last, state))
            last["carry"] = len(piece.carry)
        self._batches, self._origins, self._bytes = [], [], 0
        with contextlib.suppress(OSError):  # a piece that cannot be saved from here is saved by the client
            if store and (self._state.report or store.takes_pieces()):
                piece = store.save(piece)
                if carry and state and piece.name:
                    if carry.piece:
                        store.pieces.drop_carry(carry.piece)
                    carry.piece = piece.name
        self._result.pieces.append(piece)
        self.unsaved_state = None if piece.name else state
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
                self._result.outcomes.append(unreadable(stretch.entry, error))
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
