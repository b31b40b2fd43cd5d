"""Hashes of a job's code and of the values that it refers to, each under the name that the user knows it by.

A hash is the same in every process, whatever the comments, the line numbers and the file's name. It covers
the user's own functions, classes and modules, and whatever they reach. An installed library's functions and
classes count by name, and what has no lasting value, such as a lock or a file, by its type.
"""

import contextlib
import copyreg
import dis
import hashlib
import importlib.util
import math
import os
import random
import site
import sys
import sysconfig
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from videoarray._model.identity import digest_of

PLAIN = {type(None), type(...), bool, int, float, complex, str, bytes, range, slice}
TRANSIENT = (threading.Thread, random.Random, np.random.Generator, np.random.RandomState, type(os.environ))
BLOCK_BYTES = 2**25
# These instructions come and go with the layout of lines, and with what else is in a notebook's cell.
IGNORED = {"NOP", "NOT_TAKEN", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "RESUME"}

Instruction = tuple[str, Any]


class Hasher:
    """Hashes values. `special` gives the hash of one that it knows better, such as a video, or else None."""

    def __init__(self, special: Callable[["Hasher", Any], str | None]) -> None:
        self._special = special
        self._named: dict[str, list[str]] = defaultdict(list)
        self._count = 0
        self._seen: dict[int, tuple[Any, str]] = {}  # each value is kept, so that its id is not used again

    def add(self, name: str, value: Any) -> None:
        """Record a value under its name. What it refers to by name is recorded under those names."""
        found = self.of(value)
        self._named[name].append(found)
        self._count += 1

    def hashes(self) -> dict[str, str]:
        return {name: digest_of(found)[:16] for name, found in self._named.items()}

    def of(self, value: Any) -> str:
        if type(value) in PLAIN:
            return digest_of(type(value).__name__, value)
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        self._seen[id(value)] = value, "itself"
        before = self._count
        try:
            found = self._special(self, value) or digest_of(*self._parts(value))
        except (RuntimeError, TypeError, AttributeError, ValueError):  # it is too deep, or has no values
            found = _name_of(type(value))
        # The hash leaves out what was recorded by name, so a second use must say which value it means.
        has_names = self._count > before
        self._seen[id(value)] = value, digest_of(found, before) if has_names else found
        return found

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType | BuiltinFunctionType):
            owner = value.__self__
            return [self.of(getattr(value, "__func__", value.__name__)), self.of(owner)]
        if isinstance(value, partial):
            for name, item in sorted(value.keywords.items()):
                self.add(name, item)
            return [self.of(value.func), self.of(value.args), sorted(value.keywords)]
        if isinstance(value, staticmethod | classmethod):
            return [self.of(value.__func__)]
        if isinstance(value, property):
            return [self.of(value.fget)]
        if isinstance(value, ModuleType):
            return self._members(value.__name__, {} if _is_installed(value) else vars(value))
        if isinstance(value, type):
            if _is_installed(sys.modules.get(value.__module__)):
                return [_name_of(value)]
            return [self.of(value.__bases__), *self._members(value.__name__, vars(value))]
        if isinstance(value, CodeType):
            return [_code_hash(value)]
        return [self.of(type(value)), *self._object(value)]

    def _members(self, owner: str, members: Mapping[str, Any]) -> list[Any]:
        """Record the attributes of a module, a class or an object, but for those that Python keeps there."""
        for name, item in sorted(members.items()):
            if isinstance(item, FunctionType) or not (name.startswith("__") or name == "_abc_impl"):
                self.add(f"{owner}.{name}", item)
        return [owner]

    def _function(self, function: FunctionType) -> list[Any]:
        code, cells = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                cells[name] = cell.cell_contents
        if _is_installed_file(code.co_filename):  # it may be a decorator's wrapper around the user's function
            package = function.__globals__.get("__name__", "").partition(".")[0]
            return [package, code.co_qualname, self.of(list(cells.values()))]
        positional = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
        for name, value in sorted((defaults | (function.__kwdefaults__ or {})).items()):
            self.add(name, value)
        for name, value in _references(code, function.__globals__, cells).items():
            self.add(name, value)
        self._members(function.__name__, vars(function))
        return [_code_hash(code)]

    def _object(self, value: Any) -> list[Any]:
        own = getattr(value, "__dict__", {})
        is_users = not _is_installed(sys.modules.get(type(value).__module__))
        if "__wrapped__" in own and not is_users:  # a cached or a compiled function
            return [self.of(own["__wrapped__"])]
        if is_users:
            slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
            self._members(type(value).__name__, {name: getattr(value, name, None) for name in slots} | own)
        if isinstance(value, TRANSIENT):
            return []
        if isinstance(value, PurePath):
            return [str(value)]
        if isinstance(value, list | tuple):
            return [list(value) if {*map(type, value)} <= PLAIN else [self.of(item) for item in value]]
        if isinstance(value, set | frozenset):
            return sorted(map(self._apart, value))
        if isinstance(value, dict) or (isinstance(value, Mapping) and not is_users):
            if type(value).__module__.startswith("xarray"):
                return [self.of(value.to_dict(data="array"))]  # type: ignore[attr-defined]
            return [(self.of(key), self.of(item)) for key, item in list(value.items())]
        if is_users and not isinstance(value, np.ndarray | str | int | float):
            return []
        return self._array(value) or self._state(value)

    def _apart(self, value: Any) -> str:
        """A hash that includes all that the value refers to, for the items of a set, which have no order."""
        other = Hasher(self._special)
        other._seen = {key: seen for key, seen in self._seen.items() if seen[1] == "itself"}
        return digest_of(other.of(value), other.hashes())

    def _array(self, value: Any) -> list[Any]:
        """The parts of an array, a tensor or a table, and none for anything else."""
        kind = type(value)
        package = kind.__module__.partition(".")[0]
        if hasattr(kind, "detach") and hasattr(kind, "element_size"):  # torch has dtypes that NumPy lacks
            with contextlib.suppress(RuntimeError, TypeError):  # it is sparse, or has no values
                data = value.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8)
                return [str(value.dtype), tuple(value.shape), self.of(data.numpy())]
        if package == "pandas" and hasattr(kind, "axes"):
            columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
            return [self.of([np.asarray(part) for part in (*value.axes, *columns)])]
        if package == "xarray" and hasattr(kind, "variable"):
            return [value.dims, self.of([value.data, {name: c.values for name, c in value.coords.items()}])]
        if isinstance(value, np.ma.MaskedArray):
            return [self.of(np.asarray(value)), self.of(np.ma.getmaskarray(value))]
        if package == "torch" or not (hasattr(kind, "__array__") or hasattr(kind, "__array_interface__")):
            return []
        value = value.get() if package == "cupy" else value
        return [array_hash(value if hasattr(value, "shape") else np.asarray(value), self.of)]

    def _state(self, value: Any) -> list[Any]:
        """What a pickle of a library's object would hold. One that can be closed has no lasting state."""
        if hasattr(type(value), "state_dict"):  # a compiled torch model has weights, but no pickle
            with contextlib.suppress(Exception):
                self.add(f"the weights of {type(value).__name__}", value.state_dict())
        if hasattr(type(value), "close") or hasattr(type(value), "__enter__"):
            return []
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            return []
        if isinstance(reduced, str):
            return [reduced]
        return [self.of(list(part) if isinstance(part, Iterator) else part) for part in reduced]


def definitions(*code: Any) -> dict[str, Any]:
    """The user's classes and functions that the code reaches, by name, unless they share one."""
    hasher = Hasher(lambda _, value: "an array" if hasattr(type(value), "shape") else None)
    hasher.of(code)
    found: dict[str, list[Any]] = defaultdict(list)
    for value, _ in hasher._seen.values():
        if isinstance(value, type | FunctionType) and not _is_installed(sys.modules.get(value.__module__)):
            found[value.__name__].append(value)  # cloudpickle loses the rest of a class's name
    return {name: values[0] for name, values in found.items() if len(values) == 1}


def array_hash(array: Any, hash_of: Callable[[Any], str]) -> str:
    """A hash of an array's values, whatever its layout or chunks. A lazy one is read a block at a time."""
    digest, shape = hashlib.sha1(usedforsecurity=False), tuple(array.shape)
    if shape and not any(map(math.isnan, shape)):
        step = max(1, BLOCK_BYTES // max(1, math.prod(shape[1:]) * getattr(array.dtype, "itemsize", 8)))
        blocks: Any = (array[start : start + step] for start in range(0, shape[0], step))
    else:
        blocks = [array]
    for block in map(np.ascontiguousarray, blocks):
        digest.update(hash_of(block.tolist()).encode() if block.dtype.hasobject else block.tobytes())
    return digest_of(shape, str(array.dtype), digest.hexdigest())


def _name_of(kind: type) -> str:
    """Libraries move their classes between private modules, so only the package counts."""
    return f"{kind.__module__.partition('.')[0]}.{kind.__qualname__}"


def _instructions(code: CodeType) -> list[Instruction]:
    """What the code does, in a form that does not depend on how its source is laid out."""
    found: list[Instruction] = []
    places, bytecode = {}, dis.Bytecode(code)
    for step in bytecode:
        places[step.offset] = len(found)
        name = step.opname.replace("_BORROW", "").replace("_CHECK", "").replace("LOAD_METHOD", "LOAD_ATTR")
        value = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        if step.opcode in dis.hasjrel:
            found.append((f"to {name}", value))
        elif name.count("_FAST") == 2:  # two instructions of one line, joined
            found += zip((f"{half.strip('_')}_FAST" for half in name.split("_FAST")[:2]), value, strict=True)
        elif name == "STORE_NAME" and value in ("__doc__", "__firstlineno__"):
            found.pop()
        elif name not in IGNORED:
            found.append((name, value))
    handlers = {(places[entry.target], entry.depth) for entry in bytecode.exception_entries}  # type: ignore[attr-defined]
    found = [(name, places[value] if name.startswith("to ") else value) for name, value in found]
    return [*found, ("handlers", tuple(sorted(handlers)))]


def _code_hash(code: CodeType) -> str:
    def constant(value: Any) -> Any:
        if isinstance(value, frozenset):
            return sorted(map(ascii, value))
        return _code_hash(value) if isinstance(value, CodeType) else value

    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], code.co_argcount
    return digest_of(parameters, [(name, constant(value)) for name, value in _instructions(code)])


def _references(code: CodeType, globals: Mapping[str, Any], cells: Mapping[str, Any]) -> dict[str, Any]:
    """The values that the code reads by name. Of the user's own modules, only what it takes from them."""
    found: dict[str, Any] = {}
    steps = _instructions(code)
    for at, (action, name) in enumerate(steps):
        scope = {"LOAD_GLOBAL": globals, "LOAD_NAME": globals, "LOAD_DEREF": cells}.get(action, {})
        if isinstance(name, CodeType):
            found |= _references(name, globals, cells)
        elif action == "IMPORT_NAME":
            relative = "." * steps[at - 2][1] + name
            found |= _imported(relative, steps[at - 1][1] or (), globals.get("__package__"), set())
        elif scope and name in scope:
            value = scope[name]
            for following, attribute in steps[at + 1 :]:
                is_own_module = isinstance(value, ModuleType) and not _is_installed(value)
                if not (is_own_module and following == "LOAD_ATTR" and hasattr(value, attribute)):
                    break
                name, value = f"{name}.{attribute}", getattr(value, attribute)
            found[name] = value
    return found


def _imported(name: str, members: tuple[str, ...], package: str | None, seen: set[str]) -> dict[str, Any]:
    """The code of the user's modules that an import inside a function runs. They may not be imported yet."""
    found: dict[str, Any] = {}
    with contextlib.suppress(ImportError, ValueError, AttributeError, SyntaxError):
        name = importlib.util.resolve_name(name, package)
        top: Any = importlib.util.find_spec(name.partition(".")[0])
        if _is_installed_file(top.origin or next(iter(top.submodule_search_locations))):
            return found
        spec: Any = importlib.util.find_spec(name)
        if name not in seen and spec.origin and (code := spec.loader.get_code(name)):
            seen.add(name)
            found[f"the module {name}"], pending = code, [code]
            while pending:
                for at, (action, value) in enumerate(steps := _instructions(pending.pop())):
                    if isinstance(value, CodeType):
                        pending.append(value)
                    elif action == "IMPORT_NAME":
                        relative = "." * steps[at - 2][1] + value
                        found |= _imported(relative, steps[at - 1][1] or (), spec.parent, seen)
        for member in members if spec.submodule_search_locations else ():
            found |= _imported(f"{name}.{member}", (), None, seen)
    return found


def _is_installed(module: ModuleType | None) -> bool:
    """False for the user's own modules, and for a script or a notebook."""
    if module is None or module.__name__ == "__main__":
        return False
    spec = vars(module).get("__spec__")
    paths = vars(module).get("__file__"), spec and spec.origin, *vars(module).get("__path__", ())
    path = next(filter(None, paths), None)
    if path is None and "." in module.__name__:  # made by a compiled library
        return _is_installed(sys.modules.get(module.__name__.partition(".")[0]))
    return path is not None and _is_installed_file(path)


@cache
def _is_installed_file(path: str) -> bool:
    if path.startswith("<") or path in ("built-in", "frozen"):
        return path.startswith(("<frozen", "built-in", "frozen"))
    folders: list[Any] = [sysconfig.get_path("stdlib"), *site.getsitepackages(), Path(__file__).parents[1]]
    file = Path(path).resolve()
    return (
        not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
        or file.suffix in (".so", ".pyd")
        or any(file.is_relative_to(Path(folder).resolve()) for folder in folders if folder != sys.prefix)
    )
