"""The bytes of packet number n: straight from the file where possible, else through a demuxer."""

import zlib
from collections.abc import Iterator
from typing import Any

import av
import numpy as np

from videoarray._decoding.demuxer import Demuxer, SourceFile
from videoarray._decoding.stream import NeedsEarlierPackets, Stream
from videoarray._model.errors import VideoError
from videoarray._model.index import Ints

LOCAL_BLOCK_BYTES = 2**18
REMOTE_BLOCK_BYTES = 2**26
SEEKS_BY_BYTE = ("mpegts", "mpeg")
PACKET_START_BYTES = 2048
READ_ON_PACKETS = 16  # passing over this few is cheaper than a seek


def checksum(packet: bytes) -> int:
    return zlib.crc32(packet[-512:], zlib.crc32(packet[:512]))


class PacketsByPosition:
    """A reader of packets that lie in the file in one piece, where the index says."""

    def __init__(self, stream: Stream) -> None:
        self._source, self._index = stream.source, stream.index
        self._start, self._block = 0, b""

    def get(self, number: int, stop: int) -> bytes:
        """Packet `number`; those up to `stop` are likely to be asked for next."""
        positions, sizes = self._index.packet_positions, self._index.packet_sizes
        start, size = positions.item(number), sizes.item(number)
        if not self._start <= start <= start + size <= self._start + len(self._block):
            end = start + size
            if stop > number + 1:
                most = LOCAL_BLOCK_BYTES if self._source.place.local else REMOTE_BLOCK_BYTES
                ends = positions[number:stop][:16384] + sizes[number:stop][:16384]
                end = int(ends[ends <= start + most].max(initial=end))
            self._start, self._block = start, self._source.read(start, end)
        return self._block[start - self._start : start - self._start + size]

    def primer(self) -> bytes:
        start, size = self._index.header.primer
        return self._source.read(start, start + size)

    def rest(self) -> None:
        self._block = b""


class PacketsByDemuxing:
    """A reader of packets through a demuxer. Seeks are inexact, so it checks each against the index."""

    def __init__(self, stream: Stream) -> None:
        self._source, self._index = stream.source, stream.index
        self._earliest = -stream.first_frame  # about the file's first packet, where the index is a part
        self._demuxer: Demuxer | None = None
        self._packets: Iterator[Any] = iter(())
        self._next = -READ_ON_PACKETS - 1

    def get(self, number: int, stop: int) -> bytes:
        if 0 <= number - self._next <= READ_ON_PACKETS and (data := self._read_on(number, stop)):
            return data
        back = 0
        while True:
            anchor = number - back if number - back >= self._earliest else None
            if self._seek(anchor, stop) and (data := self._recognise(number, stop, anchor is None)):
                return data
            if anchor is None and self._earliest:
                raise NeedsEarlierPackets
            if anchor is None:
                raise VideoError(
                    f"{self._source.place}: the demuxer does not give the packets that it gave when the file "
                    "was indexed. Open it with index=False."
                )
            back = 4 * back + 4

    def primer(self) -> bytes:
        self._seek(None, 0)
        self._next = -READ_ON_PACKETS - 1
        size = self._index.header.primer[1]
        return next((bytes(packet) for packet in self._packets if packet.size == size), b"")

    def rest(self) -> None:
        """Free the bytes that were read ahead. The demuxer stays open, since the next GOP may follow."""
        if self._demuxer:
            self._demuxer.file.block = b""

    def _seek(self, anchor: int | None, stop: int) -> bool:
        """Go to about packet `anchor`, or with None to the start of the file."""
        header = self._index.header
        if anchor is None or self._demuxer is None:
            self._open(thoroughly=anchor is None)
        assert self._demuxer is not None
        container, file = self._demuxer.container, self._demuxer.file
        by_id = header.container in SEEKS_BY_BYTE
        number = header.stream_id if by_id else header.stream_position
        matching = [s for s in container.streams if (s.id if by_id else s.index) == number]
        if not matching:
            return False
        if anchor is not None:
            self._read_ahead(max(0, anchor), stop)
            try:
                with file.guarded():
                    if by_id:
                        position = _value_at(self._index.packet_positions, anchor)
                        container.seek(max(0, position), unsupported_byte_offset=True)
                    else:
                        container.seek(_value_at(self._index.packet_ticks, anchor), stream=matching[0])
            except av.FFmpegError:
                return False
        self._packets = self._demuxer.packets(matching[:1], batch=1)
        return True

    def _open(self, thoroughly: bool) -> None:
        if self._demuxer:
            self._demuxer.close()
        header, self._demuxer = self._index.header, None
        briefly = {"probesize": "32768", "skip_estimate_duration_from_pts": "1", "fflags": "-genpts"}
        file = SourceFile(self._source, header.patches)
        try:
            self._demuxer = Demuxer(file, header.container.split(",")[0], **({} if thoroughly else briefly))
        except av.FFmpegError as error:
            if thoroughly:
                raise VideoError(f"{self._source.place}: cannot be opened again ({error.strerror})") from None
            self._open(thoroughly=True)

    def _read_ahead(self, number: int, stop: int) -> None:
        if self._demuxer and not self._source.place.local:
            positions = self._index.packet_positions
            here = int(positions[number])
            # A parser ends a packet at the next, which the demuxer ends at the start of the one after that.
            end = int(positions[stop + 1]) + PACKET_START_BYTES if stop + 1 < len(positions) else -1
            end = end if end > here else self._source.size
            self._demuxer.file.reach = min(end, here + REMOTE_BLOCK_BYTES)

    def _recognise(self, number: int, stop: int, from_start: bool) -> bytes | None:
        """Read until a packet is beyond doubt one of the index, then count on from it."""
        index = self._index
        position, last_position = -1, index.packet_positions[number : number + 256].max()
        for count, packet in enumerate(self._packets):
            data = bytes(packet)
            position = position if packet.pos is None else packet.pos
            if from_start and count == 0 and self._is(0, data) and position == index.packet_positions[0]:
                same = np.zeros(1, np.int64)
            elif position >= 0:
                same = np.flatnonzero(index.packet_positions == position)
                same = same[index.packet_checksums[same] == checksum(data)]
            else:
                continue
            if len(same) == 1 and self._is(int(same[0]), data):
                self._next = int(same[0]) + 1
                if self._next > number:
                    return data if self._next == number + 1 else None
                return self._read_on(number, stop)
            if position > last_position >= 0:
                break
        return None

    def _read_on(self, number: int, stop: int) -> bytes | None:
        self._read_ahead(number, stop)
        for packet in self._packets:
            if not self._is(self._next, data := bytes(packet)):
                break
            self._next += 1
            if self._next > number:
                return data
        self._next = -READ_ON_PACKETS - 1
        return None

    def _is(self, number: int, data: bytes) -> bool:
        sizes, checksums = self._index.packet_sizes, self._index.packet_checksums
        return bool(sizes[number] == len(data) and checksums[number] == checksum(data))


def _value_at(values: Ints, packet: int) -> int:
    """A packet's position or ticks; an estimate for a packet before the first of the index."""
    if packet >= 0:
        return int(values[packet])
    first, last = int(values[0]), int(values[-1])
    return max(-(2**62), first + packet * max(1, (last - first) // len(values)))
