"""The steps of `map_videos` up to its result: open the store, match the videos with it, and run the job."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from videoarray._expressions.batching import Batching, keywords_of
from videoarray._expressions.labels import check_has_times
from videoarray._expressions.nodes.arrays import input_places
from videoarray._expressions.nodes.base import Expression
from videoarray._io.place import Place
from videoarray._jobs import parameters, sampling
from videoarray._jobs.job import Bar, Job, new_job_id
from videoarray._jobs.opening import Opening, first_tasks
from videoarray._jobs.plan import OpenedHere, Unopened
from videoarray._jobs.shared import SharedSettings
from videoarray._model.entries import NO_STAMP, VideoEntry
from videoarray._model.options import Options, StoreLike
from videoarray._model.pieces import READ_OPTIONS
from videoarray._model.spans import SPAN_COLUMNS
from videoarray._stores.catalogue import Catalogue
from videoarray._stores.result_records import JobParameters, JobRecord
from videoarray._stores.results import ResultStore
from videoarray._video_sets.formats import DefaultFormat
from videoarray._video_sets.sources import ListedVideo, first_readable

TAKEN = ("source", "error", "finished", "video", "row", "row_video", *READ_OPTIONS)  # names in the result


class _FirstFormat(NamedTuple):
    """The format for the videos that were given none, and the video that was opened to learn it."""

    format: DefaultFormat | None
    opened: dict[str, OpenedHere]  # by its `source_key`


def check_caches_can_be_reached(listed: Sequence[ListedVideo], options: Options) -> None:
    """Raise now for a bad place of indexes or cached frames, which opening would blame on each file."""
    for cache in (options.index, options.frame_cache):
        if isinstance(cache, str):
            _beside(listed, cache, options).connect()


def _beside(listed: Sequence[ListedVideo], where: StoreLike, options: Options) -> Place:
    """Another place for the job, with the storage options if those are not meant for just the videos."""
    for video in listed:
        if video.places:
            return video.places[0].beside(where, options.storage_options)
    return Place.parse(where, options.storage_options)


def check_arrays_have_times(job: Job, fps: float | None) -> None:
    """Raise now if times are needed and an array has none, which opening would take for a bad file."""
    for name, expression in job.expressions.items():
        if fps is not None:
            check_has_times(expression, f"{name}: fps chooses rows by their times")
        if "times" in keywords_of(job.func):
            check_has_times(expression, f"{name}: func asks for times")


def expressions_among(listed: Sequence[ListedVideo]) -> dict[str, Expression]:
    """By name, the videos that were given as lazy arrays, whose functions are part of the job's code."""
    return {video.name: video.opened for video in listed if isinstance(video.opened, Expression)}


def open_store(
    job: Job,
    store: StoreLike,
    current: JobParameters,
    listed: Sequence[ListedVideo],
    options: Options,
    batching: Batching,
) -> None:
    """Claim, resume or plan to overwrite the user's store, for a job with the `current` parameters."""

    def check_store(existing: ResultStore, recorded: JobParameters) -> JobParameters:
        parameters.check_parameters(existing, recorded, current)
        return JobParameters()

    inputs = [place for video in listed for place in video.places]
    inputs += [place for expression in job.expressions.values() for place in input_places(expression)]
    place = _beside(listed, store, options)
    job.open_store(place, inputs, JobRecord(current), batching, check_store)


def plan_opening(
    job: Job,
    listed: Sequence[ListedVideo],
    options: Options,
    batching: Batching,
    fps: float | None,
    count: int | None,
) -> tuple[list[Unopened], Opening]:
    """Each distinct video with what the store has of it, and how all of them are to be opened."""
    videos = list(_with_saved_work(job, {video.key: video for video in listed}, batching))
    first_format, opened = _first_format(job, listed, options)
    videos = [video._replace(opened_here=opened.get(video.video.source_key)) for video in videos]
    last_generation = max((video.generation for video in job.catalogue.latest.values()), default=0)
    return videos, Opening(
        options, fps, count, int(last_generation) + 1, len(videos), first_format, job.saves
    )


def _first_format(job: Job, listed: Sequence[ListedVideo], options: Options) -> _FirstFormat:
    """That of the first readable video. A store keeps the one that it began with, whichever is first now."""
    if job.store and job.store.was_begun_by_0_3_or_earlier:  # they read each video in its own format
        return _FirstFormat(None, {})
    for saved in job.catalogue.latest.values():
        if saved.first_format:
            return _FirstFormat(DefaultFormat(*saved.first_format), {})
    first = first_readable(listed.__getitem__, len(listed), options) if len(listed) > 1 else None
    if first is None:
        return _FirstFormat(None, {})
    position, expression = first
    return _FirstFormat(DefaultFormat.of(expression), {listed[position].source_key: OpenedHere(expression)})


def _with_saved_work(job: Job, videos: dict[str, ListedVideo], batching: Batching) -> Iterator[Unopened]:
    """Each of the `videos` with its saved rows, and with the state of the carry from which it goes on."""
    catalogue = job.catalogue
    entries = {key: catalogue.latest[key] for key in videos if key in catalogue.latest}
    if "source" not in keywords_of(job.func):  # or else a video's rows may depend on its path
        entries |= _moved_videos(catalogue, list(videos))

    last_saved: VideoEntry | None = None  # the latest video so far that has rows, until its state is read
    inherited = None  # the state that it has left
    for key, video in videos.items():
        entry = entries.get(key)
        if entry:
            state = job.saved_state(entry, batching)
            yield Unopened(video, entry, catalogue.saved_ranges(entry), catalogue.checksums(entry), state)
            last_saved = entry
        else:
            if last_saved:
                inherited = job.state_after(last_saved)
                last_saved = None
            yield Unopened(video, state=inherited)


def _moved_videos(catalogue: Catalogue, keys: Sequence[str]) -> dict[str, VideoEntry]:
    """For those of the `keys` that are new to the store, the saved video that each may be under a new path.

    That is one which is no longer listed and whose path ends alike. Longer endings are matched first.
    """
    ids_in_use = {catalogue.latest[key].id for key in keys if key in catalogue.latest}
    unlisted = [video for video in catalogue.latest.values() if video.id not in ids_in_use]
    by_ending = {ending: video for video in unlisted for ending in _endings(video.key)}

    saved_keys = catalogue.latest.keys() | {entry.video.key for entry in catalogue.table}
    new_keys = [key for key in keys if key not in saved_keys]
    matches = [(ending, key) for key in new_keys for ending in _endings(key) if ending in by_ending]
    moved = {}
    for ending, key in sorted(matches, key=lambda match: -len(match[0])):
        former = by_ending[ending]
        if key not in moved and former.id not in ids_in_use:
            moved[key] = replace(former, stamp=NO_STAMP)  # so that its content is compared
            ids_in_use.add(former.id)
    return moved


def _endings(path: str) -> list[str]:
    """``["a/b/c", "b/c", "c"]`` for ``"a/b/c"``, with either kind of slash."""
    parts = path.replace("\\", "/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def run(
    job: Job,
    videos: Sequence[Unopened],
    opening: Opening,
    batching: Batching,
    *,
    is_named: bool,
    progress: bool,
) -> None:
    """Check the rows that the store has, and compute the others.

    `is_named` says that the user has named the videos, in a mapping.
    """
    tasks, opened = first_tasks(videos, opening, batching)
    listed = [unopened.video for unopened in videos]
    job.outcomes = {video.key: video.unopened_entry() for video in listed}
    job.outcomes |= {entry.key: entry for entry in opened}
    has_spans = any(video.span for video in listed)
    shared = SharedSettings(
        new_job_id("map_videos"),
        batching,
        keywords=keywords_of(job.func),
        taken=TAKEN + SPAN_COLUMNS if has_spans else TAKEN,
        opening=opening,
        keeps_checksums=job.saves,
        is_named=is_named,
    )
    with job.running(shared) as runner:
        job.check_saved_rows(
            runner, shared, partial(sampling.candidates_among, videos, opening, batching), progress
        )
        job.run(runner, shared, tasks, Bar("Videos", len(videos), progress))
