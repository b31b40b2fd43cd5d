"""The axes and the times of Micro-Manager's stacks and separate images, and of Pycro-Manager's NDTiff.

tifffile's series for these need local files, and give no times.
"""

import json
import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from videoarray._decoding.tiff import TiffReader
from videoarray._io import files
from videoarray._io.place import Place
from videoarray._model.index import Floats, Ints
from videoarray._tiff.labels import SECONDS, UNDESCRIBED, Labels, number, numbered
from videoarray._tiff.members import FileSet, Member

NDTIFF_INDEX = "NDTiff.index"
SET_NAME = re.compile(r"(.*(?:MMStack|NDTiffStack|MagellanStack)).*\.tif", re.IGNORECASE)
IMAGE_NAMES = (  # of separate images, in versions 2 and 1.4
    re.compile(r"img_channel(?P<C>\d+)_position(?P<R>\d+)_time(?P<T>\d+)_z(?P<Z>\d+)\.tif"),
    re.compile(r"img_(?P<T>\d{9})_(?P<name>.*)_(?P<Z>\d{3})\.tif"),
)
INDEX_KEYS = {"T": "FrameIndex", "R": "PositionIndex", "Z": "SliceIndex", "C": "ChannelIndex"}
_FILE_OR_TIME = re.compile(r'"(FileName|ElapsedTime-ms)"\s*:\s*"?([^",\r\n}]*)')


def header_of(tiff: TiffReader) -> dict[str, Any]:
    """The version, the summary and the index map, as far as the file begins with them."""
    from tifffile import read_micromanager_metadata

    handle = tiff.file.filehandle
    handle.seek(8)
    has_header = handle.read(4) in (
        struct.pack(tiff.file.byteorder + "I", mark) for mark in (54773648, 483729)
    )
    return read_micromanager_metadata(handle, {"Summary", "IndexMap"}) if has_header else {}


def is_ndtiff(header: dict[str, Any]) -> bool:
    return bool(header.get("MajorVersion", 0) >= 2)


def acquisition_of(header: dict[str, Any]) -> list[Any]:
    """A value that the files of one acquisition share."""
    return [header.get("Summary", {}).get(key) for key in ("UUID", "StartTime", "Time", "Prefix")]


def index_map(header: dict[str, Any]) -> Ints:
    """For each written page: its channel, slice, frame and position, and the offset of its directory."""
    rows = np.asarray(header.get("IndexMap", np.zeros((0, 5)))).astype(np.uint32)
    table = np.column_stack([rows[:, :4].view(np.int32), rows[:, 4]]).astype(np.int64)
    written: Ints = table[table[:, 4] > 0]
    return written[written[:, 4].argsort()]


def read_pages(texts: Iterable[str]) -> tuple[list[dict[str, Any]], Floats]:
    """From each page's JSON, its place along the axes and its time."""
    places, times = [], []
    for text in texts:
        try:
            said = dict(json.loads(text))
        except (ValueError, TypeError):  # it was cut off
            said = {}
        indexes = {axis: int(said[key]) for axis, key in INDEX_KEYS.items() if key in said}
        places.append(_by_letter(said["Axes"]) if isinstance(said.get("Axes"), dict) else indexes)
        times.append(number(said.get("ElapsedTime-ms")) * SECONDS["ms"])
    return places, np.array(times)


def labels_of(header: dict[str, Any], places: list[dict[str, Any]], times: Floats) -> Labels | None:
    """None if neither the header nor the pages say where these belong."""
    summary, table = header.get("Summary", {}), index_map(header)
    facts: dict[str, Any] = {"step": number(summary.get("Interval_ms")) * SECONDS["ms"]}
    facts["is_step_guessed"] = True  # the interval is what was asked for, and no measurement
    if header.get("MajorVersion") or len(table) < len(times):
        if any(places):
            return _of_places(places, times, **facts)
        if not len(table):
            return None
    axes = {axis: np.full(len(times), UNDESCRIBED if axis == "T" else 0) for axis in "TRZC"}
    for axis, numbers in zip("CZTR", table[: len(times)].T, strict=False):
        axes[axis][: len(numbers)] = numbers
    names = {"C": list(map(str, summary["ChNames"]))} if isinstance(summary.get("ChNames"), list) else {}
    return Labels(axes, times, names=names, is_cut_short=len(table) > len(times), **facts)


def _by_letter(axes: dict[str, Any]) -> dict[str, Any]:
    """Those of the user's own names are one axis, Q."""
    from tifffile import TIFF

    names = {TIFF.AXES_CODES.get(name.lower(), "Q"): name for name in sorted(axes)}  # z comes after depth
    known = {name: letter for letter, name in names.items() if letter not in "QXY"}
    lettered = {known[name]: axes[name] for name in axes if name in known}
    others = [axes[name] for name in sorted(axes) if name not in known]
    if others:
        lettered["Q"] = others[0] if len(others) == 1 else ", ".join(map(str, others))
    return lettered


def _of_places(
    places: Sequence[dict[str, Any]], times: Floats | None = None, *, are_all: bool = False, **facts: Any
) -> Labels:
    """Unless the places `are_all` of the recording's, lower numbers may lie in other files."""
    described = np.flatnonzero([bool(place) for place in places])
    axes, names = {"T": np.full(len(places), UNDESCRIBED)}, {}
    axes["T"][described] = 0
    for axis in dict.fromkeys(axis for place in places for axis in place):
        values = [places[row].get(axis, 0) for row in described.tolist()]
        numbers, names[axis] = numbered(values)
        if not names[axis] and not are_all:
            numbers += max(0, min(values))
        axes.setdefault(axis, np.zeros(len(places), np.int64))[described] = numbers
    doubtful_axis = "Q" if "Q" in axes and "T" not in names and not names["Q"] else ""
    names = {axis: own for axis, own in names.items() if own}
    return Labels.of(axes, times, names=names, doubtful_axis=doubtful_axis, **facts)


def ndtiff_set(folder: Place) -> FileSet | None:
    """The files that the folder's index lists, if it has one."""
    entries = list(_index_entries(files.get(folder / NDTIFF_INDEX) or b""))
    if not entries:
        return None
    places = [_by_letter(axes) or {"T": 0} for axes, _, _ in entries]
    whole, rows_of = _of_places(places, are_all=True), defaultdict[str, dict[int, int]](dict)
    for row, (_, name, offset) in enumerate(entries):
        rows_of[name][offset] = row

    def labels(rows: dict[int, int], directories: Ints, offsets: Ints) -> Labels:
        found = np.array([rows.get(offset, -1) for offset in offsets.tolist()])
        own = whole.take(found)
        own.axes["T"][found < 0] = UNDESCRIBED
        return replace(own, is_cut_short=int((found >= 0).sum()) < len(rows))

    return FileSet([Member(name, labels=partial(labels, rows)) for name, rows in rows_of.items()])


def _index_entries(data: bytes) -> Iterator[tuple[dict[str, Any], str, int]]:
    """Each image's axes, its file and the offset of its pixels. An unfinished index ends in zeros."""
    at = 0
    while True:
        try:
            (axes_size,) = struct.unpack_from("<I", data, at)
            (name_size,) = struct.unpack_from("<I", data, at + 4 + axes_size)
            entry = struct.Struct(f"<4x{axes_size}s4x{name_size}sI28x")
            axes, name, offset = entry.unpack_from(data, at)
            yield dict(json.loads(axes)), name.decode(), offset
        except (struct.error, ValueError, TypeError):
            return
        at += entry.size


def has_image_names(places: Sequence[Place]) -> bool:
    return any(all(pattern.fullmatch(place.basename) for place in places) for pattern in IMAGE_NAMES)


def of_separate_images(places: Sequence[Place]) -> Labels:
    """Their names say where they belong, and in version 1.4 each position has a folder."""
    pattern = next(pattern for pattern in IMAGE_NAMES if pattern.fullmatch(places[0].basename))
    matches = [pattern.fullmatch(place.basename) for place in places]
    folders = [place.folder for place in places]
    positions = {folder: at for at, folder in enumerate(dict.fromkeys(folders))}
    entries = {folder: _entries_in(folder) for folder in positions}
    found = [
        entries[folder].get(place.basename, _Entry()) for place, folder in zip(places, folders, strict=True)
    ]
    groups = [match.groupdict() for match in matches if match]
    named = [
        {"R": positions[folder]} | {axis: int(text) for axis, text in own.items() if axis != "name"}
        for own, folder in zip(groups, folders, strict=True)
    ]
    labels = _of_places(named, np.array([entry.time for entry in found]))
    if "C" in labels.axes:
        return labels
    channels = {own["name"]: entry.channel for own, entry in zip(groups, found, strict=True)}
    names = sorted(channels, key=channels.__getitem__)  # in the order of the acquisition, where that is known
    numbers = np.array([names.index(own["name"]) for own in groups])
    return replace(labels, axes={**labels.axes, "C": numbers}, names={"C": names})


class _Entry(NamedTuple):
    """What ``metadata.txt`` says of a separate image."""

    time: float = math.nan
    channel: int = 0


def _entries_in(folder: Place) -> dict[str, _Entry]:
    """By the files' names. The JSON lacks its end after a crash, so each image's entry is read alone."""
    entries = {}
    text = (files.get(folder / "metadata.txt") or b"").decode("utf-8", "replace")
    for entry in re.split(r'"(?:FrameKey|Metadata)-', text)[1:]:
        said, key = dict(_FILE_OR_TIME.findall(entry)), entry.partition('"')[0]
        numbers = re.fullmatch(r"\d+-(\d+)-\d+", key)  # of the frame, the channel and the slice
        time = number(said.get("ElapsedTime-ms")) * SECONDS["ms"]
        entries[said.get("FileName", key).rpartition("/")[2]] = _Entry(
            time, int(numbers[1]) if numbers else 0
        )
    return entries
