"""The blocks of any dask array in turn, from one computation and in bounded memory.

Dask computes what blocks share only once if they are in one graph, but it would run ahead of a slow consumer.
So the first tasks of each block are made to wait until an earlier block has been handed over.
"""

import queue
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import copy_context
from typing import Any

import dask.config
import dask.local
import dask.threaded
from dask._task_spec import convert_legacy_graph
from dask.callbacks import Callback
from dask.highlevelgraph import MaterializedLayer
from dask.task_spec import Task, TaskRef

from videoarray._io.place import Place
from videoarray._runtime.cluster import scheduler
from videoarray._runtime.limits import cores, current_worker
from videoarray._runtime.threads import Unwanted
from videoarray._views.layers import readers_in
from videoarray._views.operands import with_futures_fetched
from videoarray._views.tasks import Tasks, turn

BLOCKS_A_THREAD = 2  # that a cluster may have under way


def places_of(array: Any) -> list[Place]:
    """The videos that an array reads."""
    places = [place for reader in readers_in(array.dask) for place in reader.places]
    for layer in getattr(array.dask, "layers", {}).values():
        for value in layer.values() if isinstance(layer, MaterializedLayer) else ():
            places += getattr(getattr(value, "value", value), "_places", ())  # a `VideoArray` in `from_array`
    return places


def frames_of(array: Any) -> Iterator[Any]:
    """Each frame in turn, computed on other threads or on the cluster while the caller works."""
    client, get = scheduler()
    for block in on_cluster(array, client, _first) if client else _locally(array, get):
        yield from block


def on_cluster(array: Any, client: Any, function: Callable[..., Any], *args: Any) -> Iterator[Any]:
    """``function(block, *args)`` for each block in turn, run by the worker that computed it."""
    ahead = BLOCKS_A_THREAD * max(4, sum(client.nthreads().values()))
    futures = deque(client.get(*_paced(array, ahead, function, args, in_turn=False), sync=False))
    try:
        while futures:
            yield futures.popleft().result()
    finally:
        client.cancel(list(futures))


def _locally(array: Any, get: Any) -> Iterator[Any]:
    # A task must not wait for other tasks, and only its own thread can tell that it is one.
    get = dask.local.get_sync if current_worker() else get or dask.threaded.get
    ahead = 1 + (dask.config.get("num_workers", None) or cores())
    graph, keys = _paced(array, ahead, _first, (), in_turn=True)
    graph, handed, wanted = with_futures_fetched(graph), queue.Queue[Any](1), set(keys)
    given_up, callbacks = threading.Event(), list(Callback.active)

    def finished(key: Any, result: Any, *_: object) -> None:
        if given_up.is_set():
            raise Unwanted
        if key in wanted:
            handed.put(result)

    def compute() -> None:
        try:
            get(graph, _done(keys[-1]), callbacks=[*callbacks, Callback(posttask=finished)._callback])
        except BaseException as error:
            if not given_up.is_set():
                handed.put(error)

    threading.Thread(target=copy_context().run, args=(compute,), name="videoarray", daemon=True).start()
    try:
        for _ in keys:
            if isinstance(block := handed.get(), BaseException):
                raise block
            yield block
    finally:
        given_up.set()
        if handed.full():
            handed.get()


def _paced(
    array: Any, ahead: int, function: Callable[..., Any], args: tuple[Any, ...], *, in_turn: bool
) -> tuple[Tasks, list[Any]]:
    """A graph with a key for each block of whole frames, in which at most `ahead` blocks are under way."""
    array = array.rechunk(dict.fromkeys(range(1, array.ndim), -1))
    blocks = [(array.name, at, *[0] * (array.ndim - 1)) for at, size in enumerate(array.chunks[0]) if size]
    found = dict(array.__dask_optimize__(array.dask, blocks))
    graph = found | convert_legacy_graph(found)
    name, seen = f"write-{uuid.uuid4().hex}", set()
    keys = [(name, at) for at in range(len(blocks))]
    for at, (block, key) in enumerate(zip(blocks, keys, strict=True)):
        own, stack = set(), [block]
        while stack:
            if (needed := stack.pop()) not in seen and needed in graph:
                seen.add(needed)
                own.add(needed)
                stack += getattr(graph[needed], "dependencies", ())
        for needed in own if at >= ahead else ():
            if isinstance(task := graph[needed], Task) and not own & task.dependencies:
                graph[needed] = Task(needed, _first, task, TaskRef(_done(keys[at - ahead])))
        waits = [TaskRef(_done(keys[at - 1]))] if in_turn and at else []
        graph[key] = Task(key, function, TaskRef(block), *args, *waits)
        graph[_done(key)] = Task(_done(key), turn, TaskRef(key))
    return graph, keys


def _done(key: tuple[str, int]) -> tuple[str, int]:
    return f"after_{key[0]}", key[1]


def _first(value: Any, *waits: object) -> Any:
    return value
