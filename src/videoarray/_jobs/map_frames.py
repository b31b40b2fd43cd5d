"""`map_frames`: a job of one video, whose result lies along time."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import ArrayLike

from videoarray._jobs import arguments
from videoarray._model.options import StoreLike

if TYPE_CHECKING:
    import xarray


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
        The array from `imread` or `to_xarray`, or a selection or frame-by-frame result of one. Or any other
        array whose first axis is time: NumPy, Zarr, HDF5, plain dask or a ``DataArray``. Its rows count from
        0. Only a ``DataArray`` has times, so for the others the result has no coordinate ``time``.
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

    **An array** is read chunk by chunk. A resume reads again those of its rows that are done, and is refused
    if any has changed. A dask array whose chunks all share work, such as a cumulative sum, is one task.

    **Carry.** A row's ``status`` is that of its own frames, not of all that the object has seen. After
    ``resume="force"`` the saved object has the mended code, unless it holds a lambda or a closure of the old
    code, or lacks an attribute of a new one: then the video is replayed. `pad` is refused beside `carry` with
    `warmup` or `overlap`, and `overlap` beside `clip`.

    **Tasks** are runs of whole GOPs, of about a 64th of the frames and at most 1,024, so a video with one
    keyframe is one task. `batch_size` and `pad` may change between resumes, unless the rows depend on them. A
    variable that you add to a finished store is kept. If a remote store cannot create a file only where there
    is none, as S3 can, run one call on it at a time.
    """
    from videoarray._jobs import frames_job  # they import xarray, which is slow
    from videoarray._jobs.concurrency import checked as checked_concurrency
    from videoarray._jobs.job import Job

    arguments.check(func, setup, store, version, resume, overwrite)
    job = Job(func, setup, carry, resume, overwrite, checked_concurrency(concurrency))
    batching = arguments.batching(func, carry, batch_size, overlap, clip, warmup, pad)

    chosen = frames_job.choose_rows(job, video, frames, batching, store)
    job.expressions = {"": chosen.expression}
    job.outcomes = {"": chosen.entry}
    if store is not None:
        frames_job.open_store(job, chosen, store, version)

    frames_job.run(job, chosen, progress)

    result = frames_job.labelled_result(job, chosen)
    frames_job.report_damage(chosen, result)
    return result
