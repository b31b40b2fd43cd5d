"""AV1, whose keyframes each carry a sequence header."""

from collections.abc import Iterator

from videoarray._bitstream.syntax import SelfContained

SEQUENCE_HEADER, FRAME_HEADER, FRAME = 1, 3, 6
HAS_EXTENSION, HAS_SIZE = 4, 2
STILL_PICTURES = 8  # in a sequence header's first byte: frame headers leave out their type
SHOWN_KEYFRAME = 0b0001  # a frame header's first bits


class Av1(SelfContained):
    """The syntax of AV1: the first bytes of a packet's sequence header and of its first frame."""

    tells_keyframes = True

    def starts_cleanly(self, packet: bytes) -> bool | None:
        for kind, body in _units(packet):
            if body and kind == SEQUENCE_HEADER and body[0] & STILL_PICTURES:
                return True
            if body and kind in (FRAME_HEADER, FRAME):
                return body[0] >> 4 == SHOWN_KEYFRAME
        return None

    def colour_headers(self, packet: bytes) -> bytes:
        return next((body for kind, body in _units(packet) if kind == SEQUENCE_HEADER), b"")


def _units(packet: bytes) -> Iterator[tuple[int, bytes]]:
    """The type of each unit, and the start of its body."""
    at = 0
    while at + 1 < len(packet):
        header = packet[at]
        at += 2 if header & HAS_EXTENSION else 1
        size = 0 if header & HAS_SIZE else len(packet)
        for place, byte in enumerate(b"" if size else packet[at : at + 8]):
            size, at = size | (byte & 127) << 7 * place, at + 1
            if byte < 128:
                break
        yield header >> 3, packet[at : at + min(size, 256)]
        at += size
