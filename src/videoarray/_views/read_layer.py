"""The layers of a dask graph that read a video.

Note [Shared reads]
    Each selection has a layer that can give its blocks alone. But when dask culls a graph, these layers hand
    the blocks that are asked for to one layer under them, which all selections of the video have in common.
    That one sees them all, and so plans tasks that decode each frame once and nothing that is not needed.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import Task, TaskRef

from videoarray._model.index import Ints
from videoarray._model.lazy import cached_property
from videoarray._planning.selecting import Crop, Frames
from videoarray._reading.frame_reader import Reader
from videoarray._reading.reader_spec import ReaderSpec
from videoarray._views.read_tasks import Block, Tasks, plan, series_of, turn

Culled = tuple[Layer, dict[Any, set[Any]]]


class _Tasks(Layer):
    """A layer of `tasks`, which are made when they are first looked at."""

    has_legacy_tasks = False
    tasks: Tasks

    def __getitem__(self, key: Any) -> Task:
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


class FrameLayer(_Tasks):
    """The one task that reads a single frame."""

    def __init__(self, tasks: Tasks) -> None:
        super().__init__()
        self.tasks = tasks

    def __reduce__(self) -> tuple[Any, ...]:
        return frame_layer, (self.tasks,), _annotations(self)


class SelectionLayer(_Tasks):
    """The blocks of one selection, which `edges` cut out of its rising `frames`."""

    def __init__(
        self,
        name: str,
        whole: ReaderSpec,
        frames: Frames,
        edges: Ints,
        crop: Crop,
        ndim: int,
        shared: str | None,
    ) -> None:
        super().__init__()
        self._fields = name, whole, frames, edges, crop, ndim, shared
        self._name, self._shared, self._count, self._zeros = name, shared, len(edges) - 1, (0,) * (ndim - 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return selection_layer, self._fields, _annotations(self)

    @cached_property
    def tasks(self) -> Tasks:  # type: ignore[override]
        tasks = plan(self._blocks(range(self._count)))
        if self._shared:  # dask requires a task behind each dependency of one layer on another
            key = f"link_{self._name}"
            tasks[key] = Task(key, turn, TaskRef(self._shared))
        return tasks

    def get_output_keys(self) -> set[Any]:
        return {(self._name, at, *self._zeros) for at in range(self._count)}

    def cull(self, keys: Any, all_hlg_keys: Any) -> Culled:
        if len(keys) < self._count:
            asked = sorted(key[1] for key in keys if isinstance(key, tuple) and key[0] == self._name)
        else:
            asked = [at for at in range(self._count) if (self._name, at, *self._zeros) in keys]
        if self._shared and not self.annotations:
            return MaterializedLayer({}), {b.key: {(self._shared, b)} for b in self._blocks(asked)}
        return _culled(plan(self._blocks(asked)), self.annotations)

    def _blocks(self, numbers: Iterable[int]) -> Iterator[Block]:
        name, whole, frames, edges, crop, *_ = self._fields
        series, first = series_of(frames)
        for at in map(int, numbers):
            start, stop = edges[at : at + 2].tolist()
            yield Block(
                (name, at, *self._zeros), whole.reader, frames[start:stop], crop, series, first + start
            )


class SharedLayer(_Tasks):
    """The layer under all selections of one video: see Note [Shared reads]."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name, self.annotations, self.tasks = name, None, {name: Task(name, turn)}

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_layer, (self._name,)

    def cull(self, keys: Any, all_hlg_keys: Any) -> Culled:
        return _culled(plan(key[1] for key in keys if isinstance(key, tuple) and key[0] == self._name), None)


def graph_of(
    name: str, whole: ReaderSpec, frames: Frames, edges: Ints, crop: Crop, ndim: int
) -> HighLevelGraph:
    shared = f"video-{whole.reader.token}"
    layers = {
        shared: SharedLayer(shared),
        name: SelectionLayer(name, whole, frames, edges, crop, ndim, shared),
    }
    return HighLevelGraph(layers, {shared: set(), name: {shared}})


def _culled(tasks: Tasks, annotations: Any) -> Culled:
    layer = MaterializedLayer(tasks)
    layer.annotations = annotations
    return layer, {key: set(task.dependencies) for key, task in tasks.items()}


def _annotations(layer: Layer) -> dict[str, Any]:
    return {"annotations": layer.annotations, "collection_annotations": layer.collection_annotations}


def frame_layer(tasks: Tasks) -> FrameLayer:
    return FrameLayer(tasks)


def selection_layer(*fields: Any) -> SelectionLayer:
    return SelectionLayer(*fields)


def shared_layer(name: str) -> SharedLayer:
    return SharedLayer(name)


def readers_in(graph: Any) -> list[Reader]:
    """The readers of a graph's layers, once each."""
    found: list[Any] = []
    for layer in getattr(graph, "layers", {}).values():
        if isinstance(layer, SelectionLayer):
            found.append(layer._fields[1])
        elif isinstance(layer, FrameLayer | MaterializedLayer):
            found += [
                item
                for task in layer.values()
                for item in getattr(task, "args", ())
                if isinstance(item, ReaderSpec)
            ]
    return list({excerpt.reader.token: excerpt.reader for excerpt in found}.values())
