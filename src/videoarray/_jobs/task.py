"""Do the tasks of a job: stream their rows through the function in batches, and save the results on the way.

`run_task` does one task, beside others. `run_in_order` does them all on the calling thread, as a loop would.
"""

import contextlib
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from videoarray._expressions.parts import needed_rows
from videoarray._jobs import feeding, opening, outputs
from videoarray._jobs.call_state import CallState, state_of
from videoarray._jobs.calling import Caller
from videoarray._jobs.carry import State
from videoarray._jobs.feeding import BatchPart
from videoarray._jobs.model import LIVE, Code, Model
from videoarray._jobs.opening import unreadable
from videoarray._jobs.plan import RowRange, Task
from videoarray._jobs.shared import Result, Shared
from videoarray._model.pieces import Arrays, Entry, Piece, bytes_in
from videoarray._planning.selecting import as_array
from videoarray._reading import packet_checksums
from videoarray._runtime.limits import current_worker
from videoarray._runtime.threads import divide_threads
from videoarray._video_sets.sources import BAD_FILE

SAVE_BYTES = 2**24
SAVE_SECONDS = 5.0
REPORT_SECONDS = 0.25
LONG_TASK_ROWS = 4096


def run_task(shared: Shared, code: Code, task: Task) -> Result:
    call, result = state_of(shared.call_id, shared.client_id), Result(task.number)
    with call.working():
        if call.stopped.is_set():
            return result
        saver = _Saver(shared, call, code, result)
        is_one_stretch = len(task.stretches) == 1
        if is_one_stretch:
            task = replace(task, stretches=[saver.resumed(task.stretches[0])])
        task = with_usable_states(shared, call, code, task)
        batches = _batches_of(shared, task, result)
        with contextlib.closing(batches), saver:
            for shares in batches:
                if not saver.add(shares, is_trial=task.is_trial):
                    break
                has_rows = shares[-1].offset >= 0
                if is_one_stretch and has_rows and (task.is_trial or saver.unsaved_state):
                    saver.hand_back_rest(shares[-1])
                    break
                shares.clear()  # so that the batch's memory can serve the next
    return result


def run_in_order(
    shared: Shared,
    code: Code,
    tasks: Sequence[Task],
    number: int,
    receive: Callable[[Result], object],
    *,
    ahead: bool,
) -> None:
    """With `ahead`, the other cores open and decode meanwhile. `receive` gets each piece at once."""
    call, result, cores = state_of(shared.call_id), Result(number), divide_threads(1)[1]
    tasks = [with_usable_states(shared, call, code, task) for task in tasks]
    stretches = opening.in_order(
        tasks, shared.opening, shared.batching, result.outcomes, cores if ahead else 1
    )
    if ahead:
        batches = feeding.batches_ahead(shared, tasks, stretches, result.outcomes, cores)
    else:
        batches = feeding.batches(shared, stretches, result.outcomes, cores)
    with contextlib.closing(batches), _Saver(shared, call, code, result, receive) as saver:
        for shares in batches:
            saver.add(shares)
            shares.clear()  # so that the batch's memory can serve the next


def with_usable_states(shared: Shared, call: CallState, code: Code, task: Task) -> Task:
    """The task with only such states as this process can load. That decides which rows must be read."""
    may_have_state = any(s.state or s.start for s in task.stretches) or any(v.state for v in task.videos)
    if not (shared.batching.is_serial and may_have_state):
        return task
    if not (model := call.model(code)):
        return task
    with shared.gate.passed():
        stretches = [
            s._replace(state=model.usable_state(s.entry, s.state, shared.signer)) for s in task.stretches
        ]
        videos = [
            video._replace(state=model.usable_state(video.entry or {}, video.state, shared.signer))
            for video in task.videos
        ]
    return replace(task, stretches=stretches, videos=videos)


def _batches_of(shared: Shared, task: Task, result: Result) -> Generator[list[BatchPart], None, None]:
    """A task decodes ahead if it may have to wait for its turn at `func`, or has cores to spare."""
    stretches: Iterable[RowRange | None] = task.stretches
    if shared.opening and task.videos:
        stretches = opening.opened(
            task.videos, shared.opening, shared.batching, result.outcomes, result.later
        )
    threads = divide_threads(1 if task.is_trial else shared.task_count)[1]
    has_spare_cores = shared.batching.is_serial and (threads > 1 or shared.task_count == 1)
    if (shared.concurrency or has_spare_cores) and not task.is_trial:
        return feeding.batches_ahead(shared, [task], stretches, result.outcomes, threads)
    return feeding.batches(shared, stretches, result.outcomes, threads)


class _Saver:
    """Calls the function, and saves its outputs as a piece every few seconds and at the end of its block.

    With `receive`, that gets the result so far after each piece.
    """

    def __init__(
        self,
        shared: Shared,
        call: CallState,
        code: Code,
        result: Result,
        receive: Callable[[Result], object] | None = None,
    ) -> None:
        self._shared, self._call, self._code = shared, call, code
        self._result, self._receive = result, receive
        self._caller = Caller(shared, shared.schema)
        self._model: Model | None = None
        self._start = self._stop = 0  # of the rows that are not yet saved
        self._batches: list[Arrays] = []
        self._origins: list[tuple[RowRange, int, int]] = []  # of those rows: from where to where in a stretch
        self._bytes = 0
        self._saved_at = self._reported_at = time.monotonic()
        self.unsaved_state: State | None = None  # of the last piece, if that could not be saved from here

    def __enter__(self) -> "_Saver":
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._flush()
        finally:
            self._model = None

    def resumed(self, stretch: RowRange) -> RowRange:
        """What is left of a long stretch, after keeping what a worker that died had saved of it."""
        store, signer, result = self._shared.store, self._shared.signer, self._result
        is_long = len(stretch.rows) > LONG_TASK_ROWS or self._shared.batching.is_serial
        if not (current_worker() and is_long and store and store.takes_pieces()):
            return stretch  # it is not worth listing the store
        end = stretch.start
        for first, last, name in store.pieces.names():
            is_next = first == end and last <= stretch.start + len(stretch.rows)
            piece = store.pieces.piece(name) if is_next else None
            if piece and [(n["id"], n["start"]) for n in piece.notes] == [(stretch.entry["id"], first)]:
                with contextlib.suppress(ValueError):  # it is left from a func that was at fault
                    self._caller.schema = outputs.merged(
                        self._caller.schema, piece.schema, np.arange(first, last)
                    )
                    result.pieces.append(piece)
                    end = last
        result.done = end - stretch.start
        state = signer and signer.latest(store, result.pieces, stretch.entry, end)
        return stretch.after(result.done, self._shared.batching)._replace(state=state or stretch.state)

    def add(self, shares: list[BatchPart], *, is_trial: bool = False) -> bool:
        """Do one batch. False if the call was stopped before that."""
        first_row = shares[0].stretch.start + shares[0].offset
        if shares[0].begins_task:
            self._flush()
        if not self._batches:
            self._start = self._stop = first_row
        with self._shared.gate.passed():
            if not (model := self._call.model(self._code)):
                return False
            self._model = model
            variables = model.variables if is_trial and not self._shared.concurrency else None
            output = self._caller(model, shares, self._stop)
            if variables and variables.find_changes():
                self._result.keeps_state = True
        if output:
            self._hold(shares, output.arrays)
        return True

    def hand_back_rest(self, last: BatchPart) -> None:
        """End the task after this share. The client saves the piece, and starts a task for the other rows."""
        self._flush()
        stretch, carry = last.stretch, self._caller.carry
        rest = stretch.after(last.offset + last.rows, self._shared.batching)
        saved_state = stretch.state if stretch.state and stretch.state.data != LIVE else None
        if len(rest.rows):
            self._result.later.append(Task([rest._replace(state=self.unsaved_state or saved_state)]))
            if carry and self._model and self._shared.batching.is_serial:
                self._model.keep(stretch.entry, carry)

    def _hold(self, shares: list[BatchPart], arrays: Arrays) -> None:
        self._batches.append(arrays)
        for part in shares:
            goes_on = self._origins and self._origins[-1][0] is part.stretch
            start = self._origins.pop()[1] if goes_on else part.offset
            self._origins.append((part.stretch, start, part.offset + part.rows))
        self._stop += len(arrays["frame"])
        self._bytes += sum(map(bytes_in, arrays.values()))
        self._result.done += len(arrays["frame"])
        if self._bytes > SAVE_BYTES or time.monotonic() - self._saved_at > SAVE_SECONDS:
            self._flush()
        self._report()

    def _flush(self) -> None:
        if self._batches and self._caller.schema is not None:
            piece = outputs.joined(self._start, self._caller.schema, self._batches)
            piece = replace(piece, notes=list(self._notes()))
            state = self._state_after(piece.notes[-1]) if piece.notes else None
            self._batches, self._origins, self._bytes = [], [], 0
            self._save(piece, state)
            self._saved_at = time.monotonic()
        if self._receive:
            self._receive(self._result)

    def _state_after(self, note: Entry) -> State | None:
        """The state to save with a piece whose last rows are those of `note`."""
        carry, stretch = self._caller.carry, self._caller.stretch
        signer, model = self._shared.signer, self._model
        if not (carry and stretch and signer and model):
            return None
        is_last = note["stop"] == note["rows"]
        with self._shared.gate.passed(), self._caller.own_variables(model):
            if stretch.entry["id"] == note["id"]:
                return carry.state(note["stop"], signer, model.variables, is_last=is_last)
            # The next video has failed in its first batch. It began with what this one left.
            return carry.first_variables(note["stop"], signer, model.variables) if is_last else None

    def _save(self, piece: Piece, state: State | None) -> None:
        store, signer, carry = self._shared.store, self._shared.signer, self._caller.carry
        if state and signer:
            piece = replace(piece, carry=signer.signed(piece.notes[-1], state))
            piece.notes[-1] |= {"carry": len(piece.carry), "carry_row": state.stop}
        with contextlib.suppress(OSError):  # a piece that cannot be saved from here is saved by the client
            if store and (self._call.report or store.takes_pieces()):
                piece = store.save(piece)
                if carry and state and piece.name:
                    if carry.piece:
                        store.pieces.drop_carry(carry.piece)
                    carry.piece = piece.name
        self._result.pieces.append(piece)
        self.unsaved_state = None if piece.name else state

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

    def _checksums(self, stretch: RowRange, start: int, stop: int) -> list[Any]:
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
        if local := self._call.report:
            local(*progress)
        elif time.monotonic() - self._reported_at > REPORT_SECONDS and (worker := current_worker()):
            worker.log_event(self._shared.call_id, progress)
            self._reported_at = time.monotonic()
