"""Check what the user's function returns, and gather it into pieces."""

import contextlib
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._jobs.output_arrays import complaint, dtype_of, has_rows, to_array
from videoarray._model.index import Ints
from videoarray._model.pieces import OWN_ARRAYS, Arrays, Kind, Piece, Schema, numpy_dtype
from videoarray._model.wording import frame_ranges

RESERVED = ("time", "frame", "status", "zarr.json")


def merged(known: Schema | None, new: Schema, frames: Ints) -> Schema:
    """Both schemas as one, or an error that names the frames whose output differs."""
    if known is None or known == new:
        return new
    known, new = _with_keys_of(new, known), _with_keys_of(known, new)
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
                "change: give an array of one dtype, or for a varying number of rows a list with one array a "
                "frame."
            )
    return {name: new[name] if kind.tentative else kind for name, kind in known.items()}


def _with_keys_of(other: Schema, schema: Schema) -> Schema:
    """The schema, with the keys that `other` has found for any list that was still empty in it.

    A batch without detections cannot tell which keys a detection has.
    """
    filled: Schema = {}
    for name, kind in schema.items():
        keys = {key: found for key, found in other.items() if found.group == name}
        is_empty_list = kind.tentative and not kind.group
        filled |= keys if is_empty_list and keys else {name: kind}
    return filled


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
    """One batch's output for `apply`, which must be an array of that `kind`, if one is known.

    It may share memory with `output`.
    """
    if isinstance(output, Mapping):
        raise TypeError(
            f"func returned a dict for {frame_ranges(frames)}: apply takes one array. Use map_frames."
        )
    _check_is_one_output(output, "result", frames)
    array: NDArray[Any] = _own_rows(to_array(output, "result", frames), "result", frames, overlap, 0)
    if array.dtype.kind == "O":
        raise TypeError(complaint("result", frames, "holds strings: apply takes numbers. Use map_frames."))
    found = Kind(False, array.shape[1:], array.dtype.name)
    if kind and found != kind:
        raise ValueError(complaint("result", frames, f"is {found}, but for the first frame {kind}"))
    return array.astype(found.dtype, copy=False)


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
    schema, arrays = {}, {}
    for name, value in outputs.items():
        _check_is_one_output(value, name, frames)
        is_ragged = isinstance(value, list) and any(map(has_rows, value))
        values = _own_rows(
            value if is_ragged else to_array(value, name, frames), name, frames, overlap, padding
        )
        if not is_ragged:
            schema[name] = Kind(False, values.shape[1:], dtype_of(values), axes=_axes_of(value))
            arrays[name] = np.array(values, numpy_dtype(schema[name].dtype))
            continue
        kind, arrays[name], counts = _ragged(name, values, frames)
        schema[name] = kind._replace(group=groups.get(name, ""))
        keys = np.repeat(rows, counts)
        if not np.array_equal(arrays.setdefault(f"{groups.get(name, name)}_frame", keys), keys):
            raise ValueError(
                complaint(name, frames, "has other numbers of rows than the keys beside it in a frame's dict")
            )
    _check_axes(schema, lists, taken)
    return schema, arrays


def _check_is_one_output(value: Any, name: str, frames: Ints) -> None:
    if value is None or isinstance(value, tuple):
        fault = f"is {type(value).__name__}: return an array, a list or a dict"
        raise TypeError(complaint(name, frames, fault))


def _own_rows(values: Any, name: str, frames: Ints, overlap: tuple[int, int], padding: int) -> Any:
    """The rows of an output that belong to `frames`, without those of neighbours and padding."""
    expected = len(frames) + padding
    count = len(values) if has_rows(values) else None
    if count not in (expected, expected + sum(overlap)):
        what = "is a single value" if count is None else f"has {count} rows"
        raise ValueError(complaint(name, frames, f"{what}, but must have {expected}: one row a frame"))
    first = 0 if count == expected else overlap[0]
    return values[first : first + len(frames)]


def _has_detections(value: Any) -> bool:
    """True for a list that has a list of dicts for each frame, and at least one dict."""
    if not isinstance(value, list) or not all(isinstance(items, list | tuple) for items in value):
        return False
    return any(value) and all(isinstance(item, Mapping) for items in value for item in items)


def _as_dicts_of_arrays(detections: list[Any], name: str, frames: Ints) -> list[dict[str, Any]]:
    """For each frame, one dict of arrays in place of a dict for each detection."""
    records = [_unnested(record) for items in detections for record in items]
    if any(record.keys() != records[0].keys() for record in records):
        raise ValueError(complaint(name, frames, "must have the same keys in each detection's dict"))
    edges = np.cumsum([len(items) for items in detections])[:-1]
    columns = {}
    for key in records[0]:
        values = [np.nan if record[key] is None else record[key] for record in records]
        if any(record[key] is None for record in records) and not all(map(_is_float, values)):
            fault = "is None for some detections, which only floats can be: give those a value such as -1"
            raise TypeError(complaint(key, frames, fault))
        columns[key] = np.split(to_array(values, key, frames), edges)
    return [{key: parts[at] for key, parts in columns.items()} for at in range(len(detections))]


def _is_float(value: Any) -> bool:
    return isinstance(value, float | np.floating)


def _unnested(record: Mapping[Any, Any]) -> dict[Any, Any]:
    """``{"box_x": 1}`` for ``{"box": {"x": 1}}``."""
    flat: dict[Any, Any] = {}
    for key, value in record.items():
        fields = {key: value}
        if isinstance(value, Mapping):
            fields = {f"{key}_{inner}": item for inner, item in _unnested(value).items()}
        if twice := fields.keys() & flat.keys():
            raise ValueError(
                f"func must not use the key {twice.pop()!r}: a dict within gives it too. Rename it."
            )
        flat |= fields
    return flat


def _flattened(output: Any, frames: Ints) -> tuple[dict[Any, Any], dict[Any, str]]:
    """The outputs by name, with each key of a list of dicts as one, and the list of each such key."""
    outputs: dict[Any, Any] = {}
    groups: dict[Any, str] = {}
    is_named = isinstance(output, Mapping)
    for name, value in output.items() if is_named else [("result", output)]:
        if _has_detections(value):
            value = _as_dicts_of_arrays(value, name, frames)
        found = {name: value}
        if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
            if not value[0] or any(item.keys() != value[0].keys() for item in value):
                raise ValueError(
                    complaint(name, frames, "must have the same keys in each dict: give empty arrays")
                )
            found = {f"{name}_{key}" if is_named else key: [item[key] for item in value] for key in value[0]}
            groups |= dict.fromkeys(found, name)
        if twice := found.keys() & outputs.keys():
            raise ValueError(
                f"func must not use the key {twice.pop()!r}: a list of dicts gives it too. Rename it."
            )
        outputs |= found
    return outputs, groups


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
    lists = (f"{kind.group or name}_frame" for name, kind in schema.items() if kind.ragged)
    for name in dict.fromkeys([*OWN_ARRAYS, *schema, *lists]):
        filled = [batch[name] for batch in batches if len(batch.get(name, ()))]
        kind = schema.get(name, Kind(False, (), "int64"))
        arrays[name] = (
            np.concatenate(filled) if filled else np.empty((0, *kind.shape), numpy_dtype(kind.dtype))
        )
    return Piece(
        start, start + len(arrays["frame"]), schema, {name: len(a) for name, a in arrays.items()}, arrays
    )


def _ragged(name: str, items: list[Any], frames: Ints) -> tuple[Kind, NDArray[Any], list[int]]:
    schema = None
    parts = [to_array(item, name, frames[at : at + 1]) for at, item in enumerate(items)]
    for at, part in enumerate(parts):
        if not part.ndim:
            raise ValueError(
                complaint(name, frames[at : at + 1], "is a single value, but other frames have arrays")
            )
        kind = Kind(True, part.shape[1:], dtype_of(part), not len(part), axes=_axes_of(items[at]))
        schema = merged(schema, {name: kind}, frames[at : at + 1])
    assert schema is not None
    rows = np.concatenate(
        [part for part in parts if len(part)] or parts[-1:], dtype=numpy_dtype(schema[name].dtype)
    )
    return schema[name], rows, [len(part) for part in parts]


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
