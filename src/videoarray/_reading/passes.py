"""Passes over a whole video on all cores: checking it, and filling its frame cache."""

from dataclasses import replace

import numpy as np

from videoarray._model.facts import Report
from videoarray._model.index import Ints
from videoarray._model.wording import printable
from videoarray._planning.selecting import Numbers
from videoarray._reading.findings import report_of
from videoarray._reading.frame_reader import Reader
from videoarray._reading.opened_video import Video
from videoarray._reading.scheduling import RunScheduler
from videoarray._runtime.progress import progress_bar
from videoarray._stores.frame_cache import FrameCache

BATCH_FRAMES = 8  # between updates of the progress bar


def check(video: Video, progress: bool) -> Report:
    """Decode every frame from the file, bypassing the frame cache, and report the damage."""
    reader = replace(video.reader, cache=None)
    statuses = _decode_for_statuses(reader, reader.frames, f"Checking {video.short_name}", progress)
    return report_of(video, statuses)


def fill_cache(video: Video, cache: FrameCache) -> tuple[int, Ints]:
    """Decode the frames that the cache lacks, which stores them unless they are damaged.

    Returns how many good frames it still lacks, and the numbers of the damaged ones.
    """
    uncached = np.setdiff1d(np.arange(len(video)), list(cache.cached_frames()))
    statuses = _decode_for_statuses(video.reader, uncached, f"Caching {video.short_name}")
    damaged = np.flatnonzero(statuses)
    return len(video) - len(cache.cached_frames()) - len(damaged), damaged


def _decode_for_statuses(reader: Reader, frames: Numbers, label: str, progress: bool = True) -> Ints:
    """Decode `frames` and drop their pixels. Return a status for every frame: good, unless found damaged."""
    statuses = np.zeros(len(reader.frames), np.int64)
    done_already = len(statuses) - len(frames)
    with progress_bar(
        printable(label), len(statuses), initial=done_already, leave=False, disable=not progress
    ) as bar:
        if not len(frames):
            return statuses
        scheduler = RunScheduler(reader, BATCH_FRAMES, lambda run, position, count: run.skip(count))
        for batch in scheduler.decode_side_by_side([frames]):
            statuses[list(batch.damage)] = [damage.status for damage in batch.damage.values()]
            bar.update(len(batch.frames))
    return statuses
