"""`open_results`: what a job has saved so far."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._model.errors import VideoError
from videoarray._model.options import StoreLike

if TYPE_CHECKING:
    import xarray

    from videoarray._stores.results import ResultStore


def open_results(store: StoreLike, *, storage_options: Mapping[str, Any] | None = None) -> "xarray.Dataset":
    """What `map_frames` or `map_videos` has saved in a store so far. It needs no video.

    Until a job has finished, this is the only way to read its rows: they are not yet plain Zarr arrays.

    A result of `map_videos` has every video that was ever finished in the store, whatever became of its file.

    The attribute ``complete`` is 0 while rows are missing. Such a result of `map_frames` has its rows in
    rising order, each once, and one of `map_videos` says in ``finished`` which videos have all theirs.
    """
    from videoarray._stores import claiming  # reading a video should not wait for this import

    place = Place.parse(store, storage_options or {})
    existing = claiming.store_at(place)
    if existing:
        return existing.read_consistently(_dataset_of)
    if files.is_empty(place):
        raise FileNotFoundError(f"{place}: there is no such store")
    raise VideoError(f"{place} holds no results of map_frames or map_videos")


def _dataset_of(store: "ResultStore") -> "xarray.Dataset":
    from videoarray._jobs.cataloguing import catalogue_of

    finished = store.finished_result()
    if finished is not None:
        return finished
    work = store.saved_work(verify=False)
    return store.result_so_far(catalogue_of(work), work.listings.values())
