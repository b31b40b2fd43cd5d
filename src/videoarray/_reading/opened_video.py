"""An opened video: its segments joined along time, and the facts about it."""

import contextlib
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate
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
from videoarray._model.pieces import READ_OPTIONS
from videoarray._model.wording import name_of
from videoarray._pixels.convert import rotation_degrees
from videoarray._pixels.images import converter_for, layout_of
from videoarray._planning.chunks import Chunks, chunk_boundaries
from videoarray._reading import packet_checksums, recovery
from videoarray._reading.caching import open_cache
from videoarray._reading.frame_reader import Reader
from videoarray._reading.segments import open_segments
from videoarray._runtime.size_checks import check_frame_size
from videoarray._scanning import describe, reuse


class Video:
    """What is known of a whole video, and the `reader` of its frames.

    Each segment has an item in `streams`, `indexes` and `contents`, and `starts` has the number of its first
    frame. `losses` says in sentences what was left out, and `repairs` what else ``recover=True`` did.
    """

    def __init__(self, places: Sequence[Place], options: Options, *, in_bulk: bool = False) -> None:
        """With `in_bulk`, it is one of many that share ``index=``, and will be read from its start."""
        self.options = options
        segments, self.losses = open_segments(places, options, in_bulk)
        *self.starts, length = accumulate((len(stream.index) for stream in segments), initial=0)
        self.repairs: list[str] = []
        self._given_times = options.timestamps
        self._are_given_times_made_up = False
        if options.timestamps is not None:
            self._given_times, self.repairs, self._are_given_times_made_up = recovery.match_timestamps(
                options.timestamps, segments, name_of(places), options.recover
            )
            # Frames beyond the last timestamp are dropped, and with them perhaps whole segments.
            length = len(self._given_times)
            segment_count = bisect_left(self.starts, length)
            segments = segments[:segment_count]
            self.starts = self.starts[:segment_count]

        self._segments = segments  # as they were indexed; `streams` may also decode a hidden alpha channel
        self.contents = [segment.source.content for segment in segments]
        self.indexes = [segment.index for segment in segments]
        self.streams = [
            Stream(segment.source, alpha.index_for(segment.index, options.pixels.format))
            for segment in segments
        ]
        # The frame cache needs the frames' shape, which takes a reader to know. So that gets its cache last.
        reader = Reader(
            self.streams, self.starts, options.stream, options.pixels, options.errors, None, "", "", length
        )
        self.places = reader.places
        self.shape = (length, *reader.frame_shape)
        self.dtype = reader.dtype
        self.frame_bytes = reader.frame_bytes
        self._check_frames(reader)
        self.cache = None
        if options.frame_cache:
            self.cache = open_cache(
                segments, lambda: self.checksummed, options, self.shape, self.dtype.name, self.times
            )
        stream_tokens = [stream.token for stream in self.streams]
        cache_token = self.cache.token if self.cache else None
        token = token_of(stream_tokens, options.pixels, options.errors, cache_token)
        self.reader = replace(reader, cache=self.cache, token=token, name=self.short_name)

    def __len__(self) -> int:
        return self.shape[0]

    @cached_property
    def checksummed(self) -> list[Stream]:
        """The segments with the checksums of their files, which may take reading them."""
        return [reuse.with_checksums(stream) for stream in self._segments]

    @cached_property
    def content_hash(self) -> str:
        """A hash that every copy of the video has: see Note [Copies]."""
        return digest_of(*(stream.source.checksums.content_hash for stream in self.checksummed))

    @cached_property
    def identity(self) -> Identity:
        """As much of the video's identity as is known without reading anything."""
        hashes_and_samples = []
        inodes = []  # of the files whose checksums could miss an edit
        for segment in self._segments:
            source = segment.source
            file_hash = source.checksums.content_hash if source.checksums.spans else source.content.id
            hashes_and_samples.append((file_hash, source.content.samples))
            if not source.checksums.is_whole and source.place.protocol not in ("http", "https"):
                inodes.append(source.content.inode)
        return Identity(
            version_of(self.contents),
            sampled_hash=digest_of(*hashes_and_samples),
            inodes=digest_of(inodes) if inodes else "",
        )

    def matches(self, recorded: Identity) -> bool:
        """True if this is the video that was recorded, or a copy of it."""
        current = self.identity
        if recorded.version == current.version:
            return True
        if recorded.sampled_hash:
            # With another modification time, the same inode means an edit in place.
            was_edited_in_place = bool(current.inodes) and recorded.inodes == current.inodes
            return recorded.sampled_hash == current.sampled_hash and not was_edited_in_place
        if not recorded.content_hash or recorded.content_hash != self.content_hash:
            return False
        return packet_checksums.match(self.reader, recorded.packet_checksums)

    @property
    def name(self) -> str:
        """The first file's path or URL, and how many more there are, for messages."""
        return name_of(self.places)

    @property
    def read_options(self) -> dict[str, Any]:
        """What results record of the reading: pixel options, the unscaled size, and if times are made up."""
        pixels = self.options.pixels
        unscaled_pixels = replace(pixels, height=None, width=None, fit="stretch")
        unscaled = converter_for(self.indexes[0].header, unscaled_pixels, self.name)
        height, width = self.shape[1:3]
        unscaled_height, unscaled_width = unscaled.shape[:2]
        values = (
            pixels.format or unscaled.format,
            height,
            width,
            pixels.fit,
            int(pixels.rotate),
            unscaled_height,
            unscaled_width,
            int(self.times_repaired),
        )
        return dict(zip(READ_OPTIONS, values, strict=True))

    @property
    def is_series(self) -> bool:
        """True if each frame is an image file."""
        return isinstance(self.streams[0].source, ImageFiles)

    @property
    def bits(self) -> int:
        """The bits of a value as the first file stores it."""
        header = self.indexes[0].header
        if header.is_of_images:
            return _image_bits(header)
        return int(av.VideoFormat(header.pixel_format).components[0].bits)

    @property
    def short_name(self) -> str:
        """The file's name, or that of the segments' folder."""
        first = self.places[0]
        if len(self.places) == 1:
            return first.basename
        folder_name = first.name[: -len(first.basename) - 1]
        return Place(folder_name, first.local).basename

    @cached_property
    def times(self) -> NDArray[np.float64]:
        """Each frame's time in seconds: the user's timestamps, or else the segments' times in a row."""
        times = self._given_times
        if times is None:
            start_seconds = np.cumsum([0, *(index.header.duration_seconds for index in self.indexes)])
            times = np.concatenate(
                [index.times + start for index, start in zip(self.indexes, start_seconds, strict=False)]
            )
        times.flags.writeable = False
        return times

    @cached_property
    def keyframes(self) -> Ints:
        """The numbers of the keyframes of all segments, counted through the whole video."""
        keyframes = np.concatenate(
            [index.keyframes + start for index, start in zip(self.indexes, self.starts, strict=True)]
        )
        keyframes = keyframes[keyframes < len(self)]
        keyframes.flags.writeable = False
        return keyframes

    @cached_property
    def gaps(self) -> Ints:
        return timeline.gaps(self.times)

    @cached_property
    def clock(self) -> timeline.Timeline:
        """The timeline by which frames are looked up.

        It allows for the rounding of a file's own timestamps.
        """
        rounding_seconds = 0.0
        if self.options.timestamps is None:
            rounding_seconds = max(timeline.clock_rounding(index.times) for index in self.indexes)
        return timeline.Timeline(self.times, self.duration, rounding_seconds, self.options.first_date)

    @cached_property
    def duration(self) -> float:
        """In seconds. With the user's timestamps, the last frame lasts for their median step."""
        times = self._given_times
        if times is not None and len(times) > 1:
            return float(times[-1] - times[0] + np.median(np.diff(times)))
        return sum(index.header.duration_seconds for index in self.indexes)

    @property
    def times_repaired(self) -> bool:
        """True if some of the `times` are made up, and are not the file's or the user's."""
        if self._given_times is not None:
            return self._are_given_times_made_up
        return any(index.header.times_repaired for index in self.indexes)

    @cached_property
    def audios(self) -> list[Audio | None]:
        """For each segment, the facts about its sound, or None if it has none."""
        return [_audio_of(stream) for stream in self.streams]

    @property
    def audio(self) -> Audio | None:
        """The facts about the sound of the first segment that has any."""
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
        """True if a file ends early, or if any file or page was left out."""
        return bool(self.losses) or any(index.header.cut_short for index in self.indexes)

    def chunk_boundaries(self, chunks: Chunks) -> Ints:
        return chunk_boundaries(self.keyframes, len(self), self.frame_bytes, chunks)

    def _check_frames(self, reader: Reader) -> None:
        """Raise if the frames would be too large, or would not be alike in all segments."""
        first, *others = reader.converters
        # The limit holds for the scaled picture, before it is turned and fitted.
        check_frame_size(self.places[0], first.height, first.width, ValueError)
        for place, other in zip(self.places[1:], others, strict=False):
            if (other.shape, other.dtype) != (first.shape, first.dtype):
                raise VideoError(
                    f"{place}: its frames are {other.shape} {other.dtype}, but those of {self.places[0]} are "
                    f"{first.shape} {first.dtype}. Leave it out, or pass height=, width= and format= to make "
                    "them alike."
                )
        if first.plane_only and others:
            self._check_same_levels()

    def _check_same_levels(self) -> None:
        """Raise unless the segments' values are on one scale, since frames of luma are not converted."""
        first_levels, *other_levels = [_describe_levels(index.header) for index in self.indexes]
        for place, levels in zip(self.places[1:], other_levels, strict=False):
            if levels != first_levels:
                raise VideoError(
                    f"{place}: its levels are {levels}, but those of {self.places[0]} are {first_levels}. "
                    "Leave it out, or pass format='gray16' to put them on one scale."
                )


def _audio_of(stream: Stream) -> Audio | None:
    """The facts about a segment's sound.

    An index of an earlier release lacks them, so then the file is opened.
    """
    header = stream.index.header
    fields = header.audio
    if fields is None:
        with contextlib.closing(Demuxer(SourceFile(stream.source, header.patches))) as demuxer:
            fields = describe.audio_of(demuxer.container)
    return Audio(*fields) if fields else None


def _image_bits(header: Header) -> int:
    """The bits of a value in a TIFF or a series of images."""
    _, dtype = layout_of(header)
    return 8 * dtype.itemsize


def _describe_levels(header: Header) -> str:
    """The scale of the values in a stream's first plane, in words, such as "8 bits of limited range"."""
    if header.is_of_images:
        return f"{_image_bits(header)} bits of full range"
    stored = av.VideoFormat(header.pixel_format)
    is_yuv = stored.name.startswith(("yuv", "yuy", "uyv", "nv"))
    is_tagged_full = "yuvj" in stored.name or header.decoder_settings.get("color_range") == ColorRange.JPEG
    extent = "limited" if is_yuv and not is_tagged_full else "full"
    return f"{stored.components[0].bits} bits of {extent} range"
