"""Decide how many calls of the user's function may run at once in a process, unless the user says."""

from collections.abc import Iterable

from videoarray._code import values
from videoarray._code.reach import Reach
from videoarray._code.statelessness import is_stateless
from videoarray._code.variables import Variables
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.window import may_keep_state
from videoarray._jobs.carry import say
from videoarray._jobs.progress import ReportProgress
from videoarray._model.options import whole_number

ONE_A_THREAD = 0  # as a concurrency: no limit, so each thread may be in a call
MOST_COPIED_BYTES = 2**24  # of a variable, to set it back if `func` turns out to change it
MOST_FLAG_BYTES = 2**10  # looking at a larger variable after each batch would slow a fast job
CHANGED_LATE = "func has changed {} while several of its calls ran at once"
DONE_AGAIN = f"{CHANGED_LATE}, so its rows are computed again in order. Pass concurrency=1 to begin that way."
CHANGED_IN_APPLY = (
    "func has changed {}, which its calls share, so its rows may not be those of a loop. Set that back, and "
    "pass concurrency=1 to apply."
)
CANNOT_BE_DONE_AGAIN = (
    f"{CHANGED_LATE}, so its rows may not be those of a loop. Set that back, and call again with "
    "concurrency=1 and, if there is a store, overwrite=True."
)


def checked(concurrency: object) -> int | None:
    """The user's argument ``concurrency``, which must be None or a whole number from 1 on."""
    return None if concurrency is None else whole_number("concurrency", concurrency, 1)


def default(reach: Reach, has_setup: bool, expressions: Iterable[Expression]) -> int:
    """One call at a time if `func`, or a function applied to the videos, may keep a state. Else no limit."""
    is_stateful = has_setup or may_keep_state(*expressions) or not is_stateless(reach)
    return 1 if is_stateful else ONE_A_THREAD


def needs_trial(reach: Reach) -> bool:
    """True if code that seems stateless refers to data that it could change unseen, as through a helper.

    Its first call then runs alone, and shows whether it does.
    """
    return any(map(values.is_mutable_data, reach.values.values()))


class VariableWatch:
    """Looks for changes to the data that `func` refers to, while its calls run side by side.

    A trial of the first batch is not enough, since only some later frame may bring a change.
    """

    def __init__(self, reach: Reach) -> None:
        self._variables = Variables(reach)
        self._values_before = self._variables.copy(MOST_COPIED_BYTES)
        self._has_changed = False

    def after_each(self, report: ReportProgress) -> ReportProgress:
        """Wrap `report`, which is called after each batch, so that it also checks the small variables.

        One look at the end would miss a flag that is back at its first value by then.
        """

        def check_and_report(task_number: int, rows_done: int) -> None:
            if self._variables.find_changes(MOST_FLAG_BYTES):
                self._has_changed = True
            report(task_number, rows_done)

        return check_and_report

    def has_seen_change(self) -> bool:
        return self._variables.find_changes() or self._has_changed

    def undo_changes(self) -> None:
        """Set the variables back, so that the calls can run again. Raise if one of them was not copied."""
        changed = self._variables.current()
        names = ", ".join(changed)
        if not changed.keys() <= self._values_before.keys():
            raise ValueError(CANNOT_BE_DONE_AGAIN.format(names))
        self._variables.undo_changes(self._values_before)
        say(DONE_AGAIN.format(names))
