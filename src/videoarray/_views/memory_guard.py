"""Refuse a computation that cannot fit in memory, before it starts.

Note [Needs]
    A *need* is a number of bytes that a computation cannot do without, in whatever order its tasks run. So
    nothing that could fit is refused. Needs come from the results, from large blocks of frames, from a
    rechunking that makes many blocks wait for each other, and from blocks that dask joins for one call.

    Where a need is found, it is not yet known who will run the graph, or whether anybody will. So it is put
    into the graph. Dask's local schedulers show their graph to a callback before they start, and that checks
    the needs. A cluster has memory of its own, and can spill to disk, so there nothing is checked.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask._task_spec import _execute_subgraph
from dask.array.core import Array as ClassicArray
from dask.blockwise import Blockwise
from dask.callbacks import Callback
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.optimization import cull
from dask.task_spec import DataNode, Task

from videoarray._model.identity import token_of
from videoarray._runtime.cluster import scheduler
from videoarray._runtime.memory import FEWER_FRAMES, check_fits, check_room, surely_fits
from videoarray._views.steps import BlockRequest

RECHUNK_PREFIX = "rechunk-merge-"  # of the name of each layer that dask's `rechunk` adds
STORE_PREFIX = "store-map"  # of the name of the array that `store`, `to_zarr` and `to_hdf5` compute
WHOLE_AXIS = (
    "Select fewer frames or pixels before that step, or use one that streams, such as a reduction over time, "
    "apply or map_frames."
)


@dataclass(frozen=True)
class Need:
    """So many bytes must be in memory at once: see Note [Needs]. In the error, they follow the `subject`."""

    size_bytes: int
    subject: str
    remedy: str
    copies: int = 1  # that are made on the way
    block_key: Any = None  # for a need in a graph, a block that cannot be made without it

    def check(self) -> None:
        check_room(self.size_bytes, self.subject, self.copies, self.remedy)

    def as_tasks(self) -> dict[Any, Any]:
        """What to add to a graph, so that a local scheduler checks it. Nothing if it surely fits."""
        if surely_fits(self.size_bytes):
            return {}
        _CALLBACK.register()
        key = f"memory-{token_of(self.size_bytes, self.block_key)}"
        return {key: DataNode(key, self)}


@dataclass(frozen=True, eq=False)
class _BlockSizes:
    """The sizes of the blocks that the evaluator makes. They are a need if `dask.persist` keeps them."""

    bytes_by_key: Mapping[Any, int]


@dataclass(frozen=True)
class _CheckedFinalizer:
    """Dask's function that joins the blocks of a result, with the needs of that result."""

    finalize: Callable[..., Any]
    result: Need
    other_needs: Sequence[Need]

    def __call__(self, *args: Any) -> Any:
        return self.finalize(*args)


def _check_graph(graph: Mapping[Any, Any], state: Mapping[str, Any]) -> None:
    """A local scheduler calls this before it runs its first task.

    Dask's culling can leave tasks that nothing depends on, so only those in the scheduler's `state` count.
    """
    tasks = _unfused({key: graph[key] for key in state["dependencies"] if key in graph})
    notes = [task.value for task in graph.values() if isinstance(task, DataNode)]
    needs = [note for note in notes if isinstance(note, Need) and note.block_key in tasks]
    sizes: dict[Any, int] = {}  # by key, where they are known
    for note in notes:
        if isinstance(note, _BlockSizes):
            sizes |= note.bytes_by_key
    for key, task in tasks.items():
        function = task.func if isinstance(task, Task) else None
        if isinstance(function, _CheckedFinalizer):
            function.result.check()
            needs += function.other_needs
            sizes[key] = function.result.size_bytes
    for need in needs:
        need.check()
    _check_results(sizes, tasks)


def _check_results(sizes: Mapping[Any, int], tasks: Mapping[Any, Any]) -> None:
    """Check the sum of what is kept until the end, which is whatever no task takes."""
    if surely_fits(sum(sizes.values())):
        return
    taken = {key for task in tasks.values() for key in getattr(task, "dependencies", ())}
    kept_sizes = [size for key, size in sizes.items() if key in tasks and key not in taken]
    Need(sum(kept_sizes), f"The {len(kept_sizes)} arrays that are to be kept take", FEWER_FRAMES).check()


def _unfused(tasks: dict[Any, Any]) -> dict[Any, Any]:
    """The tasks, and the parts of those that dask has fused. Such a task's first argument is their graph."""
    parts: dict[Any, Any] = {}
    for task in tasks.values():
        if isinstance(task, Task) and task.func is _execute_subgraph:
            parts |= task.args[0]
    return tasks | parts


_CALLBACK = Callback(start_state=_check_graph)


def _has_known_size(array: Any) -> bool:
    """False for unknown chunks, and for what dask's `store` computes: that has a shape, but no values."""
    return not np.isnan(array.size) and not array.name.startswith(STORE_PREFIX)


def check_before_compute(array: Any) -> None:
    """Raise MemoryError if the result of a dask array cannot fit. It comes here from a cluster too."""
    if _has_known_size(array):
        check_fits(array.shape, array.dtype, copies=2)  # the chunks, and then their concatenation


def check_before_persist(array: Any, keywords: Mapping[str, Any]) -> None:
    """Raise MemoryError if ``array.persist(**keywords)`` would keep more in this process than fits."""
    client, _ = scheduler()
    chosen = keywords.get("scheduler")
    is_local = isinstance(chosen, str) and "distributed" not in chosen if chosen else client is None
    if is_local and _has_known_size(array):
        check_fits(array.shape, array.dtype)


def checked_postcompute(array: Any, postcompute: tuple[Any, Any]) -> tuple[Any, Any]:
    """Dask's ``__dask_postcompute__()`` of an array, with the needs of its result.

    Every way to compute an array asks for that, `dask.compute` and xarray included.
    """
    if not isinstance(array, ClassicArray):
        return postcompute
    finalize, arguments = postcompute
    size_bytes = int(array.nbytes) if _has_known_size(array) else 0
    result = Need(size_bytes, f"An array of shape {array.shape} takes", FEWER_FRAMES, copies=2)
    _CALLBACK.register()
    return _CheckedFinalizer(finalize, result, _needs_of_joined_blocks(array)), arguments


def needs_of_blocks(requests: Sequence[BlockRequest]) -> dict[Any, Any]:
    """The tasks that stand for the needs of these blocks: of the largest, and of all if they are kept."""
    bytes_by_key = {request.key: _block_bytes(request) for request in requests}
    if surely_fits(sum(bytes_by_key.values())):
        return {}
    _CALLBACK.register()
    sizes_key = f"memory-{token_of(sorted(bytes_by_key))}"
    largest = max(requests, key=_block_bytes)
    subject = f"One chunk of shape {_block_shape(largest)} takes"
    remedy = "Use smaller chunks, or select fewer frames or pixels."
    need = Need(_block_bytes(largest), subject, remedy, block_key=largest.key)
    return need.as_tasks() | {sizes_key: DataNode(sizes_key, _BlockSizes(bytes_by_key))}


def _block_shape(request: BlockRequest) -> tuple[int, ...]:
    target = request.target
    return target.shape if target.time_axis is None else target.expression.shape_with(len(request.rows))


def _block_bytes(request: BlockRequest) -> int:
    return math.prod(_block_shape(request)) * request.target.dtype.itemsize


def _layer_bytes(layer: Layer) -> float:
    """The size of the array whose blocks a layer makes. 0 if it is no array's, and NaN if it is not known."""
    facts = layer.collection_annotations or {}
    if "chunks" not in facts:
        return 0
    size_bytes: float = math.prod(facts["shape"]) * facts["dtype"].itemsize
    return size_bytes


def _is_large(layer: Layer) -> bool:
    size_bytes = _layer_bytes(layer)
    return not math.isnan(size_bytes) and not surely_fits(int(size_bytes))


def _chunk_bytes(facts: Mapping[str, Any], indices: Sequence[int]) -> int:
    """The size of one block of the array that a layer's `collection_annotations` tell of."""
    shape = [sizes[index] for sizes, index in zip(facts["chunks"], indices, strict=True)]
    size_bytes: int = math.prod(shape) * facts["dtype"].itemsize
    return size_bytes


def _needs_of_joined_blocks(array: Any) -> list[Need]:
    """The needs of the steps that get several blocks as one array, as with ``map_blocks(drop_axis=0)``."""
    layers = array.dask.layers
    needs: list[tuple[str, Need]] = []  # each with the name of its step
    for layer in layers.values():
        if not isinstance(layer, Blockwise) or not layer.concatenate:
            continue
        for name, indices in layer.indices:
            if indices is not None and name in layers and _is_large(layers[name]):
                is_joined = [index not in layer.output_indices for index in indices]
                need = _need_of_joining(layers[name].collection_annotations, is_joined)
                if need:
                    needs.append((layer.output, need))
    if not needs:
        return []
    keys = list(flatten(array.__dask_keys__()))
    wanted, _ = cull(dict(array.dask.cull(keys)), keys)  # culling by layers can leave too much
    wanted_names = {key[0] for key in wanted if isinstance(key, tuple)}
    return [need for name, need in needs if name in wanted_names]


def _need_of_joining(facts: Mapping[str, Any], is_joined: Sequence[bool]) -> Need | None:
    """The need of joining an array's blocks along some axes. None if it surely fits, or nothing is joined."""
    shape, block_count = [], 1
    for sizes, joins in zip(facts["chunks"], is_joined, strict=True):
        shape.append(sum(sizes) if joins else min(sizes))
        block_count *= len(sizes) if joins else 1
    size_bytes = math.prod(shape) * facts["dtype"].itemsize
    if block_count == 1 or surely_fits(size_bytes):
        return None
    subject = f"One step needs an array of shape {tuple(shape)} at once, which takes"
    return Need(size_bytes, subject, WHOLE_AXIS, copies=2)  # the blocks, and then their concatenation


def with_guarded_rechunking(array: Any) -> Any:
    """The same dask array, in whose graph each large rechunking states its need when it is culled.

    The arrays that plain dask makes of it inherit those layers.
    """
    if not isinstance(array, ClassicArray):
        return array
    graph = array.dask
    guarded = {}
    for name, layer in graph.layers.items():
        if _is_rechunking(name) and type(layer) is MaterializedLayer and _is_large(layer):
            guarded[name] = _RechunkLayer(name, layer, _earlier_rechunkings(graph, name))
    if not guarded:
        return array
    graph = HighLevelGraph({**graph.layers, **guarded}, graph.dependencies)
    return ClassicArray(graph, array.name, array.chunks, meta=array._meta)


def _is_rechunking(layer_name: Any) -> bool:
    return isinstance(layer_name, str) and layer_name.startswith(RECHUNK_PREFIX)


def _earlier_rechunkings(graph: HighLevelGraph, name: str) -> list[Mapping[Any, Any]]:
    """The tasks of the rechunkings right under a layer. Dask does a large one in several stages."""
    stages = []
    for below in graph.dependencies[name]:
        layer = graph.layers[below]
        if _is_rechunking(below) and isinstance(layer, MaterializedLayer):
            stages += [layer.mapping, *_earlier_rechunkings(graph, below)]
    return stages


class _RechunkLayer(MaterializedLayer):
    """A layer of dask's `rechunk`, which finds its need once it is told which of its blocks are wanted.

    Blocks that are made from the same old ones all wait for the last of those, and dask computes nothing
    twice. So the values of them all are in memory at once, however small each block is.
    """

    def __init__(self, name: str, layer: Any, earlier_stages: list[Mapping[Any, Any]]) -> None:
        super().__init__(layer.mapping, collection_annotations=layer.collection_annotations)
        self.annotations = layer.annotations
        self._name = name
        self._stages = [layer.mapping, *earlier_stages]

    def cull(self, keys: Any, all_hlg_keys: Any) -> tuple[Layer, Mapping[Any, set[Any]]]:
        culled, dependencies = super().cull(keys, all_hlg_keys)
        block_keys = [key for key in dependencies if isinstance(key, tuple) and key[0] == self._name]
        need_tasks = self._need_tasks(block_keys)
        layer = MaterializedLayer({**culled, **need_tasks})
        layer.annotations = self.annotations
        return layer, dependencies

    def _need_tasks(self, block_keys: Collection[Any]) -> dict[Any, Any]:
        """The tasks that stand for the need of the largest group of these blocks that wait together."""
        facts = self.collection_annotations
        assert facts is not None
        sources: dict[Any, frozenset[Any]] = {}
        keys_by_sources: dict[frozenset[Any], list[Any]] = defaultdict(list)
        for key in block_keys:
            keys_by_sources[self._sources_of(key, sources)].append(key)

        def bytes_of(keys: list[Any]) -> int:
            return sum(_chunk_bytes(facts, key[1:]) for key in keys)

        # The parts of a single old block may be views of it, which take no memory.
        groups = [keys for old_keys, keys in keys_by_sources.items() if len(old_keys) > 1]
        largest = max(groups, key=bytes_of, default=None)
        if largest is None:
            return {}
        subject = (
            f"One step rechunks an array of shape {facts['shape']} into chunks of {facts['chunksize']}. "
            "What must be in memory at once for that takes"
        )
        return Need(bytes_of(largest), subject, WHOLE_AXIS, block_key=largest[0]).as_tasks()

    def _sources_of(self, key: Any, known: dict[Any, frozenset[Any]]) -> frozenset[Any]:
        """The keys of the blocks before any rechunking that go into a key. `known` collects the answers."""
        if key not in known:
            tasks = [stage[key] for stage in self._stages if key in stage]
            if tasks:
                parts = [self._sources_of(needed, known) for needed in tasks[0].dependencies]
                known[key] = parts[0] if len(parts) == 1 else frozenset().union(*parts)
            else:
                known[key] = frozenset([key])
        return known[key]
