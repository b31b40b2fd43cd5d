"""Turn a call of NumPy's `median`, `percentile` or `quantile` over time into a fold: see Note [Quantiles]."""

from dataclasses import replace
from typing import Any

import numpy as np
from dask.base import is_dask_collection
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import NDArray

from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.operation import Operation
from videoarray._expressions.nodes.selection import Take
from videoarray._expressions.quantiles.definition import METHODS, Quantiles
from videoarray._expressions.reductions import is_plain
from videoarray._expressions.rules import VIEWS, by_name
from videoarray._expressions.targets import Fold, Target
from videoarray._model.identity import token_of

FUNCTIONS = (np.median, np.nanmedian, np.percentile, np.nanpercentile, np.quantile, np.nanquantile)

_KEYWORDS = {"q", "axis", "method", "keepdims", "overwrite_input"}
# Earlier releases work with a plain number `q` in the dtype of an array of floats, and later ones in doubles.
_ROUNDS_Q_TO_DTYPE = np.lib.NumpyVersion(np.__version__) < "2.4.0"


def quantile_fold(
    function: Any, expression: Expression, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Target | None:
    """The target of ``function(array, *args, **kwargs)``. None if it is left to the rules, or to dask.

    Arguments that NumPy refuses raise NumPy's error.
    """
    keywords = by_name(function, args, kwargs)
    if keywords.get("weights", 0) is None:
        del keywords["weights"]
    if keywords.keys() - _KEYWORDS or any(map(is_dask_collection, keywords.values())):
        return None
    if expression.masked or not is_plain(expression.dtype) or 0 in expression.shape:
        return None

    ndim = len(expression.shape)
    sample = function(np.zeros([1] * ndim, expression.dtype), **keywords)
    axis = keywords.get("axis")
    axes = tuple(sorted(normalize_axis_tuple(range(ndim) if axis is None else axis, ndim)))
    if expression.axis not in axes:
        return None
    fractions = _fractions(function, keywords.get("q"), expression.dtype)
    method = keywords.get("method", "linear") if "q" in keywords else "median"
    if fractions is None or method not in (*METHODS, "median"):
        return None

    shape = list(fractions.shape)
    keeps_axes = sample.ndim == fractions.ndim + ndim
    for number, size in enumerate(expression.shape):
        if number not in axes:
            shape.append(size)
        elif keeps_axes:
            shape.append(1)
    name = function.__name__
    quantiles = Quantiles(axes, expression.dtype, name.startswith("nan"), tuple(fractions.flat), method)
    token = token_of(
        expression.token, name, axes, method, fractions.dtype, fractions.tobytes(), shape, sample.dtype
    )
    fold = Fold(quantiles, tuple(shape), sample.dtype, name, token)
    return Target(_narrowed(expression), fold)


def _fractions(function: Any, q: Any, dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """`q` from 0 to 1, in the dtype in which NumPy works with it. None if it is of an unusual dtype."""
    if function in (np.median, np.nanmedian):
        return np.array(0.5)
    given_dtype = np.asarray(q).dtype
    if given_dtype.kind not in "iu" and given_dtype not in (np.float32, np.float64):
        return None
    follows_dtype = _ROUNDS_Q_TO_DTYPE and dtype.kind == "f"
    if function in (np.percentile, np.nanpercentile):
        return np.asarray(np.true_divide(q, dtype.type(100) if follows_dtype else 100))
    if follows_dtype and isinstance(q, int | float):
        return np.asarray(q, dtype)
    return np.asarray(q, np.int64 if given_dtype.kind in "iu" else given_dtype)


def _narrowed(expression: Expression) -> Expression:
    """The same values without any cast that widens them, even under crops or xarray's transposing.

    They then have fewer bits to be found, and take less room.
    """
    views = []
    node = expression
    while isinstance(node, Take) or (isinstance(node, Operation) and node.function in VIEWS):
        views.append(node)
        node = node.operands[0]
    narrow = node.without_widening()
    if narrow is node:
        return expression
    for view in reversed(views):
        narrow = replace(
            view, operands=(narrow,), dtype=narrow.dtype, token=token_of(view.token, narrow.token)
        )
    return narrow
