"""A dask array that knows the expression that it stands for.

Dask narrows only one basic slice of a source, and only with fusion on, which napari turns off. It also makes
a temporary of every chunk at every step. Here an operation that works frame by frame, or a selection, only
gives a longer expression, and the array's graph has one layer that evaluates it. All else is left to dask.
"""

import contextlib
import inspect
import operator
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np
from dask.array.core import Array as ClassicArray
from dask.array.lib import stride_tricks
from dask.array.ma import filled
from dask.utils import IndexCallable
from numpy.lib.stride_tricks import sliding_window_view

from videoarray._expressions import epochs, rewrites, rules, sparse_products
from videoarray._expressions.along_time import reducing, uniform
from videoarray._expressions.along_time.grouped import Grouped
from videoarray._expressions.along_time.padding import padding_of
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.rules import NumpyCall
from videoarray._expressions.targets import Target
from videoarray._expressions.traversal import walk
from videoarray._model.options import check_choice
from videoarray._planning import absent
from videoarray._planning.epochs import EpochOptions
from videoarray._planning.selecting import normalise
from videoarray._views import (
    along_time,
    calling_thread,
    dask_faults,
    groups,
    keys,
    labelled,
    memory_guard,
    numpy_calls,
    query_planning,
)
from videoarray._views.along_time import Bin
from videoarray._views.array_batches import batches_of
from videoarray._views.dask_arrays import classic_array
from videoarray._views.layers import ExpressionLayer
from videoarray._views.numpy_calls import is_plain_data
from videoarray._views.overlapping import map_overlap
from videoarray._views.points import Points, has_several_arrays
from videoarray._views.query_planning import from_classic, to_classic

if TYPE_CHECKING:
    import xarray

if sys.version_info >= (3, 12):
    _Metaclass = type
else:

    class _Metaclass(type):
        """Makes a class equal to dask's own, for the last xarray that runs on Python 3.11.

        That refuses to mix two types of chunked array (test_it_mixes_with_plain_dask_arrays_in_one_dataset).
        """

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is da.Array

        def __hash__(cls) -> int:
            return hash(da.Array)


class FrameArray(da.Array, metaclass=_Metaclass):
    """Behaves as any dask array. After a change in place (``x[0] = 0``) it forgets its expression."""

    _target: Target | None = None
    _bin: Bin | None = None  # if it is a reduction over time
    _padded: Expression | None = None  # if it is padded along time. Those rows have no frame to label them.
    _name_with_target = ""  # a change in place gives it another name

    def __array__(self, dtype: Any = None, copy: Any = None, **kwargs: Any) -> Any:
        """As dask's. But SciPy gets no values for ``matrix @ self``, so that it calls `__rmatmul__`."""
        if sparse_products.is_scipys_matmul(sys._getframe(1)):
            return np.empty((), object)
        # Under query planning, dask's class lacks this method.
        return ClassicArray.__array__(self, dtype, copy, **kwargs)

    def __dask_postcompute__(self) -> Any:
        return memory_guard.checked_postcompute(self, super().__dask_postcompute__())

    def __getitem__(self, key: Any) -> Any:
        """Index as NumPy does. Only xarray and dask get dask's order of axes: see Note [Order of axes]."""
        calling_module = sys._getframe(1).f_globals.get("__name__", "")
        has_dasks_rules = calling_module.partition(".")[0] in ("xarray", "dask")
        if has_several_arrays(key) and _has_known_shape(self) and not has_dasks_rules:
            return _at_points(self, Points(key, self.shape))
        result = _indexed(self, key)
        bin_before = _bin_of(self)
        if bin_before:
            result = _with_bin(result, bin_before.after_indexing(key))
        list_axis = keys.list_axis_to_move(key if isinstance(key, tuple) else (key,), self.ndim)
        if not list_axis or has_dasks_rules:
            return result
        return keys.with_axis_first(result, list_axis)

    @property
    def vindex(self) -> Any:
        """As dask's. But trials and points, as xarray asks for them, stay frame by frame."""

        def index(key: Any) -> Any:
            first, *others = key if isinstance(key, tuple) else (key,)
            expression = expression_of(self)
            has_time_first = expression is not None and expression.axis == 0
            is_int_array = isinstance(first, np.ndarray) and first.dtype.kind in "iu"
            if has_time_first and is_int_array and all(isinstance(item, slice) for item in others):
                return self[key]
            if expression is None or not has_several_arrays(key):
                return from_classic(to_classic(self).vindex[key])
            points = Points(key, self.shape)
            points.first_axis = 0  # as dask has it
            return _at_points(self, points)

        return IndexCallable(index)

    @property
    def _elemwise(self) -> Any:
        """What dask's own ufuncs, such as `dask.array.sqrt`, call to do their work."""
        by_dask = super()._elemwise

        def elemwise(function: Any, *args: Any, **kwargs: Any) -> Any:
            return _or_else(_by_evaluator(function, args, kwargs), lambda: by_dask(function, *args, **kwargs))

        return elemwise

    def __array_ufunc__(self, numpy_ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        result = None
        if method == "__call__":
            result = _by_evaluator(numpy_ufunc, inputs, kwargs)
            if result is None and all(map(is_plain_data, inputs)):
                result = dask_faults.with_dtype(numpy_ufunc, inputs, kwargs)
        if result is None:
            result = super().__array_ufunc__(numpy_ufunc, method, *inputs, **kwargs)
            result = dask_faults.corrected(numpy_ufunc, result, inputs, kwargs)
        return as_frame_array(result)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if all(issubclass(kind, da.Array | np.ndarray) for kind in types):
            result = _by_evaluator(function, args, kwargs)
            if result is None:
                result = dask_faults.by_another_way(function, args, kwargs)
            if result is not None:
                return as_frame_array(result)
            if function in reducing.FUNCTIONS and args:  # dask has their parameters in another order
                kwargs = rules.by_name(function, args[1:], kwargs)
                args = args[:1]
        result = super().__array_function__(function, types, args, kwargs)
        return as_frame_array(dask_faults.corrected(function, result, args, kwargs))

    def reshape(self, *shape: Any, order: str = "C", merge_chunks: bool = True, limit: Any = None) -> Any:
        """Reshape, with NumPy's `order`. Dask's own keywords say only how to chunk."""
        check_choice("order", order, ("C", "F"))
        sizes = shape[0] if len(shape) == 1 else shape
        if not np.isnan(self.size):  # NumPy's error for sizes that don't fit is clearer than dask's
            np.broadcast_to(False, self.shape).reshape(sizes)
        if order == "F":
            reversed_sizes = tuple(np.ravel(sizes).tolist())[::-1]
            return self.T.reshape(reversed_sizes, merge_chunks=merge_chunks, limit=limit).T
        result = _by_evaluator(np.reshape, (self, sizes), {})
        return _or_else(
            result, lambda: to_classic(self).reshape(*shape, merge_chunks=merge_chunks, limit=limit)
        )

    def transpose(self, *axes: Any) -> Any:
        order = axes[0] if len(axes) == 1 else axes
        result = _by_evaluator(np.transpose, (self, order if axes else None), {})
        return _or_else(result, lambda: to_classic(self).transpose(*axes))

    def filled(self, fill_value: Any = None) -> Any:
        """The array with `fill_value` in place of what is masked. `np.ma.filled` calls this."""
        result = _result_of(rules.elementwise(np.ma.filled, self, fill_value))
        return _or_else(result, lambda: filled(to_classic(self), fill_value))

    def map_overlap(
        self, func: Any, depth: Any, boundary: Any = None, trim: bool = True, **kwargs: Any
    ) -> Any:
        """As dask's. Where it can, the function runs on a batch of frames with the neighbours of `depth`."""
        expression = expression_of(self) or _padded_expression_of(self)
        result = map_overlap(self, expression, array_of, func, depth, boundary, trim, kwargs)
        return as_frame_array(result)

    def batches(
        self,
        size: int = 32,
        *,
        frames: Any = None,
        clip: tuple[int, int] | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        shard: tuple[int, int] = (0, 1),
        start: int = 0,
    ) -> epochs.Batches:
        """Yield ``(frames, batch)``, where ``batch`` is ``self[frames]``, as in `VideoArray.batches`."""
        options = EpochOptions.checked(size, frames, clip, shuffle, seed, shard, start)
        return batches_of(self, video_expression_of(self), options)

    def to_xarray(self) -> "xarray.DataArray":
        """A lazy DataArray with the time and the frame number of each row, as in `VideoArray.to_xarray`."""
        expression = video_expression_of(self)
        if expression is None:
            raise ValueError(
                "this array has no times: it is a single frame, a reduction over time, or a result of plain "
                "dask. Give it dimensions and coordinates with xarray.DataArray(array, coords, dims)."
            )
        return labelled.label_rows(expression, self)

    def compute(self, **kwargs: Any) -> Any:
        """As dask's, but it raises MemoryError at once if the result cannot fit."""
        memory_guard.check_before_compute(self)
        classic = to_classic(self) if query_planning.IS_ON else self
        layer = classic.dask.layers.get(classic.name)
        if not kwargs and isinstance(layer, ExpressionLayer) and calling_thread.is_needed(layer):
            return calling_thread.compute(layer)
        return ClassicArray.compute(classic, **kwargs)

    def persist(self, **kwargs: Any) -> Any:
        """As dask's, but it raises MemoryError at once if the chunks cannot fit."""
        memory_guard.check_before_persist(self, kwargs)
        return as_frame_array(_dasks_method(self, "persist")(**kwargs))

    def to_delayed(self, optimize_graph: bool = True) -> Any:
        """As dask's, but culling waits for `compute`, so that a block is read without those before it."""
        classic = to_classic(self) if query_planning.IS_ON else self
        return ClassicArray.to_delayed(classic, optimize_graph=False)

    def copy(self) -> Any:
        copy = _new_frame_array(self, _target_of(self))
        copy._padded = _padded_expression_of(self)
        return _with_bin(copy, _bin_of(self))

    def __reduce__(self) -> Any:
        target = _target_of(self)
        if target is None and query_planning.IS_ON:
            return as_frame_array, (to_classic(self),)
        if target is None:
            return super().__reduce__()
        # Each node comes after its operands, so that pickle need not recurse.
        return _unpickled, (walk(target.expression), target.is_single)


def _unpickled(nodes: list[Expression], is_single: bool) -> Any:
    return _array_for(Target(nodes[-1], is_single=is_single))


def array_of(expression: Expression) -> Any:
    """The dask array of an expression's rows."""
    return _array_for(Target(expression))


def expression_of(array: Any) -> Expression | None:
    """The expression of a `FrameArray` that has an axis of time and was not changed in place. Else None."""
    target = _target_of(array)
    return None if target is None or target.is_single else target.expression


def video_expression_of(array: Any) -> Expression | None:
    """As `expression_of`, but a reduction over time that is a video's only bin has one too."""
    as_bin = _bin_of(array)
    return expression_of(array) or (as_bin.as_only_row(array.shape) if as_bin else None)


def as_frame_array(result: Any) -> Any:
    """Make a plain dask array a `FrameArray` with no expression, for our indexing and guard on memory.

    Anything else is returned as it is.
    """
    if isinstance(result, FrameArray) or not isinstance(result, da.Array | ClassicArray):
        return result
    if isinstance(result, ClassicArray):
        result = from_classic(result)
    return _new_frame_array(memory_guard.with_guarded_rechunking(result), None)


def _array_for(target: Target) -> Any:
    """The dask array of a target. That of a fold forgets it, since no expression can be built on it."""
    classic = groups.cut_along_lags(target)
    array = from_classic(classic_array(target) if classic is None else classic)
    return _new_frame_array(array, None if target.fold else target)


def _target_of(array: Any) -> Target | None:
    if isinstance(array, FrameArray) and array._name_with_target == array.name:
        return array._target
    return None


def _bin_of(array: Any) -> Bin | None:
    if isinstance(array, FrameArray) and array._name_with_target == array.name:
        return array._bin
    return None


def _padded_expression_of(array: Any) -> Expression | None:
    if isinstance(array, FrameArray) and array._name_with_target == array.name:
        return array._padded
    return None


def _padded_array(expression: Expression) -> Any:
    """The array of a padded expression. It is plain dask for all but the windows and bins that it is for."""
    array = _new_frame_array(from_classic(classic_array(Target(expression))), None)
    array._padded = expression
    return array


def _with_bin(array: Any, as_bin: Bin | None) -> Any:
    """Have a new array remember which reduction over time it is."""
    if isinstance(array, FrameArray):
        array._bin = as_bin
    return array


def _new_frame_array(array: Any, target: Target | None) -> Any:
    """A new `FrameArray` with the blocks of a dask array, which stands for `target`."""
    if not isinstance(array, da.Array):  # an entry in dask's `array_plugins` has replaced it
        return array
    result = query_planning.with_class(array, FrameArray)
    if isinstance(result, FrameArray):  # likewise
        result._target = target
        result._name_with_target = result.name
    return result


def _has_known_shape(array: Any) -> bool:
    return not np.isnan(array.size)


def _or_else(result: Any, by_dask: Callable[[], Any]) -> Any:
    """The evaluator's result, or if there is none, dask's."""
    return as_frame_array(by_dask()) if result is None else result


def _by_evaluator(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The lazy result of a NumPy function, as a longer expression or a fold. None if it is left to dask."""
    if not all(map(is_plain_data, (*args, *kwargs.values()))):
        return None
    expression = expression_of(args[0]) if args else None
    if expression is None and args and isinstance(args[0], FrameArray) and not _padded_expression_of(args[0]):
        expression = along_time.rows_of_plain_dask(function, args[0], args[1:], kwargs)
        if expression is not None:
            args = (array_of(expression), *args[1:])
    reduction = along_time.reduction_call(function, expression, args[1:], kwargs) if expression else None
    result = _lazy(along_time.reduced(reduction)) if reduction else None
    if result is None:
        # Where NumPy or a rule objects to the arguments, dask will say why.
        with contextlib.suppress(ValueError, TypeError, IndexError, OverflowError, AttributeError):
            result = _by_rule(function, args, kwargs)
    if result is not None and reduction and reduction.expression.axis in reduction.axes:
        return _with_bin(result, Bin(reduction))
    return result


def _by_rule(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The lazy result of a function that indexes, rearranges time or has a rule. None for any other."""
    first, *others = args or (None,)
    if function in keys.INDEXING_FUNCTIONS and isinstance(first, FrameArray):
        selection = keys.INDEXING_FUNCTIONS[function](*args, **kwargs)
        if selection is not None:
            return selection
    expression = expression_of(first) or _padded_expression_of(first)
    target = along_time.rearranged(function, expression, others, kwargs) if expression else None
    if target is not None and padding_of(target.expression):
        return _padded_array(target.expression)
    if function in (np.stack, np.concatenate) and isinstance(first, list | tuple):
        target = along_time.joined_bins(function, list(map(_bin_of, first)), *others, **kwargs)
    if target is not None:
        return _array_for(target)
    rule = rules.rule_for(function)
    return _result_of(rule(*args, **kwargs)) if rule else None


def _lazy(result: Any) -> Any:
    """A target or a classic dask array as a `FrameArray`. None stays None."""
    return _array_for(result) if isinstance(result, Target) else as_frame_array(result)


def _result_of(call: NumpyCall | None) -> Any:
    """The lazy result of the call that a rule has given, if any. None if it is left to dask."""
    if call is None:
        return None
    expressions = {}
    for position in call.axes:
        array = call.arguments[position]
        if not _has_known_shape(array):
            return None
        expression = expression_of(array)
        if expression is not None:
            expressions[position] = expression
    if not expressions:
        return None

    of_frames = groups.frame_by_frame(call, expressions, array_of, _expression_of_call)
    if of_frames is not None:
        return array_of(of_frames)
    if any(map(groups.has_long_groups, expressions.values())):
        return None
    quicker_form = uniform.with_columns(call, expressions)
    if quicker_form is not None:
        return array_of(quicker_form) if isinstance(quicker_form, Expression) else _result_of(quicker_form)

    leading = numpy_calls.leading_position(call, expressions)
    quicker_result = rewrites.rewritten(call, expressions[leading], array_of)
    if quicker_result is not None:
        return quicker_result
    target = numpy_calls.target_of_call(call, expressions, leading)
    return None if target is None else _array_for(target)


def _expression_of_call(call: NumpyCall) -> Expression | None:
    return expression_of(_result_of(call))


def _indexed(array: Any, key: Any) -> Any:
    """``array[key]``, in which the axis of a list stays in its place: see Note [Order of axes]."""
    items = key if isinstance(key, tuple) else (key,)
    masked_key = absent.split_masked_key(key)
    if any(map(keys.is_for_dask, items)):
        return as_frame_array(da.Array.__getitem__(array, key))
    if masked_key:
        return _with_absent_frames(array, *masked_key)

    array_ndims = [np.ndim(item) for item in items if np.ndim(item)]
    if len(array_ndims) == 1 and array_ndims[0] > 1 and _has_known_shape(array):
        return as_frame_array(keys.by_nd_array(array, key, _indexed))
    target = _target_of(array)
    if target is not None:
        if len(array_ndims) > 1:  # xarray relies on this refusal of dask's
            raise NotImplementedError("dask indexes with one list at a time; use .vindex or a VideoArray")
        full_key = normalise(key, array.shape)
        if isinstance(target.expression, Grouped) and not target.is_single:
            return _array_for(groups.indexed(target.expression, full_key))
        return _array_for(keys.indexed(target, full_key))

    has_new_axis = any(item is None for item in items)
    if has_new_axis and array_ndims and _has_known_shape(array):  # older releases of dask get this wrong
        full_key = [item for item in normalise(key, array.shape) if item is not Ellipsis]
        basic_key, list_key = keys.in_two_steps(full_key)
        return as_frame_array(to_classic(array)[basic_key][list_key])
    return as_frame_array(da.Array.__getitem__(array, key))


def _at_points(array: Any, points: Points) -> Any:
    """``array[key]`` for a key with several arrays."""
    array = _indexed(array, points.basic_key)
    expression = expression_of(array)
    if expression is None or not points.indices[0].size:
        return as_frame_array(points.by_vindex(to_classic(array)))
    if expression.axis in points.axes:
        return points.one_a_frame(array, expression.axis, _result_of)
    return points.within_frames(array)


def _with_absent_frames(array: Any, numbers: Any, mask: Any, other_items: tuple[Any, ...]) -> Any:
    """``array[masked_numbers, *other_items]``: the frames, all masked where their numbers are."""
    frames = array[(numbers.ravel(), *other_items)]
    row_mask = mask.reshape(-1, *[1] * (frames.ndim - 1))
    result = _result_of(rules.elementwise(absent.blanked, frames, row_mask))
    if result is None:
        lazy_mask = da.from_array(row_mask, (frames.chunks[0], *row_mask.shape[1:]))
        meta = np.ma.masked_array(frames._meta)
        result = as_frame_array(da.map_blocks(absent.blanked, frames, lazy_mask, meta=meta))
    expression = expression_of(result)
    if expression is not None:
        result = array_of(replace(expression, absent=mask.ravel()))
    if mask.ndim == 1:
        return result
    return result.reshape((*mask.shape, *result.shape[1:]))


def _dasks_method(array: Any, name: str) -> Any:
    """A method of the array as dask has it. One that query planning lacks is that of the classic array."""
    if hasattr(da.Array, name):
        return partial(getattr(da.Array, name), array)
    return getattr(to_classic(array), name)


def _define_method(name: str, function: Any, *, is_reflected: bool = False) -> None:
    """Give `FrameArray` a method that tries a NumPy function on the evaluator, and else calls dask's."""
    # Dask's classic class has them all, and says what their parameters are.
    classic_method = getattr(ClassicArray, name)
    takes_dasks_keywords = function in rules.REDUCTIONS or function in (np.cumsum, np.cumprod)

    @wraps(classic_method)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if takes_dasks_keywords:
            arguments = inspect.signature(classic_method).bind(self, *args, **kwargs).arguments
            numpy_keywords = {key: value for key, value in arguments.items() if key not in _NOT_FOR_NUMPY}
            result = _by_evaluator(function, (self,), numpy_keywords)
        else:
            result = _by_evaluator(function, (*args, self) if is_reflected else (self, *args), kwargs)
        if result is None and function is np.matmul:
            factors = (*args, self) if is_reflected else (self, *args)
            result = as_frame_array(dask_faults.with_sparse_matrix(*factors))
        if result is not None:
            return result
        result = _dasks_method(self, name)(*args, **kwargs)
        return as_frame_array(dask_faults.corrected(function, result, (self, *args), kwargs))

    setattr(FrameArray, name, method)


def _define_wrapping_method(name: str) -> None:
    """Give `FrameArray` a method that calls dask's, and makes a `FrameArray` of the result."""

    @wraps(getattr(ClassicArray, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return as_frame_array(_dasks_method(self, name)(*args, **kwargs))

    setattr(FrameArray, name, method)


def _route_sliding_windows() -> None:
    """Have dask's `sliding_window_view` try the evaluator first. For other arrays it stays as it is.

    xarray's `rolling` calls that function directly, and nothing in it gives a subclass a say.
    """
    module: Any = stride_tricks
    by_dask = module.sliding_window_view

    @wraps(by_dask)
    def routed(x: Any, window_shape: Any, axis: Any = None, *args: Any, **kwargs: Any) -> Any:
        result = _by_evaluator(sliding_window_view, (x, window_shape, axis), {})
        return by_dask(x, window_shape, axis, *args, **kwargs) if result is None else result

    module.sliding_window_view = routed


_route_sliding_windows()
_NOT_FOR_NUMPY = ("self", "split_every", "method")
_REFLECTED_OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.true_divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": operator.pow,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_OTHER_OPERATORS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}
_METHODS_NAMED_AS_IN_NUMPY = (
    *("astype", "clip", "round", "swapaxes", "squeeze", "repeat", "dot", "cumsum", "cumprod"),
    *("sum", "prod", "mean", "std", "var", "min", "max", "argmin", "argmax", "any", "all"),
)

for _name, _function in _REFLECTED_OPERATORS.items():
    _define_method(f"__{_name}__", _function)
    _define_method(f"__r{_name}__", _function, is_reflected=True)
for _name, _function in _OTHER_OPERATORS.items():
    _define_method(f"__{_name}__", _function)
for _name in _METHODS_NAMED_AS_IN_NUMPY:
    _define_method(_name, getattr(np, _name))
for _name in ("rechunk", "map_blocks", "view"):
    _define_wrapping_method(_name)
