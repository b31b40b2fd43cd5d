"""What Matroska holds and PyAV does not expose: a track's crop, and the alpha beside a VP8 or VP9 packet."""

from collections.abc import Iterator

from videoarray._bitstream.framing import Read, ebml_element

# The ids of elements.
SEGMENT = 0x18538067
TRACKS = 0x1654AE6B
TRACK = 0xAE
VIDEO = 0xE0
CROPS = (0x54BB, 0x54AA, 0x54CC, 0x54DD)  # top, bottom, left and right
CLUSTER = 0x1F43B675
SIMPLE_BLOCK = 0xA3
ADDITIONS = 0x75A1
ADDITION = 0xA6
ADDITION_ID = 0xEE
ADDITION_DATA = 0xA5
BESIDE_A_BLOCK = (ADDITIONS, 0x9B, 0xFA, 0xFB, 0xA4, 0x75A2, 0xEC)  # what else a block's group may hold

ALPHA = 1  # the ADDITION_ID of an alpha plane, and the default
MOST_ELEMENTS = 256  # side by side, in a header

Body = tuple[int, int]  # where an element's body starts and stops in the file


def crop(read: Read, size: int, track: int) -> list[int]:
    """The pixels to trim from the top, bottom, left and right of the track with this number, from 0."""
    tracks = _find(read, [(0, size)], SEGMENT, TRACKS, TRACK)
    video_settings = _find(read, tracks[track : track + 1], VIDEO)
    return [_first_number(read, _find(read, video_settings, side), default=0) for side in CROPS]


def alpha_after(read: Read, start: int, stop: int) -> bytes:
    """The coded alpha plane of the packet that ends at `start`, or no bytes if it has none."""
    for element_id, body in _elements(read, start, stop):
        if element_id not in BESIDE_A_BLOCK:
            break
        if element_id != ADDITIONS:
            continue
        for addition in _find(read, [body], ADDITION):
            if _first_number(read, _find(read, [addition], ADDITION_ID), default=ALPHA) == ALPHA:
                return b"".join(read(*data) for data in _find(read, [addition], ADDITION_DATA))
    return b""


def is_simple_block(read: Read, start: int, size: int) -> bool:
    """True if the packet at `start` is in a SimpleBlock, the kind of block that has no duration.

    Before the packet come the block's id, its size in 1 to 8 bytes, and 4 bytes of track, time and flags.
    """
    before = read(max(0, start - 13), start)
    possible_heads = (before[-length:] for length in range(6, 14))
    return any(ebml_element(head) == (SIMPLE_BLOCK, len(head) - 4, size + 4) for head in possible_heads)


def _elements(read: Read, start: int, stop: int) -> Iterator[tuple[int, Body]]:
    """Yield the id and the body of each element from `start` on, up to the first cluster."""
    for _ in range(MOST_ELEMENTS):
        if start >= stop:
            return
        element_id, header_bytes, body_bytes = ebml_element(read(start, start + 16))
        if element_id == CLUSTER:
            return
        body_start = start + header_bytes
        body_stop = stop if body_bytes is None else min(stop, body_start + body_bytes)
        yield element_id, (body_start, body_stop)
        start = body_stop


def _find(read: Read, parents: list[Body], *path: int) -> list[Body]:
    """The bodies of all elements that this path of ids leads to from inside the `parents`."""
    if not path:
        return parents
    bodies = []
    for start, stop in parents:
        for element_id, body in _elements(read, start, stop):
            if element_id == path[0]:
                bodies += _find(read, [body], *path[1:])
    return bodies


def _first_number(read: Read, bodies: list[Body], default: int) -> int:
    """The unsigned integer in the first of these bodies, or `default` if there is none."""
    if not bodies:
        return default
    start, stop = bodies[0]
    return int.from_bytes(read(start, min(stop, start + 8)))
