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
from videoarray._code.sources import SourceHasher
from videoarray._code.values import SCALARS
from videoarray._model.identity import digest_of

BLOCK_BYTES = 2**25
HASHED_AS_PICKLED = (*values.IMMUTABLE, deque, bytearray, SimpleNamespace, argparse.Namespace, np.ufunc)
# Python 3.14 keeps a class's annotations in a function, which can see the number of the class's first line.
ANNOTATION_FUNCTIONS = ("__annotate__", "__annotate_func__")
UNDER_WAY = "itself"  # stands for the hash of a value that is met again inside itself


class Hasher:
    """Hashes values, and records a hash under its name for all that they refer to by name.

    `special` gives the hash of a value that it knows better, such as a video, or else None.
    """

    def __init__(self, special: Callable[["Hasher", Any], str | None] = lambda hasher, value: None) -> None:
        self.left_something_out = False  # it has met something that it does not look into
        self._special = special
        self._caller = libraries.calling_file()
        self._source_hasher = SourceHasher()
        self._digests_by_name: dict[str, list[str]] = defaultdict(list)  # two functions may use one name
        self._not_scalars: set[str] = set()
        self._record_count = 0
        # By id, each value and its hash. The value is kept so that its id is not used again.
        self._seen: dict[int, tuple[Any, str]] = {}

    def add(self, name: str, value: Any) -> None:
        """Record a value under its name. What it refers to by name is recorded under those names."""
        self._record(name, self.of(value), is_scalar=type(value) in SCALARS)

    def hashes(self) -> dict[str, str]:
        """One short hash for each name that has been recorded."""
        return {name: digest_of(digests)[:16] for name, digests in self._digests_by_name.items()}

    def scalars(self) -> set[str]:
        """The names of single numbers and texts, whose hashes are the same in every version of Python."""
        recorded_once = {name for name, digests in self._digests_by_name.items() if len(digests) == 1}
        return recorded_once - self._not_scalars

    def is_users_function(self, value: Any) -> bool:
        return isinstance(value, FunctionType) and self._is_users(value)

    def of(self, value: Any) -> str:
        """The hash of a value. What it refers to by name is left out, and recorded under those names."""
        if type(value) in SCALARS:
            return digest_of(type(value).__name__, value)
        if id(value) in self._seen:
            _, digest = self._seen[id(value)]
            return digest
        self._seen[id(value)] = (value, UNDER_WAY)
        records_before = self._record_count
        try:
            digest = self._special(self, value) or digest_of(*self._parts(value))
        except (RuntimeError, TypeError, AttributeError, ValueError):  # it is too deep, or has no values
            digest = _name_of(type(value))
        # The hash leaves out what was recorded by name, so a second use must say which value it means.
        recorded_names = self._record_count > records_before
        digest_for_later_uses = digest_of(digest, records_before) if recorded_names else digest
        self._seen[id(value)] = (value, digest_for_later_uses)
        return digest

    def _record(self, name: str, digest: str, *, is_scalar: bool) -> None:
        self._digests_by_name[name].append(digest)
        self._record_count += 1
        if not is_scalar:
            self._not_scalars.add(name)

    def _is_users(self, value: Any) -> bool:
        """True unless the value, or its class, is defined by an installed library or a checkout."""
        path = libraries.file_of(value)
        if path is None:
            return True
        return not (libraries.is_installed_file(path) or libraries.is_in_checkout(path, self._caller))

    def _parts(self, value: Any) -> list[Any]:
        """The plain values whose hash is that of `value`, as the table at the top of this module says."""
        if isinstance(value, FunctionType):
            if self._is_users(value):
                return self._parts_of_users_function(value)
            return self._parts_of_library_function(value)
        if isinstance(value, MethodType | BuiltinFunctionType):
            function_or_name = getattr(value, "__func__", value.__name__)
            return [self.of(function_or_name), self.of(value.__self__)]
        if isinstance(value, partial):
            for name, item in sorted(value.keywords.items()):
                self.add(name, item)
            return [self.of(value.func), self.of(value.args), sorted(value.keywords)]
        if isinstance(value, staticmethod | classmethod):
            return [self.of(value.__func__)]
        if isinstance(value, property):
            return [self.of(value.fget)]
        if isinstance(value, ModuleType | type):
            return self._parts_of_module_or_class(value)
        return [self.of(type(value)), *self._parts_of_object(value)]

    def _parts_of_module_or_class(self, definition: ModuleType | type) -> list[Any]:
        """Of the user's own, the members are recorded by name. Of a library's, only the name counts."""
        if not self._is_users(definition):
            self._add_source(definition)
            return [definition.__name__ if isinstance(definition, ModuleType) else _name_of(definition)]
        bases = [self.of(definition.__bases__)] if isinstance(definition, type) else []
        self._add_members(definition.__name__, vars(definition))
        return [*bases, definition.__name__]

    def _add_members(self, owner: str, members: Mapping[str, Any]) -> None:
        """Record the attributes of a module, a class or an object, but for those that Python keeps there."""
        for name, item in sorted(members.items()):
            if name in ANNOTATION_FUNCTIONS:
                if item is not None:
                    self.left_something_out = True
            elif isinstance(item, FunctionType) or not values.is_set_by_python(name):
                self.add(f"{owner}.{name}", item)

    def _add_source(self, definition: Any) -> None:
        """Record the module of a library's function or class, if that library is a checkout."""
        if not libraries.is_installed(definition):
            self.left_something_out = True
            module = inspect.getmodule(definition)
            module_name = module.__name__ if module else package_of(definition)
            self._add_import(Import(module_name, ()), None)

    def _add_import(self, imported: Import, package: str | None) -> None:
        """Record the source of the modules that an import in `package` runs, unless they are installed."""
        for name, digest in self._source_hasher.hashes(imported, package).items():
            self._record(f"the module {name}", digest, is_scalar=False)
            self.left_something_out = True

    def _parts_of_users_function(self, function: FunctionType) -> list[Any]:
        """Its code. Its defaults, its attributes, and all that it imports or reads are recorded by name."""
        for name, value in defaults_of(function).items():
            self.add(name, value)
        closure = closure_of(function)
        values_read = {}
        for reference in references(function.__code__):
            if isinstance(reference, Import):
                self._add_import(reference, function.__globals__.get("__package__"))
                continue
            scope = function.__globals__ if reference.is_global else closure
            if reference.name in scope:
                name, value = _follow_into_modules(reference, scope[reference.name])
                values_read[name] = value
        for name, value in values_read.items():
            self.add(name, value)
        self._add_members(function.__name__, vars(function))
        return [code_hash(function.__code__)]

    def _parts_of_library_function(self, function: FunctionType) -> list[Any]:
        """Its name, and the functions in its closure: it may be a decorator's wrapper around the user's."""
        self._add_source(function)
        closure = closure_of(function).values()
        functions = [value for value in closure if isinstance(value, FunctionType | MethodType | partial)]
        if len(functions) < len(closure):
            self.left_something_out = True
        return [package_of(function), function.__code__.co_qualname, self.of(functions)]

    def _parts_of_object(self, value: Any) -> list[Any]:
        """The contents of a value that is not code. The attributes of the user's own are recorded by name."""
        is_users = self._is_users(value)
        if is_users or (dataclasses.is_dataclass(value) and not libraries.is_installed(value)):
            self._add_members(type(value).__name__, self._users_attributes(value))
        elif "__wrapped__" in getattr(value, "__dict__", ()):  # a cached or a compiled function
            return [self.of(value.__wrapped__)]

        if isinstance(value, PurePath):
            return [str(value)]
        if isinstance(value, list | tuple):
            if set(map(type, value)) <= SCALARS:  # one repr of them all is far quicker
                return [list(value)]
            return [[self.of(item) for item in value]]
        if isinstance(value, values.SETS):
            return sorted(map(self._self_contained_hash, value))
        if isinstance(value, values.MAPPINGS):
            return [(self.of(key), self.of(item)) for key, item in list(value.items())]
        if is_users and not isinstance(value, np.ndarray | str | int | float):
            return []  # its attributes are all that it has
        if values.is_array(value) and not values.is_lazy_array(value):
            return self._parts_of_array(value)
        if isinstance(value, np.generic):
            return [array_hash(value, self.of)]
        if isinstance(value, HASHED_AS_PICKLED):
            return self._parts_as_pickled(value)
        self.left_something_out = True
        return []

    def _users_attributes(self, value: Any) -> dict[str, Any]:
        """An object's attributes. If its class has a library's as a base, private ones are left out."""
        classes = type(value).__mro__[:-1]  # without `object`
        attributes = values.attributes_of(value)
        if all(self._is_users(cls) or package_of(cls) in sys.stdlib_module_names for cls in classes):
            return attributes
        self.left_something_out = True
        return {name: item for name, item in attributes.items() if not name.startswith("_")}

    def _self_contained_hash(self, value: Any) -> str:
        """A hash that includes all that the value refers to, and records nothing by name.

        It is for the items of a set, which would be recorded in another order in each process.
        """
        if type(value) in SCALARS:
            return digest_of(self.of(value), {})
        fresh = Hasher(self._special)
        for key, (enclosing_value, digest) in self._seen.items():
            if digest == UNDER_WAY:
                fresh._seen[key] = (enclosing_value, digest)
        digest = digest_of(fresh.of(value), fresh.hashes())
        self.left_something_out |= fresh.left_something_out
        return digest

    def _parts_of_array(self, value: Any) -> list[Any]:
        """The parts of an array, a tensor or a table that is in memory."""
        if values.is_tensor(value):  # as bytes, since torch has dtypes that NumPy lacks
            data = value.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8)
            return [str(value.dtype), tuple(value.shape), self.of(data.numpy())]
        package = package_of(value)
        if package == "pandas" and hasattr(value, "axes"):
            columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
            return [self.of([np.asarray(part) for part in (*value.axes, *columns)])]
        if package == "xarray" and isinstance(value, Mapping):  # a Dataset
            return [self.of(value.to_dict(data="array"))]  # type: ignore[attr-defined]
        if package == "xarray":
            coordinates = {name: coordinate.values for name, coordinate in value.coords.items()}
            return [value.dims, self.of([value.data, coordinates])]
        if package == "scipy":
            self.left_something_out = True  # how the sparse matrix is stored
            entries = value.tocoo()
            return [value.shape, self.of([*entries.coords, entries.data])]
        if isinstance(value, np.ma.MaskedArray):
            return [self.of(np.asarray(value)), self.of(np.ma.getmaskarray(value))]
        return [array_hash(value, self.of)]

    def _parts_as_pickled(self, value: Any) -> list[Any]:
        """The hashes of what pickle would save of a value: its constructor, arguments and state."""
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # the name of a global
            return [reduced]
        return [self.of(list(part) if isinstance(part, Iterator) else part) for part in reduced]


def _follow_into_modules(load: Load, value: Any) -> tuple[str, Any]:
    """The dotted name and the value that a load such as ``config.SIZE`` reads, given the value of ``config``.

    Of a module that is not installed, only what the code takes from it counts, and not the whole module.
    """
    name = load.name
    for attribute in load.attributes:
        if not isinstance(value, ModuleType) or libraries.is_installed(value):
            break
        if attribute not in vars(value):
            break
        name = f"{name}.{attribute}"
        value = vars(value)[attribute]
    return name, value


def array_hash(array: Any, hash_of: Callable[[Any], str]) -> str:
    """A hash of an array's values, whatever its layout. Python objects in it are hashed with `hash_of`."""
    shape = tuple(array.shape)
    digest = hashlib.sha1(usedforsecurity=False)
    for block in map(np.ascontiguousarray, _blocks_of(array, shape)):
        if block.dtype.hasobject:
            digest.update(hash_of(block.tolist()).encode())
        else:
            digest.update(block.tobytes())
    return digest_of(shape, str(array.dtype), digest.hexdigest())


def _blocks_of(array: Any, shape: tuple[int, ...]) -> Iterator[Any]:
    """An array in slices of about `BLOCK_BYTES` along its first axis, so that it is never copied whole."""
    if not shape:
        yield array
        return
    row_bytes = math.prod(shape[1:]) * getattr(array.dtype, "itemsize", 8)
    rows_a_block = max(1, BLOCK_BYTES // max(1, row_bytes))
    for start in range(0, shape[0], rows_a_block):
        yield array[start : start + rows_a_block]


def _name_of(cls: type) -> str:
    """A class's package and name, without its module: libraries move classes between private modules."""
    return f"{package_of(cls)}.{cls.__qualname__}"
