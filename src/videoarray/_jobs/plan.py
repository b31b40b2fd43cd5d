"""Cut a job into tasks. A job is a list of videos, each of which is an expression and some of its rows.

Tasks never depend on the number of workers: batches would differ, and a model's rounding with them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from videoarray._expressions.batching import Batching
from videoarray._expressions.columns import compact, values_at
from videoarray._expressions.nodes.arrays import ArrayOrigin
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.operands import RowOperand
from videoarray._expressions.parts import ROWS_A_NEIGHBOUR, Subexpression, task_edges
from videoarray._expressions.traversal import distinct, needed_rows
from videoarray._jobs.carry import State
from videoarray._model.entries import PacketChecksums, SavedRanges, VideoEntry
from videoarray._model.index import Ints
from videoarray._planning.sampling import clip_offsets
from videoarray._planning.selecting import Numbers, as_array
from videoarray._video_sets.sources import ListedVideo

TASKS_OF_A_SMALL_JOB = 64
MOST_TASK_ROWS = 1024  # of `map_frames`
FIRST_TASKS = 32  # among which `map_videos` divides its videos, within these two limits
LEAST_TASK_VIDEOS = 8
MOST_TASK_VIDEOS = 128
# With ``warmup``, each task but the first does that many rows twice. So these count a length in warmups.
LEAST_WARMUPS_TO_CUT = 4  # a shorter video is one task
USUAL_WARMUPS_A_TASK = 12
CHUNKS_A_SHARED_EDGE = 8  # of an array, in a task that needs some of the same ones as the next


class RowRange(NamedTuple):
    """Consecutive rows of one video's result, which one task computes."""

    entry: VideoEntry
    part: Subexpression  # as much of the video's expression as they need
    rows: Numbers  # of that expression
    start: int  # the position of the first among all the video's rows in the result
    before: Numbers = range(0)  # the rows of the expression that a new carry must see first
    state: State | None = None  # a saved carry, which has seen some or all of those

    @property
    def lead(self) -> Numbers:
        """Those of the rows `before` that its carry has yet to see."""
        unseen = self.start - self.state.stop if self.state else len(self.before)
        return self.before[len(self.before) - unseen :]

    def after(self, count: int, batching: Batching) -> "RowRange":
        """What is left once `count` rows are done."""
        seen = compact(np.concatenate([as_array(self.before), as_array(self.rows[:count])]))
        return self._replace(rows=self.rows[count:], start=self.start + count, before=batching.lead(seen))


class OpenedHere:
    """A video that this process has opened already. It pickles as empty, so a worker opens it again."""

    def __init__(self, expression: Expression | None = None) -> None:
        self.expression = expression

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenedHere, ()


class Unopened(NamedTuple):
    """A video of `map_videos` that has yet to be planned, and what the store has of it."""

    video: ListedVideo
    entry: VideoEntry | None = None  # of the version that has saved rows
    saved: SavedRanges = ()
    checksums: PacketChecksums = ()  # of the packets that those rows came from
    state: State | None = None  # with which its carry begins
    opened_here: OpenedHere | None = None  # if it was opened to learn the job's format


@dataclass(frozen=True, eq=False)
class Task:
    """The work of one task: ranges of rows to compute, and videos to open."""

    row_ranges: Sequence[RowRange] = ()
    videos: Sequence[Unopened] = ()
    number: int = 0
    is_trial: bool = False  # it tries `func` on one batch or one short video, and hands the rest back


def missing_ranges(
    entry: VideoEntry,
    expression: Expression,
    rows: Numbers,
    saved: SavedRanges,
    batching: Batching,
    task_size: int,
    state: State | None,
) -> list[RowRange]:
    """Those of a video's `rows` that are not `saved`, in ranges of about `task_size` rows.

    Pieces end where batches do, so a resumed job has the batches of one that was never stopped.
    """
    is_missing = np.ones(len(rows), bool)
    for start, stop in saved:
        is_missing[start:stop] = False
    if not is_missing.any():
        return []
    if batching.is_serial:  # the carry cannot skip rows
        is_missing[is_missing.argmax() :] = True
    edges_of_gaps = np.flatnonzero(np.diff(is_missing)) + 1
    edges = np.union1d(edges_of_tasks(expression, rows, batching, task_size), edges_of_gaps)
    return [
        range_of_rows(entry, expression, rows, range(start, stop), batching, state)
        for start, stop in pairwise(edges.tolist())
        if is_missing[start]
    ]


def range_of_rows(
    entry: VideoEntry,
    expression: Expression,
    rows: Numbers,
    positions: range,
    batching: Batching,
    state: State | None,
) -> RowRange:
    """The `RowRange` that computes a video's `rows` at these `positions`."""
    start, stop = positions.start, positions.stop
    before = batching.lead(rows[:start])
    needed = batching.needed(as_array(rows[start - len(before) : stop]))
    return RowRange(entry, Subexpression(expression, needed), rows[start:stop], start, before, state)


def edges_of_tasks(expression: Expression, rows: Numbers, batching: Batching, task_size: int) -> Ints:
    """Where among its `rows` the tasks of a video begin if none are saved, and last the number of rows."""
    if task_size >= len(rows) or batching.is_serial:
        starts = np.array([0])
    elif batching.warmup:
        starts = _even_edges(expression, rows, batching.size, batching.warmup, task_size)
    else:
        starts = _edges_at_keyframes(expression, rows, batching, task_size)
    edges = np.union1d([0, len(rows)], starts)
    for array in distinct(expression):
        if isinstance(array, RowOperand) and (array.is_lazy or isinstance(array, ArrayOrigin)):
            edges = _edges_that_spare_chunks(array, expression, rows, batching, edges)
    return edges


def _edges_that_spare_chunks(
    array: RowOperand, expression: Expression, rows: Numbers, batching: Batching, edges: Ints
) -> Ints:
    """Those of the `edges` of tasks at which few chunks of an array are read or computed twice.

    An edge stays if no chunk is needed on both sides of it, or else if the task before it has many chunks.
    """

    def chunks_of(position: int) -> Ints:
        """The numbers of the chunks that go into one of the `rows`."""
        wanted = batching.needed(as_array(rows[position : position + 1]))
        _, array_rows = needed_rows([(expression, wanted)])[array.token]
        return array.keyframes.searchsorted(as_array(array_rows), "right")

    if len(edges) <= 2:
        return edges
    kept = [0]
    first_chunks = chunks_of(0)
    for edge in edges[1:-1].tolist():
        chunks = chunks_of(edge)
        shares_chunk = np.isin(chunks, chunks_of(edge - 1)).any()
        chunk_count = np.abs(chunks[:1] - first_chunks[:1]).sum()
        if not shares_chunk or chunk_count >= CHUNKS_A_SHARED_EDGE:
            kept.append(edge)
            first_chunks = chunks
    return np.array([*kept, len(rows)])


def _even_edges(expression: Expression, rows: Numbers, batch_size: int, warmup: int, task_size: int) -> Ints:
    """Where tasks with a warmup begin. The function's work outweighs decoding, so they are of equal length.

    Their number is a power of two, and each begins where a batch does.
    """
    if len(rows) < LEAST_WARMUPS_TO_CUT * warmup:
        return np.array([0])
    frames = as_array(values_at(expression.frames, rows))
    gop_numbers = expression.origin.keyframes.searchsorted(frames, "right")
    gop_count = int(np.count_nonzero(np.diff(gop_numbers))) + 1
    most_tasks = min(gop_count, len(rows) // max(task_size, USUAL_WARMUPS_A_TASK * warmup))
    task_count = 2 ** int(math.log2(max(2, most_tasks)))
    starts: Ints = np.arange(task_count) * len(rows) // task_count
    return starts // batch_size * batch_size


def _edges_at_keyframes(expression: Expression, rows: Numbers, batching: Batching, task_size: int) -> Ints:
    """Where tasks begin so that each decodes whole GOPs."""
    frames = as_array(values_at(expression.frames, rows))
    frames_a_row = (np.ptp(frames) + 1) / len(rows)
    if batching.clip and frames_a_row <= math.prod(batching.clip):
        # Clips reach into the next task, so two tasks decode those frames. Longer tasks dilute that.
        reach_frames = int(clip_offsets(batching.clip)[-1])
        least_rows = math.ceil(ROWS_A_NEIGHBOUR * reach_frames / frames_a_row)
        return task_edges(expression, rows, max(task_size, least_rows))
    edges = task_edges(expression, rows, task_size)
    if frames_a_row > 1 and not any(batching.overlap):
        # The GOPs of a sparse selection hold few rows each, so each edge moves on to where a batch ends.
        edges = np.minimum(-(-edges // batching.size) * batching.size, len(rows))
    return edges


def task_rows(row_count: int, batching: Batching) -> int:
    """About how many rows go into a task, if `map_frames` has `row_count` to do."""
    most_rows = MOST_TASK_ROWS
    if batching.clip:
        clip_length, _ = batching.clip
        most_rows //= clip_length
    return max(batching.size, min(most_rows, row_count // TASKS_OF_A_SMALL_JOB))


def tasks_of_frames(
    entry: VideoEntry,
    expression: Expression,
    rows: Numbers,
    saved: SavedRanges,
    batching: Batching,
    state: State | None,
) -> list[Task]:
    """The tasks of `map_frames`, each of which computes one range of the rows that are not `saved`."""
    task_size = task_rows(len(rows), batching)
    row_ranges = missing_ranges(entry, expression, rows, saved, batching, task_size, state)
    return [Task([row_range]) for row_range in row_ranges]


def videos_a_task(video_count: int, batching: Batching) -> int:
    """How many videos one task opens. Several can fill batches together, unless there is a carry."""
    least_videos = 1 if batching.carries else LEAST_TASK_VIDEOS
    return min(max(video_count // FIRST_TASKS, least_videos), MOST_TASK_VIDEOS)


def tasks_of_videos(videos: Sequence[Unopened], videos_a_task: int) -> list[Task]:
    """Tasks that open the videos, so many each."""
    starts = range(0, len(videos), videos_a_task)
    return [Task(videos=videos[start : start + videos_a_task]) for start in starts]


def trial_and_rest(task: Task) -> list[Task]:
    """The same work, in tasks of which the first ends as soon as `func` has been tried."""
    trial = Task(task.row_ranges[:1], task.videos[:1], is_trial=True)
    rest = Task(task.row_ranges[1:], task.videos[1:])
    return [trial, rest] if rest.row_ranges or rest.videos else [trial]
