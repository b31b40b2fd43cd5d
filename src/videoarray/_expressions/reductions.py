"""Reductions that go a part at a time: tile by tile within a frame, and frame by frame over time.

A *partial result* stands for some of the elements, and two of them merge into one. Integers are summed
exactly, in the smallest type that cannot overflow. Floats are summed in at least double precision. The result
is converted to NumPy's dtype at the end.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions import reduction_kernels
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.reduction_kernels import Axes, reduced, sum_dtype, summed
from videoarray._expressions.rules import AxisMap

Values = NDArray[Any]

SLAB_ELEMENTS = 2**16  # of a large partial result that are worked on at once


@dataclass
class Partial:
    """What a reduction knows after `count` elements. Each array has the reduced axes with the length 1."""

    count: int
    arrays: list[Values]  # each kind of reduction says what they are

    def __getitem__(self, key: Any) -> "Partial":
        return Partial(self.count, [array[key] for array in self.arrays])

    def copy(self) -> "Partial":
        return Partial(self.count, [array.copy() for array in self.arrays])

    def __sizeof__(self) -> int:
        return sum(array.nbytes for array in self.arrays)


class Accumulator(NamedTuple):
    """The dtype of one array of a partial result, and what it holds before any element is added."""

    dtype: Any
    initial: Any = 0


@dataclass(frozen=True)
class Reduction:
    """One kind of reduction along some `axes`.

    A subclass gives `of`, `accumulators`, `merge` and `finish`.
    """

    axes: Axes
    input_dtype: np.dtype[Any]
    skips_nan: bool
    merge_needs_temporaries: ClassVar[bool] = False

    @property
    def rows_at_once(self) -> int:
        """How many large frames a fold should get at a time, if that is quicker than one after another."""
        return 1

    @property
    def finish_needs_temporaries(self) -> bool:
        """False if `finish` only hands over an array of the partial result."""
        return True

    @property
    def takes_operands(self) -> bool:
        """True if its values are those of a node's operands, so that the node itself is never computed."""
        return False

    def total_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the partial result of values of this shape.

        A reduction over time that keeps several numbers for each pixel puts them along the axis of time.
        """
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(shape))

    def add_values(self, total: Partial, values: Values, rows: Any) -> None:
        """Add some rows to a partial result, and count them. `rows` number them along time."""
        self.add(total, self.of(values, rows))

    def of(self, values: Values, rows: Any = None) -> Partial:
        """The partial result of some values, which it may be a view of. `rows` number them along time."""
        raise NotImplementedError

    def accumulators(self, count: int, is_small: bool) -> list[Accumulator]:
        """The arrays of a partial result that will grow to `count` elements. It `is_small` if it has few."""
        raise NotImplementedError

    def merge(self, total: Partial, part: Partial) -> None:
        """Add `part` to the arrays of `total`. The caller adds the counts."""
        raise NotImplementedError

    def finish(self, total: Partial) -> Values:
        """The result, in any dtype, from the partial result of all elements."""
        raise NotImplementedError

    def empty(self, shape: tuple[int, ...], count: int) -> Partial:
        """A partial result of no elements, with room for `count`."""
        is_small = math.prod(shape) <= reduction_kernels.FEW_ELEMENTS
        arrays = []
        for dtype, initial in self.accumulators(count, is_small):
            # Zeros take no memory until they are written to.
            arrays.append(np.full(shape, initial, dtype) if initial else np.zeros(shape, dtype))
        return Partial(0, arrays)

    def merged(self, parts: list[Partial]) -> Partial:
        """One partial result for all the parts, which are left as they are."""
        if len(parts) == 1:
            return parts[0]
        total = self.empty(parts[0].arrays[0].shape, sum(part.count for part in parts))
        for part in parts:
            self.add(total, part)
        return total

    def add(self, total: Partial, part: Partial) -> None:
        """Merge `part` into `total`, and add the counts. Temporaries are kept small enough for the cache."""
        if self.merge_needs_temporaries:
            for slab in _slabs(total.arrays[0].shape):
                self.merge(total[slab], part[slab])
        else:
            self.merge(total, part)
        total.count += part.count

    def result(self, total: Partial, dtype: np.dtype[Any]) -> Values:
        """The finished result in `dtype`. The reduced axes are still there, with the length 1."""
        out = np.empty(total.arrays[0].shape, dtype)
        self.write_result(total, out)
        return out

    def write_result(self, total: Partial, out: Values) -> None:
        """Put the finished result into a contiguous array that has as many elements."""
        out = out.reshape(total.arrays[0].shape)
        slabs = _slabs(out.shape) if self.finish_needs_temporaries else [...]
        with np.errstate(invalid="ignore", divide="ignore"):
            for slab in slabs:
                out[slab] = self.finish(total[slab])

    def _count(self, values: Values) -> int:
        """How many of the values go into each element of the result."""
        return math.prod(values.shape[axis] for axis in self.axes)

    @property
    def _has_64_bits(self) -> bool:
        return self.input_dtype.itemsize == 8


def _add_arrays(total: Partial, part: Partial) -> None:
    for total_array, part_array in zip(total.arrays, part.arrays, strict=True):
        np.add(total_array, part_array, out=total_array, casting="unsafe")


@dataclass(frozen=True)
class Sum(Reduction):
    """`sum`, `mean` and `count_nonzero`. The arrays are the sum, and for `nanmean` how many were not NaN."""

    averages: bool = False
    counts_nonzero: bool = False

    @property
    def finish_needs_temporaries(self) -> bool:
        return self.averages

    def of(self, values: Values, rows: Any = None) -> Partial:
        count = self._count(values)
        valid_counts = []
        if self.counts_nonzero:
            values = values.astype(bool, copy=False)
        elif self.skips_nan:
            without_nan = self._of_values_without_nan(values)
            if without_nan is not None:
                return without_nan
            is_valid = values == values
            values = np.where(is_valid, values, 0)
            if self.averages:
                valid_counts.append(summed(is_valid, self.axes))
        elif self.averages and self._has_64_bits:  # integers that could overflow
            values = values.astype(float, copy=False)
        return Partial(count, [summed(values, self.axes), *valid_counts])

    def _of_values_without_nan(self, values: Values) -> Partial | None:
        """The partial result, by a far quicker way. None if there is a NaN among the values."""
        if not values.size or np.isnan(values.max()):
            return None
        count = self._count(values)
        sums = summed(values, self.axes)
        valid_counts = [np.broadcast_to(np.min_scalar_type(count).type(count), sums.shape)]
        return Partial(count, [sums, *valid_counts] if self.averages else [sums])

    def accumulators(self, count: int, is_small: bool) -> list[Accumulator]:
        dtype = np.dtype(bool) if self.counts_nonzero else self.input_dtype
        is_float = dtype.kind == "f" or (self.averages and dtype.itemsize == 8)
        accumulators = [Accumulator(_wide_float(is_small) if is_float else sum_dtype(dtype, count))]
        if self.skips_nan and self.averages:
            accumulators.append(Accumulator(np.min_scalar_type(count)))
        return accumulators

    def merge(self, total: Partial, part: Partial) -> None:
        _add_arrays(total, part)

    def finish(self, total: Partial) -> Values:
        if not self.averages:
            return total.arrays[0]
        count = total.arrays[1] if self.skips_nan else np.float64(total.count)
        mean: Values = total.arrays[0] / count
        return mean


@dataclass(frozen=True)
class IntegerVariance(Reduction):
    """`var` and `std` of small integers. The arrays are the exact sums of the values and of their squares."""

    ddof: float = 0
    takes_root: bool = False

    @property
    def _squares_dtype(self) -> np.dtype[Any]:
        return np.dtype(f"u{2 * self.input_dtype.itemsize}")

    def of(self, values: Values, rows: Any = None) -> Partial:
        squares = values.astype(self._squares_dtype)  # a negative one wraps around, and its square wraps back
        np.multiply(squares, squares, out=squares)
        return Partial(self._count(values), [summed(values, self.axes), summed(squares, self.axes)])

    def accumulators(self, count: int, is_small: bool) -> list[Accumulator]:
        return [Accumulator(sum_dtype(dtype, count)) for dtype in (self.input_dtype, self._squares_dtype)]

    def merge(self, total: Partial, part: Partial) -> None:
        _add_arrays(total, part)

    def finish(self, total: Partial) -> Values:
        """Both sums are first taken about the integer nearest to the mean, so that no digits cancel."""
        count = total.count
        sums, squares = (array.astype(np.int64) for array in total.arrays)
        centre = np.rint(sums / count).astype(np.int64)
        centred_sums = sums - centre * count
        squares -= centre * (sums + centred_sums)
        squared_deviations = squares - centred_sums * (centred_sums / count)
        variance: Values = squared_deviations / np.float64(max(count - self.ddof, 0))
        return np.sqrt(variance) if self.takes_root else variance


class _Moments(NamedTuple):
    """The arrays of a partial result of `Variance`, by name."""

    mean: Values  # less the `offset`, if there is one
    squared_deviations: Values  # from the mean, summed
    count: Any  # of the values that are not NaN: an array if those are skipped, and else a number
    offset: Any  # None unless the values have 64 bits


@dataclass(frozen=True)
class Variance(Reduction):
    """`var` and `std` by the updates of Welford and Chan. The arrays are those of `_Moments`.

    Values that fill a double are taken about one of them, the offset, so that a large mean costs no digits.
    """

    ddof: float = 0
    takes_root: bool = False
    merge_needs_temporaries = True

    def _moments(self, partial: Partial) -> _Moments:
        mean, squared_deviations, *others = partial.arrays
        count = others[0] if self.skips_nan else partial.count
        offset = others[-1] if self._has_64_bits else None
        return _Moments(mean, squared_deviations, count, offset)

    def of(self, values: Values, rows: Any = None) -> Partial:
        count = self._count(values)
        if count == 1 and not self.skips_nan:  # one frame, which needs no arithmetic
            zeros = np.broadcast_to(0.0, values.shape)
            if self._has_64_bits:
                return Partial(1, [zeros, zeros, values.astype(float, copy=False)])
            return Partial(1, [values, zeros])

        is_valid = values == values if self.skips_nan else None
        offsets = []
        if self._has_64_bits:
            floats = values.astype(float, copy=False)
            offsets.append(self._offset(floats, count))
            deviations = floats - offsets[0]
            del floats
        else:
            deviations = values.astype(float)
        valid_counts = []
        if is_valid is not None:
            deviations[~is_valid] = 0
            valid_counts.append(summed(is_valid, self.axes))
        if count == 1:
            return Partial(1, [deviations, np.broadcast_to(0.0, values.shape), *valid_counts, *offsets])

        divisor = np.maximum(valid_counts[0], 1) if valid_counts else count
        mean = summed(deviations, self.axes) / divisor
        deviations -= mean
        deviations *= deviations if is_valid is None else deviations * is_valid
        return Partial(count, [mean, summed(deviations, self.axes), *valid_counts, *offsets])

    def _offset(self, values: Values, count: int) -> Values:
        """One of the values along the reduced axes: the first, or with NaN skipped the largest."""
        if self.skips_nan and count > 1:
            return reduced(np.fmax, values, self.axes)
        return values[tuple(slice(1 if axis in self.axes else None) for axis in range(values.ndim))]

    def accumulators(self, count: int, is_small: bool) -> list[Accumulator]:
        accumulators = [Accumulator(_wide_float(is_small)), Accumulator(_wide_float(is_small))]
        if self.skips_nan:
            accumulators.append(Accumulator(np.min_scalar_type(count)))
        if self._has_64_bits:
            accumulators.append(Accumulator(float))
        return accumulators

    def merge(self, total: Partial, part: Partial) -> None:
        """Merge by Chan's formula for `n` old and `m` new values whose means differ by `delta`.

        The mean moves by ``delta * m / (n + m)``. The squared deviations gain ``delta * n`` times that.
        """
        old, new = self._moments(total), self._moments(part)
        if self._has_64_bits:
            delta = self._delta_with_offsets(old, new, is_one_element=part.count == 1)
        else:
            delta = new.mean - old.mean
        weight_of_new = new.count / np.maximum(np.add(old.count, new.count, dtype=old.mean.dtype), 1)
        shift = delta * weight_of_new
        np.add(old.mean, shift, out=old.mean)
        shift *= old.count  # in place, to spare temporaries
        delta *= shift
        np.add(old.squared_deviations, delta, out=old.squared_deviations)
        if part.count > 1:
            np.add(old.squared_deviations, new.squared_deviations, out=old.squared_deviations)
        if self.skips_nan:
            np.add(old.count, new.count, out=old.count)

    def _delta_with_offsets(self, old: _Moments, new: _Moments, is_one_element: bool) -> Values:
        """The new mean less the old one.

        Where the old moments stand for no value yet, they take the new offset.
        """
        if self.skips_nan or old.count == 0:
            np.copyto(old.offset, new.offset, where=np.equal(old.count, 0))
        delta: Values = np.subtract(new.offset, old.offset, dtype=old.mean.dtype)
        if self.skips_nan:
            delta[new.count == 0] = 0
        delta -= old.mean
        if self.skips_nan or not is_one_element:  # a lone element is its own offset
            delta += new.mean
        return delta

    def finish(self, total: Partial) -> Values:
        moments = self._moments(total)
        degrees_of_freedom = np.subtract(moments.count, self.ddof, dtype=float)
        divisor_if_none = np.nan if self.skips_nan else 0  # as in NumPy
        divisor = np.where(degrees_of_freedom > 0, degrees_of_freedom, divisor_if_none)
        # An infinity less the mean is NaN, even where the updates never had to subtract the two.
        is_finite = np.isfinite(moments.mean)
        if self._has_64_bits:
            is_finite &= np.isfinite(moments.offset)
        variance: Values = np.where(is_finite, moments.squared_deviations / divisor, np.nan)
        return np.sqrt(variance) if self.takes_root else variance


@dataclass(frozen=True)
class Extreme(Reduction):
    """`min` and `max`, and `all` and `any`, which are the same of truth values.

    The one array is the extreme.
    """

    is_max: bool = True
    is_logical: bool = False

    @property
    def finish_needs_temporaries(self) -> bool:
        return False

    @property
    def _ufunc(self) -> np.ufunc:
        if self.is_logical or self.input_dtype.kind == "b":
            return np.logical_or if self.is_max else np.logical_and
        if self.skips_nan:
            return np.fmax if self.is_max else np.fmin
        return np.maximum if self.is_max else np.minimum

    def of(self, values: Values, rows: Any = None) -> Partial:
        if self.is_logical:
            values = values.astype(bool, copy=False)
        return Partial(self._count(values), [reduced(self._ufunc, values, self.axes)])

    def accumulators(self, count: int, is_small: bool) -> list[Accumulator]:
        return [Accumulator(bool if self.is_logical else self.input_dtype)]

    def merge(self, total: Partial, part: Partial) -> None:
        extreme, new_extreme = total.arrays[0], part.arrays[0]
        if total.count:
            self._ufunc(extreme, new_extreme, out=extreme)
        else:
            extreme[...] = new_extreme

    def finish(self, total: Partial) -> Values:
        return total.arrays[0]


@dataclass(frozen=True)
class ExtremeRow(Reduction):
    """`argmin` and `argmax` over time.

    The arrays are the extreme and its row, and with NaN skipped whether all values were NaN.
    """

    is_max: bool = True
    length: int = 0  # of the axis of time
    merge_needs_temporaries = True

    def of(self, values: Values, rows: Any = None) -> Partial:
        (time_axis,) = self.axes
        count = self._count(values)
        all_nan = []
        if self.skips_nan:
            is_nan = values != values
            all_nan.append(reduced(np.logical_and, is_nan, self.axes))
            values = np.where(is_nan, -np.inf if self.is_max else np.inf, values)
        rows = rows.astype(np.min_scalar_type(self.length))
        if count == 1:
            return Partial(1, [values, np.broadcast_to(rows[0], values.shape), *all_nan])

        rising = np.argsort(rows)  # so that the lowest row wins among equals
        values = values.take(rising, time_axis)
        find_extreme = np.argmax if self.is_max else np.argmin
        positions = find_extreme(values, time_axis, keepdims=True)
        extremes = np.take_along_axis(values, positions, time_axis)
        return Partial(count, [extremes, rows[rising][positions], *all_nan])

    def accumulators(self, count: int, is_small: bool) -> list[Accumulator]:
        accumulators = [Accumulator(self.input_dtype), Accumulator(np.min_scalar_type(self.length))]
        if self.skips_nan:
            accumulators.append(Accumulator(bool, initial=True))
        return accumulators

    def merge(self, total: Partial, part: Partial) -> None:
        """Take the part's extreme and row where they win.

        As in NumPy, NaN beats all, and so does the first of equals.
        """
        best, best_row = total.arrays[:2]
        new, new_row = part.arrays[:2]
        wins: Any = True
        if total.count:
            is_earlier = new_row < best_row
            is_better = new > best if self.is_max else new < best
            wins = is_better | ((new == best) & is_earlier)
            if self.input_dtype.kind == "f":
                wins |= np.isnan(new) & (is_earlier | ~np.isnan(best))
        np.copyto(best, new, where=wins)
        np.copyto(best_row, new_row, where=wins)
        if self.skips_nan:
            total.arrays[2] &= part.arrays[2]

    def finish(self, total: Partial) -> Values:
        if self.skips_nan and total.arrays[2].any():
            raise ValueError("All-NaN slice encountered")
        return total.arrays[1]


def reduction_for(
    function: Callable[..., Any], operand: Expression, axis_map: AxisMap, keywords: Mapping[str, Any]
) -> Reduction | None:
    """The way to do one of NumPy's reductions a part at a time. None if there is no such way."""
    name = getattr(function, "__name__", "")
    kind = name.removeprefix("nan").replace("amin", "min").replace("amax", "max")
    if getattr(np, name, None) is not function or not _can_go_in_parts(kind, operand, keywords):
        return None

    dtype = operand.dtype
    axes = tuple(axis for axis, result_axis in enumerate(axis_map) if result_axis is None)
    count = math.prod(operand.shape[axis] for axis in axes)
    skips_nan = name.startswith("nan") and dtype.kind == "f"
    if kind in ("sum", "mean", "count_nonzero"):
        if _overflows_unlike_numpy(kind, dtype, count, keywords.get("dtype")):
            return None
        return Sum(axes, dtype, skips_nan, averages=kind == "mean", counts_nonzero=kind == "count_nonzero")
    if kind in ("var", "std"):
        squares_fit_int64 = (
            dtype.kind != "f" and dtype.itemsize <= 2 and count < 2 ** (62 - 16 * dtype.itemsize)
        )
        variance = IntegerVariance if squares_fit_int64 else Variance
        return variance(axes, dtype, skips_nan, ddof=keywords.get("ddof", 0), takes_root=kind == "std")
    if kind in ("min", "max", "any", "all"):
        return Extreme(
            axes, dtype, skips_nan, is_max=kind in ("max", "any"), is_logical=kind in ("any", "all")
        )
    if kind in ("argmin", "argmax") and axes == (operand.axis,):
        return ExtremeRow(axes, dtype, skips_nan, is_max=kind == "argmax", length=len(operand))
    return None


def _can_go_in_parts(kind: str, operand: Expression, keywords: Mapping[str, Any]) -> bool:
    """True if the keywords and the dtypes are such that partial results give what NumPy would."""
    if keywords.keys() - {"axis", "keepdims", "dtype", "ddof"} or operand.masked or 0 in operand.shape:
        return False
    asked_dtype = np.dtype(keywords.get("dtype"))  # float64 if none is asked for
    if not is_plain(operand.dtype) or not is_plain(asked_dtype):
        return False
    # NumPy would first round floats to an integer dtype, or divide in it. Only integers add up the same.
    is_sum_of_integers = kind == "sum" and operand.dtype.kind != "f" and asked_dtype.kind != "b"
    return asked_dtype.kind == "f" or is_sum_of_integers


def _overflows_unlike_numpy(kind: str, dtype: np.dtype[Any], count: int, asked_dtype: Any) -> bool:
    """True if a sum of `count` large integers could overflow 64 bits here, where NumPy's result would not."""
    if dtype.kind == "f" or dtype.itemsize <= 2 or count < 2 ** (63 - 8 * dtype.itemsize):
        return False
    if dtype.itemsize < 8:
        return True
    # A mean of 64 bits is summed in floats, and a plain sum wraps around just as NumPy's does.
    return kind == "sum" and np.dtype(asked_dtype or int).kind == "f"


def is_plain(dtype: np.dtype[Any]) -> bool:
    """True for truth values, integers and floats of up to 64 bits, in the machine's byte order."""
    return dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype.isnative


def _wide_float(is_small: bool) -> Any:
    """The dtype for a total of floats.

    Small totals take many additions each, and more digits cost them nothing.
    """
    return np.longdouble if is_small else np.float64


def _slabs(shape: tuple[int, ...]) -> list[Any]:
    """Keys that cut an array of this shape into parts that fit the cache."""
    if math.prod(shape) <= SLAB_ELEMENTS:
        return [...]
    axis = next(axis for axis, size in enumerate(shape) if size > 1)
    step = max(1, SLAB_ELEMENTS * shape[axis] // math.prod(shape))
    return [(*[slice(None)] * axis, slice(start, start + step)) for start in range(0, shape[axis], step)]
