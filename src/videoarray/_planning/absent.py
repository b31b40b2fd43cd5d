"""Indexing with a masked array of frame numbers, as `frame_at` gives for times that have no frame."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Ints

Mask = NDArray[np.bool_]


def split_masked_key(key: Any) -> tuple[Ints, Mask, tuple[Any, ...]] | None:
    """Split an indexing key that begins with masked frame numbers into the numbers, their mask, and the rest.

    Returns None for any other key, and for a mask that hides nothing. Each masked number is replaced by one
    that is read anyway, or by 0 if all are masked.
    """
    frame_key, *other_axes = key if isinstance(key, tuple) and key else (key,)
    if not np.ma.is_masked(frame_key):
        return None
    if frame_key.dtype.kind not in "iu" and frame_key is not np.ma.masked:
        return None
    if any(np.ndim(item) for item in other_axes):
        raise IndexError("with masked frame numbers, the other axes take only integers and slices")
    mask = np.ma.getmaskarray(frame_key)
    numbers = np.ma.filled(frame_key, 0).astype(np.int64).ravel()
    unmasked_positions = np.flatnonzero(~mask)
    if len(unmasked_positions):
        # Each takes the last unmasked number at or before it, or else the first.
        latest_unmasked = unmasked_positions.searchsorted(np.arange(mask.size), "right") - 1
        numbers = numbers[unmasked_positions[np.maximum(latest_unmasked, 0)]]
    return numbers.reshape(mask.shape), mask, tuple(other_axes)


def masked_frames(
    read: Callable[[Any], Any], numbers: Ints, mask: Mask, rest: tuple[Any, ...]
) -> NDArray[Any]:
    """Read the frames of a key that was `split_masked_key`, as a masked array. `read` indexes the video."""
    if mask.all():  # an empty read gives the shape and the dtype
        no_frames = read((slice(0), *rest))
        frames = np.zeros((*mask.shape, *no_frames.shape[1:]), no_frames.dtype)
    else:
        frames = read((numbers.ravel(), *rest))
        frames = frames.reshape((*mask.shape, *frames.shape[1:]))
    pixel_axes = (1,) * (frames.ndim - mask.ndim)
    return blanked(frames, mask.reshape(mask.shape + pixel_axes))


def blanked(frames: NDArray[Any], mask: Mask) -> NDArray[Any]:
    """Mask frames and set them to zero, so that no other frame shows there if the mask is dropped."""
    data = np.where(mask, frames.dtype.type(0), np.ma.getdata(frames))
    full_mask = np.broadcast_to(mask, data.shape) | np.ma.getmask(frames)
    return np.ma.masked_array(data, full_mask, fill_value=0)
