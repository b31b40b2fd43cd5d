"""What a store records of a job's code, and whether today's code is the same."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from videoarray._array import VideoArray
from videoarray._code.hashing import Hasher
from videoarray._expressions.batching import Batching
from videoarray._expressions.nodes import Expression, Operation, Window, is_lazy, walk, windows_in
from videoarray._frame_source import frame_source
from videoarray._jobs import terms
from videoarray._jobs.plan import Done
from videoarray._model.identity import digest_of
from videoarray._stores.results import ResultStore
from videoarray._stores.zarr_files import Node

Hashes = dict[str, str]
ROLES = ("func", "setup", "carry")
IN_VIDEO = " in the video "
PYTHON = "{}.{}".format(*sys.version_info)

# By a store's claim and recorded code, the hashes at the end of this process's last call. What `func` itself
# has changed by then, such as a counter or a model that it loads on first use, is no change of the user's.
_left_by_func: dict[str, Hashes] = {}


class CodeRecord(NamedTuple):
    """The code of a job, as a store has it."""

    hashes: Hashes
    python: str | None  # its minor version. Version 0.3.0 recorded only the hashes.
    batch_sizes: dict[str, Any] | None  # the arguments that shape batches, by function

    def to_plain(self) -> Node:
        return {"code": self.hashes, "python": self.python, "batch_sizes": self.batch_sizes}

    @classmethod
    def from_plain(cls, record: Node) -> "CodeRecord | None":
        """None for a store of a release that recorded no code."""
        return (
            None
            if record["code"] is None
            else cls(record["code"], record.get("python"), record.get("batch_sizes"))
        )


class CurrentCode:
    """The code of this call: func, setup and carry, and the functions in each named video."""

    def __init__(
        self, code: Sequence[object], expressions: Mapping[str, Expression], batching: Batching
    ) -> None:
        hasher, of_videos = Hasher(_of_video), Hashes()
        sizes: dict[str, Any] = {"func": [batching.size, batching.pad]}
        for role, value in zip(ROLES, code, strict=True):
            hasher.add(role, value)
        self._is_all_plain = True
        for name, expression in expressions.items():
            _add_functions(of_video := Hasher(_of_video) if name else hasher, expression)
            of_videos |= {f"{key}{IN_VIDEO}{name}": value for key, value in of_video.hashes().items() if name}
            self._is_all_plain &= not of_video.left_something_out
            if applied := [node.batching.size for node in windows_in(expression)]:
                sizes[f"apply{IN_VIDEO}{name}"] = applied
        self._is_all_plain &= not hasher.left_something_out
        self._scalars = hasher.scalars()
        self._functions = {
            role for role, value in zip(ROLES, code, strict=True) if hasher.is_users_function(value)
        }
        self.record = CodeRecord(hasher.hashes() | of_videos, PYTHON, sizes)

    def is_comparable_with(self, recorded: CodeRecord) -> bool:
        """True if all the recorded hashes were made as today's are.

        Bytecode differs between versions of Python, and version 0.3.0 also hashed the insides of libraries.
        """
        return recorded.python == PYTHON or (recorded.python is None and self._is_all_plain)

    def changed_since(self, store: ResultStore, recorded: CodeRecord) -> list[str]:
        """The names of what differs. Those that only one side has are left out if others explain them."""
        before, now = with_other_videos(recorded.hashes, self.record.hashes)
        names = list(now | before)
        if not self.is_comparable_with(recorded):
            names = [
                name
                for name in names
                if name in before and name in (self._scalars if recorded.python else self._functions)
            ]
        left = before | _left_by_func.get(digest_of(store.claim, recorded.hashes), {})
        names = [name for name in names if now.get(name) not in (before.get(name), left.get(name))]
        return [name for name in names if name in before and name in now] or names

    def has_other_batch_size(self, recorded: CodeRecord | None) -> bool:
        now, before = self.record.batch_sizes or {}, (recorded and recorded.batch_sizes) or {}
        return any(now[name] != before[name] for name in now.keys() & before.keys())

    def remember_as_left(self, store: ResultStore, recorded: Hashes) -> None:
        """Note that this is what a call in this process has made of the `recorded` code."""
        _left_by_func[digest_of(store.claim, recorded)] = self.record.hashes


def has_run_here(store: ResultStore, recorded: Hashes) -> bool:
    """True if a call in this process has run that code on the store."""
    return digest_of(store.claim, recorded) in _left_by_func


def with_other_videos(before: Hashes, now: Hashes) -> tuple[Hashes, Hashes]:
    """Each with the hashes of the videos that only the other has, since videos may come and go."""

    def of_videos(hashes: Hashes) -> Hashes:
        return {name: value for name, value in hashes.items() if IN_VIDEO in name}

    return of_videos(now) | before, of_videos(before) | now


def recorded(store: ResultStore, changes: list[Node]) -> tuple[Node, CodeRecord | None]:
    """The store's terms and code, after the `changes` of later calls."""
    started = store.record["job"]
    for change in changes:
        started = started | change["terms"]
    return started, CodeRecord.from_plain(changes[-1] if changes else store.record)


def forced_rows(changes: list[Node]) -> Mapping[str, Done] | None:
    """By a video's id, the rows that other code made and ``resume="force"`` kept. None if any may be."""
    forced = [change for change in changes if change["changed"]]
    return forced[-1].get("kept") if forced else {}


def _add_functions(hasher: Hasher, expression: Expression) -> None:
    for node in walk(expression):
        if isinstance(node, Window):
            hasher.add("the function in apply", node.func)
        elif isinstance(node, Operation):
            hasher.of(node.function)  # it may wrap one of the user's


def video_in(value: Any) -> Expression | None:
    """The expression of a value that the code refers to, if that is a video or is made from one."""
    kinds = ("dask.array", "Array"), ("xarray", "DataArray")
    lazy = (getattr(sys.modules[module], name) for module, name in kinds if module in sys.modules)
    is_array = isinstance(value, (VideoArray, *lazy))
    return frame_source(value).expression if is_array and value.dtype.kind in "biufc" else None


def _of_video(hasher: Hasher, value: Any) -> str | None:
    """A video that the code refers to counts by its content and options, so that it need not be decoded."""
    if (expression := video_in(value)) is None:
        return None
    _add_functions(hasher, expression)
    hasher.left_something_out |= expression.masked or any(map(is_lazy, walk(expression)))
    return terms.of_unread_expression(expression)
