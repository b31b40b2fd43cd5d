"""A frame on its way to the user: before its picture is converted, and after."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray


class Frame(NamedTuple):
    number: int
    pixels: NDArray[Any]  # perhaps read-only or not contiguous
    status: int
    damage: range = range(0)


class Pending(NamedTuple):
    """To be used before the next is drawn, while its stream still holds the cursor that converts it."""

    number: int
    convert: Callable[[NDArray[Any] | None], NDArray[Any]]  # into the given array, where that spares a copy
    status: int
    damage: range

    @classmethod
    def of(cls, frame: Frame) -> "Pending":
        return cls(frame.number, lambda _: frame.pixels, frame.status, frame.damage)

    def frame(self) -> Frame:
        return Frame(self.number, self.convert(None), self.status, self.damage)

    def write(self, out: NDArray[Any]) -> None:
        if (pixels := self.convert(out)) is not out:
            out[...] = pixels
