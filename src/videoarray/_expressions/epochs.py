"""`batches`: fetch the rows of an epoch from the stream, as `_planning/epochs.py` has planned it."""

from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.nodes import Array, Expression, Read, at, is_lazy, resolved, walk
from videoarray._expressions.rings import Visits, empty_rows
from videoarray._expressions.stream import batch_rows, stream
from videoarray._model.index import Ints
from videoarray._planning.epochs import Epoch, EpochOptions, fully_shuffled, plan
from videoarray._planning.runs import split
from videoarray._planning.selecting import as_array
from videoarray._reading import inputs
from videoarray._runtime.limits import limit
from videoarray._runtime.log import LOG
from videoarray._runtime.look_ahead import LookAhead
from videoarray._runtime.memory import check_fits

PLANNED_ROWS = 2**16  # a stream plans all its rows at once, in about 100 bytes each, so it gets few visits


def batches(expression: Expression, options: EpochOptions) -> Iterator[tuple[Ints, NDArray[Any]]]:
    """The rows of each batch, and their values. What is wrong with the options raises at the call."""
    reader, offsets = expression.origin.reader, options.offsets
    room = limit("shuffle-buffer") // (len(offsets) * expression.row_bytes)
    epoch = plan(
        options, expression.frames, np.array(reader.starts), reader.safe_keyframes, room, expression.reach
    )
    check_fits((min(options.size, len(epoch.items)), len(offsets), *expression.row_shape), expression.dtype)
    if not len(epoch.items):
        return iter(())
    if options.shuffle and _is_cached(expression, epoch.items, offsets):
        epoch = fully_shuffled(epoch, options.seed)
    return _handed_over(expression, epoch, options)


def _is_cached(expression: Expression, items: Ints, offsets: Ints) -> bool:
    """True if the items cost no more at random, since they need only cached frames, and no neighbours."""

    def holds_all(read: Read) -> bool:
        if not read.reader.cache:
            return False
        rows = np.unique(items[:, None] + offsets)
        needed = at(expression.frames, rows) if read.name == expression.origin.name else read.frames
        return read.reader.cache.cached_frames().issuperset(as_array(needed).tolist())

    nodes = walk(expression)
    is_apart = not any(expression.reach) and not any(
        isinstance(node, Array) and is_lazy(node) for node in nodes
    )
    is_warm = is_apart and all(holds_all(node) for node in nodes if isinstance(node, Read))
    LOG.debug(
        "%s: shuffling %s", expression.origin.reader.name, "fully, from the cache" if is_warm else "by GOP"
    )
    return is_warm


def _handed_over(
    expression: Expression, epoch: Epoch, options: EpochOptions
) -> Iterator[tuple[Ints, NDArray[Any]]]:
    """Another thread makes the next batch while the caller works."""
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
    visits = np.array([0, len(epoch.items)]) if epoch.visits is None else epoch.visits
    for start, stop in pairwise(split(range(len(epoch.items)), visits, PLANNED_ROWS // length).tolist()):
        own_edges, own_visits = (
            (cuts[(cuts >= start) & (cuts < stop)] - start) * length for cuts in (edges, visits)
        )
        groups = np.split((epoch.items[start:stop, None] + offsets).ravel(), own_edges[1:])
        known = None if epoch.visits is None else Visits(own_visits, int(offsets[-1]))
        for batch in stream(expression, groups, visits=known):
            yield batch.pixels.reshape(len(batch.rows) // length, length, *expression.row_shape)
            del batch  # so that its memory can serve the next


def _mixed(expression: Expression, epoch: Epoch, offsets: Ints) -> Iterator[NDArray[Any]]:
    """The batches of a shuffled epoch. The buffer holds copies, since a view would keep its whole batch."""
    assert epoch.order is not None and epoch.slots is not None and epoch.visits is not None

    def empty(count: int) -> NDArray[Any]:
        return empty_rows(expression, count * len(offsets)).reshape(
            count, len(offsets), *expression.row_shape
        )

    step = max(1, batch_rows(expression) // len(offsets))
    edges = [*chain.from_iterable(range(*visit, step) for visit in pairwise(epoch.visits.tolist()))]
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
