"""`batches` of a dask array."""

from typing import Any

from videoarray._expressions import epochs
from videoarray._expressions.nodes.base import Expression
from videoarray._planning.epochs import EpochOptions


def batches_of(array: Any, expression: Expression | None, options: EpochOptions) -> epochs.Batches:
    """The batches of a dask array, whose `expression` is None if it has none."""
    if expression is None or expression.axis != 0:
        raise ValueError(
            "batches needs an array that is made frame by frame and has time as its first axis. Use "
            "videoarray.apply for a function of your own, or do that step on each batch."
        )
    return epochs.batches(expression, options)
