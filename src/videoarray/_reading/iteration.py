"""Every frame in turn, on all cores.

A GOP a core is the cheapest way to decode, but the frames of a later GOP must wait for their turn. So as many
GOPs run side by side as ``videoarray.look-ahead`` has room for, and the other cores go to threads within each
decoder, where it can use them.
"""

import os
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._decoding.decoder import overlaps_pictures
from videoarray._model.index import Ints
from videoarray._model.status import GOOD
from videoarray._planning.selecting import runs
from videoarray._reading.frame_reader import Reader
from videoarray._reading.frames import Frame, Pending
from videoarray._runtime.buffers import Slots
from videoarray._runtime.limits import limit, pipeline_threads
from videoarray._runtime.look_ahead import LookAhead

BLOCK_BYTES, MOST_BLOCK_FRAMES = 2**22, 32  # frames change threads in blocks, since each change costs a wait
RUN_BYTES, MOST_RUN_FRAMES = 2**24, 256  # short GOPs are grouped up to this
TAIL_PARTS = 4  # into which each of the last runs is cut, where its GOPs allow
MOST_WORKERS = 16  # more would only queue for the GIL


def iterate(reader: Reader, length: int, threads: int) -> Iterator[NDArray[Any]]:
    said, done = range(0), 0
    while done < length:
        process = os.getpid()
        for frame in _in_turn(reader, range(done, length), threads):
            if frame.status != GOOD and frame.damage != said:
                reader.warn([said := frame.damage])
            yield frame.pixels
            done += 1
            if os.getpid() != process:  # a forked child has none of the threads, and starts its own
                break


def _in_turn(reader: Reader, frames: range, threads: int) -> Iterator[Frame]:
    size, room = reader.frame_bytes, limit("look-ahead")
    edges = _runs(frames, reader.safe_keyframes, min(MOST_RUN_FRAMES, RUN_BYTES // size), threads)
    lengths = np.sort(np.diff(edges))
    usual = int(lengths[lengths.cumsum().searchsorted(len(frames) / 2)])  # of the run of the median frame
    runs_ahead = room // (usual * size)
    if room >= size and not overlaps_pictures(reader.segments[0].header.decoder):
        runs_ahead += 1  # a part of one is better than an idle core
    workers = min(threads, MOST_WORKERS, len(lengths), 1 + runs_ahead)
    if workers == 1:
        return (_own(reader, frame) for frame in reader.frames(frames, pipeline_threads(threads)))
    count = max(1, min(MOST_BLOCK_FRAMES, BLOCK_BYTES // size))
    most_frames = min(room // size, (workers + 1) * usual)
    slots = Slots(reader.frame_shape, reader.dtype, most_frames + workers * count)
    streams = (
        _blocks(reader.pending(frames[start:stop], threads // workers), slots, count)
        for start, stop in pairwise(edges.tolist())
    )
    return chain.from_iterable(LookAhead(streams, workers, most_frames // count))


def _runs(frames: range, keyframes: Ints, target: int, threads: int) -> Ints:
    """The last runs are shorter, so that all cores finish together."""
    edges = runs(frames, keyframes, target)
    head = edges[: max(1, len(edges) - threads)]
    tail = runs(frames[head[-1] :], keyframes, target // TAIL_PARTS)
    return np.concatenate([head, head[-1] + tail[1:]])


def _blocks(frames: Iterator[Pending], slots: Slots, count: int) -> Iterator[list[Frame]]:
    """A failure comes after the frames before it, just as it would without blocks."""
    while True:
        block: list[Frame] = []
        try:
            for frame in islice(frames, count):
                frame.write(pixels := slots.empty())
                block.append(Frame(frame.number, pixels, frame.status, frame.damage))
        except Exception:
            yield block
            raise
        if not block:
            return
        yield block


def _own(reader: Reader, frame: Frame) -> Frame:
    return Frame(frame.number, reader.own_pixels(frame), frame.status, frame.damage)
