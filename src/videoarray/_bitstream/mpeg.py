"""MPEG-1, MPEG-2 and MPEG-4 part 2: a B picture is shown before the last picture of another type."""

from videoarray._bitstream.syntax import Ordering, Syntax

NOT_CODED_BYTES = 8  # an MPEG-4 picture this small may say only that there is no picture


class Mpeg2(Syntax):
    """The syntax of MPEG-1 and MPEG-2."""

    has_preambles = tells_keyframes = True
    needs_primer = False
    picture_code = b"\0\0\1\0"
    sequence_code = b"\0\0\1\xb3"
    group_code = b"\0\0\1\xb8"
    geometry_bytes = 3  # how far into the sequence header the size reaches

    def __init__(self) -> None:
        self._header = b""
        self._types: list[str] = []
        self._packed = False  # a packet held two pictures

    def picture_type(self, packet: bytes, start: int = 0) -> str:
        """``"I"``, ``"P"`` or ``"B"``; ``"?"`` if there is no readable picture."""
        at = packet.find(self.picture_code, start)
        return "?IPB????"[packet[at + 5] >> 3 & 7] if 0 <= at < len(packet) - 5 else "?"

    def starts_cleanly(self, packet: bytes) -> bool | None:
        return None if (kind := self.picture_type(packet)) == "?" else kind == "I"

    def is_disposable(self, packet: bytes) -> bool:
        return packet.startswith(self.picture_code) and self.picture_type(packet) == "B"

    def is_malformed(self, packet: bytes) -> bool:
        return len(packet) > NOT_CODED_BYTES and b"\0\0\1" not in packet

    def note_extradata(self, extradata: bytes) -> None:
        self._header = b""

    def note_headers(self, packet: bytes) -> None:
        header = packet[: max(0, packet.find(self.picture_code, 0, 4096))].split(self.group_code)[0]
        if self.sequence_code in header:
            # At a change of size, FFmpeg forgets the picture that it was holding back.
            if self._header and self._geometry(header) != self._geometry(self._header):
                self.loses_pictures = True
            self._header = header

    def _geometry(self, header: bytes) -> bytes:
        return header.partition(self.sequence_code)[2][: self.geometry_bytes]

    def note_picture(self, packet: bytes, is_key: bool) -> None:
        self._types.append(self.picture_type(packet))

    def preamble(self) -> bytes:
        return self._header

    def ordering(self) -> Ordering:
        order: list[int] = []
        held: list[int] = []  # the latest picture that is not a B picture
        has_b_pictures = "B" in self._types
        for packet, kind in enumerate(self._types):
            if kind == "?":  # most likely what stood one period of P pictures earlier
                before = "".join(self._types[max(0, packet - 16) : packet]).replace("I", "P").split("P")
                kind = "B" if len(before) > 2 and len(before[-1]) < len(before[-2]) else "P"
            if kind == "B" and has_b_pictures:
                order.append(packet)
            else:
                order += held
                held = [packet]
        return Ordering(order + held, regular="?" not in self._types and not self._packed)


class Mpeg4(Mpeg2):
    """The syntax of MPEG-4 part 2, as in DivX and Xvid."""

    picture_code = b"\0\0\1\xb6"
    sequence_code = b"\0\0\1\x20"
    group_code = b"\0\0\1\xb3"
    name_code = b"\0\0\1\xb2"
    geometry_bytes = 10
    _encoder_name = b""
    _deferred = ""  # the type of a packed picture that is still to be decoded

    def picture_type(self, packet: bytes, start: int = 0) -> str:
        at = packet.find(self.picture_code, start)
        return "IPBP"[packet[at + 4] >> 6] if 0 <= at < len(packet) - 4 else "?"

    def note_headers(self, packet: bytes) -> None:
        super().note_headers(packet)
        if (at := self._header.find(self.name_code)) >= 0:
            self._encoder_name = self._header[at:]

    def preamble(self) -> bytes:
        return self._header + (b"" if self.name_code in self._header else self._encoder_name)

    def note_picture(self, packet: bytes, is_key: bool) -> None:
        # DivX packs two pictures in a packet. FFmpeg then decodes each picture one packet late, until a
        # placeholder packet makes up for it.
        kind = self.picture_type(packet)
        if self._deferred:
            kind, self._deferred = self._deferred, kind if len(packet) > NOT_CODED_BYTES else ""
        else:
            self.loses_pictures |= len(packet) <= NOT_CODED_BYTES
            second = self.picture_type(packet, packet.find(self.picture_code) + 4)
            self._deferred = second if second == "B" else ""
            self._packed |= second == "B"
        self._types.append(kind)
