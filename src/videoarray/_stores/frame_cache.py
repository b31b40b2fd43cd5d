"""Cache decoded frames in a Zarr array, one chunk a frame. FORMATS.md describes the store.

A chunk's file appears whole or not at all, and only for a good frame. Its presence is the only record that
the frame is cached, so concurrent and killed writers have no bookkeeping to get wrong.

A store's *claim* says whose frames it holds. A store that the user names may be deleted and go to another
video at any moment. So its claim is checked after frames are read, and writes go through a `files.Fence`.
"""

import contextlib
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._model.entries import JsonObject
from videoarray._model.errors import VideoError
from videoarray._model.identity import token_of
from videoarray._model.index import Floats
from videoarray._model.wording import printable
from videoarray._stores import saved_index, user_cache, zarr_files
from videoarray._stores.zarr_files import ArrayMetadata, GroupMetadata, Metadata

FORMAT_VERSION = 2
DIMENSIONS = ("time", "y", "x", "channel")
INDEXES = "index"
CHECKSUMS = f"{INDEXES}/checksums"  # see Note [Copies]
STAGED = ".staged-"
# The most frames, and bytes, that are read from a remote store for each check of its claim.
REMOTE_FRAMES = 16
REMOTE_BYTES = 2**25

IndexMembers = Callable[[], Mapping[str, Metadata]]  # gives the metadata of all in `INDEXES`, by path


@dataclass(frozen=True)
class CacheClaim:
    """The attribute ``videoarray`` of a frame cache, which says whose frames it holds.

    One that was read may be of any other store, so each field may be None.
    """

    kind: str | None  # "frames" in a frame cache
    format_version: int | None
    key: str | None  # `FrameCache.id`
    query: str | None
    source: str | None

    @classmethod
    def read(cls, place: Place) -> Self | None:
        """The claim of the group or array at `place`, or None if it has none or is garbled."""
        try:
            return cls.from_metadata(Metadata.read(place))
        except zarr_files.GarbledError:
            return None

    @classmethod
    def from_metadata(cls, metadata: Metadata | None) -> Self | None:
        record = metadata.record if metadata else None
        if not record:
            return None
        return cls(
            kind=record.get("kind"),
            format_version=record.get("format_version"),
            key=record.get("key"),
            query=record.get("query"),
            source=record.get("source"),
        )

    def to_attributes(self) -> JsonObject:
        """Zarr attributes with the claim as text, as xarray passes them on to netCDF, which cannot nest."""
        record = {
            "kind": self.kind,
            "format_version": self.format_version,
            "key": self.key,
            "query": self.query,
            "source": self.source,
        }
        return {"videoarray": json.dumps(record)}


@dataclass(frozen=True)
class FrameCache:
    """The cache of one video with one set of options. It holds no handle and pickles small."""

    # The place that the user gave. None for the cache folder of whoever reads, on any machine.
    named_place: Place | None
    id: str  # `identity.frames_id`, which the store records as "key"
    source: str
    shape: tuple[int, ...]
    dtype: str
    query: str | None  # `identity.query_id`; None in format 2, and in a pickle that does not hold it
    version: int = 1
    separator: str = "."

    @classmethod
    def from_plain(cls, named_place: tuple[Any, ...] | None, *fields: Any) -> "FrameCache":
        return cls(Place(*named_place) if named_place else None, *fields)

    def plain(self) -> tuple[Any, ...]:
        """Its fields as built-in values, for a pickle. They are the arguments of `from_plain`."""
        named_place = self.named_place.plain() if self.named_place else None
        return (
            named_place,
            self.id,
            self.source,
            self.shape,
            self.dtype,
            self.query,
            self.version,
            self.separator,
        )

    @property
    def token(self) -> str:
        location = (self.named_place.url, self.named_place.options_token) if self.named_place else None
        return token_of(self.id, location)

    @property
    def place(self) -> Place:
        if self.named_place:
            return self.named_place
        name = f"{self.id}-{self.query}" if self.query else self.id
        return user_cache.folder() / "frames" / f"{name}.zarr"

    def matched_to_store(self) -> tuple["FrameCache", int | None]:
        """This cache with the separator that its store has or should get, and that store's format, if any."""
        separator = zarr_files.separator_for(self.place)
        stored_version = None
        with contextlib.suppress(OSError, KeyError, TypeError, zarr_files.GarbledError):
            root = GroupMetadata.read(self.place)
            claim = CacheClaim.from_metadata(root)
            if claim:
                stored_version = claim.format_version
            frames = root.member_array("frames") if root else None
            if frames:
                separator = frames.separator
        return replace(self, separator=separator), stored_version

    def stored_shape(self) -> tuple[int, ...]:
        """The shape of the frames that the store has now, of whatever video. Empty if it has none."""
        with contextlib.suppress(KeyError, TypeError, zarr_files.GarbledError):
            frames = ArrayMetadata.read(self.place / "frames")
            if frames:
                return frames.shape
        return ()

    def create(self, times: Floats, index_members: IndexMembers, former_ids: Callable[[], set[str]]) -> bool:
        """Claim the store and complete its metadata. False, after a warning, if it cannot be written.

        A store that an earlier release filled wrongly for this video, under one of `former_ids`, is emptied.
        One that holds something else is a VideoError.
        """
        try:
            self._empty_if_misread(index_members, former_ids)
            self._claim_store(index_members)
            members = self._members()
            put = partial(files.put, fence=self._fence())
            for name in ("frames", INDEXES):
                if not _has_metadata(self.place / name):
                    members[name].write(self.place / name, put)
            if not self._has_times(times):
                zarr_files.write_array(self.place / "time", self._times_metadata(), [times], put)
        except OSError as error:
            self._warn(error)
            return False
        return True

    def _empty_if_misread(self, index_members: IndexMembers, former_ids: Callable[[], set[str]]) -> None:
        """If the store is claimed under one of `former_ids`, warn, delete its frames and claim it anew."""
        claim = self._stored_claim()
        if claim is None or self._matches(claim):
            return
        if any(replace(self, id=former_id)._matches(claim) for former_id in former_ids()):
            message = f"{self.place}: an earlier release may have misread this video. It is filled again."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            files.remove(self.place / "frames")
            files.remove(self.place / INDEXES)
            self._root_metadata(index_members()).write(self.place)

    def get(self, frames: Iterable[int]) -> list[NDArray[Any]]:
        """The pixels of the first of `frames`, and from a remote store of a few that follow it.

        The list ends before the first frame that is not cached. It is empty if the store has meanwhile gone
        to another video.
        """
        cached: list[NDArray[Any]] = []
        for frame in frames:
            pixels = self._read(int(frame))
            if pixels is None:
                break
            cached.append(pixels)
            if self.place.local or len(cached) >= min(REMOTE_FRAMES, REMOTE_BYTES // pixels.nbytes):
                break
        if not cached or self.named_place is None:  # in the cache folder, a store is named by its id
            return cached
        with contextlib.suppress(OSError):
            if self._array_claim_matches() or self._matches(self._stored_claim()):
                return cached
        return []

    def _read(self, frame: int) -> NDArray[Any] | None:
        """The pixels of one frame, or None if its chunk is absent or damaged."""
        chunk_shape = (1, *self.shape[1:])
        try:
            chunk = zarr_files.read_direct(self._chunk(frame), chunk_shape, self.dtype, compressed=False)
        except (zarr_files.GarbledError, OSError):
            return None
        if self.named_place is None:
            with contextlib.suppress(OSError):  # the quota goes by the time of the last use
                os.utime(self._chunk(frame).url)
        return chunk[0, ...]

    def put(self, frame: int, pixels: NDArray[Any]) -> bool:
        """Store a frame, if the quota has room. False, after a warning, if the store cannot be written."""
        try:
            if self.named_place is None:
                self._claim_store()  # the cache folder may have been cleared
                if not user_cache.QUOTA.admit(pixels.nbytes + zarr_files.CHECKSUM_BYTES):
                    return True
            try:
                files.put(self._chunk(frame), *zarr_files.encode_direct(pixels), fence=self._fence())
            except FileNotFoundError:  # the store was deleted meanwhile
                self._claim_store()
        except OSError as error:
            self._warn(error)
            return False
        return True

    def cached_frames(self) -> set[int]:
        """The numbers of the frames that have a chunk."""
        matches = (re.fullmatch(r"c[./](\d+)([./]0)+", name) for name in files.tree(self.place / "frames"))
        return {int(match[1]) for match in matches if match}

    def checksums_metadata(self) -> ArrayMetadata:
        """The metadata of the array `CHECKSUMS`, which has a `gop_record` in the row of each keyframe."""
        shape = (self.shape[0], 4)
        return ArrayMetadata.new(
            shape, "int64", ["frame", "field"], self.separator, chunk_rows=1, compress=False
        )

    def gop_record(self, keyframe: int, make_record: Callable[[], list[int]]) -> list[int] | None:
        """What the cached frames of a GOP were decoded from: a file's origin, and a span with its checksum.

        If the store has no record of the GOP yet, one is made and saved. None if that fails.
        """
        place = self.place / CHECKSUMS / zarr_files.chunk_name(keyframe, 2, self.separator)
        saved_record = _read_gop_record(place)
        if saved_record is not None:
            return saved_record
        record = make_record()
        try:
            self._claim_store()
            if files.create(place, b"".join(zarr_files.encode_direct(np.array(record, np.int64)))):
                return record
        except OSError as error:
            self._warn(error)
        return _read_gop_record(place)  # another process may have saved one first

    def _chunk(self, frame: int) -> Place:
        return self.place / "frames" / zarr_files.chunk_name(frame, len(self.shape), self.separator)

    def _fence(self) -> files.Fence | None:
        """What makes a write to a named store check the claim, just before the file is moved into place."""
        if self.named_place is None:
            return None
        prefix = f"{STAGED}{self.id[:8]}{self.query or ''}-"
        return files.Fence(self.named_place, prefix, self._claim_store)

    def _claim_store(self, index_members: IndexMembers | None = None) -> None:
        """Make sure that the store is this cache's: claim it if it is empty, and raise if it is another's.

        Only `create` gives `index_members`. Without them, the quick look at the array's claim is enough.
        """
        if index_members is None and self._array_claim_matches():
            return
        claim = self._stored_claim()
        if claim is None:
            self._write_claim(index_members)
            claim = self._stored_claim()
        if not self._matches(claim):
            raise self._refusal(claim)

    def _write_claim(self, index_members: IndexMembers | None) -> None:
        """Write the root's metadata. A named store gets it only if it is empty and nobody else is first."""
        if self.named_place is None:
            user_cache.check_private()
        elif files.children(self.place):
            return
        self._remove_staged()
        root = self._root_metadata(index_members() if index_members else {})
        root.write(self.place, files.create if self.named_place else files.put)

    def _remove_staged(self) -> None:
        """Delete frames that another video staged here while its store was being deleted."""
        fence = self._fence()
        if fence is None:
            return
        for name in files.children(self.place, partial=True):
            if name.startswith(STAGED) and not name.startswith(fence.prefix):
                files.remove(self.place / name)

    def _refusal(self, claim: CacheClaim | None) -> VideoError:
        """The error for a store that has another claim, or none."""
        contents = "something other than a frame cache, or a garbled one"
        if claim and claim.kind == "frames":
            contents = f"frames of another video, version or options ({printable(claim.source)})"
        remedy = "delete it, or give another store"
        if claim and claim.format_version == 1:
            remedy += (
                ". videoarray 0.1.0 made it, and knew a video by its modification time: if this is a "
                "copy, give it the time of the original (touch -r) to keep the frames"
            )
        return VideoError(f"{self.place} holds {contents}. It was left untouched: {remedy}.")

    def _stored_claim(self) -> CacheClaim | None:
        """The claim in the store's root. In the cache folder, one with another key counts as none."""
        claim = CacheClaim.read(self.place)
        if claim and self.named_place is None and claim.key != self.id:
            return None
        return claim

    def _array_claim_matches(self) -> bool:
        """True if the array of frames has this cache's claim. That copy is quicker to read than the root."""
        return self.version > 1 and self._matches(CacheClaim.read(self.place / "frames"))

    def _matches(self, claim: CacheClaim | None) -> bool:
        """True if a claim is this cache's. The query counts only if both have one."""
        if claim is None or claim.kind != "frames":
            return False
        has_same_query = self.query is None or claim.query in (None, self.query)
        return claim.format_version == self.version and claim.key == self.id and has_same_query

    def _claim(self) -> CacheClaim:
        return CacheClaim("frames", self.version, self.id, self.query, self.source)

    def _root_metadata(self, index_members: Mapping[str, Metadata]) -> GroupMetadata:
        members = self._members() | {f"{INDEXES}/{path}": member for path, member in index_members.items()}
        return GroupMetadata.new(self._claim().to_attributes(), members)

    def _members(self) -> dict[str, Metadata]:
        """The metadata of the arrays and the group that lie in the root, by name."""
        dimensions = DIMENSIONS[: len(self.shape)]
        frames = ArrayMetadata.new(
            self.shape, self.dtype, dimensions, self.separator, chunk_rows=1, compress=False
        )
        return {
            "frames": frames.with_attributes(self._claim().to_attributes()),
            "time": self._times_metadata(),
            INDEXES: saved_index.folder_metadata(),
        }

    def _times_metadata(self) -> ArrayMetadata:
        return ArrayMetadata.new(self.shape[:1], "float64", ["time"], self.separator)

    def _has_times(self, times: Floats) -> bool:
        """True if the store's array ``time`` is whole and holds these times."""
        with contextlib.suppress(zarr_files.GarbledError):
            chunk = self.place / "time" / zarr_files.chunk_name(0, 1, self.separator)
            stored = zarr_files.read_direct(chunk, times.shape, "f8", compressed=True)
            return _has_metadata(self.place / "time") and np.array_equal(stored, times)
        return False

    def _warn(self, error: OSError) -> None:
        message = f"{self.place}: cannot write the frame cache ({error.strerror or error}). Reading goes on."
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _read_gop_record(place: Place) -> list[int] | None:
    with contextlib.suppress(zarr_files.GarbledError, OSError):
        return list(zarr_files.read_direct(place, [4], "int64", compressed=False).tolist())
    return None


def _has_metadata(place: Place) -> bool:
    with contextlib.suppress(zarr_files.GarbledError):
        return Metadata.read(place) is not None
    return False
