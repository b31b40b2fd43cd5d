"""How many calls of the user's function may run at once in a process, unless the user says."""

from collections.abc import Iterable

from videoarray._code import values
from videoarray._code.reach import Reach
from videoarray._code.statelessness import is_stateless
from videoarray._expressions.nodes import Expression, Window, walk
from videoarray._model.options import whole_number

ONE_A_THREAD = 0
CHANGED_LATE = (
    "func has changed {} while several of its calls ran at once, so its rows may not be those of a loop. "
    "Pass concurrency=1, and compute them again."
)


def checked(concurrency: object) -> int | None:
    return None if concurrency is None else whole_number("concurrency", concurrency, 1)


def default(reach: Reach, has_setup: bool, expressions: Iterable[Expression]) -> int:
    """One, unless neither `func` nor any function in the videos can keep a state."""
    has_stateful_video = any(
        isinstance(node, Window) and node.gate.is_exclusive for node in walk(*expressions)
    )
    return ONE_A_THREAD if not has_setup and not has_stateful_video and is_stateless(reach) else 1


def needs_trial(reach: Reach) -> bool:
    """True if code that seems stateless refers to data that it could change unseen, as through a helper.

    Its first call then runs alone, and shows whether it does.
    """
    return any(map(values.is_mutable_data, reach.values.values()))
