"""Sort a program's operations into stages that run a tile at a time, so that temporaries stay in the cache.

Note [Tiles]
    A large frame is cut into *tiles* along its first axis, which is usually its height. Small frames are put
    together along time instead. Operations that work slice by slice along that axis form a *stage*: all of
    them run on one tile before the next is begun, in buffers that every tile uses again. A reduction along
    that axis merges the partial results of the tiles, and so does a product that sums along it. Any other
    operation runs on the whole frame, between two stages. The *level* of a stage counts the stages that must
    run before it, one after another.

    The tiles depend on the shapes alone, and their partial results are merged in order. So no result depends
    on the number of threads.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.products import Product
from videoarray._expressions.rules import VIEWS, AxisMap
from videoarray._expressions.stages import RunningFold, Stage, Value

TILE_ELEMENTS = 2**19  # of doubles. Smaller tiles cost more in Python than they gain in the cache.
MOST_STEP_ROWS = 64  # of tiny frames
MOST_STEP_BYTES = 2**25  # of any value, for a fold that takes several large frames at once


class _Tiling(NamedTuple):
    """Along which axes an operation's result and its inputs are cut into tiles."""

    axis: int | None  # of the result; None for a reduction along the axis of its input's tiles
    input_axes: list[int | None]  # None for an input of which every tile needs all, as it broadcasts


def rows_per_step(values: Sequence[Value], folds: Sequence[RunningFold]) -> int:
    """How many rows a program does at once: one large frame, or as many small ones as fit in a tile.

    A fold or a product may ask for more, and gets as many as fit in `MOST_STEP_BYTES`.
    """
    rows_in_tile = min(MOST_STEP_ROWS, TILE_ELEMENTS // _largest_row(values))
    reductions = [fold.reduction for fold in folds]
    for value in values:
        if value.inputs and value.operation.product:
            reductions.append(value.operation.product)
    rows_asked_for = max((reduction.rows_at_once for reduction in reductions), default=1)
    rows_that_fit = MOST_STEP_BYTES // max(value.node.row_bytes for value in values)
    return max(1, rows_in_tile, min(rows_asked_for, rows_that_fit))


def order_of_work(
    inputs: Sequence[Value], computed: Sequence[Value], folds: Sequence[RunningFold]
) -> list[Value | Stage]:
    """What a program runs at each step, in order: stages, and between them operations on whole frames.

    `inputs` are the values that it takes from rings. In `computed`, each value comes after its operands.
    """
    sorter = _StageSorter([*inputs, *computed], folds)
    for value in inputs:
        sorter.add_input(value)
    for value in computed:
        sorter.add_computed(value)
    for fold in folds:
        sorter.add_fold(fold)
    return sorter.finish()


class _StageSorter:
    """Puts each value of a program into the earliest stage that can make it, or else between two stages."""

    def __init__(self, values: Sequence[Value], folds: Sequence[RunningFold]) -> None:
        self._step_rows = rows_per_step(values, folds)
        self._has_large_steps = self._step_rows * _largest_row(values) > TILE_ELEMENTS
        self._stages: dict[tuple[int, int, bool], Stage] = {}  # by level, length, and whether that is of time
        self._untiled: dict[int, list[Value]] = defaultdict(list)  # by the level before whose stages they run

    def add_input(self, value: Value) -> None:
        value.tile_axis = self._axis_to_cut(value.node)

    def add_computed(self, value: Value) -> None:
        tiling = self._tiling(value)
        if tiling:
            self._add_to_stage(value, tiling)
        else:
            self._add_between_stages(value)
        if not value.stage:  # it comes whole, as an input does, and those that use it may cut it anew
            value.tile_axis = self._axis_to_cut(value.node)

    def add_fold(self, fold: RunningFold) -> None:
        with_rows = [value for value in fold.inputs if value.node.has_rows]
        largest = max(with_rows, key=lambda value: math.prod(value.node.row_shape))
        axis = largest.node.axis if largest.tile_axis is None else largest.tile_axis
        tiling = _Tiling(axis, [axis])
        if isinstance(fold.reduction, Product):
            tiling = self._product_tiling(fold.reduction, fold.inputs, largest, axis)
        _, stage = self._earliest_stage(fold.inputs, tiling.input_axes)
        fold.inputs = list(map(stage.as_input, fold.inputs, tiling.input_axes))
        fold.tile_axis = None if tiling.axis in fold.reduction.axes else tiling.axis
        stage.folds.append(fold)

    def finish(self) -> list[Value | Stage]:
        """Set up the stages' buffers, and give all the work in order."""
        by_level: dict[int, list[Value | Stage]] = defaultdict(list)
        for level, values in self._untiled.items():
            by_level[level] += values
        for (level, *_), stage in self._stages.items():
            stage.choose_tile_width(self._step_rows, TILE_ELEMENTS)
            stage.assign_buffers(self._step_rows)
            by_level[level].append(stage)
        return [work for level in sorted(by_level) for work in by_level[level]]

    def _add_to_stage(self, value: Value, tiling: _Tiling) -> None:
        level, stage = self._earliest_stage(value.inputs, tiling.input_axes)
        stage.values.append(value)
        value.inputs = list(map(stage.as_input, value.inputs, tiling.input_axes))
        value.level = level + 1
        value.tile_axis = tiling.axis
        if tiling.axis is not None:
            value.stage = stage

    def _add_between_stages(self, value: Value) -> None:
        value.level = max(operand.level for operand in value.inputs)
        self._untiled[value.level].append(value)
        for operand in value.inputs:
            operand.is_needed_whole = True

    def _earliest_stage(self, values: Sequence[Value], axes: Sequence[int | None]) -> tuple[int, Stage]:
        """The first stage that can have tiles of these values along these axes, after its level."""
        levels, lengths = [], []
        cuts_time = False  # then the last step is shorter, which it is along no other axis
        for value, axis in zip(values, axes, strict=True):
            is_made_in_such_tiles = value.stage is not None and axis == value.tile_axis
            # Such tiles can be used in the stage that makes them. Anything else must first be there whole.
            levels.append(value.level - 1 if is_made_in_such_tiles else value.level)
            if axis is not None:
                lengths.append(self._length(value, axis))
                cuts_time |= value.node.has_rows and axis == value.node.axis
        level, length = max(levels), lengths[0]
        return level, self._stages.setdefault((level, length, cuts_time), Stage(length))

    def _axis_to_cut(self, node: Expression) -> int | None:
        """The axis along which to cut a whole value into tiles.

        None if that is not possible or not worth it.
        """
        if node.masked or node.dtype.hasobject or 0 in node.row_shape:
            return None
        if not self._has_large_steps:
            return node.axis
        row_elements = math.prod(node.row_shape)
        if row_elements == 1 or self._step_rows * row_elements <= TILE_ELEMENTS // 4:
            return None
        return next(axis for axis, size in enumerate(node.shape) if axis != node.axis and size > 1)

    def _tiling(self, value: Value) -> _Tiling | None:
        """How an operation can follow the tiles of one of its inputs. None if it needs whole frames."""
        operation = value.operation
        if operation.masked or operation.dtype.hasobject:
            return None
        if operation.function in VIEWS and not value.inputs[0].stage:  # a view of a whole array costs nothing
            return None
        axis_maps = _axis_maps(value)
        candidates = list(zip(value.inputs, axis_maps, strict=True))
        candidates.sort(key=lambda candidate: candidate[0].stage is None)  # first those that come in tiles
        for operand, axis_map in candidates:
            if operand.tile_axis is None:
                continue
            result_axis = axis_map[operand.tile_axis]
            if result_axis is not None:
                return _Tiling(result_axis, self._input_axes(value, axis_maps, result_axis))
            if operation.reduction:
                return _Tiling(None, [operand.tile_axis])
            if operation.product:
                return self._product_tiling(operation.product, value.inputs, operand, operand.tile_axis)
        return None

    def _product_tiling(self, product: Product, factors: Sequence[Value], cut: Value, axis: int) -> _Tiling:
        """How a product follows the tiles of the factor that is `cut` along an axis."""
        inputs, output = product.subscripts
        letter = inputs[factors.index(cut)][axis]
        length = self._length(cut, axis)
        input_axes: list[int | None] = []
        for factor, letters in zip(factors, inputs, strict=True):
            is_cut = letter in letters and self._length(factor, letters.index(letter)) == length
            input_axes.append(letters.index(letter) if is_cut else None)
        return _Tiling(output.index(letter) if letter in output else None, input_axes)

    def _input_axes(self, value: Value, axis_maps: Sequence[AxisMap], result_axis: int) -> list[int | None]:
        """For each input, its axis that becomes `result_axis`.

        None if it has none, or broadcasts along it.
        """
        length = self._length(value, result_axis)
        input_axes: list[int | None] = []
        for operand, axis_map in zip(value.inputs, axis_maps, strict=True):
            axis = axis_map.index(result_axis) if result_axis in axis_map else None
            is_cut = axis is not None and self._length(operand, axis) == length
            input_axes.append(axis if is_cut else None)
        return input_axes

    def _length(self, value: Value, axis: int) -> int:
        """The length of a value along an axis, in one step."""
        return value.node.shape_with(self._step_rows)[axis]


def _axis_maps(value: Value) -> Sequence[AxisMap]:
    """For each input of an operation, which axis of the result each of its axes becomes."""
    operation = value.operation
    if not operation.is_elementwise:
        return operation.axes
    # These axes are aligned from the end. They are found anew, since a program may give a constant more.
    ndim = len(operation.shape)
    return [tuple(range(ndim - len(operand.node.shape), ndim)) for operand in value.inputs]


def _largest_row(values: Sequence[Value]) -> int:
    """The most elements in a row of any of the values."""
    return max(1, *(math.prod(value.node.row_shape) for value in values))
