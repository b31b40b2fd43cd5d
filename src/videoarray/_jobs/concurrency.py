"""How many calls of the user's function may run at once in a process, unless the user says."""

from collections.abc import Iterable

from videoarray._code import values
from videoarray._code.reach import Reach
from videoarray._code.statelessness import is_stateless
from videoarray._code.variables import Variables
from videoarray._expressions import nodes
from videoarray._expressions.nodes import Expression
from videoarray._jobs.carry import say
from videoarray._jobs.progress import Report
from videoarray._model.options import whole_number

ONE_A_THREAD = 0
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
    return None if concurrency is None else whole_number("concurrency", concurrency, 1)


def default(reach: Reach, has_setup: bool, expressions: Iterable[Expression]) -> int:
    """One, unless neither `func` nor any function in the videos can keep a state."""
    may_keep_state = has_setup or nodes.may_keep_state(*expressions) or not is_stateless(reach)
    return 1 if may_keep_state else ONE_A_THREAD


def needs_trial(reach: Reach) -> bool:
    """True if code that seems stateless refers to data that it could change unseen, as through a helper.

    Its first call then runs alone, and shows whether it does.
    """
    return any(map(values.is_mutable_data, reach.values.values()))


class Watch:
    """Watches that data while calls run side by side, since only some later frame may bring a change."""

    def __init__(self, reach: Reach) -> None:
        self._variables = Variables(reach)
        self._before = self._variables.copy(MOST_COPIED_BYTES)
        self._has_changed = False

    def after_each(self, report: Report) -> Report:
        """`report`, which also looks at the small variables. A flag may be back at its value by the end."""

        def look_and_report(number: int, count: int) -> None:
            if self._variables.find_changes(MOST_FLAG_BYTES):
                self._has_changed = True
            report(number, count)

        return look_and_report

    def has_seen_change(self) -> bool:
        return self._variables.find_changes() or self._has_changed

    def undo_changes(self) -> None:
        """Set the variables back, so that the calls can run again."""
        changed = self._variables.current()
        if not changed.keys() <= self._before.keys():
            raise ValueError(CANNOT_BE_DONE_AGAIN.format(", ".join(changed)))
        self._variables.undo_changes(self._before)
        say(DONE_AGAIN.format(", ".join(changed)))
