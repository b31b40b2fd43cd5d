"""The table of a stream's packets, and how it is built from the packets that a demuxer gives."""

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import av
import numpy as np

from videoarray._bitstream import framing
from videoarray._bitstream.syntax import Syntax
from videoarray._decoding.decoder import Decoder, check_memory, make_packet
from videoarray._decoding.packets import checksum
from videoarray._io.source import Source
from videoarray._model.index import EDITED_OUT, FOLLOWS_HOLE, INCOMPLETE, Floats, Ints

DECODER_SIDE_DATA = ("palette", "new_extradata", "param_change")
HEADER_BYTES = 64  # a packet's data starts within this distance of its position
BLOCK_BYTES = 2**18
MOST_FRAMING_BYTES = 2**24  # that are read between two packets to check the container's framing
SPLIT_PACKETS = ("mpegts", "mpeg", "asf", "ogg", "rm")  # in these, a packet does not lie in one piece
FRAMED = ("matroska,webm", "avi", "flv")  # in these, the bytes between packets can be checked


class DemuxedPacket(NamedTuple):
    """One packet as the demuxer gave it. Its times are in ticks."""

    data: bytes
    position: int = -1  # of the container's chunk or block that holds it, or -1
    pts: float = math.nan
    dts: float = math.nan
    is_key: bool = False
    flags: int = 0  # as `Index.packet_flags`
    side_data: tuple[tuple[str, bytes], ...] = ()
    duration: int = 0


def copy_packets(packets: Iterator[Any]) -> Iterator[DemuxedPacket]:
    """Copy each of PyAV's packets into plain values."""
    for packet in packets:
        # Each of these is read only once, since PyAV computes it.
        position = packet.pos
        pts = packet.pts
        dts = packet.dts
        side_data = [
            (kind, bytes(packet.get_sidedata(kind)))
            for kind in DECODER_SIDE_DATA
            if packet.has_sidedata(kind)
        ]
        yield DemuxedPacket(
            bytes(packet),
            -1 if position is None else position,
            math.nan if pts is None else pts,
            math.nan if dts is None else dts,
            packet.is_keyframe,
            EDITED_OUT * packet.is_discard | INCOMPLETE * packet.is_corrupt,
            tuple(side_data),
            packet.duration or 0,
        )


@dataclass
class KeyPackets:
    """The packets that the container calls keyframes, and what their headers say, as parallel lists."""

    packets: list[int] = field(default_factory=list)
    # Whether decoding can start there; None if unknown.
    clean: list[bool | None] = field(default_factory=list)
    preambles: list[bytes] = field(default_factory=list)  # the parameter sets in force there
    inspected: bool = True  # False if some headers were left unread, to save requests

    def add(self, number: int, data: bytes, syntax: Syntax) -> None:
        """Add a keyframe, whose headers `syntax` has just noted."""
        preamble = syntax.preamble()
        if self.preambles and self.preambles[-1] == preamble:
            preamble = self.preambles[-1]  # keep one copy in memory
        self.packets.append(number)
        self.clean.append(syntax.starts_cleanly(data))
        self.preambles.append(preamble)

    def readable(self) -> list[int]:
        """The packets without those whose headers are garbled, which FFmpeg's parsers may call keyframes.

        All are given if their headers cannot tell: if not all were read, or none starts cleanly.
        """
        if not self.inspected or True not in self.clean:
            return self.packets
        return [packet for packet, clean in zip(self.packets, self.clean, strict=True) if clean is not None]


@dataclass
class PacketTable:
    """A stream's packets in the order of decoding, as parallel arrays."""

    positions: Ints
    sizes: Ints
    pts: Floats  # ticks; NaN where there is none
    dts: Floats
    flags: Ints
    checksums: Ints
    keys: KeyPackets
    side_data: list[list[Any]]  # as in `Header`
    by_position: bool = True  # each packet is the bytes at its position, so no demuxer is needed to read it
    last_ticks: int = 0  # how long the packet with the latest pts lasts; 0 if that is unknown


class ColourChangeDetector:
    """Finds out from the keyframes whether a stream's colour tags change: see Note [Changing colour tags].

    It decodes one keyframe for each distinct set of headers, and none as long as there is only one set.
    """

    def __init__(self, decoder_name: str, extradata: bytes) -> None:
        self._decoder_name = decoder_name
        self.extradata = extradata  # that in force
        # A set of headers is the extradata, and those of a keyframe's own headers that may hold colour tags.
        self._seen_headers: set[tuple[bytes, bytes]] = set()
        self._undecoded_keyframes: dict[tuple[bytes, bytes], bytes] = {}  # by their headers
        self._tags: set[tuple[int, int]] = set()  # the colour ranges and spaces that were found

    @property
    def found_change(self) -> bool:
        return len(self._tags) > 1

    def note_keyframe(self, data: bytes, syntax: Syntax) -> None:
        """Take in a keyframe.

        If its headers are new and not the only ones, find the tags of all that wait.
        """
        if self.found_change:
            return
        headers = (self.extradata, syntax.colour_headers(data))
        if headers in self._seen_headers:
            return
        self._seen_headers.add(headers)
        self._undecoded_keyframes[headers] = syntax.preamble() + data
        while self._undecoded_keyframes and len(self._seen_headers) > 1:
            self._decode_for_tags(*self._undecoded_keyframes.popitem())

    def _decode_for_tags(self, headers: tuple[bytes, bytes], keyframe: bytes) -> None:
        extradata, _ = headers
        decoder = Decoder(self._decoder_name, {}, extradata, 1, strict=False)
        try:
            decoder.decode(make_packet(keyframe, 0, is_key=True))
        except av.FFmpegError as error:  # damage is no reason to play the file; a later keyframe may tell
            check_memory(decoder.context.height * decoder.context.width, error)
            self._seen_headers.remove(headers)
        else:
            self._tags.add((int(decoder.context.color_range), int(decoder.context.colorspace)))


class TableBuilder:
    """Builds a `PacketTable` from one packet after another.

    It reads each packet's headers, finds its bytes in the file, and checks the container's framing before it.
    """

    def __init__(self, source: Source, container: str, syntax: Syntax, colours: ColourChangeDetector) -> None:
        self.source = source
        self.container = container
        self.syntax = syntax
        self.colours = colours
        self.keys = KeyPackets()
        self.first_packet = b""
        self.read_ahead_bytes = 0
        self.side_data: list[list[Any]] = []
        self.by_position = container not in SPLIT_PACKETS  # until a packet is not found in the file
        self._integers = array("q")  # for each packet: its position, start, size, flags and checksum
        self._stamps = array("d")  # for each packet: its pts and dts
        # Packets, and the flags that broken framing gives them.
        self._damage_flags: list[tuple[int, int]] = []
        self._data_offset = 0  # from the last packet's position to its data
        self._highest_position = 0
        self._previous_end = 0
        self._previous_size = 0
        self._latest_pts = -math.inf
        self._latest_duration = 0  # of the packet with that pts
        self._block = b""  # the bytes of the file that were last read
        self._block_start = 0

    def __len__(self) -> int:
        return len(self._stamps) // 2

    def add(self, packet: DemuxedPacket) -> None:
        """Add a row for the next packet."""
        number = len(self)
        data = packet.data
        size = len(data)
        for kind, value in packet.side_data:
            self.side_data.append([number, kind, value.hex()])
            if kind == "new_extradata":
                self.syntax.note_extradata(value)
                self.colours.extradata = value
        self.syntax.note_headers(data)
        self.syntax.note_picture(data, packet.is_key)
        if packet.is_key:
            self.keys.add(number, data, self.syntax)
            self.colours.note_keyframe(data, self.syntax)
        if not self.first_packet:
            self.first_packet = data

        start = self._find_data(packet) if self.by_position else -1
        self.by_position = start >= 0
        if number:
            self._check_framing(number, packet.position, start)
        self._integers.extend((packet.position, start, size, packet.flags, checksum(data)))
        self._stamps.extend((packet.pts, packet.dts))

        if packet.pts >= self._latest_pts and not packet.flags & EDITED_OUT:
            self._latest_pts = packet.pts
            self._latest_duration = packet.duration
        self._highest_position = max(packet.position, self._highest_position)
        self._previous_end = start + size
        self._previous_size = size

    def table(self) -> PacketTable:
        """The table of the packets so far. Its positions are those of their data if all of that was found."""
        integers = np.array(self._integers, np.int64).reshape(-1, 5)
        demuxer_positions, data_starts, sizes, flags, checksums = integers.T.copy()
        pts, dts = np.array(self._stamps).reshape(-1, 2).T.copy()
        if self.container == "mpegts":
            flags = self._moved_transport_flags(flags)
        for number, flag in self._damage_flags:
            flags[number] |= flag
        if self.by_position:
            positions = data_starts
        else:  # a packet that begins inside another's chunk has no position, and goes by that one's
            rows_with_position = np.where(demuxer_positions < 0, 0, np.arange(len(sizes)))
            positions = demuxer_positions[np.maximum.accumulate(rows_with_position)]
        return PacketTable(
            positions,
            sizes,
            pts,
            dts,
            flags,
            checksums,
            self.keys,
            self.side_data,
            self.by_position,
            last_ticks=self._latest_duration,
        )

    def _moved_transport_flags(self, flags: Ints) -> Ints:
        """Move each `INCOMPLETE` of an MPEG-TS on to the next packet, and drop all other flags.

        Where a continuity counter skips, FFmpeg's parser flags the packet before the damaged one. A skip just
        before a keyframe is where two streams were joined, and is no damage.
        """
        moved = np.zeros_like(flags)
        for number in np.flatnonzero(flags & INCOMPLETE).tolist():
            if number + 2 not in self.keys.packets:
                moved[min(number + 1, len(flags) - 1)] = INCOMPLETE
        return moved

    def _read(self, start: int, stop: int) -> bytes:
        """Read bytes of the file. While reading ahead, a whole block is kept to serve the next calls."""
        if not self._block_start <= start <= stop <= self._block_start + len(self._block):
            block_stop = max(stop, start + BLOCK_BYTES) if self.read_ahead_bytes else stop
            self._block = self.source.read(start, block_stop, start + self.read_ahead_bytes)
            self._block_start = start
        return self._block[start - self._block_start : stop - self._block_start]

    def _find_data(self, packet: DemuxedPacket) -> int:
        """Where the packet's bytes lie in the file, or -1 if they don't lie there in one piece.

        They are first sought as far behind the packet's position as the last packet's were.
        """
        if packet.position < 0:
            return -1
        start = packet.position + self._data_offset
        if self._read(start, start + len(packet.data)) != packet.data:
            nearby = self._read(packet.position, packet.position + HEADER_BYTES + len(packet.data))
            self._data_offset = nearby.find(packet.data)
        return -1 if self._data_offset < 0 else packet.position + self._data_offset

    def _check_framing(self, number: int, position: int, start: int) -> None:
        """Check the container's structure between the last packet and this one, and flag both at a hole."""
        if self.container == "mpegts" and position > self._highest_position:
            stop = min(position, self._highest_position + MOST_FRAMING_BYTES)
            if not framing.transport_is_intact(self._read(self._highest_position, stop)):
                self._damage_flags += [(number - 1, INCOMPLETE), (number, FOLLOWS_HOLE)]
        elif self.container in FRAMED and self.by_position and start - self._previous_end > 20:
            between = self._read(self._previous_end, min(start, self._previous_end + MOST_FRAMING_BYTES))
            bytes_to_hole = framing.first_break(self.container, between, self._previous_size)
            if bytes_to_hole is None:
                return
            if bytes_to_hole <= 1:  # the hole may begin within the last packet
                self._damage_flags.append((number - 1, INCOMPLETE))
            self._damage_flags.append((number, FOLLOWS_HOLE))
