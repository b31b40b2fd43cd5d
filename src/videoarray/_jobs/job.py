"""The one engine of `map_frames` and `map_videos`: open the store, check it, run the rest, and join it."""

import contextlib
import errno
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from videoarray._code.reach import Reach
from videoarray._expressions.batching import Batching
from videoarray._expressions.nodes import Expression, windows_in
from videoarray._io.place import Place
from videoarray._io.zarr_stores import shares_writes
from videoarray._jobs import concurrency, plan, sampling, schedule, terms
from videoarray._jobs.assembly import Catalogue
from videoarray._jobs.carry import Signer, State, say_replay
from videoarray._jobs.code_record import IN_VIDEO, CurrentCode
from videoarray._jobs.concurrency import Watch
from videoarray._jobs.dispatching import dispatch
from videoarray._jobs.finishing import catalogue_of, next_join, spent_pieces
from videoarray._jobs.plan import Done, Task
from videoarray._jobs.progress import shown_progress
from videoarray._jobs.rechecking import Check, run_check
from videoarray._jobs.rerunning import Sample
from videoarray._jobs.resuming import CheckTerms, Resume
from videoarray._jobs.sampling import Candidate
from videoarray._jobs.saved_rows import SavedVideos
from videoarray._jobs.schedule import Runner
from videoarray._jobs.shared import Result, Shared
from videoarray._model.lazy import cached_property
from videoarray._model.pieces import Arrays, Column, Entry, Piece, Schema, schema_from_plain
from videoarray._stores import joining, stored_dataset
from videoarray._stores.joining import Join
from videoarray._stores.results import ResultStore, forced_attribute
from videoarray._stores.zarr_files import Node

if TYPE_CHECKING:
    import xarray

Assemble = Callable[[Catalogue, Sequence[Entry], Sequence[int]], dict[str, Column]]
# Gives the videos whose rows may be computed again. By a video's id, it is told the rows that may not.
Candidates = Callable[[SavedVideos, Catalogue, Mapping[str, Done]], Sequence[Candidate]]


@dataclass
class Job:
    """One call, on its client."""

    func: Callable[..., Any]
    setup: Callable[[], Any] | None
    carry: Callable[[], Any] | None
    resume: bool | str
    overwrite: bool
    concurrency: int | None
    expressions: dict[str, Expression] = field(default_factory=dict)  # whose functions are part of the code

    signer: Signer | None = None
    store: ResultStore | None = None
    catalogue: Catalogue = field(default_factory=Catalogue)
    outcomes: dict[str, Entry] = field(default_factory=dict)  # by key, what each video has turned out to be
    listings: list[str] = field(default_factory=list)  # this call's, and those that were there before it
    _place: Place | None = None
    _ended: set[str] = field(default_factory=set)  # the keys of the videos that are finished or unreadable
    _resume: Resume | None = None  # if it takes up a store
    _hashes: dict[str, str] = field(default_factory=dict)  # of the code, as the store has them
    _to_overwrite: Callable[[], ResultStore] | None = None  # until `func` has succeeded once

    def saved_state(self, entry: Entry, how: Batching) -> State | None:
        """The carry with which an unfinished video goes on, if this user has saved one."""
        done = plan.saved_prefix(self.catalogue.done(entry))
        if not (how.is_serial and self.store and 0 < done < entry["rows"]):
            return None
        state = self._latest_state(entry, done)
        if not state:
            was_saved = any("carry" in note for note in self.catalogue.notes(entry))
            say_replay(
                entry, "is not signed with this user's key, or is damaged" if was_saved else "is absent"
            )
        elif not state.stop:
            say_replay(entry, "is absent")
        return state

    def state_after(self, entry: Entry) -> State | None:
        """The variables that a finished video has left, as the state with which the next one begins."""
        state = self._latest_state(entry, entry["rows"])
        return State(0, state.data, is_inherited=True) if state and state.stop == entry["rows"] else None

    def _latest_state(self, entry: Entry, stop: int) -> State | None:
        if not (self.signer and self.store):
            return None
        return self.signer.latest(self.store, self.catalogue.pieces_of([entry]), entry, stop)

    def open(
        self, place: Place, inputs: Sequence[Place], record: Node, how: Batching, check: CheckTerms
    ) -> None:
        """Claim a new store, or take up one of this job."""
        self._place, code = place, CurrentCode(self._code, self.expressions, how)
        record = record | code.record.to_plain()
        with self._full_disk_explained():
            self._open(place, inputs, record, code, check)
        self._hashes = self._resume.hashes if self._resume else code.record.hashes
        if how.is_serial:
            own = {name: value for name, value in self._hashes.items() if IN_VIDEO not in name}
            self.signer = Signer.of((self.store.record if self.store else record)["job"], own)

    @property
    def _code(self) -> tuple[Any, Any, Any]:
        return self.func, self.setup, self.carry

    def _open(
        self, place: Place, inputs: Sequence[Place], record: Node, code: CurrentCode, check: CheckTerms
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
            resume = Resume(store, self.catalogue, code, check, is_forced=self.resume == "force")
            if resume.takes_up_store():
                self.store, self.listings, self._resume = store, list(listings), resume
                return
        self.catalogue = Catalogue()
        self._to_overwrite = lambda: store.overwritten(record)

    @property
    def saves(self) -> bool:
        return bool(self.store or self._to_overwrite)

    @contextlib.contextmanager
    def running(self, shared: Shared) -> Iterator[Runner]:
        """A block in which the code can run, with one `setup` a process for the check and for the tasks."""
        with schedule.running(shared.call_id, self._code) as runner:
            try:
                yield runner
            finally:
                if self.store and runner.has_run:
                    left = CurrentCode(self._code, self.expressions, shared.batching)
                    left.remember_as_left(self.store, self._hashes)

    def check_saved_rows(
        self, runner: Runner, shared: Shared, candidates: Candidates, progress: bool
    ) -> None:
        """Raise unless the code still gives the rows that the store has. Nothing is written before that."""
        if not (resume := self._resume):
            return
        if (forced := resume.forced_rows) is not None:

            def samples_of(store: ResultStore) -> list[Sample]:
                catalogue = self.catalogue if store is resume.store else catalogue_of(store)[0]
                found = candidates(SavedVideos(store, catalogue), catalogue, forced)
                return sampling.samples(found, shared.batching, may_lose_state=self._may_lose_state)

            if samples := resume.store.read_whole(samples_of):
                check = self._check_of(samples, resume, shared, progress=progress and runner.is_here)
                shared = replace(shared, concurrency=1, signer=self.signer, client_id=runner.client_id)
                if difference := runner.call(run_check, shared, check):
                    raise resume.refusal(self.func, difference, may_lose_state=check.may_lose_state)
        with self._full_disk_explained():
            resume.record_code()

    @property
    def _may_lose_state(self) -> bool:
        """True if the code may keep a state, and has no carry to save it."""
        may_keep_state = self._default_concurrency == 1 or concurrency.needs_trial(self._reach)
        return may_keep_state and self.carry is None

    def _check_of(self, samples: list[Sample], resume: Resume, shared: Shared, *, progress: bool) -> Check:
        may_be_regrouped = bool(shared.opening or windows_in(*self.expressions.values()))
        videos = self.catalogue.latest.values() if shared.opening else ()
        return Check(
            samples,
            has_same_batches=resume.knows_batch_size and not may_be_regrouped,
            has_other_batch_size=resume.has_other_batch_size,
            has_run_here=resume.has_run_here,
            is_finished=bool(resume.store.joins) and all(map(self.catalogue.is_finished, videos)),
            may_lose_state=self._may_lose_state,
            progress=progress,
        )

    def run(
        self, runner: Runner, shared: Shared, tasks: list[Task], label: str, total: int, progress: bool
    ) -> None:
        """Run the tasks, and those that they give. `total` counts videos if they open any, and else rows."""
        with self._full_disk_explained():
            self._list_videos()
            if not tasks:
                self._take_over()
        count, needs_trial = self._concurrency(shared.batching) if tasks else (1, False)
        may_be_cut = shared.opening and not shared.batching.is_serial
        task_count = max(len(tasks), plan.FIRST_TASKS if may_be_cut else 1)
        shared = replace(shared, task_count=task_count, signer=self.signer, client_id=runner.client_id)
        watch = Watch(self._reach) if needs_trial and runner.is_here else None

        def run_all(at_once: int, *, needs_trial: bool) -> bool:
            """True if calls may have run side by side."""
            self._ended.clear()
            self._note_ended(self.outcomes)
            videos = (lambda: len(self._ended)) if shared.opening else None
            initial = 0 if videos else total - sum(len(s.rows) for task in tasks for s in task.stretches)
            with shown_progress(label, total, initial, progress, videos) as report:
                runner.report = watch.after_each(report) if watch else report
                limited = replace(shared, concurrency=at_once)
                return bool(tasks) and dispatch(self, runner, limited, tasks, needs_trial=needs_trial)

        piece_count = len(self.catalogue.pieces)
        was_side_by_side = run_all(count, needs_trial=needs_trial)
        if was_side_by_side and watch and watch.has_seen_change():
            watch.undo_changes()
            self._discard(self.catalogue.pieces[piece_count:])
            run_all(1, needs_trial=False)

    def _discard(self, pieces: list[Piece]) -> None:
        """Drop the rows that this call has computed."""
        if not self.store:
            self.catalogue = Catalogue()
            return
        for piece in pieces:
            self.store.pieces.delete(piece.name)
        self.catalogue = catalogue_of(self.store, self.catalogue.pieces)[0]

    @cached_property
    def _reach(self) -> Reach:
        return Reach({"func": self.func, "carry": self.carry})

    @property
    def _default_concurrency(self) -> int:
        return concurrency.default(self._reach, self.setup is not None, self.expressions.values())

    def _concurrency(self, how: Batching) -> tuple[int, bool]:
        """How many calls may run at once, and whether a trial must confirm that."""
        if how.is_serial and len(self.outcomes) == 1:  # one carry sees all the rows
            return 1, False
        if self.concurrency:
            return self.concurrency, False
        count = self._default_concurrency
        return count, count == concurrency.ONE_A_THREAD and concurrency.needs_trial(self._reach)

    @property
    def waits_to_overwrite(self) -> bool:
        return self._to_overwrite is not None

    def for_tasks(self, shared: Shared, *, is_here: bool) -> Shared:
        store = self.store if self.store and (is_here or shares_writes(self.store.place)) else None
        return replace(shared, store=store and replace(store, root={}), schema=self.catalogue.schema)

    def take_in(self, result: Result) -> None:
        """Other threads may be adding to the result meanwhile."""
        keys = set()
        while result.outcomes:
            outcome = result.outcomes.pop(0)
            keys.add(outcome["key"])
            if not self.outcomes[outcome["key"]].get("error"):
                self.outcomes[outcome["key"]] = outcome
        while result.pieces:
            piece = result.pieces.pop(0)
            keys |= {note["key"] for note in piece.notes}
            with self._full_disk_explained():
                self._keep(piece)
        self._note_ended(keys)

    def _note_ended(self, keys: Iterable[str]) -> None:
        for key in keys:
            if self.outcomes[key].get("error") or self.catalogue.is_finished(self.outcomes[key]):
                self._ended.add(key)

    @contextlib.contextmanager
    def _full_disk_explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise OSError(
                error.errno,
                f"{error.strerror} while saving {self._place}. The rows saved so far are kept. Free some "
                "space, and call again with resume=True to go on from there.",
            ) from error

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

        forced = forced_attribute(self._resume.changes if self._resume else [])
        with self._full_disk_explained():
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
