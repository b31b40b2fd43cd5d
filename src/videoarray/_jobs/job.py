"""The one engine of `map_frames` and `map_videos`.

Both use a `Job` in this order: `open_store`, if there is one; within `running`, `check_saved_rows` and
`run`; and last `finish`.
"""

import contextlib
import errno
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from videoarray._code.reach import Reach
from videoarray._expressions.batching import Batching
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.window import windows_in
from videoarray._io.place import Place
from videoarray._io.zarr_stores import shares_writes
from videoarray._jobs import concurrency, finishing, parameters, plan, sampling, schedule
from videoarray._jobs.carry import Signer, State, say_replay
from videoarray._jobs.cataloguing import catalogue_of, merge_schema
from videoarray._jobs.code_record import IN_VIDEO, CurrentCode
from videoarray._jobs.concurrency import VariableWatch
from videoarray._jobs.dispatching import dispatch
from videoarray._jobs.finishing import Finished, ResultLayout
from videoarray._jobs.plan import Task
from videoarray._jobs.progress import shown_progress
from videoarray._jobs.rechecking import Check, run_check
from videoarray._jobs.rerunning import Sample
from videoarray._jobs.resuming import CheckParameters, Resume
from videoarray._jobs.sampling import Candidate
from videoarray._jobs.saved_rows import SavedVideos
from videoarray._jobs.schedule import Runner
from videoarray._jobs.shared import SharedSettings, TaskResult
from videoarray._model.entries import SavedRanges, VideoEntry, saved_prefix
from videoarray._model.lazy import cached_property
from videoarray._model.pieces import Piece
from videoarray._stores import claiming
from videoarray._stores.catalogue import Catalogue
from videoarray._stores.result_records import Hashes, JobParameters, JobRecord
from videoarray._stores.results import ResultStore, forced_attribute

# Gives the videos whose rows may be computed again. By a video's id, it is told the rows that may not.
FindCandidates = Callable[[SavedVideos, Mapping[str, SavedRanges]], Sequence[Candidate]]


@dataclass(frozen=True)
class Bar:
    """The progress bar that a job asks for."""

    label: str
    total: int  # of videos if tasks open those, and else of rows
    is_shown: bool


@dataclass
class Job:
    """One run of `map_frames` or `map_videos`, as the process that started it sees it."""

    # The user's arguments.
    func: Callable[..., Any]
    setup: Callable[[], Any] | None
    carry: Callable[[], Any] | None
    resume: bool | str
    overwrite: bool
    concurrency: int | None

    expressions: dict[str, Expression] = field(default_factory=dict)  # whose functions are part of the code
    # By key, what is known of each video so far.
    outcomes: dict[str, VideoEntry] = field(default_factory=dict)
    catalogue: Catalogue = field(default_factory=Catalogue)  # of the rows that are done
    store: ResultStore | None = None

    _place: Place | None = None  # of the store
    _signer: Signer | None = None  # with it, the carry is saved
    _resume: Resume | None = None  # if it goes on with a store's rows
    _code_hashes: Hashes = field(default_factory=dict)  # as the store has them
    _pending_overwrite: Callable[[], ResultStore] | None = None  # until `func` has succeeded once
    _listings: list[str] = field(default_factory=list)  # this run's, and those that were there before it
    _ended: set[str] = field(default_factory=set)  # the keys of the videos that are finished or unreadable

    @property
    def _code(self) -> tuple[Any, Any, Any]:
        return self.func, self.setup, self.carry

    # Opening the store.

    def open_store(
        self,
        place: Place,
        inputs: Sequence[Place],
        record: JobRecord,
        batching: Batching,
        check: CheckParameters,
    ) -> None:
        """Claim a new store for the job in `record`, resume the store that is there, or plan to overwrite it.

        None of the `inputs` may lie where the job would write. `check` compares the parameters for a resume.
        """
        self._place = place
        code = CurrentCode(self._code, self.expressions, batching)
        record = replace(record, code=code.record)
        with self._full_disk_explained():
            store, is_new = claiming.open_or_claim(place, record)
            if is_new:
                self.store = store
            else:
                self._check_may_use(store, inputs)
                if self.resume:
                    self._resume_with(store, record, code, check)
                if not self._resume:
                    self.catalogue = Catalogue()
                    self._pending_overwrite = partial(claiming.overwrite, place, record)
        self._code_hashes = self._resume.hashes if self._resume else code.record.hashes
        if batching.is_serial:
            self._signer = self._signer_for(self.store.record.job if self.store else record)

    def _check_may_use(self, store: ResultStore, inputs: Sequence[Place]) -> None:
        """Raise unless the user has asked to resume or overwrite a store, and that would harm no input."""
        if self.overwrite:
            store.check_overwrite_spares(inputs)
        else:
            store.check_resume_spares(inputs)
        if not (self.resume or self.overwrite):
            raise FileExistsError(
                f"{store.place} holds results already. Pass resume=True to go on, or overwrite=True."
            )

    def _resume_with(
        self, store: ResultStore, record: JobRecord, code: CurrentCode, check: CheckParameters
    ) -> None:
        """Go on with a store's work, or raise. If other code saved no row there, it does neither."""
        function = JobParameters({"function": record.parameters.function})
        parameters.check_parameters(store, store.record.job.parameters, function)
        store, work = store.read_consistently(lambda current: (current, current.saved_work()))
        self.catalogue = catalogue_of(work)
        resume = Resume(store, self.catalogue, code, check, is_forced=self.resume == "force")
        if resume.takes_up_store():
            self.store = store
            self._listings = list(work.listings)
            self._resume = resume

    def _signer_for(self, record: JobRecord) -> Signer | None:
        """The signer of the carry's states. Functions within videos don't count: videos come and go."""
        hashes = {name: value for name, value in self._code_hashes.items() if IN_VIDEO not in name}
        return Signer.of(record.parameters, hashes)

    @property
    def saves(self) -> bool:
        """True if the job has a store, or will have one once it overwrites."""
        return bool(self.store or self._pending_overwrite)

    @contextlib.contextmanager
    def _full_disk_explained(self) -> Iterator[None]:
        """A block whose error for a full disk also says how to go on."""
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

    # The saved states of the carry.

    def saved_state(self, video: VideoEntry, batching: Batching) -> State | None:
        """The state with which an unfinished video goes on. It warns if the video must be replayed."""
        saved_rows = saved_prefix(self.catalogue.saved_ranges(video))
        if not (batching.is_serial and self.store and 0 < saved_rows < video.row_count):
            return None
        state = self._latest_state(video, saved_rows)
        if not state and any(rows.carry_bytes for rows in self.catalogue.rows_in_pieces(video)):
            say_replay(video, "is not signed with this user's key, or is damaged")
        elif not state or state.stop == 0:  # a state for row 0 has only the variables
            say_replay(video, "is absent")
        return state

    def state_after(self, video: VideoEntry) -> State | None:
        """The variables that a finished video has left, as the state with which the next one begins."""
        state = self._latest_state(video, video.row_count)
        if state and state.stop == video.row_count:
            return State(0, state.data, is_inherited=True)
        return None

    def _latest_state(self, video: VideoEntry, stop: int) -> State | None:
        if not (self._signer and self.store):
            return None
        return self._signer.latest(self.store, self.catalogue.pieces_of([video]), video, stop)

    # Running the user's code.

    @contextlib.contextmanager
    def running(self, shared: SharedSettings) -> Iterator[Runner]:
        """A block in which the user's code can run. The check of a resume and the tasks share one `setup`.

        Running may change variables that go into the code's hash. So at the end this process remembers the
        hash as it is then, and a later resume from here does not take that change for an edit.
        """
        with schedule.running(shared.job_id, self._code) as runner:
            try:
                yield runner
            finally:
                if self.store and runner.has_run:
                    code_afterwards = CurrentCode(self._code, self.expressions, shared.batching)
                    code_afterwards.remember_as_left(self.store, self._code_hashes)

    def check_saved_rows(
        self, runner: Runner, shared: SharedSettings, find_candidates: FindCandidates, progress: bool
    ) -> None:
        """Raise unless the code still gives the rows that the store has. Nothing is written before that."""
        resume = self._resume
        if not resume:
            return
        samples = self._samples(resume, shared.batching, find_candidates)
        if samples:
            check = self._check_of(samples, resume, shared, progress=progress and runner.is_here)
            one_at_a_time = replace(shared, concurrency=1, signer=self._signer, client_id=runner.client_id)
            difference = runner.call(run_check, one_at_a_time, check)
            if difference:
                raise resume.refusal(self.func, difference, may_lose_state=check.may_lose_state)
        with self._full_disk_explained():
            resume.record_code()

    def _samples(self, resume: Resume, batching: Batching, find_candidates: FindCandidates) -> list[Sample]:
        """Choose and read the saved batches that are to be computed again."""
        forced_rows = resume.forced_rows
        if forced_rows is None:
            return []

        def read_samples(store: ResultStore) -> list[Sample]:
            catalogue = self.catalogue if store is resume.store else catalogue_of(store.saved_work())
            candidates = find_candidates(SavedVideos(store, catalogue), forced_rows)
            return sampling.samples(candidates, batching, may_lose_state=self._may_lose_state)

        return resume.store.read_consistently(read_samples)

    def _check_of(
        self, samples: list[Sample], resume: Resume, shared: SharedSettings, *, progress: bool
    ) -> Check:
        """The samples, with what is known of the batches that their saved rows came from."""
        may_be_regrouped = bool(shared.opening or windows_in(*self.expressions.values()))
        # The one join of `map_frames` shows that its video is finished. Those of `map_videos` must be asked.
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

    @cached_property
    def _reach(self) -> Reach:
        return Reach({"func": self.func, "carry": self.carry})

    @property
    def _default_concurrency(self) -> int:
        return concurrency.default(self._reach, self.setup is not None, self.expressions.values())

    @property
    def _may_lose_state(self) -> bool:
        """True if the code may keep a state, and has no carry to save it."""
        may_keep_state = self._default_concurrency == 1 or concurrency.needs_trial(self._reach)
        return may_keep_state and self.carry is None

    def _choose_concurrency(self, batching: Batching) -> tuple[int, bool]:
        """How many calls of `func` may run at once, and whether a trial must confirm that."""
        if batching.is_serial and len(self.outcomes) == 1:  # one carry sees all the rows
            return 1, False
        if self.concurrency:
            return self.concurrency, False
        calls_at_once = self._default_concurrency
        return calls_at_once, calls_at_once == concurrency.ONE_A_THREAD and concurrency.needs_trial(
            self._reach
        )

    def run(self, runner: Runner, shared: SharedSettings, tasks: list[Task], bar: Bar) -> None:
        """Run the tasks, and those that they hand back.

        If `func` has changed a variable while its calls ran side by side, all tasks run again in order.
        """
        with self._full_disk_explained():
            self._add_listing()
            if not tasks:
                self._overwrite_if_pending()
        calls_at_once, needs_trial = self._choose_concurrency(shared.batching) if tasks else (1, False)
        shared = replace(
            shared,
            concurrency=calls_at_once,
            task_count=_expected_task_count(shared, tasks),
            signer=self._signer,
            client_id=runner.client_id,
        )
        watch = VariableWatch(self._reach) if needs_trial and runner.is_here else None

        earlier_piece_count = len(self.catalogue.pieces)
        ran_side_by_side = self._dispatch(runner, shared, tasks, bar, watch, needs_trial=needs_trial)
        if ran_side_by_side and watch and watch.has_seen_change():
            watch.undo_changes()
            self._discard(self.catalogue.pieces[earlier_piece_count:])
            self._dispatch(runner, replace(shared, concurrency=1), tasks, bar, watch, needs_trial=False)

    def _dispatch(
        self,
        runner: Runner,
        shared: SharedSettings,
        tasks: list[Task],
        bar: Bar,
        watch: VariableWatch | None,
        *,
        needs_trial: bool,
    ) -> bool:
        """Run all the tasks once, under a progress bar. True if calls of `func` may have run side by side."""
        self._ended.clear()
        self._note_ended(self.outcomes)
        if shared.opening:
            progress = shown_progress(bar.label, bar.total, 0, bar.is_shown, lambda: len(self._ended))
        else:
            rows_to_do = sum(len(row_range.rows) for task in tasks for row_range in task.row_ranges)
            progress = shown_progress(bar.label, bar.total, bar.total - rows_to_do, bar.is_shown)
        with progress as report:
            runner.report = watch.after_each(report) if watch else report
            if not tasks:
                return False
            return dispatch(self, runner, shared, tasks, needs_trial=needs_trial)

    def _discard(self, pieces: list[Piece]) -> None:
        """Drop the rows that this run has computed, which are in these `pieces`."""
        if not self.store:
            self.catalogue = Catalogue()
            return
        for piece in pieces:
            self.store.pieces.delete(piece.name)
        self.catalogue = catalogue_of(self.store.saved_work(self.catalogue.pieces))

    def _add_listing(self) -> None:
        """Record in the store which videos this run sets out to do."""
        if not self.store:
            return
        name = self.store.add_listing(list(self.outcomes.values()))
        if name is not None:
            self._listings.append(name)

    def _overwrite_if_pending(self) -> None:
        """Delete the old results for ``overwrite=True``. That waits until `func` has succeeded once."""
        if self._pending_overwrite:
            self.store = self._pending_overwrite()
            self._pending_overwrite = None
            self._add_listing()

    # What `dispatch` asks of a job.

    @property
    def waits_to_overwrite(self) -> bool:
        """True until `func` has worked once, if a store is to be overwritten."""
        return self._pending_overwrite is not None

    def for_tasks(self, shared: SharedSettings, *, is_here: bool) -> SharedSettings:
        """`shared` with the schema so far, and with the store if the tasks' processes can write to it."""
        store = None
        if self.store and (is_here or shares_writes(self.store.place)):
            store = self.store.without_root()
        return replace(shared, store=store, schema=self.catalogue.schema)

    def take_in(self, result: TaskResult) -> None:
        """Empty a task's result of its outcomes and pieces. Other threads may be adding to it meanwhile."""
        keys = set()
        while result.outcomes:
            outcome = result.outcomes.pop(0)
            keys.add(outcome.key)
            if not self.outcomes[outcome.key].error:  # a video's first error stays
                self.outcomes[outcome.key] = outcome
        while result.pieces:
            piece = result.pieces.pop(0)
            keys.update(rows.video.key for rows in piece.contents)
            with self._full_disk_explained():
                self._keep(piece)
        self._note_ended(keys)

    def _note_ended(self, keys: Iterable[str]) -> None:
        """Count those of these videos that are finished or unreadable, for the progress bar."""
        self._ended.update([key for key in keys if self.catalogue.has_ended(self.outcomes[key])])

    def _keep(self, piece: Piece) -> None:
        """Add a piece to the catalogue, and save it if its task could not."""
        merge_schema(self.catalogue, piece)
        self._overwrite_if_pending()
        if self.store and not piece.name:
            has_state = bool(piece.carry)  # a saved piece no longer holds it in memory
            piece = self.store.save(piece)
            if has_state:
                self._drop_earlier_state(self.store, piece.contents[-1].video)
        self.catalogue.add(piece)

    def _drop_earlier_state(self, store: ResultStore, video: VideoEntry) -> None:
        """Delete the last state of a video among the catalogue's pieces, now that a later one is saved."""
        with_state = [piece for piece in self.catalogue.pieces_of([video]) if piece.has_saved_carry]
        if with_state:
            store.pieces.drop_carry(with_state[-1].name)

    # The result.

    def finish(self, layout: ResultLayout) -> Finished:
        """Make the result once all tasks are done. With a store, that joins the pieces into its arrays."""
        videos = list(self.outcomes.values())
        if not self.store:
            return finishing.finish_in_memory(self.catalogue, videos, layout)
        forced = forced_attribute(self._resume.changes if self._resume else [])
        with self._full_disk_explained():
            return finishing.finish_in_store(
                self.store, self.catalogue, videos, layout, listings=self._listings, forced=forced
            )


def _expected_task_count(shared: SharedSettings, tasks: Sequence[Task]) -> int:
    """How many tasks will divide the cores among them. A video that is yet to be opened may give several."""
    may_be_cut = shared.opening and not shared.batching.is_serial
    return max(len(tasks), plan.FIRST_TASKS if may_be_cut else 1)


def new_job_id(name: str) -> str:
    return f"{name}-{uuid.uuid4().hex}"
