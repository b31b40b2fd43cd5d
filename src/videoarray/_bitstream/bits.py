"""Read a header field by field."""


class Bits:
    """A reader of bit fields, highest bit first. It raises ValueError past the end of its bytes."""

    def __init__(self, data: bytes) -> None:
        self._value, self._left = int.from_bytes(data), 8 * len(data)

    @classmethod
    def unescaped(cls, payload: bytes) -> "Bits":
        """A reader without the 3 that some codecs put after two zeros to avoid false start codes."""
        return cls(payload.replace(b"\0\0\3", b"\0\0"))

    def fixed(self, count: int) -> int:
        self._left -= count
        if self._left < 0:
            raise ValueError("the header is cut short")
        field = self._value >> self._left
        self._value -= field << self._left
        return field

    def golomb(self, most: int = 2**32) -> int:
        value = self.fixed(2 * (self._left - self._value.bit_length()) + 1) - 1
        if value > most:
            raise ValueError("a field is out of range")
        return value

    def signed(self) -> int:
        value = self.golomb()
        return (value + 1) // 2 if value % 2 else -value // 2
