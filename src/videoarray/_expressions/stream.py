"""The one evaluator: given rows of an expression, it yields their frames in order.

It first goes from the result down to the videos, and notes which rows of each node are needed and when. A
chain of operations becomes one `Program`. A video, a function of the user's, and whatever is used at several
shifts become a `Ring` each. Then the rows are pulled through.
"""

import heapq
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.nodes import (
    Array,
    Constant,
    Expression,
    Operation,
    Read,
    Window,
    at,
    compact,
    distinct,
    is_lazy,
    resolved,
    times_of,
    token_of_rows,
    untaken,
)
from videoarray._expressions.parts import earliest_frames
from videoarray._expressions.program import Program
from videoarray._expressions.reductions import Fold, Partial, reduction_for
from videoarray._expressions.rings import Made, Ring, Status, Use, Visits, empty_rows, rings_for
from videoarray._expressions.rules import is_cheap
from videoarray._expressions.tiles import Value
from videoarray._model.index import Floats, Ints
from videoarray._model.status import GOOD
from videoarray._planning.runs import split
from videoarray._planning.selecting import Numbers, as_array
from videoarray._reading import arrays, inputs, policy
from videoarray._reading.iteration import read_runs
from videoarray._reading.single_frames import one_frame
from videoarray._runtime.threads import check_wanted

# By a node's token, its values: a constant, or chunks that each have some rising rows and their array.
Given = Mapping[str, Any]

BATCH_BYTES, MOST_BATCH_ROWS = 2**24, 32  # of the batches that a ring holds
MOST_STEPPED = 16  # frames that are read one by one for a single row, as a viewer's are


class RowBatch(NamedTuple):
    """Some rows of an expression. `pixels` has time first, and is the caller's own."""

    rows: Ints
    pixels: NDArray[Any]
    status: Status  # for each row, the worst of all frames that went into it
    frames: Ints
    times: Floats


def stream(
    expression: Expression,
    groups: Sequence[Numbers],
    *,
    threads: int = 0,
    ahead: bool = True,
    cut: bool = True,
    warn: bool = True,
    given: Given | None = None,
    visits: Visits | None = None,
) -> Generator[RowBatch, None, None]:
    """A batch for each group of rows, which may come in any order and with repeats.

    With one of `threads`, all is done in the caller's; 0 stands for all cores. Damage raises if that is its
    video's policy, and otherwise shows in the status, and with `warn` in a warning.
    Without `ahead`, nothing is decoded before it is asked for, so that memory follows one batch.
    Without `cut`, rising frames take one decoder, and so one seek.
    The starts of `visits` count the rows of all the groups, and each is the start of a group.
    """
    edges = np.cumsum([0, *map(len, groups)])
    if not edges[-1]:
        return
    expression = expression if given is not None else resolved(expression, 0)
    rows = np.concatenate([as_array(group) for group in groups])
    use = Use(rows, np.repeat(edges[:-1], np.diff(edges)), edges)
    plan = _Plan(threads, warn, given or {}, is_single=len(rows) == 1, ahead=ahead, cut=cut, visits=visits)
    plan.ask(expression, use)
    plan.build([expression])
    frames, times = as_array(at(expression.frames, rows)), times_of(expression, rows)
    for start, stop in pairwise(edges.tolist()):
        yield RowBatch(
            rows[start:stop], *use.take(start, stop, own=True), frames[start:stop], times[start:stop]
        )


def each_frame(
    expression: Expression, rows: Numbers, threads: int = 0, *, cut: bool = True
) -> Iterator[NDArray[Any]]:
    """The pixels of each row in turn. They must not be changed. The options are those of `stream`."""
    if not len(rows):
        return
    expression, use = resolved(expression, 0), Use(as_array(rows), np.arange(len(rows)))
    plan = _Plan(threads, True, {}, is_single=False, cut=cut)
    plan.ask(expression, use)
    plan.build([expression])
    for row in range(len(rows)):
        yield use.take(row, row + 1)[0][0]


def evaluate(
    wanted: Sequence[tuple[Expression | Fold, Numbers]], threads: int, given: Given, *, cut: bool = True
) -> tuple[list[NDArray[Any] | Partial], int]:
    """Several results from one reading, and the worst status of any frame.

    An expression gives its rows, with time first, and a fold its partial result over them. The rows of each
    must follow the order of their frames, unless it is the only one.
    """
    if len(wanted) == 1 and isinstance(node := wanted[0][0], Expression):
        (batch,) = stream(node, [wanted[0][1]], threads=threads, given=given, cut=cut)
        return [batch.pixels], int(batch.status.max())
    plan, roots = _Plan(threads, True, given, is_single=False, cut=cut), []
    programs: dict[Any, Program] = {}
    results: list[Any] = []
    for target, rows in wanted:
        roots.append(node := target.operand if isinstance(target, Fold) else target)
        when = compact(earliest_frames(node, rows))
        program = programs.setdefault(token_of_rows(when), Program(as_array(when), threads))
        value = plan.value(program, node, rows)
        if isinstance(target, Fold):
            results.append(program.fold(value, target, as_array(rows)))
        else:
            results.append(empty_rows(node, len(rows)))
            program.keep(value, results[-1])
    plan.build(roots)
    steps = heapq.merge(*(program.steps(at) for at, program in enumerate(programs.values())))
    ordered = list(programs.values())
    worst = max(int(ordered[at].run(start, stop).max()) for _, at, start, stop in steps)
    return results, worst


@dataclass
class _Plan:
    """Finds, from the results downwards, who needs which rows, and connects each to a source for them."""

    threads: int
    warn: bool
    given: Given
    is_single: bool  # one row is asked for, as by a viewer
    ahead: bool = True
    cut: bool = True
    visits: Visits | None = None
    _uses: dict[str, list[Use]] = field(default_factory=lambda: defaultdict(list))
    _values: dict[str, dict[Any, tuple[Program, Value]]] = field(default_factory=lambda: defaultdict(dict))

    def ask(self, node: Expression, use: Use) -> None:
        """Have `use` served with batches of a node."""
        node, rows = untaken(node, use.rows)
        use.rows = as_array(rows)
        self._uses[node.token].append(use)

    def value(self, program: Program, node: Expression, rows: Numbers) -> Value:
        """The value in `program` that stands for these rows of a node."""
        node, rows = untaken(node, rows)
        rows = range(0) if isinstance(node, Constant) else compact(rows)
        key = id(program), token_of_rows(rows)
        return self._values[node.token].setdefault(key, (program, Value(node, rows)))[1]

    def build(self, roots: Sequence[Expression]) -> None:
        for node in reversed(distinct(*roots)):
            values, uses = list(self._values.pop(node.token, {}).values()), self._uses.pop(node.token, [])
            if isinstance(node, Constant):
                for program, value in values:
                    constant = _as_declared(node, self.given.get(node.token, node.values))
                    program.constant(value, constant, node.status)
                continue
            if isinstance(node, Operation) and (is_cheap(node) or (len(values) == 1 and not uses)):
                for program, value in values:
                    self._compute(program, value, node)
            else:
                for program, value in values:
                    uses.append(use := Use(as_array(value.rows), program.when))
                    program.load(value, use)
            for ring in rings_for(node, uses, self.visits) if uses else ():
                ring.source = self._source(ring)

    def _compute(self, program: Program, value: Value, node: Expression) -> None:
        assert isinstance(node, Operation)
        value.reduction = reduction_for(node.function, node.operands[0], node.axes[0], node.keywords)
        value.inputs = [self.value(program, operand, value.rows) for operand in node.operands]
        program.compute(value)

    def _source(self, ring: Ring) -> Iterator[Made]:
        """What makes a ring's rows. It holds no reference to the ring, so both are freed at once."""
        node, order, edges = ring.node, ring.order, ring.edges
        if node.token in self.given:
            chunks = [(rows, _as_declared(node, values)) for rows, values in self.given[node.token]]
            return _from_chunks(chunks, order)
        if isinstance(node, Read):
            # A visit is a run of its own even if it follows on, so that it can have a core of its own.
            cuts = ring.when.searchsorted(self.visits.starts) if self.visits else ()
            return self._read(node, order, _runs(order, cuts), edges)
        if isinstance(node, Array):
            return _from_array(node, order)
        if isinstance(node, Window):
            spans = list(node.batching.spans(order))
            firsts = np.cumsum([0, *(len(own) for own, _ in spans)])[:-1]
            lengths = [len(padded) for _, padded in spans]
            rows = np.concatenate([padded for _, padded in spans])
            use = Use(rows, np.repeat(ring.when[firsts], lengths), np.cumsum([0, *lengths]))
            self.ask(node.operands[0], use)
            return _from_window(node, spans, use)
        program, value = Program(ring.when, self.threads), Value(node, compact(order))
        self._compute(program, value, node)
        if edges is None:
            edges = np.append(np.arange(0, len(order), batch_rows(node)), len(order))
        return program.batches(value, edges.tolist())

    def _read(self, node: Read, order: Ints, runs: list[Numbers], edges: Ints | None) -> Iterator[Made]:
        reader = node.reader
        is_stepped = self.is_single and len(order) <= MOST_STEPPED
        if is_stepped or (len(runs) == 1 and edges is not None and len(edges) == 2):
            for run in [range(frame, frame + 1) for frame in order.tolist()] if is_stepped else runs:
                damage: policy.Damage = {}
                with policy.gathered(reader.token, damage):
                    pixels = (
                        one_frame(reader, run[0])[None]
                        if is_stepped
                        else arrays.read(reader, run, (), self.threads)
                    )
                yield pixels, self._status(node, run, damage, order)
            return
        size = batch_rows(node) if node.boundaries is None else min(batch_rows(node), node.longest_chunk)
        size = size if edges is None else int(np.diff(edges).max())
        for batch in read_runs(
            reader, runs, size, threads=self.threads, ahead=self.ahead and self.threads != 1, cut=self.cut
        ):
            yield batch.pixels, self._status(node, batch.frames, batch.damage, order)
            del batch  # so that its memory can serve the next

    def _status(self, node: Read, frames: Numbers, damage: policy.Damage, wanted: Ints) -> Status:
        """The status of frames that were just read, under their video's error policy."""
        inputs.note(node.reader)
        check_wanted()
        if not damage:
            return np.zeros(len(frames), np.uint8)
        (policy.apply if self.warn else policy.check)(node.reader, damage, np.unique(wanted))
        return np.array([damage.get(frame, [GOOD])[0] for frame in as_array(frames).tolist()], np.uint8)


def batch_rows(node: Expression) -> int:
    return max(1, min(MOST_BATCH_ROWS, BATCH_BYTES // node.row_bytes))


def _runs(order: Ints, cuts: Any = ()) -> list[Numbers]:
    """The stretches in which the rows rise, also cut at some places."""
    edges = np.unique([0, *(np.flatnonzero(np.diff(order) <= 0) + 1), *cuts, len(order)]).tolist()
    return [compact(order[start:stop]) for start, stop in pairwise(edges)]


def _from_window(node: Window, spans: list[tuple[Ints, Ints]], use: Use) -> Iterator[Made]:
    start = 0
    for own, padded in spans:
        batch, status = use.take(start, start := start + len(padded), own=True)
        with node.gate.passed():
            made = [node.call(node, batch, own, padded)]
        del batch  # so that its memory can serve the next
        yield made.pop(), node.batching.worst(status)


def _from_array(node: Array, order: Ints) -> Iterator[Made]:
    blocks = node.values.edges if is_lazy(node) else np.arange(0, len(node), batch_rows(node))
    for run in _runs(order):
        for start, stop in pairwise(split(run, blocks).tolist()):
            values, status = node.read(run[start:stop])
            yield read_only(_as_declared(node, values)), np.full(len(values), status, np.uint8)


def _from_chunks(chunks: Sequence[tuple[Numbers, NDArray[Any]]], order: Ints) -> Iterator[Made]:
    firsts = np.array([rows[0] for rows, _ in chunks])
    owners = firsts.searchsorted(order, "right") - 1
    breaks = np.flatnonzero(np.diff(owners)) + 1
    for start, stop in pairwise([0, *breaks.tolist(), len(order)]):
        rows, values = chunks[owners[start]]
        places = compact(as_array(rows).searchsorted(order[start:stop]))
        yield read_only(at(values, places)), np.zeros(stop - start, np.uint8)


def _as_declared(node: Expression, values: NDArray[Any]) -> NDArray[Any]:
    """A lazy operand's values. The arrays for its results have no masks unless it has said that it has."""
    if node.masked or not np.ma.isMaskedArray(values):
        return values
    if np.ma.is_masked(values):
        raise TypeError(
            "a dask operand has masked values, but does not say so, and they would be taken for real ones. "
            "Wrap it in dask.array.ma.masked_array, or fill it with dask.array.ma.filled."
        )
    return np.asarray(values)


def read_only(values: NDArray[Any]) -> NDArray[Any]:
    """A view of values that others hold too, so that a ring copies them for a caller that may change them."""
    view = values.view()
    view.flags.writeable = False
    return view
