"""Decide whether a store's rows are this job's, as far as that can be told without running it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from dask.utils import funcname

from videoarray._jobs import code_record
from videoarray._jobs.code_record import CurrentCode
from videoarray._jobs.rechecking import Difference
from videoarray._model.entries import SavedRanges, merged_ranges
from videoarray._model.wording import printable, some_of
from videoarray._stores.catalogue import Catalogue
from videoarray._stores.result_records import CodeChange, CodeRecord, Hashes, JobParameters
from videoarray._stores.results import ResultStore

# It gets a store and its parameters, and raises unless they are this job's. It gives any that it lacks.
CheckParameters = Callable[[ResultStore, JobParameters], JobParameters]

MOST_NAMED = 8
REMEDY = (
    'Pass overwrite=True in place of resume to compute all rows again, or resume="force" to keep the saved '
    "ones, as after mending a crash. The saved work is untouched."
)
OTHER_PYTHON = "Version 0.3.0 began it, so another minor version of Python counts as a change too. "


class Resume:
    """One run's attempt to go on with a store. `takes_up_store` comes first, and `record_code` last."""

    def __init__(
        self,
        store: ResultStore,
        catalogue: Catalogue,
        code: CurrentCode,
        check: CheckParameters,
        *,
        is_forced: bool,
    ) -> None:
        self.store = store
        self.changes: list[CodeChange] = []  # what later runs have recorded of their code, with this one's
        self.hashes: Hashes = {}  # of the code, as the store has or will have them
        self._catalogue = catalogue
        self._code = code
        self._check = check
        self._is_forced = is_forced
        self._recorded: CodeRecord | None = None  # before this run
        self._has_unrecorded_change = False  # the last of the `changes` is not in the store yet

    @property
    def forced_rows(self) -> Mapping[str, SavedRanges] | None:
        """By a video's id, the rows that today's code need not give. None if that holds for all."""
        return None if self._is_forced else code_record.forced_rows(self.changes)

    @property
    def knows_batch_size(self) -> bool:
        """True if the store has recorded the batch size of its rows."""
        return bool(self._recorded and self._recorded.batch_sizes)

    @property
    def has_other_batch_size(self) -> bool:
        return self._code.has_other_batch_size(self._recorded)

    @property
    def has_run_here(self) -> bool:
        """True if this process has run the same code on this store before."""
        return code_record.has_run_here(self.store, self.hashes)

    def takes_up_store(self) -> bool:
        """Raise unless the store has this job's parameters and code. It writes nothing.

        It returns False for a store of other code that has no rows, which can be overwritten without loss.
        """
        self.changes = self.store.code_changes()
        new_parameters = self._check(self.store, code_record.recorded_parameters(self.store, self.changes))
        recorded = code_record.recorded_code(self.store, self.changes)
        changed = self._code.changed_since(self.store, recorded) if recorded else []
        if changed and not self._is_forced:
            has_rows = bool(self._catalogue.pieces or self._catalogue.latest)
            if not has_rows:
                return False
            raise self._changed_code_error(recorded, changed)

        record = self._record_after(recorded, changed)
        self._recorded = recorded
        self.hashes = record.hashes
        self._has_unrecorded_change = record != recorded
        if self._has_unrecorded_change:
            kept_rows = self._saved_rows() if changed else None
            self.changes.append(CodeChange(record, changed, new_parameters, kept_rows))
        return True

    def _changed_code_error(self, recorded: CodeRecord | None, changed: list[str]) -> ValueError:
        hint = OTHER_PYTHON if recorded and recorded.python is None else ""
        return ValueError(
            f"cannot resume {self.store.place}: the code, or a value that it refers to, has changed "
            f"since its rows were saved: {some_of(changed, MOST_NAMED)}. {hint}{REMEDY}"
        )

    def _record_after(self, recorded: CodeRecord | None, changed: list[str]) -> CodeRecord:
        """What the store should say of its code once this run goes on."""
        current = self._code.record
        if recorded is None:
            return current
        recorded_hashes, current_hashes = code_record.with_other_videos(recorded.hashes, current.hashes)
        if changed:
            return replace(current, hashes=current_hashes)
        if self._code.is_comparable_with(recorded):
            return replace(recorded, hashes=recorded_hashes)
        # Today's hashes can be compared with the next run's, but the saved rows have the old batch sizes.
        return replace(current, batch_sizes=recorded.batch_sizes)

    def _saved_rows(self) -> dict[str, SavedRanges]:
        """By a video's id, the rows that the store has."""
        videos = self._catalogue.latest.values()
        return {video.id: merged_ranges(self._catalogue.saved_ranges(video)) for video in videos}

    def record_code(self) -> None:
        """Write down this run's code, if the store lacks it. If another is first, compare with that."""
        while self._has_unrecorded_change:
            number = len(self.changes)
            try:
                if self.store.add_code_change(number, self.changes[-1]):
                    return
            except (OSError, ValueError):
                if self.store.joins:  # a finished store may be read-only
                    return
                raise
            self.store = self.store.reloaded()
            if len(self.store.code_changes()) < number:
                raise ValueError(f"{self.store.in_record('code', number)} is garbled. Delete it, and resume.")
            if not self.takes_up_store():
                raise ValueError(
                    f"cannot resume {self.store.place}: a call with other code has just taken it up."
                )

    def refusal(self, func: Any, difference: Difference, *, may_lose_state: bool) -> ValueError:
        """The error for a function whose code seems the same, but which no longer gives the saved rows."""
        of_video = f" of {difference.video}" if difference.video else ""
        causes = "batch_size" if self.has_other_batch_size else "weights, a file or a library's object"
        state = " Or it remembers earlier frames, and needs a carry for that." if may_lose_state else ""
        return ValueError(
            printable(
                f"cannot resume {self.store.place}: {funcname(func)} no longer gives the saved rows. Its "
                f"output {difference.output!r} differs at frame {difference.frame}{of_video}, so something "
                f"that it depends on has changed, such as {causes}.{state} {REMEDY}"
            )
        )
