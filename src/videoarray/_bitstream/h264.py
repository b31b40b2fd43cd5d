"""H.264 headers, as far as the order of display and the safety of a keyframe."""

from functools import lru_cache
from typing import NamedTuple

from videoarray._bitstream.bits import Bits
from videoarray._bitstream.nal import (
    SEI_RECOVERY_POINT,
    CountedPicture,
    NalSyntax,
    length_prefixed,
    sort_by_count,
    unwrap,
)
from videoarray._bitstream.syntax import Ordering

# The types of NAL units.
NON_IDR = 1
IDR = 5
SEI = 6
SPS = 7
PPS = 8
DELIMITER = 9
FILLER = 12

HIGH_PROFILES = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 144, 244)
INTRA_SLICE_TYPES = (2, 4, 7, 9)  # I and SI, each with two codes
SLICE_HEADER_BYTES = 128  # encoders write well under half as many

# What a picture covers.
WHOLE_FRAME = 0
TOP_FIELD = 1
BOTTOM_FIELD = 2
OTHER_FIELD = {TOP_FIELD: BOTTOM_FIELD, BOTTOM_FIELD: TOP_FIELD}


class SequenceParameters(NamedTuple):
    """The fields of a sequence parameter set that are needed to read a slice header."""

    separate_planes: int
    frame_number_bits: int
    order_type: int  # 0: slices give the low bits of their order count; 2: decoding order; 1: not read here
    order_bits: int
    reference_frames: int
    gaps_allowed: int  # in the frame numbers
    frames_only: int  # and no fields


class SliceHeader(NamedTuple):
    """The fields of a picture's first slice header that decide its place in the order of display."""

    sequence: SequenceParameters
    is_idr: bool
    is_reference: bool
    frame_number: int  # H.264's own, which counts reference pictures and wraps around
    field: int  # WHOLE_FRAME, TOP_FIELD or BOTTOM_FIELD
    order_low_bits: int


class H264(NalSyntax):
    """The syntax of H.264."""

    header_bytes = 1
    slice_types = range(NON_IDR, IDR + 1)
    parameter_types = (SPS, PPS)
    sei_type = SEI

    def __init__(self, extradata: bytes) -> None:
        self._sequences: dict[int, SequenceParameters] = {}  # by the id of the SPS
        self._sps_id_by_pps_id: dict[int, int] = {}
        # For each picture: its packet, the container's keyframe flag, and its header if that is readable.
        self._pictures: list[tuple[int, bool, SliceHeader | None]] = []
        self._packet_count = 0
        super().__init__(extradata)

    def unit_type(self, unit: bytes) -> int:
        return unit[0] & 31

    def starts_cleanly(self, packet: bytes) -> bool | None:
        """True for an IDR picture, and for another intra picture that no later one reaches back past."""
        recovers_at_once = None
        for unit in self.units(packet, 48):
            unit_type = self.unit_type(unit)
            if unit_type == SEI:
                for message_type, payload in self.sei_messages(unit):
                    if message_type == SEI_RECOVERY_POINT and payload:
                        recovers_at_once = bool(payload[0] & 0x80)  # its count of frames is 0
            elif unit_type == IDR:
                return True
            elif unit_type == NON_IDR:
                return self._non_idr_starts_cleanly(unit, recovers_at_once)
        return None

    def _non_idr_starts_cleanly(self, first_slice: bytes, recovers_at_once: bool | None) -> bool | None:
        """`recovers_at_once` is what a recovery point before the slice says, or None if there is none."""
        bits = Bits.unescaped(first_slice[1:])
        try:
            bits.golomb(0)  # its first macroblock, which must be the picture's first
            slice_type = bits.golomb(9)
        except ValueError:
            return None
        if slice_type not in INTRA_SLICE_TYPES:
            return False
        if recovers_at_once is not None:
            return recovers_at_once
        # Later pictures may reach back past this one, unless the decoder keeps just one reference frame.
        reference_frames = [sequence.reference_frames for sequence in self._sequences.values()]
        return max(reference_frames, default=2) <= 1

    def is_disposable(self, packet: bytes) -> bool:
        # A unit's first byte equals its type only if the bits that mark a reference picture are 0.
        first_bytes = {unit[0] for unit in self.units(packet, 1)}
        is_unreferenced = NON_IDR in first_bytes and first_bytes <= {NON_IDR, SEI, DELIMITER, FILLER}
        return is_unreferenced and not self.is_malformed(packet)

    def without_slice_data(self, packet: bytes) -> bytes:
        """The packet with each slice ended soon after its header, and the rest of it marked as filler.

        Its size stays the same. A packet with start codes, or whose lengths do not fit, is returned as it is.
        """
        length_bytes = self._length_bytes
        if not length_bytes or self.is_malformed(packet):
            return packet
        edited = bytearray(packet)
        position = 0
        while position + length_bytes < len(packet):
            start = position + length_bytes
            length = int.from_bytes(packet[position:start])
            if length == 0:  # zeros may pad the packet
                break
            filler_length = length - SLICE_HEADER_BYTES - length_bytes
            if filler_length > 1 and self.unit_type(packet[start : start + 1]) in (NON_IDR, IDR):
                filler_position = start + SLICE_HEADER_BYTES
                filler_header = filler_length.to_bytes(length_bytes) + bytes([FILLER])
                edited[position:start] = SLICE_HEADER_BYTES.to_bytes(length_bytes)
                edited[filler_position : filler_position + len(filler_header)] = filler_header
            position = start + length
        return bytes(edited)

    def note_picture(self, packet: bytes, is_key: bool) -> None:
        unit = self.first_slice(packet)
        if unit is not None:
            self._pictures.append((self._packet_count, is_key, self._parse_slice(unit)))
        elif not self.holds_no_picture(packet):  # it is garbled
            self._pictures.append((self._packet_count, is_key, None))
        self._packet_count += 1

    def ordering(self) -> Ordering | None:
        """The order of display by picture order counts. None if the stream has counts of type 1."""
        if any(header and header.sequence.order_type == 1 for _, _, header in self._pictures):
            return None
        counter = _OrderCounter()
        jumps = []
        has_fields = False
        awaited_field = None  # the second field, with its frame number, that would complete the last picture
        for position, (packet, is_key, header) in enumerate(self._pictures):
            if header and awaited_field == (header.field, header.frame_number):
                awaited_field = None
                has_fields = True
                continue  # it is part of the first field's frame
            awaited_field = None
            if header and header.field != WHOLE_FRAME:
                awaited_field = (OTHER_FIELD[header.field], header.frame_number)

            if header is None:
                counter.add_unreadable(packet, is_key)
            elif header.is_idr or not counter.misses_references(header):
                counter.add(packet, header, follows_jump=False)
            elif is_key or self._next_confirms_jump(position, counter):
                counter.add(packet, header, follows_jump=True)
                if not is_key and header.frame_number > 1:  # a stream may restart its count at 1
                    jumps.append(packet)
            else:  # a lone stray frame number is a garbled header
                counter.add_unreadable(packet, is_key)
        order, all_counts_valid = sort_by_count(counter.pictures)
        return Ordering(order, jumps, regular=all_counts_valid and not has_fields)

    def _next_confirms_jump(self, position: int, counter: "_OrderCounter") -> bool:
        """False only if the next picture's frame number goes on from those before the one at `position`."""
        if position + 1 == len(self._pictures):
            return True
        _, _, header = self._pictures[position + 1]
        return header is None or header.is_idr or counter.misses_references(header, also_unreadable=1)

    def _configuration(self, extradata: bytes) -> tuple[int, list[bytes]]:
        length_bytes = (extradata[4] & 3) + 1
        sequence_sets, position = length_prefixed(extradata, 6, count=extradata[5] & 31)
        picture_sets, _ = length_prefixed(extradata, position + 1, count=extradata[position])
        return length_bytes, sequence_sets + picture_sets

    def _parse_parameters(self, unit_type: int, payload: bytes) -> int:
        if unit_type == PPS:
            bits = Bits.unescaped(payload)
            pps_id = bits.golomb(255)
            self._sps_id_by_pps_id[pps_id] = bits.golomb(31)
            return pps_id
        sps_id, sequence = _parse_sequence(payload)
        self._sequences[sps_id] = sequence
        return sps_id

    def _parse_slice(self, unit: bytes) -> SliceHeader | None:
        """The header of a slice, or None if it is garbled or its parameter sets are unknown."""
        bits = Bits.unescaped(unit[1:])
        is_idr = self.unit_type(unit) == IDR
        try:
            bits.golomb()  # the first macroblock
            is_intra = bits.golomb(9) in INTRA_SLICE_TYPES
            pps_id = bits.golomb(255)
            sequence = self._sequences[self._sps_id_by_pps_id[pps_id]]
            if sequence.separate_planes:
                bits.skip(2)  # the plane
            frame_number = bits.fixed(sequence.frame_number_bits)
            field = WHOLE_FRAME
            if not sequence.frames_only and bits.fixed(1):  # the picture is a field
                field = BOTTOM_FIELD if bits.fixed(1) else TOP_FIELD
            if is_idr:
                bits.golomb()  # the IDR picture's id
            order_low_bits = bits.fixed(sequence.order_bits)
        except (ValueError, KeyError):
            return None
        has_forbidden_bit = unit[0] & 0x80
        if has_forbidden_bit or (is_idr and (frame_number != 0 or not is_intra)):
            return None
        is_reference = bool(unit[0] & 0x60)
        return SliceHeader(sequence, is_idr, is_reference, frame_number, field, order_low_bits)


class _OrderCounter:
    """Works out the sequence and the full order count of each picture, given them in decoding order."""

    def __init__(self) -> None:
        self.pictures: list[CountedPicture] = []
        self._sequence = 0  # goes up wherever the order counts start afresh
        # Of the last reference picture.
        self._last_count = 0
        self._last_frame_number: int | None = None
        self._unreadable_since = 0

    def add(self, packet: int, header: SliceHeader, follows_jump: bool) -> None:
        """Add a picture. One that follows a jump in the frame numbers begins a sequence, as an IDR does."""
        if header.is_idr or follows_jump:
            self._sequence += 1
            self._last_count = header.order_low_bits
        if header.sequence.order_type == 0:
            count = unwrap(header.order_low_bits, 1 << header.sequence.order_bits, self._last_count)
        else:
            count = packet  # pictures are shown in the order of decoding
        if header.is_reference:
            self._last_count = count
            self._unreadable_since = 0
        if header.is_reference or follows_jump:
            self._last_frame_number = header.frame_number
        self.pictures.append((packet, self._sequence, count))

    def add_unreadable(self, packet: int, is_key: bool) -> None:
        """Add a picture with a garbled header. If it is flagged as a keyframe, it is taken for an IDR."""
        if is_key:
            self._sequence += 1
            self._last_count = 0
            self._last_frame_number = None
        self.pictures.append((packet, self._sequence, 0 if is_key else None))
        self._unreadable_since += 1

    def misses_references(self, header: SliceHeader, also_unreadable: int = 0) -> bool:
        """True if a frame number skips more reference pictures than the unreadable ones could account for."""
        if self._last_frame_number is None or header.sequence.gaps_allowed:
            return False
        step = (header.frame_number - self._last_frame_number) % (1 << header.sequence.frame_number_bits)
        return step > 1 + self._unreadable_since + also_unreadable


@lru_cache(maxsize=16)  # opening and reading a file each parse its set several times
def _parse_sequence(payload: bytes) -> tuple[int, SequenceParameters]:
    """The id and the fields of a sequence parameter set."""
    bits = Bits.unescaped(payload)
    profile = bits.fixed(8)
    bits.skip(16)  # the constraints and the level
    sps_id = bits.golomb(31)
    separate_planes = _read_high_profile_fields(bits) if profile in HIGH_PROFILES else 0
    frame_number_bits = bits.golomb(12) + 4
    order_type = bits.golomb(2)
    order_bits = bits.golomb(12) + 4 if order_type == 0 else 0
    if order_type == 1:  # a flag, two offsets, and a cycle of more offsets
        bits.skip(1)
        bits.signed()
        bits.signed()
        for _ in range(bits.golomb(255)):
            bits.signed()
    reference_frames = bits.golomb(32)
    gaps_allowed = bits.fixed(1)
    bits.golomb()  # the width
    bits.golomb()  # the height
    frames_only = bits.fixed(1)
    return sps_id, SequenceParameters(
        separate_planes,
        frame_number_bits,
        order_type,
        order_bits,
        reference_frames,
        gaps_allowed,
        frames_only,
    )


def _read_high_profile_fields(bits: Bits) -> int:
    """Read past the fields that only the high profiles have. Returns the flag for separate colour planes."""
    is_444 = bits.golomb(3) == 3  # the chroma format
    separate_planes = bits.fixed(1) if is_444 else 0
    bits.golomb()  # the bit depth of luma
    bits.golomb()  # and of chroma
    bits.skip(1)  # the lossless flag
    has_scaling_lists = bits.fixed(1)
    if has_scaling_lists:
        for list_number in range(12 if is_444 else 8):
            is_present = bits.fixed(1)
            if is_present:
                _skip_scaling_list(bits, length=16 if list_number < 6 else 64)
    return separate_planes


def _skip_scaling_list(bits: Bits, length: int) -> None:
    """Each scale is coded as its difference from the one before, and a scale of 0 ends the list early."""
    scale = 8
    for _ in range(length):
        scale = (scale + bits.signed()) % 256
        if scale == 0:
            return
