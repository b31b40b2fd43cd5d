"""One pixel format for a set of videos that were given none: that of the first one."""

from typing import NamedTuple

from videoarray._expressions.nodes.base import Expression
from videoarray._model.wording import printable


class DefaultFormat(NamedTuple):
    """The kind of pixels that the video `name` gives when no format is asked for."""

    name: str
    is_colour: bool
    dtype: str
    bits: int  # how many bits of the dtype its values use

    @classmethod
    def of(cls, frames: Expression) -> "DefaultFormat":
        """The format of all the frames of a video from files."""
        video = frames.video_of_origin
        assert video is not None
        is_colour = len(video.shape) == 4
        bits = 8 * video.dtype.itemsize if is_colour else video.bits
        return cls(video.name, is_colour, video.dtype.name, bits)

    @property
    def pixel_type(self) -> tuple[bool, str, int]:
        """All but the name, so that it is equal for videos whose frames are alike."""
        return self.is_colour, self.dtype, self.bits

    def __str__(self) -> str:
        depth = f"{self.bits}-bit" if self.dtype.startswith("uint") else self.dtype
        return f"{depth} {'colour' if self.is_colour else 'gray'}"


# The formats that can be asked for, by the `pixel_type` that they give.
FORMATS = {(True, "uint8", 8): "rgb24", (True, "uint16", 16): "rgb48", (False, "uint16", 16): "gray16"}


def format_to_match(first: DefaultFormat, other: DefaultFormat) -> str | None:
    """The format in which `other` has frames like those of `first`, or None if it has them already.

    It is a ValueError if there is no such format, or if `other` would lose colour or depth in it.
    """
    if other.pixel_type == first.pixel_type:
        return None
    format = FORMATS.get(first.pixel_type)
    loses_colour = other.is_colour and not first.is_colour
    loses_depth = other.dtype not in ("uint8", "uint16") or other.bits > first.bits
    if format is None or loses_colour or loses_depth:
        raise ValueError(
            f"{printable(other.name)} is {other}, but the first video, {printable(first.name)}, is {first}. "
            f"Pass format= to read all videos alike, such as format={_format_for_both(first, other)!r}."
        )
    return format


def _format_for_both(first: DefaultFormat, other: DefaultFormat) -> str:
    """A format that keeps the colour and the depth of both videos."""
    if not (first.is_colour or other.is_colour):
        return "gray16"
    return "rgb48" if max(first.bits, other.bits) > 8 else "rgb24"
