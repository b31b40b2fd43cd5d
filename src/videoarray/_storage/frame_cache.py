"""Decoded frames in a Zarr array, one chunk a frame. docs/formats.md describes it.

A chunk's file appears whole or not at all, and only for a good frame. Its presence is the only record that
the frame is cached, so concurrent and killed writers have no bookkeeping to get wrong.
"""

import contextlib
import json
import os
import re
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._storage import files, saved_index, user_cache, zarr_files
from videoarray._storage.place import Place
from videoarray._values.errors import VideoError
from videoarray._values.text import printable

FORMAT_VERSION = 1
DIMENSIONS = ("time", "y", "x", "channel")
INDEXES = "index"


@dataclass(frozen=True)
class FrameCache:
    """The cache of one video with one set of options. It holds no handle and pickles small."""

    given: Place | None  # None: the cache folder of whoever reads, on whatever machine
    key: str
    source: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def place(self) -> Place:
        return self.given or user_cache.folder() / "frames" / f"{self.key}.zarr"

    def create(self, times: NDArray[np.float64]) -> bool:
        """Claim the store and complete its metadata; False, after a warning, if it cannot be written.

        A store that holds something else is a VideoError.
        """
        try:
            self._claim()
            for name, node in self._members().items():
                if name != "time" and not _has_node(self.place / name):
                    zarr_files.write_node(self.place / name, node)
            if not self._holds_times(times):
                zarr_files.write_array(self.place / "time", times, ["time"])
        except OSError as error:
            self._warn(error)
            return False
        return True

    def ready(self) -> bool:
        """Whether the store is still this video's. A worker that sees none makes its own."""
        try:
            self._claim()
        except OSError as error:
            self._warn(error)
            return False
        return True

    def get(self, frame: int) -> NDArray[Any] | None:
        frames = self.place / "frames"
        try:
            chunk = zarr_files.read_chunk(frames, frame, (1, *self.shape[1:]), self.dtype, compress=False)
        except (zarr_files.GarbledError, OSError):
            return None
        if self.given is None:
            with contextlib.suppress(OSError):  # the quota goes by the time of the last use
                os.utime((frames / zarr_files.chunk_name(frame, len(self.shape))).url)
        pixels: NDArray[Any] = chunk[0]
        return pixels

    def put(self, frame: int, pixels: NDArray[Any]) -> bool:
        """False, after a warning, if the store cannot be written."""
        try:
            self._claim()  # during a long pass, the store may be deleted and go to another video
            if self.given or user_cache.QUOTA.admit(pixels.nbytes + 4):
                zarr_files.write_chunk(self.place / "frames", frame, pixels[None], compress=False)
        except OSError as error:
            self._warn(error)
            return False
        return True

    def cached_frames(self) -> set[int]:
        names = files.children(self.place / "frames")
        return {int(found[1]) for name in names if (found := re.fullmatch(r"c\.(\d+)(\.0)+", name))}

    def _claim(self) -> None:
        claim = {"kind": "frames", "format_version": FORMAT_VERSION, "key": self.key, "source": self.source}
        if not (found := self._owner()):
            if self.given is None or not files.children(self.place):
                # The claim is text, since netCDF has no nested attributes and xarray passes it on.
                root = zarr_files.group_node({"videoarray": json.dumps(claim)}, self._members())
                zarr_files.write_node(self.place, root, replace=self.given is None)
            found = self._owner()
        if any(found.get(key) != claim[key] for key in ("kind", "format_version", "key")):
            what = "something other than a frame cache, or a garbled one"
            if found.get("kind") == "frames":
                what = f"frames of another video, version or options ({printable(found.get('source'))})"
            raise VideoError(
                f"{self.place} holds {what}. It was left untouched: delete it, or give another store."
            )

    def _owner(self) -> dict[str, Any]:
        with contextlib.suppress(zarr_files.GarbledError):
            found = zarr_files.own_attributes(zarr_files.read_node(self.place))
            return found if self.given or found.get("key") == self.key else {}
        return {}

    def _members(self) -> dict[str, Any]:
        dimensions = DIMENSIONS[: len(self.shape)]
        return {
            "frames": zarr_files.array_node(
                self.shape, self.dtype, dimensions, rows_per_chunk=1, compress=False
            ),
            "time": zarr_files.array_node(self.shape[:1], "f8", ["time"]),
            INDEXES: saved_index.FOLDER_NODE,
        }

    def _holds_times(self, times: NDArray[np.float64]) -> bool:
        with contextlib.suppress(zarr_files.GarbledError):
            stored = zarr_files.read_chunk(self.place / "time", 0, times.shape, "f8")
            return _has_node(self.place / "time") and np.array_equal(stored, times)
        return False

    def _warn(self, error: OSError) -> None:
        message = f"{self.place}: cannot write the frame cache ({error.strerror or error}). Reading goes on."
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _has_node(place: Place) -> bool:
    with contextlib.suppress(zarr_files.GarbledError):
        return zarr_files.read_node(place) is not None
    return False
