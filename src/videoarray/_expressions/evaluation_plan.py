"""Find who needs which rows of each node, and connect each of them to something that makes those rows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.columns import compact, token_of_rows, values_at
from videoarray._expressions.crops import lone_crops
from videoarray._expressions.nodes.base import Expression, Producer
from videoarray._expressions.nodes.operands import Constant, checked_for_undeclared_mask
from videoarray._expressions.nodes.operation import Operation
from videoarray._expressions.program import Program
from videoarray._expressions.requests import DueTimes, ReadSettings, RowRequest, RowsWithStatus, read_only
from videoarray._expressions.ring_planning import rings_for
from videoarray._expressions.rings import Consumer
from videoarray._expressions.rules import astype
from videoarray._expressions.stages import Value
from videoarray._expressions.traversal import distinct, has_streamed_node
from videoarray._model.index import Ints
from videoarray._planning.selecting import Numbers, as_array
from videoarray._runtime.limits import cores, limit

Chunk = tuple[Numbers, NDArray[Any]]  # some rising rows of a node, and their values

# By a node's token, the values that other tasks have computed: an array for a constant, or else its chunks.
Precomputed = Mapping[str, Any]


class EvaluationPlan:
    """Collects the demands on nodes, and then meets them from the results downwards.

    Rows are demanded in two ways: by a `Consumer`, which takes batches from a ring, or as a `Value` that a
    `Program` works with. To meet the demands on a node adds demands on its operands.
    """

    def __init__(self, roots: Sequence[Expression], settings: ReadSettings, precomputed: Precomputed) -> None:
        self._roots = roots
        self._settings = settings
        self._tile_threads = settings.threads
        if has_streamed_node(*roots):
            # Its kernel takes one frame after another, so later GOPs would only wait in memory. One decoder
            # works ahead instead, and half of the cores are left to that.
            self._settings = replace(settings, splits_runs=False)
            self._tile_threads = max(1, (settings.threads or limit("threads", cores())) // 2)
        self._precomputed = precomputed
        self._consumers: dict[str, list[Consumer]] = defaultdict(list)  # by the node's token
        self._values: dict[str, dict[Any, tuple[Program, Value]]] = defaultdict(dict)  # likewise
        crops = lone_crops(roots).items()
        self._crops = {token: crop for token, crop in crops if crop.video.token not in precomputed}

    def new_program(self, due: DueTimes) -> Program:
        return Program(due, self._tile_threads)

    def add_consumer(self, node: Expression, consumer: Consumer) -> None:
        """Have a consumer served with rows of a node.

        For a selection, its rows become those of the operand.
        """
        node, rows = node.without_selection(consumer.rows)
        consumer.rows = as_array(rows)
        self._consumers[node.token].append(consumer)

    def value_in(self, program: Program, node: Expression, rows: Numbers) -> Value:
        """The value that stands for these rows of a node in a program.

        The same demand gives the same value.
        """
        node, rows = node.without_selection(rows)
        rows = compact(rows) if node.has_rows else range(0)
        key = (id(program), token_of_rows(rows))
        _, value = self._values[node.token].setdefault(key, (program, Value(node, rows)))
        return value

    def batches_of(self, node: Expression, groups: Sequence[Ints], due: DueTimes) -> Iterator[RowsWithStatus]:
        """See `Evaluator`."""
        lengths = [len(group) for group in groups]
        edges = np.cumsum([0, *lengths])
        consumer = Consumer(np.concatenate(groups), np.repeat(due, lengths), edges)
        self.add_consumer(node, consumer)
        return (consumer.take(start, stop, writable=True) for start, stop in pairwise(edges.tolist()))

    def rows_of(self, node: Expression, rows: Ints, due: DueTimes) -> Iterator[RowsWithStatus]:
        """See `Evaluator`."""
        consumer = Consumer(rows, due)
        self.add_consumer(node, consumer)
        return (consumer.take(position, position + 1) for position in range(len(rows)))

    def connect(self) -> None:
        """Meet all demands. Each node comes after those that use it, so its demands are complete by then."""
        for node in reversed(distinct(*self._roots)):
            values = list(self._values.pop(node.token, {}).values())
            consumers = self._consumers.pop(node.token, [])
            is_made_for_each_use = _is_made_for_each_use(node, len(values), bool(consumers))
            for program, value in values:
                if isinstance(node, Constant):
                    array = checked_for_undeclared_mask(node, self._precomputed.get(node.token, node.values))
                    program.add_constant(value, array, node.status)
                elif isinstance(node, Operation) and is_made_for_each_use:
                    self._compute_in(program, value)
                else:  # the rows are made once, in a ring, and the program takes them from there
                    consumer = Consumer(as_array(value.rows), program.due)
                    program.add_input(value, consumer)
                    consumers.append(consumer)
            if consumers:
                self._serve_from_rings(node, consumers)

    def _compute_in(self, program: Program, value: Value) -> None:
        """Have a program compute an operation's value itself, from values of the operands."""
        value.inputs = [
            self.value_in(program, operand, value.rows) for operand in _inputs_of(value.operation)
        ]
        program.add_computed(value)

    def _serve_from_rings(self, node: Expression, consumers: list[Consumer]) -> None:
        for ring in rings_for(node, consumers, self._settings.run_hint):
            # The source gets no reference to the ring, so that both are freed as soon as they are done with.
            request = RowRequest(ring.rows, ring.due, ring.batch_edges, self._settings)
            ring.source = self._make_rows(node, request)

    def _make_rows(self, node: Expression, request: RowRequest) -> Iterator[RowsWithStatus]:
        if node.token in self._precomputed:
            chunks = [
                (rows, checked_for_undeclared_mask(node, array))
                for rows, array in self._precomputed[node.token]
            ]
            return _from_chunks(chunks, request.rows)
        if node.token in self._crops:
            return self._crops[node.token].make_rows(request)
        if isinstance(node, Producer):
            return node.make_rows(request, self)
        return self._from_new_program(node, request)

    def _from_new_program(self, operation: Expression, request: RowRequest) -> Iterator[RowsWithStatus]:
        """The rows of an operation, from a program that ends with it."""
        program = self.new_program(request.due)
        value = Value(operation, compact(request.rows))
        self._compute_in(program, value)
        return program.batches(value, request.edges_or_every(operation.batch_rows).tolist())


def _is_made_for_each_use(node: Expression, value_count: int, has_consumers: bool) -> bool:
    """True if the programs that need an operation should each compute it, and take it from no ring."""
    if not has_consumers:
        return value_count == 1 or node.is_cheap
    # A crop or a channel has a ring anyway. If its uses lag, they had better wait there than for frames.
    is_smaller_than_operand = any(node.row_bytes < operand.row_bytes for operand in node.operands)
    return node.is_cheap and not is_smaller_than_operand


def _inputs_of(operation: Operation) -> Sequence[Expression]:
    """The operands of an operation, except that a cast to floats skips an earlier widening."""
    if operation.function is astype and operation.dtype in (np.float32, np.float64):
        return [operation.operands[0].without_widening()]
    return operation.operands


def _from_chunks(chunks: Sequence[Chunk], rows: Ints) -> Iterator[RowsWithStatus]:
    """The `rows` out of rising chunks, with one batch for each run of them that lies in the same chunk."""
    first_rows = np.array([chunk_rows[0] for chunk_rows, _ in chunks])
    chunk_of_row = first_rows.searchsorted(rows, "right") - 1
    changes = np.flatnonzero(np.diff(chunk_of_row)) + 1
    for start, stop in pairwise([0, *changes.tolist(), len(rows)]):
        chunk_rows, array = chunks[chunk_of_row[start]]
        positions = compact(as_array(chunk_rows).searchsorted(rows[start:stop]))
        yield read_only(values_at(array, positions)), np.zeros(stop - start, np.uint8)
