"""Decide whether a store's rows are this job's, as far as that can be told without running it."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from dask.utils import funcname

from videoarray._jobs import code_record
from videoarray._jobs.assembly import Catalogue
from videoarray._jobs.code_record import CodeRecord, CurrentCode, Hashes
from videoarray._jobs.plan import Done, merged_ranges
from videoarray._jobs.rechecking import Difference
from videoarray._model.wording import printable
from videoarray._stores.results import ResultStore
from videoarray._stores.zarr_files import Node

# It gets a store and its terms, and raises unless they are this job's. It gives any that should be recorded.
CheckTerms = Callable[[ResultStore, Node], Node]

MOST_NAMED = 8
REMEDY = (
    'Pass overwrite=True in place of resume to compute all rows again, or resume="force" to keep the saved '
    "ones, as after mending a crash. The saved work is untouched."
)
OTHER_PYTHON = "Version 0.3.0 began it, so another minor version of Python counts as a change too. "


class Resume:
    """One call's claim to go on with a store."""

    def __init__(
        self,
        store: ResultStore,
        catalogue: Catalogue,
        code: CurrentCode,
        check: CheckTerms,
        *,
        is_forced: bool,
    ) -> None:
        self.store = store
        self.changes: list[Node] = []  # what later calls have recorded of their code, with this one's
        self.hashes: Hashes = {}  # of the code, as the store has or will have them
        self._catalogue, self._code, self._check, self._is_forced = catalogue, code, check, is_forced
        self._recorded: CodeRecord | None = None
        self._has_unrecorded_change = False

    @property
    def forced_rows(self) -> Mapping[str, Done] | None:
        """By a video's id, the rows that today's code need not give. None if that holds for all."""
        return None if self._is_forced else code_record.forced_rows(self.changes)

    @property
    def knows_batch_size(self) -> bool:
        return bool(self._recorded and self._recorded.batch_sizes)

    @property
    def has_other_batch_size(self) -> bool:
        return self._code.has_other_batch_size(self._recorded)

    @property
    def has_run_here(self) -> bool:
        return code_record.has_run_here(self.store, self.hashes)

    def takes_up_store(self) -> bool:
        """Raise unless the terms and the code are this job's. False if other code saved no row there."""
        self.changes = self.store.code_changes()
        started, recorded = code_record.recorded(self.store, self.changes)
        more_terms = self._check(self.store, started)
        changed = self._code.changed_since(self.store, recorded) if recorded else []
        if changed and not self._is_forced:
            if not (self._catalogue.pieces or self._catalogue.latest):
                return False
            more = f" and {len(changed) - MOST_NAMED} more" if len(changed) > MOST_NAMED else ""
            hint = OTHER_PYTHON if recorded and recorded.python is None else ""
            raise ValueError(
                f"cannot resume {self.store.place}: the code, or a value that it refers to, has changed "
                f"since its rows were saved: {', '.join(changed[:MOST_NAMED])}{more}. {hint}{REMEDY}"
            )
        record = self._record_after(recorded, changed)
        self._recorded, self.hashes = recorded, record.hashes
        self._has_unrecorded_change = record != recorded
        if self._has_unrecorded_change:
            kept = {"kept": self._saved_rows()} if changed else {}
            self.changes.append(record.to_plain() | {"changed": changed, "terms": more_terms} | kept)
        return True

    def _record_after(self, recorded: CodeRecord | None, changed: list[str]) -> CodeRecord:
        """What the store should say of its code once this call goes on."""
        current = self._code.record
        if recorded is None:
            return current
        before, now = code_record.with_other_videos(recorded.hashes, current.hashes)
        if changed:
            return current._replace(hashes=now)
        if self._code.is_comparable_with(recorded):
            return recorded._replace(hashes=before)
        return current._replace(batch_sizes=recorded.batch_sizes)

    def _saved_rows(self) -> dict[str, Done]:
        """The entry of an earlier format does not count its rows."""
        entries: list[Node] = [{"rows": sys.maxsize, **entry} for entry in self._catalogue.latest.values()]
        return {entry["id"]: merged_ranges(self._catalogue.done(entry)) for entry in entries}

    def record_code(self) -> None:
        """Write down this call's code, if the store lacks it. Another call may be doing the same."""
        while self._has_unrecorded_change:
            number = len(self.changes)
            try:
                if self.store.add_code_change(number, self.changes[-1]):
                    return
            except (OSError, ValueError):  # a finished store may be read-only
                if not self.store.joins:
                    raise
                return
            self.store = self.store.reloaded()
            if len(self.store.code_changes()) < number:
                raise ValueError(f"{self.store.in_record('code', number)} is garbled. Delete it, and resume.")
            if not self.takes_up_store():
                raise ValueError(
                    f"cannot resume {self.store.place}: a call with other code has just taken it up."
                )

    def refusal(self, func: Any, difference: Difference, *, may_lose_state: bool) -> ValueError:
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
