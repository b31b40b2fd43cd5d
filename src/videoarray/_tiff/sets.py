"""Find the set that a TIFF belongs to. Only files in its own folder are opened, whatever metadata names."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import numpy as np

from videoarray._decoding.tiff import TiffReader, is_tiff
from videoarray._decoding.tiff_pages import DamagedImage
from videoarray._io import listing, series
from videoarray._io.finding import is_tiff_name
from videoarray._io.place import Place
from videoarray._io.remote import ranges
from videoarray._io.retries import PERMANENT
from videoarray._io.source import REQUESTS, Source
from videoarray._model.errors import VideoError
from videoarray._model.options import Plane
from videoarray._runtime.look_ahead import map_in_order
from videoarray._tiff import micromanager
from videoarray._tiff.labels import Labels
from videoarray._tiff.members import FileSet, Member
from videoarray._tiff.ome import Ome, is_ome

MOST_XML_BYTES = 2**30


class _OmeContents(NamedTuple):
    """What the OME-XML in one file says of a set.

    It names the file with the whole XML, or describes the set.
    """

    metadata_file: str = ""
    file_set: FileSet | None = None


def set_of(source: Source) -> FileSet | None:
    """The set that a file belongs to.

    The result is None if it stands alone, or if the file that describes its set is absent. An NDTiff's index
    is asked first, then the names and headers of Micro-Manager's stacks, or else OME-XML.
    """
    if not is_tiff(source):
        return None
    tiff = TiffReader(source, source.place)
    with tiff.guarded():
        header = micromanager.header_of(tiff)
        has_folder = _has_folder(source.place)
        if micromanager.is_ndtiff(header) and has_folder:
            file_set = micromanager.ndtiff_set(source.place.folder)
            if file_set and member_name(source.place) in (member.name for member in file_set.members):
                return file_set
        labels_itself = micromanager.is_ndtiff(header) or len(micromanager.index_map(header)) > 0
        if labels_itself and has_folder:
            return _micromanager_set(source, header)
        return _ome_set(source)


def set_at(place: Place) -> FileSet | None:
    """As `set_of`, for a file that is yet to be opened. None if it is damaged: opening it will say so."""
    with contextlib.suppress(DamagedImage):
        return set_of(Source.open(place))
    return None


def has_name_of_a_member(place: Place) -> bool:
    """True if a file is named as OME or Micro-Manager name theirs, so that it may be in a set."""
    name = place.basename
    if ".ome." in name.lower():
        return True
    return micromanager.stack_prefix(name) is not None or micromanager.has_image_names([place])


def member_name(place: Place) -> str:
    """A file's name as metadata would give it: without its folder, and without the escapes of a URL."""
    return unquote(place.basename) if listing.is_web(place) else place.basename


def places_of(names: Sequence[str], beside: Place) -> list[Place | None]:
    """Look for files by name in the folder of `beside`.

    Gives the place of each, or None if it is not there.
    """
    if not names or not _has_folder(beside):
        return [None] * len(names)
    files_in_folder = _list_folder_of(beside)
    if files_in_folder:
        return [files_in_folder.get(name) for name in names]

    def ask_for(name: str) -> Place | None:
        leaves_the_folder = not name.strip(".") or any(separator in name for separator in "/\\:")
        if leaves_the_folder:
            return None
        place = beside.folder / (quote(name) if listing.is_web(beside) else name)
        with contextlib.suppress(FileNotFoundError, PermissionError):
            ranges.stat(place)
            return place
        return None

    return list(map_in_order(ask_for, names, REQUESTS))


def in_recorded_order(places: Sequence[Place]) -> list[Place] | None:
    """The files in the order of their recording, or None unless they are TIFFs that are known to be one."""
    if not is_tiff_name(places[0]):
        return None
    if micromanager.has_image_names(places):
        return series.natural_order(places, lambda place: place.name)
    numbers = _member_numbers(set_at(places[0]), places)
    if numbers is None:
        return None
    return [places[row] for row in np.argsort(numbers).tolist()]


def members_opened_with_earlier(places: Sequence[Place], plane: Plane | None) -> set[Place]:
    """Those of the files that opening an earlier one brings in, and that so are not videos of their own."""
    by_folder: dict[Place, dict[str, Place]] = defaultdict(dict)
    for place in places:
        by_folder[place.folder][member_name(place)] = place
    further = set()
    for remaining in by_folder.values():
        while len(remaining) > 1:
            first_name = next(iter(remaining))
            for member in _members_opened_with(remaining.pop(first_name), plane):
                if member.name in remaining:
                    further.add(remaining.pop(member.name))
    return further


def _members_opened_with(place: Place, plane: Plane | None) -> list[Member]:
    """The files that this one stands for. If `plane` names a position, all files of its set are one video."""
    try:
        file_set = set_at(place)
    except (VideoError, *PERMANENT):  # opening it will say so
        return []
    if file_set is None:
        return []
    name = member_name(place)
    member = next((member for member in file_set.members if member.name == name), None)
    if member is None:
        return []
    if plane and "R" in plane:
        return file_set.members
    return file_set.recording_of(member, plane)


def labels_of_images(places: Sequence[Place], file_set: FileSet | None) -> Labels | None:
    """Labels with a row for each file, if each is one page of the set or one of Micro-Manager's images."""
    numbers = _member_numbers(file_set, places)
    if file_set and file_set.single_pages is not None and numbers is not None:
        return file_set.single_pages.take(np.array(numbers))
    if micromanager.has_image_names(places):
        return micromanager.separate_image_labels(places)
    return None


def missing_members(file_set: FileSet, present: Sequence[Member], beside: Place) -> list[str]:
    """The names of absent files of the set that may have earlier or later frames of those `present`."""
    present_names = {member.name for member in present}
    if file_set.single_pages is None:
        positions = frozenset().union(*(member.positions for member in present))
        is_related = [
            not member.positions or bool(member.positions & positions) for member in file_set.members
        ]
    else:
        planes = _plane_of_each_page(file_set.single_pages)
        is_present = [member.name in present_names for member in file_set.members]
        present_planes = set(compress(planes, is_present))
        is_related = [plane in present_planes for plane in planes]
    names = [
        member.name for member in compress(file_set.members, is_related) if member.name not in present_names
    ]
    return [name for name, place in zip(names, places_of(names, beside), strict=True) if not place]


def _plane_of_each_page(labels: Labels) -> list[tuple[int, ...]]:
    """Each page's numbers along all axes but T."""
    columns = [numbers.tolist() for axis, numbers in labels.axes.items() if axis != "T"]
    return list(zip(*columns, strict=True))


def _member_numbers(file_set: FileSet | None, places: Sequence[Place]) -> list[int] | None:
    """The number of each file among the set's members. None unless all are members, and in one folder."""
    if file_set is None:
        return None
    folders = {place.url.removesuffix(place.basename) for place in places}
    if len(folders) > 1:
        return None
    number_of_name = {member.name: number for number, member in enumerate(file_set.members)}
    names = [member_name(place) for place in places]
    if not all(name in number_of_name for name in names):
        return None
    return [number_of_name[name] for name in names]


def _has_folder(place: Place) -> bool:
    """True if other files can be reached beside this one.

    A signature in a URL's query is for one file alone.
    """
    return place.holder is None and not place.has_query


def _list_folder_of(place: Place) -> dict[str, Place]:
    """The files in a file's folder, by name. Empty if it cannot be listed, as on many web servers."""
    with contextlib.suppress(PermissionError):
        files = {entry.name: entry.place for entry in listing.files_in(place.folder)}
        return files if member_name(place) in files else {}
    return {}


def _ome_set(source: Source) -> FileSet | None:
    """The set that a file's OME-XML describes, or that the XML of the file which it points to does."""
    contents = _read_ome(source)
    if not contents.metadata_file:
        return contents.file_set
    (metadata_place,) = places_of([contents.metadata_file], source.place)
    if metadata_place is None:
        return None
    return _read_ome(Source.open(metadata_place)).file_set


@lru_cache(maxsize=2)  # a set is looked at when its files are found, and for each plane that is opened
def _read_ome(source: Source) -> _OmeContents:
    """Parse the OME-XML in a TIFF, or in a companion file that holds nothing else."""
    if is_tiff(source):
        head = TiffReader(source, source.place).head
        if not is_ome(head):
            return _OmeContents()
        ome = Ome(head.description, head.samplesperpixel)
    else:
        ome = Ome(source.read(0, MOST_XML_BYTES), samples_per_pixel=1)
    if ome.metadata_file:
        return _OmeContents(metadata_file=ome.metadata_file)
    return _OmeContents(file_set=ome.file_set() if ome.is_of_a_set else None)


def _micromanager_set(source: Source, header: dict[str, Any]) -> FileSet | None:
    """The set of a Micro-Manager stack, from the files in its folder whose names begin like its own.

    Such files are often renamed, so the names in their OME-XML count only if the folder cannot be listed.
    """
    place = source.place
    name = member_name(place)
    prefix = micromanager.stack_prefix(name)
    if prefix is None:
        return None
    names = micromanager.names_with_prefix(_list_folder_of(place), prefix)
    if not names:
        ome_set = _ome_set(source)
        names = [member.name for member in ome_set.members] if ome_set else []
    if name not in names or len(names) == 1:
        return None
    names = micromanager.in_written_order(names)
    headers = map_in_order(_read_header, places_of(names, place), 1 if place.local else REQUESTS)
    return micromanager.stack_set(name, header, names, headers)


def _read_header(place: Place | None) -> dict[str, Any] | None:
    """Micro-Manager's header in a file, or None if the file is absent or damaged."""
    if place is None:
        return None
    with contextlib.suppress(DamagedImage):
        tiff = TiffReader(Source.open(place), place)
        with tiff.guarded():
            return micromanager.header_of(tiff)
    return None
