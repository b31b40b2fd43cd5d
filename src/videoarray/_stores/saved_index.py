"""Save a file's index as a Zarr group, and load it again. FORMATS.md describes the group.

Writers take no lock: all of them write the same bytes for the same video, the group's metadata goes last,
and its digest exposes a mixture.
"""

import contextlib
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._io.source import Source
from videoarray._model.entries import JsonObject
from videoarray._model.identity import Checksums, digest_of
from videoarray._model.index import ARRAY_NAMES, Header, Index, Ints
from videoarray._runtime.limits import limit
from videoarray._stores import user_cache, zarr_files
from videoarray._stores.zarr_files import ArrayMetadata, GroupMetadata

FORMAT_VERSION = 2
SCANNER_VERSION = 5  # raise it when a fix changes the index of any file, and see `_scanning/upgrade.py`
SAME_FRAMES_SINCE = 3  # later scanners find the same frames, and differ only in durations
SUFFIX = ".index.zarr"
TABLES = "tables"


@dataclass(frozen=True)
class SavedIndex:
    """An index that was loaded, with what was saved about its file."""

    index: Index
    checksums: Checksums  # none in format 1
    scanner_version: int
    is_of_this_file: (
        bool  # it was made from this very file and no copy; if not, the file must pass the checksums
    )


class IndexMetadata(NamedTuple):
    """The Zarr metadata of a saved index: of its group, and of the one array in that."""

    group: GroupMetadata
    tables: ArrayMetadata


@dataclass(frozen=True)
class _IndexRecord:
    """The attribute ``videoarray`` of a saved index."""

    scanner_version: int
    source: str  # the name of the file
    size_bytes: int
    origin: str  # `Content.origin` of the file
    checksums: Checksums
    stream: int | None
    digest: str  # of the header, the tables and the checksums
    lengths: dict[str, int]  # of the tables, in the order in which they lie end to end
    separator: str
    header: JsonObject  # the fields of `Header` as they were saved, which the digest covers

    @classmethod
    def from_json(cls, record: JsonObject) -> Self:
        return cls(
            scanner_version=record["scanner_version"],
            source=record.get("source", ""),
            size_bytes=record["size"],
            origin=record["origin"],
            checksums=Checksums.from_plain(**record["checksums"]),
            stream=record["stream"],
            digest=record["digest"],
            lengths={name: record["lengths"][name] for name in ARRAY_NAMES},
            separator="/" if record["separator"] == "/" else ".",
            header=record["header"],
        )

    def to_json(self) -> JsonObject:
        return {
            "kind": "index",
            "format_version": FORMAT_VERSION,
            "scanner_version": self.scanner_version,
            "source": self.source,
            "size": self.size_bytes,
            "origin": self.origin,
            "checksums": self.checksums._asdict(),
            "stream": self.stream,
            "digest": self.digest,
            "lengths": self.lengths,
            "separator": self.separator,
            "header": self.header,
        }

    def load(self, place: Place, source: Source) -> SavedIndex | None:
        """Read the tables. None if the file has another size, or if the digest does not match."""
        if self.size_bytes != source.size:
            return None
        lengths = list(self.lengths.values())
        chunk = place / TABLES / zarr_files.chunk_name(0, 1, self.separator)
        values = zarr_files.read_direct(chunk, [sum(lengths)], "i8", compressed=True)
        tables: dict[str, Any] = dict(
            zip(ARRAY_NAMES, np.split(values, np.cumsum(lengths[:-1])), strict=True)
        )
        tables["times"] = tables["times"].view(np.float64)
        index = Index(Header(**self.header), **tables)
        if digest_of(index.digest_with(self.header), self.checksums.content_hash) != self.digest:
            return None
        return SavedIndex(
            index, self.checksums, self.scanner_version, is_of_this_file=self.origin == source.content.origin
        )


@dataclass(frozen=True)
class _Format1IndexRecord:
    """That attribute in format 1, which has an array for each table, and no checksums to know a copy by."""

    scanner_version: int
    identity: str  # `Content.id` of the file
    query: str
    stream: int | None
    digest: str  # of the header and the tables
    lengths: dict[str, int]
    header: JsonObject

    @classmethod
    def from_json(cls, record: JsonObject) -> Self:
        return cls(
            scanner_version=record["scanner_version"],
            identity=record["identity"],
            query=record.get("query") or "",
            stream=record["stream"],
            digest=record["digest"],
            lengths={name: record["lengths"][name] for name in ARRAY_NAMES},
            header=record["header"],
        )

    def load(self, place: Place, source: Source) -> SavedIndex | None:
        """Read the tables. None if they are of another file, or if the digest does not match."""
        if self.identity != source.content.id or self.query != source.content.query:
            return None
        tables: dict[str, Any] = {}
        for name, length in self.lengths.items():
            dtype = "f8" if name == "times" else "i8"
            tables[name] = zarr_files.read_direct(place / name / "c.0", [length], dtype, compressed=True)
        index = Index(Header(**self.header), **tables)
        if index.digest_with(self.header) != self.digest:
            return None
        return SavedIndex(index, Checksums(), self.scanner_version, is_of_this_file=True)


def _parsed_record(metadata: GroupMetadata | None) -> _IndexRecord | _Format1IndexRecord | None:
    """The record in a group's metadata. None unless that is an index, in a format that this release reads."""
    if metadata is None or not is_index(metadata):
        return None
    record = metadata.record
    if record["format_version"] == FORMAT_VERSION:
        return _IndexRecord.from_json(record)
    if record["format_version"] == 1:
        return _Format1IndexRecord.from_json(record)
    return None


def is_index(metadata: GroupMetadata | None) -> bool:
    """True if a group's metadata says that it is a saved index."""
    return _recorded_kind(metadata) == "index"


def _recorded_kind(metadata: GroupMetadata | None) -> str | None:
    """``"index"`` or ``"folder"``, if a group's metadata says that it is an index or a folder of them."""
    kind = metadata.record.get("kind") if metadata else None
    if kind == "index":
        return "index"
    return "folder" if kind == "indexes" else None


def folder_metadata() -> GroupMetadata:
    """The metadata of a group that holds the indexes of several files."""
    return GroupMetadata.new({"videoarray": {"kind": "indexes"}})


def sidecar(video: Place) -> Place:
    """Where the index of a video lies if it is saved beside it."""
    return video.edited(lambda path: path + SUFFIX)


def in_user_cache(source: Source, stream: int | None) -> Place:
    """Where the index of a file lies in the user's cache folder."""
    key = source.place.name
    if source.place.has_query:  # it is left out of the name, but may be all that tells two videos apart
        key = digest_of(key, source.content.id)
    return _named_after_file(user_cache.folder() / "indexes", source, digest_of(key, stream))


def in_folder(folder: Place, source: Source, stream: int | None) -> tuple[Place, Place]:
    """The two places where the index of a file may lie in a folder of indexes.

    The first is the same for every copy of the file. The second is for this file alone: it serves if another
    file looks alike, and is the one that format 1 used.
    """
    digest_of_copies = digest_of(source.size, source.content.ends, stream)
    for_copies = folder / (digest_of_copies[:16] + SUFFIX)
    return for_copies, _named_after_file(folder, source, digest_of(source.content.id, stream))


def _named_after_file(folder: Place, source: Source, digest: str) -> Place:
    """The place ``<file name>-<digest>.index.zarr`` in a folder. A URL's query goes into the digest."""
    if source.content.query:
        digest = digest_of(digest, source.content.query)
    safe_name = re.sub(r"[^\w.-]", "_", source.place.basename, flags=re.ASCII)
    return folder / f"{safe_name[-60:]}-{digest[:16]}{SUFFIX}"


def kind_at(place: Place) -> str:
    """What lies at a place.

    It is ``"nothing"``, an ``"index"`` or the remains of one, a ``"folder"``, or another Zarr ``"store"``.
    """
    names = set() if _recorded_kind(metadata_at(place)) else set(files.children(place))
    # Read again, since another process may have written it meanwhile.
    kind = _recorded_kind(metadata_at(place))
    if kind:
        return kind
    if not names:
        return "nothing"
    has_tables = TABLES in names or ARRAY_NAMES[0] in names
    if has_tables and names <= {*ARRAY_NAMES, TABLES, zarr_files.METADATA}:
        return "index"
    return "store" if names & {zarr_files.METADATA, ".zgroup", ".zarray"} else "folder"


def metadata_at(place: Place) -> GroupMetadata | None:
    """The metadata of the group at a place, or None if it is absent, garbled or cannot be read."""
    with contextlib.suppress(OSError, zarr_files.GarbledError):
        return GroupMetadata.read(place)
    return None


def load(
    place: Place, metadata: GroupMetadata | None, source: Source, stream: int | None
) -> SavedIndex | None:
    """Load the index at `place`, given its `metadata`. None unless it is whole and may be this file's."""
    try:
        record = _parsed_record(metadata)
        if record is None or record.stream != stream:
            return None
        if record.scanner_version not in range(1, SCANNER_VERSION + 1):
            return None
        lengths = record.lengths.values()
        if not 0 <= min(lengths) <= max(lengths) <= limit("max-frames"):
            return None
        return record.load(place, source)
    except (OSError, ValueError, KeyError, TypeError, OverflowError):
        return None


def metadata_for(
    place: Place, source: Source, stream: int | None, index: Index, chunk_boundaries: Ints
) -> IndexMetadata:
    """The metadata with which the index of a file is to be saved at `place`."""
    record = _IndexRecord(
        scanner_version=SCANNER_VERSION,
        source=source.place.name,
        size_bytes=source.size,
        origin=source.content.origin,
        checksums=source.checksums,
        stream=stream,
        digest=digest_of(index.digest, source.checksums.content_hash),
        lengths={name: len(values) for name, values in index.arrays().items()},
        separator=zarr_files.separator_for(place),
        header=vars(index.header),
    )
    attributes = {  # the first three are only for other programs
        "frame_count": len(index),
        "keyframes": index.keyframes.tolist(),
        "chunk_boundaries": np.asarray(chunk_boundaries).tolist(),
        "videoarray": record.to_json(),
    }
    tables = ArrayMetadata.new([sum(record.lengths.values())], "int64", ["row"], record.separator)
    return IndexMetadata(GroupMetadata.new(attributes), tables)


def save(place: Place, index: Index, metadata: IndexMetadata) -> None:
    """Write an index at a place that is empty or holds an index. Anything else is a FileExistsError."""
    kind = kind_at(place)
    if kind not in ("nothing", "index"):
        raise FileExistsError(f"{place} holds something other than an index")
    values = np.concatenate([array.view(np.int64) for array in index.arrays().values()])
    zarr_files.write_array(place / TABLES, metadata.tables, [values])
    metadata.group.write(place)
    if kind == "index":
        arrays_of_format_1 = set(files.children(place)).intersection(ARRAY_NAMES)
        for name in arrays_of_format_1:
            files.remove(place / name)
