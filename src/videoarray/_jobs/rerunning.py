"""Compute the rows of some saved batches again, in the ways that the check of a resume needs."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._jobs import feeding
from videoarray._jobs.calling import Caller, Output
from videoarray._jobs.carry import Carry
from videoarray._jobs.comparing import OutputRows, Outputs
from videoarray._jobs.model import Model
from videoarray._jobs.plan import RowRange
from videoarray._jobs.shared import SharedSettings
from videoarray._model.entries import VideoEntry
from videoarray._model.index import Ints
from videoarray._runtime.progress import scan_bar
from videoarray._runtime.threads import divide_threads

NOISE_ROWS = 64  # so many rows must agree before noise is ruled out
MOST_RUNS = 16  # that are made to reach those
PERTURBED_VALUES = slice(50, None, 101)  # of a batch. The step is prime, so they lie in no line.


class Sample(NamedTuple):
    """Some saved rows of one video, and the range of rows that computes them again."""

    row_range: RowRange
    frames: Ints  # the number of each row's frame
    saved: Outputs
    is_replayed: bool  # its video has no saved carry, so the job can go on with the one that this makes


class UnreadableSample(Exception):
    """A sample could not be read, so there is nothing to compare."""


class Rerun:
    """Runs the model on the samples. Each method gives the rows of all of them, in their order."""

    def __init__(
        self, shared: SharedSettings, model: Model, samples: Sequence[Sample], *, progress: bool
    ) -> None:
        self.saved = _joined([sample.saved for sample in samples])
        self.last_carry: Carry | None = None
        self._shared = shared
        self._model = model
        self._progress = progress
        self._row_ranges = [sample.row_range for sample in samples]

    @property
    def runs_for_noise(self) -> int:
        """How often to run before noise is ruled out. A few rows may agree by chance."""
        row_count = sum(len(row_range.rows) for row_range in self._row_ranges)
        return min(MOST_RUNS, math.ceil(NOISE_ROWS / row_count))

    @property
    def first_batch_rows(self) -> int:
        """How many of the rows are of their video's first batch."""
        first = self._row_ranges[0]
        return len(first.rows) if first.start == 0 else 0

    def as_saved(self) -> Outputs:
        """The rows from the batches that they were saved from."""
        return self._run(_each_in_a_batch(self._row_ranges))

    def repeated(self) -> Outputs:
        """The rows of `runs_for_noise` runs, one after another."""
        return self._run(_each_in_a_batch(self._row_ranges * self.runs_for_noise))

    def regrouped(self) -> Outputs:
        """The same rows from other batches: the first of each sample alone, or with others that have one."""
        regrouped: list[RowRange | None] = []
        for row_range in self._row_ranges:
            regrouped.append(row_range._replace(rows=row_range.rows[:1]))
            if len(row_range.rows) > 1:
                rest = row_range._replace(rows=row_range.rows[1:], start=row_range.start + 1)
                regrouped += [None, rest, None]
        return self._run(regrouped)

    def perturbed(self) -> Outputs:
        """The rows of frames that are changed by about as much as a GPU rounds them."""
        return self._run(_each_in_a_batch(self._row_ranges), perturbs=True)

    def _run(self, row_ranges: Sequence[RowRange | None], *, perturbs: bool = False) -> Outputs:
        """Call the model on the batches of these ranges. A None among them ends a batch."""
        caller = Caller(self._shared, None)
        unreadable: list[VideoEntry] = []
        outputs = []
        row_count = sum(len(row_range.lead) + len(row_range.rows) for row_range in row_ranges if row_range)
        _, threads = divide_threads(1)
        with scan_bar("Checking saved rows", row_count, "frames", disable=not self._progress) as bar:
            for parts in feeding.batches(self._shared, row_ranges, unreadable, threads):
                if perturbs:
                    parts = [part._replace(pixels=_perturbed(part.pixels)) for part in parts]
                output = caller(self._model, parts, 0)
                if output:
                    outputs.append(_by_row(output))
                bar.update(sum(part.rows for part in parts))
        if unreadable:
            raise UnreadableSample
        self.last_carry = caller.carry
        return _joined(outputs)


def _each_in_a_batch(row_ranges: Iterable[RowRange]) -> list[RowRange | None]:
    """The ranges with a None after each, which keeps it out of the next one's batch."""
    separated: list[RowRange | None] = []
    for row_range in row_ranges:
        separated += [row_range, None]
    return separated


def _perturbed(pixels: NDArray[Any]) -> NDArray[Any]:
    """A copy in which one value in a hundred has moved by the least step of an 8-bit picture."""
    pixels = pixels.copy()
    if pixels.dtype.kind in "iu":
        pixels.flat[PERTURBED_VALUES] ^= 1
    elif pixels.dtype.kind == "f":
        pixels.flat[PERTURBED_VALUES] *= 1 + 2**-8
    return pixels


def _by_row(output: Output) -> Outputs:
    """The outputs of one batch, each split into an array for each row."""
    row_count = len(output.arrays["frame"])
    outputs = {}
    for name, kind in output.schema.items():
        values = output.arrays[name]
        if kind.ragged:
            item_keys = output.arrays[f"{kind.group or name}_frame"]
            edges = item_keys.searchsorted(np.arange(1, row_count))
            outputs[name] = OutputRows(np.split(values, edges), is_ragged=True)
        else:
            outputs[name] = OutputRows([values[row, ...] for row in range(row_count)], is_ragged=False)
    return outputs


def _joined(batches: Sequence[Outputs]) -> Outputs:
    """The outputs of several batches as one, with an array for each row.

    A batch in which `func` found nothing may lack some outputs. Each of its rows gets an empty array for
    those.
    """
    is_ragged = {name: rows.is_ragged for batch in batches for name, rows in batch.items()}
    arrays: dict[str, list[Any]] = {name: [] for name in is_ragged}
    for batch in batches:
        row_count = max((len(rows.arrays) for rows in batch.values()), default=0)
        for name in arrays:
            arrays[name] += batch[name].arrays if name in batch else [np.empty(0)] * row_count
    return {name: OutputRows(arrays[name], is_ragged[name]) for name in arrays}
