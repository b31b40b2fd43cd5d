"""Decoded frames in a Zarr array, one chunk a frame. FORMATS.md describes it.

A chunk's file appears whole or not at all, and only for a good frame. Its presence is the only record that
the frame is cached, so concurrent and killed writers have no bookkeeping to get wrong.

A store that the user names may be deleted and go to another video at any moment. So its claim is checked
after frames are read, and writes go through a `files.Fence`.
"""

import contextlib
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._model.errors import VideoError
from videoarray._model.identity import token_of
from videoarray._model.index import Floats
from videoarray._model.wording import printable
from videoarray._stores import saved_index, user_cache, zarr_files
from videoarray._stores.zarr_files import Node

FORMAT_VERSION = 2
DIMENSIONS = ("time", "y", "x", "channel")
INDEXES = "index"
CHECKSUMS = f"{INDEXES}/checksums"  # see Note [Copies]
STAGED = ".staged-"
REMOTE_FRAMES, REMOTE_BYTES = 16, 2**25  # read for each check of a remote store's claim


@dataclass(frozen=True)
class FrameCache:
    """The cache of one video with one set of options. It holds no handle and pickles small."""

    given: Place | None  # None: the cache folder of whoever reads, on whatever machine
    id: str  # `identity.frames_id`, which the store records as "key"
    source: str
    shape: tuple[int, ...]
    dtype: str
    query: str | None  # `identity.query_id`; None in format 2, and in a pickle that does not hold it
    version: int = 1
    separator: str = "."

    @classmethod
    def from_plain(cls, given: tuple[Any, ...] | None, *fields: Any) -> "FrameCache":
        return cls(Place(*given) if given else None, *fields)

    def plain(self) -> tuple[Any, ...]:
        return self.given and self.given.plain(), *list(vars(self).values())[1:]

    @property
    def token(self) -> str:
        return token_of(self.id, self.given and (self.given.url, self.given.options_token))

    @property
    def place(self) -> Place:
        name = f"{self.id}-{self.query}" if self.query else self.id
        return self.given or user_cache.folder() / "frames" / f"{name}.zarr"

    def as_found(self) -> tuple["FrameCache", object]:
        """This cache with the chunk keys that its store has or should get, and the format of that store."""
        separator, version = zarr_files.separator_for(self.place), None
        with contextlib.suppress(OSError, KeyError, TypeError, zarr_files.GarbledError):
            root = zarr_files.read_node(self.place) or {}
            version = zarr_files.own_attributes(root).get("format_version")
            separator = zarr_files.separator_of(root["consolidated_metadata"]["metadata"]["frames"])
        return replace(self, separator=separator), version

    def stored_shape(self) -> tuple[int, ...]:
        """That of the frames which the store holds now, whosever they are. It is empty if there are none."""
        with contextlib.suppress(KeyError, TypeError, zarr_files.GarbledError):
            return tuple((zarr_files.read_node(self.place / "frames") or {})["shape"])
        return ()

    def create(self, times: Floats, listed: Callable[[], Node], former_ids: Callable[[], set[str]]) -> bool:
        """Claim the store and complete its metadata; False, after a warning, if it cannot be written.

        A store that an earlier release filled wrongly for this video, under one of `former_ids`, is emptied.
        One that holds something else is a VideoError. `listed` gives the metadata of what `INDEXES` will
        hold.
        """
        try:
            found = self._owner()
            is_foreign = found and not self._is_own(found)
            if is_foreign and any(replace(self, id=id)._is_own(found) for id in former_ids()):
                message = f"{self.place}: an earlier release may have misread this video. It is filled again."
                warnings.warn(message, RuntimeWarning, stacklevel=1)
                files.remove(self.place / "frames")
                files.remove(self.place / INDEXES)
                zarr_files.write_node(self.place, self._root(listed()))
            self._claim(listed)
            members, put = self._members(), partial(files.put, fence=self._fence())
            for name in ("frames", INDEXES):
                if not _has_node(self.place / name):
                    zarr_files.write_node(self.place / name, members[name], put)
            if not self._has_times(times):
                zarr_files.write_array(self.place / "time", members["time"], [times], put)
        except OSError as error:
            self._warn(error)
            return False
        return True

    def get(self, frames: Iterable[int]) -> list[NDArray[Any]]:
        """The first of `frames` if it is cached, and from a remote store a few that follow it."""
        found: list[NDArray[Any]] = []
        for frame in frames:
            if (pixels := self._read(int(frame))) is None:
                break
            found.append(pixels)
            if self.place.local or len(found) >= min(REMOTE_FRAMES, REMOTE_BYTES // pixels.nbytes):
                break
        with contextlib.suppress(OSError):
            if not found or self.given is None or self._frames_are_own() or self._is_own(self._owner()):
                return found
        return []

    def _read(self, frame: int) -> NDArray[Any] | None:
        try:
            chunk = zarr_files.read_direct(
                self._chunk(frame), (1, *self.shape[1:]), self.dtype, compressed=False
            )
        except (zarr_files.GarbledError, OSError):
            return None
        if self.given is None:
            with contextlib.suppress(OSError):  # the quota goes by the time of the last use
                os.utime(self._chunk(frame).url)
        return chunk[0, ...]

    def put(self, frame: int, pixels: NDArray[Any]) -> bool:
        """Store a frame. False, after a warning, if the store cannot be written."""
        try:
            if self.given is None:
                self._claim()
            if self.given or user_cache.QUOTA.admit(pixels.nbytes + 4):
                try:
                    files.put(self._chunk(frame), *zarr_files.encode_direct(pixels), fence=self._fence())
                except FileNotFoundError:  # the store was deleted meanwhile
                    self._claim()
        except OSError as error:
            self._warn(error)
            return False
        return True

    def cached_frames(self) -> set[int]:
        names = files.tree(self.place / "frames")
        return {int(found[1]) for name in names if (found := re.fullmatch(r"c[./](\d+)([./]0)+", name))}

    def checksums_node(self) -> Node:
        return zarr_files.array_node(
            (self.shape[0], 4), "int64", ["frame", "field"], self.separator, 1, compress=False
        )

    def gop_record(self, keyframe: int, own: Callable[[], list[int]]) -> list[int] | None:
        """The origin and span of the GOP that was cached, or else `own`, now saved. None on failure."""
        place = self.place / CHECKSUMS / zarr_files.chunk_name(keyframe, 2, self.separator)
        for is_first_try in (True, False):
            with contextlib.suppress(zarr_files.GarbledError, OSError):
                return list(zarr_files.read_direct(place, [4], "int64", compressed=False).tolist())
            if is_first_try:
                record = own()
                try:
                    self._claim()
                    if files.create(place, b"".join(zarr_files.encode_direct(np.array(record, np.int64)))):
                        return record
                except OSError as error:
                    self._warn(error)
        return None

    def _chunk(self, frame: int) -> Place:
        return self.place / "frames" / zarr_files.chunk_name(frame, len(self.shape), self.separator)

    def _frames_are_own(self) -> bool:
        """True if the array of frames bears this claim. It is quicker to read than the root."""
        with contextlib.suppress(zarr_files.GarbledError):
            return self.version > 1 and self._is_own(
                zarr_files.own_attributes(zarr_files.read_node(self.place / "frames"))
            )
        return False

    def _fence(self) -> files.Fence | None:
        prefix = f"{STAGED}{self.id[:8]}{self.query or ''}-"
        return files.Fence(self.given, prefix, self._claim) if self.given else None

    def _claim(self, listed: Callable[[], Node] | None = None) -> None:
        if listed is None and self._frames_are_own():
            return
        if not (found := self._owner()):
            if self.given is None:
                user_cache.check_private()
            if self.given is None or not files.children(self.place):
                self._remove_staged()
                root = self._root(listed() if listed else {})
                zarr_files.write_node(self.place, root, files.create if self.given else files.put)
            found = self._owner()
        if not self._is_own(found):
            what = "something other than a frame cache, or a garbled one"
            if found.get("kind") == "frames":
                what = f"frames of another video, version or options ({printable(found.get('source'))})"
            remedy = "delete it, or give another store"
            if found.get("format_version") == 1:
                remedy += (
                    ". videoarray 0.1.0 made it, and knew a video by its modification time: if this is a "
                    "copy, give it the time of the original (touch -r) to keep the frames"
                )
            raise VideoError(f"{self.place} holds {what}. It was left untouched: {remedy}.")

    def _claim_attributes(self) -> Node:
        """The claim. It is text, since xarray passes it on to netCDF, which cannot nest."""
        claim = {"kind": "frames", "format_version": self.version, "key": self.id}
        return {"videoarray": json.dumps(claim | {"query": self.query, "source": self.source})}

    def _root(self, listed: Node) -> Node:
        return zarr_files.group_node(
            self._claim_attributes(), self._members() | {f"{INDEXES}/{k}": v for k, v in listed.items()}
        )

    def _is_own(self, claim: dict[str, Any]) -> bool:
        stamp = [claim.get(key) for key in ("kind", "format_version", "key")]
        same_query = self.query is None or claim.get("query") in (None, self.query)
        return stamp == ["frames", self.version, self.id] and same_query

    def _remove_staged(self) -> None:
        """Delete frames that another video staged here while its store was being deleted."""
        if fence := self._fence():
            for name in files.children(self.place, partial=True):
                if name.startswith(STAGED) and not name.startswith(fence.prefix):
                    files.remove(self.place / name)

    def _owner(self) -> dict[str, Any]:
        found: Node = {}
        with contextlib.suppress(zarr_files.GarbledError):
            found = zarr_files.own_attributes(zarr_files.read_node(self.place))
        return found if self.given or found.get("key") == self.id else {}

    def _members(self) -> dict[str, Any]:
        dimensions = DIMENSIONS[: len(self.shape)]
        frames = zarr_files.array_node(self.shape, self.dtype, dimensions, self.separator, 1, compress=False)
        time = zarr_files.array_node(self.shape[:1], "float64", ["time"], self.separator)
        return {
            "frames": frames | {"attributes": self._claim_attributes()},
            "time": time,
            INDEXES: saved_index.folder_node(),
        }

    def _has_times(self, times: Floats) -> bool:
        with contextlib.suppress(zarr_files.GarbledError):
            chunk = self.place / "time" / zarr_files.chunk_name(0, 1, self.separator)
            stored = zarr_files.read_direct(chunk, times.shape, "f8", compressed=True)
            return _has_node(self.place / "time") and np.array_equal(stored, times)
        return False

    def _warn(self, error: OSError) -> None:
        message = f"{self.place}: cannot write the frame cache ({error.strerror or error}). Reading goes on."
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _has_node(place: Place) -> bool:
    with contextlib.suppress(zarr_files.GarbledError):
        return zarr_files.read_node(place) is not None
    return False
