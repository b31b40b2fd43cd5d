"""What H.264 and HEVC share: units, parameter sets and picture order counts."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from itertools import pairwise

from videoarray._bitstream.syntax import Syntax

START_CODE = b"\0\0\1"
ZEROS = bytes(32)
SEI_RECOVERY_POINT = 6

# A picture's packet, the number of its sequence, and its order count within that, or None if unreadable.
CountedPicture = tuple[int, int, int | None]
_PacketAndCount = tuple[int, int | None]


class NalSyntax(Syntax):
    """The syntax of a codec whose packets are series of NAL units.

    Each unit follows either a start code, or in MP4 and Matroska its own length.
    """

    has_preambles = True
    tells_keyframes = True
    needs_primer = False
    header_bytes: int  # of a unit
    slice_types: Container[int]
    parameter_types: tuple[int, ...]
    sei_type: int

    def __init__(self, extradata: bytes) -> None:
        self._length_bytes = 0  # before each unit; 0 if start codes part the units
        self._in_band_sets: dict[tuple[int, int], bytes] = {}  # parameter sets from packets, by type and id
        self._encoder_name = b""  # the SEI unit in which x264 gives its version
        self.note_extradata(extradata)

    def unit_type(self, unit: bytes) -> int:
        raise NotImplementedError

    def _configuration(self, extradata: bytes) -> tuple[int, list[bytes]]:
        """The size of the length before each unit, and the parameter sets, from an avcC or hvcC record."""
        raise NotImplementedError

    def _parse_parameters(self, unit_type: int, payload: bytes) -> int:
        """Record a parameter set, and return its id."""
        raise NotImplementedError

    def units(self, packet: bytes, most: int = 4096) -> Iterator[bytes]:
        """Yield the NAL units of a packet, but of a slice only the first `most` bytes.

        The packet may be cut short. A unit that loses its end by that is yielded only if it is a slice.
        """
        length_bytes = self._length_bytes
        position = 0 if length_bytes else packet.find(START_CODE)  # of the next length or start code
        while 0 <= position < len(packet):
            if length_bytes:
                start = position + length_bytes
                position = start + int.from_bytes(packet[position:start])
            else:
                start = position + len(START_CODE)
                position = packet.find(START_CODE, start)
            stop = len(packet) if position < 0 else min(position, len(packet))
            if stop - start >= self.header_bytes:
                if self.unit_type(packet[start : start + 1]) in self.slice_types:
                    yield packet[start : min(stop, start + most)]
                elif position <= len(packet):  # or else garbage could pass for a parameter set
                    yield packet[start:stop]
            elif length_bytes and position == start:
                return  # a length of 0 means zeros, of which there may be megabytes

    def first_slice(self, packet: bytes) -> bytes | None:
        """Enough of the packet's first slice to read its header, or None if it has no slice."""
        for unit in self.units(packet, 48):
            if self.unit_type(unit) in self.slice_types:
                return unit
        return None

    def is_malformed(self, packet: bytes) -> bool:
        """True if the packet does not begin with a start code, or its units' lengths do not fit it."""
        length_bytes = self._length_bytes
        if not length_bytes:
            has_start_code = packet.startswith(b"\0\0") and packet[:64].lstrip(b"\0").startswith(b"\1")
            return not has_start_code
        position = 0
        while position + length_bytes < len(packet):
            start = position + length_bytes
            length = int.from_bytes(packet[position:start])
            if length == 0:  # zeros may pad the packet
                break
            if packet[start] & 0x80:  # no unit has this bit set
                return True
            position = start + length
        return position == 0 or position > len(packet)

    def has_hole(self, packet: bytes) -> bool:
        if ZEROS not in packet:
            return False
        # A slice never has three zero bytes in a row, but padding may follow it.
        slices = (
            unit for unit in self.units(packet, len(packet)) if self.unit_type(unit) in self.slice_types
        )
        return any(ZEROS in unit.rstrip(b"\0") for unit in slices)

    def holds_no_picture(self, packet: bytes) -> bool:
        """True if the packet is intact, and has only parameter sets, SEI, and tiny units like delimiters."""
        if len(packet) > 2048 or self.is_malformed(packet) or packet.endswith(b"\0\0"):
            return False
        header_types = (*self.parameter_types, self.sei_type)
        return all(self.unit_type(unit) in header_types or len(unit) <= 4 for unit in self.units(packet))

    def sei_messages(self, unit: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield the type and the payload of each message in an SEI unit."""
        data = unit[self.header_bytes :].replace(b"\0\0\3", b"\0\0")
        position = 0
        while position + 2 < len(data):
            message_type, position = _sei_number(data, position)
            size, position = _sei_number(data, position)
            yield message_type, data[position : position + size]
            position += size

    def note_extradata(self, extradata: bytes) -> None:
        self._in_band_sets.clear()
        self._length_bytes = 0
        self.has_parameters_in_band = False
        parameter_sets: list[bytes] = []
        is_record = len(extradata) > 6 and not extradata.startswith((START_CODE, b"\0" + START_CODE))
        if is_record:
            with contextlib.suppress(IndexError):
                self._length_bytes, parameter_sets = self._configuration(extradata)
        for unit in parameter_sets or self.units(extradata):
            self._note_parameter_set(unit)

    def note_headers(self, packet: bytes) -> None:
        """Keep the parameter sets, and x264's name, that come before the packet's first slice."""
        for unit in self.units(packet, 2):
            unit_type = self.unit_type(unit)
            if unit_type in self.slice_types:
                return
            set_id = self._note_parameter_set(unit)
            if set_id is not None:
                self._in_band_sets[unit_type, set_id] = unit.rstrip(b"\0")
                self.has_parameters_in_band = True
            elif unit_type == self.sei_type and b"x264 - core " in unit[:256]:
                self._encoder_name = unit.rstrip(b"\0")

    def preamble(self) -> bytes:
        units = [unit for _, unit in sorted(self._in_band_sets.items())]
        if self._encoder_name:
            units.append(self._encoder_name)
        length_bytes = self._length_bytes
        if not length_bytes:
            return b"".join(b"\0" + START_CODE + unit for unit in units)
        units = [unit for unit in units if len(unit) < 256**length_bytes]
        return b"".join(len(unit).to_bytes(length_bytes) + unit for unit in units)

    def _note_parameter_set(self, unit: bytes) -> int | None:
        """If the unit is a readable parameter set, record it and return its id. Otherwise return None."""
        with contextlib.suppress(ValueError, IndexError):
            unit_type = self.unit_type(unit)
            has_forbidden_bit = unit[0] & 0x80
            if unit_type in self.parameter_types and not has_forbidden_bit:
                return self._parse_parameters(unit_type, unit[self.header_bytes : 1024])
        return None


def _sei_number(data: bytes, position: int) -> tuple[int, int]:
    """An SEI message's type or size, and the position after it. It adds up bytes until one is not 255."""
    value = 0
    while position < len(data) - 1 and data[position] == 255:
        value += 255
        position += 1
    if position < len(data):
        value += data[position]
    return value, position + 1


def length_prefixed(record: bytes, position: int, count: int) -> tuple[list[bytes], int]:
    """The `count` units from `position` on, each after its two-byte length, and the position after them."""
    units = []
    for _ in range(count):
        length = (record[position] << 8) | record[position + 1]
        start = position + 2
        position = start + length
        units.append(record[start:position])
    return units, position


def unwrap(low_bits: int, period: int, previous: int) -> int:
    """The order count with these low bits that lies nearest to the previous one."""
    step = (low_bits - previous) % period
    if step > period // 2:
        step -= period
    return previous + step


def sort_by_count(pictures: list[CountedPicture]) -> tuple[list[int], bool]:
    """The pictures' packets in the order of display, and whether every order count was readable and unique.

    A picture whose count is unreadable or taken fills a vacancy in its sequence, so that the others keep
    their frame numbers.
    """
    sequences: dict[int, list[_PacketAndCount]] = defaultdict(list)
    for packet, sequence, count in pictures:
        sequences[sequence].append((packet, count))

    order = []
    usual_step = None  # it is worked out only once a count proves faulty
    for members in sequences.values():
        # Of two pictures with one count, the earlier keeps it.
        packet_by_count = {count: packet for packet, count in reversed(members) if count is not None}
        counts_and_packets: list[tuple[float, int]] = list(packet_by_count.items())
        if len(packet_by_count) < len(members):
            if usual_step is None:
                usual_step = _usual_step(sequences.values())
            counts_and_packets += _guess_counts(members, packet_by_count, usual_step)
        order += [packet for _, packet in sorted(counts_and_packets)]
    all_counts_valid = usual_step is None
    return order, all_counts_valid


def _guess_counts(
    members: list[_PacketAndCount], packet_by_count: dict[int, int], step: int
) -> Iterator[tuple[float, int]]:
    """Yield a count, and the packet, for each picture of a sequence that has no count of its own.

    It gets the next unused count between the others. If none is left, it goes after all pictures so far.
    """
    vacancies = _vacancies(sorted(packet_by_count), step)
    highest_so_far = -float("inf")
    for packet, count in members:
        if count is not None and packet_by_count[count] == packet:
            highest_so_far = max(highest_so_far, count)
        else:
            yield next(vacancies, highest_so_far + 0.5), packet


def _vacancies(sorted_counts: list[int], step: int) -> Iterator[float]:
    """Yield the counts that are missing between these, if they should go up by `step`."""
    for before, after in pairwise(sorted_counts):
        yield from range(before + step, after - step + 1, step)


def _usual_step(sequences: Iterable[list[_PacketAndCount]]) -> int:
    """The commonest step between order counts in the whole stream: a damaged sequence may not show it."""
    steps: Counter[int] = Counter()
    for members in sequences:
        counts = sorted({count for _, count in members if count is not None})
        steps.update(after - before for before, after in pairwise(counts))
    return max(steps, key=steps.__getitem__, default=1)
