"""Go through all the values of a quantile, as often as it takes, in batches and on several threads."""

import math
import threading
import zlib
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from videoarray._expressions.columns import compact
from videoarray._expressions.evaluation_plan import Precomputed
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.operands import operands_in
from videoarray._expressions.nodes.window import may_keep_state, windows_in
from videoarray._expressions.parts import earliest_frames, task_edges
from videoarray._expressions.quantiles.kept_values import KeptValues
from videoarray._expressions.reduction_kernels import Axes
from videoarray._expressions.reductions import Values
from videoarray._expressions.stream import RowBatch, stream
from videoarray._model.index import Ints
from videoarray._planning.runs import RUNS_A_WORKER
from videoarray._planning.selecting import as_array
from videoarray._runtime.limits import current_worker
from videoarray._runtime.look_ahead import map_in_order
from videoarray._runtime.progress import scan_bar
from videoarray._runtime.threads import check_wanted

BATCH_BYTES = 2**25  # the more rows a batch has, the less it costs to add it to the counts
MOST_BATCH_ROWS = 32

Job = TypeVar("Job")


def side_by_side(work: Callable[[Job], Any], jobs: Sequence[Job], threads: int) -> list[Any]:
    """The results of some jobs, which run on up to so many threads. A single job runs on the caller's."""
    return list(map_in_order(work, jobs, min(threads, len(jobs))))


class _PlannedBatch(NamedTuple):
    """Some rows of the expression, and the lines of the table that they give."""

    rows: Ints
    lines: range


class Passes:
    """The values of an expression as a table, in the sense of `kept_values.py`, with `axes` reduced.

    What is `kept` is made only in the first pass. The lines are in no particular order.
    """

    def __init__(
        self, expression: Expression, axes: Axes, name: str, threads: int, precomputed: Precomputed
    ) -> None:
        self.name = name
        self.threads = threads
        self.dtype = expression.dtype
        self.line_count = math.prod(expression.shape[axis] for axis in axes)
        self.column_count = math.prod(expression.shape) // self.line_count
        lazy_operands = [
            node for node in operands_in(expression) if node.is_lazy and node.token not in precomputed
        ]
        self.calls_function = bool(windows_in(expression) or lazy_operands)  # a dask array may call any
        self.kept: KeptValues | None = None
        self.status = 0  # the worst of the frames that were read

        self._expression = expression
        self._precomputed = precomputed
        batch_axes = [
            expression.axis,
            *(axis for axis in range(len(expression.shape)) if axis != expression.axis),
        ]
        self._reduced_batch_axes = [batch_axes.index(axis) for axis in sorted(axes, key=batch_axes.index)]
        self._parts = self._cut_into_parts()
        self._number = 0  # of the pass
        self._checksums: dict[int, int] = {}  # by the first line of a batch
        self._lock = threading.Lock()

    def run(self, consume: Callable[[Values], None]) -> None:
        """Make one pass. `consume` gets each batch of lines, on any thread, and must not change it."""
        self._number += 1
        with self.bar(f"pass {self._number}", len(self._expression), "frames") as bar:

            def run_part(part: list[_PlannedBatch]) -> None:
                with closing(self._values_of(part)) as batches:
                    for batch in part:
                        check_wanted()
                        consume(next(batches))
                        self.advance(bar, len(batch.rows))
                    next(batches, None)  # so that it gives its decoder back

            side_by_side(run_part, self._parts, self.threads)

    def bar(self, label: str, total: int, unit: str) -> Any:
        """A progress bar, which a cluster's worker does not show."""
        return scan_bar(f"{self.name}, {label}", total, unit, disable=bool(current_worker()))

    def advance(self, bar: Any, count: int) -> None:
        with self._lock:
            bar.update(count)

    def _cut_into_parts(self) -> list[list[_PlannedBatch]]:
        """The batches for each thread's turn, which begins at a keyframe."""
        expression = self._expression
        length = len(expression)
        rows = np.arange(length)
        edges = np.array([0, length])
        if not may_keep_state(expression):
            rows = np.argsort(as_array(earliest_frames(expression, range(length))), kind="stable")
            edges = task_edges(expression, compact(rows), max(1, length // (RUNS_A_WORKER * self.threads)))
            if self.calls_function and len(edges) <= self.threads:  # it is worth decoding a GOP again
                edges = np.unique(np.linspace(0, length, self.threads + 1).astype(np.int64))

        batch_rows = max(1, min(MOST_BATCH_ROWS, BATCH_BYTES // expression.row_bytes))
        lines_a_row = self.line_count // length
        parts = []
        for part_start, part_stop in pairwise(edges.tolist()):
            part = []
            for start, stop in pairwise([*range(part_start, part_stop, batch_rows), part_stop]):
                part.append(_PlannedBatch(rows[start:stop], range(start * lines_a_row, stop * lines_a_row)))
            parts.append(part)
        return parts

    def _values_of(self, part: list[_PlannedBatch]) -> Generator[Values, None, None]:
        """Yield the values of each batch: first those that are kept, and then those that must be made."""
        replayed = [batch for batch in part if self._number > 1 and self._is_kept(batch)]
        for batch in replayed:
            assert self.kept
            yield self.kept.read_lines(batch.lines)

        to_make = part[len(replayed) :]
        made = stream(
            self._expression,
            [batch.rows for batch in to_make],
            threads=max(1, self.threads // len(self._parts)),
            cut=False,
            warn=self._number == 1,
            precomputed=self._precomputed,
        )
        with closing(made):
            for batch in to_make:
                yield self._noted(batch, next(made))
            next(made, None)

    def _is_kept(self, batch: _PlannedBatch) -> bool:
        return self.kept is not None and batch.lines.stop <= self.kept.line_count

    def _noted(self, batch: _PlannedBatch, made: RowBatch) -> Values:
        """The lines of rows that were just made. They are kept if there is room, and their status counts."""
        with self._lock:
            self.status = max(self.status, int(made.status.max()))
        axes = self._reduced_batch_axes
        values = np.moveaxis(made.pixels, axes, range(len(axes))).reshape(len(batch.lines), self.column_count)
        if self.kept and self._is_kept(batch):
            self.kept.write(batch.lines, values)
        elif self.calls_function:
            self._check_same_as_before(batch, values)
        return values

    def _check_same_as_before(self, batch: _PlannedBatch, values: Values) -> None:
        """Raise if a function gives other values than in the first pass, whose counts would then be wrong."""
        checksum = zlib.crc32(np.ascontiguousarray(values).data)
        if self._checksums.setdefault(batch.lines.start, checksum) != checksum:
            raise ValueError(
                f"{self.name} had to call a function on the same frames again, and it gave other values. "
                "Make room for all its results on disk, by videoarray.disk-cache and temporary-directory in "
                "dask.config, or select fewer frames."
            )
