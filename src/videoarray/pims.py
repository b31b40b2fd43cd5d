"""A reader for PIMS. Once this module is imported, ``pims.open`` reads videos through videoarray."""

from typing import Any

import numpy as np
import pims

from videoarray._array import VideoArray
from videoarray._io.finding import RARE_EXTENSIONS, VIDEO_EXTENSIONS

__all__ = ["VideoReader"]
_LEFT_TO_PIMS = (".cine",)  # PIMS gives this camera's raw values and its metadata


class VideoReader(pims.FramesSequence):  # type: ignore[misc]
    """Exact frames by number, each with its ``frame_no``, and its time as ``metadata["timestamp"]``.

    Parameters
    ----------
    source : source or VideoArray
        Anything that `VideoArray` opens.
    **options
        Those of `VideoArray`, such as ``format="gray"``.
    """

    class_priority = 100
    propagate_attrs = ("frame_shape", "pixel_type", "frame_rate")

    def __init__(self, source: Any, **options: Any) -> None:
        is_open = isinstance(source, VideoArray) and not options
        self.video = source if is_open else VideoArray(source, **options)

    @classmethod
    def class_exts(cls) -> set[str]:
        """The extensions, without their dots, for which ``pims.open`` takes this reader."""
        return {ending[1:] for ending in VIDEO_EXTENSIONS + RARE_EXTENSIONS if ending not in _LEFT_TO_PIMS}

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return tuple(self.video.shape[1:])

    @property
    def pixel_type(self) -> np.dtype[Any]:
        return np.dtype(self.video.dtype)

    @property
    def frame_rate(self) -> float:
        return float(self.video.fps)

    def __len__(self) -> int:
        return len(self.video)

    def get_frame(self, ind: int) -> Any:
        number = range(len(self))[ind]  # a negative index counts from the end
        return pims.Frame(self.video[number], number, {"timestamp": float(self.video.times[number])})
