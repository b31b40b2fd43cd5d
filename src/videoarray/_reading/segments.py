"""Open the files of a video as its streams: one for each video or TIFF, or one for a series of images."""

from collections.abc import Sequence

from videoarray._io.finding import is_tiff_name, segments_of
from videoarray._io.place import Place
from videoarray._model.errors import VideoError
from videoarray._model.options import Options
from videoarray._model.wording import name_of
from videoarray._reading import tiff_sets
from videoarray._reading.opening_files import Segments, open_files
from videoarray._scanning import tiff_planes
from videoarray._scanning.images import are_single_images, open_series
from videoarray._tiff import sets, single_pages


def find_segments(items: list[Place]) -> list[Place]:
    """The files of one recording, in order, from paths, folders and globs."""
    return segments_of(items, sets.in_recorded_order)


def open_segments(places: Sequence[Place], options: Options, in_bulk: bool) -> Segments:
    """Open the files of one video. Of TIFFs, only the pages of one plane become frames.

    With `in_bulk`, the video is one of many that share ``index=``, and will be read from its start.
    """
    images = _open_as_images(places, options)
    if images is not None:
        return images
    streams, losses = open_files(places, options, in_bulk)
    videos = [stream for stream in streams if not stream.index.header.stack]
    if not videos:
        plane = tiff_sets.open_plane(streams, options, in_bulk)
        return Segments(plane.streams, losses + plane.losses)
    _check_no_plane(videos[0].source.place, options)
    for number, stream in enumerate(streams):
        if stream.index.header.stack:  # a TIFF among videos
            streams[number] = tiff_sets.only_plane_of(stream)
    return Segments(streams, losses)


def _open_as_images(places: Sequence[Place], options: Options) -> Segments | None:
    """Open files of one frame each as one stream. None if each file must be opened and indexed by itself."""
    if not is_tiff_name(places[0]):
        return _open_unlabelled_images(places, options)
    if are_single_images(places):
        return _open_single_page_tiffs(places, options)
    return None


def _open_single_page_tiffs(places: Sequence[Place], options: Options) -> Segments | None:
    """As `_open_as_images`, for TIFFs. Their set, their names or their metadata may give planes and times."""
    file_set = sets.set_at(places[0])
    labels = sets.labels_of_images(places, file_set)
    if labels is None and file_set is not None:  # the set does not say where each file belongs, so each must
        return None
    if labels is None:
        labels = single_pages.labels_of(places)
    if labels is None:
        return _open_unlabelled_images(places, options)

    series = tiff_planes.plane_of_images(name_of(places), places, labels, options)
    if series is None:
        return None
    if file_set is None:
        return Segments([series], [])
    names = set(map(sets.member_name, places))
    members = [member for member in file_set.members if member.name in names]
    return Segments([series], tiff_sets.missing_files(file_set, members, places[0]))


def _open_unlabelled_images(places: Sequence[Place], options: Options) -> Segments | None:
    """As `_open_as_images`, for files that simply follow each other in time."""
    series = open_series(places, options)
    if series is None:
        return None
    _check_no_plane(places[0], options)
    return Segments([series], [])


def _check_no_plane(place: Place, options: Options) -> None:
    """Raise if the option ``plane`` was given for a file that has no planes to choose from."""
    if options.plane:
        raise VideoError(
            f"{place}: plane is for a TIFF whose metadata names other axes than time. Leave it out."
        )
