"""A store of results, and whose it is. docs/formats.md describes it.

Several calls may work on one store, and none takes a lock. The root holds a claim, which only
``overwrite=True`` changes. Whatever replaces a file goes through a `files.Fence`, so that a call whose claim
has lapsed changes nothing of the new job's.
"""

import contextlib
import errno
import json
import uuid
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._io.zarr_stores import check_deletes
from videoarray._model.errors import VideoError
from videoarray._model.pieces import Piece
from videoarray._stores import zarr_files
from videoarray._stores.saved_pieces import SavedPieces
from videoarray._stores.zarr_files import Node

FORMAT_VERSION = 2
READER_VERSION = 2  # raise it when a fix changes the pixels of any file
UNFINISHED, PIECES = "_unfinished", "_pieces"  # the pieces of `map_frames`, and of `map_videos`
RECORD = "_videoarray"  # a group with what must outlast the root's attributes, which xarray replaces
JOIN, STAGED = ".join", ".staged"  # among the pieces, after the claim
TAKE_OVER_ATTEMPTS = 8


class Overtaken(Exception):
    """Another call changed the store first."""


@dataclass(frozen=True)
class ResultStore:
    """The place where one job saves its results."""

    place: Place
    claim: str  # tells this job from an earlier one in the same place, whose workers may still be writing
    record: Node = field(default_factory=dict, compare=False)  # as it was when the store was opened
    is_new: bool = False

    @classmethod
    def open(
        cls, place: Place, job: Node, inputs: Sequence[Place], *, resume: bool, overwrite: bool
    ) -> tuple["ResultStore", Node | None]:
        """Claim a new store or take up an old one, and give its root too. Anything else is left untouched."""
        found, root = record_at(place)
        if not found:
            store = cls._new(place, job, [])
            if files.is_empty(place) and zarr_files.write_node(place, store.root(), files.create):
                return store._prepared(), None
            found, root = record_at(place)
            if found.get("claim") == store.claim:
                return store._prepared(), None
        if found.get("kind") != "results":
            function = job["function"]
            raise FileExistsError(f"{place} holds something that {function} did not write. Give a new place.")
        store = cls.found(place, found)
        for name in (
            UNFINISHED,
            *([PIECES, RECORD, *variables_at(place)] if overwrite else found["variables"]),
        ):
            files.check_spared(inputs if overwrite or store.function == "map_frames" else (), place / name)
        if overwrite:
            check_deletes(place)
            for _ in range(TAKE_OVER_ATTEMPTS):
                if taken := cls._take_over(place, job):
                    return taken._prepared(), None
            raise VideoError(
                f"cannot overwrite {place}: another process keeps using it. Stop that one first."
            )
        if not resume:
            raise FileExistsError(
                f"{place} holds results already. Pass resume=True to go on, or overwrite=True."
            )
        return store, root

    @classmethod
    def found(cls, place: Place, record: Node) -> "ResultStore":
        if record.get("format_version") not in (1, FORMAT_VERSION):
            raise VideoError(f"{place} was written by a newer videoarray. Upgrade, or give a new place.")
        return cls(place, record["claim"], record)

    @classmethod
    def _new(cls, place: Place, job: Node, variables: list[str]) -> "ResultStore":
        record: Node = {
            "kind": "results",
            "format_version": FORMAT_VERSION,
            "claim": (claim := uuid.uuid4().hex),
        }
        record |= {"job": job, "variables": variables, "complete": False, "reader_version": READER_VERSION}
        return cls(place, claim, record, True)

    def _prepared(self) -> "ResultStore":
        if self.place.store:  # Icechunk lists only what lies in a group
            zarr_files.write_node(self.pieces.folder, zarr_files.group_node({}))
        return self

    @property
    def function(self) -> str:
        return str(self.record.get("job", {}).get("function", "map_frames"))

    @property
    def pieces(self) -> SavedPieces:
        return SavedPieces(
            self.place / (UNFINISHED if self.function == "map_frames" else PIECES), self.claim[:8]
        )

    def check_job(self, job: Node) -> None:
        """Raise unless the store was started with these terms. One that it does not record fits any value."""
        started = {"function": self.function} | self.record["job"]
        if differing := [key for key, value in job.items() if started.get(key, value) != value]:
            raise self.refusal(differing[0])

    def refusal(self, term: str) -> ValueError:
        remedy = "Call with the same one, or give a new place."
        if term == "video" and self.record["format_version"] == 1:
            remedy = (
                "videoarray 0.1.0 started it, and knew a video by its size, samples and modification time. "
                "If this is a copy, give it the time of the original (touch -r) to go on. Or else give a "
                "new place."
            )
        elif term == "video":
            remedy = "This one's bytes differ. Call with the original or a copy of it, or give a new place."
        elif term == "selection of frames":
            remedy = f"A processed array must also have the same operations and operands. {remedy}"
        elif term in ("version", "fps", "function"):
            remedy = f"That was {self.record['job'].get(term, self.function)!r}. {remedy}"
        return ValueError(
            f"cannot resume {self.place}: it was started with another {term}. {remedy} The saved work is "
            "untouched, and open_results shows it."
        )

    def is_complete(self) -> bool:
        """Raises if the store is no longer this job's."""
        found = record_at(self.place)[0]
        if found.get("claim") != self.claim:
            raise VideoError(f"{self.place} was deleted or overwritten after it was opened.")
        return bool(found["complete"])

    def check_unfinished(self) -> None:
        if self.is_complete():
            raise Overtaken

    def takes_pieces(self) -> bool:
        """True if pieces can be saved: this process sees the store, and the job is still going on."""
        with contextlib.suppress(OSError, ImportError, VideoError):
            return not self.is_complete()
        return False

    def save(self, piece: Piece) -> Piece:
        try:
            return self.pieces.save(piece)
        except FileNotFoundError:
            if not self.is_complete():  # or else another call is clearing the pieces away
                raise
        return piece

    def remove_pieces(self, paths: Collection[str]) -> None:
        """Clear away what a finished job has left, among the `paths` in the store."""
        folder, start = self.place / UNFINISHED, f"{UNFINISHED}/"
        if not (left := [path.removeprefix(start) for path in paths if path.startswith(start)]):
            return
        # What is staged goes first, so that no call can take the store over while its list of variables goes.
        files.remove_files(folder, [path for path in left if STAGED in path])
        self.is_complete()
        files.remove_files(folder, [path for path in left if STAGED not in path])
        files.remove_if_empty(folder / f"{self.claim[:8]}{STAGED}", folder)

    def fenced(self, check: Callable[[], object]) -> zarr_files.Put:
        return partial(
            files.put, fence=files.Fence(self.pieces.folder / f"{self.claim[:8]}{STAGED}", "", check)
        )

    def root(self, members: Node | None = None, **attributes: Any) -> Node:
        own = {"complete": int(self.record["complete"]), "videoarray": json.dumps(self.record)}
        return zarr_files.group_node(attributes | own, members or {})

    @classmethod
    def _take_over(cls, place: Place, job: Node) -> "ResultStore | None":
        """Claim the store and delete what earlier calls wrote. None if another call got in between."""
        owner, old = record_at(place)[0], variables_at(place)
        store = cls._new(place, job, old)

        def check_unchanged() -> None:
            if (record_at(place)[0], variables_at(place)) != (owner, old):
                raise Overtaken

        try:
            zarr_files.write_node(
                place, store.root(), cls(place, owner.get("claim", ""), owner).fenced(check_unchanged)
            )
            owner = json.loads(json.dumps(store.record))
            present = set(files.children(place))
            for name in (UNFINISHED, *sorted(present.intersection([PIECES, RECORD, *old]))):
                check_unchanged()
                files.remove(place / name)
            check_unchanged()
        except (Overtaken, FileNotFoundError):
            return None
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:  # or else the old job was saving a piece just then
                raise
            return None
        return store


def record_at(place: Place) -> tuple[Node, Node | None]:
    """The library's record in a store of results, if any, and the store's root."""
    if (root := zarr_files.read_group(place)) is None:
        return {}, None
    return zarr_files.record_of(root) or zarr_files.read_record(place / RECORD), zarr_files.node_of(root)


def variables_at(place: Place) -> list[str]:
    """The names that the library has written in the store, or has set out to."""
    joins = [place / UNFINISHED / name for name in files.children(place / UNFINISHED) if JOIN in name]
    # The root is read last, since it lists the names of a join before that is cleared away.
    records = (*map(zarr_files.read_record, joins), record_at(place)[0])
    return sorted({name for record in records for name in record.get("variables", ())})
