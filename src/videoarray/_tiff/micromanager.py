"""The axes and the times of Micro-Manager's stacks and separate images, and of Pycro-Manager's NDTiff.

tifffile's series for these need local files, and give no times. The rules by which Micro-Manager names the
files of one acquisition are here too.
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
from videoarray._io import files, series
from videoarray._io.place import Place
from videoarray._model.index import Floats, Ints
from videoarray._tiff.labels import SECONDS, UNDESCRIBED, Labels, as_float, to_numbers
from videoarray._tiff.members import FileSet, Member

Coordinates = dict[str, Any]  # a page's number or name along each axis, by the axis's letter

NDTIFF_INDEX = "NDTiff.index"
HEADER_MARKS = (54773648, 483729)  # a stack has one of these at byte 8
INDEX_KEYS = {"T": "FrameIndex", "R": "PositionIndex", "Z": "SliceIndex", "C": "ChannelIndex"}
INDEX_MAP_AXES = "CZTR"  # the first four columns of the index map
_STACK_NAME = re.compile(r"(.*(?:MMStack|NDTiffStack|MagellanStack)).*\.tif", re.IGNORECASE)
_IMAGE_NAMES = (  # of separate images, in versions 2 and 1.4
    re.compile(r"img_channel(?P<C>\d+)_position(?P<R>\d+)_time(?P<T>\d+)_z(?P<Z>\d+)\.tif"),
    re.compile(r"img_(?P<T>\d{9})_(?P<name>.*)_(?P<Z>\d{3})\.tif"),
)
_FILE_OR_TIME = re.compile(r'"(FileName|ElapsedTime-ms)"\s*:\s*"?([^",\r\n}]*)')


# The pages of one stack


def header_of(tiff: TiffReader) -> dict[str, Any]:
    """The version, the summary and the index map, as far as the file begins with them.

    The result is empty for other TIFFs.
    """
    from tifffile import read_micromanager_metadata

    handle = tiff.file.filehandle
    handle.seek(8)
    marks = [struct.pack(tiff.file.byteorder + "I", mark) for mark in HEADER_MARKS]
    if handle.read(4) not in marks:
        return {}
    return read_micromanager_metadata(handle, {"Summary", "IndexMap"})


def is_ndtiff(header: dict[str, Any]) -> bool:
    return bool(header.get("MajorVersion", 0) >= 2)


def index_map(header: dict[str, Any]) -> Ints:
    """A row for each written page, in the order of the file.

    It has the page's channel, slice, frame and position, and the offset of its directory.
    """
    entries = np.asarray(header.get("IndexMap", np.zeros((0, 5)))).astype(np.uint32)
    signed_numbers = entries[:, :4].view(np.int32)
    offsets = entries[:, 4]
    table = np.column_stack([signed_numbers, offsets]).astype(np.int64)
    written: Ints = table[offsets > 0]
    return written[written[:, 4].argsort()]


def parse_pages(texts: Iterable[str]) -> tuple[list[Coordinates], Floats]:
    """Each page's coordinates and its time in seconds, from its JSON.

    They are empty and NaN if not stated.
    """
    coordinates = []
    times = []
    for text in texts:
        try:
            metadata = dict(json.loads(text))
        except (ValueError, TypeError):  # it was cut off
            metadata = {}
        page_coordinates = {axis: int(metadata[key]) for axis, key in INDEX_KEYS.items() if key in metadata}
        if isinstance(metadata.get("Axes"), dict):
            page_coordinates = _by_letter(metadata["Axes"])
        coordinates.append(page_coordinates)
        times.append(as_float(metadata.get("ElapsedTime-ms")) * SECONDS["ms"])
    return coordinates, np.array(times)


def labels_of(header: dict[str, Any], coordinates: list[Coordinates], times: Floats) -> Labels | None:
    """Label the pages of a stack. None if neither the header nor the pages say where they belong.

    The header's index map is used if it lists every page and the header states no version, which NDTiff does.
    Otherwise the pages' own `coordinates` come first.
    """
    summary = header.get("Summary", {})
    listed_pages = index_map(header)
    page_count = len(times)
    step: dict[str, Any] = {
        "step_seconds": as_float(summary.get("Interval_ms")) * SECONDS["ms"],
        "is_step_guessed": True,  # the interval is what was asked for, and not a measurement
    }
    if header.get("MajorVersion") or len(listed_pages) < page_count:
        if any(coordinates):
            return _labels_from_coordinates(coordinates, times, **step)
        if not len(listed_pages):
            return None
    axes = {axis: np.full(page_count, UNDESCRIBED if axis == "T" else 0) for axis in "TRZC"}
    for axis, numbers in zip(INDEX_MAP_AXES, listed_pages[:page_count].T, strict=False):
        axes[axis][: len(numbers)] = numbers
    names = {}
    if isinstance(summary.get("ChNames"), list):
        names["C"] = [str(name) for name in summary["ChNames"]]
    return Labels(axes, times, names=names, is_cut_short=len(listed_pages) > page_count, **step)


def _by_letter(values: dict[str, Any]) -> Coordinates:
    """Turn NDTiff's values by the names of axes, such as "time", into values by tifffile's letters.

    All axes that have no letter, such as those that the user named, are joined into one axis, Q.
    """
    from tifffile import TIFF

    # Of two names for one letter the later wins, so "z" wins over "depth".
    name_of_letter = {TIFF.AXES_CODES.get(name.lower(), "Q"): name for name in sorted(values)}
    letter_of_name = {name: letter for letter, name in name_of_letter.items() if letter not in "QXY"}
    coordinates = {letter_of_name[name]: values[name] for name in values if name in letter_of_name}
    other_values = [values[name] for name in sorted(values) if name not in letter_of_name]
    if len(other_values) == 1:
        coordinates["Q"] = other_values[0]
    elif other_values:
        coordinates["Q"] = ", ".join(map(str, other_values))
    return coordinates


def _labels_from_coordinates(
    coordinates: Sequence[Coordinates],
    times: Floats | None = None,
    *,
    is_whole_recording: bool = False,
    **facts: Any,
) -> Labels:
    """Labels from each page's coordinates. A page that has none is `UNDESCRIBED`.

    The numbers of a whole recording are shifted to begin at 0. Otherwise they are kept unless they are
    negative, since lower ones may lie in other files.
    """
    page_count = len(coordinates)
    described = np.flatnonzero([bool(page) for page in coordinates])
    axes = {"T": np.full(page_count, UNDESCRIBED)}
    axes["T"][described] = 0
    stated_axes = dict.fromkeys(axis for page in coordinates for axis in page)
    names = {}
    for axis in stated_axes:
        values = [coordinates[row].get(axis, 0) for row in described.tolist()]
        numbers, axis_names = to_numbers(values)
        if axis_names:
            names[axis] = axis_names
        elif not is_whole_recording:
            numbers += max(0, min(values))
        axes.setdefault(axis, np.zeros(page_count, np.int64))[described] = numbers
    q_may_be_time = "Q" in stated_axes and "T" not in stated_axes and "Q" not in names
    return Labels.of(axes, times, names=names, doubtful_axis="Q" if q_may_be_time else "", **facts)


# A set of stacks, which is known by the files' names and headers


def stack_prefix(name: str) -> str | None:
    """What the names of all stacks of one acquisition begin with, or None if this is not such a name."""
    match = _STACK_NAME.fullmatch(name)
    return match[1] if match else None


def names_with_prefix(names: Iterable[str], prefix: str) -> list[str]:
    """Those of the names in a folder that may be stacks of the acquisition with this `stack_prefix`."""
    return [name for name in names if name.startswith(prefix) and name.lower().endswith(".tif")]


def in_written_order(names: Sequence[str]) -> list[str]:
    """Sort the names of stacks, so that ``Pos0`` comes before ``Pos0_1``, and that before ``Pos0_10``."""
    return series.natural_order(names, _stem)


def stack_set(
    given_name: str,
    given_header: dict[str, Any],
    names: Sequence[str],
    headers: Iterable[dict[str, Any] | None],
) -> FileSet:
    """The set of the stack that the user gave, out of the files with these `names`, which are in order.

    `headers` has each file's header, or None if that cannot be read. Files of other acquisitions are left
    out, and so are copies: files of the same stage positions as the given one whose names are not in its
    sequence.
    """
    given_stem = _stem(given_name)
    given_positions = _positions_in(given_header)
    members: list[Member] = []
    for name, header in zip(names, headers, strict=True):
        if header is None and _continues(_stem(name), given_stem):
            header = given_header  # it is unreadable, but its name shows that it belongs
        if not header or _acquisition_of(header) != _acquisition_of(given_header):
            continue
        positions = _positions_in(header)
        is_a_copy = positions == given_positions and not _is_in_sequence(_stem(name), given_stem)
        if is_a_copy:
            continue
        # A gap in the numbering becomes a member too, so that it is reported as missing.
        previous_name = _previous_name(name)
        last = members[-1] if members else None
        if previous_name and last and last.positions == positions and last.name != previous_name:
            members.append(Member(previous_name, positions))
        members.append(Member(name, positions))
    return FileSet(members)


def _acquisition_of(header: dict[str, Any]) -> list[Any]:
    """A value that is equal for the files of one acquisition."""
    return [header.get("Summary", {}).get(key) for key in ("UUID", "StartTime", "Time", "Prefix")]


def _positions_in(header: dict[str, Any]) -> frozenset[int]:
    """The positions of the stage that a file has pages of."""
    return frozenset(index_map(header)[:, INDEX_MAP_AXES.index("R")].tolist())


def _stem(name: str) -> str:
    """The name without ``.tif`` or ``.ome.tif``."""
    without_extension, _, _ = name.rpartition(".")
    return without_extension.removesuffix(".ome")


def _continues(stem: str, first_stem: str) -> bool:
    """True if a file is named as a later part of another, as ``Pos0_2`` is of ``Pos0``."""
    return re.fullmatch(rf"{re.escape(first_stem)}_\d+", stem) is not None


def _is_in_sequence(stem: str, given_stem: str) -> bool:
    """True if two files are named as parts of one sequence.

    The given one may be the first or a later part.
    """
    first_stems = (given_stem, re.sub(r"_\d+$", "", given_stem))
    return any(stem == first_stem or _continues(stem, first_stem) for first_stem in first_stems)


def _previous_name(name: str) -> str | None:
    """The name of the part before this: ``Pos0_1`` for ``Pos0_2``, ``Pos0`` for ``Pos0_1``, or else None."""
    match = re.fullmatch(r"(.*)_([1-9]\d*)(\..*)", name)
    if match is None:
        return None
    first_stem, number, extension = match.groups()
    if int(number) == 1:
        return first_stem + extension
    return f"{first_stem}_{int(number) - 1}{extension}"


# A set of NDTiff files, which an index lists


class _IndexEntry(NamedTuple):
    """What ``NDTiff.index`` says of one image."""

    axes: dict[str, Any]  # its value along each axis, by the axis's name
    file_name: str
    pixel_offset: int


def ndtiff_set(folder: Place) -> FileSet | None:
    """The files that the folder's index lists, or None if it has no index."""
    entries = list(_parse_index(files.get(folder / NDTIFF_INDEX) or b""))
    if not entries:
        return None
    coordinates = [_by_letter(entry.axes) or {"T": 0} for entry in entries]
    all_labels = _labels_from_coordinates(coordinates, is_whole_recording=True)
    rows_by_file: dict[str, dict[int, int]] = defaultdict(dict)  # the row of each pixel offset in each file
    for row, entry in enumerate(entries):
        rows_by_file[entry.file_name][entry.pixel_offset] = row

    def label_pages(row_of_offset: dict[int, int], directories: Ints, offsets: Ints) -> Labels:
        rows = np.array([row_of_offset.get(offset, -1) for offset in offsets.tolist()])
        is_listed = rows >= 0
        labels = all_labels.take(rows)
        labels.axes["T"][~is_listed] = UNDESCRIBED
        return replace(labels, is_cut_short=int(is_listed.sum()) < len(row_of_offset))

    return FileSet(
        [Member(name, label_pages=partial(label_pages, rows)) for name, rows in rows_by_file.items()]
    )


def _parse_index(data: bytes) -> Iterator[_IndexEntry]:
    """The entries of an NDTiff index, up to the first that is not valid.

    An unfinished index ends in zeros.
    """
    start = 0
    while True:
        try:
            (axes_bytes,) = struct.unpack_from("<I", data, start)
            (name_bytes,) = struct.unpack_from("<I", data, start + 4 + axes_bytes)
            layout = struct.Struct(f"<4x{axes_bytes}s4x{name_bytes}sI28x")
            axes, name, pixel_offset = layout.unpack_from(data, start)
            yield _IndexEntry(dict(json.loads(axes)), name.decode(), pixel_offset)
        except (struct.error, ValueError, TypeError):
            return
        start += layout.size


# Separate images, a file for each


class _ImageMetadata(NamedTuple):
    """What ``metadata.txt`` says of a separate image."""

    seconds: float = math.nan
    channel: int = 0


def has_image_names(places: Sequence[Place]) -> bool:
    """True if all the files are named as the separate images of one version of Micro-Manager are."""
    return any(all(pattern.fullmatch(place.basename) for place in places) for pattern in _IMAGE_NAMES)


def separate_image_labels(places: Sequence[Place]) -> Labels:
    """Labels with a row for each file. Its name gives its coordinates, and ``metadata.txt`` its time.

    In version 1.4 each position has a folder, and a file's name has the name of its channel and not a number.
    """
    pattern = next(pattern for pattern in _IMAGE_NAMES if pattern.fullmatch(places[0].basename))
    matches = [pattern.fullmatch(place.basename) for place in places]
    name_fields = [match.groupdict() for match in matches if match]
    folders = [place.folder for place in places]
    position_of_folder = {folder: number for number, folder in enumerate(dict.fromkeys(folders))}
    metadata_by_folder = {folder: _read_metadata_file(folder) for folder in position_of_folder}

    coordinates = []
    images = []
    for place, folder, fields in zip(places, folders, name_fields, strict=True):
        numbers = {axis: int(text) for axis, text in fields.items() if axis != "name"}
        coordinates.append({"R": position_of_folder[folder]} | numbers)
        images.append(metadata_by_folder[folder].get(place.basename, _ImageMetadata()))
    labels = _labels_from_coordinates(coordinates, np.array([image.seconds for image in images]))
    if "C" in labels.axes:
        return labels

    # Number the channels in the order of the acquisition, where that is known.
    channel_of_name = {
        fields["name"]: image.channel for fields, image in zip(name_fields, images, strict=True)
    }
    names = sorted(channel_of_name, key=channel_of_name.__getitem__)
    channels = np.array([names.index(fields["name"]) for fields in name_fields])
    return replace(labels, axes={**labels.axes, "C": channels}, names={"C": names})


def _read_metadata_file(folder: Place) -> dict[str, _ImageMetadata]:
    """What the folder's ``metadata.txt`` says of each image, by the name of the image's file.

    The JSON lacks its end after a crash, so it is not parsed as a whole, and each entry is searched alone.
    """
    images = {}
    text = (files.get(folder / "metadata.txt") or b"").decode("utf-8", "replace")
    _, *entries = re.split(r'"(?:FrameKey|Metadata)-', text)
    for entry in entries:
        key, _, _ = entry.partition('"')  # the file's path, or the numbers of its frame, channel and slice
        fields = dict(_FILE_OR_TIME.findall(entry))
        _, _, file_name = fields.get("FileName", key).rpartition("/")
        numbers = re.fullmatch(r"\d+-(?P<channel>\d+)-\d+", key)
        images[file_name] = _ImageMetadata(
            seconds=as_float(fields.get("ElapsedTime-ms")) * SECONDS["ms"],
            channel=int(numbers["channel"]) if numbers else 0,
        )
    return images
