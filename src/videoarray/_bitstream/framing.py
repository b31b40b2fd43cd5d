"""A container's own framing: is it intact between two packets, and is the file as long as it says?

Demuxers step over a hole without a word, so that the packets after it would pass for sound ones.
"""

import re
import struct
from collections.abc import Callable
from itertools import pairwise

Read = Callable[[int, int], bytes]
_SEGMENT = 0x18538067
_EBML_MASTERS = (_SEGMENT, 0x1F43B675, 0xA0)  # segment, cluster, block group
_EBML_LEAVES = (
    *(0xA3, 0xA7, 0xAB, 0xAF, 0xE7, 0x5854),  # in a cluster
    *(0x8E, 0x9B, 0xA1, 0xA4, 0xFA, 0xFB, 0xFD, 0x75A1, 0x75A2),  # in a block group
    *(0xBF, 0xEC),  # a checksum, and padding
    *(0x1043A770, 0x114D9B74, 0x1254C367, 0x1549A966, 0x1654AE6B, 0x1941A469, 0x1A45DFA3, 0x1C53BB6B),
)
_CHUNK_NAME = re.compile(rb"\d\d[a-zA-Z_\d]{2}|ix\d\d|JUN[KQ]|LIST|RIFF|idx1|indx")
TS_PACKET_BYTES = (188, 192, 204)
_TS_START, _TS_STREAM, _TS_ADAPTATION, _TS_PAYLOAD = 0x400000, 0x1FFF00, 0x20, 0x10  # in a packet's header


def first_break(container: str, between: bytes, previous_size: int) -> int | None:
    """Where the framing fails in the bytes from the end of one packet to the start of the next."""
    step = {"matroska,webm": _matroska_step, "avi": _avi_step, "flv": _flv_step}[container]
    at = previous_size % 2 if container == "avi" else 0
    while at < len(between):
        if (size := step(between[at : at + 16])) is None:
            return at
        at += size
    return None


def ebml_element(head: bytes) -> tuple[int, int, int | None]:
    """A Matroska element's type, the size of its header, and the size of its body if that is known."""
    id_bytes = 9 - sum(head[:1]).bit_length()
    size_bytes = 9 - sum(head[id_bytes : id_bytes + 1]).bit_length()
    mask = (1 << 7 * size_bytes) - 1
    size = int.from_bytes(head[id_bytes : id_bytes + size_bytes]) & mask
    return int.from_bytes(head[:id_bytes]), id_bytes + size_bytes, None if size == mask else size


def _matroska_step(head: bytes) -> int | None:
    kind, header, size = ebml_element(head)
    if kind in _EBML_MASTERS:
        return header
    return header + size if kind in _EBML_LEAVES and size is not None else None


def _avi_step(head: bytes) -> int | None:
    if not _CHUNK_NAME.match(head):
        return None
    size = int.from_bytes(head[4:8], "little")
    return 12 if head[:4] in (b"LIST", b"RIFF") else 8 + size + size % 2


def _flv_step(head: bytes) -> int | None:
    return 15 + int.from_bytes(head[5:8]) if sum(head[4:5]) & 31 in (8, 9, 18) else None


def transport_is_intact(span: bytes) -> bool:
    """True if a stretch that begins at a transport packet has all its sync bytes."""
    return _transport_grid(span) is not None


def transport_loses_data(span: bytes) -> bool:
    """True if the stream whose packet begins this stretch skips a count, or has a frame with no header."""
    first, size = _transport_grid(span) or (len(span), 1)
    stream, counters = int.from_bytes(span[first : first + 4]) & _TS_STREAM, []
    for at in range(first, len(span) - 3, size):
        head = int.from_bytes(span[at : at + 4])
        if head & _TS_STREAM == stream and head & _TS_PAYLOAD:
            counters.append(head % 16)
            payload = at + (5 + sum(span[at + 4 : at + 5]) if head & _TS_ADAPTATION else 4)
            if head & _TS_START and not b"\0\0\1".startswith(span[payload : payload + 3]):
                return True
    return any((b - a) % 16 > 1 for a, b in pairwise(counters))


def _transport_grid(span: bytes) -> tuple[int, int] | None:
    """Where the first sync byte lies, and how far apart they all are."""
    grids = ((at, size) for size in TS_PACKET_BYTES for at in (0, 4) if not span[at::size].strip(b"\x47"))
    return next(grids, None)


def break_after(container: str, read: Read, start: int, stop: int) -> int | None:
    """Where the framing fails after the last packet, which ends at `start`: a hole with no way on."""
    if container == "matroska,webm":
        stop = min(stop, _segment_end(read) or stop)
    elif container != "flv":
        return None
    at = first_break(container, read(start, stop), 0) if start < stop else None
    return None if at is None or start + at + 16 > stop else at


def _segment_end(read: Read) -> int | None:
    _, header, body = ebml_element(read(0, 16))
    start = header + (body or 0)
    kind, header, body = ebml_element(read(start, start + 16))
    return start + header + body if kind == _SEGMENT and body else None


def _flv_size(read: Read) -> float:
    """The `filesize` in the onMetaData tag that opens the file, or 0. A live recording has none."""
    start = int.from_bytes(read(5, 9)) + 4
    if (head := read(start, start + 4))[:1] != b"\x12":
        return 0
    body = read(start + 11, start + 11 + int.from_bytes(head[1:]))
    number = body.partition(b"\0\x08filesize\0")[2][:8]
    return float(struct.unpack(">d", number)[0]) if len(number) == 8 else 0


def is_cut_short(container: str, read: Read, size: int) -> bool:
    if container == "mpegts":
        grid = _transport_grid(read(0, 16 * max(TS_PACKET_BYTES)))
        return all(size % packet for packet in (grid[1:] if grid else TS_PACKET_BYTES))
    if container == "flv":  # each tag is followed by its size
        last = size - 4 - int.from_bytes(read(max(0, size - 4), size))
        return last < 4 or _flv_step(read(last - 4, last + 12)) != size - last or _flv_size(read) > size
    if container == "matroska,webm":
        return (_segment_end(read) or 0) > size
    at = 0
    while container == "avi" and (head := read(at, at + 8))[:4] == b"RIFF":
        at += 8 + int.from_bytes(head[4:], "little")
    return at > size
