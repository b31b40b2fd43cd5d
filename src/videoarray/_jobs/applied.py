"""The dask array behind `apply`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize
from dask.utils import funcname
from numpy.typing import NDArray

from videoarray._jobs import batching, outputs
from videoarray._jobs.batching import Batching, Labels
from videoarray._model.identity import digest_of
from videoarray._model.index import Ints
from videoarray._model.pieces import Kind
from videoarray._model.wording import frame_ranges
from videoarray._planning.selecting import Frames, Selection, as_array, picked, slice_of
from videoarray._reading.frame_reader import task_name
from videoarray._views.frame_array import with_recipe
from videoarray._views.recipes import Recipe, Replay, Signer, recipe_of


@dataclass(frozen=True, eq=False)
class _Applied:
    """The recipe of an array that a user's function makes of some `rows` of another."""

    func: Callable[..., Any]
    token: str  # of `func`
    array: Any
    batching: Batching
    kind: Kind  # of a row of the result
    rows: Frames
    axis = 0

    @property
    def _source(self) -> Recipe:
        recipe = recipe_of(self.array)
        assert recipe is not None
        return recipe

    @property
    def steps(self) -> int:
        return self._source.steps + 1

    @property
    def origin(self) -> tuple[Any, Frames]:
        owner, frames = self._source.origin
        return owner, picked(frames, self.rows)

    def signature(self, signer: Signer) -> str:
        rows = as_array(self.rows).astype("<i8").tobytes()
        return digest_of(signer.of(self.array), self.batching.overlap, self.kind[1:3], rows)

    def select(self, replay: Replay) -> Any:
        rows = self.rows[replay.rows] if isinstance(replay.rows, slice) else picked(self.rows, replay.rows)
        return replace(self, rows=rows).built(replay)

    def narrowed(self, key: Any) -> None:
        return None

    def __reduce__(self) -> Any:
        return applied, (self.func, self.token, self.array, tuple(self.batching), tuple(self.kind), self.rows)

    def built(self, replay: Replay) -> Any:
        shape, dtype = self.kind.shape, np.dtype(self.kind.dtype)
        if not len(self.rows):
            return with_recipe(da.empty((0, *shape), dtype=dtype), self)
        distinct, reorder = Selection(self.rows, ()).in_file_order()
        rows, (owner, frames) = as_array(distinct), self._source.origin
        needed, keywords = self.batching.needed(rows), batching.keywords_of(self.func)
        source = _rows_of(self.array, needed, replay)
        known = batching.labels(owner._video, as_array(picked(frames, needed)), keywords)
        starts = np.cumsum([0, *source.chunks[0]])  # of the source's blocks, among the rows that are needed
        edges = np.unique(np.append(rows.searchsorted(needed[starts[:-1]]), len(rows)))
        parts = self.token, source.name, rows.tobytes(), self.batching, known.get("times", rows).tobytes()
        name, tasks = task_name(f"apply_{funcname(self.func).strip('<>')}", owner._video.reader, *parts), {}
        for at, (start, stop) in enumerate(pairwise(edges.tolist())):
            own = self.batching.needed(rows[start:stop])
            first, last = needed.searchsorted(own[[0, -1]]).tolist()
            blocks = range(starts.searchsorted(first, "right") - 1, starts.searchsorted(last, "right"))
            key: Any = (name, at, *[0] * len(shape))
            tasks[key] = Task(
                key,
                apply_block,
                self.func,
                (tuple(self.batching), tuple(self.kind), keywords),
                rows[start:stop],
                {label: values[first : last + 1] for label, values in known.items()},
                int(first - starts[blocks[0]]),
                *(TaskRef((source.name, block, *[0] * (source.ndim - 1))) for block in blocks),
            )
        graph = HighLevelGraph.from_collections(name, tasks, [source])
        chunks = (tuple(np.diff(edges).tolist()), *((size,) for size in shape))
        array = da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))
        return with_recipe(array if reorder is None else array[reorder], self)


def _rows_of(array: Any, rows: Ints, replay: Replay) -> Any:
    """Rising rows of the function's input, in blocks of whole frames."""
    steps = np.unique(np.diff(rows)).tolist() or [1]
    key = slice_of(range(rows[0], rows[-1] + 1, steps[0])) if len(steps) == 1 else rows
    if len(rows) < len(array) or replay.longest:
        array = Replay(key, replay.longest, replay.constants).of(array, 0)
    return (
        array.rechunk(dict.fromkeys(range(1, array.ndim), -1))
        if array.npartitions > array.numblocks[0]
        else array
    )


def after_trial(func: Callable[..., Any], array: Any, how: Batching) -> Any:
    """The function's result for every row of `array`, once a trial call has shown its shape."""
    if not len(array):
        raise ValueError("the selection holds no frame, so the shape of func's result cannot be found")
    recipe, first = recipe_of(array), np.zeros(1, np.int64)
    assert recipe is not None
    owner, frames = recipe.origin
    needed = how.needed(first)
    keywords = batching.keywords_of(func)
    known = batching.labels(owner._video, as_array(picked(frames, needed)), keywords)
    row = apply_block(func, (how, None, keywords), first, known, 0, array[: len(needed)].compute())
    kind = Kind(False, row.shape[1:], row.dtype.name)
    return applied(func, tokenize(func), array.copy(), how, kind, range(len(array)))


def applied(func: Callable[..., Any], token: str, array: Any, how: Any, kind: Any, rows: Frames) -> Any:
    return _Applied(func, token, array, Batching(*how), Kind(*kind), rows).built(Replay(slice(None)))


def apply_block(
    func: Callable[..., Any], settings: tuple[Any, ...], rows: Ints, known: Labels, skipped: int, *blocks: Any
) -> NDArray[Any]:
    """The results for `rows`. `blocks` hold `skipped` rows and then the needed ones, which `known` labels."""
    how = Batching(*settings[0])
    kind = settings[1] and Kind(*settings[1])
    keywords = settings[2]
    needed, frames, results = how.needed(rows), chain(blocks[0][skipped:], *blocks[1:]), []
    for (own, padded), batch in zip(how.spans(rows), how.assembled(rows, frames), strict=True):
        labels = {name: values[needed.searchsorted(padded)] for name, values in known.items()}
        numbers = known["frames"][needed.searchsorted(own)]
        results.append(
            outputs.one_array(
                batching.call(func, batch, labels, keywords, partial(frame_ranges, numbers)),
                numbers,
                how.overlap,
                kind,
            )
        )
    return results[0] if len(results) == 1 else np.concatenate(results)
