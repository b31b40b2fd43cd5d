"""Any selection of frames as one array."""

import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise, starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Ints
from videoarray._planning.runs import RUNS_A_WORKER, split
from videoarray._planning.selecting import Crop, Numbers, Selection
from videoarray._reading import policy
from videoarray._reading.batches import Batch, RunReader
from videoarray._reading.frame_reader import Reader
from videoarray._reading.single_frames import one_frame
from videoarray._runtime.buffers import BUFFERS
from videoarray._runtime.look_ahead import LookAhead
from videoarray._runtime.memory import check_fits
from videoarray._runtime.threads import divide_threads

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
    reader: Reader, frames: Numbers, crop: Crop, threads: int = 0, order: Ints | None = None
) -> NDArray[Any]:
    """Rising, distinct `frames`, or with `order` the array ``frames[order]``, under the error policy."""
    count = len(frames if order is None else order)
    out = BUFFERS.empty((count, *np.broadcast_to(0, reader.frame_shape)[crop].shape), reader.dtype)
    if not out.size:
        return out
    # A frame is decoded into the first row that shows it, and copied from there to any others.
    rows = range(count) if order is None else np.unique(order, return_index=True)[1].tolist()
    damage: policy.Damage = {}
    for batch in decode_side_by_side(reader, frames, BATCH_FRAMES, threads, out, rows, crop):
        policy.check(reader, batch.damage, frames)
        damage |= batch.damage
    for row, place in enumerate([] if order is None else order.tolist()):
        if row != rows[place]:
            out[row] = out[rows[place]]
    policy.apply(reader, damage, frames)
    return out


def decode_side_by_side(
    reader: Reader,
    frames: Numbers,
    size: int,
    cores: int = 0,
    out: NDArray[Any] | None = None,
    rows: Sequence[int] = (),
    crop: Crop = (),
) -> Iterator[Batch]:
    """Decode GOPs on all cores, ``frames[i]`` into ``out[rows[i]]``. Without `out` the pixels are dropped.

    The batches only report progress and damage, so no thread has to wait for its turn.
    """
    edges = [0, len(frames)]
    if (workers := divide_threads(len(frames), cores)[0]) > 1:
        edges = split(frames, reader.safe_keyframes, len(frames) // (RUNS_A_WORKER * workers)).tolist()
    workers, threads = divide_threads(len(edges) - 1, cores)

    def decode(start: int, stop: int) -> Iterator[Batch]:
        run = RunReader(reader, frames[start:stop], threads)
        for at in range(start, stop, size):
            if out is None:
                yield run.skip(size)
            else:
                yield run.read_into([out[row, ...] for row in rows[at : min(at + size, stop)]], crop)

    if workers == 1:
        return decode(0, len(frames))
    return iter(LookAhead(starmap(decode, pairwise(edges)), workers, sys.maxsize, eager=True))
