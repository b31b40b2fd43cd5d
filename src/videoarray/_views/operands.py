"""Dask arrays that are operands of an expression, such as a lazy background or masks in a Zarr store."""

import sys
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.base import compute
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode
from numpy.typing import NDArray

from videoarray._expressions.nodes import compact
from videoarray._model.index import Ints
from videoarray._planning.selecting import Numbers, as_array, slice_of
from videoarray._runtime.limits import current_worker
from videoarray._views.layers import ExpressionLayer, status_layer
from videoarray._views.tasks import Input


@dataclass(frozen=True, eq=False)
class DaskOperand:
    """A `Lazy` whose `array` is cut along its first axis alone. If that is cut short, it has only `rows`."""

    array: Any
    edges: Ints
    rows: Ints | None = None
    status: Any = None  # of a part, as a lazy number

    @classmethod
    def of(cls, array: Any, axis: int | None) -> "DaskOperand":
        """With time on `axis`, or with none as one block."""
        array = plain(array) if not axis else da.moveaxis(plain(array), axis, 0)
        array = array.rechunk(dict.fromkeys(range(axis is not None, array.ndim), -1))
        return cls(array, np.cumsum([0, *(array.chunks[0] if array.ndim else ())]))

    @property
    def input(self) -> Input:
        layers = [layer for layer in self.array.dask.layers.values() if isinstance(layer, ExpressionLayer)]
        stage = 1 + max((layer.stage for layer in layers), default=-1)
        return Input(self.array.name, self.array.ndim, self.edges, stage)

    def read(self, rows: Numbers | None = None) -> tuple[NDArray[Any], int]:
        array = self.array if rows is None else self._rows(rows)
        # Inside a task, waiting for more tasks could take the cluster's last thread.
        scheduler = "sync" if current_worker() else None
        if self.status is None:
            values, status = compute(array, _status_of(array), scheduler=scheduler)
            return np.asanyarray(values), int(status)
        return array.compute(scheduler=scheduler), self.status

    def part(self, rows: Numbers) -> "DaskOperand":
        array = self._rows(rows)
        has_video = any(isinstance(layer, ExpressionLayer) for layer in array.dask.layers.values())
        status = self.status if self.status is not None else self.read(rows)[1] if has_video else 0
        graph = with_futures_fetched(dict(array.__dask_optimize__(array.dask, array.__dask_keys__())))
        return DaskOperand(
            da.Array(graph, array.name, array.chunks, meta=array._meta), self.edges, as_array(rows), status
        )

    def _rows(self, rows: Numbers) -> Any:
        rows = compact(rows if self.rows is None else self.rows.searchsorted(as_array(rows)))
        return self.array[slice_of(rows) if isinstance(rows, range) else rows]


def plain(operand: Any) -> Any:
    """A dask array as one that remembers nothing. Anything else is returned as it is."""
    if not isinstance(operand, da.Array) or type(operand) is da.Array:
        return operand
    return da.Array(operand.dask, operand.name, operand.chunks, meta=operand._meta)


def with_futures_fetched(graph: dict[Any, Any]) -> dict[Any, Any]:
    """The graph with the data of its blocks that lie on a cluster, so that it can run without that."""
    futures = sys.modules["distributed"].futures_of(graph) if "distributed" in sys.modules else []
    return graph | {future.key: DataNode(future.key, future.result()) for future in futures}


def _status_of(array: Any) -> Any:
    """A lazy number: the worst status of the frames that are read when it is computed along with `array`."""
    name = f"status-{array.name}"
    layer, needs = status_layer((name,), array.dask)
    graph = HighLevelGraph({**array.dask.layers, name: layer}, {**array.dask.dependencies, name: needs})
    return da.Array(graph, name, (), meta=np.empty((), np.uint8))
