"""The frames that are to be written: their number, their shape and dtype, and an iterator over them."""

from collections.abc import Iterable, Iterator, Sized
from itertools import chain
from typing import Any

import numpy as np
from dask.base import is_dask_collection
from numpy.typing import NDArray

from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.operands import has_lazy_rows
from videoarray._expressions.nodes.window import windows_in
from videoarray._expressions.stream import each_frame
from videoarray._frame_source import FrameSource
from videoarray._runtime.cluster import scheduler
from videoarray._runtime.threads import divide_threads

LARGE_FRAME_BYTES = 2**22


def length_of(frames: Any) -> int | None:
    """The number of frames, or None for an iterable with no length. Raises unless they can be frames."""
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


def check_frame_count(frame_count: int | None, time_count: int | None) -> None:
    """Raise if there are no frames, or not as many as there are times. None stands for any number."""
    if frame_count == 0:
        raise ValueError("there are no frames to write")
    if frame_count is not None and time_count not in (None, frame_count):
        raise ValueError(f"there are {time_count} times for {frame_count} frames")


def counted(frames: Iterable[Any], time_count: int | None, bar: Any) -> Iterator[Any]:
    """Yield the frames and advance the progress bar.

    Raises ValueError at a frame for which no time is left.
    """
    for number, frame in enumerate(frames):
        if number == time_count:
            raise ValueError(f"there are {time_count} times, but more frames")
        yield frame
        bar.update()


def peek(frames: Any) -> tuple[Any, tuple[int, ...], np.dtype[Any]]:
    """Find the shape and dtype of one frame. Gives all the frames, the shape and the dtype.

    An iterable must give up its first frame for that, so go on with the frames that are returned.
    """
    if isinstance(getattr(frames, "dtype", None), np.dtype):
        return frames, tuple(frames.shape[1:]), frames.dtype
    iterator = iter(frames)
    first = next(iterator, None)
    if first is None:
        raise ValueError("there are no frames to write")
    first = np.asanyarray(first)
    return chain([first], iterator), first.shape, first.dtype


def is_dask_array(frames: Any) -> bool:
    return hasattr(frames, "numblocks") and is_dask_collection(frames)


def active_client() -> Any:
    """The dask `Client` that is active, or None."""
    client, _ = scheduler()
    return client


def frames_in_order(source: FrameSource) -> Any:
    """An iterable of the frames, which computes lazy ones as they are asked for."""
    frames, expression = source.frames, source.expression
    is_on_cluster = is_dask_array(frames) and active_client()  # the workers compute, and the client encodes
    # Only dask sees what work the rows of a lazy operand share.
    if expression and not is_on_cluster and not has_lazy_rows(expression):
        # The encoder fills the cores, so more threads would only make a decoder hold more pictures.
        _, decoder_threads = divide_threads(1)
        rows = range(len(expression))
        return each_frame(expression, rows, decoder_threads, cut=_may_decode_side_by_side(expression))
    if not is_dask_array(frames):
        return frames
    from videoarray._views import in_order  # dask.array takes long to import

    return in_order.frames_of(frames)


def _may_decode_side_by_side(expression: Expression) -> bool:
    """True if several GOPs may be decoded at once.

    That is not so for large frames from a user's function, whose batches take much memory already. The
    encoder is then the slower side, so later GOPs would only fill ``look-ahead`` and wait.
    """
    return expression.row_bytes < LARGE_FRAME_BYTES or not windows_in(expression)


def checked_frame(frame: Any, number: int, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    """The frame as an array, with 0 for masked values.

    Raises ValueError unless it has this shape and dtype.
    """
    pixels = np.asarray(np.ma.filled(frame, 0) if np.ma.isMaskedArray(frame) else frame)
    if (pixels.shape, pixels.dtype.name) != (shape, dtype):
        raise ValueError(
            f"frame {number} has the shape {pixels.shape} and dtype {pixels.dtype}, but the first "
            f"has {shape} and {dtype}. All must be alike."
        )
    return pixels


def channels_of(shape: tuple[int, ...]) -> int:
    """The number of channels in a frame of this shape. Raises ValueError unless it is gray, RGB or RGBA."""
    channels = shape[2] if len(shape) == 3 else 1
    if len(shape) not in (2, 3) or channels not in (1, 3, 4) or 0 in shape:
        raise ValueError(
            f"a frame must have the shape (height, width) or (height, width, 3 or 4), not {shape}"
        )
    return channels


def swap_red_and_blue(pixels: NDArray[Any]) -> NDArray[Any]:
    """Turn a BGR or BGRA frame into RGB or RGBA."""
    channel_order = [2, 1, 0, 3][: pixels.shape[2]]
    return pixels[..., channel_order]
