"""Which version of a video `map_videos` has opened, and whether it is the one whose rows a store has."""

import uuid
from dataclasses import replace

from videoarray._expressions.batching import Batching
from videoarray._expressions.fingerprints import fingerprint_of
from videoarray._expressions.nodes.base import Expression
from videoarray._io.finding import is_tiff_name
from videoarray._io.place import Place
from videoarray._io.remote import ranges
from videoarray._io.source import Source
from videoarray._jobs import array_checksums
from videoarray._jobs.plan import Unopened
from videoarray._model.entries import FileStamp, PacketChecksums, SavedRanges, VideoEntry, saved_prefix
from videoarray._model.identity import Identity, digest_of, frames_id
from videoarray._planning.selecting import Numbers
from videoarray._video_sets.sources import ListedVideo


def is_finished_and_untouched(listed: ListedVideo, entry: VideoEntry, saved: SavedRanges) -> bool:
    """True if all the rows of a video are saved, and its stamp shows that it need not be opened."""
    if saved_prefix(saved) != entry.row_count:
        return False
    if not listed.is_file or is_tiff_name(listed.places[0]):  # a TIFF may stand for a set of files
        return False
    return _has_stamp(listed.places[0], entry.stamp)


def _has_stamp(place: Place, stamp: FileStamp) -> bool:
    """True if the file has the size and version of then. A remote one is not fetched to find out."""
    if place.local or place.holder is not None:
        return Source.open(place).content.origin == stamp.origin
    if not stamp.version:
        return False
    _, size, version = ranges.stat(place)
    return size == stamp.size and version == stamp.version


def new_entry(
    listed: ListedVideo, expression: Expression, row_count: int, generation: int, *, saves: bool
) -> VideoEntry:
    """The entry of a video that was just opened, with the id that it gets unless the store knows it."""
    video = expression.video_of_origin
    content = _content_of(expression, may_read=saves)
    stamp = _stamp_of(listed, expression)
    return replace(
        listed.unopened_entry(),
        is_opened=True,
        id=digest_of(content, stamp.origin, listed.key, generation)[:20],
        content=content,
        row_count=row_count,
        cut_short=video is not None and video.cut_short,
        stamp=stamp,
        generation=generation,
    )


def _content_of(expression: Expression, *, may_read: bool) -> str:
    """A hash of a video's frames and times, and of what is done to them. See `fingerprint_of`."""
    video = expression.video_of_origin
    if video is None:
        return fingerprint_of(expression, may_read=may_read)
    operations = [] if expression.is_plain_video else [fingerprint_of(expression, may_read=may_read)]
    frames_hash = frames_id(video.content_hash, video.indexes, video.options.pixels)
    return digest_of(frames_hash, video.times.tobytes(), *operations)


def _stamp_of(listed: ListedVideo, expression: Expression) -> FileStamp:
    video = expression.video_of_origin
    if video is None or array_checksums.checksummed_arrays(expression):
        return FileStamp(-1, "", uuid.uuid4().hex)  # only reading shows that an array is the same
    if listed.is_file:
        file = video.contents[0]
        return FileStamp(file.size, file.version, file.origin)
    # Such a video is opened in each run, since its options may be others.
    return FileStamp(-1, "", digest_of([file.origin for file in video.contents]))


def with_saved_work(
    unopened: Unopened, entry: VideoEntry, expression: Expression, rows: Numbers, batching: Batching
) -> tuple[Expression, VideoEntry, SavedRanges]:
    """An opened video as the store knows it, with its saved rows. It has none if it is new or has changed."""
    saved = unopened.entry
    if saved is None:
        return expression, entry, ()
    if saved.content != entry.content:
        expression, entry = _as_hashed_earlier(saved, expression, entry)
    if saved.content != entry.content or saved.row_count != entry.row_count:
        return expression, entry, ()
    if not _passes_checksums(expression, rows, batching, unopened.checksums):
        return expression, entry, ()
    if array_checksums.checksummed_arrays(expression):  # so its own stamp is new in each run
        entry = replace(entry, stamp=saved.stamp)
    entry = replace(entry, id=saved.id, cut_short=saved.cut_short, first_format=saved.first_format)
    return expression, entry, unopened.saved


def _as_hashed_earlier(
    saved: VideoEntry, expression: Expression, entry: VideoEntry
) -> tuple[Expression, VideoEntry]:
    """The expression and its entry with all their lazy operands hashed, if the store knows the video so."""
    if not array_checksums.may_be_hashed_whole(expression):
        return expression, entry
    hashed_whole = array_checksums.without_checksums(expression)
    if _content_of(hashed_whole, may_read=True) != saved.content:
        return expression, entry
    return hashed_whole, replace(entry, content=saved.content, stamp=saved.stamp)


def _passes_checksums(
    expression: Expression, rows: Numbers, batching: Batching, checksums: PacketChecksums
) -> bool:
    """True if the packets and the arrays that the saved rows came from are as they were."""
    video = expression.video_of_origin
    if video is not None:
        of_packets = array_checksums.of_packets(checksums)
        if not video.matches(Identity(content_hash=video.content_hash, packet_checksums=of_packets)):
            return False
    return array_checksums.match(expression, rows, batching, checksums)
