"""Check what the user's function returns, and gather it into pieces."""

import contextlib
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Ints
from videoarray._model.pieces import TEXT, Arrays, Kind, Piece, Schema, numpy_dtype
from videoarray._model.wording import frame_ranges

RESERVED = ("time", "frame", "status", "zarr.json")


def merged(known: Schema | None, new: Schema, frames: Ints) -> Schema:
    """Both schemas as one, or an error that names the frames whose output differs."""
    if known is None or known == new:
        return new
    where = f"func returned for {frame_ranges(frames)}"
    if known.keys() != new.keys():
        raise ValueError(f"{where} the outputs {sorted(new)}, but for other frames {sorted(known)}")
    for name, kind in new.items():
        other = known[name]
        if (kind.ragged, kind.group) != (other.ragged, other.group) or (
            kind != other and not kind.tentative and not other.tentative
        ):
            raise ValueError(
                f"{where} {name!r} as {kind}, but for other frames as {other}. Shape and dtype must not "
                "change; for a varying number of rows, return a list with one array a frame."
            )
    return {name: new[name] if kind.tentative else kind for name, kind in known.items()}


def agreeing(pieces: list[Piece]) -> list[Piece]:
    """The pieces that fit the schema of most frames. The odd ones ended an earlier call with an error."""
    frames: Counter[str] = Counter()
    for piece in pieces:
        frames[repr(piece.schema)] += piece.stop - piece.start
    schema, kept = None, []
    for piece in sorted(pieces, key=lambda piece: -frames[repr(piece.schema)]):
        with contextlib.suppress(ValueError):
            schema = merged(schema, piece.schema, np.arange(piece.start, piece.stop))
            kept.append(piece)
    return kept


def one_array(output: Any, frames: Ints, overlap: tuple[int, int], kind: Kind | None) -> NDArray[Any]:
    """One batch's output for `apply`, which must be an array of that `kind`, if one is known."""
    if isinstance(output, Mapping):
        raise TypeError(
            f"func returned a dict for {frame_ranges(frames)}: apply takes one array. Use map_frames."
        )
    if isinstance(output, list):
        output = _numbers(output, "result", frames)
    schema, arrays = checked(output, frames, frames, overlap)
    if schema["result"].dtype == TEXT:
        raise TypeError(_complaint("result", frames, "holds strings: apply takes numbers. Use map_frames."))
    if kind and schema["result"][:3] != kind[:3]:
        raise ValueError(
            _complaint("result", frames, f"is {schema['result']}, but for the first frame {kind}")
        )
    return arrays["result"]


def checked(
    output: Any,
    frames: Ints,
    rows: Ints,
    overlap: tuple[int, int],
    padding: int = 0,
    taken: tuple[str, ...] = (),
) -> tuple[Schema, Arrays]:
    """One batch's output as arrays of our own. A ragged one gets ``<name>_frame``, which holds its `rows`.

    The batch ended with `padding` frames that get no rows. The result has the names in `taken` already.
    """
    outputs, groups = _flattened(output, frames)
    lists = {groups.get(name, name) for name, value in outputs.items() if isinstance(value, list)}
    _check_names(outputs, lists, taken)
    schema, arrays, expected = {}, {}, len(frames) + padding
    for name, value in outputs.items():
        if value is None or isinstance(value, tuple):
            raise TypeError(
                _complaint(name, frames, f"is {type(value).__name__}: return an array, a list or a dict")
            )
        is_ragged = isinstance(value, list) and any(map(_is_array, value))
        values: Any = value if is_ragged else _numbers(value, name, frames)
        count = len(values) if is_ragged or values.ndim else None
        if count not in (expected, expected + sum(overlap)):
            what = "is a single value" if count is None else f"has {count} rows"
            raise ValueError(_complaint(name, frames, f"{what}, but must have {expected}: one row a frame"))
        values = values[overlap[0] * (count != expected) :][: len(frames)]
        if not is_ragged:
            schema[name] = Kind(False, values.shape[1:], _dtype_of(values), axes=_axes_of(value))
            arrays[name] = np.array(values, numpy_dtype(schema[name].dtype))
            continue
        kind, arrays[name], counts = _ragged(name, values, frames)
        schema[name] = kind._replace(group=groups.get(name, ""))
        keys = np.repeat(rows, counts)
        if not np.array_equal(arrays.setdefault(f"{groups.get(name, name)}_frame", keys), keys):
            raise ValueError(
                _complaint(
                    name, frames, "has other numbers of rows than the keys beside it in a frame's dict"
                )
            )
    _check_axes(schema, lists, taken)
    return schema, arrays


def _flattened(output: Any, frames: Ints) -> tuple[dict[Any, Any], dict[Any, str]]:
    """The outputs by name, with each key of a list of dicts as one, and the list of each such key."""
    outputs: dict[Any, Any] = {}
    groups: dict[Any, str] = {}
    for name, value in output.items() if isinstance(output, Mapping) else [("result", output)]:
        found = {name: value}
        if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
            if not value[0] or any(item.keys() != value[0].keys() for item in value):
                raise ValueError(
                    _complaint(name, frames, "must have the same keys in each dict: give empty arrays")
                )
            found = {
                f"{name}_{key}" if value is not output else key: [item[key] for item in value]
                for key in value[0]
            }
            groups |= dict.fromkeys(found, name)
        if twice := found.keys() & outputs.keys():
            raise ValueError(
                f"func must not use the key {twice.pop()!r}: a list of dicts gives it too. Rename it."
            )
        outputs |= found
    return outputs, groups


def _dtype_of(array: NDArray[Any]) -> str:
    return TEXT if array.dtype.kind == "O" else array.dtype.name


def _axes_of(value: Any) -> tuple[tuple[str, tuple[Any, ...]], ...]:
    """The names and labels of a DataArray's dimensions after the first, or a DataFrame's columns."""

    def plain(labels: Any) -> tuple[Any, ...]:
        items = [item.item() if isinstance(item, np.number) else item for item in labels]
        if all(isinstance(item, int | float) for item in items):
            return tuple(items)
        return tuple("_".join(map(str, item)) if isinstance(item, tuple) else str(item) for item in items)

    if hasattr(value, "columns"):
        return (("", plain(value.columns)),)
    if hasattr(value, "dims") and hasattr(value, "indexes"):
        return tuple(
            (re.sub(r"^dim_\d+$", "", str(name)), plain(value.indexes[name]) if name in value.indexes else ())
            for name in value.dims[1:]
        )
    return ()


def joined(start: int, schema: Schema, batches: list[Arrays]) -> Piece:
    arrays = {}
    for name in batches[0]:
        filled = [batch[name] for batch in batches if len(batch[name])]
        kind = schema.get(name, Kind(False, (), "int64"))
        arrays[name] = (
            np.concatenate(filled) if filled else np.empty((0, *kind.shape), numpy_dtype(kind.dtype))
        )
    return Piece(
        start, start + len(arrays["frame"]), schema, {name: len(a) for name, a in arrays.items()}, arrays
    )


def _is_array(item: Any) -> bool:
    return isinstance(item, list | tuple) or np.ndim(item) > 0


def _ragged(name: str, items: list[Any], frames: Ints) -> tuple[Kind, NDArray[Any], list[int]]:
    schema = None
    parts = [_numbers(item, name, frames[at : at + 1]) for at, item in enumerate(items)]
    for at, part in enumerate(parts):
        if not part.ndim:
            raise ValueError(
                _complaint(name, frames[at : at + 1], "is a single value, but other frames have arrays")
            )
        kind = Kind(True, part.shape[1:], _dtype_of(part), not len(part), axes=_axes_of(items[at]))
        schema = merged(schema, {name: kind}, frames[at : at + 1])
    assert schema is not None
    rows = np.concatenate(
        [part for part in parts if len(part)] or parts[-1:], dtype=numpy_dtype(schema[name].dtype)
    )
    return schema[name], rows, [len(part) for part in parts]


def _numbers(value: Any, name: str, frames: Ints) -> NDArray[Any]:
    """An array of numbers, or of Python's strings."""
    sample = value[0] if isinstance(value, list) and value else value
    if found := re.search(r"bfloat16|float8\w*", str(getattr(sample, "dtype", ""))):
        remedy = "convert it with .float() in torch, or .astype('float32')"
        raise TypeError(_complaint(name, frames, f"has dtype {found[0]}, which Zarr lacks: {remedy}"))
    value = _unmasked(value, name, frames)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(_complaint(name, frames, f"is not an array ({error})")) from error
    if array.dtype.char in "gG":
        raise TypeError(
            _complaint(
                name, frames, "has dtype longdouble, which Zarr lacks: convert it with .astype('float64')"
            )
        )
    if array.dtype.kind in "fc" and not isinstance(value, np.ndarray) and _rounds_integers(value, array):
        remedy = "return dict(table) or a dict of arrays, so that each keeps its own dtype"
        raise ValueError(_complaint(name, frames, f"has integers that {array.dtype} would round: {remedy}"))
    if array.dtype.kind in "OUT":  # NumPy would make strings of any numbers among them
        array = np.asarray(value, object)
    if array.dtype.kind not in "biufc" and not all(isinstance(item, str) for item in array.flat):
        remedy = (
            "return dict(table) for columns of several types"
            if hasattr(value, "columns")
            else "return numbers or strings"
        )
        raise TypeError(_complaint(name, frames, f"has dtype {array.dtype}: {remedy}"))
    return array


def _rounds_integers(value: Any, array: NDArray[Any]) -> bool:
    """True if integers lost digits in `array`, the form that NumPy gave them among floats."""
    if not (large := abs(array) >= 2**53).any():
        return False
    given = np.asarray(value.astype(object) if hasattr(value, "iloc") else value, object)[large]
    return any(isinstance(item, Integral) and int(float(item)) != int(item) for item in given)


def _unmasked(value: Any, name: str, frames: Ints) -> Any:
    """`value` with NaN for whatever is masked in it, at any depth of lists."""
    if isinstance(value, list | tuple) and not {*map(type, value)} <= {int, float, bool}:
        items = [_unmasked(item, name, frames) for item in value]
        if not any(item is np.ma.masked for item in items):
            return items
        # The masked scalar has no dtype of its own, so it takes that of its neighbours.
        known = _numbers([item for item in items if item is not np.ma.masked], name, frames)
        gap = _unmasked(np.ma.masked_all(known.shape[1:], known.dtype), name, frames)
        return [gap if item is np.ma.masked else item for item in items]
    if not isinstance(value, np.ma.MaskedArray) or value is np.ma.masked:
        return value
    if value.dtype.kind not in "fc":
        remedy = "return floats, which get NaN there, or choose a value with .filled()"
        if np.ma.is_masked(value):
            raise TypeError(_complaint(name, frames, f"has masked values of dtype {value.dtype}: {remedy}"))
        return value.data
    return value.filled(np.nan)


def _complaint(name: str, frames: Ints, fault: str) -> str:
    return f"func's output {name!r} for {frame_ranges(frames)} {fault}"


def _check_names(names: Collection[Any], lists: Collection[str], taken: tuple[str, ...]) -> None:
    """Each name becomes a folder, so it must be distinct on every filesystem."""
    keys: dict[str, str] = {}
    for name in (*lists, *names):
        if not isinstance(name, str) or not re.fullmatch(r"[^\W_][\w .+-]*", name):
            raise ValueError(
                f"func's keys must be plain names that begin with a letter or a digit, not {name!r}"
            )
    for name in names:
        if (other := keys.setdefault(_folded(name), name)) != name:
            raise ValueError(
                f"func must not use both the keys {other!r} and {name!r}: they are one name on macOS or "
                "Windows. Rename one."
            )
    ends = ("frame", "video") if "video" in taken else ("frame",)
    folders = {*RESERVED, *taken, *(_folded(f"{name}_{end}") for name in lists for end in ends)}
    for folded, name in keys.items():
        dimension = re.fullmatch(r"(.*)_(row|dim_\d+)", name)  # it has no folder, so its case counts
        if folded in folders or (dimension and dimension[1] in (lists if dimension[2] == "row" else names)):
            raise ValueError(
                f"func must not use the key {name!r}: the result has that name already, in upper or lower "
                "case. Rename it."
            )


def _check_axes(schema: Schema, lists: Collection[str], taken: tuple[str, ...]) -> None:
    """Outputs that name a dimension alike must agree about it, or they could not be one Dataset."""
    known: dict[str, tuple[int, tuple[Any, ...]]] = {}
    for name, kind in schema.items():
        for (dimension, labels), size in zip(kind.axes, kind.shape, strict=False):
            other = known.setdefault(dimension, (size, labels)) if dimension else (size, labels)
            if dimension in schema or other[0] != size or (labels and other[1] and labels != other[1]):
                raise ValueError(
                    f"func's output {name!r} has the dimension {dimension!r}, which is the name of an "
                    "output or has another size or other labels in one. Rename it."
                )
    if known:
        _check_names([*schema, *known], lists, taken)


def _folded(name: str) -> str:
    """macOS and Windows ignore case, macOS the Unicode form, and Windows dots and spaces at the end."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).upper().casefold()).rstrip(". ")
