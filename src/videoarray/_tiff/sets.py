"""Find the set that a TIFF belongs to. Only files in its own folder are opened, whatever metadata names."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from videoarray._decoding.tiff import TiffReader, is_tiff
from videoarray._decoding.tiff_pages import Unreadable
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


def set_of(source: Source) -> FileSet | None:
    """None if the file stands alone, or if the file that describes its set is not there."""
    if not is_tiff(source):
        return None
    tiff = TiffReader(source, source.place)
    with tiff.guarded():
        header = micromanager.header_of(tiff)
        has_folder = _has_folder(source.place)
        if micromanager.is_ndtiff(header) and has_folder:
            found = micromanager.ndtiff_set(source.place.folder)
            if found and name_of(source.place) in (member.name for member in found.members):
                return found
        has_own_labels = micromanager.is_ndtiff(header) or len(micromanager.index_map(header))
        return _micromanager_set(source, header) if has_own_labels and has_folder else _ome_set(source)


def set_at(place: Place) -> FileSet | None:
    """As `set_of`, for a file that is yet to be opened. Opening it will say if it is damaged."""
    with contextlib.suppress(Unreadable):
        return set_of(Source.open(place))
    return None


def has_name_of_a_member(place: Place) -> bool:
    name = place.basename
    return ".ome." in name.lower() or bool(
        micromanager.SET_NAME.fullmatch(name) or micromanager.has_image_names([place])
    )


def name_of(place: Place) -> str:
    return unquote(place.basename) if listing.is_web(place) else place.basename


def places_of(names: Sequence[str], beside: Place) -> list[Place | None]:
    """The place of each of these files in the folder of another, or None if it is not there."""
    if not names or not _has_folder(beside):
        return [None] * len(names)
    if listed := _listed(beside):
        return [listed.get(name) for name in names]

    def asked_for(name: str) -> Place | None:
        if not name.strip(".") or set(name) & set("/\\:"):
            return None
        place = beside.folder / (quote(name) if listing.is_web(beside) else name)
        with contextlib.suppress(FileNotFoundError, PermissionError):
            ranges.stat(place)
            return place
        return None

    return list(map_in_order(asked_for, names, REQUESTS))


def in_recorded_order(places: Sequence[Place]) -> list[Place] | None:
    """The files in the order of their recording, if they are TIFFs whose metadata says that they are one."""
    if not is_tiff_name(places[0]):
        return None
    if micromanager.has_image_names(places):
        return series.natural_order(places, lambda place: place.name)
    numbers = _member_numbers(set_at(places[0]), places)
    return None if numbers is None else [places[at] for at in np.argsort(numbers).tolist()]


def further_members(places: Sequence[Place], plane: Plane | None) -> set[Place]:
    """Those of the files that are in the recording which an earlier one stands for."""
    by_folder: dict[Place, dict[str, Place]] = defaultdict(dict)
    for place in places:
        by_folder[place.folder][name_of(place)] = place
    further = set()
    for left in by_folder.values():
        while len(left) > 1:
            name = next(iter(left))
            try:
                file_set = set_at(left.pop(name))
            except (VideoError, *PERMANENT):  # opening it will say so
                continue
            members = file_set.members if file_set else []
            own = next((member for member in members if member.name == name), None)
            if file_set and own:
                taken = members if plane and "R" in plane else file_set.recording_of(own, plane)
                further |= {left.pop(member.name) for member in taken if member.name in left}
    return further


def labels_of_images(places: Sequence[Place], file_set: FileSet | None) -> Labels | None:
    """A row for each of these files, if each is one page of a set."""
    numbers = _member_numbers(file_set, places)
    if file_set and file_set.single_pages is not None and numbers is not None:
        return file_set.single_pages.take(np.array(numbers))
    return micromanager.of_separate_images(places) if micromanager.has_image_names(places) else None


def missing_members(file_set: FileSet, given: Sequence[Member], beside: Place) -> list[str]:
    """The names of the files that are not there, although they may have later or earlier frames of these."""
    own = {member.name for member in given}
    positions = frozenset().union(*(member.positions for member in given))
    wanted = [not member.positions or bool(member.positions & positions) for member in file_set.members]
    if (labels := file_set.single_pages) is not None:
        planes = list(
            zip(*(numbers.tolist() for axis, numbers in labels.axes.items() if axis != "T"), strict=True)
        )
        own_planes = {
            plane for plane, member in zip(planes, file_set.members, strict=True) if member.name in own
        }
        wanted = [plane in own_planes for plane in planes]
    names = [member.name for member in compress(file_set.members, wanted) if member.name not in own]
    return [name for name, place in zip(names, places_of(names, beside), strict=True) if not place]


def _member_numbers(file_set: FileSet | None, places: Sequence[Place]) -> list[int] | None:
    if file_set is None or len({place.url.removesuffix(place.basename) for place in places}) > 1:
        return None
    numbers = {member.name: number for number, member in enumerate(file_set.members)}
    names = [name_of(place) for place in places]
    return [numbers[name] for name in names] if numbers.keys() >= set(names) else None


def _has_folder(place: Place) -> bool:
    """A signature in a query is for one file alone."""
    return place.holder is None and not place.has_query


def _listed(beside: Place) -> dict[str, Place]:
    """The files in a folder. There are none if it cannot be listed, as on many web servers."""
    with contextlib.suppress(PermissionError):
        found = {entry.name: entry.place for entry in listing.files_in(beside.folder)}
        return found if name_of(beside) in found else {}
    return {}


def _ome_set(source: Source) -> FileSet | None:
    metadata_file, file_set = _ome_in(source)
    if not metadata_file:
        return file_set
    (place,) = places_of([metadata_file], source.place)
    return _ome_in(Source.open(place))[1] if place else None


@lru_cache(maxsize=2)  # a set is looked at when its files are found, and for each plane that is opened
def _ome_in(source: Source) -> tuple[str, FileSet | None]:
    """The file that a TIFF or a companion file leaves its set's XML to, or else that set."""
    if is_tiff(source):
        head = TiffReader(source, source.place).head
        if not is_ome(head):
            return "", None
        ome = Ome(head.description, head.samplesperpixel)
    else:
        ome = Ome(source.read(0, MOST_XML_BYTES), 1)
    return ome.metadata_file, ome.file_set() if ome.is_of_a_set and not ome.metadata_file else None


def _micromanager_set(source: Source, own_header: dict[str, Any]) -> FileSet | None:
    """The files whose names begin alike. They are often renamed, so the XML counts only without a listing."""
    place, own_name = source.place, name_of(source.place)
    named = micromanager.SET_NAME.fullmatch(own_name)
    if named is None:
        return None
    names = [name for name in _listed(place) if name.startswith(named[1]) and name.lower().endswith(".tif")]
    if not names and (of_ome := _ome_set(source)):
        names = [member.name for member in of_ome.members]
    if own_name not in names or len(names) == 1:
        return None
    names = series.natural_order(names, _stem)
    headers = map_in_order(_header_at, places_of(names, place), 1 if place.local else REQUESTS)
    own_positions, members = _positions_in(own_header), list[Member]()
    first_stems = "|".join(map(re.escape, (_stem(own_name), re.sub(r"_\d+$", "", _stem(own_name)))))
    for name, header in zip(names, headers, strict=True):
        if header is None and re.fullmatch(rf"{re.escape(_stem(own_name))}_\d+", _stem(name)):
            header = own_header  # it is unreadable, but follows on
        if not header or micromanager.acquisition_of(header) != micromanager.acquisition_of(own_header):
            continue
        positions = _positions_in(header)
        is_named_as_a_part = re.fullmatch(rf"({first_stems})(_\d+)?", _stem(name))
        is_a_copy = positions == own_positions and not is_named_as_a_part
        if not is_a_copy:
            members += _skipped_before(name, members, positions)
            members.append(Member(name, positions))
    return FileSet(members)


def _positions_in(header: dict[str, Any]) -> frozenset[int]:
    return frozenset(micromanager.index_map(header)[:, 3].tolist())


def _skipped_before(name: str, earlier: list[Member], positions: frozenset[int]) -> list[Member]:
    """The file that a name such as ``Pos0_2`` follows on, if that is not the last of the `earlier` ones."""
    parts = re.fullmatch(r"(.*)_([1-9]\d*)(\..*)", name)
    if parts is None:
        return []
    before = parts[1] + (f"_{int(parts[2]) - 1}" if int(parts[2]) > 1 else "") + parts[3]
    has_gap = earlier and earlier[-1].positions == positions and earlier[-1].name != before
    return [Member(before, positions)] if has_gap else []


def _stem(name: str) -> str:
    return name.rpartition(".")[0].removesuffix(".ome")


def _header_at(place: Place | None) -> dict[str, Any] | None:
    with contextlib.suppress(Unreadable):
        if place:
            with (tiff := TiffReader(Source.open(place), place)).guarded():
                return micromanager.header_of(tiff)
    return None
