"""The axes and the times of ScanImage's pages, from version 3 on.

The channels of a frame come first, then the frames of a slice, then the slices, and then the frames that were
scanned while the focus flew back. That cycle runs on from file to file. tifffile's series knows no version
before 2016, no flyback and no averaging, and takes the volumes of a fast scan for slices.
"""

import contextlib
import datetime
import json
import math
import re
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from videoarray._bitstream.tiff import as_text
from videoarray._decoding.tiff import TiffReader
from videoarray._model.index import Floats, Ints
from videoarray._tiff.labels import DISCARDED, Labels, number

PAGE_TEXT_BYTES = 1024  # what changes from page to page comes first
TRUSTED_BYTES = 2**31  # of a file that is no BigTIFF; beyond them its offsets may have overflowed
HEADER = struct.Struct("<4s12xIII4x")  # of a BigTIFF: its signature, a mark, a version and the settings' size
HEADER_MARK = 117637889
_SETTING = re.compile(r"(?:^|[\r\n])\s*(?:state|(?:scanimage\.)?SI\d?)\.([\w.]+) *= *([^\r\n]*)")
_FRAME_NUMBER = re.compile(r'(?:frameNumbers|Frame Number|Frame Tag)"? *[=:] *(\d+)')
_TIME = re.compile(r'(?:frameTimestamps_sec|Frame Timestamp\(s\))"? *[=:] *(-?\d+\.?\d*(?:e-\d+)?)')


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
        self._texts: dict[str, str] = {}
        self._values: dict[str, Any] = {}
        for text in (tiff.head.description, tiff.head.software, _header_text(tiff)):
            if text.lstrip().startswith("{"):  # JSON is an option since 2016
                with contextlib.suppress(ValueError):
                    self._values |= _flattened(json.JSONDecoder().raw_decode(text.lstrip())[0].get("SI", {}))
            else:
                self._texts |= _SETTING.findall(text)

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


def _header_text(tiff: TiffReader) -> str:
    """The settings that a BigTIFF begins with, if it does."""
    handle = tiff.file.filehandle
    handle.seek(0)
    signature, mark, _, size = HEADER.unpack(handle.read(HEADER.size).ljust(HEADER.size, b"\0"))
    if (signature, mark) != (b"II+\0", HEADER_MARK):
        return ""
    return as_text(handle.read(min(size, handle.size)))


def _flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = math.inf if value == "_Inf_" else value
    return flat


def is_scanimage(tiff: TiffReader) -> bool:
    head = tiff.head
    is_named = head.is_scanimage or "scanimage.SI" in head.description
    return bool(is_named or _FRAME_NUMBER.search(head.description[:64]) or _header_text(tiff))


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
    is_even = cycle.slices == 1 or (_is_fast(settings) and cycle.frames_a_slice == 1)
    page_count = cycle.frames * cycle.channels
    return Labels.of(
        axes,
        times.copy(),
        step=step,
        is_step_guessed=not is_even and volumes[-1] > volumes[0],
        date=_date(settings),
        follows_on=frames[0] > 0,
        may_end_in_a_volume=np.isnan(numbers[0]) and cycle.slices > 1 and len(numbers) % page_count > 0,
    )


def _date(settings: _Settings) -> float:
    """Version 3 has no timestamps, but says when each acquisition began."""
    try:
        date = datetime.datetime.strptime(
            str(settings.get("internal.triggerTimeString")), "%m/%d/%Y %H:%M:%S.%f"
        )
    except ValueError:
        return math.nan
    return date.replace(tzinfo=datetime.UTC).timestamp()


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
    if is_fast and is_enabled is None:
        return _early_fast_cycle(settings, channels, slices)
    stated = "hStackManager.framesPerSlice", "acqNumFrames", "acq.numberOfFrames"
    is_still = settings.get(*stated) == math.inf if is_enabled is None else not is_enabled
    if is_still or (slices == 1 and not is_fast):
        return _Cycle(channels, 1, 1, 0)
    frames_a_slice = max(1, settings.count(*stated) // averaged)
    if in_a_volume := settings.count("hStackManager.numFramesPerVolume", default=0):
        frames_a_slice = min(frames_a_slice, max(1, in_a_volume // slices))
    flyback = _flyback_frames(settings) if is_fast else 0
    if with_flyback := settings.count("hStackManager.numFramesPerVolumeWithFlyback", default=0):
        flyback = max(0, with_flyback - (in_a_volume or slices * frames_a_slice))
    return _Cycle(channels, slices, frames_a_slice, flyback)


def _early_fast_cycle(settings: _Settings, channels: int, slices: int) -> _Cycle:
    """Before 2020, the number of slices is stale where the user has listed depths."""
    flyback = _flyback_frames(settings)
    if settings.get("hFastZ.useArbitraryZs") and (listed := np.size(settings.get("hFastZ.userZs") or [])):
        slices = listed
    total = settings.count("hFastZ.numFramesPerVolume", default=0)
    if total > flyback and (flyback or not 1 < slices <= total):
        slices = total - flyback
    return _Cycle(channels, slices, 1, max(flyback, total - slices))


def _flyback_frames(settings: _Settings) -> int:
    if settings.get("hFastZ.discardFlybackFrames", "fastZDiscardFlybackFrames") not in (None, 1):
        return 0
    return settings.count("hFastZ.numDiscardFlybackFrames", "fastZNumDiscardFrames", default=0)


def _frames(numbers: Floats, channels: int, averaged: int) -> Ints:
    """For each page, the number of its frame among those that were saved, from the acquisition's start."""
    counted = np.arange(len(numbers)) // channels
    if np.isnan(numbers[0]):
        return counted
    counts_scans = not (np.diff(numbers[::channels]) < averaged).any()  # and not saved frames
    from_zero = np.nan_to_num(numbers).astype(np.int64) - int(min(1, numbers[0]))
    stated = from_zero // averaged if counts_scans else from_zero
    of_frames = stated[::channels]
    is_sound = (np.diff(of_frames) > 0).all() and (of_frames[counted] == stated).all()
    frames: Ints = stated if is_sound else counted + stated[0]
    return frames
