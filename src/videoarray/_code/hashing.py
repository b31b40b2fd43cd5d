"""Hashes of the user's own code and of the plain values that it refers to, each under its name.

A hash is the same in every process, whatever the comments, the line numbers and the file's name. It is there
for the edit that touches only rare frames. Whatever it leaves out shows when saved rows are computed again.

| What the code refers to | Counts by |
|---|---|
| The user's own function, class or object | Its code, and all that it refers to |
| A number, a text, a container, or an array or table in memory | Its value |
| Anything from a checkout | The source of its module, and of those that this imports |
| An installed library's function or class | Its name |
| A library's object, or a lazy array | Its type |
"""

import argparse
import copyreg
import dataclasses
import hashlib
import inspect
import math
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from videoarray._code import libraries, values
from videoarray._code.bytecode import Import, Load, closure_of, code_hash, defaults_of, references
from videoarray._code.libraries import package_of
from videoarray._code.sources import Sources
from videoarray._code.values import SCALARS
from videoarray._model.identity import digest_of

BLOCK_BYTES = 2**25
RECORDS = (
    *values.IMMUTABLE,
    deque,
    bytearray,
    SimpleNamespace,
    argparse.Namespace,
)  # they count as they pickle
# Python 3.14 keeps a class's annotations in a function, which can see the number of the class's first line.
ANNOTATION_FUNCTIONS = ("__annotate__", "__annotate_func__")
UNDER_WAY = "itself"


class Hasher:
    """Hashes values. `special` gives the hash of one that it knows better, such as a video, or else None."""

    def __init__(self, special: Callable[["Hasher", Any], str | None] = lambda hasher, value: None) -> None:
        self.left_something_out = False  # it has met something that it does not look into
        self._special = special
        self._caller = libraries.calling_file()
        self._sources = Sources()
        self._named: dict[str, list[str]] = defaultdict(list)
        self._not_scalars: set[str] = set()
        self._count = 0
        self._seen: dict[int, tuple[Any, str]] = {}  # each value is kept, so that its id is not used again

    def add(self, name: str, value: Any) -> None:
        """Record a value under its name. What it refers to by name is recorded under those names."""
        self._record(name, self.of(value), is_scalar=type(value) in SCALARS)

    def hashes(self) -> dict[str, str]:
        return {name: digest_of(found)[:16] for name, found in self._named.items()}

    def scalars(self) -> set[str]:
        """The names of single numbers and texts, whose hashes are the same in every version of Python."""
        return {name for name, found in self._named.items() if len(found) == 1} - self._not_scalars

    def is_users_function(self, value: Any) -> bool:
        return isinstance(value, FunctionType) and self._is_users(value)

    def of(self, value: Any) -> str:
        if type(value) in SCALARS:
            return digest_of(type(value).__name__, value)
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        self._seen[id(value)] = value, UNDER_WAY
        before = self._count
        try:
            found = self._special(self, value) or digest_of(*self._parts(value))
        except (RuntimeError, TypeError, AttributeError, ValueError):  # it is too deep, or has no values
            found = _name_of(type(value))
        # The hash leaves out what was recorded by name, so a second use must say which value it means.
        has_names = self._count > before
        self._seen[id(value)] = value, digest_of(found, before) if has_names else found
        return found

    def _record(self, name: str, digest: str, *, is_scalar: bool) -> None:
        self._named[name].append(digest)
        self._count += 1
        if not is_scalar:
            self._not_scalars.add(name)

    def _is_users(self, value: Any) -> bool:
        path = libraries.file_of(value)
        return path is None or not (
            libraries.is_installed_file(path) or libraries.is_in_checkout(path, self._caller)
        )

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, FunctionType):
            return self._function(value) if self._is_users(value) else self._library_function(value)
        if isinstance(value, MethodType | BuiltinFunctionType):
            return [self.of(getattr(value, "__func__", value.__name__)), self.of(value.__self__)]
        if isinstance(value, partial):
            for name, item in sorted(value.keywords.items()):
                self.add(name, item)
            return [self.of(value.func), self.of(value.args), sorted(value.keywords)]
        if isinstance(value, staticmethod | classmethod):
            return [self.of(value.__func__)]
        if isinstance(value, property):
            return [self.of(value.fget)]
        if not isinstance(value, ModuleType | type):
            return [self.of(type(value)), *self._object(value)]
        if not self._is_users(value):
            self._add_source(value)
            return [value.__name__ if isinstance(value, ModuleType) else _name_of(value)]
        bases = [self.of(value.__bases__)] if isinstance(value, type) else []
        self._add_members(value.__name__, vars(value))
        return [*bases, value.__name__]

    def _add_members(self, owner: str, members: Mapping[str, Any]) -> None:
        """Record the attributes of a module, a class or an object, but for those that Python keeps there."""
        for name, item in sorted(members.items()):
            if name in ANNOTATION_FUNCTIONS:
                self.left_something_out |= item is not None
            elif isinstance(item, FunctionType) or not values.is_pythons_own(name):
                self.add(f"{owner}.{name}", item)

    def _add_source(self, definition: Any) -> None:
        """Record the module of a library's function or class, if that library is a checkout."""
        if not libraries.is_installed(definition):
            self.left_something_out = True
            module = inspect.getmodule(definition)
            self._add_import(Import(module.__name__ if module else package_of(definition), ()), None)

    def _add_import(self, imported: Import, package: str | None) -> None:
        for name, digest in self._sources.hashes(imported, package).items():
            self._record(f"the module {name}", digest, is_scalar=False)
            self.left_something_out = True

    def _function(self, function: FunctionType) -> list[Any]:
        for name, value in defaults_of(function).items():
            self.add(name, value)
        closure, referred = closure_of(function), {}
        for reference in references(function.__code__):
            if isinstance(reference, Import):
                self._add_import(reference, function.__globals__.get("__package__"))
            elif reference.name in (scope := function.__globals__ if reference.is_global else closure):
                name, value = self._within_modules(reference, scope[reference.name])
                referred[name] = value
        for name, value in referred.items():
            self.add(name, value)
        self._add_members(function.__name__, vars(function))
        return [code_hash(function.__code__)]

    def _within_modules(self, load: Load, value: Any) -> tuple[str, Any]:
        """Of a module that is not installed, only what the code takes from it counts."""
        name = load.name
        for attribute in load.attributes:
            if not isinstance(value, ModuleType) or libraries.is_installed(value):
                break
            if attribute not in vars(value):
                break
            name, value = f"{name}.{attribute}", vars(value)[attribute]
        return name, value

    def _library_function(self, function: FunctionType) -> list[Any]:
        """It may be a decorator's wrapper, whose closure holds a function of the user's."""
        self._add_source(function)
        closure = closure_of(function).values()
        functions = [value for value in closure if isinstance(value, FunctionType | MethodType | partial)]
        self.left_something_out |= len(functions) < len(closure)
        return [package_of(function), function.__code__.co_qualname, self.of(functions)]

    def _object(self, value: Any) -> list[Any]:
        is_users = self._is_users(value)
        if is_users or (dataclasses.is_dataclass(value) and not libraries.is_installed(value)):
            self._add_members(type(value).__name__, self._attributes(value))
        elif "__wrapped__" in getattr(value, "__dict__", ()):  # a cached or a compiled function
            return [self.of(value.__wrapped__)]
        if isinstance(value, PurePath):
            return [str(value)]
        if isinstance(value, list | tuple):
            return [list(value) if {*map(type, value)} <= SCALARS else [self.of(item) for item in value]]
        if isinstance(value, values.SETS):
            return sorted(map(self._apart, value))
        if isinstance(value, values.MAPPINGS):
            return [(self.of(key), self.of(item)) for key, item in list(value.items())]
        if is_users and not isinstance(value, np.ndarray | str | int | float):
            return []
        if values.is_array(value) and not values.is_lazy_array(value):
            return self._array(value)
        if isinstance(value, np.generic):
            return [array_hash(value, self.of)]
        if isinstance(value, (*RECORDS, np.ufunc)):
            return self._as_pickled(value)
        self.left_something_out = True
        return []

    def _attributes(self, value: Any) -> dict[str, Any]:
        """Where a library's class is a base, private attributes are taken for that library's."""
        kinds = type(value).__mro__[:-1]
        attributes = values.attributes_of(value)
        if all(self._is_users(kind) or package_of(kind) in sys.stdlib_module_names for kind in kinds):
            return attributes
        self.left_something_out = True
        return {name: item for name, item in attributes.items() if not name.startswith("_")}

    def _apart(self, value: Any) -> str:
        """A hash that includes all that the value refers to, for the items of a set, which have no order."""
        if type(value) in SCALARS:
            return digest_of(self.of(value), {})
        other = Hasher(self._special)
        other._seen = {key: seen for key, seen in self._seen.items() if seen[1] == UNDER_WAY}
        digest = digest_of(other.of(value), other.hashes())
        self.left_something_out |= other.left_something_out
        return digest

    def _array(self, value: Any) -> list[Any]:
        """The parts of an array, a tensor or a table that is in memory."""
        if values.is_tensor(value):  # torch has dtypes that NumPy lacks
            data = value.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8)
            return [str(value.dtype), tuple(value.shape), self.of(data.numpy())]
        if package_of(value) == "pandas" and hasattr(value, "axes"):
            columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
            return [self.of([np.asarray(part) for part in (*value.axes, *columns)])]
        if package_of(value) == "xarray" and isinstance(value, Mapping):
            return [self.of(value.to_dict(data="array"))]  # type: ignore[attr-defined]
        if package_of(value) == "xarray":
            return [value.dims, self.of([value.data, {name: c.values for name, c in value.coords.items()}])]
        if package_of(value) == "scipy":
            self.left_something_out = True  # how the sparse matrix is stored
            return [value.shape, self.of([*(entries := value.tocoo()).coords, entries.data])]
        if isinstance(value, np.ma.MaskedArray):
            return [self.of(np.asarray(value)), self.of(np.ma.getmaskarray(value))]
        return [array_hash(value, self.of)]

    def _as_pickled(self, value: Any) -> list[Any]:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [reduced]
        return [self.of(list(part) if isinstance(part, Iterator) else part) for part in reduced]


def array_hash(array: Any, hash_of: Callable[[Any], str]) -> str:
    """A hash of an array's values, whatever its layout. It copies a block at a time."""
    digest, shape = hashlib.sha1(usedforsecurity=False), tuple(array.shape)
    step = max(1, BLOCK_BYTES // max(1, math.prod(shape[1:]) * getattr(array.dtype, "itemsize", 8)))
    blocks = (array[start : start + step] for start in range(0, shape[0], step)) if shape else [array]
    for block in map(np.ascontiguousarray, blocks):
        digest.update(hash_of(block.tolist()).encode() if block.dtype.hasobject else block.tobytes())
    return digest_of(shape, str(array.dtype), digest.hexdigest())


def _name_of(kind: type) -> str:
    """Libraries move their classes between private modules, so only the package counts."""
    return f"{package_of(kind)}.{kind.__qualname__}"
