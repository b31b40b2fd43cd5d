"""One row for each packet, gathered from a demuxer."""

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
LONGEST_STRETCH = 2**24
SPLIT_PACKETS = ("mpegts", "mpeg", "asf", "ogg", "rm")
FRAMED = ("matroska,webm", "avi", "flv")


class Row(NamedTuple):
    """One packet as the demuxer gave it."""

    data: bytes
    position: int = -1
    pts: float = math.nan
    dts: float = math.nan
    is_key: bool = False
    flags: int = 0
    side_data: tuple[tuple[str, bytes], ...] = ()
    duration: int = 0


def rows_of(packets: Iterator[Any]) -> Iterator[Row]:
    for packet in packets:
        position, pts, dts = packet.pos, packet.pts, packet.dts
        yield Row(
            bytes(packet),
            -1 if position is None else position,
            math.nan if pts is None else pts,
            math.nan if dts is None else dts,
            packet.is_keyframe,
            EDITED_OUT * packet.is_discard | INCOMPLETE * packet.is_corrupt,
            tuple((k, bytes(packet.get_sidedata(k))) for k in DECODER_SIDE_DATA if packet.has_sidedata(k)),
            packet.duration or 0,
        )


@dataclass
class Keys:
    """The packets that the container calls keyframes."""

    packets: list[int] = field(default_factory=list)
    clean: list[bool | None] = field(default_factory=list)
    preambles: list[bytes] = field(default_factory=list)
    inspected: bool = True

    def add(self, number: int, packet: bytes, syntax: Syntax) -> None:
        preamble = syntax.preamble()
        self.packets.append(number)
        self.clean.append(syntax.starts_cleanly(packet))
        self.preambles.append(self.preambles[-1] if self.preambles[-1:] == [preamble] else preamble)

    def readable(self) -> list[int]:
        """The keyframes without the garbled packets, which FFmpeg's parsers may call keyframes."""
        if not self.inspected or True not in self.clean:
            return self.packets
        return [packet for packet, clean in zip(self.packets, self.clean, strict=True) if clean is not None]


@dataclass
class Table:
    """A stream's packets in the order of decoding, as parallel arrays."""

    positions: Ints
    sizes: Ints
    pts: Floats  # ticks; NaN where there is none
    dts: Floats
    flags: Ints
    checksums: Ints
    keys: Keys
    side_data: list[list[Any]]
    by_position: bool = True
    last_ticks: int = 0  # how long the packet with the latest pts lasts; 0 if that is unknown


class ColourWatch:
    """A check of the headers for Note [Changing colour tags]. It decodes only if there are several sets."""

    def __init__(self, decoder: str, extradata: bytes) -> None:
        self._decoder, self.extradata = decoder, extradata
        self._seen: set[tuple[bytes, bytes]] = set()
        self._unread: dict[tuple[bytes, bytes], bytes] = {}
        self._tags: set[tuple[int, int]] = set()

    @property
    def found_change(self) -> bool:
        return len(self._tags) > 1

    def note_keyframe(self, packet: bytes, syntax: Syntax) -> None:
        if self.found_change or (headers := (self.extradata, syntax.colour_headers(packet))) in self._seen:
            return
        self._seen.add(headers)
        self._unread[headers] = syntax.preamble() + packet
        while self._unread and len(self._seen) > 1:
            headers, data = self._unread.popitem()
            decoder = Decoder(self._decoder, {}, headers[0], 1, strict=False)
            try:
                decoder.decode(make_packet(data, 0, is_key=True))
            except av.FFmpegError as error:  # damage is no reason to play the file; a later keyframe may tell
                check_memory(decoder.context.height * decoder.context.width, error)
                self._seen.remove(headers)
            else:
                self._tags.add((int(decoder.context.color_range), int(decoder.context.colorspace)))


class TableBuilder:
    """A table in the making. It finds each packet in the file, and reads its headers and framing."""

    def __init__(self, source: Source, container: str, syntax: Syntax, colours: ColourWatch) -> None:
        self.source, self.container, self.syntax, self.colours = source, container, syntax, colours
        self.keys, self.first_packet = Keys(), b""
        self.read_ahead = 0
        self.side_data: list[list[Any]] = []
        self.by_position = container not in SPLIT_PACKETS
        self._integers, self._stamps = array("q"), array("d")
        self._breaks: list[tuple[int, int]] = []  # packet, flag
        self._offset = self._position = self._end = self._size = 0
        self._block_start, self._block = 0, b""
        self._latest = -math.inf, 0  # a pts, and that packet's duration

    def __len__(self) -> int:
        return len(self._stamps) // 2

    def add(self, row: Row) -> None:
        number, data, syntax = len(self), row.data, self.syntax
        for kind, value in row.side_data:
            self.side_data.append([number, kind, value.hex()])
            if kind == "new_extradata":
                syntax.note_extradata(value)
                self.colours.extradata = value
        syntax.note_headers(data)
        syntax.note_picture(data, row.is_key)
        if row.is_key:
            self.keys.add(number, data, syntax)
            self.colours.note_keyframe(data, syntax)
        self.first_packet = self.first_packet or data
        start = self._locate(row) if self.by_position else -1
        self.by_position = start >= 0
        if number:
            self._check_framing(number, row.position, start)
        self._integers.extend((row.position, start, len(data), row.flags, checksum(data)))
        self._stamps.extend((row.pts, row.dts))
        if row.pts >= self._latest[0] and not row.flags & EDITED_OUT:
            self._latest = row.pts, row.duration
        self._position = max(row.position, self._position)
        self._end, self._size = start + len(data), len(data)

    def table(self) -> Table:
        integers = np.array(self._integers, np.int64).reshape(-1, 5)
        positions, starts, sizes, flags, checksums = integers.T.copy()
        pts, dts = np.array(self._stamps).reshape(-1, 2).T.copy()
        if self.container == "mpegts":
            flags = self._transport_flags(flags)
        for number, flag in self._breaks:
            flags[number] |= flag
        # A packet that begins inside another's chunk has no position, and goes by that one's.
        latest = np.maximum.accumulate(np.where(positions < 0, 0, np.arange(len(positions))))
        positions = starts if self.by_position else positions[latest]
        columns = positions, sizes, pts, dts, flags, checksums
        return Table(*columns, self.keys, self.side_data, self.by_position, self._latest[1])

    def _transport_flags(self, flags: Ints) -> Ints:
        """A TS parser flags the packet before a skipped count. Move that on, unless streams join there."""
        moved = np.zeros_like(flags)
        for number in np.flatnonzero(flags & INCOMPLETE).tolist():
            if number + 2 not in self.keys.packets:
                moved[min(number + 1, len(flags) - 1)] = INCOMPLETE
        return moved

    def _read(self, start: int, stop: int) -> bytes:
        if not self._block_start <= start <= stop <= self._block_start + len(self._block):
            end = max(stop, start + BLOCK_BYTES) if self.read_ahead else stop
            self._block_start, self._block = start, self.source.read(start, end, start + self.read_ahead)
        return self._block[start - self._block_start : stop - self._block_start]

    def _locate(self, row: Row) -> int:
        """Where the packet's bytes lie in the file, or -1 if they don't lie there in one piece."""
        if row.position < 0:
            return -1
        start = row.position + self._offset
        if self._read(start, start + len(row.data)) != row.data:
            near = self._read(row.position, row.position + HEADER_BYTES + len(row.data))
            self._offset = near.find(row.data)
        return -1 if self._offset < 0 else row.position + self._offset

    def _check_framing(self, number: int, position: int, start: int) -> None:
        if self.container == "mpegts" and position > self._position:
            stretch = self._read(self._position, min(position, self._position + LONGEST_STRETCH))
            if not framing.transport_is_intact(stretch):
                self._breaks += [(number - 1, INCOMPLETE), (number, FOLLOWS_HOLE)]
        elif self.container in FRAMED and self.by_position and start - self._end > 20:
            between = self._read(self._end, min(start, self._end + LONGEST_STRETCH))
            if (at := framing.first_break(self.container, between, self._size)) is not None:
                self._breaks += [(number - 1, INCOMPLETE * (at <= 1)), (number, FOLLOWS_HOLE)]
