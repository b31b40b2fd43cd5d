"""Open the videos of `map_videos`, and find what is left to do of each.

Files are opened by tasks, which do the short ones at once, and hand the long ones, and those that they have
no time for, back to the client as new tasks. The client plans the videos that it was given open.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np

from videoarray._expressions.batching import Batching
from videoarray._expressions.nodes import Expression, Read, times_of
from videoarray._io.finding import is_tiff_name
from videoarray._io.place import Place
from videoarray._io.remote import ranges
from videoarray._io.source import Source
from videoarray._jobs import plan, terms
from videoarray._jobs.plan import Done, RowRange, Task, Unopened, saved_prefix
from videoarray._model import timeline
from videoarray._model.identity import Identity, digest_of, frames_id
from videoarray._model.options import Options
from videoarray._model.pieces import Entry
from videoarray._model.wording import error_text
from videoarray._planning import sampling
from videoarray._planning.sampling import Clip
from videoarray._planning.selecting import Numbers
from videoarray._runtime.limits import DEFAULTS, limit
from videoarray._runtime.look_ahead import LookAhead
from videoarray._video_sets.formats import DefaultFormat
from videoarray._video_sets.sources import Listed, is_bad_file

LONG_FRAMES = 256, 2048  # a longer video is split: the first in a job of few videos, the second of many
TASK_FRAMES = 4096  # a task opens no more videos once they add up to this
OPENS_AHEAD = 8  # of remote videos


class Opening(NamedTuple):
    """How the videos of a job are opened, and which of their rows are taken."""

    options: Options
    fps: float | None
    row_count: int | None  # the option ``count``
    generation: int  # counts the calls on one store
    video_count: int
    first_format: DefaultFormat | None  # in which videos are read if they were given none


class _Opened(NamedTuple):
    """A video's entry and, unless it is unreadable or finished, its rows and which of them are done."""

    entry: Entry
    expression: Expression | None = None
    rows: Numbers = range(0)
    done: Done = ()


def opened(
    videos: Sequence[Unopened], opening: Opening, how: Batching, outcomes: list[Entry], later: list[Task]
) -> Iterator[RowRange | None]:
    """The stretches to do now. Each video's entry goes to `outcomes`, and other work to `later`.

    None stands where such work was left out. It ends a batch, so that batches are those of `in_order`.
    """
    for work in _work_of(videos, _each_opened(videos, opening, how, 1), opening, how, outcomes):
        if isinstance(work, Task):
            later.append(work)
        yield None if isinstance(work, Task) else work


def in_order(
    tasks: Sequence[Task], opening: Opening | None, how: Batching, outcomes: list[Entry], threads: int
) -> Iterator[RowRange | None]:
    """The stretches of some tasks and of all that those give, in their videos' order. None ends a task."""
    videos = [video for task in tasks for video in task.videos]
    coming = _each_opened(videos, opening, how, threads) if opening else iter(())

    def stretches_of(task: Task) -> Iterator[RowRange | None]:
        yield from task.stretches
        for work in _work_of(task.videos, coming, opening, how, outcomes) if opening else ():
            if isinstance(work, Task):
                yield None
                yield from stretches_of(work)
            else:
                yield work
        yield None

    return chain.from_iterable(map(stretches_of, tasks))


def first_tasks(
    videos: Sequence[Unopened], opening: Opening, how: Batching
) -> tuple[list[Task], list[Entry]]:
    """The tasks that a job begins with, and the entries of the videos that were given open."""
    size, tasks, outcomes = plan.videos_a_task(len(videos), how), list[Task](), list[Entry]()
    for is_open, group in groupby(videos, lambda given: given.video.opened is not None):
        unopened = plan.tasks_of_videos(list(group), size)
        if not is_open:
            tasks += unopened
            continue
        for is_end, stretches in groupby(in_order(unopened, opening, how, outcomes, 1), lambda s: s is None):
            tasks += [] if is_end else [Task(list(filter(None, stretches)))]
    return tasks, outcomes


def _each_opened(
    videos: Sequence[Unopened], opening: Opening, how: Batching, threads: int
) -> Iterator[_Opened]:
    """Remote videos are opened ahead in any case, since that is mostly waiting."""
    places = [place for given in videos for place in given.video.places]
    _check_settings(places)
    if any(not place.local for given in videos if given.video.opened is None for place in given.video.places):
        threads = max(threads, OPENS_AHEAD)
    streams = ((_open(given, opening, how.clip) for given in [given]) for given in videos)
    return (
        map(next, streams)
        if threads == 1
        else iter(LookAhead(streams, threads, max(threads, OPENS_AHEAD), eager=True))
    )


def _work_of(
    videos: Sequence[Unopened],
    coming: Iterator[_Opened],
    opening: Opening,
    how: Batching,
    outcomes: list[Entry],
) -> Iterator[RowRange | Task]:
    """A stretch for each short video, and tasks for the long ones and for those that there is no time for."""
    work = 0
    for count, given in enumerate(videos, 1):
        entry, expression, rows, done = next(coming)
        outcomes.append(entry)
        if expression:
            own = how.fitted(length := len(expression), expression.row_bytes)
            share = length * opening.video_count // plan.TASKS_OF_A_SMALL_JOB
            most = min(max(share, LONG_FRAMES[0]), LONG_FRAMES[1])
            target = max(own.size, len(rows) * most // length)
            is_as_saved = given.entry is None or given.entry["id"] == entry["id"]
            found = plan.stretches(
                entry, expression, rows, done, own, target, given.state if is_as_saved else None
            )
            work += length
            if len(found) > 1 or (how.is_serial and target < len(rows)):
                yield from (Task([stretch]) for stretch in found)
            else:
                yield from found
        if work >= TASK_FRAMES:
            yield from plan.tasks_of_videos(videos[count:], count)
            return


def reopened(
    listed: Listed, entry: Entry, checksums: Sequence[Any], opening: Opening, clip: Clip | None
) -> tuple[Entry, Expression, Numbers] | None:
    """A video that has saved rows, with all its rows. None if it has changed since, or cannot be read."""
    found = _open(Unopened(listed, entry, (), checksums), opening, clip)
    return (
        (found.entry, found.expression, found.rows)
        if found.expression and found.entry["id"] == entry["id"]
        else None
    )


def _check_settings(places: Sequence[Place]) -> None:
    """Raise now for a bad limit or bad ``storage_options``, which opening would blame on each file."""
    for key in DEFAULTS:
        limit(key)
    for place in {place.protocol: place for place in places}.values():
        if place.holder is None and not place.archive:
            place.connect()


def unreadable(entry: Entry, error: Exception) -> Entry:
    return {"key": entry["key"], "name": entry["name"], "error": error_text(error)}


def _open(given: Unopened, opening: Opening, clip: Clip | None) -> _Opened:
    listed, entry, done = given.video, given.entry, given.done
    names = {"key": listed.key, "name": listed.name}
    try:
        is_finished = entry is not None and saved_prefix(done) == entry["rows"]
        is_whole = listed.is_file and not is_tiff_name(listed.places[0])  # a TIFF may stand for a set
        if entry and is_finished and is_whole and _is_unchanged(listed.places[0], entry["stamp"]):
            return _Opened(entry | names)
        expression = listed.open(opening.options, opening.first_format)
        video, rows = expression.origin.video, _rows(expression, opening, clip)
        made = [] if isinstance(expression, Read) else [terms.of_expression(expression)]
        content = digest_of(
            frames_id(video.content_hash, video.indexes, video.options.pixels), video.times.tobytes(), *made
        )
        file = video.contents[0]
        stamp = [file.size, file.version, file.origin]
        if not listed.is_file:  # such a video is opened at each call, since its options may be others
            stamp = [-1, "", digest_of([file.origin for file in video.contents])]
        identity = Identity("", video.content_hash, packet_checksums=given.checksums)
        is_same = entry and (entry["content"], entry["rows"]) == (content, len(rows))
        if not (entry and is_same and video.matches(identity)):
            id = digest_of(content, stamp[2], listed.key, opening.generation)[:20]
            entry, done = {"id": id, "content": content, "rows": len(rows), "cut_short": video.cut_short}, ()
    except Exception as error:
        if not is_bad_file(error):
            raise
        return _Opened(unreadable(names, error))
    entry = entry | names | {"stamp": stamp, "generation": opening.generation, "read": video.how_read}
    if listed.has_default_format(opening.options):
        entry["first_format"] = list(opening.first_format or DefaultFormat.of(video))
    return _Opened(entry) if saved_prefix(done) == len(rows) else _Opened(entry, expression, rows, done)


def _is_unchanged(place: Place, stamp: list[Any]) -> bool:
    """True if the file has the size and version of then. A remote one is not fetched to find out."""
    if place.local or place.holder is not None:
        return bool(Source.open(place).content.origin == stamp[2])
    return bool(stamp[1]) and list(ranges.stat(place)[1:]) == stamp[:2]


def _rows(expression: Expression, opening: Opening, clip: Clip | None) -> Numbers:
    """The rows that ``fps`` or ``count`` takes, or else all. With a `clip`, the first row of each."""
    if not len(expression):
        raise ValueError(f"{expression.origin.video.name}: the selection has no frames")
    edges = sampling.room_for(clip, sampling.file_edges(expression.frames, expression.origin.reader.starts))
    if opening.row_count:
        return sampling.spread(opening.row_count, clip, edges)
    if opening.fps is None:
        return sampling.clip_starts(None, clip, edges) if clip else range(len(expression))
    clock = _timeline(expression)
    times = np.arange(math.ceil(clock.duration * opening.fps)) / opening.fps + clock.times[0]
    rows, found = timeline.frames_at(clock, times)
    kept: Numbers = rows[found][sampling.fits(rows[found], clip, edges)]
    return kept if len(kept) else np.array([sampling.nth_start(0, clip, edges)])


def _timeline(expression: Expression) -> timeline.Timeline:
    video = expression.origin.video
    if isinstance(expression, Read):
        return video.clock
    if not (np.diff(times := times_of(expression, range(len(expression)))) > 0).all():
        raise ValueError(f"{video.name}: fps needs frames whose times rise")
    return video.clock._replace(times=times, duration=times[-1] - times[0] + 1 / video.fps)
