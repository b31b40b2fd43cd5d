"""``videoarray clip``: exactly some frames of a video, as a new file."""

import argparse
import warnings
from typing import Any

import numpy as np

from videoarray._array import VideoArray
from videoarray._io.place import Place
from videoarray._model.errors import DecodeWarning
from videoarray._model.timeline import ARITHMETIC_SECONDS
from videoarray._model.wording import frame_ranges
from videoarray._writing.imwrite import imwrite


def clip(arguments: argparse.Namespace) -> bool:
    """Write the clip, and give True if its frames were undamaged."""
    options = {name: getattr(arguments, name) for name in ("height", "width", "fit", "recover")}
    video = VideoArray(arguments.video, **options)
    if video.dtype != np.uint8 and not arguments.lossless:
        video = VideoArray(arguments.video, format="gray", **options)
    chosen = (
        _by_seconds(video, arguments.seconds)
        if arguments.seconds
        else _by_frames(video, arguments.frames or ":")
    )
    if not chosen:
        raise ValueError(
            f"that holds no frame: the video has {len(video)}, in {video.info.duration_seconds:g} s"
        )
    shown, kinds = warnings.showwarning, []

    def note(message: Warning | str, category: type[Warning], *where: object) -> None:
        kinds.append(category)
        shown(message, category, "", 0)

    warnings.showwarning = note  # type: ignore[assignment]
    settings = {name: getattr(arguments, name) for name in ("fps", "lossless", "overwrite")}
    try:
        imwrite(arguments.output, video.to_dask()[chosen.start : chosen.stop], **settings)
    except FileExistsError as error:
        raise FileExistsError(str(error).replace("overwrite=True", "--overwrite")) from None
    print(
        f"{Place.parse(arguments.output, {})}: {frame_ranges(chosen)}, {len(chosen)} in all. Audio is not "
        f"copied."
    )
    return DecodeWarning not in kinds


def _ends(text: str, kind: type) -> list[Any]:
    try:
        start, stop = (kind(end) if end else None for end in text.split(":"))
    except ValueError:
        raise ValueError(
            f"a range must be A:B, A: or :B, with {'whole ' * (kind is int)}numbers, not {text!r}"
        ) from None
    return [start, stop]


def _by_frames(video: VideoArray, text: str) -> range:
    if any(end and abs(end) > len(video) for end in _ends(text, int)):
        raise ValueError(f"--frames {text} reaches outside the video, which has {len(video)} frames")
    return range(len(video))[slice(*_ends(text, int))]


def _by_seconds(video: VideoArray, text: str) -> range:
    """The frames whose times are from A on and before B, but for the rounding of the file's clock."""
    times = video.times + video._video.clock.rounding / 2 + ARITHMETIC_SECONDS
    start, stop = _ends(text, float)
    return range(times.searchsorted(start or 0), times.searchsorted(np.inf if stop is None else stop))
