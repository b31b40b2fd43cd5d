"""Check what the user's function returns, and gather it into pieces."""

import contextlib
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Ints
from videoarray._model.pieces import Arrays, Kind, Piece, Schema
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
        if kind.ragged != other.ragged or (kind != other and not kind.tentative and not other.tentative):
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
    if kind and schema["result"] != kind:
        raise ValueError(
            _complaint("result", frames, f"is {schema['result']}, but for the first frame {kind}")
        )
    return arrays["result"]


def checked(output: Any, frames: Ints, rows: Ints, overlap: tuple[int, int]) -> tuple[Schema, Arrays]:
    """One batch's output as arrays of our own. A ragged one gets ``<name>_frame``, which holds its `rows`."""
    outputs = output if isinstance(output, Mapping) else {"result": output}
    _check_names(outputs)
    schema, arrays = {}, {}
    for name, value in outputs.items():
        if value is None or isinstance(value, tuple):
            raise TypeError(
                _complaint(name, frames, f"is {type(value).__name__}: return an array, a list or a dict")
            )
        is_ragged = isinstance(value, list) and any(map(_is_array, value))
        values: Any = value if is_ragged else _numbers(value, name, frames)
        count = len(values) if is_ragged or values.ndim else None
        if count == len(frames) + sum(overlap):
            values = values[overlap[0] : overlap[0] + len(frames)]
        elif count != len(frames):
            what = "is a single value" if count is None else f"has {count} rows"
            raise ValueError(
                _complaint(name, frames, f"{what}, but must have {len(frames)}: one row a frame")
            )
        if is_ragged:
            schema[name], arrays[name], counts = _ragged(name, values, frames)
            arrays[f"{name}_frame"] = np.repeat(rows, counts)
        else:
            schema[name] = Kind(False, values.shape[1:], values.dtype.name)
            arrays[name] = np.array(values, values.dtype.name)
    return schema, arrays


def joined(start: int, schema: Schema, batches: list[Arrays]) -> Piece:
    arrays = {}
    for name in batches[0]:
        filled = [batch[name] for batch in batches if len(batch[name])]
        kind = schema.get(name, Kind(False, (), "int64"))
        arrays[name] = np.concatenate(filled) if filled else np.empty((0, *kind.shape), kind.dtype)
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
        schema = merged(
            schema, {name: Kind(True, part.shape[1:], part.dtype.name, not len(part))}, frames[at : at + 1]
        )
    assert schema is not None
    rows = np.concatenate([part for part in parts if len(part)] or parts[-1:], dtype=schema[name].dtype)
    return schema[name], rows, [len(part) for part in parts]


def _numbers(value: Any, name: str, frames: Ints) -> NDArray[Any]:
    value = _unmasked(value, name, frames)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(_complaint(name, frames, f"is not an array ({error})")) from error
    if array.dtype.kind not in "biufc":
        raise TypeError(
            _complaint(name, frames, f"has dtype {array.dtype}: return numbers, such as class ids")
        )
    return array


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


def _check_names(outputs: Mapping[Any, Any]) -> None:
    """Each name becomes a folder, so it must be distinct on every filesystem."""
    keys: dict[str, str] = {}
    for name in outputs:
        if not isinstance(name, str) or not re.fullmatch(r"[^\W_][\w .+-]*", name):
            raise ValueError(
                f"func's keys must be plain names that begin with a letter or a digit, not {name!r}"
            )
        if (other := keys.setdefault(_folded(name), name)) != name:
            raise ValueError(
                f"func must not use both the keys {other!r} and {name!r}: they are one name on macOS or "
                "Windows. Rename one."
            )
    lists = [name for name in outputs if isinstance(outputs[name], list)]
    folders = {*RESERVED, *(_folded(f"{name}_frame") for name in lists)}
    for folded, name in keys.items():
        dimension = re.fullmatch(r"(.*)_(row|dim_\d+)", name)  # it has no folder, so its case counts
        if folded in folders or (dimension and dimension[1] in (lists if dimension[2] == "row" else outputs)):
            raise ValueError(
                f"func must not use the key {name!r}: the result has that name already, in upper or lower "
                "case. Rename it."
            )


def _folded(name: str) -> str:
    """macOS and Windows ignore case, macOS the Unicode form, and Windows dots and spaces at the end."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).upper().casefold()).rstrip(". ")


def _complaint(name: str, frames: Ints, fault: str) -> str:
    return f"func's output {name!r} for {frame_ranges(frames)} {fault}"
