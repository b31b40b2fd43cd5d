"""`map_videos`: a job of many independent videos, whose result has their rows end to end."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from videoarray._jobs import arguments
from videoarray._model.options import StoreLike, whole_number
from videoarray._planning.sampling import check_fps
from videoarray._video_sets.sources import checked_options
from videoarray._video_sets.video_set import VideoSet

if TYPE_CHECKING:
    import xarray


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
    sources : str, Path, list, mapping or DataFrame
        A folder or a glob, each of whose files is a video, or a list. An item of the list may also be any
        ``video`` of `map_frames`, such as a `VideoArray` of segments, which is one recording, or an array. A
        mapping gives each video a name, which becomes its ``source``; there a folder or a glob is one
        recording. An array without times has NaN as its ``time``, and takes no `fps`.

        In a table, each row counts as one video. Its ``source`` is what a mapping's value may be. If it has a
        ``start`` or a ``stop``, in seconds, only the frames at or after the one and before the other are
        used. Other columns are ignored.
    fps : float, optional
        Take the frames on screen at 0, 1 / fps, ... seconds after the first. By default, all.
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
        with ``row_video``, ``frame``, ``time`` and ``status``, on ``row``. ``row_video`` is the position
        of the row's video, which keeps that as its ``video_number`` if you sort or select videos. For a
        table, the coordinate ``video`` has the position of each of its rows, and ``start`` and ``stop`` have
        any spans.

    Notes
    -----
    A file that is missing or unreadable gets an ``error`` and no rows, and so do a damaged one under
    ``errors="raise"`` and a span with no frames. An exception in `func`, a bad option, or a failure of the
    network or a disk ends the job. A folder of single images is one video. The `options` replace those of a
    `VideoArray` in `sources`.

    The store keeps every video that was ever finished in it, and a finished store is plain Zarr. New videos
    are appended, and a moved one is known by the end of its path and its checksums. A variable of floats
    that you have added gets NaN for new videos, and any other must be moved away first.
    """
    from videoarray._jobs import parameters, videos_job, videos_result  # they import xarray, which is slow
    from videoarray._jobs.concurrency import checked as checked_concurrency
    from videoarray._jobs.job import Job

    arguments.check(func, setup, store, version, resume, overwrite)
    job = Job(func, setup, carry, resume, overwrite, checked_concurrency(concurrency))
    batching = arguments.batching(func, carry, batch_size, overlap, clip, warmup, pad)
    fps, count = _checked_sampling(fps, count)
    video_options = checked_options("map_videos", options)
    video_set = VideoSet.of(sources, video_options, options)
    listed = video_set.items()
    videos_job.check_caches_can_be_reached(listed, video_options)

    job.expressions = videos_job.expressions_among(listed)
    videos_job.check_arrays_have_times(job, fps)
    if store is not None:
        job_parameters = parameters.of_map_videos(version, batching, video_options, fps, count)
        videos_job.open_store(job, store, job_parameters, listed, video_options, batching)
    videos, opening = videos_job.plan_opening(job, listed, video_options, batching, fps, count)

    videos_job.run(job, videos, opening, batching, is_named=isinstance(sources, Mapping), progress=progress)

    return videos_result.labelled_result(job, listed, video_options, is_table=video_set.is_table)


def _checked_sampling(fps: Any, count: object) -> tuple[float | None, int | None]:
    """The arguments ``fps`` and ``count`` as plain numbers, of which at least one is None."""
    if fps is None:
        return None, None if count is None else whole_number("count", count, 1)
    checked_fps = check_fps(fps)
    if count is not None:
        raise ValueError("fps and count exclude each other: take frames at a rate, or so many of each video")
    return checked_fps, None
