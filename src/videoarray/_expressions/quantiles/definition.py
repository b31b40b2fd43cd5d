"""What a quantile is: where it lies among the sorted values, and how it is made of the two around it.

The arithmetic has NumPy's order and dtypes, so that the results are equal bit for bit.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from videoarray._expressions.reductions import Reduction, Values
from videoarray._model.index import Ints

# Alpha and beta of Hyndman and Fan, "Sample quantiles in statistical packages" (1996).
_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_ROUNDINGS: dict[str, Any] = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}
_OTHER_METHODS = ("linear", "midpoint", "inverted_cdf", "averaged_inverted_cdf", "closest_observation")
METHODS = (*_PLOTTING_POSITIONS, *_ROUNDINGS, *_OTHER_METHODS)


class Position(NamedTuple):
    """Where a quantile lies in each column of sorted values: at a `rank`, or between that and the next."""

    rank: Ints
    has_next: Values  # False where only the value at `rank` counts
    weight: Values | None  # of the next value. None if the method only picks a value.


@dataclass(frozen=True)
class Quantiles(Reduction):
    """`median`, `percentile` and `quantile` along some axes, of which time is one.

    It has no partial results, so one task gets all the rows: see Note [Quantiles]. `input_dtype` is the dtype
    that NumPy would see, and the rows may come in a narrower one.
    """

    fractions: tuple[np.number[Any], ...]  # from 0 to 1, in the dtype in which NumPy works with them
    method: str  # one of `METHODS`, or "median"

    def position(self, fraction: np.number[Any], counts: Ints) -> Position:
        """Where one of the `fractions` lies in columns that have so many values."""
        last_rank = np.maximum(counts - 1, 0)
        if self.method == "median":
            return Position(last_rank // 2, last_rank % 2 == 1, None)
        index, weight = _index_and_weight(self.method, fraction, counts)
        rank = np.floor(index).astype(np.int64)
        is_within = (index >= 0) & (index < last_rank.astype(index.dtype))
        rank = np.where(is_within, rank, np.where(index < 0, 0, last_rank))
        return Position(rank, is_within & (weight is not None), weight)

    def value(self, position: Position, at_rank: Values, at_next: Values, dtype: np.dtype[Any]) -> Values:
        """The quantile in `dtype`, from the values at its rank and at the next."""
        lower = at_rank.astype(self.input_dtype)
        upper = np.where(position.has_next, at_next, at_rank).astype(self.input_dtype)
        if self.method == "median":
            return np.where(position.has_next, np.mean([lower, upper], axis=0), lower.astype(dtype))
        weight = position.weight
        if weight is None:
            return lower.astype(dtype)
        difference = upper - lower
        from_lower = lower + difference * weight.astype(dtype)
        from_upper = upper - difference * (1 - weight).astype(dtype)
        nearer: Values = np.where(weight >= 0.5, from_upper, from_lower)
        return nearer


def _index_and_weight(method: str, fraction: Any, counts: Ints) -> tuple[Values, Values | None]:
    """The quantile's index among the sorted values, which need not be whole, and the next value's weight."""
    linear_index = (counts - 1).astype(fraction.dtype) * fraction
    scaled = counts.astype(fraction.dtype) * fraction
    if method in _ROUNDINGS:
        return _ROUNDINGS[method](linear_index.astype(float)), None
    if method == "inverted_cdf":
        return np.ceil(scaled - 1), None
    if method == "closest_observation":
        index = scaled - 1 - 0.5
        is_odd = index % 2 == 1
        return np.where(is_odd, index, np.floor(index) + 1), None
    if method == "averaged_inverted_cdf":
        index = scaled - 1
        return index, np.where(index % 1 == 0, 0.5, 1.0)
    if method == "midpoint":
        index = 0.5 * (np.floor(linear_index) + np.ceil(linear_index))
        return index, np.where(index % 1 == 0, 0.0, 0.5)
    if method == "linear":
        is_whole = linear_index.dtype.kind == "i"
        return linear_index, None if is_whole else linear_index - np.floor(linear_index)
    alpha, beta = _PLOTTING_POSITIONS[method]
    index = scaled + (alpha + fraction * (1 - alpha - beta)) - 1
    return index, index - np.floor(index)
