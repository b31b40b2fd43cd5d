"""HEVC headers, as far as the order of display and the safety of a keyframe."""

from videoarray._bitstream.bits import Bits
from videoarray._bitstream.nal import NalSyntax, length_prefixed, sort_by_count, unwrap
from videoarray._bitstream.syntax import Ordering

LEADING, SKIPPED_LEADING = range(6, 10), (8, 9)
RANDOM_ACCESS, IDR, CRA = range(16, 22), (19, 20), 21
VPS, SPS, PPS, SEI = 32, 33, 34, 39
ENDS = (36, 37)  # of a sequence, and of the stream
TAIL_BYTES = 16  # enough of a packet's end for `ends_sequence`


class Hevc(NalSyntax):
    """The syntax of HEVC."""

    header_bytes = 2
    slice_types = frozenset([*range(10), *RANDOM_ACCESS])
    parameter_types = (VPS, SPS, PPS)
    sei_type = SEI

    def __init__(self, extradata: bytes) -> None:
        self._sequences: dict[int, tuple[int, int]] = {}  # separate planes, bits of the order count
        self._picture_sets: dict[int, tuple[int, int, int]] = {}  # sequence, output flag present, extra bits
        self._temporal_layers = 0
        self._pictures: list[tuple[int, int, int | None]] = []
        self._hidden: set[int] = set()
        self._packet = self._sequence = self._count_before = 0
        self._ended = self._skipping_leading = True
        super().__init__(extradata)

    def unit_type(self, unit: bytes) -> int:
        return unit[0] >> 1 & 63

    def starts_cleanly(self, packet: bytes) -> bool | None:
        unit = self.first_slice(packet)
        return None if unit is None else self.unit_type(unit) in RANDOM_ACCESS

    def is_disposable(self, packet: bytes) -> bool:
        # A higher temporal layer may refer to a "non-reference" picture, so only the top layer's will do.
        found = False
        for unit in self.units(packet, 2):
            kind = self.unit_type(unit)
            if kind < 10 and kind % 2 == 0 and unit[1] == self._temporal_layers > 0:
                found = True
            elif kind not in (35, 38, SEI, 40, 62):
                return False
        return found and not self.is_malformed(packet)

    def note_picture(self, packet: bytes, is_key: bool) -> None:
        if is_key and self._pictures:
            self.loses_pictures |= self.discards_pictures(packet, self._ended)
        if (unit := self.first_slice(packet)) is not None or not self.holds_no_picture(packet):
            try:
                count: int | None = self._order_count(unit or b"")
            except (ValueError, KeyError, IndexError):
                count = 0 if is_key else None
                self._sequence += is_key
            self._pictures.append((self._packet, self._sequence, count))
        self._ended |= self.ends_sequence(packet)
        self._packet += 1

    def ends_sequence(self, packet: bytes) -> bool:
        """True if a packet's last unit ends a sequence. Its last `TAIL_BYTES` will do."""
        tail = packet[-TAIL_BYTES:].rstrip(b"\0")[-5:]
        return tail[:3] in (b"\0\0\1", b"\0\0\2") and tail[3:] in (b"\x48\x01", b"\x4a\x01")

    def discards_pictures(self, keyframe: bytes, after_end: bool) -> bool:
        """True if a decoder drops, at this keyframe, the pictures that it has not yet shown."""
        for unit in self.units(keyframe, 3):
            after_end |= (kind := self.unit_type(unit)) in ENDS
            if kind in self.slice_types:
                if kind == CRA:
                    return after_end
                return kind in RANDOM_ACCESS and (kind not in IDR or unit[2:] >= b"\xc0")
        return False

    def ordering(self) -> Ordering:
        order, sound = sort_by_count(self._pictures)
        return Ordering([packet for packet in order if packet not in self._hidden], regular=sound)

    def _order_count(self, unit: bytes) -> int:
        kind, bits = self.unit_type(unit), Bits.unescaped(unit[2:])
        if unit[0] & 0x80 or not bits.fixed(1):
            raise ValueError("not the first slice of a picture")
        bits.fixed(kind in RANDOM_ACCESS)
        sequence, has_output_flag, extra_bits = self._picture_sets[bits.golomb(63)]
        separate_planes, order_bits = self._sequences[sequence]
        bits.fixed(extra_bits), bits.golomb(2)
        shown = not has_output_flag or bits.fixed(1)
        bits.fixed(2 * separate_planes)
        low_bits = 0 if kind in IDR else bits.fixed(order_bits)
        if kind in RANDOM_ACCESS:
            self._skipping_leading, self._ended = kind != CRA or self._ended, False
            if self._skipping_leading:
                self._sequence, self._count_before = self._sequence + 1, low_bits
        count = unwrap(low_bits, 1 << order_bits, self._count_before)
        if unit[1] == 1 and kind not in LEADING and (kind % 2 or kind in RANDOM_ACCESS):
            self._count_before = count
        if not shown or (kind in SKIPPED_LEADING and self._skipping_leading):
            self._hidden.add(self._packet)
        return count

    def _configuration(self, extradata: bytes) -> tuple[int, list[bytes]]:
        units, at = [], 23
        for _ in range(extradata[22]):
            found, at = length_prefixed(extradata, at + 3, extradata[at + 1] << 8 | extradata[at + 2])
            units += found
        return (extradata[21] & 3) + 1, units

    def _parse_parameters(self, kind: int, bits: Bits) -> int:
        if kind == VPS:
            number = bits.fixed(4)
        elif kind == PPS:
            number, sequence, flags = bits.golomb(63), bits.golomb(15), bits.fixed(5)
            self._picture_sets[number] = (sequence, flags >> 3 & 1, flags & 7)
        else:
            sublayers = bits.fixed(8) >> 1 & 7
            bits.fixed(96)  # profile, tier and level
            present = [bits.fixed(2) for _ in range(8 if sublayers else 0)][:sublayers]
            bits.fixed(sum(88 * (flags >> 1) + 8 * (flags & 1) for flags in present))
            number = bits.golomb(15)
            separate_planes = bits.fixed(1) if bits.golomb(3) == 3 else 0
            bits.golomb(), bits.golomb()  # the size
            for _ in range(4 * bits.fixed(1) + 2):  # the crop and the bit depths
                bits.golomb()
            self._sequences[number] = (separate_planes, bits.golomb(12) + 4)
            self._temporal_layers = max(self._temporal_layers, sublayers + 1)
        return number
