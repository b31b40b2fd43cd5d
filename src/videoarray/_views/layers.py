"""The layers of a dask graph that evaluate expressions.

Note [Shared reads]
    Each array has a layer that can give its blocks alone. But when dask culls a graph, these layers hand the
    blocks that are asked for to one layer under them, which they all have in common. That one sees them all,
    and so plans tasks that decode each frame once and nothing that is not needed.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import Task, TaskRef

from videoarray._expressions.nodes import Expression, Read, distinct
from videoarray._expressions.parts import Subexpression, for_scheduler, needed_rows
from videoarray._expressions.reductions import Fold
from videoarray._model.index import Ints
from videoarray._model.lazy import cached_property
from videoarray._reading.frame_reader import Reader
from videoarray._views.planner import Block, plan
from videoarray._views.tasks import Input, Tasks, input_keys, turn, worst_of

Culled = tuple[Layer, dict[Any, set[Any]]]
SHARED = "videoarray-reads"
STATUS = (SHARED, "status")  # asks the shared layer for the worst status of all that it reads


class _Tasks(Layer):
    """A layer of `tasks`, which are made when they are first looked at."""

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
        """For `dask.graph_manipulation`, which finds dependencies only in tasks that are plain tuples."""
        plain = {
            key: (task.func, *(item.key if isinstance(item, TaskRef) else item for item in task.args))
            for key, task in self.items()
        }
        return MaterializedLayer(plain).clone({*keys, *plain}, seed, bind_to)


class ExpressionLayer(_Tasks):
    """The blocks of one array: the rows of an expression cut at `edges`, a single row, or a fold."""

    def __init__(
        self, name: str, target: Expression | Fold, edges: Ints, is_single: bool, inputs: Mapping[str, Input]
    ) -> None:
        super().__init__()
        self.name, self.target = name, target
        self.edges, self.is_single, self._inputs = edges, is_single, inputs
        self.expression = target.operand if isinstance(target, Fold) else target
        self.stage = max((own.stage for own in inputs.values()), default=0)
        self.is_shared = len(self.expression) > 1  # a frame on its own is read as a viewer's is
        self._count, self._ndim = len(edges) - 1, len(target.shape) - is_single
        self._axis = None if is_single or isinstance(target, Fold) else target.axis

    def __reduce__(self) -> tuple[Any, ...]:
        part: Any = for_scheduler(self.expression, self._inputs)
        if not self.is_shared:
            part = Subexpression(self.expression, range(1), given=self._inputs)
        fold = replace(self.target, operand=None) if isinstance(self.target, Fold) else None  # type: ignore[arg-type]
        state = {"annotations": self.annotations, "collection_annotations": self.collection_annotations}
        return _unpickled, (self.name, part, fold, self.edges, self.is_single, self._inputs), state

    @cached_property
    def tasks(self) -> Tasks:  # type: ignore[override]
        tasks = plan(self.blocks(range(self._count)))
        if self.is_shared:  # dask requires a task behind each dependency of one layer on another
            key = f"link_{self.name}"
            tasks[key] = Task(key, turn, TaskRef(SHARED))
        return tasks

    def get_output_keys(self) -> set[Any]:
        return set(map(self._key, range(self._count)))

    def cull(self, keys: Any, all_hlg_keys: Any) -> Culled:
        if len(keys) < self._count:
            own = (key for key in keys if isinstance(key, tuple) and key[0] == self.name)
            asked = sorted(key[1 + (self._axis or 0)] for key in own)
        else:
            asked = [at for at in range(self._count) if self._key(at) in keys]
        blocks = self.blocks(asked)
        if not self.is_shared or self.annotations:
            return _culled(plan(blocks), self.annotations)
        needed = needed_rows([(self.expression, block.rows) for block in blocks]) if self._inputs else {}
        needs = _Needs({key for _, _, key in input_keys(needed, self._inputs)})
        handed = {block.key: {(SHARED, block)} for block in blocks}
        return needs, handed and handed | needs.cull(keys, all_hlg_keys)[1]

    def blocks(self, numbers: Iterable[int]) -> list[Block]:
        spans = ((at, range(*self.edges[at : at + 2].tolist())) for at in map(int, numbers))
        return [Block(self._key(at), self.target, rows, self.is_single, self._inputs) for at, rows in spans]

    def _key(self, at: int) -> tuple[Any, ...]:
        return self.name, *(at if axis == self._axis else 0 for axis in range(self._ndim))


def _unpickled(
    name: str, part: Subexpression | list[Expression], fold: Fold | None, *fields: Any
) -> ExpressionLayer:
    expression = part.expression if isinstance(part, Subexpression) else part[-1]
    return ExpressionLayer(name, replace(fold, operand=expression) if fold else expression, *fields)


class _Needs(_Tasks):
    """What is left of a layer that has handed over its blocks. It keeps their operands in the graph."""

    def __init__(self, keys: set[Any]) -> None:
        super().__init__()
        self._keys, self.tasks = keys, {}

    def cull(self, keys: Any, all_hlg_keys: Any) -> Culled:
        return self, {(SHARED, "operands"): self._keys} if self._keys else {}


class SharedLayer(_Tasks):
    """The layer under all arrays that read videos: see Note [Shared reads]."""

    def __init__(self) -> None:
        super().__init__()
        self.annotations, self.tasks = None, {SHARED: Task(SHARED, turn)}

    def cull(self, keys: Any, all_hlg_keys: Any) -> Culled:
        asked = [key[1] for key in keys if isinstance(key, tuple) and key[0] == SHARED]
        status = [key for key in keys if isinstance(key, tuple) and key[:2] == STATUS]
        return _culled(plan([block for block in asked if isinstance(block, Block)], status), None)


def graph_of(layer: ExpressionLayer, operands: Iterable[Any]) -> HighLevelGraph:
    """The layer on top of the shared one and of the dask arrays that are its operands."""
    layers: dict[str, Any] = {SHARED: SharedLayer()} if layer.is_shared else {}
    dependencies: dict[str, Any] = {name: set() for name in layers}
    own = set(layers)
    for array in operands:
        layers |= array.dask.layers
        dependencies |= array.dask.dependencies
        own |= set(array.__dask_layers__())
    return HighLevelGraph(layers | {layer.name: layer}, dependencies | {layer.name: own})


def status_layer(key: tuple[str], graph: HighLevelGraph) -> tuple[Layer, set[str]]:
    """A layer whose `key` gives the worst status of what is read for `graph`, and the layers under it."""
    tasks: Tasks = {}
    keys: list[Any] = [(*STATUS, *key)] if SHARED in graph.layers else []
    for layer in graph.layers.values():
        if isinstance(layer, ExpressionLayer) and not layer.is_shared:
            keys.append((*STATUS, *key, layer.name))
            tasks |= plan([replace(layer.blocks([0])[0], key=("unused", *keys[-1]))], keys[-1:])
    tasks[key] = Task(key, worst_of, *map(TaskRef, keys))
    return MaterializedLayer(tasks), set(graph.layers)


def _culled(tasks: Tasks, annotations: Any) -> Culled:
    layer = MaterializedLayer(tasks)
    layer.annotations = annotations
    return layer, {key: set(task.dependencies) for key, task in tasks.items()}


def readers_in(graph: Any) -> list[Reader]:
    """The readers of a graph's layers, once each."""
    roots: list[Expression] = []
    for layer in getattr(graph, "layers", {}).values():
        if isinstance(layer, ExpressionLayer):
            roots.append(layer.expression)
        elif isinstance(layer, MaterializedLayer):
            arguments = (item for task in layer.values() for item in getattr(task, "args", ()))
            roots += [
                root for item in arguments if isinstance(item, Subexpression) for root in item.expressions
            ]
    return [node.reader for node in distinct(*roots) if isinstance(node, Read)]
