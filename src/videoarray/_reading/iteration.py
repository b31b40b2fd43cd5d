"""Read frames in turn, in bounded memory, while later ones are decoded ahead.

The frames of a later GOP must wait for their turn, so only as many GOPs are decoded side by side as
``videoarray.look-ahead`` has room for.
"""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._planning.selecting import Crop, Numbers
from videoarray._reading import inputs, policy
from videoarray._reading.batches import Batch, RunReader
from videoarray._reading.frame_reader import Reader
from videoarray._reading.scheduling import MemoryLimits, RunScheduler
from videoarray._runtime.buffers import BUFFERS
from videoarray._runtime.limits import limit

# Frames pass between threads in batches, since each handover costs a wait.
BATCH_BYTES = 2**24
MOST_BATCH_FRAMES = 32
# Short GOPs are grouped into runs up to this size.
HELD_RUN_BYTES = 2**24
MOST_HELD_RUN_FRAMES = 256
MOST_WORKERS = 16  # more would only queue for the GIL


def iterate(reader: Reader) -> Iterator[NDArray[Any]]:
    """Yield every frame as a separate array. Raise or warn on reaching each range of damaged frames."""
    batch_frames = max(1, min(MOST_BATCH_FRAMES, BATCH_BYTES // reader.frame_bytes))
    reported_range = range(0)
    for batch in read_runs(reader, [reader.frames], batch_frames, stacked=False):
        for frame in batch.frames:
            damage = batch.damage.get(frame)
            if damage and damage.damaged_range != reported_range:
                reported_range = damage.damaged_range
                policy.apply(reader, {frame: damage}, reader.frames[frame:])
            inputs.note_use(reader)
            yield batch.pixels.pop(0)  # so that its memory can serve a later frame


def read_runs(
    reader: Reader,
    runs: Sequence[Numbers],
    size: int,
    *,
    crop: Crop = (),
    threads: int = 0,
    ahead: bool = True,
    cut: bool = True,
    stacked: bool = True,
) -> Iterator[Batch]:
    """Yield the frames of each run in turn, in batches of `size`. No error policy is applied.

    The frames of a run rise and are distinct. A batch is short only at the end of a run, or of a GOP that is
    decoded beside others. Its pixels are one array of the frames' `crop`, or without `stacked` a list of
    whole frames.

    With `ahead`, other threads decode on `threads` cores, within ``videoarray.look-ahead``. Without it, the
    calling thread uses one decoder of `threads` threads. For both, 0 means the cores that other reads leave.
    With `cut`, the GOPs of one run may be decoded side by side.
    """
    row_shape = np.broadcast_to(0, reader.frame_shape)[crop].shape

    def read_batch(run: RunReader, position: int, count: int) -> Batch:
        if stacked:
            return run.read_into(BUFFERS.empty((count, *row_shape), reader.dtype), crop)
        return run.read(count)

    scheduler = RunScheduler(reader, size, read_batch, threads)
    unread_runs = deque(run for run in runs if len(run))
    # This loop repeats only in a forked child, which has none of the threads and so starts its own.
    while unread_runs:
        process_id = os.getpid()
        if ahead:
            batches = scheduler.decode_side_by_side(list(unread_runs), _memory_limits(reader), cut=cut)
        else:
            batches = scheduler.decode_here(list(unread_runs))
        for batch in batches:
            rest_of_run = unread_runs.popleft()[len(batch.frames) :]
            if len(rest_of_run):
                unread_runs.appendleft(rest_of_run)
            yield batch
            del batch  # so that its memory can serve the next
            if os.getpid() != process_id:
                break


def _memory_limits(reader: Reader) -> MemoryLimits:
    """Turn the limits on reading ahead from bytes into frames of this reader."""
    return MemoryLimits(
        waiting_frames=limit("look-ahead") // reader.frame_bytes,
        run_frames=min(MOST_HELD_RUN_FRAMES, HELD_RUN_BYTES // reader.frame_bytes),
        workers=MOST_WORKERS,
    )
