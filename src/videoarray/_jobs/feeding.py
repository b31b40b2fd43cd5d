"""Read the batches of some ranges of rows in order, and decode later ones while `func` is at work.

The rows are cut into *runs*, each of which takes one decoder. Runs are decoded side by side, across GOPs and
across files, and their rows are put together into batches as their turn comes. A None among the ranges ends
a batch, and marks the start of another task.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import chain, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.batching import Batching, Labels
from videoarray._expressions.labels import labels
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.window import may_keep_state, windows_in
from videoarray._expressions.parts import task_edges
from videoarray._expressions.stream import RowBatch, stream
from videoarray._expressions.traversal import has_lazy_operand
from videoarray._jobs.plan import RowRange, Task
from videoarray._jobs.shared import SharedSettings
from videoarray._model.entries import VideoEntry
from videoarray._model.index import Ints
from videoarray._model.pieces import Arrays
from videoarray._model.wording import error_text
from videoarray._planning.selecting import as_array
from videoarray._reading.iteration import HELD_RUN_BYTES, MOST_HELD_RUN_FRAMES, MOST_WORKERS
from videoarray._runtime.limits import limit
from videoarray._runtime.look_ahead import LookAhead, Sized
from videoarray._video_sets.sources import BAD_FILE


class BatchPart(NamedTuple):
    """What one range of rows puts into a batch: some of its rows, with their neighbours."""

    row_range: RowRange
    offset: int  # of its first row in that range. It is negative for rows that only bring a carry up to date.
    pixels: NDArray[Any]
    labels: Labels  # for `func`
    row_arrays: Arrays  # the status, number and time of each of its rows, without the neighbours
    begins_task: bool  # it is the first part after a None among the ranges

    @property
    def rows(self) -> int:
        return len(self.row_arrays["status"])


class _PartPlan(NamedTuple):
    """A `BatchPart` before it is read."""

    offset: int
    rows: Ints
    padded: Ints  # the rows with their neighbours, or with the rest of their clips
    batch_number: int  # of the batch that it goes into
    ends_batch: bool
    begins_task: bool


class _DecoderRun(NamedTuple):
    """Parts of one range of rows that one decoder reads, on so many `threads`."""

    row_range: RowRange
    batching: Batching  # fitted to the range's video
    plans: list[_PartPlan]
    threads: int


class _ReadFailure(NamedTuple):
    """The outcome of a video that failed while it was read."""

    outcome: VideoEntry


_Item = tuple[_PartPlan, BatchPart] | _ReadFailure


def batches(
    shared: SharedSettings, row_ranges: Iterable[RowRange | None], outcomes: list[VideoEntry], threads: int
) -> Generator[list[BatchPart], None, None]:
    """Each batch as its parts, read only when it is asked for. A video that fails is added to `outcomes`."""
    runs = _one_run_each(shared.batching, row_ranges, threads)
    return _gathered(_read_in_turn(shared, runs), outcomes)


def batches_ahead(
    shared: SharedSettings,
    tasks: Sequence[Task],
    row_ranges: Iterable[RowRange | None],
    outcomes: list[VideoEntry],
    cores: int,
) -> Generator[list[BatchPart], None, None]:
    """The same batches, decoded ahead on so many `cores`. The `row_ranges` are those of the `tasks`."""
    whole_runs = _one_run_each(shared.batching, row_ranges, cores)
    expressions = {row_range.part.expression for task in tasks for row_range in task.row_ranges}
    if may_keep_state(*expressions) or has_lazy_operand(*expressions):
        # Such functions, and operands that dask must compute, need this thread. Only the decoding runs ahead.
        return _gathered(_read_in_turn(shared, whole_runs, ahead=True), outcomes)
    if cores == 1:
        items = Sized(_read_in_turn(shared, whole_runs), 1)
        return _gathered(iter(LookAhead([items], 1, 0)), outcomes)
    runs = (run for whole_run in whole_runs for run in _split_run(shared, whole_run, cores))
    streams = (Sized(_read(shared, run), _largest_part_bytes(run)) for run in runs)
    return _gathered(iter(LookAhead(streams, min(cores, MOST_WORKERS), limit("look-ahead"))), outcomes)


def _one_run_each(
    batching: Batching, row_ranges: Iterable[RowRange | None], threads: int
) -> Iterator[_DecoderRun]:
    """Plan the batches, and give all the parts of each range as one run."""
    planner = _BatchPlanner()
    for row_range in row_ranges:
        if row_range is None:
            planner.end_task()
        elif len(row_range.rows):
            expression = row_range.part.expression
            fitted = batching.fitted(len(expression), expression.row_bytes)
            yield _DecoderRun(row_range, fitted, planner.plan(row_range, fitted), threads)


class _BatchPlanner:
    """Assigns the rows of one range after another to batches. Videos with like frames fill them together."""

    def __init__(self) -> None:
        self._batch_number = 0
        self._rows_in_batch = 0
        self._row_type: tuple[tuple[int, ...], np.dtype[Any]] | None = None  # the shape and dtype of those
        self._begins_task = False  # of the next part

    def end_task(self) -> None:
        self._end_batch()
        self._begins_task = True

    def _end_batch(self) -> None:
        self._batch_number += 1
        self._rows_in_batch = 0

    def plan(self, row_range: RowRange, batching: Batching) -> list[_PartPlan]:
        """The parts of a range: the rows for its carry, those that fill the open batch, and the others."""
        expression = row_range.part.expression
        row_type = (expression.row_shape, expression.dtype)
        if row_type != self._row_type:
            self._end_batch()
            self._row_type = row_type
        rows = as_array(row_range.rows)
        lead = as_array(row_range.lead)
        rows_to_fill_batch = -self._rows_in_batch % batching.size
        never_shares_batch = any(batching.overlap) or batching.carries

        plans = []
        offset = -len(lead)
        for section in (lead, rows[:rows_to_fill_batch], rows[rows_to_fill_batch:]):
            for part_rows, padded in batching.spans(section):
                self._rows_in_batch += len(part_rows)
                ends_batch = self._rows_in_batch == batching.size or never_shares_batch
                plans.append(
                    _PartPlan(offset, part_rows, padded, self._batch_number, ends_batch, self._begins_task)
                )
                offset += len(part_rows)
                self._begins_task = False
                if ends_batch:
                    self._end_batch()
        return plans


def _split_run(shared: SharedSettings, run: _DecoderRun, cores: int) -> list[_DecoderRun]:
    """Split a run at keyframes. The decoders divide the cores for which there is no run, or no room."""
    expression = run.row_range.part.expression
    plans_of_runs = _cut_at_keyframes(expression, run.batching, run.plans)
    run_count = len(plans_of_runs)
    run_bytes = sum(len(plan.padded) for plan in run.plans) * expression.row_bytes // run_count
    runs_in_memory = 1 + limit("look-ahead") // run_bytes
    runs_in_video = run_count * run.row_range.entry.row_count // len(run.row_range.rows)
    video_count = shared.opening.video_count if shared.opening else 1

    side_by_side = min(cores, MOST_WORKERS, max(runs_in_video, video_count), runs_in_memory)
    threads = cores // side_by_side
    if side_by_side == 1:
        threads = expression.origin.threads_for_long_pass(threads)
    return [run._replace(plans=plans, threads=threads) for plans in plans_of_runs]


def _cut_at_keyframes(
    expression: Expression, batching: Batching, plans: list[_PartPlan]
) -> list[list[_PartPlan]]:
    """The parts of each run. A batch may have rows of two runs, unless its rows need their neighbours."""
    rows = np.concatenate([plan.rows for plan in plans])
    if any(batching.overlap) or batching.clip or windows_in(expression) or (np.diff(rows) <= 0).any():
        return [plans]
    run_rows = min(MOST_HELD_RUN_FRAMES, HELD_RUN_BYTES // expression.row_bytes)
    edges = task_edges(expression, rows, run_rows) + plans[0].offset
    cut_plans = [cut_plan for plan in plans for cut_plan in _cut(plan, edges)]
    by_run = groupby(cut_plans, lambda plan: edges.searchsorted(plan.offset, "right"))
    return [list(run_plans) for _, run_plans in by_run]


def _cut(plan: _PartPlan, edges: Ints) -> Iterator[_PartPlan]:
    """Cut a part that has no neighbours at those of the offsets in `edges` that lie within it."""
    end = plan.offset + len(plan.rows)
    inner_edges = edges[edges.searchsorted(plan.offset, "right") : edges.searchsorted(end)]
    for start, stop in pairwise([plan.offset, *inner_edges.tolist(), end]):
        rows = plan.rows[start - plan.offset : stop - plan.offset]
        ends_batch = plan.ends_batch and stop == end
        begins_task = plan.begins_task and start == plan.offset
        yield _PartPlan(start, rows, rows, plan.batch_number, ends_batch, begins_task)


def _largest_part_bytes(run: _DecoderRun) -> int:
    return max(len(plan.padded) for plan in run.plans) * run.row_range.part.expression.row_bytes


def _read_in_turn(
    shared: SharedSettings, runs: Iterable[_DecoderRun], *, ahead: bool = False
) -> Iterator[_Item]:
    return chain.from_iterable(_read(shared, run, ahead=ahead) for run in runs)


def _read(shared: SharedSettings, run: _DecoderRun, *, ahead: bool = False) -> Iterator[_Item]:
    """Decode the parts of a run. For `map_videos`, a bad file ends them with a failure instead of an error.

    It keeps no hold on the pixels that it has given, so that their memory can serve the next.
    """
    groups = [plan.padded for plan in run.plans]
    decoded = stream(run.row_range.part.expression, groups, threads=run.threads, ahead=ahead, warn=False)
    try:
        for plan in run.plans:
            yield plan, _labelled_part(shared, run, plan, next(decoded))
        next(decoded, None)  # so that it gives its decoder back
    except BAD_FILE as error:
        if not shared.opening:
            raise
        yield _ReadFailure(run.row_range.entry.with_error(error_text(error)))


def _labelled_part(shared: SharedSettings, run: _DecoderRun, plan: _PartPlan, decoded: RowBatch) -> BatchPart:
    """The decoded rows of a plan in the shape that `func` gets, with labels for it and for the result."""
    batching = run.batching
    row_labels = labels(run.row_range.part.expression, plan.padded)
    for_result = {
        "status": batching.worst(decoded.status),
        "_number": batching.without_neighbours(row_labels["frames"]).copy(),
        "_time": batching.without_neighbours(row_labels["times"]).copy(),
    }
    sources = row_labels["source"]
    if shared.is_named:
        sources = np.full(len(plan.padded), run.row_range.entry.name, object)
    for_func = {name: batching.shaped(values) for name, values in row_labels.items()}
    # A clip has one source.
    for_func["source"] = batching.without_neighbours(sources) if batching.clip else sources
    pixels = batching.shaped(decoded.pixels)
    return BatchPart(run.row_range, plan.offset, pixels, for_func, for_result, plan.begins_task)


def _gathered(items: Iterator[_Item], outcomes: list[VideoEntry]) -> Generator[list[BatchPart], None, None]:
    """Put parts together into batches. A video gives no more rows once it has failed."""
    parts: list[BatchPart] = []
    batch_number = 0
    failed_keys = set()
    for item in items:
        if isinstance(item, _ReadFailure):
            outcomes.append(item.outcome)
            failed_keys.add(item.outcome.key)
            continue
        plan, part = item
        if parts and plan.batch_number != batch_number:  # the batch before was left short
            yield parts
            parts = []
        if part.row_range.entry.key not in failed_keys:
            parts.append(part)
        batch_number = plan.batch_number
        del item, part  # so that their memory can serve the next batch
        if parts and plan.ends_batch:
            yield parts
            parts = []
    if parts:
        yield parts
