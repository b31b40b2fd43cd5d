"""Frames in turn, in bounded memory, decoded ahead on all cores.

A GOP a core is the cheapest way to decode, but the frames of a later GOP must wait for their turn. So as many
GOPs run side by side as ``videoarray.look-ahead`` has room for, and the other cores go to threads within each
decoder.
"""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._planning.runs import RUNS_A_WORKER, split
from videoarray._planning.selecting import Numbers
from videoarray._reading import inputs, policy
from videoarray._reading.batches import Batch, RunReader
from videoarray._reading.frame_reader import Reader
from videoarray._runtime.buffers import BUFFERS
from videoarray._runtime.limits import limit
from videoarray._runtime.look_ahead import LookAhead
from videoarray._runtime.threads import divide_threads

BATCH_BYTES, MOST_BATCH_FRAMES = 2**24, 32  # frames change threads in batches, since each change costs a wait
HELD_RUN_BYTES, MOST_HELD_RUN_FRAMES = 2**24, 256  # short GOPs are grouped into runs up to this size
LEAST_ROOM_FRAMES = 32
MOST_WORKERS = 16  # more would only queue for the GIL


def iterate(reader: Reader) -> Iterator[NDArray[Any]]:
    """Every frame as an array of its own, under the error policy."""
    size, said = max(1, min(MOST_BATCH_FRAMES, BATCH_BYTES // reader.frame_bytes)), range(0)
    for batch in read_runs(reader, [reader.frames], size, stacked=False):
        for number in batch.frames:
            if number in batch.damage and batch.damage[number][1] != said:
                said = batch.damage[number][1]
                policy.apply(reader, {number: batch.damage[number]}, reader.frames[number:])
            inputs.note(reader)
            yield batch.pixels.pop(0)  # so that its memory can serve a later frame


def read_runs(
    reader: Reader,
    runs: Sequence[Numbers],
    size: int,
    *,
    threads: int = 0,
    ahead: bool = True,
    cut: bool = True,
    stacked: bool = True,
) -> Iterator[Batch]:
    """The frames of each run in turn, in batches of `size`. No error policy is applied.

    The frames of a run rise and are distinct. A batch is short only at the end of a run, or of a GOP that is
    decoded beside others. Its pixels are one array, or without `stacked` a list of arrays.

    With `ahead`, other threads decode on `threads` cores, within ``videoarray.look-ahead``. Without it, the
    calling thread uses one decoder of `threads` threads. For both, 0 means this read's share of the cores.
    With `cut`, the GOPs of one run may be decoded side by side.
    """
    left = deque(filter(len, runs))
    while left:
        process = os.getpid()
        if ahead:
            parts = _cut_at_keyframes(reader, list(left), threads) if cut else list(left)
            batches = _decoded_ahead(reader, list(left), parts, size, threads, stacked)
        else:
            batches = _batches(reader, list(left), size, divide_threads(1, threads)[1], stacked)
        for batch in batches:
            if len(rest := left.popleft()[len(batch.frames) :]):
                left.appendleft(rest)
            yield batch
            del batch  # so that its memory can serve the next
            if os.getpid() != process:  # a forked child has none of the threads, and starts its own
                break


def _batches(
    reader: Reader, runs: Iterable[Numbers], size: int, threads: int, stacked: bool
) -> Iterator[Batch]:
    shape, dtype = reader.frame_shape, reader.dtype
    for frames in runs:
        run = RunReader(reader, frames, threads)
        while count := min(size, len(run.left)):
            yield run.read_into(BUFFERS.empty((count, *shape), dtype)) if stacked else run.read(count)


def _decoded_ahead(
    reader: Reader, runs: list[Numbers], parts: list[Numbers], size: int, cores: int, stacked: bool
) -> Iterator[Batch]:
    workers, threads, room = _workers_and_room(reader, parts, cores)
    if workers > 1:
        streams = (_batches(reader, [part], size, threads, stacked) for part in parts)
        # Each worker needs room for one batch, however large the batches are.
        return iter(LookAhead(streams, workers, max(workers, room // min(size, max(map(len, parts))))))
    threads = threads if cores else reader.threads_for_long_pass(threads)
    batches = _batches(reader, runs, size, threads, stacked)
    # One thread decodes while the caller works.
    return iter(LookAhead([batches], 1, 0)) if threads > 1 and room >= size else batches


def _cut_at_keyframes(reader: Reader, runs: list[Numbers], cores: int) -> list[Numbers]:
    """Cut the runs that are too large a part of the work for one core."""
    total = sum(map(len, runs))
    if (workers := divide_threads(total, cores)[0]) == 1:
        return runs
    longest = total // (RUNS_A_WORKER * workers)
    target = min(longest, MOST_HELD_RUN_FRAMES, HELD_RUN_BYTES // reader.frame_bytes)

    def parts(run: Numbers) -> list[Numbers]:
        return [run[a:b] for a, b in pairwise(split(run, reader.safe_keyframes, target).tolist())]

    return list(chain.from_iterable(parts(run) if len(run) > longest else [run] for run in runs))


def _workers_and_room(reader: Reader, runs: list[Numbers], cores: int) -> tuple[int, int, int]:
    """How many runs to decode at once, the threads of each decoder, and how many frames may wait."""
    room = limit("look-ahead") // reader.frame_bytes
    lengths = np.sort([len(run) for run in runs])
    usual = int(lengths[lengths.cumsum().searchsorted(lengths.sum() / 2)])  # the run of the median frame
    # Where a decoder cannot use threads, a part of one more run is better than an idle core.
    in_part = room > 0 and not reader.overlaps_pictures
    workers, threads = divide_threads(min(len(runs), MOST_WORKERS, 1 + room // usual + in_part), cores)
    return workers, threads, min(room, (workers + 1) * max(usual, LEAST_ROOM_FRAMES))
