"""`open_results`: what a job has saved so far."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._jobs.catalogue import Catalogue, read_manifest
from videoarray._jobs.columns import Rows, frame_coordinates, frame_variables, held, latest
from videoarray._jobs.jobs import Done
from videoarray._model.errors import VideoError
from videoarray._model.options import StoreLike
from videoarray._model.pieces import Column
from videoarray._stores import zarr_files
from videoarray._stores.results import ResultStore, record_at

if TYPE_CHECKING:
    import xarray

PARTIAL = {"complete": 0, "note": "partial: the job is still running, or was stopped"}


def open_results(store: StoreLike, *, storage_options: Mapping[str, Any] | None = None) -> "xarray.Dataset":
    """What `map_frames` or `map_videos` has saved in a store so far, without the video.

    The attribute ``complete`` is 0 while rows are missing. Such a result of `map_frames` has its rows in
    rising order, each once, and one of `map_videos` says in ``finished`` which videos have all theirs.
    """
    from videoarray._stores import stored_dataset  # it imports xarray, which is slow

    record, root = record_at(place := Place.parse(store, storage_options or {}))
    if record.get("kind") != "results":
        if root is None and files.is_empty(place):
            raise FileNotFoundError(f"{place}: there is no such store")
        raise VideoError(f"{place} holds no results of map_frames or map_videos")
    results = ResultStore.found(place, record)
    if results.function == "map_videos":
        variables, complete = _of_videos(results)
        return stored_dataset.of_columns(
            variables, {"complete": 1} if complete else PARTIAL, may_be_lazy=True
        )
    if not record["complete"]:
        try:
            partial = stored_dataset.of_columns(_of_frames(results), PARTIAL, may_be_lazy=True)
        except zarr_files.GarbledError:
            if not results.is_complete():  # or else the job has just finished, and cleared its pieces away
                raise
        if not results.is_complete():
            return partial
        root = None
    return stored_dataset.open_stored(results, root, {}, tidy=False)


def _of_frames(results: ResultStore) -> dict[str, Column]:
    done = Done(results, lambda piece: np.arange(piece.start, piece.stop), verify=False)
    owners, places = latest(done.pieces, max((piece.stop for piece in done.pieces), default=0))
    rows = Rows(done.pieces, owners[owners >= 0], places[owners >= 0], done.load, "time")
    if all("_time" in piece.lengths for piece in done.pieces):
        frames, times = rows.values("_number", "int64"), rows.values("_time", "float64")
    else:  # version 0.1.0 saved no times before the end
        times = np.full(len(frames := rows.values("frame", "int64")), np.nan)
    return frame_variables(
        rows, done.schema or {}, frame_coordinates(frames, times, results.record["job"].get("first date"))
    )


def _of_videos(results: ResultStore) -> tuple[dict[str, Column], bool]:
    manifest = read_manifest(results)  # first, so that a finished one has all its pieces listed
    done = Done(results, lambda piece: piece.arrays["_number"], verify=False)
    catalogue = Catalogue(done.pieces, manifest)
    videos = [
        (name, None if error else catalogue.entry_for(key), error)
        for name, key, _, _, error in manifest.get("videos", ())
    ]
    variables = catalogue.variables(done.pieces, done.schema or {}, done.load, videos)
    finished = np.array(
        [bool(error or (entry and catalogue.is_finished(entry))) for _, entry, error in videos], bool
    )
    complete = bool(manifest.get("is_finished") and finished.all())
    return variables | ({} if complete else {"finished": held("video", finished)}), complete
