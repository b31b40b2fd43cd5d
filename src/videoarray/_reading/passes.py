"""Passes over a whole video on all cores: checking it, and filling its frame cache."""

from dataclasses import replace

import numpy as np

from videoarray._model.facts import Report
from videoarray._model.index import Ints
from videoarray._model.wording import printable
from videoarray._planning.selecting import Numbers
from videoarray._reading.arrays import decode_side_by_side
from videoarray._reading.findings import report_of
from videoarray._reading.frame_reader import Reader
from videoarray._reading.opened_video import Video
from videoarray._runtime.progress import progress_bar
from videoarray._stores.frame_cache import FrameCache

BATCH_FRAMES = 8  # between updates of the progress bar


def check(video: Video, progress: bool) -> Report:
    reader = replace(video.reader, cache=None)
    return report_of(video, _statuses(reader, reader.frames, f"Checking {video.short_name}", progress))


def fill_cache(video: Video, cache: FrameCache) -> tuple[int, Ints]:
    """Cache the frames that are absent. Gives the number of good ones still absent, and the damaged ones."""
    absent = np.setdiff1d(np.arange(len(video)), list(cache.cached_frames()))
    damaged = np.flatnonzero(_statuses(video.reader, absent, f"Caching {video.short_name}"))
    return len(video) - len(cache.cached_frames()) - len(damaged), damaged


def _statuses(reader: Reader, frames: Numbers, label: str, progress: bool = True) -> Ints:
    status = np.zeros(len(reader.frames), np.int64)
    with progress_bar(
        printable(label), len(status), initial=len(status) - len(frames), leave=False, disable=not progress
    ) as bar:
        for batch in decode_side_by_side(reader, frames, BATCH_FRAMES) if len(frames) else ():
            status[list(batch.damage)] = [own for own, _ in batch.damage.values()]
            bar.update(len(batch.frames))
    return status
