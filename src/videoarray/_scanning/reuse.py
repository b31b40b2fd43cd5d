"""Find a file's saved index, or scan the file and save one."""

import contextlib
import warnings

from videoarray._io.place import Place
from videoarray._io.source import Source
from videoarray._model.index import Index
from videoarray._model.options import Options
from videoarray._planning.chunks import chunk_boundaries
from videoarray._scanning.scan import scan
from videoarray._scanning.upgrade import upgraded
from videoarray._stores import frame_cache, saved_index, zarr_files


def index_for(source: Source, options: Options, several: bool) -> Index:
    """The file's index, loaded or scanned. With `several`, other files share the place in ``index=``."""
    stream = options.stream
    if options.index is False:
        return scan(source, stream)
    if isinstance(options.index, str):
        home = place_in(source.place.beside(options.index, options.storage_options), source, stream, several)
        places = [home]
    else:
        home = saved_index.in_user_cache(source, stream)
        # A signature in a query is for the video alone. For a remote file, the nearer place is tried first.
        sidecar = [] if source.place.has_query else [saved_index.sidecar(source)]
        places = [*sidecar, home] if source.place.local else [home, *sidecar]
    if isinstance(options.frame_cache, str):
        store = source.place.beside(options.frame_cache, options.storage_options)
        places.append(saved_index.in_folder(store / frame_cache.INDEXES, source, stream))
    index: Index | None = None
    for place in places:
        if found := saved_index.load(place, source, stream):
            index, version = found
            is_current = version == saved_index.SCANNER_VERSION
            if not is_current and not (index := upgraded(source, index, version)):
                continue
            # An earlier version's index stays as it is, unless checking it costs requests.
            if (options.index is None or place == home) and (is_current or source.place.local):
                return index
            break
    index = index or scan(source, stream)
    if options.index is None and source.place.local and stream is None:
        with contextlib.suppress(OSError):
            if saved_index.holds(places[0]) == "index":  # a stale sidecar is replaced
                save(places[0], source, stream, index)
                return index
    try:
        save(home, source, stream, index)
    except OSError as error:
        if options.index:
            warnings.warn(f"cannot save the index: {error}. Reading goes on.", RuntimeWarning, stacklevel=1)
    return index


def place_in(given: Place, source: Source, stream: int | None, several: bool) -> Place:
    """`given` itself, or a place inside it where it is a folder or serves several files."""
    with contextlib.suppress(OSError):
        holds = saved_index.holds(given)
        if holds == "folder" or (several and holds == "nothing"):
            if holds == "nothing":
                zarr_files.write_node(given, saved_index.FOLDER_NODE)
            return saved_index.in_folder(given, source, stream)
    return given


def save(place: Place, source: Source, stream: int | None, index: Index) -> None:
    frame_bytes = 3 * index.header.height * index.header.width
    boundaries = chunk_boundaries(index.keyframes, len(index), frame_bytes, "auto")
    saved_index.save(place, source, stream, index, boundaries)
