"""What makes two videos the same.

An `Identity` says what a video's content is, wherever it lies. Pickles and stores record one, and
`Video.matches` is the one place where it is compared. The way that its hashes are made must never change.

A *token* says how this process reaches the content: by which URL, with which credentials and options.
Caches in memory and dask's task names go by tokens. No store records one.

Note [Copies]
    A file's *origin* is quick to learn, but includes its modification time, so a copy has another. Its
    *content hash* comes from `Checksums`, and is the same for every copy. The saved index provides it: at
    once for the origin that the index was made from, and for any other after the checksums were verified.

    A large MP4 is indexed from its header, so its checksums leave most packets out. Work on such a file
    records its origin and the checksums of the packets that it used, and another origin must match those too.
"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from videoarray._model.index import Index
from videoarray._model.options import Pixels

Span = tuple[int, int, int]  # the start and stop of some bytes, and their CRC-32C
LATER_VERSION = "+"  # begins a kind of version that 0.1.0 did not read, and that its ids therefore lack


class Identity(NamedTuple):
    """What a pickle or a store records of a video, to know it again. An empty field was not recorded."""

    version: str = ""  # a hash of each file's size, samples and modification time, which a copy lacks
    content_hash: str = ""  # the same for every copy
    sampled_hash: str = ""  # a content hash that never costs a read, since it uses only checksums at hand
    inodes: str = ""  # a hash of those of the files that are checksummed in part, to show an edit in place
    packet_checksums: Sequence[Any] = ()  # for such files: one of their frames, their origin, and spans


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
        """The hash by which stores of format 1 know the file."""
        version = "" if self.version.startswith(LATER_VERSION) else self.version
        return digest_of(self.size, version, self.samples)

    @property
    def origin(self) -> str:
        """A hash of the file as it lies, with its modification time or ETag: see Note [Copies]."""
        return digest_of(self.size, self.version, self.samples, self.query)


class Checksums(NamedTuple):
    """The checksums of the bytes that a file's index came from."""

    spans: tuple[Span, ...] = ()
    is_whole: bool = False  # no byte of the file was left out

    @classmethod
    def from_plain(cls, spans: Iterable[Sequence[int]], is_whole: bool) -> "Checksums":
        """Build them from lists or arrays. They become plain tuples and ints, since their repr is hashed."""
        return cls(tuple((int(start), int(stop), int(crc)) for start, stop, crc in spans), bool(is_whole))

    @property
    def content_hash(self) -> str:
        """The hash that all copies of the file have in common: see Note [Copies]."""
        return digest_of(self.spans, self.is_whole)

    def within(self, start: int, stop: int) -> tuple[Span, ...]:
        """The spans that overlap a range of bytes."""
        return tuple(span for span in self.spans if span[0] < stop and start < span[1])


def version_of(contents: Sequence[Content]) -> str:
    """The `Identity.version` of a video that is made of these files."""
    return digest_of(*(content.id for content in contents))


def query_id(contents: Sequence[Content]) -> str:
    """The id of the URLs' queries. It is not part of `version_of`, since 0.1.0's stores lack it."""
    queries = [content.query for content in contents]
    return digest_of(*queries) if any(queries) else ""


def frames_id(video: str, indexes: Sequence[Index], pixels: Pixels) -> str:
    """An id that two videos share if every frame has the same number and the same pixels."""
    numbering = []
    for index in indexes:
        frame_packets_hash = digest_of(index.frame_packets.astype("<i8").tobytes())
        numbering.append((index.header.stream_position, len(index), frame_packets_hash))
    planes = [sorted(index.header.plane.items()) for index in indexes if index.header.plane]
    return digest_of(video, numbering, tuple(pixels.recorded_fields.values()), *planes)


def token_of(*parts: object) -> str:
    """A shorter hash, for keys in memory and the names of dask's tasks."""
    return digest_of(*parts)[:32]


def digest_of(*parts: object) -> str:
    """The SHA-1, in hex, of some values: of bytes as they are, and of anything else by its repr."""
    digest = hashlib.sha1(usedforsecurity=False)
    for part in parts:
        digest.update(part if isinstance(part, bytes) else ascii(part).encode())
        digest.update(b"\0")
    return digest.hexdigest()
