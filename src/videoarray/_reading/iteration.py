"""Every frame in turn, on all cores.

A GOP a core is the cheapest way to decode, but the frames of a later GOP must wait for their turn. So as many
GOPs run side by side as ``videoarray.look-ahead`` has room for, and the other cores go to threads within each
decoder.
"""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from videoarray._planning.selecting import Frames
from videoarray._reading import inputs, policy
from videoarray._reading.batches import each_run, side_by_side
from videoarray._reading.frame_reader import Reader
from videoarray._runtime.buffers import BUFFERS
from videoarray._runtime.limits import limit

BATCH_BYTES, MOST_BATCH_FRAMES = 2**24, 32  # frames change threads in batches, since each change costs a wait


def iterate(reader: Reader, runs: Sequence[Frames]) -> Iterator[NDArray[Any]]:
    """The frames of each run, which rise and are distinct."""
    size = max(1, min(MOST_BATCH_FRAMES, BATCH_BYTES // reader.frame_bytes))
    said, room = range(0), limit("look-ahead") // reader.frame_bytes
    left = deque(filter(len, runs))

    def rows(numbers: Frames) -> list[NDArray[Any]]:
        return [BUFFERS.empty(reader.frame_shape, reader.dtype) for _ in numbers]

    while left:
        process = os.getpid()
        for batch in (
            each_run(reader, list(left), size, rows, room)
            if len(left) > 1
            else side_by_side(reader, left[0], size, rows, room=room)
        ):
            for number, pixels in zip(batch.frames, batch.pixels, strict=True):
                if number in batch.damage and batch.damage[number][1] != said:
                    said = batch.damage[number][1]
                    policy.apply(reader, {number: batch.damage[number]}, left[0])
                inputs.note(reader)
                yield pixels
            if len(rest := left.popleft()[len(batch.frames) :]):
                left.appendleft(rest)
            if os.getpid() != process:  # a forked child has none of the threads, and starts its own
                break
