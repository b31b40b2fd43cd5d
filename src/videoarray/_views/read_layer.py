"""The tasks that read a selection of frames.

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

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.highlevelgraph import MaterializedLayer
from dask.task_spec import Task, TaskRef
from numpy.typing import NDArray

from videoarray._model.index import Ints
from videoarray._model.lazy import cached_property
from videoarray._pickled import stable
from videoarray._planning.runs import split
from videoarray._planning.selecting import Crop, Frames, as_array
from videoarray._reading import arrays
from videoarray._reading.excerpt import Excerpt
from videoarray._reading.frame_reader import Reader
from videoarray._reading.single_frames import one_frame
from videoarray._runtime.threads import share


@dataclass(frozen=True, eq=False)
class Layout:
    """A video and its chunks."""

    reader: Reader
    boundaries: Ints
    token: str

    @cached_property
    def _safe_boundaries(self) -> Ints:
        return np.intersect1d(self.boundaries, self.reader.safe_keyframes)

    @cached_property
    def _longest(self) -> int:
        return int(np.diff(self.boundaries).max())

    def pieces(self, frames: Frames) -> Ints:
        """Where to cut rising frames into tasks. A sparse selection keeps each GOP in as few as fit."""
        if len(frames) == frames[-1] - frames[0] + 1:
            return split(frames, self.boundaries)
        return split(frames, self._safe_boundaries, longest=self._longest)


class ReadTasks(Mapping[Any, Task]):
    """One layer of a graph. A task is made when it is looked up, so the layer costs little until it runs."""

    def __init__(
        self, name: str, reader: Reader, frames: Frames, edges: Ints, crop: Crop, ndim: int, chain: bool
    ) -> None:
        self._name, self._frames, self._edges, self._crop = name, frames, edges, crop
        self._whole = Excerpt(reader, int(frames[0]), int(frames[-1]))
        self._zeros, self._chained = (0,) * (ndim - 1), np.zeros(len(edges) - 1, bool)
        if len(edges) > 2:
            inner = edges[1:-1]
            before, after = (
                frames.start + frames.step * at if isinstance(frames, range) else as_array(frames)[at]
                for at in (inner - 1, inner)
            )
            gops = reader.safe_keyframes
            self._chained[1:] = chain & (
                gops.searchsorted(before, "right") == gops.searchsorted(after, "right")
            )
        self._chains = int(np.count_nonzero(~self._chained))

    @cached_property
    def _links(self) -> dict[str, NDArray[np.bool_]]:
        """For each kind of task in Note [Chains], whether each piece has one."""
        followed = np.append(self._chained[1:], False)
        return {
            "root": followed | self._chained,
            "part": followed,
            "baton": self._chained,
            "turn": self._chained,
        }

    def __len__(self) -> int:
        return len(self._chained) + sum(int(has.sum()) for has in self._links.values())

    def __iter__(self) -> Iterator[Any]:
        yield from map(self._key, range(len(self._chained)))
        for kind, has in self._links.items():
            yield from (self._link(kind, piece) for piece in np.flatnonzero(has).tolist())

    def __getitem__(self, key: Any) -> Task:
        if not (isinstance(key, tuple) and len(key) > 1 and isinstance(key[1], int | np.integer)):
            raise KeyError(key)
        piece = int(key[1])
        if not 0 <= piece < len(self._chained):
            raise KeyError(key)
        if key == self._key(piece):
            followed = self._links["part"][piece]
            return Task(key, chunk, self._ref("part", piece)) if followed else self._read(key, piece)
        match [kind for kind, has in self._links.items() if has[piece] and key == self._link(kind, piece)]:
            case ["root"]:
                return Task(key, turn)
            case ["part"]:
                return self._read(key, piece)
            case ["baton"]:
                return Task(key, baton, self._ref("part", piece - 1))
            case ["turn"]:
                return Task(key, turn, TaskRef(self._key(piece - 1)), self._ref("baton", piece))
        raise KeyError(key)

    def _read(self, key: Any, piece: int) -> Task:
        frames = self._frames[self._edges[piece] : self._edges[piece + 1]]
        waits = [self._ref(kind, piece) for kind in ("root", "baton", "turn") if self._links[kind][piece]]
        part = Excerpt(self._whole.reader, int(frames[0]), int(frames[-1]))
        return Task(key, read_frames, part, frames, self._crop, self._chains, *waits)

    def _key(self, piece: int) -> tuple[Any, ...]:
        return (self._name, piece, *self._zeros)

    def _link(self, kind: str, piece: int) -> tuple[str, int]:
        return f"{kind}-{self._name}", piece

    def _ref(self, kind: str, piece: int) -> TaskRef:
        return TaskRef(self._link(kind, piece))


class ReadLayer(MaterializedLayer):
    """The tasks that read one selection."""

    def __reduce__(self) -> tuple[Any, ...]:
        tasks, state = (
            self.mapping,
            {"annotations": self.annotations, "collection_annotations": self.collection_annotations},
        )
        if not isinstance(tasks, ReadTasks):
            return MaterializedLayer, (tasks,), state
        return (
            read_layer,
            (tasks._name, tasks._whole, tasks._frames, tasks._edges, tasks._crop, 1 + len(tasks._zeros)),
            state,
        )

    def clone(self, keys: Any, seed: Any, bind_to: Any = None) -> Any:
        """For `dask.graph_manipulation`, which finds dependencies only in tasks that are plain tuples."""
        plain = {
            key: (task.func, *(item.key if isinstance(item, TaskRef) else item for item in task.args))
            for key, task in self.items()
        }
        return MaterializedLayer(plain).clone(keys, seed, bind_to)


@stable
def turn(*waits: object) -> None:
    """See Note [Chains]."""


@stable
def chunk(part: NDArray[Any]) -> NDArray[Any]:
    """See Note [Chains]."""
    return part


@stable
def baton(earlier: NDArray[Any]) -> "_Baton":
    return _Baton(earlier)


@stable
def read_layer(name: str, whole: Excerpt, frames: Frames, edges: Ints, crop: Crop, ndim: int) -> ReadLayer:
    return ReadLayer(ReadTasks(name, whole.reader, frames, edges, crop, ndim, True))


class _Baton:
    """See Note [Chains]."""

    def __init__(self, earlier: NDArray[Any]) -> None:
        self._claimed_bytes = earlier.nbytes

    def __sizeof__(self) -> int:
        return self._claimed_bytes


@stable
def read_frames(part: Excerpt, frames: Frames, crop: Crop, chains: int, *waits: object) -> NDArray[Any]:
    """One seek and one run of decoding. Only cores that the other `chains` leave idle go to the decoder."""
    return arrays.read(part.reader, frames, crop, share(chains)[1])


@stable
def read_frame(part: Excerpt, frame: int, crop: Crop, keep_axis: bool) -> NDArray[Any]:
    """A frame on its own, as a viewer asks for it."""
    pixels = one_frame(part.reader, frame, crop)
    return pixels[None] if keep_axis else pixels
