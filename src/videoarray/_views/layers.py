"""The layers of a dask graph that evaluate expressions.

Note [Shared reads]
    Each array has a layer that can give its blocks alone. But when dask culls a graph, these layers hand the
    blocks that are asked for to one layer under them, which they all have in common. That one sees them all,
    and so plans tasks that decode each frame once and nothing that is not needed.

    A layer can tell those under it only which keys it depends on. So each request travels as a key of the
    form ``(SHARED, request)``, which is never in the graph (test_dask_assumptions.py).
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import Task, TaskRef

from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.parts import Subexpression, for_scheduler
from videoarray._expressions.targets import Fold, Target
from videoarray._expressions.traversal import distinct_reads, needed_rows
from videoarray._model.index import Ints
from videoarray._model.lazy import cached_property
from videoarray._reading.frame_reader import Reader
from videoarray._views import memory_guard
from videoarray._views.planner import plan
from videoarray._views.steps import BlockRequest, Operands, operand_inputs
from videoarray._views.tasks import Tasks, wait, worst_status

Culled = tuple[Layer, dict[Any, set[Any]]]  # what is left of a layer, and the keys that each key depends on
SHARED = "videoarray-reads"
STATUS = (SHARED, "status")  # a key that begins so asks the shared layer for the worst status of its reads


class _TaskLayer(Layer):
    """A layer that is a dict of `tasks`, which may be made when it is first looked at."""

    has_legacy_tasks = False
    tasks: Tasks

    def __getitem__(self, key: Any) -> Any:
        return self.tasks[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tasks)

    def __len__(self) -> int:
        return len(self.tasks)

    def is_materialized(self) -> bool:
        return "tasks" in vars(self)

    def get_output_keys(self) -> Any:
        return self.tasks.keys()

    def clone(self, keys: Any, seed: Any, bind_to: Any = None) -> Any:
        """Copy it for `dask.graph_manipulation`, which finds dependencies only in tasks that are tuples."""
        as_tuples = {}
        for key, task in self.items():
            arguments = [
                argument.key if isinstance(argument, TaskRef) else argument for argument in task.args
            ]
            as_tuples[key] = (task.func, *arguments)
        return MaterializedLayer(as_tuples).clone({*keys, *as_tuples}, seed, bind_to)


class ExpressionLayer(_TaskLayer):
    """The blocks of one array: the rows of its `target`, cut at the `edges`."""

    def __init__(self, name: str, target: Target, edges: Ints, operands: Operands) -> None:
        super().__init__()
        self.name = name
        self.target = target
        self.edges = edges
        self.operands = operands
        self.is_shared = len(target.expression) > 1  # a frame on its own is read as a viewer's is
        self._block_count = len(edges) - 1
        self._ndim = len(target.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        """A single row pickles with only its part of the index.

        Any other layer is planned by the scheduler.
        """
        target = self.target
        nodes: Subexpression | list[Expression]
        if self.is_shared:
            nodes = for_scheduler(target.expression, self.operands)
        else:
            nodes = Subexpression(target.expression, range(1), precomputed=self.operands)
        arguments = (self.name, nodes, target.fold, target.is_single, self.edges, self.operands)
        state = {"annotations": self.annotations, "collection_annotations": self.collection_annotations}
        return _unpickled, arguments, state

    @cached_property
    def tasks(self) -> Tasks:  # type: ignore[override]
        """The tasks for all its blocks, for a graph that is not culled."""
        tasks = plan(self.requests(range(self._block_count)))
        if self.is_shared:  # dask requires a task behind each dependency of one layer on another
            key = f"link_{self.name}"
            tasks[key] = Task(key, wait, TaskRef(SHARED))
        return tasks

    def get_output_keys(self) -> set[Any]:
        return {self._key(number) for number in range(self._block_count)}

    def cull(self, keys: Any, all_hlg_keys: Any) -> Culled:
        """Hand the blocks that are among the `keys` to the shared layer: see Note [Shared reads]."""
        requests = self.requests(self._block_numbers(keys))
        if not self.is_shared or self.annotations:  # the shared layer's tasks could not have its annotations
            return _as_culled(plan(requests), self.annotations)
        placeholder = _Placeholder(self._operand_keys(requests))
        if not requests:
            return placeholder, {}
        dependencies: dict[Any, set[Any]] = {request.key: {(SHARED, request)} for request in requests}
        return placeholder, dependencies | placeholder.dependencies

    def requests(self, block_numbers: Iterable[int]) -> list[BlockRequest]:
        requests = []
        for number in map(int, block_numbers):
            start, stop = self.edges[number : number + 2].tolist()
            requests.append(BlockRequest(self._key(number), self.target, range(start, stop), self.operands))
        return requests

    def _block_numbers(self, keys: Any) -> list[int]:
        """The numbers of its blocks that are among the keys.

        It goes through the keys or the blocks, if fewer.
        """
        if len(keys) >= self._block_count:
            return [number for number in range(self._block_count) if self._key(number) in keys]
        time_axis = self.target.time_axis or 0
        return sorted(key[1 + time_axis] for key in keys if isinstance(key, tuple) and key[0] == self.name)

    def _operand_keys(self, requests: list[BlockRequest]) -> set[Any]:
        """The keys of the blocks of dask operands that go into these blocks."""
        if not self.operands:
            return set()
        needed = needed_rows([(self.target.expression, request.rows) for request in requests])
        return {key for key, _ in operand_inputs(needed, self.operands)}

    def _key(self, block_number: int) -> tuple[Any, ...]:
        indices = [0] * self._ndim
        if self.target.time_axis is not None:
            indices[self.target.time_axis] = block_number
        return self.name, *indices


def _unpickled(
    name: str,
    nodes: Subexpression | list[Expression],
    fold: Fold | None,
    is_single: bool,
    edges: Ints,
    operands: Operands,
) -> ExpressionLayer:
    expression = nodes.expression if isinstance(nodes, Subexpression) else nodes[-1]
    return ExpressionLayer(name, Target(expression, fold, is_single), edges, operands)


class _Placeholder(_TaskLayer):
    """What is left of a layer that has handed over its blocks. It has no tasks, but keeps their operands.

    The shared layer cannot ask for those, since they lie above it.
    """

    def __init__(self, operand_keys: set[Any]) -> None:
        super().__init__()
        self.tasks = {}
        self.dependencies: dict[Any, set[Any]] = {(SHARED, "operands"): operand_keys} if operand_keys else {}

    def cull(self, keys: Any, all_hlg_keys: Any) -> Culled:
        return self, dict(self.dependencies)


class SharedLayer(_TaskLayer):
    """The layer under all arrays that read videos: see Note [Shared reads]."""

    def __init__(self) -> None:
        super().__init__()
        self.annotations = None
        self.tasks = {SHARED: Task(SHARED, wait)}

    def cull(self, keys: Any, all_hlg_keys: Any) -> Culled:
        """Become a layer with the tasks for all the blocks that the layers above have handed over."""
        requests, status_keys = [], []
        for key in keys:
            if not isinstance(key, tuple) or key[0] != SHARED:
                continue
            if isinstance(key[1], BlockRequest):
                requests.append(key[1])
            elif key[:2] == STATUS:
                status_keys.append(key)
        tasks = plan(requests, status_keys)
        return _as_culled(tasks | memory_guard.needs_of_blocks(requests), None)


def _as_culled(tasks: Tasks, annotations: Any) -> Culled:
    layer = MaterializedLayer(tasks)
    layer.annotations = annotations
    return layer, {key: set(task.dependencies) for key, task in tasks.items()}


def graph_of(layer: ExpressionLayer, operand_arrays: Iterable[Any]) -> HighLevelGraph:
    """The graph of one array: its layer on top of the shared one, and of those of its dask operands."""
    layers: dict[str, Any] = {}
    dependencies: dict[str, Any] = {}
    layers_below: set[str] = set()
    if layer.is_shared:
        layers[SHARED] = SharedLayer()
        dependencies[SHARED] = set()
        layers_below.add(SHARED)
    for array in operand_arrays:
        layers |= array.dask.layers
        dependencies |= array.dask.dependencies
        layers_below.update(array.__dask_layers__())
    layers[layer.name] = layer
    dependencies[layer.name] = layers_below
    return HighLevelGraph(layers, dependencies)


def expression_layers(graph: HighLevelGraph) -> list[ExpressionLayer]:
    return [layer for layer in graph.layers.values() if isinstance(layer, ExpressionLayer)]


def with_status(graph: HighLevelGraph, name: str) -> HighLevelGraph:
    """The graph with one more layer, whose key ``(name,)`` gives the worst status of all that is read."""
    tasks: Tasks = {}
    status_keys: list[Any] = []
    if SHARED in graph.layers:
        status_keys.append((*STATUS, name))
    for layer in expression_layers(graph):
        if not layer.is_shared:  # a single row, which is planned again here, with its status
            status_key = (*STATUS, name, layer.name)
            (request,) = layer.requests([0])
            tasks |= plan([replace(request, key=("unused", *status_key))], [status_key])
            status_keys.append(status_key)
    tasks[name,] = Task((name,), worst_status, *map(TaskRef, status_keys))
    layers = {**graph.layers, name: MaterializedLayer(tasks)}
    return HighLevelGraph(layers, {**graph.dependencies, name: set(graph.layers)})


def readers_in(graph: HighLevelGraph) -> list[Reader]:
    """The readers of the videos in a graph, whether its layers have been culled or not."""
    roots = [layer.target.expression for layer in expression_layers(graph)]
    for layer in graph.layers.values():
        if not isinstance(layer, MaterializedLayer):
            continue
        for task in layer.values():
            for argument in getattr(task, "args", ()):
                if isinstance(argument, Subexpression):
                    roots += argument.expressions
    return [read.reader for read in distinct_reads(*roots)]
