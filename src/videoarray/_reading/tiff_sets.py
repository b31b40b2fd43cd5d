"""From opened TIFFs to the streams of one plane, with the other files of their sets.

A set is the files that, by their metadata, hold one recording together. A user who gives one of them gets the
whole recording. One who gives several gets just those.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from videoarray._decoding.stream import Stream
from videoarray._io.place import Place
from videoarray._model.errors import VideoError
from videoarray._model.options import Options
from videoarray._model.wording import name_of, some_of
from videoarray._reading.opening_files import Segments, open_files
from videoarray._scanning import tiff_planes
from videoarray._scanning.tiff_planes import StackFile
from videoarray._tiff import sets
from videoarray._tiff.members import FileSet, Member
from videoarray._tiff.stack import Stack


class _Membership(NamedTuple):
    """The set that a file belongs to, and which member of it the file is."""

    file_set: FileSet
    member: Member


class _GivenFiles(NamedTuple):
    """The files of one set that the user gave."""

    first_number: int  # of the first of them, among all files that were given
    members: list[Member]


def open_plane(streams: Sequence[Stream], options: Options, in_bulk: bool) -> Segments:
    """The streams of the plane that the options choose, from TIFFs whose `streams` have all their pages.

    Each file is labelled and assigned to a recording, which takes the number of its first file.
    """
    name = name_of([stream.source.place for stream in streams])
    memberships = _find_memberships(streams)
    picked_by_set = _group_by_set(memberships)
    files: list[StackFile] = []
    losses: list[str] = []
    for number, (stream, membership) in enumerate(zip(streams, memberships, strict=True)):
        if membership is None:
            files.append(_label_lone_file(stream, number, previous=files[-1] if files else None))
            continue
        file_set = membership.file_set
        place = stream.source.place
        picked = picked_by_set[id(file_set)]
        if len(picked.members) > 1:  # the user has picked files of this set, so no others are added
            files.append(_label_member(stream, membership.member, recording=picked.first_number))
            if number == picked.first_number:
                losses += missing_files(file_set, picked.members, place)
            continue

        # This one file stands for its whole recording.
        members = _locate_recording(place, membership, options)
        losses += missing_files(file_set, list(members.values()), place)
        series = _open_as_series(name, members, file_set, options) if len(streams) == 1 else None
        if series is not None:
            return Segments([series], losses)
        opened = open_files(list(members), options, in_bulk, already_open=stream)
        files += [
            _label_member(part, members[part.source.place], recording=number) for part in opened.streams
        ]
        losses += opened.losses

    for file in files:
        losses += tiff_planes.left_out(file)
    return Segments(tiff_planes.plane_streams(name, files, options.plane), losses)


def only_plane_of(stream: Stream) -> Stream:
    """The video in a TIFF that is taken by itself, whatever set it is in. Raises if it has several planes."""
    file = _label_lone_file(stream, recording=0, previous=None)
    (plane,) = tiff_planes.plane_streams(str(stream.source.place), [file], None)
    return plane


def missing_files(file_set: FileSet, present: Sequence[Member], beside: Place) -> list[str]:
    """A sentence for the user if files of the same recording as those `present` are not in the folder."""
    names = sets.missing_members(file_set, present, beside)
    return [f"Left out files of its set that are not beside it: {some_of(names)}."] if names else []


def _find_memberships(streams: Sequence[Stream]) -> list[_Membership | None]:
    """For each file, its set and which member it is, or None.

    Each set is read once, from the first of its files. A file that was renamed is recognised by its UUID.
    """
    catalogue: dict[tuple[Place, str], _Membership] = {}  # by a folder, and a member's name or UUID

    def look_up(place: Place, uuid: str) -> _Membership | None:
        return catalogue.get((place.folder, uuid)) or catalogue.get((place.folder, sets.member_name(place)))

    def add_set_of(stream: Stream) -> None:
        file_set = sets.set_of(stream.source)
        if file_set is None:
            return
        folder = stream.source.place.folder
        for member in file_set.members:
            for key in filter(None, (member.name, member.uuid)):
                catalogue[folder, key] = _Membership(file_set, member)

    memberships: list[_Membership | None] = []
    for stream in streams:
        stack = Stack.from_index(stream.index)
        membership = None
        if stack.may_be_in_a_set:
            membership = look_up(stream.source.place, stack.uuid)
            if membership is None:
                add_set_of(stream)
                membership = look_up(stream.source.place, stack.uuid)
        memberships.append(membership)
    return memberships


def _group_by_set(memberships: Sequence[_Membership | None]) -> dict[int, _GivenFiles]:
    """The given files of each set, by the `id` of the set, which cannot be hashed."""
    groups: dict[int, _GivenFiles] = {}
    for number, membership in enumerate(memberships):
        if membership is not None:
            group = groups.setdefault(id(membership.file_set), _GivenFiles(number, []))
            group.members.append(membership.member)
    return groups


def _locate_recording(place: Place, membership: _Membership, options: Options) -> dict[Place, Member]:
    """Find the files that the one at `place` stands for, in order. Those that are absent are left out."""
    members = membership.file_set.recording_of(membership.member, options.plane)
    other_names = [member.name for member in members if member is not membership.member]
    other_places = iter(sets.places_of(other_names, place))
    present = {}
    for member in members:
        member_place = place if member is membership.member else next(other_places)
        if member_place is not None:
            present[member_place] = member
    if not present:
        names = some_of([member.name for member in members])
        raise VideoError(f"{place}: that plane is in other files, which are not beside it: {names}.")
    return present


def _open_as_series(
    name: str, members: dict[Place, Member], file_set: FileSet, options: Options
) -> Stream | None:
    """The files as one stream of images if each has one page, which saves indexing each. Otherwise None."""
    if len(members) <= 1:
        return None
    places = list(members)
    labels = sets.labels_of_images(places, file_set)
    if labels is None:
        return None
    return tiff_planes.plane_of_images(name, places, labels, options)


def _label_lone_file(stream: Stream, recording: int, previous: StackFile | None) -> StackFile:
    """Label a file that is in no set by its own metadata.

    It joins the recording of the `previous` file if its frames are numbered on and its clock does not go
    back.
    """
    stack = Stack.from_index(stream.index)
    labels = stack.labels
    if previous is not None:
        if previous.labels.may_end_in_a_volume:
            raise VideoError(
                f"{stream.source.place}: the file before it ends within a volume, and its pages have no "
                "numbers to show whether it goes on with that. Open the files before it apart."
            )
        if labels.follows_on and not labels.times[0] < previous.labels.times[-1]:  # either may be NaN
            recording = previous.recording
    return StackFile(stream, stack, labels, recording)


def _label_member(stream: Stream, member: Member, recording: int) -> StackFile:
    """Label a file as its set says.

    Its own metadata adds the axis of samples, and times if the set has none.
    """
    stack = Stack.from_index(stream.index)
    if stack.uuid and member.uuid and stack.uuid != member.uuid:
        raise VideoError(
            f"{stream.source.place}: by its UUID it is of another recording than the file of that name in "
            "its set. Move it away, or put the right file back."
        )
    if member.label_pages is None:
        return StackFile(stream, stack, stack.labels, recording)
    labels = member.label_pages(stack.directories, stream.index.packet_positions)
    if "S" in stack.labels.axes:
        labels = replace(labels, axes={**labels.axes, "S": stack.labels.axes["S"]})
    return StackFile(stream, stack, labels.with_times_of(stack.labels), recording)
