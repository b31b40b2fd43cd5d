"""HEVC headers, as far as the order of display and the safety of a keyframe."""

from typing import NamedTuple

from videoarray._bitstream.bits import Bits
from videoarray._bitstream.nal import CountedPicture, NalSyntax, length_prefixed, sort_by_count, unwrap
from videoarray._bitstream.syntax import Ordering

# The types of NAL units. First those of slices.
NON_REFERENCE = (0, 2, 4, 6, 8)  # within their own temporal layer
LEADING = range(6, 10)  # stored after a keyframe, but shown before it
SKIPPED_LEADING = (8, 9)  # those of them that need the GOP before
RANDOM_ACCESS = range(16, 22)
IDR = (19, 20)
CRA = 21  # a keyframe that may have an open GOP
VPS = 32
SPS = 33
PPS = 34
SEI = 39
ENDS = (36, 37)  # of a sequence, and of the stream
SIDE_UNITS = (35, 38, SEI, 40, 62)  # a delimiter, filler, SEI before and after, and Dolby Vision's metadata

TAIL_BYTES = 16  # enough of a packet's end for `ends_sequence`


class _SequenceSet(NamedTuple):
    """The fields of a sequence parameter set that are needed to read a slice header."""

    separate_planes: int
    order_bits: int


class _PictureSet(NamedTuple):
    """The fields of a picture parameter set that are needed to read a slice header."""

    sps_id: int
    has_output_flag: int
    extra_header_bits: int


class Hevc(NalSyntax):
    """The syntax of HEVC."""

    header_bytes = 2
    slice_types = frozenset([*range(10), *RANDOM_ACCESS])
    parameter_types = (VPS, SPS, PPS)
    sei_type = SEI

    def __init__(self, extradata: bytes) -> None:
        self._sequence_sets: dict[int, _SequenceSet] = {}  # by id
        self._picture_sets: dict[int, _PictureSet] = {}
        self._temporal_layers = 0
        self._pictures: list[CountedPicture] = []
        self._hidden_packets: set[int] = set()  # whose pictures a decoder does not show
        self._packet_count = 0
        self._sequence = 0  # goes up wherever the order counts start afresh
        self._last_count = 0  # of the last picture from which later ones unwrap theirs
        self._sequence_ended = True  # since the last keyframe
        self._skips_leading = True  # the last keyframe began a sequence, so the GOP before it is not there
        super().__init__(extradata)

    def unit_type(self, unit: bytes) -> int:
        return (unit[0] >> 1) & 63

    def starts_cleanly(self, packet: bytes) -> bool | None:
        unit = self.first_slice(packet)
        return None if unit is None else self.unit_type(unit) in RANDOM_ACCESS

    def is_disposable(self, packet: bytes) -> bool:
        # A higher temporal layer may refer to a "non-reference" picture, so only the top layer's will do.
        # A unit's second byte is its temporal layer, counted from 1.
        has_slice = False
        for unit in self.units(packet, 2):
            unit_type = self.unit_type(unit)
            if unit_type in NON_REFERENCE and self._temporal_layers > 0 and unit[1] == self._temporal_layers:
                has_slice = True
            elif unit_type not in SIDE_UNITS:
                return False
        return has_slice and not self.is_malformed(packet)

    def note_picture(self, packet: bytes, is_key: bool) -> None:
        if is_key and self._pictures:
            self.loses_pictures |= self.discards_pictures(packet, self._sequence_ended)
        unit = self.first_slice(packet)
        if unit is not None or not self.holds_no_picture(packet):
            count: int | None
            try:
                count = self._note_slice(unit or b"")
            except (ValueError, KeyError, IndexError):  # the header is garbled
                count = None
                if is_key:  # it is taken for an IDR picture
                    count = 0
                    self._sequence += 1
            self._pictures.append((self._packet_count, self._sequence, count))
        self._sequence_ended |= self.ends_sequence(packet)
        self._packet_count += 1

    def ends_sequence(self, packet: bytes) -> bool:
        """True if a packet's last unit is one of `ENDS`. The packet's last `TAIL_BYTES` are enough."""
        tail = packet[-TAIL_BYTES:].rstrip(b"\0")[-5:]
        # Such a unit is just a header of two bytes, after a start code or after its length.
        return tail[:3] in (b"\0\0\1", b"\0\0\2") and tail[3:] in (b"\x48\x01", b"\x4a\x01")

    def discards_pictures(self, keyframe: bytes, after_end: bool) -> bool:
        """True if a decoder drops, at this keyframe, the pictures that it has not yet shown.

        `after_end` says that a sequence has ended since the keyframe before.
        """
        for unit in self.units(keyframe, 3):
            unit_type = self.unit_type(unit)
            if unit_type in ENDS:
                after_end = True
            elif unit_type == CRA:
                return after_end
            elif unit_type in IDR:  # it is a first slice, and has no_output_of_prior_pics_flag
                return unit[2:] >= b"\xc0"
            elif unit_type in self.slice_types:
                return unit_type in RANDOM_ACCESS
        return False

    def ordering(self) -> Ordering:
        order, all_counts_valid = sort_by_count(self._pictures)
        shown = [packet for packet in order if packet not in self._hidden_packets]
        return Ordering(shown, regular=all_counts_valid)

    def _note_slice(self, unit: bytes) -> int:
        """Take in a picture's first slice, and return its order count. Raises if the header is garbled."""
        unit_type = self.unit_type(unit)
        is_shown, low_bits, order_bits = self._parse_slice(unit, unit_type)
        if unit_type in RANDOM_ACCESS:
            begins_sequence = unit_type != CRA or self._sequence_ended
            self._skips_leading = begins_sequence
            self._sequence_ended = False
            if begins_sequence:
                self._sequence += 1
                self._last_count = low_bits
        count = unwrap(low_bits, 1 << order_bits, self._last_count)
        is_in_lowest_layer = unit[1] == 1
        if is_in_lowest_layer and unit_type not in LEADING and unit_type not in NON_REFERENCE:
            self._last_count = count
        if not is_shown or (unit_type in SKIPPED_LEADING and self._skips_leading):
            self._hidden_packets.add(self._packet_count)
        return count

    def _parse_slice(self, unit: bytes, unit_type: int) -> tuple[bool, int, int]:
        """Whether a slice's picture is to be shown, the low bits of its order count, and their number."""
        bits = Bits.unescaped(unit[2:])
        has_forbidden_bit = unit[0] & 0x80
        if has_forbidden_bit or not bits.fixed(1):
            raise ValueError("not the first slice of a picture")
        if unit_type in RANDOM_ACCESS:
            bits.skip(1)  # no_output_of_prior_pics_flag
        sps_id, has_output_flag, extra_header_bits = self._picture_sets[bits.golomb(63)]
        separate_planes, order_bits = self._sequence_sets[sps_id]
        bits.skip(extra_header_bits)
        bits.golomb(2)  # the slice's type
        is_shown = bits.fixed(1) == 1 if has_output_flag else True
        if separate_planes:
            bits.skip(2)  # the plane
        low_bits = 0 if unit_type in IDR else bits.fixed(order_bits)
        return is_shown, low_bits, order_bits

    def _configuration(self, extradata: bytes) -> tuple[int, list[bytes]]:
        array_count = extradata[22]
        position = 23
        units = []
        for _ in range(array_count):  # each has a type in one byte, a count in two, and then its units
            unit_count = (extradata[position + 1] << 8) | extradata[position + 2]
            array, position = length_prefixed(extradata, position + 3, unit_count)
            units += array
        length_bytes = (extradata[21] & 3) + 1
        return length_bytes, units

    def _parse_parameters(self, unit_type: int, payload: bytes) -> int:
        bits = Bits.unescaped(payload)
        if unit_type == VPS:
            return bits.fixed(4)
        if unit_type == PPS:
            return self._parse_picture_set(bits)
        return self._parse_sequence_set(bits)

    def _parse_picture_set(self, bits: Bits) -> int:
        """Record a picture parameter set, and return its id."""
        pps_id = bits.golomb(63)
        sps_id = bits.golomb(15)
        bits.skip(1)  # the flag for dependent slices
        has_output_flag = bits.fixed(1)
        extra_header_bits = bits.fixed(3)
        self._picture_sets[pps_id] = _PictureSet(sps_id, has_output_flag, extra_header_bits)
        return pps_id

    def _parse_sequence_set(self, bits: Bits) -> int:
        """Record a sequence parameter set, and return its id."""
        bits.skip(4)  # the id of its VPS
        higher_layers = bits.fixed(3)
        bits.skip(1)  # the flag for nested layers
        _skip_profiles_and_levels(bits, higher_layers)
        sps_id = bits.golomb(15)
        is_444 = bits.golomb(3) == 3  # the chroma format
        separate_planes = bits.fixed(1) if is_444 else 0
        bits.golomb()  # the width
        bits.golomb()  # the height
        has_crop = bits.fixed(1)
        if has_crop:
            for _ in range(4):
                bits.golomb()
        bits.golomb()  # the bit depth of luma
        bits.golomb()  # and of chroma
        order_bits = bits.golomb(12) + 4
        self._sequence_sets[sps_id] = _SequenceSet(separate_planes, order_bits)
        self._temporal_layers = max(self._temporal_layers, higher_layers + 1)
        return sps_id


def _skip_profiles_and_levels(bits: Bits, higher_layers: int) -> None:
    """Read past the profile, tier and level of the stream, and those that its temporal layers may have."""
    bits.skip(96)
    if not higher_layers:
        return
    layer_bits = 0
    for _ in range(higher_layers):
        has_profile = bits.fixed(1)
        has_level = bits.fixed(1)
        layer_bits += 88 * has_profile + 8 * has_level
    bits.skip(2 * (8 - higher_layers))  # the flags are padded to eight pairs
    bits.skip(layer_bits)
