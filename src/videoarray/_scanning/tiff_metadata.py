"""What ImageJ, OME, ScanImage and tifffile say of a stack: its axes, its length and its times."""

import json
import math
import operator
import re
from collections.abc import Iterable
from typing import Any, NamedTuple
from xml.etree import ElementTree

SECONDS = {  # in each unit, by its names in ImageJ and OME
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "usec", "\u00b5s", "\u03bcs", "\\u00b5s", "microsecond", "microseconds"), 1e-6),
    **dict.fromkeys(("min", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
    "ns": 1e-9,
}
_SCANIMAGE_TIME = re.compile(r"frameTimestamps_sec *= *(\d+\.?\d*)")


class Metadata(NamedTuple):
    """What a file's description says. Sizes and times may be of more pages than the file has."""

    sizes: tuple[tuple[str, int], ...] = ()  # of the axes along which its pages lie
    page_count: int = 0  # if the pixels of all pages may follow those of the first
    step: float = math.nan  # seconds from page to page
    times: tuple[float, ...] = ()
    is_guess: bool = False  # `step` is a speed for playing, and need not be that of the recording
    other_axis: str = ""  # "Z" or "C", if the pages are surely depths or channels


def metadata_of(file: Any) -> Metadata:
    first = file.pages.first
    if first.is_ome and (found := _of_ome(file.ome_metadata)):
        return found
    if first.is_imagej:
        return _of_imagej(file.imagej_metadata, first.samplesperpixel)
    return _of_scanimage(file) if first.is_scanimage else of_tifffile(first)


def time_of(page: Any) -> float:
    """The time that ScanImage gives a page, or NaN."""
    found = _SCANIMAGE_TIME.search(getattr(page, "description", ""))
    return float(found[1]) if found else math.nan


def of_tifffile(page: Any) -> Metadata:
    """What tifffile says of the array that begins at this page."""
    if not (page.shaped_description or "").startswith("{"):
        return Metadata()
    try:
        said = json.loads(page.shaped_description)
        count = math.prod(map(operator.index, said["shape"])) // max(1, page.size)
    except (ValueError, KeyError, TypeError):  # the description is the user's own
        return Metadata()
    sizes = list(zip(said.get("axes") or "Q" * len(said["shape"]), said["shape"], strict=False))
    while sizes and math.prod(size for _, size in sizes) > count:  # the last axes lie within a page
        sizes.pop()
    return Metadata(tuple(sizes), count, other_axis=_other_axis(sizes))


def _of_imagej(said: dict[str, Any], samples: int) -> Metadata:
    sizes = [
        (axis, said.get(key, 1)) for axis, key in zip("TZC", ("frames", "slices", "channels"), strict=True)
    ]
    sizes = sizes[:2] if samples == sizes[2][1] else sizes  # Bio-Formats calls R, G and B channels
    # Many programs, and ImageJ itself, call the pages of any plain stack slices or channels.
    is_meant = {"Z": "spacing" in said, "C": said.get("mode") in ("composite", "color")}
    meant = [(axis, size) for axis, size in sizes if is_meant.get(axis)]
    step = _number(said.get("finterval")) * SECONDS.get(str(said.get("tunit", "s")).lower(), math.nan)
    is_guess = not step > 0
    step = 1 / (_number(said.get("fps")) or math.nan) if is_guess else step
    return Metadata(tuple(sizes), int(said.get("images", 1)), step, (), is_guess, _other_axis(meant))


def _of_ome(text: str) -> Metadata | None:
    root = ElementTree.fromstring(text)

    def own_data(pixels: ElementTree.Element) -> list[ElementTree.Element]:
        listed = pixels.findall("{*}TiffData")
        return [data for data in listed if data.findtext("{*}UUID") in (None, root.get("UUID"))]

    images = root.findall("{*}Image/{*}Pixels")
    if not (own := [pixels for pixels in images if own_data(pixels)] or images):
        return None
    pixels, data = own[0], own_data(own[0])
    channel = pixels.find("{*}Channel")
    samples = int(channel.get("SamplesPerPixel", 1)) if channel is not None else 1
    sizes = {axis: int(pixels.get(f"Size{axis}", 1)) // (samples if axis == "C" else 1) for axis in "TZC"}
    planes = sorted(pixels.findall("{*}Plane"), key=lambda plane: int(plane.get("TheT", 0)))
    # One of several files may hold just one channel, or one stretch of time.
    if data and all(
        entry.get("PlaneCount", "1") == "1" and entry.find("{*}UUID") is not None for entry in data
    ):
        held = {axis: {entry.get(f"First{axis}", "0") for entry in data} for axis in "TZC"}
        sizes = {axis: len(values) for axis, values in held.items()}
        planes = [plane for plane in planes if all(plane.get(f"The{a}", "0") in held[a] for a in held)]
    times = tuple(_seconds(plane, "DeltaT") for plane in planes)
    step, other = _seconds(pixels, "TimeIncrement"), _other_axis(sizes.items())
    return Metadata((("P", len(own)), *sizes.items()), step=step, times=times, other_axis=other)


def _other_axis(sizes: Iterable[tuple[str, int]]) -> str:
    return next((axis for axis, size in sizes if axis in "ZC" and size > 1), "")


def _seconds(element: ElementTree.Element, name: str) -> float:
    return _number(element.get(name)) * SECONDS.get(element.get(f"{name}Unit", "s"), math.nan)


def _of_scanimage(file: Any) -> Metadata:
    """Before 2016, ScanImage kept its settings in each page's description."""
    said = (file.scanimage_metadata or {}).get("FrameData") or {}
    if saved := re.search(r"(?:channelsSave|channelSave) *= *(.*)", file.pages.first.description):
        said = {"SI.hChannels.channelSave": re.findall(r"\d+", saved[1])} | said
    channels = said.get("SI.hChannels.channelSave", 1)
    count = len(channels) if isinstance(channels, list | tuple) else 1
    is_volume = said.get("SI.hStackManager.enable") or said.get("SI.hFastZ.enable")
    slices = said.get("SI.hStackManager.actualNumSlices", said.get("SI.hStackManager.numSlices", 1))
    depth = slices if is_volume and isinstance(slices, int) else 1
    period = _number(said.get("SI.hRoiManager.scanFramePeriod"))
    step = period * _number(said.get("SI.hScan2D.logAverageFactor", 1))
    return Metadata((("T", len(file.pages) // (count * depth)), ("Z", depth), ("C", count)), step=step)


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan
