"""Sums of products, as in `np.einsum`, that go a part at a time: over time, and over the tiles of a frame.

Floats are multiplied and summed in double precision. Integers are summed modulo 2**64, so that their cast to
NumPy's dtype wraps around just as NumPy's own sum does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from videoarray._expressions.reductions import Accumulator, Partial, Reduction, Values, is_plain
from videoarray._expressions.rules import Subscripts
from videoarray._runtime.blas import one_blas_thread

PRODUCT_ROWS = 16  # in one call of BLAS, which then goes through the total or the weights once for them all
LARGEST_EXACT_INTEGER = 2**53  # of a double


@dataclass(frozen=True)
class _SumOfProducts(Reduction):
    """A sum of products, whose `input_dtype` is the one in which NumPy would multiply."""

    step_rows: int = field(default=PRODUCT_ROWS, kw_only=True)

    @property
    def rows_at_once(self) -> int:
        return self.step_rows

    def accumulators(self, count: int, is_small: bool) -> list[Accumulator]:
        if self.input_dtype.kind in "biu":
            return [Accumulator(np.int64)]
        return [Accumulator(np.promote_types(self.input_dtype, np.longdouble if is_small else float))]

    def merge(self, total: Partial, part: Partial) -> None:
        np.add(total.arrays[0], part.arrays[0], out=total.arrays[0])

    def finish(self, total: Partial) -> Values:
        return total.arrays[0]


@dataclass(frozen=True)
class Product(_SumOfProducts):
    """The product of several factors, summed along the letters that the output of its `subscripts` lacks.

    Its values are a sequence, with a part of each factor. The one array is the sum. It has the axes of the
    output, of which those in `axes` are summed too, and have the length 1.
    """

    subscripts: Subscripts = Subscripts((), "")  # noqa: RUF009
    optimize: Any = False  # as in `np.einsum`

    @property
    def takes_operands(self) -> bool:
        return True

    def of(self, values: Any, rows: Any = None) -> Partial:
        work_dtype = self._work_dtype(values)
        factors = [self._converted(factor, work_dtype) for factor in values]
        inputs, output = self.subscripts
        kept = "".join(letter for axis, letter in enumerate(output) if axis not in self.axes)
        with one_blas_thread():
            sums = _contracted(Subscripts(inputs, kept), factors, self.optimize)
        if self.input_dtype.kind in "biu":
            sums = sums.astype(np.int64, copy=False)
        return Partial(0, [np.expand_dims(sums, self.axes)])

    def _work_dtype(self, factors: Sequence[Values]) -> np.dtype[Any]:
        """The dtype in which to multiply. BLAS has no integers, so those are doubles where that is exact."""
        if self.input_dtype.kind in "fc":
            return np.promote_types(self.input_dtype, float)
        sizes = self.subscripts.sizes([factor.shape for factor in factors])
        kept = {letter for axis, letter in enumerate(self.subscripts.output) if axis not in self.axes}
        largest_sum = math.prod(size for letter, size in sizes.items() if letter not in kept)
        for factor in factors:
            dtype = factor.dtype if np.can_cast(factor.dtype, self.input_dtype) else self.input_dtype
            largest_sum *= 256**dtype.itemsize
        return np.dtype(float if largest_sum <= LARGEST_EXACT_INTEGER else self.input_dtype)

    def _converted(self, factor: Values, work_dtype: np.dtype[Any]) -> Values:
        if not np.can_cast(factor.dtype, self.input_dtype):  # a ``dtype=`` that changes its values
            factor = factor.astype(self.input_dtype)
        return factor.astype(work_dtype, copy=False)


@dataclass(frozen=True)
class SparseProduct(_SumOfProducts):
    """The product over time with a sparse `matrix` of SciPy's, in CSR form with a row for each frame.

    The matrix has the dtype in which to multiply. The one array has the sum for each of its columns, along
    the axis of time.
    """

    matrix: Any = field(default=None, compare=False)

    def total_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self.matrix.shape[1] if axis in self.axes else size for axis, size in enumerate(shape))

    def of(self, values: Values, rows: Any = None) -> Partial:
        (time_axis,) = self.axes
        frames = np.moveaxis(values, time_axis, 0).astype(self.matrix.dtype, order="C")
        sums = self.matrix[rows].T @ frames.reshape(len(frames), -1)
        sums = sums.reshape(len(sums), *frames.shape[1:])
        return Partial(0, [np.moveaxis(sums, 0, time_axis)])


def can_multiply_in_parts(dtypes: Sequence[np.dtype[Any]]) -> bool:
    """True if a `Product` can work in all these dtypes: those of the factors, and that of the result."""
    return all(is_plain(dtype) or dtype in (np.complex64, np.complex128) for dtype in dtypes)


class _MatrixLayout(NamedTuple):
    """How to arrange two factors so that their product is one of two matrices."""

    left_order: list[int]  # of its axes: first those that are kept, then those that are summed
    right_order: list[int]  # first those that are summed
    summed_count: int
    output_order: list[int]  # from the kept axes of the left factor, and then of the right


@lru_cache(maxsize=256)
def _matrix_layout(subscripts: Subscripts) -> _MatrixLayout | None:
    """The layout for two factors that share the letters that are summed, and no others. Else None."""
    inputs, output = subscripts
    if len(inputs) != 2:
        return None
    left, right = inputs
    if set(left) ^ set(right) != set(output):
        return None
    summed = [letter for letter in left if letter in right]
    left_kept = [letter for letter in left if letter in output]
    right_kept = [letter for letter in right if letter in output]
    return _MatrixLayout(
        [left.index(letter) for letter in left_kept + summed],
        [right.index(letter) for letter in summed + right_kept],
        len(summed),
        [(left_kept + right_kept).index(letter) for letter in output],
    )


def _contracted(subscripts: Subscripts, factors: Sequence[Values], optimize: Any) -> Values:
    """What `np.einsum` gives, by one call of BLAS where that is possible."""
    layout = _matrix_layout(subscripts)
    if layout and factors[0].dtype.kind in "fc":
        left = factors[0].transpose(layout.left_order)
        right = factors[1].transpose(layout.right_order)
        left_shape = left.shape[: left.ndim - layout.summed_count]
        summed_shape = right.shape[: layout.summed_count]
        if left.shape == (*left_shape, *summed_shape):  # neither broadcasts
            count = math.prod(summed_shape)
            # `np.dot` would skip a lone weight of 0, and so lose a NaN.
            matrix: Values = np.matmul(left.reshape(-1, count), right.reshape(count, -1))
            right_shape = right.shape[layout.summed_count :]
            return matrix.reshape((*left_shape, *right_shape)).transpose(layout.output_order)
    return np.asarray(np.einsum(subscripts.formula, *factors, optimize=optimize))
