"""`to_table`: a job's result as one tidy table."""

import math
from collections.abc import Collection
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from videoarray._jobs.open_results import open_results
from videoarray._model.options import StoreLike
from videoarray._model.wording import valid_unicode
from videoarray._runtime.memory import check_fits

if TYPE_CHECKING:
    import pandas
    import xarray

MOST_COLUMNS = 32  # of one output
LABELS = ("frame", "time", "datetime", "status")


def to_table(results: "xarray.Dataset | StoreLike", rows: str | None = None) -> "pandas.DataFrame":
    """The result of `map_frames` or `map_videos` as a tidy table, for pandas, trackpy or Parquet.

    Parameters
    ----------
    results : xarray.Dataset, or the store of one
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
    """
    import pandas
    import xarray

    dataset = results if isinstance(results, xarray.Dataset) else open_results(results)
    if not {"frame", "time", "status"} <= dataset.variables.keys() or dataset["frame"].ndim != 1:
        raise ValueError("results must be what map_frames or map_videos gives, with frame, time and status")
    dimension, frames = dataset["frame"].dims[0], dataset["frame"].values
    if "row_video" in dataset.variables:
        videos, names = dataset["row_video"].values, dataset["source"].values
        if names.ndim != 1 or videos.max(initial=-1) >= len(names):
            raise ValueError("row_video counts videos that were left out. Select from the table instead.")
    else:
        videos = np.zeros(len(frames), np.int64)
        names = np.array([valid_unicode(dataset.attrs.get("source", ""))], object)
    columns = {"source": names[videos]} | {name: dataset[name].values for name in LABELS if name in dataset}
    columns |= _outputs(dataset, dimension, "result", columns)
    keys = videos * 2**32 + frames
    for name in _lists(dataset):
        if name != rows:
            columns |= _items_by_frame(dataset, name, keys, columns)
    if rows is not None:
        places, kept = _frames_of(dataset, rows, keys)
        columns = {name: values[places] for name, values in columns.items()}
        own = _outputs(dataset, f"{rows}_row", rows, columns)
        columns |= {name: values[kept] for name, values in own.items()}
    return pandas.DataFrame(
        {name: v.astype(object) if v.dtype.kind == "T" else v for name, v in columns.items()}
    )


def _lists(dataset: "xarray.Dataset") -> list[str]:
    """The names of the outputs that have any number of items a frame."""
    names = [str(name).removesuffix("_row") for name in dataset.dims if str(name).endswith("_row")]
    return [name for name in names if f"{name}_frame" in dataset.variables]


def _items_by_frame(
    dataset: "xarray.Dataset", name: str, keys: Any, taken: Collection[str]
) -> dict[str, Any]:
    """For each variable of a list, a column whose cells are arrays of one frame's items."""
    places, kept = _frames_of(dataset, name, keys)
    order = np.argsort(places, kind="stable")
    edges = places[order].searchsorted(np.arange(len(keys) + 1)).tolist()
    columns = {}
    for key, output in dataset.data_vars.items():
        if output.dims[:1] == (f"{name}_row",):
            items = _loaded(output)[kept][order]
            items = items if items.ndim == 1 else _flat_rows(items)
            column = f"{name}_{key}" if key in taken else str(key)
            columns[column] = _cells([items[start:stop] for start, stop in pairwise(edges)])
    return columns


def _loaded(output: "xarray.DataArray") -> Any:
    check_fits(output.shape, output.dtype, remedy=f"Leave it out with results.drop_vars({output.name!r}).")
    values = output.values
    return values.astype(object) if values.dtype.kind == "T" else values


def _flat_rows(values: Any) -> Any:
    return _cells(list(values.reshape(len(values), math.prod(values.shape[1:]))))


def _cells(arrays: list[Any]) -> Any:
    """A column that has one array in each cell."""
    return np.fromiter(arrays, object, len(arrays))


def _frames_of(dataset: "xarray.Dataset", rows: str, keys: Any) -> tuple[Any, Any]:
    """Of a list's items whose frames are in the dataset: the row of each one's frame, and which they are."""
    lists = _lists(dataset)
    if rows not in lists:
        allowed = (
            f"one of {', '.join(map(repr, lists))}, or None" if lists else "None, since no output is a list"
        )
        raise ValueError(f"rows must be {allowed}, not {rows!r}")
    own = dataset[f"{rows}_frame"].values + np.asarray(dataset.get(f"{rows}_video", 0), np.int64) * 2**32
    known, firsts = np.unique(keys, return_index=True)
    kept = np.isin(own, known)
    return firsts[known.searchsorted(own[kept])], kept


def _outputs(dataset: "xarray.Dataset", dimension: Any, bare: str, taken: dict[str, Any]) -> dict[str, Any]:
    """The columns of the outputs along one dimension. The name `bare` is left out where labels follow it."""
    found: dict[str, Any] = {}
    outputs = {str(name): own for name, own in dataset.data_vars.items() if own.dims[:1] == (dimension,)}
    for name, output in outputs.items():
        if name in LABELS:
            continue
        values = _loaded(output)
        is_wide = not 0 < math.prod(output.shape[1:]) <= MOST_COLUMNS
        if is_wide:
            values = _flat_rows(values)
        axes = [] if is_wide else [output[axis].values for axis in output.dims[1:]]
        has_words = any(labels.dtype.kind in "OUT" for labels in axes[:1])
        is_key = dimension == f"{bare}_row" and name.startswith(f"{bare}_")
        for at in np.ndindex(*values.shape[1:]):
            column = "_".join([name, *(str(labels[place]) for labels, place in zip(axes, at, strict=True))])
            short = column.removeprefix(f"{bare}_") if is_key or (name == bare and has_words) else column
            others = {*taken, *found, *(outputs.keys() - {name})}
            column = short if short not in others else column if column != short else f"{bare}_{column}"
            while column in others:
                column += "_"
            found[column] = values[(slice(None), *at)]
    return found
