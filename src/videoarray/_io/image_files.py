"""A series of image files as one source, in which a position is a file's number.

Only the files' sizes and versions are known at first. Work on them therefore records the checksums of the
files that it used, as it does for the packets of a large MP4: see Note [Copies].
"""

import os
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import google_crc32c
import numpy as np

from videoarray._io import listing
from videoarray._io.place import Place
from videoarray._io.remote import ranges
from videoarray._io.source import REQUESTS, SMALL_BYTES, Source
from videoarray._model.identity import Checksums, Content, Span, digest_of
from videoarray._model.lazy import cached_property
from videoarray._runtime.look_ahead import map_in_order

Stamp = tuple[int, str, int]  # a file's size, version and inode
UNKNOWN: Stamp = (0, "", 0)
FEW_FILES = 64  # up to so many are asked about one by one, since their folder may be huge


@dataclass(frozen=True)
class ImageFiles(Source):
    """The files from number `first` on. Its `place` is that of the series' first file."""

    files: Sequence[Place] = field(default=(), compare=False, repr=False)
    stamps: Sequence[Stamp] = field(default=(), compare=False, repr=False)
    first: int = 0

    @classmethod
    def listed(cls, files: Sequence[Place]) -> "ImageFiles":
        """Make the source from the files' sizes and versions, without reading any of them.

        A web server lists no versions, so its files count as a new copy each time.
        """
        stamps = _stamps(files)
        sizes = tuple([size for size, _, _ in stamps])
        versions = tuple([version for _, version, _ in stamps])
        inodes = tuple([inode for _, _, inode in stamps])
        content = Content(
            size=sum(sizes),
            version=digest_of([file.url for file in files], versions, inodes),
            samples=digest_of(sizes),
            inode=int(digest_of(inodes)[:15], 16),
        )
        if UNKNOWN in stamps:
            content = content._replace(size=0, version=uuid.uuid4().hex)
        return cls(files[0], content, files=files, stamps=stamps)

    def with_checksum_of(self, number: int) -> "ImageFiles":
        """This source with checksums, and so a content hash: of one file's bytes, and of the sizes of all."""
        span_of_sizes = (0, 0, int(self.content.samples[:8], 16))  # an empty span, which covers no file
        return replace(self, checksums=Checksums((span_of_sizes, self.span(number, number + 1))))

    def plain(self, start: int, stop: int) -> tuple[Any, ...]:
        """The `files`, `stamps` and `first` of the files from `start` to `stop`, for a pickle."""
        part = slice(start - self.first, stop - self.first)
        return [file.plain() for file in self.files[part]], self.stamps[part], start

    def source_of(self, number: int) -> Source:
        """One file as a source of bytes. It is opened only if the listing gave no version."""
        file = self.files[number - self.first]
        size, version, _ = self.stamps[number - self.first]
        if version:
            return Source(file, Content(size, version))
        return Source.open(file, first=SMALL_BYTES)

    def read_file(self, number: int) -> bytes:
        """All bytes of one file. Their checksum is kept for `span`."""
        source = self.source_of(number)
        data = source.read(0, source.size)
        self._crcs[number] = google_crc32c.value(data)
        return data

    @cached_property
    def _crcs(self) -> dict[int, int]:
        """The checksum of each file that has been read."""
        return {}

    def span(self, start: int, stop: int, reach: int = 0) -> Span:
        """A range of files, with the checksum of their checksums. Those not read yet are read now."""
        unread = [number for number in range(start, stop) if number not in self._crcs]
        threads = 1 if self.place.local or len(unread) < 2 else REQUESTS
        for _ in map_in_order(self.read_file, unread, threads):
            pass
        crcs = np.array([self._crcs[number] for number in range(start, stop)], "<u4")
        return start, stop, int(google_crc32c.value(crcs.tobytes()))

    def check_unchanged(self) -> None:
        """Does nothing, since each file is checked as it is read."""


def _stamps(files: Sequence[Place]) -> list[Stamp]:
    """The size, version and inode of each file."""
    remote_stamps = _remote_stamps(files)
    return [remote_stamps.get(file.url) or _stamp(file) for file in files]


def _remote_stamps(files: Sequence[Place]) -> dict[str, Stamp]:
    """By URL, the stamps that cost a request. They come from one listing where a folder has many of them."""
    files_by_folder = defaultdict(list)
    for file in files:
        if not file.local and file.holder is None and not listing.is_web(file):
            files_by_folder[file.folder].append(file)

    stamps: dict[str, Stamp] = {}
    for folder, members in files_by_folder.items():
        if len(members) > FEW_FILES:
            listed = {file.url: (size, version, 0) for file, size, version in listing.versions(folder)}
            probe = members[0]  # some filesystems list versions in another form than they give for one file
            if listed.get(probe.url) == _stamp(probe):
                stamps |= listed

    unlisted = [file for members in files_by_folder.values() for file in members if file.url not in stamps]
    for file, stamp in zip(unlisted, map_in_order(_stamp, unlisted, REQUESTS), strict=True):
        stamps[file.url] = stamp
    return stamps


def _stamp(file: Place) -> Stamp:
    if file.local:
        status = os.stat(file.url)
        return status.st_size, str(status.st_mtime_ns), status.st_ino
    if isinstance(file.holder, bytes):
        return len(file.holder), file.options_token, 0  # the token is the hash of the bytes
    if listing.is_web(file):
        return UNKNOWN
    reply = ranges.stat(file)
    return reply.size, reply.version or "", 0
