"""An opened video: its segments joined along time, and the facts about it."""

import contextlib
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from videoarray._io.place import Place
from videoarray._io.source import Source
from videoarray._model.errors import VideoError
from videoarray._model.identity import digest_of
from videoarray._model.index import Header, Index, Ints
from videoarray._model.options import Options
from videoarray._model.orientation import rotation_degrees
from videoarray._model.timeline import clock_rounding
from videoarray._pixels.convert import Converter
from videoarray._planning.chunks import Chunks, chunk_boundaries
from videoarray._reading import policy
from videoarray._reading.frame_reader import Reader
from videoarray._reading.segment import Segment, whole_segment
from videoarray._runtime.forking import cached_property
from videoarray._runtime.limits import thread_budget
from videoarray._runtime.progress import scan_bar
from videoarray._runtime.threads import map_in_order
from videoarray._scanning import reuse
from videoarray._scanning.upgrade import was_misread
from videoarray._stores import frame_cache, saved_index
from videoarray._stores.frame_cache import FrameCache

GAP_STEPS = 1.5  # a step this many times the usual one has lost a frame
OPENING_THREADS = 16


@dataclass(frozen=True)
class Info:
    """Facts about a video. For segments, those of the first, but for the duration and `times_repaired`."""

    container: str
    codec: str
    pixel_format: str
    duration_seconds: float
    start_seconds: float
    rotation: int
    sample_aspect_ratio: Fraction
    times_repaired: bool
    tags: dict[str, str]
    crop: tuple[slice, slice] = (slice(None), slice(None))


class Video:
    def __init__(self, places: Sequence[Place], options: Options, identity: str | None = None) -> None:
        """With `identity`, the files must be the ones that gave it."""
        opened = _open_all(places, options)
        self.options, self.places = options, places
        self.indexes = [index for _, index in opened]
        self.identity = digest_of(*(source.identity for source, _ in opened))
        if identity not in (None, self.identity):
            raise VideoError(f"{self.name}: the video changed after it was opened. Open it again.")
        segments = _join(opened, options)
        length = segments[-1].frames.stop
        self.shape = (length, *segments[0].converter.shape)
        if options.timestamps is not None and len(options.timestamps) != length:
            raise ValueError(
                f"{self.name}: there are {len(options.timestamps)} timestamps for {length} frames"
            )
        self.key = self._key_by(self.indexes)
        self.was_misread = any(was_misread(index, options.pixels) for index in self.indexes)
        queries = [source.query for source, _ in opened]
        self.query = digest_of(*queries) if any(queries) else ""  # stores are matched by this too
        cache = self._frame_cache(opened, segments[0].converter.dtype)
        where = cache and cache.given and (cache.given.url, cache.given.options_token)
        token = digest_of(self.key, [s.source.token for s in segments], options.errors, bool(cache), where)
        self.reader = Reader(segments, options.errors, cache, token)

    @property
    def name(self) -> str:
        return str(self.places[0]) + (f" and {len(self.places) - 1} more" if len(self.places) > 1 else "")

    @property
    def short_name(self) -> str:
        """The file's name, or that of the segments' folder."""
        first = self.places[0]
        return (
            first.basename
            if len(self.places) == 1
            else Place(first.name[: -len(first.basename) - 1], first.local).basename
        )

    @cached_property
    def times(self) -> NDArray[np.float64]:
        times = self.options.timestamps
        if times is None:
            starts = np.cumsum([0, *(index.header.duration_seconds for index in self.indexes)])
            times = np.concatenate(
                [index.times + start for index, start in zip(self.indexes, starts, strict=False)]
            )
        times.flags.writeable = False
        return times

    @cached_property
    def keyframes(self) -> Ints:
        keyframes = np.concatenate(
            [i.keyframes + start for i, start in zip(self.indexes, self.reader.starts, strict=True)]
        )
        keyframes.flags.writeable = False
        return keyframes

    @cached_property
    def gaps(self) -> Ints:
        """The frames that follow a gap in time."""
        steps = np.diff(self.times)
        if not len(steps):
            return np.zeros(0, np.int64)
        # The upper quartile, not the median: a coarse clock makes steps of two sizes out of an even rate.
        usual = max(np.median(steps), min(np.percentile(steps, 75), np.median(steps) * 1.2))
        return np.flatnonzero(steps > GAP_STEPS * usual * 1.001) + 1

    @cached_property
    def info(self) -> Info:
        headers, given = [index.header for index in self.indexes], self.options.timestamps
        duration = sum(header.duration_seconds for header in headers)
        if given is not None and len(given) > 1:
            duration = float(given[-1] - given[0] + np.median(np.diff(given)))
        return Info(
            container=headers[0].container,
            codec=headers[0].codec,
            pixel_format=headers[0].pixel_format,
            duration_seconds=duration,
            start_seconds=headers[0].start_seconds,
            rotation=rotation_degrees(headers[0].display_matrix),
            sample_aspect_ratio=Fraction(*headers[0].sample_aspect_ratio),
            times_repaired=given is None and any(header.times_repaired for header in headers),
            tags=dict(headers[0].tags),
            crop=self._crop(headers[0]),
        )

    def _crop(self, header: Header) -> tuple[slice, slice]:
        """The container's crop, turned and scaled as the frames are."""
        top, bottom, left, right = header.crop
        converter, axes = (
            self.reader.segments[0].converter,
            [(top, bottom, header.height), (left, right, header.width)],
        )
        rows, columns = (
            slice(
                round((before, after)[::step][0] * size / stored),
                size - round((before, after)[::step][1] * size / stored),
            )
            for (before, after, stored), step, size in zip(
                axes[::-1] if converter.transpose else axes, converter.steps, converter.shape, strict=False
            )
        )
        return rows, columns

    @cached_property
    def clock_rounding(self) -> float:
        if self.options.timestamps is not None:
            return 0.0
        return max(clock_rounding(index.times) for index in self.indexes)

    @property
    def fps(self) -> float:
        return round(self.shape[0] / self.info.duration_seconds, 9)

    @property
    def cut_short(self) -> bool:
        return any(index.header.cut_short for index in self.indexes)

    def chunk_boundaries(self, chunks: Chunks) -> Ints:
        return chunk_boundaries(self.keyframes, self.shape[0], self.reader.frame_bytes, chunks)

    def warn_if_cut_short(self) -> None:
        for place, index in zip(self.places, self.indexes, strict=True):
            if index.header.cut_short:
                policy.warn(f"{place}: {cut_short_note(index)}")

    def _key_by(self, indexes: list[Index]) -> str:
        """Stores are matched by this key, so what goes into it must stay the same in later releases."""
        numbering = [
            (i.header.stream_position, len(i), digest_of(i.frame_packets.astype("<i8").tobytes()))
            for i in indexes
        ]
        return digest_of(self.identity, numbering, astuple(self.options.pixels))

    def _former_keys(self, opened: list[tuple[Source, Index]], store: Place) -> set[str]:
        """The keys that an earlier release gave these frames, by today's indexes and by its cache's."""
        stream, earlier = self.options.stream, []
        for source, index in opened:
            found = saved_index.load(
                saved_index.in_folder(store / frame_cache.INDEXES, source, stream), source, stream
            )
            earlier.append(found[0] if found else index)
        return {self.key, self._key_by(earlier)}

    def _frame_cache(self, opened: list[tuple[Source, Index]], dtype: str) -> FrameCache | None:
        options = self.options
        if not options.frame_cache:
            return None
        given = None
        if isinstance(options.frame_cache, str):
            given = self.places[0].beside(options.frame_cache, options.storage_options)
        key = digest_of(self.key, "read rightly") if self.was_misread else self.key
        cache = FrameCache(given, key, self.places[0].name, self.shape, dtype, self.query)
        if not cache.create(self.times, lambda: self._former_keys(opened, cache.place)):
            return cache
        with contextlib.suppress(OSError):  # frames will meet the same failure, and warn
            for source, index in opened:
                place = saved_index.in_folder(cache.place / frame_cache.INDEXES, source, options.stream)
                if not saved_index.load(place, source, options.stream):
                    reuse.save(place, source, options.stream, index)
        return cache


def cut_short_note(index: Index) -> str:
    claimed = index.header.frames_from_header
    of_claimed = f" of {claimed}" if claimed > len(index) else ""
    return f"the file is cut short, shorter than its header claims: {len(index)}{of_claimed} frames play."


def _join(opened: list[tuple[Source, Index]], options: Options) -> tuple[Segment, ...]:
    segments: list[Segment] = []
    for source, index in opened:
        own = Converter.plan(index.header, options.pixels, str(source.place))
        first, start = (segments[0].converter, segments[-1].frames.stop) if segments else (own, 0)
        if (own.shape, own.dtype) != (first.shape, first.dtype):
            raise VideoError(
                f"{source.place}: its frames are {own.shape} {own.dtype}, but those of "
                f"{segments[0].source.place} are {first.shape} {first.dtype}. Leave it out, or pass "
                "height=, width= and format= to make them alike."
            )
        segments.append(whole_segment(source, options.stream, own, index, start))
    return tuple(segments)


def _open_all(places: Sequence[Place], options: Options) -> list[tuple[Source, Index]]:
    def open_one(place: Place) -> tuple[Source, Index]:
        source = Source.open(place)
        return source, reuse.index_for(source, options, several=len(places) > 1)

    opened = [open_one(places[0])]
    if len(places) > 1:
        threads = min(OPENING_THREADS, 2 * thread_budget()) if places[0].local else OPENING_THREADS
        with scan_bar("Opening", len(places) - 1, "files") as bar:
            for result in map_in_order(open_one, places[1:], threads, 4 * threads):
                opened.append(result)
                bar.update()
    return opened
