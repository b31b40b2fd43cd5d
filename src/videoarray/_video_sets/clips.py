"""`Clips`: a map-style dataset of clips from many videos."""

import ctypes
import multiprocessing
import operator
from collections import OrderedDict
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.stream import stream
from videoarray._model.options import check_choice, whole_number
from videoarray._model.wording import printable
from videoarray._planning import sampling
from videoarray._video_sets.formats import DefaultFormat
from videoarray._video_sets.sources import checked_options, first_readable, listed_videos

OPEN_FRAMES = 2**20  # the videos that are kept open have at most so many frames together
OVERHEAD_FRAMES = 256  # besides its index, an open video takes as much memory as so many frames in an index


class Clips:
    """A dataset of clips from many videos, for torch's `DataLoader` or any other. It needs no torch.

    Item ``i`` is a dict: ``pixels``, of the shape ``(length, height, width, 3)``; ``video``, its place in
    `sources`; and ``frames``, their numbers. It depends on `seed`, ``i`` and the epoch alone. Shuffling,
    sharding and resuming are left to the loader's sampler. A file is opened when it is first read.

    Parameters
    ----------
    sources : str, Path, list or mapping
        As for `map_videos`.
    clip : (int, int)
        The length and the step. A video that is shorter than one clip repeats its last frame.
    per_video : int
        How many items each video gives. They are next to each other.
    random : bool
        Start each clip at a random frame, which is another in each epoch. Otherwise a video's clips are
        spread evenly from its start to its end, or one lies in the middle.
    seed : int
        Another seed gives other random starts.
    **options
        Those of `VideoArray`, such as ``height=224, width=224, fit="crop"``. With no ``format``, all
        videos are read in that of the first readable one. One that would lose colour or depth by that is a
        ValueError.

    Attributes
    ----------
    sources : tuple of str
        The name of each video.
    """

    __module__ = "videoarray"

    def __init__(
        self,
        sources: Any,
        clip: tuple[int, int],
        *,
        per_video: int = 1,
        random: bool = True,
        seed: int = 0,
        **options: Any,
    ) -> None:
        if clip is None:
            raise ValueError("clip must be a pair (length, step). For single frames, pass (1, 1).")
        check_choice("random", random, (True, False))
        self._clip = sampling.check_clip(clip)
        self._per_video = whole_number("per_video", per_video, 1)
        self._random = random
        self._seed = whole_number("seed", seed, 0)
        self._options = checked_options("Clips", options)
        self._videos = listed_videos(sources, self._options, options)
        self.sources = tuple(video.name for video in self._videos)
        self.__setstate__({"_epoch": 0})

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the open videos. Only a process that is being started shares the epoch with this one."""
        state = {name: value for name, value in vars(self).items() if name not in ("_open", "_open_frames")}
        is_for_new_process = get_spawning_popen() is not None
        if not is_for_new_process:
            state["_epoch"] = self._epoch.value
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._first_format: DefaultFormat | None = None
        vars(self).update(state)
        if isinstance(state["_epoch"], int):  # it goes into shared memory, where workers see `set_epoch`
            self._epoch = multiprocessing.RawValue(ctypes.c_uint64, state["_epoch"])
        self._open: OrderedDict[int, Expression] = OrderedDict()  # by number, least recently used first
        self._open_frames = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's random starts. Workers see it too, also those that are running already."""
        self._epoch.value = whole_number("epoch", epoch, 0)

    def __len__(self) -> int:
        return len(self._videos) * self._per_video

    def __getitem__(self, item: int) -> dict[str, Any]:
        item = operator.index(item)
        if not -len(self) <= item < len(self):
            raise IndexError(f"item {item} is out of range for {len(self)} clips")
        item %= len(self)
        video_number = item // self._per_video
        try:
            expression = self._opened(video_number)
            rows = self._start_of_clip(item, expression) + sampling.clip_offsets(self._clip)
            rows = np.minimum(rows, len(expression) - 1)  # a short video repeats its last frame
            (batch,) = stream(expression, [rows])
        except Exception as error:
            error.add_note(
                f"This was video {video_number} of Clips, {printable(self.sources[video_number])}. The "
                "command videoarray check finds unreadable files beforehand."
            )
            raise
        return {"pixels": batch.pixels, "video": video_number, "frames": batch.frames}

    def _start_of_clip(self, item: int, expression: Expression) -> Any:
        """The row of its video at which an item's clip begins. A clip stays within one file if it can."""
        file_edges = sampling.file_edges(expression.frames, expression.origin.segment_starts)
        edges = sampling.edges_that_fit_a_clip(self._clip, file_edges)
        if not self._random:
            starts = sampling.spread(self._per_video, self._clip, edges)
            return starts[item % self._per_video]
        generator = np.random.default_rng([self._seed, self._epoch.value, item])
        choice = generator.integers(sampling.start_count(self._clip, edges))
        return sampling.nth_start(choice, self._clip, edges)

    def _opened(self, video_number: int) -> Expression:
        """The frames of one video. The latest videos stay open, which holds their indexes but no file."""
        video = self._videos[video_number]
        if not self._first_format and video.has_default_format(self._options):
            self._find_first_format()
        expression = self._open.pop(video_number, None)
        if expression is None:
            expression = video.open(self._options, self._first_format)
            self._keep_open(video_number, expression)
        self._open[video_number] = expression  # as the most recently used
        return expression

    def _find_first_format(self) -> None:
        """Open the first readable video, in whose format all videos without one are read."""
        first = first_readable(self._videos, self._options)
        if first:
            video_number, expression = first
            self._first_format = DefaultFormat.of(expression)
            self._keep_open(video_number, expression)

    def _keep_open(self, video_number: int, expression: Expression) -> None:
        """Add a video to the open ones, and drop the least recently used to stay within `OPEN_FRAMES`."""
        self._open_frames += len(expression) + OVERHEAD_FRAMES
        while self._open and self._open_frames > OPEN_FRAMES:
            _, oldest = self._open.popitem(last=False)
            self._open_frames -= len(oldest) + OVERHEAD_FRAMES
        self._open[video_number] = expression

    def __repr__(self) -> str:
        return f"<videoarray.Clips: {len(self)} clips {self._clip} of {len(self.sources)} videos>"
