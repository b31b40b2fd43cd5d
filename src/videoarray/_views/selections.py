"""A video, and any selection of its frames and their pixels, as a dask array."""

from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task

from videoarray._model.identity import digest_of, token_of
from videoarray._model.index import Ints
from videoarray._model.lazy import cached_property
from videoarray._planning.runs import split
from videoarray._planning.selecting import Frames, Selection, as_array
from videoarray._reading.frame_reader import Reader, task_name
from videoarray._reading.packet_checksums import checksums_of
from videoarray._reading.reader_spec import ReaderSpec
from videoarray._views.frame_array import with_recipe
from videoarray._views.read_layer import FrameLayer, graph_of
from videoarray._views.read_tasks import read_frame
from videoarray._views.recipes import Replay, Signer


@dataclass(frozen=True, eq=False)
class Layout:
    """A video and its chunks."""

    reader: Reader
    boundaries: Ints
    owner: Any  # the `VideoArray`, which knows the times; None in a pickle of version 0.1.0

    @cached_property
    def token(self) -> str:
        return token_of(self.boundaries.tobytes())

    @cached_property
    def _safe_boundaries(self) -> Ints:
        return np.intersect1d(self.boundaries, self.reader.safe_keyframes)

    @cached_property
    def _longest(self) -> int:
        return int(np.diff(self.boundaries).max())

    def blocks(self, frames: Frames) -> Ints:
        """Where to cut rising frames into blocks. A sparse selection keeps each GOP in as few as fit."""
        if isinstance(frames, range) and frames.step == 1:
            return split(frames, self.boundaries)
        return split(frames, self._safe_boundaries, longest=self._longest)


@dataclass(frozen=True, eq=False)
class Selected:
    """The recipe of an array that is read straight from a video."""

    layout: Layout
    selection: Selection
    steps = 0

    @property
    def axis(self) -> int | None:
        return None if isinstance(self.selection.frames, int) else 0

    @property
    def origin(self) -> tuple[Any, Frames]:
        frames = self.selection.frames
        return self.layout.owner, range(frames, frames + 1) if isinstance(frames, int) else frames

    @property
    def is_cropped(self) -> bool:
        return bool(self.selection.crop_key(self.layout.reader.frame_shape))

    def signature(self, signer: Signer) -> str:
        """A job keeps checksums of its own frames alone, so those of other frames are read now."""
        reader, frames = self.layout.reader, as_array(self.origin[1]).astype("<i8")
        sources = [stream.source for stream in reader.streams]
        video = [s.checksums.content_hash if s.checksums.spans else s.content.origin for s in sources]
        if len(frames) and signer.own != own_frames(reader, frames):
            video += [spans for *_, spans in checksums_of(reader, np.unique(frames))]
        return digest_of(video, reader.frame_shape, reader.dtype.name, frames.tobytes(), self.selection.crop)

    def select(self, replay: Replay) -> Any:
        layout, selection = self.layout, self.selection.narrowed(replay.rows)[0]
        if replay.longest and len(frames := selection.in_file_order()[0]):
            span = range(frames[0], frames[-1] + 1)
            layout = replace(
                layout, boundaries=span.start + split(span, layout.boundaries, longest=replay.longest)
            )
        return selected(layout, selection)

    def narrowed(self, key: Any) -> Any:
        selection, rest = self.selection.narrowed(key)
        return selected(self.layout, selection) if rest is None else None

    def __reduce__(self) -> Any:
        layout, selection = self.layout, self.selection
        whole = ReaderSpec(layout.reader, layout.reader.frames[0], layout.reader.frames[-1])
        return frame_array, (whole, layout.boundaries, layout.owner, selection.frames, selection.crop)


def frame_array(whole: ReaderSpec, boundaries: Ints, owner: Any, frames: Any, crop: Any) -> Any:
    return selected(Layout(whole.reader, boundaries, owner), Selection(frames, crop))


def own_frames(reader: Reader, frames: Frames) -> str:
    """Names the frames that a job runs over, for `Selected.signature`."""
    return token_of(reader.token, as_array(frames).astype("<i8").tobytes())


def to_dask(owner: Any, reader: Reader, boundaries: Ints) -> da.Array:
    return selected(
        Layout(reader, boundaries, owner), Selection.whole((len(reader.frames), *reader.frame_shape))
    )


def selected(layout: Layout, selection: Selection) -> da.Array:
    array: da.Array = with_recipe(_build(layout, selection), Selected(layout, selection))
    return array


def _build(layout: Layout, selection: Selection) -> Any:
    reader, shape, crop = layout.reader, selection.shape, selection.crop_key(layout.reader.frame_shape)
    if 0 in shape:
        return da.from_array(np.empty(shape, reader.dtype), chunks=-1)
    frames, reorder = selection.in_file_order()
    if len(frames) == frames[-1] - frames[0] + 1:
        frames = range(int(frames[0]), int(frames[-1]) + 1)
    keep_axis = not isinstance(reorder, int)
    chosen = frames if isinstance(frames, range) else frames.tobytes()
    name = task_name("read", reader, layout.token, chosen, crop, keep_axis)
    edges = layout.blocks(frames)
    chunks = tuple((size,) for size in shape)
    if keep_axis:
        chunks = (tuple(np.diff(edges).tolist()), *chunks[1:])
    needed = ReaderSpec(reader, int(frames[0]), int(frames[-1]))
    if len(frames) == 1:
        task = Task((name, *(0,) * len(shape)), read_frame, needed, int(frames[0]), crop, keep_axis)
        graph = HighLevelGraph({name: FrameLayer({task.key: task})}, {name: set()})
    else:
        graph = graph_of(name, needed, frames, edges, crop, len(shape))
    array = _from_graph(graph, name, chunks, np.empty((0,) * len(shape), reader.dtype))
    return array[reorder] if keep_axis and reorder is not None else array


def _from_graph(graph: HighLevelGraph, name: str, chunks: tuple[tuple[int, ...], ...], meta: Any) -> Any:
    if not da.array_expr_enabled():
        return da.Array(graph, name, chunks, meta=meta)
    from dask.array._array_expr._collection import from_graph  # query planning has no public way to do this

    keys = [(name, at, *[0] * (len(chunks) - 1)) for at in range(len(chunks[0]))] if chunks else [(name,)]
    return from_graph(dict(graph), meta, chunks, keys, name)
