"""What the tasks of a dask graph do. `planner.py` decides which there are."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from dask.sizeof import sizeof
from numpy.typing import NDArray

from videoarray._expressions.nodes import Constant
from videoarray._expressions.parts import Subexpression, Wanted
from videoarray._expressions.reductions import Fold, Partial, Reduction
from videoarray._expressions.stream import evaluate
from videoarray._model.index import Ints
from videoarray._planning.selecting import Numbers, as_array
from videoarray._runtime.limits import cores, limit
from videoarray._runtime.threads import divide_threads
from videoarray._views.cancelling import until_cancelled

Tasks = dict[Any, Any]


class Input(NamedTuple):
    """A dask array that is an operand. Only its first axis is cut, at the `edges`."""

    name: str
    ndim: int
    edges: Ints
    stage: int  # how many readings of a video must end before it is there


def input_keys(
    needed: Mapping[str, Wanted], inputs: Mapping[str, Input]
) -> Iterator[tuple[str, range | None, Any]]:
    """The blocks of operands that some rows need: the token of each one's node, its rows, and its key."""
    for token, (node, rows) in needed.items():
        if own := inputs.get(token):
            if isinstance(node, Constant):
                yield token, None, (own.name, *[0] * own.ndim)
                continue
            for at in np.unique(own.edges.searchsorted(as_array(rows), "right") - 1).tolist():
                yield token, range(*own.edges[at : at + 2].tolist()), (own.name, at, *[0] * (own.ndim - 1))


@dataclass(frozen=True)
class Work:
    """What one task is to evaluate, besides the expressions and their rows."""

    folds: tuple[Fold | None, ...]  # for each expression, without its operand
    given: tuple[tuple[str, Numbers | None], ...]  # for each input, its node's token and its rows
    rivals: int  # the tasks that can read at the same time
    streams: bool  # it goes through whole GOPs


@dataclass(frozen=True)
class Evaluated:
    """A task's results, and the worst status of the frames that it read."""

    results: list[Any]
    status: int

    def __sizeof__(self) -> int:
        return int(sizeof(self.results))


@dataclass(frozen=True)
class Picks:
    """How a block is put together from the results of tasks."""

    axis: int | None  # of time; None for a single frame
    # For each task: which of its results, and then which rows of that go to which rows of the block.
    # By default the block is one task's only result.
    parts: tuple[tuple[int, Any, Any], ...] = ((0, None, None),)


def run(part: Subexpression, work: Work, *inputs: Any) -> Evaluated:
    """One seek and one run of decoding. Inputs beyond those that are given only make it wait."""
    given: dict[str, Any] = defaultdict(list)
    for (token, rows), values in zip(work.given, inputs, strict=False):
        given[token] = np.asanyarray(values) if rows is None else [*given[token], (rows, values)]
    wanted = [
        (replace(fold, operand=node) if fold else node, rows)
        for (node, rows), fold in zip(part.wanted, work.folds, strict=True)
    ]
    cut = (threads := divide_threads(work.rivals)[1]) > 1
    if work.streams:  # such a task is long, so it has a second thread for when the others have ended
        threads = 0 if work.rivals == 1 else max(threads, min(2, limit("threads", cores())))
    with until_cancelled():
        return Evaluated(*evaluate(wanted, threads, dict(given), cut=cut))


def block(picks: Picks, *evaluated: Evaluated) -> NDArray[Any]:
    """A block, which shares its memory with no other."""
    found = [own.results[at] for (at, _, _), own in zip(picks.parts, evaluated, strict=True)]
    rows: NDArray[Any] = found[0]
    if picks.parts[0][1] is not None:
        rows = (np.ma if np.ma.isMaskedArray(rows) else np).concatenate(
            [values[own] for values, (_, own, _) in zip(found, picks.parts, strict=True)]
        )
        rows = rows[np.argsort(np.concatenate([places for _, _, places in picks.parts]))]
    return rows[0, ...] if picks.axis is None else np.moveaxis(rows, 0, picks.axis)


def run_for_block(part: Subexpression, work: Work, picks: Picks, *inputs: Any) -> NDArray[Any]:
    return block(picks, run(part, work, *inputs))


def merge(reduction: Reduction, results: Sequence[int | None], *inputs: Any) -> Partial:
    """One partial result of several, each of which is given as it is or as one of a task's `results`."""
    parts = [own if at is None else own.results[at] for at, own in zip(results, inputs, strict=True)]
    return reduction.merged(parts)


def finish(fold: Fold, results: Sequence[int | None], *inputs: Any) -> Any:
    total = merge(fold.reduction, results, *inputs)
    return fold.reduction.result(total, fold.dtype).reshape(fold.shape)[()]


def worst_of(*inputs: Evaluated | np.uint8) -> np.uint8:
    return np.uint8(max((own.status if isinstance(own, Evaluated) else own for own in inputs), default=0))


def turn(*waits: object) -> None:
    """See Note [Chains]."""


@dataclass
class Weight:
    """An empty result that claims to be as large as the read before it: see Note [Chains]."""

    claimed_bytes: int

    def __sizeof__(self) -> int:
        return self.claimed_bytes


def weight(earlier: Evaluated) -> Weight:
    return Weight(sizeof(earlier))
