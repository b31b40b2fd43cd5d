"""What makes two videos the same. There are two ideas, and they never mix.

An *id* says what the content is, wherever it lies. Stores record ids and are matched by them, so the way
that one is made must never change.

A *token* says how this process reaches the content: by which URL, with which credentials and options.
Caches in memory and dask's task names go by tokens. No store records one.

Note [Copies]
    A file's *origin* is quick to learn, but holds its modification time, so a copy has another. Its
    *fingerprint* comes from `Checksums`, and is the same for every copy. Stored work is matched by the
    fingerprint, which the saved index provides: at once for the origin that it was made from, and for any
    other after the checksums were held against the file.

    A large MP4 is indexed from its header, so its checksums leave most packets out. Work on such a file
    records its origin and the checksums of its own packets, and another origin must pass those too.
"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from videoarray._model.index import Index
from videoarray._model.options import Pixels

Span = tuple[int, int, int]  # the start and stop of some bytes, and their CRC-32C
LATER_VERSION = "+"  # begins a kind of version that 0.1.0 did not read, and that its ids therefore lack


class Content(NamedTuple):
    """The facts that tell one version of a file from another without reading all of it."""

    size: int
    version: str  # the modification time, or the store's validator
    samples: str = ""  # a hash of some of its bytes
    query: str = ""  # a hash of the part of its URL's query that picks it; empty if there is none
    ends: str = ""  # a hash of its first and last bytes, the same for a local and a remote copy
    inode: int = 0

    @property
    def id(self) -> str:
        """What stores of format 1 know the file by."""
        return digest_of(
            self.size, "" if self.version.startswith(LATER_VERSION) else self.version, self.samples
        )

    @property
    def origin(self) -> str:
        return digest_of(*self[:4])


class Checksums(NamedTuple):
    """The checksums of the bytes that a file's index came from."""

    spans: tuple[Span, ...] = ()
    is_whole: bool = False  # no byte of the file was left out

    @classmethod
    def from_plain(cls, spans: Iterable[Sequence[int]], is_whole: bool) -> "Checksums":
        return cls(tuple((int(start), int(stop), int(crc)) for start, stop, crc in spans), bool(is_whole))

    @property
    def fingerprint(self) -> str:
        return digest_of(*self)

    def within(self, start: int, stop: int) -> tuple[Span, ...]:
        return tuple(span for span in self.spans if span[0] < stop and start < span[1])


def video_id(contents: Sequence[Content]) -> str:
    return digest_of(*(content.id for content in contents))


def query_id(contents: Sequence[Content]) -> str:
    """The id of the URLs' queries. It is not part of `video_id`, since 0.1.0's stores lack it."""
    queries = [content.query for content in contents]
    return digest_of(*queries) if any(queries) else ""


def frames_id(video: str, indexes: Sequence[Index], pixels: Pixels) -> str:
    """An id that two videos share if every frame has the same number and the same pixels."""
    numbering = [
        (index.header.stream_position, len(index), digest_of(index.frame_packets.astype("<i8").tobytes()))
        for index in indexes
    ]
    return digest_of(video, numbering, tuple(pixels.terms.values()))


def token_of(*parts: object) -> str:
    return digest_of(*parts)[:32]


def digest_of(*parts: object) -> str:
    digest = hashlib.sha1(usedforsecurity=False)
    for part in parts:
        digest.update(part if isinstance(part, bytes) else ascii(part).encode())
        digest.update(b"\0")
    return digest.hexdigest()
