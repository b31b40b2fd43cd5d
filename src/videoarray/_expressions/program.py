"""A chain of operations whose rows go in step, run a few rows at a time."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions import tiles
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.operands import Constant
from videoarray._expressions.reduction_kernels import SHORT_AXIS
from videoarray._expressions.reductions import Partial, Reduction
from videoarray._expressions.requests import DueTimes, RowsWithStatus, Status
from videoarray._expressions.rings import Consumer, empty_rows
from videoarray._expressions.stages import ArraysByValue, RunningFold, Stage, Value
from videoarray._model.index import Ints
from videoarray._runtime.threads import busy, idle_cores

MOST_TILE_THREADS = 4  # more would only queue for the GIL


class ProgramStep(NamedTuple):
    """The rows from `start` to `stop` of a program, which it does at once."""

    due: Any
    program: "Program"
    start: int
    stop: int


class Program:
    """Values that all have one row for each of the times that are `due`, and how to compute them.

    It is defined from its results downwards by the `add_` methods, and then run step by step.
    """

    def __init__(self, due: DueTimes, threads: int) -> None:
        self.due = due
        self._threads = threads
        self._computed: list[Value] = []  # each comes before its inputs
        self._inputs: dict[Value, Consumer] = {}
        self._constants: ArraysByValue = {}
        self._status_of_constants = 0
        self._outputs: list[tuple[Value, NDArray[Any]]] = []
        self._folds: list[RunningFold] = []
        self._work: dict[Value | Stage, list[Value]] = {}  # in order, each with the values that it uses last
        self._step_rows = 0

    def add_computed(self, value: Value) -> None:
        """Have a value made from its inputs, which are defined later."""
        self._computed.append(value)

    def add_input(self, value: Value, consumer: Consumer) -> None:
        """Have a value's rows taken from a ring."""
        self._inputs[value] = consumer

    def add_constant(self, value: Value, array: NDArray[Any], status: int) -> None:
        self._constants[value] = array
        self._status_of_constants = max(self._status_of_constants, status)

    def add_output(self, value: Value, out: NDArray[Any]) -> None:
        """Have a value's rows put into `out`, which has time first."""
        value.is_needed_whole = True
        self._outputs.append((value, out))

    def add_fold(self, node: Expression, inputs: list[Value], reduction: Reduction, rows: Ints) -> Partial:
        """Have a node's rows added to a partial result, which is returned now and fills as the program runs.

        `inputs` has the node's value, or those of its operands if the reduction takes them.
        """
        shape = node.shape_with(len(rows))
        count = math.prod(shape[axis] for axis in reduction.axes)
        total = reduction.empty(reduction.total_shape(shape), count)
        self._folds.append(RunningFold(node, inputs, reduction, rows, total))
        return total

    def steps(self) -> Iterator[ProgramStep]:
        """End the definition, and yield the steps that the caller must `run` in turn."""
        self._prepare()
        for start in range(0, len(self.due), self._step_rows):
            yield ProgramStep(self.due[start], self, start, min(len(self.due), start + self._step_rows))

    def batches(self, value: Value, edges: Sequence[int]) -> Iterator[RowsWithStatus]:
        """End the definition with `value` as the only output, and yield its rows between each two `edges`."""
        self.add_output(value, np.empty(0))  # each batch puts its own array in place of this
        self._prepare()
        for batch_start, batch_stop in pairwise(edges):
            self._outputs = [(value, empty_rows(value.node, batch_stop - batch_start))]
            status = []
            for start in range(batch_start, batch_stop, self._step_rows):
                status.append(self.run(start, min(batch_stop, start + self._step_rows), batch_start))
            # The array leaves the program as it is yielded, so that it is freed when the caller drops it.
            yield self._outputs.pop()[1], np.concatenate(status)

    def run(self, start: int, stop: int, first_output_row: int = 0) -> Status:
        """Do the rows from `start` to `stop`, and give their status.

        The outputs begin at `first_output_row`.
        """
        wholes, status = self._take_inputs(start, stop)
        output_rows = slice(start - first_output_row, stop - first_output_row)
        outputs = [(value, _with_time_as_in(value, out[output_rows])) for value, out in self._outputs]

        # Tiles get the cores that decoders and other programs leave idle just now.
        threads = min(MOST_TILE_THREADS, self._threads or MOST_TILE_THREADS, idle_cores())
        with busy():
            for work, last_used in self._work.items():
                if isinstance(work, Stage):
                    work.run(wholes, dict(outputs), slice(start, stop), threads)
                else:
                    wholes[work] = work.operation.apply([wholes[value] for value in work.inputs])
                for value in last_used:
                    del wholes[value]

        for value, out in outputs:
            if wholes[value] is not out:  # a stage makes its results right in the output
                out[...] = wholes[value]
        return status

    def _take_inputs(self, start: int, stop: int) -> tuple[ArraysByValue, Status]:
        """The arrays of the constants and the inputs for one step, and the worst status of each row."""
        arrays = dict(self._constants)
        status = np.full(stop - start, self._status_of_constants, np.uint8)
        for value, consumer in self._inputs.items():
            rows, input_status = consumer.take(start, stop)
            arrays[value] = _with_time_as_in(value, rows)
            np.maximum(status, input_status, out=status)
        return arrays, status

    def _prepare(self) -> None:
        """Fix the size of a step, the order of work, and when each value can be dropped."""
        # Once it has freed a block this large, glibc keeps smaller ones for reuse. Otherwise it gives the
        # temporaries of each tile back to the kernel, which can cost three times the arithmetic.
        np.empty(tiles.TILE_ELEMENTS * 2, float)

        inputs = list(self._inputs)
        computed = self._computed[::-1]
        for value in computed:
            value.inputs = [self._repeated_if_short(operand, value) for operand in value.inputs]
        self._step_rows = tiles.rows_per_step([*inputs, *computed], self._folds)
        self._work = {work: [] for work in tiles.order_of_work(inputs, computed, self._folds)}

        outputs = {value for value, _ in self._outputs}
        last_users = {value: work for work in self._work for value in work.inputs}
        for value, work in last_users.items():
            if value not in outputs:
                self._work[work].append(value)

    def _repeated_if_short(self, operand: Value, user: Value) -> Value:
        """The value to use for an operand of `user`: usually the operand itself.

        A constant such as one weight a channel would give NumPy an inner loop of only three elements, which
        is slow. It is replaced by a copy that is repeated along the width.
        """
        array = self._constants.get(operand)
        operation = user.operation
        if type(array) is not np.ndarray or array.size == 1 or not operation.is_elementwise:
            return operand
        last_two_sizes = operation.shape[-2:]
        is_short = 1 < operation.shape[-1] <= SHORT_AXIS
        is_time_among_last_two = operation.axis >= len(operation.shape) - 2
        if not is_short or is_time_among_last_two or array.shape[-2:] == last_two_sizes:
            return operand
        repeated = np.broadcast_to(array, (*array.shape[:-2], *last_two_sizes)).copy()
        value = Value(
            Constant(shape=repeated.shape, dtype=repeated.dtype, token="", values=None), operand.rows
        )
        self._constants[value] = repeated
        return value


def _with_time_as_in(value: Value, rows: NDArray[Any]) -> NDArray[Any]:
    """A view of rows that have time first, with time on the axis where the value has it."""
    return np.moveaxis(rows, 0, value.node.axis) if value.node.axis else rows
