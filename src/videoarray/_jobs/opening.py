"""Open the videos of `map_videos`, and find what is left to do of each.

Files are opened by tasks, which do the short ones at once, and hand the long ones, and those that they have
no time for, back to the client as new tasks. The client plans the videos that it was given open.
"""

import errno
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from videoarray._expressions.batching import Batching
from videoarray._expressions.nodes import Expression, Read, times_of
from videoarray._io.place import Place
from videoarray._io.remote import ranges
from videoarray._io.retries import PERMANENT
from videoarray._io.source import Source
from videoarray._jobs import plan, terms
from videoarray._jobs.plan import Done, Stretch, Task, Unopened, saved_prefix
from videoarray._model import timeline
from videoarray._model.errors import VideoError
from videoarray._model.identity import Identity, digest_of, frames_id
from videoarray._model.options import Options
from videoarray._model.pieces import Entry
from videoarray._model.wording import error_text
from videoarray._planning import sampling
from videoarray._planning.sampling import Clip
from videoarray._planning.selecting import Frames
from videoarray._runtime.limits import DEFAULTS, limit
from videoarray._runtime.look_ahead import LookAhead

LONG_FRAMES = 256, 2048  # a longer video is split: the first in a job of few videos, the second of many
TASK_FRAMES = 4096  # a task opens no more videos once they add up to this
OPENS_AHEAD = 8  # of remote videos
BAD_FILE = (VideoError, ValueError, *PERMANENT)  # any other OSError is the network's or the disk's
BAD_NAME = (errno.ELOOP, errno.ENAMETOOLONG)


class Opening(NamedTuple):
    """How the videos of a job are opened, and which of their rows are taken."""

    options: Options
    fps: float | None
    row_count: int | None  # the option ``count``
    generation: int  # counts the calls on one store
    video_count: int


class _Opened(NamedTuple):
    """A video's entry and, unless it is unreadable or finished, its rows and which of them are done."""

    entry: Entry
    expression: Expression | None = None
    rows: Frames = range(0)
    done: Done = ()


def opened(
    videos: Sequence[Unopened], opening: Opening, how: Batching, outcomes: list[Entry], later: list[Task]
) -> Iterator[Stretch]:
    """The stretches to do now. Each video's entry goes to `outcomes`, and other work to `later`."""
    places = [place for given in videos for place in given.video.places]
    _check_settings(places)
    streams = ((_open(given, opening, how.clip) for given in [given]) for given in videos)
    is_remote = not all(place.local or videos[0].video.opened is not None for place in places)
    coming = LookAhead(streams, OPENS_AHEAD, OPENS_AHEAD, eager=True) if is_remote else map(next, streams)
    work = 0
    for count, (given, (entry, expression, rows, done)) in enumerate(zip(videos, coming, strict=True), 1):
        outcomes.append(entry)
        if expression:
            own = how.fitted(length := len(expression), expression.row_bytes)
            share = length * opening.video_count // plan.TASKS_OF_A_SMALL_JOB
            most = min(max(share, LONG_FRAMES[0]), LONG_FRAMES[1])
            target = max(own.size, len(rows) * most // length)
            found = plan.stretches(entry, expression, rows, done, own, target, given.state)
            work += length
            if len(found) > 1 or (how.is_serial and target < len(rows)):
                later += [Task([stretch]) for stretch in found]
            else:
                yield from found
        if work >= TASK_FRAMES:
            later += plan.tasks_of_videos(videos[count:], count)
            return


def first_tasks(
    videos: Sequence[Unopened], opening: Opening, how: Batching
) -> tuple[list[Task], list[Entry]]:
    """The tasks that a job begins with, and the entries of the videos that were given open."""
    size, outcomes = plan.videos_a_task(len(videos), how), list[Entry]()
    tasks = plan.tasks_of_videos([given for given in videos if given.video.opened is None], size)
    waiting = plan.tasks_of_videos([given for given in videos if given.video.opened is not None], size)
    for task in waiting:  # it grows meanwhile
        stretches = task.stretches or list(opened(task.videos, opening, how, outcomes, waiting))
        tasks += [Task(stretches)] if stretches else []
    return tasks, outcomes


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
        if entry and is_finished and listed.is_file and _is_unchanged(listed.places[0], entry["stamp"]):
            return _Opened(entry | names)
        expression = listed.open(opening.options)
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
    except (*BAD_FILE, OSError) as error:
        if not isinstance(error, BAD_FILE) and getattr(error, "errno", None) not in BAD_NAME:
            raise
        return _Opened(unreadable(names, error))
    entry = entry | names | {"stamp": stamp, "generation": opening.generation, "read": video.how_read}
    return _Opened(entry) if saved_prefix(done) == len(rows) else _Opened(entry, expression, rows, done)


def _is_unchanged(place: Place, stamp: list[Any]) -> bool:
    """True if the file has the size and version of then. A remote one is not fetched to find out."""
    if place.local or place.holder is not None:
        return bool(Source.open(place).content.origin == stamp[2])
    return bool(stamp[1]) and list(ranges.stat(place)[1:]) == stamp[:2]


def _rows(expression: Expression, opening: Opening, clip: Clip | None) -> Frames:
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
    kept: Frames = rows[found][sampling.fits(rows[found], clip, edges)]
    return kept if len(kept) else np.array([sampling.nth_start(0, clip, edges)])


def _timeline(expression: Expression) -> timeline.Timeline:
    video = expression.origin.video
    if isinstance(expression, Read):
        return video.clock
    if not (np.diff(times := times_of(expression, range(len(expression)))) > 0).all():
        raise ValueError(f"{video.name}: fps needs frames whose times rise")
    return video.clock._replace(times=times, duration=times[-1] - times[0] + 1 / video.fps)
