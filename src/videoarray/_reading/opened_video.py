"""An opened video: its segments joined along time, and the facts about it."""

import contextlib
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange
from numpy.typing import NDArray

from videoarray._decoding import alpha
from videoarray._decoding.demuxer import Demuxer, SourceFile
from videoarray._decoding.stream import Stream
from videoarray._io.image_files import ImageFiles
from videoarray._io.place import Place
from videoarray._model import timeline
from videoarray._model.errors import VideoError
from videoarray._model.facts import Audio, Info
from videoarray._model.identity import Identity, digest_of, token_of, version_of
from videoarray._model.index import Header, Ints
from videoarray._model.lazy import cached_property
from videoarray._model.options import Options
from videoarray._model.pieces import HOW_READ
from videoarray._model.wording import name_of
from videoarray._pixels.convert import rotation_degrees
from videoarray._pixels.images import converter_for, layout_of
from videoarray._planning.chunks import Chunks, chunk_boundaries
from videoarray._reading import packet_checksums, recovery
from videoarray._reading.caching import open_cache
from videoarray._reading.frame_reader import Reader
from videoarray._reading.segments import open_segments
from videoarray._runtime.limits import limit
from videoarray._scanning import describe, reuse


class Video:
    """What is known of a whole video, and the `reader` of its frames."""

    def __init__(self, places: Sequence[Place], options: Options, *, in_bulk: bool = False) -> None:
        """With `in_bulk`, it is one of many that share ``index=``, and will be read from its start."""
        self.options, self._given_times, self._are_times_spread = options, options.timestamps, False
        opened, self.losses = open_segments(places, options, in_bulk)
        self.mendings: list[str] = []  # like `losses`, what ``recover=True`` did, in words
        *self.starts, length = np.cumsum([0, *(len(stream.index) for stream in opened)]).tolist()
        if options.timestamps is not None:
            self._given_times, self.mendings, self._are_times_spread = recovery.matched(
                options.timestamps, opened, name_of(places), options.recover
            )
            count = bisect_left(self.starts, length := len(self._given_times))
            opened, self.starts = opened[:count], self.starts[:count]
        self._opened = opened
        self.contents, self.indexes = [s.source.content for s in opened], [s.index for s in opened]
        streams = [Stream(s.source, alpha.index_for(s.index, options.pixels.format)) for s in opened]
        self.streams = streams
        tokens = [stream.token for stream in streams], options.pixels, options.errors
        reader = Reader(
            streams, self.starts, options.stream, options.pixels, options.errors, None, "", "", length
        )
        self.places = reader.places
        self.shape = (length, *reader.frame_shape)
        self.dtype = reader.dtype
        self.frame_bytes = reader.frame_bytes
        self._check(reader)
        self.cache = None
        if options.frame_cache:
            self.cache = open_cache(
                opened, lambda: self.checksummed, options, self.shape, self.dtype.name, self.times
            )
        token = token_of(*tokens, self.cache and self.cache.token)
        self.reader = replace(reader, cache=self.cache, token=token, name=self.short_name)

    def __len__(self) -> int:
        return self.shape[0]

    @cached_property
    def checksummed(self) -> list[Stream]:
        return [reuse.with_checksums(stream) for stream in self._opened]

    @cached_property
    def content_hash(self) -> str:
        """A hash that every copy of the video has: see Note [Copies]."""
        return digest_of(*(stream.source.checksums.content_hash for stream in self.checksummed))

    @cached_property
    def identity(self) -> Identity:
        """As much of the video's identity as is known without reading anything."""
        sources = [stream.source for stream in self._opened]
        hashes = [s.checksums.content_hash if s.checksums.spans else s.content.id for s in sources]
        partial = [
            s for s in sources if not s.checksums.is_whole and s.place.protocol not in ("http", "https")
        ]
        return Identity(
            version_of(self.contents),
            sampled_hash=digest_of(*zip(hashes, (s.content.samples for s in sources), strict=True)),
            inodes=digest_of([s.content.inode for s in partial]) if partial else "",
        )

    def matches(self, recorded: Identity) -> bool:
        """True if this is the video that was recorded, or a copy of it."""
        own = self.identity
        if recorded.version == own.version:
            return True
        if recorded.sampled_hash:  # with another modification time, the same inode means an edit in place
            return recorded.sampled_hash == own.sampled_hash and not (
                own.inodes and recorded.inodes == own.inodes
            )
        if not recorded.content_hash or recorded.content_hash != self.content_hash:
            return False
        return packet_checksums.match(self.reader, recorded.packet_checksums)

    @property
    def name(self) -> str:
        return name_of(self.places)

    @property
    def how_read(self) -> dict[str, Any]:
        """The pixel options, the size before scaling and whether times were made up, for results."""
        pixels, header = self.options.pixels, self.indexes[0].header
        whole = converter_for(header, replace(pixels, height=None, width=None, fit="stretch"), self.name)
        values = pixels.format or whole.format, *self.shape[1:3], pixels.fit, int(pixels.rotate)
        return dict(zip(HOW_READ, (*values, *whole.shape[:2], int(self.times_repaired)), strict=True))

    @property
    def is_series(self) -> bool:
        """True if each frame is an image file."""
        return isinstance(self.streams[0].source, ImageFiles)

    @property
    def bits(self) -> int:
        """The bits of a value as the first file stores it."""
        header = self.indexes[0].header
        if header.is_of_images:
            return 8 * layout_of(header)[1].itemsize
        return int(av.VideoFormat(header.pixel_format).components[0].bits)

    @property
    def short_name(self) -> str:
        """The file's name, or that of the segments' folder."""
        first = self.places[0]
        folder = Place(first.name[: -len(first.basename) - 1], first.local)
        return (first if len(self.places) == 1 else folder).basename

    @cached_property
    def times(self) -> NDArray[np.float64]:
        times = self._given_times
        if times is None:
            starts = np.cumsum([0, *(index.header.duration_seconds for index in self.indexes)])
            times = np.concatenate([i.times + start for i, start in zip(self.indexes, starts, strict=False)])
        times.flags.writeable = False
        return times

    @cached_property
    def keyframes(self) -> Ints:
        keyframes = np.concatenate(
            [i.keyframes + at for i, at in zip(self.indexes, self.starts, strict=True)]
        )
        keyframes = keyframes[keyframes < len(self)]
        keyframes.flags.writeable = False
        return keyframes

    @cached_property
    def gaps(self) -> Ints:
        return timeline.gaps(self.times)

    @cached_property
    def clock(self) -> timeline.Timeline:
        has_own_times = self.options.timestamps is None
        rounding = (
            max(timeline.clock_rounding(index.times) for index in self.indexes) if has_own_times else 0.0
        )
        return timeline.Timeline(self.times, self.duration, rounding, self.options.first_date)

    @cached_property
    def duration(self) -> float:
        if (given := self._given_times) is not None and len(given) > 1:
            return float(given[-1] - given[0] + np.median(np.diff(given)))
        return sum(index.header.duration_seconds for index in self.indexes)

    @property
    def times_repaired(self) -> bool:
        if self._given_times is not None:
            return self._are_times_spread
        return any(index.header.times_repaired for index in self.indexes)

    @cached_property
    def audios(self) -> list[Audio | None]:
        """For each segment, the facts about its sound."""
        return [Audio(*own) if (own := _audio_of(stream)) else None for stream in self.streams]

    @property
    def audio(self) -> Audio | None:
        return next(filter(None, self.audios), None)

    @cached_property
    def info(self) -> Info:
        header = self.indexes[0].header
        return Info(
            container=header.container,
            codec=header.codec,
            pixel_format=header.pixel_format,
            duration_seconds=self.duration,
            start_seconds=header.start_seconds,
            rotation=rotation_degrees(header.display_matrix),
            sample_aspect_ratio=Fraction(*header.sample_aspect_ratio),
            times_repaired=self.times_repaired,
            tags=dict(header.tags),
            crop=self.reader.converters[0].shown_part(header),
            audio=self.audio,
        )

    @property
    def fps(self) -> float:
        return round(len(self) / self.duration, 9)

    @property
    def cut_short(self) -> bool:
        return bool(self.losses) or any(index.header.cut_short for index in self.indexes)

    def chunk_boundaries(self, chunks: Chunks) -> Ints:
        return chunk_boundaries(self.keyframes, len(self), self.frame_bytes, chunks)

    def _check(self, reader: Reader) -> None:
        first, *others = reader.converters
        if first.height * first.width > limit("max-pixels"):
            size = " x ".join(map(str, first.shape[:2]))
            raise ValueError(f"{self.places[0]}: frames of {size} are over the limit videoarray.max-pixels")
        for place, own in zip(self.places[1:], others, strict=False):
            if (own.shape, own.dtype) != (first.shape, first.dtype):
                raise VideoError(
                    f"{place}: its frames are {own.shape} {own.dtype}, but those of {self.places[0]} are "
                    f"{first.shape} {first.dtype}. Leave it out, or pass height=, width= and format= to make "
                    "them alike."
                )
        levels = [_levels(index.header) for index in self.indexes] if first.plane_only and others else []
        for place, own_levels in zip(self.places, levels, strict=False):
            if own_levels != levels[0]:
                raise VideoError(
                    f"{place}: its levels are {own_levels}, but those of {self.places[0]} are {levels[0]}. "
                    "Leave it out, or pass format='gray16' to put them on one scale."
                )


def _audio_of(stream: Stream) -> Sequence[Any]:
    """An index of an earlier release does not tell, so then the file is asked."""
    if (header := stream.index.header).audio is not None:
        return header.audio
    with contextlib.closing(Demuxer(SourceFile(stream.source, header.patches))) as demuxer:
        return describe.audio_of(demuxer.container)


def _levels(header: Header) -> str:
    """The scale of the values in a stream's first plane, in words."""
    if header.is_of_images:
        return f"{8 * layout_of(header)[1].itemsize} bits of full range"
    stored = av.VideoFormat(header.pixel_format)
    is_full = header.decoder_settings.get("color_range") == ColorRange.JPEG
    is_limited = (
        stored.name.startswith(("yuv", "yuy", "uyv", "nv")) and "yuvj" not in stored.name and not is_full
    )
    return f"{stored.components[0].bits} bits of {'limited' if is_limited else 'full'} range"
