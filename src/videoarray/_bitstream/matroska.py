"""What Matroska holds and PyAV does not expose: a track's crop, and the alpha beside a VP8 or VP9 packet."""

from collections.abc import Iterator

from videoarray._bitstream.framing import Read, ebml_element

SEGMENT, TRACKS, TRACK, VIDEO, CLUSTER = 0x18538067, 0x1654AE6B, 0xAE, 0xE0, 0x1F43B675
SIMPLE_BLOCK = 0xA3
CROPS = (0x54BB, 0x54AA, 0x54CC, 0x54DD)  # top, bottom, left and right
ADDITIONS, ADDITION, ADDITION_ID, ADDITION_DATA = 0x75A1, 0xA6, 0xEE, 0xA5
BESIDE_A_BLOCK = (ADDITIONS, 0x9B, 0xFA, 0xFB, 0xA4, 0x75A2, 0xEC)  # what else a block's group may hold
ALPHA = 1  # the id of such an addition
MOST_ELEMENTS = 256  # side by side, in a header


def crop(read: Read, size: int, track: int) -> list[int]:
    """The pixels to trim from the top, bottom, left and right of the track with this number, from 0."""
    tracks = _find(read, 0, size, SEGMENT, TRACKS, TRACK)[track : track + 1]
    videos = [video for span in tracks for video in _find(read, *span, VIDEO)]
    return [_number(read, [s for video in videos for s in _find(read, *video, side)], 0) for side in CROPS]


def alpha_after(read: Read, start: int, stop: int) -> bytes:
    """The coded alpha of the packet that ends at `start`, or nothing."""
    for kind, *span in _elements(read, start, stop):
        if kind not in BESIDE_A_BLOCK:
            break
        for addition in _find(read, span[0], span[1], ADDITION) if kind == ADDITIONS else ():
            if _number(read, _find(read, *addition, ADDITION_ID), ALPHA) == ALPHA:
                return b"".join(read(*data) for data in _find(read, *addition, ADDITION_DATA))
    return b""


def is_simple_block(read: Read, start: int, size: int) -> bool:
    """True if the packet at `start` is in a block of the kind that has no duration of its own."""
    before = read(max(0, start - 13), start)
    heads = (before[-length:] for length in range(6, 14))  # an id, a size, and four bytes of the block's own
    return any(ebml_element(head) == (SIMPLE_BLOCK, len(head) - 4, size + 4) for head in heads)


def _elements(read: Read, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """The id of each element before the first cluster, and where its body starts and stops."""
    for _ in range(MOST_ELEMENTS):
        if start >= stop:
            return
        kind, header, size = ebml_element(read(start, start + 16))
        if kind == CLUSTER:
            return
        body, start = start + header, stop if size is None else min(stop, start + header + size)
        yield kind, body, start


def _find(read: Read, start: int, stop: int, *path: int) -> list[tuple[int, int]]:
    if not path:
        return [(start, stop)]
    inner = ((a, b) for kind, a, b in _elements(read, start, stop) if kind == path[0])
    return [found for span in inner for found in _find(read, *span, *path[1:])]


def _number(read: Read, spans: list[tuple[int, int]], default: int) -> int:
    return next((int.from_bytes(read(start, min(stop, start + 8))) for start, stop in spans), default)
