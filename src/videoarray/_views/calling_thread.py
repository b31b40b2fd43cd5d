"""Compute an array as a plain loop would: on the calling thread and in order, while other cores decode.

That is for a function in `apply` that may keep a state. Dask's threads would call it in any order, and out of
reach of ``torch.no_grad()``, autocast and a debugger. Dask's synchronous scheduler still runs the work, so
that its progress bar counts it.
"""

import contextlib
from itertools import pairwise
from typing import Any

import dask.local
import numpy as np
from dask.task_spec import Task, TaskRef

from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.operands import operands_in, resolved
from videoarray._expressions.nodes.window import may_keep_state
from videoarray._expressions.quantiles.selection import quantiles_of
from videoarray._expressions.reductions import Partial
from videoarray._expressions.rings import empty_rows
from videoarray._expressions.stream import evaluate, stream
from videoarray._expressions.targets import Fold, Target
from videoarray._expressions.traversal import rebuilt
from videoarray._model.index import Ints
from videoarray._runtime.cluster import scheduler
from videoarray._views.layers import ExpressionLayer
from videoarray._views.tasks import needs_all_rows


def is_needed(layer: ExpressionLayer) -> bool:
    """True if the layer's functions may keep a state, and the user has chosen no cluster or scheduler."""
    return _may_keep_state(layer) and scheduler() == (None, None)


def _may_keep_state(layer: ExpressionLayer) -> bool:
    expression = layer.target.expression
    return may_keep_state(expression) or bool(_stateful_constants(expression))


def _stateful_constants(expression: Expression) -> dict[str, ExpressionLayer]:
    """By token, the layers of lazy constants, such as a median, whose functions may keep a state."""
    layers = {}
    for operand in operands_in(expression):
        if operand.is_lazy and not operand.has_rows:
            array = operand.values.array
            layer = array.dask.layers.get(array.name)
            if isinstance(layer, ExpressionLayer) and _may_keep_state(layer):
                layers[operand.token] = layer
    return layers


def compute(layer: ExpressionLayer) -> Any:
    """The values of a layer's whole array."""
    target = layer.target
    expression = resolved(_with_stateful_constants_computed(target.expression), 0)
    if target.fold:
        graph = {layer.name: Task(layer.name, _folded, expression, target.fold)}
        return dask.local.get_sync(graph, layer.name)
    rows = _all_rows(expression, layer.edges, layer.name)
    return rows[0, ...] if target.is_single else np.moveaxis(rows, 0, expression.axis)


def _with_stateful_constants_computed(expression: Expression) -> Expression:
    """The same expression with those constants in memory. Dask would compute them on its threads."""
    layers = _stateful_constants(expression)
    computed = {token: {"values": np.asanyarray(compute(layer))} for token, layer in layers.items()}
    return rebuilt([expression], lambda node: computed.get(node.token, {}))[expression]


def _folded(expression: Expression, fold: Fold) -> Any:
    target = Target(expression, fold)
    if needs_all_rows(target):
        values, _ = quantiles_of(target, precomputed={})
        return values[()]
    (total,), _ = evaluate([(target, range(len(expression)))], threads=0, precomputed={})
    assert isinstance(total, Partial)
    return fold.result(total)


def _all_rows(expression: Expression, edges: Ints, name: str) -> Any:
    """All rows, with time first, from one stream. Each chunk is a task that waits for the one before."""
    rows = empty_rows(expression, len(expression))
    chunks = [range(start, stop) for start, stop in pairwise(edges.tolist())]
    batches = stream(expression, chunks)

    def fill(chunk: range, *earlier: None) -> None:
        rows[chunk.start : chunk.stop] = next(batches).pixels

    graph = {}
    for number, chunk in enumerate(chunks):
        earlier = [TaskRef((name, number - 1))] if number else []
        graph[name, number] = Task((name, number), fill, chunk, *earlier)
    with contextlib.closing(batches):
        dask.local.get_sync(graph, (name, len(chunks) - 1))
        next(batches, None)  # so that it gives its decoder back
    return rows
