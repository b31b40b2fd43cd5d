"""Read the batches of some stretches in order, and decode later ones while `func` is at work.

The rows are cut into *runs*, each of which takes one decoder. Runs are decoded side by side, across GOPs and
across files, and their rows are put together into batches as their turn comes.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import chain, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.batching import Batching, Labels
from videoarray._expressions.nodes import Expression, is_lazy, labels, may_keep_state, walk, windows_in
from videoarray._expressions.parts import task_edges
from videoarray._expressions.stream import RowBatch, stream
from videoarray._jobs.opening import unreadable
from videoarray._jobs.plan import RowRange, Task
from videoarray._jobs.shared import Shared
from videoarray._model.index import Ints
from videoarray._model.pieces import Arrays, Entry
from videoarray._planning.selecting import as_array
from videoarray._reading.iteration import HELD_RUN_BYTES, MOST_HELD_RUN_FRAMES, MOST_WORKERS
from videoarray._runtime.limits import limit
from videoarray._runtime.look_ahead import LookAhead, Sized
from videoarray._video_sets.sources import BAD_FILE


class BatchPart(NamedTuple):
    """What one stretch puts into a batch: its rows from `offset` on, with their neighbours.

    Rows that only bring a carry up to date have a negative `offset`.
    """

    stretch: RowRange
    offset: int
    pixels: NDArray[Any]
    labels: Labels  # for `func`
    own: Arrays  # the status, number and time of each of its own rows
    begins_task: bool  # as the first share after a None among the stretches

    @property
    def rows(self) -> int:
        return len(self.own["status"])


class _Span(NamedTuple):
    """The plan of a `BatchPart`."""

    offset: int
    rows: Ints
    padded: Ints  # the rows with their neighbours, or with the rest of their clips
    batch: int  # the number of the batch that it goes into
    ends_batch: bool
    begins_task: bool


class _Run(NamedTuple):
    """Spans of one stretch that one decoder reads, on so many `threads`."""

    stretch: RowRange
    batching: Batching
    spans: list[_Span]
    threads: int


class _Unreadable(NamedTuple):
    """The outcome of a video that failed while it was read."""

    outcome: Entry


_Item = tuple[_Span, BatchPart] | _Unreadable


def batches(
    shared: Shared, stretches: Iterable[RowRange | None], outcomes: list[Entry], threads: int
) -> Generator[list[BatchPart], None, None]:
    """Each batch as its shares, read only when it is asked for. None among the `stretches` ends a batch."""
    runs = (
        _Run(stretch, batching, spans, threads) for stretch, batching, spans in _planned(shared, stretches)
    )
    return _gathered(chain.from_iterable(_read(shared, run) for run in runs), outcomes)


def batches_ahead(
    shared: Shared,
    tasks: Sequence[Task],
    stretches: Iterable[RowRange | None],
    outcomes: list[Entry],
    cores: int,
) -> Generator[list[BatchPart], None, None]:
    """The same batches, decoded ahead on so many `cores`. The `stretches` are those of the `tasks`."""
    planned = _planned(shared, stretches)
    expressions = {stretch.part.expression for task in tasks for stretch in task.stretches}
    if may_keep_state(*expressions) or any(map(is_lazy, walk(*expressions))):
        # Such functions, and operands that dask must compute, need this thread. Only the decoding runs ahead.
        runs = (_Run(stretch, batching, spans, cores) for stretch, batching, spans in planned)
        return _gathered(chain.from_iterable(_read(shared, run, ahead=True) for run in runs), outcomes)
    if cores == 1:
        runs = (_Run(stretch, batching, spans, 1) for stretch, batching, spans in planned)
        items = Sized(chain.from_iterable(_read(shared, run) for run in runs), 1)
        return _gathered(iter(LookAhead([items], 1, 0)), outcomes)
    runs = (
        run for stretch, batching, spans in planned for run in _runs(shared, stretch, batching, spans, cores)
    )
    streams = (Sized(_read(shared, run), _most_bytes(run)) for run in runs)
    return _gathered(iter(LookAhead(streams, min(cores, MOST_WORKERS), limit("look-ahead"))), outcomes)


def _planned(
    shared: Shared, stretches: Iterable[RowRange | None]
) -> Iterator[tuple[RowRange, Batching, list[_Span]]]:
    """The spans of each stretch. Videos whose frames are alike fill batches together where they can."""
    batch, filled, last_layout, begins_task = 0, 0, None, False
    for stretch in stretches:
        if stretch is not None and not len(stretch.rows):
            continue
        layout = stretch and (stretch.part.expression.row_shape, stretch.part.expression.dtype)
        if layout != last_layout:
            batch, filled, last_layout = batch + 1, 0, layout
        if stretch is None:
            begins_task = True
            continue
        expression, rows, lead = stretch.part.expression, as_array(stretch.rows), as_array(stretch.lead)
        batching = shared.batching.fitted(len(expression), expression.row_bytes)
        room = -filled % batching.size
        spans, offset = [], -len(lead)
        for part in (lead, rows[:room], rows[room:]):
            for own, padded in batching.spans(part):
                filled += len(own)
                ends_batch = filled == batching.size or any(batching.overlap) or batching.carries
                spans.append(_Span(offset, own, padded, batch, ends_batch, begins_task))
                offset, begins_task = offset + len(own), False
                if ends_batch:
                    batch, filled = batch + 1, 0
        yield stretch, batching, spans


def _runs(
    shared: Shared, stretch: RowRange, batching: Batching, spans: list[_Span], cores: int
) -> list[_Run]:
    """A stretch as runs. Their decoders get the cores for which there are no runs, or no room."""
    expression = stretch.part.expression
    parts = _cut_at_keyframes(expression, batching, spans)
    run_bytes = sum(len(span.padded) for span in spans) * expression.row_bytes // len(parts)
    runs_in_video = len(parts) * stretch.entry["rows"] // len(stretch.rows)
    runs_in_job = max(runs_in_video, shared.opening.video_count if shared.opening else 1)
    side_by_side = min(cores, MOST_WORKERS, runs_in_job, 1 + limit("look-ahead") // run_bytes)
    threads = cores // side_by_side
    if side_by_side == 1:
        threads = expression.origin.reader.threads_for_long_pass(threads)
    return [_Run(stretch, batching, part, threads) for part in parts]


def _cut_at_keyframes(expression: Expression, batching: Batching, spans: list[_Span]) -> list[list[_Span]]:
    """The spans of each run. A batch may have rows of two runs, unless its rows need their neighbours."""
    rows = np.concatenate([span.rows for span in spans])
    if any(batching.overlap) or batching.clip or windows_in(expression) or (np.diff(rows) <= 0).any():
        return [spans]
    edges = task_edges(expression, rows, min(MOST_HELD_RUN_FRAMES, HELD_RUN_BYTES // expression.row_bytes))
    edges += spans[0].offset
    parts = [part for span in spans for part in _cut(span, edges)]
    return [list(run) for _, run in groupby(parts, lambda part: edges.searchsorted(part.offset, "right"))]


def _cut(span: _Span, edges: Ints) -> Iterator[_Span]:
    """The parts of a span that has no neighbours, between the offsets in `edges`."""
    end = span.offset + len(span.rows)
    inner = edges[edges.searchsorted(span.offset, "right") : edges.searchsorted(end)]
    for start, stop in pairwise([span.offset, *inner.tolist(), end]):
        rows = span.rows[start - span.offset : stop - span.offset]
        ends_batch, begins_task = span.ends_batch and stop == end, span.begins_task and start == span.offset
        yield _Span(start, rows, rows, span.batch, ends_batch, begins_task)


def _most_bytes(run: _Run) -> int:
    return max(len(span.padded) for span in run.spans) * run.stretch.part.expression.row_bytes


def _read(shared: Shared, run: _Run, *, ahead: bool = False) -> Iterator[_Item]:
    """It keeps no hold on the pixels that it has given, so that their memory can serve the next."""
    groups = [span.padded for span in run.spans]
    coming = stream(run.stretch.part.expression, groups, threads=run.threads, ahead=ahead, warn=False)
    try:
        for span in run.spans:
            yield span, _share(shared, run, span, next(coming))
        next(coming, None)  # so that it gives its decoder back
    except BAD_FILE as error:
        if not shared.opening:
            raise
        yield _Unreadable(unreadable(run.stretch.entry, error))


def _share(shared: Shared, run: _Run, span: _Span, batch: RowBatch) -> BatchPart:
    stretch, batching = run.stretch, run.batching
    known = labels(stretch.part.expression, span.padded)
    own = {
        "status": batching.worst(batch.status),
        "_number": batching.own(known["frames"]).copy(),
        "_time": batching.own(known["times"]).copy(),
    }
    sources = np.full(len(span.padded), stretch.entry["name"], object) if shared.is_named else known["source"]
    known = {name: batching.shaped(values) for name, values in known.items()}
    known["source"] = batching.own(sources) if batching.clip else sources
    return BatchPart(stretch, span.offset, batching.shaped(batch.pixels), known, own, span.begins_task)


def _gathered(items: Iterator[_Item], outcomes: list[Entry]) -> Generator[list[BatchPart], None, None]:
    """Put shares together into batches. A video gives no more rows once it has failed."""
    shares: list[BatchPart] = []
    batch, failed = 0, set()
    for item in items:
        if isinstance(item, _Unreadable):
            outcomes.append(item.outcome)
            failed.add(item.outcome["key"])
            continue
        span, share = item
        if shares and span.batch != batch:
            yield shares
            shares = []
        if share.stretch.entry["key"] not in failed:
            shares.append(share)
        batch = span.batch
        del item, share  # so that their memory can serve the next batch
        if shares and span.ends_batch:
            yield shares
            shares = []
    if shares:
        yield shares
