"""`VideoArray.batches`: frames or clips in batches, in order or shuffled.

A frame drawn at random costs half a GOP of decoding. So a shuffle visits whole GOPs in random order, decodes
each once, and mixes their items in a buffer.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Ints
from videoarray._model.options import whole_number
from videoarray._planning import items
from videoarray._reading import inputs
from videoarray._reading.frame_reader import Reader
from videoarray._reading.iteration import iterate
from videoarray._runtime.buffers import BUFFERS
from videoarray._runtime.limits import limit
from videoarray._runtime.log import LOG
from videoarray._runtime.look_ahead import LookAhead
from videoarray._runtime.memory import check_fits

T = TypeVar("T")
Item = tuple[int, list[NDArray[Any]]]  # its first frame's number, and its frames


def epoch(
    reader: Reader, size: int, frames: Any, clip: Any, shuffle: bool, seed: Any, shard: Any
) -> Iterator[tuple[Ints, NDArray[Any]]]:
    size = whole_number("size", size, 1)
    offsets = items.offsets_of(clip)
    random = np.random.default_rng(seed)
    starts = items.share_of(
        items.starts_of(frames, clip, np.array([*reader.starts, len(reader.frames)])), shard
    )
    check_fits((min(size, len(starts)), len(offsets), *reader.frame_shape), reader.dtype)
    if not len(starts):
        return iter(())
    if shuffle and not _is_cached(reader, starts, offsets):
        units = items.by_gop(starts, reader.safe_keyframes, int(offsets[-1]))
        found = _items(reader, [units[at] for at in random.permutation(len(units))], offsets)
        found = _mixed(found, limit("shuffle-buffer") // (len(offsets) * reader.frame_bytes), random)
    else:
        starts = random.permutation(starts) if shuffle else starts
        is_rising = (np.diff(starts) >= 0).all()
        found = _items(
            reader, [starts] if is_rising else np.split(starts, range(size, len(starts), size)), offsets
        )

    def stacked() -> Iterator[tuple[Ints, NDArray[Any]]]:
        while some := list(islice(found, size)):
            batch = BUFFERS.empty((len(some), len(offsets), *reader.frame_shape), reader.dtype)
            for row, (_, pixels) in zip(batch, some, strict=True):
                np.stack(pixels, out=row)
            numbers = np.array([start for start, _ in some])[:, None] + offsets
            del some
            yield (numbers[:, 0], batch[:, 0]) if clip is None else (numbers, batch)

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


def _items(reader: Reader, units: list[Ints], offsets: Ints) -> Iterator[Item]:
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
            yield start, [held[start + step] for step in steps]


def _mixed(found: Iterable[T], room: int, random: np.random.Generator) -> Iterator[T]:
    buffer: list[T] = []
    for item in found:
        buffer.append(item)
        if len(buffer) > room:
            at = int(random.integers(len(buffer)))
            buffer[at], buffer[-1] = buffer[-1], buffer[at]
            yield buffer.pop()
    buffer = [buffer[at] for at in random.permutation(len(buffer))]
    while buffer:
        yield buffer.pop()
