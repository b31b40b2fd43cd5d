"""`batches`: fetch the rows of an epoch from the stream, as `_planning/epochs.py` has planned it."""

from collections.abc import Generator, Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.nodes import Array, Expression, Read, at, is_lazy, resolved, walk
from videoarray._expressions.rings import Visits, empty_rows
from videoarray._expressions.stream import batch_rows, stream
from videoarray._model.identity import token_of
from videoarray._model.index import Ints
from videoarray._planning.epochs import Epoch, EpochOptions, fully_shuffled, is_cheap_at_random, plan
from videoarray._planning.runs import split
from videoarray._planning.selecting import as_array
from videoarray._reading import inputs
from videoarray._runtime.limits import limit
from videoarray._runtime.log import LOG
from videoarray._runtime.look_ahead import LookAhead
from videoarray._runtime.memory import check_fits
from videoarray._stores import user_cache

PLANNED_ROWS = 2**16  # a stream plans all its rows at once, in about 100 bytes each, so it gets few visits


class Batches(Iterator[tuple[Ints, NDArray[Any]]]):
    """The batches of one epoch. Its length is the number that it gives in all."""

    def __init__(self, coming: Generator[tuple[Ints, NDArray[Any]], None, None], count: int) -> None:
        self._coming, self._count = coming, count

    def __next__(self) -> tuple[Ints, NDArray[Any]]:
        return next(self._coming)

    def __len__(self) -> int:
        return self._count

    def close(self) -> None:
        """Stop decoding ahead."""
        self._coming.close()


def batches(expression: Expression, options: EpochOptions) -> Batches:
    """The rows of each batch, and their values. What is wrong with the options raises at the call."""
    reader, offsets = expression.origin.reader, options.offsets
    room = limit("shuffle-buffer") // (len(offsets) * expression.row_bytes)
    epoch = plan(
        options, expression.frames, np.array(reader.starts), reader.safe_keyframes, room, expression.reach
    )
    check_fits((min(options.size, len(epoch.items)), len(offsets), *expression.row_shape), expression.dtype)
    if options.shuffle and len(epoch.items):
        is_full = _costs_no_more_at_random(expression, epoch, options)
        LOG.debug("%s: shuffling %s", reader.name, "fully" if is_full else "by GOP")
        epoch = fully_shuffled(epoch, options.seed) if is_full else epoch
    epoch = epoch.after(options.start) if options.start else epoch
    return Batches(_handed_over(expression, epoch, options), len(epoch.edges) - 1)


def _costs_no_more_at_random(expression: Expression, epoch: Epoch, options: EpochOptions) -> bool:
    """True if the items need no neighbours and only cached frames, or lie near keyframes of local files."""
    nodes, offsets = walk(expression), options.offsets
    if any(isinstance(node, Array) and is_lazy(node) for node in nodes):
        return False
    reads, (before, after) = [node for node in nodes if isinstance(node, Read)], expression.reach
    first_clip = at(expression.frames, epoch.items[0] + offsets)
    streams = [stream for read in reads for stream in read.reader.streams]
    if all(stream.source.place.local and stream.index.header.by_position for stream in streams):
        reach = before, after + int(np.ptp(first_clip))
        if is_cheap_at_random(
            epoch, expression.frames, expression.origin.reader.safe_keyframes, reach
        ) and all(
            read.name == expression.origin.name or len(read) <= 2 * len(read.reader.safe_keyframes)
            for read in reads
        ):
            return True
    caches = [read.reader.cache for read in reads if read.reader.cache]
    if before or after or len(caches) < len(reads):
        return False
    own = at(expression.frames, np.unique(epoch.items[:, None] + offsets))
    is_warm = all(
        cache.cached_frames().issuperset(
            as_array(own if read.name == expression.origin.name else read.frames).tolist()
        )
        for read, cache in zip(reads, caches, strict=True)
    )
    if options.seed is None:
        return is_warm
    # The cache may have filled or emptied since the epoch began, and the order must stay what it was.
    name = token_of([cache.id for cache in caches], epoch.items.tobytes(), options.size, options.clip)
    return user_cache.remembered(f"epoch-{name}", is_warm, is_new=not options.start)


def _handed_over(
    expression: Expression, epoch: Epoch, options: EpochOptions
) -> Generator[tuple[Ints, NDArray[Any]], None, None]:
    """Another thread makes the next batch while the caller works."""
    if not len(epoch.items):
        return
    nodes, offsets = walk(expression := resolved(expression)), options.offsets
    for node in nodes:
        if isinstance(node, Read):
            inputs.note(node.reader)
    made = (
        _read(expression, epoch, offsets, epoch.edges)
        if epoch.order is None
        else _mixed(expression, epoch, offsets)
    )
    # On a cluster, a lazy operand can be computed only from the caller's own thread.
    ahead = made if any(map(is_lazy, nodes)) else iter(LookAhead([made], 1, 0))
    for items, batch in zip(epoch.batches(), ahead, strict=True):
        yield (items, batch[:, 0]) if options.clip is None else (items[:, None] + offsets, batch)


def _read(expression: Expression, epoch: Epoch, offsets: Ints, edges: Ints) -> Iterator[NDArray[Any]]:
    """The items between each two `edges`, in the order of reading, as ``(items, rows of a clip, ...)``."""
    length = len(offsets)
    visits = np.array([0, len(epoch.items)]) if epoch.run_edges is None else epoch.run_edges
    for start, stop in pairwise(split(range(len(epoch.items)), visits, PLANNED_ROWS // length).tolist()):
        own_edges, own_visits = (
            (cuts[(cuts >= start) & (cuts < stop)] - start) * length for cuts in (edges, visits)
        )
        groups = np.split((epoch.items[start:stop, None] + offsets).ravel(), own_edges[1:])
        known = None if epoch.run_edges is None else Visits(own_visits, int(offsets[-1]))
        for batch in stream(expression, groups, visits=known):
            yield batch.pixels.reshape(len(batch.rows) // length, length, *expression.row_shape)
            del batch  # so that its memory can serve the next


def _mixed(expression: Expression, epoch: Epoch, offsets: Ints) -> Iterator[NDArray[Any]]:
    """The batches of a shuffled epoch. The buffer holds copies, since a view would keep its whole batch."""
    assert epoch.order is not None and epoch.slots is not None and epoch.run_edges is not None

    def empty(count: int) -> NDArray[Any]:
        return empty_rows(expression, count * len(offsets)).reshape(
            count, len(offsets), *expression.row_shape
        )

    step = max(1, batch_rows(expression) // len(offsets))
    edges = [*chain.from_iterable(range(*visit, step) for visit in pairwise(epoch.run_edges.tolist()))]
    coming = chain.from_iterable(_read(expression, epoch, offsets, np.array([*edges, len(epoch.items)])))
    buffer, slots, stored = empty(int(epoch.slots.max()) + 1), epoch.slots, 0
    for places in np.split(epoch.order, epoch.edges[1:-1]):
        batch = empty(len(places))
        for row, place in enumerate(places.tolist()):
            while stored <= place:
                buffer[slots[stored]], stored = next(coming), stored + 1
            batch[row] = buffer[slots[place]]
        yield batch
        del batch  # so that its memory can serve the next
