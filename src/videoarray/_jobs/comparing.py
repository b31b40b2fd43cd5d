"""Whether two runs of a function gave the same rows, but for rounding.

Another machine, or another version of a library, rounds otherwise. That moves every float a little, and now
and then *flips* a label, a pixel of a mask or a detection over its threshold.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MOST_MIXED_COLUMNS = 16  # a row with no more values may have several units, as a box and its score do
OUTLIER_FACTOR = 8  # a column that is so much larger than most has a unit of its own
# By the bits of their mantissas, the least that bfloat16 and float16 may move, as a share of their size.
SHORT_FLOATS = {8: 2**-5, 11: 2**-7}


class Tolerance(NamedTuple):
    """What counts as rounding."""

    relative: float  # how far a number may move, as a share of its output's size
    flips: float  # the share of the values that are not zero which may differ by any amount
    allows_shift: bool  # most integers may move the same way, as a mask's area does in a still scene


PLAIN = Tolerance(2**-9, 1 / 50, allows_shift=False)
# A GPU multiplies with 11 bits. With its inputs rounded so, ResNet-50's logits moved by up to 1.2% of the
# largest, and 3 of its 32 labels flipped. A change of its weights by 1% moved them by over 200%.
NETWORK = Tolerance(2**-5, 1 / 8, allows_shift=True)


class Rows(NamedTuple):
    """One output: for each row an array, or None if that is not to be compared."""

    arrays: Sequence[NDArray[Any] | None]
    is_ragged: bool  # then each array has a row's items along its first axis


def differences(old: Mapping[str, Rows], new: Mapping[str, Rows], tolerance: Tolerance) -> dict[str, int]:
    """The outputs that differ by more than rounding, each with the first row at which it does."""
    found = {}
    for name in {**old, **new}:
        if name in old and name in new and old[name].is_ragged == new[name].is_ragged:
            row = _first_difference(old[name], new[name], tolerance)
        elif (name in old) != (name in new) and (rows := old.get(name) or new[name]).is_ragged:
            row = next((at for at, items in enumerate(rows.arrays) if items is not None and len(items)), None)
        else:
            row = 0
        if row is not None:
            found[name] = row
    return found


def is_empty(values: NDArray[Any]) -> NDArray[np.bool_]:
    """For each value, True if it is zero, NaN or an empty text, as when nothing was found."""
    if values.dtype.kind in "biufc":
        return np.asarray((values == 0) | (values != values))
    return np.array([not len(item) for item in values.flat], bool).reshape(values.shape)


def _first_difference(old: Rows, new: Rows, tolerance: Tolerance) -> int | None:
    rows, before, after = [], [], []  # of the rows that have as many items as they had
    recounted: dict[int, int] = {}  # for the others, how many items have come or gone
    item_count = 0
    for row, (first, second) in enumerate(zip(old.arrays, new.arrays, strict=True)):
        if first is None or second is None:
            continue
        first, second = (first, second) if old.is_ragged else (first[None], second[None])
        item_count += len(first)
        if len(first) != len(second):
            recounted[row] = abs(len(first) - len(second))
        elif len(first):
            if first.shape != second.shape or _dtype_of(first) != _dtype_of(second):
                return row
            rows += [row] * len(first)
            before.append(first)
            after.append(second)
    if sum(recounted.values()) > tolerance.flips * item_count:
        return min(recounted)
    item = _first_moved_item(before, after, tolerance) if rows else None
    if item is not None and old.is_ragged:  # detections of nearly equal score may have changed places
        before, after = ([np.sort(items, axis=0) for items in side] for side in (before, after))
        if _first_moved_item(before, after, tolerance) is None:
            return None
    return None if item is None else rows[item]


def _dtype_of(array: NDArray[Any]) -> str:
    return array.dtype.name if array.dtype.kind in "biufc" else "object"


def _first_moved_item(old: list[NDArray[Any]], new: list[NDArray[Any]], tolerance: Tolerance) -> int | None:
    """The first item that has moved beyond rounding, if more have than a few flips explain."""
    before, after = _as_table(old), _as_table(new)
    is_moved = (before != after) & ~((before != before) & (after != after))
    value_count = np.count_nonzero(~(is_empty(before) & is_empty(after)))
    is_mostly_moved = 2 * np.count_nonzero(is_moved) > value_count
    is_shifted = before.dtype.kind in "iu" and is_mostly_moved and _is_one_way(before, after)
    if is_moved.any() and before.dtype.kind in "iufc" and (tolerance.allows_shift or not is_shifted):
        with np.errstate(invalid="ignore", over="ignore"):  # infinities
            distances = abs(_widened(before) - _widened(after))
            is_moved &= ~(distances <= max(tolerance.relative, _rounding_of(before, after)) * _sizes(before))
    # Flips come here and there, so they explain no column of floats that has moved in most rows.
    has_moved_column = before.dtype.kind in "fc" and (2 * is_moved.sum(axis=0) > max(2, len(before))).any()
    if has_moved_column or np.count_nonzero(is_moved) > tolerance.flips * value_count:
        return int(is_moved.any(axis=1).argmax())
    return None


def _as_table(parts: list[NDArray[Any]]) -> NDArray[Any]:
    items = np.concatenate(parts)
    return items.reshape(len(items), math.prod(items.shape[1:]))


def _is_one_way(before: NDArray[Any], after: NDArray[Any]) -> bool:
    return bool((after >= before).all() or (after <= before).all())


def _widened(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(np.result_type(values, np.float32))


def _sizes(table: NDArray[Any]) -> Any:
    """For each column, the size by which its rounding goes. In a wide row, the other columns count too."""
    sizes = np.nan_to_num(abs(_widened(table)), posinf=0).max(axis=0)
    if len(sizes) <= MOST_MIXED_COLUMNS:
        return sizes
    usual = np.quantile(sizes, 0.9, method="lower") or sizes.max()
    return np.maximum(sizes, min(sizes.max(), OUTLIER_FACTOR * usual))


def _rounding_of(before: NDArray[Any], after: NDArray[Any]) -> float:
    """How far these values may move if they were computed as short floats, whatever their dtype is now."""
    if before.dtype.kind != "f":
        return 0
    values = np.concatenate([before.ravel(), after.ravel()]).astype(np.float64)
    values = values[np.isfinite(values)]
    if not (values * 16 % 1).any():  # whole numbers and simple fractions are short without being rounded
        return 0
    mantissas = np.frexp(values)[0]
    return next((share for bits, share in SHORT_FLOATS.items() if not (mantissas * 2**bits % 1).any()), 0)
