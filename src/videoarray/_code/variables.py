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
from videoarray._code.counters import (
    COUNTING_CONTAINERS,
    FRAMEWORKS,
    classes_in,
    counter_named,
    counters_near,
    is_count,
)
from videoarray._code.libraries import package_of
from videoarray._code.pickling import Pickler, Unpickler
from videoarray._code.reach import UNSET, Reach, is_users
from videoarray._code.statelessness import keeps_no_state

IN_LIBRARY = ":"  # in the name of a library's counter

Snapshot = dict[str, Any]  # by name, the values of some variables


class _Checksum(NamedTuple):
    """The CRC-32C and the length of a value's pickle, by which a change of the value is seen."""

    crc: int
    size_bytes: int


class Variables:
    """The variables of a job's code in one process, and which of them the job changes.

    Those are the ones that the code is seen to assign, any other whose value has changed since this object
    was made, and the counters of the libraries that it uses.
    """

    def __init__(self, reach: Reach, made_by_setup: Sequence[Any] = ()) -> None:
        # The values that a pickle refers to by name, and does not copy.
        self.named = {name: value for name, value in reach.values.items() if _is_fixed(value)}
        self.named |= reach.definitions()
        if made_by_setup:
            self.named["what setup makes"] = made_by_setup[0]

        self._variables = {name: reach.variables[name] for name in reach.variables.keys() - reach.logs}
        self._changing = set(reach.assigned)  # the names of those that the job is known to change
        for name, variable in self._variables.items():
            if type(variable.get()) is itertools.count:
                self._changing.add(name)
        watched = self._variables.keys() - self._changing
        self._initial_checksums = {name: self._checksum(name) for name in watched}

        self._imports = reach.imports
        self._singletons = {name: value for name, value in reach.values.items() if _is_singleton(value)}
        self._add_counters(counters_near([*reach.values.values(), *classes_in(list(made_by_setup))]))

    @property
    def unpicklable(self) -> list[str]:
        """The variables whose changes can neither be seen nor saved.

        Those are the ones that cannot be pickled, and cached functions whose one result may hold a state.
        """
        names = [name for name, checksum in self._initial_checksums.items() if checksum is None]
        for name, cached_function in self._singletons.items():
            has_been_called = cached_function.cache_info().currsize > 0
            if has_been_called and _may_hold_state(cached_function()):
                names.append(name)
        return sorted(names)

    @property
    def may_change(self) -> bool:
        """True if the job changes a variable, or if one holds an object that may keep a state."""
        if self._changing:
            return True
        return not all(keeps_no_state(value) or _is_fixed(value) for value in self.held())

    def find_changes(self, most_bytes: float = np.inf) -> bool:
        """Look at every variable of up to `most_bytes` that was not known to change. True if one has."""
        checksums = self.checksums(most_bytes)
        changed = {name for name, checksum in checksums.items() if checksum != self._initial_checksums[name]}
        self._changing |= changed
        return bool(changed)

    def checksums(self, most_bytes: float) -> dict[str, _Checksum | None]:
        """The present checksums of the variables not known to change that had up to `most_bytes` at first."""
        return {name: self._checksum(name) for name in self._unchanged(most_bytes)}

    def watch(self, carry: Any) -> None:
        """Also watch the counters of libraries whose objects are in `carry`, or that are imported by now."""
        imported = [sys.modules[name] for name in self._imports if name in sys.modules]
        self._add_counters(counters_near([*classes_in(carry), *imported]))

    def current(self) -> Snapshot:
        """The present values of the variables that change, without copying them.

        A neural network is left out: one that was loaded on first use will be loaded again.
        """
        snapshot = {}
        for name in sorted(self._changing):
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
        snapshot = {}
        for name, checksum in self._initial_checksums.items():
            if checksum and checksum.size_bytes <= most_bytes:
                snapshot[name] = self._variables[name].get()
        snapshot |= self.current()
        file = io.BytesIO()
        try:
            Pickler(file, self.named).dump(snapshot)
            copies: Snapshot = Unpickler(io.BytesIO(file.getvalue()), self.named).load()
        except Exception:
            return {}
        return copies

    def changed_among(self, snapshot: Snapshot) -> Snapshot:
        """The part of a snapshot that is of variables known to change."""
        return {name: value for name, value in snapshot.items() if name in self._changing}

    def undo_changes(self, copy: Snapshot) -> None:
        """Give those that have changed the values that they have in an earlier `copy`."""
        self.find_changes()
        self.restore(self.changed_among(copy))

    def restore(self, snapshot: Snapshot) -> None:
        """Give the variables the values in a snapshot. From then on they count as ones that change."""
        for assign in self.assignments(snapshot):
            assign()
        self._changing |= snapshot.keys() & self._variables.keys()

    def assignments(self, snapshot: Snapshot) -> list[Callable[[], object]]:
        """The steps that would give the variables these values. It raises ValueError if one cannot be set."""
        self._add_counters(name for name in snapshot if IN_LIBRARY in name)
        steps: list[Callable[[], object]] = []
        for name in snapshot.keys() & self._variables.keys():  # changed code may lack some
            variable = self._variables[name]
            present_value = variable.get()
            if IN_LIBRARY in name and isinstance(present_value, COUNTING_CONTAINERS):
                # The library may know its container by other names too, so it is refilled and not replaced.
                if is_count(present_value):
                    steps.append(_in_place(name, present_value, snapshot[name]))
            elif variable.key:
                steps.append(partial(variable.set, snapshot[name]))
            else:
                steps.append(_in_place(name, present_value, snapshot[name]))
        return steps

    def _unchanged(self, most_bytes: float) -> list[str]:
        """The names of the variables not known to change whose first pickle had up to `most_bytes`."""
        names = []
        for name, checksum in self._initial_checksums.items():
            size_bytes = checksum.size_bytes if checksum else np.inf
            if size_bytes <= most_bytes and name not in self._changing:
                names.append(name)
        return names

    def _add_counters(self, names: Iterable[str]) -> None:
        """Add these counters of libraries as variables that change."""
        for name in set(names) - self._variables.keys():
            self._variables[name] = counter_named(name)
            self._changing.add(name)

    def _checksum(self, name: str) -> _Checksum | None:
        """The checksum of a variable's present value, or None if that cannot be pickled."""
        value = self._variables[name].get()
        file = io.BytesIO()
        buffers: list[Any] = []  # the data of arrays stays out of the pickle, so it is not copied
        try:
            Pickler(file, self.named, buffer_callback=buffers.append).dump(None if value is UNSET else value)
        except Exception:
            return None
        crc = 0
        size_bytes = 0
        for part in (file.getbuffer(), *(buffer.raw() for buffer in buffers)):
            crc = google_crc32c.extend(crc, np.frombuffer(part, np.uint8))
            size_bytes += part.nbytes
        return _Checksum(crc, size_bytes)


def _is_model(value: Any) -> bool:
    """True for a neural network, which has its `state_dict` from a framework."""
    return any("state_dict" in vars(cls) and package_of(cls) in FRAMEWORKS for cls in type(value).__mro__)


def _is_singleton(value: Any) -> bool:
    """True for a cached function of the user's that takes no argument, and so always gives one object."""
    function = getattr(value, "__dict__", {}).get("__wrapped__")
    if not hasattr(type(value), "cache_info") or not isinstance(function, FunctionType):
        return False
    return is_users(function) and not inspect.signature(function).parameters


def _may_hold_state(value: Any) -> bool:
    """True for a container, and for any object that is not known to be stateless or only used."""
    return isinstance(value, list | dict | set | deque) or not (keeps_no_state(value) or _is_fixed(value))


def _is_fixed(value: Any) -> bool:
    """True for what a job only uses: code, a neural network, a lazy array, a logger or the like."""
    if isinstance(value, type):
        return not is_users(value)
    if isinstance(value, ModuleType | FunctionType):
        return True
    return _is_model(value) or values.is_lazy_array(value) or values.is_resource(value)


def _in_place(name: str, old: Any, new: Any) -> Callable[[], object]:
    """A function that changes `old` in place to be like `new`, for a variable that cannot be assigned."""

    def refill() -> None:
        old.clear()
        if isinstance(old, dict | set):
            old.update(new)
        else:
            old.extend(new)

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
