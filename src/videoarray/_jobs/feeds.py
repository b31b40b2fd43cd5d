"""Where a task of `map_frames` gets its batches: straight from the video, or from a dask graph."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from videoarray._jobs.batching import Batching
from videoarray._model.index import Ints
from videoarray._reading import policy
from videoarray._reading.iteration import read_runs
from videoarray._reading.reader_spec import ReaderSpec


@dataclass(frozen=True)
class VideoFeed:
    """Batches of a video's own frames. Its rows are the frames' numbers."""

    excerpt: ReaderSpec

    def batches(
        self, how: Batching, rows: Ints, threads: int, damage: policy.Damage
    ) -> Iterator[NDArray[Any]]:
        """One for each span of `rows`. By then, `damage` holds that of its frames."""
        reader, needed = self.excerpt.reader, how.needed(rows)
        frames = range(needed[0], needed[-1] + 1) if needed[-1] - needed[0] + 1 == len(needed) else needed

        def read(size: int) -> Iterator[Any]:
            for batch in read_runs(reader, [frames], size, threads=threads, ahead=False):
                policy.check(reader, batch.damage, frames)
                damage.update(batch.damage)
                yield batch.pixels
                del batch  # so that its memory can serve the next

        if any(how.overlap):
            return how.assembled(rows, (frame for (frame,) in read(1)))
        return read(how.size)


@dataclass(frozen=True)
class GraphFeed:
    """Batches of a processed array, whose `rows` are in the blocks of `graph` that `keys` name."""

    graph: dict[Any, Any]
    keys: list[Any]
    rows: Ints
    excerpt: ReaderSpec  # of the video whose damage the result's status shows

    def batches(
        self, how: Batching, rows: Ints, threads: int, damage: policy.Damage
    ) -> Iterator[NDArray[Any]]:
        first = how.needed(rows)[0]
        frames = (frame for block in self._blocks(damage) for frame in block)
        return how.assembled(
            rows, (frame for row, frame in zip(self.rows, frames, strict=True) if row >= first)
        )

    def _blocks(self, damage: policy.Damage) -> Iterator[NDArray[Any]]:
        """Each block in turn, in this thread. A value is kept only until its last use."""
        uses = Counter([*self.keys, *(key for task in self.graph.values() for key in task.dependencies)])
        values: dict[Any, Any] = {}

        def use(key: Any) -> Any:
            uses[key] -= 1
            return values[key] if uses[key] else values.pop(key)

        for wanted in self.keys:
            stack = [wanted]
            with policy.gathered(self.excerpt.reader.token, damage):
                while wanted not in values:
                    task = self.graph[stack[-1]]
                    if missing := [key for key in task.dependencies if key not in values]:
                        stack.append(missing[0])
                    else:
                        values[stack.pop()] = task({key: use(key) for key in task.dependencies})
            yield use(wanted)


Feed = VideoFeed | GraphFeed
