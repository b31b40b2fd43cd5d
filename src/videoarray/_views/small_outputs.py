"""Plan the arrays that are small beside their frames, such as a mean of each frame or over time.

One step takes a range of a video's frames through all such arrays at once. Other tasks then put each block
together from the steps' results, or merge the partial results of a fold.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import Task, TaskRef

from videoarray._expressions.columns import compact, token_of_rows
from videoarray._expressions.nodes.window import windows_in
from videoarray._expressions.parts import earliest_frames, least_task_frames, least_task_rows
from videoarray._expressions.targets import Fold, Target
from videoarray._expressions.traversal import has_streamed_node
from videoarray._model.identity import token_of
from videoarray._model.index import Ints
from videoarray._planning.runs import split
from videoarray._planning.selecting import as_array
from videoarray._views import tasks
from videoarray._views.steps import ArrayRequest, BlockRequest, Step, StepBlock, passes_before
from videoarray._views.tasks import BlockLayout, BlockPart, Tasks

LEAST_SIZE_RATIO = 16  # of a frame to a row of a small output
MOST_TASK_BYTES = 2**26  # of the rows that a small output has for one GOP
LONGEST_SERIAL_GOP = 1024  # in a longer one, a function of the user's is worth running on chunks side by side
LARGE_FOLD_ELEMENTS = 2**17  # merging a partial result of this size costs as much as some frames do
LEAST_FOLD_FRAMES = 128  # in a step of such a fold
MERGES_IN_TURN = 32  # merging in turn holds the fewest partial results, but a cluster needs several such rows


def is_small(target: Target) -> bool:
    """True if a task can go through a whole GOP for this target, and keep all of its result in memory."""
    if target.fold:
        return True
    expression = target.expression
    video = expression.origin
    if len(expression) == 1 or LEAST_SIZE_RATIO * expression.row_bytes > video.row_bytes:
        return False
    if video.longest_gop > LONGEST_SERIAL_GOP and windows_in(expression):
        return False
    task_rows = video.longest_gop
    if has_streamed_node(expression):
        task_rows = max(task_rows, least_task_rows(expression, range(len(expression))))
    return min(task_rows, len(expression)) * expression.row_bytes <= MOST_TASK_BYTES


class _StepResult(NamedTuple):
    """One of the results of a step."""

    step: Step
    number: int


@dataclass(frozen=True, eq=False)
class _Placement:
    """Which steps compute the rows of one array. They do so in the order of the rows' frames."""

    array: ArrayRequest
    rows: Ints  # rising
    ranks: Ints  # for each row, its position in the order of frames
    edges: Ints  # where that order is cut into results
    results: list[_StepResult]


def plan_small_outputs(arrays: Sequence[ArrayRequest], *, whole_gops: bool) -> tuple[list[Step], Tasks]:
    """The steps that compute these arrays, and the tasks that make blocks of their results.

    A step goes through `whole_gops`, or else through one chunk of the video, which large outputs need too.
    """
    by_video: dict[tuple[int, str], list[ArrayRequest]] = defaultdict(list)
    for array in arrays:
        by_video[passes_before(array.operands), array.video_token].append(array)

    steps: list[Step] = []
    block_tasks: Tasks = {}
    for same_video in by_video.values():
        cuts = _cuts(same_video, whole_gops)
        steps_by_range: dict[int, Step] = defaultdict(lambda: Step([], {}, streams_gops=whole_gops))
        placements = [_place(array, cuts, steps_by_range) for array in same_video]
        for placement in placements:  # only now have the steps all their outputs, and so their keys
            block_tasks |= _block_tasks(placement)
        steps += steps_by_range.values()
    return steps, block_tasks


def _cuts(arrays: Sequence[ArrayRequest], whole_gops: bool) -> Ints:
    """The frames at which one step ends and the next begins, for arrays of the same video."""
    video = arrays[0].target.expression.origin
    if whole_gops:
        cuts = video.safe_boundaries
        least_frames = max(_least_frames(array.target) for array in arrays)
        if least_frames:  # keep only the first cut in each range of so many frames
            _, firsts = np.unique(cuts // least_frames, return_index=True)
            cuts = cuts[firsts]
    else:
        cuts = video.chunk_boundaries
    return cuts[cuts > 0]


def _least_frames(target: Target) -> int:
    """How many frames a step should have, so that their neighbours and its merging add little to its work."""
    least_frames = least_task_frames(target.expression)
    if target.fold and math.prod(target.shape) >= LARGE_FOLD_ELEMENTS:
        return max(least_frames, LEAST_FOLD_FRAMES)
    return least_frames


def _place(array: ArrayRequest, cuts: Ints, steps_by_range: dict[int, Step]) -> _Placement:
    """Add each row of an array to the outputs of the step in whose range of frames its reading begins.

    The ranges lie between the `cuts`, and are numbered from 0.
    """
    rows = as_array(array.rows)
    frames = as_array(earliest_frames(array.target.expression, rows))
    by_frame = np.argsort(frames, kind="stable")
    sorted_frames = frames[by_frame]
    edges = split(sorted_frames, cuts)
    results = []
    for start, stop in pairwise(edges.tolist()):
        step = steps_by_range[int(cuts.searchsorted(sorted_frames[start], "right"))]
        results.append(_StepResult(step, len(step.outputs)))
        step.outputs.append((array.target, compact(rows[by_frame[start:stop]])))
        step.operands |= array.operands
    return _Placement(array, rows, np.argsort(by_frame), edges, results)


def _block_tasks(placement: _Placement) -> Tasks:
    """The tasks that make the blocks of one array from the results of steps."""
    array = placement.array
    if array.target.fold:
        (block,) = array.blocks
        partials = [_PartialKey(result.step.key, result.number) for result in placement.results]
        return _merge_tasks(block.key, array.target.fold, partials)
    block_tasks: Tasks = {}
    for block in array.blocks:
        steps, parts = _parts_of(block, placement)
        if _gives_just(steps[0], block):  # so the step's own task can give the block
            steps[0].block = StepBlock(block.key, BlockLayout(block.target.time_axis))
        else:
            layout = BlockLayout(block.target.time_axis, tuple(parts))
            step_refs = [TaskRef(step.key) for step in steps]
            block_tasks[block.key] = Task(block.key, tasks.assemble_block, layout, *step_refs)
    return block_tasks


def _parts_of(block: BlockRequest, placement: _Placement) -> tuple[list[Step], list[BlockPart]]:
    """The steps that compute rows of a block, and for each, which rows of its result go where."""
    start = placement.rows.searchsorted(block.rows.start)
    ranks = placement.ranks[start : start + len(block.rows)]
    result_of_row = placement.edges.searchsorted(ranks, "right") - 1
    steps, parts = [], []
    for position in np.unique(result_of_row).tolist():
        result = placement.results[position]
        block_rows = np.flatnonzero(result_of_row == position)
        steps.append(result.step)
        parts.append(BlockPart(result.number, ranks[block_rows] - placement.edges[position], block_rows))
    return steps, parts


def _gives_just(step: Step, block: BlockRequest) -> bool:
    """True if a step that computes rows of a block computes all of them, in order, and nothing else."""
    if len(step.outputs) > 1:
        return False
    _, rows = step.outputs[0]
    return bool(token_of_rows(rows) == block.rows)


class _PartialKey(NamedTuple):
    """Where a partial result is: under a `key`, and if that is a step's, as which of its results."""

    key: Any
    result_number: int | None


def _merge_tasks(key: tuple[Any, ...], fold: Fold, partials: list[_PartialKey]) -> Tasks:
    """Tasks that merge partial results in pairs, in a fixed order, and give the fold's result as `key`."""
    merge_tasks: Tasks = {}
    array_name = key[0].rpartition("-")[0]  # without its token

    def merged_in_turn(some_partials: list[_PartialKey]) -> _PartialKey:
        total, *others = some_partials
        for other in others:
            name = f"merge_{array_name}-{token_of(tuple(total), tuple(other))}"
            numbers = (total.result_number, other.result_number)
            merge_tasks[name] = Task(
                name, tasks.merge, fold.reduction, numbers, TaskRef(total.key), TaskRef(other.key)
            )
            total = _PartialKey(name, None)
        return total

    while len(partials) > 1:
        starts = range(0, len(partials), MERGES_IN_TURN)
        partials = [merged_in_turn(partials[start : start + MERGES_IN_TURN]) for start in starts]
    (total,) = partials
    merge_tasks[key] = Task(key, tasks.finish_fold, fold, (total.result_number,), TaskRef(total.key))
    return merge_tasks
