"""Small steps for building operations on nodes, where no dask array is at hand."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions import calls, rules
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.operation import Operation
from videoarray._expressions.rules import NumpyCall


def stand_in(expression: Expression) -> NDArray[Any]:
    """An array that has the expression's shape and takes no memory. A rule needs no more."""
    return np.broadcast_to(False, expression.shape)


def applied(function: Any, expression: Expression, *args: Any) -> Operation:
    """The node for ``function(expression, *args)``, which must have a rule and work frame by frame."""
    call = rules.RULES[function](stand_in(expression), *args)
    assert call is not None
    time_axis = call.axes[0][expression.axis]
    assert time_axis is not None
    return calls.operation(call, time_axis, {0: expression})


def elementwise(function: Any, first: Expression, second: Expression, *settings: Any) -> Operation:
    """The node for a function of each element of two operands that have time on the same axis."""
    call = rules.elementwise(function, stand_in(first), stand_in(second), *settings)
    assert call is not None
    return calls.operation(call, first.axis, {0: first, 1: second})


def with_operands(operation: Operation, operands: Sequence[Expression]) -> Operation:
    """The same call on other operands, which may differ in their rows, their dtype and their masks."""
    axes = dict(zip(operation.positions, operation.axes, strict=True))
    call = NumpyCall(operation.function, operation.arguments, axes, dict(operation.keywords))
    return calls.operation(call, operation.axis, dict(zip(operation.positions, operands, strict=True)))
