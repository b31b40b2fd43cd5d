"""What makes two videos the same. There are two ideas, and they never mix.

An *id* says what the content is, wherever it lies. Stores record ids and are matched by them, so the way
that one is made must never change.

A *token* says how this process reaches the content: by which URL, with which credentials and options.
Caches in memory and dask's task names go by tokens. No store records one.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import astuple
from typing import NamedTuple

from videoarray._model.index import Index
from videoarray._model.options import Pixels


class Content(NamedTuple):
    """The facts that tell one version of a file from another without reading all of it."""

    size: int
    version: str  # the modification time, or the store's validator
    samples: str = ""  # a hash of some of its bytes
    query: str = ""  # a hash of the part of its URL's query that picks it; empty if there is none

    @property
    def id(self) -> str:
        return digest_of(self.size, self.version, self.samples)


def video_id(contents: Sequence[Content]) -> str:
    return digest_of(*(content.id for content in contents))


def query_id(contents: Sequence[Content]) -> str:
    """The id of the URLs' queries. It is not part of `video_id`, since 0.1.0's stores lack it."""
    queries = [content.query for content in contents]
    return digest_of(*queries) if any(queries) else ""


def frames_id(contents: Sequence[Content], indexes: Sequence[Index], pixels: Pixels) -> str:
    """An id that two videos share if every frame has the same number and the same pixels."""
    numbering = [
        (index.header.stream_position, len(index), digest_of(index.frame_packets.astype("<i8").tobytes()))
        for index in indexes
    ]
    return digest_of(video_id(contents), numbering, astuple(pixels))


def token_of(*parts: object) -> str:
    return digest_of(*parts)[:32]


def digest_of(*parts: object) -> str:
    digest = hashlib.sha1(usedforsecurity=False)
    for part in parts:
        digest.update(part if isinstance(part, bytes) else ascii(part).encode())
        digest.update(b"\0")
    return digest.hexdigest()
