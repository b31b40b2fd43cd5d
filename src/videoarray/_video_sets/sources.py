"""List the videos that the argument ``sources`` of `map_videos` and `Clips` names, and open each."""

import errno
import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from videoarray._array import VideoArray
from videoarray._expressions.nodes.arrays import UNNAMED
from videoarray._expressions.nodes.base import Expression, Read
from videoarray._expressions.nodes.operands import resolved
from videoarray._frame_source import expression_of, is_array_of_numbers
from videoarray._io import finding, listing, urls
from videoarray._io.place import Place
from videoarray._io.retries import PERMANENT
from videoarray._io.zarr_stores import can_be_sent
from videoarray._model.entries import VideoEntry
from videoarray._model.errors import VideoError
from videoarray._model.identity import digest_of
from videoarray._model.options import Options, check_options
from videoarray._model.spans import Span, key_suffix
from videoarray._model.wording import name_of
from videoarray._reading.opened_video import Video
from videoarray._reading.segments import find_segments
from videoarray._runtime.size_checks import check_frame_size
from videoarray._scanning.images import are_single_images
from videoarray._tiff import sets
from videoarray._video_sets.formats import DefaultFormat, format_to_match

BAD_FILE = (VideoError, ValueError, *PERMANENT)
BAD_NAME = (errno.ELOOP, errno.ENAMETOOLONG)
SIZE_OPTIONS = {"height", "width", "fit"}
PIXEL_OPTIONS = {*SIZE_OPTIONS, "format", "rotate"}
READING_OPTIONS = {"stream", "plane", "errors", "frame_cache", "recover"}


class ListedVideo(NamedTuple):
    """One video of a set, or a span of one, before it is read. Making it decodes nothing."""

    source_key: str  # what a store knows the whole video by
    name: str
    places: list[Place]  # none for an array that is not read from a video
    is_file: bool = False  # it is known by the path of its one file
    is_found: bool = True  # `places` are files, and no folders or globs
    options: Options | None = None  # if it does not take those of the set
    opened: VideoArray | Expression | None = None  # if the user passed it as an array
    span: Span | None = None
    row: int = 0  # its position in the table that gave the `span`

    @property
    def key(self) -> str:
        """What a store knows it by. Each span of a video has another."""
        return self.source_key + key_suffix(self._span_text)

    @property
    def _span_text(self) -> str:
        return self.span.text if self.span else ""

    def unopened_entry(self, error: str = "") -> VideoEntry:
        """What a job records of it until it is opened, or if it cannot be."""
        return VideoEntry(self.key, self.name, error, span=self._span_text)

    def has_default_format(self, options: Options) -> bool:
        """True if no format was asked for. A lazy array keeps the one that it has."""
        if isinstance(self.opened, Expression):
            return False
        options = self.options or options
        return options.pixels.format is None

    def open(self, options: Options) -> Expression:
        """All the frames of the video, whatever the span."""
        if isinstance(self.opened, Expression):
            return resolved(self.opened)
        if self.opened is not None:
            return expression_of(self.opened)
        return self._read_from_files(self.options or options)

    def in_format(self, frames: Expression, first: DefaultFormat, options: Options) -> Expression:
        """The `frames` that `open` gave in their default format, now in that of the set's `first` video."""
        format = format_to_match(first, DefaultFormat.of(frames))
        if format is None:
            return frames
        options = self.options or options
        return self._read_from_files(replace(options, pixels=replace(options.pixels, format=format)))

    def _read_from_files(self, options: Options) -> Expression:
        places = self.places if self.is_found else find_segments(self.places)
        return Read.of(Video(places, options, in_bulk=True))


def first_readable(
    video_at: Callable[[int], ListedVideo], count: int, options: Options
) -> tuple[int, Expression] | None:
    """The number and the frames of the first of `count` videos that can be read and was given no format."""
    for number in range(count):
        try:
            video = video_at(number)
            if video.has_default_format(options):
                return number, video.open(options)
        except Exception as error:
            if not is_bad_file(error):
                raise
    return None


def is_bad_file(error: Exception) -> bool:
    """True if the fault is one video's. Any other OSError is the network's or the disk's."""
    return isinstance(error, BAD_FILE) or getattr(error, "errno", None) in BAD_NAME


def checked_options(caller: str, options: dict[str, Any]) -> Options:
    """Check options of `VideoArray` that are to hold for many videos. `caller` is named in an error."""
    parameters = inspect.signature(VideoArray).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items() if name != "source"}
    allowed_names = defaults.keys() - {"timestamps"}
    unknown_names = options.keys() - allowed_names
    if unknown_names:
        raise TypeError(
            f"{caller} takes no option {unknown_names.pop()!r}. It takes those of VideoArray, but for "
            "timestamps: a video that has those is passed as a VideoArray."
        )
    checked = check_options(**defaults | options)
    if not isinstance(checked.frame_cache, bool | None):
        raise ValueError("a frame cache holds one video: pass frame_cache=True, which gives each its own")
    check_frame_size(caller, checked.pixels.height or 1, checked.pixels.width or 1, ValueError)
    if not can_be_sent(checked.index):  # such a Zarr Store cannot be sent to another process
        return replace(checked, index=None)
    return checked


def listed_videos(sources: Any, options: Options, passed_options: Collection[str]) -> list[ListedVideo]:
    """List the videos that `sources` names.

    A folder or a glob gives each of its files. Anything else, and each value of a mapping, is one video.
    `passed_options` names those of the `options` that the user passed. They hold for all videos, also for
    those that are open already.
    """
    if isinstance(sources, Mapping):
        videos = _named_videos(sources, options, passed_options)
    else:
        videos = _unnamed_videos(sources, options, passed_options)
    if not videos:
        raise FileNotFoundError("the list of videos is empty")
    return videos


def _named_videos(
    sources: Mapping[Any, Any], options: Options, passed_options: Collection[str]
) -> list[ListedVideo]:
    """One video for each value of a mapping, named by its key."""
    videos = []
    for key, source in sources.items():
        video = _one_video(source, options, passed_options)
        videos.append(video._replace(source_key=str(key), name=str(key)))
    if len({video.key for video in videos}) < len(videos):
        raise ValueError("the keys of sources must be distinct as text")
    return videos


def _unnamed_videos(sources: Any, options: Options, passed_options: Collection[str]) -> list[ListedVideo]:
    """The videos of one source or of several. A list within the list is one video made of several files."""
    is_single = _is_file_like(sources) or _is_array(sources) or not isinstance(sources, Iterable)
    sources = [sources] if is_single else list(sources)
    videos = []
    for position, source in enumerate(sources):
        if _is_array(source) or isinstance(source, list | tuple):
            videos.append(item_of_a_list(source, position, options, passed_options))
        else:
            videos += _videos_at(source, options, may_be_absent=len(sources) > 1)
    return _without_further_tiffs_of_a_set(videos, options)


def item_of_a_list(
    source: Any, position: int, options: Options, passed_options: Collection[str]
) -> ListedVideo:
    """List a source as one video. An array that is in no known file is known by its `position`."""
    video = _one_video(source, options, passed_options)
    if video.places or video.name != UNNAMED:
        return video
    name = f"{UNNAMED} {position}"
    return video._replace(source_key=name, name=name)


def file_or_recording(source: str | bytes, options: Options) -> ListedVideo:
    """List a path, a URL or bytes as one video. A folder or a glob is one recording.

    Only a star makes a glob. Downloads have brackets in their names, and a missing one must match no other.
    """
    (place,) = finding.given_places([source], options.storage_options)
    is_file = True
    if place.holder is None:
        has_video_extension = place.basename.lower().endswith(finding.VIDEO_EXTENSIONS)
        is_file = "*" not in place.name and not listing.is_folder(place, has_video_extension)
    return ListedVideo(_key_of(place), place.name, [place], is_file=is_file, is_found=is_file)


def _videos_at(source: Any, options: Options, may_be_absent: bool) -> list[ListedVideo]:
    """A video for each file that a path, a folder or a glob gives. Single images make one video a folder."""
    (pattern,) = finding.given_places([source], options.storage_options)
    files = finding.find_videos(pattern, may_be_absent=may_be_absent)
    if not are_single_images(files):
        return [ListedVideo(_key_of(file), file.name, [file], is_file=True) for file in files]
    folders = dict.fromkeys(file.folder for file in files)
    if len(folders) == 1:
        image_series = [pattern]
    else:
        image_series = [folder / pattern.basename.replace("**", "*") for folder in folders]
    return [ListedVideo(_key_of(series), series.name, [series], is_found=False) for series in image_series]


def _without_further_tiffs_of_a_set(videos: list[ListedVideo], options: Options) -> list[ListedVideo]:
    """Keep only the first of the TIFFs of one recording, since each of them would give all of it again."""
    files = [video.places[0] for video in videos if video.is_file]
    members = [file for file in files if sets.has_name_of_a_member(file)]
    members_opened_with_earlier = sets.members_opened_with_earlier(members, options.plane)
    return [
        video for video in videos if not (video.is_file and video.places[0] in members_opened_with_earlier)
    ]


def _is_array(source: Any) -> bool:
    """True for a `VideoArray` or any array of numbers. An array of paths is none."""
    return isinstance(source, VideoArray) or is_array_of_numbers(source)


def _is_file_like(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) or finding.is_content(source)


def _one_video(source: Any, options: Options, passed_options: Collection[str]) -> ListedVideo:
    """List a source as one video, even if it has several files or is an array.

    A `VideoArray` whose options differ from the `passed_options` will be opened again with those.
    """
    if not _is_array(source):
        places = finding.given_places(source, options.storage_options)
        return ListedVideo(_key_of(*places), _name_of(places), places, is_found=False)

    opened: VideoArray | Expression
    if isinstance(source, VideoArray):
        opened = source
        places = source._places
        video_options = source._options
    else:
        opened = expression_of(source)
        if opened.video_of_origin is None:
            return _one_array(opened, passed_options)
        places = opened.video_of_origin.places
        video_options = opened.video_of_origin.options
    video = ListedVideo(_key_of(*places), _name_of(places), places, options=video_options, opened=opened)

    changes = _changed_options(video_options, options, passed_options)
    if not changes:
        return video
    if isinstance(opened, Expression):
        raise ValueError(
            f"{video.name} is a lazy array that was opened with other options than those of this call. "
            "Pass them to imread instead."
        )
    return video._replace(options=replace(video_options, **changes), opened=None)


def _one_array(expression: Expression, passed_options: Collection[str]) -> ListedVideo:
    """List as one video an array that is not read from one. It is taken as it is."""
    name, _ = expression.origin.name
    pixel_options = sorted(PIXEL_OPTIONS.intersection(passed_options))
    if pixel_options:
        raise ValueError(
            f"{pixel_options[0]}= is for videos that are decoded, but one of the sources is an "
            "array. Leave it out, and pass it to the VideoArray of each file."
        )
    return ListedVideo(name, name, places=[], opened=expression)


def _changed_options(
    video_options: Options, set_options: Options, passed_options: Collection[str]
) -> dict[str, Any]:
    """The fields of an open video's options that the `passed_options` of its set change, with new values.

    A size is taken whole: a passed height or width replaces all of height, width and fit.
    """
    names = set(passed_options)
    if names & {"height", "width"}:
        names |= SIZE_OPTIONS
    new_values = {name: getattr(set_options, name) for name in names & READING_OPTIONS}
    pixel_options = {name: value for name, value in vars(set_options.pixels).items() if name in names}
    new_values["pixels"] = replace(video_options.pixels, **pixel_options)
    return {name: value for name, value in new_values.items() if value != getattr(video_options, name)}


def _name_of(places: Iterable[Place]) -> str:
    return name_of([place.name for place in places])


def _key_of(*places: Place) -> str:
    """What a store knows a video by: its name, and a hash of those parts of a URL's query that pick it."""
    chained_urls = [url for place in places if not place.local for url in place.url.split("::")]
    selectors = [selector for url in chained_urls for selector in urls.selectors(url)]
    if not selectors:
        return _name_of(places)
    return f"{_name_of(places)}?{digest_of(selectors)[:16]}"
