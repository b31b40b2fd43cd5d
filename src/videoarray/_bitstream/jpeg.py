"""Motion JPEG."""

from videoarray._bitstream.syntax import Syntax

LIMITED_RANGE = b"CS=ITU601"  # FFmpeg's encoder says so in a comment


class Jpeg(Syntax):
    def colour_headers(self, packet: bytes) -> bytes:
        return LIMITED_RANGE if LIMITED_RANGE in packet[:256] else b""
