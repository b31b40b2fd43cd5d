"""What a job runs over, as rows that can be cut into tasks: a video, or a processed array."""

import sys
from typing import Any

import dask
import numpy as np
from dask.task_spec import DataNode

from videoarray import _footage
from videoarray._jobs.batching import Batching
from videoarray._jobs.feeds import Feed, GraphFeed, VideoFeed
from videoarray._model.index import Ints
from videoarray._model.lazy import cached_property
from videoarray._planning.selecting import Frames, as_array, picked
from videoarray._reading.opened_video import Video
from videoarray._reading.reader_spec import ReaderSpec


class Whole:
    """A video, whose rows are its frames. The user's own selection may pick `chosen` ones of them."""

    signature = ""

    def __init__(self, video: Video, chosen: Frames) -> None:
        self.video, self.chosen, self.frames = video, chosen, range(len(video))

    def gop_starts(self) -> Ints:
        return self.video.reader.safe_keyframes

    def feed(self, needed: Ints, how: Batching) -> Feed:
        return VideoFeed(ReaderSpec(self.video.reader, int(needed[0]), int(needed[-1])))


class Processed:
    """A dask array made from a video frame by frame. `frames` has the video's number for each row."""

    def __init__(self, video: Video, array: Any, frames: Frames) -> None:
        self.video, self.chosen, self.frames, self._array = video, range(len(array)), frames, array
        self._constants: dict[str, Any] = {}  # such as a background, which is computed once for all tasks

    @cached_property
    def signature(self) -> str:
        from videoarray._views.recipes import ALL, Replay, Signer
        from videoarray._views.selections import own_frames

        own = own_frames(self.video.reader, self.frames)
        return Signer(own, Replay(ALL, None, self._constants)).of(self._array)

    def gop_starts(self) -> Ints:
        gops = self.video.reader.safe_keyframes.searchsorted(as_array(self.frames), "right")
        return np.flatnonzero(np.diff(gops, prepend=-1))

    def feed(self, needed: Ints, how: Batching) -> Feed:
        from videoarray._views.recipes import Replay

        is_one_stretch = needed[-1] - needed[0] + 1 == len(needed)
        rows = slice(int(needed[0]), int(needed[-1]) + 1) if is_one_stretch else needed
        array = Replay(rows, how.size, self._constants).of(self._array, 0)
        array = array.rechunk(dict.fromkeys(range(1, array.ndim), -1))
        keys = [(array.name, block, *[0] * (array.ndim - 1)) for block in range(array.numblocks[0])]
        with dask.config.set({"optimization.fuse.active": True}):  # which also makes every task callable
            graph = dict(array.__dask_optimize__(array.dask, keys))
        graph |= _persisted(array, graph)
        frames = frames_of(self, needed)
        return GraphFeed(
            graph, keys, needed, ReaderSpec(self.video.reader, int(frames.min()), int(frames.max()))
        )


def _persisted(array: Any, graph: dict[Any, Any]) -> dict[Any, Any]:
    """The blocks of operands that lie on a cluster, fetched for a task that runs its graph alone."""
    futures = sys.modules["distributed"].futures_of(array) if "distributed" in sys.modules else []
    needed = {key for task in graph.values() for key in getattr(task, "dependencies", ())} if futures else ()
    return {future.key: DataNode(future.key, future.result()) for future in futures if future.key in needed}


Subject = Whole | Processed


def subject_of(video: Any, how: Batching) -> Subject:
    owner, array = _footage.opened(video)
    if array is None:
        return Whole(owner._video, range(len(owner)))
    from videoarray._views.recipes import recipe_of  # dask.array takes long to import
    from videoarray._views.selections import Selected

    recipe = recipe_of(array)
    assert recipe is not None
    frames = recipe.origin[1]
    # Neighbours are those in the array. In a selection they are not those in the video.
    has_own_neighbours = any(how.overlap) and not (isinstance(frames, range) and frames == range(len(owner)))
    if isinstance(recipe, Selected) and not recipe.is_cropped and not has_own_neighbours:
        return Whole(owner._video, frames)
    return Processed(owner._video, array, frames)


def frames_of(subject: Subject, rows: Ints) -> Ints:
    """The video's numbers for some rows."""
    return as_array(picked(subject.frames, rows))
