"""`batches`: fetch the rows of an epoch from the stream, as `_planning/epochs.py` has planned it."""

from collections.abc import Generator, Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.columns import values_at
from videoarray._expressions.nodes.base import Expression, Origin
from videoarray._expressions.nodes.operands import has_lazy_rows, resolved
from videoarray._expressions.requests import RunHint
from videoarray._expressions.rings import empty_rows
from videoarray._expressions.stream import stream
from videoarray._expressions.traversal import has_lazy_operand, reads_in, walk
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

PLANNED_ROWS = 2**16  # a stream plans all its rows at once, in about 100 bytes each, so it gets no more


class Batches(Iterator[tuple[Ints, NDArray[Any]]]):
    """The batches of one epoch. Its length is the number that it gives in all."""

    def __init__(self, generator: Generator[tuple[Ints, NDArray[Any]], None, None], count: int) -> None:
        self._generator = generator
        self._count = count

    def __next__(self) -> tuple[Ints, NDArray[Any]]:
        return next(self._generator)

    def __len__(self) -> int:
        return self._count

    def close(self) -> None:
        """Stop decoding ahead."""
        self._generator.close()


def batches(expression: Expression, options: EpochOptions) -> Batches:
    """The rows of each batch, and their values. What is wrong with the options raises at the call."""
    origin = expression.origin
    rows_per_item = len(options.offsets)
    buffer_items = limit("shuffle-buffer") // (rows_per_item * expression.row_bytes)
    file_starts = np.array(origin.segment_starts)
    epoch = plan(options, expression.frames, file_starts, origin.keyframes, buffer_items, expression.reach)
    items_per_batch = min(options.size, len(epoch.items))
    check_fits((items_per_batch, rows_per_item, *expression.row_shape), expression.dtype)

    if options.shuffle and len(epoch.items):
        shuffles_fully = _costs_no_more_at_random(expression, epoch, options)
        LOG.debug("%s: shuffling %s", origin.name[0], "fully" if shuffles_fully else "by GOP")
        if shuffles_fully:
            epoch = fully_shuffled(epoch, options.seed)
    if options.start:
        epoch = epoch.after(options.start)
    return Batches(_numbered_batches(expression, epoch, options), len(epoch.edges) - 1)


def _costs_no_more_at_random(expression: Expression, epoch: Epoch, options: EpochOptions) -> bool:
    """True if reading the items in any order is as quick as reading them GOP by GOP."""
    if has_lazy_rows(expression):
        return False
    if _lie_near_keyframes(expression, epoch, options.offsets):
        return True
    return _come_from_frame_caches(expression, epoch, options)


def _lie_near_keyframes(expression: Expression, epoch: Epoch, offsets: Ints) -> bool:
    """True if all the videos are local and quick to seek in, and an item takes little decoding in each."""
    reads = reads_in(expression)
    streams = [stream for read in reads for stream in read.reader.streams]
    if not all(stream.source.place.local and stream.index.header.by_position for stream in streams):
        return False
    origin = expression.origin
    frames_before, frames_after = expression.reach
    first_clip = values_at(expression.frames, epoch.items[0] + offsets)
    reach = (frames_before, frames_after + int(np.ptp(first_clip)))
    if not is_cheap_at_random(epoch, expression.frames, origin.keyframes, reach):
        return False
    others = [node for node in walk(expression) if isinstance(node, Origin) and node.name != origin.name]
    return all(len(other) <= 2 * len(other.keyframes) for other in others)


def _come_from_frame_caches(expression: Expression, epoch: Epoch, options: EpochOptions) -> bool:
    """True if the items need no neighbouring frames, and frame caches hold all that they do need.

    With a seed, an epoch that is resumed gets the answer that it got when it began.
    """
    reads = reads_in(expression)
    caches = [read.reader.cache for read in reads if read.reader.cache]
    origins = [node for node in walk(expression) if isinstance(node, Origin)]
    if any(expression.reach) or len(caches) < len(origins):
        return False
    item_frames = values_at(expression.frames, np.unique(epoch.items[:, None] + options.offsets))
    is_cached = True
    for read, cache in zip(reads, caches, strict=True):
        frames = item_frames if read.name == expression.origin.name else read.frames
        if not cache.cached_frames().issuperset(as_array(frames).tolist()):
            is_cached = False
            break
    if options.seed is None:
        return is_cached
    # The cache may have filled or emptied since the epoch began, and the order must stay what it was.
    name = token_of([cache.id for cache in caches], epoch.items.tobytes(), options.size, options.clip)
    return user_cache.remembered(f"epoch-{name}", is_cached, is_new=not options.start)


def _numbered_batches(
    expression: Expression, epoch: Epoch, options: EpochOptions
) -> Generator[tuple[Ints, NDArray[Any]], None, None]:
    """Yield the row numbers and the values of each batch.

    Another thread makes the next while the caller works.
    """
    if not len(epoch.items):
        return
    expression = resolved(expression)
    for read in reads_in(expression):
        inputs.note_use(read.reader)
    if epoch.order is None:
        values = _in_reading_order(expression, epoch, options.offsets, epoch.edges)
    else:
        values = _through_shuffle_buffer(expression, epoch, options.offsets)
    # On a cluster, a lazy operand can be computed only from the caller's own thread.
    if not has_lazy_operand(expression):
        values = iter(LookAhead([values], 1, 0))
    for first_rows, batch in zip(epoch.batches(), values, strict=True):
        if options.clip is None:
            yield first_rows, batch[:, 0]
        else:
            yield first_rows[:, None] + options.offsets, batch


def _in_reading_order(
    expression: Expression, epoch: Epoch, offsets: Ints, edges: Ints
) -> Iterator[NDArray[Any]]:
    """Yield the items between each two `edges`, as ``(items, rows of a clip, ...)``.

    A long epoch takes several calls of `stream`, each for some whole runs of a decoder. No run begins between
    two `edges`, so each batch comes whole.
    """
    rows_per_item = len(offsets)
    run_edges = np.array([0, len(epoch.items)]) if epoch.run_edges is None else epoch.run_edges
    stream_edges = split(range(len(epoch.items)), run_edges, PLANNED_ROWS // rows_per_item)
    for start, stop in pairwise(stream_edges.tolist()):
        rows = (epoch.items[start:stop, None] + offsets).ravel()
        batch_starts = _starts_within(edges, start, stop) * rows_per_item
        run_hint = None
        if epoch.run_edges is not None:
            run_starts = _starts_within(run_edges, start, stop) * rows_per_item
            run_hint = RunHint(run_starts, most_rows_back=int(offsets[-1]))
        for batch in stream(expression, np.split(rows, batch_starts[1:]), run_hint=run_hint):
            yield batch.pixels.reshape(len(batch.rows) // rows_per_item, rows_per_item, *expression.row_shape)
            del batch  # so that its memory can serve the next


def _starts_within(edges: Ints, start: int, stop: int) -> Ints:
    """The edges from `start` up to `stop`, counted from `start`."""
    return edges[(edges >= start) & (edges < stop)] - start


def _through_shuffle_buffer(expression: Expression, epoch: Epoch, offsets: Ints) -> Iterator[NDArray[Any]]:
    """Yield the batches of a shuffled epoch. Each item waits in its slot of a buffer until its turn.

    The buffer holds copies, since a view would keep all that was read with it in memory.
    """
    assert epoch.order is not None and epoch.slots is not None and epoch.run_edges is not None

    def empty_items(count: int) -> NDArray[Any]:
        rows = empty_rows(expression, count * len(offsets))
        return rows.reshape(count, len(offsets), *expression.row_shape)

    items_per_read = max(1, expression.batch_rows // len(offsets))
    read_edges: list[int] = []
    for run_start, run_stop in pairwise(epoch.run_edges.tolist()):
        read_edges += range(run_start, run_stop, items_per_read)
    read_edges.append(len(epoch.items))
    items = chain.from_iterable(_in_reading_order(expression, epoch, offsets, np.array(read_edges)))

    buffer = empty_items(int(epoch.slots.max()) + 1)
    items_read = 0
    for positions in np.split(epoch.order, epoch.edges[1:-1]):  # in the order of reading
        batch = empty_items(len(positions))
        for row, position in enumerate(positions.tolist()):
            while items_read <= position:
                buffer[epoch.slots[items_read]] = next(items)
                items_read += 1
            batch[row] = buffer[epoch.slots[position]]
        yield batch
        del batch  # so that its memory can serve the next
