"""The nodes for arrays that are no videos: a background, masks, or a gain for each frame."""

import hashlib
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.columns import compact, rising_runs, values_at
from videoarray._expressions.nodes.base import Evaluator, Expression, Fields, FingerprintContext, Producer
from videoarray._expressions.requests import ReadSettings, RowRequest, RowsWithStatus, read_only
from videoarray._expressions.traversal import rebuilt, walk
from videoarray._io.place import Place
from videoarray._model.identity import digest_of, token_of
from videoarray._model.index import Ints
from videoarray._planning.selecting import Numbers, as_array


class LazyRows(Protocol):
    """Rows that have yet to be computed, in blocks along the first axis."""

    @property
    def starts(self) -> Ints:
        """The rows at which computing can start without doing much of the work for earlier rows."""

    def batches(self, rows: Numbers, threads: int) -> Iterator[tuple[NDArray[Any], int]]:
        """Some rising rows in batches, each with the worst status of the frames that went into it."""

    def part(self, rows: Numbers) -> "LazyRows":
        """The same, with only what another process needs to compute these rows. It computes nothing."""


class Lazy(LazyRows, Protocol):
    """Values that have yet to be computed, such as those of a dask array."""

    @property
    def places(self) -> list[Place]:
        """The files that it reads, as far as they are known."""

    def read(self) -> tuple[NDArray[Any], int]:
        """All of it, and the worst status of the frames that went into it."""


class RowChecksums:
    """The CRC-32 of each row of an array that this process has read. It pickles as empty."""

    def __init__(self, length: int) -> None:
        self.values = np.zeros(length, np.uint32)
        self.is_known = np.zeros(length, bool)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowChecksums, (len(self.values),)

    def note(self, rows: Numbers, values: NDArray[Any]) -> None:
        """Take the checksums of some rows, with their masks if they have any."""
        if not values.dtype.isnative:  # equal values have equal checksums
            values = values.astype(values.dtype.newbyteorder("="))
        checksums = [zlib.crc32(np.ascontiguousarray(row)) for row in np.ma.filled(values, 0)]
        if np.ma.isMaskedArray(values):
            masks = map(np.ascontiguousarray, np.ma.getmaskarray(values))
            checksums = list(map(zlib.crc32, masks, checksums))
        self.values[as_array(rows)] = checksums
        self.is_known[as_array(rows)] = True


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Operand(Expression):
    """An array that is no video. Its rows have no labels, unless it is an `ArrayOrigin`."""

    values: Any  # an array or a `Lazy`; None in a task that gets them from other tasks
    status: int = 0  # the worst of the frames that they were computed from

    @property
    def is_lazy(self) -> bool:
        return hasattr(self.values, "part")

    @property
    def places(self) -> list[Place]:
        """The files that it is yet to be read from, as far as they are known."""
        places: list[Place] = self.values.places if self.is_lazy else []
        return places

    def relabelled(self, operands: tuple[Expression, ...], preferred: Sequence[Expression]) -> Expression:
        return self

    def fields_for_scheduler(self, is_precomputed: bool) -> Fields:
        return {"values": None} if is_precomputed else {}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Constant(Operand):
    """An operand that is the same for every row, such as a background."""

    stored_name = "Constant"
    has_rows = False

    def fingerprint(self, rows: Numbers, context: FingerprintContext) -> list[Any]:
        """A hash of its values. Lazy ones are left out unless the caller is willing to compute them."""
        if not self.is_lazy:
            return [context.hasher.of(self.values)]
        if not context.may_read:
            return []
        values, _status = self.values.read()
        return [context.hasher.of(values)]

    def fields_for_task(self, rows: Numbers, is_precomputed: bool) -> Fields:
        return self.fields_for_scheduler(is_precomputed)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RowOperand(Operand, Producer):
    """An operand with a row for each frame, such as masks or gains. Its `values` have time first."""

    stored_name = "Array"

    checksums: RowChecksums | None = None  # for a job, which then need not hash all the values first

    def make_rows(self, request: RowRequest, evaluator: Evaluator) -> Iterator[RowsWithStatus]:
        for run in rising_runs(request.rows):
            for values, status in self._checked_batches(run, request.settings):
                yield read_only(values), np.full(len(values), status, np.uint8)
                del values  # so that its memory can serve the next

    def checksums_of(self, rows: Numbers) -> NDArray[np.uint32]:
        """The checksums of some rising rows. Those that this process has not read yet are read now."""
        assert self.checksums
        rows = as_array(rows)
        unknown_rows = rows[~self.checksums.is_known[rows]]
        deque(self._checked_batches(compact(unknown_rows), ReadSettings()), maxlen=0)
        return self.checksums.values[rows]

    def _checked_batches(self, rows: Numbers, settings: ReadSettings) -> Iterator[tuple[NDArray[Any], int]]:
        """`_batches`, which must be as the node declares them, and whose checksums are noted."""
        if not len(rows):
            return
        start = 0
        for values, status in self._batches(rows, settings):
            values = checked_for_undeclared_mask(self, values)
            if self.checksums:
                self.checksums.note(rows[start : start + len(values)], values)
            start += len(values)
            yield values, status
            del values  # so that its memory can serve the next

    def _batches(self, rows: Numbers, settings: ReadSettings) -> Iterator[tuple[NDArray[Any], int]]:
        """Some rising rows in batches, each with the worst status of the frames that went into it."""
        if self.is_lazy:
            lazy: LazyRows = self.values
            return lazy.batches(rows, settings.threads if settings.reads_ahead else 1)
        starts = range(0, len(rows), self.batch_rows)
        return ((values_at(self.values, rows[i : i + self.batch_rows]), self.status) for i in starts)

    def fingerprint(self, rows: Numbers, context: FingerprintContext) -> list[Any]:
        """A hash of the values and masks of the rows. It does not depend on how many are read at a time."""
        if self.checksums or (self.is_lazy and not context.may_read):
            return []
        values_hash = hashlib.sha1(usedforsecurity=False)
        masks_hash = hashlib.sha1(usedforsecurity=False)
        for block, _ in self._batches(rows, ReadSettings()):
            values_hash.update(np.ascontiguousarray(np.ma.filled(block, 0)).tobytes())
            if self.masked:
                masks_hash.update(np.ma.getmaskarray(block).tobytes())
        return [digest_of(values_hash.hexdigest(), masks_hash.hexdigest())]

    def fields_for_task(self, rows: Numbers, is_precomputed: bool) -> Fields:
        return {"values": None if is_precomputed else self._values_for_task(rows)}

    def _values_for_task(self, rows: Numbers) -> Any:
        if self.is_lazy:
            return self.values.part(rows)
        return self._column_for_task(self.values, rows)

    @property
    def keyframes(self) -> Ints:
        """The rows at which reading can start without much of the work for earlier ones."""
        if not self.is_lazy:
            return np.arange(len(self))
        lazy: LazyRows = self.values
        return lazy.starts


def operand_node(values: Any, like: Any, token: str, time_axis: int | None) -> Operand:
    """The node for an array that is no video: a `Constant`, unless it has an axis of time.

    `like` is the array as the user gave it, and `values` is what the node keeps of it.
    """
    masked = isinstance(getattr(like, "_meta", like), np.ma.MaskedArray)
    fields = {"shape": like.shape, "dtype": like.dtype, "masked": masked, "values": values}
    if time_axis is None:
        return Constant(token=token_of("constant", token), **fields)
    return RowOperand(token=token_of("array", token, time_axis), axis=time_axis, **fields)


def operands_in(*roots: Expression) -> list[Operand]:
    """The nodes that are arrays but no videos."""
    return [node for node in walk(*roots) if isinstance(node, Operand)]


def has_lazy_rows(*roots: Expression) -> bool:
    """True if an operand has a row for each frame, and those rows have yet to be computed."""
    return any(node.is_lazy and node.has_rows for node in walk(*roots))


def resolved(expression: Expression, most_operand_bytes: int = 2**26) -> Expression:
    """The same expression with its lazy operands computed, but for larger ones that have a row a frame.

    An array that is taken for a video stays lazy, whatever its size.
    """
    lazy_operands = [node for node in operands_in(expression) if node.is_lazy and node.frames is None]
    if not lazy_operands:
        return expression
    computed: dict[str, Fields] = {}
    for operand in lazy_operands:
        is_too_large = operand.has_rows and len(operand) * operand.row_bytes > most_operand_bytes
        if not is_too_large and operand.token not in computed:
            values, status = operand.values.read()
            computed[operand.token] = {"values": values, "status": status}
    copies = rebuilt([expression], lambda node: computed.get(node.token, {}))
    return copies[expression]


def checked_for_undeclared_mask(node: Expression, values: NDArray[Any]) -> NDArray[Any]:
    """The values that were computed for a node, with no mask unless the node is declared to have one.

    The arrays for its results would have no room for a mask. So if values are masked after all, it raises.
    Likewise if an array that is taken for a video has other rows than it says, which would be cast or spread.
    """
    if node.frames is not None and isinstance(node, Operand):
        _check_is_as_declared(node, values)
    if node.masked or not np.ma.isMaskedArray(values):
        return values
    if np.ma.is_masked(values):
        raise TypeError(
            "a lazy array has masked values, but does not say so, and they would be taken for real ones. "
            "Wrap it in dask.array.ma.masked_array, or fill it with dask.array.ma.filled."
        )
    return np.asarray(values)


def _check_is_as_declared(node: Expression, values: NDArray[Any]) -> None:
    if values.shape[1:] != node.row_shape or not np.can_cast(values.dtype, node.dtype):
        raise ValueError(
            f"an array says that its rows are {node.row_shape} {node.dtype}, but they are {values.shape[1:]} "
            f"{values.dtype}. Tell map_blocks the dtype and the chunks that its function gives."
        )
