"""Whether two runs of a function gave the same rows, but for rounding.

Another machine, or another version of a library, rounds otherwise. That moves every float a little, and now
and then *flips* a label, a pixel of a mask or a detection over its threshold.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MOST_MIXED_COLUMNS = 16  # a row with no more values may have several units, as a box and its score do
OUTLIER_FACTOR = 8  # a column that is so much larger than most has a unit of its own
# By the bits of their mantissas, the least that bfloat16 and float16 may move, as a share of their size.
SHORT_FLOATS = {8: 2**-5, 11: 2**-7}
# On six videos, other rounding moved the outputs of ResNet-50 in bfloat16 up to 1.7 times as far as perturbed
# frames did, with or without a softmax. Changing one layer's weights by 30% moved them at least 2.9 times.
REACH_FACTOR = 2.5
MOST_REACH = 0.5  # an output that any change replaces, such as a JPEG's bytes, shows nothing of rounding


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


Outputs = dict[str, Rows]  # by name
Changed = dict[str, int]  # some outputs, each with the first row at which it differs


class _Pairs(NamedTuple):
    """The items of one output from two runs. Only rows that have as many items as they had are paired."""

    before: list[NDArray[Any]]
    after: list[NDArray[Any]]
    rows: list[int]  # of each paired item
    recounted: dict[int, int]  # for the other rows, how many items have come or gone
    item_count: int
    misfit: int | None  # the first row whose items have another shape or dtype


def first_rows(outputs: Outputs, count: int) -> Outputs:
    return {name: rows._replace(arrays=rows.arrays[:count]) for name, rows in outputs.items()}


def differences(old: Outputs, new: Outputs, tolerance: Tolerance) -> Changed:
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


def within_reach(first: Outputs, others: Sequence[Outputs], perturbed: Outputs) -> set[str]:
    """The outputs that are about as near to `first` in all the `others` as they are from perturbed frames.

    Deep in a network of short floats, the least change makes all later values round otherwise, as another GPU
    does. How far that moves an output depends on the network, and on what follows it, such as a softmax.
    """
    found = set()
    for name, rows in first.items():
        reach = np.minimum(REACH_FACTOR * _distances(rows, perturbed.get(name)), MOST_REACH)
        if all((_distances(rows, run.get(name)) <= reach).all() for run in others):
            found.add(name)
    return found


def _distances(old: Rows, new: Rows | None) -> NDArray[np.float64]:
    """The share of the items that have come or gone, and how far the others' values have moved on average.

    A float moves by a share of its output's size. Any other value moves by 1 if it differs.
    """
    if new is None or new.is_ragged != old.is_ragged:
        return np.ones(2)
    pairs = _paired(old, new)
    if pairs.misfit is not None:
        return np.ones(2)
    moved = 0.0
    if pairs.rows:
        before, after = _as_table(pairs.before), _as_table(pairs.after)
        moves = _is_unequal(before, after).astype(float)
        if before.dtype.kind in "fc":
            with np.errstate(all="ignore"):
                moves = np.fmin(moves, abs(_widened(before) - _widened(after)) / _sizes(before))
        moved = float(moves.sum()) / max(1, moves.size)
    return np.array([sum(pairs.recounted.values()) / max(1, pairs.item_count), moved])


def is_empty(values: NDArray[Any]) -> NDArray[np.bool_]:
    """For each value, True if it is zero, -1, NaN or an empty text, as when nothing was found."""
    if values.dtype.kind in "biufc":
        return np.asarray((values == 0) | (values == -1) | (values != values))
    return np.array([not len(item) for item in values.flat], bool).reshape(values.shape)


def _paired(old: Rows, new: Rows) -> _Pairs:
    before, after, rows = [], [], []
    recounted, item_count, misfit = {}, 0, None
    for row, (first, second) in enumerate(zip(old.arrays, new.arrays, strict=True)):
        if first is None or second is None:
            continue
        if not old.is_ragged:
            first, second = first[None], second[None]
        item_count += len(first)
        if len(first) != len(second):
            recounted[row] = abs(len(first) - len(second))
        elif len(first):
            if first.shape != second.shape or _dtype_of(first) != _dtype_of(second):
                misfit = row
                break
            rows += [row] * len(first)
            before.append(first)
            after.append(second)
    return _Pairs(before, after, rows, recounted, item_count, misfit)


def _first_difference(old: Rows, new: Rows, tolerance: Tolerance) -> int | None:
    pairs = _paired(old, new)
    if pairs.misfit is not None:
        return pairs.misfit
    if sum(pairs.recounted.values()) > tolerance.flips * pairs.item_count:
        return min(pairs.recounted)
    item = _first_moved_item(pairs.before, pairs.after, tolerance) if pairs.rows else None
    if item is not None and old.is_ragged:  # detections of nearly equal score may have changed places
        before, after = ([np.sort(items, axis=0) for items in side] for side in (pairs.before, pairs.after))
        if _first_moved_item(before, after, tolerance) is None:
            return None
    return None if item is None else pairs.rows[item]


def _dtype_of(array: NDArray[Any]) -> str:
    return array.dtype.name if array.dtype.kind in "biufc" else "object"


def _first_moved_item(old: list[NDArray[Any]], new: list[NDArray[Any]], tolerance: Tolerance) -> int | None:
    """The first item that has moved beyond rounding, if more have than a few flips explain."""
    before, after = _as_table(old), _as_table(new)
    is_moved = _is_unequal(before, after)
    value_count = np.count_nonzero(~(is_empty(before) & is_empty(after)))
    is_mostly_moved = 2 * np.count_nonzero(is_moved) > value_count
    is_shifted = before.dtype.kind in "iu" and is_mostly_moved and _is_one_way(before, after)
    if is_moved.any() and before.dtype.kind in "iufc" and (tolerance.allows_shift or not is_shifted):
        with np.errstate(invalid="ignore", over="ignore"):  # infinities
            distances = abs(_widened(before) - _widened(after))
            allowed = max(tolerance.relative, _rounding_of(before, after)) * _sizes(before)
            is_moved &= ~(distances <= allowed)
            if before.dtype.kind in "fc":  # most of a softmax is near zero, and makes no room for flips
                value_count = np.count_nonzero(np.fmax(abs(before), abs(after)) > allowed.max())
    # Flips come here and there, so they explain no column of floats that has moved in most rows.
    has_moved_column = before.dtype.kind in "fc" and (2 * is_moved.sum(axis=0) > max(2, len(before))).any()
    if has_moved_column or np.count_nonzero(is_moved) > tolerance.flips * value_count:
        return int(is_moved.any(axis=1).argmax())
    return None


def _is_unequal(before: NDArray[Any], after: NDArray[Any]) -> NDArray[np.bool_]:
    """For each value, True if it differs. NaN equals NaN."""
    return np.asarray((before != after) & ~((before != before) & (after != after)))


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
