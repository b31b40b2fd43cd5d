"""`to_table`: a job's result as one tidy table."""

import math
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from videoarray._jobs.open_results import open_results
from videoarray._model.options import StoreLike
from videoarray._model.pieces import JOB_ROWS, VIDEO_NUMBER
from videoarray._model.spans import SPAN_COLUMNS, TABLE_POSITION
from videoarray._model.wording import valid_unicode
from videoarray._runtime.log import warn_at_caller
from videoarray._runtime.memory import check_fits

if TYPE_CHECKING:
    import pandas
    import xarray

MOST_COLUMNS = 32  # of one output
LABELS = ("frame", "time", "datetime", "status")

Array = NDArray[Any]
Columns = dict[str, Array]  # by name


def to_table(results: "xarray.Dataset | StoreLike", rows: str | None = None) -> "pandas.DataFrame":
    """The result of `map_frames` or `map_videos` as a tidy table, for pandas, trackpy or Parquet.

    Parameters
    ----------
    results : xarray.Dataset, or the store of one
        A store whose job is unfinished gives the rows so far, with a warning. The rows of a Dataset may have
        been selected or sorted with ``isel``, ``sel`` or ``sortby``. For several results, join their tables.
    rows : str, optional
        The name of an output that is a list, such as detections, to get a row for each of its items. By
        default there is a row for each frame or clip.

    Returns
    -------
    pandas.DataFrame
        With ``source``, ``frame``, ``time`` and ``status``, and the outputs. One with up to 32 values a row
        gets a column for each, ``<name>_0``, ``<name>_1``, ..., or ``<name>_<label>`` where it has labels.
        A larger one, such as an embedding, is one column of arrays, which are flat since Parquet takes no
        others. A list other than `rows` is a column with an array of each frame's items. The keys and labels
        of `rows`, and the labels of a lone ``result``, are the names of their columns as they are.

        If `map_videos` had a table, ``start`` and ``stop`` have the spans. The result that it returned also
        gives ``video``, the position of the table's row, by which that table's other columns can be joined.
    """
    import pandas

    dataset = _dataset_of(results)
    _check_is_a_result(dataset)
    video_positions, video_names = _videos_of_rows(dataset)
    columns = {"source": video_names[video_positions]}
    columns |= {name: values[video_positions] for name, values in _labels_of_table_rows(dataset).items()}
    columns |= {name: dataset[name].values for name in LABELS if name in dataset}
    (frame_dimension,) = dataset["frame"].dims
    columns |= _output_columns(dataset, frame_dimension, "result", taken=columns)

    frame_keys = _keys_of_rows(dataset)
    for list_name in _list_names(dataset):
        if list_name != rows:
            columns |= _list_columns(dataset, list_name, frame_keys, taken=columns)
    if rows is not None:
        columns = _with_row_per_item(columns, dataset, rows, frame_keys)
    return pandas.DataFrame({name: _with_python_strings(values) for name, values in columns.items()})


def _dataset_of(results: "xarray.Dataset | StoreLike") -> "xarray.Dataset":
    """The Dataset that the user passed, or that of their store."""
    import xarray

    if isinstance(results, xarray.Dataset):
        return results
    if isinstance(results, xarray.DataArray):
        raise TypeError("results must be the whole Dataset. Select the columns that you want from its table.")
    dataset = open_results(results)
    if not dataset.attrs["complete"]:
        warn_at_caller("The job is still running, or was stopped, so the table lacks rows.", UserWarning)
    return dataset


def _check_is_a_result(dataset: "xarray.Dataset") -> None:
    """Raise if the Dataset is no job's result, or was changed so that its rows would get wrong labels."""
    if not {"frame", "status"} <= dataset.variables.keys() or dataset["frame"].ndim != 1:
        raise ValueError("results must be what map_frames or map_videos gives, with frame and status")
    if _is_concatenated(dataset):
        raise ValueError(
            "these are several results joined into one, which no longer tells whose rows are whose. Join "
            "their tables instead: pandas.concat(map(va.to_table, results))."
        )

    row_dimensions = {*dataset["frame"].dims, *(f"{name}_row" for name in _list_names(dataset))}
    video_dimensions = {"video"} if "row_video" in dataset.variables else set()
    for dimension in row_dimensions:
        for name, output in _outputs_along(dataset, dimension).items():
            spread_over = (row_dimensions | video_dimensions).intersection(output.dims[1:])
            if spread_over:
                raise ValueError(
                    f"{name!r} has been spread over the dimension {spread_over.pop()!r}, as where() does. "
                    "Select from the table instead, or with isel()."
                )


def _is_concatenated(dataset: "xarray.Dataset") -> bool:
    """True if it has more frames than its job gave, or has more rows and goes through some frames again.

    ``xarray.concat`` keeps the attributes of the first result, and with them only that one's source.
    """
    if "row_video" in dataset.variables and dataset["source"].ndim > 1:
        return True
    frames = dataset["frame"]
    job_row_count = frames.encoding.get(JOB_ROWS, frames.size)
    has_filled_rows = frames.dtype.kind == "f"  # as `reindex` and `interp` leave it
    if frames.size <= job_row_count or has_filled_rows:
        return False
    keys = _keys_of_rows(dataset)
    distinct_count = len(np.unique(keys))
    if distinct_count > job_row_count:
        return True
    return distinct_count < len(keys) and bool((np.diff(keys) < 0).any())


def _videos_of_rows(dataset: "xarray.Dataset") -> tuple[Array, Array]:
    """The position of each row's video, and the names of the videos. A result of `map_frames` has one."""
    if "row_video" not in dataset.variables:
        name = valid_unicode(dataset.attrs.get("source", ""))
        return np.zeros(len(dataset["frame"]), np.int64), np.array([name], object)
    numbers = dataset["row_video"].values
    names = dataset["source"].values
    video_numbers = np.arange(names.size)
    if VIDEO_NUMBER in dataset.coords:  # so its videos may be sorted, or some left out
        video_numbers = dataset[VIDEO_NUMBER].values
    if names.ndim != 1 or not np.isin(numbers, video_numbers).all():
        raise ValueError("row_video counts videos that were left out. Select from the table instead.")
    order = np.argsort(video_numbers)
    return order[video_numbers.searchsorted(numbers, sorter=order)], names


def _has_table_positions(dataset: "xarray.Dataset") -> bool:
    """True if `map_videos` had a table, and labelled each video with the position of its row."""
    return "video" in dataset.coords and dataset["video"].attrs == TABLE_POSITION


def _labels_of_table_rows(dataset: "xarray.Dataset") -> Columns:
    """What `map_videos` has kept of a table of sources: the position, the start and the stop of each row."""
    if "row_video" not in dataset.variables:
        return {}
    names = ["video", *SPAN_COLUMNS] if _has_table_positions(dataset) else SPAN_COLUMNS
    coordinates = [dataset[name] for name in names if name in dataset.coords]
    return {str(values.name): values.values for values in coordinates if values.dims == ("video",)}


def _frame_keys(video_numbers: Array, frames: Array) -> Array:
    """One integer for each pair of a video and a frame, by which the items of a list find their frame."""
    keys: Array = video_numbers * 2**32 + frames
    return keys


def _keys_of_rows(dataset: "xarray.Dataset") -> Array:
    """The `_frame_keys` of the rows that stand for a frame or a clip."""
    return _frame_keys(np.asarray(dataset.get("row_video", 0), np.int64), dataset["frame"].values)


def _list_names(dataset: "xarray.Dataset") -> list[str]:
    """The names of the outputs that have any number of items a frame."""
    names = [str(name).removesuffix("_row") for name in dataset.dims if str(name).endswith("_row")]
    return [name for name in names if f"{name}_frame" in dataset.variables]


def _outputs_along(dataset: "xarray.Dataset", dimension: Any) -> dict[str, "xarray.DataArray"]:
    """The data variables whose first axis is that dimension, by name."""
    return {
        str(name): output for name, output in dataset.data_vars.items() if output.dims[:1] == (dimension,)
    }


def _list_columns(
    dataset: "xarray.Dataset", list_name: str, frame_keys: Array, taken: Collection[str]
) -> Columns:
    """For each variable of a list, a column whose cells are arrays of one frame's items."""
    item_rows, is_kept = _rows_of_items(dataset, list_name, frame_keys)
    order = np.argsort(item_rows, kind="stable")
    row_edges = item_rows[order].searchsorted(np.arange(len(frame_keys) + 1)).tolist()
    columns = {}
    for name, output in _outputs_along(dataset, f"{list_name}_row").items():
        items = _loaded(output)[is_kept][order]
        if items.ndim > 1:
            items = _column_of_flat_rows(items)
        column_name = f"{list_name}_{name}" if name in taken else name
        columns[column_name] = _column_of_arrays([items[start:stop] for start, stop in pairwise(row_edges)])
    return columns


def _with_row_per_item(
    columns: Columns, dataset: "xarray.Dataset", list_name: str, frame_keys: Array
) -> Columns:
    """Turn `columns`, which have a row for each frame, into a table with a row for each item of a list."""
    list_names = _list_names(dataset)
    if list_name not in list_names:
        allowed = "None, since no output is a list"
        if list_names:
            allowed = f"one of {', '.join(map(repr, list_names))}, or None"
        raise ValueError(f"rows must be {allowed}, not {list_name!r}")
    item_rows, is_kept = _rows_of_items(dataset, list_name, frame_keys)
    frame_columns = {name: values[item_rows] for name, values in columns.items()}
    item_columns = _output_columns(dataset, f"{list_name}_row", list_name, taken=frame_columns)
    return frame_columns | {name: values[is_kept] for name, values in item_columns.items()}


def _rows_of_items(dataset: "xarray.Dataset", list_name: str, frame_keys: Array) -> tuple[Array, Array]:
    """Find the frame of each item of a list among the rows of the dataset.

    The user may have selected some frames, so only the items of those are kept. It returns the row of each
    item that is kept, and a mask of those items. A frame that is in several rows, as when ``fps`` is above
    the video's rate, has had its items made once for each, so they are divided among those rows.
    """
    item_videos = np.asarray(dataset.get(f"{list_name}_video", 0), np.int64)
    item_keys = _frame_keys(item_videos, dataset[f"{list_name}_frame"].values)
    is_kept = np.isin(item_keys, frame_keys)
    item_keys = item_keys[is_kept]

    rows_by_key = np.argsort(frame_keys, kind="stable")
    first_row, row_count = _runs_of(item_keys, frame_keys[rows_by_key])
    items_by_key = np.argsort(item_keys, kind="stable")
    first_item, item_count = _runs_of(item_keys, item_keys[items_by_key])
    number_in_frame = np.argsort(items_by_key) - first_item
    return rows_by_key[first_row + number_in_frame * row_count // item_count], is_kept


def _runs_of(keys: Array, sorted_keys: Array) -> tuple[Array, Array]:
    """For each of the `keys`, where it first comes among the `sorted_keys`, and how often."""
    starts = sorted_keys.searchsorted(keys)
    return starts, sorted_keys.searchsorted(keys, "right") - starts


def _output_columns(
    dataset: "xarray.Dataset", dimension: Any, main_name: str, taken: Collection[str]
) -> Columns:
    """The columns of all the outputs along one dimension, under names that are not `taken`.

    `main_name` is ``result``, or the name of the list whose dimension it is. Column names leave that prefix
    out where a key or a word follows it: ``x`` for ``boxes_x``, but ``result_0`` as it is.
    """
    columns: Columns = {}
    outputs = _outputs_along(dataset, dimension)
    for name, output in outputs.items():
        if name in LABELS:
            continue
        is_key_of_list = dimension == f"{main_name}_row" and name.startswith(f"{main_name}_")
        drops_prefix = is_key_of_list or (name == main_name and _has_words_for_labels(output))
        for full_name, values in _split_into_columns(name, output):
            short_name = full_name.removeprefix(f"{main_name}_") if drops_prefix else full_name
            used_names = {*taken, *columns, *(outputs.keys() - {name})}
            columns[_unused_name(short_name, full_name, main_name, used_names)] = values
    return columns


def _is_split(output: "xarray.DataArray") -> bool:
    """True if an output has few enough values in a row to get a column for each."""
    return 0 < math.prod(output.shape[1:]) <= MOST_COLUMNS


def _has_words_for_labels(output: "xarray.DataArray") -> bool:
    """True if an output is split into columns, and the labels of its second axis are strings."""
    if output.ndim < 2 or not _is_split(output):
        return False
    return output[output.dims[1]].values.dtype.kind in "OUT"


def _split_into_columns(name: str, output: "xarray.DataArray") -> Iterator[tuple[str, Array]]:
    """An output's columns, each named ``<name>_<label>_...``. A wide output is one column of arrays."""
    values = _loaded(output)
    if not _is_split(output):
        yield name, _column_of_flat_rows(values)
        return
    labels_by_axis = [output[dimension].values for dimension in output.dims[1:]]
    for position in np.ndindex(*values.shape[1:]):
        labels = [str(axis[index]) for axis, index in zip(labels_by_axis, position, strict=True)]
        yield "_".join([name, *labels]), values[(slice(None), *position)]


def _unused_name(short_name: str, full_name: str, prefix: str, used_names: Collection[str]) -> str:
    """The short name of a column if it is free. Otherwise it gets a prefix, and underscores until it is."""
    if short_name not in used_names:
        return short_name
    name = full_name if full_name != short_name else f"{prefix}_{full_name}"
    while name in used_names:
        name += "_"
    return name


def _loaded(output: "xarray.DataArray") -> Array:
    """The values of an output, or a MemoryError if they would not fit in memory."""
    check_fits(output.shape, output.dtype, remedy=f"Leave it out with results.drop_vars({output.name!r}).")
    return _with_python_strings(output.values)


def _with_python_strings(values: Array) -> Array:
    """Convert an array of NumPy's `StringDType` to one of objects. Any other is returned as it is."""
    return values.astype(object) if values.dtype.kind == "T" else values


def _column_of_flat_rows(values: Array) -> Array:
    """A column that has one row of `values` in each cell, flattened."""
    flat_rows = values.reshape(len(values), math.prod(values.shape[1:]))
    return _column_of_arrays(list(flat_rows))


def _column_of_arrays(arrays: list[Array]) -> Array:
    """A column that has one array in each cell."""
    return np.fromiter(arrays, object, len(arrays))
