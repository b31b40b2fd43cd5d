"""`batches` of a dask array."""

from typing import Any

from videoarray._expressions import epochs
from videoarray._expressions.nodes.base import Expression
from videoarray._planning.epochs import EpochOptions
from videoarray._views.dask_operands import rows_of


def batches_of(array: Any, expression: Expression | None, options: EpochOptions) -> epochs.Batches:
    """The batches of a dask array, whose `expression` is None if it has none."""
    if expression is None:
        expression = rows_of(array)
    if expression.axis != 0:
        raise ValueError(
            f"batches needs an array that has time as its first axis, not as axis {expression.axis}. Move it "
            "there with np.moveaxis."
        )
    return epochs.batches(expression, options)
