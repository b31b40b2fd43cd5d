"""The node for a function of the user's, as in `apply` and `map_overlap`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.utils import funcname
from numpy.typing import NDArray

from videoarray._code.hashing import Hasher
from videoarray._expressions.batching import Batching
from videoarray._expressions.labels import MOST_REACH, joint_labels
from videoarray._expressions.nodes.base import Evaluator, Expression, Fields, FingerprintContext, Producer
from videoarray._expressions.requests import RowRequest, RowsWithStatus
from videoarray._expressions.traversal import walk
from videoarray._model.identity import token_of
from videoarray._model.index import Ints
from videoarray._planning.selecting import Numbers, as_array
from videoarray._runtime.gates import Gate


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Window(Producer):
    """A function of the user's, on batches of its operand's rows with their neighbours.

    ``call(window, batch, rows, padded_rows)`` calls `func` on a `batch`, which holds the operand's
    `padded_rows`, and gives the result for `rows`.
    """

    stored_name = "Window"
    is_costly = True

    func: Callable[..., Any]
    options: tuple[Any, ...]  # for `call`
    call: Callable[["Window", NDArray[Any], Ints, Ints], NDArray[Any]]
    batching: Batching
    gate: Gate = Gate()  # that each call passes  # noqa: RUF009

    def operand_rows(self, rows: Numbers) -> Numbers:
        return self.batching.needed(as_array(rows))

    def make_rows(self, request: RowRequest, evaluator: Evaluator) -> Iterator[RowsWithStatus]:
        spans = list(self.batching.spans(request.rows))
        batch_starts = np.cumsum([0, *(len(rows) for rows, _ in spans[:-1])])
        padded_groups = [padded_rows for _, padded_rows in spans]
        batches = evaluator.batches_of(self.operands[0], padded_groups, request.due[batch_starts])
        return self._outputs(spans, batches)

    def _outputs(
        self, spans: list[tuple[Ints, Ints]], batches: Iterator[RowsWithStatus]
    ) -> Iterator[RowsWithStatus]:
        """Call the function on each batch. While it waits, it holds no batch and no output in memory."""
        for rows, padded_rows in spans:
            yield self._output(rows, padded_rows, *next(batches))

    def _output(self, rows: Ints, padded_rows: Ints, batch: NDArray[Any], status: Any) -> RowsWithStatus:
        with self.gate.passed():
            output = self.call(self, batch, rows, padded_rows)
        return output, self.batching.worst(status)

    def fingerprint(self, rows: Numbers, context: FingerprintContext) -> list[Any]:
        return [self.batching.overlap, context.hasher.of(self.options)]

    def hash_functions(self, hasher: Hasher) -> None:
        hasher.add("the function in apply", self.func)

    def relabelled(self, operands: tuple[Expression, ...], preferred: Sequence[Expression]) -> Expression:
        return replace(self, operands=operands, **_labels(operands[0], self.batching.overlap))

    @property
    def dashboard_name(self) -> str:
        return f"apply_{funcname(self.func).strip('<>')}"


def window(operand: Expression, batching: Batching, token: str, **fields: Any) -> Window:
    """The node that calls a function of the user's on batches of an operand, which must have time first.

    `token` stands for the function and its options. `fields` are the node's `shape`, `dtype`, `func`,
    `options` and `call`. Each row keeps the labels of the operand's.
    """
    return Window(
        token=token_of(operand.token, token, batching),
        operands=(operand,),
        batching=batching,
        **_labels(operand, batching.overlap),
        **fields,
    )


def _labels(operand: Expression, overlap: tuple[int, int]) -> Fields:
    """The operand's labels, with a reach that also covers the neighbours of each row."""
    frames_per_row = 1
    if len(operand.frames) > 1:
        step = abs(int(operand.frames[1] - operand.frames[0]))
        if 1 < step <= MOST_REACH:
            frames_per_row = step
    frames_before, frames_after = operand.reach
    rows_before, rows_after = overlap
    reach = (frames_before + frames_per_row * rows_before, frames_after + frames_per_row * rows_after)
    return joint_labels([operand]) | {"reach": reach}


def windows_in(*roots: Expression) -> list[Window]:
    """The nodes that call a function of the user's."""
    return [node for node in walk(*roots) if isinstance(node, Window)]


def may_keep_state(*roots: Expression) -> bool:
    """True if a function of the user's in these expressions must be called by one thread at a time."""
    return any(node.gate.is_exclusive for node in windows_in(*roots))
