"""`map_videos`: a job of many independent videos, whose result has their rows end to end."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from videoarray._array import VideoArray
from videoarray._expressions.batching import Batching, keywords_of
from videoarray._io import urls
from videoarray._io.finding import Sources, find_videos
from videoarray._io.place import Place
from videoarray._io.zarr_stores import travels
from videoarray._jobs import assembly, plan, terms
from videoarray._jobs.assembly import Catalogue
from videoarray._jobs.plan import Opening, Unopened
from videoarray._jobs.task import Shared
from videoarray._model.identity import digest_of
from videoarray._model.options import Options, StoreLike, check_options
from videoarray._model.wording import frame_ranges, printable
from videoarray._reading import policy
from videoarray._runtime.limits import limit
from videoarray._stores.results import ResultStore
from videoarray._stores.zarr_files import Node

if TYPE_CHECKING:
    import xarray

TAKEN = ("source", "error", "finished", "video", "row", "row_video")
MOST_NAMED = 10


def map_videos(
    func: Callable[..., Any],
    sources: Sources,
    store: StoreLike | None = None,
    *,
    fps: float | None = None,
    batch_size: int | None = None,
    setup: Callable[[], Any] | None = None,
    pad: bool = False,
    version: str | None = None,
    resume: bool | Literal["force"] = False,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> "xarray.Dataset":
    """Run a function over many independent videos, on the active dask `Client` or else on local threads.

    Short clips share batches, and a long video is split among workers. An unreadable file never ends the job.

    Parameters
    ----------
    func, store, batch_size, setup, pad, version, overwrite, progress
        As for `map_frames`.
    sources : str, Path or list of them
        A list, a glob or a folder.
    fps : float, optional
        Take the frames on screen at 0, 1 / fps, ... seconds. By default, all.
    resume : bool or "force"
        Do only the videos that are new, changed, unfinished or were unreadable. The store keeps the others.
    **options
        Those of `VideoArray`, such as ``height=224, width=224, fit="crop"``.

    Returns
    -------
    xarray.Dataset
        ``source`` and ``error`` (empty if none) on the dimension ``video``, in the order given. The outputs,
        with ``row_video``, ``frame``, ``time`` and ``status``, on ``row``.
    """
    from videoarray._jobs.job import Job, new_call_id  # they import xarray, which is slow
    from videoarray._stores import stored_dataset

    how, checked = Batching.checked(batch_size, (0, 0)), _checked(options, fps)
    (job := Job(func, setup, resume, overwrite)).check_arguments(store, version)
    places, fps, keywords = (
        find_videos(sources, checked.storage_options),
        fps and float(fps),
        keywords_of(func),
    )
    keys = [_key_of(place) for place in places]
    for other in (checked.index, checked.frame_cache):  # a fault of its own would be blamed on each file
        if isinstance(other, str):
            places[0].beside(other, checked.storage_options).connect()
    if store is not None:
        started: Node = {"function": "map_videos", "fps": fps, "version": version}
        started["set of options"] = checked.pixels.terms | {"stream": checked.stream}

        def check(found: ResultStore, recorded: Node) -> Node:
            terms.check_terms(found, recorded, started)
            return {}

        job.open(places[0].beside(store, checked.storage_options), places, {"job": started}, check)
    videos = list(
        _with_saved_work(dict(zip(keys, places, strict=True)), job.catalogue, "source" not in keywords)
    )
    job.outcomes = {video.key: {"key": video.key, "name": video.place.name} for video in videos}
    generation = 1 + int(max((entry["generation"] for entry in job.catalogue.latest.values()), default=0))
    opening = Opening(checked, fps, generation, len(videos))
    shared = Shared(new_call_id("map_videos"), how, keywords, bool(pad), TAKEN, opening, job.saves)
    job.run(shared, plan.tasks_of_videos(videos), "Videos", len(videos), progress)
    whole, table = job.result(assembly.of_videos, {}, {})
    numbers = {entry["key"]: at for at, entry in enumerate(table)}
    errors = {key: job.outcomes[key].get("error") or table[numbers[key]].get("error", "") for key in keys}
    is_damaged = whole["status"].values != 0
    owners, frames = whole["row_video"].values[is_damaged], whole["frame"].values[is_damaged]
    damaged = {table[at]["key"] for at in np.unique(owners).tolist()}
    for key in damaged.intersection(keys) if checked.errors == "raise" else ():
        where = frame_ranges(frames[owners == numbers[key]])
        errors[key] = (
            errors[key] or f"{table[numbers[key]]['name']}: damage in {where}, of which rows are saved."
        )
    damaged |= {entry["key"] for entry in table if entry.get("cut_short")}
    for message, is_named in (
        ("Left out as unreadable: {}. The result's error gives each cause.", errors.get),
        (
            "Damaged or cut short: {}. The result's status marks damaged frames.",
            lambda key: key in damaged and not errors[key],
        ),
    ):
        if names := [place.name for place, key in zip(places, keys, strict=True) if is_named(key)]:
            more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
            policy.warn(message.format(printable(", ".join(names[:MOST_NAMED])) + more))
    result = _selected(whole, [numbers[key] for key in keys], [errors[key] for key in keys])
    return stored_dataset.loaded_if_small(result)


def _checked(options: dict[str, Any], fps: object) -> Options:
    if fps is not None and (
        isinstance(fps, bool) or not isinstance(fps, Real) or not 0 < float(fps) < math.inf
    ):
        raise ValueError(f"fps must be a number above 0, or None, not {fps!r}")
    defaults = {name: own.default for name, own in inspect.signature(VideoArray).parameters.items()}
    del defaults["source"]
    if unknown := options.keys() - (defaults.keys() - {"timestamps"}):
        raise TypeError(
            f"map_videos takes no option {unknown.pop()!r}. It takes those of VideoArray, but for timestamps."
        )
    checked = check_options(**defaults | options)
    if not isinstance(checked.frame_cache, bool | None):
        raise ValueError("a frame cache holds one video: pass frame_cache=True, which gives each its own")
    if (checked.pixels.height or 1) * (checked.pixels.width or 1) > limit("max-pixels"):
        raise ValueError("frames of that height and width are over the limit videoarray.max-pixels")
    return checked if travels(checked.index) else replace(checked, index=None)


def _key_of(place: Place) -> str:
    """A video's name, and what its URL's query adds to that."""
    selectors = (
        [] if place.local else [pair for link in place.url.split("::") for pair in urls.selectors(link)]
    )
    return place.name + (f"?{digest_of(selectors)[:16]}" if selectors else "")


def _with_saved_work(places: dict[str, Place], saved: Catalogue, may_move: bool) -> Iterator[Unopened]:
    """Each video with what is saved of it. A new name may be a moved video's, if the two paths end alike."""
    known = saved.latest.keys() | {entry["key"] for entry in saved.table}
    in_use = {saved.latest[key]["id"] for key in places if key in saved.latest}
    gone = [key for key, entry in saved.latest.items() if may_move and entry["id"] not in in_use]
    by_ending = {ending: key for key in gone for ending in _endings(key)}
    pairs = [(end, key) for key in places if key not in known for end in _endings(key) if end in by_ending]
    entries = {key: saved.latest.get(key) for key in places}
    for ending, key in sorted(pairs, key=lambda pair: -len(pair[0])):
        if not entries[key] and (former := saved.latest[by_ending[ending]])["id"] not in in_use:
            entries[key] = former | {"stamp": [-1, "", ""]}  # so that its content is compared
            in_use.add(former["id"])
    for key, place in places.items():
        if entry := entries[key]:
            own = {name: entry[name] for name in assembly.FIELDS}
            yield Unopened(key, place, own, saved.done(entry), saved.checksums(entry))
        else:
            yield Unopened(key, place)


def _endings(key: str) -> list[str]:
    parts = key.replace("\\", "/").split("/")
    return ["/".join(parts[at:]) for at in range(len(parts))]


def _selected(whole: "xarray.Dataset", videos: Sequence[int], errors: Sequence[str]) -> "xarray.Dataset":
    """Some videos of a result, in the order given. One with an error has no rows."""
    chosen: dict[str, Any] = {"video": list(videos)}
    renumbered = {}
    for dimension in map(str, whole.dims):
        name = "row_video" if dimension == "row" else f"{dimension.removesuffix('_row')}_video"
        if name in whole.coords and whole[name].dims == (dimension,):
            order = np.argsort(owners := whole[name].values, kind="stable")
            edges = owners[order].searchsorted(np.arange(whole.sizes["video"] + 1))
            parts = [
                order[edges[at] : edges[at + (not error)]] for at, error in zip(videos, errors, strict=True)
            ]
            if not np.array_equal(rows := np.concatenate(parts), np.arange(len(order))):
                chosen[dimension] = rows
            renumbered[name] = dimension, np.repeat(np.arange(len(parts)), list(map(len, parts)))
    return whole.isel(chosen).assign_coords(renumbered).assign(error=("video", np.array(errors, object)))
