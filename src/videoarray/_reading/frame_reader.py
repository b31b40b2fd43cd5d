"""The streams of a video as one row of frames, with the options that say how to read them."""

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
    token: str
    name: str  # of the file, or of the segments' folder
    length: int | None = None  # of the video, which may end before its last stream does

    @cached_property
    def converters(self) -> list[Converter]:
        return [converter_for(s.index.header, self.pixels, str(s.source.place)) for s in self.streams]

    @cached_property
    def frames(self) -> range:
        return range(
            self.starts[0], min(self.starts[-1] + len(self.streams[-1].index), self.length or sys.maxsize)
        )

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
        pairs = zip(self.streams, self.starts, strict=True)
        found: Ints = np.concatenate([stream.index.safe_keyframes + start for stream, start in pairs])
        return found[found < self.frames.stop]

    @property
    def overlaps_pictures(self) -> bool:
        """True if threads let the first stream's decoder work on several pictures at once."""
        return overlaps_pictures(self.streams[0].index.header.decoder)

    def threads_for_long_pass(self, cores: int) -> int:
        """The threads of a decoder that has `cores` to itself: four a core, if they wait for each other."""
        return 4 * cores if self.overlaps_pictures and cores > 1 and not limit("threads") else cores

    def segment_of(self, frame: int) -> int:
        """Which of `streams` holds a frame."""
        return bisect_right(self.starts, frame) - 1

    def by_segment(self, frames: Numbers) -> list[tuple[int, Numbers]]:
        """Rising frames, parted by the stream that holds them."""
        if len(self.starts) == 1:
            return [(0, frames)]
        edges = split(frames, np.array(self.starts)).tolist()
        return [(self.segment_of(frames[start]), frames[start:stop]) for start, stop in pairwise(edges)]

    @cached_property
    def places(self) -> list[Place]:
        """The files: one for each stream, or for each frame of a series of images."""
        return [place for stream in self.streams for place in stream.files[0]][: len(self.file_starts)]

    @cached_property
    def file_starts(self) -> Ints:
        """The video's number for the first frame of each file."""
        found = np.concatenate(
            [s.files[1] + start for s, start in zip(self.streams, self.starts, strict=True)]
        )
        return found[found < self.frames.stop]

    @cached_property
    def _names(self) -> NDArray[Any]:
        return np.array([place.name for place in self.places], object)

    def locate(self, frame: int) -> tuple[Place, int]:
        """The file that holds a frame, and its number there."""
        at = int(self.file_starts.searchsorted(frame, "right")) - 1
        return self.places[at], frame - self.file_starts.item(at)

    def locate_each(self, frames: Any) -> tuple[Any, Any]:
        """As `locate`, for an array of frames, and with the files' names."""
        at = self.file_starts.searchsorted(frames, "right") - 1
        return self._names[at], frames - self.file_starts[at]


def task_name(action: str, reader: Reader, *parts: object) -> str:
    """Dask's dashboard shows what comes before the first hyphen."""
    file = re.sub(r"[^\w.]+", "_", reader.name)[-60:]
    return f"{action}_{file}-{token_of(reader.token, *parts)}"
