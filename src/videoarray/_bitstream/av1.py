"""AV1, whose keyframes each carry a sequence header."""

from collections.abc import Iterator

from videoarray._bitstream.syntax import SelfContained

# The types of units, which AV1 calls OBUs.
SEQUENCE_HEADER = 1
FRAME_HEADER = 3
FRAME = 6
# Flags in a unit's first byte.
HAS_EXTENSION = 4
HAS_SIZE = 2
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
    """Yield the type of each unit in a packet, and up to 256 bytes of its body."""
    position = 0
    while position + 1 < len(packet):
        header = packet[position]
        position += 2 if header & HAS_EXTENSION else 1
        if header & HAS_SIZE:
            size, position = _leb128(packet, position)
        else:
            size = len(packet)  # it takes all the rest
        yield header >> 3, packet[position : position + min(size, 256)]
        position += size


def _leb128(packet: bytes, position: int) -> tuple[int, int]:
    """A number written with 7 bits a byte, lowest first, and the position after it."""
    value = 0
    for byte_number, byte in enumerate(packet[position : position + 8]):
        value |= (byte & 127) << (7 * byte_number)
        position += 1
        if byte < 128:
            break
    return value, position
