"""The tasks that read frames, planned for all the blocks that one computation asks for.

Note [Chains]
    Dask runs independent tasks in any order, and each part of a split GOP would then decode from the keyframe
    again. So a part depends on the part before it, and finds the decoder where that one left it. It does so
    through a baton, so that the earlier part can be freed while the later is read. The baton claims that
    part's size, since only a heavy dependency keeps a cluster from moving the chain to another worker.

    Dask would run such a chain to its end before consuming any of it. On a cluster it doesn't when each part
    also has a root task of its own. Local schedulers run whatever became ready last, and an idle thread uses
    up all the roots at once. So a part becomes a chunk by one more task, which gets ready beside the baton
    and runs first, since the next part's turn waits for both. The baton then lies under the chunk's consumers
    (test_dask.py::test_slow_consumers_of_split_gops_hold_few_chunks).

        part 1 waits for root 1, baton 1 and turn 1
        turn 1 waits for chunk 0 and baton 1
        chunk 0 and baton 1 wait for part 0

    The bound is not strict. A thread that comes free just as a chunk is made takes the baton early, and a
    second consumer of that chunk then lies under the chain. A thread that comes free during a read takes such
    consumers up again. Reads last far longer, so few pile up.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import Task, TaskRef
from numpy.typing import NDArray

from videoarray._model.identity import token_of
from videoarray._planning.selecting import Crop, Frames
from videoarray._reading import arrays
from videoarray._reading.frame_reader import Reader, task_name
from videoarray._reading.reader_spec import ReaderSpec
from videoarray._reading.single_frames import one_frame
from videoarray._runtime.buffers import BUFFERS
from videoarray._runtime.threads import share

Tasks = dict[Any, Task]


@dataclass(frozen=True, eq=False)
class Block:
    """One block of a selection, as a computation asks for it."""

    key: tuple[Any, ...]
    reader: Reader
    frames: Frames
    crop: Crop
    series: Hashable  # blocks may share reads if this is the same: see `series_of`
    start: int  # the place of its first frame in the series

    @property
    def stop(self) -> int:
        return self.start + len(self.frames)


class _Read(NamedTuple):
    """Some frames that are decoded once, for all the blocks that hold them."""

    key: tuple[Any, ...]
    reader: Reader
    frames: Frames
    crop: Crop
    is_chained: bool  # it begins in the GOP in which the read before it ends


def series_of(frames: Frames) -> tuple[Hashable, int]:
    """The row of frames that a selection is a stretch of, such as every second frame, and where it begins."""
    if isinstance(frames, range):
        return (frames.step, frames.start % frames.step), frames.start // frames.step
    return token_of(frames.tobytes()), 0


def plan(blocks: Iterable[Block]) -> Tasks:
    """Tasks that give each block, and decode the frames that blocks have in common only once."""
    tasks: Tasks = {}
    by_series = defaultdict(list)
    for block in blocks:
        by_series[block.series].append(block)
    reads = [
        read for same in by_series.values() for group in _by_length(same) for read in _reads(group, tasks)
    ]
    chains = sum(not read.is_chained for read in reads)
    for at, read in enumerate(reads):
        is_followed = at + 1 < len(reads) and reads[at + 1].is_chained
        tasks |= _chained(read, reads[at - 1] if read.is_chained else None, is_followed, chains)
    return tasks


def _by_length(blocks: list[Block]) -> list[list[Block]]:
    """Part the selections that cover most of what is asked for from the shorter ones.

    A short one is often a background that the long ones must wait for. Sharing their reads with it would
    hold them all in memory until then.
    """
    lengths: dict[str, int] = defaultdict(int)
    total = end = 0
    for block in sorted(blocks, key=lambda block: block.start):
        lengths[block.key[0]] += len(block.frames)
        total = total + max(0, block.stop - max(end, block.start))
        end = max(end, block.stop)
    groups: list[list[Block]] = [[], []]
    for block in blocks:
        groups[2 * lengths[block.key[0]] > total].append(block)
    return [group for group in groups if group]


def _reads(blocks: list[Block], tasks: Tasks) -> list[_Read]:
    """Cut the frames wherever a block begins or ends. Each block that is no plain read goes to `tasks`."""
    edges = sorted({edge for block in blocks for edge in (block.start, block.stop)})
    spans = {
        block: range(bisect_left(edges, block.start), bisect_left(edges, block.stop)) for block in blocks
    }
    users: dict[int, list[Block]] = defaultdict(list)
    for block, span in spans.items():
        for at in span:
            users[at].append(block)
    name = task_name("read", blocks[0].reader, sorted({block.key[0] for block in blocks}))
    reads: dict[int, _Read] = {}
    last = -1
    for at, (start, stop) in enumerate(pairwise(edges)):
        if at in users:
            first, *others = users[at]
            frames = first.frames[start - first.start : stop - first.start]
            crop = first.crop if all(other.crop == first.crop for other in others) else ()
            is_block = not others and len(spans[first]) == 1
            key = first.key if is_block else (name, start, stop, token_of(crop)[:8])
            keyframes = first.reader.safe_keyframes
            is_chained = keyframes[keyframes.searchsorted(frames[0], "right") - 1] <= last
            reads[at], last = _Read(key, first.reader, frames, crop, bool(is_chained)), frames[-1]
    for block, span in spans.items():
        if (own := [reads[at] for at in span])[0].key != block.key:
            crops = tuple(() if read.crop else block.crop for read in own)
            tasks[block.key] = Task(block.key, join_reads, crops, *(TaskRef(read.key) for read in own))
    return list(reads.values())


def _chained(read: _Read, before: _Read | None, is_followed: bool, chains: int) -> Tasks:
    """See Note [Chains]."""
    root, part, passed, ready = (_link(kind, read.key) for kind in ("root", "decode", "baton", "turn"))
    tasks = [Task(root, turn)] if before or is_followed else []
    if before:
        tasks += [
            Task(passed, baton, TaskRef(_link("decode", before.key))),
            Task(ready, turn, TaskRef(before.key), TaskRef(passed)),
        ]
    excerpt = ReaderSpec(read.reader, int(read.frames[0]), int(read.frames[-1]))
    waits = [TaskRef(task.key) for task in tasks]
    tasks.append(
        Task(part if is_followed else read.key, read_frames, excerpt, read.frames, read.crop, chains, *waits)
    )
    tasks += [Task(read.key, chunk, TaskRef(part))] if is_followed else []
    return {task.key: task for task in tasks}


def _link(kind: str, key: tuple[Any, ...]) -> tuple[Any, ...]:
    return f"{kind}_{key[0].removeprefix('read_')}", *key[1:]


def read_frames(excerpt: ReaderSpec, frames: Frames, crop: Crop, chains: int, *waits: object) -> NDArray[Any]:
    """One seek and one run of decoding. Only cores that the other `chains` leave idle go to the decoder."""
    return arrays.read(excerpt.reader, frames, crop, share(chains)[1])


def read_frame(excerpt: ReaderSpec, frame: int, crop: Crop, keep_axis: bool) -> NDArray[Any]:
    """A frame on its own, as a viewer asks for it."""
    pixels = one_frame(excerpt.reader, frame, crop)
    return pixels[None] if keep_axis else pixels


def join_reads(crops: tuple[Crop, ...], *reads: NDArray[Any]) -> NDArray[Any]:
    """A block as a copy, which neither keeps whole frames in memory nor shares any with another block."""
    parts = [read[:, *crop] for read, crop in zip(reads, crops, strict=True)]
    return np.concatenate(
        parts, out=BUFFERS.empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
    )


def turn(*waits: object) -> None:
    """See Note [Chains]."""


def chunk(part: NDArray[Any]) -> NDArray[Any]:
    """See Note [Chains]."""
    return part


def baton(earlier: NDArray[Any]) -> "_Baton":
    return _Baton(earlier.nbytes)


@dataclass
class _Baton:
    """An empty result that claims to be as large as the read before: see Note [Chains]."""

    claimed_bytes: int

    def __sizeof__(self) -> int:
        return self.claimed_bytes
