"""Compute the blocks of a dask array a few at a time, and only once what neighbouring blocks share.

Each block of ``np.cumsum(x, 0)`` needs all the earlier ones, and each of ``x - x.mean(0)`` needs every one.
So whatever the next blocks take from the work on these is kept for them, and all else is dropped. What only
later blocks need is computed again, which keeps memory flat.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import dask.local
import dask.threaded
import numpy as np
from dask._task_spec import convert_legacy_graph
from dask.callbacks import Callback
from dask.task_spec import DataNode, Task, TaskRef
from numpy.typing import NDArray

from videoarray._expressions.columns import compact, values_at
from videoarray._model.index import Ints
from videoarray._planning.runs import split
from videoarray._planning.selecting import Numbers, as_array
from videoarray._runtime.cluster import futures_in, scheduler
from videoarray._runtime.limits import current_worker
from videoarray._runtime.threads import check_wanted
from videoarray._views import tasks
from videoarray._views.layers import with_status
from videoarray._views.streamed_blocks import handover_of
from videoarray._views.tasks import Tasks

BLOCKS_A_SHARED_BLOCK = 8  # between two starts, for each earlier block whose work is done again at the second


@dataclass(frozen=True, eq=False)
class BlockGraph:
    """The tasks that give some blocks of a dask array that is cut along its first axis alone."""

    graph: Tasks
    futures: dict[Any, Any]  # by key, what it takes from a cluster's memory
    block_keys: dict[int, Any]  # by the block's number
    edges: Ints  # of all the array's blocks
    reading_keys: frozenset[Any]  # of the tasks that read frames, and so have a status
    single_frame_keys: frozenset[Any]  # those of them that stand for a frame which any block may use

    @classmethod
    def of(cls, array: Any, edges: Ints, rows: Numbers) -> "BlockGraph":
        """The graph of those blocks of a classic array that hold the rising rows. Nothing is computed."""
        block_keys = {
            number: (array.name, number, *[0] * (array.ndim - 1)) for number in _block_numbers(edges, rows)
        }
        status_key = (f"status-{array.name}",)
        culled = dict(with_status(array.dask, *status_key).cull({status_key, *block_keys.values()}))
        futures = {future.key: future for future in futures_in(culled)}
        converted = convert_legacy_graph(culled)  # tuples become `Task`s, which know what they need
        graph = {key: task for key, task in converted.items() if key not in futures}

        def is_status(key: Any) -> bool:
            return getattr(graph.get(key), "func", None) is tasks.worst_status

        under_status = _keys_under([status_key], graph, stop_at=lambda key: not is_status(key))
        reading_keys = frozenset(key for key in under_status if not is_status(key))
        single_frame_keys = reading_keys - _keys_under(block_keys.values(), graph)
        return cls(graph, futures, block_keys, edges, reading_keys, single_frame_keys)

    def starts(self, block_bytes: int) -> Ints:
        """The rows at which computing can start while it does little again of the work for earlier rows.

        To send an array that lies in the graph counts as work if it is larger than a block.
        """

        def is_work(task: Any) -> bool:
            data = getattr(task, "value", None)
            return isinstance(task, Task) or (isinstance(data, np.ndarray) and data.nbytes > block_bytes)

        earliest: dict[Any, float] = {}  # for each key, the first block that shares any of the work under it
        starts: list[int] = []
        last_start = 0
        for position, (number, block_key) in enumerate(self.block_keys.items()):
            for key in _new_keys_in_order(block_key, self.graph, earliest):
                task = self.graph.get(key)
                of_dependencies = [earliest[dependency] for dependency in getattr(task, "dependencies", ())]
                earliest[key] = min([position if is_work(task) else np.inf, *of_dependencies])
            shared_blocks = position - earliest[block_key]
            if position - last_start >= BLOCKS_A_SHARED_BLOCK * shared_blocks:
                starts.append(int(self.edges[number]))
                last_start = position
        return np.array(starts or [0])

    def for_other_process(self) -> "BlockGraph":
        """The same, with the data that lies on a cluster."""
        graph = self.graph | {key: DataNode(key, future.result()) for key, future in self.futures.items()}
        return replace(self, graph=graph, futures={})

    def batches(self, rows: Numbers, blocks_at_once: int) -> Iterator[tuple[NDArray[Any], int]]:
        """The rising rows, a block at a time, with the worst status of the frames that went into each."""
        numbers = _block_numbers(self.edges, rows)
        keys = [self.block_keys[number] for number in numbers]
        blocks = _Stepper(self).results(keys, blocks_at_once)
        for number, (start, stop) in zip(numbers, pairwise(split(rows, self.edges).tolist()), strict=True):
            yield self._rows_of_block(number, rows[start:stop], *next(blocks))

    def _rows_of_block(self, number: int, rows: Numbers, block: Any, status: int) -> tuple[NDArray[Any], int]:
        start, stop = self.edges[number : number + 2].tolist()
        block = np.asanyarray(block)
        if block.shape[:1] != (stop - start,):
            raise ValueError(
                f"a block of a dask array has the shape {block.shape}, but should have {stop - start} rows. "
                "Tell map_blocks the chunks that its function gives."
            )
        return values_at(block, compact(as_array(rows) - start)), status


def library_callbacks() -> list[Any]:
    """Those of dask's global callbacks that are ours, for a computation that may run beside others.

    Given none, dask takes the global ones away and puts them back without a lock, and so may lose them. Those
    of the user, such as a progress bar, follow one computation at a time.
    """

    def is_ours(hook: Any) -> bool:
        return str(getattr(hook, "__module__", "")).startswith("videoarray.")

    return [callback for callback in Callback.active.copy() if any(map(is_ours, callback))]


class _Stepper:
    """Computes one group of blocks after another, and holds what the next group takes from each."""

    def __init__(self, blocks: BlockGraph) -> None:
        self._blocks = blocks
        self._graph = blocks.graph
        self._held: dict[Any, Any] = {}  # by key: a value, or on a cluster its future
        self._statuses: dict[Any, int] = {}  # of the keys that are held
        self._client, self._get = scheduler()
        if current_worker():  # inside a task, waiting for more tasks could take the cluster's last thread
            self._get = dask.local.get_sync

    def results(self, keys: list[Any], at_once: int) -> Iterator[tuple[Any, int]]:
        """The value and the status of each key in turn."""
        single_frames = self._step(list(self._blocks.single_frame_keys), [])
        least_status = max((status for _, status in single_frames), default=0)
        for start in range(0, len(keys), at_once):
            check_wanted()
            stop = start + at_once
            results = self._step(keys[start:stop], keys[stop : stop + at_once])
            while results:
                block, status = results.pop(0)
                yield block, max(least_status, status)
                del block  # so that its memory can serve the next

    def _step(self, keys: list[Any], next_keys: list[Any]) -> list[tuple[Any, int]]:
        """Compute some keys, and hold those of the results on the way that the `next_keys` need."""
        if not keys:
            return []
        needed = _keys_under(keys, self._graph, stop_at=self._held.__contains__)
        at_hand = needed | self._held.keys()
        kept = _keys_under(next_keys, self._graph, stop_at=at_hand.__contains__) & at_hand
        to_compute = needed - self._held.keys()
        status_keys = {key: ("status", str(key)) for key in to_compute & self._blocks.reading_keys}

        graph = {key: self._entry(key) for key in at_hand}
        for key, status_key in status_keys.items():
            graph[status_key] = Task(status_key, tasks.worst_status, TaskRef(key))
        results = self._computed(graph, [*keys, *kept, *status_keys.values()])

        read_statuses = {
            key: int(self._value(results[status_key])) for key, status_key in status_keys.items()
        }
        statuses = {key: self._status_of(key, self._statuses | read_statuses) for key in (*keys, *kept)}
        self._held = {key: results[key] for key in kept}
        self._statuses = {key: statuses[key] for key in kept}
        return [(self._value(results[key]), statuses[key]) for key in keys]

    def _entry(self, key: Any) -> Any:
        """What stands under a key in the graph of one step."""
        if key in self._held:
            return self._held[key] if self._client else DataNode(key, self._held[key])
        if key in self._blocks.futures:
            future = self._blocks.futures[key]
            return future if self._client else DataNode(key, future.result())
        return self._graph[key]

    def _computed(self, graph: Tasks, keys: list[Any]) -> dict[Any, Any]:
        if self._client:
            return dict(zip(keys, self._client.get(graph, keys, sync=False), strict=True))
        get = self._get or dask.threaded.get
        return dict(zip(keys, get(graph, keys, callbacks=library_callbacks()), strict=True))

    def _value(self, result: Any) -> Any:
        return result.result() if self._client else result

    def _status_of(self, root: Any, known: dict[Any, int]) -> int:
        """The worst of the `known` statuses under a key. A task that only sets an order passes none on."""
        if not any(known.values()):
            return 0

        def ends_search(key: Any) -> bool:
            only_waits = getattr(self._graph.get(key), "func", None) in (
                tasks.wait,
                tasks.weight,
                handover_of,
            )
            return only_waits or key in self._held

        return max(known.get(key, 0) for key in _keys_under([root], self._graph, ends_search))


def _block_numbers(edges: Ints, rows: Numbers) -> list[int]:
    """The numbers of the blocks that hold any of the rising rows."""
    first_rows = values_at(rows, split(rows, edges)[:-1])
    numbers: list[int] = (edges.searchsorted(as_array(first_rows), "right") - 1).tolist()
    return numbers


def _keys_under(
    roots: Iterable[Any], graph: Tasks, stop_at: Callable[[Any], bool] = lambda key: False
) -> set[Any]:
    """The roots and all that they depend on. A key for which `stop_at` is true is not followed."""
    keys = set(roots)
    stack = list(keys)
    while stack:
        key = stack.pop()
        if key in graph and not stop_at(key):
            new_keys = graph[key].dependencies - keys
            keys |= new_keys
            stack += new_keys
    return keys


def _new_keys_in_order(root: Any, graph: Tasks, done: Collection[Any]) -> Iterator[Any]:
    """A key and those under it, each after its dependencies. The caller adds each to `done` as it comes."""
    stack = [root]
    while stack:
        dependencies = getattr(graph.get(stack[-1]), "dependencies", ())
        waiting = [key for key in dependencies if key not in done]
        if waiting:
            stack += waiting
            continue
        key = stack.pop()
        if key not in done:
            yield key
