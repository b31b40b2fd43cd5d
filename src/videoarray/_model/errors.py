"""The library's errors and its one warning."""

from collections.abc import Iterable


class VideoError(Exception):
    """A source cannot be read as a video, or a store does not belong to it."""

    __module__ = "videoarray"


class DecodeError(VideoError):
    """Frames are damaged, and ``errors="raise"`` was asked for.

    Attributes
    ----------
    source : str
        The file, without credentials.
    frames : tuple of int
        The numbers of the damaged frames that were asked for.
    """

    __module__ = "videoarray"

    def __init__(self, message: str, source: str = "", frames: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.source = source
        self.frames = tuple(int(frame) for frame in frames)


class DecodeWarning(UserWarning):
    """Frames are damaged or the file is cut short, and reading went on."""

    __module__ = "videoarray"
