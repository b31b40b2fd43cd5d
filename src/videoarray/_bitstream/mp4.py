"""MP4 boxes: what PyAV does not expose of a track, and holes between fragments."""

import contextlib
import os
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
SAMPLE_TABLES = (b"mdia", b"minf", b"stbl")  # the path from a track to its tables
H264_TAGS = (b"avc1", b"avc3")
_Tables = dict[bytes, bytes]  # the bodies of a track's sample tables, by their types


class Box(NamedTuple):
    """An MP4 box: its type, and where its body starts and stops in the file."""

    kind: bytes
    body: int
    stop: int


class Edit(NamedTuple):
    """One entry of an edit list: a part of the track, or a pause."""

    seconds: float  # how long it is shown
    start_seconds: float | None  # in the track; None for a pause
    speed: float
    precision_seconds: float  # of `seconds`


class _Samples(NamedTuple):
    """Where a track's samples, which are its packets, lie in the file. They are in decoding order."""

    starts: Ints
    sizes: Ints


class FirstSample(NamedTuple):
    """Where a track's first packet lies in the file, and the extradata of its codec."""

    start: int
    stop: int
    extradata: bytes


def boxes(read: Read, start: int, stop: int) -> Iterator[Box]:
    """Yield the boxes that follow each other from `start` on. The last may reach past `stop`."""
    while start + 8 <= stop:
        head = read(start, start + 16)
        size = int.from_bytes(head[:4])
        body = start + 8
        if size == 1:  # the real size follows, in 8 bytes
            size = int.from_bytes(head[8:16])
            body = start + 16
        if size == 0:  # it takes all the rest
            size = stop - start
        if start + size < body:
            return
        yield Box(head[4:8], body, start + size)
        start += size


def read_moov(read: Read, size: int) -> bytes | None:
    """The body of the movie header, if this is an MP4 and has one."""
    box = find_moov(read, size)
    return read(box.body, box.stop) if box else None


def find_moov(read: Read, size: int) -> Box | None:
    """The movie header's box, if this is an MP4 and one of its first boxes is that."""
    for number, box in enumerate(boxes(read, 0, size)):
        if box.kind == b"moov" and box.stop - box.body <= MOST_MOOV_BYTES:
            return box
        if number > 64 or (number == 0 and not _is_printable(box.kind)):
            break
    return None


def find(data: bytes, *path: bytes) -> list[bytes]:
    """The bodies of all boxes in `data` at this path of types."""
    if not path:
        return [data]
    bodies = []
    for box in boxes(lambda start, stop: data[start:stop], 0, len(data)):
        if box.kind == path[0]:
            bodies += find(data[box.body : box.stop], *path[1:])
    return bodies


def _by_kind(data: bytes) -> _Tables:
    """The body of the first box of each type in `data`."""
    bodies: _Tables = {}
    for box in boxes(lambda start, stop: data[start:stop], 0, len(data)):
        bodies.setdefault(box.kind, data[box.body : box.stop])
    return bodies


class Track:
    """One track's header, read from the file box by box. What is absent or garbled counts as empty."""

    def __init__(self, read: Read, size: int, track_id: int) -> None:
        self._read = read
        self._children: dict[Box, list[Box]] = {}  # of the boxes that were looked into
        empty = Box(b"", 0, 0)
        top_level = islice(boxes(read, 0, size), MOST_BOXES)
        self._movie = next((box for box in top_level if box.kind == b"moov"), empty)
        self._track = empty
        for track in self._boxes_at(self._movie, b"trak"):
            if self._number_after_dates(track, b"tkhd") == track_id:
                self._track = track
                break

    def edits(self) -> list[Edit]:
        """The track's edit list, in seconds."""
        table = self._body(self._track, b"edts", b"elst")
        entry = struct.Struct(">Qqi" if _has_long_fields(table) else ">Iii")
        entries_present = max(0, len(table) - 8) // entry.size
        count = min(int.from_bytes(table[4:8]), entries_present)
        movie_rate = self._number_after_dates(self._movie, b"mvhd")
        if not count or not movie_rate:
            return []
        track_rate = self._ticks_a_second()
        if not track_rate:
            return []
        edits = []
        for movie_ticks, start_ticks, speed in entry.iter_unpack(table[8 : 8 + count * entry.size]):
            edit = Edit(
                seconds=movie_ticks / movie_rate,
                start_seconds=None if start_ticks < 0 else start_ticks / track_rate,
                speed=speed / 2**16,
                precision_seconds=1 / movie_rate,
            )
            edits.append(edit)
        return edits

    def last_sample_seconds(self) -> float | None:
        """How long the last frame lasts, or 0 if the file does not know.

        None if frames are reordered, since the table then has the steps of decoding, and not of display.
        """
        rate = self._ticks_a_second()
        if not rate or self._boxes_at(self._track, *SAMPLE_TABLES, b"ctts"):
            return None
        duration_runs = self._body(self._track, *SAMPLE_TABLES, b"stts")[8:]  # each a count and a duration
        ticks = int.from_bytes(duration_runs[-4:], signed=True)
        is_unknown = ticks <= 1 and rate > 100  # some writers put 0 or 1 for that
        return 0 if is_unknown else ticks / rate

    def codec_tag(self) -> bytes:
        """The four letters that name the codec, such as ``avc1``."""
        return self._description()[4:8]

    def crop(self, height: int, width: int) -> list[int]:
        """The pixels that the clean aperture trims from the top, bottom, left and right."""
        apertures = find(self._description()[8 + VISUAL_ENTRY_BYTES :], b"clap")
        if not apertures or len(apertures[0]) < 32:
            return [0, 0, 0, 0]
        # Four fractions: the size of what is shown, and how far its centre lies from the picture's.
        fractions = list(struct.iter_unpack(">ii", apertures[0][:32]))
        if any(denominator == 0 for _, denominator in fractions):
            return [0, 0, 0, 0]
        shown_width, shown_height, shift_right, shift_down = (
            numerator / denominator for numerator, denominator in fractions
        )
        top = int((height - shown_height) / 2 + shift_down)
        left = int((width - shown_width) / 2 + shift_right)
        return [top, height - top - round(shown_height), left, width - left - round(shown_width)]

    def composition_offsets(self, positions: Ints, most_samples: int) -> Ints | None:
        """pts minus dts for the samples at `positions`; None unless the tables are plain and consistent."""
        tables = _by_kind(self._body(self._track, *SAMPLE_TABLES))
        try:
            return _composition_offsets(tables, positions, most_samples)
        except (ValueError, LookupError):
            return None

    def _description(self) -> bytes:
        """The track's first sample description, which is a box, with its header."""
        entries = self._body(self._track, *SAMPLE_TABLES, b"stsd")[8:]
        first_entry_bytes = int.from_bytes(entries[:4])
        return entries[:first_entry_bytes]

    def _ticks_a_second(self) -> int:
        return self._number_after_dates(self._track, b"mdia", b"mdhd")

    def _number_after_dates(self, parent: Box, *path: bytes) -> int:
        """The number that follows the dates in a header box: a track's id, or the ticks in a second."""
        header = self._body(parent, *path)
        return int.from_bytes(header[20:24] if _has_long_fields(header) else header[12:16])

    def _body(self, parent: Box, *path: bytes) -> bytes:
        """The body of the first box at this path, or no bytes if there is none."""
        matches = self._boxes_at(parent, *path)
        if not matches:
            return b""
        box = matches[0]
        return self._read(box.body, min(box.stop, box.body + MOST_MOOV_BYTES))

    def _boxes_at(self, parent: Box, *path: bytes) -> list[Box]:
        """The boxes that this path of types leads to from inside `parent`."""
        matches = [parent]
        for kind in path:
            children = [child for match in matches for child in self._children_of(match)]
            matches = [child for child in children if child.kind == kind][:MOST_BOXES]
        return matches

    def _children_of(self, parent: Box) -> list[Box]:
        if parent not in self._children:
            self._children[parent] = list(islice(boxes(self._read, parent.body, parent.stop), MOST_BOXES))
        return self._children[parent]


def _has_long_fields(body: bytes) -> bool:
    """True for a box of version 1, whose dates and durations take 8 bytes instead of 4."""
    return body[:1] == b"\1"


def shorten(file: BinaryIO, length: int) -> None:
    """Edit a finished MP4 in place, so that it ends after `length` ticks of the movie's clock.

    That lowers the durations in the headers of the movie and of each track, and in the edit lists.
    """

    def read(start: int, stop: int) -> bytes:
        file.seek(start)
        return file.read(stop - start)

    def children(parent: Box, kind: bytes) -> list[Box]:
        return [box for box in boxes(read, parent.body, parent.stop) if box.kind == kind]

    def time_bytes(box: Box) -> int:
        return 8 if _has_long_fields(read(box.body, box.body + 1)) else 4

    def lower_duration(position: int, size: int, most_ticks: int) -> int:
        ticks = max(0, min(int.from_bytes(read(position, position + size)), most_ticks))
        file.seek(position)
        file.write(ticks.to_bytes(size))
        return ticks

    def shorten_header(header: Box, other_bytes: int) -> None:
        size = time_bytes(header)
        lower_duration(header.body + other_bytes + 2 * size, size, length)  # two dates come first too

    whole_file = Box(b"", 0, file.seek(0, os.SEEK_END))
    (movie,) = children(whole_file, b"moov")
    (movie_header,) = children(movie, b"mvhd")
    shorten_header(movie_header, other_bytes=8)  # the version and the rate
    for track in children(movie, b"trak"):
        (track_header,) = children(track, b"tkhd")
        shorten_header(track_header, other_bytes=12)  # the version, the id and a reserved field
        ticks_left = length
        for edits in children(track, b"edts"):
            for table in children(edits, b"elst"):
                size = time_bytes(table)
                for entry in range(table.body + 8, table.stop, 2 * size + 4):  # a duration, start and speed
                    ticks_left -= lower_duration(entry, size, ticks_left)


def first_reads(moov: bytes, most_samples: int) -> Iterator[tuple[int, int]]:
    """Yield the ranges of bytes that opening the file will read, so that they can be fetched ahead.

    Those are a video track's first samples and, as empty ranges, its second keyframe and the start of any
    other track. A track with odd tables is left out.
    """
    for media in find(moov, b"trak", b"mdia", b"minf"):
        with contextlib.suppress(ValueError, LookupError):
            tables = _by_kind(find(media, b"stbl")[0])
            is_video = bool(find(media, b"vmhd"))
            if not is_video:
                track_start = int(_chunk_starts(tables)[0])
                yield track_start, track_start
                continue
            starts, sizes = _samples(tables, most_samples)
            lists_keyframes = b"stss" in tables  # otherwise every sample is one
            count = FIRST_SAMPLES if lists_keyframes else 2
            yield int(starts[:count].min()), int((starts + sizes)[:count].max())
            if lists_keyframes:
                keyframes = _table(tables, b"stss", 1)[:, 0] - 1  # the table counts from 1
                second_keyframe_start = int(starts[keyframes[1]])
                yield second_keyframe_start, second_keyframe_start


def first_h264_sample(moov: bytes) -> FirstSample | None:
    """The first sample of the first H.264 track. None if there is no such track, or it has odd tables."""
    with contextlib.suppress(ValueError, LookupError):
        for tables in map(_by_kind, find(moov, b"trak", *SAMPLE_TABLES)):
            description = tables[b"stsd"][8:]
            if description[4:8] not in H264_TAGS:
                continue
            extradata = find(description[8 + VISUAL_ENTRY_BYTES :], b"avcC")[0]
            size_table = tables[b"stsz"]
            fixed_size = int.from_bytes(size_table[4:8])  # 0 if the sizes differ
            size = fixed_size or int.from_bytes(size_table[12:16])
            start = int(_chunk_starts(tables)[0])
            return FirstSample(start, start + size, extradata)
    return None


def _table(tables: _Tables, kind: bytes, columns: int, dtype: str = ">u4", count_at: int = 4) -> Ints:
    """The rows of one of a track's sample tables. They follow their count, which is at byte `count_at`."""
    body = tables[kind]
    row_count = int.from_bytes(body[count_at : count_at + 4])
    values = np.frombuffer(body, dtype, row_count * columns, offset=count_at + 4)
    return values.astype(np.int64).reshape(row_count, columns)


def _chunk_starts(tables: _Tables) -> Ints:
    """The position in the file of each chunk. A chunk is some samples that lie one after the other."""
    if b"co64" in tables:
        return _table(tables, b"co64", 1, ">i8")[:, 0]
    return _table(tables, b"stco", 1)[:, 0]


def _samples(tables: _Tables, most_samples: int) -> _Samples:
    """Work out where each sample lies. Raises ValueError or LookupError if the tables are faulty."""
    size_table = tables[b"stsz"]
    fixed_size = int.from_bytes(size_table[4:8])  # 0 if the sizes differ
    sample_count = int.from_bytes(size_table[8:12])
    chunk_starts = _chunk_starts(tables)
    # Each row begins a run of chunks with equally many samples. It counts chunks from 1.
    run_first_chunks, run_samples_a_chunk, _ = _table(tables, b"stsc", 3).T
    if sample_count > most_samples or run_first_chunks.max() > len(chunk_starts):
        raise ValueError("the tables disagree")
    run_lengths = np.append(run_first_chunks[1:], len(chunk_starts) + 1) - run_first_chunks
    samples_by_chunk = run_samples_a_chunk.repeat(run_lengths)
    if samples_by_chunk.sum() != sample_count:
        raise ValueError("the tables disagree")

    sizes = np.full(sample_count, fixed_size) if fixed_size else _table(tables, b"stsz", 1, count_at=8)[:, 0]
    # Lay all samples end to end, and then move those of each chunk to where the chunk is.
    packed_starts = sizes.cumsum() - sizes
    first_sample_by_chunk = samples_by_chunk.cumsum() - samples_by_chunk
    shift_by_chunk = chunk_starts - packed_starts[first_sample_by_chunk]
    return _Samples(packed_starts + shift_by_chunk.repeat(samples_by_chunk), sizes)


def _composition_offsets(tables: _Tables, positions: Ints, most_samples: int) -> Ints:
    """pts minus dts for the samples at these positions. Raises ValueError or LookupError for odd tables."""
    description_count = int.from_bytes(tables[b"stsd"][4:8])
    if description_count != 1:
        raise ValueError("the codec's parameters change part-way")
    if b"ctts" not in tables:
        return np.zeros(len(positions), np.int64)
    starts = _samples(tables, most_samples).starts
    run_lengths, run_offsets = _table(tables, b"ctts", 2, ">i4").T
    if run_lengths.sum() != len(starts):
        raise ValueError("the tables disagree")
    file_order = starts.argsort(kind="stable")
    sorted_starts = starts[file_order]
    sample_numbers = file_order[sorted_starts.searchsorted(positions)]
    starts_are_distinct = np.diff(sorted_starts).all()
    if not np.array_equal(starts[sample_numbers], positions) or not starts_are_distinct:
        raise ValueError("FFmpeg read the tables otherwise")
    offsets: Ints = run_offsets.repeat(run_lengths)[sample_numbers]
    return offsets


def fragment_holes(read: Read, size: int) -> tuple[list[list[int]], bool]:
    """Find the damage in a fragmented MP4.

    Returns the [position, size] of each hole that a fragment follows, and whether the file is cut short.
    """
    holes: list[list[int]] = []
    start = 0
    while True:
        intact_end = _end_of_intact_boxes(read, start, size)
        if intact_end >= size:
            return holes, intact_end > size
        next_fragment = _next_fragment(read, intact_end + 8, size)
        if next_fragment is None:
            return holes, True
        holes.append([intact_end, next_fragment - intact_end])
        start = next_fragment


def _end_of_intact_boxes(read: Read, start: int, size: int) -> int:
    """Where the run of well-formed boxes from `start` on ends."""
    end = start
    for box in boxes(read, start, size):
        if not _is_well_formed(read, box, size):
            break
        if box.kind != b"moof":  # a fragment counts only once the box of its data has been seen too
            end = box.stop
    return end


def _is_printable(kind: bytes) -> bool:
    """True if a box's type is printable ASCII or the copyright sign, as all real ones are."""
    return all(32 <= byte < 127 or byte == 0xA9 for byte in kind)


def _is_well_formed(read: Read, box: Box, size: int) -> bool:
    """True if a top-level box is intact. An unknown one is, if it has a plain name or a known box follows."""
    if box.kind == b"moof":
        return _holds_fragment_header(read, box)
    if box.kind in TOP_LEVEL:
        return True
    if box.stop > size or _holds_fragment_header(read, box):  # the latter is a moof that has lost its name
        return False
    return _is_printable(box.kind) or read(box.stop + 4, box.stop + 8) in TOP_LEVEL


def _holds_fragment_header(read: Read, box: Box) -> bool:
    """True if the box's body is that of a moof: a sequence number, and at least one run of samples."""
    body = read(box.body, min(box.stop, box.body + 16 * SEARCH_BYTES))
    return body[4:8] == b"mfhd" and bool(find(body, b"traf", b"trun"))


def _next_fragment(read: Read, start: int, size: int) -> int | None:
    """Search the file from `start` on for the beginning of a moof box."""
    for block_start in range(start, size, SEARCH_BYTES):
        block = read(block_start, block_start + SEARCH_BYTES + 16)  # blocks overlap, so none splits a match
        type_offset = block.find(b"moof\0\0\0\x10mfhd", 4)
        if type_offset >= 0:
            return block_start + type_offset - 4  # the box's size comes before its type
    return None
