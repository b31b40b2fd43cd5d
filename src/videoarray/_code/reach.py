"""All that the user's code can reach, short of looking into a library."""

import builtins
import contextlib
import importlib.util
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from videoarray._code import libraries, values
from videoarray._code.bytecode import Import, Load, closure_of, defaults_of, names_in, references, writes
from videoarray._code.sources import find_source

# A container of one of these types that the code uses only through these methods is a log.
LOG_TYPES = (list, set, deque)
LOGGING_METHODS = {("append",), ("add",), ("extend",)}  # as `Load.attributes`
UNSET = object()  # the value of a variable that has none yet


@dataclass(frozen=True, eq=False)
class OuterVariable:
    """A global, a closure's variable, or an attribute of a class or a function.

    A default argument, or the object that is `func` itself, cannot be assigned. It is its own `holder`.
    """

    holder: Any  # a module's globals, a closure's cell, a class or a function
    key: str | None  # None if `holder` is the value itself

    def get(self) -> Any:
        """The variable's present value, or `UNSET`."""
        if self.key is None:
            return self.holder
        if isinstance(self.holder, CellType):
            with contextlib.suppress(ValueError):
                return self.holder.cell_contents
            return UNSET
        namespace = self.holder if isinstance(self.holder, dict) else vars(self.holder)
        return namespace.get(self.key, UNSET)

    def set(self, value: Any) -> None:
        if self.key is None:
            raise ValueError("it can only be changed in place")
        if isinstance(self.holder, CellType):
            self.holder.cell_contents = value
        elif isinstance(self.holder, dict):
            self.holder[self.key] = value
        else:
            setattr(self.holder, self.key, value)


class Reach:
    """Walks from some named `roots` through the user's functions, classes, objects and containers.

    Its names are the same in every process that runs the same code. With `imports_modules`, it also imports
    and walks those of the user's modules that functions import when they run.
    """

    def __init__(self, roots: Mapping[str, Any], *, imports_modules: bool = False) -> None:
        self._imports_modules = imports_modules
        self.values: dict[str, Any] = {}  # all but numbers and texts, each by the first name that leads to it
        self.variables: dict[str, OuterVariable] = {}
        self.imports: set[str] = set()  # the modules that functions import when they run
        self.names_used: set[str] = set()  # of all the globals and attributes in its functions
        self._variable_names: dict[tuple[int, str | None], str] = {}  # by the holder's id and the key
        self._assigned: set[str] = set()
        self._read: set[str] = set()  # otherwise than to add to a log
        self._assigned_attributes: set[str] = set()
        self._name_counts: Counter[str] = Counter()
        self._walked_ids: set[int] = set()
        self._queue: deque[tuple[str, Any]] = deque()  # the values still to walk, each with a name
        for name, root in roots.items():
            self._add_variable(name, root, None)
        while self._queue:
            name, value = self._queue.popleft()
            self._walk(name, value)
        self._note_assigned_attributes()

    @property
    def logs(self) -> set[str]:
        """The names of the lists and sets that the code only adds to. Those cannot change a row."""
        unread = self.variables.keys() - self._read
        return {name for name in unread if type(self.variables[name].get()) in LOG_TYPES}

    @property
    def assigned(self) -> set[str]:
        """The names of the variables that the code is seen to change."""
        return self._assigned - self.logs

    def definitions(self) -> dict[str, Any]:
        """The user's classes and functions by their `__name__`, but for those whose name is not unique."""
        definitions = [value for value in self.values.values() if is_definition(value)]
        counts = Counter(value.__name__ for value in definitions)  # cloudpickle loses a class's full name
        return {value.__name__: value for value in definitions if counts[value.__name__] == 1}

    def _unique(self, name: str) -> str:
        """The name as it is the first time, and later with a number, as in ``"count (2)"``."""
        self._name_counts[name] += 1
        count = self._name_counts[name]
        return name if count == 1 else f"{name} ({count})"

    def _add_variable(self, name: str, holder: Any, key: str | None, *, is_read: bool = True) -> str:
        """Note a use of a variable, and return its unique name. Its value is queued unless it is a log."""
        identity = (id(holder), key)
        if identity not in self._variable_names:
            unique_name = self._unique(name)
            self._variable_names[identity] = unique_name
            self.variables[unique_name] = OuterVariable(holder, key)
        unique_name = self._variable_names[identity]
        value = self.variables[unique_name].get()
        if is_read or type(value) not in LOG_TYPES:
            self._read.add(unique_name)
            self._queue.append((unique_name, value))
        return unique_name

    def _enqueue(self, name: str, value: Any) -> None:
        """Queue a value to be walked, without making a variable of it."""
        if type(value) not in values.SCALARS:
            self._queue.append((name, value))

    def _walk(self, name: str, value: Any) -> None:
        """Record a value that has not been met yet, and queue what it leads to."""
        if type(value) in values.SCALARS or value is UNSET or id(value) in self._walked_ids:
            return
        self._walked_ids.add(id(value))
        self.values[self._unique(f"the value of {name}")] = value
        if isinstance(value, FunctionType):
            if is_users(value):
                self._walk_users_function(value)
            else:
                self._walk_library_function(name, value)
        elif isinstance(value, MethodType | BuiltinFunctionType):
            self._enqueue(name, getattr(value, "__func__", None))
            if not isinstance(value.__self__, ModuleType) and hasattr(value.__self__, value.__name__):
                self._add_variable(f"{name}.__self__", value.__self__, None)
        elif isinstance(value, partial):
            for key, item in [("func", value.func), *enumerate(value.args), *sorted(value.keywords.items())]:
                self._add_variable(f"{name}.{key}", item, None)
        elif isinstance(value, staticmethod | classmethod | property):
            for attribute in ("__func__", "fget", "fset"):
                self._enqueue(name, getattr(value, attribute, None))
        elif isinstance(value, type | ModuleType):
            self._walk_class_or_module(value)
        else:
            self._walk_object(name, value)

    def _walk_library_function(self, name: str, function: FunctionType) -> None:
        """Queue the callables in its closure, since it may be a decorator's wrapper around the user's."""
        for item in closure_of(function).values():
            if callable(item) and _may_lead_elsewhere(item, function):
                self._enqueue(name, item)

    def _walk_users_function(self, function: FunctionType) -> None:
        """Note the variables that a function assigns, its defaults and attributes, and all that it reads."""
        code = function.__code__
        module_globals = function.__globals__
        module_name = module_globals.get("__name__")
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        changes = writes(code)
        self.names_used |= names_in(code)
        self._assigned_attributes |= changes.attributes

        for key in sorted(changes.globals):
            self._assigned.add(self._add_variable(f"{module_name}.{key}", module_globals, key))
        for key in sorted(changes.cells):
            self._assigned.add(self._add_variable(key, cells[key], key))
        for key, value in defaults_of(function).items():
            self._add_variable(f"{function.__name__}.{key}", value, None)
        for key in sorted(vars(function).keys() - {"__wrapped__"}):
            self._add_variable(f"{function.__name__}.{key}", function, key)

        changed_in_place = changes.mutated | changes.stored_into
        for reference in references(code):
            if isinstance(reference, Import):
                self._walk_import(reference, module_globals.get("__package__"))
                continue
            variable_name = self._walk_load(reference, module_globals, cells)
            if variable_name and reference.name in changed_in_place:
                self._assigned.add(variable_name)

    def _walk_load(self, load: Load, module_globals: dict[str, Any], cells: dict[str, Any]) -> str | None:
        """Follow a function's read of a name. Returns the name of the variable, if that is the user's."""
        if not load.is_global:
            if load.name not in cells:  # it is a local that an inner function uses
                return None
            return self._follow_attributes(load.name, cells[load.name], load)
        if load.name not in module_globals:
            self._enqueue(load.name, getattr(builtins, load.name, None))
            return None
        return self._follow_attributes(f"{module_globals.get('__name__')}.{load.name}", module_globals, load)

    def _walk_import(self, statement: Import, package: str | None) -> None:
        """Note an import inside a function. With `imports_modules`, import and walk one of the user's."""
        with contextlib.suppress(Exception):  # the function's own import will say so, if it comes to that
            name = importlib.util.resolve_name(statement.module, package)
            self.imports.add(name)
            if self._imports_modules and find_source(name):
                # With a `fromlist`, it returns the module itself and not its top package.
                module = importlib.__import__(name, fromlist=statement.members or ("__name__",))
                if not statement.members:
                    self._enqueue(name, module)
                for member in statement.members:
                    load = Load(name, is_global=True, attributes=(member,))
                    self._follow_attributes(name, {name: module}, load)

    def _follow_attributes(self, name: str, holder: Any, load: Load) -> str | None:
        """Follow ``module.module.member`` from the `holder` of its first name, for as long as it has modules.

        If the variable at which that ends is the user's, this notes it and returns its name.
        """
        key = load.name
        attributes = load.attributes
        value = OuterVariable(holder, key).get()
        while isinstance(value, ModuleType) and attributes:
            holder = value
            key = attributes[0]
            attributes = attributes[1:]
            name = f"{holder.__name__}.{key}"
            value = getattr(holder, key, UNSET)
        if isinstance(holder, ModuleType):
            if not is_users(holder):
                self._enqueue(holder.__name__, holder)
                self._enqueue(name, value)
                return None
            holder = vars(holder)
        return self._add_variable(name, holder, key, is_read=attributes not in LOGGING_METHODS)

    def _walk_class_or_module(self, namespace: type | ModuleType) -> None:
        """If it is the user's, queue its functions and bases, and note its other members as variables."""
        if not is_users(namespace):
            return
        holder = vars(namespace) if isinstance(namespace, ModuleType) else namespace
        for key, member in sorted(vars(namespace).items()):
            name = f"{namespace.__name__}.{key}"
            is_descriptor = isinstance(namespace, type) and hasattr(type(member), "__get__")
            if isinstance(member, FunctionType | staticmethod | classmethod | property):
                if "__annotate" not in key:  # Python 3.14 keeps annotations in a function
                    self._enqueue(name, member)
            elif not values.is_set_by_python(key) and not is_descriptor:
                self._add_variable(name, holder, key)
        for base in getattr(namespace, "__bases__", ()):
            self._enqueue(base.__name__, base)

    def _walk_object(self, name: str, value: Any) -> None:
        """Queue a container's items, the class and attributes of a user's object, or a wrapped function."""
        if isinstance(value, values.SEQUENCES) and not set(map(type, value)) <= values.SCALARS:
            self._enqueue_numbered(name, value)
        elif isinstance(value, values.SETS):
            item_name = f"an item of {name}"
            for item in value:
                self._enqueue(item_name, item)
        elif isinstance(value, values.MAPPINGS):
            self._enqueue_numbered(name, list(value.values()))
            self._enqueue(name, getattr(value, "default_factory", None))
        if is_users(value):
            self._enqueue(type(value).__name__, type(value))
            for key, item in values.attributes_of(value).items():
                self._enqueue(f"{name}.{key}", item)
        elif "__wrapped__" in getattr(value, "__dict__", ()):
            self._enqueue(name, vars(value)["__wrapped__"])

    def _enqueue_numbered(self, name: str, items: Iterable[Any]) -> None:
        """Queue a container's items as ``name[0]``, ``name[1]`` and so on."""
        for position, item in enumerate(items):
            if type(item) not in values.SCALARS:
                self._queue.append((f"{name}[{position}]", item))

    def _note_assigned_attributes(self) -> None:
        """Count a class's attribute as assigned if the code assigns an attribute of that name on anything.

        In ``cls.count += 1`` and ``type(self).count += 1``, the bytecode does not tell which class is meant.
        """
        for name, variable in list(self.variables.items()):
            if isinstance(variable.holder, type) and variable.key in self._assigned_attributes:
                self._assigned.add(name)
            elif name in self._assigned and is_definition(variable.get()):
                # The code stores into this class or function, so it may create attributes there.
                definition = variable.get()
                for key in sorted(self._assigned_attributes - vars(definition).keys()):
                    self._assigned.add(self._add_variable(f"{definition.__name__}.{key}", definition, key))


def _may_lead_elsewhere(item: Any, wrapper: FunctionType) -> bool:
    """False for an object of the same library as the wrapper. A function may always be a further wrapper."""
    return isinstance(item, FunctionType) or libraries.package_of(item) != libraries.package_of(wrapper)


def is_users(value: Any) -> bool:
    """True for code that is walked: all but that of an installed library or of a large package."""
    path = libraries.file_of(value)
    return path is None or not (libraries.is_installed_file(path) or libraries.is_in_large_package(path))


def is_definition(value: Any) -> bool:
    """True for a class or a function of the user's."""
    return isinstance(value, type | FunctionType) and is_users(value)
