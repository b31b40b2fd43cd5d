"""Turn one value that the user's function returned into a NumPy array, or say why it cannot be stored."""

import re
from collections.abc import Sequence
from numbers import Integral, Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Ints
from videoarray._model.pieces import BYTES, TEXT
from videoarray._model.wording import frame_ranges, valid_unicode

ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__cuda_array_interface__")
PLAIN_NUMBERS = {int, float, bool}
SHORT_FLOATS = r"bfloat16|float[468]_"  # NumPy and Zarr lack these, and float32 holds them exactly


def complaint(name: str, frames: Ints, fault: str) -> str:
    """The message of an error about the output `name` for some frames."""
    return f"func's output {name!r} for {frame_ranges(frames)} {fault}"


def dtype_of(array: NDArray[Any]) -> str:
    """The name of the dtype under which an array from `to_array` is stored."""
    if array.dtype.kind != "O":
        return array.dtype.name
    holds_bytes = array.size > 0 and isinstance(array.flat[0], bytes)
    return BYTES if holds_bytes else TEXT


def has_rows(value: Any) -> bool:
    """True for a list or an array, and False for a single number, text or `bytes`."""
    if isinstance(value, str | bytes | bytearray):
        return False
    if isinstance(value, Sequence):
        return True
    ndim = value.ndim if hasattr(value, "ndim") else np.ndim(value)
    return bool(ndim)


def check_type(value: Any, name: str, frames: Ints) -> None:
    """Refuse an object of an unknown type. NumPy would take one that has a length of 0 for an empty array."""
    is_array = any(hasattr(value, protocol) for protocol in ARRAY_PROTOCOLS)
    if not (is_array or isinstance(value, Number | Sequence)):
        type_name = f"{_package_of_type(value)}.{type(value).__name__}".removeprefix("builtins.")
        remedy = (
            "return numbers, strings, bytes or arrays. Put the fields of an object in a dict, as in "
            "{'boxes': found.xyxy, 'scores': found.confidence}"
        )
        fault = f"holds a value of the type {type_name}, which cannot be stored: {remedy}"
        raise TypeError(complaint(name, frames, fault))


def _package_of_type(value: Any) -> str:
    package, _, _ = type(value).__module__.partition(".")
    return package


def to_array(value: Any, name: str, frames: Ints) -> NDArray[Any]:
    """Convert an output to an array of numbers, or of Python's strings or `bytes`, or raise.

    The array may share memory with `value`. `name` and `frames` serve only the error's message.
    """
    value = _as_numpy_takes_it(value, name, frames)
    if isinstance(value, list) and value and all(isinstance(item, bytes) for item in value):
        return np.array(value, object)  # NumPy would first pad them all to the longest
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(complaint(name, frames, f"is not an array ({error})")) from error
    if array.dtype.kind in "OSUT":  # NumPy would make strings of any numbers among them
        is_table = hasattr(value, "columns")
        return _strings_or_bytes(np.asarray(value, object), is_table, name, frames)
    if array.dtype.char in "gG":
        fault = "has dtype longdouble, which Zarr lacks: convert it with .astype('float64')"
        raise TypeError(complaint(name, frames, fault))
    if array.dtype.kind not in "biufc":
        raise TypeError(complaint(name, frames, f"has dtype {array.dtype}: return numbers or strings"))
    if array.dtype.kind in "fc" and not isinstance(value, np.ndarray) and _rounds_integers(value, array):
        remedy = "return dict(table) or a dict of arrays, so that each keeps its own dtype"
        raise ValueError(complaint(name, frames, f"has integers that {array.dtype} would round: {remedy}"))
    return array


def _strings_or_bytes(array: NDArray[Any], is_table: bool, name: str, frames: Ints) -> NDArray[Any]:
    """Check that an array of objects holds only `bytes` or only strings. Strings become valid Unicode."""
    if all(isinstance(item, bytes) for item in array.flat):
        return array
    if all(isinstance(item, str) for item in array.flat):
        return np.array([valid_unicode(item) for item in array.flat], object).reshape(array.shape)
    if not is_table:
        for item in array.flat:
            check_type(item, name, frames)
    remedy = "return dict(table) for columns of several types" if is_table else "return numbers or strings"
    raise TypeError(complaint(name, frames, f"has dtype object: {remedy}"))


def _rounds_integers(value: Any, array: NDArray[Any]) -> bool:
    """True if integers lost digits in `array`, the form that NumPy gave them among floats."""
    is_large = abs(array) >= np.float64(2**53)  # a Python number would be cast to float16, and overflow
    if not is_large.any():
        return False
    if hasattr(value, "iloc"):  # pandas would give all columns one dtype first
        value = value.astype(object)
    large_items = np.asarray(value, object)[is_large]
    return any(isinstance(item, Integral) and int(float(item)) != int(item) for item in large_items)


def _as_numpy_takes_it(value: Any, name: str, frames: Ints) -> Any:
    """Convert what `np.asarray` would refuse or get wrong, at any depth of lists.

    Tensors become arrays, short floats become float32, and masked values become NaN.
    """
    if isinstance(value, list | tuple):
        return _items_as_numpy_takes_them(value, name, frames)
    if isinstance(value, bytearray):
        return bytes(value)
    check_type(value, name, frames)
    is_short_float = re.search(SHORT_FLOATS, str(getattr(value, "dtype", "")))
    if hasattr(value, "detach") and hasattr(value, "cpu"):  # a tensor of torch's, on any device
        tensor = value.float() if is_short_float else value
        return tensor.numpy(force=True)
    if _package_of_type(value) == "cupy":
        return value.get()
    if is_short_float:
        return np.asarray(value).astype(np.float32)
    if isinstance(value, np.ma.MaskedArray) and value is not np.ma.masked:
        return _unmasked(value, name, frames)
    return value


def _items_as_numpy_takes_them(items: Sequence[Any], name: str, frames: Ints) -> Any:
    """Apply `_as_numpy_takes_it` to each item of a list or a tuple."""
    if set(map(type, items)) <= PLAIN_NUMBERS:
        return items
    items = [_as_numpy_takes_it(item, name, frames) for item in items]
    if not any(item is np.ma.masked for item in items):
        return items
    # The masked scalar has no dtype of its own, so it takes that of its neighbours.
    others = to_array([item for item in items if item is not np.ma.masked], name, frames)
    filler = _unmasked(np.ma.masked_all(others.shape[1:], others.dtype), name, frames)
    return [filler if item is np.ma.masked else item for item in items]


def _unmasked(array: Any, name: str, frames: Ints) -> Any:
    """A masked array as a plain one. Masked floats become NaN, and other masked values are an error."""
    if array.dtype.kind in "fc":
        return array.filled(np.nan)
    if np.ma.is_masked(array):
        remedy = "return floats, which get NaN there, or choose a value with .filled()"
        raise TypeError(complaint(name, frames, f"has masked values of dtype {array.dtype}: {remedy}"))
    return array.data
