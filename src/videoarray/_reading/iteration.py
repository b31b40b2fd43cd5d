"""Every frame in turn, on all cores.

A GOP a core is the cheapest way to decode, but the frames of a later GOP must wait for their turn. So as many
GOPs run side by side as ``videoarray.look-ahead`` has room for, and the other cores go to threads within each
decoder.
"""

import os
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from videoarray._planning.selecting import Frames
from videoarray._reading import policy
from videoarray._reading.batches import side_by_side
from videoarray._reading.frame_reader import Reader
from videoarray._runtime.buffers import BUFFERS
from videoarray._runtime.limits import limit

BATCH_BYTES, MOST_BATCH_FRAMES = 2**22, 32  # frames change threads in batches, since each change costs a wait


def iterate(reader: Reader) -> Iterator[NDArray[Any]]:
    size = max(1, min(MOST_BATCH_FRAMES, BATCH_BYTES // reader.frame_bytes))
    said, frames, room = range(0), reader.frames, limit("look-ahead") // reader.frame_bytes

    def rows(numbers: Frames) -> list[NDArray[Any]]:
        return [BUFFERS.empty(reader.frame_shape, reader.dtype) for _ in numbers]

    while frames:
        process = os.getpid()
        for batch in side_by_side(reader, frames, size, rows, room=room):
            for number, pixels in zip(batch.frames, batch.pixels, strict=True):
                if number in batch.damage and batch.damage[number][1] != said:
                    said = batch.damage[number][1]
                    policy.apply(reader, {number: batch.damage[number]}, frames)
                yield pixels
            frames = frames[len(batch.frames) :]
            if os.getpid() != process:  # a forked child has none of the threads, and starts its own
                break
