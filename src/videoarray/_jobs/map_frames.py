"""`map_frames`: a job of one video, whose result lies along time."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from videoarray._expressions.batching import Batching, keywords_of
from videoarray._expressions.nodes import Expression, Read, Take, labels, resolved, walk
from videoarray._frame_source import expression_of
from videoarray._jobs import arguments, assembly, plan, terms
from videoarray._jobs.earlier_labels import labelled_as_in
from videoarray._jobs.shared import Shared
from videoarray._model.errors import DecodeError
from videoarray._model.identity import Identity, digest_of
from videoarray._model.index import Ints
from videoarray._model.options import StoreLike
from videoarray._model.wording import frame_ranges, printable, valid_unicode
from videoarray._planning.sampling import clip_starts, file_edges, room_for
from videoarray._planning.selecting import Numbers, as_array, chosen_frames
from videoarray._reading import policy
from videoarray._reading.frame_reader import task_name
from videoarray._stores.results import ResultStore
from videoarray._stores.zarr_files import Node

if TYPE_CHECKING:
    import xarray

    from videoarray._jobs.saved_rows import SavedVideos


def map_frames(
    func: Callable[..., Any],
    video: Any,
    store: StoreLike | None = None,
    *,
    batch_size: int | None = None,
    setup: Callable[[], Any] | None = None,
    carry: Callable[[], Any] | None = None,
    warmup: int | None = None,
    frames: slice | ArrayLike | None = None,
    clip: tuple[int, int] | None = None,
    overlap: tuple[int, int] = (0, 0),
    pad: bool = False,
    concurrency: int | None = None,
    version: str | None = None,
    resume: bool | Literal["force"] = False,
    overwrite: bool = False,
    progress: bool = True,
) -> "xarray.Dataset":
    """Run a function over a video in batches, on the active dask `Client` or else on this machine's cores.

    It gives the rows that a plain loop over the batches would, and its memory does not grow with the video.

    Parameters
    ----------
    func : callable
        ``func(batch)``, or ``func(batch, state)`` with `setup`. It returns one output (the variable
        ``result``) or a dict of them. An array has one row a frame. A list with one array a frame is ragged:
        it is stored on the dimension ``<name>_row``, with the coordinate ``<name>_frame``. The keys of a list
        with a dict for each frame, or with a list of dicts for each, share one such dimension. Batches may be
        short. If it has a required keyword-only parameter ``frames``, ``times`` or ``source``, it gets the
        number, the time or the file of each frame, and one file for a clip.
    video : source, VideoArray or array
        The array from `imread` or `to_xarray`, or a selection or frame-by-frame result of one.
    store : str, Path or zarr Store, optional
        Where finished work is saved as it goes, as Zarr.
    batch_size : int, optional
        The most frames or clips in a batch, besides neighbours. By default 32 frames, or fewer if those would
        take over 64 MiB and are not padded; or more with a large `overlap`; or up to 8 clips.
    setup : callable, optional
        Makes the state, such as a model, once in each process. For what must pass from one frame to the next,
        use `carry`.
    carry : callable, optional
        Makes an object that `func` gets as the keyword ``carry``, and may change. Batches then come one at a
        time and in order, and a resume goes on from the object's saved state. That includes what the job
        has changed on classes and in globals, such as a counter of tracks.
    warmup : int, optional
        Your word that the last so many rows are enough to rebuild `carry`. Tasks may then run side by side,
        each with a new one, and begin that many rows early.
    frames : slice or list of int, optional
        Which rows of `video` to do, in the order that the result should have.
    clip : (int, int), optional
        Give `func` clips of this length and step, as ``(clips, length, ...)``. A row is then a clip, labelled
        by its first frame, which `frames` chooses. By default clips lie end to end, each within one file.
    overlap : (int, int)
        How many neighbouring frames to put before and after each batch, repeated at the ends of `video`. They
        get no rows in the result: `func` may leave theirs out, or they are dropped.
    pad : bool
        Make every batch full by repeating its last frame, and drop the extra rows.
    concurrency : int, optional
        How many calls of `func` may run at once in one process. By default one, while the other cores decode
        ahead. Without a cluster, `setup` and `func` then run on the calling thread, and batches come in
        order. It is one a core if there is no `setup`, and `func` refers only to data that it leaves
        unchanged, to your own functions, and to those of the standard library, NumPy, SciPy, scikit-image,
        OpenCV, Pillow and pandas.
    version : str, optional
        A name for the model or its inputs. Resuming under another is refused.
    resume : bool or "force"
        Do only what `store` lacks. It is refused if the code or a value that it refers to has changed, or if
        up to three saved batches, which are computed again, come out otherwise. "force" skips both checks and
        keeps the saved rows, as after mending a crash.
    overwrite : bool
        Delete what an earlier call wrote in `store`, and start again, once `func` has worked.
    progress : bool
        Show frames done, rate and time left.

    Returns
    -------
    xarray.Dataset
        With coordinates ``time`` and ``frame``, and ``status``: 0 good, 1 concealed, 2 missing. It is the
        worst among all the frames that a row was computed from. The attributes ``read_format``,
        ``read_height``, ``read_width``, ``read_fit``, ``read_rotate``, ``source_height``, ``source_width``
        and ``times_repaired`` record how the video was read. With a store, the Dataset is lazy, and raises
        VideoError if a chunk is absent or garbled, where plain Zarr would show zeros.

    Notes
    -----
    **Outputs** are numbers, booleans, texts or `bytes`, with the same keys, row shapes and dtypes in every
    batch. Masked floats become NaN, and bfloat16 becomes float32. Other masked values are refused, and so are
    other objects, a DataFrame whose integers floats would round, the keys ``time``, ``frame`` and ``status``,
    and keys that macOS or Windows could not tell apart.

    **Damage** gives one `DecodeWarning` at the end. With ``errors="raise"`` it stops the run, and a resume
    raises for damaged rows that are saved already.

    **Carry.** A row's ``status`` is that of its own frames, not of all that the object has seen. After
    ``resume="force"`` the saved object has the mended code, unless it holds a lambda or a closure of the old
    code, or lacks an attribute of a new one: then the video is replayed. `pad` is refused beside `carry` with
    `warmup` or `overlap`, and `overlap` beside `clip`.

    **Tasks** are runs of whole GOPs, of about a 64th of the frames and at most 1,024, so a video with one
    keyframe is one task. `batch_size` and `pad` may change between resumes, unless the rows depend on them. A
    variable that you add to a finished store is kept. If a remote store cannot create a file only where there
    is none, as S3 can, run one call on it at a time.
    """
    from videoarray._jobs.concurrency import checked as checked_concurrency
    from videoarray._jobs.job import Job, new_call_id  # they import xarray, which is slow
    from videoarray._jobs.sampling import Candidate

    arguments.check(func, setup, store, version, resume, overwrite)
    job = Job(func, setup, carry, resume, overwrite, checked_concurrency(concurrency))
    how = arguments.batching(func, carry, batch_size, overlap, clip, warmup, pad)
    expression = resolved(expression_of(video))
    if resume and store is not None:
        expression = labelled_as_in(store, expression)
    expression, rows, order = _chosen(expression, frames, how)
    opened, how = expression.origin.video, how.fitted(len(expression), expression.row_bytes)
    own = labels(expression, rows)
    first_date = (
        opened.options.first_date if np.array_equal(own["times"], opened.times[own["frames"]]) else None
    )
    known = assembly.frame_coordinates(own["frames"][order], own["times"][order], first_date)
    job.expressions[""], job.outcomes[""] = expression, (entry := assembly.ONLY_VIDEO | {"rows": len(rows)})
    attributes = {"source": valid_unicode(opened.name)} | opened.how_read
    if store is not None:
        started: Node = {"function": "map_frames", "version": version} | terms.of_batches(how)
        started |= terms.of_frames(func, expression, as_array(rows)[order], how.needed(as_array(rows)))
        started["first date"] = first_date and list(first_date)

        def check(found: ResultStore, recorded: Node) -> Node:
            terms.check_video(found, opened, job.catalogue.checksums(entry))
            more = {name: started[name] for name in started.keys() - recorded.keys()}
            if _has_earlier_signature(found, recorded, expression, own["frames"], order, job.catalogue):
                more[terms.SELECTION] = started[terms.SELECTION]
            numbering = terms.of_video(opened, Identity(**found.record["identity"]))
            terms.check_terms(found, recorded | more, started | numbering)
            for piece in job.catalogue.pieces if opened.options.errors == "raise" else ():
                _check_status(expression, piece.load("_number"), piece.load("status"))
            return more

        identity = {"content_hash": opened.content_hash}
        record = {"job": started | terms.of_video(opened, Identity(**identity)), "identity": identity}
        record["attributes"] = attributes
        inputs = [place for node in walk(expression) if isinstance(node, Read) for place in node.video.places]
        job.open(opened.places[0].beside(store, opened.options.storage_options), inputs, record, how, check)
    call_id = new_call_id(task_name("map_frames", opened.reader).partition("-")[0])
    shared = Shared(call_id, how, keywords_of(func), tuple(known), None, job.saves)
    is_finished = bool(job.store and job.store.joins)
    state = None if is_finished else job.saved_state(entry, how)

    def candidates(saved: "SavedVideos", catalogue: assembly.Catalogue, forced: Any) -> list[Candidate]:
        if not (len(rows) and catalogue.done(entry)):
            return []
        edges = plan.edges_of_tasks(expression, rows, how, plan.task_rows(len(rows), how))
        is_replayed = how.is_serial and not is_finished and not (state and state.stop)
        return [
            Candidate(
                entry,
                expression,
                rows,
                edges,
                saved.video(entry, order),
                forced.get("", ()),
                state,
                is_replayed,
            )
        ]

    with job.running(shared) as runner:
        job.check_saved_rows(runner, shared, candidates, progress)
        if not is_finished:
            tasks = plan.tasks_of_frames(entry, expression, rows, job.catalogue.done(entry), how, state)
            job.run(runner, shared, tasks, printable(opened.short_name), len(rows), progress)
    in_memory = {name: column.rows(0, len(order)) for name, column in known.items()}
    result, _ = job.result(
        lambda catalogue, *_: assembly.of_frames(catalogue, entry, order, known),
        attributes,
        in_memory,
    )
    if len(damaged := _check_status(expression, result["frame"].values, result["status"].values)):
        policy.warn(f"{opened.name}: damage in {frame_ranges(damaged)}; the result's status marks them.")
    return result


def _chosen(expression: Expression, frames: Any, how: Batching) -> tuple[Expression, Numbers, Ints]:
    """The expression to run, the rows to do, and the index that puts them as asked for.

    The rows are distinct and rise, unless a carry must see them as they were given.
    """
    among: Numbers = range(len(expression))
    if how.clip and among:
        edges = room_for(how.clip, file_edges(expression.frames, expression.origin.reader.starts))
        frames = clip_starts(frames, how.clip, edges, len(among))
    # A plain selection is the same job as its video with ``frames=``, unless neighbours are asked for.
    is_plain = expression.times is None and not any(how.overlap) and not how.clip
    if is_plain and isinstance(expression, Take) and isinstance(expression.operands[0], Read):
        among, expression = expression.rows, expression.operands[0]
    chosen = chosen_frames(slice(None) if frames is None else frames, among)
    rows, reorder = chosen.in_file_order()
    if how.carries and reorder is not None:
        rows, reorder = as_array(rows)[reorder].reshape(-1), None
    order = np.arange(len(rows))
    return expression, rows, order if reorder is None else order[reorder]


def _has_earlier_signature(
    store: ResultStore,
    recorded: Node,
    expression: Expression,
    frames: Ints,
    order: Ints,
    saved: assembly.Catalogue,
) -> bool:
    """True if format 2 recorded a processed array with these frames.

    It did so by dask's names, which cannot be made again. So, as for its code, the first resume is believed.
    """
    from videoarray._stores import stored_dataset

    if store.record.get("started_in") != 2 or isinstance(expression, Read) or store.code_changes():
        return False
    if recorded[terms.SELECTION] == digest_of(frames[order].astype("<i8").tobytes()):  # it was not processed
        return False
    if store.joins:
        return np.array_equal(stored_dataset.of_store(store, {}, {})["frame"], frames[order])
    return all(
        np.array_equal(piece.load("_number"), frames[piece.start : piece.stop]) for piece in saved.pieces
    )


def _check_status(expression: Expression, frames: Ints, status: Any) -> Ints:
    """The frames whose rows are damaged. With ``errors="raise"`` not even a saved one may be."""
    damaged: Ints = frames[status != 0]
    policies = {node.reader.errors for node in walk(expression) if isinstance(node, Read)}
    has_damaged_operand = any(getattr(node, "status", 0) for node in walk(expression))
    if len(damaged) and policies == {"raise"} and not has_damaged_operand:
        place = expression.origin.reader.locate(int(damaged[0]))[0]
        raise DecodeError(
            f"{place}: damage in {frame_ranges(damaged)}, of which rows are saved. Pass errors='warn' to "
            "have them, marked in the result's status.",
            place.name,
            damaged.tolist(),
        )
    return damaged
