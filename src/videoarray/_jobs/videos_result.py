"""The result of `map_videos`: of all the videos in its store, those that were asked for, in that order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray

from videoarray._jobs.finishing import Finished, ResultLayout
from videoarray._jobs.job import Job
from videoarray._model.index import Ints
from videoarray._model.options import Options
from videoarray._model.pieces import JOB_ROWS, VIDEO_NUMBER
from videoarray._model.spans import TABLE_POSITION
from videoarray._model.wording import frame_ranges, some_of
from videoarray._reading import policy
from videoarray._stores import assembly, stored_dataset
from videoarray._video_sets.sources import ListedVideo
from videoarray._video_sets.tables import row_name

MOST_NAMED = 10  # videos in one warning


def labelled_result(
    job: Job, listed: Sequence[ListedVideo], options: Options, *, is_table: bool
) -> xarray.Dataset:
    """Finish the job, warn of the `listed` videos that are unreadable or damaged, and select their rows."""
    finished = job.finish(ResultLayout(assembly.of_videos, attributes={}, in_memory={}))
    positions = {entry.video.key: position for position, entry in enumerate(finished.table)}
    in_table = {video.key: finished.table[positions[video.key]].video for video in listed}
    damaged_frames = _damaged_frames(finished)

    errors = {key: job.outcomes[key].error or saved.error for key, saved in in_table.items()}
    for video in listed:
        forbids_damage = (video.options or options).errors == "raise"
        if forbids_damage and video.key in damaged_frames and not errors[video.key]:
            frames = frame_ranges(damaged_frames[video.key])
            errors[video.key] = f"{in_table[video.key].name}: damage in {frames}, of which rows are saved."
    damaged = {key for key, saved in in_table.items() if saved.cut_short or key in damaged_frames}
    _warn(listed, errors, damaged)

    result = _selected(
        finished.dataset, [positions[video.key] for video in listed], [errors[video.key] for video in listed]
    )
    if is_table:  # the store lacks this, since its order need not be that of any one table
        result = result.assign_coords(video=("video", np.arange(len(listed)), TABLE_POSITION))
    return stored_dataset.loaded_if_small(result)


def _damaged_frames(finished: Finished) -> dict[str, Ints]:
    """By the key of each video that has any, the frames whose rows are damaged."""
    dataset = finished.dataset
    is_damaged = dataset["status"].values != 0
    videos = dataset["row_video"].values[is_damaged]
    frames = dataset["frame"].values[is_damaged]
    order = np.argsort(videos, kind="stable")
    positions, starts = np.unique(videos[order], return_index=True)
    keys = [finished.table[position].video.key for position in positions.tolist()]
    return dict(zip(keys, np.split(frames[order], starts[1:]), strict=False))


def _warn(listed: Sequence[ListedVideo], errors: dict[str, str], damaged: set[str]) -> None:
    """Warn once of the videos that have `errors`, and once of the others whose keys are in `damaged`."""
    unreadable = [video for video in listed if errors[video.key]]
    if unreadable:
        names = some_of([_name_in_warnings(video) for video in unreadable], MOST_NAMED)
        policy.warn(
            f"Left out as unreadable: {names}. The result's error gives each cause. "
            f"The first is: {errors[unreadable[0].key]}"
        )
    damaged_names = [
        _name_in_warnings(video) for video in listed if video.key in damaged and not errors[video.key]
    ]
    if damaged_names:
        names = some_of(damaged_names, MOST_NAMED)
        policy.warn(f"Damaged or cut short: {names}. The result's status marks damaged frames.")


def _name_in_warnings(video: ListedVideo) -> str:
    return f"{video.name} in {row_name(video.row)}" if video.span else video.name


def _selected(whole: xarray.Dataset, videos: Sequence[int], errors: Sequence[str]) -> xarray.Dataset:
    """Some videos of a result, in the order given and numbered anew. One with an error has no rows."""
    indexers: dict[str, Any] = {"video": list(videos)}
    renumbered = {}
    for dimension, coordinate in _video_coordinates(whole).items():
        rows_by_video = _rows_of_videos(whole[coordinate].values, videos, errors)
        rows = np.concatenate(rows_by_video)
        if not np.array_equal(rows, np.arange(whole.sizes[dimension])):
            indexers[dimension] = rows
        row_counts = [len(video_rows) for video_rows in rows_by_video]
        renumbered[coordinate] = (dimension, np.repeat(np.arange(len(videos)), row_counts))
    if VIDEO_NUMBER in whole.coords:
        renumbered[VIDEO_NUMBER] = ("video", np.arange(len(videos)))
    selected = whole.isel(indexers).assign_coords(renumbered)
    selected.variables["frame"].encoding[JOB_ROWS] = selected["frame"].size
    return selected.assign(error=("video", np.array(errors, object)))


def _video_coordinates(dataset: xarray.Dataset) -> dict[str, str]:
    """For the dimension of the rows and each ragged one, the coordinate that says which video a row is of."""
    coordinates = {}
    for dimension in map(str, dataset.dims):
        name = "row_video" if dimension == "row" else f"{dimension.removesuffix('_row')}_video"
        if name in dataset.coords and dataset[name].dims == (dimension,):
            coordinates[dimension] = name
    return coordinates


def _rows_of_videos(row_videos: Ints, videos: Sequence[int], errors: Sequence[str]) -> list[Ints]:
    """For each of the `videos`, the rows that `row_videos` gives to it, or none if it has an error."""
    order = np.argsort(row_videos, kind="stable")
    sorted_videos = row_videos[order]
    starts = sorted_videos.searchsorted(videos)
    stops = sorted_videos.searchsorted(videos, "right")
    return [
        order[:0] if error else order[start:stop]
        for start, stop, error in zip(starts, stops, errors, strict=True)
    ]
