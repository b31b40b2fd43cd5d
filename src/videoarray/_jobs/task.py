"""Do the tasks of a job: stream their rows through the function in batches, and save the results on the way.

`run_task` does one task, beside others. `run_in_order` does them all on the calling thread, as a loop would.
Both get their batches from `feeding`, and give each to a `_Saver`, which calls `func` and makes the pieces.
"""

import contextlib
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from videoarray._expressions.nodes.base import Read
from videoarray._expressions.traversal import needed_rows
from videoarray._jobs import array_checksums, feeding, opening, outputs
from videoarray._jobs.calling import Caller
from videoarray._jobs.carry import State
from videoarray._jobs.feeding import BatchPart
from videoarray._jobs.job_state import JobState, state_of
from videoarray._jobs.model import LIVE, Code, Model
from videoarray._jobs.plan import RowRange, Task
from videoarray._jobs.shared import SharedSettings, TaskResult
from videoarray._model.entries import PacketChecksums, VideoRows
from videoarray._model.pieces import Arrays, Piece, bytes_in
from videoarray._model.wording import error_text
from videoarray._planning.selecting import as_array
from videoarray._reading import packet_checksums
from videoarray._runtime.limits import current_worker
from videoarray._runtime.threads import divide_threads
from videoarray._stores.results import ResultStore
from videoarray._video_sets.sources import BAD_FILE

# Outputs are saved as a piece once they exceed either of these.
SAVE_BYTES = 2**24
SAVE_SECONDS = 5.0
REPORT_SECONDS = 0.25  # between a worker's reports of its progress
LONG_TASK_ROWS = 4096  # a longer task looks for the pieces of a worker that died at it


def run_task(shared: SharedSettings, code: Code, task: Task) -> TaskResult:
    """Do one task, unless the job has been stopped. The result has any work that it hands back."""
    process = state_of(shared.job_id, shared.client_id)
    result = TaskResult(task.number)
    with process.working():
        if process.stopped.is_set():
            return result
        saver = _Saver(shared, process, code, result)
        task = _without_rows_of_dead_worker(shared, task, saver)
        task = _with_usable_states(shared, process, code, task)
        batches = _batches_of(shared, task, result)
        with contextlib.closing(batches), saver:
            _compute(task, batches, saver)
    return result


def _compute(task: Task, batches: Iterable[list[BatchPart]], saver: "_Saver") -> None:
    """Give a task's batches to the saver, until they end, the job is stopped, or the task ends early."""
    for parts in batches:
        was_stopped = not saver.add(parts, is_trial=task.is_trial)
        if was_stopped:
            return
        if _should_hand_back(task, parts[-1], saver):
            saver.hand_back_rest(parts[-1])
            return
        parts.clear()  # so that the batch's memory can serve the next


def _should_hand_back(task: Task, last_part: BatchPart, saver: "_Saver") -> bool:
    """True if a task should end here: as a trial that has worked, or for the client to save its state."""
    has_given_rows = last_part.offset >= 0
    if len(task.row_ranges) != 1 or not has_given_rows:
        return False
    return task.is_trial or saver.unsaved_state is not None


def run_in_order(
    shared: SharedSettings,
    code: Code,
    tasks: Sequence[Task],
    number: int,
    receive: Callable[[TaskResult], object],
    *,
    ahead: bool,
) -> None:
    """Do all the tasks on this thread, as one task of that `number`. `receive` gets each piece at once.

    With `ahead`, the other cores open and decode meanwhile.
    """
    process = state_of(shared.job_id)
    result = TaskResult(number)
    _, cores = divide_threads(1)
    tasks = [_with_usable_states(shared, process, code, task) for task in tasks]
    opening_threads = cores if ahead else 1
    row_ranges = opening.ranges_in_order(
        tasks, shared.opening, shared.batching, result.outcomes, opening_threads
    )
    if ahead:
        batches = feeding.batches_ahead(shared, tasks, row_ranges, result.outcomes, cores)
    else:
        batches = feeding.batches(shared, row_ranges, result.outcomes, cores)
    with contextlib.closing(batches), _Saver(shared, process, code, result, receive) as saver:
        for parts in batches:
            saver.add(parts)
            parts.clear()  # so that the batch's memory can serve the next


def _without_rows_of_dead_worker(shared: SharedSettings, task: Task, saver: "_Saver") -> Task:
    """What is left of a long task, if dask has started it again after a worker died that had saved a part."""
    store = shared.store
    if len(task.row_ranges) != 1:
        return task
    (row_range,) = task.row_ranges
    is_long = len(row_range.rows) > LONG_TASK_ROWS or shared.batching.is_serial
    if not (current_worker() and is_long and store and store.takes_pieces()):
        return task  # it is not worth listing the store

    pieces = _adopt_saved_pieces(store, row_range, saver)
    saved_stop = pieces[-1].stop if pieces else row_range.start
    rest = row_range.after(saved_stop - row_range.start, shared.batching)
    if shared.signer:
        state = shared.signer.latest(store, pieces, row_range.entry, saved_stop)
        rest = rest._replace(state=state or row_range.state)
    return replace(task, row_ranges=[rest])


def _adopt_saved_pieces(store: ResultStore, row_range: RowRange, saver: "_Saver") -> list[Piece]:
    """Add to the saver's result the pieces in the store that cover a range from its start on, with no gap."""
    adopted = []
    next_row = row_range.start
    range_stop = row_range.start + len(row_range.rows)
    for saved in store.pieces.names():
        if saved.start != next_row or saved.stop > range_stop:
            continue
        piece = store.pieces.piece(saved.name)
        if piece is None or len(piece.contents) != 1:
            continue
        (rows,) = piece.contents
        if rows.video.id == row_range.entry.id and rows.start == next_row and saver.adopt(piece):
            adopted.append(piece)
            next_row = piece.stop
    return adopted


def _with_usable_states(shared: SharedSettings, process: JobState, code: Code, task: Task) -> Task:
    """The task with only such states as this process can load. That decides which rows must be read."""
    goes_on = any(row_range.state or row_range.start for row_range in task.row_ranges)
    may_have_state = goes_on or any(video.state for video in task.videos)
    if not (shared.batching.is_serial and may_have_state):
        return task
    model = process.model(code)
    if not model:  # the job was stopped
        return task
    with shared.gate.passed():
        row_ranges = [
            row_range._replace(state=model.usable_state(row_range.entry, row_range.state, shared.signer))
            for row_range in task.row_ranges
        ]
        videos = [
            video._replace(state=model.usable_state(video.entry, video.state, shared.signer))
            for video in task.videos
        ]
    return replace(task, row_ranges=row_ranges, videos=videos)


def _batches_of(
    shared: SharedSettings, task: Task, result: TaskResult
) -> Generator[list[BatchPart], None, None]:
    """A task's batches. It decodes ahead if it may wait for its turn at `func`, or has spare cores."""
    row_ranges: Iterable[RowRange | None] = task.row_ranges
    if shared.opening and task.videos:
        row_ranges = opening.ranges_to_do_now(
            task.videos, shared.opening, shared.batching, result.outcomes, result.later
        )
    _, threads = divide_threads(1 if task.is_trial else shared.task_count)
    may_wait_for_turn = shared.concurrency > 0
    has_spare_cores = shared.batching.is_serial and (threads > 1 or shared.task_count == 1)
    if (may_wait_for_turn or has_spare_cores) and not task.is_trial:
        return feeding.batches_ahead(shared, [task], row_ranges, result.outcomes, threads)
    return feeding.batches(shared, row_ranges, result.outcomes, threads)


class _RowsOfRange(NamedTuple):
    """Some rows of a `RowRange`, counted from its start."""

    row_range: RowRange
    start: int
    stop: int


@dataclass
class _UnsavedRows:
    """The outputs that will go into a task's next piece, as its rows `start` to `stop`."""

    start: int = 0
    stop: int = 0
    batches: list[Arrays] = field(default_factory=list)
    sources: list[_RowsOfRange] = field(default_factory=list)  # where the rows come from, in order
    size_bytes: int = 0

    def add(self, parts: list[BatchPart], arrays: Arrays) -> None:
        """Add the outputs of the batch that was made of these parts."""
        self.batches.append(arrays)
        for part in parts:
            stop = part.offset + part.rows
            if self.sources and self.sources[-1].row_range is part.row_range:
                self.sources[-1] = self.sources[-1]._replace(stop=stop)
            else:
                self.sources.append(_RowsOfRange(part.row_range, part.offset, stop))
        self.stop += len(arrays["frame"])
        self.size_bytes += sum(map(bytes_in, arrays.values()))


class _Saver:
    """Calls `func` on batches, and saves the outputs as a piece every few seconds and when its block ends.

    The pieces go to the task's `result`. With `receive`, that gets the result so far after each piece.
    """

    def __init__(
        self,
        shared: SharedSettings,
        process: JobState,
        code: Code,
        result: TaskResult,
        receive: Callable[[TaskResult], object] | None = None,
    ) -> None:
        self.unsaved_state: State | None = None  # of the last piece, if that could not be saved from here
        self._shared = shared
        self._process = process
        self._code = code
        self._result = result
        self._receive = receive
        self._caller = Caller(shared, shared.schema)
        self._model: Model | None = None
        self._unsaved = _UnsavedRows()
        self._saved_at = time.monotonic()
        self._reported_at = time.monotonic()

    def __enter__(self) -> "_Saver":
        return self

    def __exit__(self, *exception: object) -> None:
        """Save the rows that are done, also after an exception."""
        try:
            self._flush()
        finally:
            self._model = None

    def adopt(self, piece: Piece) -> bool:
        """Count a saved piece as this task's work. It returns False if its outputs have other types."""
        try:
            rows = np.arange(piece.start, piece.stop)
            self._caller.schema = outputs.merged(self._caller.schema, piece.schema, rows)
        except ValueError:  # it is left from a func that was at fault
            return False
        self._result.pieces.append(piece)
        self._result.done += piece.stop - piece.start
        return True

    def add(self, parts: list[BatchPart], *, is_trial: bool = False) -> bool:
        """Call `func` on one batch, and hold its outputs. It returns False if the job was stopped first."""
        first_part = parts[0]
        if first_part.begins_task:
            self._flush()
        if not self._unsaved.batches:
            first_row = first_part.row_range.start + first_part.offset
            self._unsaved = _UnsavedRows(first_row, first_row)
        with self._shared.gate.passed():
            model = self._process.model(self._code)
            if not model:
                return False
            self._model = model
            # Changes count from the first use of the variables, so that must come before the call.
            watched = model.variables if is_trial and not self._shared.concurrency else None
            output = self._caller(model, parts, self._unsaved.stop)
            if watched and watched.find_changes():
                self._result.keeps_state = True
        if output:
            self._hold(parts, output.arrays)
        return True

    def _hold(self, parts: list[BatchPart], arrays: Arrays) -> None:
        """Keep a batch's outputs for the next piece, and save that if it is due."""
        self._unsaved.add(parts, arrays)
        self._result.done += len(arrays["frame"])
        if self._unsaved.size_bytes > SAVE_BYTES or time.monotonic() - self._saved_at > SAVE_SECONDS:
            self._flush()
        self._report_progress()

    def _report_progress(self) -> None:
        """Tell the progress bar how many rows are done: directly, or from a worker every so often."""
        report_here = self._process.report
        if report_here:
            report_here(self._result.number, self._result.done)
        elif time.monotonic() - self._reported_at > REPORT_SECONDS:
            worker = current_worker()
            if worker:
                worker.log_event(self._shared.job_id, (self._result.number, self._result.done))
                self._reported_at = time.monotonic()

    def hand_back_rest(self, last_part: BatchPart) -> None:
        """End the task after this part. The client saves the piece, and starts a task for the other rows."""
        self._flush()
        row_range = last_part.row_range
        rest = row_range.after(last_part.offset + last_part.rows, self._shared.batching)
        if not len(rest.rows):
            return
        state = self.unsaved_state
        if state is None and row_range.state and row_range.state.data != LIVE:
            state = row_range.state
        self._result.later.append(Task([rest._replace(state=state)]))
        carry = self._caller.carry
        if carry and self._model and self._shared.batching.is_serial:
            self._model.keep(row_range.entry, carry)

    def _flush(self) -> None:
        """Make a piece of the rows that are held, if any, and pass the result on."""
        if self._unsaved.batches and self._caller.schema is not None:
            piece = outputs.joined(self._unsaved.start, self._caller.schema, self._unsaved.batches)
            piece = replace(piece, contents=self._contents())
            state = self._state_after(piece.contents[-1]) if piece.contents else None
            self._unsaved = _UnsavedRows()
            self._save(piece, state)
            self._saved_at = time.monotonic()
        if self._receive:
            self._receive(self._result)

    def _contents(self) -> list[VideoRows]:
        """Which rows of which videos the next piece has. A video that can no longer be read is left out."""
        contents = []
        offset = 0
        for source in self._unsaved.sources:
            row_range = source.row_range
            try:
                checksums = _checksums(self._shared, source)
            except BAD_FILE as error:
                if not self._shared.opening:
                    raise
                self._result.outcomes.append(row_range.entry.with_error(error_text(error)))
            else:
                start = row_range.start + source.start
                stop = row_range.start + source.stop
                contents.append(VideoRows(row_range.entry, start, stop, offset, checksums))
            offset += source.stop - source.start
        return contents

    def _state_after(self, last_rows: VideoRows) -> State | None:
        """The state of the carry to save with a piece that ends with these rows, if any."""
        carry = self._caller.carry
        carrys_range = self._caller.row_range
        signer = self._shared.signer
        model = self._model
        if not (carry and carrys_range and signer and model):
            return None
        ends_video = last_rows.stop == last_rows.video.row_count
        with self._shared.gate.passed(), self._caller.carry_variables(model):
            if carrys_range.entry.id == last_rows.video.id:
                return carry.state(last_rows.stop, signer, model.variables, is_last=ends_video)
            # The next video has failed in its first batch. It began with what this one left.
            return carry.first_variables(last_rows.stop, signer, model.variables) if ends_video else None

    def _save(self, piece: Piece, state: State | None) -> None:
        """Add a piece to the result, with the carry's `state`. It is saved from here if that is possible."""
        store = self._shared.store
        signer = self._shared.signer
        if state and signer:
            piece = _with_carry(piece, signer.signed(piece.contents[-1].video, state), state.stop)
        is_on_client = self._process.report is not None
        with contextlib.suppress(OSError):  # a piece that cannot be saved from here is saved by the client
            if store and (is_on_client or store.takes_pieces()):
                piece = store.save(piece)
                if state and piece.name:
                    self._drop_earlier_state(store, piece)
        self._result.pieces.append(piece)
        self.unsaved_state = None if piece.name else state

    def _drop_earlier_state(self, store: ResultStore, piece: Piece) -> None:
        """Note that this piece holds the carry's latest state, and delete the state before it."""
        carry = self._caller.carry
        if not carry:
            return
        if carry.piece:
            store.pieces.drop_carry(carry.piece)
        carry.piece = piece.name


def _with_carry(piece: Piece, signed_state: bytes, row: int) -> Piece:
    """The piece with the state that the carry of its last video had before this `row`."""
    *earlier_rows, last_rows = piece.contents
    last_rows = replace(last_rows, carry_bytes=len(signed_state), carry_row=row)
    return replace(piece, carry=signed_state, contents=[*earlier_rows, last_rows])


def _checksums(shared: SharedSettings, source: _RowsOfRange) -> PacketChecksums:
    """What a store needs to know again the packets and the arrays that some rows came from."""
    if not shared.keeps_checksums:
        return []
    row_range = source.row_range
    rows = as_array(row_range.rows[source.start : source.stop])
    if shared.batching.warmup:  # they also came from the rows that rebuilt the carry, which may be unsaved
        seen = np.concatenate([as_array(row_range.before), as_array(row_range.rows[: source.start])])
        rows = np.concatenate([shared.batching.lead(seen), rows])
    start = row_range.start + source.stop - len(rows)
    of_arrays = array_checksums.records_of(row_range.part.expression, rows, start, shared.batching)
    return [*_packet_checksums(shared, source), *of_arrays]


def _packet_checksums(shared: SharedSettings, source: _RowsOfRange) -> PacketChecksums:
    """The checksums of the packets that some rows came from, if a store needs them to know the file again."""
    expression = source.row_range.part.expression
    origin = expression.origin
    if not (isinstance(origin, Read) and any(map(packet_checksums.are_needed, origin.reader.streams))):
        return []
    batching = shared.batching.fitted(len(expression), expression.row_bytes)
    rows = batching.needed(as_array(source.row_range.rows[source.start : source.stop]))
    _, frames = needed_rows([(expression, rows)])[origin.token]
    return packet_checksums.checksums_of(origin.reader, frames)
