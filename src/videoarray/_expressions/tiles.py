"""Run a chain of operations on a tile at a time, so that its temporaries stay in the cache.

Note [Tiles]
    A large frame is cut along its first axis, which is usually its height. Small frames are put together
    along time instead. Operations that work slice by slice along that axis form a *stage*: all of them run on
    one tile before the next is begun, in buffers that every tile uses again. A reduction along that axis
    merges the partial results of the tiles. Any other operation runs on the whole frame, between two stages.

    The tiles depend on the shapes alone, and their partial results are merged in order. So no result depends
    on the number of threads.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.nodes import Constant, Expression, Operation
from videoarray._expressions.reductions import Partial, Reduction
from videoarray._expressions.rules import VIEWS, astype
from videoarray._model.index import Ints
from videoarray._planning.selecting import Numbers
from videoarray._runtime.buffers import BUFFERS
from videoarray._runtime.look_ahead import map_in_order

TILE_ELEMENTS = 2**19  # of doubles. Smaller tiles cost more in Python than they gain in the cache.
MOST_STEP_ROWS = 64  # of tiny frames
Arrays = dict["Value", Any]


@dataclass(eq=False)
class Value:
    """Some rows of a node within a program."""

    node: Expression
    rows: Numbers
    inputs: Sequence["Value"] = ()
    reduction: Reduction | None = None
    split: int | None = None  # the axis along which it is cut into tiles
    stage: "Stage | None" = None  # if it is made a tile at a time
    level: int = 0  # the stages of lower levels must end before all of it is there
    is_kept: bool = False  # its tiles are put together, since something needs all of it
    buffer: int | None = None  # which of its stage's

    def shape(self, rows: int) -> tuple[int, ...]:
        shape, axis = self.node.shape, self.node.axis
        return shape if isinstance(self.node, Constant) else (*shape[:axis], rows, *shape[axis + 1 :])

    def computed(self, inputs: list[Any], out: NDArray[Any] | None = None) -> Any:
        """The operation's result for tiles or whole frames of its inputs: `out`, if that is given."""
        node = self.node
        assert isinstance(node, Operation)
        if reduction := self.reduction:
            result = reduction.result(reduction.of(inputs[0]), node.dtype)
            result = result if node.keywords.get("keepdims") else result.squeeze(reduction.axes)
        elif out is None or not has_out(node):
            result = node.function(*node.bound(inputs), **node.keywords)
        elif node.function is astype:
            result = inputs[0]
        else:
            return node.function(*node.bound(inputs), **node.keywords, out=out)
        if out is None:
            return result
        np.copyto(out, result, casting="unsafe")
        return out


@dataclass(eq=False)
class Folding:
    """A fold under way: the `value` that is added to its `total`, and the numbers of that value's rows."""

    value: Value
    reduction: Reduction
    rows: Ints
    total: Partial


@dataclass(eq=False)
class Stage:
    """Values that are made together, tile by tile along axes that have one `length`."""

    length: int
    values: list[Value] = field(default_factory=list)
    folds: list[Folding] = field(default_factory=list)
    _sliced: dict[tuple[Value, int], Value] = field(default_factory=dict)  # the tiles of whole inputs
    _layouts: list[tuple[list[int], np.dtype[Any]]] = field(default_factory=list)  # of the buffers
    _buffers: dict[int, list[NDArray[Any]]] = field(default_factory=dict)  # by thread
    _width: int = 1  # of a tile

    @property
    def inputs(self) -> list[Value]:
        """The values of which it needs all."""
        own = {*self.values, *self._sliced.values()}
        return [found for value in own for found in value.inputs if found not in own]

    def tile_of(self, value: Value, axis: int | None) -> Value:
        """What stands in this stage for a value that is cut along `axis`, or not at all."""
        if value.stage is self and axis == value.split:
            return value
        value.is_kept = True
        if axis is None:
            return value
        return self._sliced.setdefault((value, axis), Value(value.node, value.rows, [value], split=axis))

    def assign_buffers(self, rows: int) -> None:
        """Choose the width of the tiles, and let each value take the buffer of one that is done with."""
        tiled = [*(value for value in self.values if value.stage), *self._sliced.values()]
        largest = max(1, *(math.prod(value.shape(rows)) for value in tiled))
        arrays: list[Any] = [
            *(value.node for value in tiled),
            *(own for fold in self.folds for own in fold.total.arrays),
        ]
        elements = TILE_ELEMENTS * (1 if any(own.dtype.itemsize > 4 for own in arrays) else 2)
        self._width = max(1, min(self.length, elements * self.length // largest))
        last = {own: at for at, value in enumerate(self.values) for own in value.inputs}
        last |= {folding.value: len(self.values) for folding in self.folds}
        in_use: dict[Value, set[int]] = {}  # the buffers that each value may be a view of
        for at, value in enumerate(self.values):
            viewed = set().union(*(in_use.get(own, ()) for own in value.inputs))
            in_use = {own: buffers for own, buffers in in_use.items() if last.get(own, at) > at}
            if not has_out(value.node):
                in_use[value] = viewed
            elif not value.is_kept and value.split is not None:
                layout = list(value.shape(rows)), value.node.dtype
                layout[0][value.split] = self._width
                taken = set().union(*in_use.values())
                free = (i for i, own in enumerate(self._layouts) if own == layout and i not in taken)
                value.buffer = next(free, len(self._layouts))
                self._layouts[value.buffer : value.buffer + 1] = [layout]
                in_use[value] = {value.buffer}

    def run(self, wholes: Arrays, outs: Arrays, rows: slice, threads: int) -> None:
        """Add its results for some rows to `wholes`. Those that are among `outs` are made there."""
        count, some = rows.stop - rows.start, next(iter(self._sliced.values()))
        for value in self.values:
            if value.stage and value.is_kept:
                wholes[value] = (
                    outs[value] if value in outs else BUFFERS.empty(value.shape(count), value.node.dtype)
                )
        length = some.shape(count)[some.split or 0]
        tiles = [(start, min(length, start + self._width)) for start in range(0, length, self._width)]
        threads = min(threads, len(tiles))

        def run_share(thread: int) -> list[dict[Any, Partial]]:
            if thread not in self._buffers:
                self._buffers[thread] = [np.empty(*layout) for layout in self._layouts]
            own = tiles[thread * len(tiles) // threads : (thread + 1) * len(tiles) // threads]
            return [
                self._run_tile(wholes, rows, *tile, self._buffers[thread], len(tiles) > 1) for tile in own
            ]

        partials = [found for share in map_in_order(run_share, range(threads), threads) for found in share]
        for value in self.values:
            if not value.stage and (reduction := value.reduction):
                total = reduction.merged([found[value] for found in partials])
                wholes[value] = reduction.result(total, value.node.dtype).reshape(value.shape(count))
        for folding in self.folds:
            if folding.value.split not in folding.reduction.axes:
                folding.total.count += partials[0][folding].count
                continue
            for found in partials:
                folding.reduction.add(folding.total, found[folding])

    def _run_tile(
        self,
        wholes: Arrays,
        rows: slice,
        start: int,
        stop: int,
        buffers: list[NDArray[Any]],
        has_others: bool,
    ) -> dict[Any, Partial]:
        """Gives the partial results that are to be merged with those of the other tiles."""
        tiles = {tile: wholes[whole][_key(axis, start, stop)] for (whole, axis), tile in self._sliced.items()}
        partials: dict[Any, Partial] = {}
        for value in self.values:
            inputs, split = (
                [tiles[own] if own in tiles else wholes[own] for own in value.inputs],
                value.split or 0,
            )
            if not value.stage and value.reduction:
                partials[value] = value.reduction.of(inputs[0])
            elif value.buffer is not None:
                tiles[value] = value.computed(inputs, buffers[value.buffer][_key(split, 0, stop - start)])
            else:
                tiles[value] = value.computed(
                    inputs, wholes[value][_key(split, start, stop)] if value.is_kept else None
                )
            if value in partials:  # it may be a view of a buffer that the next value takes
                partials[value] = partials[value].copy()
        for folding in self.folds:
            part, split = (
                folding.reduction.of(tiles[folding.value], folding.rows[rows]),
                folding.value.split or 0,
            )
            if split in folding.reduction.axes:
                partials[folding] = part.copy() if has_others else part
            else:
                folding.reduction.add(folding.total[_key(split, start, stop)], part)
                partials[folding] = Partial(part.count, [])
        return partials


def step_rows(values: Sequence[Value]) -> int:
    """How many rows make one step: one large frame, or as many small ones as fit in a tile."""
    return max(1, min(MOST_STEP_ROWS, TILE_ELEMENTS // _largest_row(values)))


def arranged(
    loaded: Sequence[Value], computed: Sequence[Value], folds: Sequence[Folding]
) -> list[Value | Stage]:
    """The order of work: stages, and the operations between them. `computed` has operands first."""
    rows, largest = step_rows([*loaded, *computed]), _largest_row([*loaded, *computed])
    stages: dict[tuple[int, int], Stage] = {}  # by level and length
    between: dict[int, list[Value]] = defaultdict(list)

    def earliest(inputs: Sequence[Value], axes: Sequence[int | None]) -> tuple[int, Stage]:
        """The first stage that can have tiles of these values along these axes, and its level."""
        pairs = list(zip(inputs, axes, strict=True))
        level = max(own.level - (own.stage is not None and axis == own.split) for own, axis in pairs)
        length = next(own.shape(rows)[axis] for own, axis in pairs if axis is not None)
        return level, stages.setdefault((level, length), Stage(length))

    for value in loaded:
        value.split = _split_of(value.node, largest)
    for value in computed:
        if found := _tiling(value, rows):
            value.split, axes = found
            level, stage = earliest(value.inputs, axes)
            value.inputs = list(map(stage.tile_of, value.inputs, axes))
            value.level, value.stage = level + 1, None if value.split is None else stage
            stage.values.append(value)
        else:
            value.level = max(own.level for own in value.inputs)
            between[value.level].append(value)
            for own in value.inputs:
                own.is_kept = True
        if not value.stage:
            value.split = _split_of(value.node, largest)
    for folding in folds:
        axis = folding.value.node.axis if folding.value.split is None else folding.value.split
        stage = earliest([folding.value], [axis])[1]
        folding.value = stage.tile_of(folding.value, axis)
        stage.folds.append(folding)
    order: dict[int, list[Value | Stage]] = defaultdict(
        list, {level: [*own] for level, own in between.items()}
    )
    for (level, _), stage in stages.items():
        stage.assign_buffers(rows)
        order[level].append(stage)
    return [work for level in sorted(order) for work in order[level]]


def has_out(node: Expression) -> bool:
    """True for an operation that can put its result into a buffer."""
    function = getattr(node, "function", None)
    return function is astype or (isinstance(function, np.ufunc) and not function.signature)


def _largest_row(values: Sequence[Value]) -> int:
    return max(1, *(math.prod(value.node.row_shape) for value in values))


def _split_of(node: Expression, largest: int) -> int | None:
    """The axis along which to cut a whole value into tiles, if that is worth it."""
    if node.masked or node.dtype.hasobject or 0 in node.row_shape:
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
    if node.masked or node.dtype.hasobject or (node.function in VIEWS and not value.inputs[0].stage):
        return None
    # Elementwise axes are aligned from the end, where a constant that was widened may have gained one.
    every = tuple(range(len(node.shape)))
    maps = [every[len(every) - len(own.node.shape) :] for own in value.inputs] if has_out(node) else node.axes
    pairs = list(zip(value.inputs, maps, strict=True))
    for own, axes in sorted(pairs, key=lambda pair: not pair[0].stage):
        if own.split is not None and (split := axes[own.split]) is not None:
            length = value.shape(rows)[split]
            found = [(own.shape(rows), axes.index(split) if split in axes else None) for own, axes in pairs]
            return split, [
                axis if axis is not None and shape[axis] == length else None for shape, axis in found
            ]
        if own.split is not None and value.reduction:
            return None, [own.split]
    return None


@lru_cache(maxsize=4096)
def _key(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    """The key that takes a stretch along one axis."""
    return (*[slice(None)] * axis, slice(start, stop))
