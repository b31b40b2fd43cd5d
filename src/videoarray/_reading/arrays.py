"""Read any selection of frames into one array."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Ints
from videoarray._planning.selecting import Crop, Numbers, Selection
from videoarray._reading import policy
from videoarray._reading.batches import Batch, RunReader
from videoarray._reading.frame_reader import Reader
from videoarray._reading.scheduling import RunScheduler
from videoarray._reading.single_frames import one_frame
from videoarray._runtime.buffers import BUFFERS
from videoarray._runtime.memory import check_fits

BATCH_FRAMES = 32  # with ``errors="raise"``, a read goes on for at most so many after damage


def select(reader: Reader, selection: Selection) -> NDArray[Any]:
    """Read the selected frames, which may be in any order and have repeats."""
    frames, reorder = selection.in_file_order()
    crop = selection.crop_key(reader.frame_shape)
    if len(frames) == 1 and not isinstance(reorder, np.ndarray):
        array = one_frame(reader, int(frames[0]), crop)[np.newaxis]
    else:
        check_fits(selection.shape, reader.dtype)
        if isinstance(reorder, np.ndarray):
            return read(reader, frames, crop, order=reorder)  # reordering afterwards would copy it all
        array = read(reader, frames, crop)
    return array if reorder is None else array[reorder]


def read(
    reader: Reader, frames: Numbers, crop: Crop, threads: int = 0, order: Ints | None = None
) -> NDArray[Any]:
    """Read rising, distinct `frames` into a new array, and raise or warn if any is damaged.

    With `order`, the array holds ``frames[order]``. `threads` is how many cores to use, or 0 for the default.
    """
    row_count = len(frames if order is None else order)
    cropped_shape = np.broadcast_to(0, reader.frame_shape)[crop].shape
    out = BUFFERS.empty((row_count, *cropped_shape), reader.dtype)
    if not out.size:
        return out

    # A frame is decoded into the first row that shows it, and copied from there to any others.
    first_rows: Sequence[int] = range(row_count)
    if order is not None:
        _, first_uses = np.unique(order, return_index=True)
        first_rows = first_uses.tolist()
    damage = _decode_into_rows(reader, frames, crop, threads, out, first_rows)
    if order is not None:
        for row, position in enumerate(order.tolist()):
            if row != first_rows[position]:
                out[row] = out[first_rows[position]]

    policy.apply(reader, damage, frames)
    return out


def _decode_into_rows(
    reader: Reader, frames: Numbers, crop: Crop, threads: int, out: NDArray[Any], rows: Sequence[int]
) -> policy.Damage:
    """Decode ``frames[i]`` straight into ``out[rows[i]]``, on all cores, and return the damage met."""

    def read_batch(run: RunReader, position: int, count: int) -> Batch:
        row_views = [out[row, ...] for row in rows[position : position + count]]
        return run.read_into(row_views, crop)

    damage: policy.Damage = {}
    for batch in RunScheduler(reader, BATCH_FRAMES, read_batch, threads).decode_side_by_side([frames]):
        policy.check(reader, batch.damage, frames)
        damage |= batch.damage
    return damage
