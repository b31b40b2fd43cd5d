"""A store of results, and whose it is. FORMATS.md describes it.

Several calls may work on one store, and none takes a lock. The root holds a claim, which only an overwrite
changes, and counts the joins that have made its arrays. Whatever replaces a file goes through a
`files.Fence`, so that a call whose view of the root is out of date changes nothing.
"""

import contextlib
import errno
import itertools
import json
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._io.zarr_stores import check_deletes
from videoarray._model.errors import VideoError
from videoarray._model.lazy import cached_property
from videoarray._model.pieces import Entry, Piece
from videoarray._stores import earlier_results, zarr_files
from videoarray._stores.saved_pieces import SavedPieces
from videoarray._stores.zarr_files import Node

FORMAT_VERSION = 3
READER_VERSION = 2  # raise it when a fix changes the pixels of any file
UNFINISHED = "_unfinished"
PIECE_FOLDERS = (UNFINISHED, earlier_results.PIECES)
RECORD = "_videoarray"  # a group with what must outlast the root's attributes, which xarray replaces
JOIN, STAGED, LISTING = ".join", ".staged", ".videos"  # among the pieces, after the claim
TAKE_OVER_ATTEMPTS = 8

T = TypeVar("T")


class Overtaken(Exception):
    """Another call changed the store first."""


@dataclass(frozen=True)
class ResultStore:
    """The place where one job saves its results, as it was when its root was last read."""

    place: Place
    record: Node
    root: Node = field(default_factory=dict, repr=False)  # its metadata; empty for a store that is new

    @classmethod
    def at(cls, place: Place) -> "ResultStore | None":
        """The store of results that is there, if any."""
        try:
            root = zarr_files.read_node(place)
        except zarr_files.GarbledError:
            return None
        record = (zarr_files.own_attributes(root) or zarr_files.read_record(place / RECORD)) if root else {}
        if not root or record.get("kind") != "results":
            return None
        if record.get("format_version") not in (1, 2, FORMAT_VERSION):
            raise VideoError(f"{place} was written by a newer videoarray. Upgrade, or give a new place.")
        is_current = record["format_version"] == FORMAT_VERSION
        return cls(place, record if is_current else earlier_results.record(record), root)

    @classmethod
    def open(cls, place: Place, job: Node) -> tuple["ResultStore", bool]:
        """The store that is there, or else one claimed for the `job`, and True if it is new."""
        if not (found := cls.at(place)):
            store = cls._new(place, job, [])
            if files.is_empty(place) and zarr_files.write_node(place, store.new_root(), files.create):
                return store.prepared(), True
            if (found := cls.at(place)) and found.claim == store.claim:
                return store.prepared(), True
        if not found:
            function = job["job"]["function"]
            raise FileExistsError(f"{place} holds something that {function} did not write. Give a new place.")
        return found, False

    @classmethod
    def _new(cls, place: Place, job: Node, variables: list[str]) -> "ResultStore":
        record = {"kind": "results", "format_version": FORMAT_VERSION, "reader_version": READER_VERSION}
        record |= {"claim": uuid.uuid4().hex, "variables": variables, "complete": False}
        return cls(place, record | {"joins": 0, "rewrites": 0} | job)

    def prepared(self) -> "ResultStore":
        if self.place.store:  # Icechunk lists only what lies in a group
            zarr_files.write_node(self.pieces.folder, zarr_files.group_node({}))
        return self

    @property
    def claim(self) -> str:
        """It tells this job from an earlier one in the same place, whose workers may still be writing."""
        return str(self.record["claim"])

    @property
    def joins(self) -> int:
        return int(self.record["joins"])

    @property
    def was_begun_by_0_3_or_earlier(self) -> bool:
        """Those releases recorded no version of Python."""
        return "python" not in self.record

    @property
    def can_grow(self) -> bool:
        """True if videos can be added to it."""
        return bool(self.record["job"]["function"] == "map_videos")

    @property
    def members(self) -> Node:
        """The consolidated metadata of its arrays and groups."""
        members: Node = (self.root.get("consolidated_metadata") or {}).get("metadata", {})
        return members

    @cached_property
    def paths(self) -> set[str] | None:
        """All its files, or None on a web server, which cannot list them."""
        return None if self.place.protocol in ("http", "https") else set(files.tree(self.place))

    @property
    def pieces(self) -> SavedPieces:
        return SavedPieces(self.place / UNFINISHED, self.claim[:8])

    def among_pieces(self, name: str) -> Place:
        return self.pieces.folder / f"{self.claim[:8]}{name}"

    def in_record(self, name: str, number: int) -> Place:
        return self.place / RECORD / f"{name}-{self.claim[:8]}-{number}"

    def saved_pieces(self, known: Sequence[Piece] = (), *, verify: bool = True) -> list[Piece]:
        folders = PIECE_FOLDERS if self.can_grow and "started_in" in self.record else PIECE_FOLDERS[:1]
        found = (replace(self.pieces, folder=self.place / name).all(known, verify=verify) for name in folders)
        return [piece for pieces in found for piece in pieces]

    def videos(self) -> list[Entry]:
        """The table of the videos in its arrays."""
        if not self.joins:
            return []
        if not self.can_grow:  # its one entry lies in the copy of the record
            copy = zarr_files.own_attributes(self.members.get(RECORD)) or zarr_files.read_record(
                self.place / RECORD
            )
            return list(copy.get("videos") or earlier_results.videos(copy))
        if "videos" not in (found := zarr_files.read_record(place := self.in_record("videos", self.joins))):
            self.check_unchanged()
            raise VideoError(f"{place} is absent or garbled. Restore it from a copy, or pass overwrite=True.")
        return list(found["videos"])

    def listings(self) -> dict[str, Node]:
        """By its name, the list of videos of each call that is running or was stopped."""
        start = f"{self.claim[:8]}{LISTING}"
        names = sorted(name for name in files.children(self.pieces.folder) if name.startswith(start))
        found = {name: zarr_files.read_record(self.pieces.folder / name) for name in names}
        if self.record["format_version"] != FORMAT_VERSION:
            manifest = zarr_files.read_record(self.place / RECORD)
            found = {
                "": earlier_results.listing(manifest if manifest.get("claim") == self.claim else {})
            } | found
        return found

    def add_listing(self, videos: list[Entry]) -> str:
        place = self.among_pieces(f"{LISTING}{uuid.uuid4().hex[:8]}")
        write_record(place, {"videos": videos})
        return place.basename

    def code_changes(self) -> list[Node]:
        """What later calls have recorded of their code, in order."""
        found: list[Node] = []
        listed = self.paths if self.joins and not self.can_grow else None  # it needs the listing anyway
        for place in (self.in_record("code", number) for number in itertools.count(1)):
            is_absent = (
                listed is not None and f"{RECORD}/{place.basename}/{zarr_files.METADATA}" not in listed
            )
            if is_absent or not (change := zarr_files.read_record(place)):
                break
            found.append(change)
        return found

    def add_code_change(self, number: int, change: Node) -> bool:
        """False if another call has added one first."""
        return bool(write_record(self.in_record("code", number), change, files.create))

    def reloaded(self) -> "ResultStore":
        """The store as it is now. Raises if it is no longer this job's."""
        if not (now := self.at(self.place)) or now.claim != self.claim:
            raise VideoError(f"{self.place} was deleted or overwritten after it was opened.")
        return now

    def check_unchanged(self) -> None:
        if self.reloaded().joins != self.joins:
            raise Overtaken

    def read_whole(self, read: Callable[["ResultStore"], T]) -> T:
        """What `read` makes of one state of the store. If a join comes between, it is called again."""
        store = self
        while True:
            try:
                found = read(store)
                if store.can_grow or not store.joins:  # or else no join can follow
                    store.check_unchanged()
                return found
            except (Overtaken, VideoError, zarr_files.GarbledError):
                if (now := store.reloaded()).joins == store.joins:
                    raise
                store = now

    def takes_pieces(self) -> bool:
        """True if pieces can be saved: this process sees the store, and the job is still going on."""
        with contextlib.suppress(OSError, ImportError, VideoError):
            return not self.reloaded().joins or self.can_grow
        return False

    def save(self, piece: Piece) -> Piece:
        for _ in range(TAKE_OVER_ATTEMPTS):
            with contextlib.suppress(FileNotFoundError):  # another call is clearing an empty folder away
                return self.pieces.save(piece)
            if self.reloaded().joins and not self.can_grow:
                return piece
        return self.pieces.save(piece)

    def fenced(self, check: Callable[[], object]) -> zarr_files.Put:
        return partial(files.put, fence=files.Fence(self.among_pieces(f"{STAGED}{self.joins}"), "", check))

    def new_root(self, members: Node | None = None, attributes: Node | None = None) -> Node:
        own = {"complete": int(self.record["complete"]), "videoarray": json.dumps(self.record)}
        return zarr_files.group_node((attributes or {}) | own, members or {})

    def variables(self) -> list[str]:
        """The names that the library has written in the store, or has set out to."""
        folder = self.pieces.folder
        joins = [zarr_files.read_record(folder / name) for name in files.children(folder) if JOIN in name]
        now = self.at(self.place)  # last, since it lists the names of a join before that is cleared away
        records = [*joins, now.record if now else {}]
        return sorted({name for record in records for name in record.get("variables", ())})

    def check_spares(self, inputs: Iterable[Place], *, overwrite: bool) -> None:
        """Raise if one of the `inputs` lies where the job would write or delete, or if it cannot delete."""
        if overwrite:
            check_deletes(self.place)
        if overwrite or not self.can_grow:
            names = self.variables() if overwrite else self.record["variables"]
            for name in (*PIECE_FOLDERS, RECORD, *names):
                files.check_spared(inputs, self.place / name)

    def overwritten(self, job: Node) -> "ResultStore":
        """Claim the place for another job, and delete what earlier calls wrote."""
        for _ in range(TAKE_OVER_ATTEMPTS):
            try:
                owner, is_new = self.open(self.place, job)
                return owner if is_new else owner._taken_over(job).prepared()
            except (Overtaken, FileNotFoundError):
                pass
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:  # or else the old job was saving a piece just then
                    raise
        raise VideoError(
            f"cannot overwrite {self.place}: another process keeps using it. Stop that one first."
        )

    def _taken_over(self, job: Node) -> "ResultStore":
        owner, old = self, self.variables()
        store = self._new(self.place, job, old)

        def check_unchanged() -> None:
            now = self.at(self.place)
            if not now or (now.claim, now.joins, self.variables()) != (owner.claim, owner.joins, old):
                raise Overtaken

        zarr_files.write_node(self.place, store.new_root(), self.fenced(check_unchanged))
        owner, present = store, set(files.children(self.place))
        for name in (UNFINISHED, *sorted(present.intersection([earlier_results.PIECES, RECORD, *old]))):
            check_unchanged()
            files.remove(self.place / name)
        check_unchanged()
        return store


def forced_attribute(changes: Sequence[Node]) -> Node:
    """The attribute that names the code which has changed since the first rows were saved, if any has."""
    names = sorted({name for change in changes for name in change["changed"]})
    return {"forced": ", ".join(names)} if names else {}


def write_record(place: Place, record: Node, put: zarr_files.Put | None = None) -> object:
    """Write a group that holds nothing but a record of the library's."""
    return zarr_files.write_node(place, zarr_files.group_node({"videoarray": json.dumps(record)}), put)
