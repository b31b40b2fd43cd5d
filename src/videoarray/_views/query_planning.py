"""Convert between dask's two classes of array.

The classic one holds a graph with layers, and only on that do reads get shared. With the setting
``array.query-planning``, `dask.array.Array` is another class, which holds a query. Arrays are then still
built as classic ones, and wrapped in a query. Without that setting, there is nothing to convert.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import dask.array as da
from dask.array.core import Array as ClassicArray
from dask.core import flatten

from videoarray._model.lazy import cached_property

IS_ON = da.array_expr_enabled()  # dask fixes it when `dask.array` is first imported


def with_class(array: Any, array_class: type[Any]) -> Any:
    """A dask array as a new instance of `dask.array.Array` or of a subclass, with the same blocks."""
    if IS_ON:
        return array_class(array.expr)
    return array_class(array.dask, array.name, array.chunks, meta=array._meta)


def from_classic(classic: Any) -> Any:
    """A classic array as a `dask.array.Array`."""
    if not IS_ON:
        return classic
    from dask.array._array_expr._collection import from_graph  # dask has no public way to do this

    keys = list(flatten(classic.__dask_keys__()))
    return from_graph(_WrappedGraph(classic), classic._meta, classic.chunks, keys, classic.name)


def to_classic(array: Any) -> Any:
    """A `dask.array.Array` or a subclass of it as a plain classic array."""
    if type(array) is ClassicArray:
        return array
    if not IS_ON:
        return with_class(array, ClassicArray)
    graph = getattr(array.expr, "layer", None)
    if isinstance(graph, _WrappedGraph):
        return graph.classic
    planned = array.optimize()
    return ClassicArray(dict(planned.dask), planned.name, planned.chunks, meta=array._meta)


class _WrappedGraph(Mapping[Any, Any]):
    """The tasks of a classic array, for a query. They are planned only if that query is ever run."""

    def __init__(self, classic: Any) -> None:
        self.classic = classic

    @cached_property
    def _tasks(self) -> dict[Any, Any]:
        keys = set(flatten(self.classic.__dask_keys__()))
        return dict(self.classic.dask.cull(keys))

    def __getitem__(self, key: Any) -> Any:
        return self._tasks[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)

    def __dask_tokenize__(self) -> str:
        return str(self.classic.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _WrappedGraph, (self.classic,)
