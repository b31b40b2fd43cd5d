"""The steps of `map_frames`: choose the rows, open the store, run the job, and label the result."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray

from videoarray._expressions.batching import Batching, keywords_of
from videoarray._expressions.labels import check_has_times, has_times, labels
from videoarray._expressions.nodes.arrays import input_places
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.operands import operands_in, resolved
from videoarray._expressions.traversal import reads_in
from videoarray._frame_source import expression_of
from videoarray._io.place import Place
from videoarray._jobs import array_checksums, parameters, plan
from videoarray._jobs.carry import State
from videoarray._jobs.earlier_labels import labelled_as_in
from videoarray._jobs.finishing import ResultLayout
from videoarray._jobs.job import Bar, Job, new_job_id
from videoarray._jobs.parameters import SELECTION
from videoarray._jobs.sampling import Candidate
from videoarray._jobs.saved_rows import SavedVideos
from videoarray._jobs.shared import SharedSettings
from videoarray._model.entries import JsonObject, SavedRanges, VideoEntry
from videoarray._model.errors import DecodeError
from videoarray._model.identity import Identity, digest_of
from videoarray._model.index import Ints
from videoarray._model.options import StoreLike
from videoarray._model.pieces import Column
from videoarray._model.wording import frame_ranges, printable, valid_unicode
from videoarray._planning.sampling import clip_starts, edges_that_fit_a_clip, file_edges
from videoarray._planning.selecting import Numbers, as_array, chosen_frames
from videoarray._reading import policy
from videoarray._reading.opened_video import Video
from videoarray._stores import assembly, stored_dataset
from videoarray._stores.catalogue import Catalogue
from videoarray._stores.result_records import JobParameters, JobRecord
from videoarray._stores.results import ResultStore


class ChosenRows(NamedTuple):
    """The rows of one video that `map_frames` is to do, and the labels that they get in the result."""

    expression: Expression
    rows: Numbers  # of the expression, in the order in which they are computed
    order: Ints  # for each row of the result, its position among those
    frames: Ints  # for each of the `rows`, the number of its frame
    batching: Batching  # fitted to the expression
    first_date: tuple[int, str] | None  # if the result has dates
    coordinates: dict[str, Column]
    attributes: JsonObject

    @property
    def video(self) -> Video | None:
        """The video whose numbers and times label the rows. None if an array does."""
        return self.expression.video_of_origin

    @property
    def name(self) -> str:
        """The name of that video or array, for messages."""
        name, _ = self.expression.origin.name
        return name

    @property
    def entry(self) -> VideoEntry:
        return VideoEntry.only_video(len(self.rows))


def choose_rows(
    job: Job, source: Any, frames: Any, batching: Batching, store: StoreLike | None
) -> ChosenRows:
    """Open the user's video, and find the rows that ``frames`` asks for and their labels."""
    expression = resolved(expression_of(source))
    if "times" in keywords_of(job.func):
        check_has_times(expression, "func asks for times")
    if store is not None and job.resume:
        expression = labelled_as_in(store, expression)
    if store is not None:
        expression = array_checksums.with_checksums(expression)
    expression, rows, order = _selected(expression, frames, batching)

    row_labels = labels(expression, rows)
    numbers = row_labels["frames"]
    times = row_labels["times"]
    name, _ = expression.origin.name
    attributes: JsonObject = {"source": valid_unicode(name)}
    first_date = None
    video = expression.video_of_origin
    if video is not None:
        attributes |= video.read_options
        has_videos_times = np.array_equal(times, video.times[numbers])
        first_date = video.options.first_date if has_videos_times else None
    coordinates = assembly.frame_coordinates(numbers[order], times[order], first_date)
    if not has_times(expression):
        del coordinates["time"]
    return ChosenRows(
        expression,
        rows,
        order,
        frames=numbers,
        batching=batching.fitted(len(expression), expression.row_bytes),
        first_date=first_date,
        coordinates=coordinates,
        attributes=attributes,
    )


def _selected(expression: Expression, frames: Any, batching: Batching) -> tuple[Expression, Numbers, Ints]:
    """The expression to run, the rows to do, and the index that puts them as asked for.

    The rows are distinct and rise, unless a carry must see them as they were given.
    """
    among: Numbers = range(len(expression))
    if batching.clip and among:
        edges = edges_that_fit_a_clip(
            batching.clip, file_edges(expression.frames, expression.origin.segment_starts)
        )
        frames = clip_starts(frames, batching.clip, edges, len(among))
    # A plain selection is the same job as its video with ``frames=``, unless neighbours are asked for.
    is_plain = expression.times is None and not any(batching.overlap) and not batching.clip
    selected_from, selected_rows = expression.without_selection(among)
    if is_plain and selected_from.is_plain_video:
        expression, among = selected_from, selected_rows
    rows, reorder = chosen_frames(slice(None) if frames is None else frames, among).in_file_order()
    if reorder is None:
        return expression, rows, np.arange(len(rows))
    if batching.carries:
        rows = as_array(rows)[reorder].reshape(-1)
        return expression, rows, np.arange(len(rows))
    return expression, rows, np.arange(len(rows))[reorder]


def open_store(job: Job, chosen: ChosenRows, store: StoreLike, version: str | None) -> None:
    """Claim, resume or plan to overwrite the user's store, for these rows."""
    video = chosen.video
    current = parameters.of_map_frames(
        job.func,
        version,
        chosen.batching,
        chosen.expression,
        as_array(chosen.rows),
        chosen.order,
        chosen.first_date,
    )
    if video is None:
        identity = parameters.identity_of_array(chosen.expression.origin)
        record = JobRecord(current, identity, chosen.attributes)
        place = Place.parse(store, {})
    else:
        identity = Identity(content_hash=video.content_hash)
        record = JobRecord(current | parameters.of_identity(video, identity), identity, chosen.attributes)
        place = video.places[0].beside(store, video.options.storage_options)
    inputs = input_places(chosen.expression)
    job.open_store(place, inputs, record, chosen.batching, partial(_check_store, job, chosen, current))


def _check_store(
    job: Job, chosen: ChosenRows, current: JobParameters, store: ResultStore, recorded: JobParameters
) -> JobParameters:
    """Raise unless a store has this video and the `current` parameters. It returns those that it lacks."""
    checksums = job.catalogue.checksums(chosen.entry)
    video = chosen.video
    to_record = current.missing_from(recorded)
    if video is None:
        parameters.check_array(store, chosen.expression.origin)
    else:
        parameters.check_video(store, video, array_checksums.of_packets(checksums))
        current |= parameters.of_identity(video, parameters.recorded_identity(store))
    if _has_selection_of_format_2(store, recorded, chosen, job.catalogue):
        to_record |= JobParameters({SELECTION: current.values[SELECTION]})
    elif current.values[SELECTION] != recorded.values.get(SELECTION):
        current |= _selection_as_hashed_earlier(chosen)
    parameters.check_parameters(store, recorded | to_record, current)
    if not array_checksums.match(chosen.expression, chosen.rows, chosen.batching, checksums):
        raise parameters.changed_array_error(store)
    if video is not None and video.options.errors == "raise":
        for piece in job.catalogue.pieces:
            _check_damage_is_allowed(chosen.expression, piece.load("_number")[piece.load("status") != 0])
    return to_record


def _selection_as_hashed_earlier(chosen: ChosenRows) -> JobParameters:
    """The parameter for the selection with all its lazy operands hashed, if an earlier release did that."""
    if not array_checksums.may_be_hashed_whole(chosen.expression):
        return JobParameters()
    expression = array_checksums.without_checksums(chosen.expression)
    return parameters.of_selection(expression, as_array(chosen.rows), chosen.order, chosen.batching)


def _has_selection_of_format_2(
    store: ResultStore, recorded: JobParameters, chosen: ChosenRows, catalogue: Catalogue
) -> bool:
    """True if format 2 recorded a processed array with these frames.

    It did so by dask's names, which cannot be made again. So, as for its code, the first resume is believed.
    """
    if store.record.started_in != 2 or chosen.expression.is_plain_video or store.code_changes():
        return False
    result_frames = chosen.frames[chosen.order]
    was_unprocessed = recorded.values[SELECTION] == digest_of(result_frames.astype("<i8").tobytes())
    if was_unprocessed:
        return False
    if store.joins:
        return np.array_equal(stored_dataset.of_store(store)["frame"], result_frames)
    return all(
        np.array_equal(piece.load("_number"), chosen.frames[piece.start : piece.stop])
        for piece in catalogue.pieces
    )


def run(job: Job, chosen: ChosenRows, progress: bool) -> None:
    """Check the rows that the store has, and compute the others."""
    name, _, _ = chosen.expression.origin.task_name("map_frames").partition("-")
    shared = SharedSettings(
        new_job_id(name),
        chosen.batching,
        keywords=keywords_of(job.func),
        taken=tuple(chosen.coordinates),
        opening=None,
        keeps_checksums=job.saves,
    )
    is_finished = bool(job.store and job.store.is_final)
    state = None if is_finished else job.saved_state(chosen.entry, chosen.batching)
    has_saved_carry = state is not None and state.stop > 0
    is_replayed = chosen.batching.is_serial and not is_finished and not has_saved_carry

    with job.running(shared) as runner:
        job.check_saved_rows(runner, shared, partial(_candidates, chosen, state, is_replayed), progress)
        if not is_finished:
            saved = job.catalogue.saved_ranges(chosen.entry)
            tasks = plan.tasks_of_frames(
                chosen.entry, chosen.expression, chosen.rows, saved, chosen.batching, state
            )
            label = chosen.name if chosen.video is None else chosen.video.short_name
            job.run(runner, shared, tasks, Bar(printable(label), len(chosen.rows), progress))


def _candidates(
    chosen: ChosenRows,
    state: State | None,
    is_replayed: bool,
    saved: SavedVideos,
    forced_rows: Mapping[str, SavedRanges],
) -> list[Candidate]:
    """The one video, as a candidate to be computed again, if the store has any of its rows."""
    entry = chosen.entry
    if not (entry.row_count and saved.catalogue.saved_ranges(entry)):
        return []
    task_rows = plan.task_rows(entry.row_count, chosen.batching)
    candidate = Candidate(
        entry,
        chosen.expression,
        chosen.rows,
        edges=plan.edges_of_tasks(chosen.expression, chosen.rows, chosen.batching, task_rows),
        saved=saved.video(entry, chosen.order),
        forced=forced_rows.get(entry.id, ()),
        state=state,
        is_replayed=is_replayed,
    )
    return [candidate]


def labelled_result(job: Job, chosen: ChosenRows) -> xarray.Dataset:
    """Gather the job's rows in the order that was asked for, along time."""

    def assemble(catalogue: Catalogue, *_: object) -> dict[str, Column]:
        return assembly.of_frames(catalogue, chosen.entry, chosen.order, chosen.coordinates)

    in_memory = {name: column.all_rows() for name, column in chosen.coordinates.items()}
    return job.finish(
        ResultLayout(assemble, chosen.attributes, in_memory, kept_from_join=("status",))
    ).dataset


def report_damage(chosen: ChosenRows, result: xarray.Dataset) -> None:
    """Warn once of all the damaged rows in the result, or raise if the error policy forbids them."""
    damaged = result["frame"].values[result["status"].values != 0]
    _check_damage_is_allowed(chosen.expression, damaged)
    if len(damaged):
        policy.warn(f"{chosen.name}: damage in {frame_ranges(damaged)}; the result's status marks them.")


def _check_damage_is_allowed(expression: Expression, damaged: Ints) -> None:
    """Raise if there are `damaged` frames under ``errors="raise"``, where not even a saved row may be one."""
    policies = {read.reader.errors for read in reads_in(expression)}
    # A lazy operand raises by itself if its own videos say so, also when a resume reads it again.
    may_be_operands = any(operand.status or operand.is_lazy for operand in operands_in(expression))
    if len(damaged) and policies == {"raise"} and not may_be_operands:
        (name,) = expression.origin.sources_of(damaged[:1])
        raise DecodeError(
            f"{printable(name)}: damage in {frame_ranges(damaged)}, of which rows are saved. Pass "
            "errors='warn' to have them, marked in the result's status.",
            name,
            damaged.tolist(),
        )
