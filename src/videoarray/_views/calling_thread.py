"""Compute an array as a plain loop would: on the calling thread and in order, while other cores decode.

That is for a function in `apply` that may keep a state. Dask's threads would call it in any order, and out of
reach of ``torch.no_grad()``, autocast and a debugger.
"""

import contextlib
from dataclasses import replace
from itertools import pairwise
from typing import Any

import dask.local
import numpy as np
from dask.task_spec import Task, TaskRef

from videoarray._expressions.nodes import Expression, may_keep_state, resolved
from videoarray._expressions.reductions import Fold
from videoarray._expressions.rings import empty_rows
from videoarray._expressions.stream import evaluate, stream
from videoarray._model.index import Ints
from videoarray._runtime.cluster import scheduler
from videoarray._views import tasks
from videoarray._views.layers import ExpressionLayer


def is_needed(layer: ExpressionLayer) -> bool:
    """False also if the user has chosen a cluster or a scheduler."""
    return may_keep_state(layer.expression) and scheduler() == (None, None)


def compute(layer: ExpressionLayer) -> Any:
    expression = resolved(layer.expression, 0)
    if isinstance(layer.target, Fold):
        fold = replace(layer.target, operand=expression)
        return dask.local.get_sync({layer.name: Task(layer.name, _folded, fold)}, layer.name)
    rows = _rows(expression, layer.edges, layer.name)
    return rows[0, ...] if layer.is_single else np.moveaxis(rows, 0, expression.axis)


def _folded(fold: Fold) -> Any:
    (partial_result,), _ = evaluate([(fold, range(len(fold.operand)))], 0, {})
    return tasks.finish(fold, [None], partial_result)


def _rows(expression: Expression, edges: Ints, name: str) -> Any:
    """All rows, with time first. Each chunk is a task, so that dask's progress bar counts them."""
    rows = empty_rows(expression, len(expression))
    chunks = [range(start, stop) for start, stop in pairwise(edges.tolist())]
    batches = stream(expression, chunks)

    def fill(chunk: range, *earlier: None) -> None:
        rows[chunk.start : chunk.stop] = next(batches).pixels

    graph = {}
    for at, chunk in enumerate(chunks):
        earlier = [TaskRef((name, at - 1))] if at else []
        graph[name, at] = Task((name, at), fill, chunk, *earlier)
    with contextlib.closing(batches):
        dask.local.get_sync(graph, (name, len(chunks) - 1))
        next(batches, None)  # so that it gives its decoder back
    return rows
