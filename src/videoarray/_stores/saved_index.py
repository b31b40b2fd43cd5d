"""The index as a Zarr group. docs/formats.md describes it.

Writers take no lock: all of them write the same bytes for the same video, the group's metadata goes last,
and its digest exposes a mixture.
"""

import contextlib
import re
from typing import Any

import numpy as np

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._io.source import Source
from videoarray._model.identity import digest_of
from videoarray._model.index import ARRAY_NAMES, Header, Index, Ints
from videoarray._runtime.limits import limit
from videoarray._stores import user_cache, zarr_files

FORMAT_VERSION = 1
SCANNER_VERSION = 3  # raise it when a fix changes the index of any file, and see `_scanning/upgrade.py`
SUFFIX = ".index.zarr"
FOLDER_NODE = zarr_files.group_node({"videoarray": {"kind": "indexes"}})


def sidecar(source: Source) -> Place:
    return source.place.edited(lambda path: path + SUFFIX)


def in_user_cache(source: Source, stream: int | None) -> Place:
    # A query is left out of a place's name, but may be all that tells two videos apart.
    key = digest_of(source.place.name, source.content.id) if source.place.has_query else source.place.name
    return _member(user_cache.folder() / "indexes", source, digest_of(key, stream))


def in_folder(folder: Place, source: Source, stream: int | None) -> Place:
    return _member(folder, source, digest_of(source.content.id, stream))


def _member(folder: Place, source: Source, digest: str) -> Place:
    digest = digest_of(digest, source.content.query) if source.content.query else digest
    return folder / (
        re.sub(r"[^\w.-]", "_", source.place.basename, flags=re.ASCII)[-60:] + f"-{digest[:16]}{SUFFIX}"
    )


def holds(place: Place) -> str:
    """``"nothing"``, an ``"index"`` or the remains of one, a ``"folder"``, or another Zarr ``"store"``."""
    names = set() if _kind(place) else set(files.children(place))
    if kind := _kind(place):  # asked again, since another process may have written it meanwhile
        return kind
    if not names:
        return "nothing"
    if ARRAY_NAMES[0] in names and names <= {*ARRAY_NAMES, zarr_files.METADATA}:
        return "index"
    return "store" if names & {zarr_files.METADATA, ".zgroup", ".zarray"} else "folder"


def _kind(place: Place) -> str | None:
    with contextlib.suppress(zarr_files.GarbledError):
        kind = zarr_files.own_attributes(zarr_files.read_node(place)).get("kind")
        return {"index": "index", "indexes": "folder"}.get(str(kind))
    return None


def load(place: Place, source: Source, stream: int | None) -> tuple[Index, int] | None:
    """The saved index and the version of its scanner, or None unless it is whole and of this very file."""
    try:
        saved = zarr_files.own_attributes(zarr_files.read_node(place))
        if (version := saved["scanner_version"]) not in range(1, SCANNER_VERSION + 1):
            return None
        if any(saved.get(key) != value for key, value in _stamp(source, stream).items()):
            return None
        arrays: dict[str, Any] = {}
        for name in ARRAY_NAMES:
            if not 0 <= (length := saved["lengths"][name]) <= limit("max-frames"):
                return None
            arrays[name] = zarr_files.read_chunk(place / name, 0, [length], "f8" if name == "times" else "i8")
        index = Index(Header(**saved["header"]), **arrays)
        digest = index.digest if version == SCANNER_VERSION else index.digest_with(saved["header"])
        return (index, version) if digest == saved["digest"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def save(place: Place, source: Source, stream: int | None, index: Index, chunk_boundaries: Ints) -> None:
    if holds(place) not in ("nothing", "index"):
        raise FileExistsError(f"{place} holds something other than an index")
    for name, values in index.arrays().items():
        zarr_files.write_array(place / name, values, [f"{name}_row"])
    saved = {
        **_stamp(source, stream),
        "scanner_version": SCANNER_VERSION,
        "source": source.place.name,
        "digest": index.digest,
        "lengths": {name: len(values) for name, values in index.arrays().items()},
        "header": vars(index.header),
    }
    attributes = {
        "frame_count": len(index),
        "keyframes": index.keyframes.tolist(),
        "chunk_boundaries": np.asarray(chunk_boundaries).tolist(),
        "videoarray": saved,
    }
    zarr_files.write_node(place, zarr_files.group_node(attributes))


def _stamp(source: Source, stream: int | None) -> dict[str, Any]:
    return {
        "kind": "index",
        "format_version": FORMAT_VERSION,
        "identity": source.content.id,
        "query": source.content.query or None,
        "stream": stream,
    }
