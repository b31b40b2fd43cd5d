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
MOST_BLOCK_PACKETS = 16384
SEEKS_BY_BYTE = ("mpegts", "mpeg")  # containers; all others seek by time
PACKET_START_BYTES = 2048
READ_ON_PACKETS = 16  # passing over this few is cheaper than a seek
_LOST = -READ_ON_PACKETS - 1  # as a demuxer's next packet: so far before any that it must seek


def checksum(packet: bytes) -> int:
    """A quick checksum, of a packet's two ends, by which it is recognised after a seek."""
    return zlib.crc32(packet[-512:], zlib.crc32(packet[:512]))


class PacketsByPosition:
    """A reader of packets that lie in the file in one piece, where the index says."""

    def __init__(self, stream: Stream) -> None:
        self._source = stream.source
        self._index = stream.index
        self._block = b""  # the bytes that were read last, which may hold later packets too
        self._block_start = 0

    def get(self, number: int, stop: int) -> bytes:
        """Return the bytes of packet `number`. The packets up to `stop` are likely to be asked for next."""
        start = self._index.packet_positions.item(number)
        end = start + self._index.packet_sizes.item(number)
        if not self._block_start <= start <= end <= self._block_start + len(self._block):
            block_end = self._block_end(number, stop) if stop > number + 1 else end
            self._block = self._source.read(start, block_end)
            self._block_start = start
        return self._block[start - self._block_start : end - self._block_start]

    def _block_end(self, number: int, stop: int) -> int:
        """Where to end a read of packet `number`, to bring as many up to `stop` as fit in a block."""
        packets = slice(number, min(stop, number + MOST_BLOCK_PACKETS))
        starts = self._index.packet_positions[packets]
        ends = starts + self._index.packet_sizes[packets]
        most_bytes = LOCAL_BLOCK_BYTES if self._source.place.local else REMOTE_BLOCK_BYTES
        return int(ends[ends <= starts.item(0) + most_bytes].max(initial=ends.item(0)))

    def primer(self) -> bytes:
        """Read the packet of the file's first keyframe, which some decoders must see before any other."""
        start, size = self._index.header.primer
        return self._source.read(start, start + size)

    def free_read_ahead(self) -> None:
        """Free the bytes that were read ahead."""
        self._block = b""


class PacketsByDemuxing:
    """A reader of packets through a demuxer. Seeks are inexact, so it checks each against the index."""

    def __init__(self, stream: Stream) -> None:
        self._source = stream.source
        self._index = stream.index
        # About the number of the file's first packet. It is negative if the index is of a later part.
        self._file_first_packet = -stream.first_frame
        self._demuxer: Demuxer | None = None
        self._packets: Iterator[Any] = iter(())
        self._next_number = _LOST  # of the packet that `_packets` gives next

    def get(self, number: int, stop: int) -> bytes:
        """Return the bytes of packet `number`. The packets up to `stop` are likely to be asked for next.

        A seek may land too late, so it is tried ever further back, and at last from the start of the file.
        """
        if 0 <= number - self._next_number <= READ_ON_PACKETS:
            data = self._read_on_to(number, stop)
            if data:
                return data

        packets_back = 0
        while number - packets_back >= self._file_first_packet:
            data = self._seek_and_read(number - packets_back, number, stop)
            if data:
                return data
            packets_back = 4 * packets_back + 4

        data = self._seek_and_read(None, number, stop)
        if data:
            return data
        if self._file_first_packet:
            raise NeedsEarlierPackets
        raise VideoError(
            f"{self._source.place}: the demuxer does not give the packets that it gave when the file "
            "was indexed. Open it with index=False."
        )

    def primer(self) -> bytes:
        """Read the packet of the file's first keyframe, which some decoders must see before any other."""
        self._seek(None, 0)
        self._next_number = _LOST
        _, primer_size = self._index.header.primer
        for packet in self._packets:
            if packet.size == primer_size:
                return bytes(packet)
        return b""

    def free_read_ahead(self) -> None:
        """Free the bytes that were read ahead. The demuxer stays open, since the next GOP may follow."""
        if self._demuxer:
            self._demuxer.file.block = b""

    def _seek_and_read(self, seek_target: int | None, number: int, stop: int) -> bytes | None:
        """Seek to packet `seek_target` or the file's start, and read on to `number`. None on a miss."""
        if not self._seek(seek_target, stop):
            return None
        return self._find_after_seek(number, stop, is_at_file_start=seek_target is None)

    def _seek(self, target: int | None, stop: int) -> bool:
        """Go to about packet `target`, or with None to the start of the file. Return False if that fails."""
        if target is None or self._demuxer is None:
            self._open(thoroughly=target is None)
        assert self._demuxer is not None
        index = self._index
        container = self._demuxer.container
        seeks_by_byte = index.header.container in SEEKS_BY_BYTE
        if seeks_by_byte:  # these list their streams as they meet them, so only ids are stable
            matching = [stream for stream in container.streams if stream.id == index.header.stream_id]
        else:
            matching = [
                stream for stream in container.streams if stream.index == index.header.stream_position
            ]
        if not matching:
            return False
        video_stream = matching[0]

        if target is not None:
            self._plan_remote_fetch(max(0, target), stop)
            try:
                with self._demuxer.file.guarded():
                    if seeks_by_byte:
                        position = _value_at(index.packet_positions, target)
                        container.seek(max(0, position), unsupported_byte_offset=True)
                    else:
                        container.seek(_value_at(index.packet_ticks, target), stream=video_stream)
            except av.FFmpegError:
                return False
        self._packets = self._demuxer.packets([video_stream], batch=1)
        return True

    def _open(self, thoroughly: bool) -> None:
        """Open a new demuxer. Unless `thoroughly`, first try one that probes very little of the file."""
        if self._demuxer:
            self._demuxer.close()
        self._demuxer = None
        header = self._index.header
        format_name = header.container.split(",")[0]
        options = {}
        if not thoroughly:
            options = {"probesize": "32768", "skip_estimate_duration_from_pts": "1", "fflags": "-genpts"}
        file = SourceFile(self._source, header.patches)
        try:
            self._demuxer = Demuxer(file, format_name, **options)
        except av.FFmpegError as error:
            if thoroughly:
                raise VideoError(f"{self._source.place}: cannot be opened again ({error.strerror})") from None
            self._open(thoroughly=True)

    def _plan_remote_fetch(self, number: int, stop: int) -> None:
        """For a remote file, make the next request bring all the packets from `number` up to `stop`."""
        if not self._demuxer or self._source.place.local:
            return
        positions = self._index.packet_positions
        start_byte = int(positions[number])
        # A parser ends a packet at the next, which the demuxer ends at the start of the one after that.
        stop_byte = int(positions[stop + 1]) + PACKET_START_BYTES if stop + 1 < len(positions) else -1
        if stop_byte <= start_byte:  # there is no such packet, or its position is unknown
            stop_byte = self._source.size
        self._demuxer.file.fetch_until = min(stop_byte, start_byte + REMOTE_BLOCK_BYTES)

    def _find_after_seek(self, number: int, stop: int, is_at_file_start: bool) -> bytes | None:
        """Read until a packet is beyond doubt one of the index, then count on from it to packet `number`.

        Returns None if the demuxer is already past that packet, or gives none that can be recognised.
        """
        index = self._index
        give_up_position = index.packet_positions[number : number + 256].max()
        position = -1  # the last that the demuxer told
        for count, packet in enumerate(self._packets):
            data = bytes(packet)
            if packet.pos is not None:
                position = packet.pos
            is_first_of_file = is_at_file_start and count == 0
            if is_first_of_file and self._is_packet(0, data) and position == index.packet_positions[0]:
                recognised: int | None = 0
            else:
                recognised = self._recognise(data, position)

            if recognised is not None:
                self._next_number = recognised + 1
                if recognised < number:
                    return self._read_on_to(number, stop)
                return data if recognised == number else None
            if position > give_up_position >= 0:
                break
        return None

    def _recognise(self, data: bytes, position: int) -> int | None:
        """The number of the packet with these bytes at this position. None unless exactly one fits."""
        if position < 0:
            return None
        candidates = np.flatnonzero(self._index.packet_positions == position)
        candidates = candidates[self._index.packet_checksums[candidates] == checksum(data)]
        if len(candidates) == 1 and self._is_packet(int(candidates[0]), data):
            return int(candidates[0])
        return None

    def _read_on_to(self, number: int, stop: int) -> bytes | None:
        """Demux up to packet `number` and return it. None if any packet on the way differs from the index."""
        self._plan_remote_fetch(number, stop)
        for packet in self._packets:
            data = bytes(packet)
            if not self._is_packet(self._next_number, data):
                break
            self._next_number += 1
            if self._next_number > number:
                return data
        self._next_number = _LOST
        return None

    def _is_packet(self, number: int, data: bytes) -> bool:
        """True if `data` has the size and the checksum that the index lists for packet `number`."""
        index = self._index
        return bool(
            index.packet_sizes[number] == len(data) and index.packet_checksums[number] == checksum(data)
        )


def _value_at(values: Ints, packet: int) -> int:
    """Look up a packet's position or timestamp. Extrapolate for a packet before the first of the index."""
    if packet >= 0:
        return int(values[packet])
    first, last = int(values[0]), int(values[-1])
    mean_step = max(1, (last - first) // len(values))
    return max(-(2**62), first + packet * mean_step)
