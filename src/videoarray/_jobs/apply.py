"""`apply`: the user's function as a lazy array."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from videoarray import _footage
from videoarray._jobs.batching import Batching

if TYPE_CHECKING:
    import dask.array


def apply(
    func: Callable[..., Any], video: Any, *, batch_size: int = 32, overlap: tuple[int, int] = (0, 0)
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
    batch_size : int
        The most frames in a batch, besides neighbours.
    overlap : (int, int)
        How many neighbouring frames to put before and after each batch, repeated at the ends of `video`. They
        get no rows in the result: `func` may leave theirs out, or they are dropped.
    """
    from videoarray._jobs.applied import after_trial  # dask.array takes long to import

    batching = Batching.checked(batch_size, overlap)
    if not callable(func):
        raise TypeError("func, which comes first, must be a function")
    owner, array = _footage.opened(video)
    array = owner.to_dask() if array is None else array
    result: dask.array.Array = after_trial(func, array, batching._replace(length=len(array)))
    return result
