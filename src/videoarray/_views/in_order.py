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
from dask.task_spec import Task, TaskRef

from videoarray._runtime.cluster import scheduler
from videoarray._runtime.limits import cores, current_worker
from videoarray._runtime.threads import Unwanted
from videoarray._views.dask_operands import with_futures_fetched
from videoarray._views.query_planning import to_classic
from videoarray._views.tasks import Tasks, wait

BLOCKS_A_THREAD = 2  # that a cluster may have under way


def frames_of(array: Any) -> Iterator[Any]:
    """Yield each frame in turn. Later ones are computed on other threads, or on the cluster, meanwhile."""
    client, get = scheduler()
    blocks = on_cluster(array, client, _first_argument) if client else _blocks_locally(array, get)
    for block in blocks:
        yield from block


def on_cluster(array: Any, client: Any, function: Callable[..., Any], *args: Any) -> Iterator[Any]:
    """Yield ``function(block, *args)`` for each block in turn, run by the worker that has the block."""
    most_under_way = BLOCKS_A_THREAD * max(4, sum(client.nthreads().values()))
    graph, keys = _paced_graph(array, most_under_way, function, args, in_turn=False)
    futures = deque(client.get(graph, keys, sync=False))
    try:
        while futures:
            yield futures.popleft().result()
    finally:
        client.cancel(list(futures))


def _blocks_locally(array: Any, get: Any) -> Iterator[Any]:
    """Yield each block in turn, from a local scheduler that runs on another thread.

    That scheduler is `get`, if the user has chosen one. It hands each block over through a queue of one, and
    stands still while the queue is full.
    """
    # A task must not wait for other tasks, and only its own thread can tell that it is one.
    if current_worker():
        get = dask.local.get_sync
    elif get is None:
        get = dask.threaded.get
    most_under_way = 1 + (dask.config.get("num_workers", None) or cores())
    graph, keys = _paced_graph(array, most_under_way, _first_argument, (), in_turn=True)
    graph = with_futures_fetched(graph)
    block_keys = set(keys)
    handed_over = queue.Queue[Any](1)  # a block, or the error that ended the computation
    given_up = threading.Event()

    def after_task(key: Any, result: Any, *_: object) -> None:
        if given_up.is_set():
            raise Unwanted
        if key in block_keys:
            handed_over.put(result)

    callbacks = [*Callback.active, Callback(posttask=after_task)._callback]  # for this computation alone

    def compute() -> None:
        try:
            get(graph, _done_key(keys[-1]), callbacks=callbacks)
        except BaseException as error:
            if not given_up.is_set():
                handed_over.put(error)

    threading.Thread(target=copy_context().run, args=(compute,), name="videoarray", daemon=True).start()
    try:
        for _ in keys:
            block = handed_over.get()
            if isinstance(block, BaseException):
                raise block
            yield block
    finally:
        given_up.set()
        if handed_over.full():  # so that the scheduler goes on, and sees that
            handed_over.get()


def _paced_graph(
    array: Any, most_under_way: int, function: Callable[..., Any], args: tuple[Any, ...], *, in_turn: bool
) -> tuple[Tasks, list[Any]]:
    """A graph that gives ``function(block, *args)`` for each block of whole frames, and those keys.

    Work on a block begins only when the block `most_under_way` before it is done. With `in_turn`, the results
    also come strictly in order: `function` then gets one more argument to wait for, which it must ignore.
    """
    array = to_classic(array).rechunk(dict.fromkeys(range(1, array.ndim), -1))
    numbers = [number for number, length in enumerate(array.chunks[0]) if length]
    block_keys = [(array.name, number, *[0] * (array.ndim - 1)) for number in numbers]
    optimised = dict(array.__dask_optimize__(array.dask, block_keys))
    graph = optimised | convert_legacy_graph(optimised)  # tuples become `Task`s, which know what they need

    name = f"write-{uuid.uuid4().hex}"
    keys = [(name, position) for position in range(len(block_keys))]
    needed_earlier: set[Any] = set()
    for position, (block_key, key) in enumerate(zip(block_keys, keys, strict=True)):
        new_keys = _keys_under(block_key, graph, needed_earlier)
        needed_earlier |= new_keys
        if position >= most_under_way:
            _hold_back(graph, new_keys, until=_done_key(keys[position - most_under_way]))
        previous = [TaskRef(_done_key(keys[position - 1]))] if in_turn and position else []
        graph[key] = Task(key, function, TaskRef(block_key), *args, *previous)
        graph[_done_key(key)] = Task(_done_key(key), wait, TaskRef(key))  # an empty marker
    return graph, keys


def _keys_under(root: Any, graph: Tasks, excluded: set[Any]) -> set[Any]:
    """A key and all that it depends on in the graph, without going through the `excluded` keys."""
    keys: set[Any] = set()
    stack = [root]
    while stack:
        key = stack.pop()
        if key in graph and key not in keys and key not in excluded:
            keys.add(key)
            stack += getattr(graph[key], "dependencies", ())
    return keys


def _hold_back(graph: Tasks, keys: set[Any], until: Any) -> None:
    """Change the graph so that none of these tasks starts before the key `until` is done.

    It is enough to make those wait that depend on no other of them.
    """
    for key in keys:
        task = graph[key]
        if isinstance(task, Task) and not keys & task.dependencies:
            graph[key] = Task(key, _first_argument, task, TaskRef(until))


def _done_key(key: tuple[str, int]) -> tuple[str, int]:
    """The key of an empty task that follows `key`. Waiting for that does not keep the result in memory."""
    return f"after_{key[0]}", key[1]


def _first_argument(value: Any, *dependencies: object) -> Any:
    return value
