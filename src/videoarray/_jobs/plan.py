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
from videoarray._expressions.nodes import Expression, at, compact
from videoarray._expressions.parts import ROWS_A_NEIGHBOUR, Subexpression, task_edges
from videoarray._jobs.carry import State
from videoarray._model.index import Ints
from videoarray._model.pieces import Entry
from videoarray._planning.sampling import clip_offsets
from videoarray._planning.selecting import Numbers, as_array
from videoarray._video_sets.sources import Listed

TASKS_OF_A_SMALL_JOB = 64
MOST_TASK_ROWS = 1024  # of `map_frames`
FIRST_TASKS, TASK_VIDEOS = 32, (8, 128)
WARMUPS_A_TASK = 4, 12  # the fewest in a video that is cut at all, and the usual number in a task

Done = Sequence[tuple[int, int]]  # stretches of a video's rows that are saved


class RowRange(NamedTuple):
    """Some `rows` of an expression, which are its video's rows in the result from `start` on.

    A new carry must first see the rows `before`. One that is loaded from `state` needs only those after that.
    """

    entry: Entry
    part: Subexpression
    rows: Numbers
    start: int
    before: Numbers = range(0)
    state: State | None = None

    @property
    def lead(self) -> Numbers:
        """Those of the rows `before` that its carry has yet to see."""
        unseen = self.start - self.state.stop if self.state else len(self.before)
        return self.before[len(self.before) - unseen :]

    def after(self, count: int, how: Batching) -> "RowRange":
        """What is left once `count` rows are done."""
        seen = compact(np.concatenate([as_array(self.before), as_array(self.rows[:count])]))
        return self._replace(rows=self.rows[count:], start=self.start + count, before=how.lead(seen))


class Unopened(NamedTuple):
    """A video of `map_videos` that has yet to be planned, and what the store has of it."""

    video: Listed
    entry: Entry | None = None
    done: Done = ()
    checksums: Sequence[Any] = ()
    state: State | None = None


@dataclass(frozen=True, eq=False)
class Task:
    """The work of one task: stretches to do, and videos to open."""

    stretches: Sequence[RowRange] = ()
    videos: Sequence[Unopened] = ()
    number: int = 0
    is_trial: bool = False  # it tries `func` on one batch or one short video, and hands the rest back


def stretches(
    entry: Entry,
    expression: Expression,
    rows: Numbers,
    done: Done,
    how: Batching,
    target: int,
    state: State | None,
) -> list[RowRange]:
    """The rows that are not `done`, in stretches that each have about `target` rows.

    Pieces end where batches do, so a resumed job has the batches of one that was never stopped.
    """
    missing = np.ones(len(rows), bool)
    for start, stop in done:
        missing[start:stop] = False
    if not missing.any():
        return []
    if how.is_serial:
        missing[missing.argmax() :] = True
    cuts = np.union1d(
        edges_of_tasks(expression, rows, how, target), np.flatnonzero(np.diff(missing)) + 1
    ).tolist()
    found = []
    for start, stop in pairwise(cuts):
        if missing[start]:
            before = how.lead(rows[:start])
            part = Subexpression(expression, how.needed(as_array(rows[start - len(before) : stop])))
            found.append(RowRange(entry, part, rows[start:stop], start, before, state))
    return found


def edges_of_tasks(expression: Expression, rows: Numbers, how: Batching, target: int) -> Ints:
    """Where the tasks of a video begin if none of its rows are done, and then its length."""
    is_one_task = target >= len(rows) or how.is_serial
    return np.union1d([0, len(rows)], [0] if is_one_task else _edges(expression, rows, how, target))


def _edges(expression: Expression, rows: Numbers, how: Batching, target: int) -> Ints:
    """Where tasks begin: at keyframes, unless the function's own work is what they must share evenly."""
    frames = as_array(at(expression.frames, rows))
    if how.warmup:
        gops = np.count_nonzero(
            np.diff(expression.origin.reader.safe_keyframes.searchsorted(frames, "right"))
        )
        count = max(2, min(int(gops) + 1, len(rows) // max(target, WARMUPS_A_TASK[1] * how.warmup)))
        count = 2 ** int(math.log2(count)) if len(rows) >= WARMUPS_A_TASK[0] * how.warmup else 1
        even: Ints = np.arange(count) * len(rows) // count // how.size * how.size
        return even
    span, stride = int(clip_offsets(how.clip)[-1]), (np.ptp(frames) + 1) / len(rows)
    if how.clip and stride <= math.prod(how.clip):  # frames at the end of a task are decoded by two
        return task_edges(expression, rows, max(target, math.ceil(ROWS_A_NEIGHBOUR * span / stride)))
    edges = task_edges(expression, rows, target)
    if stride > 1 and not any(how.overlap):
        # The GOPs of a sparse selection hold few rows each, so it is cut where batches end.
        edges = np.minimum(-(-edges // how.size) * how.size, len(rows))
    return edges


def task_rows(count: int, how: Batching) -> int:
    """About how many of the `count` rows of `map_frames` go into a task."""
    most = MOST_TASK_ROWS // how.clip[0] if how.clip else MOST_TASK_ROWS
    return max(how.size, min(most, count // TASKS_OF_A_SMALL_JOB))


def tasks_of_frames(
    entry: Entry, expression: Expression, rows: Numbers, done: Done, how: Batching, state: State | None
) -> list[Task]:
    target = task_rows(len(rows), how)
    return [Task([stretch]) for stretch in stretches(entry, expression, rows, done, how, target, state)]


def videos_a_task(count: int, how: Batching) -> int:
    """Short videos share a task so that they can share batches, which those with a carry never do."""
    return min(max(count // FIRST_TASKS, 1 if how.carries else TASK_VIDEOS[0]), TASK_VIDEOS[1])


def tasks_of_videos(videos: Sequence[Unopened], size: int) -> list[Task]:
    return [Task(videos=videos[start : start + size]) for start in range(0, len(videos), size)]


def trial_and_rest(task: Task) -> list[Task]:
    """The same work, in tasks of which the first ends as soon as `func` has been tried."""
    trial = Task(task.stretches[:1], task.videos[:1], is_trial=True)
    rest = Task(task.stretches[1:], task.videos[1:])
    return [trial, rest] if rest.stretches or rest.videos else [trial]


def merged_ranges(done: Done) -> Done:
    """The same rows, in as few stretches as can be."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(done):
        if merged and start <= merged[-1][1]:
            start, stop = merged[-1][0], max(stop, merged.pop()[1])
        merged.append((start, stop))
    return merged


def saved_prefix(done: Done) -> int:
    """How many rows are done from the first on, with no gap."""
    merged = merged_ranges(done)
    return merged[0][1] if merged and merged[0][0] == 0 else 0
