"""The store of `map_frames`."""

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Self

from videoarray._io.place import Place
from videoarray._model.entries import JsonObject, TableEntry, VideoEntry
from videoarray._model.pieces import Piece
from videoarray._stores import assembly, old_formats, zarr_files
from videoarray._stores.catalogue import Catalogue
from videoarray._stores.result_records import VideoListing, table_from_json, table_to_json
from videoarray._stores.results import PARTIAL, RECORD, Join, ResultStore, SavedWork, forced_attribute
from videoarray._stores.zarr_files import Put

if TYPE_CHECKING:
    import xarray


class SingleVideoStore(ResultStore):
    """The results for one video. It holds only pieces until its one join, and only arrays after that."""

    @property
    def is_final(self) -> bool:
        return self.joins > 0

    @property
    def may_have_been_rewritten(self) -> bool:
        """Such a write takes the record out of the root, and no join follows to put it back."""
        return self.root_lacks_record

    def check_resume_spares(self, inputs: Iterable[Place]) -> None:
        self._check_spares(inputs, self.record.variables)

    def saved_pieces(self, already_read: Sequence[Piece] = (), *, verify: bool = True) -> list[Piece]:
        return self.pieces.all(already_read, verify=verify)

    def saved_work(self, already_read: Sequence[Piece] = (), *, verify: bool = True) -> SavedWork:
        if self.is_final:
            return SavedWork(self._read_table(), self.record.schema, pieces=[], listings={})
        pieces = self.saved_pieces(already_read, verify=verify)
        return SavedWork(table=[], schema=self.record.schema, pieces=pieces, listings={})

    def _read_table(self) -> list[TableEntry]:
        """The table has one entry, and lies in the copy of the record, which the root usually repeats."""
        repeated = self.root.members.get(RECORD)
        copy_of_record = repeated.record if repeated else {}
        if not copy_of_record:
            copy_of_record = zarr_files.read_record(self.place / RECORD)
        return table_from_json(copy_of_record) or old_formats.table(copy_of_record)

    def add_listing(self, videos: Sequence[VideoEntry]) -> None:
        """It keeps no listing, since its record names its one video."""

    def before_joining(self) -> Self:
        """The store as it was opened. If another run has joined it since, the join finds that out."""
        return self

    def work_of_all_runs(self, already_read: Sequence[Piece]) -> None:
        """A run that comes to the join has all the rows itself."""

    def next_join(self, catalogue: Catalogue, videos: Sequence[VideoEntry]) -> Join | None:
        if self.is_final:
            return None
        (video,) = videos
        table = [TableEntry(video, first_row=0, checksums=catalogue.checksums(video))]
        return Join(catalogue.pieces, table, kept_rows={})

    def rows_per_chunk(self, length: int, most_rows: int) -> int:
        return max(1, min(length, most_rows))

    def save_table(self, table: Sequence[TableEntry], put: Put) -> JsonObject:
        """The table is short, so it is saved within the copy of the record."""
        return table_to_json(table)

    def garbage_among(self, names: set[str], catalogue: Catalogue, listings: Collection[str]) -> set[str]:
        """After the one join, nothing among the pieces is needed."""
        return names

    def finished_result(self) -> "xarray.Dataset | None":
        from videoarray._stores import stored_dataset  # it imports xarray, which is slow

        if not self.record.complete:
            return None
        return stored_dataset.of_store(self, attributes=forced_attribute(self.code_changes()))

    def result_so_far(self, catalogue: Catalogue, listings: Collection[VideoListing]) -> "xarray.Dataset":
        """It has the saved rows in rising order, each once."""
        from videoarray._stores import stored_dataset  # it imports xarray, which is slow

        job = self.record.job
        video = VideoEntry.only_video(max((piece.stop for piece in catalogue.pieces), default=0))
        columns = assembly.of_frames(catalogue, video, first_date=job.parameters.first_date)
        if not job.parameters.has_times:
            del columns["time"]
        return stored_dataset.of_columns(
            columns, (job.attributes or {}) | PARTIAL, may_be_lazy=True, place=self.pieces.folder
        )
