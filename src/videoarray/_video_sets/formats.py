"""One pixel format for a set of videos that were given none: that of the first one."""

from typing import NamedTuple

from videoarray._model.wording import printable
from videoarray._reading.opened_video import Video


class DefaultFormat(NamedTuple):
    """What the frames of the video `name` are when no format is asked for."""

    name: str
    is_colour: bool
    dtype: str
    bits: int  # of its dtype, that its values use

    @classmethod
    def of(cls, video: Video) -> "DefaultFormat":
        is_colour = len(video.shape) == 4
        return cls(
            video.name, is_colour, video.dtype.name, 8 * video.dtype.itemsize if is_colour else video.bits
        )

    def __str__(self) -> str:
        depth = f"{self.bits}-bit" if self.dtype.startswith("uint") else self.dtype
        return f"{depth} {'colour' if self.is_colour else 'gray'}"


# The formats that can be asked for, by what they give.
FORMATS = {(True, "uint8", 8): "rgb24", (True, "uint16", 16): "rgb48", (False, "uint16", 16): "gray16"}


def format_to_match(first: DefaultFormat, other: DefaultFormat) -> str | None:
    """The format in which `other` has frames like those of `first`, or None if it has them already."""
    if other[1:] == first[1:]:
        return None
    format = FORMATS.get(first[1:])
    loses_colour = other.is_colour and not first.is_colour
    loses_depth = other.dtype not in ("uint8", "uint16") or other.bits > first.bits
    if format is None or loses_colour or loses_depth:
        is_deep = max(first.bits, other.bits) > 8
        wide = ("rgb48" if is_deep else "rgb24") if first.is_colour or other.is_colour else "gray16"
        raise ValueError(
            f"{printable(other.name)} is {other}, but the first video, {printable(first.name)}, is {first}. "
            f"Pass format= to read all videos alike, such as format={wide!r}."
        )
    return format
