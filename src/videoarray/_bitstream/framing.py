"""A container's own framing: is it intact between two packets, and is the file as long as it says?

Demuxers step over a hole without a word, so that the packets after it would pass for intact ones.
"""

import re
import struct
from collections.abc import Callable
from itertools import pairwise

Read = Callable[[int, int], bytes]
_SEGMENT = 0x18538067
# The ids of Matroska's elements: those that are entered, and those that are stepped over.
_EBML_MASTERS = (_SEGMENT, 0x1F43B675, 0xA0)  # segment, cluster, block group
_EBML_LEAVES = (
    *(0xA3, 0xA7, 0xAB, 0xAF, 0xE7, 0x5854),  # in a cluster
    *(0x8E, 0x9B, 0xA1, 0xA4, 0xFA, 0xFB, 0xFD, 0x75A1, 0x75A2),  # in a block group
    *(0xBF, 0xEC),  # a checksum, and padding
    *(0x1043A770, 0x114D9B74, 0x1254C367, 0x1549A966, 0x1654AE6B, 0x1941A469, 0x1A45DFA3, 0x1C53BB6B),
)
_AVI_CHUNK_NAME = re.compile(rb"\d\d[a-zA-Z_\d]{2}|ix\d\d|JUN[KQ]|LIST|RIFF|idx1|indx")
_FLV_TAG_TYPES = (8, 9, 18)  # audio, video and script
TS_PACKET_BYTES = (188, 192, 204)
_TS_SYNC_BYTE = b"\x47"
# Masks for the first four bytes of a transport packet.
_TS_START = 0x400000  # a frame begins in it
_TS_STREAM = 0x1FFF00
_TS_ADAPTATION = 0x20  # a field of variable length comes before the payload
_TS_PAYLOAD = 0x10
_TS_COUNTER = 0x0F


def first_break(container: str, between: bytes, previous_size: int) -> int | None:
    """The offset at which the framing fails in the bytes `between` two packets, or None if it is intact.

    `previous_size` is the size of the packet before, which in an AVI is padded to an even number.
    """
    step_size = {"matroska,webm": _matroska_step, "avi": _avi_step, "flv": _flv_step}[container]
    offset = previous_size % 2 if container == "avi" else 0
    while offset < len(between):
        size = step_size(between[offset : offset + 16])
        if size is None:
            return offset
        offset += size
    return None


def ebml_element(head: bytes) -> tuple[int, int, int | None]:
    """A Matroska element's id, the size of its header, and the size of its body if that is known.

    The id and the size each take one byte more than they have leading zero bits.
    """
    id_bytes = 9 - sum(head[:1]).bit_length()  # `sum` gives the byte, or 0 past the end
    size_bytes = 9 - sum(head[id_bytes : id_bytes + 1]).bit_length()
    header_bytes = id_bytes + size_bytes
    all_ones = (1 << (7 * size_bytes)) - 1  # which stands for an unknown size
    body_bytes = int.from_bytes(head[id_bytes:header_bytes]) & all_ones
    return int.from_bytes(head[:id_bytes]), header_bytes, None if body_bytes == all_ones else body_bytes


def _matroska_step(head: bytes) -> int | None:
    """The distance from a Matroska element to the next, or into it. None if `head` begins no known one."""
    element_id, header_bytes, body_bytes = ebml_element(head)
    if element_id in _EBML_MASTERS:
        return header_bytes
    if element_id in _EBML_LEAVES and body_bytes is not None:
        return header_bytes + body_bytes
    return None


def _avi_step(head: bytes) -> int | None:
    """The distance from an AVI chunk to the next, or into a list of them. None if `head` begins no chunk."""
    if not _AVI_CHUNK_NAME.match(head):
        return None
    if head[:4] in (b"LIST", b"RIFF"):
        return 12
    body_bytes = int.from_bytes(head[4:8], "little")
    return 8 + body_bytes + body_bytes % 2


def _flv_step(head: bytes) -> int | None:
    """The distance from an FLV tag to the next, or None. `head` begins with the size of the tag before."""
    tag_type = sum(head[4:5]) & 31
    if tag_type not in _FLV_TAG_TYPES:
        return None
    return 4 + 11 + int.from_bytes(head[5:8])  # that size, the tag's header, and its body


def transport_is_intact(span: bytes) -> bool:
    """True if bytes of an MPEG-TS that begin at a transport packet have all their sync bytes."""
    return _transport_grid(span) is not None


def transport_loses_data(span: bytes) -> bool:
    """True if data is missing from the stream to which the first transport packet in `span` belongs.

    The signs are a continuity counter that skips a number, and a frame that begins without a start code.
    """
    grid = _transport_grid(span)
    if grid is None:
        return False
    first_sync, packet_bytes = grid
    stream = int.from_bytes(span[first_sync : first_sync + 4]) & _TS_STREAM
    counters = []
    for start in range(first_sync, len(span) - 3, packet_bytes):
        header = int.from_bytes(span[start : start + 4])
        if header & _TS_STREAM != stream or not header & _TS_PAYLOAD:
            continue
        counters.append(header & _TS_COUNTER)
        if header & _TS_START:
            payload = start + 4
            if header & _TS_ADAPTATION:  # its first byte is its length
                payload += 1 + sum(span[payload : payload + 1])
            if not b"\0\0\1".startswith(span[payload : payload + 3]):  # `span` may end within the code
                return True
    return any((after - before) % 16 > 1 for before, after in pairwise(counters))


def _transport_grid(span: bytes) -> tuple[int, int] | None:
    """The offset of the first sync byte and the size of a transport packet, if some such grid fits."""
    for packet_bytes in TS_PACKET_BYTES:
        for first_sync in (0, 4):  # in M2TS, four bytes of time come first
            if not span[first_sync::packet_bytes].strip(_TS_SYNC_BYTE):
                return first_sync, packet_bytes
    return None


def break_after(container: str, read: Read, start: int, stop: int) -> int | None:
    """The offset from `start`, where the last packet ends, at which the framing fails before `stop`.

    That is a hole after which the demuxer found no more packets. None if there is no such hole.
    """
    if container not in ("matroska,webm", "flv"):
        return None
    if container == "matroska,webm":
        stop = min(stop, _segment_end(read) or stop)
    if start >= stop:
        return None
    offset = first_break(container, read(start, stop), 0)
    if offset is None or start + offset + 16 > stop:  # too few bytes are left to judge by
        return None
    return offset


def _segment_end(read: Read) -> int | None:
    """Where a Matroska file says that it ends, or None if it does not say."""
    _, header_bytes, body_bytes = ebml_element(read(0, 16))  # the EBML header, which the segment follows
    start = header_bytes + (body_bytes or 0)
    element_id, header_bytes, body_bytes = ebml_element(read(start, start + 16))
    if element_id == _SEGMENT and body_bytes:
        return start + header_bytes + body_bytes
    return None


def is_cut_short(container: str, read: Read, size: int) -> bool:
    """True if the container's framing shows that the file should be longer than `size` bytes."""
    if container == "mpegts":
        return _ends_within_transport_packet(read, size)
    if container == "flv":
        return not _ends_with_whole_flv_tag(read, size) or _stated_flv_size(read) > size
    if container == "matroska,webm":
        return (_segment_end(read) or 0) > size
    if container == "avi":
        return _stated_avi_size(read) > size
    return False


def _ends_within_transport_packet(read: Read, size: int) -> bool:
    grid = _transport_grid(read(0, 16 * max(TS_PACKET_BYTES)))
    if grid is None:
        return all(size % packet_bytes for packet_bytes in TS_PACKET_BYTES)
    _, packet_bytes = grid
    return size % packet_bytes != 0


def _ends_with_whole_flv_tag(read: Read, size: int) -> bool:
    """Each tag is followed by its size, so the last four bytes must lead back to a tag of that size."""
    last_tag_bytes = int.from_bytes(read(max(0, size - 4), size))
    last_tag = size - 4 - last_tag_bytes
    return last_tag >= 4 and _flv_step(read(last_tag - 4, last_tag + 12)) == size - last_tag


def _stated_flv_size(read: Read) -> float:
    """The `filesize` in the onMetaData tag that opens the file, or 0. A live recording has none."""
    first_tag = int.from_bytes(read(5, 9)) + 4
    head = read(first_tag, first_tag + 4)
    if head[:1] != b"\x12":  # it is no script tag
        return 0
    body = read(first_tag + 11, first_tag + 11 + int.from_bytes(head[1:]))
    _, _, value = body.partition(b"\0\x08filesize\0")
    if len(value) < 8:
        return 0
    (file_size,) = struct.unpack_from(">d", value)
    return float(file_size)


def _stated_avi_size(read: Read) -> int:
    """Where the last of an AVI's RIFF chunks says that it ends. A large file has several."""
    end = 0
    while True:
        head = read(end, end + 8)
        if head[:4] != b"RIFF":
            return end
        end += 8 + int.from_bytes(head[4:], "little")
