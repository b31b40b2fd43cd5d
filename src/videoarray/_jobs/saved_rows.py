"""The rows that a store has of each video, whether they lie in pieces or in its finished arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray
from numpy.typing import NDArray

from videoarray._jobs import assembly
from videoarray._jobs.assembly import Catalogue
from videoarray._jobs.comparing import MOST_MIXED_COLUMNS, Outputs, Rows, is_empty
from videoarray._model.index import Ints
from videoarray._model.lazy import cached_property
from videoarray._model.pieces import TEXT_BYTES, Entry
from videoarray._stores import stored_dataset
from videoarray._stores.results import ResultStore

WINDOWS, WINDOW_BYTES = 8, 2**21  # of a larger output, only so much is searched for rows that are not empty
LARGE_ITEM_BYTES = 2**16  # are assumed of `bytes`, whose size is not known before they are read
BEST_SCORE = 2  # of one output: see `SavedVideo.scores`


class SavedVideo:
    """The saved outputs of one video. `positions` has each row's place in the `dataset`, or -1."""

    def __init__(self, dataset: xarray.Dataset, outputs: Sequence[str], positions: Ints) -> None:
        self._dataset, self._positions = dataset, positions
        self._frames = dataset["frame"].values
        self._outputs = {name: dataset[name] for name in outputs}
        self._dimension = dataset["frame"].dims[0]

    @property
    def is_complete(self) -> bool:
        return bool((self._positions >= 0).all())

    @cached_property
    def is_comparable(self) -> NDArray[np.bool_]:
        """For each row, True if it is saved and of good frames. Concealed pixels vary between reads."""
        is_good = np.append(self._dataset["status"].values == 0, False)
        return np.asarray(is_good[self._positions])

    @cached_property
    def scores(self) -> Ints:
        """For each output and row: 0 if it is empty, 1 if it only repeats the row before, and else 2.

        Each column of a narrow output counts as an output, since it may be one quantity among several.
        """
        each = np.zeros((0, len(self._frames)), np.int8)
        each = np.concatenate([each, *map(self._scores_of, self._outputs.values())])
        each = np.pad(each, [(0, 0), (0, 1)])  # for the position -1
        return np.asarray(each[:, self._positions] * self.is_comparable)

    def _scores_of(self, output: xarray.DataArray) -> NDArray[np.int8]:
        if output.dims[0] != self._dimension:
            has_items = np.isin(self._frames, self._frames_of_items(output))
            return (BEST_SCORE * has_items[None]).astype(np.int8)
        width = math.prod(output.shape[1:])
        columns = width if 0 < width <= MOST_MIXED_COLUMNS else 1
        scores = np.zeros((columns, len(self._frames)), np.int8)
        for window in _windows(output):
            values = output[window].values
            values = values.reshape(len(values), columns, width // columns)
            is_filled = ~is_empty(values)
            if values.dtype.kind in "OT":  # the first text may be the user's word for nothing, such as "[]"
                is_filled &= values != output[0].values.reshape(values.shape[1:])
            is_new = np.zeros((len(values), columns), bool)
            is_new[1:] = (values[1:] != values[:-1]).any(axis=2)
            scores[:, window] = (is_filled.any(axis=2) * (1 + is_new)).T
        return scores

    def outputs(self, rows: range) -> Outputs:
        positions = self._positions[rows.start : rows.stop]
        found = {}
        for name, output in self._outputs.items():
            if output.dims[0] == self._dimension:
                values = output[positions].values
                found[name] = Rows([values[at, ...] for at in range(len(values))], is_ragged=False)
            else:
                found[name] = Rows(self._items(output, self._frames[positions]), is_ragged=True)
        return found

    def _frames_of_items(self, output: xarray.DataArray) -> Ints:
        return self._dataset[f"{str(output.dims[0]).removesuffix('_row')}_frame"].values

    def _items(self, output: xarray.DataArray, frames: Ints) -> list[NDArray[Any] | None]:
        """The items of each frame. None if several rows have that frame, since an item names no row."""
        of_items = self._frames_of_items(output)
        places = np.flatnonzero(np.isin(of_items, frames))
        items = output[places].values
        labels = self._frames[np.isin(self._frames, frames)]
        return [
            items[of_items[places] == frame] if (labels == frame).sum() == 1 else None for frame in frames
        ]


def _windows(output: xarray.DataArray) -> list[slice]:
    """All rows of an output, or of a large one some that are spread over it."""
    length = output.shape[0]
    item_bytes = output.dtype.itemsize
    if output.dtype.kind in "OT" and output.size:
        item_bytes = LARGE_ITEM_BYTES if isinstance(output[0].values.flat[0], bytes) else TEXT_BYTES
    size = max(1, WINDOW_BYTES * length // max(1, output.size * item_bytes))
    step = max(size, -(-length // WINDOWS))
    return [slice(start, min(length, start + size)) for start in range(0, length, step)]


class SavedVideos:
    """The videos of a store, as its `catalogue` has them."""

    def __init__(self, store: ResultStore, catalogue: Catalogue) -> None:
        self._store, self._catalogue = store, catalogue
        self._in_arrays = {e["id"]: at for at, e in enumerate(catalogue.table) if e["first"] is not None}

    @cached_property
    def _dataset(self) -> xarray.Dataset:
        return stored_dataset.of_store(self._store, {}, {})

    @cached_property
    def _videos_of_items(self) -> dict[str, Ints]:
        """By its dimension, the video of each item of a list in the arrays of `map_videos`."""
        lists = (str(name) for name in self._dataset.dims if str(name).endswith("_row"))
        names = {dimension: f"{dimension.removesuffix('_row')}_video" for dimension in lists}
        return {
            dimension: self._dataset[name].values
            for dimension, name in names.items()
            if name in self._dataset
        }

    @cached_property
    def _videos_with_items(self) -> set[int]:
        return {video for videos in self._videos_of_items.values() for video in np.unique(videos).tolist()}

    def may_have_items(self, entry: Entry) -> bool:
        """True if a list, such as of detections, may have an item for this video. It reads no output."""
        if entry["id"] in self._in_arrays:
            return self._in_arrays[entry["id"]] in self._videos_with_items
        pieces = self._catalogue.pieces_of([entry])
        return any(
            piece.lengths[name] for piece in pieces for name, kind in piece.schema.items() if kind.ragged
        )

    def video(self, entry: Entry, order: Ints | None = None) -> SavedVideo:
        """For `map_frames`, `order` says which of its rows each row of the finished result is."""
        positions = np.full(entry["rows"], -1)
        if entry["id"] not in self._in_arrays:
            is_saved = np.zeros(entry["rows"], bool)
            for start, stop in self._catalogue.done(entry):
                is_saved[start:stop] = True
            positions[is_saved] = np.arange(is_saved.sum())
            columns = assembly.of_frames(self._catalogue, entry, slice(None), None)
            dataset = stored_dataset.of_columns(columns, {}, may_be_lazy=True)
            return SavedVideo(dataset, list(self._catalogue.schema or ()), positions)
        dataset = self._dataset
        if order is None:
            number = self._in_arrays[entry["id"]]
            first = self._catalogue.table[number]["first"]
            items = {name: np.flatnonzero(videos == number) for name, videos in self._videos_of_items.items()}
            dataset = dataset.isel({"row": slice(first, first + entry["rows"]), **items})
            order = np.arange(entry["rows"])
        positions[order] = np.arange(len(order))
        written = set(self._store.record["variables"]) - {"status", "error"}
        return SavedVideo(dataset, [str(name) for name in dataset.data_vars if name in written], positions)
