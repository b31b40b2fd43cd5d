"""`map_videos`: a job of many independent videos, whose result has their rows end to end."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from videoarray._expressions.batching import Batching, keywords_of
from videoarray._expressions.nodes import Expression
from videoarray._jobs import arguments, assembly, terms
from videoarray._jobs.opening import Opening, first_tasks
from videoarray._jobs.plan import Unopened
from videoarray._jobs.shared import Shared
from videoarray._model.options import Options, StoreLike, whole_number
from videoarray._model.pieces import HOW_READ, Entry
from videoarray._model.wording import frame_ranges, some_of
from videoarray._reading import policy
from videoarray._stores.results import ResultStore
from videoarray._stores.zarr_files import Node
from videoarray._video_sets.formats import DefaultFormat
from videoarray._video_sets.sources import Listed, check_names, checked_options, first_readable, listed_videos

if TYPE_CHECKING:
    import xarray

    from videoarray._jobs.job import Job

TAKEN = ("source", "error", "finished", "video", "row", "row_video", *HOW_READ)
MOST_NAMED = 10


def map_videos(
    func: Callable[..., Any],
    sources: Any,
    store: StoreLike | None = None,
    *,
    fps: float | None = None,
    count: int | None = None,
    clip: tuple[int, int] | None = None,
    overlap: tuple[int, int] = (0, 0),
    batch_size: int | None = None,
    setup: Callable[[], Any] | None = None,
    carry: Callable[[], Any] | None = None,
    warmup: int | None = None,
    pad: bool = False,
    concurrency: int | None = None,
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
    func, store, batch_size, setup, pad, concurrency, version, overwrite, progress
        As for `map_frames`.
    overlap, carry, warmup
        As for `map_frames`, within each video. Each has its own `carry`.
    sources : str, Path, list or mapping
        A folder or a glob, each of whose files is a video, or a list. An item of the list may also be any
        ``video`` of `map_frames`, such as a `VideoArray` of segments, which is one recording. A mapping gives
        each video a name, which becomes its ``source``; there a folder or a glob is one recording.
    fps : float, optional
        Take the frames on screen at 0, 1 / fps, ... seconds. By default, all.
    count : int, optional
        Instead of `fps`: take the middle frames of so many equal parts of each video.
    clip : (int, int), optional
        As for `map_frames`. `fps` chooses the clips' first frames, and `count` spreads so many clips from the
        start to the end. A video that is shorter than one clip repeats its last frame.
    resume : bool or "force"
        Do only the videos that are new, changed, unfinished or were unreadable. The store keeps the others.
    **options
        Those of `VideoArray`, such as ``height=224, width=224, fit="crop"``. With no ``format``, all
        videos are read in that of the first readable one. One that would lose colour or depth by that gets
        an ``error``.

    Returns
    -------
    xarray.Dataset
        ``source`` and ``error`` (empty if none) on the dimension ``video``, in the order given. The outputs,
        with ``row_video``, ``frame``, ``time`` and ``status``, on ``row``.

    Notes
    -----
    A file that is missing or unreadable gets an ``error`` and no rows, and so does a damaged one under
    ``errors="raise"``. An exception in `func`, a bad option, or a failure of the network or a disk ends the
    job. A folder of single images is one video. The `options` replace those of a `VideoArray` in `sources`.

    The store keeps every video that was ever finished in it, and a finished store is plain Zarr. New videos
    are appended, and a moved one is known by the end of its path and its checksums. A variable of floats
    that you have added gets NaN for new videos, and any other must be moved away first.
    """
    from videoarray._jobs import sampling  # they import xarray, which is slow
    from videoarray._jobs.concurrency import checked as checked_concurrency
    from videoarray._jobs.job import Job, new_call_id
    from videoarray._stores import stored_dataset

    arguments.check(func, setup, store, version, resume, overwrite)
    job = Job(func, setup, carry, resume, overwrite, checked_concurrency(concurrency))
    how = arguments.batching(func, carry, batch_size, overlap, clip, warmup, pad)
    fps, count = _checked(fps, count)
    checked, keywords = checked_options("map_videos", options), keywords_of(func)
    check_names(listed := listed_videos(sources, checked, options))
    keys, first = [video.key for video in listed], listed[0].places[0]
    for other in (checked.index, checked.frame_cache):  # a fault of its own would be blamed on each file
        if isinstance(other, str):
            first.beside(other, checked.storage_options).connect()
    job.expressions = {v.name: v.opened for v in listed if isinstance(v.opened, Expression)}
    if store is not None:
        started: Node = {"function": "map_videos", "fps": fps, "count": count, "version": version}
        plane = {"plane": checked.plane} if checked.plane else {}
        started |= terms.of_batches(how)
        started["set of options"] = {**checked.pixels.terms, "stream": checked.stream, **plane}

        def check(found: ResultStore, recorded: Node) -> Node:
            terms.check_terms(found, recorded, started)
            return {}

        inputs = [place for video in listed for place in video.places]
        job.open(first.beside(store, checked.storage_options), inputs, {"job": started}, how, check)
    videos = list(_with_saved_work(dict(zip(keys, listed, strict=True)), job, how, "source" not in keywords))
    generation = 1 + int(max((entry["generation"] for entry in job.catalogue.latest.values()), default=0))
    opening = Opening(checked, fps, count, generation, len(videos), _first_format(listed, checked, job))
    tasks, outcomes = first_tasks(videos, opening, how)
    job.outcomes = {video.key: {"key": video.key, "name": video.name} for video in listed}
    job.outcomes |= {entry["key"]: entry for entry in outcomes}
    shared = Shared(new_call_id("map_videos"), how, keywords, TAKEN, opening, job.saves)
    shared = replace(shared, is_named=isinstance(sources, Mapping))
    with job.running(shared) as runner:
        candidates = partial(sampling.candidates_among, videos, opening, how)
        job.check_saved_rows(runner, shared, candidates, progress)
        job.run(runner, shared, tasks, "Videos", len(videos), progress)
    whole, table = job.result(assembly.of_videos, {}, {})
    numbers = {entry["key"]: at for at, entry in enumerate(table)}
    errors = {key: job.outcomes[key].get("error") or table[numbers[key]].get("error", "") for key in keys}
    is_damaged = whole["status"].values != 0
    owners, frames = whole["row_video"].values[is_damaged], whole["frame"].values[is_damaged]
    damaged = {table[at]["key"] for at in np.unique(owners).tolist()}
    for key in damaged.intersection(v.key for v in listed if (v.options or checked).errors == "raise"):
        where = frame_ranges(frames[owners == numbers[key]])
        errors[key] = (
            errors[key] or f"{table[numbers[key]]['name']}: damage in {where}, of which rows are saved."
        )
    damaged |= {entry["key"] for entry in table if entry.get("cut_short")}
    for message, is_named in (
        ("Left out as unreadable: {}. The result's error gives each cause. The first is: {}", errors.get),
        (
            "Damaged or cut short: {}. The result's status marks damaged frames.",
            lambda key: key in damaged and not errors[key],
        ),
    ):
        if names := [video.name for video in listed if is_named(video.key)]:
            first_error = next(filter(None, errors.values()), "")
            policy.warn(message.format(some_of(names, MOST_NAMED), first_error))
    result = _selected(whole, [numbers[key] for key in keys], [errors[key] for key in keys])
    return stored_dataset.loaded_if_small(result)


def _checked(fps: Any, count: object) -> tuple[float | None, int | None]:
    if fps is not None and (
        isinstance(fps, bool) or not isinstance(fps, Real) or not 0 < float(fps) < math.inf
    ):
        raise ValueError(f"fps must be a number above 0, or None, not {fps!r}")
    if fps is not None and count is not None:
        raise ValueError("fps and count exclude each other: take frames at a rate, or so many of each video")
    return None if fps is None else float(fps), None if count is None else whole_number("count", count, 1)


def _first_format(listed: Sequence[Listed], options: Options, job: "Job") -> DefaultFormat | None:
    """A store keeps the format that it began with, whichever video comes first now."""
    if job.store and job.store.was_begun_by_0_3_or_earlier:  # they read each video in its own
        return None
    recorded = next((e["first_format"] for e in job.catalogue.latest.values() if "first_format" in e), None)
    if recorded:
        return DefaultFormat(*recorded)
    first = first_readable(listed, options) if len(listed) > 1 else None
    return DefaultFormat.of(first[1].origin.video) if first else None


def _with_saved_work(
    videos: dict[str, Listed], job: "Job", how: Batching, may_move: bool
) -> Iterator[Unopened]:
    """Each video with what is saved of it. A new name may be a moved video's, if the two paths end alike."""
    saved = job.catalogue
    known = saved.latest.keys() | {entry["key"] for entry in saved.table}
    in_use = {saved.latest[key]["id"] for key in videos if key in saved.latest}
    gone = [key for key, entry in saved.latest.items() if may_move and entry["id"] not in in_use]
    by_ending = {ending: key for key in gone for ending in _endings(key)}
    pairs = [(end, key) for key in videos if key not in known for end in _endings(key) if end in by_ending]
    entries = {key: saved.latest.get(key) for key in videos}
    for ending, key in sorted(pairs, key=lambda pair: -len(pair[0])):
        if not entries[key] and (former := saved.latest[by_ending[ending]])["id"] not in in_use:
            entries[key] = former | {"stamp": [-1, "", ""]}  # so that its content is compared
            in_use.add(former["id"])
    last_saved: Entry | None = None  # the latest video so far that has rows
    inherited = None  # the state that it has left
    for key, video in videos.items():
        if entry := entries[key]:
            own = {name: entry[name] for name in assembly.FIELDS if name in entry}
            yield Unopened(video, own, saved.done(entry), saved.checksums(entry), job.saved_state(entry, how))
            last_saved = entry
        else:
            if last_saved:
                inherited = job.state_after(last_saved)
                last_saved = None
            yield Unopened(video, state=inherited)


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
