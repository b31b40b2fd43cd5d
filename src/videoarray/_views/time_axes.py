"""Which of NumPy's operations work frame by frame, and where they put the axis of time.

Each rule takes the operands, which of them holds the frames, and its axis of time. It gives the result's axis
of time and each operand's, or None if the operation looks across frames. An operand that is the same for all
frames has None.
"""

import string
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

Operands = dict[int | str, Any]  # by position or keyword
Axes = tuple[int, dict[int | str, int]]
Rule = Callable[[Operands, int | str, int], Axes | None]


def ndim_of(operand: Any) -> int:
    return 0 if isinstance(operand, type) else int(getattr(operand, "ndim", 0))


def elementwise(operands: Operands, own: int | str, axis: int) -> Axes:
    from_end, length = ndim_of(operands[own]) - axis, operands[own].shape[axis]
    rows = {at: ndim_of(item) - from_end for at, item in operands.items() if ndim_of(item) >= from_end}
    ndim = max(map(ndim_of, operands.values()))
    return ndim - from_end, {at: row for at, row in rows.items() if operands[at].shape[row] == length}


def _along(default: int | None, *, reduces: bool, position: int = 1) -> Rule:
    """For operations along the axes that the argument `axis` names."""

    def rule(operands: Operands, own: int | str, axis: int) -> Axes | None:
        named = operands.get("axis", operands.get(position, default))
        settings = (item for at, item in operands.items() if at not in (0, "axis", position))
        if (
            named is None
            or own != 0
            or any(ndim_of(item) or isinstance(item, list | tuple) for item in settings)
        ):
            return None
        if axis in (others := normalize_axis_tuple(named, operands[0].ndim)):
            return None
        drops = reduces and not operands.get("keepdims")
        return axis - drops * sum(other < axis for other in others), {0: axis}

    return rule


def _rearranging(function: Any) -> Rule:
    """Finds where time goes by trying the function on an array that is longer only in that axis."""

    def rule(operands: Operands, own: int | str, axis: int) -> Axes | None:
        probe = np.empty([2 if other == axis else 1 for other in range(ndim_of(operands[own]))], bool)
        arguments = [probe, *(item for at, item in operands.items() if isinstance(at, int) and at)]
        moved = function(*arguments, **{at: item for at, item in operands.items() if isinstance(at, str)})
        return (moved.shape.index(2), {0: axis}) if own == 0 else None

    return rule


def _joining(*, adds_axis: bool) -> Rule:
    """For `stack` and `concatenate`, with their arrays as separate operands."""

    def rule(operands: Operands, own: int | str, axis: int) -> Axes | None:
        if (along := operands.get("axis", 0)) is None:
            return None
        along %= operands[own].ndim + adds_axis
        rows = {at: axis for at in operands if isinstance(at, int)}
        return (
            (axis + (adds_axis and along <= axis), dict(rows.items())) if adds_axis or along != axis else None
        )

    return rule


def _matmul(operands: Operands, own: int | str, axis: int) -> Axes | None:
    mine, other = operands[own], operands[1 if own == 0 else 0]
    if axis >= mine.ndim - 2:
        return (axis, {0: axis}) if own == 0 and axis == mine.ndim - 2 and ndim_of(other) <= 2 else None
    return (axis, {own: axis}) if ndim_of(other) <= 2 else elementwise(operands, own, axis)


def _dot(operands: Operands, own: int | str, axis: int) -> Axes | None:
    return (axis, {0: axis}) if own == 0 and axis < operands[0].ndim - 1 and ndim_of(operands[1]) else None


def _einsum(operands: Operands, own: int | str, axis: int) -> Axes | None:
    if not isinstance(formula := operands[0], str) or "->" not in formula or isinstance(own, str):
        return None
    if any(isinstance(item, list | tuple) for item in operands.values()):
        return None
    inputs, output = formula.replace(" ", "").split("->")
    spare, terms = "".join(c for c in string.ascii_letters if c not in formula), {}
    for at, term in enumerate(inputs.split(","), 1):
        hidden = ndim_of(operands[at]) - len(term) + 3
        terms[at] = term.replace("...", spare[len(spare) - hidden :])
    output = output.replace("...", "".join(c for c in spare if c in "".join(terms.values())))
    letter, length = terms[own][axis], operands[own].shape[axis]
    if letter not in output or any(term.count(letter) > 1 for term in terms.values()):
        return None
    rows = {at: term.index(letter) for at, term in terms.items() if letter in term}
    return output.index(letter), {at: row for at, row in rows.items() if operands[at].shape[row] == length}


def _named(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_REDUCTIONS = "sum prod mean std var min max argmin argmax"
METHODS: dict[str, Rule] = {
    **{f"__{side}{name}__": elementwise for name in _BINARY for side in ("", "r")},
    **_named("__lt__ __le__ __gt__ __ge__ __eq__ __ne__ __neg__ __pos__ __abs__ __invert__", elementwise),
    **_named("astype clip round", elementwise),
    **_named(f"{_REDUCTIONS} any all", _along(None, reduces=True)),
    **_named("cumsum cumprod", _along(None, reduces=False)),
    "transpose": _rearranging(np.ndarray.transpose),
    "swapaxes": _rearranging(np.swapaxes),
    "dot": _dot,
}
FUNCTIONS: dict[str, Rule] = {
    **_named("where clip round around nan_to_num isclose real imag angle", elementwise),
    **_named(f"{_REDUCTIONS} any all amin amax median ptp count_nonzero average", _along(None, reduces=True)),
    **{f"nan{name}": _along(None, reduces=True) for name in (*_REDUCTIONS.split(), "median")},
    **_named("cumsum cumprod flip", _along(None, reduces=False)),
    **{
        name: _rearranging(getattr(np, name)) for name in ("transpose", "moveaxis", "swapaxes", "expand_dims")
    },
    "norm": _along(None, reduces=True, position=2),
    "diff": _along(-1, reduces=False, position=2),
    "repeat": _along(None, reduces=False, position=2),
    "stack": _joining(adds_axis=True),
    "concatenate": _joining(adds_axis=False),
    "matmul": _matmul,
    "dot": _dot,
    "einsum": _einsum,
}
# To these, any list is an array.
OF_ARRAYS_ALONE = (elementwise, _matmul, _dot, FUNCTIONS["stack"], FUNCTIONS["concatenate"])
