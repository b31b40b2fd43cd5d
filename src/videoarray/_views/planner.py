"""Plan the tasks for all the blocks that one computation asks for, so that each frame is decoded once.

Where the output is small, or is a fold over time, one task streams whole GOPs through every expression that
needs them, and no pixels enter the graph. A large block is a task of its own. It reads its frames itself,
unless other blocks need some of them too. Then the frames are read in chunks, which those blocks share.

Note [Chains]
    Dask runs independent tasks in any order, and each part of a split GOP would then decode from the keyframe
    again. So a part depends on the part before it, and finds the decoder where that one left it. It does so
    through an empty result, so that the earlier part can be freed while the later is read. That result claims
    the part's weight, since only a heavy dependency keeps a cluster from moving the chain to another worker.

    Dask would run such a chain to its end before consuming any of it. On a cluster it doesn't when each part
    also has a root task of its own. Local schedulers run whatever became ready last, and an idle thread uses
    up all the roots at once. So a part becomes a chunk by one more task, which gets ready beside the weight
    and runs first, since the next part's turn waits for both. The weight then lies under the chunk's
    consumers (test_dask.py::test_slow_consumers_of_split_gops_hold_few_chunks).

        part 1 waits for root 1, weight 1 and turn 1
        turn 1 waits for chunk 0 and weight 1
        chunk 0 and weight 1 wait for part 0

    The bound is not strict. A thread that comes free just as a chunk is made takes the weight early, and a
    second consumer of that chunk then lies under the chain. A thread that comes free during a read takes such
    consumers up again. Reads last far longer, so few pile up.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
from dask.task_spec import Task, TaskRef

from videoarray._expressions import nodes
from videoarray._expressions.nodes import (
    Constant,
    Expression,
    Read,
    Window,
    compact,
    distinct,
    token_of_rows,
)
from videoarray._expressions.parts import (
    Subexpression,
    Wanted,
    chunk_edges,
    earliest_frames,
    least_task_rows,
    needed_rows,
    union,
)
from videoarray._expressions.reductions import Fold
from videoarray._model.identity import token_of
from videoarray._planning.runs import split
from videoarray._planning.selecting import Numbers, as_array
from videoarray._reading.frame_reader import task_name
from videoarray._views import tasks as do
from videoarray._views.cancelling import watch_local_schedulers
from videoarray._views.tasks import Input, Picks, Tasks, Work

SMALL_SHARE = 16  # an output is small if a frame is this many times its row, and a GOP's rows fit in a task
MOST_TASK_BYTES = 2**26
LONGEST_SERIAL_GOP = 1024  # in a longer one, a function of the user's is worth running on chunks side by side
LEAST_FOLD_FRAMES, LARGE_FOLD_ELEMENTS = 128, 2**17  # merging a large partial result costs as some frames do
MERGES_IN_TURN = 32  # merging in turn holds the fewest partial results, but a cluster needs several such rows
LARGE_CONSTANT_BYTES = 2**14  # a larger one is in the graph once, and not in every task


@dataclass(frozen=True, eq=False)
class Block:
    """One block of an array, as a computation asks for it."""

    key: tuple[Any, ...]
    target: Expression | Fold
    rows: range
    is_single: bool
    inputs: Mapping[str, Input]

    @property
    def node(self) -> Expression:
        return self.target.operand if isinstance(self.target, Fold) else self.target

    @property
    def stage(self) -> int:
        """Blocks share tasks only within a stage, since a later one waits for the results of an earlier."""
        return max((own.stage for own in self.inputs.values()), default=0)


@dataclass(eq=False)
class _Step:
    """One task that evaluates."""

    wanted: list[tuple[Expression | Fold, Numbers]]
    inputs: dict[str, Input]
    block: tuple[Any, Picks] | None = None  # the key that its only result is for
    chunks: dict[Any, tuple[str, Numbers]] = field(default_factory=dict)  # that it is given: token and rows
    reads: bool = True  # a video itself
    streams: bool = False  # through whole GOPs
    calls: bool = False  # a function of the user's
    before: "_Step | None" = None  # see Note [Chains]
    is_followed: bool = False

    @property
    def nodes(self) -> list[Wanted]:
        return [(own.operand if isinstance(own, Fold) else own, rows) for own, rows in self.wanted]

    @property
    def key(self) -> str:
        """It is made from what the task gives, so that other computations may safely share it."""
        parts = [(target.token, token_of_rows(rows)) for target, rows in self.wanted]
        return task_name("decode", self.nodes[0][0].origin.reader, parts)


def plan(blocks: Iterable[Block], status_keys: Sequence[Any] = ()) -> Tasks:
    """Tasks that give each block. Each of `status_keys` gets the worst status of all that they read."""
    watch_local_schedulers()
    tasks: Tasks = {}
    steps: list[_Step] = []
    streamed: list[list[Block]] = []
    for group in _groups(blocks):
        small = [own for own in group if _is_small(own[0])]
        large = [block for own in group if not _is_small(own[0]) for block in own]
        if large:  # its frames are in the graph anyway, so small outputs are made from those
            own = [_Step([(b.target, b.rows)], dict(b.inputs), (b.key, _whole(b))) for b in large]
            steps += _share_sources(own + _by_gop(small, tasks, whole_gops=False))
        else:
            streamed += small
    steps += _by_gop(streamed, tasks, whole_gops=True)
    rivals = max(1, sum(step.reads and not step.before for step in steps))
    for step in steps:
        _add_tasks(tasks, step, rivals, keeps_status=bool(status_keys))
    if status_keys:  # each is taken at once, so that no result waits in memory for the end
        tasks |= {(key := f"status_{s.key}"): Task(key, do.worst_of, TaskRef(s.key)) for s in steps}
        each = [TaskRef(f"status_{step.key}") for step in steps]
        tasks |= {key: Task(key, do.worst_of, *each) for key in status_keys}
    return tasks


def _groups(blocks: Iterable[Block]) -> list[list[list[Block]]]:
    """The blocks of each array, in the groups that may share chunks of frames.

    Arrays that cover most of what is asked of their video are kept from the shorter ones. A short one is
    often a background that the long ones must wait for, and sharing would hold all their chunks until then.
    """
    arrays: dict[str, list[Block]] = defaultdict(list)
    for block in sorted(blocks, key=lambda block: (block.key[0], block.rows.start)):
        arrays[block.key[0]].append(block)
    frames = {name: union([nodes.at(own[0].node.frames, _rows_of(own))]) for name, own in arrays.items()}
    by_video: dict[str, list[Numbers]] = defaultdict(list)
    for name, own in arrays.items():
        by_video[own[0].node.origin.token].append(frames[name])
    totals = {token: len(union(several)) for token, several in by_video.items()}
    groups: dict[Any, list[list[Block]]] = defaultdict(list)
    for name, own in arrays.items():
        groups[own[0].stage, 2 * len(frames[name]) > totals[own[0].node.origin.token]].append(own)
    return list(groups.values())


def _rows_of(blocks: list[Block]) -> Numbers:
    return union([block.rows for block in blocks])


def _is_small(block: Block) -> bool:
    node, video = block.node, block.node.origin
    if isinstance(block.target, Fold):
        return True
    if len(node) == 1 or SMALL_SHARE * node.row_bytes > video.row_bytes:
        return False
    if video.longest_gop > LONGEST_SERIAL_GOP and nodes.windows_in(node):
        return False
    return min(video.longest_gop, len(node)) * node.row_bytes <= MOST_TASK_BYTES


def _whole(block: Block) -> Picks:
    return Picks(None if block.is_single else block.node.axis)


def _by_gop(arrays: list[list[Block]], tasks: Tasks, *, whole_gops: bool) -> list[_Step]:
    """Steps that each do all arrays for a stretch of a video. `tasks` gets those that assemble blocks."""
    by_video: dict[Any, list[list[Block]]] = defaultdict(list)
    for blocks in arrays:
        by_video[blocks[0].stage, blocks[0].node.origin.token].append(blocks)
    found: list[_Step] = []
    for same in by_video.values():
        video = same[0][0].node.origin
        cuts = video.safe_boundaries if whole_gops else video.chunk_boundaries
        if whole_gops and (least := max(_least_frames(blocks[0].target) for blocks in same)):
            cuts = cuts[np.unique(cuts // least, return_index=True)[1]]
        cuts = cuts[cuts > 0]
        steps: dict[int, _Step] = {}
        placed = []
        for blocks in same:
            rows = as_array(_rows_of(blocks))
            frames = as_array(earliest_frames(blocks[0].node, rows))
            order = np.argsort(frames, kind="stable")
            edges, parts = split(frames[order], cuts), []
            for start, stop in pairwise(edges.tolist()):
                step = steps.setdefault(
                    int(cuts.searchsorted(frames[order[start]], "right")), _Step([], {}, streams=whole_gops)
                )
                parts.append((step, len(step.wanted)))
                step.wanted.append((blocks[0].target, compact(rows[order[start:stop]])))
                step.inputs |= blocks[0].inputs
            placed.append((blocks, rows, np.argsort(order), edges, parts))
        keys = {step: step.key for step in steps.values()}
        for blocks, rows, places, edges, parts in placed:
            if isinstance(fold := blocks[0].target, Fold):
                tasks |= _merges(blocks[0].key, fold, [(keys[step], result) for step, result in parts])
                continue
            for block in blocks:
                own = places[rows.searchsorted(block.rows.start) :][: len(block.rows)]
                owners = edges.searchsorted(own, "right") - 1
                step = parts[owners[0]][0]
                if len(step.wanted) == 1 and token_of_rows(step.wanted[0][1]) == block.rows:
                    step.block = block.key, _whole(block)
                    continue
                used = np.unique(owners).tolist()
                picks = [
                    (parts[p][1], own[owners == p] - edges[p], np.flatnonzero(owners == p)) for p in used
                ]
                refs = [TaskRef(keys[parts[p][0]]) for p in used]
                tasks[block.key] = Task(block.key, do.block, Picks(block.node.axis, tuple(picks)), *refs)
        found += steps.values()
    return found


def _least_frames(target: Expression | Fold) -> int:
    if not isinstance(target, Fold):
        return least_task_rows(target)
    is_large = math.prod(target.shape) >= LARGE_FOLD_ELEMENTS
    return max(least_task_rows(target.operand), LEAST_FOLD_FRAMES * is_large)


def _merges(key: tuple[Any, ...], fold: Fold, parts: Sequence[tuple[Any, int | None]]) -> Tasks:
    """Tasks that merge partial results in a fixed order. Each part is a key, and which result of it."""
    tasks: Tasks = {}

    def merged(some: Sequence[tuple[Any, int | None]]) -> tuple[Any, int | None]:
        total = some[0]
        for part in some[1:]:
            name = f"merge_{key[0].rpartition('-')[0]}-{token_of(total, part)}"
            tasks[name] = Task(
                name, do.merge, fold.reduction, (total[1], part[1]), TaskRef(total[0]), TaskRef(part[0])
            )
            total = name, None
        return total

    while len(parts) > 1:
        parts = [merged(parts[at : at + MERGES_IN_TURN]) for at in range(0, len(parts), MERGES_IN_TURN)]
    bare = replace(fold, operand=None)  # type: ignore[arg-type]
    return tasks | {key: Task(key, do.finish, bare, (parts[0][1],), TaskRef(parts[0][0]))}


def _share_sources(steps: list[_Step]) -> list[_Step]:
    """Cut the sources into chunks, and add a step for each chunk that is not just one step's own.

    The sources are the videos and the user's functions. A function's chunks in turn need those of its input.
    """
    needs: dict[str, list[tuple[_Step, Numbers]]] = defaultdict(list)

    def note(step: _Step, wanted: list[Wanted]) -> None:
        for token, (node, rows) in needed_rows(wanted, _is_source).items():
            if _is_source(node):
                needs[token].append((step, rows))

    for step in steps:
        step.reads = False
        note(step, step.nodes)
    for node in reversed(distinct(*{node: None for step in steps for node, _ in step.nodes})):
        if not (users := needs.pop(node.token, None)):
            continue
        chunks, needing = _chunks(node, users)
        gops = node.origin.reader.safe_keyframes.searchsorted([(own[0], own[-1]) for own in chunks], "right")
        is_chained = [False, *((gops[1:, 0] == gops[:-1, 1]) & isinstance(node, Read)).tolist(), False]
        needs_of_step, before = Counter(step for step, _ in users), None
        for at, rows in enumerate(chunks):
            (step, own), *others = needing[at]
            is_own = not others and needs_of_step[step] == 1 and (own[0], own[-1]) == (rows[0], rows[-1])
            # Along a chain, a function of the user's would run on one chunk at a time.
            if not is_own or step.reads or (step.calls and any(is_chained[at : at + 2])):
                key = task_name("read", node.origin.reader, node.token, token_of_rows(rows))
                steps.append(step := _Step([(node, rows)], {}, (key, Picks(0)), reads=False))
                for user, _ in needing[at]:
                    user.chunks[key] = node.token, rows
                    step.inputs |= user.inputs
            if isinstance(node, Window):
                step.calls = True
                note(step, [(node.operands[0], node.batching.needed(as_array(rows)))])
                continue
            if before and is_chained[at]:
                step.before, before.is_followed = before, True
            step.reads, before = True, step
    return steps


def _is_source(node: Expression) -> bool:
    return isinstance(node, Read | Window)


def _chunks(
    node: Expression, users: list[tuple[_Step, Numbers]]
) -> tuple[list[Numbers], dict[int, list[tuple[_Step, Numbers]]]]:
    """The rows that are needed of a source, in chunks, and the users of each."""
    rows = union([own for _, own in users])
    chunks = [compact(rows[start:stop]) for start, stop in pairwise(chunk_edges(node, rows).tolist())]
    firsts, needing = np.array([own[0] for own in chunks]), defaultdict(list)
    for step, own in users:
        for at in np.unique(firsts.searchsorted(as_array(own), "right") - 1).tolist():
            needing[at].append((step, own))
    return chunks, needing


def _add_tasks(tasks: Tasks, step: _Step, rivals: int, *, keeps_status: bool) -> None:
    wanted, key = step.nodes, step.key
    given: dict[Any, tuple[str, Numbers | None]] = dict(
        sorted(step.chunks.items(), key=lambda item: item[1][1][0])
    )
    tokens = {token for token, _ in given.values()}
    needed = needed_rows(wanted, lambda node: node.token in tokens)
    given |= {own: (token, rows) for token, rows, own in do.input_keys(needed, step.inputs)}
    for node, _ in needed.values():
        if (
            isinstance(node, Constant)
            and node.token not in step.inputs
            and node.values.nbytes > LARGE_CONSTANT_BYTES
        ):
            given[name := f"array-{node.token}"] = node.token, None
            tasks[name] = Task(name, np.asanyarray, node.values)
    waits = []
    if step.before or step.is_followed:  # see Note [Chains]
        waits.append(Task(_link("root", key), do.turn))
    if before := step.before:
        waits.append(Task(_link("weight", key), do.weight, TaskRef(before.key)))
        waits.append(
            Task(
                _link("turn", key),
                do.turn,
                TaskRef((before.block or [before.key])[0]),
                TaskRef(waits[-1].key),
            )
        )
    part = Subexpression(*wanted[0], *wanted[1:], given={token for token, _ in given.values()})
    folds = tuple(replace(own, operand=None) if isinstance(own, Fold) else None for own, _ in step.wanted)  # type: ignore[arg-type]
    work, refs = (
        Work(folds, tuple(given.values()), rivals, step.streams),
        [*map(TaskRef, given), *(TaskRef(t.key) for t in waits)],
    )
    tasks |= {task.key: task for task in waits}
    if step.block and not step.is_followed and not keeps_status:
        tasks[step.block[0]] = Task(step.block[0], do.run_for_block, part, work, step.block[1], *refs)
        return
    tasks[key] = Task(key, do.run, part, work, *refs)
    if step.block:
        tasks[step.block[0]] = Task(step.block[0], do.block, step.block[1], TaskRef(key))


def _link(kind: str, key: str) -> tuple[str, int]:
    """The key of a task in a chain. Of two equal tasks, dask first runs the one whose key sorts last."""
    return f"_{kind}{key.removeprefix('decode')}", 0
