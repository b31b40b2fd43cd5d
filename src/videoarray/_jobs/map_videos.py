"""`map_videos`: run a function over many independent videos."""

import inspect
import itertools
import math
import uuid
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from videoarray._array import VideoArray
from videoarray._expressions.batching import Batching, keywords_of
from videoarray._io.finding import Sources, find_videos
from videoarray._io.zarr_stores import travels
from videoarray._jobs.catalogue import TAKEN, Catalogue, key_of, read_manifest, write_manifest
from videoarray._jobs.jobs import Done, check_arguments
from videoarray._jobs.schedule import Call, run_tasks
from videoarray._jobs.tally import tally
from videoarray._jobs.task import Job
from videoarray._jobs.video_task import Bundle, Outcome, run_videos
from videoarray._model.options import Options, StoreLike, check_options
from videoarray._model.pieces import Piece
from videoarray._model.wording import printable
from videoarray._reading import policy
from videoarray._stores.results import ResultStore

if TYPE_CHECKING:
    import xarray

# Tasks must not depend on the number of workers: batches would differ, and a model's rounding with them.
FIRST_TASKS, TASK_CLIPS = 32, (8, 128)
MOST_NAMED = 10


def map_videos(
    func: Callable[..., Any],
    sources: Sources,
    store: StoreLike | None = None,
    *,
    fps: float | None = None,
    batch_size: int = 32,
    setup: Callable[[], Any] | None = None,
    pad: bool = False,
    version: str | None = None,
    resume: bool = False,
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
    resume : bool
        Do only the videos that are new, changed, unfinished or were unreadable.
    **options
        Those of `VideoArray`, such as ``height=224, width=224, fit="crop"``.

    Returns
    -------
    xarray.Dataset
        ``source`` and ``error`` (empty if none) on the dimension ``video``, in the order given. The outputs,
        with ``row_video``, ``frame``, ``time`` and ``status``, on ``row``.
    """
    from videoarray._stores import stored_dataset  # it imports xarray, which is slow

    how, checked = Batching.checked(batch_size, (0, 0)), _checked(options, fps)
    check_arguments(func, setup, store, version, resume, overwrite)
    places = find_videos(sources, checked.storage_options)
    fps = fps and float(fps)
    results = None
    keys = [key_of(place) for place in places]
    if store is not None:
        terms = {
            "function": "map_videos",
            "set of options": checked.pixels.terms | {"stream": checked.stream},
        }
        terms |= {"fps": fps, "version": version}  # type: ignore[dict-item]
        place = places[0].beside(store, checked.storage_options)
        results = ResultStore.open(place, terms, places, resume=resume, overwrite=overwrite)[0]
        results.check_job(terms)
    done = Done(results, lambda piece: piece.arrays["_number"], verify=False)
    catalogue = Catalogue(done.pieces, read_manifest(results))
    clips, generation = catalogue.clips(dict(zip(keys, places, strict=True))), catalogue.generation + 1
    outcomes = {key: Outcome(key, catalogue.entry_for(key)) for key in keys}

    def save_manifest(complete: bool) -> None:
        if results:
            rows = ((place.name, key, *outcomes[key][1:]) for place, key in zip(places, keys, strict=True))
            listed = [
                [name, key, entry and entry["id"], entry and entry["stamp"], error]
                for name, key, entry, error in rows
            ]
            write_manifest(results, generation, complete, listed)

    save_manifest(complete=False)
    size = min(max(len(clips) // FIRST_TASKS, TASK_CLIPS[0]), TASK_CLIPS[1])
    numbers = itertools.count()
    bundles = [
        Bundle(checked, fps, generation, len(clips), clips[at : at + size], [], next(numbers))
        for at in range(0, len(clips), size)
    ]
    job = Job(
        f"map_videos-{uuid.uuid4().hex}",
        how,
        keywords_of(func),
        bool(pad),
        TAKEN,
        results,
        done.schema,
        max(len(bundles), FIRST_TASKS),
    )
    seen: set[str] = set()
    ended: set[str] = set()

    with tally("Videos", len(clips), 0, progress, lambda: len(ended)) as report:

        def receive(found: list[Any]) -> list[Bundle]:
            before = len(done.pieces)
            done.add(pieces := [item for item in found if isinstance(item, Piece)])
            catalogue.add(done.pieces[before:])
            told = [item for item in found if isinstance(item, Outcome)]
            for outcome in told:
                if outcome.key not in seen or not outcomes[outcome.key].error:
                    outcomes[outcome.key] = outcome
                seen.add(outcome.key)
            for key in {
                *(outcome.key for outcome in told),
                *(note["key"] for piece in pieces for note in piece.notes),
            }:
                if not (entry := outcomes[key].entry) or catalogue.is_finished(entry):
                    ended.add(key)
            report(*found[0])
            return [replace(item, number=next(numbers)) for item in found if isinstance(item, Bundle)]

        run_tasks(Call(job, (func, setup), run_videos, bundles, report, receive, may_grow=True))
    save_manifest(complete=True)
    videos = [(place.name, *outcomes[key][1:]) for place, key in zip(places, keys, strict=True)]
    variables = catalogue.variables(done.pieces, done.schema or {}, done.load, videos)
    result = stored_dataset.of_columns(variables, {"complete": 1}, may_be_lazy=results is not None)
    _warn(result, videos)
    return result


def _checked(options: dict[str, Any], fps: object) -> Options:
    if fps is not None and (
        isinstance(fps, bool) or not isinstance(fps, Real) or not 0 < float(fps) < math.inf
    ):
        raise ValueError(f"fps must be a number above 0, or None, not {fps!r}")
    defaults = {
        name: own.default
        for name, own in inspect.signature(VideoArray).parameters.items()
        if name != "source"
    }
    if unknown := options.keys() - (defaults.keys() - {"timestamps"}):
        raise TypeError(
            f"map_videos takes no option {unknown.pop()!r}. It takes those of VideoArray, but for timestamps."
        )
    checked = check_options(**defaults | options)
    if not isinstance(checked.frame_cache, bool | None):
        raise ValueError("a frame cache holds one video: pass frame_cache=True, which gives each its own")
    return checked if travels(checked.index) else replace(checked, index=None)


def _warn(result: "xarray.Dataset", videos: list[tuple[str, Any, str]]) -> None:
    def listed(names: list[str]) -> str:
        more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
        return printable(", ".join(names[:MOST_NAMED])) + more

    if unreadable := [name for name, _, error in videos if error]:
        policy.warn(f"Left out as unreadable: {listed(unreadable)}. The result's error gives each cause.")
    numbers = set(np.unique(result["row_video"].values[result["status"].values != 0]).tolist())
    if damaged := [
        name for at, (name, entry, _) in enumerate(videos) if at in numbers or (entry and entry["cut_short"])
    ]:
        policy.warn(f"Damaged or cut short: {listed(damaged)}. The result's status marks damaged frames.")
