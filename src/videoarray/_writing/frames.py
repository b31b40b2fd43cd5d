"""The frames that are to be written: how many there are, what they are like, and each in its turn."""

from collections.abc import Iterable, Sized
from itertools import chain
from typing import Any

import numpy as np
from dask.base import is_dask_collection
from numpy.typing import NDArray

from videoarray._expressions.nodes import Array, Expression, is_lazy, walk, windows_in
from videoarray._expressions.stream import each_frame
from videoarray._frame_source import FrameSource
from videoarray._runtime.cluster import scheduler
from videoarray._runtime.threads import divide_threads

LARGE_FRAME_BYTES = 2**22


def length_of(frames: Any) -> int | None:
    if hasattr(frames, "shape"):
        if len(frames.shape) not in (3, 4) or np.isnan(frames.shape).any():
            raise ValueError(
                f"frames must have a known shape (frames, height, width[, channels]), not "
                f"{tuple(frames.shape)}"
            )
        return int(frames.shape[0])
    if not isinstance(frames, Iterable):
        raise TypeError(
            f"frames must be a video, an array or an iterable of frames, not {type(frames).__name__}"
        )
    return len(frames) if isinstance(frames, Sized) else None


def described(frames: Any) -> tuple[Any, tuple[int, ...], np.dtype[Any]]:
    """The frames, and the shape and dtype of one. An iterable must give its first for that."""
    if isinstance(getattr(frames, "dtype", None), np.dtype):
        return frames, tuple(frames.shape[1:]), frames.dtype
    if (first := next(rest := iter(frames), None)) is None:
        raise ValueError("there are no frames to write")
    first = np.asanyarray(first)
    return chain([first], rest), first.shape, first.dtype


def is_dask_array(frames: Any) -> bool:
    return hasattr(frames, "chunksize") and is_dask_collection(frames)


def in_turn(given: FrameSource) -> Any:
    """The frames as an iterable. Lazy operands with a row a frame may share work, which only dask can see."""
    frames, expression = given.frames, given.expression
    if is_dask_array(frames) and scheduler()[0]:  # the workers compute, and the client encodes
        expression = None
    if expression and not any(isinstance(node, Array) and is_lazy(node) for node in walk(expression)):
        # The encoder fills the cores, so more threads would only make a decoder hold more pictures.
        return each_frame(
            expression, range(len(expression)), divide_threads(1)[1], cut=_may_decode_side_by_side(expression)
        )
    if not is_dask_array(frames):
        return frames
    from videoarray._views import in_order  # dask.array takes long to import

    return in_order.frames_of(frames)


def _may_decode_side_by_side(expression: Expression) -> bool:
    """False for large frames from a user's function, whose batches take much memory already.

    The encoder is then the slower side, so later GOPs would only fill ``look-ahead`` and wait.
    """
    return expression.row_bytes < LARGE_FRAME_BYTES or not windows_in(expression)


def checked_frame(frame: Any, number: int, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    """The frame with 0 for its masked values. Raises ValueError unless it is like the first."""
    pixels = np.asarray(np.ma.filled(frame, 0) if np.ma.isMaskedArray(frame) else frame)
    if (pixels.shape, pixels.dtype.name) != (shape, dtype):
        raise ValueError(
            f"frame {number} has the shape {pixels.shape} and dtype {pixels.dtype}, but the first "
            f"has {shape} and {dtype}. All must be alike."
        )
    return pixels


def channels_of(shape: tuple[int, ...]) -> int:
    """Raises ValueError unless a frame of this shape is gray, RGB or RGBA."""
    channels = shape[2] if len(shape) == 3 else 1
    if len(shape) not in (2, 3) or channels not in (1, 3, 4) or 0 in shape:
        raise ValueError(
            f"a frame must have the shape (height, width) or (height, width, 3 or 4), not {shape}"
        )
    return channels
