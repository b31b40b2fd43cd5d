"""MP4 boxes: the composition offsets that PyAV does not expose, and holes between fragments."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from videoarray._bitstream.framing import Read
from videoarray._values.index import Ints

TOP_LEVEL = frozenset(
    b"ftyp styp moov moof mdat free skip wide sidx ssix mfra uuid meta prft emsg pnot junk".split()
)
MOST_MOOV_BYTES = 2**30
SEARCH_BYTES = 2**20


class Box(NamedTuple):
    kind: bytes
    start: int
    body: int
    stop: int


def boxes(read: Read, start: int, stop: int) -> Iterator[Box]:
    """The boxes from `start` on. The last may reach past `stop`."""
    while start + 8 <= stop:
        head = read(start, start + 16)
        size, body = int.from_bytes(head[:4]), start + 8
        if size == 1:
            size, body = int.from_bytes(head[8:16]), start + 16
        size = size or stop - start
        if start + size < body:
            return
        yield Box(head[4:8], start, body, start + size)
        start += size


def read_moov(read: Read, size: int) -> bytes | None:
    """The body of the movie header, if this is an MP4 and has one."""
    for count, box in enumerate(boxes(read, 0, size)):
        if box.kind == b"moov" and box.stop - box.body <= MOST_MOOV_BYTES:
            return read(box.body, box.stop)
        if count > 64 or (count == 0 and box.kind not in TOP_LEVEL):
            break
    return None


def find(data: bytes, *path: bytes) -> list[bytes]:
    """The bodies of all boxes at this path."""
    if not path:
        return [data]
    inner = (box for box in boxes(lambda a, b: data[a:b], 0, len(data)) if box.kind == path[0])
    return [found for box in inner for found in find(data[box.body : box.stop], *path[1:])]


def composition_offsets(moov: bytes, track_id: int, positions: Ints, most_samples: int) -> Ints | None:
    """pts minus dts for the samples at `positions`; None unless the track has plain, consistent tables."""
    for track in find(moov, b"trak"):
        for head in find(track, b"tkhd")[:1]:
            at = 20 if head[:1] == b"\1" else 12
            tables = find(track, b"mdia", b"minf", b"stbl")
            if int.from_bytes(head[at : at + 4]) == track_id and tables:
                try:
                    return _offsets(tables[0], positions, most_samples)
                except (ValueError, IndexError):
                    return None
    return None


def _offsets(tables: bytes, positions: Ints, most_samples: int) -> Ints:
    def table(kind: bytes, columns: int, dtype: str = ">u4", skip: int = 4) -> Ints:
        body = find(tables, kind)[0]
        count = int.from_bytes(body[skip : skip + 4])
        return np.frombuffer(body, dtype, count * columns, skip + 4).astype(np.int64).reshape(count, columns)

    if int.from_bytes(find(tables, b"stsd")[0][4:8]) != 1:
        raise ValueError("the codec's parameters change part-way")
    if not find(tables, b"ctts"):
        return np.zeros(len(positions), np.int64)
    size_table = find(tables, b"stsz")[0]
    fixed_size, count = int.from_bytes(size_table[4:8]), int.from_bytes(size_table[8:12])
    chunk_starts = (table(b"co64", 1, ">i8") if find(tables, b"co64") else table(b"stco", 1))[:, 0]
    runs, offsets = table(b"stsc", 3), table(b"ctts", 2, ">i4")
    if count > most_samples or runs[:, 0].max() > len(chunk_starts) or offsets[:, 0].sum() != count:
        raise ValueError("the tables disagree")
    per_chunk = np.repeat(runs[:, 1], np.diff(runs[:, 0], append=len(chunk_starts) + 1))
    if per_chunk.sum() != count:
        raise ValueError("the tables disagree")
    sizes = np.full(count, fixed_size) if fixed_size else table(b"stsz", 1, skip=8)[:, 0]
    before = np.cumsum(sizes) - sizes
    starts = before + np.repeat(chunk_starts - before[np.cumsum(per_chunk) - per_chunk], per_chunk)
    by_position = np.argsort(starts, kind="stable")
    samples = by_position[np.searchsorted(starts[by_position], positions)]
    if not np.array_equal(starts[samples], positions) or not np.diff(starts[by_position]).all():
        raise ValueError("FFmpeg read the tables otherwise")
    found: Ints = np.repeat(offsets[:, 1], offsets[:, 0])[samples]
    return found


def fragment_holes(read: Read, size: int) -> tuple[list[list[int]], bool]:
    """[position, size] of each hole that a sound fragment follows, and whether the file is cut short."""
    holes: list[list[int]] = []
    start = 0
    while True:
        good = start
        for box in boxes(read, start, size):
            if box.kind not in TOP_LEVEL or (box.kind == b"moof" and not _is_fragment(read, box)):
                break
            good = good if box.kind == b"moof" else box.stop  # a fragment counts once its data has a header
        if good >= size:
            return holes, good > size
        if (found := _next_fragment(read, good + 8, size)) is None:
            return holes, True
        holes.append([good, found - good])
        start = found


def _is_fragment(read: Read, box: Box) -> bool:
    body = read(box.body, min(box.stop, box.body + 16 * SEARCH_BYTES))
    return body[4:8] == b"mfhd" and bool(find(body, b"traf", b"trun"))


def _next_fragment(read: Read, start: int, size: int) -> int | None:
    for at in range(start, size, SEARCH_BYTES):
        if (found := read(at, at + SEARCH_BYTES + 16).find(b"moof\0\0\0\x10mfhd", 4)) >= 0:
            return at + found - 4
    return None
