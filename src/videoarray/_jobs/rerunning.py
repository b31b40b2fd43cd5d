"""Compute the rows of some saved batches again, in the ways that the check of a resume needs."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._jobs import feeding
from videoarray._jobs.calling import Caller, Output
from videoarray._jobs.carry import Carry
from videoarray._jobs.comparing import Outputs, Rows
from videoarray._jobs.model import Model
from videoarray._jobs.plan import RowRange
from videoarray._jobs.shared import Shared
from videoarray._model.index import Ints
from videoarray._model.pieces import Entry
from videoarray._runtime.progress import scan_bar
from videoarray._runtime.threads import divide_threads

NOISE_ROWS, MOST_RUNS = 64, 16
PERTURBED_VALUES = slice(50, None, 101)  # of a batch. The step is prime, so they lie in no line.


class Sample(NamedTuple):
    """Some saved rows of one video, and the stretch that computes them."""

    stretch: RowRange
    frames: Ints
    saved: Outputs
    is_replayed: bool  # its video has no saved carry, so the job can go on with the one that this makes


class Unreadable(Exception):
    """A sample could not be read, so there is nothing to compare."""


class Rerun:
    """Runs the model on the samples. Each method gives the rows of all of them, in their order."""

    def __init__(self, shared: Shared, model: Model, samples: Sequence[Sample], *, progress: bool) -> None:
        self.saved = _joined([sample.saved for sample in samples])
        self.last_carry: Carry | None = None
        self._shared, self._model, self._progress = shared, model, progress
        self._stretches = [sample.stretch for sample in samples]

    @property
    def runs_for_noise(self) -> int:
        """How often to run before noise is ruled out. A few rows may agree by chance."""
        row_count = sum(len(stretch.rows) for stretch in self._stretches)
        return min(MOST_RUNS, -(-NOISE_ROWS // row_count))

    @property
    def first_batch_rows(self) -> int:
        """How many of the rows are of their video's first batch."""
        return len(self._stretches[0].rows) if self._stretches[0].start == 0 else 0

    def as_saved(self) -> Outputs:
        return self._computed(self._stretches)

    def repeated(self) -> Outputs:
        """The rows of `runs_for_noise` runs, one after another."""
        return self._computed(self._stretches * self.runs_for_noise)

    def regrouped(self) -> Outputs:
        """The same rows from other batches: the first of each sample alone, or with others that have one."""
        groups: list[RowRange | None] = []
        for stretch in self._stretches:
            groups.append(stretch._replace(rows=stretch.rows[:1]))
            if len(stretch.rows) > 1:
                groups += [None, stretch._replace(rows=stretch.rows[1:], start=stretch.start + 1), None]
        return self._of_batches(groups)

    def perturbed(self) -> Outputs:
        """The rows of frames that are changed by about as much as a GPU rounds them."""
        return self._computed(self._stretches, perturbs=True)

    def _computed(self, stretches: Iterable[RowRange], *, perturbs: bool = False) -> Outputs:
        """Each stretch is kept out of the others' batches."""
        return self._of_batches(
            [part for stretch in stretches for part in (stretch, None)], perturbs=perturbs
        )

    def _of_batches(self, stretches: Sequence[RowRange | None], *, perturbs: bool = False) -> Outputs:
        caller = Caller(self._shared, None)
        failures: list[Entry] = []
        batches = []
        row_count = sum(len(stretch.lead) + len(stretch.rows) for stretch in stretches if stretch)
        with scan_bar("Checking saved rows", row_count, "frames", disable=not self._progress) as bar:
            for shares in feeding.batches(self._shared, stretches, failures, divide_threads(1)[1]):
                if perturbs:
                    shares = [part._replace(pixels=_perturbed(part.pixels)) for part in shares]
                output = caller(self._model, shares, 0)
                if output:
                    batches.append(_by_row(output))
                bar.update(sum(part.rows for part in shares))
        if failures:
            raise Unreadable
        self.last_carry = caller.carry
        return _joined(batches)


def _perturbed(pixels: NDArray[Any]) -> NDArray[Any]:
    """A copy in which one value in a hundred has moved by the least step of an 8-bit picture."""
    pixels = pixels.copy()
    if pixels.dtype.kind in "iu":
        pixels.flat[PERTURBED_VALUES] ^= 1
    elif pixels.dtype.kind == "f":
        pixels.flat[PERTURBED_VALUES] *= 1 + 2**-8
    return pixels


def _by_row(output: Output) -> Outputs:
    count, found = len(output.arrays["frame"]), {}
    for name, kind in output.schema.items():
        values = output.arrays[name]
        if kind.ragged:
            edges = output.arrays[f"{kind.group or name}_frame"].searchsorted(np.arange(1, count))
            found[name] = Rows(np.split(values, edges), is_ragged=True)
        else:
            found[name] = Rows([values[at, ...] for at in range(count)], is_ragged=False)
    return found


def _joined(batches: Sequence[Outputs]) -> Outputs:
    """The rows of several batches. One that had no detections lacks their keys, and gets no items."""
    is_ragged = {name: rows.is_ragged for batch in batches for name, rows in batch.items()}
    arrays: dict[str, list[Any]] = {name: [] for name in is_ragged}
    for batch in batches:
        count = max((len(rows.arrays) for rows in batch.values()), default=0)
        for name in arrays:
            arrays[name] += batch[name].arrays if name in batch else [np.empty(0)] * count
    return {name: Rows(arrays[name], is_ragged[name]) for name in arrays}
