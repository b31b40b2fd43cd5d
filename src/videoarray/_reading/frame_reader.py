"""The streams of a video as one sequence of frames, with the options that say how to read them."""

import math
import re
import sys
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._decoding.decoder import overlaps_pictures
from videoarray._decoding.stream import Stream
from videoarray._io.place import Place
from videoarray._model.identity import token_of
from videoarray._model.index import Ints
from videoarray._model.lazy import cached_property
from videoarray._model.options import Pixels
from videoarray._pixels.convert import Converter
from videoarray._pixels.images import converter_for
from videoarray._planning.runs import split
from videoarray._planning.selecting import Numbers
from videoarray._runtime.limits import limit
from videoarray._stores.frame_cache import FrameCache


@dataclass(frozen=True, eq=False)
class Reader:
    """All that it takes to read frames by number. A worker's may cover only the frames of its task."""

    streams: Sequence[Stream]
    starts: Sequence[int]  # the video's number for the first frame of each stream's index
    stream_number: int | None  # the option ``stream=``
    pixels: Pixels
    errors: str
    cache: FrameCache | None
    token: str  # a hash of the files and the options, which names dask tasks and is never stored
    name: str  # of the file, or of the segments' folder
    length: int | None = None  # of the video, which may end before its last stream does

    @cached_property
    def converters(self) -> list[Converter]:
        """For each stream, the function that turns its pictures into frames."""
        return [
            converter_for(stream.index.header, self.pixels, str(stream.source.place))
            for stream in self.streams
        ]

    @cached_property
    def frames(self) -> range:
        """The numbers of the frames that it can read."""
        end_of_streams = self.starts[-1] + len(self.streams[-1].index)
        return range(self.starts[0], min(end_of_streams, self.length or sys.maxsize))

    @cached_property
    def frame_shape(self) -> tuple[int, ...]:
        return self.converters[0].shape

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.converters[0].dtype)

    @cached_property
    def frame_bytes(self) -> int:
        return math.prod(self.frame_shape) * self.dtype.itemsize

    @cached_property
    def safe_keyframes(self) -> Ints:
        """The video's numbers for the frames at which decoding can start, in all streams."""
        streams_and_starts = zip(self.streams, self.starts, strict=True)
        keyframes: Ints = np.concatenate(
            [stream.index.safe_keyframes + start for stream, start in streams_and_starts]
        )
        return keyframes[keyframes < self.frames.stop]

    @property
    def overlaps_pictures(self) -> bool:
        """True if threads let the first stream's decoder work on several pictures at once."""
        return overlaps_pictures(self.streams[0].index.header.decoder)

    def threads_for_long_pass(self, cores: int) -> int:
        """How many threads to give a decoder that has `cores` to itself for many frames.

        Threads that each take a picture wait for each other's, so it takes four to keep a core busy. A number
        of threads that the user has set is not exceeded.
        """
        if self.overlaps_pictures and cores > 1 and not limit("threads"):
            return 4 * cores
        return cores

    def segment_of(self, frame: int) -> int:
        """Which of `streams` holds a frame."""
        return bisect_right(self.starts, frame) - 1

    def by_segment(self, frames: Numbers) -> list[tuple[int, Numbers]]:
        """Group rising `frames` by the stream that holds them, as pairs of its number and its frames."""
        if len(self.starts) == 1:
            return [(0, frames)]
        edges = split(frames, np.array(self.starts)).tolist()
        return [(self.segment_of(frames[start]), frames[start:stop]) for start, stop in pairwise(edges)]

    @cached_property
    def places(self) -> list[Place]:
        """The files: one for each stream, or for each frame of a series of images."""
        all_places = [place for stream in self.streams for place in stream.places]
        return all_places[: len(self.file_starts)]  # without those past the end of the video

    @cached_property
    def file_starts(self) -> Ints:
        """The video's number for the first frame of each file."""
        streams_and_starts = zip(self.streams, self.starts, strict=True)
        file_starts: Ints = np.concatenate(
            [stream.file_starts + start for stream, start in streams_and_starts]
        )
        return file_starts[file_starts < self.frames.stop]

    @cached_property
    def _file_names(self) -> NDArray[Any]:
        return np.array([place.name for place in self.places], object)

    def locate(self, frame: int) -> tuple[Place, int]:
        """The file that holds a frame, and the frame's number within that file."""
        file_number = int(self.file_starts.searchsorted(frame, "right")) - 1
        return self.places[file_number], frame - self.file_starts.item(file_number)

    def locate_each(self, frames: Any) -> tuple[Any, Any]:
        """For an array of frames: the name of the file that holds each, and its number within that file."""
        file_numbers = self.file_starts.searchsorted(frames, "right") - 1
        return self._file_names[file_numbers], frames - self.file_starts[file_numbers]


def task_name(action: str, reader: Reader, *parts: object) -> str:
    """Name a dask task by its action, its file, and a hash of the reader and `parts`.

    Dask's dashboard shows what comes before the first hyphen, so the file's name is given none.
    """
    file_name = re.sub(r"[^\w.]+", "_", reader.name)[-60:]
    return f"{action}_{file_name}-{token_of(reader.token, *parts)}"
