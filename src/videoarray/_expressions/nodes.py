"""An expression says how each row of an array is made from the frames of videos.

It is a graph of frozen values. A *row* is one item along the array's axis of time. Making an expression reads
nothing; `stream.py` evaluates it.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.batching import Batching, Labels
from videoarray._model.identity import token_of
from videoarray._model.index import Ints, pack_numbers, unpack_numbers
from videoarray._model.lazy import cached_property
from videoarray._planning.selecting import Numbers, as_array, picked
from videoarray._reading.frame_reader import Reader
from videoarray._reading.opened_video import Video
from videoarray._reading.reader_spec import ReaderSpec
from videoarray._runtime.gates import Gate

AxisMap = tuple[int | None, ...]
MOST_REACH = 1024  # frames that lie further apart are no neighbours, and are read apart


class Lazy(Protocol):
    """An operand that has yet to be computed, such as a dask array."""

    @property
    def edges(self) -> Ints:
        """Where its first axis is cut into blocks, each of which is computed at once."""

    def read(self, rows: Numbers | None = None) -> tuple[NDArray[Any], int]:
        """Some rising rows, or all of it, and the worst status of the frames that went into them."""

    def part(self, rows: Numbers) -> "Lazy":
        """The same, with only what another process needs to read these rows."""


class SparseColumn(NamedTuple):
    """The `values` for only some rising `rows`, in place of an array with one for every row."""

    rows: Ints
    values: NDArray[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        """Frame numbers and times pickle in a fraction of their bytes."""
        is_column = type(self.values) is np.ndarray and self.values.ndim == 1
        if not is_column or self.values.dtype not in (np.int64, np.float64):
            return SparseColumn, tuple(self)
        return _unpacked, (
            pack_numbers(self.rows),
            pack_numbers(self.values.view(np.int64)),
            self.values.dtype.str,
        )


def _unpacked(rows: bytes, values: bytes, dtype: str) -> SparseColumn:
    return SparseColumn(unpack_numbers(rows), unpack_numbers(values, dtype))


def at(column: Any, rows: Numbers) -> Any:
    """``column[rows]``, for a range, an array or a `SparseColumn`."""
    if isinstance(column, SparseColumn):
        return column.values[column.rows.searchsorted(as_array(rows))]
    return picked(column, rows)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Expression:
    """What all nodes have. Two with the same `token` have the same values."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    token: str
    operands: tuple["Expression", ...] = ()
    axis: int = 0  # of time
    masked: bool = False  # its values are masked arrays
    labelled_by: "Read | None" = None
    frames: Any = None  # for each row, the number of the frame that labels it
    times: Any = None  # for each row, if they are not those of its frame
    absent: Any = None  # for each row, True if a masked frame number chose it, so that it has no frame
    reach: tuple[int, int] = (0, 0)  # how many frames before and after its own go into a row

    def __len__(self) -> int:
        return self.shape[self.axis]

    def __bool__(self) -> bool:
        return True

    @property
    def origin(self) -> "Read":
        """The video whose frames label the rows."""
        assert self.labelled_by is not None
        return self.labelled_by

    @cached_property
    def row_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.axis], *self.shape[self.axis + 1 :])

    @cached_property
    def row_bytes(self) -> int:
        return max(1, math.prod(self.row_shape) * self.dtype.itemsize)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Read(Expression):
    """All the frames of a video."""

    spec: ReaderSpec
    owner: Any  # the `Video`, or a `VideoArray` that pickles in its place; None in a task
    name: tuple[str, str]  # the same for one video, whatever its options
    boundaries: Ints | None  # of its chunks

    @classmethod
    def of(cls, video: Video, boundaries: Ints | None = None, owner: Any = None) -> "Read":
        has_own_times = video.options.timestamps is not None
        return cls(
            shape=video.shape,
            dtype=video.dtype,
            token=token_of(video.reader.token, has_own_times and video.times.tobytes()),
            frames=range(len(video)),
            times=video.times,
            spec=ReaderSpec(video.reader, 0, len(video) - 1),
            owner=video if owner is None else owner,
            name=(video.name, token_of([stream.source.token for stream in video.streams])),
            boundaries=boundaries,
        )

    @property
    def origin(self) -> "Read":
        return self

    @property
    def reader(self) -> Reader:
        return self.spec.reader

    @property
    def chunk_boundaries(self) -> Ints:
        return self.video.chunk_boundaries("auto") if self.boundaries is None else self.boundaries

    @cached_property
    def safe_boundaries(self) -> Ints:
        """Those at which decoding can start."""
        return np.union1d(
            np.intersect1d(self.chunk_boundaries, self.reader.safe_keyframes), self.chunk_boundaries[0]
        )

    @cached_property
    def longest_chunk(self) -> int:
        return int(np.diff(self.chunk_boundaries).max())

    @cached_property
    def longest_gop(self) -> int:
        """Short GOPs count as the chunk that they make up."""
        return int(np.diff(self.safe_boundaries, append=self.chunk_boundaries[-1]).max())

    @property
    def video(self) -> Video:
        video: Video = getattr(self.owner, "_video", self.owner)
        return video


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Take(Expression):
    """Some `rows` of its operand, in any order."""

    rows: Any


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Array(Expression):
    """An operand with a row for each frame, such as masks or gains. Its `values` have time first."""

    values: Any  # an array, a `SparseColumn` or a `Lazy`
    status: int = 0

    def read(self, rows: Numbers) -> tuple[NDArray[Any], int]:
        """Some rising rows, and the worst status of the frames that went into them."""
        return self.values.read(rows) if is_lazy(self) else (at(self.values, rows), self.status)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Constant(Expression):
    """An operand that is the same for every row, such as a background."""

    values: Any  # an array or a `Lazy`
    status: int = 0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Operation(Expression):
    """``function(*arguments, **keywords)``, with the operands at the `places` among the arguments.

    For each axis of each operand, `axes` has the result's axis along which the function works slice by slice,
    or None if it needs all of that axis.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]
    places: tuple[int, ...]
    axes: tuple[AxisMap, ...]

    def bound(self, values: Iterable[Any]) -> list[Any]:
        """The arguments, with these values for the operands."""
        arguments = list(self.arguments)
        for place, value in zip(self.places, values, strict=True):
            arguments[place] = value
        return arguments


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Window(Expression):
    """A function of the user's, on batches of its operand's rows with their neighbours.

    ``call(window, batch, rows, padded)`` gives the result for `rows`, from a `batch` of the rows `padded`.
    """

    func: Callable[..., Any]
    options: tuple[Any, ...]  # for `call`
    call: Callable[["Window", NDArray[Any], Ints, Ints], NDArray[Any]]
    batching: Batching
    gate: Gate = Gate()  # that each call passes  # noqa: RUF009


def is_lazy(node: Expression) -> bool:
    return isinstance(node, Array | Constant) and hasattr(node.values, "part")


def windows_in(*roots: Expression) -> list[Window]:
    """The nodes that call a function of the user's."""
    return [node for node in walk(*roots) if isinstance(node, Window)]


def may_keep_state(*roots: Expression) -> bool:
    """True if a function of the user's in these must be called by one thread at a time."""
    return any(node.gate.is_exclusive for node in windows_in(*roots))


def walk(*roots: Expression) -> list[Expression]:
    """Every node once, each after its operands. It does not recurse, so expressions may be of any depth."""
    found: dict[Expression, None] = {}
    stack = list(reversed(roots))
    while stack:
        if missing := [operand for operand in stack[-1].operands if operand not in found]:
            stack += reversed(missing)
        else:
            found[stack.pop()] = None
    return list(found)


def distinct(*roots: Expression) -> list[Expression]:
    """As `walk`, with one node for each token."""
    return list({node.token: node for node in walk(*roots)}.values())


def rebuilt(roots: Iterable[Expression], changes: Callable[[Any], dict[str, Any]]) -> dict[Expression, Any]:
    """A copy of each node, with the `changes` to its fields."""
    new: dict[Any, Any] = {}
    for node in walk(*roots):
        operands = tuple(new[operand] for operand in node.operands)
        new[node] = replace(node, operands=operands, labelled_by=new.get(node.labelled_by), **changes(node))
    return new


def resolved(expression: Expression, array_bytes: int = 2**26) -> Expression:
    """The same, with its lazy constants computed, and its lazy operands of at most `array_bytes`."""
    computed: dict[str, dict[str, Any]] = {}

    def changes(node: Any) -> dict[str, Any]:
        if not is_lazy(node) or (isinstance(node, Array) and len(node) * node.row_bytes > array_bytes):
            return {}
        if node.token not in computed:
            computed[node.token] = dict(zip(("values", "status"), node.values.read(), strict=True))
        return computed[node.token]

    if not any(map(is_lazy, walk(expression))):
        return expression
    root: Expression = rebuilt([expression], changes)[expression]
    return root


def labels(expression: Expression, rows: Numbers) -> Labels:
    """For each of the rows, the number, the time and the file of its frame. With no frame, -1 and NaN."""
    frames, times = as_array(at(expression.frames, rows)), times_of(expression, rows)
    sources = expression.origin.reader.locate_each(frames)[0]
    if expression.absent is not None:
        is_absent = at(expression.absent, rows)
        frames, times = np.where(is_absent, -1, frames), np.where(is_absent, np.nan, times)
    return {"frames": frames, "times": times, "source": sources}


def times_of(expression: Expression, rows: Numbers) -> Any:
    if expression.times is None:
        return at(expression.origin.times, at(expression.frames, rows))
    return at(expression.times, rows)


def take(expression: Expression, rows: Numbers, times: Any = None) -> Expression:
    """Some rows, which must be in range, in any order. They may get other `times`."""
    rows = compact(rows)
    if times is None and isinstance(rows, range) and rows == range(len(expression)):
        return expression
    if times is None and expression.times is not None and not isinstance(expression, Read):
        times = at(expression.times, rows)
    expression, rows = untaken(expression, rows)
    rows = compact(rows)
    axis, shape = expression.axis, expression.shape
    return Take(
        shape=(*shape[:axis], len(rows), *shape[axis + 1 :]),
        dtype=expression.dtype,
        token=token_of(expression.token, token_of_rows(rows), times is not None and times.tobytes()),
        operands=(expression,),
        axis=axis,
        masked=expression.masked,
        labelled_by=expression.origin,
        frames=at(expression.frames, rows),
        times=times,
        absent=None if expression.absent is None else at(expression.absent, rows),
        reach=expression.reach,
        rows=rows,
    )


def untaken(node: Expression, rows: Numbers) -> tuple[Expression, Numbers]:
    """The node under any selection, and which of its rows these are."""
    return (node.operands[0], at(node.rows, rows)) if isinstance(node, Take) else (node, rows)


def joint_labels(operands: Iterable[Expression]) -> dict[str, Any]:
    """The fields that label a result of these operands.

    Of several videos, the first operand's counts. Within that, a row has the number of its latest frame.
    """
    timed = [node for node in operands if node.frames is not None]
    origin = timed[0].origin
    own = [node for node in timed if node.origin.name == origin.name]
    frames, before, after = own[0].frames, 0, 0
    for node in own[1:]:
        frames = _latest(frames, node.frames)
    for node in own:
        lag = int(max(frames[0] - node.frames[0], frames[-1] - node.frames[-1])) if len(frames) else 0
        if lag <= MOST_REACH:
            before, after = max(before, node.reach[0] + lag), max(after, node.reach[1] - lag)
    times = None
    for node in reversed(own):
        if node.times is not None and not isinstance(node, Read):
            is_its = as_array(node.frames) == as_array(frames)
            times = np.where(is_its, node.times, at(origin.times, frames) if times is None else times)
    absent = None
    if all(node.absent is not None for node in own):
        absent = np.logical_and.reduce([node.absent for node in own])
    return {
        "labelled_by": origin,
        "frames": frames,
        "times": times,
        "absent": absent,
        "reach": (before, after),
    }


def window(operand: Expression, batching: Batching, token: str, **fields: Any) -> Window:
    """A `Window` on an operand that has time first."""
    shared, frames = joint_labels([operand]), operand.frames
    step = max(1, abs(int(frames[1] - frames[0]))) if len(frames) > 1 else 1
    step = step if step <= MOST_REACH else 1
    shared["reach"] = tuple(
        own + step * more for own, more in zip(operand.reach, batching.overlap, strict=True)
    )
    token = token_of(operand.token, token, batching)
    return Window(token=token, operands=(operand,), batching=batching, **shared, **fields)


def _latest(first: Numbers, second: Numbers) -> Numbers:
    if isinstance(first, range) and isinstance(second, range) and first.step == second.step:
        return max(first, second, key=lambda frames: frames.start)
    return first if first is second else compact(np.maximum(as_array(first), as_array(second)))


def compact(rows: Numbers) -> Numbers:
    """The same rows, as a range if they are evenly spaced."""
    if len(rows) < 2:
        return range(int(rows[0]), int(rows[0]) + 1) if len(rows) else range(0)
    step = int(rows[1] - rows[0])
    if step and (isinstance(rows, range) or (np.diff(rows) == step).all()):
        return range(int(rows[0]), int(rows[-1]) + (1 if step > 0 else -1), step)
    return rows


def token_of_rows(rows: Numbers) -> Any:
    return rows if isinstance(rows, range) else token_of(rows.astype("<i8").tobytes())
