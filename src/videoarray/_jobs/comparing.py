"""Whether two runs of a function gave the same rows, but for rounding.

Another GPU, or another version of a library, rounds otherwise. That moves every float a little, and now and
then tips a label, a pixel of a mask or a detection over its threshold.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# By the bits that their mantissas use, how far floats may move, as a share of their output's size.
TOLERANCES = {8: 2**-5, 11: 2**-7}  # bfloat16 and float16
TOLERANCE = 2**-9  # any others may have come through a GPU's TF32, which has 11 bits
VALUES_A_TIP = 50  # one in so many values that are not zero may differ by any amount
OUTLIER_FACTOR = 8  # a column that is so much larger than most has a unit of its own
MOST_MIXED_COLUMNS = 16  # a row with no more values may have several units, as a box and its score do


class Rows(NamedTuple):
    """One output: for each row an array, or None if that is not to be compared."""

    arrays: Sequence[NDArray[Any] | None]
    is_ragged: bool  # then each array has a row's items along its first axis


def differences(
    old: Mapping[str, Rows], new: Mapping[str, Rows], *, allows_tips: bool = True
) -> dict[str, int]:
    """The outputs that differ by more than rounding, each with the first row at which it does."""
    found = {}
    for name in {**old, **new}:
        if name in old and name in new and old[name].is_ragged == new[name].is_ragged:
            row = _first_difference(old[name], new[name], allows_tips)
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


def _first_difference(old: Rows, new: Rows, allows_tips: bool) -> int | None:
    rows, before, after = [], [], []
    recounted: dict[int, int] = {}  # by row, how many items have come or gone
    items = 0
    for row, (first, second) in enumerate(zip(old.arrays, new.arrays, strict=True)):
        if first is None or second is None:
            continue
        first, second = (first, second) if old.is_ragged else (first[None], second[None])
        items += len(first)
        if len(first) != len(second):
            recounted[row] = abs(len(first) - len(second))
        elif len(first):
            if first.shape != second.shape or _dtype_of(first) != _dtype_of(second):
                return row
            rows += [row] * len(first)
            before.append(first)
            after.append(second)
    if sum(recounted.values()) > allows_tips * items // VALUES_A_TIP:
        return min(recounted)
    if not rows:
        return None
    item = _first_moved_item(np.concatenate(before), np.concatenate(after), allows_tips)
    if item is not None and old.is_ragged:  # detections of nearly equal score may have changed places
        before, after = ([np.sort(items, axis=0) for items in side] for side in (before, after))
        if _first_moved_item(np.concatenate(before), np.concatenate(after), allows_tips) is None:
            return None
    return None if item is None else rows[item]


def _dtype_of(array: NDArray[Any]) -> str:
    return array.dtype.name if array.dtype.kind in "biufc" else "object"


def _first_moved_item(before: NDArray[Any], after: NDArray[Any], allows_tips: bool) -> int | None:
    before, after = (values.reshape(len(values), math.prod(values.shape[1:])) for values in (before, after))
    is_moved = (before != after) & ~((before != before) & (after != after))
    count = int(np.count_nonzero(~(is_empty(before) & is_empty(after))))
    if is_moved.any() and before.dtype.kind in "iufc" and not _is_shifted(before, after, is_moved, count):
        with np.errstate(invalid="ignore", over="ignore"):  # infinities
            is_moved &= ~(abs(_widened(before) - _widened(after)) <= _tolerances(before, after))
    is_always_moved = before.dtype.kind in "fc" and (2 * is_moved.sum(axis=0) > max(2, len(before))).any()
    if is_always_moved or np.count_nonzero(is_moved) > allows_tips * count // VALUES_A_TIP:
        return int(is_moved.any(axis=1).argmax())
    return None


def _is_shifted(before: NDArray[Any], after: NDArray[Any], is_moved: NDArray[np.bool_], count: int) -> bool:
    """True if most integers have moved, all the same way. Rounding would move counts both ways."""
    if before.dtype.kind not in "iu" or 2 * np.count_nonzero(is_moved) <= count:
        return False
    return bool((after >= before).all() or (after <= before).all())


def _widened(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(np.result_type(values, np.float32))


def _tolerances(before: NDArray[Any], after: NDArray[Any]) -> Any:
    """How far rounding may move the values of each column."""
    sizes = np.nan_to_num(abs(_widened(before)), posinf=0).max(axis=0)
    if len(sizes) > MOST_MIXED_COLUMNS:
        usual = np.quantile(sizes, 0.9, method="lower") or sizes.max()
        sizes = np.maximum(sizes, min(sizes.max(), OUTLIER_FACTOR * usual))
    if before.dtype.kind != "f":
        return TOLERANCE * sizes
    values = np.concatenate([before.ravel(), after.ravel()]).astype(np.float64)
    values = values[np.isfinite(values)]
    if (values * 16 % 1).any():  # whole numbers and simple fractions are short without being rounded
        mantissas = np.frexp(values)[0]
        for bits, tolerance in TOLERANCES.items():
            if not (mantissas * 2**bits % 1).any():
                return tolerance * sizes
    return TOLERANCE * sizes
