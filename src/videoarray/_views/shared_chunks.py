"""Let steps that need the same frames share chunks of them, so that no frame is decoded twice.

The same goes for the results of a user's function. Those and the videos are the *costly* nodes.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from videoarray._expressions.columns import compact, token_of_rows, union
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.parts import chunk_edges
from videoarray._expressions.targets import Target
from videoarray._expressions.traversal import NodeRows, distinct, needed_rows
from videoarray._planning.selecting import Numbers, as_array
from videoarray._views.steps import Step, StepBlock
from videoarray._views.tasks import BlockLayout, TaskInput


class _Need(NamedTuple):
    """The rising `rows` of a costly node that a step needs."""

    step: Step
    rows: Numbers


@dataclass
class _Chunk:
    """Some rising rows of a costly node that are made at once, and all the needs that take any of them."""

    rows: Numbers
    needs: list[_Need] = field(default_factory=list)
    continues_gop: bool = False  # it begins in the GOP in which the chunk before it ends
    is_continued: bool = False  # the chunk after it does so


def with_shared_chunks(steps: Sequence[Step]) -> list[Step]:
    """These steps, and one more for each chunk of a costly node that is not just one step's own.

    It changes the steps, so that each knows which chunks it gets from others, and which it makes itself.
    """
    planner = _ChunkPlanner(steps)
    roots = dict.fromkeys(node for step in steps for node, _ in step.wanted)
    for node in reversed(distinct(*roots)):  # a function comes before the video under it, whose rows it needs
        planner.plan_chunks_of(node)
    return planner.steps


class _ChunkPlanner:
    """Keeps the steps, and what they need of the costly nodes that are not planned yet."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = list(steps)
        self._needs: dict[str, list[_Need]] = defaultdict(list)  # by the node's token
        for step in steps:
            step.reads_video = False  # until it is given a chunk of a video to make
            self._add_needs(step, step.wanted)

    def _add_needs(self, step: Step, wanted: list[NodeRows]) -> None:
        """Note what a step needs of the costly nodes that lie nearest under the `wanted` rows."""
        needed = needed_rows(wanted, stop_at=lambda node: node.is_costly)
        for token, (node, rows) in needed.items():
            if node.is_costly:
                self._needs[token].append(_Need(step, rows))

    def plan_chunks_of(self, node: Expression) -> None:
        """Cut the needed rows of a node into chunks, and give each chunk to a step that makes it."""
        needs = self._needs.pop(node.token, None)
        if not needs:
            return
        need_counts = Counter(need.step for need in needs)
        previous: Step | None = None
        for chunk in _chunks(node, needs):
            step = chunk.needs[0].step
            if need_counts[step] > 1 or not _can_stay_within_one_step(chunk):
                step = self._add_step_for(node, chunk)
            if not node.is_plain_video:  # a function, whose chunk in turn needs rows of its operands
                step.calls_function = True
                operand_rows = node.operand_rows(chunk.rows)
                self._add_needs(step, [NodeRows(operand, operand_rows) for operand in node.operands])
                continue
            step.reads_video = True
            if previous and chunk.continues_gop:  # see Note [Chains]
                step.previous = previous
                previous.has_next = True
            previous = step

    def _add_step_for(self, node: Expression, chunk: _Chunk) -> Step:
        """Add a step that makes only this chunk, and make it an input of every step that needs it."""
        key = node.origin.task_name("read", node.token, token_of_rows(chunk.rows))
        block = StepBlock(key, BlockLayout(time_axis=0))
        step = Step([(Target(node), chunk.rows)], {}, block, reads_video=False)
        for need in chunk.needs:
            need.step.chunks[key] = TaskInput(node.token, chunk.rows)
            step.operands |= need.step.operands
        self.steps.append(step)
        return step


def _can_stay_within_one_step(chunk: _Chunk) -> bool:
    """True if the step that needs a chunk can make it too, so that the chunk needs no task of its own."""
    if len(chunk.needs) > 1:
        return False
    step, all_needed_rows = chunk.needs[0]
    needs_other_chunks = (all_needed_rows[0], all_needed_rows[-1]) != (chunk.rows[0], chunk.rows[-1])
    if needs_other_chunks:
        return False
    if step.reads_video:  # it decodes a chunk of another video already, and can be in only one chain
        return False
    # Along a chain, a function of the user's would run on one chunk at a time.
    is_in_chain = chunk.continues_gop or chunk.is_continued
    return not (step.calls_function and is_in_chain)


def _chunks(node: Expression, needs: list[_Need]) -> list[_Chunk]:
    """All the rows that are needed of a costly node, in rising chunks."""
    rows = union([need.rows for need in needs])
    edges = chunk_edges(node, rows).tolist()
    chunks = [_Chunk(compact(rows[start:stop])) for start, stop in pairwise(edges)]

    first_rows = np.array([chunk.rows[0] for chunk in chunks])
    for need in needs:
        chunk_numbers = np.unique(first_rows.searchsorted(as_array(need.rows), "right") - 1)
        for number in chunk_numbers.tolist():
            chunks[number].needs.append(need)

    if node.is_plain_video:  # so its rows are its frames
        keyframes = node.origin.keyframes
        first_gops = keyframes.searchsorted(first_rows, "right")
        last_gops = keyframes.searchsorted([chunk.rows[-1] for chunk in chunks], "right")
        for number in np.flatnonzero(last_gops[:-1] == first_gops[1:]).tolist():
            chunks[number].is_continued = True
            chunks[number + 1].continues_gop = True
    return chunks
