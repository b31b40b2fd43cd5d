"""`map_frames`: check the arguments, plan the tasks, run what is missing, and label the result."""

import os
import uuid
import warnings
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from videoarray._inference.batching import Batching, keywords_of, labels
from videoarray._inference.calls import Code
from videoarray._inference.columns import columns
from videoarray._inference.outputs import agreeing, merged
from videoarray._inference.schedule import Call, Work, run_tasks
from videoarray._inference.subjects import Subject, frames_of, subject_of
from videoarray._inference.tally import tally
from videoarray._inference.task import Input, Job
from videoarray._model import identity
from videoarray._model.identity import digest_of
from videoarray._model.index import Ints
from videoarray._model.options import PathLike
from videoarray._model.pieces import Column, Piece, Schema
from videoarray._model.wording import frame_ranges, printable
from videoarray._planning.runs import split
from videoarray._planning.selecting import Frames, Selection, as_array
from videoarray._reading import policy
from videoarray._reading.frame_reader import task_name
from videoarray._reading.opened_video import Video
from videoarray._scanning.upgrade import was_misread
from videoarray._stores.results import ResultStore

if TYPE_CHECKING:
    import xarray

# Tasks must not depend on the number of workers: batches would differ, and a model's rounding with them.
TASKS_OF_A_SHORT_VIDEO = 64
MOST_TASK_FRAMES = 1024


def map_frames(
    func: Callable[..., Any],
    video: Any,
    store: PathLike | None = None,
    *,
    batch_size: int = 32,
    setup: Callable[[], Any] | None = None,
    frames: slice | ArrayLike | None = None,
    overlap: tuple[int, int] = (0, 0),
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
        it is stored on the dimension ``<name>_row``, with the coordinate ``<name>_frame``. Batches may be
        short, and come in any order and from several threads. If it has a required keyword-only parameter
        ``frames``, ``times`` or ``source``, it gets the number, the time or the file of each frame.
    video : source, VideoArray or array
        The array from `imread` or `to_xarray`, or a selection or frame-by-frame result of one.
    store : str or Path, optional
        A path or URL where finished work is saved as it goes, as Zarr.
    batch_size : int
    setup : callable, optional
        Makes the state, once a worker process.
    frames : slice or list of int, optional
        Which rows of `video` to do, in the order that the result should have.
    overlap : (int, int)
        How many neighbouring frames to put before and after each batch, repeated at the ends of `video`. They
        get no rows in the result: `func` may leave theirs out, or they are dropped.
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
    from videoarray._stores.stored_dataset import open_stored  # it imports xarray, which is slow

    how = Batching.checked(batch_size, overlap)
    _check_arguments(func, setup, store, resume, overwrite)
    subject = subject_of(video, how)
    opened, how = subject.video, how._replace(length=len(subject.frames))
    wanted, order = _chosen_rows(frames, subject.chosen)
    rows, results = as_array(wanted), None
    numbers, terms = frames_of(subject, rows), _terms(subject, rows[order], how)
    if store is not None:
        place = opened.places[0].beside(os.fspath(store), opened.options.storage_options)
        results = ResultStore.open(place, terms, opened.places, resume=resume, overwrite=overwrite)
    if (
        results
        and any(was_misread(i, opened.options.pixels) for i in opened.indexes)
        and results.is_from_first_release()
    ):
        warnings.warn(
            f"{results.place} was computed by a videoarray that may have misread {opened.name}. "
            "Pass overwrite=True to compute it again.",
            RuntimeWarning,
            stacklevel=2,
        )
    if results and results.is_complete():
        return _warned(open_stored(results), opened)

    done = _Done(numbers, results)
    keywords = keywords_of(func)
    tasks = _plan(subject, wanted, done.pieces, how, keywords)
    call_id = task_name("map_frames", opened.reader, uuid.uuid4())
    job = Job(call_id, how, keywords, results, done.schema, len(tasks))
    _run(job, (func, setup), tasks, done, printable(opened.short_name), progress)

    def gather(pieces: list[Piece], load: Callable[[Piece, str], Any]) -> dict[str, Column]:
        schema: Schema | None = None
        for piece in pieces:
            schema = merged(schema, piece.schema, numbers[piece.start : piece.stop])
        return columns(pieces, schema or {}, rows, order, numbers, opened.times, load)

    if results is None:
        variables = gather(done.pieces, lambda piece, name: piece.arrays[name])
        return _warned(_in_memory(variables, {"source": opened.name, "complete": 1}), opened)
    results.finish(terms, done.pieces, partial(gather, load=results.load), {"source": opened.name})
    return _warned(open_stored(results), opened)


def _check_arguments(func: object, setup: object, store: object, resume: bool, overwrite: bool) -> None:
    if not callable(func) or not (setup is None or callable(setup)):
        raise TypeError("func, which comes first, and setup must be functions")
    if not isinstance(store, str | os.PathLike | None):
        raise TypeError(f"store must be a path, a URL or None, not {type(store).__name__}")
    if resume and overwrite:
        raise ValueError("resume and overwrite exclude each other")
    if resume and store is None:
        raise ValueError("resume=True needs a store")


def _chosen_rows(frames: Any, chosen: Frames) -> tuple[Frames, Ints]:
    """The distinct rows in rising order, and the index that puts them as they were asked for."""
    key = slice(None) if frames is None else frames
    key = key if isinstance(key, slice) else np.asarray(key).tolist()
    selection, rest = Selection(chosen, ()).narrowed(key)
    if rest is not None or len(selection.shape) != 1:
        raise ValueError(f"frames must be a slice or a flat list of frame numbers, not {frames!r:.80}")
    wanted, reorder = selection.in_file_order()
    order = np.arange(len(wanted))
    return wanted, order if reorder is None else order[reorder]


def _terms(subject: Subject, rows: Ints, how: Batching) -> dict[str, Any]:
    """What must be the same to resume. A refusal names the first that is not."""
    video = subject.video
    return {
        "video": video.id,
        "query in the video's URL": identity.query_id(video.contents),
        "set of options": {**asdict(video.options.pixels), "stream": video.indexes[0].header.stream_position},
        "numbering of frames": identity.frames_id(video.contents, video.indexes, video.options.pixels),
        "set of timestamps": digest_of(video.times.astype("<f8").tobytes()),
        "selection of frames": digest_of(rows.astype("<i8").tobytes(), *filter(None, [subject.signature])),
        "overlap": list(how.overlap),
        "batch_size": how.size,
    }


class _Done:
    """The pieces so far, all checked to be of one schema."""

    def __init__(self, frames: Ints, store: ResultStore | None) -> None:
        self.frames, self.store = frames, store
        self.pieces: list[Piece] = []
        self.schema: Schema | None = None
        if store:
            self.add(agreeing(store.pieces()))

    def add(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            try:
                self.schema = merged(self.schema, piece.schema, self.frames[piece.start : piece.stop])
            except ValueError as error:
                first = self.pieces[0]
                error.add_note(f"The others include {frame_ranges(self.frames[first.start : first.stop])}.")
                raise
            self.pieces.append(self.store.save(piece) if self.store and piece.arrays else piece)


def _plan(
    subject: Subject, rows: Frames, done: list[Piece], how: Batching, keywords: tuple[str, ...]
) -> list[Work]:
    """Runs of whole GOPs, less what is done. Pieces end where batches do, so the batches stay the same."""
    missing = np.ones(len(rows), bool)
    for piece in done:
        missing[piece.start : piece.stop] = False
    target = max(how.size, min(MOST_TASK_FRAMES, len(rows) // TASKS_OF_A_SHORT_VIDEO))
    edges = np.union1d(split(rows, subject.gop_starts(), target), np.flatnonzero(np.diff(missing)) + 1)
    tasks = []
    for start, stop in pairwise(edges.tolist()):
        if missing[start]:
            needed = how.needed(as_array(rows[start:stop]))
            source = Input(
                subject.feed(needed, how), labels(subject.video, frames_of(subject, needed), keywords)
            )
            tasks.append((source, start, rows[start:stop]))
    return tasks


def _run(job: Job, code: Code, tasks: list[Work], done: _Done, label: str, progress: bool) -> None:
    total = len(done.frames)
    with tally(label, total, total - sum(len(frames) for *_, frames in tasks), progress) as report:

        def receive(pieces: list[Piece]) -> None:
            done.add(pieces)
            if pieces:
                report(pieces[0].start, pieces[-1].stop - pieces[0].start)

        if tasks:
            run_tasks(Call(job, code, tasks, report, receive))


def _in_memory(variables: dict[str, Column], attributes: dict[str, Any]) -> "xarray.Dataset":
    import xarray

    data, coordinates = {}, set()
    for name, column in variables.items():
        own = dict(column.attributes)
        coordinates.add(own.pop("coordinates", "frame"))
        data[name] = (column.dimensions, column.rows(0, column.shape[0]), own)
    return xarray.Dataset(data, attrs=attributes).set_coords(coordinates)


def _warned(result: "xarray.Dataset", video: Video) -> "xarray.Dataset":
    if len(damaged := result["frame"].values[result["status"].values != 0]):
        policy.warn(f"{video.name}: damage in {frame_ranges(damaged)}; the result's status marks them.")
    return result
