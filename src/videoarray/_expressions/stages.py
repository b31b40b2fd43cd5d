"""Run a group of operations on one tile of a frame after another: see Note [Tiles]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.operation import Operation
from videoarray._expressions.reductions import Partial, Reduction
from videoarray._model.index import Ints
from videoarray._planning.selecting import Numbers
from videoarray._runtime.buffers import BUFFERS
from videoarray._runtime.look_ahead import map_in_order


@dataclass(eq=False)
class Value:
    """Some rows of a node, as a variable of a `Program`. `tiles.py` sets the fields after `inputs`."""

    node: Expression
    rows: Numbers
    inputs: Sequence["Value"] = ()  # if the program computes it: a value for each operand
    tile_axis: int | None = None  # along which it is cut into tiles, if it is
    stage: "Stage | None" = None  # if it is made a tile at a time
    level: int = 0  # the stages of all lower levels must end before all of it is there
    is_needed_whole: bool = False  # so its tiles must be put together

    @property
    def operation(self) -> Operation:
        """The node of a value that the program computes."""
        assert isinstance(self.node, Operation)
        return self.node


ArraysByValue = dict[Value, Any]


@dataclass(eq=False)
class RunningFold:
    """A reduction over time that is under way. Each step adds its rows of the `node` to the `total`."""

    node: Expression
    inputs: list[Value]  # the node's value, or those of its operands if the reduction takes them
    reduction: Reduction
    rows: Ints  # the numbers of all the rows that will be added
    total: Partial
    tile_axis: int | None = None  # along which each tile has a part of the total, unless each adds to all


_Partials = dict[Value | RunningFold, Partial]  # what one tile adds to each reduction


class _Tile(NamedTuple):
    """Where a tile lies along the axis that is cut."""

    start: int
    stop: int


class _BufferLayout(NamedTuple):
    """The shape and dtype of a buffer for one tile."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(eq=False)
class Stage:
    """Values that are made together, tile by tile. The axis along which each is cut has the same `length`."""

    length: int
    values: list[Value] = field(default_factory=list)  # in the order in which they are computed
    folds: list[RunningFold] = field(default_factory=list)
    _slices: dict[tuple[Value, int], Value] = field(default_factory=dict)  # by a whole input and its axis
    _tile_width: int = 1
    _layouts: list[_BufferLayout] = field(default_factory=list)
    _buffer_numbers: dict[Value, int] = field(default_factory=dict)  # for the values that live in a buffer
    _buffers_by_thread: dict[int, list[NDArray[Any]]] = field(default_factory=dict)

    @property
    def inputs(self) -> list[Value]:
        """The values from outside the stage that it works on. Each must be there whole before it runs."""
        inside = {*self.values, *self._slices.values()}
        users: list[Value | RunningFold] = [*inside, *self.folds]
        return [needed for user in users for needed in user.inputs if needed not in inside]

    def as_input(self, value: Value, axis: int | None) -> Value:
        """What stands in this stage for a value that is wanted in tiles along `axis`, or with None whole.

        That is the value itself, unless it has to be sliced from a whole array.
        """
        if value.stage is self and axis == value.tile_axis:
            return value
        value.is_needed_whole = True
        if axis is None:
            return value
        return self._slices.setdefault((value, axis), Value(value.node, value.rows, [value], tile_axis=axis))

    def choose_tile_width(self, step_rows: int, most_doubles: int) -> None:
        """Make tiles as wide as they can be, if no value may have more than `most_doubles` in one.

        If no dtype has over 32 bits, twice as many elements fit.
        """
        tiled = [*self._tiled_values, *self._slices.values()]
        dtypes = [value.node.dtype for value in tiled]
        dtypes += [array.dtype for fold in self.folds for array in fold.total.arrays]
        most_elements = most_doubles if any(dtype.itemsize > 4 for dtype in dtypes) else 2 * most_doubles
        largest_value = max(1, *(math.prod(value.node.shape_with(step_rows)) for value in tiled))
        self._tile_width = max(1, min(self.length, most_elements * self.length // largest_value))

    def assign_buffers(self, step_rows: int) -> None:
        """Give each elementwise temporary a buffer for its tile, if possible one that has come free."""
        last_use = {needed: position for position, value in enumerate(self.values) for needed in value.inputs}
        last_use |= {needed: len(self.values) for fold in self.folds for needed in fold.inputs}
        # For each value that is still needed, the buffers that it may lie in.
        held: dict[Value, set[int]] = {}
        for position, value in enumerate(self.values):
            buffers_of_inputs = set().union(*(held.get(needed, ()) for needed in value.inputs))
            held = {other: held[other] for other in held if last_use.get(other, position) > position}
            if not value.operation.is_elementwise:  # its result may be a view of its inputs
                held[value] = buffers_of_inputs
            elif not value.is_needed_whole and value.tile_axis is not None:
                shape = list(value.node.shape_with(step_rows))
                shape[value.tile_axis] = self._tile_width
                in_use = set().union(*held.values())
                number = self._free_buffer(_BufferLayout(tuple(shape), value.node.dtype), in_use)
                self._buffer_numbers[value] = number
                held[value] = {number}

    def _free_buffer(self, layout: _BufferLayout, in_use: set[int]) -> int:
        """The number of a buffer with this layout that is not in use. One is added if there is none."""
        for number, other_layout in enumerate(self._layouts):
            if other_layout == layout and number not in in_use:
                return number
        self._layouts.append(layout)
        return len(self._layouts) - 1

    def run(self, wholes: ArraysByValue, outputs: ArraysByValue, step: slice, threads: int) -> None:
        """Do one step of rows. `wholes` has the arrays of its inputs, and gets those of its results.

        A result for which `outputs` has an array is made right there.
        """
        row_count = step.stop - step.start
        for value in self._tiled_values:
            if value in outputs:
                wholes[value] = outputs[value]
            elif value.is_needed_whole:
                wholes[value] = BUFFERS.empty(value.node.shape_with(row_count), value.node.dtype)
        partials = self._run_tiles(wholes, step, threads)
        self._merge_reductions(partials, wholes, row_count)
        self._merge_folds(partials)

    @property
    def _tiled_values(self) -> list[Value]:
        """Those that have tiles. The others are reductions along the axis that is cut."""
        return [value for value in self.values if value.stage]

    def _tiles(self, row_count: int) -> list[_Tile]:
        """The tiles of a step. If they are cut along time, the last step may be shorter than `length`."""
        (whole, axis), *_ = self._slices
        length = whole.node.shape_with(row_count)[axis]
        starts = range(0, length, self._tile_width)
        return [_Tile(start, min(length, start + self._tile_width)) for start in starts]

    def _run_tiles(self, wholes: ArraysByValue, step: slice, threads: int) -> list[_Partials]:
        """Give each thread an equal part of the tiles. The partial results come in the order of the tiles."""
        tiles = self._tiles(step.stop - step.start)
        threads = min(threads, len(tiles))

        def run_part(thread: int) -> list[_Partials]:
            if thread not in self._buffers_by_thread:
                self._buffers_by_thread[thread] = [np.empty(*layout) for layout in self._layouts]
            buffers = self._buffers_by_thread[thread]
            part = tiles[thread * len(tiles) // threads : (thread + 1) * len(tiles) // threads]
            return [self._run_tile(tile, wholes, buffers, step, len(tiles) == 1) for tile in part]

        by_thread = map_in_order(run_part, range(threads), threads)
        return [partials for of_thread in by_thread for partials in of_thread]

    def _run_tile(
        self, tile: _Tile, wholes: ArraysByValue, buffers: list[NDArray[Any]], step: slice, is_only: bool
    ) -> _Partials:
        """Compute every value and fold on one tile. Gives what must be merged with the other tiles."""
        arrays = {sliced: wholes[whole][_key(axis, *tile)] for (whole, axis), sliced in self._slices.items()}
        partials: _Partials = {}
        for value in self.values:
            operation = value.operation
            inputs = [arrays[needed] if needed in arrays else wholes[needed] for needed in value.inputs]
            if value.stage:
                destination = self._destination(value, tile, wholes, buffers, step.stop - step.start)
                arrays[value] = operation.apply(inputs, destination)
            elif operation.product:
                partials[value] = operation.product.of(inputs)
            else:
                assert operation.reduction
                # A partial result may be a view of a buffer, which the next value overwrites.
                partials[value] = operation.reduction.of(inputs[0]).copy()

        for fold in self.folds:
            inputs = [arrays[needed] if needed in arrays else wholes[needed] for needed in fold.inputs]
            values: Any = inputs if fold.reduction.takes_operands else inputs[0]
            if fold.tile_axis is None:
                partial = fold.reduction.of(values, fold.rows[step])
                partials[fold] = partial if is_only else partial.copy()  # the next tile takes the buffers
            else:  # no other tile touches this part of the total, so only the count is left to add
                part_of_total = fold.total[_key(fold.tile_axis, *tile)]
                fold.reduction.add_values(part_of_total, values, fold.rows[step])
                partials[fold] = Partial(part_of_total.count - fold.total.count, [])
        return partials

    def _destination(
        self, value: Value, tile: _Tile, wholes: ArraysByValue, buffers: list[NDArray[Any]], row_count: int
    ) -> NDArray[Any] | None:
        """Where a tile of a value is to be put: in its buffer, in its whole array, or with None anywhere."""
        if value in self._buffer_numbers:
            buffer = buffers[self._buffer_numbers[value]][_key(value.node.axis, 0, row_count)]
            return buffer[_key(value.tile_axis, 0, tile.stop - tile.start)]
        if value.is_needed_whole:
            whole: NDArray[Any] = wholes[value]
            return whole[_key(value.tile_axis, *tile)]
        return None

    def _merge_reductions(self, by_tile: list[_Partials], wholes: ArraysByValue, row_count: int) -> None:
        """Finish the reductions along the axis that is cut, such as the sum of each frame."""
        for value in self.values:
            reduction = value.operation.reduction or value.operation.product
            if not value.stage and reduction:
                total = reduction.merged([partials[value] for partials in by_tile])
                result = reduction.result(total, value.node.dtype)
                wholes[value] = result.reshape(value.node.shape_with(row_count))

    def _merge_folds(self, by_tile: list[_Partials]) -> None:
        for fold in self.folds:
            if fold.tile_axis is None:
                for partials in by_tile:
                    fold.reduction.add(fold.total, partials[fold])
            else:  # each tile has added its values, and all have counted the same number
                fold.total.count += by_tile[0][fold].count


@lru_cache(maxsize=4096)
def _key(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    """The key that takes ``start:stop`` along one axis."""
    return (*[slice(None)] * axis, slice(start, stop))
