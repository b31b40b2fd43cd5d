"""The axes and the times of ScanImage's pages, from version 3 on.

The channels of a frame come first, then the frames of a slice, then the slices, and then the frames that were
scanned while the focus flew back. That cycle runs on from file to file. tifffile's series knows no version
before 2016, no flyback and no averaging, and takes the volumes of a fast scan for slices.
"""

import contextlib
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from videoarray._decoding.tiff import TiffReader
from videoarray._model.index import Floats, Ints
from videoarray._tiff.labels import DISCARDED, Labels, number

PAGE_TEXT_BYTES = 1024  # what changes from page to page comes first
TRUSTED_BYTES = 2**31  # of a file that is no BigTIFF; beyond them its offsets may have overflowed
_SETTING = re.compile(r"(?:^|[\r\n])\s*(?:state|(?:scanimage\.)?SI\d?)\.([\w.]+) *= *([^\r\n]*)")
_FRAME_NUMBER = re.compile(r"(?:frameNumbers|Frame Number) *= *(\d+)")
_TIME = re.compile(r"(?:frameTimestamps_sec|Frame Timestamp\(s\)) *= *(-?\d+\.?\d*)")


class _Cycle(NamedTuple):
    """The pages of one volume."""

    channels: int
    slices: int
    frames_a_slice: int
    flyback_frames: int

    @property
    def frames(self) -> int:
        return self.slices * self.frames_a_slice + self.flyback_frames


class _Settings:
    """The settings, by their names without the prefix of their version."""

    def __init__(self, tiff: TiffReader) -> None:
        from tifffile import read_scanimage_metadata

        self._texts = dict(_SETTING.findall(f"{tiff.head.software}\n{tiff.head.description}"))
        self._values: dict[str, Any] = {}
        with contextlib.suppress(ValueError):  # only a BigTIFF has them in its header too
            in_header = dict(read_scanimage_metadata(tiff.file.filehandle)[0])
            self._values = {name.removeprefix("SI."): value for name, value in in_header.items()}

    def get(self, *names: str) -> Any:
        """The value of the first of these that is stated, or None."""
        from tifffile import matlabstr2py

        for name in names:
            if name in self._values:
                return self._values[name]
            if name in self._texts:
                return matlabstr2py(self._texts[name])
        return None

    def count(self, *names: str, default: int = 1) -> int:
        value = number(self.get(*names))
        return int(value) if default <= value < 2**31 else default


def is_scanimage(tiff: TiffReader) -> bool:
    head = tiff.head
    return bool(
        head.is_scanimage or "scanimage.SI" in head.description or _FRAME_NUMBER.match(head.description)
    )


def labels_of(tiff: TiffReader, texts: Iterable[str]) -> Labels:
    settings = _Settings(tiff)
    stamps = np.array([(_first(_FRAME_NUMBER, text), _first(_TIME, text)) for text in texts])
    numbers, times = stamps.T
    averaged = _averaged_frames(settings)
    cycle = _cycle(settings, averaged, numbers)

    frames = _frames(numbers, cycle.channels, averaged)
    volumes, within = np.divmod(frames, cycle.frames)
    slices, repeats = np.divmod(within, cycle.frames_a_slice)
    is_picture = slices < cycle.slices
    axes = {
        "T": np.where(is_picture, volumes * cycle.frames_a_slice + repeats, DISCARDED),
        "Z": np.where(is_picture, slices, 0),
        "C": np.arange(len(numbers)) % cycle.channels,
    }
    step = _frame_seconds(settings) * averaged * (cycle.frames if cycle.frames_a_slice == 1 else 1)
    has_pauses = (
        volumes[-1] > volumes[0] and cycle.slices > 1 and not (_is_fast(settings) and repeats.max() == 0)
    )
    return Labels.of(axes, times.copy(), step=step, is_step_guessed=has_pauses, follows_on=frames[0] > 0)


def _first(pattern: re.Pattern[str], text: str) -> float:
    found = pattern.search(text)
    return float(found[1]) if found else math.nan


def _averaged_frames(settings: _Settings) -> int:
    """How many scans make one saved frame."""
    if settings.get("acq.numAvgFramesSave") is None and settings.get("acq.averaging"):
        return settings.count("acq.numberOfFrames")
    return settings.count("hScan2D.logAverageFactor", "acqNumAveragedFrames", "acq.numAvgFramesSave")


def _frame_seconds(settings: _Settings) -> float:
    period = number(settings.get("hRoiManager.scanFramePeriod", "scanFramePeriod"))
    rate = number(settings.get("hRoiManager.scanFrameRate", "scanFrameRate", "acq.frameRate"))
    return period if period > 0 else 1 / (rate or math.nan)


def _is_fast(settings: _Settings) -> bool:
    return (
        bool(settings.get("hFastZ.enable", "fastZEnable"))
        or settings.get("hStackManager.stackMode") == "fast"
    )


def _channels(settings: _Settings, numbers: Floats) -> int:
    saved = settings.get("hChannels.channelSave", "channelsSave")
    if saved is not None:
        return max(1, np.size(saved))
    if settings.get("acq.numberOfChannelsSave") is not None:
        return settings.count("acq.numberOfChannelsSave")
    if flagged := sum(bool(settings.get(f"acq.savingChannel{channel}")) for channel in range(1, 5)):
        return flagged
    later = np.flatnonzero(numbers > numbers[0])  # the channels of a frame share its number
    return int(later[0]) if len(later) else 1


def _cycle(settings: _Settings, averaged: int, numbers: Floats) -> _Cycle:
    channels, is_fast = _channels(settings, numbers), _is_fast(settings)
    is_enabled = settings.get("hStackManager.enable")  # there is no such setting before 2020
    slices = settings.count(
        "hStackManager.actualNumSlices", "hStackManager.numSlices", "stackNumSlices", "acq.numberOfZSlices"
    )
    stated = "hStackManager.framesPerSlice", "acqNumFrames", "acq.numberOfFrames"
    never_moves = is_enabled is None and not is_fast and settings.get(*stated) == math.inf
    if (is_enabled is not None and not is_enabled) or never_moves or (slices == 1 and not is_fast):
        return _Cycle(channels, 1, 1, 0)
    frames_a_slice = 1 if is_fast and is_enabled is None else max(1, settings.count(*stated) // averaged)

    discards = is_fast and settings.get("hFastZ.discardFlybackFrames", "fastZDiscardFlybackFrames") in (
        None,
        1,
    )
    flyback = settings.count("hFastZ.numDiscardFlybackFrames", "fastZNumDiscardFrames", default=0) * discards
    if with_flyback := settings.count("hStackManager.numFramesPerVolumeWithFlyback", default=0):
        without = settings.count("hStackManager.numFramesPerVolume", default=0) or slices * frames_a_slice
        flyback = max(0, with_flyback - without)
    return _Cycle(channels, slices, frames_a_slice, flyback)


def _frames(numbers: Floats, channels: int, averaged: int) -> Ints:
    """For each page, the number of its frame among those that were saved, from the acquisition's start."""
    counted = np.arange(len(numbers)) // channels
    if np.isnan(numbers[0]):
        return counted
    stated = (np.nan_to_num(numbers).astype(np.int64) - int(min(1, numbers[0]))) // averaged
    of_frames = stated[::channels]
    is_sound = (np.diff(of_frames) > 0).all() and (of_frames[counted] == stated).all()
    frames: Ints = stated if is_sound else counted + stated[0]
    return frames
