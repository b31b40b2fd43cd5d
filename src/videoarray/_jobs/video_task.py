"""One task of `map_videos`: open some videos, and stream the short ones through the function together.

The frames of a long video, and the videos that a task has no time for, go back to the client as new tasks.
"""

import errno
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._io.place import Place
from videoarray._io.remote import ranges
from videoarray._io.retries import PERMANENT
from videoarray._io.source import Source
from videoarray._jobs.calls import Code, Model, presence_of
from videoarray._jobs.task import Job, Worker
from videoarray._model import identity, timeline
from videoarray._model.errors import VideoError
from videoarray._model.index import Floats, Ints
from videoarray._model.options import Options
from videoarray._model.pieces import Piece
from videoarray._model.status import GOOD
from videoarray._model.wording import error_text, frame_ranges, printable
from videoarray._planning.runs import split
from videoarray._reading import packet_checksums, policy
from videoarray._reading.iteration import read_runs
from videoarray._reading.opened_video import Video
from videoarray._reading.reader_spec import ReaderSpec
from videoarray._runtime.buffers import BUFFERS
from videoarray._runtime.look_ahead import LookAhead
from videoarray._runtime.threads import share

Entry = dict[str, Any]  # what a store records of one version of one video: see docs/formats.md

TASK_FRAMES = 4096  # a task opens no more videos once they add up to this
LONG_FRAMES = 256, 2048  # a longer video is split: the first in a job of few videos, the second of many
TASKS_OF_A_SMALL_JOB = 64
OPENS_AHEAD = 8  # of remote videos
BAD_FILE = (VideoError, ValueError, *PERMANENT)  # any other OSError is the network's or the disk's
BAD_NAME = (errno.ELOOP, errno.ENAMETOOLONG)


class Clip(NamedTuple):
    """A video that has yet to be opened, and what the store has of it."""

    key: str
    place: Place
    entry: Entry | None = None
    done: tuple[tuple[int, int], ...] = ()  # stretches of its rows
    evidence: tuple[Any, ...] = ()


class Part(NamedTuple):
    """Some rows of an opened video, from its row `start` on."""

    entry: Entry
    name: str
    excerpt: ReaderSpec
    start: int
    frames: Ints
    times: Floats


class Outcome(NamedTuple):
    """What a video turned out to be, or why it cannot be read."""

    key: str
    entry: Entry | None
    error: str = ""


@dataclass(frozen=True, eq=False)
class Bundle:
    """The work of one task."""

    options: Options
    fps: float | None
    generation: int  # counts the calls on one store
    video_count: int  # in the whole job
    clips: list[Clip] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    number: int = 0


@dataclass
class _Fed:
    """A part, and which of the task's rows came from it."""

    part: Part
    first: int
    count: int = 0


class _Row(NamedTuple):
    """One frame on its way into a batch."""

    part: Part
    at: int
    key: int
    status: int
    pixels: NDArray[Any]


def run_videos(job: Job, code: Code, bundle: Bundle) -> list[Any]:
    """The task's number and count of rows, and then its pieces, `Outcome`s and new `Bundle`s."""
    presence = presence_of(job.call_id, job.client_id)
    results: list[Any] = []
    fed: list[_Fed] = []
    with presence.working():
        worker = Worker(job, presence, bundle.number, 0, lambda piece: _notes(piece, fed, results))
        rows = _rows(job, _parts(job, bundle, results), fed, results)
        try:
            # Frames of another size or type begin a new batch.
            for _, alike in groupby(rows, lambda row: (row.pixels.shape, row.pixels.dtype)):
                while some := list(islice(alike, job.batching.size)):
                    if not (model := presence.model(code)):
                        return [(bundle.number, worker.done)]
                    _run(worker, model, some)
        finally:
            worker.flush()
    return [(bundle.number, worker.done), *worker.pieces, *results]


def _run(worker: Worker, model: Model, rows: list[_Row]) -> None:
    batch = BUFFERS.empty((len(rows), *rows[0].pixels.shape), rows[0].pixels.dtype)
    np.stack([row.pixels for row in rows], out=batch)
    frames, names = [row.part.frames[row.at] for row in rows], [row.part.name for row in rows]
    labels = {"frames": np.array(frames), "source": np.array(names, object)}
    labels["times"] = np.array([row.part.times[row.at] for row in rows])
    keys, status = np.array([row.key for row in rows]), [row.status for row in rows]
    rows.clear()

    def where() -> str:
        by_file = groupby(zip(names, frames, strict=True), lambda pair: pair[0])
        return "; ".join(
            f"{printable(name)}, {frame_ranges(frame for _, frame in pairs)}" for name, pairs in by_file
        )

    worker.run(model, batch, labels, keys, status, where)


def _parts(job: Job, bundle: Bundle, results: list[Any]) -> Iterator[Part]:
    yield from bundle.parts
    streams = ((_opened(clip, bundle) for clip in [clip]) for clip in bundle.clips)
    is_remote = not all(clip.place.local for clip in bundle.clips)
    opened = LookAhead(streams, OPENS_AHEAD, OPENS_AHEAD, eager=True) if is_remote else map(next, streams)
    work = 0
    for count, (outcome, video, missing) in enumerate(opened, 1):
        results.append(outcome)
        if video and outcome.entry:
            share_of_job = len(video) * bundle.video_count // TASKS_OF_A_SMALL_JOB
            most = min(max(share_of_job, LONG_FRAMES[0]), LONG_FRAMES[1])
            parts = _cut(
                video, outcome.entry, missing, _frames_of(video, bundle.fps), most, job.batching.size
            )
            work += len(video)
            if len(parts) > 1:
                results += [replace(bundle, clips=[], parts=[part]) for part in parts]
            else:
                yield from parts
        if work >= TASK_FRAMES:
            results += [
                replace(bundle, clips=bundle.clips[at : at + count])
                for at in range(count, len(bundle.clips), count)
            ]
            return


def _opened(clip: Clip, bundle: Bundle) -> tuple[Outcome, Video | None, NDArray[np.bool_]]:
    """The video, unless it is unreadable or done, and which of its rows are missing."""
    entry, missing = clip.entry, np.ones(clip.entry["rows"] if clip.entry else 0, bool)
    for start, stop in clip.done:
        missing[start:stop] = False
    try:
        if entry and not missing.any() and _is_unchanged(clip.place, entry["stamp"]):
            return Outcome(clip.key, entry), None, missing
        video = Video([clip.place], bundle.options, in_bulk=True)
        own, frames = video.contents[0], _frames_of(video, bundle.fps)
        content = identity.digest_of(
            identity.frames_id(video.content_hash, video.indexes, video.options.pixels), video.times.tobytes()
        )
        if not (
            entry and entry["content"] == content and packet_checksums.match(video.reader, clip.evidence)
        ):
            id = identity.digest_of(content, own.origin, clip.key)[:20]
            entry = {"id": id, "content": content, "rows": len(frames), "cut_short": video.cut_short}
            missing = np.ones(len(frames), bool)
    except (*BAD_FILE, OSError) as error:
        if not isinstance(error, BAD_FILE) and getattr(error, "errno", None) not in BAD_NAME:
            raise
        return Outcome(clip.key, None, error_text(error)), None, missing
    entry = entry | {
        "key": clip.key,
        "stamp": [own.size, own.version, own.origin],
        "generation": bundle.generation,
    }
    return Outcome(clip.key, entry), video if missing.any() else None, missing


def _is_unchanged(place: Place, stamp: list[Any]) -> bool:
    """True if the file has the size and version of then. A remote one is not fetched to find out."""
    if place.local or place.holder is not None:
        return bool(Source.open(place).content.origin == stamp[2])
    return bool(stamp[1]) and list(ranges.stat(place)[1:]) == stamp[:2]


def _frames_of(video: Video, fps: float | None) -> Ints:
    if fps is None:
        return np.arange(len(video))
    frames, found = timeline.frames_at(
        video.clock, np.arange(math.ceil(video.info.duration_seconds * fps)) / fps + video.times[0]
    )
    return frames[found]


def _cut(
    video: Video, entry: Entry, missing: NDArray[np.bool_], frames: Ints, most: int, size: int
) -> list[Part]:
    """The missing rows, in parts of whole GOPs that each cover about `most` frames."""
    edges = np.array([0, len(frames)])
    if len(video) > most:
        edges = split(frames, video.reader.safe_keyframes, max(size, len(frames) * most // len(video)))
        edges = np.minimum(-(-edges // size) * size, len(frames)) if len(frames) < len(video) else edges
    name, parts = video.places[0].name, []
    for start, stop in pairwise(np.union1d(edges, np.flatnonzero(np.diff(missing)) + 1).tolist()):
        if missing[start]:
            own = frames[start:stop]
            parts.append(
                Part(
                    entry,
                    name,
                    ReaderSpec(video.reader, int(own[0]), int(own[-1])),
                    start,
                    own,
                    video.times[own],
                )
            )
    return parts


def _rows(job: Job, parts: Iterator[Part], fed: list[_Fed], results: list[Any]) -> Iterator[_Row]:
    key = 0
    for part in parts:
        fed.append(record := _Fed(part, key))
        distinct, repeats = np.unique(part.frames, return_counts=True)
        frames = (
            range(distinct[0], distinct[-1] + 1) if distinct[-1] - distinct[0] < len(distinct) else distinct
        )
        counts = iter(repeats.tolist())
        try:
            reader, threads = part.excerpt.reader, share(job.task_count)[1]
            for batch in read_runs(
                reader, [frames], job.batching.size, threads=threads, ahead=False, stacked=False
            ):
                policy.check(reader, batch.damage, frames)
                for number, pixels in zip(batch.frames, batch.pixels, strict=True):
                    for _ in range(next(counts)):
                        key, record.count = key + 1, record.count + 1
                        yield _Row(
                            part, record.count - 1, key - 1, batch.damage.get(number, [GOOD])[0], pixels
                        )
        except BAD_FILE as error:
            results.append(Outcome(part.entry["key"], None, error_text(error)))


def _notes(piece: Piece, fed: list[_Fed], results: list[Any]) -> list[Entry]:
    """Which rows of which videos a piece holds."""
    notes = []
    for part, first, count in ((record.part, record.first, record.count) for record in fed):
        start = max(first, piece.start) - first
        stop = min(first + count, piece.stop) - first
        if start < stop:
            try:
                proof = packet_checksums.checksums_of(part.excerpt.reader, np.unique(part.frames[start:stop]))
            except BAD_FILE as error:
                results.append(Outcome(part.entry["key"], None, error_text(error)))
                continue
            where = {
                "start": part.start + start,
                "stop": part.start + stop,
                "at": first + start - piece.start,
            }
            notes.append(part.entry | where | {"evidence": proof})
    return notes
