"""VP8 and VP9: packets are in the order of display, but some hold a frame that is never shown."""

from videoarray._bitstream.syntax import Ordering, SelfContained

# The bits of `Vp9._flags`.
SHOWS_EXISTING_FRAME = 0b100
IS_NO_KEYFRAME = 0b010
IS_SHOWN = 0b001


class Vp8(SelfContained):
    """The syntax of VP8."""

    tells_keyframes = True

    def __init__(self) -> None:
        self._shown: list[bool] = []

    def is_malformed(self, packet: bytes) -> bool:
        frame_tag = int.from_bytes(packet[:3], "little")
        version = (frame_tag >> 1) & 7
        first_partition_bytes = frame_tag >> 5
        return version > 3 or not 0 < first_partition_bytes < len(packet)

    def is_shown(self, packet: bytes) -> bool:
        """True if the packet gives a frame. A garbled packet keeps its frame."""
        return bool(packet[0] & 0x10) or self.is_malformed(packet)

    def starts_cleanly(self, packet: bytes) -> bool | None:
        if self.is_malformed(packet):
            return None
        is_inter_frame = packet[0] & 1
        return not is_inter_frame

    def note_picture(self, packet: bytes, is_key: bool) -> None:
        self._shown.append(not packet or self.is_shown(packet))

    def ordering(self) -> Ordering:
        return Ordering([packet for packet, shown in enumerate(self._shown) if shown])


class Vp9(Vp8):
    """The syntax of VP9."""

    def is_malformed(self, packet: bytes) -> bool:
        return not packet or packet[0] >> 6 != 2  # every frame begins with the bits 10

    def _flags(self, packet: bytes) -> int | None:
        """The three bits of a frame's header that follow its profile, or None if the packet is garbled."""
        if self.is_malformed(packet):
            return None
        is_profile_3 = packet[0] & 0x30 == 0x30  # which has a reserved bit before the flags
        return packet[0] & 7 if is_profile_3 else (packet[0] >> 1) & 7

    def is_shown(self, packet: bytes) -> bool:
        is_superframe = packet[-1] & 0xE0 == 0xC0  # several frames, of which one is shown
        if is_superframe:
            return True
        flags = self._flags(packet)
        return flags is None or bool(flags & (SHOWS_EXISTING_FRAME | IS_SHOWN))

    def starts_cleanly(self, packet: bytes) -> bool | None:
        flags = self._flags(packet)
        if flags is None:
            return None
        return not flags & (SHOWS_EXISTING_FRAME | IS_NO_KEYFRAME)
