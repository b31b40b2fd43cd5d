"""Play a file from its start: the reference for the order of display and for Note [Safe keyframes]."""

import sys
import zlib
from collections import defaultdict
from dataclasses import replace
from fractions import Fraction
from itertools import groupby
from operator import itemgetter
from typing import Any

import av
import numpy as np
from av.filter import Graph
from av.sidedata.sidedata import SideDataContainer, Type
from av.video.reformatter import VideoReformatter

from videoarray._decoding.cursor import Cursor
from videoarray._decoding.decoder import Decoder, check_memory, limiting_options, make_packet, settings_of
from videoarray._decoding.stream import Stream
from videoarray._io.source import Source
from videoarray._model.index import Index
from videoarray._model.wording import printable
from videoarray._pixels import colour_tags
from videoarray._runtime.progress import scan_bar
from videoarray._scanning.table import Row

ENOUGH_PICTURES = 3  # B-frames without timestamps, fields and a start mid-GOP all show within these
MOST_PASSES = 4  # over the video, by all trials of keyframes together; those then left stay unsafe
CHROMA_LOCATIONS, SITING_CONTAINERS = range(7), ("matroska,webm", "mxf", "yuv4mpegpipe")


class Playback:
    """A plain playback, by the demuxer's own decoder, which alone knows the display matrix."""

    def __init__(self, stream: Any, *, with_checksums: bool = False) -> None:
        self._with_checksums, self._scaler = with_checksums, VideoReformatter()
        self.checksums: dict[int, list[int]] = defaultdict(list)  # of each packet's pictures
        self._context = context = stream.codec_context
        self.settings = settings_of(context)
        self.extradata: bytes = context.extradata or b""
        context.thread_count = 1
        needs_pixels = with_checksums or context.name not in ("h264", "hevc")
        context.options = limiting_options() | ({} if needs_pixels else {"skip_loop_filter": "all"})
        self.shown: list[int] = []  # packet numbers, one for each picture
        self.failed: list[int] = []
        self._tags: list[str] = []  # one for each picture
        self.first: av.VideoFrame | None = None
        self._first_row: Row | None = None
        self._seen: set[int] = set()
        self._count = 0

    @property
    def enough(self) -> bool:
        return len(self.shown) >= (1 if self._context.codec.intra_only else ENOUGH_PICTURES)

    def feed(self, row: Row | None) -> None:
        """Decode a packet, or with None take the pictures that are left."""
        self._first_row = self._first_row or row
        try:
            packet = row and make_packet(row.data, self._count, row.side_data, is_key=row.is_key)
            pictures = self._context.decode(packet)
        except av.FFmpegError as error:
            check_memory(self._context.height * self._context.width, error)
            pictures = []
            self.failed += [self._count] if row else []
        for picture in pictures:
            self.first = self.first or picture
            self._tags.append(sys.intern(colour_tags.tags_of(picture)))
            if picture.pts is not None and picture.pts not in self._seen and 0 <= picture.pts <= self._count:
                self._seen.add(picture.pts)
                self.shown.append(picture.pts)
            else:  # a further picture from the same packet
                self.shown.append(self.shown[-1] if self.shown else 0)
            if self._with_checksums:
                self.checksums[self.shown[-1]].append(self.checksum(picture))
        self._count += row is not None

    def checksum(self, picture: av.VideoFrame) -> int:
        """A checksum of a picture's colours, not of its planes, whose padding may hold anything."""
        plain = self._scaler.reformat(picture, None, None, "rgba", "ITU601", "ITU601", "POINT", threads=1)
        return zlib.crc32(plain.to_ndarray().tobytes())

    def colour_changes(self) -> list[list[Any]]:
        """Entries for `Header.side_data`: see Note [Changing colour tags]."""
        runs = groupby(sorted(zip(self.shown, self._tags, strict=True)), key=itemgetter(1))
        return [[next(run)[0], colour_tags.KIND, tags] for tags, run in runs]

    def display_matrix(self) -> list[int]:
        assert self.first is not None
        try:
            side_data = SideDataContainer(self.first)  # type: ignore[call-arg]
        except ValueError:
            side_data = SideDataContainer(_with_known_side_data(self.first))  # type: ignore[call-arg]
        found = side_data.get(Type.DISPLAYMATRIX)
        matrix = memoryview(bytes(found)).cast("i") if found is not None else []
        return [matrix[i] for i in (0, 1, 3, 4)] if matrix else []

    def decoder_settings(self, container: str) -> dict[str, Any]:
        """The decoder's settings. PyAV 18 hides the chroma's location, so that is found by trial."""
        context, row, first = self._context, self._first_row, self.first
        if container not in SITING_CONTAINERS or context.name in ("h264", "hevc"):
            return self.settings
        if "chroma_sample_location" in self.settings or not row or not first or first.pts != 0:
            return self.settings

        def look(picture: av.VideoFrame) -> bytes:
            return picture.to_ndarray(format="rgb24", width=62, height=62, threads=1).tobytes()

        for location in CHROMA_LOCATIONS:
            settings = {**self.settings, "chroma_sample_location": location}
            decoder = Decoder(context.name, settings, self.extradata, 1, strict=False)
            try:
                packet = make_packet(row.data, 0, row.side_data, is_key=True)
                pictures = decoder.decode(packet) or decoder.decode(None)
                if pictures and look(pictures[0]) == look(first):
                    return settings
            except av.FFmpegError:
                break
        return self.settings


def with_proven_keys(source: Source, index: Index, played: Playback) -> Index:
    """The index with a keyframe safe only if decoding from it matches `played` up to the next safe one."""
    cursor, safe = Cursor(Stream(source, index)), np.zeros_like(index.key_safe)
    safe[0], stop, budget = 1, len(index), MOST_PASSES * len(index)
    damage = np.flatnonzero(np.isin(index.frame_packets, played.failed))  # what follows it proves nothing
    label = f"Trying the keyframes of {printable(source.place.basename)}"
    with scan_bar(label, len(safe) - 1, "keyframes") as bar:
        for key in range(len(safe) - 1, 0, -1):
            first = int(index.keyframes[key])
            frames, agreeing = range(first, int(damage[damage >= first].min(initial=stop))), 0
            for picture in cursor.pictures_from(key, frames if budget > 0 else ()):
                packet = index.frame_packets.item(picture.frame)
                if not picture.pixels or played.checksum(picture.pixels) not in played.checksums[packet]:
                    break
                agreeing += 1
            budget -= agreeing
            if agreeing == len(frames) > 0:
                safe[key], stop = 1, first
            bar.update()
    return replace(index, key_safe=safe)


def _with_known_side_data(picture: av.VideoFrame) -> Any:
    """The picture without the kinds of side data that are newer than PyAV, which cannot list the others then.

    EXIF is one for PyAV 18 (test_sound_oddities.py::test_pictures_with_exif_open_and_are_turned).
    """
    graph, unknown = Graph(), max(kind.value for kind in Type) + 1
    source = graph.add_buffer(
        width=picture.width, height=picture.height, format=picture.format, time_base=Fraction(1)
    )
    deletions = [graph.add("sidedata", f"mode=delete:type={kind}") for kind in range(unknown, unknown + 16)]
    graph.link_nodes(source, *deletions, graph.add("buffersink")).configure()
    graph.push(picture)
    return graph.pull()
