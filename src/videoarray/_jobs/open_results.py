"""`open_results`: what a job has saved so far."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._jobs import assembly
from videoarray._model.errors import VideoError
from videoarray._model.options import StoreLike
from videoarray._stores.results import ResultStore, forced_attribute

if TYPE_CHECKING:
    import xarray

PARTIAL = {"complete": 0, "note": "partial: the job is still running, or was stopped"}


def open_results(store: StoreLike, *, storage_options: Mapping[str, Any] | None = None) -> "xarray.Dataset":
    """What `map_frames` or `map_videos` has saved in a store so far. It needs no video.

    A result of `map_videos` has every video that was ever finished in the store, whatever became of its file.

    The attribute ``complete`` is 0 while rows are missing. Such a result of `map_frames` has its rows in
    rising order, each once, and one of `map_videos` says in ``finished`` which videos have all theirs.
    """
    if found := ResultStore.at(place := Place.parse(store, storage_options or {})):
        return found.read_whole(_dataset_of)
    if files.is_empty(place):
        raise FileNotFoundError(f"{place}: there is no such store")
    raise VideoError(f"{place} holds no results of map_frames or map_videos")


def _dataset_of(store: ResultStore) -> "xarray.Dataset":
    from videoarray._jobs.finishing import catalogue_of  # they import xarray, which is slow
    from videoarray._stores import stored_dataset

    is_idle = not store.can_grow or store.place.protocol in ("http", "https") or not store.listings()
    if store.record["complete"] and is_idle:
        dataset = stored_dataset.of_store(store, {}, forced_attribute(store.code_changes()))
        return stored_dataset.loaded_if_small(dataset) if store.can_grow else dataset
    catalogue, listings = catalogue_of(store, verify=False)
    if not store.can_grow:
        entry = assembly.ONLY_VIDEO | {"rows": max((piece.stop for piece in catalogue.pieces), default=0)}
        columns = assembly.of_frames(
            catalogue, entry, slice(None), None, store.record["job"].get("first date")
        )
        return stored_dataset.of_columns(
            columns, store.record.get("attributes", {}) | PARTIAL, may_be_lazy=True
        )
    for piece in stored_dataset.stored_pieces(store, list(catalogue.table)):
        catalogue.add(piece)
    listed = {video["key"]: video for listing in listings.values() for video in listing.get("videos", ())}
    entries = []
    for key, video in listed.items():
        entry = catalogue.latest.get(key, {})
        is_hidden = not entry or (video.get("error") and not catalogue.is_finished(entry))
        entries.append(
            {"key": key, "name": video["name"], "error": video.get("error", "")} if is_hidden else entry
        )
    table = catalogue.videos(entries)
    columns = assembly.of_videos(catalogue, table, range(len(table)))
    finished = np.array([bool(entry.get("error")) or catalogue.is_finished(entry) for entry in table], bool)
    if listings and all(listing.get("is_finished") for listing in listings.values()) and finished.all():
        return stored_dataset.of_columns(columns, {"complete": 1}, may_be_lazy=True)
    return stored_dataset.of_columns(
        columns | {"finished": assembly.in_memory("video", finished)}, PARTIAL, may_be_lazy=True
    )
