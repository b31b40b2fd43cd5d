"""The public records: facts about a video, and what a check of it found."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from videoarray._model.index import Ints

VERDICTS = {True: "no damage found", False: "damaged"}


@dataclass(frozen=True)
class Info:
    """Facts about a video. For segments, those of the first, but for the duration and `times_repaired`."""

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
