"""Reductions that go piece by piece: tile by tile within a frame, and frame by frame over time.

A *partial result* stands for some of the elements, and two of them merge into one. Integers are summed
exactly, in the smallest type that cannot overflow. Floats are summed in at least double precision. The result
is converted to NumPy's dtype at the end.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.nodes import AxisMap, Expression

Values = NDArray[Any]
Axes = tuple[int, ...]

SHORT_AXIS = 8  # NumPy's inner loop is slow along an axis this short
FEW_ELEMENTS = 2**12  # below this, no way is slow
SLAB_ELEMENTS = 2**16  # of a large partial result that are worked on at once


@dataclass
class Partial:
    """What is known after `count` elements. Each array has the reduced axes with the length 1."""

    count: int
    arrays: list[Values]

    def __getitem__(self, key: Any) -> "Partial":
        return Partial(self.count, [array[key] for array in self.arrays])

    def copy(self) -> "Partial":
        return Partial(self.count, [array.copy() for array in self.arrays])

    def __sizeof__(self) -> int:
        return sum(array.nbytes for array in self.arrays)


@dataclass(frozen=True)
class Reduction:
    """One kind of reduction along some `axes`, of values of the dtype `given`."""

    axes: Axes
    given: np.dtype[Any]
    skips_nan: bool
    has_temporaries: ClassVar[bool] = False

    def of(self, values: Values, rows: Any = None) -> Partial:
        """The partial result of some values, which it may be a view of. `rows` number them along time."""
        raise NotImplementedError

    def starts(self, count: int, is_small: bool) -> list[tuple[Any, Any]]:
        """The first value and the dtype of each array of a partial result that will grow to `count`."""
        raise NotImplementedError

    def merge(self, total: Partial, part: Partial) -> None:
        """Add `part` to the arrays of `total`. The caller adds the counts."""
        raise NotImplementedError

    def finish(self, total: Partial) -> Values:
        raise NotImplementedError

    def empty(self, shape: tuple[int, ...], count: int) -> Partial:
        """A partial result of no elements, with room for `count`."""
        starts = self.starts(count, math.prod(shape) <= FEW_ELEMENTS)
        return Partial(
            0, [np.full(shape, *start) if start[0] else np.zeros(shape, start[1]) for start in starts]
        )

    def merged(self, parts: list[Partial]) -> Partial:
        if len(parts) == 1:
            return parts[0]
        total = self.empty(parts[0].arrays[0].shape, sum(part.count for part in parts))
        for part in parts:
            self.add(total, part)
        return total

    def add(self, total: Partial, part: Partial) -> None:
        """Merge `part` into `total`, a slab at a time if that needs temporaries."""
        for slab in _slabs(total.arrays[0].shape) if self.has_temporaries else [...]:
            self.merge(total[slab], part[slab])
        total.count += part.count

    def result(self, total: Partial, dtype: np.dtype[Any]) -> Values:
        out = np.empty(total.arrays[0].shape, dtype)
        with np.errstate(invalid="ignore", divide="ignore"):
            for slab in _slabs(out.shape):
                out[slab] = self.finish(total[slab])
        return out

    def _count(self, values: Values) -> int:
        return math.prod(values.shape[axis] for axis in self.axes)


@dataclass(frozen=True)
class Sum(Reduction):
    """`sum`, `mean` and `count_nonzero`. With NaN skipped, a mean counts the others too."""

    averages: bool = False
    counts_nonzero: bool = False

    def of(self, values: Values, rows: Any = None) -> Partial:
        count, others = self._count(values), []
        if self.counts_nonzero:
            values = values.astype(bool, copy=False)
        elif self.skips_nan:
            others = [_sum(known := values == values, self.axes)] if self.averages else []
            values = np.where(known if self.averages else values == values, values, 0)
        elif self.averages and self.given.itemsize == 8:  # integers that could overflow
            values = values.astype(float, copy=False)
        return Partial(count, [_sum(values, self.axes), *others])

    def starts(self, count: int, is_small: bool) -> list[tuple[Any, Any]]:
        given = np.dtype(bool) if self.counts_nonzero else self.given
        is_float = given.kind == "f" or (self.averages and given.itemsize == 8)
        total = _wide_float(is_small) if is_float else _sum_dtype(given, count)
        return [(0, total), *[(0, np.min_scalar_type(count))] * (self.skips_nan and self.averages)]

    def merge(self, total: Partial, part: Partial) -> None:
        for own, more in zip(total.arrays, part.arrays, strict=True):
            np.add(own, more, out=own, casting="unsafe")

    def finish(self, total: Partial) -> Values:
        if not self.averages:
            return total.arrays[0]
        mean: Values = total.arrays[0] / (total.arrays[1] if self.skips_nan else np.float64(total.count))
        return mean


@dataclass(frozen=True)
class IntegerVariance(Reduction):
    """`var` and `std` from the exact sums of small integers and of their squares."""

    ddof: float = 0
    is_root: bool = False

    @property
    def _squares(self) -> np.dtype[Any]:
        return np.dtype(f"u{2 * self.given.itemsize}")

    def of(self, values: Values, rows: Any = None) -> Partial:
        squares = values.astype(self._squares)  # a negative one wraps around, and its square wraps back
        np.multiply(squares, squares, out=squares)
        return Partial(self._count(values), [_sum(values, self.axes), _sum(squares, self.axes)])

    def starts(self, count: int, is_small: bool) -> list[tuple[Any, Any]]:
        return [(0, _sum_dtype(self.given, count)), (0, _sum_dtype(self._squares, count))]

    merge = Sum.merge

    def finish(self, total: Partial) -> Values:
        """Both sums are first taken about the integer nearest to the mean, so that nothing cancels."""
        count, (sums, squares) = total.count, (array.astype(np.int64) for array in total.arrays)
        centre = np.rint(sums / count).astype(np.int64)
        rest = sums - centre * count
        squares -= centre * (sums + rest)
        variance: Values = (squares - rest * (rest / count)) / np.float64(max(count - self.ddof, 0))
        return np.sqrt(variance) if self.is_root else variance


@dataclass(frozen=True)
class Variance(Reduction):
    """`var` and `std` by the updates of Welford and Chan.

    The arrays are the mean and the sum of squared deviations from it, and then the count if NaN is skipped.
    Values that fill a double are taken about the first of them, which comes last, so that a large offset
    costs no digits.
    """

    ddof: float = 0
    is_root: bool = False
    has_temporaries = True

    @property
    def _has_offset(self) -> bool:
        return self.given.itemsize == 8

    def of(self, values: Values, rows: Any = None) -> Partial:
        if (count := self._count(values)) == 1 and not self.skips_nan:  # one frame, which needs no arithmetic
            zeros = np.broadcast_to(0.0, values.shape)
            return Partial(
                1, [zeros, zeros, values.astype(float, copy=False)] if self._has_offset else [values, zeros]
            )
        values = values.astype(float, copy=not self._has_offset)
        known, offsets = values == values if self.skips_nan else None, []
        if self._has_offset:
            first = values[tuple(slice(1 if axis in self.axes else None) for axis in range(values.ndim))]
            offsets = [_reduced(np.fmax, values, self.axes) if self.skips_nan and count > 1 else first]
            values = values - offsets[0]
        if known is not None:
            values[~known] = 0
        counts = [] if known is None else [_sum(known, self.axes)]
        if count == 1:
            return Partial(1, [values, np.broadcast_to(0.0, values.shape), *counts, *offsets])
        mean = _sum(values, self.axes) / (np.maximum(counts[0], 1) if counts else count)
        values -= mean
        values *= values if known is None else values * known
        return Partial(count, [mean, _sum(values, self.axes), *counts, *offsets])

    def starts(self, count: int, is_small: bool) -> list[tuple[Any, Any]]:
        counts = [(0, np.min_scalar_type(count))] * self.skips_nan
        return [*[(0, _wide_float(is_small))] * 2, *counts, *[(0, float)] * self._has_offset]

    def merge(self, total: Partial, part: Partial) -> None:
        (mean, squares, *own), (other_mean, other_squares, *others) = total.arrays, part.arrays
        before, more = (own[0], others[0]) if self.skips_nan else (total.count, part.count)
        if self._has_offset:
            if self.skips_nan or not before:
                np.copyto(own[-1], others[-1], where=np.equal(before, 0))
            step = np.subtract(others[-1], own[-1], dtype=mean.dtype)
            if self.skips_nan:
                step[more == 0] = 0
            step -= mean
            if part.count > 1 or self.skips_nan:
                step += other_mean
        else:
            step = other_mean - mean
        share = more / np.maximum(np.add(before, more, dtype=mean.dtype), 1)
        moved = step * share
        mean += moved
        moved *= before
        step *= moved
        squares += step
        if part.count > 1:
            squares += other_squares
        if self.skips_nan:
            own[0] += more

    def finish(self, total: Partial) -> Values:
        freedom = np.subtract(total.arrays[2] if self.skips_nan else total.count, self.ddof, dtype=float)
        variance: Values = total.arrays[1] / np.where(freedom > 0, freedom, np.nan if self.skips_nan else 0)
        # An infinity less the mean is NaN, even where the updates never had to subtract the two.
        is_finite = np.isfinite(total.arrays[0]) & (
            np.isfinite(total.arrays[-1]) if self._has_offset else True
        )
        variance = np.where(is_finite, variance, np.nan)
        return np.sqrt(variance) if self.is_root else variance


@dataclass(frozen=True)
class Extreme(Reduction):
    """`min` and `max`, and `all` and `any`, which are the same of truth values."""

    is_max: bool = True
    is_logical: bool = False

    @property
    def _ufunc(self) -> np.ufunc:
        if self.is_logical or self.given.kind == "b":
            return np.logical_or if self.is_max else np.logical_and
        if self.skips_nan:
            return np.fmax if self.is_max else np.fmin
        return np.maximum if self.is_max else np.minimum

    def of(self, values: Values, rows: Any = None) -> Partial:
        values = values.astype(bool, copy=False) if self.is_logical else values
        return Partial(self._count(values), [_reduced(self._ufunc, values, self.axes)])

    def starts(self, count: int, is_small: bool) -> list[tuple[Any, Any]]:
        return [(0, bool if self.is_logical else self.given)]

    def merge(self, total: Partial, part: Partial) -> None:
        (own,), (other,) = total.arrays, part.arrays
        self._ufunc(own if total.count else other, other, out=own)

    def finish(self, total: Partial) -> Values:
        return total.arrays[0]


@dataclass(frozen=True)
class ExtremeRow(Reduction):
    """`argmin` and `argmax` over time. The arrays are the extreme, its row, and whether all was NaN."""

    is_max: bool = True
    length: int = 0
    has_temporaries = True

    def of(self, values: Values, rows: Any = None) -> Partial:
        (axis,), count, others = self.axes, self._count(values), []
        if self.skips_nan:
            others = [_reduced(np.logical_and, unknown := values != values, self.axes)]
            values = np.where(unknown, -np.inf if self.is_max else np.inf, values)
        rows = rows.astype(np.min_scalar_type(self.length))
        if count == 1:
            return Partial(1, [values, np.broadcast_to(rows[0], values.shape), *others])
        order = np.argsort(rows)
        values = values.take(order, axis)
        best = (np.argmax if self.is_max else np.argmin)(values, axis, keepdims=True)
        return Partial(count, [np.take_along_axis(values, best, axis), rows[order][best], *others])

    def starts(self, count: int, is_small: bool) -> list[tuple[Any, Any]]:
        return [(0, self.given), (0, np.min_scalar_type(self.length)), *[(True, bool)] * self.skips_nan]

    def merge(self, total: Partial, part: Partial) -> None:
        """As in NumPy, NaN beats all, and the first of equals wins."""
        (best, row, *unknown), (other, other_row, *other_unknown) = total.arrays, part.arrays
        wins: Any = True
        if total.count:
            is_earlier = other_row < row
            wins = (other > best if self.is_max else other < best) | ((other == best) & is_earlier)
            if self.given.kind == "f":
                wins |= (other != other) & ((best == best) | is_earlier)
        np.copyto(best, other, where=wins)
        np.copyto(row, other_row, where=wins)
        if self.skips_nan:
            unknown[0] &= other_unknown[0]

    def finish(self, total: Partial) -> Values:
        if self.skips_nan and total.arrays[2].any():
            raise ValueError("All-NaN slice encountered")
        return total.arrays[1]


@dataclass(frozen=True, eq=False)
class Fold:
    """A `reduction` of an expression over time, with the `shape` and `dtype` that NumPy gives it."""

    operand: Expression
    reduction: Reduction
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    name: str
    token: str


def reduction_for(
    function: Callable[..., Any], operand: Expression, axes: AxisMap, keywords: Mapping[str, Any]
) -> Reduction | None:
    """The way to do a NumPy reduction piece by piece. None if there is no such way."""
    name, dtype = getattr(function, "__name__", ""), keywords.get("dtype")
    kind = name.removeprefix("nan").replace("amin", "min").replace("amax", "max")
    along = tuple(axis for axis, after in enumerate(axes) if after is None)
    if (
        getattr(np, name, None) is not function
        or keywords.keys() - {"axis", "keepdims", "dtype", "ddof"}
        or operand.masked
        or not math.prod(operand.shape)
        or not all(is_plain(own) for own in (operand.dtype, np.dtype(dtype)))
        # NumPy would first round floats to such a dtype, or divide in it.
        or (
            np.dtype(dtype).kind != "f"
            and (kind != "sum" or operand.dtype.kind == "f" or np.dtype(dtype) == bool)
        )
    ):
        return None
    given, count = operand.dtype, math.prod(operand.shape[axis] for axis in along)
    common = along, given, name.startswith("nan") and given.kind == "f"
    if kind in ("sum", "mean", "count_nonzero"):
        could_overflow = given.kind != "f" and given.itemsize > 2 and count >= 2 ** (63 - 8 * given.itemsize)
        if could_overflow and (given.itemsize < 8 or (kind == "sum" and np.dtype(dtype or int).kind == "f")):
            return None
        return Sum(*common, kind == "mean", kind == "count_nonzero")
    if kind in ("var", "std"):
        is_exact = given.kind != "f" and given.itemsize <= 2 and count < 2 ** (62 - 16 * given.itemsize)
        return (IntegerVariance if is_exact else Variance)(*common, keywords.get("ddof", 0), kind == "std")
    if kind in ("min", "max", "any", "all"):
        return Extreme(*common, kind in ("max", "any"), kind in ("any", "all"))
    if kind in ("argmin", "argmax") and along == (operand.axis,):
        return ExtremeRow(*common, kind == "argmax", len(operand))
    return None


def is_plain(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype.isnative


def _wide_float(is_small: bool) -> Any:
    """Small totals take many additions each, and the extra digits cost them nothing."""
    return np.longdouble if is_small else np.float64


@cache
def _sum_dtype(given: np.dtype[Any], count: int) -> np.dtype[Any]:
    """The smallest dtype in which so many values cannot overflow, or else the one that NumPy sums in."""
    if given.kind == "f":
        return np.dtype(float)
    most = 1 if given.kind == "b" else max(np.iinfo(given).max, -np.iinfo(given).min)
    kind = "i" if given.kind == "i" else "u"
    sizes = (size for size in (1, 2, 4) if count * most <= np.iinfo(f"{kind}{size}").max)
    return np.dtype(f"{kind}{next(sizes, 8)}")


def _sum(values: Values, axes: Axes) -> Values:
    given = values.dtype
    values = values.view(np.uint8) if given.kind == "b" else values
    total: Values = _reduced(np.add, values, axes, lambda count: _sum_dtype(given, count))
    return total


def _reduced(
    ufunc: np.ufunc, values: Values, axes: Axes, dtype: Callable[[int], Any] = lambda count: None
) -> Any:
    """``ufunc.reduce`` with the axes kept, avoiding its slow cases. `dtype` is that for so many elements."""
    axes, count = tuple(axis for axis in axes if values.shape[axis] > 1), 1
    while axes:
        axis, size = axes[0], values.shape[axes[0]]
        inner, together = math.prod(values.shape[axis + 1 :]), math.prod(values.shape[a] for a in axes)
        is_one_run = together == size * inner > SHORT_AXIS and (
            count > 1 or values.dtype.kind == "f" or not dtype(1)
        )
        if values.size <= FEW_ELEMENTS or is_one_run:
            return ufunc.reduce(values, axes, dtype(count * together), keepdims=True)
        count, axes = count * size, axes[1:]
        if inner > SHORT_AXIS or (inner == 1 and size > SHORT_AXIS):
            values = ufunc.reduce(values, axis, dtype(count), keepdims=True)
        elif size > SHORT_AXIS:  # a long axis before a short one, such as the width before the channels
            last = np.ascontiguousarray(values[..., None].swapaxes(axis, -1))
            values = ufunc.reduce(last, -1, dtype(count))
        elif (
            inner == 1 and values.flags.c_contiguous and np.dtype(dtype(count) or values.dtype).itemsize <= 2
        ):
            # Combining every element with its next ones runs in vector registers, which strided slices don't.
            flat = values.reshape(-1).astype(dtype(count) or values.dtype, copy=False)
            end = len(flat) - size + 1
            runs = ufunc(flat[:end], flat[1 : end + 1])
            for at in range(2, size):
                ufunc(runs, flat[at : end + at], out=runs)
            values = runs[::size].copy().reshape(*values.shape[:axis], *[1] * (values.ndim - axis))
        else:
            first, second, *others = (
                values[(*[slice(None)] * axis, slice(at, at + 1))] for at in range(size)
            )
            values = ufunc(first, second, dtype=dtype(count))
            for other in others:
                ufunc(values, other, out=values)
    return values


def _slabs(shape: tuple[int, ...]) -> list[Any]:
    """Keys that cut a large array into parts that fit the cache."""
    if math.prod(shape) <= SLAB_ELEMENTS:
        return [...]
    axis = next(axis for axis, size in enumerate(shape) if size > 1)
    step = max(1, SLAB_ELEMENTS * shape[axis] // math.prod(shape))
    return [(*[slice(None)] * axis, slice(start, start + step)) for start in range(0, shape[axis], step)]
