"""Indexing with a masked array of frame numbers, as `frame_at` gives for times that have no frame."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Ints

Mask = NDArray[np.bool_]


def taken_apart(key: Any) -> tuple[Ints, Mask, tuple[Any, ...]] | None:
    """The numbers, their mask and the rest of the key; None unless the key begins with masked numbers.

    A mask that hides nothing is no mask. Each masked number becomes one that is read anyway, or 0.
    """
    first, *rest = key if isinstance(key, tuple) and key else (key,)
    if not np.ma.is_masked(first) or (first.dtype.kind not in "iu" and first is not np.ma.masked):
        return None
    if any(np.ndim(item) for item in rest):
        raise IndexError("with masked frame numbers, the other axes take only integers and slices")
    mask = np.ma.getmaskarray(first)
    numbers = np.ma.filled(first, 0).astype(np.int64).ravel()
    known = np.flatnonzero(~mask)
    if len(known):
        numbers = numbers[known[np.maximum(known.searchsorted(np.arange(mask.size), "right") - 1, 0)]]
    return numbers.reshape(mask.shape), mask, tuple(rest)


def masked_frames(
    read: Callable[[Any], Any], numbers: Ints, mask: Mask, rest: tuple[Any, ...]
) -> NDArray[Any]:
    if mask.all():  # nothing need be read
        nothing = read((slice(0), *rest))
        frames = np.zeros((*mask.shape, *nothing.shape[1:]), nothing.dtype)
    else:
        frames = read((numbers.ravel(), *rest))
        frames = frames.reshape((*mask.shape, *frames.shape[1:]))
    return blanked(frames, mask.reshape(mask.shape + (1,) * (frames.ndim - mask.ndim)))


def blanked(frames: NDArray[Any], mask: Mask) -> NDArray[Any]:
    """Masked frames are zeros, so that no other frame shows if the mask is dropped."""
    data = np.where(mask, frames.dtype.type(0), np.ma.getdata(frames))
    return np.ma.masked_array(data, np.broadcast_to(mask, data.shape) | np.ma.getmask(frames), fill_value=0)
