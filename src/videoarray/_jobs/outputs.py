"""Check what the user's function returns, and gather it into pieces.

It returns one output, or a dict of them. An output is *ragged* if it is a list with an array of any length
for each frame, as detections are. A list of dicts gives an output for each key, and those form a *group*.
"""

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
from videoarray._model.pieces import ROW_ARRAYS, Arrays, OutputType, Piece, Schema, numpy_dtype
from videoarray._model.wording import frame_ranges

RESERVED = ("time", "frame", "status", "zarr.json")

Axes = tuple[tuple[str, tuple[Any, ...]], ...]  # for each axis of a row, its name and its labels


def merged(earlier: Schema | None, new: Schema, frames: Ints) -> Schema:
    """Combine the schema of earlier batches with the `new` one of `frames`. Raise if they disagree."""
    if earlier is None or earlier == new:
        return new
    earlier, new = _with_groups_from(earlier, new), _with_groups_from(new, earlier)
    where = f"func returned for {frame_ranges(frames)}"
    if earlier.keys() != new.keys():
        raise ValueError(f"{where} the outputs {sorted(new)}, but for other frames {sorted(earlier)}")
    for name, kind in new.items():
        if not _are_compatible(kind, earlier[name]):
            raise ValueError(
                f"{where} {name!r} as {kind}, but for other frames as {earlier[name]}. Shape and dtype must "
                "not change: give an array of one dtype, or for a varying number of rows a list with one "
                "array a frame."
            )
    return {name: new[name] if kind.tentative else kind for name, kind in earlier.items()}


def _are_compatible(kind: OutputType, other: OutputType) -> bool:
    """True if one output can have both kinds. A list that was always empty fits any shape and dtype."""
    if kind.ragged != other.ragged or kind.group != other.group:
        return False
    return kind == other or kind.tentative or other.tentative


def _with_groups_from(schema: Schema, other: Schema) -> Schema:
    """The `schema`, with each list that was always empty replaced by the group that `other` has for it.

    A batch without detections cannot tell which keys a detection has.
    """
    completed: Schema = {}
    for name, kind in schema.items():
        group = {key: member for key, member in other.items() if member.group == name}
        is_empty_list = kind.tentative and not kind.group
        if is_empty_list and group:
            completed |= group
        else:
            completed[name] = kind
    return completed


def agreeing(pieces: list[Piece]) -> list[Piece]:
    """The pieces that fit the schema of most rows. The odd ones ended an earlier job with an error."""
    rows_by_schema: Counter[str] = Counter()
    for piece in pieces:
        rows_by_schema[repr(piece.schema)] += piece.stop - piece.start
    commonest_first = sorted(pieces, key=lambda piece: -rows_by_schema[repr(piece.schema)])
    schema = None
    kept = []
    for piece in commonest_first:
        with contextlib.suppress(ValueError):
            schema = merged(schema, piece.schema, np.arange(piece.start, piece.stop))
            kept.append(piece)
    return kept


def one_array(
    output: Any, frames: Ints, overlap: tuple[int, int], expected: OutputType | None
) -> NDArray[Any]:
    """Check one batch's output for `apply`: an array of numbers, of the `expected` kind if one is known.

    The array that is returned may share memory with `output`.
    """
    if isinstance(output, Mapping):
        raise TypeError(
            f"func returned a dict for {frame_ranges(frames)}: apply takes one array. Use map_frames."
        )
    _check_is_one_output(output, "result", frames)
    with_neighbours = to_array(output, "result", frames)
    array: NDArray[Any] = _rows_of_frames(with_neighbours, "result", frames, overlap, padding=0)
    if array.dtype.kind == "O":
        raise TypeError(complaint("result", frames, "holds strings: apply takes numbers. Use map_frames."))
    kind = OutputType(ragged=False, shape=array.shape[1:], dtype=array.dtype.name)
    if expected and kind != expected:
        raise ValueError(complaint("result", frames, f"is {kind}, but for the first frame {expected}"))
    return array.astype(kind.dtype, copy=False)  # in this machine's byte order


def checked(
    output: Any,
    frames: Ints,
    row_keys: Ints,
    overlap: tuple[int, int],
    padding: int = 0,
    taken: tuple[str, ...] = (),
) -> tuple[Schema, Arrays]:
    """Check what the function returned for one batch, and copy it into named arrays.

    The items of a ragged output are concatenated. An added array ``<name>_frame`` tells the frame of each
    item, by that frame's value in `row_keys`.

    The batch ended with `padding` frames that get no rows. The result has the names in `taken` already.
    """
    outputs, group_by_name = _named_outputs(output, frames)
    list_names = {group_by_name.get(name, name) for name, value in outputs.items() if isinstance(value, list)}
    _check_names(outputs, list_names, taken)
    schema: Schema = {}
    arrays: Arrays = {}
    for name, value in outputs.items():
        _check_is_one_output(value, name, frames)
        is_ragged = isinstance(value, list) and any(map(has_rows, value))
        if is_ragged:
            items_by_frame = _rows_of_frames(value, name, frames, overlap, padding)
            kind, items, item_counts = _concatenated_items(items_by_frame, name, frames)
            schema[name] = kind._replace(group=group_by_name.get(name, ""))
            arrays[name] = items
            item_keys = np.repeat(row_keys, item_counts)
            keys_of_group = arrays.setdefault(f"{group_by_name.get(name, name)}_frame", item_keys)
            if not np.array_equal(keys_of_group, item_keys):
                fault = "has other numbers of rows than the keys beside it in a frame's dict"
                raise ValueError(complaint(name, frames, fault))
        else:
            rows = _rows_of_frames(to_array(value, name, frames), name, frames, overlap, padding)
            kind = OutputType(ragged=False, shape=rows.shape[1:], dtype=dtype_of(rows), axes=_axes_of(value))
            schema[name] = kind
            arrays[name] = np.array(rows, numpy_dtype(kind.dtype))
    _check_axes(schema, list_names, taken)
    return schema, arrays


def _check_is_one_output(value: Any, name: str, frames: Ints) -> None:
    if value is None or isinstance(value, tuple):
        fault = f"is {type(value).__name__}: return an array, a list or a dict"
        raise TypeError(complaint(name, frames, fault))


def _rows_of_frames(values: Any, name: str, frames: Ints, overlap: tuple[int, int], padding: int) -> Any:
    """Cut an output down to the rows of `frames`, without those of neighbouring frames and padding.

    The function may have left out the rows of the neighbours. Any other number of rows is an error.
    """
    expected_count = len(frames) + padding
    if not has_rows(values):
        fault = "is a single value"
    elif len(values) == expected_count:
        return values[: len(frames)]
    elif len(values) == expected_count + sum(overlap):
        neighbours_before, _ = overlap
        return values[neighbours_before : neighbours_before + len(frames)]
    else:
        fault = f"has {len(values)} rows"
    raise ValueError(complaint(name, frames, f"{fault}, but must have {expected_count}: one row a frame"))


def _named_outputs(returned: Any, frames: Ints) -> tuple[dict[Any, Any], dict[Any, str]]:
    """Split what the function returned into outputs by name. A lone output is called ``result``.

    Each key of a list of dicts becomes an output. The second dict gives the name of the list for those.
    """
    outputs: dict[Any, Any] = {}
    group_by_name: dict[Any, str] = {}
    is_named = isinstance(returned, Mapping)
    values_by_name = returned if is_named else {"result": returned}
    for name, value in values_by_name.items():
        if _has_detections(value):
            value = _as_dicts_of_arrays(value, name, frames)
        if _is_list_of_dicts(value):
            new_outputs = _as_dict_of_lists(value, name, frames)
            if is_named:
                new_outputs = {f"{name}_{key}": column for key, column in new_outputs.items()}
            group_by_name |= dict.fromkeys(new_outputs, name)
        else:
            new_outputs = {name: value}
        _add_without_clash(outputs, new_outputs, origin="a list of dicts")
    return outputs, group_by_name


def _add_without_clash(outputs: dict[Any, Any], new_outputs: Mapping[Any, Any], origin: str) -> None:
    """Add outputs, unless one has a name that is taken. The error blames `origin` for that name."""
    clashes = new_outputs.keys() & outputs.keys()
    if clashes:
        raise ValueError(f"func must not use the key {clashes.pop()!r}: {origin} gives it too. Rename it.")
    outputs.update(new_outputs)


def _is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(isinstance(item, Mapping) for item in value)


def _as_dict_of_lists(dicts: list[Any], name: str, frames: Ints) -> dict[Any, list[Any]]:
    """Turn a dict for each frame into a list for each key."""
    first = dicts[0]
    if not first or any(item.keys() != first.keys() for item in dicts):
        raise ValueError(complaint(name, frames, "must have the same keys in each dict: give empty arrays"))
    return {key: [item[key] for item in dicts] for key in first}


def _has_detections(value: Any) -> bool:
    """True for a list that has a list of dicts for each frame, and at least one dict."""
    if not isinstance(value, list) or not all(isinstance(items, list | tuple) for items in value):
        return False
    return any(value) and all(isinstance(item, Mapping) for items in value for item in items)


def _as_dicts_of_arrays(detections_by_frame: list[Any], name: str, frames: Ints) -> list[dict[str, Any]]:
    """Turn each frame's list of dicts, one a detection, into one dict of arrays. None becomes NaN."""
    detections = [_unnested(detection) for in_frame in detections_by_frame for detection in in_frame]
    keys = detections[0].keys()
    if any(detection.keys() != keys for detection in detections):
        raise ValueError(complaint(name, frames, "must have the same keys in each detection's dict"))
    frame_edges = np.cumsum([len(in_frame) for in_frame in detections_by_frame])[:-1]
    dicts: list[dict[str, Any]] = [{} for _ in detections_by_frame]
    for key in keys:
        values = _with_nan_for_none([detection[key] for detection in detections], key, frames)
        arrays = np.split(to_array(values, key, frames), frame_edges)
        for frame_dict, array in zip(dicts, arrays, strict=True):
            frame_dict[key] = array
    return dicts


def _with_nan_for_none(values: list[Any], key: str, frames: Ints) -> list[Any]:
    """Replace None by NaN among the values of one key of some detections. The others must then be floats."""
    if not any(value is None for value in values):
        return values
    if not all(value is None or isinstance(value, float | np.floating) for value in values):
        fault = "is None for some detections, which only floats can be: give those a value such as -1"
        raise TypeError(complaint(key, frames, fault))
    return [np.nan if value is None else value for value in values]


def _unnested(record: Mapping[Any, Any]) -> dict[Any, Any]:
    """Flatten the dicts within a dict: ``{"box": {"x": 1}}`` becomes ``{"box_x": 1}``."""
    flat: dict[Any, Any] = {}
    for key, value in record.items():
        if isinstance(value, Mapping):
            fields = {f"{key}_{inner_key}": item for inner_key, item in _unnested(value).items()}
        else:
            fields = {key: value}
        _add_without_clash(flat, fields, origin="a dict within")
    return flat


def _axes_of(value: Any) -> Axes:
    """The names and labels of a DataArray's dimensions after the first, or a DataFrame's columns."""
    if hasattr(value, "columns"):
        return (("", _plain_labels(value.columns)),)
    if not (hasattr(value, "dims") and hasattr(value, "indexes")):
        return ()
    axes = []
    for dimension in value.dims[1:]:
        name = re.sub(r"^dim_\d+$", "", str(dimension))  # xarray's default names count as none
        labels = _plain_labels(value.indexes[dimension]) if dimension in value.indexes else ()
        axes.append((name, labels))
    return tuple(axes)


def _plain_labels(index: Any) -> tuple[Any, ...]:
    """A pandas index as Python's numbers, or else as strings. The levels of a MultiIndex are joined by _."""
    labels = [label.item() if isinstance(label, np.number) else label for label in index]
    if all(isinstance(label, int | float) for label in labels):
        return tuple(labels)
    return tuple("_".join(map(str, label)) if isinstance(label, tuple) else str(label) for label in labels)


def joined(start: int, schema: Schema, batches: list[Arrays]) -> Piece:
    """Concatenate the arrays of consecutive batches into a piece whose first row is `start`."""
    item_key_names = [f"{kind.group or name}_frame" for name, kind in schema.items() if kind.ragged]
    arrays = {}
    for name in dict.fromkeys([*ROW_ARRAYS, *schema, *item_key_names]):
        # A batch without detections lacks their arrays, or has empty ones of another shape.
        non_empty = [batch[name] for batch in batches if len(batch.get(name, ()))]
        if non_empty:
            arrays[name] = np.concatenate(non_empty)
        else:
            kind = schema.get(name, OutputType(ragged=False, shape=(), dtype="int64"))
            arrays[name] = np.empty((0, *kind.shape), numpy_dtype(kind.dtype))
    lengths = {name: len(array) for name, array in arrays.items()}
    return Piece(start, start + lengths["frame"], schema, lengths, arrays)


def _concatenated_items(
    items_by_frame: list[Any], name: str, frames: Ints
) -> tuple[OutputType, NDArray[Any], list[int]]:
    """Join a ragged output's arrays. Return its kind, all the items, and how many each frame has."""
    arrays = [to_array(items, name, frames[row : row + 1]) for row, items in enumerate(items_by_frame)]
    schema = None
    for row, array in enumerate(arrays):
        frame = frames[row : row + 1]
        if not array.ndim:
            raise ValueError(complaint(name, frame, "is a single value, but other frames have arrays"))
        kind = OutputType(
            ragged=True,
            shape=array.shape[1:],
            dtype=dtype_of(array),
            tentative=len(array) == 0,
            axes=_axes_of(items_by_frame[row]),
        )
        schema = merged(schema, {name: kind}, frame)
    assert schema is not None
    kind = schema[name]
    non_empty = [array for array in arrays if len(array)]  # an empty one may have any shape
    items = np.concatenate(non_empty or arrays[-1:], dtype=numpy_dtype(kind.dtype))
    return kind, items, [len(array) for array in arrays]


def _check_names(names: Collection[Any], list_names: Collection[str], taken: tuple[str, ...]) -> None:
    """Raise unless each name can be that of a folder, on every filesystem, and of a variable of the result.

    `list_names` are those of the ragged outputs and groups, which bring further names into the result.
    """
    for name in (*list_names, *names):
        if not isinstance(name, str) or not re.fullmatch(r"[^\W_][\w .+-]*", name):
            raise ValueError(
                f"func's keys must be plain names that begin with a letter or a digit, not {name!r}"
            )

    name_by_folder: dict[str, str] = {}
    for name in names:
        other = name_by_folder.setdefault(_folded(name), name)
        if other != name:
            raise ValueError(
                f"func must not use both the keys {other!r} and {name!r}: they are one name on macOS or "
                "Windows. Rename one."
            )

    suffixes = ("frame", "video") if "video" in taken else ("frame",)
    added_for_lists = [_folded(f"{name}_{suffix}") for name in list_names for suffix in suffixes]
    taken_folders = {*RESERVED, *taken, *added_for_lists}
    for folder, name in name_by_folder.items():
        if folder in taken_folders or _is_default_dimension(name, names, list_names):
            raise ValueError(
                f"func must not use the key {name!r}: the result has that name already, in upper or lower "
                "case. Rename it."
            )


def _is_default_dimension(name: str, names: Collection[Any], list_names: Collection[str]) -> bool:
    """True for ``<list>_row`` and ``<output>_dim_<n>``. A dimension has no folder, so its case counts."""
    match = re.fullmatch(r"(.*)_(row|dim_\d+)", name)
    if not match:
        return False
    output, suffix = match.groups()
    return output in (list_names if suffix == "row" else names)


def _check_axes(schema: Schema, list_names: Collection[str], taken: tuple[str, ...]) -> None:
    """Raise unless outputs that name a dimension alike agree about it, or they could not be one Dataset."""
    first_by_dimension: dict[str, tuple[int, tuple[Any, ...]]] = {}
    for name, kind in schema.items():
        for (dimension, labels), size in zip(kind.axes, kind.shape, strict=False):
            if not dimension:
                continue
            first_size, first_labels = first_by_dimension.setdefault(dimension, (size, labels))
            has_other_labels = bool(labels and first_labels) and labels != first_labels
            if dimension in schema or size != first_size or has_other_labels:
                raise ValueError(
                    f"func's output {name!r} has the dimension {dimension!r}, which is the name of an "
                    "output or has another size or other labels in one. Rename it."
                )
    if first_by_dimension:
        _check_names([*schema, *first_by_dimension], list_names, taken)


def _folded(name: str) -> str:
    """The form in which two names are equal if some filesystem takes them for one.

    macOS and Windows ignore case, macOS the Unicode form, and Windows dots and spaces at the end.
    """
    without_case = unicodedata.normalize("NFD", name).upper().casefold()
    return unicodedata.normalize("NFD", without_case).rstrip(". ")
