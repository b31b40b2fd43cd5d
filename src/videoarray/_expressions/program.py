"""A chain of operations whose rows go in step, run a few rows at a time."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions import tiles
from videoarray._expressions.nodes import Constant
from videoarray._expressions.reductions import SHORT_AXIS, Fold, Partial
from videoarray._expressions.rings import Made, Status, Times, Use, empty_rows
from videoarray._expressions.tiles import Arrays, Folding, Stage, Value
from videoarray._model.index import Ints
from videoarray._runtime.threads import busy, divide_threads

MOST_TILE_THREADS = 4  # more would only queue for the GIL


class Program:
    """It is defined from its results downwards, and then run. `when` says when each of its rows is due."""

    def __init__(self, when: Times, threads: int) -> None:
        self.when, self._threads = when, threads
        self._computed: list[Value] = []
        self._loads: dict[Value, Use] = {}
        self._constants: Arrays = {}
        self._status = 0  # of the constants
        self._outputs: list[tuple[Value, NDArray[Any]]] = []
        self._folds: list[Folding] = []
        self._work: dict[Value | Stage, list[Value]] = {}  # each with the values that are then done with
        self._step_rows = 0

    def compute(self, value: Value) -> None:
        """Have a value made from its inputs, which are defined later."""
        self._computed.append(value)

    def load(self, value: Value, use: Use) -> None:
        self._loads[value] = use

    def constant(self, value: Value, array: NDArray[Any], status: int) -> None:
        self._constants[value], self._status = array, max(self._status, status)

    def keep(self, value: Value, out: NDArray[Any]) -> None:
        """Have a value's rows put into `out`, which has time first."""
        value.is_kept = True
        self._outputs.append((value, out))

    def fold(self, value: Value, fold: Fold, rows: Ints) -> Partial:
        """Have a value's rows added to the partial result that this returns."""
        axes, shape = fold.reduction.axes, value.shape(len(rows))
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        total = fold.reduction.empty(kept, math.prod(shape) // math.prod(kept))
        self._folds.append(Folding(value, fold.reduction, rows, total))
        return total

    def steps(self, name: int) -> Iterator[tuple[Any, int, int, int]]:
        """For each step, when it is due, the program's `name`, and the start and stop of its rows."""
        self._arrange()
        for start in range(0, len(self.when), self._step_rows):
            yield self.when[start], name, start, min(len(self.when), start + self._step_rows)

    def batches(self, value: Value, edges: Sequence[int]) -> Iterator[Made]:
        """The rows of one value, cut at the `edges`."""
        self.keep(value, np.empty(0))  # each batch has its own array
        self._arrange()
        for start, stop in pairwise(edges):
            self._outputs = [(value, empty_rows(value.node, stop - start))]
            firsts = range(start, stop, self._step_rows)
            status = [self.run(first, min(stop, first + self._step_rows), start) for first in firsts]
            yield self._outputs.pop()[1], np.concatenate(status)

    def run(self, start: int, stop: int, offset: int = 0) -> Status:
        """Do one step, and give the status of its rows. The outputs begin at the row `offset`."""
        wholes, status = dict(self._constants), np.full(stop - start, self._status, np.uint8)
        for value, use in self._loads.items():
            rows, own = use.take(start, stop)
            wholes[value] = _as_in(value, rows)
            np.maximum(status, own, out=status)
        outs = [(value, _as_in(value, out[start - offset : stop - offset])) for value, out in self._outputs]
        # Tiles get the cores that decoders and other programs leave idle just now.
        threads = min(MOST_TILE_THREADS, self._threads or MOST_TILE_THREADS, divide_threads(1)[1])
        with busy():
            for work, done in self._work.items():
                if isinstance(work, Stage):
                    work.run(wholes, dict(outs), slice(start, stop), threads)
                else:
                    wholes[work] = work.computed([wholes[value] for value in work.inputs])
                for value in done:
                    del wholes[value]
        for value, out in outs:
            if wholes[value] is not out:
                out[...] = wholes[value]
        return status

    def _arrange(self) -> None:
        # Once it has freed a block this large, glibc keeps smaller ones for reuse. Otherwise it gives the
        # temporaries of each tile back to the kernel, which can cost three times the arithmetic.
        np.empty(tiles.TILE_ELEMENTS * 2, float)
        loaded, computed = list(self._loads), self._computed[::-1]
        for value in computed:
            value.inputs = [self._widened(own, value) for own in value.inputs]
        self._step_rows = tiles.step_rows([*loaded, *computed])
        self._work = {work: [] for work in tiles.arranged(loaded, computed, self._folds)}
        outputs = {value for value, _ in self._outputs}
        last_uses = {value: work for work in self._work for value in work.inputs}
        for value, work in last_uses.items():
            if value not in outputs:
                self._work[work].append(value)

    def _widened(self, operand: Value, user: Value) -> Value:
        """A constant such as one weight a channel is repeated along the width, to give NumPy a long loop."""
        values, shape = self._constants.get(operand), user.node.shape
        if (
            type(values) is not np.ndarray
            or values.size == 1
            or values.shape[-2:] == shape[-2:]
            or not tiles.has_out(user.node)
            or not 1 < shape[-1] <= SHORT_AXIS
            or user.node.axis >= len(shape) - 2
        ):
            return operand
        values = np.broadcast_to(values, (*values.shape[:-2], *shape[-2:])).copy()
        wide = Value(Constant(shape=values.shape, dtype=values.dtype, token="", values=None), operand.rows)
        self._constants[wide] = values
        return wide


def _as_in(value: Value, rows: NDArray[Any]) -> NDArray[Any]:
    """Rows that have time first, with time where the value has it."""
    return np.moveaxis(rows, 0, value.node.axis) if value.node.axis else rows
