"""`VideoArray.batches`: fetch the frames of an epoch, as `_planning/epochs.py` has planned it."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Ints
from videoarray._planning.epochs import Epoch, EpochOptions, fully_shuffled, plan
from videoarray._reading import inputs
from videoarray._reading.frame_reader import Reader
from videoarray._reading.iteration import iterate
from videoarray._runtime.buffers import BUFFERS
from videoarray._runtime.limits import limit
from videoarray._runtime.log import LOG
from videoarray._runtime.look_ahead import LookAhead
from videoarray._runtime.memory import check_fits


def epoch(reader: Reader, options: EpochOptions) -> Iterator[tuple[Ints, NDArray[Any]]]:
    offsets = options.offsets
    shape, room = (
        (len(offsets), *reader.frame_shape),
        limit("shuffle-buffer") // (len(offsets) * reader.frame_bytes),
    )
    planned = plan(options, reader.frames, np.array(reader.starts), reader.safe_keyframes, room)
    check_fits((min(options.size, len(planned.items)), *shape), reader.dtype)
    if not len(planned.items):
        return iter(())
    if options.shuffle and _is_cached(reader, planned.items, offsets):
        planned = fully_shuffled(planned, options.seed)
    units = np.split(planned.items, (planned.edges if planned.visits is None else planned.visits)[1:-1])

    def stacked() -> Iterator[tuple[Ints, NDArray[Any]]]:
        found = _mixed(planned, _items(reader, units, offsets))
        for firsts in planned.batches():
            batch = BUFFERS.empty((len(firsts), *shape), reader.dtype)
            for row in batch:
                np.stack(next(found), out=row)
            yield (firsts, batch[:, 0]) if options.clip is None else (firsts[:, None] + offsets, batch)

    def handed_over() -> Iterator[tuple[Ints, NDArray[Any]]]:
        inputs.note(reader)
        yield from LookAhead([stacked()], 1, 0)

    return handed_over()


def _is_cached(reader: Reader, starts: Ints, offsets: Ints) -> bool:
    is_warm = bool(
        reader.cache and reader.cache.cached_frames().issuperset(_needed(starts, offsets).tolist())
    )
    LOG.debug("%s: shuffling %s", reader.name, "fully, from the frame cache" if is_warm else "by GOP")
    return is_warm


def _needed(starts: Ints, offsets: Ints) -> Ints:
    return np.unique(starts[:, None] + offsets)


def _items(reader: Reader, units: list[Ints], offsets: Ints) -> Iterator[list[NDArray[Any]]]:
    """The items of each unit in turn. A frame is held only while a later item of its unit may need it."""
    runs, steps = [_needed(unit, offsets) for unit in units], offsets.tolist()
    frames = iterate(
        reader, [range(run[0], run[-1] + 1) if run[-1] - run[0] < len(run) else run for run in runs]
    )
    for unit, run in zip(units, runs, strict=True):
        coming, order = iter(run.tolist()), deque[int]()
        held: dict[int, NDArray[Any]] = {}
        for start, lowest in zip(
            unit.tolist(), np.minimum.accumulate(unit[::-1])[::-1].tolist(), strict=True
        ):
            while order and order[0] < lowest:
                del held[order.popleft()]
            while start + steps[-1] not in held:
                order.append(next(coming))
                held[order[-1]] = next(frames)
            yield [held[start + step] for step in steps]


def _mixed(planned: Epoch, items: Iterator[Any]) -> Iterator[Any]:
    if planned.order is None:
        yield from items
        return
    held, read = {}, 0
    for place in planned.order.tolist():
        while read <= place:
            held[read], read = next(items), read + 1
        yield held.pop(place)
