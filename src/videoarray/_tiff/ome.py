"""What OME-XML says of the pages of one file or of a set. Each of its images is a position of the stage.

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
from videoarray._tiff.labels import SECONDS, UNDESCRIBED, Labels, as_float, unravel
from videoarray._tiff.members import FileSet, Member

MOST_PLANES = 2**40


class _PlaneRun(NamedTuple):
    """Consecutive directories of a file that hold consecutive planes of an image: one TiffData element."""

    first_directory: int
    length: int
    image: int
    first_plane: int  # counted in the order of its image's axes


class _NamedFile(NamedTuple):
    """A file as the XML names it. Either field may be empty."""

    name: str
    uuid: str


class _ModuloAxis(NamedTuple):
    """A further axis. OME has only T, Z and C, and so an annotation folds any other into one of those."""

    host: str  # T, Z or C
    letter: str
    size: int


class _OmeImage:
    """The axes and the times of one Image element. Its planes are numbered in the order of its axes."""

    def __init__(
        self, image: Element, pixels: Element, annotations: dict[str, Element], samples_per_pixel: int
    ) -> None:
        channels = pixels.findall("{*}Channel")
        self.sizes = _axis_sizes(pixels, channels, samples_per_pixel)
        self.plane_count = math.prod(size for _, size in self.sizes)
        if self.plane_count > MOST_PLANES:
            raise ValueError(f"its OME-XML claims {self.plane_count} planes")
        self.channel_names = [channel.get("Name", "") for channel in channels]
        self.step_seconds = _seconds(pixels, "TimeIncrement")
        self.date = _parse_date(image.findtext("{*}AcquisitionDate"))

        planes = pixels.findall("{*}Plane")
        self._origins: dict[str, int] = {}  # of attributes such as TheT: some programs count from 1
        for prefix, elements in (("The", planes), ("First", pixels.findall("{*}TiffData"))):
            for axis, size in self.sizes:
                self._origins[prefix + axis] = int(_counts_from_one(elements, prefix + axis, size))
        self.times = {self.plane_of(plane, "The"): _seconds(plane, "DeltaT") for plane in planes}

        self._modulo_axes: list[_ModuloAxis] = []
        for reference in image.iterfind("{*}AnnotationRef"):
            annotation = annotations.get(reference.get("ID", ""))
            if annotation is not None:
                self._modulo_axes += _modulo_axes_in(annotation)

    def plane_of(self, element: Element, prefix: str) -> int:
        """The number of the plane that an element names, or -1 if the image has no such plane.

        The `prefix` is that of its attributes: "The" for TheT, TheZ and TheC, or "First" for FirstT and so
        on.
        """
        plane = 0
        for axis, size in self.sizes:
            number = int(element.get(prefix + axis, 0)) - self._origins[prefix + axis]
            if not 0 <= number < size:
                return -1
            plane = plane * size + number
        return plane

    def axes_of(self, planes: Ints) -> dict[str, Ints]:
        """Each plane's number along each axis, with the folded axes taken out of their hosts."""
        axes = unravel(planes, self.sizes)
        for host, letter, size in self._modulo_axes:
            axes[host], axes[letter] = np.divmod(axes[host], size)
        return axes


def is_ome(page: Any) -> bool:
    """True if a page's description is OME-XML. tifffile alone misses XML that ends in a comment."""
    if page.is_ome:
        return True
    return bool(page.description.rstrip().endswith("-->") and "OME>" in page.description)


class Ome:
    """One OME-XML document, which says which directory of which file holds each plane.

    A file of a set may have only a stub, in which `metadata_file` names the file with the whole document.
    """

    def __init__(self, text: str | bytes, samples_per_pixel: int) -> None:
        root = ElementTree.fromstring(text)
        self.uuid = _normalised_uuid(root.get("UUID"))
        stub = root.find("{*}BinaryOnly")
        self.metadata_file = "" if stub is None else stub.get("MetadataFile", "")
        annotations = {
            annotation.get("ID", ""): annotation for annotation in root.iterfind("{*}StructuredAnnotations/*")
        }
        all_images = [
            (image, pixels) for image in root.iterfind("{*}Image") for pixels in image.iterfind("{*}Pixels")
        ]
        with_data = [
            (image, pixels) for image, pixels in all_images if pixels.find("{*}TiffData") is not None
        ]

        self._images: list[_OmeImage] = []
        self._runs: dict[_NamedFile, list[_PlaneRun]] = defaultdict(list)
        for image, pixels in with_data or all_images[:1]:
            self._images.append(_OmeImage(image, pixels, annotations, samples_per_pixel))
            has_one_plane = len(all_images) == 1 and self._images[0].plane_count == 1
            if has_one_plane and "0" in (pixels.get("SizeT"), pixels.get("SizeZ")):
                break  # the XML was written before the length was known, and so says nothing
            # Without a TiffData element, all planes lie in this file, as they do with an empty one.
            for tiff_data in pixels.findall("{*}TiffData") or [Element("TiffData")]:
                self._add_run(tiff_data)

    def _add_run(self, tiff_data: Element) -> None:
        """Note where a TiffData element of the latest image puts its planes."""
        image_number = len(self._images) - 1
        image = self._images[image_number]
        first_plane = image.plane_of(tiff_data, "First")
        default_count = 1 if "IFD" in tiff_data.attrib else 0  # 0 stands for all that remain
        stated_count = int(tiff_data.get("PlaneCount", tiff_data.get("NumPlanes", default_count)))
        if first_plane < 0:
            return
        remaining_count = image.plane_count - first_plane
        length = min(stated_count or remaining_count, remaining_count)

        uuid_element = tiff_data.find("{*}UUID")
        if uuid_element is None:
            file = _NamedFile("", self.uuid)
        else:
            file = _NamedFile(uuid_element.get("FileName", ""), _normalised_uuid(uuid_element.text))
        self._runs[file].append(_PlaneRun(int(tiff_data.get("IFD", 0)), length, image_number, first_plane))

    @property
    def is_of_one_file(self) -> bool:
        """True if all planes lie in one file: they have one UUID, or one file name, or neither is given."""
        names = {file.name for file in self._runs}
        uuids = {file.uuid for file in self._runs}
        has_one_uuid = len(uuids) == 1 and "" not in uuids
        has_one_name = len(names) == 1 and "" not in names
        return has_one_uuid or has_one_name or len(self._runs) == 1

    @property
    def is_of_a_set(self) -> bool:
        """True if the XML is a stub, or puts its planes in several files."""
        return bool(self.metadata_file or (self._runs and not self.is_of_one_file))

    def labels(self, directories: Ints) -> Labels:
        """The labels of the pages with these directory numbers, for XML that `is_of_one_file`."""
        runs = [run for file_runs in self._runs.values() for run in file_runs]
        last_image_number = runs[-1].image
        last_image = self._images[last_image_number]
        planes_described = max(run.first_plane + run.length for run in runs if run.image == last_image_number)
        last_planes = np.array([planes_described - 1, last_image.plane_count - 1])
        last_time_described, last_time_planned = last_image.axes_of(last_planes)["T"]
        return self._label_pages(runs, directories, is_cut_short=last_time_described < last_time_planned)

    def file_set(self) -> FileSet:
        """The files that the XML names, in the order of their first planes."""

        def first_plane_in(file: _NamedFile) -> tuple[int, int]:
            return min((run.image, run.first_plane) for run in self._runs[file])

        def label_pages(runs: list[_PlaneRun], directories: Ints, offsets: Ints) -> Labels:
            return self._label_pages(runs, directories)

        def is_one_page(runs: list[_PlaneRun]) -> bool:
            return len(runs) == 1 and runs[0].first_directory == 0 and runs[0].length == 1

        files = sorted(self._runs, key=first_plane_in)
        members = []
        for file in files:
            runs = self._runs[file]
            positions = frozenset(run.image for run in runs)
            members.append(Member(file.name, positions, file.uuid, partial(label_pages, runs)))
        if not all(map(is_one_page, self._runs.values())):
            return FileSet(members)
        # Label the files as if they were the pages of one.
        as_pages = [self._runs[file][0]._replace(first_directory=number) for number, file in enumerate(files)]
        return FileSet(members, self._label_pages(as_pages, np.arange(len(files))))

    def _label_pages(self, runs: list[_PlaneRun], directories: Ints, *, is_cut_short: bool = False) -> Labels:
        """Label the pages with these directory numbers by their file's runs.

        A page in none is `UNDESCRIBED`.
        """
        run_starts, run_lengths, run_images, run_first_planes = np.array(sorted(runs), np.int64).T
        run_of_page = (run_starts.searchsorted(directories, "right") - 1).clip(0)
        number_in_run = directories - run_starts[run_of_page]
        is_described = (number_in_run >= 0) & (number_in_run < run_lengths[run_of_page])
        positions = np.where(is_described, run_images[run_of_page], UNDESCRIBED)
        planes = run_first_planes[run_of_page] + number_in_run

        axes = {"T": np.full(len(planes), UNDESCRIBED), "R": positions.clip(0)}
        times = np.full(len(planes), np.nan)
        present_positions = np.unique(positions[positions >= 0]).tolist()
        for position in present_positions:
            image = self._images[position]
            rows = np.flatnonzero(positions == position)
            for axis, numbers in image.axes_of(planes[rows]).items():
                axes.setdefault(axis, np.zeros_like(planes))[rows] = numbers
            if image.times:
                times[rows] = [image.times.get(plane, math.nan) for plane in planes[rows].tolist()]

        first_image = self._images[present_positions[0] if present_positions else 0]
        steps = np.array([self._images[position].step_seconds for position in present_positions])
        # An image that has none of these pages may be a preview, so its runs show no loss.
        run_stops = (run_starts + run_lengths)[np.isin(run_images, present_positions)]
        return Labels(
            axes,
            times,
            step_seconds=first_image.step_seconds,
            is_step_guessed=bool((steps != first_image.step_seconds).any()),
            date=first_image.date,
            names={"C": first_image.channel_names} if all(first_image.channel_names) else {},
            is_cut_short=bool(is_cut_short or (run_stops > directories.max() + 1).any()),
        )


def _axis_sizes(pixels: Element, channels: list[Element], samples_per_pixel: int) -> list[tuple[str, int]]:
    """The lengths of T, Z and C in pages, the slowest axis first. SizeC counts each sample of an RGB page."""
    sizes = {axis: max(1, int(pixels.get(f"Size{axis}", 1))) for axis in "TZC"}
    samples_per_channel = int(channels[0].get("SamplesPerPixel", 1)) if channels else 1
    if sizes["C"] == samples_per_pixel:
        sizes["C"] = 1
    else:
        sizes["C"] = max(1, sizes["C"] // samples_per_channel)
    fastest_first = pixels.get("DimensionOrder", "XYCZT").upper()[2:]
    if sorted(fastest_first) == list("CTZ"):
        return [(axis, sizes[axis]) for axis in reversed(fastest_first)]
    if sum(size > 1 for size in sizes.values()) > 1:
        raise ValueError("its OME-XML does not give the order of its axes")
    return list(sizes.items())


def _modulo_axes_in(annotation: Element) -> Iterator[_ModuloAxis]:
    """The further axes that an annotation describes, unless they have a length of 1."""
    from tifffile import TIFF

    for host in "TZC":
        for modulo in annotation.iterfind(f".//{{*}}ModuloAlong{host}"):
            size = len(modulo.findall("{*}Label"))
            if "Start" in modulo.attrib:
                span = float(modulo.attrib["End"]) - float(modulo.attrib["Start"])
                size = round(span / float(modulo.get("Step", 1))) + 1
            letter = TIFF.AXES_CODES.get(modulo.get("Type", "other").lower(), "Q")
            if letter == "R":  # that letter is taken by the images
                letter = "M"
            if size > 1:
                yield _ModuloAxis(host, letter, size)


def _counts_from_one(elements: list[Element], attribute: str, size: int) -> bool:
    """True if an attribute of these elements goes from 1 to `size`, and not from 0 as it should."""
    distinct_texts = {element.get(attribute, "0") for element in elements}
    numbers = [int(text) for text in distinct_texts]
    return min(numbers, default=0) == 1 and max(numbers, default=0) == size


def _normalised_uuid(text: str | None) -> str:
    return (text or "").strip().lower()


def _seconds(element: Element, attribute: str) -> float:
    """An attribute that is a time with a unit, in seconds. NaN if it is absent or its unit is unknown."""
    unit = element.get(f"{attribute}Unit", "s")
    return as_float(element.get(attribute)) * SECONDS.get(unit, math.nan)


def _parse_date(text: str | None) -> float:
    """An ISO date in seconds since 1970, or NaN. Without a time zone it is taken as UTC."""
    try:
        date = datetime.datetime.fromisoformat((text or "").strip())
    except ValueError:
        return math.nan
    return date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp()
