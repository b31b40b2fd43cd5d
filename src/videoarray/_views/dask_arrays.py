"""Build the classic dask array of a target: its chunks, its name and its graph."""

from typing import Any

import numpy as np
from dask.array.core import Array as ClassicArray
from dask.array.core import from_array

from videoarray._expressions.nodes.operands import operands_in
from videoarray._expressions.parts import chunk_edges
from videoarray._expressions.targets import Target
from videoarray._views.layers import ExpressionLayer, graph_of
from videoarray._views.tasks import is_read_in_task


def classic_array(target: Target) -> Any:
    """An array that is cut along time alone, and whose graph has one layer besides those of its operands."""
    if 0 in target.shape:
        return from_array(np.empty(target.shape, target.dtype), chunks=-1)
    expression = target.expression
    chunks: list[tuple[int, ...]] = [(size,) for size in target.shape]
    if target.time_axis is None:
        edges = np.array([0, len(expression)])
    else:
        edges = chunk_edges(expression, range(len(expression)))
        chunks[target.time_axis] = tuple(np.diff(edges).tolist())

    name = expression.origin.task_name(target.dashboard_name, target.token, edges.tobytes(), target.is_single)
    dask_operands = {
        operand.token: operand.values
        for operand in operands_in(expression)
        if operand.is_lazy and not is_read_in_task(operand, target)
    }
    operand_blocks = {token: operand.blocks for token, operand in dask_operands.items()}
    layer = ExpressionLayer(name, target, edges, operand_blocks)
    graph = graph_of(layer, [operand.array for operand in dask_operands.values()])

    meta = np.empty((0,) * len(target.shape), target.dtype)
    if expression.masked:
        meta = np.ma.masked_array(meta)
    return ClassicArray(graph, name, chunks, meta=meta)
