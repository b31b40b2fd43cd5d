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
from videoarray._stores.saved_index import IndexMetadata, SavedIndex

FEW_PACKETS = 600  # a small file with no more is scanned in a few milliseconds
METADATA_BYTES = 2**13  # about what a saved index takes besides its tables


def open_stream(place: Place, options: Options, several: bool, first_bytes: int) -> Stream:
    """Open a file with its index, which is loaded if it was saved and scanned otherwise.

    With `several`, other files share ``index=``. Of a remote file, `first_bytes` are fetched at once.
    """
    return _IndexSearch(place, options, several, first_bytes).stream()


class _IndexSearch:
    """Looks for one file's index in all the places where it may be saved, and reads each at most once."""

    def __init__(self, place: Place, options: Options, several: bool, first_bytes: int) -> None:
        self._options = options
        self._several = several
        self._metadata_at = cache(saved_index.metadata_at)
        self._sidecar = saved_index.sidecar(place) if _may_have_sidecar(place, options) else None
        self._source = Source.open(place, self._fetch_sidecar, first_bytes)

    def _fetch_sidecar(self) -> None:
        """Read the sidecar's metadata early, while the end of a remote file is being fetched."""
        if self._sidecar:
            self._metadata_at(self._sidecar)

    def stream(self) -> Stream:
        """The file with its index. One that is new, or not yet where it belongs, is saved."""
        source, options = self._source, self._options
        if options.index is False or source.place.holder is not None:
            return _scanned(source, options.stream)
        named_place = None
        if not isinstance(options.index, bool | None):
            named_place = source.place.beside(options.index, options.storage_options)

        for place, saved in self._saved_indexes(named_place):
            index = _usable_index(source, saved)
            if not index:
                continue
            LOG.debug("%s: its index is %s", source.place, place)
            self._mark_as_used(place)
            stream = Stream(replace(source, checksums=saved.checksums), index)
            is_where_it_belongs = not named_place or place.url.startswith(named_place.url)
            # An earlier version's index stays as it is, unless checking it costs requests.
            may_stay = saved.scanner_version == saved_index.SCANNER_VERSION or source.place.local
            if not (is_where_it_belongs and may_stay):
                self._try_to_save(stream, named_place)
            return stream

        stream = _scanned(source, options.stream)
        self._try_to_save(stream, named_place)
        return stream

    def _saved_indexes(self, named_place: Place | None) -> Iterator[tuple[Place, SavedIndex]]:
        """The saved indexes that fit the file, each with its place.

        Those that were made from a copy come last, since the file must be read to verify their checksums.
        """
        of_copies = []
        for place in self._places(named_place):
            saved = saved_index.load(place, self._metadata_at(place), self._source, self._options.stream)
            if saved is None:
                continue
            if saved.is_of_this_file:
                yield place, saved
            elif _can_serve_a_copy(saved):
                of_copies.append((place, saved))
        for place, saved in of_copies:
            if copies.has_checksums(self._source, saved.checksums.spans):
                yield place, saved

    def _places(self, named_place: Place | None) -> Iterator[Place]:
        """Where the index may be, in the order in which to look. `named_place` is that of ``index=``."""
        source, options = self._source, self._options
        if named_place:
            yield named_place
            if not saved_index.is_index(self._metadata_at(named_place)):
                yield from saved_index.in_folder(named_place, source, options.stream)
        elif source.place.local:
            if self._sidecar:
                yield self._sidecar
            yield saved_index.in_user_cache(source, options.stream)
        else:
            yield saved_index.in_user_cache(source, options.stream)
            # A small remote file has been fetched whole, and is scanned sooner than its sidecar is asked for.
            if self._sidecar and source.size > SMALL_BYTES:
                yield self._sidecar
        if not isinstance(options.frame_cache, bool | None):
            store = source.place.beside(options.frame_cache, options.storage_options)
            yield from saved_index.in_folder(store / frame_cache.INDEXES, source, options.stream)

    def _mark_as_used(self, place: Place) -> None:
        """Touch an index in the user's cache folder, whose quota goes by the time of the last use."""
        if place == saved_index.in_user_cache(self._source, self._options.stream):
            with contextlib.suppress(OSError):
                os.utime((place / zarr_files.METADATA).url)

    def _try_to_save(self, stream: Stream, named_place: Place | None) -> None:
        """Save the index. A failure is a warning only if the user has named the place."""
        try:
            self._save(stream, named_place)
        except OSError as error:
            LOG.info("%s: cannot save its index: %s", self._source.place, error)
            if named_place:
                message = f"cannot save the index: {error}. Reading goes on."
                warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _save(self, stream: Stream, named_place: Place | None) -> None:
        """Save the index where the user says, or over a stale sidecar, or else in the user's cache folder."""
        source = stream.source
        stream_number = self._options.stream
        if named_place:
            save(place_in(named_place, source, stream_number, self._several), stream, stream_number)
            return
        may_replace_sidecar = source.place.local and stream_number is None
        if self._sidecar and may_replace_sidecar and _is_local_index(self._sidecar):
            with contextlib.suppress(OSError):
                save(self._sidecar, stream, stream_number)
                return
        if _is_quick_to_scan(stream, self._several):
            return
        table_bytes = sum(array.nbytes for array in stream.index.arrays().values())
        if user_cache.QUOTA.admit(METADATA_BYTES + table_bytes // 2):  # a guess at its size once compressed
            save(saved_index.in_user_cache(source, stream_number), stream, stream_number)


def _may_have_sidecar(place: Place, options: Options) -> bool:
    """True if an index is to be looked for beside the file. A signature in a query is for the video alone."""
    if options.index is not None or place.holder is not None:
        return False
    return not place.has_query and not place.url.endswith("/")


def _is_local_index(place: Place) -> bool:
    """True if an index, or the remains of one, lies at a local place. Nearly always nothing does."""
    return os.path.exists(place.url) and saved_index.kind_at(place) == "index"


def _can_serve_a_copy(saved: SavedIndex) -> bool:
    """True if the checksums vouch for an index. Those of a large TIFF leave out most of its directories."""
    if not saved.checksums.spans:
        return False
    return saved.checksums.is_whole or not saved.index.header.is_of_images


def _usable_index(source: Source, saved: SavedIndex) -> Index | None:
    """The saved index, upgraded if an earlier scanner made it. None if the file must be scanned again."""
    header = saved.index.header
    if header.codec == "tiff" and is_tiff(source):  # 0.2.0 left TIFF to FFmpeg
        return None
    if header.is_of_images and not header.stack:  # it is not of all pages
        return None
    if saved.scanner_version == saved_index.SCANNER_VERSION:
        return saved.index
    return upgraded(source, saved.index, saved.scanner_version)


def _is_quick_to_scan(stream: Stream, several: bool) -> bool:
    """True if scanning the file again takes so little time that its index is not worth saving."""
    source, index = stream.source, stream.index
    is_small = source.size <= SMALL_BYTES and len(index.packet_sizes) <= FEW_PACKETS
    if not index.header.is_of_images:
        return is_small and index.header.method != "decoding" and not stream.needs_proof
    if source.place.local and not several:  # the scan of a TIFF skips its pixels
        most_pages = FEW_PACKETS * (100 if index.header.method == "header" else 4)
        return len(index) <= most_pages
    return is_small


def _scanned(source: Source, stream_number: int | None) -> Stream:
    """Scan a file for its index. Its checksums are taken from the same reads where they can be."""
    LOG.info("%s: scanning", source.place)
    if source.size > SMALL_BYTES:
        fetch_mp4_start(source)
    watched_source, whole_file = checksums.checksummed_while_read(source)
    index = scan(watched_source, stream_number)
    file_checksums = checksums.checksums_of(source, index, whole_file)
    return Stream(replace(source, checksums=file_checksums), index)


def with_checksums(stream: Stream) -> Stream:
    """The stream with its file's checksums. An index of format 1 has none, so they are read now."""
    if stream.source.checksums.spans:
        return stream
    file_checksums = checksums.checksums_of(stream.source, stream.index)
    return Stream(replace(stream.source, checksums=file_checksums), stream.index)


def place_in(named_place: Place, source: Source, stream_number: int | None, several: bool) -> Place:
    """Where to save a file's index, for the place that the user has named.

    That is the place itself, unless it is a folder. An empty place for `several` files becomes one.
    """
    with contextlib.suppress(OSError):
        kind = saved_index.kind_at(named_place)
        if kind == "nothing" and several:
            saved_index.folder_metadata().write(named_place)
            kind = "folder"
        if kind == "folder":
            return place_in_folder(named_place, source, stream_number)
    return named_place


def place_in_folder(folder: Place, source: Source, stream_number: int | None) -> Place:
    """Where to save a file's index in a folder of indexes, so that another file's is never replaced."""
    for_copies, for_this_file = saved_index.in_folder(folder, source, stream_number)
    occupant = saved_index.load(for_copies, saved_index.metadata_at(for_copies), source, stream_number)
    is_another_files = occupant and occupant.checksums.spans and occupant.checksums != source.checksums
    return for_this_file if is_another_files else for_copies


def index_metadata(place: Place, stream: Stream, stream_number: int | None) -> IndexMetadata:
    """The Zarr metadata with which the index of a stream's whole file is saved at `place`."""
    index = stream.file_index
    rgb_frame_bytes = 3 * index.header.height * index.header.width
    boundaries = chunk_boundaries(index.keyframes, len(index), rgb_frame_bytes, "auto")
    return saved_index.metadata_for(place, stream.source, stream_number, index, boundaries)


def save(place: Place, stream: Stream, stream_number: int | None) -> None:
    saved_index.save(place, stream.file_index, index_metadata(place, stream, stream_number))
