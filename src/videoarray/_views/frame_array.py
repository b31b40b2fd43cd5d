"""A dask array that knows how it was made from a video, so that a selection can be made from fewer frames.

Dask narrows only one basic slice of a source, and only with fusion on, which napari turns off. Here an array
keeps a recipe: the frames that it reads, or the operation that gave it, if that works frame by frame. To
select from the result is to select from the operands and do the operation again.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import dask.array as da
import numpy as np
from dask.base import is_dask_collection
from dask.utils import IndexCallable

from videoarray._model.identity import digest_of
from videoarray._model.index import Ints
from videoarray._planning import absent
from videoarray._planning.selecting import Frames, normalise
from videoarray._runtime.memory import check_fits
from videoarray._views import time_axes
from videoarray._views.dask_keys import in_two_steps, is_for_dask, tidy
from videoarray._views.masks import masked_blocks
from videoarray._views.recipes import ALL, Recipe, Replay, Signer, recipe_of
from videoarray._views.time_axes import Operands, Rule

MOST_STEPS = 50  # of operations upon operations that are remembered


class _LikeDask(type):
    """Makes a class equal to dask's own. Some releases of xarray refuse to mix two types of chunked array."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is da.Array

    def __hash__(cls) -> int:
        return hash(da.Array)


class FrameArray(da.Array, metaclass=_LikeDask):
    """Behaves as any dask array. After a change in place (``x[0] = 0``) it forgets its recipe."""

    _made: tuple[str, Recipe | None]  # its name at the time, and its recipe

    def __getitem__(self, key: Any) -> Any:
        recipe, items = recipe_of(self), key if isinstance(key, tuple) else (key,)
        masked = absent.taken_apart(key)
        if any(map(is_for_dask, items)):
            return with_recipe(super().__getitem__(key), None)
        if masked:
            return _with_absent(self, *masked)
        if [np.ndim(i) > 1 for i in items if np.ndim(i)] == [True]:
            return _by_table(self, key)
        if recipe:
            if sum(np.ndim(item) > 0 for item in items) > 1:  # xarray relies on this refusal of dask's
                raise NotImplementedError("dask indexes with one list at a time; use .vindex or a VideoArray")
            if (narrowed := recipe.narrowed(key)) is not None:
                return narrowed
            if recipe.axis is not None:
                return _indexed(self, recipe.axis, key)
        has_new_axis_and_list = any(item is None for item in items) and any(map(np.ndim, items))
        if has_new_axis_and_list and not np.isnan(self.size):
            basic, lists = in_two_steps([item for item in normalise(key, self.shape) if item is not Ellipsis])
            return with_recipe(_plain(self[basic])[lists], None)  # older releases of dask get this wrong
        return with_recipe(super().__getitem__(key), None)

    @property
    def vindex(self) -> Any:
        """A single array of frames, as xarray gives for times by lags, reads just those frames."""

        def index(key: Any) -> Any:
            first, *rest = key if isinstance(key, tuple) else (key,)
            is_time = (recipe := recipe_of(self)) and recipe.axis == 0 and isinstance(first, np.ndarray)
            if is_time and first.dtype.kind in "iu" and all(isinstance(item, slice) for item in rest):
                return self[key]
            return _plain(self).vindex[key]

        return IndexCallable(index)

    @property
    def _elemwise(self) -> Any:
        """Dask's own ufuncs, such as `dask.array.sqrt`, call this."""

        def call(function: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(function, np.ufunc) and function.nout == 1:
                return operate(function, time_axes.elementwise, args, kwargs)
            return da.core.elemwise(function, *args, **kwargs)

        return call

    def __array_ufunc__(self, numpy_ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        ufunc = numpy_ufunc
        rule = time_axes.FUNCTIONS.get(ufunc.__name__) if ufunc.signature else time_axes.elementwise
        is_call = method == "__call__" and ufunc.nout == 1 and "out" not in kwargs
        if is_call and rule and _are_plain_data(*inputs, *kwargs.values()):
            return operate(ufunc, rule, inputs, kwargs)
        return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        rule = time_axes.FUNCTIONS.get(function.__name__) if function.__module__ in _MODULES else None
        if (
            rule
            and kwargs.get("out") is None
            and not _has_array_settings(function, args, kwargs)
            and all(issubclass(kind, da.Array) or kind is np.ndarray for kind in types)
        ):
            if function in _JOINING and args:
                args, kwargs = tuple(args[0]), {**dict(zip(["axis"], args[1:], strict=False)), **kwargs}
            return operate(function, rule, args, kwargs)
        return super().__array_function__(function, types, args, kwargs)

    def __matmul__(self, other: Any) -> Any:
        return np.matmul(self, other) if _are_plain_data(other) else NotImplemented

    def __rmatmul__(self, other: Any) -> Any:
        return np.matmul(other, self) if _are_plain_data(other) else NotImplemented

    def compute(self, **kwargs: Any) -> Any:
        if not np.isnan(self.size):
            check_fits(self.shape, self.dtype, copies=2)  # the chunks, and then their concatenation
        return super().compute(**kwargs)

    def to_delayed(self, optimize_graph: bool = True) -> Any:
        """The graph is culled only when blocks are computed, so that a block is read without those before."""
        return super().to_delayed(optimize_graph=False)

    def copy(self) -> Any:
        return with_recipe(self, recipe_of(self))

    def __reduce__(self) -> Any:
        return (recipe_of(self) or super()).__reduce__()


def _remembering(name: str, rule: Rule) -> Any:
    @wraps(inherited := getattr(da.Array, name))
    def method(*args: Any, **kwargs: Any) -> Any:
        if _are_plain_data(*args, *kwargs.values()):
            return operate(name, rule, args, kwargs)
        return inherited(*args, **kwargs)

    return method


for _name, _rule in time_axes.METHODS.items():
    if hasattr(da.Array, _name):  # under query planning it lacks some
        setattr(FrameArray, _name, _remembering(_name, _rule))
_MODULES, _JOINING = ("numpy", "numpy.linalg"), (np.stack, np.concatenate)


def with_recipe(array: Any, recipe: Recipe | None) -> Any:
    """The same dask array as a `FrameArray`. Without a recipe it gains only the guard on memory."""
    if not isinstance(array, da.Array) or da.array_expr_enabled():
        return array
    made = FrameArray(array.dask, array.name, array.chunks, meta=array._meta)
    if isinstance(made, FrameArray):  # an entry in `array_plugins` may have replaced it
        made._made = array.name, recipe
    return made


@dataclass(frozen=True, eq=False)
class _Operation:
    """The recipe of an array that a function or a method made of others, frame by frame."""

    function: str | Callable[..., Any]
    operands: Operands
    axis: int
    axes: dict[int | str, int]  # of time, in the operands that have a row for each frame
    steps: int
    origin: tuple[Any, Frames]

    def signature(self, signer: Signer) -> str:
        name = getattr(self.function, "__name__", self.function)
        signatures = [
            (at, signer.of(item) if at in self.axes else signer.constant(item))
            for at, item in self.operands.items()
        ]
        return digest_of(name, signatures)

    def select(self, replay: Replay) -> Any:
        operands = {
            at: replay.of(item, self.axes[at]) if at in self.axes else replay.constant(item)
            for at, item in self.operands.items()
        }
        return operation(self.function, operands, self.axis, self.axes)

    def narrowed(self, key: Any) -> None:
        return None

    def __reduce__(self) -> Any:
        return operation, (self.function, self.operands, self.axis, self.axes)


def operate(
    function: str | Callable[..., Any], rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call a function or a method as on plain dask arrays, and remember it if it works frame by frame."""
    operands: Operands = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
    if kwargs.get("out") is not None:  # it is changed in place, so it must not be a stand-in
        return _call(function, {at: item if at == "out" else _plain(item) for at, item in operands.items()})
    is_a_formula = function is np.einsum and isinstance(args[0], str) and "optimize" not in kwargs
    if rule in time_axes.OF_ARRAYS_ALONE or is_a_formula:
        operands = {
            at: np.asarray(item) if isinstance(item, list | tuple) else item for at, item in operands.items()
        }
    # Operands are kept as they are now, whatever becomes of them. Dask would copy them just so.
    operands = {at: _snapshot(item) for at, item in operands.items()}
    result = _call(function, {at: _plain(item) for at, item in operands.items()})
    for own, item in operands.items():
        if (recipe := recipe_of(item)) and recipe.axis is not None and isinstance(result, da.Array):
            with contextlib.suppress(ValueError, TypeError, IndexError):  # an argument that no rule expects
                found = rule(operands, own, recipe.axis)
                if found and result.shape[found[0]] == item.shape[recipe.axis]:
                    return _remembered(result, function, operands, *found)
    return with_recipe(result, None)


def operation(
    function: str | Callable[..., Any], operands: Operands, axis: int, axes: dict[int | str, int]
) -> Any:
    result = _call(function, {at: _plain(item) for at, item in operands.items()})
    return _remembered(result, function, operands, axis, axes)


def _remembered(result: Any, function: Any, operands: Operands, axis: int, axes: dict[int | str, int]) -> Any:
    recipes = {at: recipe for at, item in operands.items() if (recipe := recipe_of(item))}
    origins = [recipe.origin for at, recipe in recipes.items() if recipe.axis == axes.get(at, -1)]
    steps = 1 + max((recipe.steps for recipe in recipes.values()), default=0)
    if not origins or steps > MOST_STEPS:
        return with_recipe(result, None)
    return with_recipe(result, _Operation(function, operands, axis, axes, steps, origins[0]))


def _call(function: str | Callable[..., Any], operands: Operands) -> Any:
    args = [item for at, item in operands.items() if isinstance(at, int)]
    kwargs = {at: item for at, item in operands.items() if isinstance(at, str)}
    if isinstance(function, str):
        return getattr(args[0], function)(*args[1:], **kwargs)
    return function(args, **kwargs) if function in _JOINING else function(*args, **kwargs)


def _plain(operand: Any) -> Any:
    if not isinstance(operand, FrameArray):
        return operand
    return da.Array(operand.dask, operand.name, operand.chunks, meta=operand._meta)


def _snapshot(operand: Any) -> Any:
    if isinstance(operand, np.ndarray):
        return da.asanyarray(operand) if operand.ndim else operand.copy()
    return operand.copy() if isinstance(operand, da.Array) else operand


def _has_array_settings(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """True for arrays such as tolerances, which dask hands whole to each block."""
    first = {np.isclose: 2, np.nan_to_num: 1}.get(function)
    return first is not None and any(map(np.ndim, (*args[first:], *kwargs.values())))


def _are_plain_data(*operands: Any) -> bool:
    """False if one of them is an array of another library, such as xarray, which must have its own say."""
    return all(
        isinstance(item, da.Array | np.ndarray | type)
        or not (hasattr(item, "__array_ufunc__") or is_dask_collection(item))
        for item in operands
    )


def _indexed(array: Any, axis: int, key: Any) -> Any:
    """Time first, then the other axes. A list keeps its place among them, as in dask and unlike in NumPy."""
    items = [item for item in normalise(key, array.shape) if item is not Ellipsis]
    places = [at for at, item in enumerate(items) if item is not None]
    time, items[places[axis]] = items[places[axis]], ALL
    for at, size in zip(places, array.shape, strict=True):
        if isinstance(items[at], slice):
            items[at] = tidy(items[at], size)
    rows = tidy(time, array.shape[axis]) if isinstance(time, slice) else np.ravel(time)
    if rows is not ALL:
        array = Replay(rows).of(array, axis)
    basic, lists = in_two_steps(items)
    final = sum(not isinstance(item, int) for item in items[: places[axis]])
    array = _cropped(_cropped(array, basic, axis, final), lists, final, final)
    return with_recipe(_plain(array)[(*[ALL] * final, 0)], None) if isinstance(time, int) else array


def _by_table(array: Any, key: Any) -> Any:
    """Index with an array of several dimensions, such as trials by lags, which dask cannot."""
    full = normalise(key, array.shape)
    items = [item for item in full if item is not Ellipsis]
    at, table = next((at, item) for at, item in enumerate(items) if np.ndim(item))
    axis = sum(not isinstance(item, int) for item in items[:at])
    flat = _plain(array[(*items[:at], table.ravel(), *items[at + 1 :])])
    advanced = [at for at, item in enumerate(full) if isinstance(item, int | np.ndarray)]
    if advanced[-1] - advanced[0] >= len(advanced):  # NumPy then puts the table's axes first
        flat, axis = np.moveaxis(flat, axis, 0), 0
    shape = *flat.shape[:axis], *table.shape, *flat.shape[axis + 1 :]
    return with_recipe(flat.reshape(shape) if flat.size else da.empty(shape, dtype=flat.dtype), None)


def _with_absent(array: Any, numbers: Ints, mask: Any, rest: tuple[Any, ...]) -> Any:
    frames = array[(numbers.ravel(), *rest)]
    rows = da.from_array(
        mask.reshape(-1, *[1] * (frames.ndim - 1)), (frames.chunks[0], *[1] * (frames.ndim - 1))
    )
    frames = operate(masked_blocks, time_axes.elementwise, (frames, rows), {})
    if mask.ndim == 1:
        return frames
    return with_recipe(_plain(frames).reshape((*mask.shape, *frames.shape[1:])), None)


def _cropped(array: Any, key: tuple[Any, ...], axis: int, axis_after: int) -> Any:
    """Index the axes other than time."""
    if all(item is ALL for item in key):
        return array
    narrowed = recipe.narrowed(key) if (recipe := recipe_of(array)) else None
    return (
        operation("__getitem__", {0: array, 1: key}, axis_after, {0: axis}) if narrowed is None else narrowed
    )
