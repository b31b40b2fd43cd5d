"""A dask array a few blocks at a time, so that memory does not grow with its length."""

import math
from collections import deque
from collections.abc import Iterator
from contextvars import copy_context
from itertools import chain, pairwise
from typing import Any

import numpy as np
from dask.base import compute
from dask.delayed import delayed
from dask.highlevelgraph import MaterializedLayer

from videoarray._array import VideoArray
from videoarray._io.place import Place
from videoarray._planning.runs import split
from videoarray._runtime.look_ahead import LookAhead
from videoarray._views.read_layer import readers_in
from videoarray._views.recipes import Replay, recipe_of
from videoarray._writing.encoder import Chunk, encode_chunk
from videoarray._writing.settings import Settings

SLAB_BYTES = 2**25
BLOCKS_A_THREAD = 2  # in a slab for a cluster, of which two are under way


def places_of(array: Any) -> list[Place]:
    """The videos that an array reads."""
    places = [stream.source.place for reader in readers_in(array.dask) for stream in reader.streams]
    for layer in getattr(array.dask, "layers", {}).values():
        for value in layer.values() if isinstance(layer, MaterializedLayer) else ():
            if isinstance(video := getattr(value, "value", value), VideoArray):  # as `from_array` keeps it
                places += video._places
    return places


def computed(array: Any) -> Iterator[Any]:
    """Each frame in turn, computed on a thread while the caller encodes."""
    rows = max(1, SLAB_BYTES // (math.prod(array.shape[1:]) * array.dtype.itemsize))
    starts = np.cumsum([0, *array.chunks[0]])
    # Only an array that knows its frames can give a part of a block for less than all of it.
    edges = split(range(len(array)), starts, rows, rows if recipe_of(array) else np.inf)
    context = copy_context()  # in which the caller watches for its inputs
    slabs = (context.run(compute, *_blocks(slab)) for slab in _slabs(array, edges.tolist(), rows))
    for blocks in LookAhead([slabs], 1, 0):
        yield from chain.from_iterable(blocks)


def encoded(array: Any, client: Any, settings: Settings, flags: int) -> Iterator[Chunk]:
    """Each block in turn, encoded by the worker that computed it."""
    starts = np.cumsum([0, *array.chunks[0]])
    count = BLOCKS_A_THREAD * max(4, sum(client.nthreads().values()))
    futures: deque[Any] = deque()
    try:
        for slab in _slabs(array, np.union1d(starts[::count], starts[-1]).tolist(), None):
            futures.extend(
                client.compute([delayed(encode_chunk)(block, settings, flags) for block in _blocks(slab)])
            )
            while len(futures) > count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        client.cancel(list(futures))


def _blocks(slab: Any) -> list[Any]:
    """Whole frames, in the blocks that they are computed in."""
    blocks = slab.rechunk(dict.fromkeys(range(1, slab.ndim), -1)).to_delayed(optimize_graph=False).ravel()
    return [block for block, size in zip(blocks, slab.chunks[0], strict=True) if size]


def _slabs(array: Any, edges: list[int], longest: int | None) -> Iterator[Any]:
    constants: dict[str, Any] = {}  # such as a background, which is computed once for all
    return (Replay(slice(start, stop), longest, constants).of(array, 0) for start, stop in pairwise(edges))
