"""The store of `map_videos`."""

import uuid
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._model.entries import JsonObject, TableEntry, VideoEntry, VideoRows
from videoarray._model.errors import VideoError
from videoarray._model.pieces import Piece, ragged_groups
from videoarray._stores import assembly, old_formats, zarr_files
from videoarray._stores.catalogue import Catalogue
from videoarray._stores.result_records import FORMAT_VERSION, VideoListing, table_from_json, table_to_json
from videoarray._stores.results import (
    LISTING,
    PARTIAL,
    RECORD,
    Join,
    ResultStore,
    SavedWork,
    forced_attribute,
    write_record,
)
from videoarray._stores.zarr_files import Put

if TYPE_CHECKING:
    import xarray

CHUNK_DIVISOR = 8  # its chunks are so many times smaller, since each join writes the last one again
LOST = "its saved rows went missing. Call again with resume=True."


class GrowingStore(ResultStore):
    """The results for many videos, end to end. Each join appends the videos that have been finished.

    To replace a video that has changed, one join cuts the arrays back to it, and the next appends the rest.
    """

    @property
    def is_final(self) -> bool:
        return False

    @property
    def may_have_been_rewritten(self) -> bool:
        """A later join puts the record back into the root, and so hides the sign of such a write."""
        return True

    def check_resume_spares(self, inputs: Iterable[Place]) -> None:
        """The inputs of `map_videos` are checked only before an overwrite."""

    def saved_pieces(self, already_read: Sequence[Piece] = (), *, verify: bool = True) -> list[Piece]:
        pieces = self.pieces.all(already_read, verify=verify)
        if self.record.started_in is not None:
            earlier_pieces = replace(self.pieces, folder=self.place / old_formats.PIECES)
            pieces += earlier_pieces.all(already_read, verify=verify)
        return pieces

    def saved_work(self, already_read: Sequence[Piece] = (), *, verify: bool = True) -> SavedWork:
        listings = self._read_listings()  # first, so that the pieces of a run that has finished are all seen
        table = self._read_table()
        return SavedWork(table, self.record.schema, self.saved_pieces(already_read, verify=verify), listings)

    def _read_table(self) -> list[TableEntry]:
        if not self.joins:
            return []
        place = self.in_record("videos", self.joins)
        table = table_from_json(zarr_files.read_record(place))
        if table is None:
            self.check_unchanged()  # a later join deletes it
            raise VideoError(f"{place} is absent or garbled. Restore it from a copy, or pass overwrite=True.")
        return table

    def _read_listings(self) -> dict[str, VideoListing]:
        """By its name, the listing of each run that is going on or was stopped."""
        listings = {}
        for name in sorted(files.children(self.pieces.folder)):
            if name.startswith(f"{self.prefix}{LISTING}"):
                listings[name] = VideoListing.from_json(zarr_files.read_record(self.pieces.folder / name))
        if self.record.format_version == FORMAT_VERSION:
            return listings
        # Format 2 had one listing, which has no name. It lay in the group that repeats the root's record.
        copy_of_record = zarr_files.read_record(self.place / RECORD)
        is_of_this_job = copy_of_record.get("claim") == self.claim
        return {"": old_formats.listing(copy_of_record if is_of_this_job else {})} | listings

    def add_listing(self, videos: Sequence[VideoEntry]) -> str:
        self.prepare_for_pieces()  # an earlier run has cleared their folder away
        place = self.among_pieces(f"{LISTING}{uuid.uuid4().hex[:8]}")
        write_record(place, VideoListing(videos).to_json())
        return place.basename

    def before_joining(self) -> Self:
        """The store as it is now, since the user may have added to it while the job ran."""
        return self.reloaded()

    def work_of_all_runs(self, already_read: Sequence[Piece]) -> SavedWork:
        """A join also takes in the videos that other runs have finished."""
        return self.saved_work(already_read)

    def next_join(self, catalogue: Catalogue, videos: Sequence[VideoEntry]) -> Join | None:
        self.check_unchanged()
        table = [
            entry if catalogue.has_ended(entry.video) else TableEntry(entry.video.with_error(LOST))
            for entry in catalogue.table_with(videos)
        ]
        first_stale_row = _first_stale_row(catalogue.table, table)
        if first_stale_row is not None:
            return self._join_that_cuts_back(catalogue, table, first_stale_row)
        join = self._join_that_appends(catalogue, table)
        if self.joins and join.table == catalogue.table:
            return None
        return join

    def _stored_rows(self, catalogue: Catalogue) -> dict[str, int]:
        """For each dimension that grows, how many rows the arrays have."""
        groups = ragged_groups(catalogue.schema or {}).values()
        growing = {"row", *(f"{group}_row" for group in groups)}
        return {name: size for name, size in (self.record.sizes or {}).items() if name in growing}

    def _join_that_appends(self, catalogue: Catalogue, table: list[TableEntry]) -> Join:
        """The join that adds the finished videos of the `table` which are not in the arrays yet."""
        kept_rows = self._stored_rows(catalogue)
        next_row = kept_rows.get("row", 0)
        new_table = list(table)
        appended = []
        for position, entry in enumerate(table):
            if entry.video.is_opened and not entry.is_in_arrays:
                new_table[position] = TableEntry(entry.video, next_row, catalogue.checksums(entry.video))
                appended.append(entry.video)
                next_row += entry.video.row_count
        return Join(catalogue.pieces_of(appended), new_table, kept_rows)

    def _join_that_cuts_back(self, catalogue: Catalogue, table: list[TableEntry], end_row: int) -> Join:
        """The join that ends the arrays at `end_row`. The rows after it are first saved as pieces again."""
        from videoarray._stores import stored_dataset  # it imports xarray, which is slow

        kept_rows = self._stored_rows(catalogue)
        groups = set(ragged_groups(catalogue.schema or {}).values())
        current_ids = {entry.video.id for entry in table if entry.video.is_opened}
        for piece in stored_dataset.stored_pieces(self, catalogue.table, end_row):
            for group in groups:
                kept_rows[f"{group}_row"] -= piece.lengths[f"{group}_frame"]
            self._save_copy(piece, current_ids)
        kept_rows["row"] = end_row

        new_table = list(table)
        for position, entry in enumerate(table):
            if entry.first_row is not None and entry.first_row >= end_row:
                new_table[position] = replace(entry, first_row=None)
        return Join([], new_table, kept_rows)

    def _save_copy(self, piece: Piece, video_ids: set[str]) -> None:
        """Save some rows of the arrays as a piece that counts only for these videos, if it has any."""
        contents = [
            replace(rows, copied_at=self.joins) for rows in piece.contents if rows.video.id in video_ids
        ]
        if contents:
            arrays = {name: piece.load(name) for name in piece.lengths}
            self.save(replace(piece, arrays=arrays, contents=contents))

    def rows_per_chunk(self, length: int, most_rows: int) -> int:
        return max(1, most_rows // CHUNK_DIVISOR)

    def save_table(self, table: Sequence[TableEntry], put: Put) -> JsonObject:
        """The table is long and the root is read often, so the table gets a group to itself."""
        write_record(self.in_record("videos", self.joins + 1), table_to_json(table), put)
        return {}

    def garbage_among(self, names: set[str], catalogue: Catalogue, listings: Collection[str]) -> set[str]:
        """Other runs may still be at work, so all that they could need stays."""
        spent = {*listings, *self._spent_pieces(catalogue)}

        def is_of_overwritten_job(name: str) -> bool:
            return not name.startswith((self.prefix, ".")) and name != zarr_files.METADATA

        return {
            name
            for name in names
            if name in spent or is_of_overwritten_job(name) or self.is_of_earlier_join(name)
        }

    def _spent_pieces(self, catalogue: Catalogue) -> list[str]:
        """The names of the pieces whose videos are all in the arrays, in that version or in a later one."""
        joined = [entry.video for entry in catalogue.table if entry.is_in_arrays]
        joined_ids = {video.id for video in joined}
        joined_by_key = {video.key: video for video in joined}

        def is_spent(rows: VideoRows) -> bool:
            if rows.copied_at is not None and rows.copied_at >= self.joins:
                return False  # another run has copied them, and is about to cut the arrays back
            if rows.video.id in joined_ids:
                return True
            other_version = joined_by_key.get(rows.video.key)
            if other_version is None:
                return False
            return (
                other_version.generation >= rows.video.generation or other_version.stamp == rows.video.stamp
            )

        return [piece.name for piece in catalogue.pieces if all(map(is_spent, piece.contents))]

    def finished_result(self) -> "xarray.Dataset | None":
        from videoarray._stores import stored_dataset  # it imports xarray, which is slow

        has_unfinished_run = self.can_be_listed and bool(self._read_listings())
        if has_unfinished_run or not self.record.complete:
            return None
        dataset = stored_dataset.of_store(self, attributes=forced_attribute(self.code_changes()))
        return stored_dataset.loaded_if_small(dataset)

    def result_so_far(self, catalogue: Catalogue, listings: Collection[VideoListing]) -> "xarray.Dataset":
        """It has the rows of the arrays and of the pieces, and says which videos are ``finished``."""
        from videoarray._stores import stored_dataset  # it imports xarray, which is slow

        for piece in stored_dataset.stored_pieces(self, catalogue.table):
            catalogue.add(piece)
        listed = {video.key: video for listing in listings for video in listing.videos}
        table = catalogue.table_with([_entry_to_show(catalogue, video) for video in listed.values()])
        columns = assembly.of_videos(catalogue, table, range(len(table)))
        has_ended = np.array([catalogue.has_ended(entry.video) for entry in table], bool)
        # A store of format 2 has no arrays, and so comes here even when it is finished.
        if listings and all(listing.is_finished for listing in listings) and has_ended.all():
            return stored_dataset.of_columns(
                columns, {"complete": 1}, may_be_lazy=True, place=self.pieces.folder
            )
        columns["finished"] = assembly.in_memory("video", has_ended)
        return stored_dataset.of_columns(columns, PARTIAL, may_be_lazy=True, place=self.pieces.folder)


def _first_stale_row(old_table: Sequence[TableEntry], new_table: Sequence[TableEntry]) -> int | None:
    """The first row in the arrays of a video that the new table replaces, or None if it replaces none."""
    stale_rows = [
        old.first_row
        for old, new in zip(old_table, new_table, strict=False)
        if old.first_row is not None and old.first_row != new.first_row
    ]
    return min(stale_rows, default=None)


def _entry_to_show(catalogue: Catalogue, listed: VideoEntry) -> VideoEntry:
    """The latest saved version of a listed video, unless it has none, or failed before that was finished."""
    latest = catalogue.latest.get(listed.key)
    if latest is None or (listed.error and not catalogue.is_finished(latest)):
        return listed.with_error(listed.error)
    return latest
