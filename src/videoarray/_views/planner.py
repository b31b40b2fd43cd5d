"""Plan the tasks for all the blocks that one computation asks for, so that each frame is decoded once.

The planner first makes *steps*, each of which is one call of the evaluator, and then a task of each step.

- Where all outputs are small, or are folds over time, one step streams whole GOPs through every expression
  that needs them, and no pixels enter the graph: see `small_outputs.py`.
- A large block is a step of its own. It reads its frames itself, unless other steps need some of them too.
  Then the frames are read in chunks, which those steps share: see `shared_chunks.py`.
- The large blocks of an array with windows or bins come from one stream: see `streamed_blocks.py`.
- A quantile over time is one step, which makes all its passes.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from dask.task_spec import Task, TaskRef

from videoarray._expressions.columns import union, values_at
from videoarray._expressions.nodes.operands import Constant
from videoarray._expressions.parts import Subexpression
from videoarray._expressions.traversal import has_streamed_node, needed_rows
from videoarray._planning.selecting import Numbers
from videoarray._views import streamed_blocks, tasks
from videoarray._views.cancelling import watch_local_schedulers
from videoarray._views.chains import link_tasks
from videoarray._views.shared_chunks import with_shared_chunks
from videoarray._views.small_outputs import is_small, plan_small_outputs
from videoarray._views.steps import ArrayRequest, BlockRequest, Step, operand_inputs, passes_before, step_for
from videoarray._views.tasks import TaskInput, Tasks, TaskSpec

LARGE_CONSTANT_BYTES = 2**14  # a larger one is in the graph once, and not in every task


def plan(blocks: Iterable[BlockRequest], status_keys: Sequence[Any] = ()) -> Tasks:
    """The tasks that give these blocks.

    Each of the `status_keys` gets the worst status of all that they read.
    """
    watch_local_schedulers()
    steps, graph = _plan_steps(_by_array(blocks))
    concurrent_reads = max(1, sum(step.reads_video and not step.previous for step in steps))
    for step in steps:
        graph |= _tasks_of(step, concurrent_reads, keeps_status=bool(status_keys))
    if status_keys:
        graph |= _status_tasks(steps, status_keys)
    return graph


def _by_array(blocks: Iterable[BlockRequest]) -> list[ArrayRequest]:
    by_name: dict[str, list[BlockRequest]] = defaultdict(list)
    for block in sorted(blocks, key=lambda block: (block.key[0], block.rows.start)):
        by_name[block.key[0]].append(block)
    return [ArrayRequest(same_array) for same_array in by_name.values()]


def _plan_steps(arrays: list[ArrayRequest]) -> tuple[list[Step], Tasks]:
    """The steps for all the arrays, and the tasks that put the blocks of the small ones together."""
    steps: list[Step] = []
    block_tasks: Tasks = {}
    streamed: list[ArrayRequest] = []
    may_share_chunks: list[ArrayRequest] = []
    for array in arrays:
        if tasks.needs_all_rows(array.target):
            steps.append(step_for(array.blocks[0]))
        elif not has_streamed_node(array.target.expression):
            may_share_chunks.append(array)
        elif is_small(array.target):
            streamed.append(array)
        else:
            steps += streamed_blocks.streamed_steps(array)

    for group in _groups_that_may_share(may_share_chunks):
        small, large = [], []
        for array in group:
            if is_small(array.target):
                small.append(array)
            else:
                large.append(array)
        if not large:
            streamed += small
            continue
        # The frames are in the graph anyway, so the small outputs are made from the same chunks.
        large_steps = [step_for(block) for array in large for block in array.blocks]
        small_steps, small_tasks = plan_small_outputs(small, whole_gops=False)
        steps += with_shared_chunks(large_steps + small_steps)
        block_tasks |= small_tasks
    streamed_steps, streamed_tasks = plan_small_outputs(streamed, whole_gops=True)
    return steps + streamed_steps, block_tasks | streamed_tasks


def _groups_that_may_share(arrays: list[ArrayRequest]) -> list[list[ArrayRequest]]:
    """Sort the arrays into groups, within which they may share chunks of frames.

    An array that must wait for another would keep their shared chunks in memory until then. So arrays stay
    apart if their operands take a different number of passes. Those that cover most of what is asked of their
    video also stay apart from shorter ones, which are often a background that plain dask subtracts from them.
    """
    frames_of: dict[ArrayRequest, Numbers] = {}
    frames_by_video: dict[str, list[Numbers]] = defaultdict(list)
    for array in arrays:
        frames_of[array] = union([values_at(array.target.expression.frames, array.rows)])
        frames_by_video[array.video_token].append(frames_of[array])
    frame_counts = {token: len(union(frames)) for token, frames in frames_by_video.items()}

    groups: dict[tuple[int, bool], list[ArrayRequest]] = defaultdict(list)
    for array in arrays:
        covers_most = 2 * len(frames_of[array]) > frame_counts[array.video_token]
        groups[passes_before(array.operands), covers_most].append(array)
    return list(groups.values())


def _tasks_of(step: Step, concurrent_reads: int, *, keeps_status: bool) -> Tasks:
    """The task that evaluates a step, those that it alone depends on, and the one that gives its block."""
    inputs, constant_tasks = _inputs_of(step)
    links = link_tasks(step)
    graph = constant_tasks | {link.key: link for link in links}

    first, *others = step.wanted
    precomputed = {task_input.token for task_input in inputs.values()}
    subexpression = Subexpression(first.node, first.rows, *others, precomputed=precomputed)
    folds = tuple(target.fold for target, _ in step.outputs)
    spec = TaskSpec(folds, tuple(inputs.values()), concurrent_reads, step.streams_gops)
    dependencies = [TaskRef(key) for key in inputs] + [TaskRef(link.key) for link in links]

    block = step.block
    if step.rest_of_run:
        handover, handover_tasks = _handover_for(step)
        graph |= handover_tasks
        arguments = (subexpression, spec, step.rest_of_run, handover, *dependencies)
        graph[step.key] = Task(step.key, streamed_blocks.run, *arguments)
    elif (
        block and not step.has_next and not keeps_status
    ):  # nothing else needs the step, so one task does both
        graph[block.key] = Task(
            block.key, tasks.run_for_block, subexpression, spec, block.layout, *dependencies
        )
        return graph
    else:
        graph[step.key] = Task(step.key, tasks.run, subexpression, spec, *dependencies)
    if block:
        graph[block.key] = Task(block.key, tasks.assemble_block, block.layout, TaskRef(step.key))
    return graph


def _handover_for(step: Step) -> tuple[Any, Tasks]:
    """The argument by which a step's task gets the stream of the one before, and the task that gives that."""
    if not step.previous:
        return streamed_blocks.Handover(), {}
    key = f"handover_{step.key}"
    return TaskRef(key), {key: Task(key, streamed_blocks.handover_of, TaskRef(step.previous.key))}


def _inputs_of(step: Step) -> tuple[dict[Any, TaskInput], Tasks]:
    """By key, what a step gets from other tasks: chunks, blocks of dask operands, and large constants.

    The tasks that give those constants come second.
    """
    inputs = dict(sorted(step.chunks.items(), key=_first_row))
    chunk_tokens = {chunk.token for chunk in inputs.values()}
    needed = needed_rows(step.wanted, stop_at=lambda node: node.token in chunk_tokens)
    inputs.update(operand_inputs(needed, step.operands))

    constant_tasks: Tasks = {}
    for token, (node, _) in needed.items():
        if (
            isinstance(node, Constant)
            and token not in step.operands
            and node.values.nbytes > LARGE_CONSTANT_BYTES
        ):
            key = f"array-{token}"
            inputs[key] = TaskInput(token, None)
            constant_tasks[key] = Task(key, np.asanyarray, node.values)
    return inputs, constant_tasks


def _first_row(key_and_chunk: tuple[Any, TaskInput]) -> int:
    _, chunk = key_and_chunk
    assert chunk.rows is not None
    return int(chunk.rows[0])


def _status_tasks(steps: list[Step], status_keys: Sequence[Any]) -> Tasks:
    """Tasks that give the worst status of all the steps under each of the `status_keys`.

    Each step's status is taken at once by a task of its own, so that no result waits in memory for the end.
    """
    graph: Tasks = {}
    for step in steps:
        key = f"status_{step.key}"
        graph[key] = Task(key, tasks.worst_status, TaskRef(step.key))
    step_statuses = [TaskRef(key) for key in graph]
    for key in status_keys:
        graph[key] = Task(key, tasks.worst_status, *step_statuses)
    return graph
