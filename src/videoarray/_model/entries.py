"""What a job records of each video: which version of it was read, and where its rows are saved.

Each class becomes JSON, and comes from it, only in its `to_json` and `from_json`. _stores/FORMATS.md lists
the keys.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

JsonObject = dict[str, Any]
SavedRanges = Sequence[tuple[int, int]]  # the start and stop of each range of a video's rows that is saved
PacketChecksums = Sequence[Any]  # of the packets that some rows came from: see Note [Copies]


class FileStamp(NamedTuple):
    """What shows, without reading a file's frames, that it has not changed."""

    size: int  # in bytes, or -1 for a video that is not known by the path of one file
    version: str  # the modification time or ETag
    origin: str


NO_STAMP = FileStamp(-1, "", "")  # no file has it


@dataclass(frozen=True)
class VideoEntry:
    """One video of a job.

    Until it `is_opened` it has only a key, a name, a span, and an `error` if it has turned out to be
    unreadable. The other fields describe the version of it that was opened.
    """

    key: str  # its path or name, with a hash of its URL's query and with its span
    name: str = ""
    error: str = ""
    span: str = ""  # the `Span.text` of the part of the video that it stands for. Empty for the whole.
    is_opened: bool = False
    id: str = ""  # names this version. Saved rows are found by it.
    content: str = ""  # a hash of its frames, pixel options and times
    row_count: int = 0
    cut_short: bool = False
    stamp: FileStamp = NO_STAMP
    generation: float = 0  # counts the runs on the store, up to the one that opened this version
    read_options: Mapping[str, Any] | None = None  # a value for each name in `READ_OPTIONS`
    first_format: Sequence[Any] | None = None  # the `DefaultFormat` that it was read in, if given none

    @classmethod
    def only_video(cls, row_count: int) -> "VideoEntry":
        """The entry of the video of `map_frames`, whose key and id are empty."""
        return cls(key="", is_opened=True, row_count=row_count)

    def with_error(self, error: str) -> "VideoEntry":
        """The entry that stands for this video once it has turned out to be unreadable."""
        return VideoEntry(self.key, self.name, error, self.span)

    def to_json(self) -> JsonObject:
        if not self.is_opened:
            unopened = {"key": self.key, "name": self.name}
            if self.error:
                unopened["error"] = self.error
            if self.span:
                unopened["span"] = self.span
            return unopened
        if not self.id:  # the video of `map_frames`
            return {"key": self.key, "id": self.id, "generation": self.generation, "rows": self.row_count}
        stored: JsonObject = {
            "id": self.id,
            "content": self.content,
            "rows": self.row_count,
            "cut_short": self.cut_short,
            "key": self.key,
            "name": self.name,
            "stamp": list(self.stamp),
            "generation": self.generation,
        }
        if self.span:
            stored["span"] = self.span
        if self.read_options is not None:
            stored["read"] = self.read_options
        if self.first_format is not None:
            stored["first_format"] = self.first_format
        return stored

    @classmethod
    def from_json(cls, stored: JsonObject) -> "VideoEntry":
        return cls(
            key=stored["key"],
            name=stored.get("name", ""),
            error=stored.get("error", ""),
            span=stored.get("span", ""),
            is_opened="id" in stored,
            id=stored.get("id", ""),
            content=stored.get("content", ""),
            row_count=stored.get("rows", 0),
            cut_short=stored.get("cut_short", False),
            stamp=FileStamp(*stored.get("stamp", NO_STAMP)),
            generation=stored.get("generation", 0),
            read_options=stored.get("read"),
            first_format=stored.get("first_format"),
        )


@dataclass(frozen=True)
class VideoRows:
    """The rows `start` to `stop` of one video, as a piece holds them."""

    video: VideoEntry
    start: int
    stop: int
    offset: int  # the row of the piece where they begin
    checksums: PacketChecksums
    carry_bytes: int = 0  # the length of the carry's state, if one was saved with the piece
    carry_row: int | None = None  # the state is that before this row. None stands for `stop`.
    copied_at: int | None = None  # if they were copied out of a store's arrays: its number of joins then

    def to_json(self) -> JsonObject:
        stored = self.video.to_json()
        stored |= {"start": self.start, "stop": self.stop, "at": self.offset, "checksums": self.checksums}
        if self.carry_bytes:
            stored["carry"] = self.carry_bytes
        if self.carry_row is not None:
            stored["carry_row"] = self.carry_row
        if self.copied_at is not None:
            stored |= {"first": None, "copied_at": self.copied_at}
        return stored

    @classmethod
    def from_json(cls, stored: JsonObject) -> "VideoRows":
        return cls(
            video=VideoEntry.from_json(stored),
            start=stored["start"],
            stop=stored["stop"],
            offset=stored["at"],
            checksums=stored["checksums"],
            carry_bytes=stored.get("carry", 0),
            carry_row=stored.get("carry_row"),
            copied_at=stored.get("copied_at"),
        )


@dataclass(frozen=True)
class TableEntry:
    """One line of a store's table of videos: a video, and where its rows begin in the store's arrays."""

    video: VideoEntry
    first_row: int | None = None  # None if its rows are not in the arrays
    checksums: PacketChecksums | None = None  # None if they never were

    @property
    def is_in_arrays(self) -> bool:
        return self.first_row is not None

    def to_json(self) -> JsonObject:
        stored = self.video.to_json() | {"first": self.first_row}
        if self.checksums is not None:
            stored["checksums"] = self.checksums
        return stored

    @classmethod
    def from_json(cls, stored: JsonObject) -> "TableEntry":
        return cls(VideoEntry.from_json(stored), stored["first"], stored.get("checksums"))


def merged_ranges(ranges: SavedRanges) -> SavedRanges:
    """The same rows in as few ranges as can be, in rising order."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1]:  # it touches or overlaps the last one
            last_start, last_stop = merged[-1]
            merged[-1] = (last_start, max(last_stop, stop))
        else:
            merged.append((start, stop))
    return merged


def saved_prefix(ranges: SavedRanges) -> int:
    """How many rows are saved from row 0 on, up to the first gap."""
    merged = merged_ranges(ranges)
    if not merged:
        return 0
    start, stop = merged[0]
    return stop if start == 0 else 0
