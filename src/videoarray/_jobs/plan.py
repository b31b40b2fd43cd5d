"""Cut a job into tasks. A job is a list of videos, each of which is an expression and some of its rows.

`map_frames` has its video open already. Those of `map_videos` are opened by tasks, which do the short ones
at once, and hand the long ones, and those that they have no time for, back to the client as new tasks.

Tasks never depend on the number of workers: batches would differ, and a model's rounding with them.
"""

import errno
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from videoarray._expressions.batching import Batching
from videoarray._expressions.nodes import Expression, Read, at
from videoarray._expressions.parts import Part, task_edges
from videoarray._io.place import Place
from videoarray._io.remote import ranges
from videoarray._io.retries import PERMANENT
from videoarray._io.source import Source
from videoarray._model import timeline
from videoarray._model.errors import VideoError
from videoarray._model.identity import Identity, digest_of, frames_id
from videoarray._model.options import Options
from videoarray._model.pieces import Entry
from videoarray._model.wording import error_text
from videoarray._planning.selecting import Frames, as_array
from videoarray._reading.opened_video import Video
from videoarray._runtime.limits import DEFAULTS, limit
from videoarray._runtime.look_ahead import LookAhead

TASKS_OF_A_SMALL_JOB = 64
MOST_TASK_ROWS = 1024  # of `map_frames`
LONG_FRAMES = 256, 2048  # a longer video is split: the first in a job of few videos, the second of many
FIRST_TASKS, TASK_VIDEOS = 32, (8, 128)
TASK_FRAMES = 4096  # a task opens no more videos once they add up to this
OPENS_AHEAD = 8  # of remote videos
BAD_FILE = (VideoError, ValueError, *PERMANENT)  # any other OSError is the network's or the disk's
BAD_NAME = (errno.ELOOP, errno.ENAMETOOLONG)

Done = Sequence[tuple[int, int]]  # stretches of a video's rows that are saved


class Stretch(NamedTuple):
    """Some `rows` of an expression, which are its video's rows in the result from `start` on."""

    entry: Entry
    part: Part
    rows: Frames
    start: int


class Unopened(NamedTuple):
    """A video that has yet to be opened, and what the store has of it."""

    key: str
    place: Place
    entry: Entry | None = None
    done: Done = ()
    checksums: Sequence[Any] = ()


class Opening(NamedTuple):
    """How the videos of a job are opened."""

    options: Options
    fps: float | None
    generation: int  # counts the calls on one store
    video_count: int


@dataclass(frozen=True, eq=False)
class Task:
    """The work of one task: stretches to do, and videos to open."""

    stretches: Sequence[Stretch] = ()
    videos: Sequence[Unopened] = ()
    number: int = 0


def stretches(
    entry: Entry, expression: Expression, rows: Frames, done: Done, how: Batching, target: int
) -> list[Stretch]:
    """The rows that are not `done`, in stretches of whole GOPs that each have about `target` rows.

    Pieces end where batches do, so a resumed job has the batches of one that was never stopped.
    """
    missing = np.ones(len(rows), bool)
    for start, stop in done:
        missing[start:stop] = False
    if not missing.any():
        return []
    edges = np.array([0, len(rows)])
    if target < len(rows):
        edges = task_edges(expression, rows, target)
        if np.ptp(as_array(at(expression.frames, rows))) >= len(rows) and not any(how.overlap):
            # The GOPs of a sparse selection hold few rows each, so it is cut where batches end.
            edges = np.minimum(-(-edges // how.size) * how.size, len(rows))
    cuts = np.union1d(edges, np.flatnonzero(np.diff(missing)) + 1).tolist()
    return [
        Stretch(entry, Part(expression, how.needed(as_array(rows[start:stop]))), rows[start:stop], start)
        for start, stop in pairwise(cuts)
        if missing[start]
    ]


def tasks_of_frames(
    entry: Entry, expression: Expression, rows: Frames, done: Done, how: Batching
) -> list[Task]:
    target = max(how.size, min(MOST_TASK_ROWS, len(rows) // TASKS_OF_A_SMALL_JOB))
    return [Task([stretch]) for stretch in stretches(entry, expression, rows, done, how, target)]


def tasks_of_videos(videos: Sequence[Unopened], size: int = 0) -> list[Task]:
    size = size or min(max(len(videos) // FIRST_TASKS, TASK_VIDEOS[0]), TASK_VIDEOS[1])
    return [Task(videos=videos[start : start + size]) for start in range(0, len(videos), size)]


def with_first_batch_apart(task: Task, how: Batching) -> list[Task]:
    """The same work, in tasks of which the first ends as soon as `func` has been tried."""
    if not task.stretches:
        return [task]
    (whole,) = task.stretches
    count = len(next(how.spans(as_array(whole.rows)))[0])
    parts = (
        whole._replace(rows=whole.rows[:count]),
        whole._replace(rows=whole.rows[count:], start=whole.start + count),
    )
    return [Task([part]) for part in parts if len(part.rows)]


def opened(
    videos: Sequence[Unopened], opening: Opening, how: Batching, outcomes: list[Entry], later: list[Task]
) -> Iterator[Stretch]:
    """The stretches to do now. Each video's entry goes to `outcomes`, and other work to `later`."""
    _check_settings(videos)
    streams = ((_open(video, opening) for video in [video]) for video in videos)
    is_remote = not all(video.place.local for video in videos)
    work = 0
    for count, (entry, video, done) in enumerate(
        LookAhead(streams, OPENS_AHEAD, OPENS_AHEAD, eager=True) if is_remote else map(next, streams), 1
    ):
        outcomes.append(entry)
        if video:
            expression, rows = Read.of(video), _frames_at(video, opening.fps)
            own = how.fitted(len(expression), expression.row_bytes)
            share = len(video) * opening.video_count // TASKS_OF_A_SMALL_JOB
            most = min(max(share, LONG_FRAMES[0]), LONG_FRAMES[1])
            found = stretches(
                entry, expression, rows, done, own, max(own.size, len(rows) * most // len(video))
            )
            work += len(video)
            if len(found) > 1:
                later += [Task([stretch]) for stretch in found]
            else:
                yield from found
        if work >= TASK_FRAMES:
            later += tasks_of_videos(videos[count:], count)
            return


def _check_settings(videos: Sequence[Unopened]) -> None:
    """Raise now for a bad limit or bad ``storage_options``, which opening would blame on each file."""
    for key in DEFAULTS:
        limit(key)
    for place in {video.place.protocol: video.place for video in videos}.values():
        if place.holder is None and not place.archive:
            place.connect()


def unreadable(entry: Entry, error: Exception) -> Entry:
    return {"key": entry["key"], "name": entry["name"], "error": error_text(error)}


def _open(given: Unopened, opening: Opening) -> tuple[Entry, Video | None, Done]:
    """The video's entry, the video unless it is unreadable or finished, and which of its rows are done."""
    entry, done, names = given.entry, given.done, {"key": given.key, "name": given.place.name}
    try:
        if entry and covers(done, entry["rows"]) and _is_unchanged(given.place, entry["stamp"]):
            return entry | names, None, done
        video = Video([given.place], opening.options, in_bulk=True)
        file, identity = video.contents[0], Identity("", video.content_hash, packet_checksums=given.checksums)
        content = digest_of(
            frames_id(video.content_hash, video.indexes, video.options.pixels), video.times.tobytes()
        )
        if not (entry and entry["content"] == content and video.matches(identity)):
            id = digest_of(content, file.origin, given.key, opening.generation)[:20]
            rows = len(_frames_at(video, opening.fps))
            entry, done = {"id": id, "content": content, "rows": rows, "cut_short": video.cut_short}, ()
    except (*BAD_FILE, OSError) as error:
        if not isinstance(error, BAD_FILE) and getattr(error, "errno", None) not in BAD_NAME:
            raise
        return unreadable(names, error), None, ()
    entry = (
        entry | names | {"stamp": [file.size, file.version, file.origin], "generation": opening.generation}
    )
    return entry, None if covers(done, entry["rows"]) else video, done


def covers(done: Done, rows: int) -> bool:
    end = 0
    for start, stop in sorted(done):
        end = max(end, stop) if start <= end else end
    return end == rows


def _is_unchanged(place: Place, stamp: list[Any]) -> bool:
    """True if the file has the size and version of then. A remote one is not fetched to find out."""
    if place.local or place.holder is not None:
        return bool(Source.open(place).content.origin == stamp[2])
    return bool(stamp[1]) and list(ranges.stat(place)[1:]) == stamp[:2]


def _frames_at(video: Video, fps: float | None) -> Frames:
    if fps is None:
        return range(len(video))
    times = np.arange(math.ceil(video.info.duration_seconds * fps)) / fps + video.times[0]
    frames, found = timeline.frames_at(video.clock, times)
    return frames[found]
