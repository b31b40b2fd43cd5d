"""The one engine behind `map_frames` and `map_videos`: open the store, run what is missing, and join it."""

import contextlib
import inspect
import itertools
import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from videoarray._expressions.batching import Batching
from videoarray._expressions.nodes import Expression
from videoarray._io.place import Place
from videoarray._io.zarr_stores import shares_writes
from videoarray._jobs import plan, terms
from videoarray._jobs.assembly import Catalogue
from videoarray._jobs.carry import Signer, State, say_replay
from videoarray._jobs.finishing import catalogue_of, next_join, spent_pieces
from videoarray._jobs.plan import Task
from videoarray._jobs.schedule import Call, run_tasks, shown_progress
from videoarray._jobs.task import Result, Shared, run_task
from videoarray._model.options import check_choice, is_store, whole_number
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
    carry: Callable[[], Any] | None
    resume: bool | str
    overwrite: bool
    expressions: dict[str, Expression] = field(default_factory=dict)  # whose functions are part of the code

    signer: Signer | None = None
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

    def batching(self, size: object, overlap: object, clip: object, warmup: object, pad: bool) -> Batching:
        """The arguments that shape batches, checked."""
        how = Batching.checked(size, overlap, clip)._replace(carries=self.carry is not None)
        if warmup is not None:
            how = how._replace(warmup=whole_number("warmup", warmup, 0))
        if how.warmup is not None and not how.carries:
            raise ValueError("warmup needs carry, which makes the object that it warms up")
        if how.carries and not callable(self.carry):
            raise TypeError("carry must be a function or a class that makes the object, as in carry=Tracker")
        if how.carries and pad and (how.warmup is not None or any(how.overlap)):
            raise ValueError("with warmup or overlap, pad would show the carry frames that are not there")
        with contextlib.suppress(ValueError):  # some built-in functions have no signature
            kinds = {name: own.kind for name, own in inspect.signature(self.func).parameters.items()}
            if how.carries and "carry" not in kinds and inspect.Parameter.VAR_KEYWORD not in kinds.values():
                raise TypeError("with carry, func must take it by that name: def func(batch, *, carry)")
        return how

    def saved_state(self, entry: Entry, how: Batching) -> State | None:
        """The carry with which an unfinished video goes on, if this user has saved one."""
        done = plan.saved_prefix(self.catalogue.done(entry))
        if not (how.is_serial and self.store and 0 < done < entry["rows"]):
            return None
        pieces = self.catalogue.pieces_of([entry])
        state = self.signer.latest(self.store, pieces, entry, done) if self.signer else None
        if not state:
            was_saved = any("carry" in note for note in self.catalogue.notes(entry))
            say_replay(
                entry, "is not signed with this user's key, or is damaged" if was_saved else "is absent"
            )
        return state

    def open(
        self, place: Place, inputs: Sequence[Place], record: Node, check: Callable[[ResultStore, Node], Node]
    ) -> None:
        """Claim a new store, or take up one of this job.

        `check` gets a store and its terms, and raises unless they are this job's. It gives any to record.
        """
        self._recorded_code = code = terms.code_of(self._code, self.expressions)
        self._open(place, inputs, record := record | {"code": code}, check)
        if self.carry and record["job"]["warmup"] is None:
            own = {name: value for name, value in self._recorded_code.items() if terms.IN_VIDEO not in name}
            self.signer = Signer.of((self.store.record if self.store else record)["job"], own)

    @property
    def _code(self) -> tuple[Any, Any, Any]:
        return self.func, self.setup, self.carry

    def _open(
        self, place: Place, inputs: Sequence[Place], record: Node, check: Callable[[ResultStore, Node], Node]
    ) -> None:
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
            if self._takes_up(store, record["code"], check):
                self.store, self.listings = store, list(listings)
                return
        self.catalogue, self._code_changes, self._recorded_code = Catalogue(), [], record["code"]
        self._to_overwrite = lambda: store.overwritten(record)

    def _takes_up(
        self, store: ResultStore, code: terms.Hashes, check: Callable[[ResultStore, Node], Node]
    ) -> bool:
        """Raise unless the saved rows are this job's. False if other code was tried there, and saved none."""
        while True:
            started, before = terms.recorded(store, changes := store.code_changes())
            self._code_changes = changes
            more = check(store, started)
            known, code = terms.with_other_videos(before or {}, code)
            changed = [] if before is None else terms.changed_code(store, before, known, code)
            if before is not None and not changed and known == before:
                self._recorded_code = before
                return True
            self._recorded_code = code = code if changed or before is None else known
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
        may_be_cut = shared.opening and not shared.batching.is_serial
        count = max(len(tasks), plan.FIRST_TASKS if may_be_cut else 1)
        shared = replace(shared, task_count=count, signer=self.signer)
        ended = {key for key, e in self.outcomes.items() if e.get("error") or self.catalogue.is_finished(e)}
        initial = total - sum(len(stretch.rows) for task in tasks for stretch in task.stretches)

        def numbered(tasks: list[Task]) -> list[Task]:
            """The tasks that may begin. While a store waits to be overwritten, they go one at a time."""
            held[:0] = tasks
            if self._to_overwrite and held:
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
                    code, first = self._code, numbered(tasks)
                    run_tasks(
                        Call(shared.call_id, code, run_task, for_tasks, first, report, receive, bool(videos))
                    )
                else:
                    self._take_over()
            finally:
                if self.store and tasks:
                    left = terms.code_of(self._code, self.expressions)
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
        if self.store and not piece.name:
            has_state, piece = bool(piece.carry), self.store.save(piece)
            earlier = self.catalogue.pieces_of(piece.notes[-1:]) if has_state else []
            for other in [other for other in earlier if "carry" in other.notes[-1]][-1:]:
                self.store.pieces.drop_carry(other.name)
        self.catalogue.add(piece)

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
            joining.tidy(store, [*self.listings, *spent_pieces(store, self.catalogue)])
        return dataset, list(self.catalogue.table)

    def _next_join(self, store: ResultStore) -> Join | None:
        if store.can_grow:
            self.catalogue = catalogue_of(store, self.catalogue.pieces)[0]
        return next_join(store, self.catalogue, list(self.outcomes.values()))


def new_call_id(name: str) -> str:
    return f"{name}-{uuid.uuid4().hex}"
