"""A dask array that turns each selection into a new, narrow graph.

Dask itself narrows only one basic slice, and only with fusion on, which napari turns off.
"""

from typing import Any

import dask.array as da
import numpy as np
from dask.base import is_dask_collection
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task

from videoarray._model.identity import token_of
from videoarray._pickled import stable
from videoarray._planning.chunks import Chunks
from videoarray._planning.selecting import Selection
from videoarray._reading.excerpt import Excerpt
from videoarray._reading.opened_video import Video
from videoarray._runtime.memory import check_fits
from videoarray._views.read_layer import Layout, ReadLayer, ReadTasks, read_frame


def to_dask(video: Video, chunks: Chunks) -> da.Array:
    boundaries = video.chunk_boundaries(chunks)
    layout = Layout(video.reader, boundaries, token_of(video.reader.token, boundaries.tobytes()))
    return _selected(layout, Selection.whole(video.shape))


class FrameArray(da.Array):
    """Behaves as any dask array. After a change in place (``x[0] = 0``) it is no more than one."""

    _origin: tuple[str, Layout, Selection]

    @property
    def _untouched(self) -> bool:
        return bool(self._origin[0] == self.name)

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if not self._untouched or any(map(_is_for_dask, items)):
            return super().__getitem__(key)
        if sum(np.ndim(item) > 0 for item in items) > 1:  # xarray relies on this refusal of dask's
            raise NotImplementedError("dask indexes with one list at a time; use .vindex or a VideoArray")
        _, layout, selection = self._origin
        selection, rest = selection.narrowed(key)
        return _selected(layout, selection) if rest is None else _index(_build(layout, selection), rest)

    @property
    def blocks(self) -> Any:
        """A block is read without the ones before it: see Note [Chains]."""
        return _build(*self._origin[1:], chain=False).blocks if self._untouched else super().blocks

    def compute(self, **kwargs: Any) -> Any:
        if not np.isnan(self.size):
            check_fits(self.shape, self.dtype, copies=2)  # the chunks, and then their concatenation
        return super().compute(**kwargs)

    def copy(self) -> Any:
        return _restore(super().copy(), self._origin)

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._untouched:
            return super().__reduce__()  # type: ignore[no-any-return]
        _, layout, selection = self._origin
        whole = Excerpt(layout.reader, 0, layout.reader.frames[-1])
        return frame_array, (whole, layout.boundaries, layout.token, selection.frames, selection.crop)


@stable
def frame_array(whole: Excerpt, boundaries: Any, token: str, frames: Any, crop: Any) -> da.Array:
    return _selected(Layout(whole.reader, boundaries, token), Selection(frames, crop))


def _is_for_dask(item: Any) -> bool:
    return is_dask_collection(item) or isinstance(item, str) or np.ndim(item) > 1


def _restore(plain: da.Array, origin: tuple[str, Layout, Selection]) -> da.Array:
    array = FrameArray(plain.dask, plain.name, plain.chunks, meta=plain._meta)
    if isinstance(array, FrameArray):  # an entry in `array_plugins` may have replaced it
        array._origin = origin
    return array


def _selected(layout: Layout, selection: Selection) -> da.Array:
    plain = _build(layout, selection)
    return plain if da.array_expr_enabled() else _restore(plain, (plain.name, layout, selection))


def _build(layout: Layout, selection: Selection, chain: bool = True) -> Any:
    reader, shape, crop = layout.reader, selection.shape, selection.crop_key(layout.reader.frame_shape)
    if 0 in shape:
        return da.from_array(np.empty(shape, reader.dtype), chunks=-1)
    frames, reorder = selection.in_file_order()
    keep_axis = not isinstance(reorder, int)
    chosen = frames if isinstance(frames, range) else frames.tobytes()
    name = f"videoarray-{token_of(layout.token, chosen, crop, keep_axis, chain)}"
    edges = layout.pieces(frames)
    chunks = tuple((size,) for size in shape)
    if keep_axis:
        chunks = (tuple(np.diff(edges).tolist()), *chunks[1:])
    if len(frames) == 1:
        key, frame = (name, *(0,) * len(shape)), int(frames[0])
        tasks: Any = {key: Task(key, read_frame, Excerpt(reader, frame, frame), frame, crop, keep_axis)}
    else:
        tasks = ReadTasks(name, reader, frames, edges, crop, len(shape), chain)
    graph = HighLevelGraph({name: ReadLayer(tasks)}, {name: set()})
    array = _from_graph(graph, name, chunks, np.empty((0,) * len(shape), reader.dtype))
    return array[reorder] if keep_axis and reorder is not None else array


def _from_graph(graph: HighLevelGraph, name: str, chunks: tuple[tuple[int, ...], ...], meta: Any) -> Any:
    if not da.array_expr_enabled():
        return da.Array(graph, name, chunks, meta=meta)
    from dask.array._array_expr._collection import from_graph  # query planning has no public way to do this

    return from_graph(
        dict(graph),
        meta,
        chunks,
        [(name, at, *[0] * (len(chunks) - 1)) for at in range(len(chunks[0]))] if chunks else [(name,)],
        name,
    )


def _index(array: Any, key: tuple[Any, ...]) -> Any:
    """A list keeps its place among the axes, as in dask and unlike in NumPy. xarray relies on that."""
    axes = [item for item in key if item is not None and item is not Ellipsis]
    for axis in reversed(range(len(axes))):
        if not isinstance(axes[axis], slice):
            array = array[(*(slice(None),) * axis, axes[axis])]
    kept = [item for item in key if item is not Ellipsis and not isinstance(item, int)]
    return array[tuple(item if item is None else slice(None) for item in kept)]
