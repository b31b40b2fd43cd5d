"""Passes over a whole video on all cores: checking it, and filling its frame cache."""

import threading
from collections.abc import Callable, Iterable
from itertools import pairwise

import numpy as np

from videoarray._model.index import Ints
from videoarray._model.wording import printable
from videoarray._planning.selecting import Frames, runs
from videoarray._reading.findings import Report, report_of
from videoarray._reading.frames import Frame, Pending
from videoarray._reading.opened_video import Video
from videoarray._runtime.limits import thread_budget
from videoarray._runtime.progress import progress_bar
from videoarray._runtime.threads import check_wanted, map_in_order

MOST_JOB_FRAMES = 512


def check(video: Video) -> Report:
    def decode(frames: Frames, threads: int) -> Iterable[Pending]:
        for segment, own in video.reader.by_segment(frames):
            yield from segment.decode(own, threads)

    return report_of(video, _run(video, "Checking", range(video.shape[0]), decode))


def fill_cache(video: Video) -> tuple[int, Ints]:
    """Cache the frames that are absent. Gives how many good ones still are, and the damaged ones."""
    cache, length = video.reader.cache, video.shape[0]
    assert cache is not None
    absent = np.setdiff1d(np.arange(length), list(cache.cached_frames()))
    damaged = np.flatnonzero(_run(video, "Caching", absent, video.reader.frames))
    return length - len(cache.cached_frames()) - len(damaged), damaged


def _run(
    video: Video, label: str, frames: Frames, read: Callable[[Frames, int], Iterable[Frame | Pending]]
) -> Ints:
    length, threads, lock = video.shape[0], thread_budget(), threading.Lock()
    edges = runs(
        frames, video.reader.safe_keyframes, min(MOST_JOB_FRAMES, len(frames) // (4 * threads))
    ).tolist()
    workers, status = max(1, min(threads, len(edges) - 1)), np.zeros(length, np.int64)
    with progress_bar(
        f"{label} {printable(video.short_name)}", length, initial=length - len(frames), leave=False
    ) as bar:

        def work(job: tuple[int, int]) -> None:
            for frame in read(frames[job[0] : job[1]], threads // workers):
                check_wanted()
                status[frame.number] = frame.status
                with lock:
                    bar.update()

        list(map_in_order(work, pairwise(edges), workers, 64 * workers))
    return status
