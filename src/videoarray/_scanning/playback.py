"""Play a file from its start: the reference for the order of display and for Note [Safe keyframes]."""

import sys
import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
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
from videoarray._scanning.table import DemuxedPacket

ENOUGH_PICTURES = 3  # B-frames without timestamps, fields and a start mid-GOP all show within these
MOST_PASSES = 4  # over the video, by all trials of keyframes together; those not tried by then stay unsafe
CHROMA_LOCATIONS = range(7)
CONTAINERS_WITH_CHROMA_LOCATION = ("matroska,webm", "mxf", "yuv4mpegpipe")


class Playback:
    """Decodes packets in the order of the file, as a player would, and notes which of them give pictures.

    It uses the demuxer's own decoder, which alone knows the display matrix. `decoder_options` are FFmpeg's.
    """

    def __init__(
        self, stream: Any, decoder_options: Mapping[str, str], *, with_checksums: bool = False
    ) -> None:
        context = stream.codec_context
        self.settings = settings_of(context)
        self.extradata: bytes = context.extradata or b""
        context.thread_count = 1
        options = {**limiting_options(), **decoder_options}
        needs_pixels = with_checksums or context.name not in ("h264", "hevc")
        if not needs_pixels:
            options = options | {"skip_loop_filter": "all"}
        context.options = options
        self._context = context

        self.shown: list[int] = []  # the number of each picture's packet, in the order of display
        self.failed: list[int] = []  # the packets at which the decoder raised an error
        self.checksums: dict[int, list[int]] = defaultdict(list)  # of each packet's pictures, if asked for
        self.first_picture: av.VideoFrame | None = None
        self._with_checksums = with_checksums
        self._scaler = VideoReformatter()
        self._colour_tags: list[str] = []  # of each picture
        self._first_packet: DemuxedPacket | None = None
        self._packets_with_pictures: set[int] = set()
        self._packet_count = 0

    @property
    def has_enough_pictures(self) -> bool:
        """True once there are enough pictures to check a predicted order of display against."""
        return len(self.shown) >= (1 if self._context.codec.intra_only else ENOUGH_PICTURES)

    def feed(self, packet: DemuxedPacket | None) -> None:
        """Decode the next packet, or with None take the pictures that the decoder still holds."""
        number = self._packet_count
        if self._first_packet is None:
            self._first_packet = packet
        try:
            numbered_packet = None
            if packet is not None:
                numbered_packet = make_packet(packet.data, number, packet.side_data, is_key=packet.is_key)
            pictures = self._context.decode(numbered_packet)
        except av.FFmpegError as error:
            check_memory(self._context.height * self._context.width, error)
            pictures = []
            if packet is not None:
                self.failed.append(number)
        for picture in pictures:
            self._note_picture(picture)
        if packet is not None:
            self._packet_count += 1

    def _note_picture(self, picture: av.VideoFrame) -> None:
        """Record a picture under the number of its packet, which it carries as its pts."""
        if self.first_picture is None:
            self.first_picture = picture
        self._colour_tags.append(sys.intern(colour_tags.tags_of(picture)))
        packet = picture.pts
        if (
            packet is not None
            and packet not in self._packets_with_pictures
            and 0 <= packet <= self._packet_count
        ):
            self._packets_with_pictures.add(packet)
        else:  # it is a further picture from the same packet as the last
            packet = self.shown[-1] if self.shown else 0
        self.shown.append(packet)
        if self._with_checksums:
            self.checksums[packet].append(self.checksum(picture))

    def checksum(self, picture: av.VideoFrame) -> int:
        """A checksum of a picture's colours, not of its planes, whose padding may hold anything."""
        rgba = self._scaler.reformat(picture, None, None, "rgba", "ITU601", "ITU601", "POINT", threads=1)
        return zlib.crc32(rgba.to_ndarray().tobytes())

    def colour_changes(self) -> list[list[Any]]:
        """An entry of `Header.side_data` for the first packet, and for each at which the colour tags change.

        See Note [Changing colour tags].
        """
        changes = []
        previous_tags = None
        for packet, tags in sorted(zip(self.shown, self._colour_tags, strict=True)):
            if tags != previous_tags:
                changes.append([packet, colour_tags.KIND, tags])
            previous_tags = tags
        return changes

    def display_matrix(self) -> list[int]:
        """The four entries of the first picture's display matrix that turn and flip it.

        The result is empty if it has none.
        """
        picture = self.first_picture
        assert picture is not None
        try:
            side_data = SideDataContainer(picture)  # type: ignore[call-arg]
        except ValueError:
            side_data = SideDataContainer(_with_known_side_data(picture))  # type: ignore[call-arg]
        matrix_data = side_data.get(Type.DISPLAYMATRIX)
        if matrix_data is None:
            return []
        matrix = memoryview(bytes(matrix_data)).cast("i")  # 3 x 3
        return [matrix[i] for i in (0, 1, 3, 4)] if matrix else []

    def decoder_settings(self, container: str) -> dict[str, Any]:
        """The settings with which a new decoder gives the same pictures as this one.

        PyAV 18 hides the chroma location that a container states. So the first packet is decoded with each
        location in turn, until the picture is the same.
        """
        decoder_name = self._context.name
        packet = self._first_packet
        picture = self.first_picture
        if container not in CONTAINERS_WITH_CHROMA_LOCATION or decoder_name in ("h264", "hevc"):
            return self.settings
        if "chroma_sample_location" in self.settings or not packet or not picture or picture.pts != 0:
            return self.settings

        for location in CHROMA_LOCATIONS:
            settings = {**self.settings, "chroma_sample_location": location}
            decoder = Decoder(decoder_name, settings, self.extradata, 1, strict=False)
            try:
                pictures = decoder.decode(make_packet(packet.data, 0, packet.side_data, is_key=True))
                if not pictures:
                    pictures = decoder.decode(None)
                if pictures and _thumbnail(pictures[0]) == _thumbnail(picture):
                    return settings
            except av.FFmpegError:
                break
        return self.settings


def _thumbnail(picture: av.VideoFrame) -> bytes:
    """The picture scaled to a small RGB image, whose values depend on the location of its chroma."""
    return picture.to_ndarray(format="rgb24", width=62, height=62, threads=1).tobytes()


def with_proven_keys(source: Source, index: Index, playback: Playback) -> Index:
    """The index with only those keyframes marked safe that pass a trial.

    From the last to the first, each is decoded up to the next safe one. It passes if every picture is the
    same as in `playback`, which played the whole file and took checksums.
    """
    cursor = Cursor(Stream(source, index))
    is_safe = np.zeros_like(index.key_safe)
    is_safe[0] = 1
    next_safe_frame = len(index)
    frame_budget = MOST_PASSES * len(index)
    damaged_frames = np.flatnonzero(np.isin(index.frame_packets, playback.failed))

    def count_matching(key: int, frames: range) -> int:
        """Decode from a keyframe, and count the pictures up to the first that differs from the playback's."""
        count = 0
        for picture in cursor.pictures_from(key, frames):
            packet = index.frame_packets.item(picture.frame)
            if not picture.pixels or playback.checksum(picture.pixels) not in playback.checksums[packet]:
                break
            count += 1
        return count

    label = f"Trying the keyframes of {printable(source.place.basename)}"
    with scan_bar(label, len(is_safe) - 1, "keyframes") as bar:
        for key in range(len(is_safe) - 1, 0, -1):
            keyframe = int(index.keyframes[key])
            # A trial also ends at a damaged frame, since what follows that proves nothing.
            stop = int(damaged_frames[damaged_frames >= keyframe].min(initial=next_safe_frame))
            frames = range(keyframe, stop)
            matching = count_matching(key, frames) if frame_budget > 0 else 0
            frame_budget -= matching
            if frames and matching == len(frames):
                is_safe[key] = 1
                next_safe_frame = keyframe
            bar.update()
    return replace(index, key_safe=is_safe)


def _with_known_side_data(picture: av.VideoFrame) -> Any:
    """The picture without the kinds of side data that are newer than PyAV, which cannot list the others then.

    EXIF is one for PyAV 18 (test_sound_oddities.py::test_pictures_with_exif_open_and_are_turned).
    """
    first_unknown_kind = max(kind.value for kind in Type) + 1
    unknown_kinds = range(first_unknown_kind, first_unknown_kind + 16)
    graph = Graph()
    source = graph.add_buffer(
        width=picture.width, height=picture.height, format=picture.format, time_base=Fraction(1)
    )
    deletions = [graph.add("sidedata", f"mode=delete:type={kind}") for kind in unknown_kinds]
    graph.link_nodes(source, *deletions, graph.add("buffersink")).configure()
    graph.push(picture)
    return graph.pull()
