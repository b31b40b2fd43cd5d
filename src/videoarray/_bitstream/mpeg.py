"""MPEG-1, MPEG-2 and MPEG-4 part 2: a B picture is shown before the last picture of another type."""

from videoarray._bitstream.syntax import Ordering, Syntax

NOT_CODED_BYTES = 8  # an MPEG-4 picture this small may say only that there is no picture


class Mpeg2(Syntax):
    """The syntax of MPEG-1 and MPEG-2."""

    has_preambles = True
    tells_keyframes = True
    needs_primer = False
    picture_code = b"\0\0\1\0"
    sequence_code = b"\0\0\1\xb3"
    group_code = b"\0\0\1\xb8"
    geometry_bytes = 3  # how far into the sequence header the size reaches

    def __init__(self) -> None:
        self._header = b""  # the latest sequence header, with all that came before the GOP's header
        self._types: list[str] = []  # of each packet's picture
        self._is_packed = False  # a packet held two pictures

    def picture_type(self, packet: bytes, start: int = 0) -> str:
        """``"I"``, ``"P"`` or ``"B"`` for the first picture from `start` on; ``"?"`` if none is readable."""
        position = packet.find(self.picture_code, start)
        if not 0 <= position < len(packet) - 5:
            return "?"
        type_code = (packet[position + 5] >> 3) & 7
        return "?IPB????"[type_code]

    def starts_cleanly(self, packet: bytes) -> bool | None:
        picture_type = self.picture_type(packet)
        return None if picture_type == "?" else picture_type == "I"

    def is_disposable(self, packet: bytes) -> bool:
        return packet.startswith(self.picture_code) and self.picture_type(packet) == "B"

    def is_malformed(self, packet: bytes) -> bool:
        return len(packet) > NOT_CODED_BYTES and b"\0\0\1" not in packet

    def note_extradata(self, extradata: bytes) -> None:
        self._header = b""

    def note_headers(self, packet: bytes) -> None:
        picture_start = packet.find(self.picture_code, 0, 4096)
        if picture_start <= 0:
            return
        header, _, _ = packet[:picture_start].partition(self.group_code)
        if self.sequence_code in header:
            # At a change of size, FFmpeg forgets the picture that it was holding back.
            if self._header and self._geometry(header) != self._geometry(self._header):
                self.loses_pictures = True
            self._header = header

    def _geometry(self, header: bytes) -> bytes:
        """The bytes of a sequence header that hold the pictures' size."""
        _, _, fields = header.partition(self.sequence_code)
        return fields[: self.geometry_bytes]

    def note_picture(self, packet: bytes, is_key: bool) -> None:
        self._types.append(self.picture_type(packet))

    def preamble(self) -> bytes:
        return self._header

    def ordering(self) -> Ordering:
        """A B picture is shown at once. Any other is held back until the next such picture comes."""
        order: list[int] = []
        held_back: list[int] = []  # one packet, or none at first
        has_b_pictures = "B" in self._types
        for packet, picture_type in enumerate(self._types):
            if picture_type == "?" and has_b_pictures:
                picture_type = self._guess_type(packet)
            if picture_type == "B":
                order.append(packet)
            else:
                order += held_back
                held_back = [packet]
        return Ordering(order + held_back, regular="?" not in self._types and not self._is_packed)

    def _guess_type(self, packet: int) -> str:
        """The type of an unreadable picture: B if the present run of B pictures is shorter than the last."""
        recent_types = "".join(self._types[max(0, packet - 16) : packet])
        b_runs = recent_types.replace("I", "P").split("P")
        if len(b_runs) > 2 and len(b_runs[-1]) < len(b_runs[-2]):  # the first run may be incomplete
            return "B"
        return "P"


class Mpeg4(Mpeg2):
    """The syntax of MPEG-4 part 2, as in DivX and Xvid."""

    picture_code = b"\0\0\1\xb6"
    sequence_code = b"\0\0\1\x20"
    group_code = b"\0\0\1\xb3"
    name_code = b"\0\0\1\xb2"  # begins user data, where encoders put their name
    geometry_bytes = 10
    _encoder_name = b""
    _deferred_type = ""  # the type of a packed picture that is still to be decoded

    def picture_type(self, packet: bytes, start: int = 0) -> str:
        position = packet.find(self.picture_code, start)
        if not 0 <= position < len(packet) - 4:
            return "?"
        type_code = packet[position + 4] >> 6
        return "IPBP"[type_code]  # the last is a sprite picture, which is ordered as a P picture is

    def note_headers(self, packet: bytes) -> None:
        super().note_headers(packet)
        name_start = self._header.find(self.name_code)
        if name_start >= 0:
            self._encoder_name = self._header[name_start:]

    def preamble(self) -> bytes:
        if self.name_code in self._header:
            return self._header
        return self._header + self._encoder_name

    def note_picture(self, packet: bytes, is_key: bool) -> None:
        """Note the type of the picture that FFmpeg decodes for this packet.

        DivX packs two pictures in a packet. FFmpeg then decodes each picture one packet late, until a
        placeholder packet makes up for it.
        """
        first_type = self.picture_type(packet)
        is_placeholder = len(packet) <= NOT_CODED_BYTES
        if self._deferred_type:
            self._types.append(self._deferred_type)
            self._deferred_type = "" if is_placeholder else first_type
            return
        self._types.append(first_type)
        self.loses_pictures |= is_placeholder
        second_type = self.picture_type(packet, packet.find(self.picture_code) + 4)
        if second_type == "B":
            self._deferred_type = "B"
            self._is_packed = True
