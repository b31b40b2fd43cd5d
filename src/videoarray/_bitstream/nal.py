"""What H.264 and HEVC share: units, parameter sets and picture order counts."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from itertools import pairwise

from videoarray._bitstream.bits import Bits
from videoarray._bitstream.syntax import Syntax

START_CODE = b"\0\0\1"
ZEROS = bytes(32)
SEI_RECOVERY_POINT = 6


class NalSyntax(Syntax):
    """The syntax of a codec whose packets are series of NAL units."""

    has_preambles = tells_keyframes = True
    needs_primer = False
    header_bytes: int
    slice_types: Container[int]
    parameter_types: tuple[int, ...]
    sei_type: int

    def __init__(self, extradata: bytes) -> None:
        self._length_bytes = 0  # 0: units are parted by start codes
        self._in_band: dict[tuple[int, int], bytes] = {}  # by type and number
        self._encoder_name = b""
        self.note_extradata(extradata)

    def unit_type(self, unit: bytes) -> int:
        raise NotImplementedError

    def _configuration(self, extradata: bytes) -> tuple[int, list[bytes]]:
        """The size of the length before each unit, and the parameter sets, from an avcC or hvcC record."""
        raise NotImplementedError

    def _parse_parameters(self, kind: int, bits: Bits) -> int:
        """Record a parameter set, and give its number."""
        raise NotImplementedError

    def units(self, packet: bytes, most: int = 4096) -> Iterator[bytes]:
        """Each unit, a slice only up to its first `most` bytes. The packet may be cut short."""
        size = self._length_bytes
        at = 0 if size else packet.find(START_CODE)
        while 0 <= at < len(packet):
            start = at + (size or len(START_CODE))
            at = start + int.from_bytes(packet[at:start]) if size else packet.find(START_CODE, start)
            stop = len(packet) if at < 0 else min(at, len(packet))
            if stop - start >= self.header_bytes:
                if self.unit_type(packet[start : start + 1]) in self.slice_types:
                    yield packet[start : min(stop, start + most)]
                elif at <= len(packet):  # or else garbage could pass for a parameter set
                    yield packet[start:stop]
            elif size and at == start:
                return  # zeros, of which there may be megabytes

    def first_slice(self, packet: bytes) -> bytes | None:
        return next((u for u in self.units(packet, 48) if self.unit_type(u) in self.slice_types), None)

    def is_malformed(self, packet: bytes) -> bool:
        if not (size := self._length_bytes):
            return not (packet.startswith(b"\0\0") and packet[:64].lstrip(b"\0").startswith(b"\1"))
        at = 0
        while at + size < len(packet) and (length := int.from_bytes(packet[at : at + size])):
            if packet[at + size] & 0x80:
                return True
            at += size + length
        return at == 0 or at > len(packet)

    def has_hole(self, packet: bytes) -> bool:
        # A slice never has three zero bytes in a row, but padding may follow it.
        return ZEROS in packet and any(
            self.unit_type(unit) in self.slice_types and ZEROS in unit.rstrip(b"\0")
            for unit in self.units(packet, len(packet))
        )

    def holds_no_picture(self, packet: bytes) -> bool:
        """True if this is a sound packet of nothing but headers."""
        if len(packet) > 2048 or self.is_malformed(packet) or packet.endswith(b"\0\0"):
            return False
        plain = (*self.parameter_types, self.sei_type)
        return all(self.unit_type(unit) in plain or len(unit) <= 4 for unit in self.units(packet))

    def sei_messages(self, unit: bytes) -> Iterator[tuple[int, bytes]]:
        data, at = unit[self.header_bytes :].replace(b"\0\0\3", b"\0\0"), 0
        while at + 2 < len(data):
            numbers = [0, 0]
            for i in range(2):
                while at < len(data) - 1 and data[at] == 255:
                    numbers[i], at = numbers[i] + 255, at + 1
                numbers[i], at = numbers[i] + sum(data[at : at + 1]), at + 1
            yield numbers[0], data[at : at + numbers[1]]
            at += numbers[1]

    def note_extradata(self, extradata: bytes) -> None:
        self._in_band.clear()
        self._length_bytes, self.has_parameters_in_band = 0, False
        units: list[bytes] = []
        if len(extradata) > 6 and not extradata.startswith((START_CODE, b"\0" + START_CODE)):
            with contextlib.suppress(IndexError):
                self._length_bytes, units = self._configuration(extradata)
        for unit in units or self.units(extradata):
            self._learn(unit)

    def note_headers(self, packet: bytes) -> None:
        for unit in self.units(packet, 2):
            if (kind := self.unit_type(unit)) in self.slice_types:
                return
            if (number := self._learn(unit)) is not None:
                self._in_band[kind, number], self.has_parameters_in_band = unit.rstrip(b"\0"), True
            elif kind == self.sei_type and b"x264 - core " in unit[:256]:
                self._encoder_name = unit.rstrip(b"\0")

    def preamble(self) -> bytes:
        sets = [unit for _, unit in sorted(self._in_band.items())]
        size, units = self._length_bytes, filter(None, [*sets, self._encoder_name])
        if not size:
            return b"".join(b"\0" + START_CODE + unit for unit in units)
        return b"".join(len(unit).to_bytes(size) + unit for unit in units if len(unit) < 256**size)

    def _learn(self, unit: bytes) -> int | None:
        """Parse the unit if it is a readable parameter set, and give its number; else None."""
        with contextlib.suppress(ValueError, IndexError):
            if (kind := self.unit_type(unit)) in self.parameter_types and not unit[0] & 0x80:
                return self._parse_parameters(kind, Bits.unescaped(unit[self.header_bytes : 1024]))
        return None


def length_prefixed(record: bytes, at: int, count: int) -> tuple[list[bytes], int]:
    """The `count` units from `at` on, each after its two-byte length, and the position after them."""
    units = []
    for _ in range(count):
        start, at = at + 2, at + 2 + (record[at] << 8 | record[at + 1])
        units.append(record[start:at])
    return units, at


def unwrap(low_bits: int, period: int, previous: int) -> int:
    """The order count with these low bits that lies nearest to the previous one."""
    step = (low_bits - previous) % period
    return previous + (step - period if step > period // 2 else step)


def sort_by_count(pictures: list[tuple[int, int, int | None]]) -> tuple[list[int], bool]:
    """Order (packet, sequence, order count) triples, and say whether every count was sound.

    A picture whose count is unreadable or taken fills a vacancy in its sequence, so that the others keep
    their numbers.
    """
    sequences = defaultdict(list)
    for packet, sequence, count in pictures:
        sequences[sequence].append((packet, count))
    order, step = [], 0
    for members in sequences.values():
        known = {count: packet for packet, count in reversed(members) if count is not None}
        placed: list[tuple[float, int]] = sorted(known.items())
        if len(known) < len(members):
            step = step or _usual_step(sequences.values())
            vacancies = (c for a, b in pairwise(sorted(known)) for c in range(a + step, b - step + 1, step))
            latest = -float("inf")
            for packet, count in members:
                if count is not None and known[count] == packet:
                    latest = max(latest, count)
                else:
                    placed.append((next(vacancies, latest + 0.5), packet))
        order += [packet for _, packet in sorted(placed)]
    return order, not step


def _usual_step(sequences: Iterable[list[tuple[int, int | None]]]) -> int:
    """The commonest step between order counts in the whole stream: a damaged sequence may not show it."""
    steps: Counter[int] = Counter()
    for members in sequences:
        steps.update(b - a for a, b in pairwise(sorted({count for _, count in members if count is not None})))
    return max(steps, key=steps.__getitem__, default=1)
