"""MP4 boxes: what PyAV does not expose of a track, and holes between fragments."""

import contextlib
import struct
from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO, NamedTuple

import numpy as np

from videoarray._bitstream.framing import Read
from videoarray._model.index import Ints

TOP_LEVEL = frozenset(
    b"ftyp styp moov moof mdat free skip wide sidx ssix mfra uuid meta prft emsg pnot junk".split()
)
MOST_MOOV_BYTES = 2**30
SEARCH_BYTES = 2**20
FIRST_SAMPLES = 12  # FFmpeg's probing and the first pictures need no more
MOST_BOXES = 256  # side by side, in a header
VISUAL_ENTRY_BYTES = 78  # of a sample description, before its own boxes


class Box(NamedTuple):
    """An MP4 box: its type, and where its body starts and stops."""

    kind: bytes
    body: int
    stop: int


class Edit(NamedTuple):
    """One entry of an edit list: a stretch of the track, or a pause."""

    seconds: float  # how long it is shown
    start_seconds: float | None  # in the track; None for a pause
    speed: float
    precision_seconds: float  # of `seconds`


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
        yield Box(head[4:8], body, start + size)
        start += size


def read_moov(read: Read, size: int) -> bytes | None:
    """The body of the movie header, if this is an MP4 and has one."""
    return read(box.body, box.stop) if (box := find_moov(read, size)) else None


def find_moov(read: Read, size: int) -> Box | None:
    for count, box in enumerate(boxes(read, 0, size)):
        if box.kind == b"moov" and box.stop - box.body <= MOST_MOOV_BYTES:
            return box
        if count > 64 or (count == 0 and not _is_name(box.kind)):
            break
    return None


def find(data: bytes, *path: bytes) -> list[bytes]:
    """The bodies of all boxes at this path."""
    if not path:
        return [data]
    inner = (box for box in boxes(lambda a, b: data[a:b], 0, len(data)) if box.kind == path[0])
    return [found for box in inner for found in find(data[box.body : box.stop], *path[1:])]


class Track:
    """One track's header, read from the file box by box. What is absent or garbled counts as empty."""

    def __init__(self, read: Read, size: int, track_id: int) -> None:
        self._read, nothing = read, Box(b"", 0, 0)
        self._movie = next(self._inside(Box(b"", 0, size), b"moov"), nothing)
        tracks = self._inside(self._movie, b"trak")
        self._track = next((box for box in tracks if self._after_dates(box, b"tkhd") == track_id), nothing)

    def edits(self) -> list[Edit]:
        table = self._body(self._track, b"edts", b"elst")
        entry = struct.Struct(">Qqi" if table[:1] == b"\1" else ">Iii")
        count = min(int.from_bytes(table[4:8]), max(0, len(table) - 8) // entry.size)
        movie_rate = self._after_dates(self._movie, b"mvhd")
        if not (count and movie_rate and (rate := self._after_dates(self._track, b"mdia", b"mdhd"))):
            return []
        return [
            Edit(length / movie_rate, None if start < 0 else start / rate, speed / 2**16, 1 / movie_rate)
            for length, start, speed in entry.iter_unpack(table[8 : 8 + count * entry.size])
        ]

    def last_sample_seconds(self) -> float | None:
        """How long the last frame lasts; None where frames are reordered, and samples step in decoding."""
        tables = self._track, b"mdia", b"minf", b"stbl"
        rate = self._after_dates(self._track, b"mdia", b"mdhd")
        if not rate or next(self._inside(*tables, b"ctts"), None):
            return None
        ticks = int.from_bytes(self._body(*tables, b"stts")[8:][-4:], signed=True)
        return ticks / rate if ticks > 1 or rate <= 100 else 0  # some writers put 0 or 1 for "unknown"

    def codec_tag(self) -> bytes:
        return self._description()[4:8]

    def crop(self, height: int, width: int) -> list[int]:
        """The pixels that the clean aperture trims from the top, bottom, left and right."""
        apertures = find(self._description()[8 + VISUAL_ENTRY_BYTES :], b"clap")
        terms = struct.unpack_from(">8i", apertures[0]) if apertures and len(apertures[0]) >= 32 else ()
        if not terms or 0 in terms[1::2]:
            return [0, 0, 0, 0]
        shown_width, shown_height, right, down = (a / b for a, b in zip(terms[::2], terms[1::2], strict=True))
        top = int((height - shown_height) / 2 + down)
        left = int((width - shown_width) / 2 + right)
        return [top, height - top - round(shown_height), left, width - left - round(shown_width)]

    def composition_offsets(self, positions: Ints, most_samples: int) -> Ints | None:
        """pts minus dts for the samples at `positions`; None unless the tables are plain and consistent."""
        try:
            return _offsets(self._body(self._track, b"mdia", b"minf", b"stbl"), positions, most_samples)
        except (ValueError, IndexError):
            return None

    def _description(self) -> bytes:
        entries = self._body(self._track, b"mdia", b"minf", b"stbl", b"stsd")[8:]
        return entries[: int.from_bytes(entries[:4])]

    def _after_dates(self, parent: Box, *path: bytes) -> int:
        """The number that follows the dates in a header box: a track's id, or the ticks in a second."""
        head = self._body(parent, *path)
        return int.from_bytes(head[20:24] if head[:1] == b"\1" else head[12:16])

    def _body(self, parent: Box, *path: bytes) -> bytes:
        box = next(self._inside(parent, *path), None)
        return self._read(box.body, min(box.stop, box.body + MOST_MOOV_BYTES)) if box else b""

    def _inside(self, parent: Box, kind: bytes, *rest: bytes) -> Iterator[Box]:
        for box in islice(boxes(self._read, parent.body, parent.stop), MOST_BOXES):
            if box.kind == kind:
                yield from self._inside(box, *rest) if rest else [box]


def shorten(file: BinaryIO, length: int) -> None:
    """End a finished movie and the edit list of each track after `length` ticks of the movie's clock."""

    def read(start: int, stop: int) -> bytes:
        file.seek(start)
        return file.read(stop - start)

    def inside(parent: Box, kind: bytes) -> list[Box]:
        return [box for box in boxes(read, parent.body, parent.stop) if box.kind == kind]

    def limit(at: int, size: int, most: int) -> int:
        value = max(0, min(int.from_bytes(read(at, at + size)), most))
        file.seek(at)
        file.write(value.to_bytes(size))
        return value

    def width(box: Box) -> int:
        return 8 if read(box.body, box.body + 1) == b"\1" else 4

    (movie,) = inside(Box(b"", 0, file.seek(0, 2)), b"moov")
    (head,) = inside(movie, b"mvhd")
    limit(head.body + 8 + 2 * width(head), width(head), length)
    for track in inside(movie, b"trak"):
        (head,), left = inside(track, b"tkhd"), length
        limit(head.body + 12 + 2 * width(head), width(head), length)
        for table in (table for edits in inside(track, b"edts") for table in inside(edits, b"elst")):
            for entry in range(table.body + 8, table.stop, 2 * width(table) + 4):
                left -= limit(entry, width(table), left)


def first_reads(moov: bytes, most_samples: int) -> Iterator[tuple[int, int]]:
    """Where each track's first samples lie, and its second keyframe. A track with odd tables is left out."""
    for tables in find(moov, b"trak", b"mdia", b"minf"):
        with contextlib.suppress(ValueError, IndexError):
            is_video, tables = find(tables, b"vmhd"), find(tables, b"stbl")[0]
            if not is_video:
                yield (start := int(_chunk_starts(tables)[0])), start
                continue
            starts, sizes = _samples(tables, most_samples)
            has_keys = bool(find(tables, b"stss"))
            count = FIRST_SAMPLES if has_keys else 2
            yield int(starts[:count].min()), int((starts + sizes)[:count].max())
            if has_keys:
                yield (start := int(starts[_table(tables, b"stss", 1)[1, 0] - 1])), start


def _table(tables: bytes, kind: bytes, columns: int, dtype: str = ">u4", skip: int = 4) -> Ints:
    body = find(tables, kind)[0]
    count = int.from_bytes(body[skip : skip + 4])
    return np.frombuffer(body, dtype, count * columns, skip + 4).astype(np.int64).reshape(count, columns)


def _chunk_starts(tables: bytes) -> Ints:
    return (_table(tables, b"co64", 1, ">i8") if find(tables, b"co64") else _table(tables, b"stco", 1))[:, 0]


def _samples(tables: bytes, most_samples: int) -> tuple[Ints, Ints]:
    """The position and size of each."""
    size_table = find(tables, b"stsz")[0]
    fixed_size, count = int.from_bytes(size_table[4:8]), int.from_bytes(size_table[8:12])
    chunk_starts, runs = _chunk_starts(tables), _table(tables, b"stsc", 3)
    if count > most_samples or runs[:, 0].max() > len(chunk_starts):
        raise ValueError("the tables disagree")
    per_chunk = np.repeat(runs[:, 1], np.diff(runs[:, 0], append=len(chunk_starts) + 1))
    if per_chunk.sum() != count:
        raise ValueError("the tables disagree")
    sizes = np.full(count, fixed_size) if fixed_size else _table(tables, b"stsz", 1, skip=8)[:, 0]
    before = np.cumsum(sizes) - sizes
    return before + np.repeat(chunk_starts - before[np.cumsum(per_chunk) - per_chunk], per_chunk), sizes


def _offsets(tables: bytes, positions: Ints, most_samples: int) -> Ints:
    if int.from_bytes(find(tables, b"stsd")[0][4:8]) != 1:
        raise ValueError("the codec's parameters change part-way")
    if not find(tables, b"ctts"):
        return np.zeros(len(positions), np.int64)
    starts, offsets = _samples(tables, most_samples)[0], _table(tables, b"ctts", 2, ">i4")
    if offsets[:, 0].sum() != len(starts):
        raise ValueError("the tables disagree")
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
            if not _is_sound(read, box, size):
                break
            good = good if box.kind == b"moof" else box.stop  # a fragment counts once its data has a header
        if good >= size:
            return holes, good > size
        if (found := _next_fragment(read, good + 8, size)) is None:
            return holes, True
        holes.append([good, found - good])
        start = found


def _is_name(kind: bytes) -> bool:
    return all(32 <= byte < 127 or byte == 0xA9 for byte in kind)


def _is_sound(read: Read, box: Box, size: int) -> bool:
    """True if a box is well formed. An unknown one is, if it has a plain name or ends at a known box."""
    if box.kind in TOP_LEVEL:
        return box.kind != b"moof" or _is_fragment(read, box)
    if box.stop > size or _is_fragment(read, box):  # the latter has lost its name
        return False
    return _is_name(box.kind) or read(box.stop + 4, box.stop + 8) in TOP_LEVEL


def _is_fragment(read: Read, box: Box) -> bool:
    body = read(box.body, min(box.stop, box.body + 16 * SEARCH_BYTES))
    return body[4:8] == b"mfhd" and bool(find(body, b"traf", b"trun"))


def _next_fragment(read: Read, start: int, size: int) -> int | None:
    for at in range(start, size, SEARCH_BYTES):
        if (found := read(at, at + SEARCH_BYTES + 16).find(b"moof\0\0\0\x10mfhd", 4)) >= 0:
            return at + found - 4
    return None
