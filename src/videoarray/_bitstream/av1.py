"""AV1, whose keyframes each carry a sequence header."""

from videoarray._bitstream.syntax import SelfContained

SEQUENCE_HEADER = 1
HAS_EXTENSION, HAS_SIZE = 4, 2


class Av1(SelfContained):
    def colour_headers(self, packet: bytes) -> bytes:
        at = 0
        while at + 2 < len(packet) and (header := packet[at]) & HAS_SIZE:
            at += 2 if header & HAS_EXTENSION else 1
            size = 0
            for place, byte in enumerate(packet[at : at + 8]):
                size, at = size | (byte & 127) << 7 * place, at + 1
                if byte < 128:
                    break
            if header >> 3 == SEQUENCE_HEADER:
                return packet[at : at + min(size, 256)]
            at += size
        return b""
