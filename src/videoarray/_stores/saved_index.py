"""The index as a Zarr group. FORMATS.md describes it.

Writers take no lock: all of them write the same bytes for the same video, the group's metadata goes last,
and its digest exposes a mixture.
"""

import contextlib
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._io.source import Source
from videoarray._model.identity import Checksums, digest_of
from videoarray._model.index import ARRAY_NAMES, Header, Index, Ints
from videoarray._runtime.limits import limit
from videoarray._stores import user_cache, zarr_files
from videoarray._stores.zarr_files import Node

FORMAT_VERSION = 2
SCANNER_VERSION = 5  # raise it when a fix changes the index of any file, and see `_scanning/upgrade.py`
SAME_FRAMES_SINCE = 3  # later scanners find the same frames, and differ only in durations
SUFFIX = ".index.zarr"
TABLES = "tables"


@dataclass(frozen=True)
class Saved:
    """An index as it was saved."""

    index: Index
    checksums: Checksums  # none in format 1
    scanner_version: int
    is_own: bool  # of this very origin; if not, the file must first pass the checksums


def folder_node() -> Node:
    return zarr_files.group_node({"videoarray": {"kind": "indexes"}})


def sidecar(video: Place) -> Place:
    return video.edited(lambda path: path + SUFFIX)


def in_user_cache(source: Source, stream: int | None) -> Place:
    # A query is left out of a place's name, but may be all that tells two videos apart.
    key = digest_of(source.place.name, source.content.id) if source.place.has_query else source.place.name
    return _member(user_cache.folder() / "indexes", source, digest_of(key, stream))


def in_folder(folder: Place, source: Source, stream: int | None) -> list[Place]:
    """Its place for every copy of the file, and its place if another file looks alike, as in format 1."""
    shared = folder / (digest_of(source.size, source.content.ends, stream)[:16] + SUFFIX)
    return [shared, _member(folder, source, digest_of(source.content.id, stream))]


def _member(folder: Place, source: Source, digest: str) -> Place:
    digest = digest_of(digest, source.content.query) if source.content.query else digest
    return folder / (
        re.sub(r"[^\w.-]", "_", source.place.basename, flags=re.ASCII)[-60:] + f"-{digest[:16]}{SUFFIX}"
    )


def kind_at(place: Place) -> str:
    """``"nothing"``, an ``"index"`` or the remains of one, a ``"folder"``, or another Zarr ``"store"``."""
    names = set() if _recorded_kind(place) else set(files.children(place))
    if kind := _recorded_kind(place):  # asked again, since another process may have written it meanwhile
        return kind
    if not names:
        return "nothing"
    if names & {ARRAY_NAMES[0], TABLES} and names <= {*ARRAY_NAMES, TABLES, zarr_files.METADATA}:
        return "index"
    return "store" if names & {zarr_files.METADATA, ".zgroup", ".zarray"} else "folder"


def _recorded_kind(place: Place) -> str | None:
    return {"index": "index", "indexes": "folder"}.get(
        str(zarr_files.own_attributes(node_at(place)).get("kind"))
    )


def node_at(place: Place) -> Node | None:
    with contextlib.suppress(OSError, zarr_files.GarbledError):
        return zarr_files.read_node(place)
    return None


def load(place: Place, node: Node | None, source: Source, stream: int | None) -> Saved | None:
    """The index whose metadata is `node`, or None unless it is whole and may be of this file."""
    saved, content = zarr_files.own_attributes(node), source.content
    try:
        version, lengths = saved["scanner_version"], [saved["lengths"][name] for name in ARRAY_NAMES]
        if version not in range(1, SCANNER_VERSION + 1) or (saved["kind"], saved["stream"]) != (
            "index",
            stream,
        ):
            return None
        if not 0 <= min(lengths) <= max(lengths) <= limit("max-frames"):
            return None
        if saved["format_version"] == 1 and (saved["identity"], saved.get("query") or "") == (
            content.id,
            content.query,
        ):
            index = _of_format_1(place, saved)
            return (
                Saved(index, Checksums(), version, True)
                if index.digest_with(saved["header"]) == saved["digest"]
                else None
            )
        if saved["format_version"] != FORMAT_VERSION or saved["size"] != source.size:
            return None
        chunk = place / TABLES / zarr_files.chunk_name(0, 1, "/" if saved["separator"] == "/" else ".")
        tables = np.split(
            zarr_files.read_direct(chunk, [sum(lengths)], "i8", compressed=True), np.cumsum(lengths[:-1])
        )
        arrays: dict[str, Any] = dict(zip(ARRAY_NAMES, tables, strict=True))
        index = Index(Header(**saved["header"]), **arrays | {"times": arrays["times"].view(np.float64)})
        checksums = Checksums.from_plain(**saved["checksums"])
        if digest_of(index.digest_with(saved["header"]), checksums.content_hash) != saved["digest"]:
            return None
        return Saved(index, checksums, version, saved["origin"] == content.origin)
    except (OSError, ValueError, KeyError, TypeError, OverflowError):
        return None


def _of_format_1(place: Place, saved: Node) -> Index:
    arrays: dict[str, Any] = {
        name: zarr_files.read_direct(
            place / name / "c.0", [saved["lengths"][name]], "f8" if name == "times" else "i8", compressed=True
        )
        for name in ARRAY_NAMES
    }
    return Index(Header(**saved["header"]), **arrays)


def nodes(
    place: Place, source: Source, stream: int | None, index: Index, chunk_boundaries: Ints
) -> tuple[Node, Node]:
    """The metadata of the group and of its array."""
    lengths = {name: len(values) for name, values in index.arrays().items()}
    saved = {
        "kind": "index",
        "format_version": FORMAT_VERSION,
        "scanner_version": SCANNER_VERSION,
        "source": source.place.name,
        "size": source.size,
        "origin": source.content.origin,
        "checksums": source.checksums._asdict(),
        "stream": stream,
        "digest": digest_of(index.digest, source.checksums.content_hash),
        "lengths": lengths,
        "separator": (separator := zarr_files.separator_for(place)),
        "header": vars(index.header),
    }
    attributes = {
        "frame_count": len(index),
        "keyframes": index.keyframes.tolist(),
        "chunk_boundaries": np.asarray(chunk_boundaries).tolist(),
        "videoarray": saved,
    }
    return zarr_files.group_node(attributes), zarr_files.array_node(
        [sum(lengths.values())], "int64", ["row"], separator
    )


def save(place: Place, index: Index, group: Node, tables: Node) -> None:
    if (held := kind_at(place)) not in ("nothing", "index"):
        raise FileExistsError(f"{place} holds something other than an index")
    values = np.concatenate([array.view(np.int64) for array in index.arrays().values()])
    zarr_files.write_array(place / TABLES, tables, [values])
    zarr_files.write_node(place, group)
    for name in set(files.children(place)).intersection(ARRAY_NAMES) if held == "index" else ():
        files.remove(place / name)
