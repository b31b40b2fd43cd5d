"""Open the files of a video as its streams. A file of a TIFF set stands for the whole recording."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from videoarray._decoding.stream import Stream
from videoarray._io.finding import is_tiff_name, segments_of
from videoarray._io.place import Place
from videoarray._io.source import SAMPLE_BYTES
from videoarray._model.errors import VideoError
from videoarray._model.options import Options
from videoarray._model.wording import name_of, some_of
from videoarray._reading import recovery
from videoarray._runtime.limits import cores
from videoarray._runtime.look_ahead import map_in_order
from videoarray._runtime.progress import scan_bar
from videoarray._scanning import reuse, tiff_planes
from videoarray._scanning.images import are_single_images, open_series
from videoarray._scanning.tiff_planes import StackFile
from videoarray._tiff import sets, single_pages
from videoarray._tiff.members import FileSet, Member
from videoarray._tiff.planes import Part
from videoarray._tiff.stack import Stack

OPENING_THREADS = 16
BULK_BYTES = 2**21  # so that a short remote clip takes one request


class Segments(NamedTuple):
    """The streams of a video, and a sentence for each thing that was left out."""

    streams: list[Stream]
    losses: list[str]


class _Membership(NamedTuple):
    """A file's place in its set."""

    file_set: FileSet
    member: Member


def find_segments(items: list[Place]) -> list[Place]:
    """The files of one recording, in order, from paths, folders and globs."""
    return segments_of(items, sets.in_recorded_order)


def open_segments(places: Sequence[Place], options: Options, in_bulk: bool) -> Segments:
    if images := _open_images(places, options):
        return images
    streams, losses = _open_files(places, options, in_bulk, {})
    if all(stream.index.header.stack for stream in streams):
        plane = _open_plane(streams, options, in_bulk)
        return Segments(plane.streams, losses + plane.losses)
    _refuse_plane(next(stream.source.place for stream in streams if not stream.index.header.stack), options)
    for at, stream in enumerate(streams):  # stacks among videos
        if stream.index.header.stack:
            (streams[at],) = tiff_planes.of_stacks(str(stream.source.place), [_alone(stream, 0)], None)
    return Segments(streams, losses)


def _open_images(places: Sequence[Place], options: Options) -> Segments | None:
    """None unless the files are one frame each."""
    if len(places) == 1 and is_tiff_name(places[0]):
        return None
    labels = file_set = None
    if is_tiff_name(places[0]) and are_single_images(places):
        file_set = sets.set_at(places[0])
        labels = sets.labels_of_images(places, file_set)
        if labels is None and file_set:  # each file must say where it belongs
            return None
        labels = labels or single_pages.labels_of(places)
    if labels is None:
        if series := open_series(places, options):
            _refuse_plane(places[0], options)
    else:
        series = tiff_planes.of_images(name_of(places), places, labels, options)
    if series is None or file_set is None:
        return Segments([series], []) if series else None
    names = set(map(sets.name_of, places))
    given = [member for member in file_set.members if member.name in names]
    return Segments([series], _missing(file_set, given, places[0]))


def _missing(file_set: FileSet, given: Sequence[Member], beside: Place) -> list[str]:
    names = sets.missing_members(file_set, given, beside)
    return [f"Left out files of its set that are not beside it: {some_of(names)}."] if names else []


def _refuse_plane(place: Place, options: Options) -> None:
    if options.plane:
        raise VideoError(
            f"{place}: plane is for a TIFF whose metadata names other axes than time. Leave it out."
        )


def _open_files(
    places: Sequence[Place], options: Options, in_bulk: bool, opened_before: Mapping[Place, Stream]
) -> Segments:
    def open_one(place: Place) -> Stream | VideoError:
        try:
            return opened_before.get(place) or reuse.open_stream(
                place, options, in_bulk or len(places) > 1, BULK_BYTES if in_bulk else SAMPLE_BYTES
            )
        except VideoError as error:
            return error

    opened = [open_one(places[0])]
    if len(places) > 1:
        threads = min(OPENING_THREADS, 2 * cores()) if places[0].local else OPENING_THREADS
        with scan_bar("Opening", len(places) - 1, "files") as bar:
            for stream in map_in_order(open_one, places[1:], threads):
                opened.append(stream)
                bar.update()
    return Segments(*recovery.readable(opened, options.recover))


def _open_plane(streams: Sequence[Stream], options: Options, in_bulk: bool) -> Segments:
    """A set of which just one file is given is taken whole."""
    name = name_of([stream.source.place for stream in streams])
    memberships = _memberships(streams)
    given: dict[int, list[Member]] = defaultdict(list)  # by the ids of their sets, as are the recordings
    for file_set, member in filter(None, memberships):
        given[id(file_set)].append(member)
    recordings: dict[int, int] = {}
    files: list[StackFile] = []
    losses: list[str] = []
    for at, (stream, membership) in enumerate(zip(streams, memberships, strict=True)):
        if membership is None:
            files.append(_alone(stream, at, after=files[-1].part if files else None))
        elif len(members := given[id(membership.file_set)]) > 1:
            recording = recordings.setdefault(id(membership.file_set), at)
            files.append(_in_set(stream, membership.member, recording))
            losses += _missing(membership.file_set, members, stream.source.place) if recording == at else []
        else:
            present = _recording_of(stream, membership, options)
            losses += _missing(membership.file_set, list(present.values()), stream.source.place)
            if len(streams) == 1 and (series := _single_pages(name, present, membership.file_set, options)):
                return Segments([series], losses)
            whole = _open_files(list(present), options, in_bulk, {stream.source.place: stream})
            files += [_in_set(one, present[one.source.place], at) for one in whole.streams]
            losses += whole.losses
    losses += [sentence for file in files for sentence in tiff_planes.left_out(file)]
    return Segments(tiff_planes.of_stacks(name, files, options.plane), losses)


def _memberships(streams: Sequence[Stream]) -> list[_Membership | None]:
    """Each set is read once, from the first of its files. A file that was renamed is known by its UUID."""
    known: dict[tuple[Place, str], _Membership] = {}
    found: list[_Membership | None] = []
    for stream in streams:
        stack, place = Stack.of(stream.index), stream.source.place
        if not stack.may_be_in_a_set:
            found.append(None)
            continue
        keys = [(place.folder, stack.uuid), (place.folder, sets.name_of(place))]
        if not any(key in known for key in keys) and (file_set := sets.set_of(stream.source)):
            for member in file_set.members:
                known |= {
                    (place.folder, key): _Membership(file_set, member)
                    for key in (member.name, member.uuid)
                    if key
                }
        found.append(next((known[key] for key in keys if key in known), None))
    return found


def _recording_of(stream: Stream, membership: _Membership, options: Options) -> dict[Place, Member]:
    """The files that one stands for, as far as they are there."""
    own = stream.source.place
    members = membership.file_set.recording_of(membership.member, options.plane)
    others = [member for member in members if member is not membership.member]
    found = iter(sets.places_of([member.name for member in others], own))
    places = [own if member is membership.member else next(found) for member in members]
    present = {place: member for place, member in zip(places, members, strict=True) if place}
    if not present:
        names = some_of([member.name for member in members])
        raise VideoError(f"{own}: that plane is in other files, which are not beside it: {names}.")
    return present


def _single_pages(
    name: str, present: dict[Place, Member], file_set: FileSet, options: Options
) -> Stream | None:
    labels = sets.labels_of_images(list(present), file_set) if len(present) > 1 else None
    return None if labels is None else tiff_planes.of_images(name, list(present), labels, options)


def _alone(stream: Stream, recording: int, after: Part | None = None) -> StackFile:
    """A file that is of no set. It is of the recording of the part that it comes `after`, if it says so."""
    stack = Stack.of(stream.index)
    labels = stack.labels
    if after and after.labels.may_end_in_a_volume:
        raise VideoError(
            f"{stream.source.place}: the file before it ends within a volume, and its pages have no "
            "numbers to show whether it goes on with that. Open the files before it apart."
        )
    if after and labels.follows_on and not labels.times[0] < after.labels.times[-1]:
        recording = after.recording
    return StackFile(stream, stack, Part(labels, recording))


def _in_set(stream: Stream, member: Member, recording: int) -> StackFile:
    stack = Stack.of(stream.index)
    if stack.uuid and member.uuid and stack.uuid != member.uuid:
        raise VideoError(
            f"{stream.source.place}: by its UUID it is of another recording than the file of that name in "
            "its set. Move it away, or put the right file back."
        )
    if member.labels is None:
        return StackFile(stream, stack, Part(stack.labels, recording))
    labels = member.labels(stack.directories, stream.index.packet_positions)
    samples = {axis: numbers for axis, numbers in stack.labels.axes.items() if axis == "S"}
    labels = replace(labels, axes={**labels.axes, **samples}).with_times_of(stack.labels)
    return StackFile(stream, stack, Part(labels, recording))
