"""Dask arrays that are operands of an expression, such as a lazy background or masks in a Zarr store."""

import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.array.core import Array as ClassicArray
from dask.base import compute
from dask.task_spec import DataNode
from numpy.typing import NDArray

from videoarray._expressions.along_time.grouped import Grouped
from videoarray._expressions.nodes.arrays import LazyRead, check_has_rows
from videoarray._expressions.nodes.operands import operands_in
from videoarray._expressions.targets import Target
from videoarray._expressions.traversal import walk
from videoarray._io.place import Place
from videoarray._model.index import Floats, Ints
from videoarray._model.lazy import cached_property
from videoarray._planning.selecting import Numbers
from videoarray._reading.array_places import places_in
from videoarray._runtime.cluster import futures_in
from videoarray._runtime.limits import cores, current_worker, limit
from videoarray._runtime.memory import check_fits
from videoarray._views.block_graphs import BlockGraph, library_callbacks
from videoarray._views.keys import with_axis_first
from videoarray._views.layers import ExpressionLayer, expression_layers, readers_in, with_status
from videoarray._views.query_planning import to_classic
from videoarray._views.steps import OperandBlocks, passes_before
from videoarray._views.stored_inputs import with_stored_arrays


@dataclass(frozen=True, eq=False)
class DaskOperand:
    """The `Lazy` values of an operand: a classic dask `array` that is cut along its first axis alone."""

    array: Any
    edges: Ints

    @classmethod
    def of(cls, array: Any, time_axis: int | None) -> "DaskOperand":
        """The operand for an array, with its axis of time moved to the front. With none, it is one block."""
        array = with_stored_arrays(to_classic(array))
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

    @property
    def places(self) -> list[Place]:
        return places_of(self.array)

    @cached_property
    def starts(self) -> Ints:
        block_bytes = math.prod(self.array.chunksize) * self.array.dtype.itemsize
        return BlockGraph.of(self.array, self.edges, range(self.edges[-1])).starts(block_bytes)

    def read(self) -> tuple[NDArray[Any], int]:
        """Compute all of it, and the worst status of the frames that went into it."""
        # Inside a task, waiting for more tasks could take the cluster's last thread.
        scheduler = "sync" if current_worker() else None
        is_main_thread = threading.current_thread() is threading.main_thread()
        options = {} if is_main_thread else {"callbacks": library_callbacks()}
        values, status = compute(self.array, _status_of(self.array), scheduler=scheduler, **options)
        return np.asanyarray(values), int(status)

    def batches(self, rows: Numbers, threads: int) -> Iterator[tuple[NDArray[Any], int]]:
        graph = BlockGraph.of(self.array, self.edges, rows)
        return graph.batches(rows, _blocks_at_once(self.array.chunksize, self.array.dtype, threads))

    def part(self, rows: Numbers) -> "DaskOperandPart":
        graph = BlockGraph.of(self.array, self.edges, rows).for_other_process()
        return DaskOperandPart(graph, self.starts, self.array.chunksize, self.array.dtype)


@dataclass(frozen=True, eq=False)
class DaskOperandPart:
    """The `LazyRows` of one task: those blocks of a `DaskOperand` that it needs, which it computes itself."""

    graph: BlockGraph
    starts: Ints
    block_shape: tuple[int, ...]  # of the largest
    dtype: np.dtype[Any]

    def batches(self, rows: Numbers, threads: int) -> Iterator[tuple[NDArray[Any], int]]:
        return self.graph.batches(rows, _blocks_at_once(self.block_shape, self.dtype, threads))

    def part(self, rows: Numbers) -> "DaskOperandPart":
        return self


def _blocks_at_once(block_shape: tuple[int, ...], dtype: np.dtype[Any], threads: int) -> int:
    """How many blocks to compute side by side on so many `threads`, of which 0 stands for all cores.

    It raises MemoryError if not even one fits.
    """
    check_fits(
        block_shape,
        dtype,
        remedy="Those are the frames of one chunk of a dask array. Make its chunks shorter in time.",
    )
    if current_worker():
        return 1
    block_bytes = math.prod(block_shape) * dtype.itemsize
    return max(1, min(threads or cores(), limit("look-ahead") // max(1, block_bytes)))


def places_of(array: Any) -> list[Place]:
    """The files that a dask array reads, as far as they are known: of videos, Zarr, HDF5 and memory maps."""
    graph = to_classic(array).dask
    places = [place for reader in readers_in(graph) for place in reader.places]
    for layer in expression_layers(graph):
        operands = operands_in(layer.target.expression)
        places += [place for operand in operands if not operand.is_lazy for place in operand.places]
    return places + places_in(graph.layers)


def with_futures_fetched(graph: dict[Any, Any]) -> dict[Any, Any]:
    """The graph with the data of its blocks that lie on a cluster, so that it can run without that."""
    return graph | {future.key: DataNode(future.key, future.result()) for future in futures_in(graph)}


def rows_of(array: Any, times: Floats | None = None) -> LazyRead:
    """The expression that takes a dask array without one for a video, with these times or with none."""
    check_has_rows(array)
    layer = to_classic(array).dask.layers.get(array.name)
    if isinstance(layer, ExpressionLayer) and _has_no_axis_of_time(layer.target):
        raise ValueError(
            "this array is one frame, or a reduction over time, so it lacks time as its first axis. Pass "
            "array[None] for a video of one frame."
        )
    # The copy is not reached by a later change in place.
    return LazyRead.of(DaskOperand.of(to_classic(array).copy(), 0), array, times)


def _has_no_axis_of_time(target: Target) -> bool:
    """True for a single frame or a reduction over time. A reduction over trials still has their lags."""
    nodes = walk(target.expression, stop_at=lambda node: node.is_streamed)
    has_lags = any(isinstance(node, Grouped) for node in nodes)
    return target.time_axis is None and not has_lags


def _status_of(array: Any) -> Any:
    """A lazy number: the worst status of the frames that are read when it is computed along with `array`."""
    name = f"status-{array.name}"
    return ClassicArray(with_status(array.dask, name), name, (), meta=np.empty((), np.uint8))
