"""Decide which consumers of a node share a ring, and in which order it makes its rows: see Note [Rings].

A ring makes its rows in *passes*, and within each pass in rising order. Few passes decode few frames twice,
but keep many rows waiting in memory until they are taken.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from videoarray._expressions.columns import values_at
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.requests import DueTimes, RunHint
from videoarray._expressions.rings import Consumer, Ring, RingOrder
from videoarray._model.index import Ints
from videoarray._planning.selecting import as_array
from videoarray._runtime.limits import limit


class _Demand(NamedTuple):
    """All the rows that some consumers ask for, one consumer after another."""

    rows: Ints
    due: DueTimes

    @classmethod
    def of(cls, consumers: Sequence[Consumer]) -> "_Demand":
        rows = np.concatenate([consumer.rows for consumer in consumers])
        due = np.concatenate([consumer.due for consumer in consumers])
        return cls(rows, due)


def rings_for(node: Expression, consumers: Sequence[Consumer], run_hint: RunHint | None = None) -> list[Ring]:
    """As few rings as serve all the consumers within ``videoarray.look-ahead``."""
    first = consumers[0]
    if len(consumers) == 1 and (np.diff(first.rows) > 0).all():
        return [Ring(node, consumers, RingOrder(first.rows, first.due, np.arange(len(first.rows))))]

    most_waiting_rows = limit("look-ahead") // node.row_bytes
    order = None
    if run_hint:
        order = _order_by_hint(consumers, run_hint, most_waiting_rows)
    if order is None:
        order = _order_without_waste(node, consumers, most_waiting_rows)
    if order is not None:
        return [Ring(node, consumers, order)]

    groups, scattered = _grouped(node, consumers, most_waiting_rows)
    rings = [Ring(node, group, group_order) for group, group_order in groups]
    if scattered:
        rings.append(Ring(node, scattered, _order_within_memory(scattered, most_waiting_rows)))
    return rings


def _grouped(
    node: Expression, consumers: Sequence[Consumer], most_waiting_rows: int
) -> tuple[list[tuple[list[Consumer], RingOrder]], list[Consumer]]:
    """Sort consumers that cannot all share one ring into groups that can, each with its order.

    Those whose rows are too scattered for any such order, even alone, come second.
    """
    groups: list[tuple[list[Consumer], RingOrder]] = []
    scattered: list[Consumer] = []
    if len(consumers) == 1:  # it has been tried alone
        return groups, list(consumers)
    for consumer in consumers:
        for number, (group, _) in enumerate(groups):
            order = _order_without_waste(node, [*group, consumer], most_waiting_rows)
            if order is not None:
                groups[number] = ([*group, consumer], order)
                break
        else:
            order = _order_without_waste(node, [consumer], most_waiting_rows)
            if order is None:
                scattered.append(consumer)
            else:
                groups.append(([consumer], order))
    return groups, scattered


def _order_by_hint(consumers: Sequence[Consumer], hint: RunHint, most_waiting_rows: int) -> RingOrder | None:
    """One pass for each run that the caller has announced. None if too many rows would wait."""
    demand = _Demand.of(consumers)
    order, waiting_rows = _in_passes(demand, hint.starts.searchsorted(demand.due, "right"))
    fits = waiting_rows <= most_waiting_rows + hint.most_rows_back + _rows_being_taken(consumers)
    return order if fits else None


def _order_without_waste(
    node: Expression, consumers: Sequence[Consumer], most_waiting_rows: int
) -> RingOrder | None:
    """One pass in all, or else one for each time that a GOP is asked for.

    None if too many rows would wait.
    """
    demand = _Demand.of(consumers)
    most_waiting_rows += _rows_being_taken(consumers)
    order, waiting_rows = _in_passes(demand, np.zeros_like(demand.rows))
    if waiting_rows > most_waiting_rows and node.frames is not None:
        passes = _passes_by_gop(node, demand, longest_pause=most_waiting_rows * len(consumers))
        order, waiting_rows = _in_passes(demand, passes)
    return order if waiting_rows <= most_waiting_rows else None


def _passes_by_gop(node: Expression, demand: _Demand, longest_pause: int) -> Ints:
    """A pass number for each row: the rows of a GOP share one, and the GOP that is first needed comes first.

    A GOP gets a new pass if more than `longest_pause` rows are asked for between two of its own.
    """
    turns = np.empty(len(demand.due), np.int64)  # for each row, how many are asked for before it
    turns[np.argsort(demand.due, kind="stable")] = np.arange(len(demand.due))
    frames = as_array(values_at(node.frames, demand.rows))
    gops = node.origin.keyframes.searchsorted(frames, "right")

    by_gop = np.lexsort((turns, gops))
    sorted_turns = turns[by_gop]
    begins_gop = np.diff(gops[by_gop], prepend=-1) != 0
    follows_pause = np.diff(sorted_turns, prepend=0) > longest_pause
    begins_pass = begins_gop | follows_pause

    first_turns = sorted_turns[begins_pass]  # a pass is numbered by the turn of its first row
    passes = np.empty_like(turns)
    passes[by_gop] = first_turns[begins_pass.cumsum() - 1]
    return passes


def _order_within_memory(consumers: Sequence[Consumer], most_waiting_rows: int) -> RingOrder:
    """One pass for as many rows as fit in memory at a time, however often that decodes each GOP."""
    demand = _Demand.of(consumers)
    rows_due_earlier = np.sort(demand.due).searchsorted(demand.due)  # so what is due at once stays together
    largest_batch = max(consumer.largest_batch for consumer in consumers)
    rows_per_pass = max(most_waiting_rows, largest_batch) * len(consumers)
    order, _ = _in_passes(demand, rows_due_earlier // rows_per_pass)
    return order


def _rows_being_taken(consumers: Sequence[Consumer]) -> int:
    """How many rows must be in memory in any case: a batch for each consumer."""
    return sum(consumer.largest_batch for consumer in consumers)


def _in_passes(demand: _Demand, passes: Ints) -> tuple[RingOrder, int]:
    """The order that makes the rows of each pass once and rising, and the most rows that it holds.

    `demand` has the rows that are asked for, and when each is due. `passes` has a pass number for each.
    """
    row_limit = int(demand.rows.max()) + 1
    keys, positions = np.unique(passes * row_limit + demand.rows, return_inverse=True)  # by pass, then by row
    first_due = np.full(len(keys), demand.due.max())
    last_due = np.full(len(keys), demand.due.min())
    np.minimum.at(first_due, positions, demand.due)
    np.maximum.at(last_due, positions, demand.due)

    # A row is made as soon as it, or any row after it in the order, is first needed.
    made_at = np.minimum.accumulate(first_due[::-1])[::-1]
    made_so_far = np.arange(1, len(keys) + 1)
    dropped_so_far = np.sort(last_due).searchsorted(made_at)
    most_held = int((made_so_far - dropped_so_far).max())
    return RingOrder(keys % row_limit, made_at, positions), most_held
