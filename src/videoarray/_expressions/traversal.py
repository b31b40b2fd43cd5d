"""Go through the nodes of expressions. Nothing here recurses, so expressions may be of any depth."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from videoarray._expressions.columns import union
from videoarray._expressions.nodes.base import Expression, Fields, Read
from videoarray._planning.selecting import Numbers


class NodeRows(NamedTuple):
    """Some rows of a node."""

    node: Expression
    rows: Numbers


def walk(*roots: Expression, stop_at: Callable[[Expression], bool] | None = None) -> list[Expression]:
    """Every node once, each after its operands. It does not go under a node for which `stop_at` is true."""
    done: dict[Expression, None] = {}  # a set that keeps its order
    stack = list(reversed(roots))
    while stack:
        operands = () if stop_at and stop_at(stack[-1]) else stack[-1].operands
        waiting_operands = [operand for operand in operands if operand not in done]
        if waiting_operands:
            stack += reversed(waiting_operands)
        else:
            done[stack.pop()] = None
    return list(done)


def distinct(*roots: Expression) -> list[Expression]:
    """As `walk`, but nodes that have the same token, and so the same values, count as one."""
    return list({node.token: node for node in walk(*roots)}.values())


def reads_in(*roots: Expression) -> list[Read]:
    """The nodes that read a video."""
    return [node for node in walk(*roots) if isinstance(node, Read)]


def distinct_reads(*roots: Expression) -> list[Read]:
    """As `reads_in`, but nodes that read the same video with the same options count as one."""
    return list({read.token: read for read in reads_in(*roots)}.values())


def has_lazy_operand(*roots: Expression) -> bool:
    """True if any node has values that have yet to be computed, such as a dask array."""
    return any(node.is_lazy for node in walk(*roots))


def rebuilt(
    roots: Iterable[Expression], changed_fields: Callable[[Expression], Fields]
) -> dict[Expression, Expression]:
    """For each node, a copy that has the `changed_fields` and refers to the copies of the other nodes."""
    copies: dict[Any, Any] = {}
    for node in walk(*roots):
        operands = tuple(copies[operand] for operand in node.operands)
        labelled_by = copies.get(node.labelled_by)
        copies[node] = replace(node, operands=operands, labelled_by=labelled_by, **changed_fields(node))
    return copies


def needed_rows(
    wanted: Sequence[tuple[Expression, Numbers]], stop_at: Callable[[Expression], bool] = lambda node: False
) -> dict[str, NodeRows]:
    """By token, each node and those of its rows that go into the `wanted` rows, rising and distinct.

    A node for which `stop_at` is true is listed, but asks for nothing of its operands.
    """
    asked: dict[str, list[Numbers]] = defaultdict(list)
    for node, rows in wanted:
        asked[node.token].append(rows)
    needed = {}
    for node in reversed(distinct(*(root for root, _ in wanted))):  # each comes after all that use it
        if node.token not in asked:
            continue
        rows = union(asked[node.token])
        needed[node.token] = NodeRows(node, rows)
        if stop_at(node):
            continue
        operand_rows = node.operand_rows(rows)
        for operand in node.operands:
            asked[operand.token].append(operand_rows if operand.has_rows else range(0))
    return needed


def has_streamed_node(*roots: Expression) -> bool:
    """True if any node makes a row from a window or a bin of frames."""
    return any(node.is_streamed for node in walk(*roots))
