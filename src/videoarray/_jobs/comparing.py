"""Decide whether two runs of a function gave the same rows, but for rounding.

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
# By the bits of their mantissas, the least that bfloat16 and float16 may move, as a fraction of their scale.
SHORT_FLOATS = {8: 2**-5, 11: 2**-7}
# On six videos, other rounding moved the outputs of ResNet-50 in bfloat16 up to 1.7 times as far as perturbed
# frames did, with or without a softmax. Changing one layer's weights by 30% moved them at least 2.9 times.
PERTURBATION_FACTOR = 2.5
MOST_DISTANCE = 0.5  # an output that any change replaces, such as a JPEG's bytes, shows nothing of rounding


class Tolerance(NamedTuple):
    """What counts as rounding."""

    relative: float  # how far a number may move, as a fraction of its output's scale
    flips: float  # the fraction of the non-empty values that may differ by any amount
    allows_shift: bool  # most integers may move the same way, as a mask's area does in a still scene


PLAIN = Tolerance(2**-9, 1 / 50, allows_shift=False)
# A GPU multiplies with 11 bits. With its inputs rounded so, ResNet-50's logits moved by up to 1.2% of the
# largest, and 3 of its 32 labels flipped. A change of its weights by 1% moved them by over 200%.
NETWORK = Tolerance(2**-5, 1 / 8, allows_shift=True)


class OutputRows(NamedTuple):
    """One output of the user's function: for each row an array, or None if that is not to be compared.

    A row of a ragged output has any number of *items*, such as detections. Any other row is one item.
    """

    arrays: Sequence[NDArray[Any] | None]
    is_ragged: bool  # then each array has a row's items along its first axis


Outputs = dict[str, OutputRows]  # by name
Changed = dict[str, int]  # the names of some outputs, each with the first row at which it differs


class _Pairs(NamedTuple):
    """The items of one output from two runs. Only rows that have as many items in both are paired."""

    before: list[NDArray[Any]]  # for each paired row, its items in the old run
    after: list[NDArray[Any]]  # and in the new run
    item_rows: list[int]  # for each paired item, its row
    count_changes: dict[int, int]  # for each row that is not paired, how many items have come or gone
    old_item_count: int
    mismatched_row: int | None  # the first whose items have another shape or dtype; pairing stops there


def first_rows(outputs: Outputs, count: int) -> Outputs:
    return {name: rows._replace(arrays=rows.arrays[:count]) for name, rows in outputs.items()}


def differences(old: Outputs, new: Outputs, tolerance: Tolerance) -> Changed:
    """The outputs that differ by more than rounding, each with the first row at which it does."""
    changed = {}
    for name in old | new:
        if name not in new:
            row = _first_row_with_items(old[name])
        elif name not in old:
            row = _first_row_with_items(new[name])
        else:
            row = _first_differing_row(old[name], new[name], tolerance)
        if row is not None:
            changed[name] = row
    return changed


def _first_row_with_items(output: OutputRows) -> int | None:
    """Where an output that only one run has first shows. A list without items may be missing from a run."""
    if not output.is_ragged:
        return 0
    for row, items in enumerate(output.arrays):
        if items is not None and len(items):
            return row
    return None


def within_perturbation(run: Outputs, references: Sequence[Outputs], perturbed: Outputs) -> set[str]:
    """The outputs of a `run` that are not much further from any of the `references` than from `perturbed`.

    `perturbed` is the same run on slightly changed frames. Deep in a network of short floats, the least
    change makes all later values round otherwise, as another GPU does. How far that moves an output depends
    on the network, and on what follows it, such as a softmax.
    """
    names = set()
    for name, output in run.items():
        allowed = np.minimum(PERTURBATION_FACTOR * _distances(output, perturbed.get(name)), MOST_DISTANCE)
        distances = (_distances(output, reference.get(name)) for reference in references)
        if all((distance <= allowed).all() for distance in distances):
            names.add(name)
    return names


def _distances(old: OutputRows, new: OutputRows | None) -> NDArray[np.float64]:
    """Two measures of how far apart two runs of an output are. Both are 1 if they cannot be compared.

    They are the fraction of the items that have come or gone, and the `_mean_move` of the rest.
    """
    if new is None or new.is_ragged != old.is_ragged:
        return np.ones(2)
    pairs = _paired(old, new)
    if pairs.mismatched_row is not None:
        return np.ones(2)
    come_or_gone = sum(pairs.count_changes.values()) / max(1, pairs.old_item_count)
    mean_move = _mean_move(_as_table(pairs.before), _as_table(pairs.after)) if pairs.item_rows else 0.0
    return np.array([come_or_gone, mean_move])


def _mean_move(before: NDArray[Any], after: NDArray[Any]) -> float:
    """How far values have moved on average: a float by a fraction of its scale, any other by 0 or 1."""
    moves = _is_unequal(before, after).astype(float)
    if before.dtype.kind in "fc":
        with np.errstate(all="ignore"):
            relative_moves = abs(_as_floats(before) - _as_floats(after)) / _column_scales(before)
            moves = np.fmin(moves, relative_moves)
    return float(moves.sum()) / max(1, moves.size)


def is_empty(values: NDArray[Any]) -> NDArray[np.bool_]:
    """For each value, True if it is zero, -1, NaN or an empty text, as when nothing was found."""
    if values.dtype.kind in "biufc":
        is_nan = values != values
        return np.asarray((values == 0) | (values == -1) | is_nan)
    return np.array([not len(item) for item in values.flat], bool).reshape(values.shape)


def _paired(old: OutputRows, new: OutputRows) -> _Pairs:
    """Match up the items of two runs of one output, row by row."""
    before = []
    after = []
    item_rows = []
    count_changes = {}
    old_item_count = 0
    mismatched_row = None
    for row, (old_items, new_items) in enumerate(zip(old.arrays, new.arrays, strict=True)):
        if old_items is None or new_items is None:
            continue
        if not old.is_ragged:
            old_items, new_items = old_items[None], new_items[None]
        old_item_count += len(old_items)
        if len(old_items) != len(new_items):
            count_changes[row] = abs(len(old_items) - len(new_items))
        elif len(old_items):
            if old_items.shape != new_items.shape or _dtype_name(old_items) != _dtype_name(new_items):
                mismatched_row = row
                break
            item_rows += [row] * len(old_items)
            before.append(old_items)
            after.append(new_items)
    return _Pairs(before, after, item_rows, count_changes, old_item_count, mismatched_row)


def _dtype_name(array: NDArray[Any]) -> str:
    """The name of a numeric dtype. All kinds of strings count as one dtype."""
    return array.dtype.name if array.dtype.kind in "biufc" else "object"


def _first_differing_row(old: OutputRows, new: OutputRows, tolerance: Tolerance) -> int | None:
    """The first row at which two runs of one output differ by more than rounding, if they do."""
    if old.is_ragged != new.is_ragged:
        return 0
    pairs = _paired(old, new)
    if pairs.mismatched_row is not None:
        return pairs.mismatched_row
    if sum(pairs.count_changes.values()) > tolerance.flips * pairs.old_item_count:
        return min(pairs.count_changes)
    if not pairs.item_rows:
        return None
    item = _first_moved_item(_as_table(pairs.before), _as_table(pairs.after), tolerance)
    if item is None:
        return None
    if old.is_ragged:  # detections of nearly equal score may have changed places
        sorted_before = _as_table([np.sort(items, axis=0) for items in pairs.before])
        sorted_after = _as_table([np.sort(items, axis=0) for items in pairs.after])
        if _first_moved_item(sorted_before, sorted_after, tolerance) is None:
            return None
    return pairs.item_rows[item]


def _first_moved_item(before: NDArray[Any], after: NDArray[Any], tolerance: Tolerance) -> int | None:
    """The first item that has moved beyond rounding, if more values have than a few flips explain.

    `before` and `after` are tables with a row for each item.
    """
    is_float = before.dtype.kind in "fc"
    is_moved = _is_unequal(before, after)
    non_empty_count = np.count_nonzero(~(is_empty(before) & is_empty(after)))
    is_mostly_moved = 2 * np.count_nonzero(is_moved) > non_empty_count
    is_shifted = before.dtype.kind in "iu" and is_mostly_moved and _all_moved_one_way(before, after)
    may_be_rounding = before.dtype.kind in "iufc" and (tolerance.allows_shift or not is_shifted)

    if may_be_rounding and is_moved.any():
        with np.errstate(invalid="ignore", over="ignore"):  # infinities
            distances = abs(_as_floats(before) - _as_floats(after))
            allowed = max(tolerance.relative, _short_float_rounding(before, after)) * _column_scales(before)
            is_moved &= ~(distances <= allowed)  # unlike `>`, this is true of NaN
            if is_float:  # most of a softmax is near zero, and makes no room for flips
                non_empty_count = np.count_nonzero(np.fmax(abs(before), abs(after)) > allowed.max())

    # Flips come here and there, so they explain no column of floats that has moved in most rows.
    has_moved_column = is_float and (2 * is_moved.sum(axis=0) > max(2, len(before))).any()
    has_too_many_flips = np.count_nonzero(is_moved) > tolerance.flips * non_empty_count
    if has_moved_column or has_too_many_flips:
        return int(is_moved.any(axis=1).argmax())
    return None


def _is_unequal(before: NDArray[Any], after: NDArray[Any]) -> NDArray[np.bool_]:
    """For each value, True if it differs. NaN equals NaN."""
    are_both_nan = (before != before) & (after != after)
    return np.asarray((before != after) & ~are_both_nan)


def _as_table(items_by_row: list[NDArray[Any]]) -> NDArray[Any]:
    """A two-dimensional array with the flattened values of one item in each of its rows."""
    items = np.concatenate(items_by_row)
    return items.reshape(len(items), math.prod(items.shape[1:]))


def _all_moved_one_way(before: NDArray[Any], after: NDArray[Any]) -> bool:
    return bool((after >= before).all() or (after <= before).all())


def _as_floats(values: NDArray[Any]) -> NDArray[Any]:
    """The values as float32 or wider, so that subtracting them cannot wrap around."""
    return values.astype(np.result_type(values, np.float32))


def _column_scales(table: NDArray[Any]) -> Any:
    """For each column, the magnitude to which its rounding is relative: its largest finite value.

    A wide table is taken to have one unit, as an embedding does. So its small columns get the scale of the
    largest, but for outliers.
    """
    scales = np.nan_to_num(abs(_as_floats(table)), posinf=0).max(axis=0)
    if len(scales) <= MOST_MIXED_COLUMNS:
        return scales
    usual_scale = np.quantile(scales, 0.9, method="lower") or scales.max()
    common_scale = min(scales.max(), OUTLIER_FACTOR * usual_scale)
    return np.maximum(scales, common_scale)


def _short_float_rounding(before: NDArray[Any], after: NDArray[Any]) -> float:
    """The relative tolerance for values that were computed as bfloat16 or float16, and 0 for all others.

    Whatever their dtype is now, such values show by their short mantissas.
    """
    if before.dtype.kind != "f":
        return 0
    values = np.concatenate([before.ravel(), after.ravel()]).astype(np.float64)
    values = values[np.isfinite(values)]
    if _are_whole(values * 16):  # whole numbers and simple fractions are short without being rounded
        return 0
    mantissas, _exponents = np.frexp(values)
    for mantissa_bits, relative_tolerance in SHORT_FLOATS.items():
        if _are_whole(mantissas * 2**mantissa_bits):
            return relative_tolerance
    return 0


def _are_whole(values: NDArray[Any]) -> bool:
    return not (values % 1).any()
