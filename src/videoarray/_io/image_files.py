"""A series of image files as one source, in which a position is a file's number.

Only the files' sizes and versions are known at first. Work on them therefore records the checksums of the
files that it used, as it does for the packets of a large MP4: see Note [Copies].
"""

import os
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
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
FEW_FILES = 64  # so many are asked about one by one, since their folder may be huge


@dataclass(frozen=True)
class ImageFiles(Source):
    """The files from number `first` on. Its `place` is that of the series' first file."""

    files: Sequence[Place] = field(default=(), compare=False, repr=False)
    stamps: Sequence[Stamp] = field(default=(), compare=False, repr=False)
    first: int = 0

    @classmethod
    def listed(cls, files: Sequence[Place]) -> "ImageFiles":
        """Reads no file. A web server lists no versions, so its files count as a new copy each time."""
        stamps = _stamps(files)
        sizes, versions, inodes = (tuple(map(itemgetter(part), stamps)) for part in range(3))
        version = digest_of([file.url for file in files], versions, inodes)
        content = Content(sum(sizes), version, digest_of(sizes), inode=int(digest_of(inodes)[:15], 16))
        if UNKNOWN in stamps:
            content = content._replace(size=0, version=uuid.uuid4().hex)
        return cls(files[0], content, files=files, stamps=stamps)

    def known_by(self, number: int) -> "ImageFiles":
        """With a content hash that comes from one file's bytes and, as an empty span, the sizes of all."""
        sizes = 0, 0, int(self.content.samples[:8], 16)
        return replace(self, checksums=Checksums((sizes, self.span(number, number + 1))))

    def plain(self, start: int, stop: int) -> tuple[Any, ...]:
        """The `files`, `stamps` and `first` of a part, for a pickle."""
        part = slice(start - self.first, stop - self.first)
        return [file.plain() for file in self.files[part]], self.stamps[part], start

    def source_of(self, number: int) -> Source:
        file, (size, version, _) = self.files[number - self.first], self.stamps[number - self.first]
        return Source(file, Content(size, version)) if version else Source.open(file, first=SMALL_BYTES)

    def read_file(self, number: int) -> bytes:
        source = self.source_of(number)
        data = source.read(0, source.size)
        self._sums[number] = google_crc32c.value(data)
        return data

    @cached_property
    def _sums(self) -> dict[int, int]:
        """The checksum of each file that has been read."""
        return {}

    def span(self, start: int, stop: int, reach: int = 0) -> Span:
        unread = [number for number in range(start, stop) if number not in self._sums]
        for _ in map_in_order(self.read_file, unread, 1 if self.place.local or len(unread) < 2 else REQUESTS):
            pass
        sums = np.array([self._sums[number] for number in range(start, stop)], "<u4")
        return start, stop, int(google_crc32c.value(sums.tobytes()))

    def check_unchanged(self) -> None:
        """Each file is checked as it is read."""


def _stamps(files: Sequence[Place]) -> list[Stamp]:
    known: dict[str, Stamp] = {}
    folders = defaultdict(list)
    for file in files:
        if not file.local and file.holder is None and not listing.is_web(file):
            folders[file.folder].append(file)
    for folder, own in folders.items():
        if len(own) > FEW_FILES:
            listed = {file.url: (size, version, 0) for file, size, version in listing.versions(folder)}
            if listed.get(own[0].url) == _stamp(own[0]):  # some filesystems list versions in another form
                known |= listed
    asked = [file for own in folders.values() for file in own if file.url not in known]
    known |= zip((file.url for file in asked), map_in_order(_stamp, asked, REQUESTS), strict=True)
    return [known.get(file.url) or _stamp(file) for file in files]


def _stamp(file: Place) -> Stamp:
    if file.local:
        status = os.stat(file.url)
        return status.st_size, str(status.st_mtime_ns), status.st_ino
    if isinstance(file.holder, bytes):
        return len(file.holder), file.options_token, 0
    if listing.is_web(file):
        return UNKNOWN
    _, size, version = ranges.stat(file)
    return size, version or "", 0
