"""The videos that a call of `map_videos` names, and how each is opened."""

import errno
import inspect
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from videoarray._array import VideoArray
from videoarray._expressions.nodes import Expression, Read, resolved
from videoarray._frame_source import expression_of
from videoarray._io import finding, urls
from videoarray._io.place import Place
from videoarray._io.retries import PERMANENT
from videoarray._io.zarr_stores import travels
from videoarray._model.errors import VideoError
from videoarray._model.identity import digest_of
from videoarray._model.options import Options, check_options
from videoarray._model.wording import name_of
from videoarray._reading.opened_video import Video
from videoarray._reading.segments import find_segments
from videoarray._runtime.limits import limit
from videoarray._scanning.images import are_single_images
from videoarray._tiff import sets
from videoarray._video_sets.formats import DefaultFormat, format_to_match

BAD_FILE = (VideoError, ValueError, *PERMANENT)
BAD_NAME = (errno.ELOOP, errno.ENAMETOOLONG)


class Listed(NamedTuple):
    """One video of a job. Making it decodes nothing."""

    key: str  # what a store knows it by
    name: str
    places: list[Place]
    is_file: bool = False  # it is known by the path of its one file
    is_found: bool = True  # `places` are files, and no folders or globs
    options: Options | None = None  # if it has its own
    opened: VideoArray | Expression | None = None

    def has_default_format(self, options: Options) -> bool:
        """True if no format was asked for. A lazy array keeps the one that it has."""
        return not isinstance(self.opened, Expression) and (self.options or options).pixels.format is None

    def open(self, options: Options, first: DefaultFormat | None = None) -> Expression:
        """With no format of its own, it is read in that of the `first` video of its set."""
        if isinstance(self.opened, Expression):
            return resolved(self.opened)
        options = self.options or options
        places = self.places if self.is_found else find_segments(self.places)
        expression = (
            Read.of(Video(places, options, in_bulk=True))
            if self.opened is None
            else expression_of(self.opened)
        )
        if first and self.has_default_format(options):
            format = format_to_match(first, DefaultFormat.of(expression.origin.video))
            if format:
                options = replace(options, pixels=replace(options.pixels, format=format))
                return Read.of(Video(places, options, in_bulk=True))
        return expression


def first_readable(videos: Iterable[Listed], options: Options) -> tuple[int, Expression] | None:
    """The place and the frames of the first video that can be read, among those that were given no format."""
    for place, video in enumerate(videos):
        try:
            if video.has_default_format(options):
                return place, video.open(options)
        except Exception as error:
            if not is_bad_file(error):
                raise
    return None


def is_bad_file(error: Exception) -> bool:
    """True if the fault is one video's. Any other OSError is the network's or the disk's."""
    return isinstance(error, BAD_FILE) or getattr(error, "errno", None) in BAD_NAME


def checked_options(caller: str, options: dict[str, Any]) -> Options:
    """The options of `VideoArray`, for many videos at once."""
    defaults = {name: own.default for name, own in inspect.signature(VideoArray).parameters.items()}
    del defaults["source"]
    if unknown := options.keys() - (defaults.keys() - {"timestamps"}):
        raise TypeError(
            f"{caller} takes no option {unknown.pop()!r}. It takes those of VideoArray, but for timestamps: "
            "a video that has those is passed as a VideoArray."
        )
    checked = check_options(**defaults | options)
    if not isinstance(checked.frame_cache, bool | None):
        raise ValueError("a frame cache holds one video: pass frame_cache=True, which gives each its own")
    if (checked.pixels.height or 1) * (checked.pixels.width or 1) > limit("max-pixels"):
        raise ValueError("frames of that height and width are over the limit videoarray.max-pixels")
    return checked if travels(checked.index) else replace(checked, index=None)


def listed_videos(sources: Any, options: Options, given: Collection[str]) -> list[Listed]:
    """A folder or a glob gives each of its files. Anything else, and each value of a mapping, is one video.

    The `options` that were `given` hold for all, also for those that are open already.
    """
    if isinstance(sources, Mapping):
        named = ((str(name), _recording(item, options, given)) for name, item in sources.items())
        videos = [video._replace(key=name, name=name) for name, video in named]
        if len({video.key for video in videos}) < len(videos):
            raise ValueError("the keys of sources must be distinct as text")
    else:
        is_one = _is_file_like(sources) or _is_array(sources) or not isinstance(sources, Iterable)
        items, videos = [sources] if is_one else list(sources), []
        for item in items:
            if _is_array(item) or isinstance(item, list | tuple):
                videos.append(_recording(item, options, given))
            else:
                videos += _found(item, options, may_be_absent=len(items) > 1)
        videos = _one_for_each_set(videos, options)
    if not videos:
        raise FileNotFoundError("the list of videos is empty")
    return videos


def _found(item: Any, options: Options, may_be_absent: bool) -> list[Listed]:
    """Each file that a path, a folder or a glob gives is a video, but single images are one a folder."""
    (given,) = finding.given_places([item], options.storage_options)
    places = finding.find_videos(given, may_be_absent=may_be_absent)
    if not are_single_images(places):
        return [Listed(_key_of(place), place.name, [place], is_file=True) for place in places]
    folders = dict.fromkeys(place.folder for place in places)
    found = (
        [given] if len(folders) == 1 else [folder / given.basename.replace("**", "*") for folder in folders]
    )
    return [Listed(_key_of(place), place.name, [place], is_found=False) for place in found]


def _one_for_each_set(videos: list[Listed], options: Options) -> list[Listed]:
    """Without the TIFFs that an earlier one stands for, since each would give the whole recording again."""
    members = [
        video.places[0] for video in videos if video.is_file and sets.has_name_of_a_member(video.places[0])
    ]
    further = sets.further_members(members, options.plane)
    return [video for video in videos if not (video.is_file and video.places[0] in further)]


def check_names(videos: Iterable[Listed]) -> None:
    """Raise if two videos that may differ would be stored under one name."""
    first: dict[str, Listed] = {}
    for video in videos:
        other = first.setdefault(video.key, video)
        if not (other is video or (other.is_file and video.is_file)):
            raise ValueError(f"{video.name} is given twice. Pass a mapping, to give each a name of its own.")


def _is_array(item: Any) -> bool:
    return isinstance(item, VideoArray) or getattr(getattr(item, "dtype", None), "kind", "O") in "biufc"


def _is_file_like(item: Any) -> bool:
    return isinstance(item, str | os.PathLike) or finding.is_content(item)


def _recording(item: Any, options: Options, given: Collection[str]) -> Listed:
    if not _is_array(item):
        places = finding.given_places(item, options.storage_options)
        return Listed(_key_of(*places), _name_of(places), places, is_found=False)
    opened = item if isinstance(item, VideoArray) else expression_of(item)
    if isinstance(opened, VideoArray):
        places, own = opened._places, opened._options
    else:
        places, own = opened.origin.video.places, opened.origin.video.options
    video = Listed(_key_of(*places), _name_of(places), places, options=own, opened=opened)
    if not (changes := _changes(own, options, given)):
        return video
    if isinstance(opened, Expression):
        raise ValueError(
            f"{video.name} is a lazy array that was opened with other options than those of this call. "
            "Pass them to imread instead."
        )
    return video._replace(options=replace(own, **changes), opened=None)


def _changes(own: Options, call: Options, given: Collection[str]) -> dict[str, Any]:
    """What the options that were `given` to the call change in a video's `own`. A size is taken whole."""
    names = {*given, *(("height", "width", "fit") if {"height", "width"} & {*given} else ())}
    pixels = replace(
        own.pixels, **{name: value for name, value in vars(call.pixels).items() if name in names}
    )
    new = {
        name: getattr(call, name) for name in names & {"stream", "plane", "errors", "frame_cache", "recover"}
    }
    return {name: value for name, value in (new | {"pixels": pixels}).items() if value != getattr(own, name)}


def _name_of(places: Iterable[Place]) -> str:
    return name_of([place.name for place in places])


def _key_of(*places: Place) -> str:
    """A video's name, and what its URL's query adds to that."""
    links = [link for place in places if not place.local for link in place.url.split("::")]
    selectors = [pair for link in links for pair in urls.selectors(link)]
    return _name_of(places) + (f"?{digest_of(selectors)[:16]}" if selectors else "")
