"""`Clips`: a map-style dataset of clips from many videos."""

import ctypes
import multiprocessing
import operator
from collections.abc import Iterator
from multiprocessing.context import get_spawning_popen
from typing import Any, Literal

import numpy as np

from videoarray._decoding import pool
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.stream import stream
from videoarray._io.retries import PERMANENT
from videoarray._model.errors import VideoError
from videoarray._model.lazy import cached_property
from videoarray._model.options import check_choice, whole_number
from videoarray._model.wording import counted, error_text, printable
from videoarray._reading import policy
from videoarray._reading.opened_video import Video
from videoarray._video_sets.clip_shapes import checked_clip
from videoarray._video_sets.formats import DefaultFormat
from videoarray._video_sets.recent import RecentVideos
from videoarray._video_sets.sources import checked_options, first_readable, is_bad_file
from videoarray._video_sets.tables import row_name
from videoarray._video_sets.video_set import VideoSet, frames_in_span

MOST_REPLACEMENTS = 1000  # that are tried for one item. If all fail, the fault is not one of a few files.

Item = dict[str, Any]


class _Unreadable(Exception):
    """Carries an error that is the fault of one file, to where its item may be replaced."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Clips:
    """A dataset of clips from many videos, for torch's `DataLoader` or any other. It needs no torch.

    Item ``i`` is a dict. ``pixels`` has the shape ``(length, height, width, 3)``, without the last axis if
    the videos are read as gray. ``video`` is the position of its video or row in `sources`. ``frames``,
    ``times`` and ``status`` have each frame's number in that video, its time there in seconds, and 0 if it is
    good, 1 if it is concealed and 2 if it is missing.

    An item depends on `seed`, ``i`` and the epoch alone. Shuffling, sharding and resuming are left to the
    loader's sampler. A file is opened when it is first read.

    Parameters
    ----------
    sources : str, Path, list, mapping or DataFrame
        As for `map_videos`. Each row of a table is taken as one video.
    clip : (int, int) or int
        The length and the step, or with `fps` just the length. A video or a span that is shorter than one
        clip repeats its last frame.
    fps : float, optional
        Take the frames that are nearest to moments ``1 / fps`` seconds apart, whatever the file's rate.
    per_video : int
        How many items each video gives. They are next to each other.
    random : bool
        Start each clip at a random frame, which is another in each epoch. Otherwise a video's clips are
        spread evenly from its start to its end, or one lies in the middle.
    seed : int
        Another seed gives other random starts and replacements.
    unreadable : "raise" or "replace"
        With "replace", an item whose file is missing or unreadable becomes another item, whose ``video`` says
        which. So does a damaged clip under ``errors="raise"``. There is one `DecodeWarning` a file. A wrong
        span or format, and a failure of the network or a disk, are still errors.
    **options
        Those of `VideoArray`, such as ``height=224, width=224, fit="crop"``. With no ``format``, all
        videos are read in that of the first readable one. One that would lose colour or depth by that is a
        ValueError.
    """

    __module__ = "videoarray"

    def __init__(
        self,
        sources: Any,
        clip: tuple[int, int] | int,
        *,
        fps: float | None = None,
        per_video: int = 1,
        random: bool = True,
        seed: int = 0,
        unreadable: Literal["raise", "replace"] = "raise",
        **options: Any,
    ) -> None:
        check_choice("random", random, (True, False))
        check_choice("unreadable", unreadable, ("raise", "replace"))
        self._clip = checked_clip(clip, fps)
        self._per_video = whole_number("per_video", per_video, 1)
        self._random = random
        self._seed = whole_number("seed", seed, 0)
        self._replaces = unreadable == "replace"
        self._options = checked_options("Clips", options)
        self._set = VideoSet.of(sources, self._options, options)
        self._first_format: DefaultFormat | None = None
        self._begin_with_nothing_open()
        self._make_shared_memory(epoch=0)

    def _begin_with_nothing_open(self) -> None:
        self._recent = RecentVideos()
        self._last_video: Video | None = None

    def _make_shared_memory(self, epoch: int) -> None:
        """Make what a loader's workers have in common: the epoch, and which files have been warned of."""
        self._epoch = multiprocessing.RawValue(ctypes.c_uint64, epoch)
        self._was_warned_of = multiprocessing.RawArray(ctypes.c_bool, len(self._set.videos))

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what is made on demand. Only a process that is being started shares memory with this."""
        left_out = ("_recent", "_last_video", "sources")
        state = {name: value for name, value in vars(self).items() if name not in left_out}
        is_for_new_process = get_spawning_popen() is not None
        if not is_for_new_process:
            state["_epoch"] = self._epoch.value
            del state["_was_warned_of"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._begin_with_nothing_open()
        if "_was_warned_of" not in state:
            self._make_shared_memory(state["_epoch"])

    @cached_property
    def sources(self) -> tuple[str, ...]:
        """The name of each video, or the source of each row of a table."""
        names = [self._set.name_of_video(number) for number in range(len(self._set.videos))]
        return tuple(names[number] for number in self._set.video_numbers.tolist())

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's random starts. Workers see it too, also those that are running already."""
        self._epoch.value = whole_number("epoch", epoch, 0)

    def __len__(self) -> int:
        return len(self._set) * self._per_video

    def __getitem__(self, item: int) -> Item:
        item = operator.index(item)
        if not -len(self) <= item < len(self):
            raise IndexError(f"item {item} is out of range for {len(self)} clips")
        item %= len(self)
        epoch = self._epoch.value

        errors: dict[int, Exception] = {}  # by the number of each video that has failed
        for candidate in self._item_and_replacements(item, epoch):
            try:
                found = self._read(candidate, epoch)
            except _Unreadable as unreadable:
                errors.setdefault(self._video_number(candidate), unreadable.error)
            except Exception as error:
                error.add_note(self._note_about(candidate))
                raise
            else:
                self._warn_of(errors)
                return found

        first_error = errors[self._video_number(item)]
        remedy = "Pass unreadable='replace' to go on with another item."
        if self._replaces:
            remedy = f"No other item could be read in its place, in {len(errors)} files that were tried."
        first_error.add_note(
            f"{self._note_about(item)} {remedy} The command videoarray check finds unreadable files."
        )
        raise first_error

    def _video_number(self, item: int) -> int:
        """Which of the set's distinct videos an item comes from."""
        return int(self._set.video_numbers[item // self._per_video])

    def _item_and_replacements(self, item: int, epoch: int) -> Iterator[int]:
        """The item, and then those that may take its place, in an order that no earlier read has changed."""
        yield item
        if not self._replaces:
            return
        generator = np.random.default_rng([self._seed, epoch, item, 1])  # not the one that chooses its start
        candidates = generator.choice(len(self._set), min(len(self._set), MOST_REPLACEMENTS), replace=False)
        for position in candidates.tolist():
            if position != item // self._per_video:
                yield position * self._per_video + item % self._per_video

    def _warn_of(self, errors: dict[int, Exception]) -> None:
        """Warn of each video that has failed, unless this or another worker has done so."""
        for number, error in errors.items():
            if not self._was_warned_of[number]:
                self._was_warned_of[number] = True
                name = printable(self._set.name_of_video(number))
                policy.warn(f"Replaced as unreadable: {name}. The cause is: {error_text(error)}")

    def _read(self, item: int, epoch: int) -> Item:
        """Read one item. If its file is to blame for an error, that is raised inside an `_Unreadable`."""
        position = item // self._per_video
        try:
            frames = self._opened(self._video_number(item))
            self._turn_to(frames.video_of_origin)
            frames = frames_in_span(frames, self._set.span_of(position), position)
            rows = self._clip.rows(frames, self._start_of_clip(item, epoch, frames))
            (batch,) = stream(frames, [rows])
        except (VideoError, *PERMANENT) as error:
            raise _Unreadable(error) from None
        return {
            "pixels": batch.pixels,
            "video": position,
            "frames": batch.frames,
            "times": batch.times,
            "status": batch.status,
        }

    def _turn_to(self, video: Video | None) -> None:
        """Free the last item's decoders if this is another video, so that its decoder gets warm memory."""
        last_video = self._last_video
        self._last_video = video
        if last_video is not None and last_video is not video:
            pool.release(last_video.streams)

    def _note_about(self, item: int) -> str:
        """The sentence by which an error names the video or the row of an item."""
        position = item // self._per_video
        where = row_name(position) if self._set.is_table else f"video {position} of Clips"
        name = self._set.name_of_video(self._video_number(item))
        return f"This was {where}, {printable(name)}."

    def _start_of_clip(self, item: int, epoch: int, frames: Expression) -> int:
        """The row of its video at which an item's clip begins. A clip stays within one file if it can."""
        starts = self._clip.starts(frames)
        if not self._random:
            return int(starts.spread(self._per_video)[item % self._per_video])
        generator = np.random.default_rng([self._seed, epoch, item])
        return int(starts.nth(generator.integers(starts.total)))

    def _opened(self, number: int) -> Expression:
        """All the frames of one of the distinct videos, in the format of the set."""
        frames = self._recent.get(number)
        if frames is not None:
            return frames
        try:
            video = self._set.videos[number]
            frames = video.open(self._options)
        except Exception as error:
            if is_bad_file(error):
                raise _Unreadable(error) from None
            raise
        if video.has_default_format(self._options):
            self._first_format = self._first_format or self._format_before(number) or DefaultFormat.of(frames)
            frames = video.in_format(frames, self._first_format, self._options)
        self._recent.keep(number, frames)
        return frames

    def _format_before(self, number: int) -> DefaultFormat | None:
        """The format of the first readable video, if there is one before the video with this number."""
        first = first_readable(self._set.videos.__getitem__, number, self._options)
        if first is None:
            return None
        first_number, frames = first
        self._recent.keep(first_number, frames)
        return DefaultFormat.of(frames)

    def __repr__(self) -> str:
        sources = counted(len(self._set), "video")
        if self._set.is_table:
            sources = f"{counted(len(self._set), 'row')} of a table"
        return f"<videoarray.Clips: {counted(len(self), 'clip')} {self._clip} of {sources}>"
