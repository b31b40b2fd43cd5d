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
from videoarray._tiff.labels import DISCARDED, Labels, as_float

PAGE_TEXT_BYTES = 1024  # what changes from page to page comes first
TRUSTED_BYTES = 2**31  # of a file that is no BigTIFF; beyond them its offsets may have overflowed
HEADER = struct.Struct("<4s12xIII4x")  # of a BigTIFF: its signature, a mark, a version and the settings' size
HEADER_MARK = 117637889
_SETTING = re.compile(r"(?:^|[\r\n])\s*(?:state|(?:scanimage\.)?SI\d?)\.([\w.]+) *= *([^\r\n]*)")
_FRAME_NUMBER = re.compile(r'(?:frameNumbers|Frame Number|Frame Tag)"? *[=:] *(\d+)')
_TIME = re.compile(r'(?:frameTimestamps_sec|Frame Timestamp\(s\))"? *[=:] *(-?\d+\.?\d*(?:e-\d+)?)')


class _Cycle(NamedTuple):
    """The pages of one volume. A frame here is one scan, which has a page for each channel."""

    channels: int
    slices: int
    frames_per_slice: int
    flyback_frames: int

    @property
    def frames(self) -> int:
        return self.slices * self.frames_per_slice + self.flyback_frames


class _Settings:
    """ScanImage's settings, by their names without the prefix of their version.

    Versions name one setting differently, so the methods take several names and use the first that is stated.
    """

    def __init__(self, tiff: TiffReader) -> None:
        self._matlab_texts: dict[str, str] = {}  # parsed only when they are asked for
        self._json_values: dict[str, Any] = {}
        for text in (tiff.head.description, tiff.head.software, _header_text(tiff)):
            if text.lstrip().startswith("{"):  # JSON is an option since 2016
                with contextlib.suppress(ValueError):
                    document, _ = json.JSONDecoder().raw_decode(text.lstrip())
                    self._json_values |= _flattened(document.get("SI", {}))
            else:
                self._matlab_texts |= _SETTING.findall(text)

    def get(self, *names: str) -> Any:
        """The value of the first of these that is stated, or None."""
        from tifffile import matlabstr2py

        for name in names:
            if name in self._json_values:
                return self._json_values[name]
            if name in self._matlab_texts:
                return matlabstr2py(self._matlab_texts[name])
        return None

    def count(self, *names: str, default: int = 1) -> int:
        """A setting as an integer. If it is absent, infinite or below `default`, that is returned instead."""
        value = as_float(self.get(*names))
        return int(value) if default <= value < 2**31 else default


def _header_text(tiff: TiffReader) -> str:
    """The settings that ScanImage puts at the start of a BigTIFF, or an empty string if there are none."""
    handle = tiff.file.filehandle
    handle.seek(0)
    signature, mark, _, text_bytes = HEADER.unpack(handle.read(HEADER.size).ljust(HEADER.size, b"\0"))
    if (signature, mark) != (b"II+\0", HEADER_MARK):
        return ""
    return as_text(handle.read(min(text_bytes, handle.size)))


def _flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested JSON settings by dotted names, such as ``hFastZ.enable``, as the text form has them."""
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


def labels_of(tiff: TiffReader, descriptions: Iterable[str]) -> Labels:
    """Label pages by the file's settings, and by the frame number and the time in each page's description."""
    settings = _Settings(tiff)
    stamps = [(_number_in(text, _FRAME_NUMBER), _number_in(text, _TIME)) for text in descriptions]
    frame_numbers, times = np.array(stamps).T
    page_count = len(frame_numbers)
    scans_per_frame = _scans_per_frame(settings)
    cycle = _cycle_of(settings, scans_per_frame, frame_numbers)

    frames = _saved_frame_numbers(frame_numbers, cycle.channels, scans_per_frame)
    volumes, frames_in_volume = np.divmod(frames, cycle.frames)
    slices, frames_in_slice = np.divmod(frames_in_volume, cycle.frames_per_slice)
    is_picture = slices < cycle.slices  # the others were scanned during the flyback
    axes = {
        "T": np.where(is_picture, volumes * cycle.frames_per_slice + frames_in_slice, DISCARDED),
        "Z": np.where(is_picture, slices, 0),
        "C": np.arange(page_count) % cycle.channels,
    }

    # A slice comes once in each volume, unless it has several frames in a row.
    frames_per_step = cycle.frames if cycle.frames_per_slice == 1 else 1
    is_step_even = cycle.slices == 1 or (_is_fast_z(settings) and cycle.frames_per_slice == 1)
    ends_in_a_volume = cycle.slices > 1 and page_count % (cycle.frames * cycle.channels) > 0
    return Labels.of(
        axes,
        times.copy(),
        step_seconds=_scan_seconds(settings) * scans_per_frame * frames_per_step,
        is_step_guessed=not is_step_even and volumes[-1] > volumes[0],
        date=_trigger_date(settings),
        follows_on=frames[0] > 0,
        may_end_in_a_volume=ends_in_a_volume and np.isnan(frame_numbers[0]),
    )


def _trigger_date(settings: _Settings) -> float:
    """When the acquisition began, in seconds since 1970, or NaN.

    Version 3 has this in place of timestamps.
    """
    text = str(settings.get("internal.triggerTimeString"))
    try:
        date = datetime.datetime.strptime(text, "%m/%d/%Y %H:%M:%S.%f")
    except ValueError:
        return math.nan
    return date.replace(tzinfo=datetime.UTC).timestamp()


def _number_in(text: str, pattern: re.Pattern[str]) -> float:
    """The number that the pattern's group first matches in the text, or NaN."""
    match = pattern.search(text)
    return float(match[1]) if match else math.nan


def _scans_per_frame(settings: _Settings) -> int:
    """How many scans are averaged into one saved frame."""
    if settings.get("acq.numAvgFramesSave") is None and settings.get("acq.averaging"):
        return settings.count("acq.numberOfFrames")
    return settings.count("hScan2D.logAverageFactor", "acqNumAveragedFrames", "acq.numAvgFramesSave")


def _scan_seconds(settings: _Settings) -> float:
    """How long one scan takes, by its stated period or else by its rate. NaN if neither is stated."""
    period = as_float(settings.get("hRoiManager.scanFramePeriod", "scanFramePeriod"))
    rate = as_float(settings.get("hRoiManager.scanFrameRate", "scanFrameRate", "acq.frameRate"))
    if period > 0:
        return period
    return 1 / rate if rate else math.nan


def _is_fast_z(settings: _Settings) -> bool:
    """True if the focus sweeps through the depths while scanning goes on, and does not stop at each."""
    if settings.get("hFastZ.enable", "fastZEnable"):
        return True
    return bool(settings.get("hStackManager.stackMode") == "fast")


def _channel_count(settings: _Settings, frame_numbers: Floats) -> int:
    """How many channels were saved, by the settings of any version or else by the pages' frame numbers."""
    saved_channels = settings.get("hChannels.channelSave", "channelsSave")
    if saved_channels is not None:
        return max(1, np.size(saved_channels))
    if settings.get("acq.numberOfChannelsSave") is not None:
        return settings.count("acq.numberOfChannelsSave")
    flagged_count = sum(bool(settings.get(f"acq.savingChannel{channel}")) for channel in range(1, 5))
    if flagged_count:
        return flagged_count
    # The channels of a frame all have its number, so count the pages before the second frame.
    pages_of_later_frames = np.flatnonzero(frame_numbers > frame_numbers[0])
    return int(pages_of_later_frames[0]) if len(pages_of_later_frames) else 1


def _cycle_of(settings: _Settings, scans_per_frame: int, frame_numbers: Floats) -> _Cycle:
    """Work out from the settings how the pages of one volume are laid out."""
    channels = _channel_count(settings, frame_numbers)
    is_fast_z = _is_fast_z(settings)
    is_stack_enabled = settings.get("hStackManager.enable")
    is_before_2020 = is_stack_enabled is None  # there was no such setting
    slices = settings.count(
        "hStackManager.actualNumSlices", "hStackManager.numSlices", "stackNumSlices", "acq.numberOfZSlices"
    )
    if is_fast_z and is_before_2020:
        return _early_fast_cycle(settings, channels, slices)

    scans_per_slice_names = ("hStackManager.framesPerSlice", "acqNumFrames", "acq.numberOfFrames")
    if is_before_2020:
        stays_at_one_depth = settings.get(*scans_per_slice_names) == math.inf
    else:
        stays_at_one_depth = not is_stack_enabled
    if stays_at_one_depth or (slices == 1 and not is_fast_z):
        return _Cycle(channels, slices=1, frames_per_slice=1, flyback_frames=0)

    # Where the totals for a volume are stated, they overrule the other settings.
    frames_per_slice = max(1, settings.count(*scans_per_slice_names) // scans_per_frame)
    frames_per_volume = settings.count("hStackManager.numFramesPerVolume", default=0)
    if frames_per_volume:
        frames_per_slice = min(frames_per_slice, max(1, frames_per_volume // slices))
    flyback_frames = _flyback_frames(settings) if is_fast_z else 0
    frames_with_flyback = settings.count("hStackManager.numFramesPerVolumeWithFlyback", default=0)
    if frames_with_flyback:
        frames_without_flyback = frames_per_volume or slices * frames_per_slice
        flyback_frames = max(0, frames_with_flyback - frames_without_flyback)
    return _Cycle(channels, slices, frames_per_slice, flyback_frames)


def _early_fast_cycle(settings: _Settings, channels: int, slices: int) -> _Cycle:
    """The cycle of a fast Z scan before 2020, which has one frame a slice.

    The stated number of `slices` is stale where the user has listed depths. The volume's total of frames
    overrules it, unless no flyback is stated and the slices fit in that total: then the rest is flyback.
    """
    flyback_frames = _flyback_frames(settings)
    if settings.get("hFastZ.useArbitraryZs"):
        listed_depths = np.size(settings.get("hFastZ.userZs") or [])
        slices = listed_depths or slices
    total_frames = settings.count("hFastZ.numFramesPerVolume", default=0)
    rest_is_flyback = not flyback_frames and 1 < slices <= total_frames
    if total_frames > flyback_frames and not rest_is_flyback:
        slices = total_frames - flyback_frames
    return _Cycle(channels, slices, 1, max(flyback_frames, total_frames - slices))


def _flyback_frames(settings: _Settings) -> int:
    """How many frames at the end of each volume the settings say to discard."""
    if settings.get("hFastZ.discardFlybackFrames", "fastZDiscardFlybackFrames") not in (None, 1):
        return 0
    return settings.count("hFastZ.numDiscardFlybackFrames", "fastZNumDiscardFrames", default=0)


def _saved_frame_numbers(frame_numbers: Floats, channels: int, scans_per_frame: int) -> Ints:
    """For each page, the number of its frame among those that were saved, from 0 at the acquisition's start.

    The `frame_numbers` that the pages state may begin at 0 or 1, and count scans or saved frames. They are
    used if they rise from frame to frame and the channels agree. Otherwise the pages are counted from the
    first's.
    """
    counted = np.arange(len(frame_numbers)) // channels
    if np.isnan(frame_numbers[0]):
        return counted
    stated = np.nan_to_num(frame_numbers).astype(np.int64) - int(min(1, frame_numbers[0]))
    counts_saved_frames = (np.diff(frame_numbers[::channels]) < scans_per_frame).any()
    if not counts_saved_frames:
        stated = stated // scans_per_frame
    of_first_channel = stated[::channels]
    is_consistent = (np.diff(of_first_channel) > 0).all() and (of_first_channel[counted] == stated).all()
    frames: Ints = stated if is_consistent else counted + stated[0]
    return frames
