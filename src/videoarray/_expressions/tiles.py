"""Run a chain of operations on a tile at a time, so that its temporaries stay in the cache.

Note [Tiles]
    A `Program` goes through its rows in steps: one large frame, or as many small ones as make a tile. A large
    frame is cut along its first axis, which is usually its height. Operations that work slice by slice along
    that axis form a *stage*: all of them run on one tile before the next is begun, in buffers that every tile
    uses again. A reduction along that axis merges the partial results of the tiles. Any other operation runs
    on the whole frame, between two stages.

    The tiles depend on the shapes alone, so results never depend on the number of threads.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.nodes import Constant, Expression, Operation
from videoarray._expressions.reductions import SHORT_AXIS, Fold, Partial, Reduction, reduction_for
from videoarray._expressions.rings import Made, Status, Times, Use, empty_rows
from videoarray._expressions.rules import VIEWS, astype
from videoarray._model.index import Ints
from videoarray._planning.selecting import Frames
from videoarray._runtime.buffers import BUFFERS

TILE_ELEMENTS = 2**17
MOST_STEP_ROWS = 256
Wholes = dict["Value", Any]  # the arrays of one step


@dataclass(eq=False)
class Value:
    """Some rows of a node within a program."""

    node: Expression
    rows: Frames
    inputs: Sequence["Value"] = ()
    reduction: Reduction | None = None
    split: int | None = None  # the axis along which it is cut into tiles
    stage: "_Stage | None" = None  # if it is made a tile at a time
    level: int = 0  # of the program, from which on all of it is there
    is_kept: bool = False  # its tiles are put together, since something needs all of it
    buffer: int | None = None

    def shape(self, rows: int) -> tuple[int, ...]:
        shape, axis = self.node.shape, self.node.axis
        return shape if isinstance(self.node, Constant) else (*shape[:axis], rows, *shape[axis + 1 :])


@dataclass(eq=False)
class _Folding:
    """A fold on its way."""

    value: Value
    reduction: Reduction
    rows: Ints
    total: Partial


@dataclass(eq=False)
class _Stage:
    """Values that are made together, tile by tile along axes of one `length`."""

    level: int
    length: int
    values: list[Value] = field(default_factory=list)
    folds: list[_Folding] = field(default_factory=list)
    sliced: dict[tuple[Value, int], Value] = field(
        default_factory=dict
    )  # stand-ins for tiles of whole inputs
    buffers: list[NDArray[Any]] = field(default_factory=list)
    width: int = 1  # of a tile


class Program:
    """Operations on rows that go in step: see Note [Tiles]. Values are defined from the results downwards."""

    def __init__(self, when: Times, threads: int) -> None:
        self.when, self._threads = when, threads
        self._computed: list[Value] = []
        self._loads: dict[Value, Use] = {}
        self._constants: Wholes = {}
        self._status = 0  # of the constants
        self._outputs: list[tuple[Value, NDArray[Any]]] = []
        self._folds: list[_Folding] = []
        self._work: list[tuple[Value | _Stage, list[Value]]] = []  # each with what is not needed after it
        self._step_rows = 0

    def compute(self, value: Value, inputs: Sequence[Value], reduction: Reduction | None) -> None:
        value.inputs, value.reduction = inputs, reduction
        self._computed.append(value)

    def load(self, value: Value, use: Use) -> None:
        self._loads[value] = use

    def constant(self, value: Value, array: NDArray[Any], status: int) -> None:
        self._constants[value], self._status = array, max(self._status, status)

    def keep(self, value: Value, out: NDArray[Any]) -> None:
        """Have `run` put a value's rows into `out`, which has time first."""
        value.is_kept = True
        self._outputs.append((value, out))

    def fold(self, value: Value, fold: Fold, rows: Ints) -> Partial:
        """Have `run` add a value's rows to the partial result that this returns."""
        axes, shape = fold.reduction.axes, value.shape(len(rows))
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        total = fold.reduction.empty(kept, math.prod(shape) // math.prod(kept))
        self._folds.append(_Folding(value, fold.reduction, rows, total))
        return total

    def steps(self, name: int) -> Iterator[tuple[Any, int, int, int]]:
        """For each step, when it is due, the program's `name`, and the start and stop of its rows."""
        self._arrange()
        for start in range(0, len(self.when), self._step_rows):
            yield self.when[start], name, start, min(len(self.when), start + self._step_rows)

    def batches(self, value: Value, edges: Sequence[int]) -> Iterator[Made]:
        """The rows of one value, cut at the `edges`."""
        self.keep(value, np.empty(0))  # each batch has its own array
        self._arrange()
        for start, stop in pairwise(edges):
            self._outputs = [(value, empty_rows(value.node, stop - start))]
            firsts = range(start, stop, self._step_rows)
            status = [self.run(first, min(stop, first + self._step_rows), start) for first in firsts]
            yield self._outputs.pop()[1], np.concatenate(status)

    def run(self, start: int, stop: int, offset: int = 0) -> Status:
        """Do one step, and give the status of its rows. The outputs begin at the row `offset`."""
        wholes, status = dict(self._constants), np.full(stop - start, self._status, np.uint8)
        for value, use in self._loads.items():
            rows, own = use.take(start, stop)
            wholes[value] = _with_time_at(value.node.axis, rows)
            np.maximum(status, own, out=status)
        outs = [
            (v, _with_time_at(v.node.axis, out[start - offset : stop - offset])) for v, out in self._outputs
        ]
        targets = dict(outs)
        for work, done in self._work:
            if isinstance(work, _Stage):
                _run_stage(work, wholes, targets, start, stop)
            else:
                wholes[work] = _call(work, [wholes[value] for value in work.inputs], None)
            for value in done:
                del wholes[value]
        for value, out in outs:
            if wholes[value] is not out:
                out[...] = wholes[value]
        return status

    def _arrange(self) -> None:
        """Put each value into a stage or between two, and give it its buffer."""
        computed = self._computed[::-1]
        largest = max(math.prod(value.node.row_shape) for value in (*computed, *self._loads))
        self._step_rows = max(1, min(MOST_STEP_ROWS, TILE_ELEMENTS // max(1, largest)))
        stages: dict[tuple[int, int], _Stage] = {}

        def stage_for(inputs: list[tuple[Value, int | None]], length: int) -> tuple[_Stage, list[Value]]:
            """The earliest stage that can have tiles of these values along these axes, and those tiles."""
            level = max(v.level - (v.stage is not None and axis == v.split) for v, axis in inputs)
            stage = stages.setdefault((level, length), _Stage(level, length))
            tiles = []
            for value, axis in inputs:
                if value.stage is not stage or axis != value.split:
                    value.is_kept = True
                    if axis is not None:
                        tile = Value(value.node, value.rows, [value], split=axis)
                        value = stage.sliced.setdefault((value, axis), tile)
                tiles.append(value)
            return stage, tiles

        def length_of(value: Value, axis: int) -> int:
            return value.shape(self._step_rows)[axis]

        for value in self._loads:
            value.split = _split_of(value.node, largest)
        between: dict[int, list[Value]] = defaultdict(list)
        for value in computed:
            self._widen_constants(value)
            if found := _tiling(value, self._step_rows):
                split, axes = found
                first = next(
                    (v, axis) for v, axis in zip(value.inputs, axes, strict=True) if axis is not None
                )
                stage, value.inputs = stage_for(list(zip(value.inputs, axes, strict=True)), length_of(*first))
                stage.values.append(value)
                value.level, value.stage, value.split = (
                    stage.level + 1,
                    stage if split is not None else None,
                    split,
                )
            else:
                value.level = max(own.level for own in value.inputs)
                between[value.level].append(value)
                for own in value.inputs:
                    own.is_kept = True
            if value.stage is None:
                value.split = _split_of(value.node, largest)
        for folding in self._folds:
            value = folding.value
            axis = value.node.axis if value.split is None else value.split
            stage, (folding.value,) = stage_for([(value, axis)], length_of(value, axis))
            stage.folds.append(folding)
        order: list[Value | _Stage] = []
        for level in sorted({*between, *(level for level, _ in stages)}):
            order += [*between[level], *(stage for (own, _), stage in stages.items() if own == level)]
        last = {value: work for work in order for value in _whole_inputs(work)}
        outputs = {value for value, _ in self._outputs}
        self._work = [(work, []) for work in order]
        done = {id(work): values for work, values in self._work}
        for value, work in last.items():
            if value not in outputs:
                done[id(work)].append(value)
        for stage in stages.values():
            _assign_buffers(stage, self._step_rows)

    def _widen_constants(self, value: Value) -> None:
        """Repeat a constant such as one weight a channel along the width, which gives NumPy a long loop."""
        node = value.node
        assert isinstance(node, Operation)
        if not _has_out(node) or not 1 < node.shape[-1] <= SHORT_AXIS or node.axis >= len(node.shape) - 2:
            return
        value.inputs = list(value.inputs)
        for at, own in enumerate(value.inputs):
            if (
                own in self._constants
                and self._constants[own].size > 1
                and own.node.shape[-2:] != node.shape[-2:]
            ):
                wide = np.broadcast_to(self._constants[own], (*own.node.shape[:-2], *node.shape[-2:])).copy()
                stand_in = Constant(shape=wide.shape, dtype=wide.dtype, token="", values=None)
                value.inputs[at] = Value(stand_in, own.rows)
                self._constants[value.inputs[at]] = wide


def operands_of(node: Operation) -> tuple[Sequence[Expression], Reduction | None]:
    """What a program needs for an operation, and its way to reduce if the operation is a reduction."""
    found = len(node.operands) == 1 and reduction_for(
        node.function, node.operands[0], node.axes[0], node.keywords
    )
    return ([found[1]], found[0]) if found else (node.operands, None)


def _split_of(node: Expression, largest: int) -> int | None:
    """The axis along which to cut a whole value into tiles. Small frames make one tile along time."""
    if node.masked or node.dtype.hasobject:
        return None
    if largest <= TILE_ELEMENTS:
        return node.axis
    if math.prod(node.row_shape) <= TILE_ELEMENTS // 4:
        return None
    return next(axis for axis, size in enumerate(node.shape) if axis != node.axis and size > 1)


def _tiling(value: Value, rows: int) -> tuple[int | None, list[int | None]] | None:
    """The axis along which an operation's tiles go, and that of each input; None if it needs whole frames.

    A reduction along the axis of its input's tiles has no axis of its own.
    """
    node = value.node
    assert isinstance(node, Operation)
    if node.masked or node.dtype.hasobject or (node.function in VIEWS and value.inputs[0].stage is None):
        return None
    # A constant that was widened may have gained an axis in front.
    maps = [
        axes if len(axes) == len(own.node.shape) else tuple(range(len(node.shape)))[-len(own.node.shape) :]
        for own, axes in zip(value.inputs, node.axes, strict=True)
    ]
    for own, axes in sorted(zip(value.inputs, maps, strict=True), key=lambda pair: pair[0].stage is None):
        if own.split is None:
            continue
        if (split := axes[own.split]) is None:
            if value.reduction:
                return None, [own.split]
            continue
        length = value.shape(rows)[split]
        found = [axes.index(split) if split in axes else None for axes in maps]
        return split, [
            axis if axis is not None and own.shape(rows)[axis] == length else None
            for own, axis in zip(value.inputs, found, strict=True)
        ]
    return None


def _has_out(node: Operation) -> bool:
    return node.function is astype or (isinstance(node.function, np.ufunc) and not node.function.signature)


def _whole_inputs(work: Value | _Stage) -> list[Value]:
    if isinstance(work, Value):
        return list(work.inputs)
    own = {*work.values, *work.sliced.values()}
    return [v for value in own for v in value.inputs if v not in own]


def _assign_buffers(stage: _Stage, rows: int) -> None:
    """Choose the width of the tiles, and let each value take the buffer of one that is no longer needed."""
    tiled = [
        value for value in (*stage.values, *stage.sliced.values()) if value.stage or value not in stage.values
    ]
    largest = max(math.prod(value.shape(rows)) for value in tiled)
    stage.width = max(1, min(stage.length, TILE_ELEMENTS * stage.length // max(1, largest)))
    last = {own: at for at, value in enumerate(stage.values) for own in value.inputs}
    last |= {folding.value: len(stage.values) for folding in stage.folds}
    holds: dict[Value, set[int]] = {}  # the buffers that each value in use may be a view of
    for at, value in enumerate(stage.values):
        node = value.node
        assert isinstance(node, Operation)
        viewed = set().union(*(holds.get(own, ()) for own in value.inputs))
        for own in value.inputs:
            if last[own] == at:
                holds.pop(own, None)
        if not _has_out(node):
            holds[value] = viewed
        elif not value.is_kept and value.split is not None:
            shape = list(value.shape(rows))
            shape[value.split] = stage.width
            taken = set().union(*holds.values())
            alike = (
                i for i, b in enumerate(stage.buffers) if (list(b.shape), b.dtype) == (shape, node.dtype)
            )
            value.buffer = next((i for i in alike if i not in taken), len(stage.buffers))
            if value.buffer == len(stage.buffers):
                stage.buffers.append(np.empty(shape, node.dtype))
            holds[value] = {value.buffer}


def _run_stage(stage: _Stage, wholes: Wholes, targets: Wholes, start: int, stop: int) -> None:
    rows = stop - start
    some = next(iter(stage.sliced.values()))
    length = some.shape(rows)[some.split or 0]
    for value in stage.values:
        if value.stage and value.is_kept:
            wholes[value] = (
                targets[value] if value in targets else BUFFERS.empty(value.shape(rows), value.node.dtype)
            )
    partials: dict[Value, list[Partial]] = defaultdict(list)
    for first in range(0, length, stage.width):
        last = min(length, first + stage.width)
        tiles = {tile: wholes[whole][_key(axis, first, last)] for (whole, axis), tile in stage.sliced.items()}
        for value in stage.values:
            inputs = [tiles[own] if own in tiles else wholes[own] for own in value.inputs]
            if value.stage is None:
                assert value.reduction is not None
                part = value.reduction.of(inputs[0])
                partials[value].append(Partial(part.count, [array.copy() for array in part.arrays]))
                continue
            split = value.split or 0
            out = wholes[value][_key(split, first, last)] if value.is_kept else None
            out = out if value.buffer is None else stage.buffers[value.buffer][_key(split, 0, last - first)]
            tiles[value] = _call(value, inputs, out)
        for folding in stage.folds:
            reduction, total, split = folding.reduction, folding.total, folding.value.split or 0
            part = reduction.of(tiles[folding.value], folding.rows[start:stop])
            is_across = split in reduction.axes
            reduction.merge(total if is_across else total[_key(split, first, last)], part)
            total.count += part.count * (is_across or last == length)
    for value, parts in partials.items():
        assert value.reduction is not None
        total = value.reduction.merged(parts) if len(parts) > 1 else parts[0]
        wholes[value] = value.reduction.result(total, value.node.dtype).reshape(value.shape(rows))


@lru_cache(maxsize=4096)
def _key(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    """The key that takes a stretch along one axis."""
    return (*[slice(None)] * axis, slice(start, stop))


def _call(value: Value, inputs: list[Any], out: NDArray[Any] | None) -> Any:
    """An operation's result for a tile or a step: `out`, if that is given."""
    node = value.node
    assert isinstance(node, Operation)
    if reduction := value.reduction:
        result = reduction.result(reduction.of(inputs[0]), node.dtype)
        result = result if node.keywords.get("keepdims") else result.squeeze(reduction.axes)
    elif out is not None and node.function is astype:
        result = inputs[0]
    elif out is not None and _has_out(node):
        return node.function(*node.bound(inputs), **node.keywords, out=out)
    else:
        result = node.function(*node.bound(inputs), **node.keywords)
    if out is None:
        return result
    np.copyto(out, result, casting="unsafe")
    return out


def _with_time_at(axis: int, rows: NDArray[Any]) -> NDArray[Any]:
    return np.moveaxis(rows, 0, axis) if axis else rows
