"""The nodes for arrays that are no videos: a background, masks, or a gain for each frame."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from videoarray._code.hashing import BLOCK_BYTES
from videoarray._expressions.columns import rising_runs, values_at
from videoarray._expressions.nodes.base import Evaluator, Expression, Fields, FingerprintContext, Producer
from videoarray._expressions.requests import RowRequest, RowsWithStatus, read_only
from videoarray._expressions.traversal import rebuilt, walk
from videoarray._model.identity import digest_of, token_of
from videoarray._model.index import Ints
from videoarray._planning.runs import split
from videoarray._planning.selecting import Numbers


class Lazy(Protocol):
    """Values that have yet to be computed, such as those of a dask array."""

    @property
    def edges(self) -> Ints:
        """Where its first axis is cut into blocks, each of which is computed at once."""

    def read(self, rows: Numbers | None = None) -> tuple[NDArray[Any], int]:
        """Some rising rows, or all of it, and the worst status of the frames that went into them."""

    def part(self, rows: Numbers) -> "Lazy":
        """The same, with only what another process needs to read these rows."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Operand(Expression):
    """An array that is no video. Its rows have no labels."""

    values: Any  # an array or a `Lazy`; None in a task that gets them from other tasks
    status: int = 0  # the worst of the frames that they were computed from

    @property
    def is_lazy(self) -> bool:
        return hasattr(self.values, "part")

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

    def read(self, rows: Numbers) -> tuple[NDArray[Any], int]:
        """Some rising rows, and the worst status of the frames that went into them."""
        if self.is_lazy:
            lazy: Lazy = self.values
            return lazy.read(rows)
        return values_at(self.values, rows), self.status

    def make_rows(self, request: RowRequest, evaluator: Evaluator) -> Iterator[RowsWithStatus]:
        return self._blocks(request.rows)

    def _blocks(self, rows: Ints) -> Iterator[RowsWithStatus]:
        """The rows in batches, each of which lies within one block of a lazy array."""
        block_edges = self.values.edges if self.is_lazy else np.arange(0, len(self), self.batch_rows)
        for run in rising_runs(rows):
            for start, stop in pairwise(split(run, block_edges).tolist()):
                values, status = self.read(run[start:stop])
                yield (
                    read_only(checked_for_undeclared_mask(self, values)),
                    np.full(len(values), status, np.uint8),
                )

    def fingerprint(self, rows: Numbers, context: FingerprintContext) -> list[Any]:
        """A hash of the values and masks of the rows. It does not depend on how many are read at a time."""
        if self.is_lazy and not context.may_read:
            return []
        step = max(1, BLOCK_BYTES // self.row_bytes)
        if self.is_lazy:  # a block that is read in parts would be computed for each
            step = max([step, *np.diff(self.values.edges).tolist()])
        values_hash = hashlib.sha1(usedforsecurity=False)
        masks_hash = hashlib.sha1(usedforsecurity=False)
        for start in range(0, len(rows), step):
            block, _ = self.read(rows[start : start + step])
            values_hash.update(np.ascontiguousarray(np.ma.filled(block, 0)).tobytes())
            if self.masked:
                masks_hash.update(np.ma.getmaskarray(block).tobytes())
        return [digest_of(values_hash.hexdigest(), masks_hash.hexdigest())]

    def fields_for_task(self, rows: Numbers, is_precomputed: bool) -> Fields:
        if is_precomputed:
            return {"values": None}
        if self.is_lazy:
            return {"values": self.values.part(rows)}
        return {"values": self._column_for_task(self.values, rows)}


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
    """The same expression with its lazy operands computed, but for larger ones that have a row a frame."""
    lazy_operands = [operand for operand in operands_in(expression) if operand.is_lazy]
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
    """
    if node.masked or not np.ma.isMaskedArray(values):
        return values
    if np.ma.is_masked(values):
        raise TypeError(
            "a dask operand has masked values, but does not say so, and they would be taken for real ones. "
            "Wrap it in dask.array.ma.masked_array, or fill it with dask.array.ma.filled."
        )
    return np.asarray(values)
