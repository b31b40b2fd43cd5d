"""Find a file's saved index, or scan the file and save one."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from videoarray._decoding.stream import Stream
from videoarray._decoding.tiff import is_tiff
from videoarray._io.place import Place
from videoarray._io.source import SMALL_BYTES, Source
from videoarray._model.index import Index
from videoarray._model.options import Options
from videoarray._planning.chunks import chunk_boundaries
from videoarray._runtime.log import LOG
from videoarray._scanning import checksums
from videoarray._scanning.opening import fetch_mp4_start
from videoarray._scanning.scan import scan
from videoarray._scanning.upgrade import upgraded
from videoarray._stores import copies, frame_cache, saved_index, user_cache, zarr_files
from videoarray._stores.saved_index import Saved
from videoarray._stores.zarr_files import Node

FEW_PACKETS = 600  # a small file with no more is scanned in a few milliseconds


def open_stream(place: Place, options: Options, several: bool, first: int) -> Stream:
    """The file with its index, loaded or scanned. With `several`, other files share ``index=``."""
    return _Search(place, options, first).stream(several)


class _Search:
    """The places where one file's index may be, each asked at most once."""

    def __init__(self, place: Place, options: Options, first: int) -> None:
        self.options, self.node_at = options, cache(saved_index.node_at)
        # A signature in a query is for the video alone.
        has_sidecar = (
            options.index is None
            and place.holder is None
            and not (place.has_query or place.url.endswith("/"))
        )
        self.sidecar = saved_index.sidecar(place) if has_sidecar else None
        self.source = Source.open(place, lambda: self.sidecar and self.node_at(self.sidecar), first)

    def stream(self, several: bool) -> Stream:
        source, options = self.source, self.options
        if options.index is False or source.place.holder is not None:
            return _scanned(source, options.stream)
        given = (
            None
            if isinstance(options.index, bool | None)
            else source.place.beside(options.index, options.storage_options)
        )
        for place, saved in self._found(given):
            if saved.index.header.codec == "tiff" and is_tiff(source):  # 0.2.0 left TIFF to FFmpeg
                continue
            if saved.index.header.is_of_images and not saved.index.header.stack:  # it is not of all pages
                continue
            index: Index | None = saved.index
            is_current = saved.scanner_version == saved_index.SCANNER_VERSION
            if not (index := index if is_current else upgraded(source, saved.index, saved.scanner_version)):
                continue
            LOG.debug("%s: its index is %s", source.place, place)
            stream = Stream(replace(source, checksums=saved.checksums), index)
            if place == saved_index.in_user_cache(source, options.stream):
                with contextlib.suppress(OSError):  # the quota goes by the time of the last use
                    os.utime((place / zarr_files.METADATA).url)
            # An earlier version's index stays as it is, unless checking it costs requests.
            if (not given or place.url.startswith(given.url)) and (is_current or source.place.local):
                return stream
            break
        else:
            stream = _scanned(source, options.stream)
        try:
            self._keep(stream, given, several)
        except OSError as error:
            LOG.info("%s: cannot save its index: %s", source.place, error)
            if given:
                warnings.warn(
                    f"cannot save the index: {error}. Reading goes on.", RuntimeWarning, stacklevel=1
                )
        return stream

    def _found(self, given: Place | None) -> Iterator[tuple[Place, Saved]]:
        """Indexes of this very origin first, and then those that take a reading of the file."""
        doubtful = []
        for place in self._places(given):
            if saved := saved_index.load(place, self.node_at(place), self.source, self.options.stream):
                if saved.is_own:
                    yield place, saved
                # The checksums of a large TIFF leave out most of its directories.
                elif saved.checksums.spans and (
                    saved.checksums.is_whole or not saved.index.header.is_of_images
                ):
                    doubtful.append((place, saved))
        yield from (
            found for found in doubtful if copies.has_checksums(self.source, found[1].checksums.spans)
        )

    def _places(self, given: Place | None) -> Iterator[Place]:
        source, options = self.source, self.options
        if given:
            yield given
            if zarr_files.own_attributes(self.node_at(given)).get("kind") != "index":
                yield from saved_index.in_folder(given, source, options.stream)
        else:
            # A small remote file has been fetched whole, and is scanned sooner than its sidecar is asked for.
            sidecar = (
                [self.sidecar] if self.sidecar and (source.place.local or source.size > SMALL_BYTES) else []
            )
            cached = saved_index.in_user_cache(source, options.stream)
            yield from [*sidecar, cached] if source.place.local else [cached, *sidecar]
        if not isinstance(options.frame_cache, bool | None):
            store = source.place.beside(options.frame_cache, options.storage_options)
            yield from saved_index.in_folder(store / frame_cache.INDEXES, source, options.stream)

    def _keep(self, stream: Stream, given: Place | None, several: bool) -> None:
        source, index, number = stream.source, stream.index, self.options.stream
        if given:
            return save(place_in(given, source, number, several), stream, number)
        if (
            self.sidecar
            and source.place.local
            and number is None
            and saved_index.kind_at(self.sidecar) == "index"
        ):
            with contextlib.suppress(OSError):
                return save(self.sidecar, stream, number)  # it was stale
        is_quick = source.size <= SMALL_BYTES and len(index.packet_sizes) <= FEW_PACKETS
        if not index.header.is_of_images:
            is_quick = is_quick and index.header.method != "decoding" and not stream.needs_proof
        elif source.place.local and not several:  # the scan of a TIFF skips its pixels
            is_quick = len(index) <= FEW_PACKETS * (100 if index.header.method == "header" else 4)
        if is_quick:
            return None
        if user_cache.QUOTA.admit(2**13 + sum(array.nbytes for array in index.arrays().values()) // 2):
            save(saved_index.in_user_cache(source, number), stream, number)


def _scanned(source: Source, number: int | None) -> Stream:
    LOG.info("%s: scanning", source.place)
    if source.size > SMALL_BYTES:
        fetch_mp4_start(source)
    watched, whole = checksums.watched(source)
    index = scan(watched, number)
    return Stream(replace(source, checksums=checksums.checksums_of(source, index, whole)), index)


def with_checksums(stream: Stream) -> Stream:
    """An index of format 1 has none, so they are read now."""
    if stream.source.checksums.spans:
        return stream
    return Stream(
        replace(stream.source, checksums=checksums.checksums_of(stream.source, stream.index)), stream.index
    )


def place_in(given: Place, source: Source, stream: int | None, several: bool) -> Place:
    """`given` itself, or a place inside it where it is a folder or serves several files."""
    with contextlib.suppress(OSError):
        holds = saved_index.kind_at(given)
        if holds == "folder" or (several and holds == "nothing"):
            if holds == "nothing":
                zarr_files.write_node(given, saved_index.folder_node())
            return member_of(given, source, stream)
    return given


def member_of(folder: Place, source: Source, stream: int | None) -> Place:
    """The file's place in a folder of indexes, where that of another file is never replaced."""
    shared, own = saved_index.in_folder(folder, source, stream)
    other = saved_index.load(shared, saved_index.node_at(shared), source, stream)
    return own if other and other.checksums.spans and other.checksums != source.checksums else shared


def nodes_of(place: Place, stream: Stream, number: int | None) -> tuple[Node, Node]:
    index = stream.file_index
    boundaries = chunk_boundaries(
        index.keyframes, len(index), 3 * index.header.height * index.header.width, "auto"
    )
    return saved_index.nodes(place, stream.source, number, index, boundaries)


def save(place: Place, stream: Stream, number: int | None) -> None:
    saved_index.save(place, stream.file_index, *nodes_of(place, stream, number))
