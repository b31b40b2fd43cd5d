"""What the planner works with: the blocks that a computation asks for, and the steps that will make them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from videoarray._expressions.columns import token_of_rows, union
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.targets import Target
from videoarray._expressions.traversal import NodeRows
from videoarray._model.index import Ints
from videoarray._model.lazy import cached_property
from videoarray._planning.selecting import Numbers, as_array
from videoarray._views.tasks import BlockLayout, TaskInput


class OperandBlocks(NamedTuple):
    """Where a dask array that is an operand has its blocks in the graph. Only its first axis is cut."""

    name: str
    ndim: int
    edges: Ints
    passes: int  # how many passes over videos must end, one after another, before it is there


Operands = Mapping[str, OperandBlocks]  # by the token of the node that stands for each


def passes_before(operands: Operands) -> int:
    """How many passes over videos must end, one after another, before all these operands are there."""
    return max((operand.passes for operand in operands.values()), default=0)


def operand_inputs(needed: Mapping[str, NodeRows], operands: Operands) -> Iterator[tuple[Any, TaskInput]]:
    """For each block of an operand that holds `needed` rows, its key and what it is to a task."""
    for token, (node, rows) in needed.items():
        operand = operands.get(token)
        if operand is None:
            continue
        if not node.has_rows:
            yield (operand.name, *[0] * operand.ndim), TaskInput(token, None)
            continue
        block_numbers = np.unique(operand.edges.searchsorted(as_array(rows), "right") - 1)
        for number in block_numbers.tolist():
            start, stop = operand.edges[number : number + 2].tolist()
            yield (operand.name, number, *[0] * (operand.ndim - 1)), TaskInput(token, range(start, stop))


@dataclass(frozen=True, eq=False)
class BlockRequest:
    """One block of an array that a computation asks for: some `rows` of a target, under dask's `key`."""

    key: tuple[Any, ...]
    target: Target
    rows: range
    operands: Operands


@dataclass(frozen=True, eq=False)
class ArrayRequest:
    """All the blocks of one array that a computation asks for, in the order of their rows."""

    blocks: list[BlockRequest]

    @property
    def target(self) -> Target:
        return self.blocks[0].target

    @property
    def operands(self) -> Operands:
        return self.blocks[0].operands

    @property
    def video_token(self) -> str:
        """Stands for the video that labels its rows."""
        return self.target.expression.origin.token

    @cached_property
    def rows(self) -> Numbers:
        return union([block.rows for block in self.blocks])


class StepBlock(NamedTuple):
    """The block or chunk that a step's only result is: its key, and how the result becomes it."""

    key: Any
    layout: BlockLayout


@dataclass(eq=False)
class Step:
    """The plan of one task that calls the evaluator."""

    outputs: list[tuple[Target, Numbers]]  # the rows of each target that it computes
    operands: dict[str, OperandBlocks]
    block: StepBlock | None = None
    chunks: dict[Any, TaskInput] = field(default_factory=dict)  # by key: those that it gets from other steps
    reads_video: bool = True  # it decodes frames itself
    streams_gops: bool = False  # it goes through whole GOPs, and keeps little of them
    calls_function: bool = False  # of the user's
    previous: "Step | None" = None  # whose decoder it goes on with: see Note [Chains]
    has_next: bool = False  # it is another step's `previous`
    rest_of_run: list[range] | None = None  # the rows of its block and of later ones: see Note [Handovers]

    @property
    def wanted(self) -> list[NodeRows]:
        """The rows that its task may have to compute."""
        if self.rest_of_run:
            return [NodeRows(self.first_expression, union(self.rest_of_run))]
        return [NodeRows(target.expression, rows) for target, rows in self.outputs]

    @property
    def first_expression(self) -> Expression:
        first_target, _ = self.outputs[0]
        return first_target.expression

    @cached_property
    def key(self) -> str:
        """The key of its task. It must not be asked for until all the outputs are there.

        It is made from those alone, so that other computations may safely share the task.
        """
        outputs = [(target.token, token_of_rows(rows)) for target, rows in self.outputs]
        return self.first_expression.origin.task_name("decode", outputs)


def step_for(block: BlockRequest) -> Step:
    """A step whose only result is this block."""
    as_block = StepBlock(block.key, BlockLayout(block.target.time_axis))
    return Step([(block.target, block.rows)], dict(block.operands), as_block)
