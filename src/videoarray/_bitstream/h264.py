"""H.264 headers, as far as the order of display and the safety of a keyframe."""

from typing import NamedTuple

from videoarray._bitstream.bits import Bits
from videoarray._bitstream.nal import SEI_RECOVERY_POINT, NalSyntax, length_prefixed, sort_by_count, unwrap
from videoarray._bitstream.syntax import Ordering

NON_IDR, IDR, SEI, SPS, PPS = 1, 5, 6, 7, 8
HIGH_PROFILES = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 144, 244)
WHOLE_FRAME = 0


class Sequence(NamedTuple):
    """The fields of a sequence parameter set that are needed to read a slice header."""

    separate_planes: int
    frame_number_bits: int
    order_type: int
    order_bits: int
    reference_frames: int
    gaps_allowed: int
    frames_only: int


class Slice(NamedTuple):
    """The fields of a picture's first slice header that decide its place in the order of display."""

    sequence: Sequence
    is_idr: bool
    is_reference: bool
    frame_number: int
    field: int  # WHOLE_FRAME, 1 for the top field, 2 for the bottom one
    order_low_bits: int


class H264(NalSyntax):
    """The syntax of H.264."""

    header_bytes = 1
    slice_types = range(NON_IDR, IDR + 1)
    parameter_types = (SPS, PPS)
    sei_type = SEI

    def __init__(self, extradata: bytes) -> None:
        self._sequences: dict[int, Sequence] = {}
        self._sequence_ids: dict[int, int] = {}
        self._slices: list[tuple[int, bool, Slice | None]] = []
        self._count = 0
        super().__init__(extradata)

    def unit_type(self, unit: bytes) -> int:
        return unit[0] & 31

    def starts_cleanly(self, packet: bytes) -> bool | None:
        recovers_at_once = None
        for unit in self.units(packet, 48):
            if (kind := self.unit_type(unit)) == SEI:
                for message, payload in self.sei_messages(unit):
                    if message == SEI_RECOVERY_POINT and payload:
                        recovers_at_once = bool(payload[0] & 0x80)
            elif kind == IDR:
                return True
            elif kind == NON_IDR:
                try:
                    bits = Bits.unescaped(unit[1:])
                    is_intra = bits.golomb(0) == 0 and bits.golomb(9) % 5 in (2, 4)
                except ValueError:
                    return None
                # Without a recovery point, later pictures may reach back past this one, if there is room.
                no_room = max((s.reference_frames for s in self._sequences.values()), default=2) <= 1
                return is_intra and (no_room if recovers_at_once is None else recovers_at_once)
        return None

    def is_disposable(self, packet: bytes) -> bool:
        headers = {unit[0] for unit in self.units(packet, 1)}
        return NON_IDR in headers and headers <= {NON_IDR, SEI, 9, 12} and not self.is_malformed(packet)

    def note_picture(self, packet: bytes, is_key: bool) -> None:
        unit = self.first_slice(packet)
        if unit is not None or not self.holds_no_picture(packet):
            self._slices.append((self._count, is_key, self._parse_slice(unit) if unit else None))
        self._count += 1

    def ordering(self) -> Ordering | None:
        if any(header and header.sequence.order_type == 1 for _, _, header in self._slices):
            return None
        pictures: list[tuple[int, int, int | None]] = []
        jumps, has_fields = [], False
        sequence = count_before = unread = 0
        number_before: int | None = None
        open_field = None
        for at, (packet, is_key, header) in enumerate(self._slices):
            if header and header.field and open_field == (3 - header.field, header.frame_number):
                open_field, has_fields = None, True  # the second field joins the first one's frame
                continue
            open_field = (header.field, header.frame_number) if header else None
            jumped = False
            if header and not header.is_idr and _skips(header, number_before, unread):
                after = self._slices[at + 1][2] if at + 1 < len(self._slices) else None
                jumped = is_key or not after or after.is_idr or _skips(after, number_before, unread + 1)
                header = header if jumped else None  # a lone stray number is a garbled header
            if header is None:
                if is_key:
                    sequence, count_before, number_before = sequence + 1, 0, None
                pictures.append((packet, sequence, 0 if is_key else None))
                unread += 1
                continue
            if header.is_idr or jumped:
                sequence, count_before = sequence + 1, header.order_low_bits
            if jumped and not is_key and header.frame_number > 1:  # a stream may restart its count at 1
                jumps.append(packet)
            count = packet
            if header.sequence.order_type == 0:
                count = unwrap(header.order_low_bits, 1 << header.sequence.order_bits, count_before)
            if header.is_reference:
                count_before, unread = count, 0
            if header.is_reference or jumped:
                number_before = header.frame_number
            pictures.append((packet, sequence, count))
        order, sound = sort_by_count(pictures)
        return Ordering(order, jumps, sound and not has_fields)

    def _configuration(self, extradata: bytes) -> tuple[int, list[bytes]]:
        sequence_sets, at = length_prefixed(extradata, 6, extradata[5] & 31)
        return (extradata[4] & 3) + 1, sequence_sets + length_prefixed(extradata, at + 1, extradata[at])[0]

    def _parse_parameters(self, kind: int, bits: Bits) -> int:
        if kind == PPS:
            number = bits.golomb(255)
            self._sequence_ids[number] = bits.golomb(31)
            return number
        profile, number = bits.fixed(24) >> 16, bits.golomb(31)
        separate_planes = _skip_high_profile_fields(bits) if profile in HIGH_PROFILES else 0
        frame_number_bits, order_type = bits.golomb(12) + 4, bits.golomb(2)
        order_bits = bits.golomb(12) + 4 if order_type == 0 else 0
        if order_type == 1:
            bits.fixed(1), bits.signed(), bits.signed()
            for _ in range(bits.golomb(255)):
                bits.signed()
        reference_frames, gaps_allowed = bits.golomb(32), bits.fixed(1)
        bits.golomb(), bits.golomb()  # the size
        counting = frame_number_bits, order_type, order_bits, reference_frames, gaps_allowed
        self._sequences[number] = Sequence(separate_planes, *counting, frames_only=bits.fixed(1))
        return number

    def _parse_slice(self, unit: bytes) -> Slice | None:
        bits, is_idr = Bits.unescaped(unit[1:]), self.unit_type(unit) == IDR
        try:
            bits.golomb()  # the first macroblock
            is_intra = bits.golomb(9) % 5 in (2, 4)
            sequence = self._sequences[self._sequence_ids[bits.golomb(255)]]
            bits.fixed(2 * sequence.separate_planes)
            frame_number = bits.fixed(sequence.frame_number_bits)
            field = WHOLE_FRAME if sequence.frames_only or not bits.fixed(1) else 1 + bits.fixed(1)
            if is_idr:
                bits.golomb()
            order_low_bits = bits.fixed(sequence.order_bits)
        except (ValueError, KeyError):
            return None
        if unit[0] & 0x80 or (is_idr and (frame_number or not is_intra)):
            return None
        return Slice(sequence, is_idr, bool(unit[0] & 0x60), frame_number, field, order_low_bits)


def _skips(header: Slice, number_before: int | None, unread: int) -> bool:
    """True if more reference pictures are missing before this one than were unreadable."""
    if number_before is None or header.sequence.gaps_allowed:
        return False
    return (header.frame_number - number_before) % (1 << header.sequence.frame_number_bits) > 1 + unread


def _skip_high_profile_fields(bits: Bits) -> int:
    chroma_format = bits.golomb(3)
    separate_planes = bits.fixed(1) if chroma_format == 3 else 0
    bits.golomb(), bits.golomb(), bits.fixed(1)  # bit depths and the lossless flag
    if bits.fixed(1):
        for matrix in range(12 if chroma_format == 3 else 8):
            scale = 8 if bits.fixed(1) else 0
            for _ in range(16 if matrix < 6 else 64):
                scale = scale and (scale + bits.signed()) % 256
    return separate_planes
