"""A store of results: what its two kinds have in common. FORMATS.md describes its files.

Tasks save their rows as *pieces*, and a *join* writes finished videos from the pieces into plain Zarr arrays.
A `SingleVideoStore`, of `map_frames`, is joined once. A `GrowingStore`, of `map_videos`, is joined again
whenever videos are added. `claiming` opens a store as the one or the other.

Several runs of a job may work on one store, and none takes a lock. The root holds a claim, which only an
overwrite changes, and counts the joins. Whatever replaces a file goes through a `files.Fence`, so that a run
whose view of the root is out of date changes nothing.
"""

import contextlib
import itertools
import json
import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from videoarray._io import files
from videoarray._io.overwriting import check_not_an_input
from videoarray._io.place import Place
from videoarray._io.zarr_stores import check_deletes
from videoarray._model.entries import JsonObject, TableEntry, VideoEntry
from videoarray._model.errors import VideoError
from videoarray._model.lazy import cached_property
from videoarray._model.pieces import Piece, Schema
from videoarray._stores import old_formats, zarr_files
from videoarray._stores.catalogue import Catalogue
from videoarray._stores.result_records import (
    FORMAT_VERSION,
    KIND,
    CodeChange,
    JoinRecord,
    StoreRecord,
    VideoListing,
)
from videoarray._stores.saved_pieces import SavedPieces
from videoarray._stores.zarr_files import GarbledError, GroupMetadata, Metadata, Put

if TYPE_CHECKING:
    import xarray

UNFINISHED = "_unfinished"  # the folder of the pieces
PIECE_FOLDERS = (UNFINISHED, old_formats.PIECES)
RECORD = "_videoarray"  # a group with what must outlast the root's attributes, which xarray replaces
# Among the pieces, each of these follows the claim's prefix in the name of something else.
JOIN = ".join"  # a `JoinRecord`
STAGED = ".staged"  # a folder of files on their way through a fence
LISTING = ".videos"  # a `VideoListing`
MOST_ATTEMPTS = 8  # at a write that another process keeps disturbing
PARTIAL = {
    "complete": 0,
    "note": "partial: the job is still running, or was stopped",
}  # a result's attributes

T = TypeVar("T")


class Overtaken(Exception):
    """Another run changed the store first."""


class Join(NamedTuple):
    """What goes into the next state of a store."""

    pieces: list[Piece]
    table: list[TableEntry]  # all the videos that the store will have
    kept_rows: dict[str, int]  # for each dimension that grows, how many of the stored rows stay


class SavedWork(NamedTuple):
    """All that a store held at one moment."""

    table: list[TableEntry]
    schema: Schema | None  # of its arrays
    pieces: list[Piece]
    listings: dict[str, VideoListing]  # by name, those of the runs that are going on or were stopped


@dataclass(frozen=True)
class ResultStore:
    """The place where one job saves its results, as it was when its root was last read."""

    place: Place
    record: StoreRecord
    root: GroupMetadata = field(default_factory=lambda: GroupMetadata({}), repr=False)  # empty if it is new

    # What each kind of store does in its own way.

    @property
    @abstractmethod
    def is_final(self) -> bool:
        """True if no further join can follow, so that the store takes no more pieces."""

    @property
    @abstractmethod
    def may_have_been_rewritten(self) -> bool:
        """True if the user may have rewritten the arrays with xarray, which leaves out chunks of zeros."""

    @abstractmethod
    def check_resume_spares(self, inputs: Iterable[Place]) -> None:
        """Raise if one of the `inputs` lies where a resumed job would write or delete."""

    @abstractmethod
    def saved_pieces(self, already_read: Sequence[Piece] = (), *, verify: bool = True) -> list[Piece]:
        """The whole pieces that are there now, as `SavedPieces.all` finds them."""

    @abstractmethod
    def saved_work(self, already_read: Sequence[Piece] = (), *, verify: bool = True) -> SavedWork:
        """Read all that the store holds, but for the pieces that are `already_read`.

        With `verify`, a piece counts only if all its arrays pass their checksums.
        """

    @abstractmethod
    def add_listing(self, videos: Sequence[VideoEntry]) -> str | None:
        """Record which videos a run sets out to do. It returns the name of the listing, if one is kept."""

    @abstractmethod
    def before_joining(self) -> Self:
        """The state of the store from which a run begins to join."""

    @abstractmethod
    def work_of_all_runs(self, already_read: Sequence[Piece]) -> SavedWork | None:
        """The work that the next join must heed, or None if the joining run's own work is enough."""

    @abstractmethod
    def next_join(self, catalogue: Catalogue, videos: Sequence[VideoEntry]) -> Join | None:
        """The join that a run with these `videos` needs next, or None once all that is finished is joined."""

    @abstractmethod
    def rows_per_chunk(self, length: int, most_rows: int) -> int:
        """How many rows go into a chunk of a new array of this `length`, if `most_rows` fit into one."""

    @abstractmethod
    def save_table(self, table: Sequence[TableEntry], put: Put) -> JsonObject:
        """Save the table of the next join. It returns what the copy of the record must hold of it."""

    @abstractmethod
    def garbage_among(self, names: set[str], catalogue: Catalogue, listings: Collection[str]) -> set[str]:
        """Of some `names` in a folder of pieces, those that a run may delete once it has finished joining.

        The `catalogue` has the pieces that this run knows, and `listings` names its listings.
        """

    @abstractmethod
    def finished_result(self) -> "xarray.Dataset | None":
        """The result as the arrays have it, or None if some work is not in them yet."""

    @abstractmethod
    def result_so_far(self, catalogue: Catalogue, listings: Collection[VideoListing]) -> "xarray.Dataset":
        """The result of a job that is running or was stopped, from the `catalogue` of its saved work."""

    # What the record says.

    @property
    def claim(self) -> str:
        """It tells this job from an earlier one in the same place, whose workers may still be writing."""
        return self.record.claim

    @property
    def joins(self) -> int:
        return self.record.joins

    @property
    def function(self) -> str:
        """The name of the function whose results these are, for messages."""
        return self.record.job.parameters.function

    @property
    def was_begun_by_0_3_or_earlier(self) -> bool:
        """Those releases recorded no version of Python."""
        code = self.record.job.code
        return code is None or code.python is None

    @property
    def root_lacks_record(self) -> bool:
        """True if xarray has replaced the root's attributes, so that only the copy of the record is left."""
        return not self.root.record

    # Where things lie.

    @property
    def prefix(self) -> str:
        """The start of the claim. It begins the name of everything that this job puts among the pieces."""
        return self.claim[:8]

    @property
    def pieces(self) -> SavedPieces:
        return SavedPieces(self.place / UNFINISHED, self.prefix)

    def among_pieces(self, name: str) -> Place:
        """The place of a join's record, a listing or a folder of staged files."""
        return self.pieces.folder / f"{self.prefix}{name}"

    def in_record(self, name: str, number: int) -> Place:
        """The place of one of a numbered series of records, such as the changes of the code."""
        return self.place / RECORD / f"{name}-{self.prefix}-{number}"

    def is_of_earlier_join(self, name: str) -> bool:
        """True if this name among the pieces is of something that a completed join recorded or staged."""
        match = re.search(rf"(?:{re.escape(JOIN)}|{re.escape(STAGED)})(?P<join>\d*)", name)
        return match is not None and int(match["join"] or 0) < self.joins

    @property
    def can_be_listed(self) -> bool:
        """False on a web server."""
        return self.place.protocol not in ("http", "https")

    @cached_property
    def paths(self) -> set[str] | None:
        """All its files as they were when first asked for, or None if they cannot be listed."""
        return set(files.tree(self.place)) if self.can_be_listed else None

    def written_variables(self) -> list[str]:
        """The names of the arrays that the library has written in the store, or has set out to write."""
        names: set[str] = set()
        for child in files.children(self.pieces.folder):
            if JOIN in child:
                names.update(
                    JoinRecord.from_json(zarr_files.read_record(self.pieces.folder / child)).variables
                )
        # The root is read last, since it lists the variables of a join before that record is cleared away.
        current = read_root(self.place)
        if current:
            names.update(current.record.variables)
        return sorted(names)

    def check_overwrite_spares(self, inputs: Iterable[Place]) -> None:
        """Raise if an overwrite cannot delete files here, or if it would delete one of the `inputs`."""
        check_deletes(self.place)
        self._check_spares(inputs, self.written_variables())

    def _check_spares(self, inputs: Iterable[Place], variables: Sequence[str]) -> None:
        """Raise if one of the `inputs` lies in one of these arrays, or in a folder of the library's."""
        for name in (*PIECE_FOLDERS, RECORD, *variables):
            check_not_an_input(inputs, self.place / name)

    # Keeping up with other runs.

    def reloaded(self) -> Self:
        """The store as it is now. It raises VideoError if that is no longer this job's."""
        current = read_root(self.place)
        if current is None or current.record.claim != self.claim:
            raise VideoError(f"{self.place} was deleted or overwritten after it was opened.")
        return replace(self, record=current.record, root=current.metadata)

    def check_unchanged(self) -> None:
        """Raise `Overtaken` if another run has made a join since the root was read."""
        if self.reloaded().joins != self.joins:
            raise Overtaken

    def read_consistently(self, read: Callable[[Self], T]) -> T:
        """Call `read` with the store. If a join comes in between, call it again with the new state."""
        store = self
        while True:
            try:
                outcome = read(store)
                if not store.is_final:
                    store.check_unchanged()
                return outcome
            except (Overtaken, VideoError, GarbledError):
                current = store.reloaded()
                if current.joins == store.joins:  # no join is to blame
                    raise
                store = current

    def fenced(self, check: Callable[[], object]) -> Put:
        """A function that stages a file, calls `check`, and moves the file into place unless that raises."""
        fence = files.Fence(self.among_pieces(f"{STAGED}{self.joins}"), "", check)
        return partial(files.put, fence=fence)

    # Writing.

    def root_metadata(
        self, members: Mapping[str, Metadata] | None = None, attributes: JsonObject | None = None
    ) -> GroupMetadata:
        """The metadata of a root with this store's record, beside these `members` and other `attributes`."""
        with_record = {
            **(attributes or {}),
            "complete": int(self.record.complete),
            "videoarray": json.dumps(self.record.to_json()),
        }
        return GroupMetadata.new(with_record, members or {})

    def prepare_for_pieces(self) -> None:
        """In a zarr Store, make the folder of the pieces a group. Icechunk lists only what lies in one."""
        if self.place.store:
            GroupMetadata.new({}).write(self.pieces.folder)

    def takes_pieces(self) -> bool:
        """True if pieces can be saved: this process sees the store, and the job is still going on."""
        try:
            return not self.reloaded().is_final
        except (OSError, ImportError, VideoError):
            return False

    def save(self, piece: Piece) -> Piece:
        """Save a piece, and return it with its name. It has none if another run has just finished the job."""
        for _ in range(MOST_ATTEMPTS):
            with contextlib.suppress(FileNotFoundError):  # another run is clearing an empty folder away
                return self.pieces.save(piece)
            if self.reloaded().is_final:
                return piece
        return self.pieces.save(piece)

    def code_changes(self) -> list[CodeChange]:
        """What later runs have recorded of their code, in order."""
        # A final store is listed anyway to open its arrays, and that spares asking for an absent record.
        paths = self.paths if self.is_final else None
        changes = []
        for number in itertools.count(1):
            place = self.in_record("code", number)
            if paths is not None and f"{RECORD}/{place.basename}/{zarr_files.METADATA}" not in paths:
                break
            stored = zarr_files.read_record(place)
            if not stored:
                break
            changes.append(CodeChange.from_json(stored))
        return changes

    def add_code_change(self, number: int, change: CodeChange) -> bool:
        """Write the change with this number. It returns False if another run has written that one first."""
        return bool(write_record(self.in_record("code", number), change.to_json(), files.create))

    # Pickling, for workers and within a lazy result. The record is pickled as its JSON, as it always was.

    def without_root(self) -> Self:
        """A copy without the root's metadata, which is large, and which only joins and new Datasets need."""
        return replace(self, root=GroupMetadata({}))

    def __getstate__(self) -> dict[str, Any]:
        return {"place": self.place, "record": self.record.to_json(), "root": self.root.document}

    def __setstate__(self, state: dict[str, Any]) -> None:
        record = StoreRecord.from_json(state["record"])
        vars(self).update(place=state["place"], record=record, root=GroupMetadata(state["root"]))


class StoreRoot(NamedTuple):
    """The root of a store of results, as it was read."""

    record: StoreRecord
    metadata: GroupMetadata


def read_root(place: Place) -> StoreRoot | None:
    """The root of the store of results at `place`, or None if there is no such store."""
    try:
        metadata = GroupMetadata.read(place)
    except GarbledError:
        return None
    if metadata is None:
        return None
    stored = metadata.record or zarr_files.read_record(place / RECORD)
    if stored.get("kind") != KIND:
        return None
    format_version = stored.get("format_version")
    if format_version == FORMAT_VERSION:
        return StoreRoot(StoreRecord.from_json(stored), metadata)
    if format_version in old_formats.FORMAT_VERSIONS:
        return StoreRoot(old_formats.store_record(stored), metadata)
    raise VideoError(f"{place} was written by a newer videoarray. Upgrade, or give a new place.")


def forced_attribute(changes: Sequence[CodeChange]) -> JsonObject:
    """The attribute that names the code which has changed since the first rows were saved, if any has."""
    names = sorted({name for change in changes for name in change.changed})
    return {"forced": ", ".join(names)} if names else {}


def record_group(record: JsonObject) -> GroupMetadata:
    """The metadata of a group that holds nothing but a record of the library's."""
    return GroupMetadata.new({"videoarray": json.dumps(record)})


def write_record(place: Place, record: JsonObject, put: Put | None = None) -> object:
    """Write a group that holds nothing but this record. It returns what `put` returns."""
    return record_group(record).write(place, put)
