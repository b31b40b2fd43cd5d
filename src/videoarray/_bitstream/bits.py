"""Read a header field by field."""


class Bits:
    """A reader of bit fields, highest bit first. It raises ValueError past the end of its bytes."""

    def __init__(self, data: bytes) -> None:
        self._unread = int.from_bytes(data)  # all bits not yet read, as one number
        self._bits_left = 8 * len(data)

    @classmethod
    def unescaped(cls, payload: bytes) -> "Bits":
        """A reader without the 3 that some codecs put after two zeros to avoid false start codes."""
        return cls(payload.replace(b"\0\0\3", b"\0\0"))

    def fixed(self, count: int) -> int:
        """Read an unsigned number of `count` bits."""
        self._bits_left -= count
        if self._bits_left < 0:
            raise ValueError("the header is cut short")
        field = self._unread >> self._bits_left
        self._unread -= field << self._bits_left
        return field

    skip = fixed  # for fields whose value is not needed

    def golomb(self, most: int = 2**32) -> int:
        """Read an unsigned Exp-Golomb number: n zeros, then n + 1 bits that hold the number plus one."""
        leading_zeros = self._bits_left - self._unread.bit_length()
        value = self.fixed(2 * leading_zeros + 1) - 1
        if value > most:
            raise ValueError("a field is out of range")
        return value

    def signed(self) -> int:
        """Read a signed Exp-Golomb number. The codes 0, 1, 2, 3, 4 stand for 0, 1, -1, 2, -2."""
        code = self.golomb()
        return (code + 1) // 2 if code % 2 else -code // 2
