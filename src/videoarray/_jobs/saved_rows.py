"""The rows that a store has of each video, whether they lie in pieces or in its finished arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray
from numpy.typing import NDArray

from videoarray._jobs.comparing import MOST_MIXED_COLUMNS, OutputRows, Outputs, is_empty
from videoarray._model.entries import VideoEntry
from videoarray._model.index import Ints
from videoarray._model.lazy import cached_property
from videoarray._model.pieces import TEXT_BYTES, ragged_groups
from videoarray._stores import assembly, stored_dataset
from videoarray._stores.catalogue import Catalogue
from videoarray._stores.results import ResultStore

# Of a large output, only so many windows of so many bytes are searched for rows that are not empty.
WINDOWS = 8
WINDOW_BYTES = 2**21
LARGE_ITEM_BYTES = 2**16  # are assumed of `bytes`, whose size is not known before they are read
BEST_SCORE = 2  # of one output: see `SavedVideo.scores`


class SavedVideo:
    """The saved outputs of one video. `positions` has each row's place in the `dataset`, or -1."""

    def __init__(self, dataset: xarray.Dataset, outputs: Sequence[str], positions: Ints) -> None:
        self._dataset = dataset
        self._positions = positions
        self._frames = dataset["frame"].values
        self._outputs = {name: dataset[name] for name in outputs}
        self._dimension = dataset["frame"].dims[0]

    @property
    def is_complete(self) -> bool:
        """True if every row of the video is saved."""
        return bool((self._positions >= 0).all())

    @cached_property
    def is_comparable(self) -> NDArray[np.bool_]:
        """For each row, True if it is saved and of good frames. Concealed pixels vary between reads."""
        is_good = np.append(self._dataset["status"].values == 0, False)  # the last is for the position -1
        return np.asarray(is_good[self._positions])

    @cached_property
    def scores(self) -> Ints:
        """For each output and row: 0 if it is empty, 1 if it only repeats the row before, and else 2.

        Each column of a narrow output counts as an output, since it may be one quantity among several.
        """
        no_scores = np.zeros((0, len(self._frames)), np.int8)
        scores = np.concatenate([no_scores, *map(self._scores_of, self._outputs.values())])
        scores = np.pad(scores, [(0, 0), (0, 1)])  # for the position -1
        return np.asarray(scores[:, self._positions] * self.is_comparable)

    def _scores_of(self, output: xarray.DataArray) -> NDArray[np.int8]:
        """The `scores` of one output, for each of its columns and each row of the dataset."""
        if self._is_ragged(output):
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
        """Read the saved outputs of some of the video's rows."""
        positions = self._positions[rows.start : rows.stop]
        outputs = {}
        for name, output in self._outputs.items():
            if self._is_ragged(output):
                outputs[name] = OutputRows(self._items(output, self._frames[positions]), is_ragged=True)
            else:
                values = output[positions].values
                outputs[name] = OutputRows([values[row, ...] for row in range(len(values))], is_ragged=False)
        return outputs

    def _is_ragged(self, output: xarray.DataArray) -> bool:
        return output.dims[0] != self._dimension

    def _frames_of_items(self, output: xarray.DataArray) -> Ints:
        """For each item of a ragged output, the number of its frame."""
        group = str(output.dims[0]).removesuffix("_row")
        return self._dataset[f"{group}_frame"].values

    def _items(self, output: xarray.DataArray, frames: Ints) -> list[NDArray[Any] | None]:
        """The items of each frame. None if several rows have that frame, since an item names no row."""
        all_item_frames = self._frames_of_items(output)
        wanted = np.flatnonzero(np.isin(all_item_frames, frames))
        items = output[wanted].values
        item_frames = all_item_frames[wanted]
        row_frames = self._frames[np.isin(self._frames, frames)]
        items_by_frame: list[NDArray[Any] | None] = []
        for frame in frames:
            is_in_one_row = (row_frames == frame).sum() == 1
            items_by_frame.append(items[item_frames == frame] if is_in_one_row else None)
        return items_by_frame


def _windows(output: xarray.DataArray) -> list[slice]:
    """All rows of an output, or of a large one some that are spread over it."""
    length = output.shape[0]
    item_bytes = output.dtype.itemsize
    if output.dtype.kind in "OT" and output.size:
        item_bytes = LARGE_ITEM_BYTES if isinstance(output[0].values.flat[0], bytes) else TEXT_BYTES
    window_rows = max(1, WINDOW_BYTES * length // max(1, output.size * item_bytes))
    step = max(window_rows, math.ceil(length / WINDOWS))
    return [slice(start, min(length, start + window_rows)) for start in range(0, length, step)]


class SavedVideos:
    """The videos of a store, as its `catalogue` has them."""

    def __init__(self, store: ResultStore, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self._store = store
        # By its id, the position in the table of each video that is in the store's arrays.
        self._in_arrays = {
            entry.video.id: position for position, entry in enumerate(catalogue.table) if entry.is_in_arrays
        }

    @cached_property
    def _dataset(self) -> xarray.Dataset:
        return stored_dataset.of_store(self._store)

    @cached_property
    def _videos_of_items(self) -> dict[str, Ints]:
        """For each ragged dimension in the arrays of `map_videos`, the video that each item belongs to."""
        videos = {}
        for dimension in map(str, self._dataset.dims):
            coordinate = f"{dimension.removesuffix('_row')}_video"
            if dimension.endswith("_row") and coordinate in self._dataset:
                videos[dimension] = self._dataset[coordinate].values
        return videos

    @cached_property
    def _videos_with_items(self) -> set[int]:
        return {video for videos in self._videos_of_items.values() for video in np.unique(videos).tolist()}

    def may_have_items(self, video: VideoEntry) -> bool:
        """True if a ragged output, such as of detections, may have an item for this video. It reads none."""
        if video.id in self._in_arrays:
            return self._in_arrays[video.id] in self._videos_with_items
        pieces = self.catalogue.pieces_of([video])
        return any(piece.lengths[name] for piece in pieces for name in ragged_groups(piece.schema))

    def video(self, video: VideoEntry, order: Ints | None = None) -> SavedVideo:
        """The saved rows of a video. For `map_frames`, `order` gives its row for each row of the result."""
        if video.id not in self._in_arrays:
            return self._from_pieces(video)
        if order is None:
            dataset = self._part_of_arrays(video)
            order = np.arange(video.row_count)
        else:
            dataset = self._dataset
        positions = np.full(video.row_count, -1)
        positions[order] = np.arange(len(order))
        may_be_outputs = set(self._store.record.variables) - {"status", "error"}
        return SavedVideo(
            dataset, [str(name) for name in dataset.data_vars if name in may_be_outputs], positions
        )

    def _from_pieces(self, video: VideoEntry) -> SavedVideo:
        is_saved = np.zeros(video.row_count, bool)
        for start, stop in self.catalogue.saved_ranges(video):
            is_saved[start:stop] = True
        positions = np.full(video.row_count, -1)
        positions[is_saved] = np.arange(is_saved.sum())
        dataset = stored_dataset.of_columns(assembly.of_frames(self.catalogue, video), {}, may_be_lazy=True)
        return SavedVideo(dataset, list(self.catalogue.schema or ()), positions)

    def _part_of_arrays(self, video: VideoEntry) -> xarray.Dataset:
        """The rows and the items of one video in the arrays of `map_videos`."""
        position = self._in_arrays[video.id]
        first_row = self.catalogue.table[position].first_row or 0
        items = {name: np.flatnonzero(videos == position) for name, videos in self._videos_of_items.items()}
        return self._dataset.isel({"row": slice(first_row, first_row + video.row_count), **items})
