"""`apply`: the result of the user's function on each frame, as a lazy array."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.tokenize import tokenize
from numpy.typing import NDArray

from videoarray._code.reach import Reach
from videoarray._code.statelessness import is_stateless, stateful_values
from videoarray._code.values import SCALARS
from videoarray._code.variables import Variables
from videoarray._expressions import batching
from videoarray._expressions.batching import Batching
from videoarray._expressions.labels import check_has_times, labels
from videoarray._expressions.nodes.window import Window, window, windows_in
from videoarray._expressions.requests import read_only
from videoarray._expressions.stream import each_frame
from videoarray._frame_source import expression_of
from videoarray._jobs import outputs
from videoarray._jobs.code_record import video_in
from videoarray._jobs.concurrency import CHANGED_IN_APPLY, MOST_FLAG_BYTES, needs_trial
from videoarray._jobs.concurrency import checked as checked_concurrency
from videoarray._model.index import Ints
from videoarray._model.pieces import OutputType
from videoarray._model.wording import frame_ranges
from videoarray._runtime.gates import Gate

if TYPE_CHECKING:
    import dask.array

BATCH_BYTES = 2**25  # a writer or a viewer holds several batches besides its own frames
CODE_TYPES = (type, ModuleType, FunctionType, BuiltinFunctionType)


def apply(
    func: Callable[..., Any],
    video: Any,
    *,
    batch_size: int | None = None,
    overlap: tuple[int, int] = (0, 0),
    concurrency: int | None = None,
) -> "dask.array.Array":
    """A dask array of what a function makes of each frame. A selection runs `func` on just its frames.

    One trial call, on the first frame, finds the shape and dtype of the result. A row must depend only on its
    frame and that frame's neighbours. For a function that remembers earlier frames, use `map_frames` with
    ``carry``.

    Parameters
    ----------
    func : callable
        Takes a batch of frames, which it may change, and returns an array with one row a frame. If it has a
        required keyword-only parameter ``frames``, ``times`` or ``source``, it gets the number, the time or
        the file of each frame in the batch.
    video : source, VideoArray or array
        The array from `imread` or `to_xarray`, or a selection or frame-by-frame result of one. Or any other
        array whose first axis is time, as in `map_frames`. That is not copied, so it must not change until
        the result is computed.
    batch_size : int, optional
        The most frames in a batch, besides neighbours. By default 32, or fewer if those would take over
        32 MiB. With a long `overlap` it is up to eight times that overlap, within 256 MiB.
    overlap : (int, int)
        How many neighbouring frames to put before and after each batch, repeated at the ends of `video`. They
        get no rows in the result: `func` may leave theirs out, or they are dropped.
    concurrency : int, optional
        How many calls of `func` may run at once in one process. The default is that of `map_frames`: one,
        unless `func` is known to keep no state. Without a cluster, ``compute()`` and `imwrite` then call it
        in order and on the calling thread.
    """
    from videoarray._views.frame_array import array_of  # dask.array takes long to import

    batches = Batching.checked(batch_size, overlap)
    concurrency = checked_concurrency(concurrency)
    if not callable(func):
        raise TypeError("func, which comes first, must be a function")
    operand = expression_of(video)
    if not len(operand):
        raise ValueError("the selection holds no frame, so the shape of func's result cannot be found")
    if "times" in batching.keywords_of(func):
        check_has_times(operand, "func asks for times")
    usual_size = batching.rows_within(BATCH_BYTES, operand.row_bytes)
    batches = batches.fitted(len(operand), operand.row_bytes, usual_size)

    token = tokenize(func)
    reach = Reach({"func": func})
    fields = {"shape": (), "dtype": None, "func": func, "options": batching.keywords_of(func), "call": _call}
    node = window(operand, batches, token, **fields)

    # The trial call gives the shape and dtype. It also shows if code that seems stateless changes a variable.
    variables = Variables(reach) if is_stateless(reach) else None
    exclusive_gate = _exclusive_gate(token, reach)
    trial_gate = Gate() if variables or concurrency else exclusive_gate
    row = _first_row(node, trial_gate)
    node = replace(node, shape=(len(operand), *row.shape[1:]), dtype=row.dtype, gate=exclusive_gate)

    keeps_no_state = variables is not None and not variables.find_changes()
    if keeps_no_state:
        must_be_watched = concurrency is None and needs_trial(reach)
        call = _WatchedCall() if must_be_watched else _call_stateless
        node = replace(node, call=call, gate=exclusive_gate if concurrency == 1 else Gate())
    if concurrency and concurrency > 1:
        node = replace(node, gate=Gate((token,), concurrency))
    result: dask.array.Array = array_of(node)
    return result


def _exclusive_gate(token: str, reach: Reach) -> Gate:
    """A gate for one call at a time, of this function and of any other in `apply` that uses the same model.

    It has a key for the function, and one for each object of the function's that may hold a state.
    """
    assigned_values = [reach.variables[name].get() for name in reach.assigned]
    keys = {token}
    for value in (*stateful_values(reach), *assigned_values):
        if not isinstance(value, CODE_TYPES) and type(value) not in SCALARS:
            keys.add(str(id(value)))
    # The function may itself compute a lazy array that uses the same model, and must not wait for itself.
    videos_in_func = filter(None, map(video_in, reach.values.values()))
    for inner_node in windows_in(*videos_in_func):
        keys -= set(inner_node.gate.keys)
    return Gate(tuple(keys))


def _first_row(node: Window, gate: Gate) -> NDArray[Any]:
    """Call the function on the first frame and its neighbours, and return its output, which has one row.

    They are read on one thread. For 4K, a decoder that is set up for a viewer takes hundreds of megabytes.
    """
    ((rows, padded_rows),) = node.batching.spans(np.zeros(1, np.int64))
    batch = np.stack(list(each_frame(node.operands[0], padded_rows, threads=1)))
    with gate.passed():
        return _checked_output(node, batch, rows, padded_rows)


def _call(node: Window, batch: NDArray[Any], rows: Ints, padded_rows: Ints) -> NDArray[Any]:
    """Call a function that may keep a state. Its output is copied, since it may reuse that memory."""
    output = _checked_output(node, batch, rows, padded_rows)
    return output if _is_the_batch(output, batch) else output.copy()


def _call_stateless(node: Window, batch: NDArray[Any], rows: Ints, padded_rows: Ints) -> NDArray[Any]:
    """Call a function that keeps no state. Its next call leaves the output alone, so that needs no copy.

    The output may be an array that the function refers to, so it is made read-only, and whoever wants to
    change it makes a copy. A part of a larger array is copied now, or it would keep all of that in memory.
    """
    output = _checked_output(node, batch, rows, padded_rows)
    if _is_the_batch(output, batch):
        return output
    fills_its_memory = getattr(output.base, "nbytes", None) == output.nbytes
    return read_only(output) if fills_its_memory else output.copy()


class _WatchedCall:
    """`_call_stateless` for a function that could change its data unseen, at some later frame.

    Rows of a lazy array may be in use by then and cannot be computed again, so a change is an error.
    """

    def __init__(self) -> None:
        self._variables: Variables | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _WatchedCall, ()  # each process has variables of its own

    def __call__(self, node: Window, batch: NDArray[Any], rows: Ints, padded_rows: Ints) -> NDArray[Any]:
        if self._variables is None:
            self._variables = Variables(Reach({"func": node.func}))
        before = self._variables.checksums(MOST_FLAG_BYTES)  # the user may change a setting between calls
        output = _call_stateless(node, batch, rows, padded_rows)
        after = self._variables.checksums(MOST_FLAG_BYTES)
        changed = sorted(name for name in before if after[name] != before[name])
        if changed:
            raise ValueError(CHANGED_IN_APPLY.format(", ".join(changed)))
        return output


def _is_the_batch(output: NDArray[Any], batch: NDArray[Any]) -> bool:
    """True if the function returned the memory of its whole batch, as after changing it in place."""
    return output.nbytes == batch.nbytes and output.flags.c_contiguous and np.may_share_memory(output, batch)


def _checked_output(node: Window, batch: NDArray[Any], rows: Ints, padded_rows: Ints) -> NDArray[Any]:
    """Call the function on a `batch`, and return its output for `rows`, checked against the node's shape.

    The batch holds the operand's `padded_rows`, which are `rows` with their neighbours.
    """
    batch_labels = labels(node.operands[0], padded_rows)
    neighbours_before, _ = node.batching.overlap
    # It is copied because the function may write to the labels that it gets.
    frames = batch_labels["frames"][neighbours_before : neighbours_before + len(rows)].copy()
    output = batching.call(node.func, batch, batch_labels, node.options, partial(frame_ranges, frames))
    is_trial = not node.shape
    expected = None if is_trial else OutputType(ragged=False, shape=node.row_shape, dtype=node.dtype.name)
    return outputs.one_array(output, frames, node.batching.overlap, expected)
