"""`apply`: the user's function as a lazy array."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.tokenize import tokenize
from numpy.typing import NDArray

from videoarray._expressions import batching
from videoarray._expressions.batching import Batching
from videoarray._expressions.nodes import Window, labels, window
from videoarray._expressions.stream import stream
from videoarray._frame_source import expression_of
from videoarray._jobs import outputs
from videoarray._model.index import Ints
from videoarray._model.pieces import Kind
from videoarray._model.wording import frame_ranges

if TYPE_CHECKING:
    import dask.array


def apply(
    func: Callable[..., Any], video: Any, *, batch_size: int | None = None, overlap: tuple[int, int] = (0, 0)
) -> "dask.array.Array":
    """A dask array of what a function makes of each frame. A selection runs `func` on just its frames.

    One trial call, on the first frame, finds the shape and dtype of the result.

    Parameters
    ----------
    func : callable
        Takes a batch of frames, which it may change, and returns an array with one row a frame. If it has a
        required keyword-only parameter ``frames``, ``times`` or ``source``, it gets the number, the time or
        the file of each frame in the batch.
    video : source, VideoArray or array
        The array from `imread` or `to_xarray`, or a selection or frame-by-frame result of one.
    batch_size : int, optional
        The most frames in a batch, besides neighbours. By default 32, or with a long `overlap` up to eight
        times that overlap, as far as the batch stays within 256 MiB.
    overlap : (int, int)
        How many neighbouring frames to put before and after each batch, repeated at the ends of `video`. They
        get no rows in the result: `func` may leave theirs out, or they are dropped.
    """
    from videoarray._views.frame_array import array_of  # dask.array takes long to import

    how = Batching.checked(batch_size, overlap)
    if not callable(func):
        raise TypeError("func, which comes first, must be a function")
    operand = expression_of(video)
    if not len(operand):
        raise ValueError("the selection holds no frame, so the shape of func's result cannot be found")
    how, keywords = how.fitted(len(operand), operand.row_bytes), batching.keywords_of(func)
    fields = {"shape": (), "dtype": None, "func": func, "options": keywords, "call": _call}
    node = window(operand, how, tokenize(func), **fields)
    ((first, padded),) = how.spans(np.zeros(1, np.int64))
    (batch,) = stream(operand, [padded])
    row = _call(node, batch.pixels, first, padded)
    result: dask.array.Array = array_of(replace(node, shape=(len(operand), *row.shape[1:]), dtype=row.dtype))
    return result


def _call(node: Window, batch: NDArray[Any], rows: Ints, padded: Ints) -> NDArray[Any]:
    known, before = labels(node.operands[0], padded), node.batching.overlap[0]
    frames = known["frames"][before : before + len(rows)].copy()
    output = batching.call(node.func, batch, known, node.options, partial(frame_ranges, frames))
    kind = Kind(False, node.row_shape, node.dtype.name) if node.shape else None  # none in the trial
    return outputs.one_array(output, frames, node.batching.overlap, kind)
