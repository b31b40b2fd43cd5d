"""The public records: facts about a video, and what a check of it found."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from videoarray._model.index import Ints

VERDICTS = {True: "no damage found", False: "damaged"}


class Audio(NamedTuple):
    """Facts about a video's sound."""

    rate: int
    channels: int
    codec: str


@dataclass(frozen=True)
class Info:
    """Facts about a video. For segments they are those of the first, unless said otherwise.

    Attributes
    ----------
    container : str
        FFmpeg's name for the kind of file.
    codec : str
        FFmpeg's name for the codec.
    pixel_format : str
        FFmpeg's name for how pixels are stored, or for images a name such as ``gray uint16``.
    duration_seconds : float
        From the first frame to the end of the last, over all segments.
    start_seconds : float
        The first frame's time on the file's own clock, where `VideoArray.times` has 0.
    rotation : int
        The turn that the file asks for, in degrees counterclockwise.
    sample_aspect_ratio : Fraction
        A pixel's width over its height. Frames are not stretched by it.
    times_repaired : bool
        Some times were made up, since the files have none or faulty ones.
    tags : dict
        The file's metadata, as text.
    crop : (slice, slice)
        The rows and columns that the container says to show. Frames are not cut to it.
    audio : named tuple or None
        The `rate`, `channels` and `codec` of the first segment that has sound, or None if none has.
    """

    __module__ = "videoarray"

    container: str
    codec: str
    pixel_format: str
    duration_seconds: float
    start_seconds: float
    rotation: int
    sample_aspect_ratio: Fraction
    times_repaired: bool
    tags: dict[str, str]
    crop: tuple[slice, slice] = (slice(None), slice(None))
    audio: Audio | None = None


class Segment(NamedTuple):
    """One file of a video, without credentials, and the video's numbers for its frames."""

    source: str
    frames: range


@dataclass(frozen=True, eq=False)
class Report:
    """What `VideoArray.check` found.

    Attributes
    ----------
    ok : bool
        No frame is damaged or lost, and no file is cut short. Gaps in time alone leave it True.
    damaged : ndarray of int
        All frames whose pixels can't be trusted.
    missing : ndarray of int
        Those of them with no picture at all.
    gaps : ndarray of int
        The frames that follow a gap in time.
    findings : tuple of str
        All this, and what else is odd about the file, in plain words.
    """

    __module__ = "videoarray"

    ok: bool
    damaged: Ints
    missing: Ints
    gaps: Ints
    findings: tuple[str, ...]

    def __str__(self) -> str:
        return "\n  ".join([VERDICTS[self.ok], *self.findings])

    __repr__ = __str__
