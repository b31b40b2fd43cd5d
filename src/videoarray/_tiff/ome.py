"""What OME-XML says of the pages of one file or of a set. Each of its images is a position.

tifffile's series opens every file of a set and only local ones, follows no file that merely names the one
with the XML, and takes memory for every plane that the XML claims.
"""

import datetime
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from videoarray._model.index import Ints
from videoarray._tiff.labels import SECONDS, UNDESCRIBED, Labels, number, unravelled
from videoarray._tiff.members import FileSet, Member

MOST_PLANES = 2**40


class _Run(NamedTuple):
    """Directories in a row that hold planes in a row."""

    directory: int
    length: int
    image: int
    plane: int  # counted in the order of its image's axes


class _Image:
    """The axes and the times of one image."""

    def __init__(self, image: Element, pixels: Element, folds: dict[str, Element], samples: int) -> None:
        channels = pixels.findall("{*}Channel")
        sizes = {axis: max(1, int(pixels.get(f"Size{axis}", 1))) for axis in "TZC"}
        stated = int(channels[0].get("SamplesPerPixel", 1)) if channels else 1
        sizes["C"] = 1 if sizes["C"] == samples else max(1, sizes["C"] // stated)
        order = pixels.get("DimensionOrder", "XYCZT").upper()[:1:-1]
        if sorted(order) != list("CTZ") and sum(size > 1 for size in sizes.values()) > 1:
            raise ValueError("its OME-XML does not give the order of its axes")
        self.sizes = [(axis, sizes[axis]) for axis in (order if sorted(order) == list("CTZ") else "TZC")]
        self.plane_count = math.prod(sizes.values())
        if self.plane_count > MOST_PLANES:
            raise ValueError(f"its OME-XML claims {self.plane_count} planes")
        self.channel_names = [channel.get("Name", "") for channel in channels]
        self.step = _seconds(pixels, "TimeIncrement")
        self.date = _date(image.findtext("{*}AcquisitionDate"))
        planes = pixels.findall("{*}Plane")
        self._firsts = {  # some programs count from 1
            prefix + axis: int(_counts_from_one(elements, prefix + axis, size))
            for prefix, elements in (("The", planes), ("First", pixels.findall("{*}TiffData")))
            for axis, size in self.sizes
        }
        self.times = {self.plane_of(plane, "The"): _seconds(plane, "DeltaT") for plane in planes}
        notes = [folds.get(reference.get("ID", "")) for reference in image.iterfind("{*}AnnotationRef")]
        self.folded = [fold for note in notes if note is not None for fold in _folded_axes(note)]

    def plane_of(self, element: Element, prefix: str) -> int:
        """The number of the plane that an element names, or -1 if the image has no such plane."""
        plane = 0
        for axis, size in self.sizes:
            along = int(element.get(prefix + axis, 0)) - self._firsts[prefix + axis]
            if not 0 <= along < size:
                return -1
            plane = plane * size + along
        return plane

    def axes_of(self, planes: Ints) -> dict[str, Ints]:
        axes = unravelled(planes, self.sizes)
        for host, axis, size in self.folded:
            axes[host], axes[axis] = np.divmod(axes[host], size)
        return axes


def is_ome(page: Any) -> bool:
    """tifffile misses XML that ends in a comment."""
    return bool(page.is_ome or (page.description.rstrip().endswith("-->") and "OME>" in page.description))


class Ome:
    """One OME-XML document. `samples` are those in a page."""

    def __init__(self, text: str | bytes, samples: int) -> None:
        root = ElementTree.fromstring(text)
        self.uuid = _plain_uuid(root.get("UUID"))
        pointer = root.find("{*}BinaryOnly")
        self.metadata_file = "" if pointer is None else pointer.get("MetadataFile", "")
        folds = {note.get("ID", ""): note for note in root.iterfind("{*}StructuredAnnotations/*")}
        listed = [
            (image, pixels) for image in root.iterfind("{*}Image") for pixels in image.iterfind("{*}Pixels")
        ]
        with_data = [(image, pixels) for image, pixels in listed if pixels.find("{*}TiffData") is not None]
        self._images: list[_Image] = []
        self._runs: dict[tuple[str, str], list[_Run]] = defaultdict(list)  # by the file's name and UUID
        for image, pixels in with_data or listed[:1]:
            self._images.append(_Image(image, pixels, folds, samples))
            if len(listed) == self._images[0].plane_count == 1 and "0" in map(pixels.get, ("SizeT", "SizeZ")):
                break  # it was written before the length was known, and so says nothing
            for data in pixels.findall("{*}TiffData") or [Element("TiffData")]:
                self._add_run(data)

    def _add_run(self, data: Element) -> None:
        image, file = self._images[-1], data.find("{*}UUID")
        plane = image.plane_of(data, "First")
        length = int(data.get("PlaneCount", data.get("NumPlanes", 1 if "IFD" in data.attrib else 0)))
        left = image.plane_count - plane
        key = ("", self.uuid) if file is None else (file.get("FileName", ""), _plain_uuid(file.text))
        if plane >= 0:
            run = _Run(int(data.get("IFD", 0)), min(length or left, left), len(self._images) - 1, plane)
            self._runs[key].append(run)

    @property
    def is_of_one_file(self) -> bool:
        names, uuids = ({key[part] for key in self._runs} for part in range(2))
        return (len(uuids) == 1 and (all(uuids) or len(names) == 1)) or (len(names) == 1 and all(names))

    @property
    def is_of_a_set(self) -> bool:
        return bool(self.metadata_file or (self._runs and not self.is_of_one_file))

    def labels(self, directories: Ints) -> Labels:
        """Those of the pages of its one file."""
        runs = [run for runs in self._runs.values() for run in runs]
        image = self._images[runs[-1].image]
        described = max(run.plane + run.length for run in runs if run.image == runs[-1].image)
        reached, planned = image.axes_of(np.array([described, image.plane_count]) - 1)["T"]
        return self._labels(runs, directories, is_cut_short=reached < planned)

    def file_set(self) -> FileSet:
        def first_moment(file: tuple[str, str]) -> tuple[int, int]:
            return min((run.image, run.plane) for run in self._runs[file])

        def member_labels(runs: list[_Run], directories: Ints, offsets: Ints) -> Labels:
            return self._labels(runs, directories)

        files = sorted(self._runs, key=first_moment)
        runs = [self._runs[file] for file in files]
        members = [
            Member(name, frozenset(run.image for run in own), uuid, partial(member_labels, own))
            for (name, uuid), own in zip(files, runs, strict=True)
        ]
        if any(len(own) > 1 or (own[0].directory, own[0].length) != (0, 1) for own in runs):
            return FileSet(members)
        in_a_row = [own[0]._replace(directory=at) for at, own in enumerate(runs)]
        return FileSet(members, self._labels(in_a_row, np.arange(len(runs))))

    def _labels(self, runs: list[_Run], directories: Ints, *, is_cut_short: bool = False) -> Labels:
        starts, lengths, images, firsts = np.array(sorted(runs), np.int64).T
        run_of = (starts.searchsorted(directories, "right") - 1).clip(0)
        within = directories - starts[run_of]
        positions = np.where((within >= 0) & (within < lengths[run_of]), images[run_of], UNDESCRIBED)
        planes = firsts[run_of] + within

        axes = {"T": np.full(len(planes), UNDESCRIBED), "R": positions.clip(0)}
        times = np.full(len(planes), np.nan)
        present = np.unique(positions[positions >= 0]).tolist()
        for position in present:
            image, rows = self._images[position], np.flatnonzero(positions == position)
            for axis, numbers in image.axes_of(planes[rows]).items():
                axes.setdefault(axis, np.zeros_like(planes))[rows] = numbers
            if image.times:
                times[rows] = [image.times.get(plane, math.nan) for plane in planes[rows].tolist()]
        first = self._images[present[0] if present else 0]
        ends = (starts + lengths)[np.isin(images, present)]  # another image may be a preview
        steps = np.array([self._images[position].step for position in present])
        return Labels(
            axes,
            times,
            step=first.step,
            is_step_guessed=bool((steps != first.step).any()),
            date=first.date,
            names={"C": first.channel_names} if all(first.channel_names) else {},
            is_cut_short=bool(is_cut_short or (ends > directories.max() + 1).any()),
        )


def _folded_axes(note: Element) -> Iterator[tuple[str, str, int]]:
    """OME keeps any further axis within T, Z or C. For each: that axis, its own letter and its length."""
    from tifffile import TIFF

    for host in "TZC":
        for along in note.iterfind(f".//{{*}}ModuloAlong{host}"):
            size = len(along.findall("{*}Label"))
            if "Start" in along.attrib:
                span = float(along.attrib["End"]) - float(along.attrib["Start"])
                size = round(span / float(along.get("Step", 1))) + 1
            letter = TIFF.AXES_CODES.get(along.get("Type", "other").lower(), "Q")
            if size > 1:
                yield host, "M" if letter == "R" else letter, size  # R is taken by the images


def _counts_from_one(elements: list[Element], name: str, size: int) -> bool:
    numbers = {int(text) for text in {element.get(name, "0") for element in elements}}
    return (min(numbers, default=0), max(numbers, default=0)) == (1, size)


def _plain_uuid(text: str | None) -> str:
    return (text or "").strip().lower()


def _seconds(element: Element, name: str) -> float:
    return number(element.get(name)) * SECONDS.get(element.get(f"{name}Unit", "s"), math.nan)


def _date(text: str | None) -> float:
    try:
        date = datetime.datetime.fromisoformat((text or "").strip())
    except ValueError:
        return math.nan
    return date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp()
