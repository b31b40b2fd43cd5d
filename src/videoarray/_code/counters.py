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
from videoarray._code.reach import OuterVariable, is_users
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
COUNTING_CONTAINERS = (Counter, defaultdict, dict, list)
MOST_COUNTS = 10_000  # in one container


def counters_near(values: Iterable[Any]) -> set[str]:
    """The counters in the modules that define these values, and in the modules that those import from."""
    modules = {module for value in values for module in _modules_defining(value)}
    counters: set[str] = set()
    for module in modules:
        for neighbour in _with_neighbours(module):
            counters.update(_counters_in(neighbour))
    return counters


def classes_in(root: Any) -> set[type]:
    """The classes of an object, and of the objects that it holds."""
    return set(map(type, objects_in(root)))


def is_count(value: Any) -> bool:
    """False for a container that is large or holds anything but integers, which is rather a cache."""
    if type(value) not in COUNTING_CONTAINERS:
        return True
    if len(value) > MOST_COUNTS:
        return False
    if isinstance(value, dict):
        return all(type(key) in (int, str) and type(count) is int for key, count in value.items())
    return all(type(count) is int for count in value)


def counter_named(name: str) -> OuterVariable:
    """The variable that ``module:name`` or ``module:Class.name`` stands for. It imports the module."""
    module, _, path = name.partition(":")
    class_name, _, key = path.rpartition(".")
    namespace = vars(importlib.import_module(module))
    return OuterVariable(namespace[class_name] if class_name else namespace, key)


def _modules_defining(value: Any) -> list[str]:
    """The modules that define a value, or its class and that class's bases, if they may have counters."""
    if isinstance(value, ModuleType):
        return [value.__name__] if _may_have_counters(value) else []
    definitions: Iterable[Any]
    if isinstance(value, FunctionType):
        definitions = [value]
    elif isinstance(value, type):
        definitions = value.__mro__
    else:
        definitions = type(value).__mro__
    return [str(definition.__module__) for definition in definitions if _may_have_counters(definition)]


def _may_have_counters(definition: Any) -> bool:
    """True if a module, class or function is a library's, and that library's counters are to be watched."""
    package = package_of(definition)
    return package not in STATELESS_PACKAGES and package not in FRAMEWORKS and not is_users(definition)


def _members(module: str) -> dict[str, Any]:
    """A copy of a module's globals, or none if it is not imported."""
    return dict(vars(sys.modules[module])) if module in sys.modules else {}


@cache
def _with_neighbours(module: str) -> set[str]:
    """A module, and the others of its package from which it has a class, a function or a module."""
    package, _, _ = module.partition(".")
    modules = {module}
    for value in _members(module).values():
        # Unlike `isinstance`, this does not ask a lazy proxy for its `__class__`.
        is_definition = issubclass(type(value), type | FunctionType | ModuleType)
        if is_definition and package_of(value) == package:
            modules.update(_modules_defining(value))
    return modules


@cache
def _counters_in(module: str) -> list[str]:
    """The names of the counters among a module's globals and the attributes of its classes."""
    members = _members(module)
    namespaces = {"": members}  # by the prefix of their names
    for name, value in members.items():
        if issubclass(type(value), type) and value.__module__ == module:
            namespaces[f"{name}."] = dict(vars(value))

    assigned: set[str] = set()
    changed_in_place: set[str] = set()
    for function in _functions_in(namespaces.values()):
        if function.__module__ == module:
            changes = writes(function.__code__)
            assigned |= changes.globals | changes.attributes
            changed_in_place |= changes.stored_into | changes.mutated

    def is_counter(key: str, value: Any, is_on_class: bool) -> bool:
        if type(value) is int:
            return key in assigned
        if type(value) in COUNTING_CONTAINERS:
            may_change = is_on_class or key in changed_in_place  # `writes` sees only changes to globals
            return is_count(value) and not key.startswith("__") and may_change
        return type(value) is itertools.count

    counters = []
    for prefix, namespace in namespaces.items():
        for key, value in namespace.items():
            if is_counter(key, value, is_on_class=bool(prefix)):
                counters.append(f"{module}:{prefix}{key}")
    return counters


def _functions_in(namespaces: Iterable[dict[str, Any]]) -> Iterator[FunctionType]:
    """The functions and methods in some namespaces, static and class methods included."""
    for namespace in namespaces:
        for value in namespace.values():
            function = value.__func__ if type(value) in (staticmethod, classmethod) else value
            if type(function) is FunctionType:
                yield function
