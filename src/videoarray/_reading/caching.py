"""Open a video's frame cache, and give it a copy of the index."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from videoarray._decoding.stream import Stream
from videoarray._io.image_files import ImageFiles
from videoarray._model import identity
from videoarray._model.identity import Checksums
from videoarray._model.index import Floats, Index
from videoarray._model.options import Options, Pixels
from videoarray._runtime.log import LOG
from videoarray._scanning import reuse
from videoarray._scanning.upgrade import was_misread, was_shown_wrongly
from videoarray._stores import saved_index
from videoarray._stores.frame_cache import CHECKSUMS, FORMAT_VERSION, INDEXES, FrameCache
from videoarray._stores.saved_index import SavedIndex
from videoarray._stores.zarr_files import Metadata

READ_RIGHTLY = "read rightly"  # hashed into the id of a video whose frames an earlier release got wrong


def open_cache(
    streams: Sequence[Stream],
    checksummed: Callable[[], Sequence[Stream]],
    options: Options,
    shape: tuple[int, ...],
    dtype: str,
    times: Floats,
) -> FrameCache:
    """Open or create the frame cache of a video, whose files are the `streams`.

    A cache knows its video by checksums, and `checksummed` gives the streams with those. It is not called for
    a store of format 1, which goes on under its own rule.
    """
    cache, stored_version = _format_1_cache(streams, options, shape, dtype).matched_to_store()
    has_all_frames = shape[0] == sum(len(stream.index) for stream in streams)
    if stored_version != 1 or not has_all_frames:
        streams = checksummed()
        cache = replace(
            cache, id=_current_id(streams, shape, options.pixels), query=None, version=FORMAT_VERSION
        )

    LOG.debug("%s: its frame cache is %s", streams[0].source.place, cache.place)
    index_members = partial(_index_members, cache, streams, options.stream)
    former_ids = partial(_former_ids, cache, streams, options)
    if cache.create(times, index_members, former_ids):
        with contextlib.suppress(OSError):  # frames will meet the same failure, and warn
            _complete_index_folder(cache, streams, options.stream)
    return cache


def _format_1_cache(
    streams: Sequence[Stream], options: Options, shape: tuple[int, ...], dtype: str
) -> FrameCache:
    """The video's cache as format 1 would know it: by the files' sizes, samples and modification times."""
    first_file = streams[0].source.place
    named_place = None
    if not isinstance(options.frame_cache, bool | None):
        named_place = first_file.beside(options.frame_cache, options.storage_options)
    indexes = [stream.index for stream in streams]
    cache_id = _format_1_id(streams, indexes, options.pixels)
    if any(was_misread(index, options.pixels) for index in indexes):
        cache_id = identity.digest_of(cache_id, READ_RIGHTLY)
    query = identity.query_id([stream.source.content for stream in streams])
    return FrameCache(named_place, cache_id, first_file.name, shape, dtype, query)


def _format_1_id(streams: Sequence[Stream], indexes: Sequence[Index], pixels: Pixels) -> str:
    version = identity.version_of([stream.source.content for stream in streams])
    return identity.frames_id(version, indexes, pixels)


def _current_id(streams: Sequence[Stream], shape: tuple[int, ...], pixels: Pixels) -> str:
    """The id of the video's cache in today's format. The `streams` must have their checksums."""
    checksums = [stream.source.checksums for stream in streams]
    indexes = [stream.index for stream in streams]
    cache_id = _id_from_checksums(checksums, indexes, shape, pixels)
    if any(was_shown_wrongly(index.header, pixels) for index in indexes):
        return identity.digest_of(cache_id, READ_RIGHTLY)
    return cache_id


def _id_from_checksums(
    checksums: Sequence[Checksums], indexes: Sequence[Index], shape: tuple[int, ...], pixels: Pixels
) -> str:
    content_hashes = [of_file.content_hash for of_file in checksums]
    return identity.frames_id(identity.digest_of(*content_hashes, shape), indexes, pixels)


def _former_ids(cache: FrameCache, streams: Sequence[Stream], options: Options) -> set[str]:
    """The ids under which an earlier release may have filled this cache with wrong frames of this video."""
    if cache.version > 1:
        is_of_images = streams[0].index.header.is_of_images
        return _former_ids_of_images(cache, streams, options) if is_of_images else set()
    todays_indexes = [stream.index for stream in streams]
    earlier_indexes = []
    for stream in streams:
        saved = _index_in_cache(cache, stream, options.stream)
        earlier_indexes.append(saved.index if saved else stream.index)
    return {_format_1_id(streams, indexes, options.pixels) for indexes in (todays_indexes, earlier_indexes)}


def _former_ids_of_images(cache: FrameCache, streams: Sequence[Stream], options: Options) -> set[str]:
    """The id that 0.3.0 gave what it made of these files: perhaps fewer frames, or all planes as one."""
    checksums = []
    indexes = []
    if isinstance(streams[0].source, ImageFiles):
        checksums.append(streams[0].source.checksums)
        indexes.append(streams[0].index)
    else:
        for stream in streams:
            saved = _index_in_cache(cache, stream, options.stream)
            if saved and not saved.index.header.stack:
                checksums.append(saved.checksums)
                indexes.append(saved.index)
    shape = cache.stored_shape()
    if not indexes or not shape or shape[0] != sum(map(len, indexes)):
        return set()
    return {_id_from_checksums(checksums, indexes, shape, options.pixels)}


def _index_members(
    cache: FrameCache, streams: Sequence[Stream], stream_number: int | None
) -> dict[str, Metadata]:
    """The metadata of all that the cache's folder of indexes will hold, by its path in that folder."""
    folder = cache.place / INDEXES
    members: dict[str, Metadata] = {}
    if _needs_gop_checksums(cache, streams):
        members[CHECKSUMS.removeprefix(f"{INDEXES}/")] = cache.checksums_metadata()
    for stream in _with_index_to_save(streams):
        place, _ = saved_index.in_folder(folder, stream.source, stream_number)
        metadata = reuse.index_metadata(folder, stream, stream_number)
        members[place.basename] = metadata.group
        members[f"{place.basename}/{saved_index.TABLES}"] = metadata.tables
    return members


def _complete_index_folder(cache: FrameCache, streams: Sequence[Stream], stream_number: int | None) -> None:
    """Write what the cache's folder of indexes still lacks."""
    if _needs_gop_checksums(cache, streams) and not saved_index.metadata_at(cache.place / CHECKSUMS):
        cache.checksums_metadata().write(cache.place / CHECKSUMS)
    for stream in _with_index_to_save(streams):
        if not _index_in_cache(cache, stream, stream_number):
            place = reuse.place_in_folder(cache.place / INDEXES, stream.source, stream_number)
            reuse.save(place, stream, stream_number)


def _needs_gop_checksums(cache: FrameCache, streams: Sequence[Stream]) -> bool:
    """True if the checksums of some file leave bytes out, so that each cached GOP must record its own."""
    return cache.version != 1 and not all(stream.source.checksums.is_whole for stream in streams)


def _with_index_to_save(streams: Sequence[Stream]) -> list[Stream]:
    """The streams but for series of image files, whose indexes are not saved."""
    return [stream for stream in streams if not isinstance(stream.source, ImageFiles)]


def _index_in_cache(cache: FrameCache, stream: Stream, stream_number: int | None) -> SavedIndex | None:
    """The index that the cache holds of this stream's file or of a copy of it, if any."""
    for place in saved_index.in_folder(cache.place / INDEXES, stream.source, stream_number):
        saved = saved_index.load(place, saved_index.metadata_at(place), stream.source, stream_number)
        if saved and (saved.is_of_this_file or saved.checksums == stream.source.checksums):
            return saved
    return None
