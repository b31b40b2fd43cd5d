"""Open a video's frame cache, and give it a copy of the index."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from videoarray._decoding.stream import Stream
from videoarray._io.image_files import ImageFiles
from videoarray._io.place import Place
from videoarray._model import identity
from videoarray._model.identity import Checksums
from videoarray._model.index import Floats, Index
from videoarray._model.options import Options, Pixels
from videoarray._runtime.log import LOG
from videoarray._scanning import reuse
from videoarray._scanning.upgrade import was_misread, was_shown_wrongly
from videoarray._stores import saved_index, zarr_files
from videoarray._stores.frame_cache import CHECKSUMS, FORMAT_VERSION, INDEXES, FrameCache
from videoarray._stores.saved_index import Saved
from videoarray._stores.zarr_files import Node


def open_cache(
    streams: Sequence[Stream],
    checksummed: Callable[[], Sequence[Stream]],
    options: Options,
    shape: tuple[int, ...],
    dtype: str,
    times: Floats,
) -> FrameCache:
    """A store of format 1 goes on under its own rule, which needs no checksums."""
    contents = [s.source.content for s in streams]
    indexes = [s.index for s in streams]
    number = options.stream
    first, video = streams[0].source.place, identity.version_of(contents)
    given = (
        None
        if isinstance(options.frame_cache, bool | None)
        else first.beside(options.frame_cache, options.storage_options)
    )
    plain_id = identity.frames_id(video, indexes, options.pixels)
    misread = any(was_misread(index, options.pixels) for index in indexes)
    old_id = identity.digest_of(plain_id, "read rightly") if misread else plain_id
    cache, version = FrameCache(
        given, old_id, first.name, shape, dtype, identity.query_id(contents)
    ).as_found()
    if version != 1 or shape[0] != sum(map(len, indexes)):
        streams = checksummed()
        id = _frames_id([s.source.checksums for s in streams], indexes, shape, options.pixels)
        if any(was_shown_wrongly(index.header, options.pixels) for index in indexes):
            id = identity.digest_of(id, "read rightly")
        cache = replace(cache, id=id, query=None, version=FORMAT_VERSION)
    folder = cache.place / INDEXES
    indexed = [stream for stream in streams if not isinstance(stream.source, ImageFiles)]
    is_whole = cache.version == 1 or all(s.source.checksums.is_whole for s in streams)

    def listed() -> Node:
        members = {} if is_whole else {CHECKSUMS.removeprefix(f"{INDEXES}/"): cache.checksums_node()}
        for stream in indexed:
            name = saved_index.in_folder(folder, stream.source, number)[0].basename
            members[name], members[f"{name}/{saved_index.TABLES}"] = reuse.nodes_of(folder, stream, number)
        return members

    def former_ids() -> set[str]:
        """What an earlier release called these frames, by today's indexes and by those in its cache."""
        if cache.version > 1:
            return _former_ids_of_images(cache, streams, options) if indexes[0].header.is_of_images else set()
        earlier = [(_saved(folder, stream, number) or stream).index for stream in streams]
        return {plain_id, identity.frames_id(video, earlier, options.pixels)}

    LOG.debug("%s: its frame cache is %s", first, cache.place)
    if cache.create(times, listed, former_ids):
        with contextlib.suppress(OSError):  # frames will meet the same failure, and warn
            if not is_whole and not saved_index.node_at(cache.place / CHECKSUMS):
                zarr_files.write_node(cache.place / CHECKSUMS, cache.checksums_node())
            for stream in indexed:
                if not _saved(folder, stream, number):
                    reuse.save(reuse.member_of(folder, stream.source, number), stream, number)
    return cache


def _frames_id(
    checksums: Sequence[Checksums], indexes: Sequence[Index], shape: tuple[int, ...], pixels: Pixels
) -> str:
    content_hash = identity.digest_of(*(own.content_hash for own in checksums), shape)
    return identity.frames_id(content_hash, indexes, pixels)


def _former_ids_of_images(cache: FrameCache, streams: Sequence[Stream], options: Options) -> set[str]:
    """The id that 0.3.0 gave what it made of these files: perhaps fewer frames, or all planes as one."""
    if isinstance(streams[0].source, ImageFiles):
        earlier = [(streams[0].source.checksums, streams[0].index)]
    else:
        found = filter(None, (_saved(cache.place / INDEXES, stream, options.stream) for stream in streams))
        earlier = [(saved.checksums, saved.index) for saved in found if not saved.index.header.stack]
    shape = cache.stored_shape()
    if not earlier or shape[:1] != (sum(len(index) for _, index in earlier),):
        return set()
    checksums, indexes = zip(*earlier, strict=True)
    return {_frames_id(checksums, indexes, shape, options.pixels)}


def _saved(folder: Place, stream: Stream, number: int | None) -> Saved | None:
    for place in saved_index.in_folder(folder, stream.source, number):
        saved = saved_index.load(place, saved_index.node_at(place), stream.source, number)
        if saved and (saved.is_own or saved.checksums == stream.source.checksums):
            return saved
    return None
