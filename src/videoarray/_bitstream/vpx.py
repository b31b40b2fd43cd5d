"""VP8 and VP9: packets are in the order of display, but some hold a frame that is never shown."""

from videoarray._bitstream.syntax import Ordering, SelfContained


class Vp8(SelfContained):
    """The syntax of VP8."""

    tells_keyframes = True

    def __init__(self) -> None:
        self._shown: list[bool] = []

    def is_malformed(self, packet: bytes) -> bool:
        tag = int.from_bytes(packet[:3], "little")
        return tag >> 1 & 7 > 3 or not 0 < tag >> 5 < len(packet)  # the version, and the first partition

    def is_shown(self, packet: bytes) -> bool:
        return bool(packet[0] & 0x10) or self.is_malformed(packet)  # a garbled packet keeps its frame

    def starts_cleanly(self, packet: bytes) -> bool | None:
        return None if self.is_malformed(packet) else not packet[0] & 1

    def note_picture(self, packet: bytes, is_key: bool) -> None:
        self._shown.append(not packet or self.is_shown(packet))

    def ordering(self) -> Ordering:
        return Ordering([packet for packet, shown in enumerate(self._shown) if shown])


class Vp9(Vp8):
    """The syntax of VP9."""

    def is_malformed(self, packet: bytes) -> bool:
        return not packet or packet[0] >> 6 != 2

    def _flags(self, packet: bytes) -> int | None:
        """Three bits: shows an existing frame, is no keyframe, is shown."""
        if self.is_malformed(packet):
            return None
        return packet[0] >> (0 if packet[0] & 0x30 == 0x30 else 1) & 7

    def is_shown(self, packet: bytes) -> bool:
        is_superframe = packet[-1] & 0xE0 == 0xC0
        return is_superframe or (flags := self._flags(packet)) is None or bool(flags & 0b101)

    def starts_cleanly(self, packet: bytes) -> bool | None:
        return None if (flags := self._flags(packet)) is None else not flags & 0b110
