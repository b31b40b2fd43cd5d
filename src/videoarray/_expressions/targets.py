"""What an array stands for: the rows of an expression, its only row, or a reduction of its rows over time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.reductions import Partial, Reduction


@dataclass(frozen=True, eq=False)
class Fold:
    """A reduction over time that goes frame by frame, with the `shape` and `dtype` that NumPy gives it."""

    reduction: Reduction
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    name: str  # of NumPy's function
    token: str  # stands for the expression that is reduced, too

    def result(self, total: Partial) -> Any:
        """NumPy's result, from the partial result of all rows. It is a scalar if it has no axes."""
        return self.reduction.result(total, self.dtype).reshape(self.shape)[()]


@dataclass(frozen=True, eq=False)
class Target:
    """The rows of an `expression`, or with a `fold` their reduction over time."""

    expression: Expression
    fold: Fold | None = None
    is_single: bool = False  # the expression has one row, and the array has no axis for it, as in ``x[5]``

    @property
    def token(self) -> str:
        return self.fold.token if self.fold else self.expression.token

    @property
    def dashboard_name(self) -> str:
        """A word for the last thing that is done to the frames, besides selecting from them."""
        if self.fold:
            return self.fold.name
        node = self.expression
        while node.dashboard_name is None:
            node = node.operands[0]
        return node.dashboard_name

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.fold.dtype if self.fold else self.expression.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        if self.fold:
            return self.fold.shape
        return self.expression.row_shape if self.is_single else self.expression.shape

    @property
    def time_axis(self) -> int | None:
        """The array's axis of time. A fold and a single row have none."""
        return None if self.fold or self.is_single else self.expression.axis
