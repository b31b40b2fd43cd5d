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
from functools import wraps
from typing import Any

import dask.array as da
import numpy as np
from dask.base import is_dask_collection
from dask.tokenize import tokenize
from dask.utils import IndexCallable, has_keyword
from numpy.lib.array_utils import normalize_axis_index

from videoarray._expressions import epochs, operations, rewrites, rules
from videoarray._expressions.nodes import Expression, distinct, is_lazy, walk
from videoarray._expressions.overlap import overlapped
from videoarray._expressions.parts import chunk_edges
from videoarray._expressions.reductions import Fold
from videoarray._expressions.rules import NumpyCall
from videoarray._model.options import check_choice
from videoarray._planning import absent
from videoarray._planning.epochs import EpochOptions
from videoarray._planning.selecting import normalise
from videoarray._reading.frame_reader import task_name
from videoarray._runtime.memory import check_fits
from videoarray._views import calling_thread, dask_faults, keys
from videoarray._views.layers import ExpressionLayer, graph_of
from videoarray._views.operands import DaskOperand, plain

MOST_CONSTANT_BYTES = 2**29  # every task holds all of a constant, so a larger lazy one is left to dask


class _LikeDask(type):
    """Makes a class equal to dask's own. Some releases of xarray refuse to mix two types of chunked array."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is da.Array

    def __hash__(cls) -> int:
        return hash(da.Array)


class FrameArray(da.Array, metaclass=_LikeDask):
    """Behaves as any dask array. After a change in place (``x[0] = 0``) it forgets its expression."""

    # Its name at the time, its expression, and whether it is that expression's only row.
    _made: tuple[str, Expression | None, bool]

    def __getitem__(self, key: Any) -> Any:
        """The axes come in NumPy's order. xarray and dask count on dask's, where a list keeps its place."""
        items = key if isinstance(key, tuple) else (key,)
        result = self._indexed(key)
        axis = keys.list_axis_to_move(items, self.ndim) if max(map(np.ndim, items), default=0) == 1 else 0
        if not axis:
            return result
        calling_package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        return result if calling_package in ("xarray", "dask") else np.moveaxis(result, axis, 0)

    def _indexed(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        masked = absent.taken_apart(key)
        if any(map(keys.is_for_dask, items)):
            return guarded(super().__getitem__(key))
        if masked:
            return _with_absent(self, *masked)
        expression, is_single = _made_of(self)
        if [np.ndim(item) > 1 for item in items if np.ndim(item)] == [True] and not np.isnan(self.size):
            return guarded(keys.by_table(self, key))
        if expression is not None:
            if sum(np.ndim(item) > 0 for item in items) > 1:  # xarray relies on this refusal of dask's
                raise NotImplementedError("dask indexes with one list at a time; use .vindex or a VideoArray")
            return array_of(*keys.indexed(expression, is_single, normalise(key, self.shape)))
        has_new_axis_and_list = any(item is None for item in items) and any(map(np.ndim, items))
        if has_new_axis_and_list and not np.isnan(self.size):
            basic, lists = keys.in_two_steps(
                [item for item in normalise(key, self.shape) if item is not Ellipsis]
            )
            return guarded(plain(self[basic])[lists])  # older releases of dask get this wrong
        return guarded(super().__getitem__(key))

    @property
    def vindex(self) -> Any:
        """A single array of frames, as xarray gives for times by lags, reads just those frames."""

        def index(key: Any) -> Any:
            first, *rest = key if isinstance(key, tuple) else (key,)
            is_time = (own := expression_of(self)) and own.axis == 0 and isinstance(first, np.ndarray)
            if is_time and first.dtype.kind in "iu" and all(isinstance(item, slice) for item in rest):
                return self[key]
            return plain(self).vindex[key]

        return IndexCallable(index)

    @property
    def _elemwise(self) -> Any:
        """Dask's own ufuncs, such as `dask.array.sqrt`, call this."""
        return lambda function, *args, **kwargs: _either(
            _remembered(function, args, kwargs), lambda: da.core.elemwise(function, *args, **kwargs)
        )

    def __array_ufunc__(self, numpy_ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        found = _remembered(numpy_ufunc, inputs, kwargs) if method == "__call__" else None
        if found is None and method == "__call__" and all(map(_is_plain_data, inputs)):
            found = dask_faults.with_dtype(numpy_ufunc, inputs, kwargs)
        if found is None:
            found = da.Array.__array_ufunc__(self, numpy_ufunc, method, *inputs, **kwargs)
            found = dask_faults.corrected(numpy_ufunc, found, inputs, kwargs)
        return guarded(found)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if all(issubclass(kind, da.Array | np.ndarray) for kind in types):
            if (found := _remembered(function, args, kwargs)) is not None:
                return found
            if (found := dask_faults.in_its_place(function, args, kwargs)) is not None:
                return guarded(found)
            if function in rules.REDUCTIONS and args:  # dask has their parameters in another order
                args, kwargs = args[:1], rules.by_name(function, args[1:], kwargs)
        return guarded(
            dask_faults.corrected(
                function, super().__array_function__(function, types, args, kwargs), args, kwargs
            )
        )

    def reshape(self, *shape: Any, order: str = "C", merge_chunks: bool = True, limit: Any = None) -> Any:
        """It has NumPy's `order`, and dask's own keywords, which say only how to chunk."""
        check_choice("order", order, ("C", "F"))
        sizes = shape[0] if len(shape) == 1 else shape
        if order == "F":
            return self.T.reshape(
                tuple(np.ravel(sizes).tolist())[::-1], merge_chunks=merge_chunks, limit=limit
            ).T
        found = _remembered(np.reshape, (self, sizes), {})
        return _either(found, lambda: plain(self).reshape(*shape, merge_chunks=merge_chunks, limit=limit))

    def transpose(self, *axes: Any) -> Any:
        found = _remembered(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})
        return _either(found, lambda: plain(self).transpose(*axes))

    def filled(self, fill_value: Any = None) -> Any:
        """The array with `fill_value` in place of what is masked. `np.ma.filled` calls this."""
        found = _result_of(call) if (call := rules.elementwise(np.ma.filled, self, fill_value)) else None
        return _either(found, lambda: da.ma.filled(plain(self), fill_value))

    def map_overlap(
        self, func: Any, depth: Any, boundary: Any = None, trim: bool = True, **kwargs: Any
    ) -> Any:
        """The function runs on a batch of frames with the neighbours that `depth` declares."""
        depth, boundary = (_by_axis(setting, self.ndim) for setting in (depth, boundary))
        depths = da.overlap.coerce_depth(self.ndim, depth)
        kinds = da.overlap.coerce_boundary(self.ndim, boundary)
        if trim and kwargs.get("new_axis") is not None:
            return guarded(dask_faults.overlap_with_new_axes(plain(self), func, depths, kinds, kwargs))
        by_dask = plain(self).map_overlap(func, depth, boundary, trim, **kwargs)
        keywords = {name: value for name, value in kwargs.items() if name not in _OVERLAP_SETTINGS}
        if (
            (expression := expression_of(self))
            and trim
            and type(by_dask._meta) is np.ndarray
            and not keywords.keys() & {"chunks", "drop_axis", "new_axis"}
            and not any(has_keyword(func, name) for name in ("block_id", "block_info"))
            and not any(map(is_dask_collection, keywords.values()))
        ):
            pairs = [
                own if isinstance(own := depths[axis], tuple) else (own, own) for axis in range(self.ndim)
            ]
            kinds = [kinds.get(axis, "none") for axis in range(self.ndim)]
            if found := overlapped(expression, func, pairs, kinds, keywords, by_dask.dtype):
                return array_of(found)
        return guarded(by_dask)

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
        if not (expression := expression_of(self)) or expression.axis != 0:
            raise ValueError(
                "batches needs an array that is made frame by frame and has time as its first axis. Use "
                "videoarray.apply for a function of your own, or do that step on each batch."
            )
        return epochs.batches(expression, options)

    def compute(self, **kwargs: Any) -> Any:
        if not np.isnan(self.size):
            check_fits(self.shape, self.dtype, copies=2)  # the chunks, and then their concatenation
        layer = self.dask.layers.get(self.name)
        if not kwargs and isinstance(layer, ExpressionLayer) and calling_thread.is_needed(layer):
            return calling_thread.compute(layer)
        return super().compute(**kwargs)

    def to_delayed(self, optimize_graph: bool = True) -> Any:
        """The graph is culled only when blocks are computed, so that a block is read without those before."""
        return super().to_delayed(optimize_graph=False)

    def copy(self) -> Any:
        return _as_frame_array(self, *_made_of(self))

    def __reduce__(self) -> Any:
        expression, is_single = _made_of(self)
        # Each node comes after its operands, so that pickle need not recurse.
        return (_unpickled, (walk(expression), is_single)) if expression else super().__reduce__()


_OVERLAP_SETTINGS = ("dtype", "meta", "name", "token", "align_arrays", "allow_rechunk", "enforce_ndim")


def _by_axis(setting: Any, ndim: int) -> Any:
    """A depth or a boundary of `map_overlap`. Dask would ignore those of negative axes."""
    setting = setting[0] if isinstance(setting, list) else setting
    if not isinstance(setting, dict):
        return setting
    return {normalize_axis_index(axis, ndim): value for axis, value in setting.items()}


def _unpickled(nodes: list[Expression], is_single: bool) -> Any:
    return array_of(nodes[-1], is_single)


def _method(name: str, function: Any, *, is_reflected: bool = False) -> None:
    """Give `FrameArray` the method that does the same as a function. Its arguments are those of dask's."""
    if not (inherited := getattr(da.Array, name, None)):  # under query planning it lacks some
        return

    @wraps(inherited)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        found = None
        if function in rules.REDUCTIONS or function in (np.cumsum, np.cumprod):
            named = inspect.signature(inherited).bind(self, *args, **kwargs).arguments
            found = _remembered(function, (self,), {k: v for k, v in named.items() if k not in _DASKS_OWN})
        else:
            found = _remembered(function, (*args, self) if is_reflected else (self, *args), kwargs)
        operands = self, *args
        return _either(
            found, lambda: dask_faults.corrected(function, inherited(self, *args, **kwargs), operands, kwargs)
        )

    setattr(FrameArray, name, method)


def _keep_class(name: str) -> None:
    """Have one of dask's methods give a `FrameArray`, with our indexing and our guard on memory."""
    if not (inherited := getattr(da.Array, name, None)):
        return

    @wraps(inherited)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return guarded(inherited(self, *args, **kwargs))

    setattr(FrameArray, name, method)


_DASKS_OWN = ("self", "split_every", "method")
_BINARY = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide, "mod": np.remainder},
    **{"floordiv": np.floor_divide, "pow": operator.pow, "matmul": np.matmul, "xor": np.bitwise_xor},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "lshift": np.left_shift, "rshift": np.right_shift},
}
_OTHERS = {
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal},
    **{"ne": np.not_equal, "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert},
}
_NAMED = "astype clip round sum prod mean std var min max argmin argmax any all cumsum cumprod"
for _name, _function in (_BINARY | _OTHERS).items():
    _method(f"__{_name}__", _function)
for _name, _function in _BINARY.items():
    _method(f"__r{_name}__", _function, is_reflected=True)
for _name in (*_NAMED.split(), "swapaxes", "squeeze", "repeat", "dot"):
    _method(_name, getattr(np, _name))
for _name in ("persist", "rechunk", "map_blocks", "view"):
    _keep_class(_name)


def expression_of(array: Any) -> Expression | None:
    """None for any array but a `FrameArray` that has an axis of time and was not changed in place."""
    expression, is_single = _made_of(array)
    return None if is_single else expression


def _made_of(array: Any) -> tuple[Expression | None, bool]:
    made = getattr(array, "_made", None) if isinstance(array, FrameArray) else None
    return made[1:] if made and made[0] == array.name else (None, False)


def guarded(array: Any) -> Any:
    """A dask array as a `FrameArray`, which gives it the guard on memory."""
    return array if isinstance(array, FrameArray) else _as_frame_array(array, None, False)


def _as_frame_array(array: Any, expression: Expression | None, is_single: bool) -> Any:
    if not isinstance(array, da.Array) or da.array_expr_enabled():
        return array
    made = FrameArray(array.dask, array.name, array.chunks, meta=array._meta)
    if isinstance(made, FrameArray):  # an entry in `array_plugins` may have replaced it
        made._made = array.name, expression, is_single
    return made


def array_of(target: Expression | Fold, is_single: bool = False) -> Any:
    """The dask array of an expression, of its only row, or of a fold."""
    node = target.operand if isinstance(target, Fold) else target
    expression = None if isinstance(target, Fold) else target
    shape = node.row_shape if is_single else target.shape
    meta = np.empty((0,) * len(shape), target.dtype)
    meta = np.ma.masked_array(meta) if node.masked else meta
    if 0 in shape:
        return _as_frame_array(da.from_array(np.empty(shape, target.dtype), chunks=-1), expression, is_single)
    edges = np.array([0, len(node)])
    chunks: list[tuple[int, ...]] = [(size,) for size in shape]
    if expression and not is_single:
        edges = chunk_edges(node, range(len(node)))
        chunks[node.axis] = tuple(np.diff(edges).tolist())
    name = task_name(operations.name_of(target), node.origin.reader, target.token, edges.tobytes(), is_single)
    operands: dict[str, Any] = {own.token: own.values for own in distinct(node) if is_lazy(own)}  # type: ignore[attr-defined]
    layer = ExpressionLayer(
        name, target, edges, is_single, {token: own.input for token, own in operands.items()}
    )
    graph = graph_of(layer, [own.array for own in operands.values()])
    if not da.array_expr_enabled():
        return _as_frame_array(da.Array(graph, name, chunks, meta=meta), expression, is_single)
    from dask.array._array_expr._collection import from_graph  # query planning has no public way to do this

    return from_graph(dict(graph), meta, tuple(chunks), sorted(layer.get_output_keys()), name)


def _either(found: Any, by_dask: Callable[[], Any]) -> Any:
    return guarded(by_dask()) if found is None else found


def _remembered(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a NumPy function as a longer expression, or None if it is none."""
    if not all(map(_is_plain_data, (*args, *kwargs.values()))):
        return None
    # Where NumPy or a rule objects to the arguments, dask will say why.
    with contextlib.suppress(ValueError, TypeError, IndexError, OverflowError, AttributeError):
        if function in keys.SHIFTS:
            return keys.SHIFTS[function](*args, **kwargs) if isinstance(args[0], FrameArray) else None
        if (rule := rules.rule_for(function)) and (call := rule(*args, **kwargs)):
            return _result_of(call)
    return None


def _result_of(call: NumpyCall) -> Any:
    arrays = {at: call.arguments[at] for at in call.axes}
    timed = {at: node for at, array in arrays.items() if (node := expression_of(array))}
    if not timed or any(np.isnan(array.size) for array in arrays.values()):
        return None
    # The longest leads, since an array of one frame is broadcast.
    first = max(timed, key=lambda at: (call.axes[at][timed[at].axis] is not None, len(timed[at])))
    axis, length = call.axes[first][timed[first].axis], len(timed[first])
    if (quicker := rewrites.rewritten(call, timed[first], array_of)) is not None:
        return quicker
    if axis is None and call.function is rules.joined and len(timed) == len(arrays):
        return (joined := operations.concatenated(list(timed.values()), call.keywords)) and array_of(joined)
    if axis is None:
        fold = operations.fold(call, timed[first])
        return fold and array_of(fold)
    operands = {}
    for at, array in arrays.items():
        own = call.axes[at].index(axis) if axis in call.axes[at] else None
        if own is not None and array.shape[own] not in (1, length):
            return None
        own = own if own is not None and array.shape[own] == length else None
        if at in timed and timed[at].axis == own:
            operands[at] = timed[at]
        elif not isinstance(array, da.Array):  # it is kept as it is now, whatever becomes of it
            array = array if rules.needs_its_mask(call, at) else np.asarray(array)
            values = array.copy() if own is None else np.moveaxis(array, own, 0).copy()
            operands[at] = operations.operand(values, array, tokenize(values), own)
        elif own is None and array.nbytes > MOST_CONSTANT_BYTES:
            return None
        else:
            operands[at] = operations.operand(DaskOperand.of(array, own), array, array.name, own)
    return array_of(operations.operation(call, axis, operands))


def _is_plain_data(item: Any) -> bool:
    """False for an array of another library, such as xarray, which must have its own say."""
    if isinstance(item, list | tuple):
        return not any(isinstance(own, da.Array) for own in item) or all(map(_is_plain_data, item))
    if isinstance(item, da.Array):
        return isinstance(item._meta, np.ndarray | np.generic)
    if isinstance(item, np.ndarray):
        return type(item) in (np.ndarray, np.memmap, np.ma.MaskedArray)
    return isinstance(item, type) or not (hasattr(item, "__array_ufunc__") or is_dask_collection(item))


def _with_absent(array: Any, numbers: Any, mask: Any, rest: tuple[Any, ...]) -> Any:
    frames = array[(numbers.ravel(), *rest)]
    rows = mask.reshape(-1, *[1] * (frames.ndim - 1))
    call = rules.elementwise(absent.blanked, frames, rows)
    meta = np.ma.masked_array(frames._meta)
    frames = _either(
        call and _result_of(call),
        lambda: da.map_blocks(
            absent.blanked, frames, da.from_array(rows, (frames.chunks[0], *rows.shape[1:])), meta=meta
        ),
    )
    if expression := expression_of(frames):
        frames = array_of(replace(expression, absent=mask.ravel()))
    return frames if mask.ndim == 1 else guarded(plain(frames).reshape((*mask.shape, *frames.shape[1:])))
