"""The one engine behind `map_frames` and `map_videos`: open the store, run what is missing, and join it."""

import contextlib
import itertools
import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from videoarray._expressions.nodes import Expression
from videoarray._io.place import Place
from videoarray._io.zarr_stores import shares_writes
from videoarray._jobs import plan, terms
from videoarray._jobs.assembly import Catalogue
from videoarray._jobs.outputs import agreeing
from videoarray._jobs.plan import Task
from videoarray._jobs.schedule import Call, run_tasks, shown_progress
from videoarray._jobs.task import Result, Shared, run_task
from videoarray._model.options import check_choice, is_store
from videoarray._model.pieces import Arrays, Column, Entry, Piece, Schema, schema_from_plain
from videoarray._stores import joining, stored_dataset
from videoarray._stores.joining import Join
from videoarray._stores.results import ResultStore, forced_attribute
from videoarray._stores.zarr_files import Node

if TYPE_CHECKING:
    import xarray

Assemble = Callable[[Catalogue, Sequence[Entry], Sequence[int]], dict[str, Column]]


@dataclass
class Job:
    """One call, on its client."""

    func: Callable[..., Any]
    setup: Callable[[], Any] | None
    resume: bool | str
    overwrite: bool
    expression: Expression | None = None  # whose functions are part of the code

    store: ResultStore | None = None
    catalogue: Catalogue = field(default_factory=Catalogue)
    outcomes: dict[str, Entry] = field(default_factory=dict)  # by key, what each video has turned out to be
    listings: list[str] = field(default_factory=list)  # this call's, and those that were there before it
    _code_changes: list[Node] = field(default_factory=list)
    _recorded_code: terms.Hashes = field(default_factory=dict)
    _to_overwrite: Callable[[], ResultStore] | None = None  # until `func` has succeeded once

    def check_arguments(self, store: object, version: object) -> None:
        if not callable(self.func) or not (self.setup is None or callable(self.setup)):
            raise TypeError("func, which comes first, and setup must be functions")
        if not (isinstance(store, str | os.PathLike | None) or is_store(store)):
            raise TypeError(f"store must be a path, a URL, a zarr Store or None, not {type(store).__name__}")
        if not isinstance(version, str | None):
            raise TypeError(f"version must be a text that names the model, or None, not {version!r:.80}")
        check_choice("resume", self.resume if isinstance(self.resume, str) else False, (True, False, "force"))
        if self.resume and self.overwrite:
            raise ValueError("resume and overwrite exclude each other")
        if self.resume and store is None:
            raise ValueError(f"resume={self.resume!r} needs a store")

    def open(
        self, place: Place, inputs: Sequence[Place], record: Node, check: Callable[[ResultStore, Node], Node]
    ) -> None:
        """Claim a new store, or take up one of this job.

        `check` gets a store and its terms, and raises unless they are this job's. It gives any to record.
        """
        record = record | {"code": (code := terms.code_of(self.func, self.setup, self.expression))}
        self._recorded_code = code
        store, is_new = ResultStore.open(place, record)
        if is_new:
            self.store = store
            return
        store.check_spares(inputs, overwrite=self.overwrite)
        if not (self.resume or self.overwrite):
            raise FileExistsError(
                f"{place} holds results already. Pass resume=True to go on, or overwrite=True."
            )
        if self.resume:
            terms.check_terms(store, store.record["job"], {"function": record["job"]["function"]})
            store, self.catalogue, listings = store.read_whole(lambda now: (now, *catalogue_of(now)))
            if self._takes_up(store, code, check):
                self.store, self.listings = store, list(listings)
                return
        self.catalogue, self._code_changes = Catalogue(), []
        self._to_overwrite = lambda: store.overwritten(record)

    def _takes_up(
        self, store: ResultStore, code: terms.Hashes, check: Callable[[ResultStore, Node], Node]
    ) -> bool:
        """Raise unless the saved rows are this job's. False if other code was tried there, and saved none."""
        while True:
            started, before = terms.recorded(store, changes := store.code_changes())
            self._code_changes = changes
            more = check(store, started)
            changed = [] if before is None else terms.changed_code(store, before, code)
            if before is not None and not changed:
                self._recorded_code = before
                return True
            if changed and self.resume != "force":
                if not (self.catalogue.pieces or self.catalogue.latest):
                    return False
                raise terms.code_refusal(store, changed)
            self._code_changes = [*changes, {"code": code, "changed": changed, "terms": more}]
            try:
                if store.add_code_change(len(changes) + 1, self._code_changes[-1]):
                    return True
            except (OSError, ValueError):  # a finished store may be read-only
                if not store.joins:
                    raise
                return True
            if len((store := store.reloaded()).code_changes()) == len(
                changes
            ):  # a garbled record stands in the way
                raise ValueError(
                    f"{store.in_record('code', len(changes) + 1)} is garbled. Delete it, and resume."
                )

    @property
    def saves(self) -> bool:
        return bool(self.store or self._to_overwrite)

    def run(self, shared: Shared, tasks: list[Task], label: str, total: int, progress: bool) -> None:
        """Run the tasks, and those that they give. `total` counts videos if they open any, and else rows."""
        self._list_videos()
        numbers, held = itertools.count(), list[Task]()
        shared = replace(shared, task_count=max(len(tasks), plan.FIRST_TASKS if shared.opening else 1))
        ended: set[str] = set()
        initial = total - sum(len(stretch.rows) for task in tasks for stretch in task.stretches)

        def numbered(tasks: list[Task]) -> list[Task]:
            """The tasks that may begin. While a store waits to be overwritten, they go one at a time."""
            held[:0] = tasks
            if self._to_overwrite and held and not shared.opening:
                held[:1] = plan.with_first_batch_apart(held[0], shared.batching)
            tasks = held[: 1 if self._to_overwrite else None]
            del held[: len(tasks)]
            return [replace(task, number=next(numbers)) for task in tasks]

        def for_tasks(is_here: bool, client_id: str | None) -> Shared:
            store = self.store if self.store and (is_here or shares_writes(self.store.place)) else None
            return replace(
                shared,
                store=store and replace(store, root={}),
                schema=self.catalogue.schema,
                client_id=client_id,
            )

        def receive(result: Result) -> list[Task]:
            for piece in result.pieces:
                self._keep(piece)
            for outcome in result.outcomes:
                if not self.outcomes[outcome["key"]].get("error"):
                    self.outcomes[outcome["key"]] = outcome
            told = [*result.outcomes, *(note for piece in result.pieces for note in piece.notes)]
            for entry in (self.outcomes[key] for key in {entry["key"] for entry in told}):
                if shared.opening and (entry.get("error") or self.catalogue.is_finished(entry)):
                    ended.add(entry["key"])
            report(result.number, result.done)
            result.pieces.clear()  # a local scheduler keeps each result
            return numbered(result.later)

        videos = (lambda: len(ended)) if shared.opening else None
        with shown_progress(label, total, 0 if videos else initial, progress, videos) as report:
            try:
                if tasks:
                    code, first = (self.func, self.setup), numbered(tasks)
                    run_tasks(
                        Call(shared.call_id, code, run_task, for_tasks, first, report, receive, bool(videos))
                    )
                else:
                    self._take_over()
            finally:
                if self.store and tasks:
                    left = terms.code_of(self.func, self.setup, self.expression)
                    terms.remember_code(self.store, self._recorded_code, left)

    def _list_videos(self) -> None:
        if self.store and self.store.can_grow:
            self.listings.append(self.store.prepared().add_listing(list(self.outcomes.values())))

    def _take_over(self) -> None:
        if self._to_overwrite:
            self.store, self._to_overwrite = self._to_overwrite(), None
            self._list_videos()

    def _keep(self, piece: Piece) -> None:
        self.catalogue.check(piece)
        self._take_over()
        self.catalogue.add(self.store.save(piece) if self.store and not piece.name else piece)

    def result(
        self, assemble: Assemble, attributes: Node, in_memory: Arrays
    ) -> tuple["xarray.Dataset", list[Entry]]:
        """The finished result, with every video that the store has, and the table of those."""
        if not self.store:
            table = self.catalogue.videos(list(self.outcomes.values()))
            columns = assemble(self.catalogue, table, range(len(table)))
            return stored_dataset.of_columns(columns, attributes | {"complete": 1}, may_be_lazy=False), table

        def gather(store: ResultStore, join: Join) -> tuple[Schema, dict[str, Column]]:
            catalogue = Catalogue((), schema_from_plain(store.record.get("schema", {})))
            for piece in join.pieces:
                catalogue.check(piece)
                catalogue.add(piece)
            firsts = {at: e["first"] for at, e in enumerate(join.videos) if e["first"] is not None}
            added = sorted(
                (at for at in firsts if firsts[at] >= join.kept.get("row", 0)), key=firsts.__getitem__
            )
            return catalogue.schema or {}, assemble(catalogue, join.videos, added)

        forced = forced_attribute(self._code_changes)
        store, added = joining.finish(self.store, self._next_join, gather, attributes | forced)
        if added and not store.can_grow:
            in_memory = in_memory | {"status": added["status"].rows(0, added["status"].shape[0])}
        dataset = stored_dataset.of_store(store, in_memory, forced)
        with contextlib.suppress(OSError):  # a worker of an interrupted call may be writing a piece
            joining.tidy(store, [*self.listings, *_spent_pieces(store, self.catalogue)])
        return dataset, list(self.catalogue.table)

    def _next_join(self, store: ResultStore) -> Join | None:
        """What brings the store nearer to having all that is finished."""
        if not store.can_grow:
            (entry,) = self.outcomes.values()
            table = [entry | {"first": 0, "checksums": self.catalogue.checksums(entry)}]
            return None if store.joins else Join(self.catalogue.pieces, table, {})
        self.catalogue = catalogue = catalogue_of(store, self.catalogue.pieces)[0]
        store.check_unchanged()
        table = [
            entry if entry.get("error") or catalogue.is_finished(entry) else _lost(entry)
            for entry in catalogue.videos(list(self.outcomes.values()))
        ]
        kept = {
            name: size
            for name, size in store.record.get("sizes", {}).items()
            if name in _growing(catalogue.schema)
        }
        stale = [
            old["first"]
            for old, new in zip(catalogue.table, table, strict=False)
            if old["first"] != new["first"]
        ]
        if stale:
            return _cut_back(store, catalogue, table, kept, min(stale))
        added, first = [], kept.get("row", 0)
        for at, entry in enumerate(table):
            if entry["first"] is None and "id" in entry:
                table[at] = entry | {"first": first, "checksums": catalogue.checksums(entry)}
                added.append(entry)
                first += entry["rows"]
        return (
            None
            if store.joins and table == catalogue.table
            else Join(catalogue.pieces_of(added), table, kept)
        )


def new_call_id(name: str) -> str:
    return f"{name}-{uuid.uuid4().hex}"


def catalogue_of(
    store: ResultStore, known: Sequence[Piece] = (), *, verify: bool = True
) -> tuple[Catalogue, dict[str, Node]]:
    """What a store has, and the listings of the calls that are running or were stopped."""
    listings = (
        store.listings() if store.can_grow else {}
    )  # first, so that a finished call's pieces are all seen
    catalogue = Catalogue(store.videos(), schema_from_plain(store.record.get("schema", {})))
    for piece in (
        agreeing(store.saved_pieces(known, verify=verify)) if store.can_grow or not store.joins else ()
    ):
        with contextlib.suppress(ValueError):  # it ended an earlier call with an error
            catalogue.check(piece)
            catalogue.add(piece)
    for listing in listings.values():
        for listed in listing.get("videos", ()):
            catalogue.add_listed(listed)
    return catalogue, listings


def _growing(schema: Schema | None) -> set[str]:
    return {"row", *(f"{kind.group or name}_row" for name, kind in (schema or {}).items() if kind.ragged)}


def _lost(entry: Entry) -> Entry:
    error = "its saved rows went missing. Call again with resume=True."
    return {"key": entry["key"], "name": entry["name"], "error": error, "first": None}


def _cut_back(
    store: ResultStore, catalogue: Catalogue, table: list[Entry], kept: dict[str, int], start: int
) -> Join:
    """End the arrays where a changed video begins, once the rows after it are saved as pieces again."""
    ids = {entry.get("id") for entry in table}
    for piece in stored_dataset.stored_pieces(store, list(catalogue.table), start):
        for dimension in _growing(catalogue.schema) - {"row"}:
            kept[dimension] -= piece.lengths[f"{dimension.removesuffix('_row')}_frame"]
        if notes := [note | {"copied_at": store.joins} for note in piece.notes if note["id"] in ids]:
            store.save(replace(piece, arrays={name: piece.load(name) for name in piece.lengths}, notes=notes))
    table = [entry if (entry["first"] or 0) < start else entry | {"first": None} for entry in table]
    return Join([], table, kept | {"row": start})


def _spent_pieces(store: ResultStore, catalogue: Catalogue) -> list[str]:
    """The names of the pieces whose videos are all in the arrays, in that version or in a later one."""
    stored = [entry for entry in catalogue.table if entry["first"] is not None]
    ids, by_key = {entry["id"] for entry in stored}, {entry["key"]: entry for entry in stored}

    def is_spent(note: Entry) -> bool:
        own = by_key.get(note["key"])
        is_outdated = own is not None and (
            own["generation"] >= note["generation"] or own["stamp"] == note["stamp"]
        )
        return (note["id"] in ids or is_outdated) and note.get("copied_at", -1) < store.joins

    return (
        [piece.name for piece in catalogue.pieces if all(map(is_spent, piece.notes))]
        if store.can_grow
        else []
    )
