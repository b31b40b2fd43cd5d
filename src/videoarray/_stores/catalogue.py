"""Which rows of which videos a job has so far, whether in a store's arrays or in pieces."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from videoarray._model.entries import SavedRanges, TableEntry, VideoEntry, VideoRows, saved_prefix
from videoarray._model.index import Ints
from videoarray._model.pieces import Piece, Schema


class RowLocations(NamedTuple):
    """Where some saved rows lie. Each array has a value for each row."""

    videos: Ints  # which of the videos that were asked for it belongs to
    pieces: Ints  # the number of its piece in the catalogue
    offsets: Ints  # its row in that piece


class Catalogue:
    """An index, in memory, of a job's work: the `table` of the videos in a store's arrays, and the `pieces`.

    A video is looked up by its id, so the rows of another version of the same file never count for it.
    """

    def __init__(self, table: Sequence[TableEntry] = (), schema: Schema | None = None) -> None:
        self.table = table
        self.schema = schema or None  # that the arrays and all the pieces fit
        self.pieces: list[Piece] = []
        # By its key, the last version of each file that any run has seen.
        self.latest = {entry.video.key: entry.video for entry in table if entry.video.is_opened}
        self._unreadable: dict[str, VideoEntry] = {}  # by key, the videos that earlier runs could not read
        self._in_arrays = {entry.video.id: entry for entry in table if entry.is_in_arrays}
        # By a video's id, its rows in each piece, with the number of that piece.
        self._in_pieces: dict[str, list[tuple[int, VideoRows]]] = defaultdict(list)

    def add(self, piece: Piece) -> None:
        """Add a piece, which must fit the schema."""
        for rows in piece.contents:
            self._in_pieces[rows.video.id].append((len(self.pieces), rows))
            self._note_version(rows.video)
        self.pieces.append(piece)

    def add_listed(self, listed: VideoEntry) -> None:
        """Note what an earlier run found: a video's error, or a later name or stamp of one that has rows."""
        if listed.error:
            self._unreadable[listed.key] = listed.with_error(listed.error)
        saved_rows = self.rows_in_pieces(listed)
        if not saved_rows:
            return
        saved = saved_rows[0].video
        seen_later = replace(
            saved,
            key=listed.key,
            name=listed.name,
            stamp=listed.stamp,
            generation=listed.generation,
            read_options=listed.read_options or saved.read_options,
            first_format=listed.first_format or saved.first_format,
        )
        self._note_version(seen_later)

    def _note_version(self, video: VideoEntry) -> None:
        """Make this the latest version of its file, unless as late a run has seen another."""
        latest = self.latest.get(video.key)
        if latest is None or video.generation > latest.generation:
            self.latest[video.key] = video

    def rows_in_pieces(self, video: VideoEntry) -> list[VideoRows]:
        return [rows for _, rows in self._in_pieces.get(video.id, ())]

    def saved_ranges(self, video: VideoEntry) -> SavedRanges:
        """The ranges of a video's rows that are done. They may overlap, and come in any order."""
        if video.id in self._in_arrays:
            return [(0, video.row_count)]
        return [(rows.start, rows.stop) for rows in self.rows_in_pieces(video)]

    def checksums(self, video: VideoEntry) -> list[Any]:
        """The checksums of the packets that a video's saved rows came from, each once."""
        if video.id in self._in_arrays:
            checksums = self._in_arrays[video.id].checksums or ()
        else:
            checksums = [checksum for rows in self.rows_in_pieces(video) for checksum in rows.checksums]
        distinct = {repr(checksum): checksum for checksum in checksums}  # lists cannot be keys themselves
        return list(distinct.values())

    def is_finished(self, video: VideoEntry) -> bool:
        """True if all the rows of this version of a video are done."""
        return video.is_opened and saved_prefix(self.saved_ranges(video)) == video.row_count

    def has_ended(self, video: VideoEntry) -> bool:
        """True if nothing is left to do for a video, since it is finished or unreadable."""
        return bool(video.error) or self.is_finished(video)

    def pieces_of(self, videos: Iterable[VideoEntry]) -> list[Piece]:
        """The pieces that have rows of any of these videos, in the order in which they were added."""
        numbers = {number for video in videos for number, _ in self._in_pieces.get(video.id, ())}
        return [self.pieces[number] for number in sorted(numbers)]

    def locations(self, videos: Sequence[VideoEntry]) -> RowLocations:
        """Where in the pieces each saved row of these videos lies, video by video and in rising order."""
        edges = np.cumsum([0, *(video.row_count for video in videos)])
        piece_numbers, offsets = np.full((2, edges[-1]), -1)
        for first_row, video in zip(edges.tolist(), videos, strict=False):
            for number, rows in self._in_pieces.get(video.id, ()):
                covered = slice(first_row + rows.start, first_row + rows.stop)
                piece_numbers[covered] = number
                offsets[covered] = rows.offset + np.arange(rows.stop - rows.start)
        video_numbers = np.repeat(np.arange(len(videos)), np.diff(edges))
        is_saved = piece_numbers >= 0
        return RowLocations(video_numbers[is_saved], piece_numbers[is_saved], offsets[is_saved])

    def table_with(self, listed: Sequence[VideoEntry]) -> list[TableEntry]:
        """A copy of the table with the `listed` videos, and any others that are finished or unreadable.

        A video that the table has keeps its position, and a new one is appended.
        """
        table = list(self.table)
        position_by_key = {entry.video.key: position for position, entry in enumerate(table)}
        position_by_id = {
            entry.video.id: position for position, entry in enumerate(table) if entry.video.is_opened
        }
        for video in [*listed, *self._unlisted(listed)]:
            position = position_by_key.get(video.key)
            if position is None:  # a video that was moved has a new key, but its old id
                position = position_by_id.get(video.id)
            if position is None:
                position = len(table)
                table.append(TableEntry(video))
            else:
                old = table[position]
                new = self._replacement(old, video)
                if new is None:
                    continue
                table[position] = new
                position_by_key.pop(old.video.key, None)
            entered = table[position].video
            position_by_key[entered.key] = position
            if entered.is_opened:
                position_by_id[entered.id] = position
        return table

    def _unlisted(self, listed: Sequence[VideoEntry]) -> list[VideoEntry]:
        """The videos besides those `listed` that other runs found unreadable, or finished without a join."""
        unreadable_keys = self._unreadable.keys() - {video.key for video in listed}
        unreadable = [self._unreadable[key] for key in sorted(unreadable_keys)]

        opened_keys = {video.key for video in listed if video.is_opened}
        videos_in_table = [entry.video for entry in self.table]
        taken_ids = {video.id for video in [*listed, *videos_in_table] if video.is_opened}
        finished = [
            video
            for video in self.latest.values()
            if video.key not in opened_keys and video.id not in taken_ids and self.is_finished(video)
        ]
        return unreadable + finished

    def _replacement(self, old: TableEntry, video: VideoEntry) -> TableEntry | None:
        """What becomes of a file's line in the table now that it was seen as `video`. None if it stays."""
        if old.is_in_arrays and _is_same_version(old.video, video):
            return replace(old, video=_seen_again(old.video, video))
        if self.is_finished(old.video) and not self.is_finished(video):
            return None  # a finished version gives way only to another that is finished
        return TableEntry(video)


def _is_same_version(old: VideoEntry, new: VideoEntry) -> bool:
    """True if both have the same rows. Two runs that began a video apart have given it two ids."""
    if not new.is_opened:
        return False
    if old.id == new.id:
        return True
    return old.content == new.content and old.stamp == new.stamp and old.row_count == new.row_count


def _seen_again(old: VideoEntry, new: VideoEntry) -> VideoEntry:
    """The `old` entry, with the name and stamp of the `new` one if its file was moved or touched."""
    if (old.key, old.name, old.stamp) == (new.key, new.name, new.stamp):
        return old
    return replace(old, key=new.key, name=new.name, stamp=new.stamp, generation=new.generation)
