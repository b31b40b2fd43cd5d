"""`Clips`: a map-style dataset of clips from many videos."""

import ctypes
import multiprocessing
import operator
from collections import OrderedDict
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from videoarray._expressions.nodes import Expression
from videoarray._expressions.stream import stream
from videoarray._model.options import check_choice, whole_number
from videoarray._model.wording import printable
from videoarray._planning import sampling
from videoarray._video_sets.formats import DefaultFormat
from videoarray._video_sets.sources import checked_options, first_readable, listed_videos

OPEN_FRAMES, FRAMES_AN_OPEN_VIDEO = 2**20, 256  # the latter: what a video takes besides its index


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
        self._clip, self._per_video = sampling.check_clip(clip), whole_number("per_video", per_video, 1)
        self._random, self._seed = random, whole_number("seed", seed, 0)
        self._options = checked_options("Clips", options)
        self._videos = listed_videos(sources, self._options, options)
        self.sources = tuple(video.name for video in self._videos)
        self.__setstate__({"_epoch": 0})

    def __getstate__(self) -> dict[str, Any]:
        """A process that is being started shares the epoch. Any other copy gets its own."""
        state = {name: value for name, value in vars(self).items() if name not in ("_open", "_open_frames")}
        return state if get_spawning_popen() else state | {"_epoch": self._epoch.value}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._first_format: DefaultFormat | None = None
        vars(self).update(state)
        if isinstance(state["_epoch"], int):
            self._epoch = multiprocessing.RawValue(ctypes.c_uint64, state["_epoch"])
        self._open: OrderedDict[int, Expression] = OrderedDict()
        self._open_frames = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's random starts. Workers see it too, also those that are running already."""
        self._epoch.value = whole_number("epoch", epoch, 0)

    def __len__(self) -> int:
        return len(self._videos) * self._per_video

    def __getitem__(self, item: int) -> dict[str, Any]:
        if not -len(self) <= (item := operator.index(item)) < len(self):
            raise IndexError(f"item {item} is out of range for {len(self)} clips")
        video, place = divmod(item := item % len(self), self._per_video)
        try:
            expression = self._opened(video)
            files = sampling.file_edges(expression.frames, expression.origin.reader.starts)
            edges = sampling.room_for(self._clip, files)
            if self._random:
                chance = np.random.default_rng([self._seed, self._epoch.value, item])
                start = sampling.nth_start(
                    chance.integers(sampling.start_count(self._clip, edges)), self._clip, edges
                )
            else:
                start = sampling.spread(self._per_video, self._clip, edges)[place]
            (batch,) = stream(
                expression, [np.minimum(start + sampling.clip_offsets(self._clip), len(expression) - 1)]
            )
        except Exception as error:
            error.add_note(
                f"This was video {video} of Clips, {printable(self.sources[video])}. The command videoarray "
                "check finds unreadable files beforehand."
            )
            raise
        return {"pixels": batch.pixels, "video": video, "frames": batch.frames}

    def _opened(self, video: int) -> Expression:
        """The latest videos stay open, which holds their indexes but no file."""
        needs_format = not self._first_format and self._videos[video].has_default_format(self._options)
        if needs_format and (first := first_readable(self._videos, self._options)):
            self._first_format = DefaultFormat.of(first[1].origin.video)
            self._keep_open(*first)
        if (expression := self._open.pop(video, None)) is None:
            expression = self._videos[video].open(self._options, self._first_format)
            self._keep_open(video, expression)
        self._open[video] = expression  # as the latest
        return expression

    def _keep_open(self, video: int, expression: Expression) -> None:
        self._open_frames += len(expression) + FRAMES_AN_OPEN_VIDEO
        while self._open and self._open_frames > OPEN_FRAMES:
            self._open_frames -= len(self._open.popitem(last=False)[1]) + FRAMES_AN_OPEN_VIDEO
        self._open[video] = expression

    def __repr__(self) -> str:
        return f"<videoarray.Clips: {len(self)} clips {self._clip} of {len(self.sources)} videos>"
