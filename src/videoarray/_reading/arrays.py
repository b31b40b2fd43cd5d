"""Any selection of frames as one array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Ints
from videoarray._planning.selecting import Crop, Frames, Selection, as_array
from videoarray._reading import policy
from videoarray._reading.batches import side_by_side
from videoarray._reading.frame_reader import Reader
from videoarray._reading.single_frames import one_frame
from videoarray._runtime.buffers import BUFFERS
from videoarray._runtime.memory import check_fits

BATCH_FRAMES = 32  # with ``errors="raise"``, a read goes on for at most so many after damage


def select(reader: Reader, selection: Selection) -> NDArray[Any]:
    """The selected frames, in any order and with repeats."""
    frames, reorder = selection.in_file_order()
    crop = selection.crop_key(reader.frame_shape)
    if len(frames) == 1 and not isinstance(reorder, np.ndarray):
        array = one_frame(reader, int(frames[0]), crop)[None]
    else:
        check_fits(selection.shape, reader.dtype)
        if isinstance(reorder, np.ndarray):
            return read(reader, frames, crop, order=reorder)
        array = read(reader, frames, crop)
    return array if reorder is None else array[reorder]


def read(
    reader: Reader, frames: Frames, crop: Crop, threads: int = 0, order: Ints | None = None
) -> NDArray[Any]:
    """Rising, distinct `frames`, or with `order` the array ``frames[order]``."""
    count = len(frames if order is None else order)
    out = BUFFERS.empty((count, *np.broadcast_to(0, reader.frame_shape)[crop].shape), reader.dtype)
    if not out.size:
        return out
    numbers = as_array(frames)
    first_rows = np.arange(count) if order is None else np.unique(order, return_index=True)[1]

    def rows(wanted: Frames) -> list[NDArray[Any]]:
        start = numbers.searchsorted(wanted[0])
        return [out[row, ...] for row in first_rows[start : start + len(wanted)].tolist()]

    damage: policy.Damage = {}
    for batch in side_by_side(reader, frames, BATCH_FRAMES, rows, crop, threads=threads):
        policy.check(reader, batch.damage, frames)
        damage |= batch.damage
    for row, first in enumerate([] if order is None else first_rows[order].tolist()):
        if row != first:
            out[row] = out[first]
    policy.apply(reader, damage, frames)
    return out
