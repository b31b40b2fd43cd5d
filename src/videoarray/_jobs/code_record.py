"""What a store records of a job's code, and whether today's code is the same."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from videoarray._array import VideoArray
from videoarray._code.hashing import Hasher
from videoarray._expressions.batching import Batching
from videoarray._expressions.fingerprints import fingerprint_of
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.window import windows_in
from videoarray._expressions.traversal import has_lazy_operand, walk
from videoarray._frame_source import frame_source
from videoarray._model.entries import SavedRanges
from videoarray._model.identity import digest_of
from videoarray._stores.result_records import CodeChange, CodeRecord, Hashes, JobParameters
from videoarray._stores.results import ResultStore

ROLES = ("func", "setup", "carry")
IN_VIDEO = " in the video "  # in the name of a hash that belongs to one of the videos of `map_videos`
PYTHON = "{}.{}".format(*sys.version_info)

# By a store's claim and recorded code, the hashes at the end of this process's last run. What `func` itself
# has changed by then, such as a counter or a model that it loads on first use, is no change of the user's.
_left_by_func: dict[str, Hashes] = {}


class CurrentCode:
    """The code of this run: func, setup and carry, and the functions in each named video."""

    def __init__(
        self, code: Sequence[object], expressions: Mapping[str, Expression], batching: Batching
    ) -> None:
        by_role = dict(zip(ROLES, code, strict=True))
        hasher = Hasher(_video_hash)
        for role, value in by_role.items():
            hasher.add(role, value)

        video_hashes: Hashes = {}
        left_something_out = False
        for name, expression in expressions.items():
            if not name:  # the one video of `map_frames`
                _add_functions(hasher, expression)
                continue
            video_hasher = Hasher(_video_hash)
            _add_functions(video_hasher, expression)
            video_hashes |= {f"{key}{IN_VIDEO}{name}": value for key, value in video_hasher.hashes().items()}
            left_something_out |= video_hasher.left_something_out

        # With nothing of a library's left out, the hashes are those that version 0.3.0 made.
        self._is_all_hashed = not (left_something_out or hasher.left_something_out)
        self._scalars = hasher.scalars()
        self._functions = {role for role, value in by_role.items() if hasher.is_users_function(value)}
        self.record = CodeRecord(hasher.hashes() | video_hashes, PYTHON, _batch_sizes(expressions, batching))

    def is_comparable_with(self, recorded: CodeRecord) -> bool:
        """True if all the recorded hashes were made as today's are.

        Bytecode differs between versions of Python, and version 0.3.0 also hashed the insides of libraries.
        """
        return recorded.python == PYTHON or (recorded.python is None and self._is_all_hashed)

    def changed_since(self, store: ResultStore, recorded: CodeRecord) -> list[str]:
        """The names of the functions and values that differ from those `recorded` in the store.

        A name that only one side has is left out if another one, which both have, explains the change.
        """
        before, now = with_other_videos(recorded.hashes, self.record.hashes)
        names = list(now | before)
        if not self.is_comparable_with(recorded):
            comparable = self._scalars if recorded.python else self._functions
            names = [name for name in names if name in before and name in comparable]
        after_last_run = before | _left_by_func.get(digest_of(store.claim, recorded.hashes), {})
        changed = [
            name for name in names if now.get(name) not in (before.get(name), after_last_run.get(name))
        ]
        on_both_sides = [name for name in changed if name in before and name in now]
        return on_both_sides or changed

    def has_other_batch_size(self, recorded: CodeRecord | None) -> bool:
        """True if the store records a batch size or a padding that the user has changed since."""
        if recorded is None:
            return False
        now = self.record.batch_sizes or {}
        before = recorded.batch_sizes or {}
        return any(now[name] != before[name] for name in now.keys() & before.keys())

    def remember_as_left(self, store: ResultStore, recorded: Hashes) -> None:
        """Note that this is what a run in this process has made of the `recorded` code."""
        _left_by_func[digest_of(store.claim, recorded)] = self.record.hashes


def _batch_sizes(expressions: Mapping[str, Expression], batching: Batching) -> dict[str, Any]:
    """The arguments that shape the batches of `func`, and of the functions that `apply` put in each video."""
    sizes: dict[str, Any] = {"func": [batching.size, batching.pad]}
    for name, expression in expressions.items():
        applied = [node.batching.size for node in windows_in(expression)]
        if applied:
            sizes[f"apply{IN_VIDEO}{name}"] = applied
    return sizes


def has_run_here(store: ResultStore, recorded: Hashes) -> bool:
    """True if this process has run that code on the store before."""
    return digest_of(store.claim, recorded) in _left_by_func


def with_other_videos(before: Hashes, now: Hashes) -> tuple[Hashes, Hashes]:
    """Both sets of hashes, each with those of the videos that only the other has. Videos may come and go."""

    def of_videos(hashes: Hashes) -> Hashes:
        return {name: value for name, value in hashes.items() if IN_VIDEO in name}

    return of_videos(now) | before, of_videos(before) | now


def recorded_parameters(store: ResultStore, changes: Sequence[CodeChange]) -> JobParameters:
    """The store's parameters, with those that later runs have added."""
    recorded = store.record.job.parameters
    for change in changes:
        recorded |= change.parameters
    return recorded


def recorded_code(store: ResultStore, changes: Sequence[CodeChange]) -> CodeRecord | None:
    """The code that a store has recorded last. None if its release recorded none, and nothing has since."""
    return changes[-1].code if changes else store.record.job.code


def forced_rows(changes: Sequence[CodeChange]) -> Mapping[str, SavedRanges] | None:
    """By a video's id, the rows that other code made and ``resume="force"`` kept. None if any may be."""
    forced = [change for change in changes if change.changed]
    return forced[-1].kept if forced else {}


def _add_functions(hasher: Hasher, expression: Expression) -> None:
    """Hash the user's functions that an expression calls."""
    for node in walk(expression):
        node.hash_functions(hasher)


def video_in(value: Any) -> Expression | None:
    """The expression of a value that the code refers to, if that is a video or is made from one."""
    array_classes: list[Any] = [VideoArray]
    for module, name in (("dask.array", "Array"), ("xarray", "DataArray")):
        if module in sys.modules:  # or else the value cannot be one of its arrays
            array_classes.append(getattr(sys.modules[module], name))
    is_array = isinstance(value, tuple(array_classes))
    if is_array and value.dtype.kind in "biufc":
        return frame_source(value).expression
    return None


def _video_hash(hasher: Hasher, value: Any) -> str | None:
    """Hash a video that the code refers to by its content and options, unread. None for any other value."""
    expression = video_in(value)
    if expression is None:
        return None
    _add_functions(hasher, expression)
    hasher.left_something_out |= expression.masked or has_lazy_operand(expression)
    return fingerprint_of(expression, may_read=False)
