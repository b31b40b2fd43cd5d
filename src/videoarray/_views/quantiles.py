"""The median, percentiles and quantiles over time."""

from typing import Any

import numpy as np

from videoarray._expressions.nodes.base import Expression

FUNCTIONS = (np.median, np.nanmedian, np.percentile, np.nanpercentile, np.quantile, np.nanquantile)


def over_time(function: Any, expression: Expression, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The dask array of ``function(array, *args, **kwargs)``. None if it is left to the rules, or to dask."""
    return None
