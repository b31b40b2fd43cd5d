"""Open the videos of `map_videos`, and find what is left to do of each.

Files are opened by tasks, which do the short ones at once, and hand the long ones, and those that they have
no time for, back to the client as new tasks. The client plans the videos that it was given open.

Ranges of rows come out of this module in a stream. A None in that stream ends a batch.
"""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np

from videoarray._expressions.batching import Batching
from videoarray._expressions.labels import timeline_of
from videoarray._expressions.nodes.base import Expression
from videoarray._io.place import Place
from videoarray._jobs import array_checksums, plan, versions
from videoarray._jobs.plan import RowRange, Task, Unopened
from videoarray._model import timeline
from videoarray._model.entries import PacketChecksums, SavedRanges, VideoEntry, saved_prefix
from videoarray._model.options import Options
from videoarray._model.wording import error_text
from videoarray._planning import sampling
from videoarray._planning.sampling import Clip
from videoarray._planning.selecting import Numbers
from videoarray._runtime.limits import DEFAULTS, limit
from videoarray._runtime.look_ahead import LookAhead
from videoarray._video_sets.formats import DefaultFormat
from videoarray._video_sets.recent import RecentVideos
from videoarray._video_sets.sources import ListedVideo, is_bad_file
from videoarray._video_sets.video_set import frames_in_span

# A long video is split into tasks of a number of frames between these: fewer in a job of few videos.
LEAST_SPLIT_FRAMES = 256
MOST_SPLIT_FRAMES = 2048
TASK_FRAMES = 4096  # a task opens no more videos once they add up to this
OPENS_AHEAD = 8  # of remote videos


class Opening(NamedTuple):
    """How the videos of a job are opened, and which of their rows are taken."""

    options: Options
    fps: float | None
    row_count: int | None  # the option ``count``
    generation: int  # counts the runs on one store
    video_count: int
    first_format: DefaultFormat | None  # in which videos are read if they were given none
    saves: bool  # the job has a store


class OpenedRows(NamedTuple):
    """A video's entry and, unless it is unreadable or finished, its rows and which of them are saved."""

    entry: VideoEntry
    expression: Expression | None = None
    rows: Numbers = range(0)
    saved: SavedRanges = ()


class _SpannedVideos:
    """Opens a video once for all its spans, even if several threads ask for them at the same time."""

    def __init__(self) -> None:
        self._recent = RecentVideos()
        self._locks: dict[str, threading.Lock] = {}

    def frames_of(self, unopened: Unopened, opening: Opening) -> Expression:
        """All the frames of the video that a span is part of."""
        key = unopened.video.source_key
        with self._locks.setdefault(key, threading.Lock()):
            frames = self._recent.get(key) or _whole_video(unopened, opening)
            self._recent.keep(key, frames)
            return frames


def ranges_to_do_now(
    videos: Sequence[Unopened],
    opening: Opening,
    batching: Batching,
    outcomes: list[VideoEntry],
    later: list[Task],
) -> Iterator[RowRange | None]:
    """Open a task's videos, and give the short ones' rows. Entries go to `outcomes`, other work to `later`.

    None stands where such work was left out, so that the batches are those of `ranges_in_order`.
    """
    opened = _open_each(videos, opening, batching, threads=1)
    for work in _work_of(videos, opened, opening, batching, outcomes):
        if isinstance(work, Task):
            later.append(work)
            yield None
        else:
            yield work


def ranges_in_order(
    tasks: Sequence[Task],
    opening: Opening | None,
    batching: Batching,
    outcomes: list[VideoEntry],
    threads: int,
) -> Iterator[RowRange | None]:
    """The rows of some tasks and of all that they hand back, in their videos' order. None ends a task."""
    videos = [video for task in tasks for video in task.videos]
    opened = _open_each(videos, opening, batching, threads) if opening else iter(())

    def ranges_of(task: Task) -> Iterator[RowRange | None]:
        yield from task.row_ranges
        if opening:
            for work in _work_of(task.videos, opened, opening, batching, outcomes):
                if isinstance(work, Task):
                    yield None
                    yield from ranges_of(work)
                else:
                    yield work
        yield None

    return chain.from_iterable(map(ranges_of, tasks))


def first_tasks(
    videos: Sequence[Unopened], opening: Opening, batching: Batching
) -> tuple[list[Task], list[VideoEntry]]:
    """The tasks that a job begins with, and the entries of the videos that were given open."""
    videos_a_task = plan.videos_a_task(len(videos), batching)
    tasks: list[Task] = []
    outcomes: list[VideoEntry] = []
    for is_open, group in groupby(videos, lambda unopened: unopened.video.opened is not None):
        group_tasks = plan.tasks_of_videos(list(group), videos_a_task)
        if is_open:
            tasks += _as_tasks(ranges_in_order(group_tasks, opening, batching, outcomes, threads=1))
        else:
            tasks += group_tasks
    return tasks, outcomes


def _as_tasks(row_ranges: Iterable[RowRange | None]) -> Iterator[Task]:
    """A task for each series of ranges that a None ends."""
    of_task: list[RowRange] = []
    for row_range in row_ranges:
        if row_range is not None:
            of_task.append(row_range)
        elif of_task:
            yield Task(of_task)
            of_task = []


def _open_each(
    videos: Sequence[Unopened], opening: Opening, batching: Batching, threads: int
) -> Iterator[OpenedRows]:
    """Open the videos in turn, ahead on so many `threads`. Remote ones get more, as they mostly wait."""
    _check_settings([place for unopened in videos for place in unopened.video.places])
    closed = [unopened.video for unopened in videos if unopened.video.opened is None]
    if any(not place.local for video in closed for place in video.places):
        threads = max(threads, OPENS_AHEAD)
    spanned = _SpannedVideos()
    if threads == 1:
        return (_open(unopened, opening, batching, spanned) for unopened in videos)

    def open_when_asked(unopened: Unopened) -> Iterator[OpenedRows]:
        yield _open(unopened, opening, batching, spanned)

    streams = (open_when_asked(unopened) for unopened in videos)
    return iter(LookAhead(streams, threads, max(threads, OPENS_AHEAD), eager=True))


def _check_settings(places: Sequence[Place]) -> None:
    """Raise now for a bad limit or bad ``storage_options``, which opening would blame on each file."""
    for key in DEFAULTS:
        limit(key)
    one_of_each_protocol = {place.protocol: place for place in places}.values()
    for place in one_of_each_protocol:
        if place.holder is None and not place.archive:
            place.connect()


def _work_of(
    videos: Sequence[Unopened],
    opened: Iterator[OpenedRows],
    opening: Opening,
    batching: Batching,
    outcomes: list[VideoEntry],
) -> Iterator[RowRange | Task]:
    """A range for each short video, and tasks for the long ones and for those that there is no time for.

    It takes the next of the `opened` for each video that it gets to, and adds its entry to `outcomes`.
    """
    frame_count = 0
    for opened_count, unopened in enumerate(videos, 1):
        video = next(opened)
        outcomes.append(video.entry)
        if video.expression is not None:
            frame_count += len(video.expression)
            yield from _work_of_video(unopened, video, video.expression, opening, batching)
        if frame_count >= TASK_FRAMES:
            yield from plan.tasks_of_videos(videos[opened_count:], opened_count)
            return


def _work_of_video(
    unopened: Unopened, video: OpenedRows, expression: Expression, opening: Opening, batching: Batching
) -> Sequence[RowRange | Task]:
    """What is left to do of one video: its one range if it is short, and else a task for each range."""
    frame_count = len(expression)
    batching = batching.fitted(frame_count, expression.row_bytes)
    frames_in_job = frame_count * opening.video_count  # if the other videos are like this one
    task_frames = min(max(frames_in_job // plan.TASKS_OF_A_SMALL_JOB, LEAST_SPLIT_FRAMES), MOST_SPLIT_FRAMES)
    task_size = max(batching.size, len(video.rows) * task_frames // frame_count)

    has_changed = unopened.entry is not None and unopened.entry.id != video.entry.id
    state = None if has_changed else unopened.state
    row_ranges = plan.missing_ranges(
        video.entry, expression, video.rows, video.saved, batching, task_size, state
    )
    is_long = len(row_ranges) > 1 or (batching.is_serial and task_size < len(video.rows))
    if is_long:
        return [Task([row_range]) for row_range in row_ranges]
    return row_ranges


def reopened(
    listed: ListedVideo, entry: VideoEntry, checksums: PacketChecksums, opening: Opening, batching: Batching
) -> tuple[VideoEntry, Expression, Numbers] | None:
    """Open a video that has saved rows, and give all its rows. None if it has changed, or cannot be read."""
    video = _open(Unopened(listed, entry, checksums=checksums), opening, batching, _SpannedVideos())
    if video.expression is None or video.entry.id != entry.id:
        return None
    return video.entry, video.expression, video.rows


def _open(unopened: Unopened, opening: Opening, batching: Batching, spanned: _SpannedVideos) -> OpenedRows:
    """Open one video, and compare it with the version that the store has. A bad file gets an error."""
    listed = unopened.video
    saved_entry = unopened.entry
    try:
        if saved_entry and versions.is_finished_and_untouched(listed, saved_entry, unopened.saved):
            return OpenedRows(replace(saved_entry, key=listed.key, name=listed.name))
        expression = _expression_of(unopened, opening, spanned)
        rows = _rows(expression, opening, batching.clip)
        entry = versions.new_entry(listed, expression, len(rows), opening.generation, saves=opening.saves)
        expression, entry, saved = versions.with_saved_work(unopened, entry, expression, rows, batching)
    except Exception as error:
        if not is_bad_file(error):
            raise
        return OpenedRows(listed.unopened_entry(error_text(error)))

    if expression.video_of_origin is not None:
        entry = replace(entry, read_options=expression.video_of_origin.read_options)
    if listed.has_default_format(opening.options):
        entry = replace(entry, first_format=list(opening.first_format or DefaultFormat.of(expression)))
    if saved_prefix(saved) == len(rows):
        return OpenedRows(entry)
    return OpenedRows(entry, expression, rows, saved)


def _expression_of(unopened: Unopened, opening: Opening, spanned: _SpannedVideos) -> Expression:
    """The frames of a video, or of its span."""
    listed = unopened.video
    whole = spanned.frames_of(unopened, opening) if listed.span else _whole_video(unopened, opening)
    frames = frames_in_span(whole, listed.span, listed.row)
    return array_checksums.with_checksums(frames) if opening.saves else frames


def _whole_video(unopened: Unopened, opening: Opening) -> Expression:
    """Open a video's frames in the job's format, unless this process has done so already."""
    if unopened.opened_here and unopened.opened_here.expression is not None:
        return unopened.opened_here.expression
    listed = unopened.video
    frames = listed.open(opening.options)
    if opening.first_format and listed.has_default_format(opening.options):
        return listed.in_format(frames, opening.first_format, opening.options)
    return frames


def _rows(expression: Expression, opening: Opening, clip: Clip | None) -> Numbers:
    """The rows that ``fps`` or ``count`` takes, or else all. With a `clip`, the first row of each."""
    if not len(expression):
        raise ValueError(f"{expression.origin.name[0]}: the selection has no frames")
    edges = sampling.edges_that_fit_a_clip(
        clip, sampling.file_edges(expression.frames, expression.origin.segment_starts)
    )
    if opening.row_count:
        return sampling.spread(opening.row_count, clip, edges)
    if opening.fps is None:
        return sampling.clip_starts(None, clip, edges) if clip else range(len(expression))
    clock = timeline_of(expression, opening.fps)
    times = np.arange(math.ceil(clock.duration * opening.fps)) / opening.fps + clock.times[0]
    rows, is_shown = timeline.frames_at(clock, times)
    rows = rows[is_shown]
    fitting: Numbers = rows[sampling.fits(rows, clip, edges)]
    if len(fitting):
        return fitting
    return np.array([sampling.ClipStarts.of(clip, edges).nth(0)])  # every video gets at least one row
