"""`map_frames`: check the arguments, plan the tasks, run what is missing, and label the result."""

import uuid
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from videoarray._expressions.batching import Batching, keywords_of
from videoarray._expressions.nodes import Expression, Read, at, labels, resolved, times_of
from videoarray._expressions.parts import Part, task_edges
from videoarray._frame_source import expression_of
from videoarray._jobs.calls import Code
from videoarray._jobs.columns import Rows, frame_coordinates, frame_variables, latest
from videoarray._jobs.frame_task import Run, run_frames
from videoarray._jobs.jobs import Done, check_arguments
from videoarray._jobs.outputs import merged
from videoarray._jobs.schedule import Call, run_tasks
from videoarray._jobs.tally import tally
from videoarray._jobs.task import Job
from videoarray._model import identity
from videoarray._model.identity import digest_of
from videoarray._model.index import Ints
from videoarray._model.options import StoreLike
from videoarray._model.pieces import Column, Piece, Schema
from videoarray._model.wording import frame_ranges, printable
from videoarray._planning.selecting import Frames, as_array, chosen_frames
from videoarray._reading import packet_checksums, policy
from videoarray._reading.frame_reader import task_name
from videoarray._reading.opened_video import Video
from videoarray._scanning.upgrade import was_misread
from videoarray._stores import joining, zarr_files
from videoarray._stores.results import FORMAT_VERSION, RECORD, ResultStore
from videoarray._stores.zarr_files import Node

if TYPE_CHECKING:
    import xarray

# Tasks must not depend on the number of workers: batches would differ, and a model's rounding with them.
TASKS_OF_A_SHORT_VIDEO = 64
MOST_TASK_FRAMES = 1024


def map_frames(
    func: Callable[..., Any],
    video: Any,
    store: StoreLike | None = None,
    *,
    batch_size: int = 32,
    setup: Callable[[], Any] | None = None,
    frames: slice | ArrayLike | None = None,
    overlap: tuple[int, int] = (0, 0),
    pad: bool = False,
    version: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> "xarray.Dataset":
    """Run a function over a video in batches, on the active dask `Client` or else on local threads.

    A task seeks once and streams its GOPs through `func`, so memory follows `batch_size`.

    Parameters
    ----------
    func : callable
        ``func(batch)``, or ``func(batch, state)`` with `setup`. It returns one output (the variable
        ``result``) or a dict of them. An array has one row a frame. A list with one array a frame is ragged:
        it is stored on the dimension ``<name>_row``, with the coordinate ``<name>_frame``. The keys of a list
        of dicts share one such dimension. Batches may be short, and come in any order and from several
        threads. If it has a required keyword-only parameter ``frames``, ``times`` or ``source``, it gets the
        number, the time or the file of each frame.
    video : source, VideoArray or array
        The array from `imread` or `to_xarray`, or a selection or frame-by-frame result of one.
    store : str, Path or zarr Store, optional
        Where finished work is saved as it goes, as Zarr.
    batch_size : int
    setup : callable, optional
        Makes the state, once a worker process.
    frames : slice or list of int, optional
        Which rows of `video` to do, in the order that the result should have.
    overlap : (int, int)
        How many neighbouring frames to put before and after each batch, repeated at the ends of `video`. They
        get no rows in the result: `func` may leave theirs out, or they are dropped.
    pad : bool
        Make every batch full by repeating its last frame, and drop the extra rows.
    version : str, optional
        Names the model. Resuming under another is refused.
    resume : bool
        Do only what `store` lacks.
    overwrite : bool
        Delete what an earlier call wrote in `store`, and start again.
    progress : bool
        Show frames done, rate and time left.

    Returns
    -------
    xarray.Dataset
        With coordinates ``time`` and ``frame``, and ``status``: 0 good, 1 concealed, 2 missing.
    """
    from videoarray._stores import stored_dataset  # it imports xarray, which is slow

    how = Batching.checked(batch_size, overlap)
    check_arguments(func, setup, store, version, resume, overwrite)
    subject = resolved(expression_of(video))
    opened, how = subject.origin.video, how.fitted(len(subject), subject.row_bytes)
    wanted, order = _chosen_rows(frames, range(len(subject)))
    numbers, results, root = as_array(at(subject.frames, wanted)), None, None
    known = frame_coordinates(numbers[order], times_of(subject, wanted)[order], opened.options.first_date)
    in_hand = {name: column.rows(0, len(order)) for name, column in known.items()}
    if store is not None:
        terms = partial(_terms, subject, as_array(wanted)[order], how, version)
        results, root = _open_store(store, opened, terms, resume, overwrite)
    if results and results.record["complete"]:
        _check_evidence(
            results, opened, lambda: zarr_files.read_record(results.place / RECORD).get("notes", [])
        )
    else:
        done = Done(results, lambda piece: numbers[piece.start : piece.stop], verify=True)
        if results:
            _check_evidence(results, opened, lambda: [note for piece in done.pieces for note in piece.notes])
        keywords = keywords_of(func)
        call_id = task_name("map_frames", opened.reader, uuid.uuid4())
        runs = _plan(subject, wanted, done, how, keywords)
        job = Job(call_id, how, keywords, bool(pad), tuple(known), results, done.schema, len(runs))
        _run(job, (func, setup), runs, done, len(numbers), printable(opened.short_name), progress)

        def gather(pieces: list[Piece]) -> dict[str, Column]:
            schema: Schema | None = None
            for piece in pieces:
                schema = merged(schema, piece.schema, numbers[piece.start : piece.stop])
            owners, places = latest(pieces, len(numbers))
            rows = Rows(pieces, owners[order], places[order], done.load, "time")
            in_hand["status"] = rows.values("status", "uint8")
            return frame_variables(rows, schema or {}, known)

        if results is None:
            attributes = {"source": opened.name, "complete": 1}
            return _warned(
                stored_dataset.of_columns(gather(done.pieces), attributes, may_be_lazy=False), opened
            )
        if not (root := joining.finish(results, done.pieces, gather, {"source": opened.name})):
            in_hand.pop("status", None)  # another call's pieces were joined
    return _warned(stored_dataset.open_stored(results, root, in_hand, tidy=True), opened)


def _open_store(
    store: StoreLike, video: Video, terms: Callable[[int], Node], resume: bool, overwrite: bool
) -> tuple[ResultStore, Node | None]:
    place = video.places[0].beside(store, video.options.storage_options)
    results, root = ResultStore.open(
        place, terms(FORMAT_VERSION), video.places, resume=resume, overwrite=overwrite
    )
    results.check_job(terms(results.record["format_version"]))
    if "reader_version" not in results.record and any(
        was_misread(i, video.options.pixels) for i in video.indexes
    ):
        warnings.warn(
            f"{place} was computed by a videoarray that may have misread {video.name}. "
            "Pass overwrite=True to compute it again.",
            RuntimeWarning,
            stacklevel=3,
        )
    return results, root


def _check_evidence(results: ResultStore, video: Video, notes: Callable[[], list[Any]]) -> None:
    if any(map(packet_checksums.are_needed, video.streams)) and not packet_checksums.match(
        video.reader, notes()
    ):
        raise results.refusal("video")


def _chosen_rows(frames: Any, chosen: Frames) -> tuple[Frames, Ints]:
    """The distinct rows in rising order, and the index that puts them as they were asked for."""
    wanted, reorder = chosen_frames(slice(None) if frames is None else frames, chosen).in_file_order()
    order = np.arange(len(wanted))
    return wanted, order if reorder is None else order[reorder]


def _terms(subject: Expression, rows: Ints, how: Batching, version: str | None, format: int) -> Node:
    """What must be the same to resume a store of this format. A refusal names the first that is not."""
    video = subject.origin.video
    id = video.identity.version if format == 1 else video.content_hash
    return {
        "function": "map_frames",
        "video": id,
        "query in the video's URL": identity.query_id(video.contents) if format == 1 else None,
        "set of options": {**video.options.pixels.terms, "stream": video.indexes[0].header.stream_position},
        "numbering of frames": identity.frames_id(id, video.indexes, video.options.pixels),
        "set of timestamps": digest_of(video.times.astype("<f8").tobytes()),
        "first date": video.options.first_date and list(video.options.first_date),
        "selection of frames": digest_of(
            rows.astype("<i8").tobytes(), *filter(None, [not isinstance(subject, Read) and subject.token])
        ),
        "overlap": list(how.overlap),
        "version": version,
    }


def _plan(
    subject: Expression, rows: Frames, done: Done, how: Batching, keywords: tuple[str, ...]
) -> list[Run]:
    """Runs of whole GOPs, less what is done. Pieces end where batches do, so the batches stay the same."""
    missing = latest(done.pieces, len(rows))[0] < 0
    target = max(how.size, min(MOST_TASK_FRAMES, len(rows) // TASKS_OF_A_SHORT_VIDEO))
    edges = task_edges(subject, rows, target)
    frames = as_array(at(subject.frames, rows))
    if len(rows) and np.ptp(frames) >= len(rows) and not any(how.overlap):
        # The GOPs of a sparse selection hold few frames each, so runs are cut where batches end.
        edges = np.minimum(-(-edges // how.size) * how.size, len(rows))
    runs = []
    for start, stop in pairwise(np.union1d(edges, np.flatnonzero(np.diff(missing)) + 1).tolist()):
        if missing[start]:
            needed = how.needed(as_array(rows[start:stop]))
            known = labels(subject, needed)
            runs.append(Run(start, rows[start:stop], Part(subject, needed), known, done.store is not None))
    return runs


def _run(job: Job, code: Code, runs: list[Run], done: Done, total: int, label: str, progress: bool) -> None:
    with tally(label, total, total - sum(len(run.rows) for run in runs), progress) as report:

        def receive(pieces: list[Piece]) -> list[Run]:
            done.add(pieces)
            if pieces:
                report(pieces[0].start, pieces[-1].stop - pieces[0].start)
            return []

        if runs:
            run_tasks(Call(job, code, run_frames, runs, report, receive))


def _warned(result: "xarray.Dataset", video: Video) -> "xarray.Dataset":
    if len(damaged := result["frame"].values[result["status"].values != 0]):
        policy.warn(f"{video.name}: damage in {frame_ranges(damaged)}; the result's status marks them.")
    return result
