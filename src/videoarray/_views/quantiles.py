"""The dask array of a median, percentile or quantile over time."""

from typing import Any

from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.quantiles.calls import FUNCTIONS, quantile_fold
from videoarray._views.dask_arrays import classic_array

__all__ = ["FUNCTIONS", "over_time"]


def over_time(function: Any, expression: Expression, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The dask array of ``function(array, *args, **kwargs)``. None if it is left to the rules, or to dask."""
    target = quantile_fold(function, expression, args, kwargs)
    return None if target is None else classic_array(target)
