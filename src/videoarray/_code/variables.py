"""The globals and the attributes of classes that a job changes, such as a tracker's counter."""

import inspect
import io
import itertools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from videoarray._code import values
from videoarray._code.counters import FRAMEWORKS, TALLIES, classes_in, counter_named, counters_near, is_count
from videoarray._code.libraries import package_of
from videoarray._code.pickling import Pickler, Unpickler
from videoarray._code.reach import UNSET, Reach, is_users
from videoarray._code.statelessness import keeps_no_state

IN_LIBRARY = ":"  # in the name of a library's counter

Snapshot = dict[str, Any]  # by name, the values of some variables


class _Checksum(NamedTuple):
    """Of a value's pickle."""

    crc: int
    size: int


class Variables:
    """The variables of a job's code in one process, and which of them the job changes.

    Those are the ones that the code is seen to assign, any other whose value has changed since this object
    was made, and the counters of the libraries that it uses.
    """

    def __init__(self, reach: Reach, made_by_setup: Sequence[Any] = ()) -> None:
        # What a pickle refers to by name.
        self.named = {name: value for name, value in reach.values.items() if _is_fixed(value)}
        self.named |= reach.definitions() | dict(zip(["what setup makes"], made_by_setup, strict=False))
        self._variables = {name: reach.variables[name] for name in reach.variables.keys() - reach.logs}
        self._changed = reach.assigned | {
            name for name, variable in self._variables.items() if type(variable.get()) is itertools.count
        }
        self._first = {name: self._checksum(name) for name in self._variables.keys() - self._changed}
        self._imports = reach.imports
        self._singletons = {name: value for name, value in reach.values.items() if _is_singleton(value)}
        self._add_counters(counters_near([*reach.values.values(), *classes_in(list(made_by_setup))]))

    @property
    def unpicklable(self) -> list[str]:
        """The variables whose changes can neither be seen nor saved."""
        made = {name: get() for name, get in self._singletons.items() if get.cache_info().currsize}
        names = [name for name, value in made.items() if _may_hold_state(value)]
        return sorted([*names, *(name for name, checksum in self._first.items() if checksum is None)])

    @property
    def may_change(self) -> bool:
        """True if the job changes a variable, or if one holds an object that may keep a state."""
        return bool(self._changed) or not all(
            keeps_no_state(value) or _is_fixed(value) for value in self.held()
        )

    def find_changes(self, most_bytes: float = np.inf) -> bool:
        """Look at every variable of up to `most_bytes` that was not known to change. True if one has."""
        changed = {name for name in self._unchanged(most_bytes) if self._checksum(name) != self._first[name]}
        self._changed |= changed
        return bool(changed)

    def checksums(self, most_bytes: float) -> dict[str, _Checksum | None]:
        """The present checksums of the variables that had up to `most_bytes` at first."""
        return {name: self._checksum(name) for name in self._unchanged(most_bytes)}

    def watch(self, carry: Any) -> None:
        """Also watch the counters of libraries whose objects are in `carry`, or that are imported by now."""
        imported = [sys.modules[name] for name in self._imports if name in sys.modules]
        self._add_counters(counters_near([*classes_in(carry), *imported]))

    def current(self) -> Snapshot:
        """The values of those that change. A model that is loaded on first use will be loaded again."""
        snapshot = {}
        for name in sorted(self._changed):
            value = self._variables[name].get()
            is_librarys_cache = IN_LIBRARY in name and not is_count(value)
            if value is not UNSET and not _is_model(value) and not is_librarys_cache:
                snapshot[name] = value
        return snapshot

    def held(self) -> list[Any]:
        """The values of all the variables."""
        return [variable.get() for variable in self._variables.values()]

    def copy(self, most_bytes: float = np.inf) -> Snapshot:
        """Copies of the values that change, and of all others of up to `most_bytes`, since they may yet.

        It is empty if one that changes cannot be pickled.
        """
        others = [name for name, first in self._first.items() if first and first.size <= most_bytes]
        snapshot = {name: self._variables[name].get() for name in others} | self.current()
        file = io.BytesIO()
        try:
            Pickler(file, self.named).dump(snapshot)
            copies: Snapshot = Unpickler(io.BytesIO(file.getvalue()), self.named).load()
        except Exception:
            return {}
        return copies

    def changed_among(self, snapshot: Snapshot) -> Snapshot:
        return {name: value for name, value in snapshot.items() if name in self._changed}

    def undo_changes(self, copy: Snapshot) -> None:
        """Give those that have changed the values that they have in an earlier `copy`."""
        self.find_changes()
        self.restore(self.changed_among(copy))

    def restore(self, snapshot: Snapshot) -> None:
        for assign in self.assignments(snapshot):
            assign()
        self._changed |= snapshot.keys() & self._variables.keys()

    def assignments(self, snapshot: Snapshot) -> list[Callable[[], object]]:
        """The steps that would give the variables these values. It raises ValueError if one cannot be set."""
        self._add_counters(name for name in snapshot if IN_LIBRARY in name)
        steps: list[Callable[[], object]] = []
        for name in snapshot.keys() & self._variables.keys():  # changed code may lack some
            variable, value = self._variables[name], snapshot[name]
            # A library may know its container by other names too.
            is_container = IN_LIBRARY in name and isinstance(variable.get(), TALLIES)
            if variable.key and not is_container:
                steps.append(partial(variable.set, value))
            elif not is_container or is_count(variable.get()):
                steps.append(_in_place(name, variable.get(), value))
        return steps

    def _unchanged(self, most_bytes: float) -> list[str]:
        sizes = {name: first.size if first else np.inf for name, first in self._first.items()}
        return [name for name, size in sizes.items() if size <= most_bytes and name not in self._changed]

    def _add_counters(self, names: Iterable[str]) -> None:
        for name in set(names) - self._variables.keys():
            self._variables[name] = counter_named(name)
            self._changed.add(name)

    def _checksum(self, name: str) -> _Checksum | None:
        """None if the value cannot be pickled. Arrays are not copied for it."""
        value = self._variables[name].get()
        file, buffers = io.BytesIO(), list[Any]()
        try:
            Pickler(file, self.named, buffer_callback=buffers.append).dump(None if value is UNSET else value)
        except Exception:
            return None
        crc, size = 0, 0
        for part in (file.getbuffer(), *(buffer.raw() for buffer in buffers)):
            crc, size = google_crc32c.extend(crc, np.frombuffer(part, np.uint8)), size + part.nbytes
        return _Checksum(crc, size)


def _is_model(value: Any) -> bool:
    """True for a neural network, which has its `state_dict` from a framework."""
    return any("state_dict" in vars(kind) and package_of(kind) in FRAMEWORKS for kind in type(value).__mro__)


def _is_singleton(value: Any) -> bool:
    """True for a cached function of the user's that takes no argument, and so always gives one object."""
    function = getattr(value, "__dict__", {}).get("__wrapped__")
    is_cached = hasattr(type(value), "cache_info") and isinstance(function, FunctionType)
    return is_cached and is_users(function) and not inspect.signature(function).parameters  # type: ignore[arg-type]


def _may_hold_state(value: Any) -> bool:
    return isinstance(value, list | dict | set | deque) or not (keeps_no_state(value) or _is_fixed(value))


def _is_fixed(value: Any) -> bool:
    """True for what a job only uses: code, a neural network, a lazy array, a logger or the like."""
    if isinstance(value, type | ModuleType | FunctionType):
        return not is_users(value) or not isinstance(value, type)
    return _is_model(value) or values.is_lazy_array(value) or values.is_resource(value)


def _in_place(name: str, old: Any, new: Any) -> Callable[[], object]:
    """The step that makes one object like another, for a variable that cannot be assigned."""

    def refill() -> None:
        old.clear()
        old.update(new) if isinstance(old, dict | set) else old.extend(new)

    if old is new or isinstance(old, MethodType | partial):  # the parts of those are variables of their own
        return lambda: None
    if isinstance(old, list | dict | set | deque | bytearray):
        return refill
    if isinstance(old, np.ndarray) and old.shape == new.shape:
        return partial(np.copyto, old, new)
    if isinstance(old, random.Random | np.random.RandomState):
        return partial(old.__setstate__, new.__getstate__())  # type: ignore[union-attr]
    if is_users(old) and hasattr(old, "__dict__"):
        return partial(vars(old).update, vars(new))
    raise ValueError(f"{name} cannot be given its saved value")
