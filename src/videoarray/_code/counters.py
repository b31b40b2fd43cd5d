"""Find the counters of installed libraries, such as the one from which a tracker numbers its tracks.

A counter lies on a class or in a global. It is an integer that the library's code assigns, an
`itertools.count`, or a small container of integers. Its name is ``module:name`` or ``module:Class.name``.
"""

import importlib
import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

from videoarray._code.bytecode import writes
from videoarray._code.libraries import package_of
from videoarray._code.reach import Variable, is_users
from videoarray._code.statelessness import STATELESS_PACKAGES
from videoarray._code.values import objects_in

# The counters of these number their own objects and hooks, and must never be set back.
FRAMEWORKS = {
    "torch",
    "jax",
    "tensorflow",
    "keras",
    "dask",
    "distributed",
    "xarray",
    "zarr",
    "matplotlib",
    "tqdm",
}
TALLIES, MOST_TALLIED = (Counter, defaultdict, dict, list), 10_000


def counters_near(values: Iterable[Any]) -> set[str]:
    """The counters in the modules that define these values, and in the modules that those import from."""
    modules = {module for value in values for module in _modules_defining(value)}
    return {name for module in modules for near in _with_neighbours(module) for name in _counters_in(near)}


def classes_in(root: Any) -> set[type]:
    """The classes of an object, and of the objects that it holds."""
    return set(map(type, objects_in(root)))


def is_count(value: Any) -> bool:
    """False for a container that is large or holds anything but integers, which is rather a cache."""
    if type(value) not in TALLIES:
        return True
    items = value.values() if isinstance(value, dict) else value
    keys = value if isinstance(value, dict) else ()
    is_plain = all(type(item) is int for item in items) and all(type(key) in (int, str) for key in keys)
    return len(value) <= MOST_TALLIED and is_plain


def counter_named(name: str) -> Variable:
    module, _, path = name.partition(":")
    owner, _, key = path.rpartition(".")
    namespace = vars(importlib.import_module(module))
    return Variable(namespace[owner] if owner else namespace, key)


def _modules_defining(value: Any) -> list[str]:
    if isinstance(value, ModuleType):
        return [value.__name__] if _may_count(value) else []
    kind = value if isinstance(value, type) else type(value)
    definitions = [value] if isinstance(value, FunctionType) else kind.__mro__
    return [str(definition.__module__) for definition in definitions if _may_count(definition)]


def _may_count(definition: Any) -> bool:
    package = package_of(definition)
    return package not in STATELESS_PACKAGES and package not in FRAMEWORKS and not is_users(definition)


def _members(module: str) -> dict[str, Any]:
    return dict(vars(sys.modules[module])) if module in sys.modules else {}


@cache
def _with_neighbours(module: str) -> set[str]:
    package = module.partition(".")[0]
    members = (
        value
        for value in _members(module).values()
        if issubclass(type(value), type | FunctionType | ModuleType)
    )
    return {module} | {
        name for value in members if package_of(value) == package for name in _modules_defining(value)
    }


@cache
def _counters_in(module: str) -> list[str]:
    members = _members(module)
    classes = {
        name: value
        for name, value in members.items()
        if issubclass(type(value), type) and value.__module__ == module
    }
    namespaces = {"": members} | {f"{name}.": dict(vars(kind)) for name, kind in classes.items()}
    assigned, filled = set(), set()
    for function in _functions_in(namespaces.values()):
        if function.__module__ == module:
            changes = writes(function.__code__)
            assigned |= changes.globals | changes.attributes
            filled |= changes.stored_into | changes.mutated
    return [
        f"{module}:{prefix}{key}"
        for prefix, namespace in namespaces.items()
        for key, value in namespace.items()
        if type(value) is itertools.count
        or (type(value) is int and key in assigned)
        or (
            type(value) in TALLIES
            and is_count(value)
            and not key.startswith("__")
            and (prefix or key in filled)
        )
    ]


def _functions_in(namespaces: Iterable[dict[str, Any]]) -> Iterator[FunctionType]:
    for namespace in namespaces:
        for value in namespace.values():
            function = value.__func__ if type(value) in (staticmethod, classmethod) else value
            if type(function) is FunctionType:
                yield function
