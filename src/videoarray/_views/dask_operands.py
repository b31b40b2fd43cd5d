"""Dask arrays that are operands of an expression, such as a lazy background or masks in a Zarr store."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.array.core import Array as ClassicArray
from dask.base import compute
from dask.task_spec import DataNode
from numpy.typing import NDArray

from videoarray._expressions.columns import compact
from videoarray._model.index import Ints
from videoarray._planning.selecting import Numbers, as_array, slice_of
from videoarray._runtime.limits import current_worker
from videoarray._views.keys import with_axis_first
from videoarray._views.layers import expression_layers, with_status
from videoarray._views.query_planning import to_classic
from videoarray._views.steps import OperandBlocks, passes_before


@dataclass(frozen=True, eq=False)
class DaskOperand:
    """The `Lazy` values of an operand: a classic dask `array` that is cut along its first axis alone."""

    array: Any
    edges: Ints
    rows: Ints | None = None  # if it is a part, the only rows that `array` still has
    status: int | None = None  # if it is a part, the worst of the frames that go into it

    @classmethod
    def of(cls, array: Any, time_axis: int | None) -> "DaskOperand":
        """The operand for an array, with its axis of time moved to the front. With none, it is one block."""
        array = to_classic(array)
        if time_axis:
            array = with_axis_first(array, time_axis)
        first_whole_axis = 0 if time_axis is None else 1
        array = array.rechunk(dict.fromkeys(range(first_whole_axis, array.ndim), -1))
        block_lengths = array.chunks[0] if array.ndim else ()
        return cls(array, np.cumsum([0, *block_lengths]))

    @property
    def blocks(self) -> OperandBlocks:
        """What the planner must know of it."""
        layers = expression_layers(self.array.dask)
        passes = max((1 + passes_before(layer.operands) for layer in layers), default=0)
        return OperandBlocks(self.array.name, self.array.ndim, self.edges, passes)

    def read(self, rows: Numbers | None = None) -> tuple[NDArray[Any], int]:
        """Compute some rising rows, or all, and the worst status of the frames that went into them."""
        array = self.array if rows is None else self._selected(rows)
        # Inside a task, waiting for more tasks could take the cluster's last thread.
        scheduler = "sync" if current_worker() else None
        if self.status is not None:
            return array.compute(scheduler=scheduler), self.status
        values, status = compute(array, _status_of(array), scheduler=scheduler)
        return np.asanyarray(values), int(status)

    def part(self, rows: Numbers) -> "DaskOperand":
        """An operand with a graph for just these rows, which another process can compute by itself.

        That graph is optimised, and can no longer tell the status of its frames. So the status is found now.
        """
        array = self._selected(rows)
        status = self.status
        if status is None and expression_layers(array.dask):
            _, status = self.read(rows)
        graph = dict(array.__dask_optimize__(array.dask, array.__dask_keys__()))
        array = ClassicArray(with_futures_fetched(graph), array.name, array.chunks, meta=array._meta)
        return DaskOperand(array, self.edges, as_array(rows), status or 0)

    def _selected(self, rows: Numbers) -> Any:
        """The dask array of just these rows."""
        positions = rows if self.rows is None else self.rows.searchsorted(as_array(rows))
        positions = compact(positions)
        return self.array[slice_of(positions) if isinstance(positions, range) else positions]


def with_futures_fetched(graph: dict[Any, Any]) -> dict[Any, Any]:
    """The graph with the data of its blocks that lie on a cluster, so that it can run without that."""
    futures = sys.modules["distributed"].futures_of(graph) if "distributed" in sys.modules else []
    return graph | {future.key: DataNode(future.key, future.result()) for future in futures}


def _status_of(array: Any) -> Any:
    """A lazy number: the worst status of the frames that are read when it is computed along with `array`."""
    name = f"status-{array.name}"
    return ClassicArray(with_status(array.dask, name), name, (), meta=np.empty((), np.uint8))
